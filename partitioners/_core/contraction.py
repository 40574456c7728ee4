"""The contraction of aggregates of nodes: the quotient graph, or the Galerkin product P'AP for a 0/1 P."""

from typing import Any, NamedTuple

import numpy as np

from partitioners._core.jit import kernel
from partitioners._core.segments import read_only

FREE = np.uint32(0xFFFFFFFF)
"""The aggregate of a node that has none yet."""
_ONE = np.uint64(1)


class Graph(NamedTuple):
    """A graph in uint32 CSR form. An empty `weights` array stands for unit weights."""

    indptr: np.ndarray
    indices: np.ndarray
    weights: np.ndarray

    def read_only(self) -> "Graph":
        """Return the graph in the one type for which kernels are compiled."""
        return Graph(*map(read_only, self))


class Aggregates(NamedTuple):
    """Node i lies in aggregate `of[i]`; aggregate a holds the nodes `members[starts[a]:starts[a + 1]]`."""

    of: np.ndarray
    starts: np.ndarray
    members: np.ndarray

    @property
    def size(self) -> int:
        """The number of aggregates."""
        return len(self.starts) - 1


def contract(graph: Graph, aggregates: Aggregates, diagonal: np.ndarray | None = None) -> Graph:
    """Return the graph of the aggregates, with parallel edges summed and neighbours unsorted.

    The edges within an aggregate are dropped, unless there is a `diagonal` to receive their sum. Then that is
    an entry of the graph too, and nodes may be left out, by an `of` that equals `aggregates.size`.
    """
    size = aggregates.size
    # Pages that are never written cost nothing, so the bound on the entries need not be tight.
    room = len(graph.indices) + size
    coarse = Graph(
        np.empty(size + 1, np.uint32), np.empty(room, np.uint32), np.empty(room, graph.weights.dtype)
    )
    _contract(graph.read_only(), aggregates, coarse, diagonal, np.zeros(size + 1, np.uint32))
    entries = coarse.indptr[-1]
    return Graph(coarse.indptr, coarse.indices[:entries], coarse.weights[:entries])


@kernel(allocates=False)
def _contract(
    graph: Graph, aggregates: Aggregates, coarse: Graph, diagonal: Any, slot_after: np.ndarray
) -> None:
    # W_ab = sum of w_ij over i in a, j in b. Row a holds b if slot_after[b] is past its start.
    indptr, indices, weights = graph
    of, starts, members = aggregates
    size = len(starts) - 1
    filled = np.uint64(0)
    for a in range(size):
        first = coarse.indptr[a] = filled
        inner = 0.0
        for m in range(starts[a], starts[a + 1]):
            i = members[m]
            for e in range(indptr[i], indptr[i + _ONE]):
                b = of[indices[e]]
                weight = weights[e] if len(weights) else np.float32(1)
                if b == a:
                    inner += float(weight)
                elif slot_after[b] > first:
                    coarse.weights[slot_after[b] - _ONE] += weight
                elif diagonal is None or b != size:
                    coarse.indices[filled], coarse.weights[filled] = b, weight
                    filled += _ONE
                    slot_after[b] = filled
        if diagonal is not None:
            coarse.indices[filled] = a
            diagonal[a] = coarse.weights[filled] = inner
            filled += _ONE
    coarse.indptr[size] = filled
