"""Join-graphs that start from the dual graph: grouped clusters, and three ways to label their edges."""

from collections import defaultdict

import numpy as np
from numba import int64
from scipy import sparse
from scipy.sparse.csgraph import minimum_spanning_tree

from distbp.discrete.joingraph.construction.buckets import ArcLabelledGraph, take_group, widest_first
from distbp.discrete.model.factors import Factors, transpose
from distbp.errors import InputError
from partitioners._core.interruption import poll_before
from partitioners._core.jit import kernel
from partitioners._core.segments import distinct, lengths, owners, pointers, select, spans

# Of the clusters that share a variable, edges are sought among this many neighbours in the order.
_WINDOW = 32
_MOST_DUAL_EDGES = 50_000_000


def dual_graph(factors: Factors, ibound: int | None, labels: str) -> ArcLabelledGraph:
    """Return a join-graph with a cluster per factor, or with those merged up to `ibound` variables.

    `labels` is "full" for an edge between all clusters that overlap, "arc-minimal" for as few of those
    edges as keep it a join-graph, or "minimal" for labels shrunk until each variable's edges form a tree.
    """
    n, count = factors.variable_count, factors.factor_count
    alone = np.flatnonzero(np.bincount(factors.scopes, minlength=n) == 0)
    ptr = pointers(np.concatenate([factors.arities, np.ones_like(alone)]))
    scopes = np.concatenate([factors.scopes, alone])
    home = np.arange(len(ptr) - 1)
    if ibound is not None:
        ptr, scopes, home = _grouped(n, ptr, scopes, ibound)
    poll_before(len(scopes))
    order = np.argsort(scopes[ptr[:-1]], kind="stable")
    ptr, scopes = select(ptr, scopes, order)
    holder_ptr, holders = transpose(ptr, scopes, n)
    tails, heads = _overlapping(holder_ptr, holders, len(order) if labels == "full" else _WINDOW)
    tails, heads, label_ptr, variables = _labelled(n, ptr, scopes, tails, heads, labels)
    homes = np.argsort(order)[home[:count]], holders[holder_ptr[:-1]]
    return ArcLabelledGraph(ptr, scopes, tails, heads, label_ptr, variables, *homes)


def _grouped(n: int, ptr: np.ndarray, scopes: np.ndarray, ibound: int) -> tuple[np.ndarray, ...]:
    count = len(ptr) - 1
    room = 16 * len(scopes)
    merged = False
    while not merged:
        starts = ptr[:-1].copy()
        stops = ptr[1:].copy()
        leader = np.arange(count)
        pool = np.empty(room, np.int64)
        pool[: len(scopes)] = scopes
        merged = _merge(*transpose(ptr, scopes, n), ibound, starts, stops, pool, leader)
        room *= 4
    while (leader[leader] != leader).any():
        leader = leader[leader]
    kept, home = np.unique(leader, return_inverse=True)
    sizes = stops[kept] - starts[kept]
    return pointers(sizes), pool[spans(starts[kept], sizes)], home


@kernel
def _merge(
    holder_ptr: np.ndarray,
    holders: np.ndarray,
    ibound: int,
    starts: np.ndarray,
    stops: np.ndarray,
    pool: np.ndarray,
    leader: np.ndarray,
) -> bool:
    # Variable by variable, the clusters that hold it are packed into fewer. `leader` is a union-find forest.
    n, used = len(holder_ptr) - 1, len(holders)
    mark, seen = np.empty(n, np.int64), np.empty(len(leader), np.int64)
    members, waiting = np.empty(len(leader), np.int64), np.empty(len(leader), np.int64)
    mark[:], seen[:] = -1, -1
    for v in range(n):
        count, done = int64(0), int64(0)
        for h in range(holder_ptr[v], holder_ptr[v + 1]):
            c = holders[h]
            while leader[c] != c:
                leader[c] = leader[leader[c]]
                c = leader[c]
            if seen[c] != v:
                seen[c], members[count] = v, c
                count += 1
        widest_first(members, count, starts, stops, waiting)
        while done < count - 1:
            if used + n > len(pool):
                return False
            end, taken = take_group(waiting, done, count, starts, stops, pool, used, mark, ibound)
            for k in range(done, taken):
                leader[waiting[k]] = waiting[done]
            starts[waiting[done]], stops[waiting[done]], used, done = used, end, end, taken
    return True


def _overlapping(holder_ptr: np.ndarray, holders: np.ndarray, window: int) -> tuple[np.ndarray, np.ndarray]:
    positions = np.arange(len(holders))
    later = np.minimum(holder_ptr[1:][owners(holder_ptr)] - positions - 1, window)
    if later.sum() > _MOST_DUAL_EDGES and window > _WINDOW:
        raise InputError(f"the dual graph would have about {later.sum():.2g} edges; ask for minimal labels")
    count = len(holders) + 1
    return np.divmod(distinct(holders.repeat(later) * count + holders[spans(positions + 1, later)]), count)


def _labelled(
    n: int, ptr: np.ndarray, scopes: np.ndarray, tails: np.ndarray, heads: np.ndarray, labels: str
) -> tuple[np.ndarray, ...]:
    # An occurrence is a pair (cluster, variable). A label's variable joins two, so a spanning forest of them
    # is a tree for every variable. Widest overlaps go first, which keeps their labels whole.
    poll_before(len(tails))
    occurrences = owners(ptr) * n + scopes
    counts = lengths(ptr)[tails]
    edge = np.arange(len(tails)).repeat(counts)
    near = spans(ptr[tails], counts)
    wanted = heads[edge] * n + scopes[near]
    far = np.searchsorted(occurrences, wanted).clip(max=len(occurrences) - 1)
    shared = occurrences[far] == wanted
    edge, near, far = edge[shared], near[shared], far[shared]
    kept = np.ones(len(edge), bool)
    if labels != "full" and len(edge):
        poll_before(len(edge))
        by_width = np.argsort(-np.bincount(edge)[edge], kind="stable")
        weights = np.arange(1.0, len(edge) + 1)
        ends = near[by_width].astype(np.int32), far[by_width].astype(np.int32)
        forest = minimum_spanning_tree(sparse.csr_array((weights, ends), (len(occurrences),) * 2))
        kept[:] = False
        kept[by_width[forest.data.astype(np.int64) - 1]] = True
        if labels == "arc-minimal":
            whole = np.isin(edge, edge[kept])
            kept = np.isin(edge, _needed(edge[whole], near[whole], far[whole]))
    chosen, sizes = np.unique(edge[kept], return_counts=True)
    return tails[chosen], heads[chosen], pointers(sizes), scopes[near[kept]]


def _needed(edge: np.ndarray, near: np.ndarray, far: np.ndarray) -> list[int]:
    # Narrowest first, an edge goes if each pair of occurrences that it joins is also joined some other way.
    import networkx as nx

    pairs = defaultdict(list)
    for e, a, b in zip(edge.tolist(), near.tolist(), far.tolist(), strict=True):
        pairs[e].append((a, b))
    occurrences = nx.Graph(pair for joined in pairs.values() for pair in joined)
    needed = []
    for e in sorted(pairs, key=lambda e: len(pairs[e])):
        occurrences.remove_edges_from(pairs[e])
        if not all(nx.has_path(occurrences, a, b) for a, b in pairs[e]):
            occurrences.add_edges_from(pairs[e])
            needed.append(e)
    return needed
