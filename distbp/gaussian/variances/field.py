"""A field given its observations and constraints: its mean and variances, each to a checked accuracy."""

import math
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

import numpy as np
import scipy.sparse as sp

from distbp.errors import InputError
from distbp.gaussian.deployment import Deployment
from distbp.gaussian.driver import Driver
from distbp.gaussian.errors import IndefiniteError, SingularError
from distbp.gaussian.matrix.blocks import ALONE, alone
from distbp.gaussian.matrix.checks import Matrix, check_matrix
from distbp.gaussian.matrix.rows import Vector
from distbp.gaussian.matrix.spectrum import is_dominant
from distbp.gaussian.options import SolveOptions
from distbp.gaussian.result import SolveResult, concluded
from distbp.gaussian.variances.choice import factor_for, marginalise
from distbp.gaussian.variances.constraints import Problem
from distbp.gaussian.variances.exact import Factored, caveat_at
from distbp.gaussian.variances.inverse import LEAST_ROUNDINGS, Inverse, fast_driver
from distbp.gaussian.variances.kriging import Kriging
from distbp.gaussian.variances.observations import Observations
from distbp.gaussian.variances.options import VarianceOptions, Variances
from distbp.gaussian.variances.ties import Ties
from distbp.results import Reason
from distbp.runtime.run import Run

T = TypeVar("T")

# At the default `rtol` or below: the mean's error in standard deviations, and a solve's relative error.
_MEAN_ERROR, _SOLVE_ERROR = 0.01, 1e-5
# From this weight against the prior's, observations in the matrix cost the prior digits that matter.
_HEAVY = 1e6
# Kriging takes those beyond the first weight; or the second, if the prior had no digits to spare.
_PRECISE, _OUTWEIGHING = 1e10, 10.0
# With such observations, variances need the matrix to be this many roundings from a singular one.
_ROUNDINGS_FOR_VARIANCES = 1e3
_GAIN_RTOL, _CORRECTION_RTOL = 1e-11, 1e-6
_MOST_CORRECTIONS = 20


def with_field(problem: Problem, options: SolveOptions, run: Run, work: Callable[["Field"], T]) -> T:
    """Do the `work`; and again with fewer observations in the matrix, if their weights make it fail."""
    prior, heaviest = problem.prior, _PRECISE
    while True:
        kept, later = problem.observations.split(prior, run.memory(driver=True), heaviest)
        heaviness = kept.heaviness(prior)
        try:
            with Field(problem, kept, later, options, run) as field:
                return work(field)
        except (SingularError, IndefiniteError):
            if heaviness.max(initial=0.0) <= _HEAVY:
                raise
            # If a lighter matrix fails too, the weights are not to blame, and its error is the right one.
            lighter = kept.reweighted(kept.weights / np.maximum(heaviness, 1.0))
            with Field(problem, lighter, later, options, run) as field:
                field.prepare(None)
        except _TooPreciseError:
            pass
        if heaviest == _OUTWEIGHING:
            raise _TooPreciseError
        heaviest = _OUTWEIGHING


class _TooPreciseError(InputError):
    def __init__(self) -> None:
        super().__init__(
            "the observations are too precise for float64 to combine them with the prior, and too many to "
            "condition on one by one; raise noise_std, or subtract a common offset through mean"
        )


