"""One run of the asynchronous multilevel method on one right-hand side, as the schedules see it.

A block improves the solution on its region, given the values around it. The iterate x blends those solutions.
A block's terms of the coarse residual P'(b - A x) depend on its own solution alone, so however old each is,
their sum is the residual of a definite vector. Block 0 answers with the means that the aggregates should
have after the coarse correction. A block shifts its neighbours' values by what their newest means lack of
those, and so no error is corrected twice.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from distbp.gaussian.accuracy import doubt, recent_steps
from distbp.gaussian.matrix.blocks import BlockMatrix, Halo
from distbp.gaussian.matrix.rows import Vector
from distbp.gaussian.methods.base import Goal
from distbp.gaussian.methods.schwarz.coarse_space import CoarseSpace
from distbp.gaussian.methods.schwarz.local import LocalSolver
from distbp.gaussian.methods.schwarz.region import spread, summed
from distbp.gaussian.stopping import measurement
from distbp.results import Reason
from distbp.runtime.block import Block, SavedArrays, Step
from distbp.runtime.collectives import gather, scatter
from distbp.runtime.coordinator import Measurement, Status

# A block sleeps once all blocks with figures like its own would miss the target by less than this factor.
_QUIET = 2.0
# Means only estimate a vector's coarse part, so this share of their change counts as a correction made.
_TRUST = 0.8
# The coarse problem magnifies rounding by up to this factor, which only a fresh residual undoes.
_MAGNIFIED = 1e4
# After so many steps, a run that forecasts so many more is too slow.
_GRACE, _PATIENCE = 60, 600


class Subdomain(NamedTuple):
    """What a block has set up."""

    matrix: BlockMatrix
    local: LocalSolver
    space: CoarseSpace
    weights: Vector
    overlap: Halo
    outer: Halo
    aggregates: Halo
    shift: sp.csr_array
    """The rows of P at the ghosts of `outer`, with those of `aggregates` as columns."""
    asked: list[NDArray[Any]]
    """On block 0, each block's ghosts of `aggregates`."""
    neighbours: tuple[int, ...]
    lightest: float
    sweep_ticks: float
    check_ticks: float


class _News(NamedTuple):
    """Values and means at a neighbour's ghosts; terms for block 0, and from it the means to aim for."""

    values: Vector | None
    means: Vector | None
    terms: Vector | None
    aims: Vector | None


