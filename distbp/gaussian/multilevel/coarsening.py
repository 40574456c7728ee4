"""The next coarser level of a distributed matrix, where the interpolation is constant on aggregates."""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from distbp.gaussian.blocks import BlockMatrix
from distbp.gaussian.matrix import Indices, Matrix, Rows, Vector, read_only
from distbp.gaussian.multilevel.aggregation import Aggregates, contract
from distbp.runtime.block import Block, Step
from distbp.runtime.collectives import allgather


class Numbering:
    """Global ids that run through the blocks in order."""

    def __init__(self, sizes: list[int], index: int) -> None:
        self.starts = np.cumsum([0, *sizes])
        self.own = slice(int(self.starts[index]), int(self.starts[index + 1]))
        self.total = int(self.starts[-1])

    @classmethod
    def agree(cls, block: Block, size: int) -> Step["Numbering"]:
        """Number the nodes of all blocks, of which this one has `size`."""
        return cls((yield from allgather(block, size)), block.index)

    def owner(self, ids: Indices) -> NDArray[np.intp]:
        """Return the block of each id."""
        return np.searchsorted(self.starts, ids, side="right") - 1


def cut_weights(block: Block, matrix: BlockMatrix) -> Step[Vector]:
    """Return each node's sum of |A_ij| sqrt(A_ii / A_jj) over its links to other blocks."""
    cut = np.zeros(matrix.size)
    if matrix.halo.sent:
        ghosts = yield from matrix.halo.exchange(block, matrix.diagonal)
        indptr, indices, data = matrix.coupling
        links = np.add.reduceat(np.abs(data) / np.sqrt(ghosts[indices]), indptr[:-1])
        cut[matrix.boundary] = links * np.sqrt(matrix.diagonal[matrix.boundary])
    return cut


def coarsen(
    block: Block, matrix: BlockMatrix, mass: Vector, aggregates: Aggregates, numbering: Numbering
) -> Step[tuple[BlockMatrix, Vector]]:
    """Return this block's share of P'AP and of P' mass. An aggregate lies within one block."""
    rows, diagonal, mass = contract(matrix.own, mass, aggregates)
    coarse = BlockMatrix.whole(Matrix(rows, diagonal))
    if matrix.halo.sent:
        coarse = yield from _coarse_coupling(block, matrix, aggregates, numbering)
    return replace(coarse, nodes=numbering.own, own=rows, diagonal=diagonal), read_only(mass, np.float64)


def _coarse_coupling(
    block: Block, matrix: BlockMatrix, aggregates: Aggregates, numbering: Numbering
) -> Step[BlockMatrix]:
    """Return the coarse block with its links to other blocks alone."""
    of, count = aggregates
    ids = np.append(np.arange(numbering.own.start, numbering.own.stop), -1)
    sent = {neighbour: of[nodes].astype(np.intp) for neighbour, nodes in matrix.halo.sent.items()}
    ghosts = yield from replace(matrix.halo, sent=sent).exchange(block, ids)
    links = matrix.coupling.to_scipy(len(ghosts)).tocoo()
    rows, columns = of[matrix.boundary[links.row]], ghosts[links.col]
    kept = (rows < count) & (columns >= 0)
    # A sum of zero stays stored, so that both ends of a link agree on the halo.
    coupling = sp.csr_array((links.data[kept], (rows[kept], columns[kept])), shape=(count, numbering.total))
    return BlockMatrix.from_rows(
        Rows.of(coupling.indptr, coupling.indices, coupling.data), numbering.own, numbering.owner
    )
