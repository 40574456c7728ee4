"""The next coarser level of a distributed matrix, where the interpolation is constant on aggregates."""

from dataclasses import replace

import numpy as np

from distbp.gaussian.matrix.blocks import BlockMatrix, links_of
from distbp.gaussian.matrix.layout import Layout
from distbp.gaussian.matrix.rows import Vector, read_only
from distbp.gaussian.methods.multigrid.aggregation import Aggregation, galerkin_product
from distbp.runtime.block import Block, Step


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
    block: Block, matrix: BlockMatrix, mass: Vector, aggregates: Aggregation, layout: Layout
) -> Step[tuple[BlockMatrix, Vector]]:
    """Return this block's Galerkin product P'AP and P' mass. An aggregate lies within one block."""
    rows, diagonal, mass = galerkin_product(matrix.own, mass, aggregates)
    mass = read_only(mass, np.float64)
    if not matrix.halo.sent:
        return replace(BlockMatrix.whole(rows, diagonal), nodes=layout.own), mass
    of, count = aggregates
    ids = np.append(np.arange(layout.own.start, layout.own.stop), -1)
    ghost_ids = yield from matrix.halo.through(of).exchange(block, ids)
    nodes, ghosts, data = links_of(matrix)
    kept = (of[nodes] < count) & (ghost_ids[ghosts] >= 0)
    return layout.linked(rows, diagonal, of[nodes[kept]], ghost_ids[ghosts[kept]], data[kept]), mass
