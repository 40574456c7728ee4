"""The caller's weight for each edge, checked and put on the matrix's pattern."""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from distbp.errors import InputError
from distbp.gaussian.matrix import Matrix, Rows


def edge_weights(c: Any, matrix: Matrix) -> Matrix:
    """Return a matrix of the same pattern that holds ``c[i, j]``. Either triangle of `c` will do."""
    try:
        given = sp.csr_array(c)
    except (TypeError, ValueError):
        given = None
    if given is None or given.shape != (matrix.size, matrix.size) or given.dtype.kind not in "iuf":
        raise InputError(
            f"c must be a number, 'auto', or a real {matrix.size} x {matrix.size} matrix of edge weights"
        )
    indptr, indices, data = matrix.rows
    rows, columns = np.repeat(np.arange(matrix.size), np.diff(indptr)), indices.view(np.int32)
    forward, backward = given[rows, columns], given[columns, rows]
    weights = np.where(rows == columns, 1.0, np.where(forward != 0, forward, backward))
    weights[(weights == 0) & (data == 0)] = 1.0
    for faulty, fault in (
        ((weights == 0) | ~np.isfinite(weights), "needs a finite weight other than zero"),
        ((rows != columns) & (backward != 0) & (backward != weights), "has a different weight each way"),
    ):
        if faulty.any():
            k = int(np.argmax(faulty))
            raise InputError(
                f"the edge ({rows[k]}, {columns[k]}) {fault}: c holds {forward[k]} and {backward[k]} for it"
            )
    return replace(matrix, rows=Rows.of(indptr, indices, weights), scale=None)
