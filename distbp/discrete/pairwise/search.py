"""Assignments: decoding them from messages, improving them, and keeping the best parts of two.

Labels are held for a block's own nodes and then its ghosts. While searching, a broken hard constraint costs
`f.penalty`, so that an assignment that breaks fewer counts as better.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import int64

from distbp.discrete.pairwise.layout import LabelField, LabelScratch, aligned_zeros
from distbp.discrete.pairwise.messages import (
    add,
    argmin,
    copy_costs,
    cost,
    inbox,
    label_count,
    propagate,
    row_start,
)
from distbp.discrete.pairwise.terms import PAD
from partitioners._core.jit import kernel
from partitioners._core.lanes import Like, least, load, lowest, or_zero, splat, store

_POOL_ENTRIES = 1 << 16


class Trees(NamedTuple):
    """Room to grow and solve one tree at a time."""

    tree_of: np.ndarray  # the root of the tree that holds a node, or -1
    touched_by: np.ndarray  # the root of the last tree that had a node as a neighbour
    link: np.ndarray  # that tree's half-edge to the node, or -1 if it has several
    parent: np.ndarray  # the node at the other end of `link`
    start: np.ndarray  # where a node's belief starts in `pool`
    members: np.ndarray
    fringe: np.ndarray
    pool: np.ndarray

    @classmethod
    def make(cls, f: LabelField, s: LabelScratch) -> "Trees":
        room = min(_POOL_ENTRIES, f.label_ptr[-1] + PAD * len(f.indptr)) + len(s.belief)
        per_node = np.empty((7, len(f.indptr) - 1), np.int32)
        return cls._make([*per_node, aligned_zeros(room, s.belief.dtype)])


@kernel(inline=True, allocates=False, internal=True)
def _next(state: Any) -> Any:
    return np.uint64(state) * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)


@kernel(inline=True, allocates=False, internal=True)
def _below(state: int, count: int) -> int:
    return int64((state >> np.uint64(32)) * np.uint64(count) >> np.uint64(32))


@kernel(inline=True, allocates=False, internal=True)
def _soften(like: Like, f: LabelField, values: np.ndarray, at: int, size: int) -> None:
    # Like `add`, it runs past the end.
    for k in range(at, at + size, len(like)):
        store(values, k, least(load(like, values, k), splat(like, f.penalty)))


@kernel(inline=True, allocates=False, internal=True)
def _add_row(like: Like, f: LabelField, half: int, label: int, size: int, out: np.ndarray, at: int) -> None:
    # out(y) += psi(label at `half`, y)
    weight, row = splat(like, f.weights[half >> 1]), row_start(f, half, label, size)
    for k in range(0, size, len(like)):
        psi = least(or_zero(weight * load(like, f.tables, row + k)), splat(like, f.penalty))
        store(out, at + k, load(like, out, at + k) + psi)


@kernel(inline=True, allocates=False, internal=True)
def _pair_cost(f: LabelField, half: int, label: int, j: int, other: int) -> float:
    psi = f.weights[half >> 1] * f.tables[row_start(f, half, label, label_count(f, j)) + other]
    return psi if psi == psi else 0.0


@kernel(allocates=False)
def decode(
    like: Like, f: LabelField, s: LabelScratch, messages: np.ndarray, labels: np.ndarray, reverse: int
) -> None:
    """Label the nodes in turn: x_i = argmin phi_i + sum_{k labelled} psi_ki(x_k, .) + sum_{k not} M_ki.

    A ghost counts as labelled if its turn comes first and its label is not -1.
    """
    nodes = len(f.indptr) - 1
    for k in range(nodes):
        i = nodes - 1 - k if reverse else k
        size = label_count(f, i)
        copy_costs(like, f, i, s.belief, 0)
        for h in range(f.indptr[i], f.indptr[i + 1]):
            half, j = int64(f.halves[h]), int64(f.neighbours[h])
            if half & 1 != reverse and labels[j] >= 0:
                _add_row(like, f, half ^ 1, labels[j], size, s.belief, 0)
            else:
                add(like, messages, inbox(f, half, size), size, s.belief, 0)
        labels[i] = argmin(like, s.belief, 0, size)


@kernel(allocates=False)
def energy(f: LabelField, labels: np.ndarray) -> float:
    """Return the costs of the block's nodes, and of the edges to their later neighbours."""
    total = 0.0
    for i in range(len(f.indptr) - 1):
        total += cost(f, f.label_ptr[i] + labels[i])
        for h in range(f.indptr[i], f.indptr[i + 1]):
            half, j = int64(f.halves[h]), int64(f.neighbours[h])
            if not half & 1:
                total += _pair_cost(f, half, labels[i], j, labels[j])
    return total


