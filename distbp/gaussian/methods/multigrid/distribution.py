"""Which blocks hold a coarse level, and how often the cycle visits it.

A level whose exchanges would take longer than its arithmetic moves to fewer blocks. Consecutive blocks, which
tend to be neighbours and to share an actor, form groups, and the first of each takes its group's rows.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from distbp.gaussian.matrix.blocks import BlockMatrix, links_of
from distbp.gaussian.matrix.layout import Layout
from distbp.gaussian.matrix.rows import Indices, Vector, read_only, rows_of
from distbp.gaussian.methods.multigrid.cycle import NOTHING_INHERITED, CoarseSolver, Inherited
from distbp.runtime.block import Block, Step
from distbp.runtime.collectives import allgather, gather, scatter, team

# The arithmetic of a visit to this many entries takes about as long as its exchanges.
_LEAST_ENTRIES = 60_000
# A level takes two steps a visit if its work then stays below this share, per level, of the finest level's.
_WORK_DECAY = 0.7
# Below a level this many times as large, the next two are on several blocks too.
_DEEP = 128

Builder = Callable[[Block, BlockMatrix, Vector], Step[CoarseSolver]]
"""Makes the solver of a level from its matrix and mass, on the blocks that hold it."""


def holders(blocks: int, nodes: int, entries: int) -> int:
    """Return how many of the `blocks` that have made a level should hold it."""
    busy = max(1, min(entries // _LEAST_ENTRIES, nodes))
    return blocks if 2 * busy > blocks else busy


def affords_two_steps(finest: int, depth: int, visits: int, entries: int) -> bool:
    """Say whether a level, `depth` below one of `finest` entries, may take two steps a visit."""
    return 2 * visits * entries <= _WORK_DECAY**depth * finest


def too_deep_for_two_steps(blocks: int, depth: int, entries: int) -> bool:
    """Say whether so many levels on several blocks remain that doubling the visits on each would dominate.

    From there on, each takes one step, and smoothed interpolation makes up for most of the other.
    """
    return blocks > 2 and depth >= 2 and entries >= _DEEP * _LEAST_ENTRIES


def inherited(block: Block, matrix: BlockMatrix, aggregate: Indices, coarse: BlockMatrix) -> Step[Inherited]:
    """Find the ghosts whose aggregates are ghosts of the `coarse` level, which then knows their correction.

    That is so between two blocks unless a link between them ends at a node that is in no aggregate.
    """
    halo = matrix.halo.through(aggregate)
    if not halo.sent:
        return NOTHING_INHERITED
    ids = np.append(coarse.ids.astype(np.int64), -1)
    ghost_ids = yield from halo.exchange(block, ids)
    chosen = np.zeros(len(ghost_ids), bool)
    neighbours = set()
    for k, place in halo.received.items():
        if min(ids[halo.sent[k]].min(), ghost_ids[place].min()) >= 0:
            chosen[place] = True
            neighbours.add(k)
    places = np.searchsorted(coarse.halo.ghosts, ghost_ids[chosen])
    return Inherited(frozenset(neighbours), np.flatnonzero(chosen), places)


class _Share(NamedTuple):
    """A block's rows of a level, as entries under their global ids."""

    rows: NDArray[Any]
    columns: NDArray[Any]
    data: Vector
    diagonal: Vector
    mass: Vector
    ghosts: Indices


