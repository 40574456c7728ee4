"""The passes over a block's messages: sequential, parallel and residual sweeps, and the lower bound.

Indices are widened as they are read, so that each helper is compiled for one integer type only.
"""

import numpy as np
from numba import int64

from distbp.discrete.pairwise.layout import LabelField, LabelScratch
from distbp.discrete.pairwise.messages import (
    add,
    argmin,
    copy_costs,
    fill_cavity,
    inbox,
    label_count,
    propagate,
)
from partitioners._core.heap import sift
from partitioners._core.jit import kernel
from partitioners._core.lanes import Like

FORWARD, BACKWARD, BOTH = 1, 2, 3
# As a damping: overwrite messages unread. An edge that stores one message for both directions needs this.
OVERWRITE = -1.0


@kernel(inline=True, allocates=False, internal=True)
def _believe(like: Like, f: LabelField, s: LabelScratch, messages: np.ndarray, i: int) -> None:
    size = label_count(f, i)
    copy_costs(like, f, i, s.belief, 0)
    for h in range(f.indptr[i], f.indptr[i + 1]):
        add(like, messages, inbox(f, int64(f.halves[h]), size), size, s.belief, 0)


@kernel(inline=True, allocates=False, internal=True)
def _blend(fresh: np.ndarray, size: int, old: np.ndarray, new: np.ndarray, at: int, damping: float) -> float:
    # new = damping old + (1 - damping) fresh; returns the largest change
    change = 0.0
    for y in range(size):
        before, after = old[at + y], fresh[y]
        if after != before:
            change = max(change, abs(after - before))
        new[at + y] = after + damping * (before - after) if max(before, after) < np.inf else after
    return change


@kernel(inline=True, allocates=False, internal=True)
def _visit(
    like: Like,
    f: LabelField,
    s: LabelScratch,
    old: np.ndarray,
    new: np.ndarray,
    i: int,
    towards: int,
    damping: float,
) -> float:
    size, change = label_count(f, i), 0.0
    _believe(like, f, s, old, i)
    for h in range(f.indptr[i], f.indptr[i + 1]):
        half = int64(f.halves[h])
        if towards & (BACKWARD if half & 1 else FORWARD):
            far = label_count(f, int64(f.neighbours[h])) if f.ragged else size
            at = inbox(f, half ^ 1, far)
            low = fill_cavity(like, s, f.c[h], old, inbox(f, half, size), size)
            out, start = (new, at) if damping == OVERWRITE else (s.fresh, 0)
            propagate(like, f, s, half, size, far, low, out, start)
            if damping != OVERWRITE:
                s.changes[h - f.indptr[i]] = _blend(s.fresh, far, old, new, at, damping)
                change = max(change, s.changes[h - f.indptr[i]])
    return change


@kernel(allocates=False)
def ordered_pass(
    halt: np.ndarray,
    like: Like,
    f: LabelField,
    s: LabelScratch,
    old: np.ndarray,
    new: np.ndarray,
    towards: int,
    damping: float,
) -> float:
    """Send each node's messages to its later, earlier or all neighbours; return the largest change."""
    nodes, change = len(f.indptr) - 1, 0.0
    for k in range(nodes):
        if halt[0]:
            break
        i = nodes - 1 - k if towards == BACKWARD else k
        change = max(change, _visit(like, f, s, old, new, i, towards, damping))
    return change


@kernel(allocates=False)
def residual_pass(
    halt: np.ndarray,
    like: Like,
    f: LabelField,
    s: LabelScratch,
    messages: np.ndarray,
    heap: np.ndarray,
    place: np.ndarray,
    key: np.ndarray,
    damping: float,
) -> float:
    """Visit, as often as there are nodes, the node whose messages changed most since its last visit.

    `key` holds minus that change, and orders the `heap`.
    """
    nodes, change = len(key), 0.0
    for _ in range(nodes):
        i = heap[0]
        if key[i] == 0 or halt[0]:
            break
        sent = _visit(like, f, s, messages, messages, i, BOTH, damping)
        change, key[i] = max(change, sent), -damping * sent if sent < np.inf else -sent
        sift(heap, place, key, nodes, i)
        for h in range(f.indptr[i], f.indptr[i + 1]):
            j = int64(f.neighbours[h])
            if j < nodes:
                key[j] -= s.changes[h - f.indptr[i]]
                sift(heap, place, key, nodes, j)
    return change


