"""Flexible conjugate gradients around the multigrid cycle, for one column or a panel of them.

The method is that of Notay (2000), "Flexible conjugate gradients". Columns share the passes over the matrix
and the messages, and nothing else. One that has converged or failed stands still while the others go on.
"""

import math
from typing import TYPE_CHECKING

import numpy as np

from distbp.gaussian.accuracy import doubt, recent_steps
from distbp.gaussian.errors import NEGATIVE, IndefiniteError
from distbp.gaussian.matrix.rows import EPSILON, Vector
from distbp.gaussian.methods.base import Goal
from distbp.gaussian.methods.panels import aligned, by_column, packed, unpacked
from distbp.gaussian.stopping import StopRule, measurement
from distbp.results import Reason
from distbp.runtime.block import Block, Request, Step
from distbp.runtime.collectives import allreduce
from distbp.runtime.coordinator import Coordinator, Measurement, Status

if TYPE_CHECKING:
    from distbp.gaussian.methods.multigrid.hierarchy import Hierarchy

# Coarse levels that wait are not built before this share of the hierarchy's patience has shown the rate.
_TRIAL = 0.4
# The updated residual goes on falling after the true one has stopped, so it is not followed below this.
_DEEPEST = EPSILON / 100
# Where rounding has spoilt the recurrences, starting afresh from the true residual helps a few times.
_MOST_RESTARTS = 3
# With a forecast of more iterations than this, the next check is not expected to be the last.
_FAR = 2.5


def conjugate_gradients(block: Block, hierarchy: "Hierarchy", goal: Goal) -> Step[tuple[Vector, Status]]:
    """Iterate until the coordinator ends the run; return the block's share of x, and the last status."""
    run = _Iteration(block, hierarchy, goal)
    coordinator = Coordinator(block, goal.criteria)
    yield from run.restart(zero=goal.x0 is None)
    iterations, patience = 0, hierarchy.strategy.patience
    far = False
    while True:
        block.stats.residual = max(map(StopRule.residual, goal.rules, by_column(run.sums)))
        # While the end is far, the next cycle comes before the check, and its products share the reduction.
        local = np.concatenate([run.sums, (yield from run.cycle())]) if far else run.sums
        status = yield from coordinator.check(iterations, local, run.judge)
        if status.save:
            block.save(status.iteration, goal.snapshot(run.solution()))
        if status.reason:
            return run.last_solution(), status
        if block.index:
            # Every block must know which columns have ended.
            run.judge(status.total)
        if hierarchy.shallow and status.forecast > patience and iterations >= _TRIAL * patience:
            yield from hierarchy.deepen(block)
            yield from run.restart()
            far = False
        products = (
            status.total[len(run.sums) :] if far else (yield from allreduce(block, (yield from run.cycle())))
        )
        yield from run.step(products)
        iterations += 1
        far = block.count > 1 and status.forecast > _FAR
        yield Request.SWEPT


class _Recurrence:
    """One right-hand side's coefficients and tests."""

    def __init__(self, rule: StopRule, lightest: float) -> None:
        self._rule = rule
        self._lightest = lightest
        self._breakdowns = 0
        self.failure: Reason | None = None
        self.energy = 0.0
        """p'Ap, or 0 if there is no last direction."""
        self.ended = False

    def direction(self, with_residual: float, with_product: float, energy: float) -> tuple[float, float]:
        """Return alpha and beta for the step alpha (z + beta p), given z'r, z'Ap and z'Az."""
        if self.ended:
            return 0.0, 0.0
        # The cycle varies, so the direction is made conjugate to the last one explicitly.
        beta = -with_product / self.energy if self.energy else 0.0
        self.energy = energy + beta * with_product
        return with_residual / self.energy if self.energy > 0 else 0.0, beta

    def break_down(self) -> None:
        """Count a direction whose energy is not positive."""
        self._breakdowns += 1
        if not math.isfinite(self.energy):
            self.failure = Reason.DIVERGED
        elif self._breakdowns > _MOST_RESTARTS:
            self.failure = Reason.STALLED

    def judge(self, sums: list[float]) -> Measurement:
        """Judge the squares, over all blocks, of r, r / D, the recent steps and x. An end is final."""
        if not self.ended:
            found = measurement(self._rule, sums)
            assert found.distance is not None
            error = self._rule.error(sums)
            excess = doubt(self._rule, sums, sums[2], sums[3], self._lightest)
            converged = found.converged and excess <= 1
            failure = Reason.STALLED if error < _DEEPEST else self.failure
            if math.isnan(found.distance):
                failure = Reason.DIVERGED
            self._found = found._replace(
                converged=converged,
                distance=max(found.distance, excess),
                reason=None if converged else failure,
            )
            self.ended = converged or failure is not None
        return self._found


