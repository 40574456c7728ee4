"""The layout of a level's upper triangle: slices of `WIDTH` rows, on which a pass works at once.

A pass must take linked rows in the order of their numbers, and is free otherwise. So rows are gathered into
wavefronts with no link inside (Anderson and Saad, 1989), sorted there by length, and stored side by side, as
in the sliced ELLPACK format (Kreutzer and others, 2014). No row then waits for the one before it, and the
processor can predict their lengths. Long rows gain nothing by that, and stay as they are: in slices of one.
"""

from typing import Any, NamedTuple

import numpy as np

from distbp.gaussian.matrix.rows import Indices, Rows
from distbp.gaussian.methods.panels import WIDTH
from partitioners._core.grouping import group_by
from partitioners._core.jit import kernel

# Wavefronts begin afresh once they are this wide and hold this many nodes, so that they stay in the cache.
_WIDE, _WINDOW = 128, 16384
# Rows are sorted into this many classes: one for each length up to `_EXACT`, and then one for each doubling.
_CLASSES, _EXACT = 32, 20
_LONG_ROW = 20
# Slices may be padded to this many times the work. On a level with less work than `_SMALL`, nothing matters.
_MOST_PADDING, _SMALL = 1.5, 30_000
_NO_NODES = np.empty(0, np.uint32)


class Slices(NamedTuple):
    """Slice k has the rows of `height` slots, and `height` entries at each step from `indptr[k]` on.

    Node j is in slot `place[j]`, and the other slots are holes. Padding points at the last slice, which has
    only holes. At a height of 1, `place` is empty.
    """

    height: int
    indptr: Indices
    place: Indices

    @property
    def size(self) -> int:
        """The number of slots."""
        return self.height * (len(self.indptr) - 1)

    def slots(self, nodes: Indices) -> Indices:
        """Return the slots of some nodes."""
        return nodes if self.height == 1 else self.place[nodes]


def sliced(rows: Rows, leading: int = 0) -> Slices:
    """Lay out the upper triangle of symmetric `rows`. The `leading` nodes come before all the others."""
    size, entries = len(rows.indptr) - 1, len(rows.data)
    work = entries // 2 + 2 * size
    if size and (entries <= _LONG_ROW * size or work < _SMALL):
        keys, lengths = np.zeros(size, np.uint32), np.empty(size, np.uint32)
        depth = _wavefronts(rows, leading, keys, lengths)
        if WIDTH * depth < max(size, _SMALL):
            starts, members = group_by(keys, (depth + 1) * _CLASSES)
            indptr = np.empty(size // WIDTH + depth + 2, np.uint32)
            count = _fill_slices(starts, members, lengths, indptr, keys)
            if WIDTH * (int(indptr[count]) + 2 * count) < max(_MOST_PADDING * work, 3 * _SMALL):
                return Slices(WIDTH, indptr[: count + 1], keys)
    return Slices(1, np.full(size + 1, (entries - size) // 2 + 1, np.uint32), _NO_NODES)


@kernel(allocates=False)
def _wavefronts(rows: Rows, leading: int, keys: Indices, lengths: Indices) -> int:
    # A node's wavefront follows those of its earlier neighbours; the later ones still have a key of 0.
    # Its key is its wavefront, from 1 on, and then its class. Returns the last wavefront.
    indptr, indices, _ = rows
    floor = depth = begun = 0
    for i in range(len(keys)):
        if i == leading or i - begun > max(_WINDOW, _WIDE * (depth - floor)):
            floor, begun = depth, i
        latest, length = np.uint32(0), 0
        for k in range(indptr[i], indptr[i + 1]):
            latest = max(latest, keys[indices[k]])
            length += indices[k] > i
        wavefront = max(int(np.int64(latest)) // _CLASSES, floor) + 1
        depth = max(depth, wavefront)
        if depth * WIDTH > max(len(keys), _SMALL):
            break
        lengths[i] = rank = length
        if length > _EXACT:
            rank = _EXACT
            while length > _EXACT and rank < _CLASSES - 1:
                rank, length = rank + 1, length // 2
        keys[i] = wavefront * _CLASSES + rank
    return depth


@kernel(allocates=False)
def _fill_slices(starts: Indices, members: Indices, lengths: Indices, indptr: Indices, place: Indices) -> int:
    # Returns the number of slices. Step 0 stays free, for `passes.split_upper` to scribble on.
    count, indptr[0] = 0, 1
    for key in range(0, len(starts) - 1, _CLASSES):
        stop: Any = np.int64(starts[key + _CLASSES])
        for first in range(np.int64(starts[key]), stop, WIDTH):
            longest = np.uint32(0)
            for lane in range(min(WIDTH, stop - first)):
                node = members[np.uint64(first + lane)]
                place[node] = WIDTH * count + lane
                longest = max(longest, lengths[node])
            indptr[count + 1] = indptr[count] + longest
            count += 1
    indptr[count + 1] = indptr[count]
    return count + 1
