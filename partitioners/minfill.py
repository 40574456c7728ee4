"""Greedy elimination by least fill, for graphs whose nodes are variables with several states."""

from typing import NamedTuple

import numpy as np

from partitioners.heap import sift
from partitioners.jit import kernel


class Rule(NamedTuple):
    """Scores a node: noise * (weighted fill + by_size * bits) + bias, where 2**bits is its table's size.

    The bias is waived while bits <= `free_bits`, so that cheap nodes go first wherever they lie.
    """

    weight: np.ndarray
    noise: np.ndarray
    bias: np.ndarray
    by_size: float
    free_bits: float


class Elimination(NamedTuple):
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


def eliminate(
    indptr: np.ndarray, indices: np.ndarray, bits: np.ndarray, rule: Rule, widest: int, most_entries: float
) -> tuple[Elimination, int]:
    """Eliminate the node of least score until none is left or a limit is met; also return the steps taken.

    The graph is symmetric, without a diagonal, in int64; `bits` is log2 of each node's number of states.
    """
    room = 8 * len(indices) + 64 * len(bits) + 64
    while True:
        order, degree = np.empty((2, len(bits)), np.int64)
        pool = np.empty(room, np.int32)
        done, width, entries, steps = _eliminate(
            indptr, indices, bits, *rule, widest, float(most_entries), pool, order, degree
        )
        if done >= 0:
            break
        room *= 4
    if done < len(order):
        rest = np.flatnonzero(degree >= 0)
        order[done:] = rest[np.argsort(degree[rest], kind="stable")]
    return Elimination(order, width, entries, done), steps


@kernel
def _first_fill(indptr: np.ndarray, indices: np.ndarray, weight: np.ndarray, fill: np.ndarray) -> int:
    # fill_v = sum of w_a w_b over pairs of neighbours, less those that close a triangle. Each edge is
    # scanned from its end of lower degree, so a hub costs no more than its edges.
    n = len(weight)
    mark = np.empty(n, np.int64)
    for v in range(n):
        mark[v], fill[v], seen = -1, 0, 0
        for k in range(indptr[v], indptr[v + 1]):
            fill[v] += seen * weight[indices[k]]
            seen += weight[indices[k]]
    steps = 0
    for a in range(n):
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


