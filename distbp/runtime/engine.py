"""What a session asks of the place where its blocks run."""

from collections.abc import Callable
from typing import Any, Protocol

from distbp.runtime.block import Program
from distbp.runtime.monitor import Monitor

Inputs = Callable[[int], Any]


class BlocksLost(Exception):
    """An actor or its node died, and with it the stores of its blocks."""


class Engine(Protocol):
    def intact(self, monitor: Monitor) -> bool:
        """Say whether the stores are as the last run left them; if not, start again with empty ones."""

    def speeds(self, monitor: Monitor) -> list[float]:
        """Return the relative speed of each block's process."""

    def run(self, program: Program, inputs: Inputs, monitor: Monitor) -> list[Any]: ...

    def close(self) -> None: ...
