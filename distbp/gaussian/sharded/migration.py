"""Partitioning without the whole graph: grow cells, let METIS cut the graph of the cells, and move the rows.

Cells grow from random seeds by a breadth-first search that crosses the blocks, so they are compact even
where a range of rows holds few of its own neighbours. Their number depends on the blocks, not on the problem.
"""

from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

import partitioners
from distbp.gaussian.blocks import BlockMatrix
from distbp.gaussian.matrix import Rows
from distbp.gaussian.methods.multigrid.ranges import Numbering, extended_rows, rows_of
from distbp.runtime.block import Block, Step
from distbp.runtime.collectives import allreduce, alltoall, broadcast, reduce

_CELLS, _CELLS_PER_BLOCK = 4000, 50
_MOST_ROUNDS = 2000


class Migration:
    """Moves vectors between a block's range of rows and the rows that it owns after the move."""

    def __init__(self, size: int, leaving: dict[int, NDArray[Any]], arrived: dict[int, int]) -> None:
        self._size, self._leaving, self._arrived = size, leaving, arrived

    @classmethod
    def to(cls, block: Block, destinations: NDArray[Any]) -> Step["Migration"]:
        """Plan the move of each row of the range to its destination."""
        leaving = {k: rows.astype(np.uint32) for k, rows in _grouped(destinations).items()}
        arrived = yield from alltoall(block, {k: len(rows) for k, rows in leaving.items()})
        return cls(len(destinations), leaving, arrived)

    def move_rows(self, block: Block, matrix: BlockMatrix) -> Step[BlockMatrix]:
        """Return the block of the rows that come here, numbered anew so that they are a range again."""
        numbering = yield from Numbering.agree(block, sum(self._arrived.values()))
        ids = yield from self.back(block, np.arange(numbering.own.start, numbering.own.stop, dtype=np.uint32))
        ids = np.concatenate([ids, (yield from matrix.halo.exchange(block, ids))])
        indptr, indices, data = extended_rows(matrix)
        rows = Rows.of(indptr, ids[indices], data).to_scipy(numbering.total)
        del matrix, indptr, indices, data
        for k, leaving in self._leaving.items():
            block.send(k, rows_of(rows[leaving]))
        del rows
        pieces = []
        for k in self._arrived:
            pieces.append((yield from block.receive(k)))
        return numbering.block(pieces)

    def forth(self, block: Block, values: NDArray[Any]) -> Step[NDArray[Any]]:
        """Take a vector over the range to the rows' owners."""
        for k, rows in self._leaving.items():
            block.send(k, values[rows])
        pieces = [values[:0]]
        for k in self._arrived:
            pieces.append((yield from block.receive(k)))
        return np.concatenate(pieces)

    def back(self, block: Block, values: NDArray[Any]) -> Step[NDArray[Any]]:
        """Undo `forth`."""
        start, restored = 0, np.empty(self._size, values.dtype)
        for k, count in self._arrived.items():
            block.send(k, values[start : start + count])
            start += count
        for k, rows in self._leaving.items():
            restored[rows] = yield from block.receive(k)
        return restored


def destinations(
    block: Block, matrix: BlockMatrix, numbering: Numbering, seed: int
) -> Step[NDArray[np.int32]]:
    """Return the block that each row of the range should go to. A row that no cell reaches stays."""
    cells = Numbering(
        numbering.starts * max(_CELLS, _CELLS_PER_BLOCK * block.count) // numbering.total, block.index
    )
    if cells.total > numbering.total // 2:
        cells = numbering
    labels = np.full(matrix.size, -1, np.int32)
    seeds = np.random.default_rng([seed, block.index]).choice(matrix.size, cells.size, replace=False)
    labels[seeds] = np.arange(cells.own.start, cells.own.stop)
    contacts = yield from _grow(block, matrix, numbering, labels, np.sort(seeds), cells.total)
    # The diagonal carries the cells' sizes up the same tree.
    reached, sizes = np.unique(labels[labels >= 0], return_counts=True)
    graph = yield from reduce(
        block, contacts + sp.csr_array((sizes, (reached, reached)), shape=contacts.shape)
    )
    homes = None
    if block.index == 0:
        cut = partitioners.partition(
            graph, block.count, node_weights=graph.diagonal(), edge_weights=True, seed=seed
        )
        homes = cut.assignment
    return np.append((yield from broadcast(block, homes)), np.int32(block.index))[labels]


def _grow(
    block: Block,
    matrix: BlockMatrix,
    numbering: Numbering,
    labels: NDArray[Any],
    front: NDArray[Any],
    cells: int,
) -> Step[sp.csr_array]:
    """Spread the labels of `front` one link a round, and return how many links here join each two cells."""
    start = numbering.own.start
    rows = extended_rows(matrix).to_scipy(matrix.size + len(matrix.halo.ghosts))
    ids = np.concatenate([matrix.ids, matrix.halo.ghosts])
    contacts = sp.csr_array((cells, cells))
    for _ in range(_MOST_ROUNDS):
        if not (yield from allreduce(block, len(front))):
            break
        reach = rows[front]
        targets, offers = ids[reach.indices], np.repeat(labels[front], np.diff(reach.indptr))
        outgoing = {k: (targets[at], offers[at]) for k, at in _grouped(numbering.owner(targets)).items()}
        incoming = yield from alltoall(block, outgoing)
        targets, offers = map(np.concatenate, zip((targets[:0], offers[:0]), *incoming.values(), strict=True))
        targets -= np.uint32(start)
        free = labels[targets] < 0
        labels[targets[free]] = offers[free]
        front, met = np.unique(targets[free]), labels[targets] != offers
        contacts += sp.csr_array(
            (np.ones(met.sum()), (labels[targets[met]], offers[met])), shape=contacts.shape
        )
    return contacts


def _grouped(keys: NDArray[Any]) -> dict[int, NDArray[np.intp]]:
    """Return the places of each block number, ascending."""
    order, counts = np.argsort(keys.astype(np.uint16), kind="stable"), np.bincount(keys)
    ends = np.cumsum(counts)
    return {int(k): order[ends[k] - counts[k] : ends[k]] for k in np.flatnonzero(counts)}
