"""Coarsening by small breadth-first balls, for graphs whose numbering scatters neighbours over memory.

There every visit to a node misses the cache. Rounds of matching visit each many times; this does once.
"""

import numpy as np
import scipy.sparse as sp

from partitioners._core.contraction import FREE, Aggregates, Graph
from partitioners._core.jit import kernel
from partitioners._core.segments import unsigned
from partitioners.graph import sampled_edges
from partitioners.matching import unmatched

BALL = 24
# A ball spreads only along edges with at least this share of the weight of their node's strongest.
_STRONG = 0.25


def is_scattered(graph: Graph) -> bool:
    """Tell from a sample of edges whether most join nodes that are far apart in the numbering."""
    rows, columns = sampled_edges(graph, 256)
    far = np.abs(rows - columns) > len(graph.indptr) / 20
    return bool(2 * far.sum() > len(far))


def grow(graph: Graph) -> tuple[Aggregates, Graph]:
    """Return balls of at most `BALL` nodes that cover the graph, and the graph of the balls."""
    nodes, room = len(graph.indptr) - 1, len(graph.indices)
    balls = unmatched(graph)
    indptr, indices = np.empty(nodes + 1, np.int32), np.empty(room, np.int32)
    weights = np.empty(room, np.float32)
    count = _grow(graph.read_only(), balls, Graph(indptr, indices, weights), np.zeros(nodes, np.int32))
    entries = indptr[count]
    earlier = sp.csr_array((weights[:entries], indices[:entries], indptr[: count + 1]), (count, count))
    both = earlier + earlier.T
    coarse = Graph(unsigned(both.indptr), unsigned(both.indices), both.data)
    return balls._replace(starts=balls.starts[: count + 1]), coarse


@kernel(allocates=False)
def _grow(graph: Graph, balls: Aggregates, coarse: Graph, slot_after: np.ndarray) -> int:
    # While ball a grows, W_ab = sum of w_ij over i in a, j in b is collected for the earlier balls b.
    indptr, indices, weights = graph
    of, starts, members = balls
    count = filled = entries = 0
    for seed in range(len(of)):
        if of[seed] != FREE:
            continue
        first = entries
        visited, full = filled, filled + BALL
        starts[count], coarse.indptr[count] = filled, entries
        of[seed], members[filled] = count, seed
        filled += 1
        while visited < filled:
            i = members[visited]
            visited += 1
            strongest = 0.0
            for e in range(indptr[i], indptr[i + 1] if len(weights) else indptr[i]):
                if indices[e] != i:
                    strongest = max(strongest, weights[e])
            for e in range(indptr[i], indptr[i + 1]):
                b, weight = of[indices[e]], weights[e] if len(weights) else 1.0
                if b == FREE:
                    if filled < full and weight >= _STRONG * strongest:
                        of[indices[e]], members[filled] = count, indices[e]
                        filled += 1
                elif b != count:
                    if slot_after[b] <= first:
                        coarse.indices[entries], coarse.weights[entries] = b, 0
                        entries += 1
                        slot_after[b] = entries
                    coarse.weights[slot_after[b] - 1] += weight
        count += 1
    starts[count], coarse.indptr[count] = filled, entries
    return count
