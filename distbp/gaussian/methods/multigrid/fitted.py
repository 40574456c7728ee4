"""Smoothed interpolation that is fitted to several near-null vectors, such as a body's rigid motions.

An aggregate has a coarse unknown for each vector. Up to `WIDTH` of them are one column of P, whose entries
are SIMD vectors.
"""

import math
from typing import Any

import numpy as np

from distbp.gaussian.matrix.blocks import BlockMatrix, extended_rows
from distbp.gaussian.matrix.layout import Layout
from distbp.gaussian.matrix.rows import Indices, Rows, Vector, read_only
from distbp.gaussian.methods.multigrid.aggregation import Aggregation
from distbp.gaussian.methods.multigrid.interpolation import Interpolation
from distbp.gaussian.methods.multigrid.nodes import fit
from distbp.gaussian.methods.multigrid.products import multiply, numbered, triple_product
from distbp.gaussian.methods.panels import WIDTH, aligned, by_row
from distbp.runtime.block import Block, Step
from distbp.runtime.collectives import allreduce
from partitioners._core.jit import kernel
from partitioners._core.lanes import load, splat, store

_LIKE = (0.0,) * WIDTH
# Smoothing a row this many times longer than the mean would join all the aggregates that it reaches.
_HUB = 10


class Fitted(Interpolation):
    """P = (I - w D^-1 A) Q, where Q spans the near-null vectors on each aggregate."""

    def __init__(self, layout: Layout, aggregates: Aggregation, vectors: Vector) -> None:
        self._groups = math.ceil(vectors.shape[1] / WIDTH)
        self._width = math.ceil(vectors.shape[1] / self._groups)
        self._aggregates, self._vectors = aggregates, vectors
        super().__init__(layout.times(self._groups))

    def coarsen(self, block: Block, matrix: BlockMatrix, mass: Vector) -> Step[tuple[BlockMatrix, Vector]]:
        """Return the Galerkin product P'AP, and the near-null vectors on it. Its mass is 1."""
        width, columns = self._width, self._groups * self._width
        basis, vectors = fit(mass, self._vectors, self._aggregates, columns)
        extended = extended_rows(matrix)
        own = yield from self._smoothed(block, matrix, extended, basis)
        del basis, self._aggregates, self._vectors
        rows = yield from self._with_ghosts(block, matrix, own)
        count = len(self._ids)
        places = numbered(own, count).T.tocsr()
        transpose = Rows(
            read_only(places.indptr, np.uint32), read_only(places.indices, np.uint32), places.data
        )
        panels = triple_product(transpose, extended, rows, width)
        del rows, extended, places, transpose
        # A vector is loaded whole, so the last one needs something after it.
        values = np.zeros(len(own.indices) * width + WIDTH, np.float32)
        values[:-WIDTH].reshape(-1, width)[:] = own.data[:, :width]
        self._entries = own.indptr, own.indices, values
        del own
        room = len(panels.indices) * width
        product = Rows(np.zeros(count * width + 1, np.uint32), np.empty(room, np.uint32), np.empty(room))
        _unfold(panels, width, product)
        del panels
        self._ids = (self._ids[:, None] * width + np.arange(width)).ravel()
        self._numbering = self._numbering.times(width)
        return (yield from self._sum_over_blocks(block, product.to_scipy())), vectors

    def _smoothed(self, block: Block, matrix: BlockMatrix, extended: Rows, basis: Vector) -> Step[Rows]:
        (of, count), groups = self._aggregates, self._groups
        included = of < count
        basis[~included] = 0.0
        values = aligned((groups * int(included.sum()), WIDTH))
        values[:, self._width :] = 0.0
        values[:, : self._width] = basis[included].reshape(-1, self._width)
        columns = (of[included, None] * groups + np.arange(groups)).ravel()
        tentative = Rows.of(groups * np.append(0, np.cumsum(included)), columns, values)
        weights = -(yield from _best_weight(block, matrix, basis, self._aggregates)) / matrix.diagonal
        lengths = np.diff(extended.indptr)
        hubs = lengths > _HUB * max(len(extended.indices) / max(matrix.size, 1), 20)
        if hubs.any():
            weights[hubs] = 0.0
            rows = extended.entry_rows()
            kept = ~hubs[rows] | (extended.indices == rows)
            indptr = np.append(0, np.cumsum(np.where(hubs, 1, lengths)))
            extended = Rows.of(indptr, extended.indices[kept], extended.data[kept])
        right = yield from self._with_ghosts(block, matrix, tentative)
        product = multiply(extended, right, len(self._ids))
        _finish_step(product, weights, tentative)
        return Rows.of(*product)

    def _restrict(self, fine: Vector, coarse: Vector) -> None:
        for source, target in zip(_columns(fine), _columns(coarse), strict=True):
            sums = aligned((len(coarse) // self._width, WIDTH))
            sums.fill(0.0)
            _restrict(*self._entries, self._width, read_only(source, np.float64), sums)
            target[:] = sums[:, : self._width].ravel()

    def _prolong(self, coarse: Vector, fine: Vector) -> None:
        for source, target in zip(_columns(coarse), _columns(fine), strict=True):
            out = np.ascontiguousarray(target)
            _prolong(*self._entries, self._width, np.append(source, _LIKE), np.empty(WIDTH), out)
            target[:] = out


def _columns(values: Vector) -> Any:
    return [values] if values.ndim == 1 else values.T


def _best_weight(block: Block, matrix: BlockMatrix, basis: Vector, aggregates: Aggregation) -> Step[float]:
    """Return the weight of the Jacobi step that leaves a random coarse vector with the least energy."""
    draws = np.random.default_rng(block.index).standard_normal((aggregates.size + 1, basis.shape[1]))
    force = yield from matrix.times(block, np.einsum("ij,ij->i", basis, draws.take(aggregates.of, axis=0)))
    step = force / matrix.diagonal
    gain, energy = yield from allreduce(
        block, np.array([force, (yield from matrix.times(block, step))]) @ step
    )
    return min(gain / energy, 1.0) if energy > 0 else 0.0


@kernel(allocates=False)
def _finish_step(product: Rows, weights: Vector, tentative: Rows) -> None:
    # P = Q + diag(weights) A Q, in the place of A Q.
    data, own = by_row((product.data, tentative.data))
    for i in range(len(weights)):
        for k in range(product.indptr[i], product.indptr[i + 1]):
            data[k] *= weights[i]
            for m in range(tentative.indptr[i], tentative.indptr[i + 1]):
                if tentative.indices[m] == product.indices[k]:
                    data[k] += own[m]


@kernel(allocates=False)
def _unfold(panels: Rows, width: int, out: Rows) -> None:
    # Each of the first `width` lanes becomes a row.
    filled = np.uint64(0)
    for row in range(len(out.indptr) - 1):
        for k in range(panels.indptr[row // width], panels.indptr[row // width + 1]):
            out.indices[filled], out.data[filled] = panels.indices[k], panels.data[k, np.uint64(row % width)]
            filled += np.uint64(1)
        out.indptr[row + 1] = filled


@kernel(allocates=False)
def _restrict(indptr: Indices, indices: Indices, values: Any, width: int, fine: Vector, out: Vector) -> None:
    # The lanes from `width` on gather the next entry's values, and are never read.
    (sums,) = by_row((out,))
    for i in range(len(fine)):
        value = fine[i]
        for k in range(indptr[i], indptr[i + 1]):
            sums[indices[k]] += load(_LIKE, values, k * np.uint64(width)) * value


@kernel(allocates=False)
def _prolong(
    indptr: Indices, indices: Indices, values: Any, width: int, coarse: Vector, lanes: Vector, fine: Vector
) -> None:
    count = np.uint64(width)
    for i in range(len(fine)):
        sums = splat(_LIKE, 0.0)
        for k in range(indptr[i], indptr[i + 1]):
            sums += load(_LIKE, values, k * count) * load(_LIKE, coarse, indices[k] * count)
        store(lanes, 0, sums)
        total = 0.0
        for lane in range(WIDTH):
            total += lanes[lane] if lane < width else 0.0
        fine[i] = total