class Moved:
    """Has the first block of each `group` solve. Only those `leaders` have a `solver` and `places`.

    `places` says where each member's nodes and then its ghosts are, among the leader's nodes and ghosts.
    """

    def __init__(
        self, group: range, leaders: list[int], solver: CoarseSolver | None, places: list[NDArray[np.intp]]
    ) -> None:
        self._group = group
        self._leaders = leaders
        self._solver = solver
        self._places = places
        self._extent = 1 + max((int(each.max(initial=-1)) for each in places), default=-1)

    def solve(self, block: Block, values: Vector, factor: float, fixed: bool) -> Step[Vector | None]:
        """Act as a `CoarseSolver`."""
        group = team(block, self._group)
        shares = yield from gather(group, values)
        if self._solver:
            whole = np.concatenate(shares)
            ghosts = yield from self._solver.solve(team(block, self._leaders), whole, factor, fixed)
            known = whole if ghosts is None else np.concatenate([whole, ghosts])
            if len(known) == self._extent:
                shares = [known.take(places, axis=0) for places in self._places]
            else:
                shares = np.split(whole, np.cumsum([len(share) for share in shares[:-1]], dtype=int))
        share = yield from scatter(group, shares)
        values[:] = share[: len(values)]
        return share[len(values) :] if len(share) > len(values) else None


class Replicated:
    """Has every block solve the whole level, which spares the wait for one of them to answer."""

    def __init__(self, solver: CoarseSolver, matrix: BlockMatrix) -> None:
        self._solver = solver
        self._nodes = matrix.nodes
        self._ghosts = matrix.halo.ghosts.astype(np.intp)

    def solve(self, block: Block, values: Vector, factor: float, fixed: bool) -> Step[Vector]:
        """Act as a `CoarseSolver`."""
        whole = np.concatenate((yield from allgather(block, values.copy())))
        yield from self._solver.solve(team(block, [block.index]), whole, factor, fixed)
        values[:] = whole[self._nodes]
        return whole.take(self._ghosts, axis=0)


def moved(block: Block, matrix: BlockMatrix, mass: Vector, count: int, build: Builder) -> Step[CoarseSolver]:
    """Move a level that is numbered block by block to `count` blocks, and `build` its solver there.

    Block 0 is always one of them.
    """
    share = _share(matrix, mass)
    if block.count == 2:
        solo = team(block, [block.index])
        level, mass = yield from _joined(solo, (yield from allgather(block, share)))
        return Replicated((yield from build(solo, level, mass)), matrix)
    starts = [block.count * k // count for k in range(count + 1)]
    group = next(range(start, stop) for start, stop in pairwise(starts) if block.index < stop)
    leaders = starts[:-1]
    shares = yield from gather(team(block, group), share)
    if not shares:
        return Moved(group, leaders, None, [])
    level, mass = yield from _joined(team(block, leaders), shares)
    places = _places(level, shares)
    del share, shares
    return Moved(group, leaders, (yield from build(team(block, leaders), level, mass)), places)


def _share(matrix: BlockMatrix, mass: Vector) -> _Share:
    own, (nodes, ghosts, links) = matrix.own, links_of(matrix)
    rows = matrix.ids[np.concatenate([own.entry_rows(), nodes])]
    columns = np.concatenate([matrix.ids[own.indices], matrix.halo.ghosts[ghosts]])
    return _Share(rows, columns, np.append(own.data, links), matrix.diagonal, mass, matrix.halo.ghosts)


def _joined(block: Block, shares: list[_Share]) -> Step[tuple[BlockMatrix, Vector]]:
    """Return the block that consecutive `shares` make, and its mass."""
    rows, columns, data, diagonal, mass, _ = map(np.concatenate, zip(*shares, strict=True))
    layout = yield from Layout.agree(block, len(mass))
    whole = sp.csr_array((data, (rows - layout.own.start, columns)), shape=(layout.size, layout.total))
    level = replace(layout.block([rows_of(whole)]), diagonal=read_only(diagonal, np.float64))
    return level, read_only(mass, np.float64)


def _places(level: BlockMatrix, shares: list[_Share]) -> list[NDArray[np.intp]]:
    starts = np.cumsum([0] + [len(share.mass) for share in shares])
    places = []
    for share, ends in zip(shares, pairwise(starts), strict=True):
        inside = share.ghosts.astype(np.intp) - level.nodes.start
        outside = level.size + np.searchsorted(level.halo.ghosts, share.ghosts)
        ghosts = np.where((inside >= 0) & (inside < level.size), inside, outside)
        places.append(np.concatenate([np.arange(*ends), ghosts]))
    return places
