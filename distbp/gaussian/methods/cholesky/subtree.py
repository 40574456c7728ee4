"""One block's part of the cluster tree, and the passes that the blocks make together.

An edge between two blocks belongs to the lower-numbered one, so A is a sum of the blocks' local matrices,
and the edge's other end is shared. Each block eliminates its unshared nodes and is left with a dense message
on the shared ones. The range of block numbers is halved again and again, as METIS halves the graph. The first
block of each range sums the messages of the two halves in a *separator front*, which eliminates the nodes
that are shared no further.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from distbp.gaussian.matrix.blocks import BlockMatrix
from distbp.gaussian.matrix.rows import Rows, Vector
from distbp.gaussian.methods.base import Cost, CostLimit
from distbp.gaussian.methods.cholesky.factor import NO_NODES, NO_ROWS, Factor, balancing
from distbp.gaussian.methods.cholesky.inward import LEAST_PIVOT
from distbp.gaussian.methods.cholesky.results import complete, restore_columns
from distbp.gaussian.methods.cholesky.tree import SupernodeTree, analyse, separator_front
from distbp.gaussian.methods.panels import WIDTH, aligned
from distbp.runtime.block import Block, Step
from partitioners._core.interruption import poll
from partitioners._core.segments import spans
from partitioners.ordering.fill_reducing import fill_reducing

_ID_BITS = 32
_DRAWS_AT_ONCE = 64


class Pivots(NamedTuple):
    """The global ids of the null pivots, their values in the scaled matrix, and log det A."""

    null: np.ndarray
    values: Vector
    log_det: float

    def plus(self, other: "Pivots") -> "Pivots":
        """Return those of both."""
        return Pivots(
            np.append(self.null, other.null),
            np.append(self.values, other.values),
            self.log_det + other.log_det,
        )


class _Separator(NamedTuple):
    partner: int
    factor: Factor
    eliminated: np.ndarray


@cache
def _ranges(index: int, count: int) -> list[tuple[int, int, int]]:
    """Return (first, middle, height) of the halved ranges that hold block `index`, smallest first."""
    first, stop, height, ranges = 0, count, count.bit_length(), []
    while stop - first > 1:
        middle = (first + stop) // 2
        ranges.append((first, middle, height))
        first, stop, height = (first, middle, height - 1) if index < middle else (middle, stop, height - 1)
    return ranges[::-1]


class Subtree:
    """A block's local matrix, on its own nodes and then the ghosts from higher blocks, with its factors."""

    def __init__(self, index: int, matrix: BlockMatrix) -> None:
        places = [place for neighbour, place in matrix.halo.received.items() if neighbour > index]
        self._higher = slice(places[0].start if places else len(matrix.halo.ghosts), None)
        self._separators: list[_Separator] = []
        self._parent: int | None = None
        self.load(matrix)

    def load(self, matrix: BlockMatrix) -> None:
        """Take the block's rows, or new values on the same pattern."""
        self.matrix, self._rows = matrix, _local_rows(matrix, self._higher.start)

    def analyse(self, block: Block, limit: CostLimit) -> Step[Cost]:
        """Order the block's nodes and agree on the separators, allocating nothing of the factor's size."""
        self._kept, keys = yield from self._shared_nodes(block)
        trees, cost = self._analyse_leaf(limit)
        for first, middle, height in _ranges(block.index, block.count):
            if first != block.index:
                self._parent = first
                block.send(first, keys)
                break
            halves = keys, (yield from block.receive(middle))
            front = np.union1d(*halves)
            pivots = int(np.searchsorted(front, (height + 1) << _ID_BITS))
            places = [np.searchsorted(front, half) for half in halves]
            trees.append(separator_front(len(front), pivots, places))
            self._separators.append(_Separator(middle, Factor(trees[-1]), front[:pivots].astype(np.uint32)))
            keys = front[pivots:]
        for tree in trees:
            cost = cost.plus(Cost(tree.work, tree.lasting_bytes, tree.entries))
        # A separator front holds the two messages that arrived, beside their copies on its stack.
        passing = [
            tree.passing_bytes(limit.inverse) + (8 * tree.stack if tree.given else 0) for tree in trees
        ]
        copies = 0 if block.count == 1 else 2 * (self._rows.data.nbytes + self._rows.indices.nbytes)
        return cost.plus(Cost(memory=max(passing, default=0) + copies))

    def _shared_nodes(self, block: Block) -> Step[tuple[np.ndarray, np.ndarray]]:
        """Return the shared nodes' local numbers and keys, by key: the separator's height, then the id."""
        halo, ranges = self.matrix.halo, _ranges(block.index, block.count)
        if not halo.sent:
            return NO_NODES, np.empty(0, np.int64)
        heights = np.zeros(self.matrix.size, np.int8)
        for neighbour in sorted(halo.sent, reverse=True):
            if neighbour < block.index:
                heights[halo.sent[neighbour]] = next(high for first, _, high in ranges if first <= neighbour)
        heights = yield from self.with_ghosts(block, heights)
        kept = np.flatnonzero(heights)
        keys = heights[kept].astype(np.int64) << _ID_BITS | self._ids()[kept]
        order = np.argsort(keys)
        return kept[order], keys[order]

    def _analyse_leaf(self, limit: CostLimit) -> tuple[list[SupernodeTree], Cost]:
        indptr, indices, _ = self._rows
        # No factor that fits takes more work than the dense one that just fits.
        flops = min(limit.flops, (limit.memory / 4) ** 1.5 / 3 + 1e9)
        passes = 3.0 if limit.inverse or limit.reused else 1.0
        elimination = fill_reducing(indptr, indices, self._kept, passes=passes, work_limit=flops)
        if elimination is None:
            return [], Cost(flops, complete=False)
        if elimination.work > 1e9:
            pivots = elimination.pivots.astype(float)
            least = 8 * float(pivots @ (pivots + elimination.border))
            if least > limit.memory:
                return [], Cost(elimination.work, least, complete=False)
        self._leaf = Factor(analyse(indptr, indices, elimination, self._kept))
        return [self._leaf.tree], Cost()

    def _ids(self) -> np.ndarray:
        return np.concatenate([self.matrix.ids, self.matrix.halo.ghosts[self._higher]])

    def _shared_entries(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the upper entries among the shared nodes: their positions, and their places in a message."""
        indptr, indices, _ = self._rows
        starts = indptr[self._kept].astype(np.intp)
        counts = indptr[self._kept + 1] - starts
        entries, rows = spans(starts, counts), np.arange(len(counts)).repeat(counts)
        columns = self._leaf.tree.rank[indices[entries]] - self._leaf.free
        upper = columns >= rows
        return entries[upper], rows[upper], columns[upper]

    def eliminate(self, block: Block) -> Step[Pivots]:
        """The inward pass of precision messages."""
        scale = balancing(self.matrix.diagonal)
        log_det = -2.0 * float(np.log(scale).sum())
        if len(self._kept):
            scale = yield from self.with_ghosts(block, scale)
        message = self._leaf.eliminate(self._rows, scale)
        if len(self._kept):
            entries, i, j = self._shared_entries()
            message[i, j] += self._rows.data[entries] * scale[self._kept[i]] * scale[self._kept[j]]
        for partner, factor, _ in self._separators:
            halves = message, (yield from block.receive(partner))
            message = factor.eliminate(NO_ROWS, np.ones(len(factor.tree.order)), halves)
        if self._parent is not None:
            block.send(self._parent, message)
        pivots = np.concatenate(
            [self._leaf.pivots, *(separator.factor.pivots for separator in self._separators)]
        )
        sound = pivots > LEAST_PIVOT
        if sound.all():
            return Pivots(NO_NODES, pivots[:0].copy(), log_det + float(np.log(pivots).sum()))
        own = self._ids()[self._leaf.tree.order[: self._leaf.free]]
        nodes = np.concatenate([own, *(separator.eliminated for separator in self._separators)])
        return Pivots(nodes[~sound], pivots[~sound], -math.inf)

    def solve(self, block: Block, b: Vector, white: bool = False) -> Step[Vector]:
        """Return the own rows of A^-1 b; or of L'^-1 b, which has the covariance A^-1, if b is `white`."""
        shape = b.shape
        if ghosts := len(self._leaf.scale) - len(b):
            b = np.concatenate([b, np.zeros((ghosts, *b.shape[1:]))])
        x = self._leaf.ranked(b, scaled=not white)
        yield from self._substitute(block, x, white)
        return self._leaf.restored(x, shape)

    def sample(self, block: Block, rng: np.random.Generator, draws: Vector) -> Step[None]:
        """Fill each row of `draws` with the own part of a vector of covariance A^-1."""
        rank = self._leaf.tree.rank
        panels = math.ceil(len(draws) / _DRAWS_AT_ONCE)
        width = WIDTH * math.ceil(len(draws) / panels / WIDTH)
        x = aligned((len(rank), width))
        for first in range(0, len(draws), width):
            poll()
            # The numbers of a draw do not depend on how many draws there are.
            for lane in range(0, width, WIDTH):
                x[:, lane : lane + WIDTH] = rng.standard_normal((len(x), WIDTH))
            x[rank[self.matrix.size :]] = 0.0
            yield from self._substitute(block, x, white=True)
            restore_columns(x, rank, self._leaf.scale, draws[first : first + width])

    def _substitute(self, block: Block, x: Vector, white: bool) -> Step[None]:
        factors = [self._leaf, *(separator.factor for separator in self._separators)]
        fronts = [x]
        for level, factor in enumerate(factors):
            if level:
                fronts.append(np.zeros((len(factor.scale), *fronts[0].shape[1:])))
                fronts[-1][factor.tree.places_of(0)] = fronts[-2][factors[level - 1].free :]
                fronts[-1][factor.tree.places_of(1)] += yield from block.receive(
                    self._separators[level - 1].partner
                )
            if not white:
                factor.forward(fronts[-1])
        if self._parent is not None:
            block.send(self._parent, fronts[-1][factors[-1].free :].copy())
            fronts[-1][factors[-1].free :] = yield from block.receive(self._parent)
        for partner, _, _ in reversed(self._separators):
            factor, front = factors.pop(), fronts.pop()
            factor.backward(front)
            block.send(partner, front[factor.tree.places_of(1)])
            fronts[-1][factors[-1].free :] = front[factor.tree.places_of(0)]
        self._leaf.backward(fronts[0])

    def with_ghosts(self, block: Block, values: np.ndarray) -> Step[np.ndarray]:
        """Extend values on the own nodes to all those of the local matrix."""
        return np.append(values, (yield from self.matrix.halo.exchange(block, values))[self._higher])

    def invert(self, block: Block, covariances: bool) -> Step[tuple[Vector, Rows | None]]:
        """The outward pass. Return the own variances, and on request the inverse on the local pattern."""
        nothing = np.empty(0)
        message = np.empty((0, 0)) if self._parent is None else (yield from block.receive(self._parent))
        for partner, factor, _ in reversed(self._separators):
            _, (message, other) = factor.invert(NO_ROWS, message, nothing)
            block.send(partner, other)
        values = np.zeros(len(self._rows.data)) if covariances else nothing
        variances = self._leaf.invert(self._rows, message, values)[0]
        if not covariances:
            return variances[: self.matrix.size], None
        entries, i, j = self._shared_entries()
        values[entries[i < j]] = message[i[i < j], j[i < j]]
        complete(self._rows, self._leaf.scale, variances, values, np.empty(len(variances), np.uint32))
        return variances[: self.matrix.size], self._rows.with_values(values)


def _local_rows(matrix: BlockMatrix, first_ghost: int) -> Rows:
    """Return the own rows, coupled to the ghosts from `first_ghost` on, and then those ghosts' rows."""
    own, coupling, size = matrix.own, matrix.coupling, matrix.size
    ghosts = len(matrix.halo.ghosts) - first_ghost
    if not ghosts:
        return own
    higher = coupling.indices >= first_ghost
    rows = np.repeat(matrix.boundary, np.diff(coupling.indptr))[higher]
    columns, values = (
        coupling.indices[higher] - np.uint32(first_ghost) + np.uint32(size),
        coupling.data[higher],
    )
    by_ghost = np.argsort(columns, kind="stable")
    rows, columns = np.concatenate([rows, columns[by_ghost]]), np.concatenate([columns, rows[by_ghost]])
    indptr = np.pad(own.indptr, (0, ghosts), "edge")
    places = indptr[rows + 1].astype(np.intp)
    indptr = indptr + np.cumsum(np.bincount(rows + 1, minlength=len(indptr)))
    data = np.insert(own.data, places, np.concatenate([values, values[by_ghost]]))
    return Rows.of(indptr, np.insert(own.indices, places, columns), data)
