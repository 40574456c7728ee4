"""Mini-clustering on scopes alone: which groups of tables each message of the bucket tree is made of.

See Mateescu, Dechter and Kask, "Tree approximation for belief updating" (2002).
"""

import numpy as np
from numba import int64

from distbp.discrete.joingraph.construction.buckets import take_group, widest_first
from distbp.discrete.joingraph.tables.layout import DOWN, INPUT, QUERY, SUM, UP, ClusterGraph
from distbp.discrete.model.factors import Factors, positions
from partitioners._core.interruption import LONG_ITEMS, haltable
from partitioners._core.jit import kernel
from partitioners._core.segments import select

# What the kernel and the compiled contraction plan hold for each unit of room.
_BYTES_PER_ROOM = 160


def mini_clusters(
    factors: Factors, query_ptr: np.ndarray, queries: np.ndarray, ibound: int, memory: float
) -> tuple[ClusterGraph, float] | None:
    """Build MC(i): groups that run once each, in order. Returns None if the graph alone exceeds `memory`.

    Tables begin with the factors, then the queries, each of which must lie within a factor or be a single
    variable. The number returned turns the inward pass's sums into means, in every group of a bucket but
    the first, and is to be added to log Z.
    """
    n = factors.variable_count
    given = np.concatenate([factors.scope_ptr, factors.scope_ptr[-1] + query_ptr[1:]])
    leaders = factors.scopes[factors.scope_ptr[:-1]]
    buckets = positions(leaders, n)
    room = 32 * int(given[-1] + n)
    while True:
        ptr, pool = np.empty(room, np.int64), np.empty(room, np.int64)
        ends = np.empty((3, room), np.int64)
        splits = np.full(n, -1)
        ptr[: len(given)] = given
        pool[: given[-1]] = np.concatenate([factors.scopes, queries])
        arguments = *buckets, len(given) - 1, ibound, ptr, pool, ends, splits
        tables, used = haltable(_build, *arguments, long=room > 10 * LONG_ITEMS)
        if used >= 0:
            break
        room *= 4
        if room * _BYTES_PER_ROOM / 4 > memory:
            return None
    groups, cluster = np.unique(ends[0, :used], return_inverse=True)
    ptr, pool = ptr[: tables + 1].copy(), pool[: ptr[tables]].copy()
    table, kind = ends[1, :used].copy(), ends[2, :used].copy()
    operators = np.full(n, SUM)
    graph = ClusterGraph(
        factors.cardinalities, *select(ptr, pool, groups), ptr, pool, cluster, table, kind, operators
    )
    return graph, -float(splits @ np.log(factors.cardinalities))


@kernel(inline=True, allocates=False, internal=True)
def _append(target: np.ndarray, count: int, source: np.ndarray, start: int, stop: int) -> int:
    for k in range(start, stop):
        target[count + k - start] = source[k]
    return count + stop - start


@kernel(inline=True, allocates=False, internal=True)
def _connect(ends: np.ndarray, used: int, group: int, table: int, kind: int) -> int:
    ends[0, used], ends[1, used], ends[2, used] = group, table, kind
    return used + 1


