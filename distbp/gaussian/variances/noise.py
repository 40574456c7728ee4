"""Gaussian noise w with covariance A, so that A^-1 w is a draw from the field with precision A."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import scipy.sparse as sp

from distbp.errors import NotConvergedError
from distbp.gaussian.matrix import EPSILON, Matrix, Vector

Noise = Callable[[np.random.Generator], Vector]

_MOST_TERMS = 2**17


def _slack(matrix: Matrix) -> Vector:
    return 2 * matrix.diagonal - abs(matrix.to_scipy()) @ np.ones(matrix.size)


def is_dominant(matrix: Matrix) -> bool:
    """Say whether each diagonal entry is at least the sum of the sizes of the others in its row."""
    return bool((_slack(matrix) >= -16 * EPSILON * matrix.diagonal).all())


def edge_noise(matrix: Matrix) -> Noise:
    """Return exact noise for a diagonally dominant matrix.

    Such a matrix is the sum of |a_ij| (e_i +- e_j)(e_i +- e_j)' over its edges, and a non-negative diagonal.
    """
    A, size, slack = matrix.to_scipy(), matrix.size, _slack(matrix)
    edges, held = sp.triu(A, 1, format="coo"), np.flatnonzero(slack > 0)
    weights = np.sqrt(np.abs(edges.data))
    ends = np.column_stack([edges.row, edges.col]).ravel()
    values = np.column_stack([weights, np.copysign(weights, edges.data)]).ravel()
    starts = np.concatenate([np.arange(0, len(ends), 2), len(ends) + np.arange(len(held) + 1)])
    parts = np.concatenate([values, np.sqrt(slack[held])]), np.concatenate([ends, held], dtype=np.int32)
    root = sp.csc_array((*parts, starts.astype(np.int32)), shape=(size, len(starts) - 1))
    return lambda rng: root @ rng.standard_normal(root.shape[1])


def polynomial_noise(matrix: Matrix, least: float, tolerance: float, check: Callable[[], None]) -> Noise:
    """Return D^1/2 p(B) z, where B = D^-1/2 A D^-1/2 has no eigenvalue below `least`.

    The Chebyshev series p has at most the relative error `tolerance` against the square root on B's spectrum.
    `check` is called now and then, and may raise.
    """
    root = np.sqrt(matrix.diagonal)
    inverse = sp.diags_array(1 / root)
    B = sp.csr_array(inverse @ matrix.to_scipy() @ inverse)
    greatest = float(abs(B).sum(axis=1).max())
    coefficients = _square_root_series(least, greatest, tolerance)
    doubled = (4 * B - 2 * (greatest + least) * sp.eye_array(matrix.size, format="csr")) / (greatest - least)
    series = partial(_clenshaw, doubled, coefficients, check)
    return lambda rng: root * series(rng.standard_normal(matrix.size))


def _square_root_series(least: float, greatest: float, tolerance: float) -> Vector:
    from scipy.fft import dct

    # The coefficients fall by a factor of e every sqrt(condition) / 2 terms.
    count = 16 + math.ceil(8 * math.sqrt(greatest / least))
    if count > _MOST_TERMS:
        raise NotConvergedError(
            f"the matrix is too ill-conditioned to draw from ({greatest / least:.0e}); use method='exact'"
        )
    nodes = np.cos(np.pi * (np.arange(count) + 0.5) / count)
    coefficients = dct(np.sqrt(least + (greatest - least) * (nodes + 1) / 2)) / count
    coefficients[0] /= 2
    tails = np.cumsum(np.abs(coefficients[::-1]))[::-1]
    return coefficients[: np.count_nonzero(tails > tolerance * math.sqrt(least))]


def _clenshaw(doubled: sp.csr_array, coefficients: Vector, check: Callable[[], None], z: Vector) -> Vector:
    # u_k = c_k z + 2 T u_k+1 - u_k+2, and the sum is c_0 z + T u_1 - u_2.
    current, later = np.zeros_like(z), np.zeros_like(z)
    for coefficient in coefficients[:0:-1]:
        check()
        following = doubled @ current
        following -= later
        following += np.multiply(z, coefficient, out=later)
        current, later = following, current
    return coefficients[0] * z + doubled @ current / 2 - later
