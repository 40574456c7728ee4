"""Join-graphs as flat arrays, and their constructions from the factor graph and from mini-buckets.

Mini-buckets are from Dechter and Rish, "Mini-buckets: a general scheme for bounded inference" (2003).
"""

from typing import NamedTuple

import numpy as np
from numba import int64

from distbp.discrete.model.factors import Factors
from partitioners._core.interruption import poll_before
from partitioners._core.jit import kernel
from partitioners._core.segments import lengths, owners, pointers, select, spans


class ArcLabelledGraph(NamedTuple):
    """Clusters in their order of propagation, and labelled edges. Every list of variables ascends.

    Attributes
    ----------
    scope_ptr, scopes : ndarray
        The variables of each cluster.
    tails, heads : ndarray
        The earlier and the later cluster of each edge.
    label_ptr, labels : ndarray
        The variables of each edge.
    factor_home, variable_home : ndarray
        The cluster that holds each factor, and the one that each variable's marginal is read from.
    """

    scope_ptr: np.ndarray
    scopes: np.ndarray
    tails: np.ndarray
    heads: np.ndarray
    label_ptr: np.ndarray
    labels: np.ndarray
    factor_home: np.ndarray
    variable_home: np.ndarray

    @property
    def cluster_count(self) -> int:
        return len(self.scope_ptr) - 1


def factor_graph(factors: Factors) -> ArcLabelledGraph:
    """Return the dual graph with one-variable labels, each variable's edges meeting in its own cluster.

    A variable's cluster holds its one-variable factors, and is followed by the factors that it leads.
    """
    n, leader = factors.variable_count, factors.scopes[factors.scope_ptr[:-1]]
    wide = np.flatnonzero(factors.arities > 1)
    wide_ptr, members = select(factors.scope_ptr, factors.scopes, wide)
    order = np.argsort(np.concatenate([np.arange(n), leader[wide]]), kind="stable")
    place = np.empty_like(order)
    place[order] = np.arange(len(order))
    unordered = pointers(np.concatenate([np.ones(n, np.int64), lengths(wide_ptr)]))
    home = place[leader]
    home[wide] = place[n:]
    ends = place[members], place[n + owners(wide_ptr)]
    return ArcLabelledGraph(
        *select(unordered, np.concatenate([np.arange(n), members]), order),
        np.minimum(*ends),
        np.maximum(*ends),
        np.arange(len(members) + 1),
        members,
        home,
        place[:n],
    )


def mini_buckets(factors: Factors, ibound: int, *, chained: bool = True) -> ArcLabelledGraph:
    """Return the join-graph of eliminating variables 0, 1, ... with at most `ibound` in a mini-bucket.

    Each mini-bucket is joined to the one that receives its message and, if `chained`, to the next of its
    bucket. When no bucket splits, this is the bucket tree.
    """
    n, count = factors.variable_count, factors.factor_count
    scope_ptr, scopes, into = eliminate_scopes(n, factors.scope_ptr, factors.scopes, ibound)
    poll_before(len(scopes))
    sizes = lengths(scope_ptr)
    bucket = scopes[scope_ptr[:-1]]
    senders = np.flatnonzero(sizes > 1)
    # A chain edge carries the bucket's variable alone: a longer label would count evidence twice.
    links = np.flatnonzero(bucket[1:] == bucket[:-1]) if chained else senders[:0]
    label_sizes = np.concatenate([sizes[senders] - 1, np.ones_like(links)])
    label_starts = np.concatenate([scope_ptr[senders] + 1, scope_ptr[links]])
    return ArcLabelledGraph(
        scope_ptr,
        scopes,
        np.concatenate([senders, links]),
        np.concatenate([into[count + senders], links + 1]),
        pointers(label_sizes),
        scopes[spans(label_starts, label_sizes)],
        into[:count].copy(),
        np.searchsorted(bucket, np.arange(n)),
    )


