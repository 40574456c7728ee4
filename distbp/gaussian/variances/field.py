"""The mean and the variances of a field given its observations, each to an accuracy that is checked."""

import math
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TypeVar

import numpy as np
import scipy.sparse as sp

from distbp.errors import InputError
from distbp.gaussian.choice import Choice
from distbp.gaussian.conditioning import Conditioned
from distbp.gaussian.matrix import Matrix, Vector
from distbp.gaussian.options import SolveOptions, driver_memory
from distbp.gaussian.result import SolveResult
from distbp.gaussian.solver import solve_columns, system_fingerprint
from distbp.gaussian.validation import IndefiniteError, check_matrix, with_stored_zeros
from distbp.gaussian.variances.inverse import Inverse, in_process
from distbp.gaussian.variances.kriging import Kriging, Levels
from distbp.gaussian.variances.noise import is_dominant
from distbp.gaussian.variances.observations import Observations
from distbp.gaussian.variances.options import VarianceOptions, Variances
from distbp.gaussian.variances.precision import SingularError
from distbp.gaussian.variances.variances import marginalise
from distbp.results import Reason
from distbp.runtime.deadline import Deadline
from distbp.runtime.run import Run

T = TypeVar("T", SolveOptions, VarianceOptions)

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
    deadline: Deadline,
) -> tuple[SolveResult, Variances | None]:
    """Return the solve for the mean of a field with prior mean zero, and the variances if `wanted`."""
    dense, heaviest = True, _PRECISE
    while True:
        kept, later = observations.split(prior, driver_memory(options), dense, heaviest)
        try:
            return _Field(prior, kept, later, options, wanted, deadline).run()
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
        deadline: Deadline,
    ) -> None:
        self.prior, self.kept, self.later = prior, kept, later
        self.options, self.wanted, self.deadline = options, wanted, deadline
        self.heaviness = float(kept.heaviness(prior).max(initial=0.0))
        if len(later.values) and wanted is not None and wanted.method == "min-sum":
            raise InputError(
                "min-sum's beliefs take no dense or very precise observations; use variances=True"
            )

    def run(self) -> tuple[SolveResult, Variances | None]:
        try:
            return self._run()
        except (SingularError, IndefiniteError) as error:
            # If a lighter matrix fails too, the weights are not to blame, and its error is the right one.
            if self.heaviness > _HEAVY:
                weights = self.kept.weights / np.maximum(self.kept.heaviness(self.prior), 1.0)
                lighter = self.kept.reweighted(weights)
                _Field(self.prior, lighter, self.later, self.options, None, self.deadline).run()
                raise _TooPreciseError from error
            raise

    def _run(self) -> tuple[SolveResult, Variances | None]:
        wanted, count = self.wanted, len(self.later.values)
        with Run(self._in_time(self.options)):
            A = self.kept.precision(self.prior, driver_memory(self.options))
        matrix = check_matrix(A)
        levels = Levels(
            with_stored_zeros(matrix, A) if wanted and wanted.covariances else matrix, self.later.rows
        )
        matrix = levels.matrix if len(levels.ties) else matrix
        b = self.kept.force(np.zeros(matrix.size))
        spread, x0 = self._variances(levels.matrix, b)
        with ExitStack() as exits:
            run = exits.enter_context(Run(self._in_time(self.options), system_fingerprint(matrix, b)))
            conditioned = Conditioned(matrix)
            choice = fast = exits.enter_context(closing(Choice(conditioned, self.options, 1 + count)))
            if choice.method.name not in ("multilevel", "exact"):
                fast = exits.enter_context(closing(Choice(conditioned, in_process(self.options), 1 + count)))
            inverse = Inverse(fast, run)
            if spread is None and (self.heaviness > _HEAVY or not self._plainly_proper(matrix)):
                inverse.require_definite()
            solution = solve_columns(choice, b, x0, run)
            if solution.reason == Reason.INTERRUPTED:
                return solution, None if count else spread
            kriging = Kriging(self.later, levels, inverse) if count else None
            x = self._corrected(solution.x, inverse, kriging)
            if kriging and wanted and spread:
                spread = kriging.condition(spread, wanted.seed, wanted.accuracy)
            return replace(solution, x=x, seconds=run.deadline.elapsed), spread

    def _in_time(self, options: T) -> T:
        if options.time_limit is None:
            return options
        return replace(options, time_limit=max(0.0, self.deadline.remaining))

    def _variances(self, matrix: Matrix, b: Vector) -> tuple[Variances | None, Vector | None]:
        if self.wanted is None:
            return None, None
        options = self._in_time(self.wanted)
        if len(self.later.values):
            options = replace(options, accuracy=max(_ACCURACY_SHARE * options.accuracy, 1e-4))
        with Run(options) as run:
            if self.heaviness > _HEAVY:
                with closing(Choice(Conditioned(matrix), in_process(options))) as choice:
                    Inverse(choice, run).require_definite(_ROUNDINGS_FOR_VARIANCES)
            return marginalise(matrix, options, run, b)

    def _plainly_proper(self, matrix: Matrix) -> bool:
        """Say whether the matrix is definite by its structure, or a Laplacian's with every level observed."""
        if _laplacian_like(matrix):
            return True
        prior, rows = self.prior, self.kept.rows
        if not _laplacian_like(prior):
            return bool((2 * prior.diagonal > (1 + 1e-9) * abs(prior.to_scipy()).sum(axis=1)).all())
        if prior.floating is None:
            return True
        nodes = np.flatnonzero(prior.floating >= 0)
        shape = prior.size, prior.floating.max() + 1
        indicators = sp.csr_array((np.ones(len(nodes)), (nodes, prior.floating[nodes])), shape)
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
    return np.count_nonzero(matrix.rows.data > 0) == np.count_nonzero(matrix.diagonal) and is_dominant(matrix)
