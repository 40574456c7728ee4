"""Approximate minimum degree orders for sparse Cholesky factorisation.

An eliminated node becomes an *element*, which stands for the clique of the *variables* next to it, so the
graph never grows. Variables with equal neighbourhoods merge.

Amestoy, Davis and Duff, "An approximate minimum degree ordering algorithm", 1996.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from partitioners._core.interruption import haltable
from partitioners._core.jit import kernel
from partitioners._core.pointers import at, record
from partitioners._core.segments import read_only

LAST = np.iinfo(np.int16).max - 1
"""The stage of nodes that form one final cluster, and are hidden from the ordering."""
KEPT = LAST + 1
"""The stage of nodes that count as neighbours but are never eliminated."""

# A node's list is pool[start:start + length]: `elements` elements, then variables. `weight` is the number of
# nodes that a variable stands for: negative while it borders the pivot, and 0 once it is gone. An element's
# `degree` is its border's weight, and its `mark` is 0 once it is absorbed. A record fills half a cache line.
_FIELDS = ("start", "length", "elements", "weight", "degree", "mark", "next", "previous")
_NODE = np.dtype([(name, np.uint32 if name == "start" else np.int32) for name in _FIELDS], align=True)
_MARK_LIMIT = 2**31 - 1
# Reading one list entry takes about as long as this many operations of a dense factorisation.
_WORK_PER_STEP = 50.0
# A graph with fewer entries is ordered within a fraction of a second, whatever its fill.
_LONG_FROM = 200_000


class AssemblyTree(NamedTuple):
    """Clusters of nodes in an order of elimination. Each passes what it leaves behind to a later one."""

    cluster: np.ndarray
    """The cluster of each node. The last cluster holds the kept nodes, if any, and is the only root."""
    parent: np.ndarray
    pivots: np.ndarray
    """How many nodes each cluster eliminates."""
    border: np.ndarray
    """How many later nodes each cluster is joined to, those of stage `LAST` aside."""
    work: float
    """The floating-point operations of a Cholesky factorisation, were `border` the whole border."""
    hidden: int
    """How many nodes had stage `LAST`."""


def minimum_degree(
    indptr: np.ndarray, indices: np.ndarray, stages: np.ndarray, work_limit: float = math.inf
) -> AssemblyTree | None:
    """Order a symmetric graph, given as uint32 CSR arrays, eliminating lower `stages` (int16) first.

    Returns None as soon as ordering and factorising are certain to take more than `work_limit` operations.
    """
    size = len(stages)
    nodes = np.empty(size, _NODE)
    pools = np.empty((2, len(indices) + len(indices) // 2 + size), np.int32)
    parent, pivots, border, cluster, *scratch = np.empty((7, size + 2), np.int32)
    _load(read_only(indptr), read_only(indices), stages, nodes, pools)
    queue = np.argsort(stages, kind="stable")
    arguments = nodes, pools, stages, queue, float(work_limit), cluster, pivots, border, *scratch
    count, work = haltable(_eliminate, *arguments, long=len(indices) > _LONG_FROM)
    if count < 0:
        return None
    _link_clusters(nodes, stages, count, scratch[0], cluster, parent, pivots, border)
    hidden, end = int(pivots[count]), count + 2
    return AssemblyTree(
        cluster[:size], parent[:end], pivots[:end], border[:end], work + hidden**3 / 3, hidden
    )


@kernel
def _load(indptr: Any, indices: Any, stages: Any, node_array: Any, pools: Any) -> None:
    # Consecutive nodes with the same row, such as the unknowns of one point of a mesh, start as one variable.
    nodes, pool = at(node_array, 0), at(pools, 0)
    first, twins = 0, False
    for i in range(len(stages)):
        node, length = record(nodes, i), np.int64(indptr[i + 1]) - indptr[i]
        node.elements, node.weight, node.mark = 0, stages[i] != LAST, 1
        same = first < i and stages[first] == stages[i] < LAST and length == indptr[first + 1] - indptr[first]
        k, linked = 0, False
        while same and k < length:
            same = indices[indptr[i] + k] == indices[indptr[first] + k]
            linked |= indices[indptr[i] + k] == i
            k += 1
        if same and linked:
            record(nodes, first).weight += 1
            node.weight, twins = 0, True
            _absorb(node, first)
        else:
            first = i
    filled = 0
    for i in range(len(stages)):
        node = record(nodes, i)
        node.start, degree = filled, 0
        if node.weight:
            for k in range(indptr[i], indptr[i + 1]):
                j = pool[filled] = indices[k]
                weight = (j != i) * (record(nodes, j).weight if twins else stages[j] != LAST)
                filled += weight > 0
                degree += weight
        node.length, node.degree = filled - node.start, degree


@kernel(inline=True, internal=True)
def _enqueue(nodes: Any, heads: Any, i: int) -> None:
    node = record(nodes, i)
    node.next, node.previous = heads[node.degree], -1
    if node.next >= 0:
        record(nodes, node.next).previous = i
    heads[node.degree] = i


@kernel(inline=True, internal=True)
def _dequeue(nodes: Any, heads: Any, i: int) -> None:
    node = record(nodes, i)
    if node.next >= 0:
        record(nodes, node.next).previous = node.previous
    if node.previous >= 0:
        record(nodes, node.previous).next = node.next
    else:
        heads[node.degree] = node.next


@kernel(inline=True, internal=True)
def _absorb(node: Any, into: int) -> None:
    node.mark, node.length, node.next = 0, 0, into


@kernel(internal=True)
def _compact(nodes: Any, size: int, pool: Any, spare: Any) -> int:
    filled = 0
    for i in range(size):
        node = record(nodes, i)
        for k in range(node.length):
            spare[filled + k] = pool[node.start + k]
        node.start = filled
        filled += node.length
    return filled


@kernel(inline=True, internal=True)
def _gather(nodes: Any, pool: Any, heads: Any, stages: Any, p: int, clique: Any) -> tuple[int, int]:
    # L_p = (A_p + the union of L_e over the elements e of p) - p. Those elements are absorbed.
    pivot = record(nodes, p)
    count = weight = 0
    for source in range(pivot.elements + 1):
        start, length = pivot.start + pivot.elements, pivot.length - pivot.elements
        if source < pivot.elements:
            element = record(nodes, pool[pivot.start + source])
            start, length = np.int64(element.start), np.int64(element.length)
            _absorb(element, p)
        for k in range(start, start + length):
            i = pool[k]
            node = record(nodes, i)
            if node.weight > 0:
                weight += node.weight
                node.weight = -node.weight
                clique[count] = i
                count += 1
                if stages[i] == stages[p]:
                    _dequeue(nodes, heads, i)
    return count, weight


@kernel(inline=True, internal=True)
def _measure_elements(nodes: Any, pool: Any, clique: Any, count: int, mark: int) -> int:
    # mark_e - mark = |L_e - L_p| for every element e that meets L_p.
    steps = 0
    for c in range(count):
        node = record(nodes, clique[c])
        steps += node.length
        for k in range(node.elements):
            element = record(nodes, pool[node.start + k])
            if element.mark >= mark:
                element.mark += node.weight
            elif element.mark:
                element.mark = mark + element.degree + node.weight
    return steps


@kernel(inline=True, internal=True)
def _prune(nodes: Any, pool: Any, node: Any, p: int, mark: int) -> tuple[int, int]:
    # Drop from the list what p now covers, and add p. Return |A_i - L_p| + sum_e |L_e - L_p| and a hash.
    entries = at(pool, node.start)
    filled = degree = total = 0
    for k in range(node.elements):
        e = entries[k]
        element = record(nodes, e)
        if element.mark > mark:
            degree += element.mark - mark
            entries[filled] = e
            filled += 1
            total += e
        elif element.mark:
            _absorb(element, p)
    elements = filled
    for k in range(node.elements, node.length):
        j = entries[k]
        weight = record(nodes, j).weight
        if weight > 0:
            degree += weight
            entries[filled] = j
            filled += 1
            total += j
    entries[filled] = entries[elements]
    entries[elements] = entries[0]
    entries[0] = p
    node.elements, node.length = elements + 1, filled + 1
    return degree, total


@kernel(inline=True, internal=True)
def _merge_twins(nodes: Any, pool: Any, stages: Any, first: int, mark: int) -> int:
    # Variables with the same list are eliminated together. `first` starts a chain of equal hashes.
    i = first
    while i >= 0 and record(nodes, i).next >= 0:
        node = record(nodes, i)
        for k in range(1, node.length):
            record(nodes, pool[node.start + k]).mark = mark
        before, j = node, node.next
        while j >= 0:
            other = record(nodes, j)
            following = other.next
            same = other.length == node.length and other.elements == node.elements and stages[j] == stages[i]
            k = 1
            while same and k < other.length:
                same = record(nodes, pool[other.start + k]).mark == mark
                k += 1
            if same:
                node.weight += other.weight
                other.weight, before.next = 0, following
                _absorb(other, i)
            else:
                before = other
            j = following
        mark += 1
        i = node.next
    return mark


@kernel(inline=True, internal=True)
def _prune_clique(
    nodes: Any, pool: Any, stages: Any, buckets: Any, size: int, p: int, clique: Any, length: int, mark: int
) -> int:
    # A variable with no neighbour outside L_p goes with p; return their weight. The others are chained by
    # hash, in a table about the size of the clique, which stays in the cache.
    slots, swallowed = 1, 0
    while slots < 4 * length and 2 * slots <= size:
        slots *= 2
    for c in range(length):
        i = clique[c]
        node = record(nodes, i)
        outside, total = _prune(nodes, pool, node, p, mark)
        if outside == 0 and stages[i] == stages[p]:
            swallowed -= node.weight
            node.weight = 0
            _absorb(node, p)
        else:
            node.degree = min(node.degree, outside)
            node.previous = (total * 40503 >> 7) & (slots - 1)
            node.next, buckets[node.previous] = buckets[node.previous], i
    return swallowed


@kernel(inline=True, internal=True)
def _release(nodes: Any, heads: Any, stages: Any, p: int, clique: Any, length: int, left: int) -> int:
    # The surviving variables become p's list, and queue again with their new degrees. Return the least.
    pivot, least = record(nodes, p), left
    for c in range(length):
        i = clique[c]
        node = record(nodes, i)
        if node.weight:
            node.weight = -node.weight
            node.degree = min(node.degree + pivot.degree, left) - node.weight
            clique[pivot.length] = i
            pivot.length += 1
            if stages[i] == stages[p]:
                _enqueue(nodes, heads, i)
                least = min(least, node.degree)
    return least


@kernel
def _eliminate(
    halt: Any,
    node_array: Any,
    pools: Any,
    stage_array: Any,
    queue: Any,
    work_limit: float,
    cluster: Any,
    pivots: Any,
    border: Any,
    pivot_of: Any,
    head_array: Any,
    bucket_array: Any,
) -> tuple[int, float]:
    if halt[0]:
        return -1, 0.0
    size, room = len(stage_array), pools.shape[1]
    nodes, stages, pool, spare = at(node_array, 0), at(stage_array, 0), at(pools, 0), at(pools, room)
    heads, buckets = at(head_array, 0), at(bucket_array, 0)
    filled = left = 0
    for i in range(size):
        heads[i] = buckets[i] = cluster[i] = -1
        filled += record(nodes, i).length
        left += record(nodes, i).weight
    count = queued = waiting = least = widest = steps = 0
    mark = 2
    work = 0.0
    while waiting or (queued < size and stages[queue[queued]] < LAST):
        if not waiting:
            stage, least = stages[queue[queued]], 0
            while queued < size and stages[queue[queued]] == stage:
                if record(nodes, queue[queued]).weight:
                    waiting += record(nodes, queue[queued]).weight
                    _enqueue(nodes, heads, queue[queued])
                queued += 1
        while heads[least] < 0:
            least += 1
        p: Any = np.int64(heads[least])
        _dequeue(nodes, heads, p)
        if filled + left > room:
            filled = _compact(nodes, size, pool, spare)
            pool, spare = spare, pool
        if mark > _MARK_LIMIT - 2 * size:
            for i in range(size):
                record(nodes, i).mark = record(nodes, i).mark > 0
            mark = 2

        pivot, clique = record(nodes, p), at(pool, filled)
        eliminated: Any = np.int64(pivot.weight)
        pivot.weight = 0
        length, degree = _gather(nodes, pool, heads, stages, p, clique)
        steps += _measure_elements(nodes, pool, clique, length, mark)
        swallowed = _prune_clique(nodes, pool, stages, buckets, size, p, clique, length, mark)
        eliminated += swallowed
        degree -= swallowed
        widest = max(widest, degree)
        mark += widest + 1
        for c in range(length):
            node = record(nodes, clique[c])
            if node.weight:
                first, buckets[node.previous] = buckets[node.previous], -1
                mark = _merge_twins(nodes, pool, stages, first, mark)

        waiting -= eliminated
        left -= eliminated
        pivot.start, pivot.length, pivot.degree, pivot.next = filled, 0, degree, -1
        least = min(least, _release(nodes, heads, stages, p, clique, length, left))
        filled += pivot.length
        cluster[p], pivot_of[count] = count, p
        pivots[count], border[count] = eliminated, degree
        count += 1
        # k pivots with a border of b cost ((k + b)^3 - b^3) / 3, and the border's clique is yet to come.
        work += eliminated * (eliminated * (eliminated / 3 + degree) + float(degree) * degree)
        if halt[0] or work + float(degree) ** 3 / 3 + _WORK_PER_STEP * steps > work_limit:
            return -1, work
    return count, work


@kernel
def _link_clusters(
    nodes: Any, stages: Any, count: int, pivot_of: Any, cluster: Any, parent: Any, pivots: Any, border: Any
) -> None:
    # `next` leads from an element to the one that absorbed it, and from a merged variable towards its pivot.
    last = kept = 0
    for i in range(len(stages)):
        if stages[i] >= LAST:
            cluster[i] = count + stages[i] - LAST
            last += stages[i] == LAST
            kept += stages[i] == KEPT
        j = i
        while cluster[j] < 0:
            j = nodes[j].next
        found, j = cluster[j], i
        while cluster[j] < 0:
            cluster[j], j = found, nodes[j].next
    for c in range(count):
        absorber = nodes[pivot_of[c]].next
        parent[c] = cluster[absorber] if absorber >= 0 else count
    parent[count], pivots[count], border[count] = count + 1, last, kept
    parent[count + 1], pivots[count + 1], border[count + 1] = -1, 0, kept
