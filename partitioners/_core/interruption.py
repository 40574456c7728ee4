"""How long work learns that the call it serves must end.

Whoever owns the call installs a check with `checking`. Slow Python code calls `poll` every fraction of a
second. A kernel cannot, so a long one runs on a thread of its own while its caller polls, and is told to
return through a flag. The caller's thread stays in Python meanwhile, which also lets Ctrl-C through.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

# A kernel over this many table entries, or a step in Python over arrays of this many items, takes some 50 ms.
LONG_ENTRIES, LONG_ITEMS = 1e7, 3e5
_POLL_SECONDS = 0.05
_check: ContextVar[Callable[[], None] | None] = ContextVar("check", default=None)


def poll() -> None:
    """Run the check of this thread's call, if it has one. That raises if the call must end."""
    if check := _check.get():
        check()


def poll_before(items: float, entries: float = 0.0) -> None:
    """Poll, if a step over so many items and table entries would be long. Short work ends by itself."""
    if items > LONG_ITEMS or entries > LONG_ENTRIES:
        poll()


@contextmanager
def checking(check: Callable[[], None] | None) -> Iterator[None]:
    """Make `poll` run `check` inside the block, in place of any outer one. With None it does nothing."""
    token = _check.set(check)
    try:
        yield
    finally:
        _check.reset(token)


def supervised(
    work: Callable[[], T], cancel: Callable[[], None], until: Callable[[], bool] = lambda: False
) -> T:
    """Return `work()`, which must release the GIL, and poll meanwhile.

    If that raises, or Ctrl-C does, `cancel()` must make the work return, and it is waited for.
    Once `until()` holds, the work is cancelled too, and what it has reached is returned.
    """
    with ThreadPoolExecutor(1, "distbp-work") as pool:
        try:
            future = pool.submit(work)
            while True:
                poll()
                if until():
                    cancel()
                if wait([future], _POLL_SECONDS).done:
                    break
        except BaseException:
            cancel()
            raise
    return future.result()


def haltable(
    kernel: Callable[..., T], *arguments: Any, long: bool, until: Callable[[], bool] = lambda: False
) -> T:
    """Return `kernel(halt, *arguments)`, under supervision if it may take `long`.

    The kernel returns soon after `halt[0]` is set, and does nothing if it is set from the start.
    """
    halt = np.zeros(1, np.uint8)
    if not long:
        return kernel(halt, *arguments)
    kernel(np.ones(1, np.uint8), *arguments)  # Compile on this thread, where Ctrl-C can end that.
    return supervised(partial(kernel, halt, *arguments), partial(halt.fill, 1), until)
