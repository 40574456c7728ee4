"""Greedy elimination by least fill, for graphs whose nodes are variables with several states.

Kjaerulff, "Triangulation of graphs: algorithms giving small total state space", 1990.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import int64
from numba import uint64 as u64

from partitioners._core.heap import sift
from partitioners._core.interruption import haltable
from partitioners._core.jit import kernel
from partitioners._core.segments import lengths

# From this many pairs of neighbours on, an elimination can take a tenth of a second.
_LONG = 2e6


class Rule(NamedTuple):
    """Scores a node: noise * (weighted fill + by_size * bits) + bias, where 2**bits is its table's size.

    The bias is waived while bits <= `free_bits`, so that cheap nodes go first wherever they lie.
    """

    weight: np.ndarray
    noise: np.ndarray
    bias: np.ndarray
    by_size: float
    free_bits: float


class EliminationOrder(NamedTuple):
    """An elimination order and its cost.

    Attributes
    ----------
    order : ndarray
        The nodes, first eliminated first.
    width : int
        The most neighbours of a node when it is eliminated: the induced width.
    entries : float
        The summed sizes of the tables over each node and those neighbours.
    followed : int
        How many nodes were eliminated before a limit was met. The rest follow by degree, and `width`
        and `entries` are then lower bounds.
    """

    order: np.ndarray
    width: int
    entries: float
    followed: int

    @property
    def complete(self) -> bool:
        """Whether `width` and `entries` count the whole order."""
        return self.followed == len(self.order)


class _Nodes(NamedTuple):
    """The kernel's arrays. A node's neighbours are pool[start:stop], and `around` is their weight."""

    order: np.ndarray
    degree: np.ndarray
    fill: np.ndarray
    around: np.ndarray
    start: np.ndarray
    stop: np.ndarray
    limit: np.ndarray
    mark: np.ndarray
    heap: np.ndarray
    place: np.ndarray
    stale: np.ndarray
    stale_at: np.ndarray
    key: np.ndarray
    bits: np.ndarray


def eliminate(
    indptr: np.ndarray,
    indices: np.ndarray,
    bits: np.ndarray,
    rule: Rule,
    widest: int,
    most_entries: float,
    out_of_time: Callable[[], bool],
) -> tuple[EliminationOrder, int]:
    """Eliminate the node of least score until none is left or a limit is met; also return the steps taken.

    The graph is symmetric, without a diagonal, in int64; `bits` is log2 of each node's number of states.
    A long elimination also ends, as at a limit, once `out_of_time()`.
    """
    room = 8 * len(indices) + 64 * len(bits) + 64
    degrees = lengths(indptr)
    long = (degrees**2.0).sum() > _LONG
    while True:
        nodes = _Nodes(*np.empty((12, len(bits) + 1), np.int64), *np.empty((2, len(bits))))
        pool = np.empty(room, np.int32)
        nodes.degree[:-1] = degrees
        arguments = indptr, indices, bits, rule, widest, float(most_entries), pool, nodes
        done, width, entries, steps = haltable(_eliminate, *arguments, long=long, until=out_of_time)
        if done >= 0:
            break
        room *= 4
    order, degree = nodes.order[:-1].copy(), nodes.degree[:-1]
    if done < len(order):
        rest = np.flatnonzero(degree >= 0)
        order[done:] = rest[np.argsort(degree[rest], kind="stable")]
    return EliminationOrder(order, width, entries, done), steps


@kernel(allocates=False, internal=True)
def _first_fill(
    halt: np.ndarray, indptr: np.ndarray, indices: np.ndarray, weight: np.ndarray, nodes: _Nodes
) -> int:
    # fill_v = sum of w_a w_b over pairs of neighbours, less those that close a triangle. Each edge is
    # scanned from its end of lower degree, so a hub costs no more than its edges.
    n = len(weight)
    fill, mark = nodes.fill, nodes.mark
    for v in range(n):
        mark[v] = -1
        fill[v] = seen = 0
        for k in range(indptr[v], indptr[v + 1]):
            fill[v] += seen * weight[indices[k]]
            seen += weight[indices[k]]
    steps = 0
    for a in range(n):
        if halt[0]:
            break
        for k in range(indptr[a], indptr[a + 1]):
            mark[indices[k]] = a
        for k in range(indptr[a], indptr[a + 1]):
            b = indices[k]
            if (indptr[b + 1] - indptr[b]) * n + b < (indptr[a + 1] - indptr[a]) * n + a:
                steps += indptr[b + 1] - indptr[b]
                for j in range(indptr[b], indptr[b + 1]):
                    if mark[indices[j]] == a:
                        fill[indices[j]] -= weight[a] * weight[b]
    return steps


@kernel(inline=True, allocates=False, internal=True)
def _link(x: int, y: int, used: int, pool: np.ndarray, nodes: _Nodes) -> int:
    # Appends y to the list of x, which moves to the end of the pool when full. Returns that end, or -1.
    if nodes.stop[x] == nodes.limit[x]:
        kept = used
        nodes.limit[x] = used + 2 * nodes.degree[x] + 4
        if nodes.limit[x] > len(pool):
            return -1
        for k in range(nodes.start[x], nodes.stop[x]):
            pool[kept] = pool[k]
            kept += nodes.degree[pool[k]] >= 0
        nodes.start[x], nodes.stop[x] = used, kept
        used = nodes.limit[x]
    pool[nodes.stop[x]] = y
    nodes.stop[x] += 1
    nodes.degree[x] += 1
    return used


@kernel(allocates=False, internal=True)
def _fill_in(
    v: int,
    count: int,
    used: int,
    steps: int,
    bits: np.ndarray,
    weight: np.ndarray,
    pool: np.ndarray,
    nodes: _Nodes,
) -> tuple[int, int, int]:
    # Joins the neighbours of v, which are stale[:count], keeping every fill up to date edge by edge. Nodes
    # whose fill changes are added to `stale`. Returns their number, the pool's end and the steps so far.
    fill, mark, stale = nodes.fill, nodes.mark, nodes.stale
    stale_count = count
    for i in range(count - 1):
        if fill[v] == 0:
            break
        a = stale[i]
        kept = nodes.start[a]
        steps += nodes.stop[a] - kept + count - i
        stamp = steps
        for k in range(u64(kept), u64(nodes.stop[a])):
            c = u64(pool[k])
            pool[u64(kept)] = pool[k]
            mark[c] = stamp if nodes.degree[c] >= 0 else -1
            kept += nodes.degree[c] >= 0
        nodes.stop[a] = kept
        for j in range(i + 1, count):
            b = stale[j]
            if mark[b] == stamp:
                continue
            shared, pair = 0, weight[a] * weight[b]
            steps += nodes.stop[b] - nodes.start[b] + 8
            for k in range(u64(nodes.start[b]), u64(nodes.stop[b])):
                c = u64(pool[k])
                common = int64(mark[c] == stamp)
                shared += common * weight[c]
                fill[c] -= common * pair
                if common & (nodes.stale_at[c] != v):
                    stale[stale_count], nodes.stale_at[c] = c, v
                    stale_count += 1
            mark[b] = stamp
            for end in range(2):
                x, y = (a, b) if end else (b, a)
                used = _link(x, y, used, pool, nodes)
                if used < 0:
                    return stale_count, used, steps
                fill[x] += weight[y] * (nodes.around[x] - shared)
                nodes.around[x] += weight[y]
                nodes.bits[x] += bits[y]
    return stale_count, used, steps


@kernel(allocates=False)
def _eliminate(
    halt: np.ndarray,
    indptr: np.ndarray,
    indices: np.ndarray,
    bits: np.ndarray,
    rule: Rule,
    widest: int,
    most_entries: float,
    pool: np.ndarray,
    nodes: _Nodes,
) -> tuple[int, int, float, int]:
    # An eliminated node has degree -1, and leaves its neighbours' lists when they are next read through.
    if halt[0]:
        return 0, 0, 0.0, 0
    n = len(bits)
    weight = rule.weight
    degree, stale, heap, key = nodes.degree, nodes.stale, nodes.heap, nodes.key
    steps = _first_fill(halt, indptr, indices, weight, nodes)
    used = int64(0)
    for v in range(n):
        nodes.around[v], nodes.bits[v] = 0, bits[v]
        for k in range(degree[v]):
            a = pool[used + k] = indices[indptr[v] + k]
            nodes.around[v] += weight[a]
            nodes.bits[v] += bits[a]
        nodes.start[v], nodes.stop[v] = used, used + degree[v]
        used = nodes.limit[v] = used + 2 * degree[v] + 4
        heap[v] = nodes.place[v] = stale[v] = v
        nodes.stale_at[v] = nodes.mark[v] = -1
        key[v] = np.inf
    stale_count = n
    width, entries = 0, 0.0
    for done in range(n):
        if halt[0]:
            return done, width, entries, steps
        for k in range(stale_count):
            a = stale[k]
            score = rule.noise[a] * (nodes.fill[a] + rule.by_size * nodes.bits[a])
            key[a] = score + rule.bias[a] * (nodes.bits[a] > rule.free_bits)
            sift(heap, nodes.place, key, n - done, a)
        v, last = heap[0], heap[n - done - 1]
        width, entries = max(width, degree[v]), entries + 2.0 ** nodes.bits[v]
        if width > widest or entries > most_entries:
            return done, width, entries, steps
        nodes.order[done] = nodes.stale_at[v] = v
        nodes.place[last] = 0
        sift(heap, nodes.place, key, n - done - 1, last)
        count = int64(0)
        for k in range(nodes.start[v], nodes.stop[v]):
            a = pool[k]
            if degree[a] >= 0:
                stale[count], nodes.stale_at[a] = a, v
                # The busiest neighbour stays last, because the last one's list is never marked.
                if count and degree[stale[count - 1]] > degree[a]:
                    stale[count - 1], stale[count] = a, stale[count - 1]
                count += 1
        steps += 16 * stale_count
        stale_count, used, steps = _fill_in(v, count, used, steps, bits, weight, pool, nodes)
        if used < 0:
            return -1, width, entries, steps
        for i in range(count):
            a = stale[i]
            nodes.fill[a] -= weight[v] * (nodes.around[a] - weight[v] - nodes.around[v] + weight[a])
            nodes.around[a] -= weight[v]
            nodes.bits[a] -= bits[v]
            degree[a] -= 1
        degree[v] = -1
    return n, width, entries, steps
