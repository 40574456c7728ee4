"""The caller's weight for each edge, checked and put on a block's pattern."""

from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from distbp.errors import InputError
from distbp.gaussian.matrix.blocks import BlockMatrix, links_of
from distbp.gaussian.matrix.equilibration import Operator
from distbp.gaussian.matrix.rows import Vector
from distbp.runtime.block import Block, Step


def edge_weights(block: Block, c: Any, operator: Operator) -> Step[BlockMatrix]:
    """Return a block of the form's pattern that holds ``c[i, j]``. Either triangle of `c` will do."""
    matrix, size, ids = operator.form, operator.profile.size, operator.ids
    try:
        given = sp.csr_array(c)
    except (TypeError, ValueError):
        given = None
    if given is None or given.shape != (size, size) or given.dtype.kind not in "iuf":
        raise InputError(f"c must be a number, 'auto', or a real {size} x {size} matrix of edge weights")
    ghost_ids = yield from matrix.halo.exchange(block, ids)
    nodes, ghosts, links = links_of(matrix)
    own = _looked_up(given, ids[matrix.own.entry_rows()], ids[matrix.own.indices], matrix.own.data)
    return matrix.with_values(own, _looked_up(given, ids[nodes], ghost_ids[ghosts], links), matrix.diagonal)


def _looked_up(c: sp.csr_array, rows: NDArray[Any], columns: NDArray[Any], entries: Vector) -> Vector:
    if not len(rows):
        return entries
    forward, backward = c[rows, columns], c[columns, rows]
    weights = np.where(rows == columns, 1.0, np.where(forward != 0, forward, backward))
    weights[(weights == 0) & (entries == 0)] = 1.0
    for faulty, fault in (
        ((weights == 0) | ~np.isfinite(weights), "needs a finite weight other than zero"),
        ((rows != columns) & (backward != 0) & (backward != weights), "has a different weight each way"),
    ):
        if faulty.any():
            k = int(np.argmax(faulty))
            raise InputError(
                f"the edge ({rows[k]}, {columns[k]}) {fault}: c holds {forward[k]} and {backward[k]} for it"
            )
    return weights
