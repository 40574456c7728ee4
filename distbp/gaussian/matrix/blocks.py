"""A block's share of a matrix: its own rows in local numbering, its couplings to ghosts, and its halo.

A vector over a block's nodes is 1-D, or n x k in C order; sums over it then have a last axis of k.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from distbp.gaussian.matrix.rows import Indices, Rows, Vector, read_only, rows_of
from distbp.runtime.block import Block, Control, Step
from partitioners._core.breadth_first import ball
from partitioners._core.jit import kernel
from partitioners._core.segments import spans

T = TypeVar("T")
Product = Callable[[Vector, bool], Vector]
"""Multiplies one vector by a block's own rows, if the flag is set, and otherwise by their magnitudes."""

_WIDE, _CACHE = 24, 2e7

NO_VALUES = read_only(np.empty(0), np.float64)
_NO_INDICES = read_only(np.empty(0), np.uint32)
_NO_ROWS = Rows.of(np.zeros(1), _NO_INDICES, NO_VALUES)

ALONE = cast(Block, SimpleNamespace(index=0, count=1, control=Control(), send_each=lambda outgoing: None))
"""All that a step asks of a block with no neighbours."""


def alone(step: Step[T]) -> T:
    """Return the result of a step that was given the block `ALONE`, which never waits."""
    while True:
        try:
            next(step)
        except StopIteration as end:
            return end.value


@dataclass(frozen=True, eq=False)
class Halo:
    """Which values a block trades with each neighbour.

    Ghosts are sorted by global id. The pattern is symmetric, so both ends work out the same order with no
    message between them.
    """

    ghosts: Indices
    """The global id of each ghost."""
    sent: dict[int, NDArray[np.intp]]
    """For each neighbour, the local numbers of the nodes that it holds as ghosts, ascending."""
    received: dict[int, slice]
    """For each neighbour, its range of the ghosts."""

    @property
    def neighbours(self) -> tuple[int, ...]:
        """The blocks that own a ghost, ascending."""
        return tuple(self.received)

    def through(self, places: Indices) -> "Halo":
        """Return the halo that sends each node's entry of a vector in which it has one of the `places`."""
        return replace(self, sent={k: places[nodes].astype(np.intp) for k, nodes in self.sent.items()})

    def without(self, neighbours: Container[int]) -> "Halo":
        """Return the halo that leaves the ghosts of these `neighbours` unset."""
        rest = [k for k in self.received if k not in neighbours]
        return Halo(self.ghosts, {k: self.sent[k] for k in rest}, {k: self.received[k] for k in rest})

    def exchange(self, block: Block, values: NDArray[Any]) -> Step[NDArray[Any]]:
        """Send the boundary of `values`, an array of any type over the own nodes, and return the ghosts'."""
        if self.sent:
            block.send_each({neighbour: values.take(nodes, axis=0) for neighbour, nodes in self.sent.items()})
        ghosts = np.empty((len(self.ghosts), *values.shape[1:]), values.dtype)
        for neighbour, place in self.received.items():
            ghosts[place] = yield from block.receive(neighbour)
        return ghosts


_NO_HALO = Halo(_NO_INDICES, {}, {})


class Stencil(NamedTuple):
    """The arrays of a `BlockMatrix`, as a kernel takes them."""

    own: Rows
    coupling: Rows
    boundary: Indices
    diagonal: Vector
    scale: Vector


