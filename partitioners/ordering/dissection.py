"""Nested dissection: stages that make minimum degree eliminate separators after the parts they separate.

George, "Nested dissection of a regular finite element mesh", 1973.
"""

from typing import Any

import numpy as np
import scipy.sparse as sp

from partitioners._core.breadth_first import LevelOrder, search
from partitioners._core.interruption import haltable, poll
from partitioners._core.jit import kernel
from partitioners._core.pointers import at
from partitioners._core.segments import owners, read_only
from partitioners.metis import dissection_ranks, metis

# Minimum degree is as good as dissection on parts this far down, or this small.
_DEPTH, _BOX_DEPTH = 6, 9
_SMALLEST_PART = 200
_METIS_BLOCKS = 8
# A whole order is cut into this many stages, within which minimum degree finds the supernodes.
_STAGES = 250
_LARGE = 100_000
# In `seen`, above the stamp of any search.
_WALL = 127


def by_level_sets(indptr: np.ndarray, indices: np.ndarray, stages: np.ndarray) -> np.ndarray:
    """Separate the nodes of stage 0 by the levels of breadth-first searches.

    On a lattice these are diagonals, the smallest separators there are, which edge cuts do not find.
    """
    stages = stages.copy()
    scratch = np.zeros(len(stages), np.int8), *np.empty((3, len(stages) + 1), np.int32)
    haltable(_cut_levels, read_only(indptr), read_only(indices), stages, *scratch, long=len(stages) > _LARGE)
    return stages


