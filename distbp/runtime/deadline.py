"""The clock of one call."""

import math
import time
from typing import Any

from distbp.errors import NotConvergedError
from partitioners._core.jit import compile_seconds

GRACE_SECONDS = 0.5
"""How long a run may go on beyond the limit, to reach a check at which it ends with an answer."""


class LimitReached(NotConvergedError):
    """The time limit, or a request to stop, ended some work before it had an answer."""


def working_time() -> float:
    """Return the seconds on a monotonic clock that stands still while kernels compile."""
    return time.monotonic() - compile_seconds()


class Deadline:
    """Seconds spent and left, compilation aside. A copy sent to another process keeps counting there."""

    def __init__(self, limit: float | None = None, elapsed: float = 0.0) -> None:
        self.limit = math.inf if limit is None else limit
        self._start = working_time() - elapsed
        self._reprieved_until = 0.0
        self._expired = False

    @property
    def elapsed(self) -> float:
        return working_time() - self._start

    @property
    def remaining(self) -> float:
        left = self.limit - self.elapsed
        return min(left, 0.0) if self._expired else left

    def expire(self) -> None:
        """Give up the time that is left, because it is too short to use."""
        self._expired = True

    def reprieve(self, seconds: float | None) -> None:
        """Keep `enforce` quiet until `seconds` after the limit or after now, whichever is later.

        None ends the reprieve.
        """
        self._reprieved_until = 0.0 if seconds is None else max(self.limit, self.elapsed) + seconds

    def enforce(self) -> None:
        """Raise `LimitReached` if the time is up."""
        if self.remaining <= 0 and self.elapsed >= self._reprieved_until:
            raise LimitReached(
                f"time_limit={self.limit:g} s was reached before there was an answer; raise it"
            )

    def forgive(self, seconds: float) -> None:
        """Leave out time that an actor spent compiling."""
        self._start += seconds

    def __reduce__(self) -> tuple[Any, ...]:
        return Deadline, (self.limit, self.elapsed)