class Field(ExitStack):
    """A problem whose matrix holds the `kept` observations. Constraints and the `later` ones are kriged.

    `prepare` or `factorise` comes first. With `flat`, the field may be improper.
    """

    kriging: Kriging

    def __init__(
        self,
        problem: Problem,
        kept: Observations,
        later: Observations,
        options: SolveOptions,
        run: Run,
        flat: bool = False,
    ) -> None:
        super().__init__()
        self.problem = problem
        self.factor: Factored | None = None
        self._kept = kept
        self._later = problem.constraints.rest.followed_by(later)
        self._options = options
        self._run = run
        self._flat = flat
        self._heavy = kept.heaviness(problem.prior).max(initial=0.0) > _HEAVY
        self._kriged = flat or len(self._later.values) > 0

    def _tie(self, zeros: bool, pairs: sp.csr_array | None = None) -> None:
        matrix = self.problem.prior
        if len(self._kept.values) or pairs is not None or matrix.profile.tally.zeros:
            matrix = check_matrix(self._kept.precision(matrix, self._run, pairs), zeros=zeros)
        self._ties = Ties(matrix, self._later, self._flat, self._run)

    def prepare(self, wanted: VarianceOptions | None) -> None:
        """Refuse an improper field, and get ready for the mean and any variances that are `wanted`."""
        if self._kriged and wanted and wanted.method == "min-sum":
            raise InputError(
                "min-sum's beliefs take no constraints, nor dense or very precise observations; use "
                "another method for the variances"
            )
        self._tie(zeros=bool(wanted and wanted.covariances))
        least = _ROUNDINGS_FOR_VARIANCES if wanted and self._heavy else LEAST_ROUNDINGS
        if wanted:
            with self._run.nested(wanted, visible=True) as run:
                self.factor = factor_for(self._ties.source, wanted, run, self)
        # Every method for the variances refuses a singular matrix itself.
        unchecked = (self._kriged or not wanted) and not self.factor
        if not self.factor and (self._heavy or (unchecked and not self._plainly_proper())):
            try:
                self._inverse.require_definite(least)
            except SingularError:
                if not self._kriged:
                    raise
                self.close()
                del self._inverse, self._driver
                self._place(self._deploy(inverse=False), "observe the field where its prior is flat")
        self._krige(least)

    def factorise(self, remedy: str, pairs: sp.csr_array | None = None, flops: float = math.inf) -> bool:
        """Get ready with a factor, whose pattern joins the nodes of each row of `pairs`.

        Say False instead if with those it takes more than `flops`, or does not fit.
        """
        self._tie(pairs is not None, pairs)
        deployment = self._deploy(inverse=pairs is not None)
        if pairs is not None and not (
            deployment.analyse(self._run, flops).flops <= flops and deployment.fits(self._run)
        ):
            deployment.close()
            return False
        factor = self._place(deployment, remedy)
        self._krige(_ROUNDINGS_FOR_VARIANCES if self._heavy else LEAST_ROUNDINGS)
        if pairs is None:
            caveat_at(factor.roundings())
        return True

    def _deploy(self, inverse: bool) -> Deployment:
        return self.enter_context(
            closing(Deployment("exact", self._ties.source, self._options, 0.0, inverse))
        )

    def _place(self, deployment: Deployment, remedy: str) -> Factored:
        deployment.place(self._run, remedy)
        self.factor = Factored(deployment, self._run)
        return self.factor

    def _krige(self, least: float) -> None:
        if self.factor and self._kriged:
            self._ties.complete(self.factor)
        self.kriging = Kriging(self._later, self._ties, self._solve, self._flat)
        if self.kriging.roundings < least or (
            self.factor and self._heavy and self.factor.roundings() < least
        ):
            raise SingularError

    @cached_property
    def _driver(self) -> Driver:
        columns = 1 if self.factor else 1 + len(self._later.values)
        return self.enter_context(closing(Driver(self._ties.source, self._options, columns)))

    @cached_property
    def _inverse(self) -> Inverse:
        driver = self._driver
        if not driver.active.kind.scalable:
            driver = self.enter_context(
                fast_driver(driver.source, self._options, 1 + len(self._later.values))
            )
        return Inverse(driver, self._run)

    def _solve(self, b: Vector, rtol: float = _GAIN_RTOL) -> Vector:
        return self.factor.solve(b) if self.factor else self._inverse(b, rtol)

    def _plainly_proper(self) -> bool:
        """Say whether the matrix is definite by its structure, or a Laplacian's with every level observed."""
        if _laplacian_like(self._ties.source.matrix):
            return True
        prior, rows = self.problem.prior, self._kept.rows
        if not _laplacian_like(prior):
            return bool((2 * prior.diagonal > (1 + 1e-9) * abs(prior.to_scipy()).sum(axis=1)).all())
        if prior.null_space is None:
            return True
        labels = prior.null_space.labels
        nodes = np.flatnonzero(labels >= 0)
        shape = prior.size, labels.max() + 1
        indicators = sp.csr_array((np.ones(len(nodes)), (nodes, labels[nodes])), shape)
        terms = abs(rows) @ indicators
        seen = (abs(rows @ indicators) > 0.5 * terms)[np.diff(terms.indptr) == 1]
        return bool(seen.sum(axis=0).all())

    def log_det(self) -> float | None:
        """Return that of the precision where the constraints leave the field free, if it is at hand."""
        factor = self.factor
        if not factor and "_driver" in vars(self):
            active = self._driver.active
            factor = Factored(active, self._run) if active.direct and active.description else None
        if not factor or self.kriging.redundant:
            return None
        constraints, weights = self.problem.constraints, self._later.weights
        fixed = self.problem.prior.diagonal[constraints.fixed]
        rest = np.log(weights[np.isfinite(weights)]).sum() - np.log(fixed).sum() - constraints.log_gram
        return factor.log_det() + self.kriging.log_det + float(rest)

    def variances(self, options: VarianceOptions) -> Variances:
        """Return the variances, with draws of mean zero."""
        factor = None if options.method == "estimate" else self.factor
        kriged = self.kriging.forecast() if self._kriged and not factor else None
        with self._run.nested(options, visible=True) as run:
            spread = marginalise(self._ties.source, factor, options, run, kriged)
        if self._kriged:
            spread = self.kriging.condition(spread, options.seed)
            spread = replace(spread, note=spread.note + caveat_at(self.kriging.roundings))
        if kriged and spread.converged and _relative_error(spread) > 1.01 * options.accuracy:
            note = f"{spread.note}, and a larger one where constraints or observations leave little variance"
            spread = replace(spread, note=note, reason=Reason.STALLED)
        fixed = self.problem.constraints.fixed
        for values in (spread.values, spread.stderr, spread.samples):
            if values is not None:
                values[..., fixed] = 0.0
        if spread.covariances is not None and len(fixed):
            spread.covariances.data[np.isin(spread.covariances.indices, fixed)] = 0.0
        return replace(spread, log_det=self.log_det() if factor else None, seconds=self._run.deadline.elapsed)

    def solution(self) -> SolveResult:
        """Return the solve for the mean, by the method that the options name."""
        run, driver, b = self._run, self._driver, self._residual(np.zeros(self.problem.prior.size))
        driver.resume(b, run)
        outcome = driver.solve(b[:, None], self.factor.solve(b[:, None]) if self.factor else None, run)
        solution = concluded(outcome._replace(x=outcome.x[:, 0]), driver, run)
        if solution.reason == Reason.INTERRUPTED:
            return solution
        return replace(solution, x=self.mean(solution.x), seconds=run.deadline.elapsed)

    def _residual(self, x: Vector) -> Vector:
        # It keeps the prior and the observations apart, so it has the digits that their sum lost.
        problem = self.problem
        return problem.force + self._kept.force(x) - problem.prior.to_scipy() @ x + self.kriging.force()

    def mean(self, start: Vector | None = None) -> Vector:
        """Refine the mean until its error in the energy norm, which bounds that in deviations, is small."""
        x = np.zeros(self.problem.prior.size) if start is None else start
        looseness = max(1.0, self._options.rtol / SolveOptions.rtol)
        allowed, before = _MEAN_ERROR * looseness / 2, math.inf
        for step in range(_MOST_CORRECTIONS):
            x[self.problem.constraints.fixed] = 0.0
            r = self._residual(x)
            if not (step or start is None or self._kriged or self._heavy):
                bound = _SOLVE_ERROR * looseness * np.linalg.norm(x) * np.linalg.norm(r)
                if bound <= allowed**2 or self._options.atol:
                    return x
            change = self._solve(r, _CORRECTION_RTOL)
            x = self.kriging.correct(x + change, r)
            if self._kriged and not step:
                continue
            self.kriging.check_consistent(x)
            error = math.sqrt(abs(change @ r))
            if error <= allowed:
                x[self.problem.constraints.fixed] = 0.0
                return x
            if error > before:
                break
            before = error
        raise _TooPreciseError

    def energy(self, mean: Vector) -> float:
        """Return the prior's energy and the weighted squared misfits at what `mean` returned."""
        problem, kept = self.problem, self._kept
        own = problem.energy + mean @ (problem.prior.to_scipy() @ mean - 2 * problem.force)
        return float(own + kept.weights @ kept.misfit(mean) ** 2 + self.kriging.energy())


def _relative_error(spread: Variances) -> float:
    assert spread.stderr is not None
    return math.sqrt(np.mean((spread.stderr / np.maximum(spread.values, spread.stderr + 1e-300)) ** 2))


def _laplacian_like(matrix: Matrix) -> bool:
    """Say whether the matrix is dominant with no positive coupling, and so singular only where it floats."""
    unsigned = matrix.profile.tally.positives == np.count_nonzero(matrix.diagonal)
    return bool(unsigned) and alone(is_dominant(ALONE, matrix.local))
