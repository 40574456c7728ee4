"""The course of a run's energy and bound, and what it says about going on."""

import math
from bisect import bisect_right
from typing import NamedTuple

from distbp.discrete.labelling.scales import Scales

_WIDEST_GAP = 20
_GRACE = 16
# Over the later half of a run, each of these is progress: the gap falls to this share of what it was, or
# the energy or the bound moves by this share of the first gap.
_CLOSING, _ENERGY_GAIN, _BOUND_GAIN = 0.3, 0.01, 0.05
# The bound has settled once the later half of the run raised it by less than this share of the gap.
_SETTLED = 0.05
_INFEASIBLE_ROUNDS = 100


class Entry(NamedTuple):
    iteration: int
    energy: float
    bound: float
    change: float

    @property
    def gap(self) -> float:
        return self.energy - self.bound if self.energy > self.bound else 0.0


class Record:
    """Every block keeps the same one.

    Assessing the messages costs about two sweeps, so it is done at widening intervals. When the bound has
    settled short of the energy, more sweeps are useless and `searching` begins, for at least `rounds`.
    """

    def __init__(self, scales: Scales, rtol: float, rounds: int, bound: float) -> None:
        self._scales, self._rtol, self._rounds = scales, rtol, rounds
        self._entries: list[Entry] = []
        self._first_gap = math.inf
        self._search_began: int | None = None
        if offset := scales.yardstick.offset:
            # A saved bound is a reported one, which adding the offset may have rounded up.
            bound = math.nextafter(bound, -math.inf) - offset
        self.last = Entry(0, math.inf, bound, math.inf)
        self.stalled = False

    @property
    def searching(self) -> bool:
        return self._search_began is not None

    @property
    def gap(self) -> float:
        return self._scales.yardstick.gap(self.last.energy, self.last.bound)

    @property
    def optimal(self) -> bool:
        return self.last.energy < math.inf and self.gap <= self._rtol

    @property
    def reported(self) -> tuple[float, float]:
        """The energy and the bound in the caller's own costs."""
        offset = self._scales.yardstick.offset
        return self.last.energy + offset, self.last.bound + offset

    def due(self, iteration: int) -> bool:
        """Say whether to assess after this many iterations of the run."""
        last = self.last.iteration
        return not self._entries or iteration >= last + min(_WIDEST_GAP, max(1, last // 2))

    def add(self, iteration: int, energy: float, bound: float, change: float) -> None:
        """Take the figures of an assessment. `change` is that of the messages, where it matters, or 0."""
        if self._scales.integral and math.isfinite(bound):
            bound = math.ceil(bound - min(0.5, 1e-9 * max(1.0, abs(bound))))
        self.last = now = Entry(iteration, energy, min(energy, max(self.last.bound, float(bound))), change)
        self._entries.append(now)
        # A first assignment can be absurdly bad, and must not make all later gains look small.
        self._first_gap = min(now.gap if self._first_gap == math.inf else self._first_gap, 200 * now.gap)
        if iteration < _GRACE:
            return
        then = self._entries[max(0, bisect_right(self._entries, (iteration // 2, math.inf)) - 1)]
        moving = (
            now.gap < _CLOSING * then.gap
            or then.energy - energy > _ENERGY_GAIN * self._first_gap
            or now.bound - then.bound > _BOUND_GAIN * self._first_gap
            or now.change < _CLOSING * then.change
        )
        rounds = max(self._rounds, _INFEASIBLE_ROUNDS if energy == math.inf else 0)
        if not self.searching and (now.bound - then.bound < _SETTLED * now.gap or (rounds and not moving)):
            self._search_began = iteration
        searched = 0 if self._search_began is None else iteration - self._search_began
        self.stalled = not moving and searched >= rounds