class _Iteration:
    """The finest level's conjugate gradients. `sums` is this block's share of what `judge` takes."""

    def __init__(self, block: Block, hierarchy: "Hierarchy", goal: Goal) -> None:
        self._block = block
        self._hierarchy = hierarchy
        self._columns = [_Recurrence(rule, hierarchy.strategy.lightest) for rule in goal.rules]
        self._b = packed(goal.b)
        self._x = aligned((hierarchy.top.matrix.size, *self._b.shape[1:]))
        self._x[:] = 0.0 if goal.x0 is None else hierarchy.top.inside(packed(goal.x0))
        self._moves: list[Vector] = []  # the squares of this block's steps
        self.sums = np.ones((4, *self._b.shape[1:]))
        self.sums[2] = math.inf

    def solution(self) -> Vector:
        """Return the iterate in the block's own order."""
        return unpacked(self._hierarchy.top.outside(self._x), len(self._columns))

    def last_solution(self) -> Vector:
        """Return the same in the iterate's own memory, after which the iteration cannot go on."""
        top = self._hierarchy.top
        x = top.outside(self._x, top.scratch(self._x))
        self._x[: len(x)] = x
        return unpacked(self._x[: len(x)], len(self._columns))

    def restart(self, zero: bool = False) -> Step[None]:
        """Begin again from the true residual."""
        top = self._hierarchy.top
        r = top.inside(self._b, top.scratch(self._b))
        if not zero:
            r = yield from top.residual(self._block, self._x, r)
        self.sums = np.concatenate([top.matrix.squares(r), self.sums[2:]])
        if r.ndim > 1 and not zero:
            # A column that overflowed would do so again, and then even a step of length 0 spoils its x.
            r[:, [k for k, column in enumerate(self._columns) if column.failure]] = 0.0
        top.start(r)
        for column in self._columns:
            column.energy = 0.0

    def cycle(self) -> Step[Vector]:
        """Precondition the residual, and return this block's share of the products that `step` takes."""
        return self._hierarchy.top.precondition(self._block, fixed=False)

    def step(self, products: Vector) -> Step[None]:
        """Take one step in each column that has not ended."""
        top = self._hierarchy.top
        weights = np.zeros((2, *products.shape[1:]))
        steps = [
            column.direction(*own) for column, own in zip(self._columns, by_column(products), strict=False)
        ]
        weights.T.flat[: 2 * len(steps)] = steps
        broken = [k for k, column in enumerate(self._columns) if not (column.ended or column.energy > 0)]
        if broken:
            yield from self._break_down(broken, beta=weights[1])
            yield from self.restart()
            return
        self.sums = top.advance(self._x, weights)
        self._moves.append(self.sums[2].copy())
        self.sums[2] = recent_steps(self._moves)

    def judge(self, sums: Vector) -> Measurement:
        """Judge each column. The run goes on while any does, at the pace of the slowest."""
        found = [column.judge(own) for column, own in zip(self._columns, by_column(sums), strict=False)]
        if len(found) == 1:
            return found[0]
        running = [each for each in found if not (each.converged or each.reason)]
        failed = [each for each in found if each.reason]
        worst = max(running or failed or found, key=lambda each: each.distance or 0.0)
        return worst._replace(residual=max(each.residual for each in found))

    def _break_down(self, broken: list[int], beta: Vector) -> Step[None]:
        top = self._hierarchy.top
        # The recurrence for the energy may have cancelled, so only a product with A is evidence.
        p = top.state.z + beta * top.state.p
        product = -(yield from top.residual(self._block, p, np.zeros(p.shape)))
        forms = np.array([(p * product).sum(axis=0), top.matrix.diagonal @ p**2])
        totals = by_column((yield from allreduce(self._block, forms)))
        for k in broken:
            self._columns[k].break_down()
            energy, weight = totals[k]
            if energy < NEGATIVE * weight:
                raise IndefiniteError(
                    f"conjugate gradients met a direction p with p'Ap = {energy / weight:.3g} p'Dp"
                )
