"""Linear functions of the covariances that are known on a pattern."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from distbp.errors import InputError
from distbp.gaussian.matrix.checks import compressed, real_array
from distbp.gaussian.matrix.rows import Rows, Vector, rows_of
from partitioners._core.jit import kernel


def checked_change(change: Any, size: int) -> Rows:
    """Return the rows of the matrix whose `trace` is wanted."""
    array = real_array(change, "dA")
    if array.shape != (size, size):
        raise InputError(f"dA has shape {array.shape}, but the matrix is {size} x {size}")
    rows = rows_of(compressed(array))
    if not np.isfinite(rows.data).all():
        raise InputError("dA is not finite")
    if rows.indices.max(initial=0) >= size:
        raise InputError("dA's index arrays are damaged: a column lies outside the matrix")
    return rows


def trace(covariances: sp.csr_array, change: Rows) -> float:
    """Return the trace of the product of the covariance matrix and `change`."""
    total, i, j = _inner(rows_of(covariances), change, np.full(covariances.shape[0], -1))
    if i >= 0:
        raise InputError(
            f"dA has an entry at [{i}, {j}], where the solver's matrix stores none; store a zero there in "
            "the matrix that makes the Solver"
        )
    return total


def quadratic_forms(covariances: sp.csr_array, rows: sp.csr_array) -> Vector:
    """Return h'Sh for each row h, and in a second row |h|'|S||h|. S must store all pairs in each row."""
    out = np.zeros((2, rows.shape[0]))
    _quadratic_forms(rows_of(covariances), rows_of(rows), out)
    return out


@kernel(allocates=False)
def _inner(matrix: Rows, other: Rows, place: Any) -> tuple[float, int, Any]:
    total = 0.0
    for i in range(len(place)):
        for e in range(matrix.indptr[i], matrix.indptr[i + 1]):
            place[matrix.indices[e]] = e
        row = 0.0
        for e in range(other.indptr[i], other.indptr[i + 1]):
            found = place[other.indices[e]]
            if found >= matrix.indptr[i]:
                row += matrix.data[found] * other.data[e]
            elif other.data[e] != 0.0:
                return total, i, np.int64(other.indices[e])
        total += row
    return total, -1, -1


@kernel(allocates=False)
def _quadratic_forms(matrix: Rows, rows: Rows, out: Any) -> None:
    for r in range(len(rows.indptr) - 1):
        for e in range(rows.indptr[r], rows.indptr[r + 1]):
            i = rows.indices[e]
            low = np.int64(matrix.indptr[i])
            for f in range(e, rows.indptr[r + 1]):
                high = np.int64(matrix.indptr[i + 1]) - 1
                while low < high:
                    middle = (low + high) >> 1
                    if matrix.indices[middle] < rows.indices[f]:
                        low = middle + 1
                    else:
                        high = middle
                term = rows.data[e] * rows.data[f] * matrix.data[low] * (1.0 if e == f else 2.0)
                out[0, r] += term
                out[1, r] += abs(term)
