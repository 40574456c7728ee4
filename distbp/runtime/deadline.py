"""The clock of one call."""

import math
import time
from typing import Any

from partitioners.jit import compile_seconds


def working_time() -> float:
    """Return the seconds on a monotonic clock that stands still while kernels compile."""
    return time.monotonic() - compile_seconds()


class Deadline:
    """Seconds spent and left, compilation aside. A copy sent to another process keeps counting there."""

    def __init__(self, limit: float | None = None, elapsed: float = 0.0) -> None:
        self.limit = math.inf if limit is None else limit
        self._start = working_time() - elapsed

    @property
    def elapsed(self) -> float:
        return working_time() - self._start

    @property
    def remaining(self) -> float:
        return self.limit - self.elapsed

    def forgive(self, seconds: float) -> None:
        """Leave out time that an actor spent compiling."""
        self._start += seconds

    def __reduce__(self) -> tuple[Any, ...]:
        return Deadline, (self.limit, self.elapsed)
