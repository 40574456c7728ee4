"""Waiting for Ray calls, in a way that the end of the call cuts short."""

import math
import time
from collections.abc import Sequence
from typing import Any

import ray

from distbp.runtime.waiting import PAUSE_SECONDS
from partitioners._core.interruption import poll


def unanswered(calls: Sequence[Any], seconds: float) -> list[Any]:
    """Return the Ray calls that have not ended within `seconds`."""
    return list(ray.wait(list(calls), num_returns=len(calls), timeout=seconds)[1])


def results(calls: Sequence[Any], seconds: float = math.inf) -> list[Any]:
    """Return the results of Ray calls, or raise the first error."""
    found = answers(calls, seconds)
    for answer in found:
        if isinstance(answer, Exception):
            raise answer
    return found


def answers(calls: Sequence[Any], seconds: float = math.inf) -> list[Any]:
    """Return each Ray call's result, or the error in its place."""
    give_up = time.monotonic() + seconds
    while unanswered(calls, PAUSE_SECONDS) and time.monotonic() < give_up:
        poll()
    found = []
    for call in calls:
        try:
            found.append(ray.get(call, timeout=PAUSE_SECONDS))
        except ray.exceptions.RayError as error:
            found.append(error)
    return found
