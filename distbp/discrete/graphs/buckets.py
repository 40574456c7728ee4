"""The partition-based construction: mini-bucket elimination on scopes alone."""

import numpy as np
from numba import int64

from distbp.discrete.factors import Factors, lengths, spans
from distbp.discrete.graphs.clusters import ClusterGraph
from distbp.discrete.graphs.packing import take_group, widest_first
from distbp.discrete.model import pointers
from distbp.discrete.pacing import poll_before
from partitioners._core.jit import kernel


def mini_buckets(factors: Factors, ibound: int, *, chained: bool = True) -> ClusterGraph:
    """Return the join-graph of eliminating variables 0, 1, ... with at most `ibound` in a mini-bucket.

    Each mini-bucket is joined to the one that receives its message and, if `chained`, to the next of its
    bucket. When no bucket splits, this is the bucket tree.
    """
    n, count = factors.variable_count, factors.factor_count
    scope_ptr, scopes, into = eliminate_scopes(n, factors.scope_ptr, factors.scopes, ibound)
    poll_before(len(scopes))
    sizes, bucket = lengths(scope_ptr), scopes[scope_ptr[:-1]]
    senders = np.flatnonzero(sizes > 1)
    # A chain edge carries the bucket's variable alone: a longer label would count evidence twice.
    links = np.flatnonzero(bucket[1:] == bucket[:-1]) if chained else senders[:0]
    label_sizes = np.concatenate([sizes[senders] - 1, np.ones_like(links)])
    label_starts = np.concatenate([scope_ptr[senders] + 1, scope_ptr[links]])
    return ClusterGraph(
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
    count, used = len(ptr) - 1, len(scopes)
    starts, stops, into = (np.empty(count + used + n, np.int64) for _ in range(3))
    starts[:count], stops[:count] = ptr[:-1], ptr[1:]
    room, made = 16 * (used + n), -1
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