@kernel(allocates=False)
def raise_priorities(
    heap: np.ndarray, place: np.ndarray, key: np.ndarray, nodes: np.ndarray, changes: np.ndarray
) -> None:
    """Note the changes of the messages that other blocks sent to these nodes."""
    for k in range(len(nodes)):
        key[nodes[k]] -= changes[k]
        sift(heap, place, key, len(key), int64(nodes[k]))


@kernel(allocates=False)
def beliefs(like: Like, f: LabelField, s: LabelScratch, messages: np.ndarray, out: np.ndarray) -> None:
    """Write every node's belief, less its minimum."""
    for i in range(len(f.indptr) - 1):
        _believe(like, f, s, messages, i)
        low = s.belief[argmin(like, s.belief, 0, label_count(f, i))]
        for x in range(label_count(f, i)):
            out[f.label_ptr[i] + x] = s.belief[x] - low if s.belief[x] < np.inf else np.inf


@kernel(inline=True, fastmath=False, allocates=False, internal=True)
def _add_down(total: float, lost: float, term: float) -> tuple[float, float]:
    # Huge terms of opposite sign can leave rounding errors as large as the true bound. So each is rounded
    # down, and `lost` keeps what the sum drops (Knuth's two-sum).
    term *= 1 - 2e-15 if term > 0 else 1 + 2e-15
    new = total + term
    if new < np.inf:
        part = new - total
        lost += (total - (new - part)) + (term - part)
    return new, lost


@kernel(allocates=False)
def lower_bound(
    halt: np.ndarray,
    like: Like,
    f: LabelField,
    s: LabelScratch,
    messages: np.ndarray,
    pool: np.ndarray,
    free: np.ndarray,
    slot: np.ndarray,
    across: np.ndarray,
) -> float:
    """Return the block's share of a lower bound, in the precision of `like`, leaving the messages alone.

    For any messages and any shares g_ij >= 0 of b_i that sum to at most 1 over i's later neighbours,

        f = sum_i (1 - sum_j g_ij) b_i + sum_{i<j} [psi_ij + g_ij b_i - M_ji - M_ij],

    and the pieces are minimised apart. Forward messages M_ij are made afresh, which minimises along whole
    chains, and wait in a slot of `pool` for their node. Those that cross a cut go to `across`, which
    is laid out like `messages`: the other block adds the least by which each exceeds the copy it used.
    Every share is cut by the relative error of b_i, which M_ji would lay bare where both are huge.
    """
    nodes, stride, unused = len(f.indptr) - 1, len(s.belief), len(free)
    total, lost = 0.0, 0.0
    for k in range(unused):
        free[k] = k
    for i in range(nodes):
        if halt[0]:
            return -np.inf
        size, later, kept = label_count(f, i), 0, 1.0
        error = 2.0**-52 * (f.indptr[i + 1] - f.indptr[i] + 4)
        copy_costs(like, f, i, s.belief, 0)
        for h in range(f.indptr[i], f.indptr[i + 1]):
            half = int64(f.halves[h])
            later += 1 - (half & 1)
            if half & 1 and f.neighbours[h] < nodes:
                free[unused] = slot[half >> 1]
                add(like, pool, free[unused] * stride, size, s.belief, 0)
                unused += 1
            else:
                add(like, messages, inbox(f, half, size), size, s.belief, 0)
        for h in range(f.indptr[i], f.indptr[i + 1]):
            half = int64(f.halves[h])
            if half & 1:
                continue
            share, far = min(np.float64(f.c[h]), 1 / later), label_count(f, int64(f.neighbours[h]))
            kept -= share
            out, at = across, inbox(f, half ^ 1, far)
            if f.neighbours[h] < nodes:
                unused -= 1
                slot[half >> 1] = free[unused]
                out, at = pool, free[unused] * stride
            low = fill_cavity(like, s, share * (1 - error), messages, inbox(f, half, size), size)
            total, lost = _add_down(total, lost, propagate(like, f, s, half, size, far, low, out, at))
        if kept > error:
            total, lost = _add_down(total, lost, (kept - error) * s.belief[argmin(like, s.belief, 0, size)])
    return total + lost
