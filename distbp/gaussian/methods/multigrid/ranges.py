"""Blocks whose global ids run through the blocks in order, as on every coarse level."""

from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from distbp.gaussian.blocks import BlockMatrix, Halo
from distbp.gaussian.matrix import Indices, Rows, Vector, read_only
from distbp.runtime.block import Block, Step
from distbp.runtime.collectives import allgather
from partitioners._core.jit import kernel

# Ranges of rows serve as blocks if they leave at most this share of the nodes on a boundary.
THIN_BOUNDARY = 0.02

_ONE = np.uint64(1)


class Numbering:
    """Block k owns the ids from `starts[k]` to `starts[k + 1]`; those of block `index` are `own`."""

    def __init__(self, starts: Any, index: int) -> None:
        self.starts = np.asarray(starts, np.int64)
        self.own = slice(int(starts[index]), int(starts[index + 1]))
        self.size, self.total = self.own.stop - self.own.start, int(starts[-1])

    @classmethod
    def agree(cls, block: Block, size: int) -> Step["Numbering"]:
        """Number the nodes of all blocks, of which this one has `size`."""
        return cls(np.cumsum([0, *(yield from allgather(block, size))]), block.index)

    def owner(self, ids: NDArray[Any]) -> NDArray[np.intp]:
        """Return the block of each id."""
        return np.searchsorted(self.starts, ids, side="right") - 1

    def block(self, pieces: list[Rows]) -> BlockMatrix:
        """Build the block from consecutive pieces of its rows, with global columns; empties the list."""
        room = sum(len(piece.data) for piece in pieces)
        indptr, indices, data = np.zeros(self.size + 1, np.uint32), np.empty(room, np.uint32), np.empty(room)
        diagonal, first, links = np.zeros(self.size), 0, [(np.empty(0, np.uint32),) * 2 + (np.empty(0),)]
        while pieces:
            piece = pieces.pop(0)
            rows, places = np.empty(len(piece.data), np.uint32), np.empty(len(piece.data), np.uint32)
            count = _copy_own(*piece, self.own.start, first, indptr, indices, data, diagonal, rows, places)
            links.append((rows[:count].copy(), piece.indices[places[:count]], piece.data[places[:count]]))
            first += len(piece.indptr) - 1
        own = Rows.of(indptr, indices[: indptr[-1]], data[: indptr[-1]])
        return self.linked(own, diagonal, *map(np.concatenate, zip(*links, strict=True)))

    def linked(
        self, own: Rows, diagonal: Vector, rows: Indices, ids: NDArray[Any], data: Vector
    ) -> BlockMatrix:
        """Build the block from its square part and its links from `rows` to the `ids` of other blocks.

        Repeated links are summed. A sum of zero stays stored, so that both its ends agree on the halo.
        """
        (boundary, places), (ghosts, columns) = (np.unique(v, return_inverse=True) for v in (rows, ids))
        coupling = sp.csr_array((data, (places, columns)), shape=(len(boundary), len(ghosts)))
        by_ghost, limits = coupling.tocsc(), np.searchsorted(ghosts, self.starts)
        received = {
            int(q): slice(int(limits[q]), int(limits[q + 1])) for q in np.flatnonzero(np.diff(limits))
        }
        sent = {
            q: boundary[np.unique(by_ghost.indices[by_ghost.indptr[at.start] : by_ghost.indptr[at.stop]])]
            for q, at in received.items()
        }
        return BlockMatrix(
            nodes=self.own,
            own=own,
            diagonal=read_only(diagonal, np.float64),
            boundary=read_only(boundary, np.uint32),
            coupling=rows_of(coupling),
            halo=Halo(
                read_only(ghosts, np.uint32), {q: v.astype(np.intp) for q, v in sent.items()}, received
            ),
            scale=read_only(np.empty(0), np.float64),
        )


def even_starts(size: int, blocks: int) -> NDArray[np.int64]:
    """Return the starts of ranges that are as equal as can be."""
    return size * np.arange(blocks + 1) // blocks


def rows_of(matrix: sp.csr_array) -> Rows:
    """Return a SciPy matrix's arrays as the kernels take them."""
    return Rows.of(matrix.indptr, matrix.indices, matrix.data)


def links_of(matrix: BlockMatrix) -> tuple[Indices, Indices, Vector]:
    """Return the own node, the ghost's number and the value of each link to another block."""
    indptr, indices, data = matrix.coupling
    return np.repeat(matrix.boundary, np.diff(indptr)), indices, data


def extended_rows(matrix: BlockMatrix) -> Rows:
    """Return the block's whole rows, with the ghosts numbered after the own nodes."""
    if not matrix.halo.sent:
        return matrix.own
    lengths = np.zeros(matrix.size + 1, np.uint32)
    lengths[matrix.boundary + 1] = np.diff(matrix.coupling.indptr)
    coupling = Rows.of(np.cumsum(lengths), *matrix.coupling[1:]).to_scipy(len(matrix.halo.ghosts))
    return rows_of(sp.hstack([matrix.own.to_scipy(), coupling], format="csr"))


@kernel
def _copy_own(
    indptr: Indices,
    indices: Indices,
    data: Vector,
    start: int,
    first: int,
    own_indptr: Indices,
    own_indices: Indices,
    own_data: Vector,
    diagonal: Vector,
    foreign_rows: Indices,
    foreign_places: Indices,
) -> int:
    # Appends the entries among the own nodes from row `first` on, and lists where the others are.
    filled, count = np.uint64(own_indptr[first]), 0
    for row in range(len(indptr) - 1):
        i = first + row
        for k in range(indptr[row], indptr[row + 1]):
            j = np.int64(indices[k]) - start
            if 0 <= j < len(diagonal):
                own_indices[filled], own_data[filled] = j, data[k]
                filled += _ONE
                if j == i:
                    diagonal[i] = data[k]
            else:
                foreign_rows[count], foreign_places[count] = i, k
                count += 1
        own_indptr[i + 1] = filled
    return count
