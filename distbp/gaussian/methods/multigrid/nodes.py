"""Nodes with several unknowns: finding them, grouping them, and fitting near-null vectors to the groups."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distbp.gaussian.matrix.blocks import BlockMatrix
from distbp.gaussian.matrix.checks import Profile
from distbp.gaussian.matrix.equilibration import Operator
from distbp.gaussian.matrix.rows import Indices, Rows, Vector, read_only
from distbp.gaussian.matrix.sources import Nodes
from distbp.gaussian.methods.multigrid.aggregation import Aggregation
from distbp.gaussian.methods.multigrid.survey import scattered, windows
from distbp.runtime.block import Block, Step
from distbp.runtime.collectives import allreduce
from partitioners._core.breadth_first import ball
from partitioners._core.contraction import FREE
from partitioners._core.grouping import group_by
from partitioners._core.jit import kernel

_BLOCK_SIZES = 6, 5, 4, 3, 2
# Two nodes are strongly linked if their block has this share of the norm of the first one's largest.
_STRONG = 0.2
# The smoother alone settles an unknown whose squared links, at a unit diagonal, sum to less than this.
_SETTLED = 1e-4
# With less than this share of its norm left, a vector only repeats the ones before it.
_DEPENDENT = 1e-12


class Modes(NamedTuple):
    """A level's near-null `vectors`, one a column. Node k has the unknowns from `starts[k]` on."""

    starts: Indices
    vectors: Vector

    @classmethod
    def coarse(cls, vectors: Vector) -> "Modes":
        """Return those of a coarse level, whose nodes have an unknown for each vector."""
        return cls(np.arange(0, len(vectors) + 1, vectors.shape[1], dtype=np.uint32), vectors)


class _Links(NamedTuple):
    """Room for one node's neighbours, and for the squared norm of its block with each node."""

    neighbours: Indices
    squares: Vector
    seen: Indices


