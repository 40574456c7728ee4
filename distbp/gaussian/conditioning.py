"""Turn the caller's matrix into forms that the methods can take.

Powers of two first bring A near 1, which changes no digit. The matrix that a method sees may then be
grounded, where it is singular by construction, and scaled to a unit diagonal.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from distbp.errors import InputError
from distbp.gaussian.blocks import BlockMatrix
from distbp.gaussian.matrix import Matrix, Rows, Vector, plus, read_only

# Within 2^-40 .. 2^40, products of entries neither overflow nor underflow, even in single precision.
SAFE_EXPONENT = 40


class Conditioned:
    """A checked matrix, with the forms of it that methods see."""

    def __init__(self, matrix: Matrix) -> None:
        self.original = matrix
        smallest, largest = _range(matrix.diagonal)
        self.exponent = _exponent(math.sqrt(smallest) * math.sqrt(largest))
        self.shifted = _times_power_of_two(matrix, -self.exponent)
        rows, diagonal = self.shifted.given or self.shifted.rows, self.shifted.diagonal
        if matrix.floating is not None:
            diagonal = read_only(np.where(diagonal > 0, diagonal, 1.0), np.float64)
        self.judged = BlockMatrix.whole(Matrix(rows, diagonal))
        self._spread = largest / smallest
        if self._spread == math.inf:
            raise InputError(
                f"the diagonal runs from {smallest:.3g} to {largest:.3g}, a ratio that float64 cannot hold; "
                "rescale the unknowns"
            )

    @cached_property
    def scale(self) -> Vector | None:
        """The scaling to a unit diagonal, where the matrix is better off with it.

        Coarse graphs assume that constant vectors have little energy. Scaling spoils that for jumping
        coefficients and precise observations, and restores it where the unknowns merely have different units.
        """
        matrix, extreme = self.shifted, self._spread > 2.0 ** (2 * SAFE_EXPONENT)
        if not extreme and (self._spread < 4 or matrix.row_sum_ratio < 0.1):
            return None
        scale = 1 / np.sqrt(self.judged.diagonal)
        ratio = np.minimum(1, np.abs(matrix.to_scipy() @ scale) * scale).mean()
        return read_only(scale, np.float64) if extreme or ratio < matrix.row_sum_ratio / 2 else None

    @cached_property
    def ground(self) -> NDArray[np.intp]:
        """One node of each floating component: the first with the largest diagonal entry."""
        labels = self.original.floating
        if labels is None:
            return np.empty(0, np.intp)
        nodes = np.flatnonzero(labels >= 0)
        heaviest = np.zeros(labels.max() + 1)
        np.maximum.at(heaviest, labels[nodes], self.judged.diagonal[nodes])
        nodes = nodes[self.judged.diagonal[nodes] == heaviest[labels[nodes]]]
        return nodes[np.unique(labels[nodes], return_index=True)[1]]

    @cached_property
    def grounded(self) -> Matrix:
        """The matrix with more diagonal at `ground`, for elimination, which is blind to scaling.

        Where b is consistent, the solution with this matrix is zero at those nodes and solves the original.
        """
        return self._with_more_diagonal(self.ground)

    @cached_property
    def definite(self) -> Matrix:
        """The matrix grounded and scaled."""
        return _scaled(self.grounded, self.scale)

    @cached_property
    def semidefinite(self) -> Matrix:
        """The matrix scaled, with only its empty rows grounded: sweeps converge faster so."""
        empty = self.ground[self.original.diagonal[self.ground] == 0]
        return _scaled(self._with_more_diagonal(empty), self.scale)

    def _with_more_diagonal(self, nodes: NDArray[np.intp]) -> Matrix:
        if not len(nodes):
            return replace(self.shifted, given=None)
        total = plus(self.shifted, sp.coo_array((self.judged.diagonal[nodes], (nodes, nodes))))
        rows = Rows.of(total.indptr, total.indices, total.data)
        floating = None if nodes is self.ground else self.original.floating
        return Matrix(rows, read_only(total.diagonal(), np.float64), self.original.row_sum_ratio, floating)

    def invert(self, form: Matrix, inverse: Callable[[Vector], Vector], r: Vector) -> Vector:
        """Turn an approximate `inverse` of a `form` into one of the caller's matrix, and apply it to `r`."""
        r = np.asarray(r, np.float64) if form.scale is None else r * form.scale
        # A Krylov method's residuals may become too small for single precision.
        exponent = _exponent(max(r.max(), -r.min()))
        x = inverse(read_only(np.ldexp(r, -exponent) if exponent else r, np.float64))
        x = x if form.scale is None else x * form.scale
        return np.ldexp(x, exponent - self.exponent) if exponent != self.exponent else x

    def null_part(self, v: Vector) -> Vector:
        """Return the projection of `v` on the constants of the floating components."""
        assert self.original.floating is not None
        labels = self.original.floating + 1
        means = np.bincount(labels, v) / np.maximum(np.bincount(labels), 1)
        means[0] = 0.0
        return means[labels]


def _scaled(matrix: Matrix, scale: Vector | None) -> Matrix:
    if scale is None:
        return matrix
    indptr, indices, data = matrix.rows
    # The two factors are multiplied first, so that the result stays exactly symmetric.
    values = np.repeat(scale, np.diff(indptr)) * scale[indices] * data
    diagonal = read_only(scale * scale * matrix.diagonal, np.float64)
    return replace(matrix, rows=Rows.of(indptr, indices, values), diagonal=diagonal, scale=scale)


def _range(diagonal: Vector) -> tuple[float, float]:
    smallest, largest = float(diagonal.min()), float(diagonal.max())
    if not largest:
        return 1.0, 1.0
    return smallest or float(diagonal[diagonal > 0].min()), largest


def _exponent(magnitude: float) -> int:
    exponent = math.frexp(magnitude)[1]
    return exponent if abs(exponent) > SAFE_EXPONENT // 2 else 0


def _times_power_of_two(matrix: Matrix, exponent: int) -> Matrix:
    def shift(rows: Rows) -> Rows:
        return Rows.of(rows.indptr, rows.indices, np.ldexp(rows.data, exponent))

    if not exponent:
        return matrix
    diagonal = read_only(np.ldexp(matrix.diagonal, exponent), np.float64)
    return replace(
        matrix, rows=shift(matrix.rows), diagonal=diagonal, given=matrix.given and shift(matrix.given)
    )
