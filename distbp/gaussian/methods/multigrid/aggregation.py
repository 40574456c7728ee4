"""Group the nodes of a block into small, compact aggregates, and form the Galerkin product P'AP."""

from typing import NamedTuple

import numpy as np

from distbp.gaussian.matrix.rows import Indices, Rows, Vector
from partitioners._core.jit import kernel

_ONE = np.uint64(1)
_FREE = np.uint32(0xFFFFFFFF)
_LEFT_OUT = np.uint32(0xFFFFFFFE)
# Values of `aggregate` from here up are no aggregate yet: they give a node's place among the candidates.
_CANDIDATE = np.uint32(0xFFFF0000)
_MOST_CANDIDATES = 128

# A link counts if it is this share of the strongest link at its weaker end.
_STRONG = 0.45
# The smoother alone settles a node whose diagonal is this many times the rest of its row.
_DOMINANT = 3.0
# An aggregate grows to this size within two links of its seed, and beyond that only to fill in its corners or
# along a line, whose links are a large share of the diagonal. That makes 3 x 3 on a square grid, 2 x 2 x 2 on
# a cubic one, and 5 along a line.
_SIZE, _NEAR, _REACH = 7, 2, 4
_CORNER, _LINE = 1.5, 0.35


class Aggregates(NamedTuple):
    """Node i lies in aggregate `of[i]`, or in none if that equals `size`."""

    of: Indices
    size: int


class _Candidates(NamedTuple):
    """The nodes that could join an aggregate, their distances from its seed, and their links to it."""

    nodes: Indices
    depths: Indices
    links: Vector


class _Membership(NamedTuple):
    """Aggregate a holds `members[starts[a] : starts[a + 1]]`."""

    starts: Indices
    members: Indices


class _RowSums(NamedTuple):
    """For each coarse column, its sum in the row that is being formed, and the last row that met it."""

    sums: Vector
    seen: Indices


def aggregate(rows: Rows, diagonal: Vector, cut: Vector) -> Aggregates:
    """Return aggregates of strongly linked nodes. `cut` is each node's weight of links to other blocks."""
    of = np.empty(len(diagonal), np.uint32)
    strongest = np.empty(len(diagonal))
    _measure(rows, diagonal, cut, of, strongest)
    nodes, depths = np.empty((2, _MOST_CANDIDATES), np.uint32)
    count = _grow(rows, diagonal, strongest, of, _Candidates(nodes, depths, np.empty(_MOST_CANDIDATES)))
    return Aggregates(np.minimum(of, np.uint32(count), out=of), count)


def contract(rows: Rows, mass: Vector, aggregates: Aggregates) -> tuple[Rows, Vector, Vector]:
    """Return P'AP with unsorted columns, its diagonal, and P' mass, where P is constant on each aggregate."""
    of, count = aggregates
    membership = _Membership(np.zeros(count + 3, np.uint32), np.empty(len(of), np.uint32))
    coarse_mass = np.zeros(count + 1)
    _list_members(of, mass, membership, coarse_mass)
    # Each member after the first merges its diagonal and one link, both ways, into the coarse diagonal.
    room = len(rows.data) - 3 * (int(membership.starts[count]) - count) + 1
    coarse = Rows(np.empty(count + 1, np.uint32), np.empty(room, np.uint32), np.empty(room))
    diagonal = np.empty(count)
    row = _RowSums(np.zeros(count + 1), np.full(count + 1, _FREE))
    entries = _contract(rows, of, membership, coarse, row, diagonal)
    return (
        Rows.of(coarse.indptr, coarse.indices[:entries], coarse.data[:entries]),
        diagonal,
        coarse_mass[:count],
    )


@kernel(allocates=False)
def _measure(rows: Rows, diagonal: Vector, cut: Vector, of: Indices, strongest: Vector) -> None:
    indptr, _, data = rows
    for i in range(len(of)):
        absolute, lowest = cut[i], 0.0
        for k in range(indptr[i], indptr[i + 1]):
            absolute += abs(data[k])
            lowest = min(lowest, data[k])
        strongest[i] = -lowest
        settled = diagonal[i] >= _DOMINANT * (absolute - diagonal[i]) or (lowest == 0.0 and cut[i] == 0.0)
        of[i] = _LEFT_OUT if settled else _FREE


