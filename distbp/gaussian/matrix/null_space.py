"""The null space that shows in the rows: constants on the components in which all rows sum to zero."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from distbp.gaussian.matrix.blocks import BlockMatrix, links_of
from distbp.gaussian.matrix.layout import Layout
from distbp.gaussian.matrix.rows import EPSILON, Rows, Vector
from distbp.runtime.block import Block, Step
from distbp.runtime.collectives import allreduce, gather, scatter
from partitioners._core.jit import kernel
from partitioners._core.segments import distinct


class NullSpace:
    """A block's share of the floating components.

    `labels` holds each own node's component, or -1 if it has none. The first `shared` labels are those of the
    components that span blocks, and mean the same on every block.
    """

    def __init__(self, labels: NDArray[np.int32], shared: int, count: int) -> None:
        self.labels = labels
        self._shared = shared
        self._count = count

    @classmethod
    def find(
        cls, block: Block, matrix: BlockMatrix, anchored: NDArray[np.bool_], rounding: float
    ) -> Step["NullSpace | None"]:
        """Return the components that have no `anchored` node, or None if no block has any."""
        space = yield from cls._of(block, matrix, anchored)
        if space and rounding > EPSILON:
            # Row sums that all lean one way are a small shift, which float64 resolves, and not mere rounding.
            sums = yield from matrix.times(block, np.ones(matrix.size))
            net, gross = (yield from space.means(block, np.column_stack([sums, np.abs(sums)]))).T
            space = yield from cls._of(block, matrix, anchored | (net > 0.9 * gross))
        return space

    @classmethod
    def _of(cls, block: Block, matrix: BlockMatrix, anchored: NDArray[np.bool_]) -> Step["NullSpace | None"]:
        labels = np.empty(matrix.size, np.int32)
        count, shared = _label_floating(matrix.own, anchored, labels), 0
        if block.count > 1:
            names, shared = yield from _merged(block, matrix, labels, count)
            labels = np.append(names, np.int32(-1))[labels]
            count = max(shared, int(names.max(initial=-1)) + 1)
        return cls(labels, shared, count) if (yield from allreduce(block, count)) else None

    def _combined(self, block: Block, local: NDArray[Any], combine: Callable[..., Any]) -> Step[NDArray[Any]]:
        """Complete an array over the components, and one entry for the other nodes, across the blocks."""
        if self._shared:
            local[: self._shared] = yield from allreduce(block, local[: self._shared].copy(), combine)
        return local

    def sums(self, block: Block, v: Vector) -> Step[tuple[Vector, Vector]]:
        """Return, in a row for each label, the sums of the columns of `v` and the size of the component."""
        slots = self.labels % (self._count + 1)
        totals = [np.bincount(slots, column, self._count + 1) for column in (*v.T, np.ones(len(v)))]
        table = yield from self._combined(block, np.column_stack(totals).astype(np.float64), np.add)
        table[-1] = 0.0
        return table[:, :-1], table[:, -1:]

    def means(self, block: Block, v: Vector) -> Step[Vector]:
        """Return the projection of the columns of `v` on the null space."""
        sums, sizes = yield from self.sums(block, v)
        return (sums / np.maximum(sizes, 1))[self.labels]

    def spread(self, block: Block, v: Vector, nodes: NDArray[np.intp]) -> Step[Vector]:
        """Return the constants that agree with the columns of `v` at `nodes`, one node of each component."""
        chosen = np.zeros(v.shape)
        chosen[nodes] = v[nodes]
        return (yield from self.sums(block, chosen))[0][self.labels]

    def ground(self, block: Block, diagonal: Vector, ids: NDArray[Any]) -> Step[NDArray[np.intp]]:
        """Return the own nodes that stand for their components: the first with the largest diagonal entry."""
        nodes = np.flatnonzero(self.labels >= 0)
        for key in (diagonal, -ids.astype(np.float64)):
            best = np.full(self._count + 1, -np.inf)
            np.maximum.at(best, self.labels[nodes], key[nodes])
            best = yield from self._combined(block, best, np.maximum)
            nodes = nodes[key[nodes] == best[self.labels[nodes]]]
        return nodes


def _merged(
    block: Block, matrix: BlockMatrix, labels: NDArray[np.int32], count: int
) -> Step[tuple[NDArray[np.int32], int]]:
    """Join the blocks' components on block 0. Return the new label of each, and the number of shared ones."""
    layout = yield from Layout.agree(block, count)
    ids = np.where(labels < 0, -1, labels.astype(np.int64) + layout.own.start)
    ghost_ids = yield from matrix.halo.exchange(block, ids)
    nodes, ghosts, data = links_of(matrix)
    linking = (data != 0) & (labels[nodes] >= 0)
    keys = distinct(ids[nodes[linking]] << 32 | ghost_ids[ghosts[linking]] + 1)
    pairs = np.column_stack([keys >> 32, (keys & 0xFFFFFFFF) - 1])
    all_pairs = yield from gather(block, pairs)
    linked, shared = yield from scatter(block, _joined(all_pairs) if all_pairs else None)
    names = np.empty(count, np.int32)
    inside = np.ones(count, bool)
    inside[pairs[:, 0] - layout.own.start] = False
    names[pairs[:, 0] - layout.own.start] = linked
    names[inside] = shared + np.arange(np.count_nonzero(inside))
    return names, shared


def _joined(pairs: list[NDArray[np.int64]]) -> list[tuple[NDArray[np.int32], int]]:
    """Return for each block the floating component of each of its links, and the number of components."""
    from scipy.sparse.csgraph import connected_components

    # The ground, -1, comes first, and so is in component 0.
    names, ends = np.unique(np.concatenate([[[-1, -1]], *pairs]).ravel(), return_inverse=True)
    graph = sp.csr_array((np.ones(len(ends) // 2), (ends[::2], ends[1::2])), shape=(len(names), len(names)))
    count, components = connected_components(graph, directed=False)
    return [(components[np.searchsorted(names, part[:, 0])] - 1, count - 1) for part in pairs]


@kernel(allocates=False)
def _label_floating(rows: Rows, anchored: Any, parents: Any) -> int:
    # Union-find by Rem's splicing, in which a parent precedes its child and -1 is the ground. Then the
    # parents give way to the numbers of the components that are not tied to the ground.
    for i in range(len(parents)):
        parents[i] = -1 if anchored[i] else i
    for i in range(len(parents)):
        if anchored[i]:
            continue
        for k in range(rows.indptr[i], rows.indptr[i + 1]):
            a, b = np.int64(i), np.int64(rows.indices[k])
            if (b > a and not anchored[b]) or rows.data[k] == 0.0:
                continue
            above_a, above_b = np.int64(parents[a]), np.int64(parents[b])
            while above_a != above_b:
                if above_a < above_b:
                    a, b, above_a, above_b = b, a, above_b, above_a
                parents[a] = above_b
                if a == above_a:
                    break
                a, above_a = above_a, np.int64(parents[above_a])
    count = 0
    for i in range(len(parents)):
        if parents[i] == i:
            parents[i] = count
            count += 1
        elif parents[i] >= 0:
            parents[i] = parents[parents[i]]
    return count
