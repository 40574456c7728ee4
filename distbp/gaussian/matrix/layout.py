"""Who owns which rows, the building of a block from its rows, and their redistribution."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from distbp.gaussian.matrix.blocks import BlockMatrix, Halo, extended_rows
from distbp.gaussian.matrix.rows import Indices, Rows, Vector, read_only, rows_of
from distbp.runtime.block import Block, Step
from distbp.runtime.collectives import allgather, alltoall
from partitioners._core.grouping import group_by
from partitioners._core.jit import kernel
from partitioners._core.segments import distinct

_ONE = np.uint64(1)


class _Filling(NamedTuple):
    indptr: Indices
    indices: Indices
    data: Vector
    diagonal: Vector


class Layout:
    """Block k owns the global ids from `starts[k]` to `starts[k + 1]`; those of block `index` are `own`."""

    def __init__(self, starts: Any, index: int) -> None:
        self.starts = np.asarray(starts, np.int64)
        self._index = index
        self.own = slice(int(starts[index]), int(starts[index + 1]))
        self.size = self.own.stop - self.own.start
        self.total = int(starts[-1])

    @classmethod
    def agree(cls, block: Block, size: int) -> Step["Layout"]:
        """Number the nodes of all blocks, of which this one has `size`."""
        return cls(np.cumsum([0, *(yield from allgather(block, size))]), block.index)

    def times(self, factor: int) -> "Layout":
        """Return the layout in which each node has become this many."""
        return Layout(self.starts * factor, self._index)

    def owner(self, ids: NDArray[Any]) -> NDArray[np.intp]:
        """Return the block of each id."""
        return np.searchsorted(self.starts, ids, side="right") - 1

    def block(self, pieces: list[Rows]) -> BlockMatrix:
        """Build the block from consecutive pieces of its rows, with global columns; empties the list."""
        room = sum(len(piece.data) for piece in pieces)
        own = _Filling(
            np.zeros(self.size + 1, np.uint32), np.empty(room, np.uint32), np.empty(room), np.zeros(self.size)
        )
        first = 0
        links = [(np.empty(0, np.uint32), np.empty(0, np.uint32), np.empty(0))]
        while pieces:
            piece = pieces.pop(0)
            rows, places = np.empty((2, len(piece.data)), np.uint32)
            count = _copy_own(piece, self.own.start, first, own, rows, places)
            links.append((rows[:count].copy(), piece.indices[places[:count]], piece.data[places[:count]]))
            first += len(piece.indptr) - 1
        square = Rows.of(own.indptr, own.indices[: own.indptr[-1]], own.data[: own.indptr[-1]])
        return self.linked(square, own.diagonal, *map(np.concatenate, zip(*links, strict=True)))

    def linked(
        self, own: Rows, diagonal: Vector, rows: Indices, ids: NDArray[Any], data: Vector
    ) -> BlockMatrix:
        """Build the block from its square part and its links from `rows` to the `ids` of other blocks.

        Repeated links are summed. A sum of zero stays stored, so that both its ends agree on the halo.
        """
        boundary, places = np.unique(rows, return_inverse=True)
        ghosts, columns = np.unique(ids, return_inverse=True)
        coupling = sp.csr_array((data, (places, columns)), shape=(len(boundary), len(ghosts)))
        by_ghost = coupling.tocsc()
        limits = np.searchsorted(ghosts, self.starts)
        sent, received = {}, {}
        for neighbour in np.flatnonzero(np.diff(limits)).tolist():
            start, stop = limits[neighbour : neighbour + 2].tolist()
            touching = by_ghost.indices[by_ghost.indptr[start] : by_ghost.indptr[stop]]
            sent[neighbour] = boundary[distinct(touching)].astype(np.intp)
            received[neighbour] = slice(start, stop)
        return BlockMatrix(
            nodes=self.own,
            own=own,
            diagonal=read_only(diagonal, np.float64),
            boundary=read_only(boundary, np.uint32),
            coupling=rows_of(coupling),
            halo=Halo(read_only(ghosts, np.uint32), sent, received),
        )


class Redistribution:
    """Moves rows and vectors between the block that read them and the block that owns them."""

    def __init__(self, size: int, leaving: dict[int, NDArray[Any]], arrived: dict[int, int]) -> None:
        self._size = size
        self._leaving = leaving
        self._arrived = arrived

    @classmethod
    def to(cls, block: Block, destinations: NDArray[Any]) -> Step["Redistribution"]:
        """Plan the move of each of the block's rows to its destination."""
        leaving = grouped(destinations)
        arrived = yield from alltoall(block, {k: len(rows) for k, rows in leaving.items()})
        return cls(len(destinations), leaving, arrived)

    def move_rows(self, block: Block, matrix: BlockMatrix) -> Step[tuple[list[Rows], Layout]]:
        """Return the rows that come here, numbered anew so that they are a range again."""
        layout = yield from Layout.agree(block, sum(self._arrived.values()))
        ids = yield from self.back(block, np.arange(layout.own.start, layout.own.stop, dtype=np.uint32))
        ids = np.concatenate([ids, (yield from matrix.halo.exchange(block, ids))])
        rows = extended_rows(matrix).to_scipy(len(ids))
        del matrix
        for k, leaving in self._leaving.items():
            block.send(k, renumbered(rows[leaving], ids, layout.total))
        del rows
        pieces = []
        for k in self._arrived:
            pieces.append((yield from block.receive(k)))
        return pieces, layout

    def forth(self, block: Block, values: NDArray[Any]) -> Step[NDArray[Any]]:
        """Take a vector to the rows' owners."""
        for k, rows in self._leaving.items():
            block.send(k, values[rows])
        pieces = [values[:0]]
        for k in self._arrived:
            pieces.append((yield from block.receive(k)))
        return np.concatenate(pieces)

    def back(self, block: Block, values: NDArray[Any]) -> Step[NDArray[Any]]:
        """Undo `forth`."""
        start = 0
        for k, count in self._arrived.items():
            block.send(k, values[start : start + count])
            start += count
        restored = np.empty((self._size, *values.shape[1:]), values.dtype)
        for k, rows in self._leaving.items():
            restored[rows] = yield from block.receive(k)
        return restored


