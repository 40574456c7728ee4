"""What samples of rows say about a matrix, and the renumbering of one that jumps about in memory."""

from dataclasses import replace
from typing import Any

import numpy as np

from distbp.gaussian.matrix.blocks import BlockMatrix
from distbp.gaussian.matrix.rows import Indices, Rows, Vector, read_only, rows_of
from partitioners._core.breadth_first import ball
from partitioners._core.jit import kernel

_ONE = np.uint64(1)
_UNSEEN = np.uint32(0xFFFFFFFF)
_WINDOWS, _WINDOW = 16, 128
_BALLS, _BALL = 4, 1000


def band(rows: Rows, first: int = 0) -> int:
    """Return how far a sampled row's columns lie from its diagonal at most; the rows begin at `first`."""
    sample = windows(len(rows.indptr) - 1).ravel()
    sample = sample[rows.indptr[sample] < rows.indptr[sample + 1]]
    ends = rows.indices[rows.indptr[sample]], rows.indices[rows.indptr[sample + 1] - 1]
    return int(np.abs(np.array(ends, np.int64) - sample - first).max(initial=0))


def expands(rows: Rows) -> bool:
    """Say whether most of a ball lies on its surface, as in a random graph, where sweeps alone mix fast."""
    size = len(rows.indptr) - 1
    # The balls of a mesh with long rows are mostly surface too, but its rows are much of a length.
    if size < 10 * _BALL or (
        len(rows.data) > 40 * size and np.diff(rows.indptr).std() < len(rows.data) / size / 2
    ):
        return False
    roots = np.linspace(0, size - 1, _BALLS, dtype=int)
    full = sum(len(ball(rows.indptr, rows.indices, root, _BALL)) >= 4 * _BALL for root in roots)
    return 2 * full >= _BALLS


def scattered(rows: Rows) -> bool:
    """Say whether consecutive rows seldom read the same cache lines."""
    size = len(rows.indptr) - 1
    if size < 2 * _WINDOWS * _WINDOW:
        return False
    runs = [rows.indices[rows.indptr[first] : rows.indptr[last]] for first, last in windows(size)[:, [0, -1]]]
    lines = sum(np.count_nonzero(np.diff(np.sort(columns >> 3))) for columns in runs)
    return bool(lines > 0.17 * sum(map(len, runs)))


def renumbered(matrix: BlockMatrix) -> tuple[BlockMatrix, Indices]:
    """Return the block in breadth-first order, and the old number of each node."""
    own, place = matrix.own, np.full(matrix.size, _UNSEEN)
    order = np.empty(matrix.size, np.uint32)
    rows = Rows(np.zeros_like(own.indptr), np.empty_like(own.indices), np.empty_like(own.data))
    diagonal = np.empty(matrix.size)
    _breadth_first(own, order, place, rows, diagonal)
    ascending = np.argsort(place[matrix.boundary])
    moved = replace(
        matrix,
        own=Rows.of(*rows),
        diagonal=read_only(diagonal, np.float64),
        boundary=read_only(place[matrix.boundary[ascending]], np.uint32),
        coupling=rows_of(matrix.coupling.to_scipy(len(matrix.halo.ghosts))[ascending]),
        halo=matrix.halo.through(place),
        scale=read_only(matrix.scale[order], np.float64) if len(matrix.scale) else matrix.scale,
    )
    return moved, order


def windows(size: int, width: int = _WINDOW) -> Any:
    """Return runs of consecutive rows, spread evenly."""
    width = min(size, width)
    starts = np.linspace(0, size - width, min(_WINDOWS, size // _WINDOW + 1), dtype=int)
    return starts[:, None] + np.arange(width)


@kernel(allocates=False)
def _breadth_first(rows: Rows, order: Indices, place: Indices, new: Rows, diagonal: Vector) -> None:
    # When a node leaves the queue all its neighbours have their new numbers, so its row is copied at once.
    indptr, indices, data = rows
    new_indptr, new_indices, new_data = new
    tail = root = filled = np.uint64(0)
    for head in range(len(order)):
        if head == tail:
            while place[root] != _UNSEEN:
                root += _ONE
            place[root], order[tail] = tail, root
            tail += _ONE
        i = np.uint64(order[head])
        for k in range(indptr[i], indptr[i + _ONE]):
            j = indices[k]
            if place[j] == _UNSEEN:
                place[j], order[tail] = tail, j
                tail += _ONE
            if j == i:
                diagonal[head] = data[k]
            new_indices[filled], new_data[filled] = place[j], data[k]
            filled += _ONE
        new_indptr[head + 1] = filled
