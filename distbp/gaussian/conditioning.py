"""Turn the caller's system into one that every method can take, and judge the answers against the original.

Powers of two first bring A and b near 1, which changes no digit. The matrix that a method sees may then be
grounded, where it is singular by construction, and scaled to a unit diagonal.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from distbp.errors import InputError
from distbp.gaussian.blocks import BlockMatrix
from distbp.gaussian.matrix import EPSILON, Matrix, Rows, Vector, read_only
from distbp.gaussian.stopping import StopRule

# Within 2^-40 .. 2^40, squares of entries fit the single precision in which a preconditioner may work.
_SAFE_EXPONENT = 40
_NO_GHOSTS = np.empty(0)


class InconsistentError(InputError):
    """The matrix is singular and b is not in its range."""

    def __init__(self, evidence: str) -> None:
        super().__init__(f"the matrix is singular and the system is inconsistent: {evidence}")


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
        self.scale = _equilibration(self.shifted, diagonal, largest / smallest)

    @cached_property
    def definite(self) -> Matrix:
        """The matrix with one node of each floating component tied to the ground."""
        labels = self.original.floating
        if labels is None:
            return self.semidefinite
        # Where b is consistent, the grounded system's solution is zero at these nodes and solves the original.
        nodes = np.flatnonzero(labels >= 0)
        heaviest = np.zeros(labels.max() + 1)
        np.maximum.at(heaviest, labels[nodes], self.judged.diagonal[nodes])
        nodes = nodes[self.judged.diagonal[nodes] == heaviest[labels[nodes]]]
        return self._grounded(nodes[np.unique(labels[nodes], return_index=True)[1]])

    @cached_property
    def semidefinite(self) -> Matrix:
        """The matrix with only its empty rows filled. Sweeps converge faster without grounding."""
        floats = self.original.floating is not None
        return self._grounded(np.flatnonzero(self.original.diagonal == 0) if floats else np.empty(0, int))

    def _grounded(self, nodes: np.ndarray) -> Matrix:
        matrix = replace(self.shifted, given=None)
        if len(nodes):
            matrix = _with_more_diagonal(matrix, nodes, self.judged.diagonal[nodes])
        return matrix if self.scale is None else scaled(matrix, self.scale)

    def invert(self, inverse: Callable[[Vector], Vector], r: Vector) -> Vector:
        """Turn an approximate `inverse` of `definite` into one of the caller's matrix, and apply it to `r`."""
        r = np.asarray(r, np.float64) if self.scale is None else r * self.scale
        # A Krylov method's residuals may become too small for single precision.
        exponent = _exponent(max(r.max(), -r.min()))
        x = inverse(read_only(np.ldexp(r, -exponent) if exponent else r, np.float64))
        x = x if self.scale is None else x * self.scale
        return np.ldexp(x, exponent - self.exponent) if exponent != self.exponent else x

    def null_part(self, v: Vector) -> Vector:
        """Return the projection of `v` on the constants of the floating components."""
        assert self.original.floating is not None
        labels = self.original.floating + 1
        means = np.bincount(labels, v) / np.maximum(np.bincount(labels), 1)
        means[0] = 0.0
        return means[labels]


