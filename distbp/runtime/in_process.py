"""The engine that runs every block in this process, on a modelled clock that makes `async` repeatable."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from distbp.runtime.block import Message, Program
from distbp.runtime.delays import Delays
from distbp.runtime.host import Host
from distbp.runtime.monitor import Monitor


class _ModelledNetwork:
    modelled = True

    def __init__(self) -> None:
        self._time = 0.0

    def now(self) -> float:
        return self._time

    def send(self, messages: Sequence[Message]) -> None:
        message = messages[0]
        raise RuntimeError(f"block {message.source} sent to block {message.target}, which does not exist")

    def collect(self, timeout: float | None) -> Iterable[Message]:
        if timeout is None:
            raise RuntimeError("deadlock: every block waits for a message that none will send")
        self._time += timeout
        return ()


class InProcessEngine:
    """Holds the blocks' stores between runs."""

    def __init__(self, blocks: int, delays: Delays | None) -> None:
        self._stores: dict[int, dict[str, Any]] = {k: {} for k in range(blocks)}
        self._delays = delays

    def intact(self, monitor: Monitor) -> bool:
        return True

    def speeds(self, monitor: Monitor) -> list[float]:
        return [1.0] * len(self._stores)

    def run(self, program: Program, inputs: Callable[[int], Any], monitor: Monitor) -> list[Any]:
        count = len(self._stores)
        host = Host(self._stores, count, monitor.control, self._delays, _ModelledNetwork(), monitor.handle)
        monitor.account.blocks = host.stats
        results = host.run(program, inputs)
        return [results[k] for k in range(count)]

    def close(self) -> None:
        self._stores.clear()
