"""The mean and the variances of a field given its observations, each to an accuracy that is checked."""

import math
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from distbp.errors import InputError
from distbp.gaussian.driver import Driver
from distbp.gaussian.errors import IndefiniteError, SingularError
from distbp.gaussian.matrix.blocks import ALONE, alone
from distbp.gaussian.matrix.checks import Matrix, check_matrix
from distbp.gaussian.matrix.rows import Vector
from distbp.gaussian.matrix.sources import InMemory
from distbp.gaussian.matrix.spectrum import is_dominant
from distbp.gaussian.options import SolveOptions
from distbp.gaussian.result import SolveResult, concluded
from distbp.gaussian.variances.inverse import Inverse, fast_driver
from distbp.gaussian.variances.kriging import Kriging, Levels
from distbp.gaussian.variances.observations import Observations
from distbp.gaussian.variances.options import VarianceOptions, Variances
from distbp.gaussian.variances.variances import marginalise
from distbp.results import Reason
from distbp.runtime.run import Run

# At the default `rtol` or below: the mean's error in standard deviations, and a solve's relative error.
_MEAN_ERROR, _SOLVE_ERROR = 0.01, 1e-5
# From this weight against the prior's, observations in the matrix cost the prior digits that matter.
_HEAVY = 1e6
# Kriging takes those beyond the first weight; or the second, if the prior had no digits to spare.
_PRECISE, _OUTWEIGHING = 1e10, 10.0
# With such observations, variances need the matrix to be this many roundings from a singular one.
_ROUNDINGS_FOR_VARIANCES = 1e3
# Kriging lowers the variances but not their standard errors, so an estimate aims at this share of `accuracy`.
_ACCURACY_SHARE = 0.7
_CORRECTION_RTOL = 1e-6
_MOST_CORRECTIONS = 20


def condition(
    prior: Matrix,
    observations: Observations,
    options: SolveOptions,
    wanted: VarianceOptions | None,
    run: Run,
) -> tuple[SolveResult, Variances | None]:
    """Return the solve for the mean of a field with prior mean zero, and the variances if `wanted`."""
    dense, heaviest = True, _PRECISE
    while True:
        kept, later = observations.split(prior, run.memory(driver=True), dense, heaviest)
        try:
            return _Field(prior, kept, later, options, wanted, run).result()
        except SingularError:
            # The dense observations may be what makes the posterior proper.
            if len(kept.values) == len(observations.values):
                raise
            dense = False
        except _TooPreciseError:
            if heaviest == _OUTWEIGHING:
                raise
            heaviest = _OUTWEIGHING


class _TooPreciseError(InputError):
    def __init__(self) -> None:
        super().__init__(
            "the observations are too precise for float64 to combine them with the prior, and too many to "
            "condition on one by one; raise noise_std, or subtract a common offset through mean"
        )