def finest_modes(block: Block, operator: Operator) -> Step[Modes | None]:
    """Return the modes of the operator's form, or None where a constant is all that there is."""
    hint = operator.hint
    block_size = hint.block_size or (
        yield from found_block_size(block, operator.symmetric, operator.nodes, operator.profile)
    )
    if block_size == 1 and (hint.positions or hint.values is None):
        return None
    ids = operator.ids
    vectors = hint.vectors(ids, block_size)
    if operator.scale is not None:
        vectors = vectors / operator.scale[:, None]
    starts = np.flatnonzero(np.diff(ids.astype(np.int64) // block_size, prepend=-1, append=-1))
    return Modes(starts.astype(np.uint32) if len(ids) else np.zeros(1, np.uint32), vectors)


def found_block_size(block: Block, matrix: BlockMatrix, nodes: Nodes, profile: Profile) -> Step[int]:
    """Return how many unknowns lie side by side in a node, judging by a sample of rows.

    A constant in one component alone must have little energy. And a node's rows must reach the same nodes,
    but for a few links that cancel: far fewer than those that cross between components.
    """
    sizes = [size for size in _BLOCK_SIZES if not profile.size % size]
    if not sizes or profile.entries < 6 * profile.size or profile.tally.positives <= profile.size:
        return 1
    sample = np.setdiff1d(windows(matrix.size, 12), matrix.boundary)
    sample = sample[matrix.diagonal[sample] > 0]
    entries = matrix.own.taken(sample)
    row = entries.entry_rows()
    rows, columns = (_callers(nodes, local) for local in (sample, entries.indices))
    relative = entries.data / matrix.diagonal[sample][row]
    counts = np.array([_evidence(size, rows, row, columns, relative) for size in sizes])
    for size, totals in zip(sizes, (yield from allreduce(block, counts)), strict=True):
        sampled, reached, possible, stored, crossing, *balanced = totals
        alike = (possible - reached) * stored < 0.4 * crossing * possible
        if alike and 2 * size * max(balanced) > sampled:
            return size
    return 1


def _callers(nodes: Nodes, local: NDArray[Any]) -> NDArray[np.int64]:
    return local.astype(np.int64) + nodes.start if isinstance(nodes, slice) else nodes[local].astype(np.int64)


def _evidence(
    size: int, rows: NDArray[Any], row: NDArray[Any], columns: NDArray[Any], data: Vector
) -> NDArray[Any]:
    """Return the counts for `found_block_size`, from entries in the sample's `row` and the `columns`."""
    crossing = (columns - rows[row]) % size > 0
    sums = np.bincount(row[~crossing], data[~crossing], len(rows))
    balanced = np.bincount(rows[np.abs(sums) < 0.1] % size, minlength=max(_BLOCK_SIZES))
    if 4 * size * balanced.max() < len(rows):
        return np.array([len(rows), 0, len(data), len(data), 0, *balanced])
    _, node, members = np.unique(rows // size, return_inverse=True, return_counts=True)
    whole = members[node[row]] == size
    reached, blocks = (len(np.unique((by << 32 | columns // size)[whole])) for by in (rows[row], node[row]))
    return np.array([len(rows), reached, size * blocks, len(data), crossing.sum(), *balanced])


def aggregate_nodes(matrix: BlockMatrix, modes: Modes) -> Aggregation:
    """Return each unknown's aggregate: a node with all its strong neighbours, and those left in between."""
    count = len(modes.starts) - 1
    lengths = np.diff(modes.starts)
    node_of = np.repeat(np.arange(count, dtype=np.uint32), lengths)
    links = _Links(np.empty(count + 1, np.uint32), np.zeros(count), np.full(count, FREE))
    of = np.full((2, count), FREE)
    size = _gather(matrix.own, 1 / matrix.diagonal, modes.starts, node_of, links, of)
    numbers = np.repeat(np.minimum(of[1], np.uint32(size)), lengths)
    if scattered(matrix.own):
        # Aggregates that follow each other should read the same rows, while those are in the cache.
        near = ball(matrix.own.indptr, matrix.own.indices, 0, matrix.size)
        met = np.full(size + 1, matrix.size)
        met[numbers[near]] = np.arange(len(near))
        numbers = np.append(np.argsort(np.argsort(met[:-1])), size).astype(np.uint32)[numbers]
    return Aggregation(numbers, size)


def fit(mass: Vector, vectors: Vector, aggregates: Aggregation, columns: int) -> tuple[Vector, Vector]:
    """Return Q and R of the vectors on each aggregate, padded with zeros to this many `columns`.

    Q is orthonormal under the `mass`, but for a column of zeros wherever the vectors are dependent.
    """
    basis = np.zeros((len(vectors), columns))
    basis[:, : vectors.shape[1]] = vectors
    factors = np.zeros((aggregates.size, columns, columns))
    starts, members = group_by(aggregates.of, aggregates.size + 1)
    _orthonormalise(starts, members, read_only(mass, np.float64), basis, factors)
    return basis, factors.reshape(-1, columns)


@kernel(allocates=False)
def _gather(rows: Rows, inverse: Vector, starts: Indices, node_of: Indices, links: _Links, of: Any) -> int:
    # The first round makes an aggregate of each node whose strong neighbours are all free. In the second,
    # each node that is left joins the one of those aggregates that holds its strongest neighbour.
    indptr, indices, data = rows
    neighbours, squares, seen = links
    count, nodes = 0, len(starts) - 1
    for visit in range(2 * nodes):
        node = visit % nodes
        if of[0, node] != FREE:
            continue
        found = np.uint64(0)
        seen[node] = visit
        for i in range(starts[node], starts[node + 1]):
            for k in range(indptr[i], indptr[i + 1]):
                other = node_of[indices[k]]
                squares[other] += (data[k] * inverse[i]) * (data[k] * inverse[indices[k]])
                neighbours[found] = other
                found += np.uint64(seen[other] != visit)
                seen[other] = visit
        largest, taken, home = 0.0, 0.0, FREE
        for other in neighbours[:found]:
            largest = max(largest, squares[other])
            if of[0, other] != FREE and squares[other] > taken:
                taken, home = squares[other], of[0, other]
        least = max(_STRONG**2 * largest, _SETTLED)
        if taken >= least:
            of[1, node] = home
        root = visit < nodes and taken < least <= largest
        for other in neighbours[:found]:
            if root and squares[other] >= least:
                of[0, other] = of[1, other] = count
            squares[other] = 0.0
        squares[node] = 0.0
        if root:
            of[0, node] = of[1, node] = count
            count += 1
    return count


@kernel(allocates=False)
def _orthonormalise(starts: Indices, members: Indices, mass: Vector, basis: Vector, factors: Vector) -> None:
    # Modified Gram-Schmidt, twice over, since a rotation about a far origin is nearly a translation.
    for a in range(len(factors)):
        rows = members[starts[a] : starts[a + 1]]
        for c in range(basis.shape[1]):
            before = _inner(rows, mass, basis, c, c)
            for step in range(2 * c):
                earlier = step % c
                overlap = _inner(rows, mass, basis, earlier, c)
                factors[a, earlier, c] += overlap
                for i in rows:
                    basis[i, c] -= overlap * basis[i, earlier]
            after = _inner(rows, mass, basis, c, c)
            inverse = 1 / math.sqrt(after) if after > _DEPENDENT**2 * before else 0.0
            factors[a, c, c] = after * inverse
            for i in rows:
                basis[i, c] *= inverse


@kernel(allocates=False, internal=True)
def _inner(rows: Indices, mass: Vector, basis: Vector, first: int, second: int) -> float:
    total = 0.0
    for i in rows:
        total += mass[i] * basis[i, first] * basis[i, second]
    return total