@kernel(allocates=False)
def _grow(rows: Rows, diagonal: Vector, strongest: Vector, of: Indices, candidates: _Candidates) -> int:
    # From each free seed, add the candidate j with the largest sum of -A_ij over the members i. Taking the
    # first of equals keeps a regular grid regular.
    indptr, indices, data = rows
    nodes, depths, links = candidates
    count = 0
    for seed in range(len(of)):
        if of[seed] != _FREE:
            continue
        i, depth, members, scale = np.uint64(seed), np.int64(0), 0, 0.0
        found = np.uint64(0)
        while True:
            of[i] = count
            members += 1
            scale = max(scale, strongest[i])
            for k in range(indptr[i], indptr[i + _ONE]):
                j = indices[k]
                state = of[j]
                if state < _CANDIDATE or data[k] >= 0.0:
                    continue
                if state == _FREE:
                    strong = -data[k] >= _STRONG * min(scale, strongest[j])
                    if strong and depth < _REACH and found < _MOST_CANDIDATES:
                        of[j] = _CANDIDATE + found
                        nodes[found], depths[found], links[found] = j, depth + 1, -data[k]
                        found += _ONE
                elif state != _LEFT_OUT:
                    links[np.uint64(state - _CANDIDATE)] -= data[k]
            best, link = np.uint64(0), 0.0
            for place in range(found):
                if links[place] > link:
                    j, total = nodes[place], links[place]
                    compact = depths[place] <= _NEAR or total >= min(_CORNER * scale, _LINE * diagonal[j])
                    if compact and total >= _STRONG * min(scale, strongest[j]):
                        best, link = np.uint64(place), total * 1.01
            if link == 0.0 or members >= (2 * _SIZE if link >= _CORNER * scale else _SIZE):
                break
            i, depth, links[best] = np.uint64(nodes[best]), np.int64(depths[best]), 0.0
        for place in range(found):
            if links[place] > 0.0:
                of[nodes[place]] = _FREE
        if members == 1:
            # A node with no free neighbour joins the aggregate to which it is most strongly linked.
            link = _STRONG * scale
            for k in range(indptr[i], indptr[i + _ONE]):
                if -data[k] > link and of[indices[k]] < count:
                    link, of[i] = -data[k], of[indices[k]]
        if of[seed] == count:
            count += 1
    return count


@kernel(allocates=False)
def _list_members(of: Indices, mass: Vector, membership: _Membership, coarse_mass: Vector) -> None:
    starts, members = membership
    for i in range(len(of)):
        starts[np.uint64(of[i]) + _ONE + _ONE] += 1
        coarse_mass[of[i]] += mass[i]
    for k in range(2, len(starts)):
        starts[k] += starts[k - 1]
    for i in range(len(of)):
        a = np.uint64(of[i]) + _ONE
        members[starts[a]] = i
        starts[a] += 1


@kernel(allocates=False)
def _contract(
    rows: Rows, of: Indices, membership: _Membership, coarse: Rows, row: _RowSums, diagonal: Vector
) -> int:
    # Entry (a, b) sums A_ij over i in a and j in b. The last slot takes the nodes that were left out.
    indptr, indices, data = rows
    starts, members = membership
    coarse_indptr, coarse_indices, coarse_data = coarse
    sums, seen = row
    count, filled = len(diagonal), np.uint64(0)
    for a in range(count):
        first = filled
        coarse_indptr[a], seen[count] = first, a
        for m in range(starts[a], starts[a + 1]):
            i = np.uint64(members[m])
            for k in range(indptr[i], indptr[i + _ONE]):
                b = of[indices[k]]
                sums[b] += data[k]
                coarse_indices[filled] = b
                filled += np.uint64(seen[b] != a)
                seen[b] = a
        diagonal[a] = sums[a]
        for k in range(first, filled):
            coarse_data[k], sums[coarse_indices[k]] = sums[coarse_indices[k]], 0.0
    coarse_indptr[count] = filled
    return int(filled)
