"""A block's share of a matrix: its own rows in local numbering, its couplings to ghosts, and its halo."""

from collections.abc import Generator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distbp.gaussian.matrix import Indices, Matrix, Rows, Vector, read_only
from partitioners._core.jit import kernel

_NO_INDICES = read_only(np.empty(0), np.uint32)
_NO_VALUES = read_only(np.empty(0), np.float64)


@dataclass(frozen=True, eq=False)
class Halo:
    """Which values a block trades with each neighbour.

    Ghosts are sorted by owner and then by global id. The pattern is symmetric, so both ends work out the same
    order with no message between them.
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

    def exchange(self, block: Any, values: NDArray[Any]) -> Generator[Any, Any, NDArray[Any]]:
        """Send the boundary of `values`, an array of any type over the own nodes, and return the ghosts'."""
        for neighbour, nodes in self.sent.items():
            block.send(neighbour, values[nodes])
        ghosts = np.empty((len(self.ghosts), *values.shape[1:]), values.dtype)
        for neighbour, place in self.received.items():
            ghosts[place] = yield from block.receive(neighbour)
        return ghosts


_NO_HALO = Halo(_NO_INDICES, {}, {})
_NO_COUPLING = Rows.of(np.zeros(1), _NO_INDICES, _NO_VALUES)


@dataclass(frozen=True, eq=False)
class BlockMatrix:
    """The rows that one block owns. Local numbers follow the global order."""

    nodes: slice | Indices
    """The global ids of the own nodes, ascending: `v[nodes]` is the block's share of a vector."""
    own: Rows
    """The square part among the own nodes, with the diagonal; columns sorted."""
    diagonal: Vector
    boundary: Indices
    """The own nodes that have a ghost neighbour, ascending."""
    coupling: Rows
    """One row for each node of `boundary`. Columns are ghost numbers, in the order of their global ids."""
    halo: Halo
    scale: Vector
    """The block's share of `Matrix.scale`; empty if there is none."""

    @classmethod
    def whole(cls, matrix: Matrix) -> "BlockMatrix":
        """Return the one block that holds everything, sharing the matrix's memory."""
        scale = _NO_VALUES if matrix.scale is None else matrix.scale
        everything = slice(0, matrix.size)
        return cls(everything, matrix.rows, matrix.diagonal, _NO_INDICES, _NO_COUPLING, _NO_HALO, scale)

    @property
    def size(self) -> int:
        """The number of own nodes."""
        return len(self.diagonal)

    @cached_property
    def ids(self) -> Indices:
        """`nodes` as an array."""
        if isinstance(self.nodes, slice):
            return np.arange(self.nodes.start, self.nodes.stop, dtype=np.uint32)
        return self.nodes

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for name in ("diagonal", "boundary", "scale"):
            vars(self)[name] = read_only(state[name], state[name].dtype.type)

    def residual(self, x: Vector, ghosts: Vector, b: Vector, out: Vector | None = None) -> Vector:
        """Return the block's four sums for `StopRule`, and write b - A x to `out` if it is given.

        They are the squares of r, r / D, t and t / D, where t = |A||x| + |b| bounds the rounding in r.
        """
        x, ghosts, b = (read_only(v, np.float64) for v in (x, ghosts, b))
        sums, out = np.empty(4), np.empty(0) if out is None else out
        _residual(
            *self.own, *self.coupling, self.boundary, self.diagonal, self.scale, x, ghosts, b, out, sums
        )
        return sums

    def squares(self, v: Vector) -> Vector:
        """Return the block's sums of v^2 and (v / D)^2, in the units of the caller's matrix."""
        return np.array(_squares(self.diagonal, self.scale, read_only(v, np.float64)))


def split(matrix: Matrix, assignment: NDArray[Any] | None, count: int) -> list[BlockMatrix]:
    """Cut `matrix` into `count` blocks, given a block number per node. One block is never copied."""
    if count == 1 or assignment is None:
        return [BlockMatrix.whole(matrix)]
    owners = read_only(assignment, np.int32)
    members, local, starts = _group(owners, count)
    return [
        _cut(matrix, members[starts[index] : starts[index + 1]], owners, local, index)
        for index in range(count)
    ]


def assemble(nodes: list[Any], pieces: list[Vector]) -> Vector:
    """Put the blocks' shares of a vector back in global order; `nodes` holds each `BlockMatrix.nodes`."""
    if len(pieces) == 1:
        return pieces[0]
    whole = np.empty((sum(map(len, pieces)), *pieces[0].shape[1:]))
    for place, piece in zip(nodes, pieces, strict=True):
        whole[place] = piece
    return whole


def _cut(matrix: Matrix, members: Indices, owners: Any, local: Indices, index: int) -> BlockMatrix:
    block = _extract(matrix.rows, members, owners, local, index)
    if len(members) and members[-1] - members[0] + 1 == len(members):
        block = replace(block, nodes=slice(int(members[0]), int(members[-1]) + 1))
    if matrix.scale is None:
        return block
    return replace(block, scale=read_only(matrix.scale[members], np.float64))


