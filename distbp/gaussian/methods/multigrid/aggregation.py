"""Group the nodes of a block into small, compact aggregates, and form the Galerkin product P'AP."""

from typing import NamedTuple

import numpy as np

from distbp.gaussian.matrix.rows import Indices, Rows, Vector
from partitioners._core.contraction import FREE, Aggregates, Graph, contract
from partitioners._core.grouping import group_by, sum_by
from partitioners._core.jit import kernel

_ONE = np.uint64(1)
_LEFT_OUT = np.uint32(0xFFFFFFFE)
# Values of `aggregate` from here up are no aggregate yet: they give a node's place among the candidates.
_CANDIDATE = np.uint32(0xFFFF0000)
_MOST_CANDIDATES = 128

# A link counts if it is this share of the strongest link at its weaker end.
_STRONG = 0.45
# The smoother alone settles a node whose diagonal is this many times the rest of its row.
_DOMINANT = 3.0
# An aggregate grows to this size among the neighbours of its seed. Beyond those it only fills in its corners,
# or follows links that are a large share of a node's weight: one step in a plane, and more along a line. That
# makes 3 x 3 on a square grid, 2 x 2 x 2 on a cubic one and 5 along a line. At the edge of a grid or a block
# it stays smaller, since a longer one there would set the pace of the whole cycle.
_SIZE, _REACH = 7, 4
_CORNER, _PLANE, _LINE = 1.5, 0.18, 0.35


class Aggregation(NamedTuple):
    """Node i lies in aggregate `of[i]`, or in none if that equals `size`."""

    of: Indices
    size: int


class _Candidates(NamedTuple):
    """The nodes that could join an aggregate, their distances from its seed, and their links to it."""

    nodes: Indices
    depths: Indices
    links: Vector


def aggregate(rows: Rows, diagonal: Vector, cut: Vector) -> Aggregation:
    """Return aggregates of strongly linked nodes. `cut` is each node's weight of links to other blocks."""
    of = np.empty(len(diagonal), np.uint32)
    strongest, weights = np.empty((2, len(diagonal)))
    _measure(rows, diagonal, cut, of, strongest, weights)
    nodes, depths = np.empty((2, _MOST_CANDIDATES), np.uint32)
    count = _grow(
        rows, diagonal, weights, strongest, of, _Candidates(nodes, depths, np.empty(_MOST_CANDIDATES))
    )
    return Aggregation(np.minimum(of, np.uint32(count), out=of), count)


def galerkin_product(rows: Rows, mass: Vector, aggregates: Aggregation) -> tuple[Rows, Vector, Vector]:
    """Return P'AP with unsorted columns, its diagonal, and P' mass, where P is constant on each aggregate."""
    of, count = aggregates
    starts, members = group_by(of, count + 1)
    diagonal = np.empty(count)
    coarse = contract(Graph(*rows), Aggregates(of, starts[:-1], members), diagonal)
    return Rows.of(*coarse), diagonal, sum_by(of, mass, count + 1)[:count]


@kernel(allocates=False)
def _measure(
    rows: Rows, diagonal: Vector, cut: Vector, of: Indices, strongest: Vector, weights: Vector
) -> None:
    # A node's weight is the sum of its row's positive entries, which its negative links balance.
    indptr, _, data = rows
    for i in range(len(of)):
        absolute, positive, lowest = cut[i], 0.0, 0.0
        for k in range(indptr[i], indptr[i + 1]):
            absolute += abs(data[k])
            positive += max(data[k], 0.0)
            lowest = min(lowest, data[k])
        strongest[i] = -lowest
        weights[i] = positive
        settled = diagonal[i] >= _DOMINANT * (absolute - diagonal[i]) or (lowest == 0.0 and cut[i] == 0.0)
        of[i] = _LEFT_OUT if settled else FREE


@kernel(allocates=False)
def _grow(
    rows: Rows, diagonal: Vector, weights: Vector, strongest: Vector, of: Indices, candidates: _Candidates
) -> int:
    # From each free seed, add the candidate j with the largest sum of -A_ij over the members i. Taking the
    # first of equals keeps a regular grid regular.
    indptr, indices, data = rows
    nodes, depths, links = candidates
    count = 0
    for seed in range(len(of)):
        if of[seed] != FREE:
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
                if state == FREE:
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
                    # Positive links mark a wide stencil, in which no single link is a large share.
                    share = _LINE if depths[place] > 2 else 0.0 if weights[j] > diagonal[j] else _PLANE
                    compact = depths[place] == 1 or total >= min(_CORNER * scale, share * weights[j])
                    if compact and total >= _STRONG * min(scale, strongest[j]):
                        best, link = np.uint64(place), total * 1.01
            if link == 0.0 or members >= (2 * _SIZE if link >= _CORNER * scale else _SIZE):
                break
            i, depth, links[best] = np.uint64(nodes[best]), np.int64(depths[best]), 0.0
        for place in range(found):
            if links[place] > 0.0:
                of[nodes[place]] = FREE
        if members == 1:
            # A node with no free neighbour joins the aggregate to which it is most strongly linked.
            link = _STRONG * scale
            for k in range(indptr[i], indptr[i + _ONE]):
                if -data[k] > link and of[indices[k]] < count:
                    link, of[i] = -data[k], of[indices[k]]
        if of[seed] == count:
            count += 1
    return count
