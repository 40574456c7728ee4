"""Marginal variances of a Gaussian field: exact where that is affordable, and estimated elsewhere."""

import math
import warnings
from contextlib import closing
from typing import Any

import numpy as np

from distbp.errors import InputError
from distbp.gaussian.matrix import EPSILON, Matrix, Vector
from distbp.gaussian.methods.cholesky.factorisation import FLOPS_PER_SECOND, Factorisation
from distbp.gaussian.options import driver_memory
from distbp.gaussian.validation import with_stored_zeros
from distbp.gaussian.variances.noise import is_dominant
from distbp.gaussian.variances.options import VarianceOptions, Variances
from distbp.gaussian.variances.precision import (
    LEAST_ROUNDINGS,
    SingularError,
    check_precision,
    for_iteration,
    require_proper,
)
from distbp.resources import format_bytes
from distbp.runtime.run import Run

# `auto` factors if that takes a few minutes of one core at most, or no longer than the estimator would, whose
# draws are far slower and less informative where the matrix is not diagonally dominant.
_AFFORDABLE_FLOPS = 1e12
_CHEAP_PER_ENTRY, _DOMINANT_PER_ENTRY, _OTHER_PER_ENTRY = 5e3, 4e4, 1e6
# The relative error from rounding beyond which "exact" needs a warning.
_DOUBTFUL = 1e-4


def variances(A: Any, **options: Any) -> Variances:
    """Return the marginal variances of the Gaussian field with precision matrix `A`.

    Parameters
    ----------
    A : sparse matrix or array
        Symmetric and positive definite.
    method : {"auto", "exact", "estimate", "min-sum"}
        ``"auto"`` is exact unless that would not fit in memory or take many minutes. Then it estimates,
        without bias and with standard errors. ``"min-sum"`` gives the beliefs of message passing, which on
        a graph with loops are not the true variances.
    covariances : bool
        Also return the covariance at each stored entry of `A`. This needs the exact method.
    samples : int
        Also return this many draws from the field. They depend on `seed`, the method and the blocks.
    accuracy : float
        An estimate runs until the root mean square of its relative standard errors is this small.
        The default is 0.02.
    **options
        `workers`, `cluster`, `blocks`, `partitioner`, `time_limit`, `memory_limit`, `seed`, `callback` and
        `progress`, as in `distbp.solve`. `maxiter` limits an estimate's samples. Min-sum also takes `c`,
        `sweep`, `damping` and `rtol`.

    Returns
    -------
    Variances
        With `values`, `exact`, `stderr`, `log_det`, `covariances` and `samples`.

    Raises
    ------
    InputError
        If `A` is singular or indefinite, or the chosen method does not fit in memory.
    NotConvergedError
        If the time runs out before there is an answer, or an iterative method fails.

    Examples
    --------
    >>> v = variances([[2.0, -1.0], [-1.0, 2.0]], covariances=True)
    >>> v.values.round(4), v.exact, round(v.log_det, 4)
    (array([0.6667, 0.6667]), True, 1.0986)
    >>> float(v.covariances[0, 1].round(4))
    0.3333
    """
    parsed = VarianceOptions.parse(options)
    with Run(parsed) as run:
        matrix = with_stored_zeros(check_precision(A), A) if parsed.covariances else check_precision(A)
        return run.deliver(marginalise(matrix, parsed, run)[0])


def marginalise(
    matrix: Matrix, options: VarianceOptions, run: Run, b: Vector | None = None
) -> tuple[Variances, Vector | None]:
    """Return the variances, and A^-1 b if there is a `b` and a factor was made on the way."""
    require_proper(matrix)
    if options.grid is not None and math.prod(options.grid) != matrix.size:
        raise InputError(
            f"the grid has {math.prod(options.grid):,} points, but the matrix has {matrix.size:,} rows"
        )
    needed = 3 * 8 * options.samples * matrix.size
    if needed > driver_memory(options):
        raise InputError(
            f"{options.samples:,} samples need {format_bytes(needed)} of memory, but only "
            f"{format_bytes(driver_memory(options))} are allowed; draw fewer at a time, with different seeds"
        )
    if options.method == "min-sum":
        from distbp.gaussian.variances.beliefs import beliefs

        return beliefs(matrix, options, run), None
    with closing(Factorisation(matrix, options.for_solver("exact"), inverse=True)) as factorisation:
        if _goes_exact(factorisation, options, run):
            result = _exact(factorisation, options, run)
            return result, None if b is None else factorisation.solve(run, b)
    from distbp.gaussian.variances.estimator import estimate

    return estimate(matrix, options, run), None


def _goes_exact(factorisation: Factorisation, options: VarianceOptions, run: Run) -> bool:
    if options.method == "estimate":
        return False
    if options.method == "exact" or options.covariances:
        factorisation.analyse(run)
        if not factorisation.fits:
            remedy = "leave out covariances" if options.covariances else "use method='estimate'"
            raise factorisation.refusal(f"{remedy}, or allow more memory")
        return True
    matrix = factorisation.matrix

    def affordable(per_entry: float) -> bool:
        # Inversion takes twice the factor's operations again. Even under a short time limit, a factor that is
        # far cheaper than the estimator is the better bet.
        in_time = max(run.deadline.remaining * FLOPS_PER_SECOND / 4, _CHEAP_PER_ENTRY * matrix.nnz)
        limit = min(max(_AFFORDABLE_FLOPS, per_entry * matrix.nnz), in_time)
        return factorisation.analyse(run, limit).flops <= limit and factorisation.fits

    return affordable(_DOMINANT_PER_ENTRY) or (
        not is_dominant(for_iteration(matrix)[0]) and affordable(_OTHER_PER_ENTRY)
    )


def _exact(factorisation: Factorisation, options: VarianceOptions, run: Run) -> Variances:
    factorisation.distribute(run)
    factorisation.eliminate(run)
    if len(factorisation.pinned):
        raise SingularError(
            f"elimination meets a zero pivot in row {factorisation.pinned[0]} (counting from 0)"
        )
    with np.errstate(over="ignore"):
        values, covariances = factorisation.invert(run, options.covariances)
    if not np.isfinite(values).all():
        raise InputError("the variances lie outside the range of float64; rescale the matrix")
    reason = "exact, by selected inversion"
    # The trace bounds the inverse's norm, which clears nearly every matrix without a solve.
    if EPSILON * (values @ factorisation.matrix.diagonal) > _DOUBTFUL:
        roundings = factorisation.roundings_from_singular(run)
        if roundings < LEAST_ROUNDINGS:
            raise SingularError
        if 1 / roundings > _DOUBTFUL:
            reason += (
                f", but the matrix is so near singular that rounding may cost {1 / roundings:.0e} of a value"
            )
            warnings.warn(f"the variances are {reason}", RuntimeWarning, stacklevel=4)
    samples = None
    if options.samples:
        white = np.random.default_rng(options.seed).standard_normal((options.samples, len(values)))
        samples = np.ascontiguousarray(factorisation.sample(run, white.T).T)
    return Variances(
        values,
        True,
        "exact",
        reason,
        stderr=np.zeros(len(values)),
        log_det=factorisation.log_det,
        covariances=covariances,
        samples=samples,
        **run.account(),
    )