def by_boxes(indptr: np.ndarray, indices: np.ndarray, stages: np.ndarray) -> np.ndarray | None:
    """Separate the nodes of stage 0 along the axes, if they seem a grid in C order with a box for a stencil.

    Level sets bend round corners there, and are longer.
    """
    size = len(stages)
    rows = (int(size * share) for share in (0.1**0.5, 0.3**0.5, 0.5**0.5))
    node = max(rows, key=lambda row: indptr[row + 1] - indptr[row])
    offsets = indices[indptr[node] : indptr[node + 1]].astype(np.int64) - node
    strides, reaches = [], []
    while len(offsets) > 2:
        # The offsets along the fastest axis form runs, whose middles are those along the other axes.
        steps = np.diff(offsets)
        run = int(np.argmax(np.append(steps, 0) != steps[0])) + 1
        if run < 3 or not run % 2 or len(offsets) % run or steps[0] <= 0:
            return None
        strides.append(int(steps[0]))
        reaches.append(run // 2)
        offsets = offsets[run // 2 :: run]
    sides, rests = np.divmod([*strides[1:], size], strides or 1)
    if len(strides) < 2 or strides[0] != 1 or offsets.tolist() != [0] or rests.any():
        return None
    if regularity(indptr) < 0.5:
        return None
    heights = np.zeros(sides[::-1], np.int16)
    _halve(heights, reaches[::-1], _BOX_DEPTH)
    return np.where(stages, stages, heights.ravel())


def _halve(box: np.ndarray, reaches: list[int], height: int) -> None:
    axis = max(range(box.ndim), key=lambda k: box.shape[k] / reaches[k])
    if height and box.size >= _SMALLEST_PART:
        along = box.swapaxes(0, axis)
        start = max(len(along) - reaches[axis], 0) // 2
        along[start : start + reaches[axis]] = height
        for half in along[:start], along[start + reaches[axis] :]:
            _halve(half.swapaxes(0, axis), reaches, height - 1)


def by_metis(indptr: np.ndarray, indices: np.ndarray, stages: np.ndarray) -> np.ndarray:
    """Separate the nodes of stage 0 along METIS's recursive bisection, which coarsens a large graph first."""
    free, graph = _free_graph(indptr, indices, stages)
    stages = stages.copy()
    if len(free) < _SMALLEST_PART:
        return stages
    blocks = metis(graph, _METIS_BLOCKS, None, False, 0)
    rows, columns = owners(graph.indptr), graph.indices
    cut = blocks[rows] > blocks[columns]
    rows, columns = rows[cut], columns[cut]
    heights = np.frexp(blocks[rows] ^ blocks[columns])[1]
    rows, columns = free[rows], free[columns]
    for height in range(heights.max(initial=0), 0, -1):
        poll()
        uncovered = (heights == height) & (stages[rows] == 0) & (stages[columns] == 0)
        stages[_cover(rows[uncovered], columns[uncovered])] = height
    return stages


def by_vertex_separators(
    indptr: np.ndarray, indices: np.ndarray, stages: np.ndarray, hurried: bool = False
) -> np.ndarray:
    """Stage the nodes of stage 0 by METIS's own dissection, which is slower and finds smaller separators."""
    free, graph = _free_graph(indptr, indices, stages)
    stages = stages.copy()
    if len(free) >= _SMALLEST_PART:
        stages[free] = dissection_ranks(graph, hurried) * _STAGES // len(free)
    return stages


def _free_graph(indptr: np.ndarray, indices: np.ndarray, stages: np.ndarray) -> tuple[np.ndarray, Any]:
    size = len(stages)
    free = np.flatnonzero(stages == 0)
    pattern = np.ones(len(indices), np.int8), indices.view(np.int32), indptr.view(np.int32)
    graph = sp.csr_array(pattern, shape=(size, size))
    return free, graph[free][:, free] if len(free) < size else graph


def level_blocks(indptr: np.ndarray, indices: np.ndarray, count: int) -> np.ndarray:
    """Return a block for each node, by halving breadth-first orders as often as it takes to make `count`."""
    size = len(indptr) - 1
    blocks = np.empty(size, np.int32)
    by_levels = LevelOrder(indptr, indices)
    parts = [(np.arange(size, dtype=np.int32), 0, count)]
    while parts:
        nodes, first, stop = parts.pop()
        if stop - first == 1:
            blocks[nodes] = first
            continue
        poll()
        order = by_levels.of(nodes)
        middle = (first + stop) // 2
        half = len(nodes) * (middle - first) // (stop - first)
        parts += [(order[:half], first, middle), (order[half:], middle, stop)]
    return blocks


def looks_like_lattice(indptr: np.ndarray) -> bool:
    """Say whether the graph is large, and nearly all its nodes have the same number of neighbours."""
    return len(indptr) >= _LARGE and regularity(indptr) > 0.8


def regularity(indptr: np.ndarray) -> float:
    """Return the share of the nodes that have the most neighbours, unless those are as few as in a chain."""
    degrees = np.diff(indptr)
    return np.count_nonzero(degrees == degrees.max()) / len(degrees) if degrees.max(initial=0) > 3 else 0.0


def _cover(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the fewest nodes that touch every edge of a bipartite graph, by Koenig's theorem."""
    from scipy.sparse.csgraph import breadth_first_order, maximum_bipartite_matching

    if not len(left):
        return left
    (lefts, rows), (rights, columns) = (np.unique(side, return_inverse=True) for side in (left, right))
    edges = sp.csr_array((np.ones(len(rows)), (rows, columns)))
    mate = maximum_bipartite_matching(edges)
    # Alternating paths, from a source that is joined to the unmatched left nodes.
    source, unmatched = len(lefts), np.setdiff1d(np.arange(len(lefts)), mate)
    tails = np.concatenate([rows, np.full(len(unmatched), source)])
    heads = np.concatenate([np.where(mate[columns] < 0, rows, mate[columns]), unmatched])
    paths = sp.csr_array((np.ones(len(tails)), (tails, heads)), shape=(source + 1, source + 1))
    reached = np.zeros(source + 1, bool)
    reached[breadth_first_order(paths, source, return_predecessors=False)] = True
    return np.concatenate([lefts[~reached[:source]], rights[columns[reached[rows]]]])


@kernel
def _cut_levels(
    halt: Any, indptr: Any, indices: Any, stages: Any, seen: Any, queue: Any, starts: Any, separators: Any
) -> None:
    # The first search of a component finds a far end. Later ones start next to the end of a separator,
    # which is a corner of the part. Each takes the level that minimises size / (nodes before * nodes after).
    if halt[0]:
        return
    done = count = 0
    graph = at(indptr, 0), at(indices, 0)
    for i in range(len(stages)):
        seen[i] = _WALL if stages[i] else 0
    for depth in range(_DEPTH):
        stamp = depth + 2
        begin, done = done, count
        for k in range(begin, done if depth else len(stages)):
            node = separators[k] if depth else k
            for e in range(indptr[node], indptr[node + 1]):
                root = np.int64(indices[e])
                if seen[root] >= stamp:
                    continue
                if halt[0]:
                    return
                for mark in range(stamp - (depth == 0), stamp + 1):
                    levels = search(graph, at(seen, 0), mark, root, len(stages), at(queue, 0), at(starts, 0))
                    total = starts[levels]
                    root = np.int64(queue[total - 1])
                best, least = 0, np.inf
                for level in range(1, levels - 1 if total >= _SMALLEST_PART else 0):
                    before, through = float(starts[level]), float(starts[level + 1])
                    ratio = (through - before) / (before * (total - through))
                    if ratio < least:
                        best, least = level, ratio
                for position in range(starts[best], starts[best + 1] if best else 0):
                    i = separators[count] = queue[position]
                    stages[i], seen[i] = _DEPTH - depth, _WALL
                    count += 1
