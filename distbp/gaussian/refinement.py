"""Run methods on one right-hand side until its true residual settles the matter.

Whatever a method reports, the residual of the returned vector on the caller's own matrix must meet the rule.
The vector must also be *trusted*: its estimated error is small, or no smaller residual could be told from it.
"""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from distbp.errors import Interrupted, NotConvergedError
from distbp.gaussian.accuracy import ERROR_PER_RTOL, relative_error
from distbp.gaussian.analysis.spectrum import check_curvature
from distbp.gaussian.choice import Choice
from distbp.gaussian.matrix import EPSILON, Vector
from distbp.gaussian.method import Attempt, Goal
from distbp.gaussian.result import FLOAT64_LIMIT
from distbp.gaussian.system import InconsistentError, System
from distbp.results import Progress, Reason
from distbp.runtime.coordinator import Checked
from distbp.runtime.deadline import LimitReached
from distbp.runtime.run import Run

if TYPE_CHECKING:
    from distbp.gaussian.methods.cholesky.method import Exact

# A backward-stable answer with a smaller residual is of use, even if the matrix is singular to rounding.
_USEFUL_RESIDUAL = 1e-5
# A start whose residual is this many times that of zero would only leave its rounding in the answer.
_USELESS_START = 1e6
# A smooth field that hangs from a few pins turns a small residual into an error hundreds of times larger.
_PINNED_MARGIN = 0.01
# Testing a start is worth this many products with the matrix; beyond that, the method does it sooner.
_STEPS_AT_START = 50


@dataclass
class Answer:
    """The best vector for one right-hand side, in the caller's units, and why the work on it ended."""

    x: Vector
    reason: str
    residual: float = 0.0
    error: float = 0.0
    iterations: int = 0
    settings: dict[str, Any] = field(default_factory=dict)


def refine(choice: Choice, b: Vector, x0: Vector | None, run: Run, rtol: float | None = None) -> Answer:
    """Solve for one right-hand side, from the call's checkpoint if it has one, else from `x0`.

    `rtol` replaces the tolerances of the options.
    """
    if run.history:
        run.saved = None  # of the column before
    if not b.any():
        return Answer(np.zeros(len(b)), Reason.CONVERGED)
    return _Refinement(choice, b, x0, run, rtol).run()