@kernel(allocates=False)
def resolve_trees(
    halt: np.ndarray,
    like: Like,
    f: LabelField,
    s: LabelScratch,
    t: Trees,
    labels: np.ndarray,
    movable: np.ndarray,
    noise: float,
    seed: int,
) -> None:
    """Cover the `movable` nodes with random induced trees, and minimise over each exactly, the rest held.

    `noise` is the range of a random cost added to every label.
    """
    for i in range(len(t.tree_of)):
        t.tree_of[i], t.touched_by[i] = len(t.tree_of), -1
    for i in movable:
        t.tree_of[i] = -1
    state = _next(seed)
    first = _below(state, len(movable))
    for k in range(len(movable)):
        root = int64(movable[k + first - (len(movable) if k + first >= len(movable) else 0)])
        if t.tree_of[root] < 0 and not halt[0]:
            count, state = _grow(like, f, t, root, state)
            state = _solve(like, f, s, t, labels, count, noise, state)


@kernel(inline=True, allocates=False, internal=True)
def _grow(like: Like, f: LabelField, t: Trees, root: int, state: int) -> tuple[int, int]:
    # A node may join while exactly one edge ties it to the tree.
    count, waiting, used = 0, 1, 0
    t.fringe[0], t.link[root] = root, 0
    while waiting and used < _POOL_ENTRIES:
        state = _next(state)
        pick = _below(state, waiting)
        waiting -= 1
        i, t.fringe[pick] = int64(t.fringe[pick]), t.fringe[waiting]
        if t.link[i] < 0:
            continue
        t.tree_of[i], t.members[count], t.start[i] = root, i, used
        count += 1
        used += (label_count(f, i) + len(like) - 1) // len(like) * len(like)
        for h in range(f.indptr[i], f.indptr[i + 1]):
            j = int64(f.neighbours[h])
            if j >= len(t.tree_of) or t.tree_of[j] >= 0:
                continue
            if t.touched_by[j] == root:
                t.link[j] = -1
            else:
                t.touched_by[j], t.link[j], t.parent[j], t.fringe[waiting] = root, f.halves[h], i, j
                waiting += 1
    return count, state


@kernel(inline=True, allocates=False, internal=True)
def _solve(
    like: Like,
    f: LabelField,
    s: LabelScratch,
    t: Trees,
    labels: np.ndarray,
    count: int,
    noise: float,
    state: int,
) -> int:
    # Dynamic programming: from the leaves to the root with messages, and back with labels.
    for k in range(count):
        i = int64(t.members[k])
        size, at = label_count(f, i), int64(t.start[i])
        copy_costs(like, f, i, t.pool, at)
        _soften(like, f, t.pool, at, size)
        for h in range(f.indptr[i], f.indptr[i + 1]):
            j = int64(f.neighbours[h])
            if j >= len(t.tree_of) or t.tree_of[j] != t.tree_of[i]:
                _add_row(like, f, int64(f.halves[h]) ^ 1, labels[j], size, t.pool, at)
        for x in range(size if noise else 0):
            state = _next(state)
            t.pool[at + x] += noise / 2**31 * _below(state, 2**31)
    for k in range(count - 1, 0, -1):
        i = int64(t.members[k])
        size, far = label_count(f, i), label_count(f, int64(t.parent[i]))
        low = splat(like, np.inf)
        for chunk in range(0, size, len(like)):
            x = min(chunk, size - len(like))
            store(s.cavity, PAD + x, load(like, t.pool, t.start[i] + x))
            low = least(load(like, t.pool, t.start[i] + x), low)
        propagate(like, f, s, int64(t.link[i]) ^ 1, size, far, lowest(low), s.fresh, 0)
        _soften(like, f, s.fresh, 0, far)
        add(like, s.fresh, 0, far, t.pool, t.start[t.parent[i]])
    for k in range(count):
        i = int64(t.members[k])
        if k:
            _add_row(like, f, int64(t.link[i]), labels[t.parent[i]], label_count(f, i), t.pool, t.start[i])
        labels[i] = argmin(like, t.pool, t.start[i], label_count(f, i))
    return state


@kernel(allocates=False)
def compare(
    f: LabelField, old: np.ndarray, new: np.ndarray, patch: np.ndarray, gains: np.ndarray, stack: np.ndarray
) -> int:
    """Find the connected patches where two assignments differ, and return their number.

    No edge joins two patches, so each can take its new labels alone, which lowers the energy by its gain.
    `patch` gets each node's patch, or -1. An edge between two changed nodes counts half at each end.
    """
    nodes, count = len(f.indptr) - 1, 0
    for i in range(nodes):
        patch[i] = -1
    for root in range(nodes):
        if patch[root] >= 0 or old[root] == new[root]:
            continue
        patch[root], stack[0], waiting, gain = count, root, 1, 0.0
        while waiting:
            waiting -= 1
            i = int64(stack[waiting])
            before, after = cost(f, f.label_ptr[i] + old[i]), cost(f, f.label_ptr[i] + new[i])
            gain += min(before, f.penalty) - min(after, f.penalty)
            for h in range(f.indptr[i], f.indptr[i + 1]):
                half, j = int64(f.halves[h]), int64(f.neighbours[h])
                saved = min(_pair_cost(f, half, old[i], j, old[j]), f.penalty)
                saved -= min(_pair_cost(f, half, new[i], j, new[j]), f.penalty)
                gain += saved if old[j] == new[j] else saved / 2
                if j < nodes and old[j] != new[j] and patch[j] < 0:
                    patch[j], stack[waiting] = count, j
                    waiting += 1
        gains[count] = gain
        count += 1
    return count
