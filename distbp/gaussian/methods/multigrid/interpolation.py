"""Smoothed interpolation, for matrices on which a step between aggregates has too much energy.

P starts constant on aggregates and is averaged over the negative links, across blocks too. Its columns are
numbered locally: the block's own aggregates first, and then those of other blocks as they turn up.
"""

from itertools import pairwise
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from distbp.gaussian.matrix.blocks import BlockMatrix, extended_rows
from distbp.gaussian.matrix.layout import Layout
from distbp.gaussian.matrix.rows import Indices, Rows, Vector, read_only, rows_of
from distbp.gaussian.methods.multigrid.aggregation import Aggregation
from distbp.gaussian.methods.multigrid.cycle import CoarseSolver
from distbp.gaussian.methods.panels import aligned, by_row
from distbp.runtime.block import Block, Step
from distbp.runtime.collectives import alltoall, exchange
from partitioners._core.jit import kernel

_ONE = np.uint64(1)
# The average leaves out links below this share of a node's strongest, which would only add entries.
_WEAK = 0.2


class Interpolation:
    """A block's rows of P. With `below` set, it is the coarse solver P B P' on the finer level's nodes."""

    below: CoarseSolver

    def __init__(self, layout: Layout, aggregates: Aggregation) -> None:
        self._numbering, self._count = layout, aggregates.size
        self._ids = np.arange(layout.own.start, layout.own.stop)
        self._included = aggregates.of < aggregates.size
        columns = aggregates.of[self._included]
        self._rows = Rows.of(np.append(0, np.cumsum(self._included)), columns, np.ones(len(columns)))
        self._foreign: dict[int, NDArray[Any]] = {}
        self._lent: dict[int, NDArray[Any]] = {}

    def coarsen(
        self, block: Block, matrix: BlockMatrix, mass: Vector, weights: tuple[float, ...]
    ) -> Step[tuple[BlockMatrix, Vector]]:
        """Average P once with each of the `weights`; return the Galerkin product P'AP and P' mass."""
        extended = extended_rows(matrix)
        average = _average(extended, self._included, weights[0])
        for before, weight in pairwise((weights[0], *weights)):
            if weight != before:
                _reweigh(average, weight / before)
            rows = yield from self._with_ghosts(block, matrix)
            self._rows = multiply(Rows.of(*average), rows, len(self._ids))
        rows = yield from self._with_ghosts(block, matrix)
        # Only P' is kept. Its rows are long, so both products with it run without waiting on their own sums.
        self._transpose = rows_of(self._rows.to_scipy(len(self._ids)).T.tocsr())
        del average, self._rows, self._included
        product = multiply(self._transpose, extended, matrix.size + len(matrix.halo.ghosts))
        rows = multiply(product, rows, len(self._ids))
        del product, extended
        if block.count == 1:
            coarse = BlockMatrix.whole(rows, rows.to_scipy().diagonal())
        else:
            coarse = yield from self._sum_over_blocks(block, rows.to_scipy())
        return coarse, read_only((yield from self._restricted(block, mass))[: self._count], np.float64)

    def solve(self, block: Block, values: Vector, factor: float, fixed: bool) -> Step[None]:
        """Act as a `CoarseSolver`."""
        coarse = yield from self._restricted(block, values)
        yield from self.below.solve(block, coarse[: self._count], factor, fixed)
        for borrower, places in self._lent.items():
            block.send(borrower, coarse[places])
        for owner, places in self._foreign.items():
            coarse[places] = yield from block.receive(owner)
        values.fill(0.0)
        _prolong(self._transpose, coarse, values)

    def _restricted(self, block: Block, values: Vector) -> Step[Vector]:
        coarse = aligned((len(self._ids), *values.shape[1:]))
        _restrict(self._transpose, read_only(values, np.float64), coarse)
        for owner, places in self._foreign.items():
            block.send(owner, coarse[places])
        for borrower, places in self._lent.items():
            coarse[places] += yield from block.receive(borrower)
        return coarse

    def _with_ghosts(self, block: Block, matrix: BlockMatrix) -> Step[Rows]:
        """Return the rows of P for the own nodes and then for the ghosts, which their owners send."""
        rows = self._rows
        if matrix.halo.sent:
            own = rows.to_scipy(len(self._ids))
            outgoing = {neighbour: self._packed(own[nodes]) for neighbour, nodes in matrix.halo.sent.items()}
            incoming = yield from exchange(block, outgoing)
            lengths, ids, data = map(np.concatenate, zip(*incoming.values(), strict=True))
            rows = Rows.of(
                np.concatenate([own.indptr, own.nnz + np.cumsum(lengths)]),
                np.concatenate([rows.indices, self._local(ids)]),
                np.concatenate([rows.data, data]),
            )
        return rows

    def _packed(self, rows: sp.csr_array) -> tuple[NDArray[Any], ...]:
        return np.diff(rows.indptr), self._ids[rows.indices], rows.data

    def _local(self, ids: NDArray[Any]) -> Indices:
        """Return the local columns of global ids, and add those that are new."""
        local = ids - self._numbering.own.start
        foreign = (local < 0) | (local >= self._count)
        self._ids = np.append(self._ids, np.setdiff1d(ids[foreign], self._ids[self._count :]))
        known = self._ids[self._count :]
        order = np.argsort(known)
        local[foreign] = self._count + order[np.searchsorted(known, ids[foreign], sorter=order)]
        return local.astype(np.uint32)

    def _sum_over_blocks(self, block: Block, partial: sp.csr_array) -> Step[BlockMatrix]:
        """Send the rows of other blocks' aggregates to their owners, and note who shares which."""
        layout = self._numbering
        touched = self._count + np.flatnonzero(np.diff(partial.indptr[self._count :]))
        owners = layout.owner(self._ids[touched])
        self._foreign = {int(owner): touched[owners == owner] for owner in np.unique(owners)}
        outgoing = {q: (self._ids[rows], *self._packed(partial[rows])) for q, rows in self._foreign.items()}
        incoming = yield from alltoall(block, outgoing)
        self._lent = {borrower: share[0] - layout.own.start for borrower, share in incoming.items()}
        shares = (self._ids[: self._count], *self._packed(partial[: self._count])), *incoming.values()
        ids, lengths, columns, data = map(np.concatenate, zip(*shares, strict=True))
        places = np.repeat(ids - layout.own.start, lengths), columns
        total = sp.csr_array((data, places), shape=(self._count, layout.total))
        return layout.block([rows_of(total)])