@kernel
def _eliminate(
    indptr: np.ndarray,
    indices: np.ndarray,
    bits: np.ndarray,
    weight: np.ndarray,
    noise: np.ndarray,
    bias: np.ndarray,
    by_size: float,
    free_bits: float,
    widest: int,
    most_entries: float,
    pool: np.ndarray,
    order: np.ndarray,
    degree: np.ndarray,
) -> tuple[int, int, float, int]:
    # Fill counts are kept up to date edge by edge. A node's neighbours are pool[start:stop], with room up
    # to `limit`; eliminated ones (degree -1) are dropped whenever the list is next marked.
    n = len(bits)
    fill, around, start = np.empty(n, np.int64), np.empty(n, np.int64), np.empty(n, np.int64)
    stop, limit, mark = np.empty(n, np.int64), np.empty(n, np.int64), np.empty(n, np.int64)
    heap, place, members = np.empty(n, np.int64), np.empty(n, np.int64), np.empty(n, np.int64)
    stale, stale_at = np.empty(n + 1, np.int64), np.empty(n, np.int64)
    key, table_bits = np.empty(n, np.float64), np.empty(n, np.float64)
    steps = _first_fill(indptr, indices, weight, fill)
    used = 0
    for v in range(n):
        degree[v] = indptr[v + 1] - indptr[v]
        start[v], stop[v], limit[v] = used, used + degree[v], used + 2 * degree[v] + 4
        around[v], table_bits[v] = 0, bits[v]
        for k in range(degree[v]):
            a = indices[indptr[v] + k]
            pool[used + k] = a
            around[v] += weight[a]
            table_bits[v] += bits[a]
        used = limit[v]
        heap[v], place[v], stale[v], stale_at[v], mark[v], key[v] = v, v, v, -1, -1, np.inf
    stale_count, stamp, width, entries = n, 0, 0, 0.0
    for done in range(n):
        for k in range(stale_count):
            a = stale[k]
            key[a] = noise[a] * (fill[a] + by_size * table_bits[a])
            if table_bits[a] > free_bits:
                key[a] += bias[a]
            sift(heap, place, key, n - done, a)
        steps += 16 * stale_count
        v = heap[0]
        width = max(width, degree[v])
        entries += 2.0 ** table_bits[v]
        if width > widest or entries > most_entries:
            return done, width, entries, steps
        order[done], stale_at[v], stale_count, count = v, done, 0, 0
        last = heap[n - done - 1]
        place[last] = 0
        sift(heap, place, key, n - done - 1, last)
        for k in range(start[v], stop[v]):
            a = pool[k]
            if degree[a] >= 0:
                members[count], stale[count], stale_at[a] = a, a, done
                # The busiest member stays last, because the last one's list is never marked.
                if count and degree[members[count - 1]] > degree[a]:
                    members[count - 1], members[count] = a, members[count - 1]
                count += 1
        stale_count = count
        for i in range(count - 1):
            if fill[v] == 0:
                break
            a, kept = members[i], start[members[i]]
            stamp += 1
            for k in range(start[a], stop[a]):
                if degree[pool[k]] >= 0:
                    pool[kept], mark[pool[k]] = pool[k], stamp
                    kept += 1
            steps += stop[a] - start[a] + count - i
            stop[a] = kept
            for j in range(i + 1, count):
                b = members[j]
                if mark[b] == stamp:
                    continue
                shared, pair = 0, weight[a] * weight[b]
                steps += stop[b] - start[b] + 8
                for k in range(start[b], stop[b]):
                    c = np.uint32(pool[k])
                    common = np.int64(mark[c] == stamp)
                    shared += common * weight[c]
                    fill[c] -= common * pair
                    if common & (stale_at[c] != done):
                        stale[stale_count], stale_at[c] = c, done
                        stale_count += 1
                mark[b] = stamp
                for end in range(2):
                    x, y = (a, b) if end else (b, a)
                    if stop[x] == limit[x]:
                        if used + 2 * degree[x] + 4 > len(pool):
                            return -1, width, entries, steps
                        kept = used
                        for k in range(start[x], stop[x]):
                            pool[kept] = pool[k]
                            kept += degree[pool[k]] >= 0
                        start[x], stop[x], limit[x] = used, kept, used + 2 * degree[x] + 4
                        used = limit[x]
                    pool[stop[x]] = y
                    stop[x] += 1
                    fill[x] += weight[y] * (around[x] - shared)
                    around[x] += weight[y]
                    table_bits[x] += bits[y]
                    degree[x] += 1
        for i in range(count):
            a = members[i]
            fill[a] -= weight[v] * (around[a] - weight[v] - around[v] + weight[a])
            around[a] -= weight[v]
            table_bits[a] -= bits[v]
            degree[a] -= 1
        degree[v] = -1
    return n, width, entries, steps


@kernel
def levels(indptr: np.ndarray, indices: np.ndarray, seed: int) -> np.ndarray:
    """Return each node's distance from a far end of its component; `seed` is where the search begins."""
    n = len(indptr) - 1
    level, queue, visits = np.empty(n, np.float64), np.empty(n, np.int64), np.empty(n, np.int64)
    for v in range(n):
        visits[v] = 0
    for first in range(n):
        root = (first + seed) % n
        while visits[root] < 2:
            visits[root] += 1
            queue[0], level[root], head, tail = root, 0.0, 0, 1
            while head < tail:
                v = queue[head]
                head += 1
                for k in range(indptr[v], indptr[v + 1]):
                    if visits[indices[k]] < visits[v]:
                        queue[tail], level[indices[k]], visits[indices[k]] = (
                            indices[k],
                            level[v] + 1,
                            visits[v],
                        )
                        tail += 1
            root = queue[tail - 1]
    return level
