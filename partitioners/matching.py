"""Strongest-edge matching, and the contraction of aggregates, on CSR arrays.

Indices are uint32, which spares the inner loops Numba's test for negative indices. An empty `weights`
array stands for unit weights, so that the finest graph needs none.
"""

from typing import NamedTuple

import numpy as np

from partitioners._core.jit import kernel

FREE = np.uint32(0xFFFFFFFF)


class Graph(NamedTuple):
    """A graph in CSR form. Diagonal entries are allowed and ignored."""

    indptr: np.ndarray
    indices: np.ndarray
    weights: np.ndarray


class Aggregates(NamedTuple):
    """Node i lies in aggregate `of[i]`; aggregate a holds the nodes `members[starts[a]:starts[a + 1]]`."""

    of: np.ndarray
    starts: np.ndarray
    members: np.ndarray


def unsigned(indices: np.ndarray) -> np.ndarray:
    """Return indices as uint32, without a copy if they are contiguous int32."""
    return np.ascontiguousarray(indices, np.int32).view(np.uint32)


def match(graph: Graph) -> Aggregates:
    """Visit the nodes in order, and pair each with its strongest free neighbour, if it has one."""
    nodes = len(graph.indptr) - 1
    of, starts, members = np.full(nodes, FREE), np.empty(nodes + 1, np.uint32), np.empty(nodes, np.uint32)
    count = _match(*graph, of, starts, members)
    return Aggregates(of, starts[: count + 1], members)


def contract(graph: Graph, aggregates: Aggregates) -> Graph:
    """Return the graph of the aggregates, with parallel edges summed and no diagonal."""
    count, room = len(aggregates.starts) - 1, len(graph.indices) + 1
    # Pages that are never written cost nothing, so the bound on the entries need not be tight.
    coarse = Graph(np.empty(count + 1, np.uint32), np.empty(room, np.uint32), np.empty(room, np.float32))
    entries = _contract(*graph, *aggregates, *coarse, np.zeros(count, np.uint32))
    return Graph(coarse.indptr, coarse.indices[:entries], coarse.weights[:entries])


@kernel
def _match(
    indptr: np.ndarray,
    indices: np.ndarray,
    weights: np.ndarray,
    of: np.ndarray,
    starts: np.ndarray,
    members: np.ndarray,
) -> int:
    # mate(i) = argmax of w_ij over free j; the first of equals, which keeps a regular grid regular.
    unit = len(weights) == 0
    count = filled = 0
    for i in range(len(of)):
        if of[i] != FREE:
            continue
        of[i], starts[count], members[filled] = count, filled, i
        filled += 1
        mate, strongest = FREE, 0.0
        for e in range(indptr[i], indptr[i + 1]):
            if of[indices[e]] == FREE:
                if unit:
                    mate = indices[e]
                    break
                if weights[e] > strongest:
                    mate, strongest = indices[e], weights[e]
        if mate != FREE:
            of[mate], members[filled] = count, mate
            filled += 1
        count += 1
    starts[count] = filled
    return count


@kernel
def _contract(
    indptr: np.ndarray,
    indices: np.ndarray,
    weights: np.ndarray,
    of: np.ndarray,
    starts: np.ndarray,
    members: np.ndarray,
    coarse_indptr: np.ndarray,
    coarse_indices: np.ndarray,
    coarse_weights: np.ndarray,
    slot_after: np.ndarray,
) -> int:
    # W_ab = sum of w_ij over i in a, j in b, a != b. Row a holds b if slot_after[b] is past its start.
    unit = len(weights) == 0
    one = np.uint64(1)
    filled = np.uint64(0)
    for a in range(len(starts) - 1):
        first = filled
        coarse_indptr[a] = first
        for m in range(starts[a], starts[a + 1]):
            i = members[m]
            for e in range(indptr[i], indptr[i + one]):
                b = of[indices[e]]
                if b == a:
                    continue
                weight = np.float32(1) if unit else weights[e]
                if slot_after[b] > first:
                    coarse_weights[slot_after[b] - one] += weight
                else:
                    coarse_indices[filled], coarse_weights[filled] = b, weight
                    filled += one
                    slot_after[b] = filled
    coarse_indptr[len(starts) - 1] = filled
    return int(filled)
