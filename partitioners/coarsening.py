"""Cut a large graph by cutting a coarse copy, and improving the boundary on the way back."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse as sp

from partitioners._core.contraction import Aggregates, Graph, contract
from partitioners._core.grouping import sum_by
from partitioners._core.interruption import poll
from partitioners._core.jit import kernel
from partitioners._core.segments import select, unsigned
from partitioners.graph import looks_symmetric, strengths, undirected
from partitioners.growth import BALL, grow, is_scattered
from partitioners.matching import match
from partitioners.refinement import Blocks, refine

_COARSE_NODES = 10_000
_COARSE_NODES_PER_BLOCK = 100
_LEAST_SHRINKING = 0.8
# Coarse nodes above this share of a block's weight would spoil the balance.
_HEAVIEST_SHARE = 0.04


def cut_coarsened(
    matrix: Any,
    blocks: int,
    node_weights: np.ndarray | None,
    weighted: bool,
    cut: Callable[[Any, np.ndarray], np.ndarray],
    imbalance: float,
) -> np.ndarray:
    """Return a block for each node; `cut(graph, node_weights)` partitions the coarsest graph."""
    graph = _finest(matrix, weighted)
    loads = np.ones(matrix.shape[0]) if node_weights is None else node_weights
    enough = max(_COARSE_NODES, _COARSE_NODES_PER_BLOCK * blocks)
    heaviest = max(2 * loads.max(), _HEAVIEST_SHARE * loads.sum() / blocks)
    levels: list[tuple[Graph, np.ndarray, Aggregates]] = []
    while len(loads) > enough:
        poll()
        balls = not levels and len(loads) > BALL / 2 * enough and is_scattered(graph)
        aggregates, coarse = grow(graph) if balls else (match(graph), None)
        coarse_loads = sum_by(aggregates.of, loads, aggregates.size)
        if len(coarse_loads) > _LEAST_SHRINKING * len(loads) or coarse_loads.max() > heaviest:
            break
        levels.append((graph, loads, aggregates))
        graph, loads = coarse or contract(graph, aggregates), coarse_loads

    poll()
    coarsest = undirected(_as_matrix(graph), True)
    poll()
    assignment = cut(coarsest, loads)
    totals = np.bincount(assignment, loads, minlength=blocks)
    limit = (1 + imbalance) * totals.mean()
    boundary = refine(graph, Blocks(assignment, loads, totals, limit), np.arange(len(loads)))
    for graph, loads, aggregates in reversed(levels):
        coarse_assignment, assignment = assignment, np.empty(len(loads), np.int32)
        _inherit(aggregates.of, coarse_assignment, assignment)
        _, candidates = select(aggregates.starts, aggregates.members, boundary)
        boundary = refine(graph, Blocks(assignment, loads, totals, limit), candidates)
    return assignment


def _finest(matrix: Any, weighted: bool) -> Graph:
    if not looks_symmetric(matrix):
        matrix = undirected(matrix, weighted)
    weights = strengths(matrix) if weighted else np.empty(0)
    if weights.any():
        weights /= weights.max()
    return Graph(unsigned(matrix.indptr), unsigned(matrix.indices), weights.astype(np.float32))


def _as_matrix(graph: Graph) -> Any:
    nodes = len(graph.indptr) - 1
    weights = graph.weights if len(graph.weights) else np.ones(len(graph.indices))
    return sp.csr_array((weights, graph.indices.view(np.int32), graph.indptr.view(np.int32)), (nodes, nodes))


@kernel(allocates=False)
def _inherit(of: np.ndarray, coarse: np.ndarray, fine: np.ndarray) -> None:
    # NumPy's indexing would first copy the indices to 64 bits, which takes longer than this.
    for i in range(len(of)):
        fine[i] = coarse[of[i]]
