"""The block program that runs a method until the true residual of each right-hand side settles the matter.

Whatever a method reports, the residual of the returned vector on the caller's own matrix must meet the rule.
The vector must also be *trusted*: its estimated error is small, or no smaller residual could be told from it.
All blocks hold the same sums, and so take the same decisions.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from distbp.gaussian.accuracy import ERROR_PER_RTOL, relative_error
from distbp.gaussian.deployment import Resident, resident
from distbp.gaussian.errors import InconsistentError
from distbp.gaussian.matrix.equilibration import safe_exponent
from distbp.gaussian.matrix.rows import EPSILON, Vector, read_only
from distbp.gaussian.matrix.spectrum import curvature
from distbp.gaussian.methods.base import Attempt, Goal, Method
from distbp.gaussian.stopping import StopRule, Sums, spent
from distbp.gaussian.system import Columns, System
from distbp.results import Reason
from distbp.runtime.block import Block, SavedArrays, Step
from distbp.runtime.collectives import allreduce
from distbp.runtime.coordinator import Coordinator, Criteria, Measurement

SAVED = "solution"
"""The name of x in a snapshot, where it has the caller's units and numbering."""

# A backward-stable answer with a smaller residual is of use, even if the matrix is singular to rounding.
_USEFUL_RESIDUAL = 1e-5
# A start whose residual is this many times that of zero would only leave its rounding in the answer.
_USELESS_START = 1e6
# Testing a start is worth this many products with the matrix; beyond that, the method does it sooner.
_STEPS_AT_START = 50
# Before a method is set up, its width is unknown.
_WIDTH_AT_START = 64
_GRAVITY: dict[Reason | None, int] = {reason: place for place, reason in enumerate(Reason)}
_STUCK = Reason.STALLED, Reason.DIVERGED


class SolveTask(NamedTuple):
    """One block's part in one pass over all right-hand sides. `b` and `x0` are n x k."""

    b: Vector | None
    """None for the source's own."""
    x0: Vector | None
    atol: float
    criteria: Criteria
    patience: float = math.inf
    halt: Reason | None = None
    """A reason not to iterate, so that only the start is judged. With BUDGET, another pass will follow."""
    equilibrated: bool = False
    """Whether `x0` is in the units of an equilibrated method, as a checkpoint's "x" is."""
    resume: bool = False
    """Whether to go on from the last pass, if the blocks still have its iterate."""
    probe: bool = False
    """Whether to solve for a random b, and find the curvature of the answer."""
    together: bool = True
    """Whether there is memory to solve for several columns at once."""
    write: Any = None
    """Takes this block's part of x."""
    gather: bool = True


class Outcome(NamedTuple):
    """How a pass ended for its worst column. `residual` and `error` are those of `StopRule`.

    If it is `slow`, or else `stuck`, another method stands by, and the driver must decide how to go on.
    """

    x: Any
    reason: Reason
    residual: float = 1.0
    error: float = 1.0
    iterations: int = 0
    rank: tuple[bool, bool, bool, float] = (True, True, True, math.inf)
    """Lower is better."""
    settings: Mapping[str, Any] = {}
    work: int = 0
    """The iterations of this pass, summed over the columns."""
    slow: bool = False
    stuck: bool = False
    curvature: float = math.inf


def solve(block: Block, task: SolveTask) -> Step[Outcome]:
    """Solve for all columns, in panels as wide as the method takes."""
    kept = resident(block)
    b, x0 = yield from _inputs(block, kept, task)
    if x0 is None and task.halt is None:
        yield from kept.ready(block)
    count = b.shape[1]
    width = kept.method.width if kept.is_set_up else _WIDTH_AT_START
    panels = _panels(count, width if task.together else 1, kept.method.narrowest)
    best = np.empty(b.shape) if len(panels) > 1 else b
    outcomes: list[Outcome] = []
    for panel in panels:
        system = yield from System.of(block, kept.operator, b[:, panel], task.criteria.target, task.atol)
        refinement = _Refinement(block, kept, system, task, saving=count == 1)
        outcome = yield from refinement.run(None if x0 is None else x0[:, panel])
        if len(panels) > 1:
            best[:, panel] = outcome.x
        else:
            best = outcome.x
        outcome = outcome._replace(x=None)
        outcomes.append(outcome)
        if outcome.slow or outcome.stuck:
            # The last iterate of conjugate gradients is nearer the solution than one of smaller residual.
            kept.iterate = best if len(panels) > 1 else system.unshifted(refinement.x)
            task = task._replace(halt=Reason.BUDGET)
        elif outcome.reason in (Reason.TIME_LIMIT, Reason.INTERRUPTED):
            task = task._replace(halt=outcome.reason)
    outcome = _worst(outcomes)
    if task.probe:
        found = yield from curvature(block, kept.operator.symmetric, best[:, 0])
        outcome = outcome._replace(curvature=found)
    if task.write or task.gather:
        best = yield from kept.for_driver(block, best)
    if task.write:
        task.write(best[:, 0])
    if task.gather and block.count > 1:
        # The driver only copies it into place, and need not make a writable copy first.
        best = read_only(best, np.float64)
    return outcome._replace(x=best if task.gather else None)