@kernel
def _build(
    halt: np.ndarray,
    bucket_ptr: np.ndarray,
    bucket: np.ndarray,
    made: int,
    ibound: int,
    ptr: np.ndarray,
    pool: np.ndarray,
    ends: np.ndarray,
    splits: np.ndarray,
) -> tuple[int, int]:
    # Groups and tables share one list of scopes. A message is a list of tables, sent[sent_ptr[m]:...]:
    # message v goes up from bucket v, message 2n - 1 - v comes down to it, and the rest answer queries.
    # Tables over variables that the receiver keeps pass as they are; the others are grouped and summed.
    # A table with no such variable only fills up a group: one that it began would send a constant.
    n, room, queries = len(splits), len(pool), made - len(bucket)
    sent, sent_ptr = np.empty(room, np.int64), np.empty(2 * n + queries + 1, np.int64)
    offered, members, waiting = np.empty(room, np.int64), np.empty(room, np.int64), np.empty(room, np.int64)
    parent, child, sibling = np.empty(n, np.int64), np.empty(n, np.int64), np.empty(n, np.int64)
    keep, mark, stops = np.empty(n, np.int64), np.empty(n, np.int64), ptr[1:]
    child[:], keep[:], mark[:], sent_ptr[0] = -1, -1, -1, 0
    used = listed = 0
    for m in range(2 * n + queries):
        if halt[0]:
            break
        inward, query, to = m < n, len(bucket) + m - 2 * n, 2 * n - 1 - m
        v = m if inward else parent[to] if to >= 0 else pool[ptr[query]]
        count = total = done = fillers = int64(0)
        if v < n:
            total = _append(offered, total, bucket, bucket_ptr[v], bucket_ptr[v + 1])
            c = child[v]
            while c >= 0:
                if c != to:
                    total = _append(offered, total, sent, sent_ptr[c], sent_ptr[c + 1])
                c = sibling[c]
            if not inward:
                total = _append(offered, total, sent, sent_ptr[2 * n - 1 - v], sent_ptr[2 * n - v])
        if 2 * (max(made, used, listed) + 4 * total + 4) > room:
            return 0, -1
        if to < 0:
            for j in range(ptr[query], stops[query]):
                keep[pool[j]] = m
        elif not inward:
            for k in range(sent_ptr[to], sent_ptr[to + 1]):
                for j in range(ptr[sent[k]], stops[sent[k]]):
                    keep[pool[j]] = m
        for k in range(total):
            kept = 0
            for j in range(ptr[offered[k]], stops[offered[k]]):
                kept += pool[j] != v if inward else keep[pool[j]] == m
            if kept == stops[offered[k]] - ptr[offered[k]]:
                listed = _append(sent, listed, offered, k, k + 1)
            elif kept or inward:
                count = _append(members, count, offered, k, k + 1)
            else:
                fillers = _append(offered, fillers, offered, k, k + 1)
        widest_first(members, count, ptr, stops, waiting)
        widest_first(offered, fillers, ptr, stops, waiting[count:])
        count += fillers
        while done < count or (inward and splits[v] < 0):
            base = ptr[made]
            if base + 3 * n > room:
                return 0, -1
            stop, taken = take_group(waiting, done, count, ptr, stops, pool, base, mark, ibound)
            if count == 0:
                pool[base], stop = v, base + 1
            stops[made], stops[made + 1] = stop, stop
            for j in range(base, stop):
                if pool[j] != v if inward else keep[pool[j]] == m:
                    stops[made + 1] = _append(pool, stops[made + 1], pool, j, j + 1)
            if stops[made + 1] > stop:
                sent[listed] = made + 1
                listed += 1
            elif not inward:
                # Only fillers are left. The marks of their union must not meet the next group.
                for j in range(base, stop):
                    mark[pool[j]] = -1
                break
            for k in range(done, taken):
                used = _connect(ends, used, made, waiting[k], INPUT)
            used = _connect(ends, used, made, made + 1, UP if inward else DOWN)
            splits[v] += inward
            made, done = made + 2, taken
        if inward:
            parent[v] = n
            for k in range(sent_ptr[m], listed):
                parent[v] = min(parent[v], pool[ptr[sent[k]]])
            if parent[v] < n:
                sibling[v], child[parent[v]] = child[parent[v]], v
        elif to < 0:
            for k in range(sent_ptr[m], listed):
                used = _connect(ends, used, made, sent[k], INPUT)
            used, listed = _connect(ends, used, made, query, QUERY), sent_ptr[m]
            if ptr[made] + n > room:
                return 0, -1
            stops[made] = _append(pool, ptr[made], pool, ptr[query], stops[query])
            made += 1
        sent_ptr[m + 1] = listed
    return made, used
