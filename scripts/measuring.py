"""What the benchmarks share. Import it before NumPy: it holds BLAS to one thread."""

import os
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

for _variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ[_variable] = "1"


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    """Return the seconds that one call takes, and its result."""
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def best_of(repeats: int, work: Callable[[], Any]) -> tuple[float, Any]:
    """Return the time and result of the fastest of several calls."""
    return min((timed(work) for _ in range(repeats)), key=lambda pair: pair[0])


def geometric_mean(values: Iterable[float]) -> float:
    return statistics.geometric_mean(list(values))


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print a Markdown table, with floats to three digits."""
    for row in (header, ["---"] * len(header), *rows):
        print(
            "| " + " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row) + " |"
        )
    print()
    sys.stdout.flush()


class PeakMemory:
    """Samples, while in a ``with`` block, the memory of a process and of it with all its descendants.

    `own` is the peak resident size and `before` the one at the start. `total` is the peak of the summed
    proportional sizes, which count a shared page once.
    """

    def __init__(self, pid: int | None = None, interval: float = 0.02) -> None:
        import psutil

        self._process = psutil.Process(pid)
        self._gone = psutil.Error
        self._interval = interval
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._sample)
        self.before = self.own = self._process.memory_info().rss
        self.total = 0

    def __enter__(self) -> "PeakMemory":
        self._thread.start()
        return self

    def __exit__(self, *_: Any) -> None:
        self._done.set()
        self._thread.join()

    def _sample(self) -> None:
        while not self._done.wait(self._interval):
            try:
                self.own = max(self.own, self._process.memory_info().rss)
                family = [self._process, *self._process.children(recursive=True)]
                sizes = [member.memory_full_info().pss for member in family] if family[1:] else [self.own]
                self.total = max(self.total, sum(sizes))
            except self._gone:
                continue
