"""Breadth-first search of a symmetric graph in uint32 CSR form."""

from typing import Any

import numpy as np

from partitioners._core.jit import kernel
from partitioners._core.pointers import at
from partitioners._core.segments import read_only


def ball(indptr: np.ndarray, indices: np.ndarray, root: int, visits: int, walls: Any = ()) -> np.ndarray:
    """Return the nodes that a search has found, in order, once it has read the neighbours of `visits`."""
    size = len(indptr) - 1
    queue, starts = np.empty((2, size + 1), np.int32)
    seen = np.zeros(size, np.int8)
    seen.put(walls, 1)
    return queue[: _ball(read_only(indptr), read_only(indices), seen, int(root), visits, queue, starts)]


class LevelOrder:
    """Orders nodes by their distance from a far end of their component, a pseudo-peripheral node."""

    def __init__(self, indptr: np.ndarray, indices: np.ndarray) -> None:
        self._graph = read_only(indptr), read_only(indices)
        self._seen = np.full(len(indptr) - 1, 2, np.int8)
        self._starts = np.empty(len(indptr), np.int32)

    def of(self, nodes: np.ndarray, distances: np.ndarray | None = None) -> np.ndarray:
        """Return `nodes` (int32) in order, within their own subgraph; write `distances` by node if given."""
        order = np.empty_like(nodes)
        distances = np.empty(0) if distances is None else distances
        _order_by_levels(*self._graph, self._seen, nodes, order, self._starts, distances)
        return order


@kernel(allocates=False, internal=True)
def search(graph: Any, seen: Any, stamp: int, root: Any, visits: int, queue: Any, starts: Any) -> int:
    """Return the number of levels; level l is `queue[starts[l]:starts[l + 1]]`. All arrays are pointers.

    Nodes whose `seen` has reached `stamp` are walls. The neighbours of at most `visits` nodes are read.
    """
    indptr, indices = graph
    queue[0], seen[root], starts[0] = root, stamp, 0
    levels, tail = 0, 1
    while starts[levels] < tail:
        levels += 1
        starts[levels] = tail
        for head in range(starts[levels - 1], min(tail, visits)):
            i = queue[head]
            for e in range(indptr[i], indptr[i + 1]):
                j = indices[e]
                if seen[j] < stamp:
                    seen[j], queue[tail] = stamp, j
                    tail += 1
    return levels


@kernel(allocates=False)
def _ball(indptr: Any, indices: Any, seen: Any, root: int, visits: int, queue: Any, starts: Any) -> int:
    graph = at(indptr, 0), at(indices, 0)
    return starts[search(graph, at(seen, 0), 1, root, visits, at(queue, 0), at(starts, 0))]


@kernel(allocates=False)
def _order_by_levels(
    indptr: Any, indices: Any, seen: Any, nodes: Any, order: Any, starts: Any, distances: Any
) -> None:
    # Each component is searched twice, the second time from the far end that the first one found.
    graph = at(indptr, 0), at(indices, 0)
    filled = 0
    for i in nodes:
        seen[i] = 0
    for i in nodes:
        if seen[i]:
            continue
        queue = at(order, filled)
        levels = search(graph, at(seen, 0), 1, np.int64(i), len(nodes), queue, at(starts, 0))
        far = np.int64(queue[starts[levels] - 1])
        levels = search(graph, at(seen, 0), 2, far, len(nodes), queue, at(starts, 0))
        filled += starts[levels]
        for level in range(levels if len(distances) else 0):
            for k in range(starts[level], starts[level + 1]):
                distances[queue[k]] = level
