"""How fast the actors are, relative to each other.

An actor's speed is the rate of its processor, which a short calibration finds, times the share of that
processor that it gets while it has work to do, which every run measures.
"""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_WINDOW_SECONDS = 0.1
# A measurement fades over this many seconds of later work.
_MEMORY_SECONDS = 2.0
# Speeds within this factor of each other count as equal, and others are rounded to steps of a doubling.
_DEAD_ZONE = 1.4
_STEPS = 8
_SLOWEST = 1 / 8


@dataclass
class Speed:
    """`rate` is in calibration rounds a second. The other two are fading sums of seconds."""

    rate: float
    processor: float
    busy: float

    def add(self, processor: float, busy: float) -> None:
        """Take in a run that was `busy` for some seconds, and had the `processor` for some of them."""
        kept = math.exp(-busy / _MEMORY_SECONDS)
        self.processor = kept * self.processor + min(max(processor, 0.0), busy)
        self.busy = kept * self.busy + busy


def calibrate() -> Speed:
    """Measure this process. The better of two windows counts, so that a passing disturbance does not."""
    values = np.ones(20_000)
    quickest, share = math.inf, 0.0
    for _ in range(2):
        start, processor = time.perf_counter(), time.thread_time()
        now = start
        while now < start + _WINDOW_SECONDS:
            values.cumsum()
            before, now = now, time.perf_counter()
            quickest = min(quickest, now - before)
        share = max(share, (time.thread_time() - processor) / (now - start))
    return Speed(1 / quickest, share * _MEMORY_SECONDS / 2, _MEMORY_SECONDS / 2)


def relative(speeds: Sequence[Speed]) -> list[float]:
    """Return each speed over the median one, which is exactly 1 unless they clearly differ."""
    absolute = [speed.rate * speed.processor / speed.busy for speed in speeds]
    usual = statistics.median_high(absolute)
    ratios = [max(each / usual, _SLOWEST) for each in absolute]
    return [
        1.0 if 1 / _DEAD_ZONE < ratio < _DEAD_ZONE else 2 ** (round(_STEPS * math.log2(ratio)) / _STEPS)
        for ratio in ratios
    ]
