"""Heavy-edge matching.

Karypis and Kumar, "A fast and high quality multilevel scheme for partitioning irregular graphs", 1998.
"""

import numpy as np

from partitioners._core.contraction import FREE, Aggregates, Graph
from partitioners._core.jit import kernel


def unmatched(graph: Graph) -> Aggregates:
    """Return room for the aggregates of a graph, with every node free."""
    nodes = len(graph.indptr) - 1
    return Aggregates(np.full(nodes, FREE), np.empty(nodes + 1, np.uint32), np.empty(nodes, np.uint32))


def match(graph: Graph) -> Aggregates:
    """Visit the nodes in order, and pair each with the free neighbour across its heaviest edge, if any."""
    pairs = unmatched(graph)
    return pairs._replace(starts=pairs.starts[: _match(graph.read_only(), pairs) + 1])


@kernel(allocates=False)
def _match(graph: Graph, pairs: Aggregates) -> int:
    # mate(i) = argmax of w_ij over free j; the first of equals, which keeps a regular grid regular.
    indptr, indices, weights = graph
    of, starts, members = pairs
    count = filled = 0
    for i in range(len(of)):
        if of[i] != FREE:
            continue
        starts[count] = filled
        of[i], members[filled] = count, i
        filled += 1
        mate, heaviest = FREE, 0.0
        for e in range(indptr[i], indptr[i + 1]):
            if of[indices[e]] == FREE:
                if not len(weights):
                    mate = indices[e]
                    break
                if weights[e] > heaviest:
                    mate, heaviest = indices[e], weights[e]
        if mate != FREE:
            of[mate], members[filled] = count, mate
            filled += 1
        count += 1
    starts[count] = filled
    return count
