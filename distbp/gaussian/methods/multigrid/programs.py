"""The block programs of the multilevel method: set-up, conjugate gradients, and one fixed cycle."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from distbp.gaussian.accuracy import ERROR_PER_RTOL
from distbp.gaussian.blocks import BlockMatrix
from distbp.gaussian.matrix import EPSILON, Rows, Vector, read_only
from distbp.gaussian.method import measurement
from distbp.gaussian.methods.multigrid.coarsest import NEGATIVE
from distbp.gaussian.methods.multigrid.hierarchy import Hierarchy, Summary
from distbp.gaussian.methods.multigrid.ranges import Numbering
from distbp.gaussian.stopping import StopRule
from distbp.gaussian.validation import IndefiniteError
from distbp.results import Reason
from distbp.runtime.block import Block, Request, Step
from distbp.runtime.collectives import allreduce
from distbp.runtime.coordinator import Coordinator, Criteria, Measurement, Status

# The coarse levels that wait are built if, after a trial, the smoother alone needs too many more iterations.
_TRIAL, _TOO_MANY = 16, 40
# The updated residual goes on falling after the true one has stopped, so it is not followed below this.
_DEEPEST = EPSILON / 100
# The steps over this last share of the iterations, and at least the last two, stand for the error.
_RECENT = 0.1
# Where rounding has spoilt the recurrences, starting afresh from the true residual helps a few times.
_MOST_RESTARTS = 3


class Task(NamedTuple):
    """One block's share of a solve.

    With `verify`, success is declared from the true residual, for a caller that cannot measure it.
    """

    b: Vector
    x0: Vector | None
    rule: StopRule
    criteria: Criteria
    verify: bool = False


class RowRange(NamedTuple):
    """Consecutive rows with their global columns, from which an actor cuts its own block."""

    rows: Rows
    numbering: Numbering
    scale: Vector

    @property
    def nodes(self) -> slice:
        """The rows' global ids."""
        return self.numbering.own

    def matrix(self) -> BlockMatrix:
        """Return the block."""
        matrix = self.numbering.block([self.rows])
        return replace(matrix, scale=read_only(self.scale, np.float64))


def set_up(block: Block, payload: tuple[BlockMatrix | RowRange, float]) -> Step[list[Summary]]:
    """Build the hierarchy of a block, with a given c or else 0, and return its summary."""
    share, c = payload
    block.store.pop("hierarchy", None)
    hierarchy = block.store["hierarchy"] = Hierarchy(
        share.matrix() if isinstance(share, RowRange) else share, c
    )
    del payload, share
    yield from hierarchy.build(block)
    return hierarchy.summaries


def solve(block: Block, task: Task) -> Step[tuple[Vector, Status, list[Summary]]]:
    """Return the block's share of x, the last status, and the summary of the hierarchy as it now is."""
    hierarchy: Hierarchy = block.store["hierarchy"]
    x, status = yield from iterate(block, task, lambda at, x: block.save(at, {"x": (hierarchy.nodes, x)}))
    # A share is only ever copied into the whole, and a read-only one is not copied on its way there.
    return x if block.count == 1 else read_only(x, np.float64), status, hierarchy.summaries


def precondition(block: Block, r: Vector) -> Step[Vector]:
    """Return the block's share of one fixed cycle applied to `r`."""
    hierarchy: Hierarchy = block.store["hierarchy"]
    if hierarchy.shallow:
        yield from hierarchy.deepen(block)
    hierarchy.top.start(hierarchy.inside(r))
    yield from hierarchy.top.precondition(block, fixed=True)
    return hierarchy.outside(hierarchy.top.z.copy())


def iterate(block: Block, task: Task, save: Callable[[int, Vector], None]) -> Step[tuple[Vector, Status]]:
    """Run flexible conjugate gradients until the coordinator ends the run."""
    hierarchy: Hierarchy = block.store["hierarchy"]
    run = _Iteration(block, hierarchy, task)
    coordinator = Coordinator(block, task.criteria)
    sums = yield from run.restart(zero=task.x0 is None)
    iterations = 0
    while True:
        block.stats.residual = task.rule.residual(sums)
        status = yield from coordinator.check(iterations, sums, run.judge)
        if status.save:
            save(status.iteration, hierarchy.outside(run.x))
        if status.reason:
            return hierarchy.outside(run.x), status
        if hierarchy.shallow and iterations >= _TRIAL and status.forecast > _TOO_MANY:
            yield from hierarchy.deepen(block)
            yield from run.restart()
        sums = yield from run.step(sums)
        iterations += 1
        yield Request.SWEPT


class _Iteration:
    """The finest level's conjugate gradients, and the reasons for which it cannot go on."""

    def __init__(self, block: Block, hierarchy: Hierarchy, task: Task) -> None:
        self._block, self._hierarchy, self._task = block, hierarchy, task
        self.x = np.zeros(len(task.b)) if task.x0 is None else hierarchy.inside(task.x0).copy()
        self._stop: Reason | None = None
        self._verified = math.inf
        self._breakdowns = 0
        self._moves: list[float] = []  # the squares of this block's steps
        self._steps = np.array([math.inf, 1.0])

    def restart(self, zero: bool = False) -> Step[Vector]:
        """Begin again from the true residual, and return this block's sums for `judge`."""
        top, r = self._hierarchy.top, self._hierarchy.inside(self._task.b)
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
        sums = np.append([plain, scaled], self._steps)
        return (yield from self._verify(sums)) if self._task.verify else sums

    def judge(self, sums: Vector) -> Measurement:
        """Judge the squares, over all blocks, of r, r / D, the recent steps and x."""
        rule, doubt = self._task.rule, self._doubt(sums)
        found = measurement(rule, sums)
        assert found.distance is not None
        return found._replace(
            converged=found.converged and doubt <= 1,
            distance=max(found.distance, doubt),
            stop=Reason.STALLED if rule.error(sums) < _DEEPEST else self._stop,
        )

    def _doubt(self, sums: Vector) -> float:
        """Return the factor by which the estimated error of x is too large."""
        rule = self._task.rule
        if self._verified < math.inf or rule.conclusive(sums):
            return 0.0
        steps = math.sqrt(sums[2] / sums[3]) if sums[2] < sums[3] else 1.0
        # Light directions move x only once the residual has come down to their level.
        hidden = rule.error(sums) / max(self._hierarchy.lightest, EPSILON)
        doubt = max(steps, hidden) / (ERROR_PER_RTOL * max(rule.rtol, EPSILON))
        return min(doubt, rule.error(sums) / rule.conclusive_error)

    def _verify(self, sums: Vector) -> Step[Vector]:
        """Where the updated residual would end the run, go on from the true one while that still falls."""
        rule, total = self._task.rule, (yield from allreduce(self._block, sums))
        if not ((rule.met(total) and self._doubt(total) <= 1) or rule.error(total) < EPSILON):
            return sums
        sums = yield from self.restart()
        error = rule.error((yield from allreduce(self._block, sums)))
        if not error < self._verified / 2:
            self._stop = Reason.METHOD
        self._verified = error
        return sums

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
