"""Smoothed interpolation, for matrices on which a step between aggregates has too much energy.

P reaches across blocks. Its columns are numbered locally: the block's own first, and then those of other
blocks as they turn up.
"""

from abc import ABC, abstractmethod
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
from distbp.gaussian.methods.multigrid.products import multiply, triple_product
from distbp.gaussian.methods.panels import aligned, by_row
from distbp.runtime.block import Block, Step
from distbp.runtime.collectives import alltoall, exchange
from partitioners._core.jit import kernel
from partitioners._core.segments import spans

_ONE = np.uint64(1)
# The average leaves out links below this share of a node's strongest, which would only add entries.
WEAK = 0.2


class Interpolation(ABC):
    """A block's rows of P. With `below` set, it is the coarse solver P B P' on the finer level's nodes."""

    below: CoarseSolver

    def __init__(self, layout: Layout) -> None:
        self._numbering = layout
        self._ids = np.arange(layout.own.start, layout.own.stop)
        self._foreign: dict[int, NDArray[Any]] = {}
        self._lent: dict[int, NDArray[Any]] = {}

    @abstractmethod
    def coarsen(self, block: Block, matrix: BlockMatrix, mass: Vector) -> Step[tuple[BlockMatrix, Vector]]:
        """Build P; return the Galerkin product P'AP, and what its own coarsening needs."""

    @abstractmethod
    def _restrict(self, fine: Vector, coarse: Vector) -> None:
        """Write P' fine."""

    @abstractmethod
    def _prolong(self, coarse: Vector, fine: Vector) -> None:
        """Write P coarse."""

    @property
    def _count(self) -> int:
        return self._numbering.size

    def solve(self, block: Block, values: Vector, factor: float, fixed: bool) -> Step[None]:
        """Act as a `CoarseSolver`."""
        coarse = yield from self._restricted(block, values)
        yield from self.below.solve(block, coarse[: self._count], factor, fixed)
        block.send_each({borrower: coarse[places] for borrower, places in self._lent.items()})
        for owner, places in self._foreign.items():
            coarse[places] = yield from block.receive(owner)
        self._prolong(coarse, values)

    def _restricted(self, block: Block, values: Vector) -> Step[Vector]:
        coarse = aligned((len(self._ids), *values.shape[1:]))
        self._restrict(values, coarse)
        block.send_each({owner: coarse[places] for owner, places in self._foreign.items()})
        for borrower, places in self._lent.items():
            coarse[places] += yield from block.receive(borrower)
        return coarse

    def _with_ghosts(self, block: Block, matrix: BlockMatrix, rows: Rows) -> Step[Rows]:
        """Return the own `rows` of P, and then those of the ghosts, which their owners send."""
        if not matrix.halo.sent:
            return rows
        indptr, outgoing = rows.indptr.view(np.int32), {}
        for neighbour, nodes in matrix.halo.sent.items():
            lengths = indptr[nodes + 1] - indptr[nodes]
            places = spans(indptr[nodes], lengths)
            outgoing[neighbour] = lengths, self._ids[rows.indices[places]], rows.data[places]
        incoming = yield from exchange(block, outgoing)
        lengths, ids, data = map(np.concatenate, zip(*incoming.values(), strict=True))
        return Rows.of(
            np.concatenate([indptr, indptr[-1] + np.cumsum(lengths, dtype=np.int32)]),
            np.concatenate([rows.indices, self._local(ids)]),
            np.concatenate([rows.data, data]),
        )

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
        if block.count == 1:
            return BlockMatrix.whole(rows_of(partial), partial.diagonal())
        layout = self._numbering
        touched = self._count + np.flatnonzero(np.diff(partial.indptr[self._count :]))
        owners = layout.owner(self._ids[touched])
        self._foreign = {int(owner): touched[owners == owner] for owner in np.unique(owners)}
        outgoing = {q: (self._ids[rows], *self._packed(partial[rows])) for q, rows in self._foreign.items()}
        incoming = yield from alltoall(block, outgoing)
        self._lent = {borrower: share[0] - layout.own.start for borrower, share in incoming.items()}
        end = partial.indptr[self._count]
        columns = self._ids.astype(np.uint32)[partial.indices[:end]]
        own = Rows.of(partial.indptr[: self._count + 1], columns, partial.data[:end])
        nothing = *np.empty((3, 0), np.intp), np.empty(0)
        ids, lengths, columns, data = map(np.concatenate, zip(nothing, *incoming.values(), strict=True))
        total = own.with_entries(np.repeat(ids - layout.own.start, lengths), columns, data).to_scipy(
            layout.total
        )
        total.sum_duplicates()
        return layout.block([rows_of(total)])


class Averaged(Interpolation):
    """P starts constant on aggregates, and is averaged over the negative links with each of the `weights`."""

    def __init__(self, layout: Layout, aggregates: Aggregation, weights: tuple[float, ...]) -> None:
        super().__init__(layout)
        self._aggregates, self._weights = aggregates, weights

    def coarsen(self, block: Block, matrix: BlockMatrix, mass: Vector) -> Step[tuple[BlockMatrix, Vector]]:
        """Return the Galerkin product P'AP and P' mass."""
        weights, (of, count) = self._weights, self._aggregates
        included = of < count
        own = Rows.of(np.append(0, np.cumsum(included)), of[included], np.ones(included.sum()))
        del self._aggregates, of
        extended = extended_rows(matrix)
        average = _average(extended, included, weights[0])
        for before, weight in pairwise((weights[0], *weights)):
            if weight != before:
                _reweigh(average, weight / before)
            own = yield from self._with_ghosts(block, matrix, own)
            own = Rows.of(*multiply(Rows.of(*average), own, len(self._ids)))
        del average
        rows = yield from self._with_ghosts(block, matrix, own)
        # Only P' is kept. Its rows are long, so both products with it run without waiting on their own sums.
        self._transpose = rows_of(own.to_scipy(len(self._ids)).T.tocsr())
        product = Rows.of(*triple_product(self._transpose, extended, rows))
        del own, rows, extended
        coarse = yield from self._sum_over_blocks(block, product.to_scipy())
        return coarse, read_only((yield from self._restricted(block, mass))[: self._count], np.float64)

    def restriction(self, size: int) -> tuple[sp.csr_array, NDArray[Any]]:
        """Return the columns of P' at the block's `size` nodes, and the global id of each row."""
        return self._transpose.to_scipy(size), self._ids

    def _restrict(self, fine: Vector, coarse: Vector) -> None:
        _restrict(self._transpose, read_only(fine, np.float64), coarse)

    def _prolong(self, coarse: Vector, fine: Vector) -> None:
        fine.fill(0.0)
        _prolong(self._transpose, coarse, fine)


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
                if data[k] < WEAK * lowest and indices[k] != i:
                    out_indices[filled], out_data[filled] = indices[k], data[k]
                    total -= data[k]
                    filled += _ONE
            for k in range(first, filled):
                out_data[k] *= -weight / total
            out_indices[filled], out_data[filled] = i, 1.0 - weight
            filled += _ONE
        out_indptr[i + 1] = filled
