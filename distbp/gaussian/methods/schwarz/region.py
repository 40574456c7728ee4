"""A block's region: its own nodes and an overlap, with the values beyond as boundary conditions."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from distbp.gaussian.matrix.blocks import BlockMatrix, Halo, links_of
from distbp.gaussian.matrix.layout import Layout
from distbp.gaussian.matrix.rows import Rows, Vector, read_only, rows_of
from distbp.runtime.block import Block, Step
from distbp.runtime.collectives import allreduce, alltoall
from partitioners._core.interruption import poll
from partitioners._core.segments import distinct, lengths, pointers

_MOST_LAYERS = 100
# A step between two regions' solutions would have far more energy than their errors, and so mislead the
# coarse problem. They are blended over this share of the overlap.
_BLENDED = 0.5


class Region(NamedTuple):
    """The nodes of `overlap` come first in `matrix`, and then the block's own."""

    matrix: BlockMatrix
    overlap: Halo
    edge: sp.csr_array
    """The entries of the region's rows that are not among the own nodes, with global columns."""
    outer: Halo
    """The nodes of the overlap, and those that it links to beyond."""
    depths: Vector
    """How far out each node of the overlap lies, from 0 in the first layer to 1 in the last."""
    weights: Vector
    """The region's share in the iterate at each node. The shares of all regions add up to one."""


def halo_of(block: Block, layout: Layout, ids: NDArray[Any]) -> Step[Halo]:
    """Return the halo that brings a block the values at any ascending `ids`. It need not be mutual."""
    limits = np.searchsorted(ids, layout.starts).tolist()
    received = {k: slice(limits[k], limits[k + 1]) for k in np.flatnonzero(np.diff(limits)).tolist()}
    asked = yield from alltoall(block, {k: ids[place] for k, place in received.items()})
    sent = {k: wanted.astype(np.intp) - layout.own.start for k, wanted in asked.items()}
    return Halo(read_only(ids, np.uint32), sent, received)


def fetched(
    block: Block, halo: Halo, rows: Callable[[NDArray[np.intp]], sp.csr_array], columns: int
) -> Step[sp.csr_array]:
    """Return a matrix's rows at the ghosts of `halo`, given a function for its `rows` at own nodes."""
    served = rows(np.concatenate([np.empty(0, np.intp), *halo.sent.values()]))
    ends = pointers([len(nodes) for nodes in halo.sent.values()])
    for neighbour, first, last in zip(halo.sent, ends, ends[1:], strict=False):
        indptr = served.indptr[first : last + 1]
        span = slice(indptr[0], indptr[-1])
        block.send(neighbour, (lengths(indptr), served.indices[span], served.data[span]))
    pieces = [(served.indptr[:0], served.indices[:0], served.data[:0])]
    for neighbour in halo.received:
        pieces.append((yield from block.receive(neighbour)))
    counts, indices, data = map(np.concatenate, zip(*pieces, strict=True))
    return Rows.of(pointers(counts), indices, data).to_scipy(columns)


def grown(block: Block, matrix: BlockMatrix, layout: Layout, wanted: float, most: float) -> Step[Region]:
    """Add layers of nodes to the block until it has `wanted` more, unless that would be over `most`."""
    own = layout.own
    nodes, ghosts, data = links_of(matrix)
    links = sp.csr_array((data, (nodes, matrix.halo.ghosts[ghosts])), shape=(matrix.size, layout.total))
    rows = partial(_whole_rows, matrix, links)
    front = matrix.halo.ghosts.astype(np.int64)
    layers, pieces, size = [front[:0]], [rows(front[:0])], 0
    for _ in range(_MOST_LAYERS):
        poll()
        if size >= wanted or size + len(front) > most:
            front = front[:0]
        if not (yield from allreduce(block, len(front))):
            break
        piece = yield from fetched(block, (yield from halo_of(block, layout, front)), rows, layout.total)
        found = piece.indices[(piece.indices < own.start) | (piece.indices >= own.stop)]
        if len(front):
            layers.append(front)
            pieces.append(piece)
        size += len(front)
        front = np.setdiff1d(distinct(found), np.concatenate(layers[-2:]), assume_unique=True)
    ids = np.concatenate(layers)
    order = np.argsort(ids)
    overlap = yield from halo_of(block, layout, ids[order])
    layer = np.repeat(np.arange(len(layers)), list(map(len, layers)))[order]
    weights = np.concatenate([np.maximum(0.0, 1 - layer / (_BLENDED * len(layers))), np.ones(matrix.size)])
    weights /= yield from spread(block, overlap, (yield from summed(block, overlap, weights)))
    edge = sp.vstack([sp.vstack(pieces, format="csr")[order], links], format="csr")
    foreign = edge.indices[(edge.indices < own.start) | (edge.indices >= own.stop)]
    outer = yield from halo_of(block, layout, distinct(np.append(foreign, ids)))
    whole = yield from _joined(block, matrix, overlap, edge)
    return Region(whole, overlap, edge, outer, (layer - 1) / max(len(layers) - 2, 1), weights)


def _whole_rows(matrix: BlockMatrix, links: sp.csr_array, nodes: NDArray[np.intp]) -> sp.csr_array:
    """Return the rows of some own `nodes` with global columns, which the block's `links` have already."""
    indptr, indices, data = rows_of(matrix.own.to_scipy()[nodes])
    return Rows.of(indptr, indices + matrix.nodes.start, data).to_scipy(links.shape[1]) + links[nodes]


def _joined(block: Block, matrix: BlockMatrix, overlap: Halo, edge: sp.csr_array) -> Step[BlockMatrix]:
    """Return the square matrix of the region."""
    ids, own = overlap.ghosts.astype(np.int64), matrix.nodes
    extra, entries = len(ids), edge.tocoo()
    columns = np.searchsorted(ids, entries.col)
    owned = (entries.col >= own.start) & (entries.col < own.stop)
    inside = owned | (np.append(ids, -1)[columns] == entries.col)
    columns[owned] = entries.col[owned] - own.start + extra
    places = entries.row[inside].astype(np.int32), columns[inside].astype(np.int32)
    added = sp.csr_array((entries.data[inside], places), shape=(extra + matrix.size,) * 2)
    indptr = np.concatenate([np.zeros(extra, np.uint32), matrix.own.indptr])
    shifted = Rows.of(indptr, matrix.own.indices + np.uint32(extra), matrix.own.data)
    diagonal = yield from spread(block, overlap, matrix.diagonal)
    whole = BlockMatrix.whole(rows_of(shifted.to_scipy() + added), diagonal)
    if (yield from allreduce(block, len(matrix.scale))):
        return replace(whole, scale=(yield from spread(block, overlap, matrix.scale)))
    return whole


def spread(block: Block, overlap: Halo, values: NDArray[Any]) -> Step[NDArray[Any]]:
    """Return a vector over the own nodes as one over the region."""
    return read_only(np.concatenate([(yield from overlap.exchange(block, values)), values]), np.float64)


def summed(block: Block, overlap: Halo, values: Vector) -> Step[Vector]:
    """Return, at the own nodes, the sum over all regions of a vector on each."""
    for neighbour, place in overlap.received.items():
        block.send(neighbour, values[place].copy())
    total = values[len(overlap.ghosts) :].copy()
    for neighbour, nodes in overlap.sent.items():
        total[nodes] += yield from block.receive(neighbour)
    return total
