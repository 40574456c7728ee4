"""Waiting for a lock, in a way that the end of the call cuts short."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from partitioners._core.interruption import poll

PAUSE_SECONDS = 0.1


@contextmanager
def holding(lock: "threading.RLock") -> Iterator[None]:
    while not lock.acquire(timeout=PAUSE_SECONDS):
        poll()
    try:
        yield
    finally:
        lock.release()