@dataclass(frozen=True, eq=False)
class BlockMatrix:
    """The rows that one block owns: a range of global ids. `Layout` builds it."""

    nodes: slice
    """The global ids of the own nodes."""
    own: Rows
    """The square part among the own nodes, with the diagonal; columns sorted."""
    diagonal: Vector
    boundary: Indices
    """The own nodes that have a ghost neighbour, ascending."""
    coupling: Rows
    """One row for each node of `boundary`. Columns are ghost numbers, in the order of their global ids."""
    halo: Halo
    scale: Vector = field(default_factory=lambda: NO_VALUES)
    """s, if this is ``diag(s) A diag(s)``; residuals are then measured in A's units."""

    @classmethod
    def whole(cls, rows: Rows, diagonal: Vector) -> "BlockMatrix":
        """Return the one block that holds everything, sharing the memory of `rows`."""
        return cls(slice(0, len(diagonal)), rows, diagonal, _NO_INDICES, _NO_ROWS, _NO_HALO)

    @property
    def size(self) -> int:
        """The number of own nodes."""
        return len(self.diagonal)

    @cached_property
    def ids(self) -> Indices:
        """`nodes` as an array."""
        return np.arange(self.nodes.start, self.nodes.stop, dtype=np.uint32)

    @cached_property
    def stencil(self) -> Stencil:
        return Stencil(self.own, self.coupling, self.boundary, self.diagonal, self.scale)

    @cached_property
    def _views(self) -> tuple[sp.csr_array, sp.csr_array]:
        return self.own.to_scipy(), self.coupling.to_scipy(len(self.halo.ghosts))

    def with_values(self, own: Vector, coupling: Vector, diagonal: Vector) -> "BlockMatrix":
        """Return other values on the same pattern."""
        return replace(
            self,
            own=self.own.with_values(own),
            coupling=self.coupling.with_values(coupling),
            diagonal=read_only(diagonal, np.float64),
        )

    def absolute(self) -> "BlockMatrix":
        """Return |A|, to multiply vectors that have no negative entry."""
        return self.with_values(np.abs(self.own.data), np.abs(self.coupling.data), self.diagonal)

    def scaled(self, block: Block, scale: Vector) -> Step["BlockMatrix"]:
        """Return ``diag(scale) A diag(scale)``."""
        ghosts = yield from self.halo.exchange(block, scale)

        def values(rows: Rows, left: Vector, right: Vector) -> Vector:
            # The two factors are multiplied first, so that the result stays exactly symmetric.
            return np.repeat(left, np.diff(rows.indptr)) * right[rows.indices] * rows.data

        own = values(self.own, scale, scale)
        coupling = values(self.coupling, scale[self.boundary], ghosts)
        return self.with_values(own, coupling, scale * scale * self.diagonal)

    def with_more_diagonal(self, nodes: NDArray[np.intp], amounts: Vector) -> "BlockMatrix":
        """Return the matrix with `amounts` added to the diagonal entries of distinct `nodes`."""
        if not len(nodes):
            return self
        rows, diagonal = self.own, self.diagonal.copy()
        diagonal[nodes] += amounts
        starts = rows.indptr[nodes].astype(np.intp)
        counts = rows.indptr[nodes + 1] - starts
        places = spans(starts, counts)
        places = places[rows.indices[places] == nodes.repeat(counts)]
        if len(places) == len(nodes):
            data = rows.data.copy()
            data[places] += amounts
            rows = rows.with_values(data)
        else:
            entries = rows.to_scipy().tocoo()
            ends = np.append(entries.row, nodes), np.append(entries.col, nodes)
            rows = rows_of(sp.csr_array((np.append(entries.data, amounts), ends), entries.shape))
        return replace(self, own=rows, diagonal=read_only(diagonal, np.float64))

    def times(self, block: Block, x: Vector) -> Step[Vector]:
        """Return this block's share of A x."""
        return self._product(x, (yield from self.halo.exchange(block, x)))

    def _product(self, x: Vector, ghosts: Vector) -> Vector:
        product = self._own_product(x)
        if len(ghosts):
            product[self.boundary] += self._views[1] @ ghosts
        return product

    def _own_product(self, x: Vector) -> Vector:
        return self._views[0] @ x

    def residual(self, x: Vector, ghosts: Vector, b: Vector) -> Vector:
        """Return the block's four sums for `StopRule`.

        They are the squares of r, r / D, t and t / D, where t = |A||x| + |b| bounds the rounding in r.
        """
        sums = np.zeros((4, *x.shape[1:]))
        if sums.size == 4:
            _residual(self.stencil, _flat(x), _flat(ghosts), _flat(b), sums.reshape(4))
        else:
            x, ghosts, b = (read_only(v, np.float64) for v in (x, ghosts, b))
            _residuals(self.stencil, self._row_order(x), x, ghosts, b, np.empty((2, x.shape[1])), sums)
        return sums

    def _row_order(self, x: Vector) -> NDArray[np.int32]:
        """Return an order of the rows in which those of a wide `x` are still in the cache when read again."""
        if len(self.boundary) or x.shape[1] < _WIDE or x.nbytes < _CACHE:
            return np.arange(self.size, dtype=np.int32)
        near = ball(self.own.indptr, self.own.indices, self.size // 2, self.size)
        rest = np.ones(self.size, bool)
        rest[near] = False
        return np.append(near, np.flatnonzero(rest).astype(np.int32))

    def squares(self, v: Vector) -> Vector:
        """Return the block's sums of v^2 and (v / D)^2, in the units of the caller's matrix."""
        sums = np.zeros((2, *v.shape[1:]))
        if sums.size == 2:
            sums.reshape(2)[:] = _squares(self.diagonal, self.scale, _flat(v))
        else:
            _column_squares(self.diagonal, self.scale, read_only(v, np.float64), sums)
        return sums


@dataclass(frozen=True, eq=False, kw_only=True)
class BorrowedMatrix(BlockMatrix):
    """A block that has a method multiply by the own rows, so as not to keep them twice."""

    product: Product
    signed: bool = True

    @classmethod
    def of(cls, matrix: BlockMatrix, product: Product) -> "BorrowedMatrix":
        """Return `matrix` without its own rows."""
        parts = matrix.diagonal, matrix.boundary, matrix.coupling, matrix.halo
        return cls(matrix.nodes, _NO_ROWS, *parts, product=product)

    def absolute(self) -> "BorrowedMatrix":
        return replace(self, coupling=self.coupling.with_values(np.abs(self.coupling.data)), signed=False)

    def _own_product(self, x: Vector) -> Vector:
        if x.size == len(x):
            return self.product(x.reshape(-1), self.signed).reshape(x.shape)
        return np.stack([self.product(column, self.signed) for column in x.T], axis=1)

    def residual(self, x: Vector, ghosts: Vector, b: Vector) -> Vector:
        work = self._product(x, ghosts)
        work -= b
        sums = self.squares(work)
        terms = self.absolute()._product(np.abs(x, out=work), np.abs(ghosts))
        terms += np.abs(b, out=work)
        return np.concatenate([sums, self.squares(terms)])


def links_of(matrix: BlockMatrix) -> tuple[Indices, Indices, Vector]:
    """Return the own node, the ghost's number and the value of each link to another block."""
    indptr, indices, data = matrix.coupling
    return np.repeat(matrix.boundary, np.diff(indptr)), indices, data


def extended_rows(matrix: BlockMatrix) -> Rows:
    """Return the block's whole rows, with the ghosts numbered after the own nodes."""
    if not matrix.halo.sent:
        return matrix.own
    nodes, ghosts, data = links_of(matrix)
    return Rows.of(*matrix.own.with_entries(nodes, ghosts + matrix.size, data))


def _flat(v: Vector) -> Vector:
    return read_only(v.reshape(-1), np.float64)


@kernel(fastmath=False)
def _residual(matrix: Stencil, x: Vector, ghosts: Vector, b: Vector, sums: Vector) -> None:
    # r_i = b_i - sum_j A_ij x_j and t_i = |b_i| + sum_j |A_ij x_j|. Scaling by s made r_i s_i of the caller's
    # r_i, and D_i s_i^2 of the caller's D_i.
    (indptr, indices, data), (ghost_indptr, ghost_indices, ghost_data), boundary, diagonal, scale = matrix
    plain = scaled = plain_terms = scaled_terms = 0.0
    row = 0
    for i in range(len(diagonal)):
        total, terms = 0.0, abs(b[i])
        for k in range(indptr[i], indptr[i + 1]):
            term = data[k] * x[indices[k]]
            total += term
            terms += abs(term)
        if row < len(boundary) and boundary[row] == i:
            for k in range(ghost_indptr[row], ghost_indptr[row + 1]):
                term = ghost_data[k] * ghosts[ghost_indices[k]]
                total += term
                terms += abs(term)
            row += 1
        r, weight = b[i] - total, 1.0 / diagonal[i]
        if len(scale):
            r, terms, weight = r / scale[i], terms / scale[i], weight * scale[i] * scale[i]
        plain += r * r
        scaled += (r * weight) ** 2
        plain_terms += terms * terms
        scaled_terms += (terms * weight) ** 2
    sums[0], sums[1], sums[2], sums[3] = plain, scaled, plain_terms, scaled_terms


@kernel(fastmath=False)
def _residuals(
    matrix: Stencil, order: Any, x: Vector, ghosts: Vector, b: Vector, work: Vector, sums: Vector
) -> None:
    # `_residual` for several columns, with r and t in the rows of `work`.
    own, coupling, boundary, diagonal, scale = matrix
    row, columns = 0, x.shape[1]
    for i in order:
        for c in range(columns):
            work[0, c], work[1, c] = b[i, c], abs(b[i, c])
        _subtract_row(own, i, x, work)
        if row < len(boundary) and boundary[row] == i:
            _subtract_row(coupling, row, ghosts, work)
            row += 1
        unit = 1.0 / scale[i] if len(scale) else 1.0
        weight = 1.0 / (unit * diagonal[i])
        for half in range(2):
            for c in range(columns):
                sums[2 * half, c] += (work[half, c] * unit) ** 2
                sums[2 * half + 1, c] += (work[half, c] * weight) ** 2


@kernel(fastmath=False, inline=True, internal=True)
def _subtract_row(rows: Rows, i: int, x: Vector, work: Vector) -> None:
    for k in range(rows.indptr[i], rows.indptr[i + 1]):
        j, value = rows.indices[k], rows.data[k]
        for c in range(x.shape[1]):
            term = value * x[j, c]
            work[0, c] -= term
            work[1, c] += abs(term)


@kernel
def _squares(diagonal: Vector, scale: Vector, v: Vector) -> tuple[float, float]:
    plain = scaled = 0.0
    for i in range(len(v)):
        s = scale[i] if len(scale) else 1.0
        plain += (v[i] / s) ** 2
        scaled += (v[i] * s / diagonal[i]) ** 2
    return plain, scaled


@kernel(fastmath=False)
def _column_squares(diagonal: Vector, scale: Vector, v: Vector, sums: Vector) -> None:
    for i in range(len(v)):
        unit = 1.0 / scale[i] if len(scale) else 1.0
        weight = 1.0 / (unit * diagonal[i])
        for c in range(v.shape[1]):
            sums[0, c] += (v[i, c] * unit) ** 2
            sums[1, c] += (v[i, c] * weight) ** 2