class System:
    """One right-hand side on a conditioned matrix. Its `b` and every `x` are in the shifted units."""

    def __init__(self, conditioned: Conditioned, b: Vector, rtol: float, atol: float) -> None:
        self.conditioned = conditioned
        sums = conditioned.judged.squares(b)
        self._exponent = 0
        if not all(2.0 ** (-2 * _SAFE_EXPONENT) < total < 2.0 ** (2 * _SAFE_EXPONENT) for total in sums):
            self._exponent = math.frexp(np.abs(b).max())[1]
            scaled_b = np.ldexp(b, -self._exponent) / conditioned.judged.diagonal
            self._exponent += math.frexp(np.abs(scaled_b).max())[1] // 2
            b = np.ldexp(b, -self._exponent)
            sums = conditioned.judged.squares(b)
        if not (np.isfinite(sums).all() and sums.all()):
            raise InputError(
                "the diagonal of the matrix spans more orders of magnitude than float64 can square"
            )
        self.b = read_only(b, np.float64)
        with np.errstate(over="ignore"):
            self.rule = StopRule.of(sums, rtol, float(np.ldexp(atol, -self._exponent)))
        self._consistent = self.b if conditioned.original.floating is None else self._consistent_part()
        self._factor: Vector | None = None
        if conditioned.scale is not None:
            self._unit = 2.0 ** -math.frexp(np.abs(conditioned.scale * self.b).max())[1]
            self._factor = conditioned.scale * self._unit

    def _consistent_part(self) -> Vector:
        null = self.conditioned.null_part(self.b)
        sums = self.conditioned.judged.squares(null)
        if self.rule.met(sums) or self.rule.error(sums) < 1000 * EPSILON:
            return self.b - null
        original = self.conditioned.original
        assert original.floating is not None
        node = int(np.argmax(np.abs(null)))
        members = original.floating == original.floating[node]
        total = np.ldexp(self.b[members].sum(), self._exponent)
        if not original.diagonal[node]:
            raise InconsistentError(f"row {node} is all zero, but b[{node}] = {total:.6g} (counting from 0)")
        raise InconsistentError(
            f"the rows of the {members.sum():,} nodes connected to node {node} each sum to zero, as a graph "
            f"Laplacian's do, so b must sum to zero there, but sums to {total:.6g}. Subtract its mean on "
            "each connected component, or add a small multiple of the identity to the matrix"
        )

    def measure(self, x: Vector, out: Vector | None = None) -> Vector:
        """Return the sums of the true residual of `x`, on the caller's matrix."""
        return self.conditioned.judged.residual(x, _NO_GHOSTS, self.b, out)

    def for_method(
        self, matrix: Matrix, x: Vector | None, margin: float
    ) -> tuple[Vector, Vector | None, StopRule]:
        """Return b, the start and the rule on the method's `matrix`; `margin` tightens the tolerances."""
        b, unit = self._consistent, 1.0
        if x is not None and self.conditioned.original.given is not None:
            # Defect correction: the method sees only the symmetric part.
            b = b - self.conditioned.judged.own.to_scipy() @ x + self.conditioned.shifted.to_scipy() @ x
        if self._factor is not None:
            b, unit = b * self._factor, self._unit
            x = None if x is None else x * (unit * unit / self._factor)
        if x is not None and self.conditioned.original.floating is not None:
            x = self._zero_at_ground(matrix, x)
        rule = self.rule
        rule = StopRule(
            rule.rtol * margin, rule.atol * margin * unit, rule.b_norm * unit, rule.scaled_b_norm * unit
        )
        return read_only(b, np.float64), None if x is None else read_only(x, np.float64), rule

    def _zero_at_ground(self, matrix: Matrix, x: Vector) -> Vector:
        scale = 1.0 if matrix.scale is None else matrix.scale
        ground = np.flatnonzero(matrix.diagonal / scale**2 > 1.5 * self.conditioned.judged.diagonal)
        assert self.conditioned.original.floating is not None
        labels = self.conditioned.original.floating + 1
        levels = np.zeros(labels.max() + 1)
        levels[labels[ground]] = (x * scale)[ground]
        return x - levels[labels] / scale

    def from_method(self, x: Vector) -> Vector:
        """Undo `for_method` on a solution. Of a singular system's many, this gives the shortest."""
        if self._factor is not None:
            x = x * (self._factor / (self._unit * self._unit))
        return x if self.conditioned.original.floating is None else x - self.conditioned.null_part(x)

    def from_caller(self, x: Vector) -> Vector:
        """Bring the caller's starting vector to the shifted units."""
        return np.ldexp(x, self.conditioned.exponent - self._exponent)

    def to_caller(self, x: Vector) -> Vector:
        """Bring a solution back to the caller's units, in memory that is the caller's to change."""
        exponent = self._exponent - self.conditioned.exponent
        if not exponent:
            return x if x.flags.writeable else x.copy()
        with np.errstate(over="ignore"):
            restored = np.ldexp(x, exponent)
        if x.any() and not np.finfo(np.float64).tiny / EPSILON < np.abs(restored).max() < np.inf:
            raise InputError("the solution lies outside the range of float64; rescale the matrix or b")
        return restored


def scaled(matrix: Matrix, scale: Vector) -> Matrix:
    """Return ``diag(scale) A diag(scale)``."""
    indptr, indices, data = matrix.rows
    # The two factors are multiplied first, so that the result stays exactly symmetric.
    values = np.repeat(scale, np.diff(indptr)) * scale[indices] * data
    diagonal = read_only(scale * scale * matrix.diagonal, np.float64)
    return replace(matrix, rows=Rows.of(indptr, indices, values), diagonal=diagonal, scale=scale)


def _with_more_diagonal(matrix: Matrix, nodes: np.ndarray, extra: Vector) -> Matrix:
    """Add `extra` to the diagonal at `nodes`, keeping every stored entry."""
    entries = matrix.to_scipy().tocoo()
    places = np.append(entries.row, nodes), np.append(entries.col, nodes)
    total = sp.csr_array((np.append(entries.data, extra), places), shape=entries.shape)
    rows = Rows.of(total.indptr, total.indices, total.data)
    return Matrix(rows, read_only(total.diagonal(), np.float64), matrix.row_sum_ratio)


def _equilibration(matrix: Matrix, diagonal: Vector, spread: float) -> Vector | None:
    """Return the scaling to a unit diagonal, where the matrix is better off with it.

    Coarse graphs assume that constant vectors have little energy. Scaling spoils that for jumping coefficients
    and precise observations, and restores it where the unknowns merely have different units.
    """
    extreme = spread > 2.0 ** (2 * _SAFE_EXPONENT)
    if not extreme and (spread < 4 or matrix.row_sum_ratio < 0.1):
        return None
    scale = 1 / np.sqrt(diagonal)
    if extreme or np.minimum(1, np.abs(matrix.to_scipy() @ scale) * scale).mean() < matrix.row_sum_ratio / 2:
        return read_only(scale, np.float64)
    return None


def _range(diagonal: Vector) -> tuple[float, float]:
    smallest, largest = float(diagonal.min()), float(diagonal.max())
    if not largest:
        return 1.0, 1.0
    return smallest or float(diagonal[diagonal > 0].min()), largest


def _exponent(magnitude: float) -> int:
    exponent = math.frexp(magnitude)[1]
    return exponent if abs(exponent) > _SAFE_EXPONENT // 2 else 0


def _times_power_of_two(matrix: Matrix, exponent: int) -> Matrix:
    def shift(rows: Rows) -> Rows:
        return Rows.of(rows.indptr, rows.indices, np.ldexp(rows.data, exponent))

    if not exponent:
        return matrix
    diagonal = read_only(np.ldexp(matrix.diagonal, exponent), np.float64)
    return replace(
        matrix, rows=shift(matrix.rows), diagonal=diagonal, given=matrix.given and shift(matrix.given)
    )