def multiply(left: Rows, right: Rows, columns: int) -> Rows:
    """Return the product with unsorted columns. Sums of zero stay stored, so P'AP has a symmetric pattern."""
    size = len(left.indptr) - 1
    indptr, ends = np.zeros(size + 1, np.uint32), np.zeros(columns, np.uint32)
    indices, data, done = np.empty(0, np.uint32), np.empty(0), 0
    while done < size:
        # The rows so far tell how much room the rest will need.
        filled = int(indptr[done])
        expected = max(filled + size, int(1.1 * filled * size / done)) if done else len(left.data) // 8
        room = expected + columns + 1
        indices = _grown(indices[:filled], room)
        data = _grown(data[:filled], room)
        done = _multiply(left, right, done, Rows(indptr, indices, data), ends)
    return Rows.of(indptr, indices[: indptr[-1]], data[: indptr[-1]])


def _grown(values: NDArray[Any], room: int) -> NDArray[Any]:
    grown = np.empty(room, values.dtype)
    grown[: len(values)] = values
    return grown


def _average(rows: Rows, included: NDArray[np.bool_], weight: float) -> Rows:
    room = len(rows.data)
    out = Rows(np.zeros(len(included) + 1, np.uint32), np.empty(room, np.uint32), np.empty(room))
    _fill_average(rows, included, weight, out)
    return Rows(out.indptr, out.indices[: out.indptr[-1]], out.data[: out.indptr[-1]])


@kernel(allocates=False)
def _restrict(transpose: Rows, fine: Vector, coarse: Vector) -> None:
    indptr, indices, data = transpose
    fine, coarse = by_row((fine, coarse))
    for a in range(len(indptr) - 1):
        total = 0.0
        for k in range(indptr[a], indptr[a + 1]):
            total += data[k] * fine[indices[k]]
        coarse[a] = total


@kernel(allocates=False)
def _prolong(transpose: Rows, coarse: Vector, fine: Vector) -> None:
    indptr, indices, data = transpose
    coarse, fine = by_row((coarse, fine))
    for a in range(len(indptr) - 1):
        value = coarse[a]
        for k in range(indptr[a], indptr[a + 1]):
            fine[indices[k]] += data[k] * value


@kernel(allocates=False)
def _reweigh(rows: Rows, ratio: float) -> None:
    # S = I + ratio (S - I), on the rows that are not empty.
    indptr, indices, data = rows
    for i in range(len(indptr) - 1):
        for k in range(indptr[i], indptr[i + 1]):
            data[k] = data[k] * ratio + (indices[k] == i) * (1.0 - ratio)


@kernel(allocates=False)
def _fill_average(rows: Rows, included: Any, weight: float, out: Rows) -> None:
    # S_ii = 1 - weight, and S_ij = weight |A_ij| / (the row's sum + the sum of |A_ik| over the links kept).
    indptr, indices, data = rows
    out_indptr, out_indices, out_data = out
    filled = np.uint64(0)
    for i in range(len(included)):
        if included[i]:
            lowest = total = 0.0
            for k in range(indptr[i], indptr[i + 1]):
                lowest = min(lowest, data[k])
                total += data[k]
            first, total = filled, max(total, 0.0)
            for k in range(indptr[i], indptr[i + 1]):
                if data[k] < _WEAK * lowest and indices[k] != i:
                    out_indices[filled], out_data[filled] = indices[k], data[k]
                    total -= data[k]
                    filled += _ONE
            for k in range(first, filled):
                out_data[k] *= -weight / total
            out_indices[filled], out_data[filled] = i, 1.0 - weight
            filled += _ONE
        out_indptr[i + 1] = filled


@kernel(allocates=False)
def _multiply(left: Rows, right: Rows, start: int, out: Rows, ends: Indices) -> int:
    # C_ib = sum_j A_ij B_jb, from row `start` for as long as a full row would fit. Returns the row reached.
    # Column b was last written just before `ends[b]`, which tells whether this row holds it yet.
    indptr, indices, data = left
    right_indptr, right_indices, right_data = right
    out_indptr, out_indices, out_data = out
    filled = np.uint64(out_indptr[start])
    for row in range(start, len(indptr) - 1):
        if np.int64(filled) + len(ends) >= len(out_data):
            return row
        i, first = np.uint64(row), filled
        for k in range(indptr[i], indptr[i + _ONE]):
            j, value = np.uint64(indices[k]), data[k]
            for m in range(right_indptr[j], right_indptr[j + _ONE]):
                b = right_indices[m]
                if ends[b] > first:
                    out_data[ends[b] - _ONE] += value * right_data[m]
                else:
                    out_indices[filled], out_data[filled] = b, value * right_data[m]
                    filled += _ONE
                    ends[b] = filled
        out_indptr[i + _ONE] = filled
    return len(indptr) - 1
