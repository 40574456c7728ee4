"""Flexible conjugate gradients around a multigrid cycle (Notay, 2000, "Flexible conjugate gradients")."""

import math
from typing import TYPE_CHECKING

import numpy as np

from distbp.gaussian.accuracy import ERROR_PER_RTOL
from distbp.gaussian.errors import NEGATIVE, IndefiniteError
from distbp.gaussian.matrix.rows import EPSILON, Vector
from distbp.gaussian.methods.base import Goal
from distbp.gaussian.stopping import measurement
from distbp.results import Reason
from distbp.runtime.block import Block, Request, Step
from distbp.runtime.collectives import allreduce
from distbp.runtime.coordinator import Coordinator, Measurement, Status

if TYPE_CHECKING:
    from distbp.gaussian.methods.multigrid.hierarchy import Hierarchy

# The coarse levels that wait are built if, after a trial, the smoother alone needs too many more iterations.
_TRIAL, _TOO_MANY = 16, 40
# The updated residual goes on falling after the true one has stopped, so it is not followed below this.
_DEEPEST = EPSILON / 100
# The steps over this last share of the iterations, and at least the last two, stand for the error.
_RECENT = 0.1
# Where rounding has spoilt the recurrences, starting afresh from the true residual helps a few times.
_MOST_RESTARTS = 3


def conjugate_gradients(block: Block, hierarchy: "Hierarchy", goal: Goal) -> Step[tuple[Vector, Status]]:
    """Run flexible conjugate gradients until the coordinator ends the run."""
    run = _Iteration(block, hierarchy, goal)
    coordinator = Coordinator(block, goal.criteria)
    sums = yield from run.restart(zero=goal.x0 is None)
    iterations = 0
    while True:
        block.stats.residual = goal.rules[0].residual(sums)
        status = yield from coordinator.check(iterations, sums, run.judge)
        if status.save:
            block.save(status.iteration, goal.snapshot(hierarchy.outside(run.x)[:, None]))
        if status.reason:
            return hierarchy.outside(run.x)[:, None], status
        if hierarchy.shallow and iterations >= _TRIAL and status.forecast > _TOO_MANY:
            yield from hierarchy.deepen(block)
            yield from run.restart()
        sums = yield from run.step(sums)
        iterations += 1
        yield Request.SWEPT


class _Iteration:
    """The finest level's conjugate gradients, and the reasons for which it cannot go on."""

    def __init__(self, block: Block, hierarchy: "Hierarchy", goal: Goal) -> None:
        self._block, self._hierarchy, self._goal = block, hierarchy, goal
        self.x = np.zeros(len(goal.b[:, 0])) if goal.x0 is None else hierarchy.inside(goal.x0[:, 0]).copy()
        self._stop: Reason | None = None
        self._breakdowns = 0
        self._moves: list[float] = []  # the squares of this block's steps
        self._steps = np.array([math.inf, 1.0])

    def restart(self, zero: bool = False) -> Step[Vector]:
        """Begin again from the true residual, and return this block's sums for `judge`."""
        top, r = self._hierarchy.top, self._hierarchy.inside(self._goal.b[:, 0])
        if not zero:
            r = yield from top.residual(self._block, self.x, r)
        top.start(r)
        return np.append(top.matrix.squares(r), self._steps)

    def step(self, sums: Vector) -> Step[Vector]:
        """Take one step, and return this block's sums for `judge`, which were `sums`."""
        top = self._hierarchy.top
        alpha, beta, energy = yield from top.direction(self._block)
        if not energy > 0:
            yield from self._break_down(beta, energy)
            return sums if self._stop else (yield from self.restart())
        plain, scaled, moved, size = top.advance(self.x, alpha, beta)
        self._moves.append(moved)
        count = max(2, int(_RECENT * len(self._moves)))
        recent = count * sum(self._moves[-count:]) if len(self._moves) >= count else math.inf
        self._steps = np.array([recent, size])
        return np.append([plain, scaled], self._steps)

    def judge(self, sums: Vector) -> Measurement:
        """Judge the squares, over all blocks, of r, r / D, the recent steps and x."""
        rule, doubt = self._goal.rules[0], self._doubt(sums)
        found = measurement(rule, sums)
        assert found.distance is not None
        return found._replace(
            converged=found.converged and doubt <= 1,
            distance=max(found.distance, doubt),
            reason=Reason.STALLED if rule.error(sums) < _DEEPEST else self._stop,
        )

    def _doubt(self, sums: Vector) -> float:
        """Return the factor by which the estimated error of x is too large."""
        rule = self._goal.rules[0]
        if rule.conclusive(sums):
            return 0.0
        steps = math.sqrt(sums[2] / sums[3]) if sums[2] < sums[3] else 1.0
        # Light directions move x only once the residual has come down to their level.
        hidden = rule.error(sums) / max(self._hierarchy.lightest, EPSILON)
        doubt = max(steps, hidden) / (ERROR_PER_RTOL * max(rule.rtol, EPSILON))
        return min(doubt, rule.error(sums) / rule.conclusive_error)

    def _break_down(self, beta: float, energy: float) -> Step[None]:
        top = self._hierarchy.top
        self._breakdowns += 1
        if not math.isfinite(energy) or self._breakdowns > _MOST_RESTARTS:
            self._stop = Reason.STALLED if math.isfinite(energy) else Reason.DIVERGED
        # The recurrence for the energy may have cancelled, so only a product with A is evidence.
        p = top.z + beta * top.p
        product = -(yield from top.residual(self._block, p, np.zeros(len(p))))
        energy, weight = yield from allreduce(
            self._block, np.array([p @ product, p @ (top.matrix.diagonal * p)])
        )
        if energy < NEGATIVE * weight:
            raise IndefiniteError(
                f"conjugate gradients met a direction p with p'Ap = {energy / weight:.3g} p'Dp"
            )
