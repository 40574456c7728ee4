"""Ends long work soon after the time limit or Ctrl-C. Short work always ends by itself, with an answer."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from distbp.runtime.block import Control
from distbp.runtime.deadline import GRACE_SECONDS, LimitReached
from partitioners._core.interruption import checking, haltable, poll

T = TypeVar("T")

# A kernel over this many table entries, or a step of planning over this many items, takes some 50 ms.
LONG_ENTRIES, LONG_ITEMS = 1e7, 3e5


def poll_before(items: float, entries: float = 0.0) -> None:
    """Poll, if a step over so many variables or scopes, and so many table entries, would be long."""
    if items > LONG_ITEMS or entries > LONG_ENTRIES:
        poll()


def runs(done: np.ndarray, work: float) -> list[tuple[int, int]]:
    """Return the start and stop of runs of items that take about this much `work`, from its running total."""
    return list(pairwise([0, *(np.flatnonzero(np.diff(done // work)) + 1).tolist(), len(done)]))


class Patience:
    """A block's grace after its run is asked to stop, in which it may still reach an answer."""

    def __init__(self, control: Control, heeds_stop: bool = True) -> None:
        self._control, self._heeds_stop = control, heeds_stop
        self._until = math.inf

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Make `poll` raise once that grace is over, too. The block must not yield inside."""
        outer = copy_context()

        def check() -> None:
            outer.run(poll)
            if self._exhausted():
                raise LimitReached("the run was stopped before there was an answer")

        with checking(check):
            yield

    def attempt(self, long: bool, otherwise: T, kernel: Callable[..., T], *arguments: Any) -> T:
        """Run a haltable kernel that the answer can do without, and return `otherwise` if it is cut short."""
        deadline = self._control.deadline
        if not long:
            return haltable(kernel, *arguments, long=False)
        self._until = min(self._until, deadline.limit + GRACE_SECONDS)
        try:
            with self.watching():
                poll()
                return haltable(kernel, *arguments, long=True)
        except LimitReached:
            # What is left is short, and ends with the best answer so far.
            self._until = -math.inf
            deadline.reprieve(math.inf)
            return otherwise

    def _exhausted(self) -> bool:
        now = self._control.deadline.elapsed
        if self._heeds_stop and self._control.stop:
            self._until = min(self._until, now + GRACE_SECONDS)
        return now >= self._until
