"""Partitioning a matrix that lies in blocks already.

A small graph is gathered on block 0 and cut there. Of a large one, cells grow from random seeds by a
breadth-first search that crosses the blocks, and METIS cuts the graph of the cells. They are compact even
where a range of rows holds few of its own neighbours, and their number depends only on the blocks.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

import partitioners
from distbp.gaussian.matrix.blocks import BlockMatrix, extended_rows
from distbp.gaussian.matrix.layout import Layout, grouped, renumbered
from distbp.gaussian.matrix.rows import Rows, rows_of
from distbp.runtime.block import Block, Step
from distbp.runtime.collectives import allreduce, alltoall, broadcast, gather, reduce, scatter
from distbp.runtime.shares import in_proportion
from partitioners._core.segments import distinct

Partitioner = Callable[[Rows], NDArray[Any] | None]
"""Gives a block for each node of a whole matrix, or None where equal ranges of rows will do."""

THIN_BOUNDARY = 0.02
"""Ranges of rows serve as blocks if they leave at most this share of the nodes on a boundary."""

_CELLS, _CELLS_PER_BLOCK = 4000, 50
_MOST_ROUNDS = 2000
# The share of a block by which a cut between ranges may move.
_SHIFT = 0.01


def narrowest_cuts(rows: Rows, starts: NDArray[np.int64]) -> NDArray[np.int64]:
    """Move each inner one of the `starts` a little, to where the fewest links cross it.

    On a grid that is between two layers. A cut within a layer would leave ragged aggregates all along it.
    """
    matrix, moved = rows.to_scipy(), starts.copy()
    for k in range(1, len(starts) - 1):
        band = np.abs(matrix[starts[k] : starts[k] + 1].indices - starts[k]).max(initial=0)
        reach = min((band + 1) // 2, int(_SHIFT * np.diff(starts[k - 1 : k + 2]).min()))
        window = rows_of(matrix[starts[k] - reach : starts[k] + reach])
        # The links that leave a row for later ones begin to cross there, and the others cease to.
        own = window.entry_rows()
        change = np.bincount(own, np.sign(window.indices - (starts[k] - reach + own)), 2 * reach)
        crossing = np.append(0, np.cumsum(change))
        moved[k] += min(np.flatnonzero(crossing == crossing.min()) - reach, key=abs)
    return moved


def by_whole_graph(
    block: Block, matrix: BlockMatrix, layout: Layout, ids: NDArray[Any] | None, cut: Partitioner | None
) -> Step[NDArray[Any]]:
    """Return each row's block by block 0's `cut`, which sees the nodes under their `ids` if they have any."""
    columns = np.append(matrix.ids, matrix.halo.ghosts)
    rows = renumbered(extended_rows(matrix).to_scipy(len(columns)).copy(), columns, layout.total)
    shares = yield from gather(block, (rows, ids))
    destinations = None
    if cut is not None:
        whole = sp.vstack([rows.to_scipy(layout.total) for rows, _ in shares], format="csr")
        if ids is not None:
            ids = np.concatenate([part for _, part in shares])
            whole = renumbered(whole[np.argsort(ids)], ids.astype(np.uint32), layout.total).to_scipy()
        assignment = cut(rows_of(whole))
        if assignment is None:
            assignment = np.repeat(np.arange(block.count), np.diff(layout.starts))
        elif ids is not None:
            assignment = assignment[ids]
        destinations = np.split(assignment, layout.starts[1:-1])
    return (yield from scatter(block, destinations))


def by_cells(
    block: Block, matrix: BlockMatrix, layout: Layout, seed: int, speeds: Sequence[float]
) -> Step[NDArray[np.int32]]:
    """Return the block that each row of the range should go to. A row that no cell reaches stays."""
    cells = Layout(layout.starts * max(_CELLS, _CELLS_PER_BLOCK * block.count) // layout.total, block.index)
    if cells.total > layout.total // 2:
        cells = layout
    labels = np.full(matrix.size, -1, np.int32)
    seeds = np.random.default_rng([seed, block.index]).choice(matrix.size, cells.size, replace=False)
    labels[seeds] = np.arange(cells.own.start, cells.own.stop)
    contacts = yield from _grow(block, matrix, layout, labels, np.sort(seeds), cells.total)
    # The diagonal carries the cells' sizes up the same tree.
    reached, sizes = np.unique(labels[labels >= 0], return_counts=True)
    graph = yield from reduce(
        block, contacts + sp.csr_array((sizes, (reached, reached)), shape=contacts.shape)
    )
    homes = None
    if block.index == 0:
        cut = partial(
            partitioners.partition, graph, node_weights=graph.diagonal(), edge_weights=True, seed=seed
        )
        homes = in_proportion(cells.total, speeds, lambda pieces: cut(pieces).assignment)
    return np.append((yield from broadcast(block, homes)), np.int32(block.index))[labels]


def _grow(
    block: Block,
    matrix: BlockMatrix,
    layout: Layout,
    labels: NDArray[Any],
    front: NDArray[Any],
    cells: int,
) -> Step[sp.csr_array]:
    """Spread the labels of `front` one link a round, and return how many links here join each two cells."""
    start = layout.own.start
    rows = extended_rows(matrix).to_scipy(matrix.size + len(matrix.halo.ghosts))
    ids = np.concatenate([matrix.ids, matrix.halo.ghosts])
    contacts = sp.csr_array((cells, cells))
    for _ in range(_MOST_ROUNDS):
        if not (yield from allreduce(block, len(front))):
            break
        reach = rows[front]
        targets, offers = ids[reach.indices], np.repeat(labels[front], np.diff(reach.indptr))
        outgoing = {k: (targets[at], offers[at]) for k, at in grouped(layout.owner(targets)).items()}
        incoming = yield from alltoall(block, outgoing)
        targets, offers = map(np.concatenate, zip((targets[:0], offers[:0]), *incoming.values(), strict=True))
        targets -= np.uint32(start)
        free = labels[targets] < 0
        labels[targets[free]] = offers[free]
        front, met = distinct(targets[free]), labels[targets] != offers
        contacts += sp.csr_array(
            (np.ones(met.sum()), (labels[targets[met]], offers[met])), shape=contacts.shape
        )
    return contacts