def eliminate_scopes(n: int, ptr: np.ndarray, scopes: np.ndarray, ibound: int) -> tuple[np.ndarray, ...]:
    """Return the mini-buckets' pointers and variables, and the one that each scope or message joins."""
    count = len(ptr) - 1
    used = len(scopes)
    starts, stops, into = (np.empty(count + used + n, np.int64) for _ in range(3))
    starts[:count], stops[:count] = ptr[:-1], ptr[1:]
    room = 16 * (used + n)
    made = -1
    while made < 0:
        poll_before(used)
        pool = np.empty(room, np.int64)
        pool[:used] = scopes
        lists = *np.full((2, n), -1), *np.empty((3, len(into)), np.int64)
        made = _eliminate_scopes(count, ibound, starts, stops, pool, used, into, *lists)
        room *= 4
    return np.concatenate([[used], stops[count:made]]) - used, pool[used : stops[made - 1]].copy(), into


@kernel(allocates=False)
def _eliminate_scopes(
    factors: int,
    ibound: int,
    starts: np.ndarray,
    stops: np.ndarray,
    pool: np.ndarray,
    used: int,
    into: np.ndarray,
    first: np.ndarray,
    mark: np.ndarray,
    following: np.ndarray,
    members: np.ndarray,
    waiting: np.ndarray,
) -> int:
    # Scope f is that of factor f, or of the message of cluster f - factors: the cluster's less its first
    # variable. A bucket is a linked list of scopes. Returns their number, or -1 if the pool is too small.
    n = len(first)
    for f in range(factors - 1, -1, -1):
        lead = starts[f]
        for k in range(starts[f], stops[f]):
            lead = k if pool[k] < pool[lead] else lead
        following[f], first[pool[lead]] = first[pool[lead]], f
    made = factors
    for v in range(n):
        count, f, done = int64(0), first[v], int64(0)
        while f >= 0:
            members[count], f = f, following[f]
            count += 1
        widest_first(members, count, starts, stops, waiting)
        while True:
            if used + n > len(pool):
                return -1
            pool[used] = v
            end, taken = take_group(waiting, done, count, starts, stops, pool, used, mark, ibound)
            for k in range(done, taken):
                into[waiting[k]] = made - factors
            starts[made], stops[made] = used + 1, max(end, used + 1)
            if end > used + 1:
                following[made], first[pool[used + 1]] = first[pool[used + 1]], made
            used, made, done = stops[made], made + 1, taken
            if done == count:
                break
    return made


# In the first-fit packing of scopes into groups, scope s is the variables pool[starts[s]:stops[s]].
# A group stops looking for members after this many misfits, which keeps a huge bucket linear.
_MOST_MISFITS = 256


@kernel(allocates=False, internal=True)
def widest_first(
    members: np.ndarray, count: int, starts: np.ndarray, stops: np.ndarray, waiting: np.ndarray
) -> None:
    """Copy the scopes members[:count] to `waiting`, by falling size."""
    done, width = 0, 1 << 62
    while done < count:
        narrower = 0
        for k in range(count):
            size = stops[members[k]] - starts[members[k]]
            if size == width:
                waiting[done] = members[k]
                done += 1
            elif size < width:
                narrower = max(narrower, size)
        width = narrower


@kernel(allocates=False, internal=True)
def take_group(
    waiting: np.ndarray,
    first: int,
    count: int,
    starts: np.ndarray,
    stops: np.ndarray,
    pool: np.ndarray,
    base: int,
    mark: np.ndarray,
    limit: int,
) -> tuple[int, int]:
    """Group waiting[first] with the later scopes that fit, and move them up behind it.

    Their union is written, ascending, to pool[base:end], where `base` must differ from every `mark`; at most
    len(mark) entries are needed. Returns `end`, and where the scopes that still wait begin.
    """
    end, taken = base, first
    for k in range(first, count):
        scope, fresh = waiting[k], 0
        for j in range(starts[scope], stops[scope]):
            fresh += mark[pool[j]] != base
        if fresh and end > base and end - base + fresh > limit:
            if k - taken > _MOST_MISFITS:
                break
            continue
        for j in range(starts[scope], stops[scope]):
            v = pool[j]
            if mark[v] != base:
                mark[v], at = base, end
                while at > base and pool[at - 1] > v:
                    pool[at] = pool[at - 1]
                    at -= 1
                pool[at] = v
                end += 1
        for j in range(k, taken, -1):
            waiting[j] = waiting[j - 1]
        waiting[taken] = scope
        taken += 1
    return end, taken
