"""Cheap facts about R = I - D^-1/2 A D^-1/2, on which the convergence of message passing depends."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from distbp.gaussian.matrix import EPSILON, Matrix, Vector
from distbp.gaussian.validation import IndefiniteError
from partitioners._core.interruption import poll


class RitzValues(NamedTuple):
    """Estimates of the extreme eigenvalues from inside the spectrum."""

    least: float
    greatest: float


def correlations(matrix: Matrix) -> sp.csr_array:
    """Return R, on the pattern of A. Empty rows stay empty."""
    indptr, indices, data = matrix.rows
    scale = 1 / np.sqrt(np.where(matrix.diagonal > 0, matrix.diagonal, 1.0))
    rows = np.repeat(np.arange(matrix.size), np.diff(indptr))
    R = matrix.to_scipy()
    R.data = np.where(rows == indices, 0.0, -data * scale[rows] * scale[indices])
    return R


def with_values(pattern: sp.csr_array, values: Vector) -> sp.csr_array:
    """Return a matrix that shares the index arrays of `pattern`."""
    return sp.csr_array((values, pattern.indices, pattern.indptr), shape=pattern.shape, copy=False)


def absolute(S: sp.csr_array) -> sp.csr_array:
    """Return |S|, sharing its index arrays."""
    return with_values(S, np.abs(S.data))


def safe_weight(R: sp.csr_array) -> float:
    """Return c = max(1, 4 max_i sum_j R_ij^2), which keeps every P_i - a_ji above A_ii / 2."""
    return max(1.0, 4 * float((with_values(R, R.data**2) @ np.ones(R.shape[0])).max()))


def safe_damping(R: sp.csr_array) -> float:
    """Return 1 - 1 / lambda_max(D^-1 A), under which no error component of a Jacobi step changes sign.

    Raises `IndefiniteError` if the estimate of the spectrum shows that no damping would do.
    """
    least, greatest = ritz_values(R, np.random.default_rng(0).standard_normal(R.shape[0]), steps=30)
    if greatest > 1 + 1e-9:
        raise IndefiniteError(f"scaled to a unit diagonal, it has an eigenvalue below {1 - greatest:.3g}")
    return max(0.0, 1 - 1 / (1 - least))


def check_curvature(matrix: Matrix, x: Vector) -> float:
    """Return x'Ax in units of its own rounding, and raise `IndefiniteError` if it is clearly negative."""
    root = np.sqrt(matrix.diagonal)
    largest = np.abs(x * root).max()
    if not 0 < largest < np.inf:
        return np.inf
    A, x = matrix.to_scipy(), x / largest
    energy, rounding = x @ (A @ x), EPSILON * (np.abs(x) @ (absolute(A) @ np.abs(x)))
    if energy < -100 * rounding:
        raise IndefiniteError("the iteration found a vector x with x'Ax < 0")
    return float(energy / rounding)


def looks_walk_summable(matrix: Matrix) -> bool:
    """Say whether a few passes find no sign that a positive definite `matrix` is not walk-summable.

    False is certain. True can be wrong where the spectral radius of |R| is barely above 1.
    """
    if matrix.floating is not None:
        return False
    if np.count_nonzero(matrix.rows.data > 0) == matrix.size:
        return True  # A positive definite matrix with no positive coupling is an M-matrix.
    return ritz_values(absolute(correlations(matrix)), np.ones(matrix.size), steps=40).greatest < 1


def ritz_values(S: sp.csr_array, start: Vector, steps: int) -> RitzValues:
    """Run at most `steps` steps of Lanczos on the symmetric `S`, fewer once the Krylov space is exhausted."""
    from scipy.linalg import eigvalsh_tridiagonal

    previous, current = np.zeros_like(start), start / np.linalg.norm(start)
    diagonal, beside = [], [0.0]
    for _ in range(steps):
        poll()
        image = S @ current
        previous *= beside[-1]
        image -= previous
        diagonal.append(current @ image)
        image -= np.multiply(current, diagonal[-1], out=previous)
        beside.append(float(np.linalg.norm(image)))
        if beside[-1] < 1e-12:
            break
        image /= beside[-1]
        previous, current = current, image
    values = eigvalsh_tridiagonal(np.array(diagonal), np.array(beside[1:-1]))
    return RitzValues(float(values[0]), float(values[-1]))