class _Field:
    """A prior with the observations that are `kept` in its matrix, and those to condition on `later`."""

    def __init__(
        self,
        prior: Matrix,
        kept: Observations,
        later: Observations,
        options: SolveOptions,
        wanted: VarianceOptions | None,
        run: Run,
    ) -> None:
        self.prior = prior
        self.kept = kept
        self.later = later
        self.options = options
        self.wanted = wanted
        self.run = run
        self.heaviness = float(kept.heaviness(prior).max(initial=0.0))
        if len(later.values) and wanted is not None and wanted.method == "min-sum":
            raise InputError(
                "min-sum's beliefs take no dense or very precise observations; use variances=True"
            )

    def result(self) -> tuple[SolveResult, Variances | None]:
        try:
            return self._result()
        except (SingularError, IndefiniteError) as error:
            # If a lighter matrix fails too, the weights are not to blame, and its error is the right one.
            if self.heaviness > _HEAVY:
                weights = self.kept.weights / np.maximum(self.kept.heaviness(self.prior), 1.0)
                lighter = self.kept.reweighted(weights)
                _Field(self.prior, lighter, self.later, self.options, None, self.run).result()
                raise _TooPreciseError from error
            raise

    def _result(self) -> tuple[SolveResult, Variances | None]:
        run, wanted, count = self.run, self.wanted, len(self.later.values)
        A = self.kept.precision(self.prior, run)
        levels = Levels(check_matrix(A, zeros=bool(wanted and wanted.covariances)), self.later.rows)
        source = InMemory(levels.matrix)
        b = self.kept.force(np.zeros(source.size))
        spread, x0 = self._variances(source, b)
        with ExitStack() as exits:
            driver = fast = exits.enter_context(closing(Driver(source, self.options, 1 + count)))
            driver.resume(b, run)
            if not driver.active.kind.scalable:
                fast = exits.enter_context(fast_driver(source, self.options, 1 + count))
            inverse = Inverse(fast, run)
            if spread is None and (self.heaviness > _HEAVY or not self._plainly_proper(levels.matrix)):
                inverse.require_definite()
            outcome = driver.solve(b[:, None], None if x0 is None else x0[:, None], run)
            solution = concluded(outcome._replace(x=outcome.x[:, 0]), driver, run)
            if solution.reason == Reason.INTERRUPTED:
                return solution, None if count else spread
            kriging = Kriging(self.later, levels, inverse) if count else None
            x = self._corrected(solution.x, inverse, kriging)
            if kriging and wanted and spread:
                spread = kriging.condition(spread, wanted.seed, wanted.accuracy)
            return replace(solution, x=x, seconds=run.deadline.elapsed), spread

    def _variances(self, source: InMemory, b: Vector) -> tuple[Variances | None, Vector | None]:
        options = self.wanted
        if options is None:
            return None, None
        if len(self.later.values):
            options = replace(options, accuracy=max(_ACCURACY_SHARE * options.accuracy, 1e-4))
        if self.heaviness > _HEAVY:
            with fast_driver(source, options) as driver:
                Inverse(driver, self.run).require_definite(_ROUNDINGS_FOR_VARIANCES)
        with self.run.nested(options, visible=True) as run:
            return marginalise(source, options, run, b)

    def _plainly_proper(self, matrix: Matrix) -> bool:
        """Say whether the matrix is definite by its structure, or a Laplacian's with every level observed."""
        if _laplacian_like(matrix):
            return True
        prior, rows = self.prior, self.kept.rows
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

    def _corrected(self, x: Vector, inverse: Inverse, kriging: Kriging | None) -> Vector:
        """Refine the mean until its error in the energy norm, which bounds that in deviations, is small.

        The residual keeps the prior and the observations apart, so it has the digits that their sum lost.
        """
        looseness = max(1.0, self.options.rtol / SolveOptions.rtol)
        allowed, before = _MEAN_ERROR * looseness / 2, math.inf
        for step in range(_MOST_CORRECTIONS):
            r = self.kept.force(x) - self.prior.to_scipy() @ x + (kriging.force() if kriging else 0.0)
            if not (step or kriging or self.heaviness > _HEAVY):
                bound = _SOLVE_ERROR * looseness * np.linalg.norm(x) * np.linalg.norm(r)
                if bound <= allowed**2 or self.options.atol:
                    return x
            change = inverse(r, _CORRECTION_RTOL)
            x = kriging.correct(x + change, r) if kriging else x + change
            if kriging and not step:
                continue
            if kriging:
                kriging.check_consistent(x)
            error = math.sqrt(abs(change @ r))
            if error <= allowed:
                return x
            if error > before:
                break
            before = error
        raise _TooPreciseError


def _laplacian_like(matrix: Matrix) -> bool:
    """Say whether the matrix is dominant with no positive coupling, and so singular only where it floats."""
    unsigned = matrix.profile.tally.positives == np.count_nonzero(matrix.diagonal)
    return bool(unsigned) and alone(is_dominant(ALONE, matrix.local))