def renumbered(rows: sp.csr_array, ids: Indices, total: int) -> Rows:
    """Return `rows`, which are used up, with each column j turned into `ids[j]` and sorted again."""
    moved = Rows(rows.indptr.astype(np.uint32), ids[rows.indices], rows.data).to_scipy(total)
    moved.sort_indices()
    return rows_of(moved)


def grouped(blocks: NDArray[Any]) -> dict[int, Indices]:
    """Return the ascending places of each block number that occurs."""
    starts, places = group_by(blocks, int(blocks.max(initial=0)) + 1)
    return {k: places[starts[k] : starts[k + 1]] for k in np.flatnonzero(np.diff(starts)).tolist()}


@kernel
def _copy_own(
    rows: Rows, start: int, first: int, own: _Filling, foreign_rows: Indices, foreign_places: Indices
) -> int:
    # Appends the entries among the own nodes from row `first` on, and lists where the others are.
    filled, count = np.uint64(own.indptr[first]), 0
    for row in range(len(rows.indptr) - 1):
        i = first + row
        for k in range(rows.indptr[row], rows.indptr[row + 1]):
            j = np.int64(rows.indices[k]) - start
            if 0 <= j < len(own.diagonal):
                own.indices[filled], own.data[filled] = j, rows.data[k]
                filled += _ONE
                if j == i:
                    own.diagonal[i] = rows.data[k]
            else:
                foreign_rows[count], foreign_places[count] = i, k
                count += 1
        own.indptr[i + 1] = filled
    return count
