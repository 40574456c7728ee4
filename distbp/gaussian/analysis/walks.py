"""Decide walk-summability, with a certificate either way.

A is walk-summable exactly when its comparison matrix M = D - |A - D| is positive definite. A positive y with
M y > 0 proves that it is, and any y with y'My < 0 proves that it is not.
"""

import math
import warnings
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from distbp.errors import InputError, NotConvergedError
from distbp.gaussian.api import Solver
from distbp.gaussian.errors import InconsistentError, IndefiniteError
from distbp.gaussian.matrix.blocks import ALONE, alone
from distbp.gaussian.matrix.checks import Matrix
from distbp.gaussian.matrix.rows import EPSILON, Vector
from distbp.gaussian.matrix.spectrum import correlations, ritz_values

# Matrix entries that the Lanczos steps, and the solves, may pass over: seconds on a million unknowns.
_LANCZOS_WORK = 100_000_000
_SOLVE_WORK = 15_000_000
_SOLVE_SECONDS = 20.0
_MARGIN = 1e-12


@dataclass(frozen=True, eq=False)
class Walks:
    """What is known of the spectral radius of |R|. `lower` is also the estimate."""

    summable: bool | None
    lower: float
    upper: float
    scaling: Vector | None = None


def diagnose_walks(matrix: Matrix) -> Walks:
    """Bound the spectral radius of |R| from both sides, until the bounds fall on one side of 1."""
    magnitudes = alone(correlations(ALONE, matrix.local)).absolute()
    absolute, ones = magnitudes.own.to_scipy(), np.ones(matrix.size)
    steps = min(max(_LANCZOS_WORK // (matrix.nnz + 5 * matrix.size), 40), 300)
    lower = alone(ritz_values(ALONE, magnitudes, ones, steps)).greatest
    upper = max(lower, float((absolute @ ones).max()))
    if lower > 1 + _MARGIN:
        return Walks(False, lower, upper)
    if matrix.null_space:
        # A singular matrix is not walk-summable, though an empty row adds nothing to the radius.
        least = float(matrix.diagonal[matrix.null_space.labels >= 0].any())
        return Walks(False, max(lower, least), max(upper, least))
    try:
        return _by_inverse_iteration(matrix, absolute, Walks(None, lower, upper))
    except (IndefiniteError, InconsistentError):
        return Walks(False, max(lower, 1.0), max(upper, 1.0))
    except (NotConvergedError, InputError):
        return Walks(None, lower, upper)


def _by_inverse_iteration(matrix: Matrix, absolute: sp.csr_array, known: Walks) -> Walks:
    """Tighten the bounds by solving with M, which resolves a radius too near 1 for Lanczos."""
    A, root = matrix.to_scipy(), np.sqrt(matrix.diagonal)
    comparison = matrix.rows.with_values(
        np.where(absolute.data == 0, np.abs(A.data), -np.abs(A.data))
    ).to_scipy()
    lower, upper, scaling = known.lower, known.upper, None
    margin = (2 + np.diff(A.indptr)) * EPSILON
    v, quotient = np.ones(matrix.size), 0.0
    with (
        Solver(comparison, workers=0, time_limit=_SOLVE_SECONDS, rtol=1e-7) as solver,
        warnings.catch_warnings(),
    ):
        # The bounds hold for any vector, however inexact.
        warnings.simplefilter("ignore", RuntimeWarning)
        for _ in range(min(max(_SOLVE_WORK // matrix.nnz, 2), 12)):
            v = solver.solve(root * v).x * root
            v = np.abs(v if v.min() > 0 else np.minimum(v, 0))
            if not v.any():
                break
            v /= math.sqrt(v @ v)
            # For any positive v, the radius lies between the Rayleigh quotient and the largest ratio.
            image = absolute @ v
            before, quotient = quotient, float(v @ image)
            lower = max(lower, quotient)
            if v.min() == 0:
                break
            upper = min(upper, float((image / v).max()))
            if scaling is None and (image < v * (1 - margin)).all():
                scaling = v / root
            if scaling is not None and quotient - before < 1e-3 * (1 - lower):
                break
    summable = True if scaling is not None else False if lower > 1 + _MARGIN else None
    return Walks(summable, lower, max(lower, upper), None if scaling is None else scaling / scaling.max())
