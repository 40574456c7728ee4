"""Cut a large graph by cutting a coarse copy, and improving the boundary on the way back."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse as sp

from partitioners.graph import looks_symmetric, strengths, undirected
from partitioners.matching import Aggregates, Graph, contract, match, unsigned
from partitioners.refinement import refine

_COARSE_NODES = 10_000
_COARSE_NODES_PER_BLOCK = 100
_LEAST_SHRINKING = 0.8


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
    levels: list[tuple[Graph, np.ndarray, Aggregates]] = []
    while len(loads) > max(_COARSE_NODES, _COARSE_NODES_PER_BLOCK * blocks):
        aggregates = match(graph)
        if len(aggregates.starts) > _LEAST_SHRINKING * len(loads):
            break
        levels.append((graph, loads, aggregates))
        graph, loads = contract(graph, aggregates), np.bincount(aggregates.of, loads)

    assignment = cut(undirected(_as_matrix(graph), True), loads)
    block_loads = np.bincount(assignment, loads, minlength=blocks)
    limit = (1 + imbalance) * block_loads.mean()
    boundary = refine(graph, loads, assignment, np.arange(len(loads), dtype=np.uint32), block_loads, limit)
    for graph, loads, aggregates in reversed(levels):
        assignment = assignment[aggregates.of]
        boundary = refine(graph, loads, assignment, _members(aggregates, boundary), block_loads, limit)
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


def _members(aggregates: Aggregates, chosen: np.ndarray) -> np.ndarray:
    first = aggregates.starts[chosen].astype(np.intp)
    sizes = aggregates.starts[chosen + 1] - first
    return aggregates.members[np.repeat(first - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())]