def _extract(rows: Rows, members: Indices, owners: Any, local: Indices, index: int) -> BlockMatrix:
    """Copy the rows `members`. A column j is own, with the number `local[j]`, if `owners[j] == index`."""
    size, entries = len(members), _count_entries(rows.indptr, members)
    # Own entries fill the buffers from the front and couplings from the back, so one pass sorts them apart.
    indptr, indices, data = np.zeros(size + 1, np.uint32), np.empty(entries, np.uint32), np.empty(entries)
    diagonal, boundary, ends = np.zeros(size), np.empty(size, np.uint32), np.zeros(size + 1, np.uint32)
    count = _copy_rows(*rows, members, owners, local, index, indptr, indices, data, diagonal, boundary, ends)
    inside, boundary, ends = int(indptr[-1]), boundary[:count].copy(), ends[: count + 1].copy()
    halo, columns = _plan_halo(indices[inside:][::-1], np.repeat(boundary, np.diff(ends)), owners)
    return BlockMatrix(
        nodes=read_only(members, np.uint32),
        own=Rows.of(indptr, indices[:inside], data[:inside]),
        diagonal=read_only(diagonal, np.float64),
        boundary=read_only(boundary, np.uint32),
        coupling=Rows.of(ends, columns, data[inside:][::-1]),
        halo=halo,
        scale=_NO_VALUES,
    )


def _plan_halo(columns: Indices, rows: Indices, owners: Any) -> tuple[Halo, NDArray[Any]]:
    """Return the halo of the couplings (rows[k], columns[k]), and the ghost number of each column."""
    owner_key = owners[columns].astype(np.int64) << 32
    ghosts, numbers = np.unique(owner_key | columns, return_inverse=True)
    senders = np.unique(owner_key | rows)
    neighbours = np.unique(ghosts >> 32)
    limits = np.append(neighbours, np.iinfo(np.int32).max) << 32
    received, sent = np.searchsorted(ghosts, limits).tolist(), np.searchsorted(senders, limits).tolist()
    senders &= 0xFFFFFFFF
    halo = Halo(
        read_only(ghosts & 0xFFFFFFFF, np.uint32),
        {int(q): senders[sent[k] : sent[k + 1]] for k, q in enumerate(neighbours)},
        {int(q): slice(received[k], received[k + 1]) for k, q in enumerate(neighbours)},
    )
    return halo, numbers


def _group(owners: Any, count: int) -> tuple[Indices, Indices, NDArray[np.int64]]:
    """Return the nodes sorted by block, each node's number within its block, and where each block starts."""
    members, local = np.empty(len(owners), np.uint32), np.empty(len(owners), np.uint32)
    starts = np.zeros(count + 1, np.int64)
    _counting_sort(owners, members, local, starts)
    return members, local, starts


@kernel
def _counting_sort(owners: Any, members: Indices, local: Indices, starts: Any) -> None:
    for i in range(len(owners)):
        local[i] = starts[owners[i] + 1]
        starts[owners[i] + 1] += 1
    for block in range(len(starts) - 1):
        starts[block + 1] += starts[block]
    for i in range(len(owners)):
        members[starts[owners[i]] + local[i]] = i


@kernel
def _count_entries(indptr: Indices, members: Indices) -> int:
    entries = np.uint64(0)
    for i in members:
        entries += np.uint64(indptr[i + 1] - indptr[i])
    return int(entries)


@kernel
def _copy_rows(
    indptr: Indices,
    indices: Indices,
    data: Vector,
    members: Indices,
    owners: Any,
    local: Indices,
    index: int,
    own_indptr: Indices,
    own_indices: Indices,
    own_data: Vector,
    diagonal: Vector,
    boundary: Indices,
    ends: Indices,
) -> int:
    front, back, count = 0, len(own_data), 0
    for row in range(len(members)):
        i, before = members[row], back
        for k in range(indptr[i], indptr[i + 1]):
            j = indices[k]
            if owners[j] == index:
                own_indices[front], own_data[front] = local[j], data[k]
                front += 1
                if j == i:
                    diagonal[row] = data[k]
            else:
                back -= 1
                own_indices[back], own_data[back] = j, data[k]
        own_indptr[row + 1] = front
        if back < before:
            boundary[count] = row
            count += 1
            ends[count] = len(own_data) - back
    return count


@kernel(fastmath=False)
def _residual(
    indptr: Indices,
    indices: Indices,
    data: Vector,
    ghost_indptr: Indices,
    ghost_indices: Indices,
    ghost_data: Vector,
    boundary: Indices,
    diagonal: Vector,
    scale: Vector,
    x: Vector,
    ghosts: Vector,
    b: Vector,
    out: Vector,
    sums: Vector,
) -> None:
    # r_i = b_i - sum_j A_ij x_j and t_i = |b_i| + sum_j |A_ij x_j|. Scaling by s made r_i s_i of the caller's
    # r_i, and D_i s_i^2 of the caller's D_i.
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
        if len(out):
            out[i] = r
        if len(scale):
            r, terms, weight = r / scale[i], terms / scale[i], weight * scale[i] * scale[i]
        plain += r * r
        scaled += (r * weight) ** 2
        plain_terms += terms * terms
        scaled_terms += (terms * weight) ** 2
    sums[0], sums[1], sums[2], sums[3] = plain, scaled, plain_terms, scaled_terms


@kernel
def _squares(diagonal: Vector, scale: Vector, v: Vector) -> tuple[float, float]:
    plain = scaled = 0.0
    for i in range(len(v)):
        s = scale[i] if len(scale) else 1.0
        plain += (v[i] / s) ** 2
        scaled += (v[i] * s / diagonal[i]) ** 2
    return plain, scaled