def precondition(block: Block, r: Vector) -> Step[Vector]:
    """Apply the method's approximate inverse of its form as one of the caller's matrix, to one column."""
    kept = resident(block)
    method, scale = (yield from kept.ready(block)), kept.operator.scale
    r = yield from kept.from_driver(block, r)
    r = r if scale is None else r * scale[:, None]
    # A Krylov method's residuals may become too small for single precision.
    exponent = safe_exponent((yield from allreduce(block, max(r.max(initial=0.0), -r.min(initial=0.0)), max)))
    x = yield from method.apply(block, read_only(np.ldexp(r, -exponent) if exponent else r, np.float64))
    x = x if scale is None else x * scale[:, None]
    exponent -= kept.operator.exponent
    return (yield from kept.for_driver(block, np.ldexp(x, exponent) if exponent else x))


def _inputs(block: Block, kept: Resident, task: SolveTask) -> Step[tuple[Vector, Vector | None]]:
    if task.probe:
        diagonal = kept.operator.original.diagonal
        b = (np.random.default_rng(block.index).standard_normal(len(diagonal)) * np.sqrt(diagonal))[:, None]
        b = np.ldexp(b, kept.operator.exponent)
    elif task.b is None:
        assert kept.b is not None
        b = kept.b[:, None]
    else:
        b = yield from kept.from_driver(block, task.b)
    last, kept.iterate = kept.iterate, None
    if task.resume and last is not None:
        return b, last
    return b, None if task.x0 is None else (yield from kept.from_driver(block, task.x0))


def _panels(count: int, width: int, narrowest: int) -> list[slice]:
    starts = list(range(0, count, width))
    if count - starts[-1] < narrowest:
        starts += range(starts[-1] + 1, count)
    return [slice(*ends) for ends in pairwise([*starts, count])]


def _worst(outcomes: list[Outcome]) -> Outcome:
    if len(outcomes) == 1:
        return outcomes[0]
    return max(outcomes, key=lambda outcome: (_GRAVITY[outcome.reason], outcome.residual))._replace(
        residual=max(outcome.residual for outcome in outcomes),
        iterations=max(outcome.iterations for outcome in outcomes),
        rank=max(outcome.rank for outcome in outcomes),
        work=sum(outcome.work for outcome in outcomes),
        slow=any(outcome.slow for outcome in outcomes),
        stuck=any(outcome.stuck for outcome in outcomes),
    )


@dataclass(slots=True)
class _Column:
    """The work on one right-hand side. `sums` and `trusted` are those of its best iterate."""

    index: int
    rule: StopRule
    sums: Sums
    iterations: int
    trusted: bool = False
    reason: Reason | None = None
    margin: float = 1.0
    last_error: float = math.inf

    def rank(self, sums: Sums, trusted: bool) -> tuple[bool, bool, bool, float]:
        # On a badly scaled system, even zero can have a smaller residual than the backward-stable answer.
        met = self.rule.met(sums)
        return not (trusted and met), not met, not (met or self.rule.at_floor(sums)), self.rule.error(sums)

    def is_evident(self, sums: Sums) -> bool:
        """Say whether the residual alone shows the error to be small."""
        return self.rule.conclusive(sums) or self.rule.backward_stable(sums)


