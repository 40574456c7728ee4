"""How long work learns that the call it serves must end.

Whoever owns the call installs a check with `checking`. Long work goes in pieces of a fraction of a second,
with a `poll` between them. Returning to Python between the pieces also lets Ctrl-C through.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_check: ContextVar[Callable[[], None] | None] = ContextVar("check", default=None)


def poll() -> None:
    """Run the check of this thread's call, if it has one. That raises if the call must end."""
    if check := _check.get():
        check()


@contextmanager
def checking(check: Callable[[], None] | None) -> Iterator[None]:
    """Make `poll` run `check` inside the block, in place of any outer one. With None it does nothing."""
    token = _check.set(check)
    try:
        yield
    finally:
        _check.reset(token)