class Iteration:
    """Solves for the correction to the goal's start, so that rounding is relative to that correction."""

    def __init__(self, block: Block, subdomain: Subdomain, goal: Goal, damping: float) -> None:
        self._block = block
        self._parts = subdomain
        self._goal = goal
        self._damping = damping
        self.neighbours = subdomain.neighbours
        self.rule = goal.rules[0]
        self._b = goal.b[:, 0]
        self._start = np.zeros(len(self._b)) if goal.x0 is None else goal.x0[:, 0]
        self.best = self.measured = self._start
        self.least_error = math.inf
        self._values = np.zeros(len(subdomain.outer.ghosts))
        self._x = np.zeros(subdomain.matrix.size)
        self._means = np.zeros(len(subdomain.aggregates.ghosts))
        self._own_means = np.zeros(subdomain.space.layout.size)
        self._moves: list[float] = []
        self._margin = _QUIET
        self._quiet = self._slow = False
        self._first_error = math.nan
        self._checks = 0
        self._solution: Vector | None = None
        self._size = 0.0

    def begin(self) -> Step[None]:
        """Share the residual of the start."""
        block, parts = self._block, self._parts
        r = self._b
        if self._goal.x0 is not None:
            r = r - (yield from parts.matrix.times(block, self._start))
        parts.local.start((yield from spread(block, parts.overlap, r)))
        self._terms = self._restricted = parts.space.restrict(r)
        self._all_terms = yield from gather(block, self._terms)
        self._all_means = np.zeros(0 if block.index else parts.space.layout.total)
        self._aims = yield from scatter(block, [self._aims_of(k) for k in range(len(parts.asked))])

    def sweep(self) -> bool:
        block, parts = self._block, self._parts
        if not block.index:
            self._aims, self._means = self._aims_of(0), self._all_means[parts.aggregates.ghosts]
        sums = parts.local.step(self._values + parts.shift @ (self._aims - self._means), self._damping)
        x = parts.local.x
        self._x = x[len(parts.overlap.ghosts) :]
        self._terms = self._restricted - parts.space.restrict_product(x)
        self._own_means = _TRUST * (parts.space.means @ self._x)
        self.absorb(block.index, self._news(block.index, None))
        block.sweep_ticks = parts.sweep_ticks + self._checks * parts.check_ticks
        self._checks = 0
        self._moves.append(sums[2])
        size = self._size or sums[3] * block.count
        distance = self._distance(sums * block.count, recent_steps(self._moves) * block.count, size)
        self._quiet = distance <= self._margin
        return not self._quiet

    def outgoing(self, neighbour: int) -> _News:
        return self._news(neighbour, None if self._block.index else self._aims_of(neighbour))

    def absorb(self, neighbour: int, news: _News) -> None:
        parts = self._parts
        if news.values is not None:
            self._values[parts.outer.received[neighbour]] = news.values
        if news.aims is not None:
            self._aims = news.aims
        means = news.means
        if news.terms is not None:
            self._all_terms[neighbour] = news.terms
            first, last = parts.space.layout.starts[neighbour : neighbour + 2]
            self._all_means[first:last] = means
            self._solution = None
        elif means is not None:
            self._means[parts.aggregates.received[neighbour]] = means

    def measure(self, block: Block) -> Step[Vector]:
        """Return the sums of the residual, the squares of the recent steps and of x, and 1 if awake."""
        parts = self._parts
        steps, awake = recent_steps(self._moves), not self._quiet
        measured = yield from summed(block, parts.overlap, parts.weights * parts.local.x)
        self.measured = np.add(measured, self._start, out=measured)
        ghosts = yield from parts.matrix.halo.exchange(block, measured)
        sums = parts.matrix.residual(measured, ghosts, self._b)
        block.stats.residual = self.rule.residual(sums)
        self._checks += 1
        return np.array([*sums, steps, self._square(measured), awake])

    def combine(self, first: Vector, second: Vector) -> Vector:
        with np.errstate(over="ignore"):
            return first + second

    def judge(self, total: Vector) -> Measurement:
        found, distance = measurement(self.rule, total), self._distance(total, total[4], total[5])
        reason = None
        if self._slow or (self.rule.error(total) > self.least_error / 2 and self.is_rounded(total)):
            reason = Reason.STALLED
        elif self.rule.error(total) >= self.least_error and self.rule.at_floor(total):
            reason = Reason.FLOAT64_LIMIT
        return found._replace(converged=found.converged and distance <= 1, distance=distance, reason=reason)

    def is_rounded(self, total: Vector) -> bool:
        """Say whether the run has gained much, and come down to where rounding may hold it up."""
        lessened = total[:4] / [_MAGNIFIED**2, _MAGNIFIED**2, 1, 1]
        return self.rule.error(total) < self._first_error / 1000 and self.rule.at_floor(lessened)

    def review(self, status: Status) -> None:
        error = self.rule.error(status.total)
        if math.isnan(self._first_error):
            self._first_error = error
        if status.improved:
            self.best, self.least_error = self.measured, error
        self._size = status.total[5]
        self._slow = status.forecast > _PATIENCE and status.iteration - self._goal.criteria.start >= _GRACE
        if not status.total[6]:
            self._margin /= 2 * max(status.measurement.distance or 1.0, 1.0)

    def snapshot(self) -> SavedArrays:
        return self._goal.snapshot(self.best[:, None])

    def _news(self, neighbour: int, aims: Vector | None) -> _News:
        parts = self._parts
        nodes, aggregates = parts.outer.sent.get(neighbour), parts.aggregates.sent.get(neighbour)
        values = None if nodes is None else self._x[nodes]
        if neighbour == 0:
            return _News(values, self._own_means, self._terms, aims)
        return _News(values, None if aggregates is None else self._own_means[aggregates], None, aims)

    def _aims_of(self, neighbour: int) -> Vector:
        if self._solution is None:
            problem = self._parts.space.problem
            assert problem is not None
            self._solution = self._all_means + problem.solve(self._all_terms)
        return self._solution[self._parts.asked[neighbour]]

    def _square(self, x: Vector) -> float:
        scale = self._parts.matrix.scale
        x = x * scale if len(scale) else x
        return float(x @ x)

    def _distance(self, sums: Vector, steps: float, size: float) -> float:
        distance = measurement(self.rule, sums).distance
        assert distance is not None
        return max(distance, doubt(self.rule, sums, steps, size, self._parts.lightest))
