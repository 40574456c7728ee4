"""The decision to stop.

The coordinator runs inside block 0, at the root of the reduction tree, so a check costs no round trip to
the driver and its work does not grow with the problem. The driver only watches the events it emits.
"""

import math
import operator
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from distbp.results import Progress, Reason
from distbp.runtime.block import Block, Control, Step
from distbp.runtime.collectives import broadcast, reduce
from distbp.runtime.deadline import GRACE_SECONDS


class Measurement(NamedTuple):
    """A method's judgement of one consistent state.

    `distance` is the factor by which the state misses convergence; by default, the residual over the
    target. `reason` ends the run on grounds of the method's own.
    """

    residual: float
    converged: bool
    distance: float | None = None
    reason: Reason | None = None
    details: Mapping[str, Any] = {}


class Status(NamedTuple):
    """What every block learns from a check.

    `improved` marks the best state so far. `save` asks for `Block.save`. `gap` is the number of iterations
    until the next check is worth its cost. `forecast` is the number still needed at the measured rate.
    """

    iteration: int
    total: Any
    measurement: Measurement
    reason: Reason | None
    improved: bool
    save: bool
    gap: int
    forecast: float


class Checked(NamedTuple):
    """The event that block 0 emits at each check."""

    progress: Progress
    reason: Reason | None


@dataclass(frozen=True)
class Criteria:
    """When a run is checked and when it is given up.

    A run has diverged when its distance is NaN or `divergence` times the best. It has stalled when, after
    `grace` iterations, the rate over the later half of the run forecasts more than `patience` further ones;
    `maxiter` turns that off. `start` is the iteration that a resumed run has reached. `first_check` is 1 for
    a method with nothing to measure before a sweep. `spaced` skips checks while the end is far, and no two
    lie more than `widest_gap` iterations apart, nor fewer than `least_gap` until the end is nearer.
    """

    target: float = 1e-8
    maxiter: int | None = None
    schedule: str = "sync"
    max_staleness: int | None = None
    divergence: float = math.inf
    patience: float = math.inf
    grace: int = 20
    start: int = 0
    first_check: int = 0
    spaced: bool = False
    least_gap: int = 1
    widest_gap: int = 200


def limit_reached(
    control: Control, iteration: int, maxiter: int | None, reserve: float = 0.0
) -> Reason | None:
    """Return the caller's limit that ends a run, if any. The time is up `reserve` seconds early."""
    if control.stop:
        return Reason.INTERRUPTED
    if control.deadline.remaining <= reserve:
        return Reason.TIME_LIMIT
    return Reason.MAXITER if maxiter is not None and iteration >= maxiter else None


class Coordinator:
    """Every block makes one and calls `check` together; block 0's keeps the record and decides."""

    def __init__(self, block: Block, criteria: Criteria) -> None:
        self._block = block
        self._criteria = criteria
        self._best = math.inf
        self._iterations: list[int] = []
        self._records: list[float] = []  # the least distance so far, at each of those iterations
        self._last = (criteria.start, block.control.deadline.elapsed)
        self._paces: deque[float] = deque(maxlen=2)  # the seconds of an iteration, between the last checks
        block.control.deadline.reprieve(GRACE_SECONDS)

    def check(
        self,
        iterations: int,
        local: Any,
        judge: Callable[[Any], Measurement],
        combine: Callable[[Any, Any], Any] = operator.add,
    ) -> Step[Status]:
        """Combine each block's `local` figures, have block 0 `judge` the total, and share the status.

        `iterations` counts this block's own since the program began. The total comes back in the status,
        so a method can put its inner products into the same reduction.
        """
        block = self._block
        summed, total = yield from reduce(
            block, (iterations, local), lambda a, b: (a[0] + b[0], combine(a[1], b[1]))
        )
        status = None
        if block.index == 0:
            status = self._decide(self._criteria.start + summed // block.count, total, judge(total))
        shared: Status = yield from broadcast(block, status)
        # After the last check there is an answer, and handing it over is never cut short.
        block.control.deadline.reprieve(math.inf if shared.reason else GRACE_SECONDS)
        return shared

    def _decide(self, iteration: int, total: Any, measurement: Measurement) -> Status:
        control = self._block.control
        distance = measurement.distance
        if distance is None:
            distance = measurement.residual / max(self._criteria.target, 1e-17)
        improved = bool(measurement.converged or distance < self._best)
        diverged = math.isnan(distance) or distance > self._criteria.divergence * self._best
        if improved:
            self._best = distance
        forecast = self._forecast(iteration, distance)
        seconds = control.deadline.elapsed
        self._time(iteration, seconds)
        reason = self._reason(iteration, measurement, diverged, forecast)
        save = not diverged and (control.save_at_end and not reason.converged if reason else control.save)
        if save:
            control.save = False
        progress = Progress(iteration, float(measurement.residual), seconds, dict(measurement.details))
        self._block.emit(Checked(progress, reason))
        gap = self._gap(iteration, forecast)
        return Status(iteration, total, measurement, reason, improved, save, gap, forecast)

    def _time(self, iteration: int, seconds: float) -> None:
        (before, then), self._last = self._last, (iteration, seconds)
        if iteration > before and seconds > then:
            self._paces.append((seconds - then) / (iteration - before))

    def _forecast(self, iteration: int, distance: float) -> float:
        """Return the iterations left at the rate of the later half of the run, or NaN if none is known."""
        best = min(self._records[-1] if self._records else math.inf, distance)
        self._iterations.append(iteration)
        self._records.append(best)
        middle = bisect_right(self._iterations, (self._iterations[0] + iteration) / 2) - 1
        span, then = iteration - self._iterations[middle], self._records[middle]
        if span == 0 or then == math.inf:
            return math.nan
        if best <= 1:
            return 0.0
        gain = math.log(then / best)
        return span * math.log(best) / gain if gain > 0 else math.inf

    def _reason(
        self, iteration: int, measurement: Measurement, diverged: bool, forecast: float
    ) -> Reason | None:
        criteria, control = self._criteria, self._block.control
        if measurement.converged:
            return Reason.CONVERGED
        if measurement.reason:
            return measurement.reason
        if diverged:
            return Reason.DIVERGED
        # An iteration that would outlast the grace is not begun: cutting it short would lose the iterate.
        reserve = max(0.0, min(self._paces, default=0.0) - GRACE_SECONDS / 2)
        if limit := limit_reached(control, iteration, criteria.maxiter, reserve):
            return limit
        slow = forecast > criteria.patience and iteration - self._iterations[0] >= criteria.grace
        return Reason.STALLED if slow and criteria.maxiter is None else None

    def _gap(self, iteration: int, forecast: float) -> int:
        criteria = self._criteria
        if not (criteria.spaced or criteria.schedule == "async"):
            return 1
        gap = min(
            max((iteration - self._iterations[0]) / 3, criteria.least_gap), criteria.widest_gap, forecast
        )
        if criteria.maxiter is not None:
            gap = min(gap, criteria.maxiter - iteration)
        # Timing moves a check only to meet a time limit, so that runs without one repeat exactly.
        # Aiming at half of what is left still meets the limit if the pace drops.
        if self._paces:
            gap = min(gap, self._block.control.deadline.remaining / self._paces[-1] / 2)
        return max(1, math.ceil(gap))
