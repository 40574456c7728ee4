"""Small patches of a field, each solved exactly with the rest of the field held fixed."""

import numpy as np

from distbp.gaussian.errors import IndefiniteError, SingularError
from distbp.gaussian.matrix.blocks import ALONE, BlockMatrix, alone
from distbp.gaussian.matrix.rows import Rows, Vector
from distbp.gaussian.matrix.spectrum import correlations
from distbp.gaussian.methods.cholesky.factor import NO_NODES, Factor, balancing
from distbp.gaussian.methods.cholesky.inward import LEAST_PIVOT
from distbp.gaussian.methods.cholesky.tree import analyse
from partitioners._core.contraction import Graph, contract
from partitioners._core.interruption import poll
from partitioners._core.segments import owners, unsigned
from partitioners.matching import match
from partitioners.ordering.fill_reducing import fill_reducing

# Larger patches leave less to sampling, but tie the nodes' errors together and cost more to solve.
_LARGEST = 2048
_FEWEST = 400
_FLOPS_PER_ENTRY = 3000


def _aggregations(matrix: BlockMatrix, total: int) -> list[np.ndarray]:
    """Return the patch of each node after 0, 1, 2, ... rounds of matching along the strongest couplings."""
    R = alone(correlations(ALONE, BlockMatrix.whole(matrix.own, matrix.diagonal))).own.to_scipy()
    graph = Graph(unsigned(R.indptr), unsigned(R.indices), np.abs(R.data).astype(np.float32))
    patches = [np.arange(matrix.size, dtype=np.uint32)]
    while 2 ** len(patches) <= min(_LARGEST, total / _FEWEST):
        poll()
        aggregates = match(graph)
        graph = contract(graph, aggregates)
        patches.append(aggregates.of[patches[-1]])
    return patches


def _within(matrix: BlockMatrix, patch: np.ndarray) -> Rows:
    A = matrix.own.to_scipy()
    inside = patch[owners(A.indptr)] == patch[A.indices]
    indptr = np.concatenate([[0], np.cumsum(inside)])[A.indptr]
    return Rows.of(indptr, A.indices[inside], A.data[inside])


def patch_factor(matrix: BlockMatrix, total: int, memory: float) -> tuple[Factor, Vector]:
    """Factor a block of a field of `total` nodes without the edges between patches, within `memory`.

    Also return the variances of the nodes given everything outside their patches.
    """
    for patch in _aggregations(matrix, total)[::-1]:
        poll()
        rows = _within(matrix, patch)
        limit = _FLOPS_PER_ENTRY * len(matrix.own.data) + 1e6
        elimination = fill_reducing(rows.indptr, rows.indices, passes=3, work_limit=limit)
        if elimination is not None:
            tree = analyse(rows.indptr, rows.indices, elimination, NO_NODES)
            if tree.lasting_bytes + tree.passing_bytes(True) <= memory:
                break
    factor = Factor(tree)
    factor.eliminate(rows, balancing(matrix.diagonal))
    if factor.pivots.min(initial=1.0) < -1e-6:
        raise IndefiniteError("elimination within a patch of neighbouring nodes meets a negative pivot")
    if not factor.pivots.min(initial=1.0) > LEAST_PIVOT:
        raise SingularError("elimination within a patch of neighbouring nodes meets a zero pivot")
    return factor, factor.invert(rows, np.empty((0, 0)), np.empty(0))[0]