class _Refinement:
    """One panel of columns. `x` is the last iterate and `best` the best, each None while it is all zero."""

    def __init__(self, block: Block, kept: Resident, system: System, task: SolveTask, saving: bool) -> None:
        self._block = block
        self._kept = kept
        self._system = system
        self._task = task
        self._saving = saving
        self._columns = [
            _Column(j, rule, system.zero_sums[j], task.criteria.start)
            for j, rule in enumerate(system.rules)
            if rule
        ]
        self.x: Any = None
        self._best: Vector | None = None
        self._judged = False  # whether `best` has been measured, so that a round must beat it
        self._settings: Mapping[str, Any] = {}
        self._slow = False

    def run(self, x0: Vector | None) -> Step[Outcome]:
        columns, task = self._columns, self._task
        if not columns:
            return Outcome(
                np.zeros(self._system.b.shape), Reason.CONVERGED, 0.0, 0.0, rank=(False,) * 3 + (0,)
            )
        yield from self._start(x0)
        together = True
        while active := [column for column in columns if column.reason is None]:
            method = yield from self._kept.ready(self._block)
            together = yield from self._round(method, active[: method.width if together else 1])
        best = np.zeros(self._system.b.shape) if self._best is None else self._best
        unsettled = [column for column in columns if column.reason is not Reason.CONVERGED]
        waiting = task.patience < math.inf and any(column.reason in _STUCK for column in unsettled)
        for column in () if waiting else unsettled:
            yield from self._blame_the_matrix(column, best)
        worst = max(
            unsettled or columns,
            key=lambda column: (_GRAVITY[column.reason], column.sums[0] / column.rule.b_norm**2),
        )
        assert worst.reason
        if worst.reason is Reason.FLOAT64_LIMIT:
            yield from self._record(columns, worst.reason)
        return Outcome(
            (yield from self._system.to_caller(best)),
            worst.reason,
            max(column.rule.residual(column.sums) for column in [worst, *(unsettled and columns)]),
            worst.rule.error(worst.sums),
            max(column.iterations for column in columns),
            max(column.rank(column.sums, column.trusted) for column in unsettled or [worst]),
            self._settings,
            sum(column.iterations - task.criteria.start for column in columns),
            slow=waiting and self._slow,
            stuck=waiting and not self._slow,
        )

    def _start(self, x0: Vector | None) -> Step[None]:
        """Settle the columns whose start is good enough, or all if no iteration is allowed."""
        task, system = self._task, self._system
        limit = task.halt or (yield from spent(self._block, task.criteria.start, task.criteria.maxiter))
        if x0 is None and not (task.atol or limit):
            return
        self._judged = True
        if x0 is not None:
            if task.equilibrated:
                scale = yield from system.operator.equilibration(self._block)
                units = yield from system.units(scale)
                x = np.array(x0) if scale is None or units is None else x0 * scale[:, None] / units
                x = yield from system.shortest(x, slice(None))
            else:
                x = system.from_caller(x0)
            measured, useful = (yield from system.measure(x, slice(None))), np.zeros(x.shape[1], bool)
            for column in self._columns:
                if column.rule.error(measured[column.index]) <= _USELESS_START:
                    column.sums, useful[column.index] = measured[column.index], True
            x[:, ~useful] = 0.0
            self.x = self._best = x if useful.any() else None
        for column in self._columns:
            if column.rule.met(column.sums):
                column.trusted = column.is_evident(column.sums) or (yield from self._starts_well(column))
            column.reason = Reason.CONVERGED if column.trusted else limit
        reasons = {column.reason for column in self._columns}
        if not reasons & {None, Reason.BUDGET}:
            yield from self._record(self._columns, limit if limit in reasons else Reason.CONVERGED)

    def _starts_well(self, column: _Column) -> Step[bool]:
        if self.x is None:
            return False
        b, x = yield from self._system.for_method(self.x[:, [column.index]], [column.index])
        assert x is not None
        return (yield from self._excess_error(column, b[:, 0], x[:, 0], _STEPS_AT_START)) <= 1

    def _excess_error(self, column: _Column, b: Vector, x: Vector, steps: int) -> Step[float]:
        allowed = ERROR_PER_RTOL * column.rule.rtol
        error = yield from relative_error(self._block, self._system.operator, b, x, allowed, steps)
        return error / allowed if allowed else math.inf

    def _round(self, method: Method, active: list[_Column]) -> Step[bool]:
        """Run the method once on some columns, and say whether it can go on taking several at a time."""
        system, task = self._system, self._task
        place: Columns = (
            slice(None) if len(active) == len(system.rules) else [column.index for column in active]
        )
        if method.pinned_margin < 1 and system.operator.scale is None:
            typical = yield from system.operator.typical_diagonal(self._block)
            for column in active:
                if column.rule.b_norm > 1e5 * typical * column.rule.scaled_b_norm:
                    column.margin = min(column.margin, method.pinned_margin)
        fresh = self.x is None or not (
            self._judged or any(column.iterations > task.criteria.start for column in active)
        )
        b, x0 = yield from system.for_method(None if fresh else self.x[:, place], place)
        rules = [system.rule_for_method(column.index, column.margin) for column in active]
        start = max(column.iterations for column in active)
        criteria = task.criteria if start == task.criteria.start else replace(task.criteria, start=start)
        goal = Goal(b, x0, rules, criteria, partial(self._snapshot, place), task.patience)
        attempt = yield from method.solve(self._block, goal)
        self._settings = attempt.settings
        self._slow = attempt.reason in (Reason.STALLED, Reason.MAXITER)
        x = yield from system.shortest(system.unscaled(attempt.x, place), place)
        measured = yield from system.measure(x, place)
        if attempt.reason in (Reason.TIME_LIMIT, Reason.INTERRUPTED):
            limit: Reason | None = attempt.reason
        else:
            limit = yield from spent(self._block, attempt.iterations, criteria.maxiter)
        vouched = method.tests_error and attempt.reason is Reason.CONVERGED
        improved = []
        for j, (column, sums) in enumerate(zip(active, measured, strict=True)):
            known = self._judged or column.iterations > task.criteria.start
            column.iterations = attempt.iterations
            if vouched and column.rule.met(sums):
                column.sums, column.trusted, column.reason = sums, True, Reason.CONVERGED
                improved.append(j)
                continue
            if not math.isfinite(sums[0] + sums[1]):
                x[:, j], sums = 0.0, system.zero_sums[column.index]
            trusted = vouched or column.is_evident(sums)
            if not (trusted or method.tests_error) and column.rule.met(sums):
                trusted = yield from self._estimated_well(column, b[:, j], attempt.x[:, j], sums)
            if not known or column.rank(sums, trusted) < column.rank(column.sums, column.trusted):
                column.sums, column.trusted = sums, trusted
                improved.append(j)
            column.reason = self._verdict(column, sums, attempt, limit, alone=len(active) == 1)
        self._keep(x, active, improved)
        if not method.makes_checks:
            done = all(column.reason is Reason.CONVERGED for column in active)
            yield from self._record(active, Reason.CONVERGED if done else None)
        return attempt.reason is Reason.CONVERGED

    def _keep(self, x: Vector, active: list[_Column], improved: list[int]) -> None:
        """Put the columns `x` of a round into the last iterate, and those that `improved` into the best."""
        shape = self._system.b.shape
        if len(improved) == shape[1]:
            self.x = self._best = x
            return
        last, best = (np.zeros(shape) if v is None else v.copy() for v in (self.x, self._best))
        last[:, [column.index for column in active]] = x
        best[:, [active[j].index for j in improved]] = x[:, improved]
        self.x, self._best = last, best

    def _estimated_well(self, column: _Column, b: Vector, x: Vector, sums: Sums) -> Step[bool]:
        """Say whether the error is small, after a method that has no test of it. If it is not, aim lower."""
        excess = yield from self._excess_error(column, b, x, 1000 + 2 * column.iterations)
        if excess > 1:
            column.margin = column.rule.error(sums) / column.rule.rtol * max(1 / excess / 3, 1e-3)
        return excess <= 1

    def _verdict(
        self, column: _Column, sums: Sums, attempt: Attempt, limit: Reason | None, alone: bool
    ) -> Reason | None:
        """After a round that left these `sums`, return the reason to end the work on a column, if any."""
        rule, error = column.rule, column.rule.error(sums)
        met = rule.met(column.sums)
        if met and column.trusted:
            return Reason.CONVERGED
        gained, column.last_error = error < column.last_error / 2, error
        floor = not met and rule.at_floor(column.sums)
        if floor and (limit or not gained):
            return Reason.FLOAT64_LIMIT
        if limit:
            return limit
        if gained and (floor or attempt.reason is Reason.CONVERGED):
            column.margin = min(column.margin, 0.3)
            return None
        if not (alone or attempt.reason is Reason.CONVERGED or self._task.patience < math.inf):
            # Another column may be what ended the run.
            column.last_error = math.inf
            return None
        return Reason.DIVERGED if attempt.reason is Reason.DIVERGED else Reason.STALLED

    def _snapshot(self, place: Columns, x: Vector) -> SavedArrays:
        system = self._system
        if not self._saving:
            return {}
        return {SAVED: (system.operator.nodes, system.unshifted(system.unscaled(x, place))[:, 0])}

    def _blame_the_matrix(self, column: _Column, best: Vector) -> Step[None]:
        """Raise an `InputError` if a failure shows the matrix to be singular or indefinite."""
        residual = column.rule.residual(column.sums)
        if column.reason not in (Reason.FLOAT64_LIMIT, *_STUCK) or (
            residual < _USEFUL_RESIDUAL and (column.rule.at_floor(column.sums) or residual < 1000 * EPSILON)
        ):
            return
        if (
            yield from self._kept.method.finds_singular(
                self._block, self._kept.operator, best[:, column.index]
            )
        ):
            raise InconsistentError(
                "to the precision of float64 the matrix has a null vector, and b is not orthogonal to it "
                f"(a relative residual of {residual:.2g} remains). Remove that part of b, or fix the "
                "values of enough unknowns"
            )

    def _record(self, columns: list[_Column], reason: Reason | None) -> Step[None]:
        """Make a check for the history, where the method made none."""
        residual = max(column.rule.residual(column.sums) for column in columns)
        coordinator = Coordinator(self._block, Criteria(start=max(column.iterations for column in columns)))
        yield from coordinator.check(0, 0, lambda _: Measurement(residual, False, reason=reason))