class _Refinement:
    def __init__(self, choice: Choice, b: Vector, x0: Vector | None, run: Run, rtol: float | None) -> None:
        self.choice, self.run, self.options = choice, run, choice.options
        tolerances = (self.options.rtol, self.options.atol) if rtol is None else (rtol, 0.0)
        self.system = System(choice.conditioned, b, *tolerances)
        self.rule = self.system.rule
        self.allowed = ERROR_PER_RTOL * self.rule.rtol  # the relative error of x
        self.x = None if x0 is None else self.system.from_caller(x0)
        self.iterations, self.margin, self.settings = 0, 1.0, dict[str, Any]()
        if run.saved is not None and self.options.checkpoint is not None:
            self._resume()
        self.error = math.inf  # of the last round
        self.best: tuple[Vector, Vector] | None = None
        self.trusted = False  # of the best

    def run(self) -> Answer:
        try:
            reason = self._settled_at_start()
            while reason is None:
                reason = self._round()
        except (NotConvergedError, Interrupted):
            # A set-up, or a run after a second Ctrl-C, is cut short with no iterate to return.
            reason = self._spent()
            if reason is None:
                raise
            if self.best is None and self.run.saved is not None:
                self._resume()
        x, sums = self.best or self._measured(self.x)
        if reason in (FLOAT64_LIMIT, Reason.STALLED, Reason.DIVERGED):
            self._blame_the_matrix(x, sums)
        if reason == FLOAT64_LIMIT:
            self._record(sums, Reason.CONVERGED)
        figures = self.rule.residual(sums), self.rule.error(sums), self.iterations
        return Answer(self.system.to_caller(x), reason, *figures, self.settings)

    def _resume(self) -> None:
        assert self.run.saved is not None
        self.x = self.system.from_method(self.run.saved.arrays["x"], self.choice.conditioned.scale)
        self.iterations = self.run.saved.iteration

    def _settled_at_start(self) -> str | None:
        """Return the reason, if the start is good enough or no iteration is allowed."""
        if self.x is None and not (self.rule.atol or self._spent()):
            return None
        x, sums = self._measured(self.x)
        if self.x is not None and (x is not self.x or self.rule.error(sums) > _USELESS_START):
            self.x = None
            x, sums = self._measured(None)
        self.best, self.trusted = (x, sums), self._evident(sums)
        if self.rule.met(sums) and not self.trusted:
            form = self.choice.conditioned.semidefinite
            b, start, _ = self.system.for_method(form, x, 1.0)
            assert start is not None
            self.trusted = relative_error(form, b, start, self.allowed, _STEPS_AT_START) <= self.allowed
        reason = Reason.CONVERGED if self.trusted and self.rule.met(sums) else self._spent()
        if reason:
            self._record(sums, reason)
        return reason

    def _round(self) -> str | None:
        """Run the method once, and return the reason to end or None to go on."""
        self.choice.set_up(self.run)
        method, checks = self.choice.method, len(self.run.history)
        if method.name == "multilevel" and method.matrix.scale is None and self.system.pinned:
            self.margin = min(self.margin, _PINNED_MARGIN)
        b, x0, rule = self.system.for_method(method.matrix, self.x, self.margin)
        attempt = method.solve(Goal(b, x0, rule, self.run, self.iterations, self.choice.patience))
        self.iterations, self.settings = attempt.iterations, attempt.settings
        self.x, sums = self._measured(self.system.from_method(attempt.x, method.matrix.scale))
        trusted = self._evident(sums) or self._estimated_well(attempt, b, sums)
        met, error = trusted and self.rule.met(sums), self.rule.error(sums)
        if len(self.run.history) == checks:
            self._record(sums, Reason.CONVERGED if met else Reason.METHOD)
        if self.best is None or self._rank(sums, trusted) < self._rank(self.best[1], self.trusted):
            self.best, self.trusted = (self.x, sums), trusted
        gained, self.error = error < self.error / 2, error
        floor = self.rule.at_floor(self.best[1]) and (self.trusted or not self.rule.met(self.best[1]))
        return Reason.CONVERGED if met else self._verdict(attempt.stop, floor, gained)

    def _evident(self, sums: Vector) -> bool:
        return self.rule.conclusive(sums) or self.rule.backward_stable(sums)

    def _estimated_well(self, attempt: Attempt, b: Vector, sums: Vector) -> bool:
        """Say whether the error is small. If a method's own test missed that it is not, aim lower."""
        method = self.choice.method
        if method.name in ("multilevel", "exact"):
            return attempt.stop == Reason.CONVERGED
        if not self.rule.met(sums):
            return False
        allowed = self.allowed
        try:
            error = relative_error(method.matrix, b, attempt.x, allowed, 1000 + 2 * self.iterations)
        except LimitReached:
            return False
        if error > allowed:
            self.margin = self.rule.error(sums) / self.rule.rtol * max(allowed / error / 3, 1e-3)
        return error <= allowed

    def _rank(self, sums: Vector, trusted: bool) -> tuple[bool, bool, bool, float]:
        # On a badly scaled system, even zero can have a smaller residual than the backward-stable answer.
        rule = self.rule
        return not (trusted and rule.met(sums)), not rule.met(sums), not rule.at_floor(sums), rule.error(sums)

    def _measured(self, x: Vector | None) -> tuple[Vector, Vector]:
        """Return `x` and its residual's sums; those of zero if `x` is None or has overflowed."""
        if x is not None:
            sums = self.system.measure(x)
            if np.isfinite(sums[:2]).all():
                return x, sums
        zero = np.zeros(len(self.system.b))
        return zero, self.system.measure(zero)

    def _verdict(self, stop: Reason, floor: bool, gained: bool) -> str | None:
        spent = self._spent()
        if floor and (spent or not gained):
            return FLOAT64_LIMIT
        if spent:
            return spent
        if gained and (floor or stop == Reason.CONVERGED):
            self.margin = min(self.margin, 0.3)
            return None
        if not self.choice.reconsider(self.run, slow=stop in (Reason.STALLED, Reason.MAXITER)):
            return Reason.DIVERGED if stop == Reason.DIVERGED else Reason.STALLED
        if self.choice.switched_from:
            # Elimination must not inherit the rounding of an iterate that has drifted far.
            self.x, self.error = None, math.inf
        return None

    def _spent(self) -> Reason | None:
        if self.run.stopping:
            return Reason.INTERRUPTED
        if self.run.deadline.remaining <= 0:
            return Reason.TIME_LIMIT
        maxiter = self.options.maxiter
        return Reason.MAXITER if maxiter is not None and self.iterations >= maxiter else None

    def _blame_the_matrix(self, x: Vector, sums: Vector) -> None:
        """Raise an `InputError` if the failure shows the matrix to be singular or indefinite."""
        residual, method = self.rule.residual(sums), self.choice.method
        if residual < _USEFUL_RESIDUAL and (self.rule.at_floor(sums) or residual < 1000 * EPSILON):
            return
        if method.name == "exact":
            singular = not cast("Exact", method).factorisation.roundings_from_singular(self.run)
        else:
            singular = check_curvature(self.choice.conditioned.shifted, x) < 0.5
        if singular:
            raise InconsistentError(
                "to the precision of float64 the matrix has a null vector, and b is not orthogonal to it "
                f"(a relative residual of {residual:.2g} remains). Remove that part of b, or add a small "
                "multiple of the identity to the matrix"
            )

    def _record(self, sums: Vector, stop: Reason) -> None:
        progress = Progress(self.iterations, self.rule.residual(sums), self.run.deadline.elapsed)
        self.run.handle(Checked(progress, stop))
        self.run.end()
