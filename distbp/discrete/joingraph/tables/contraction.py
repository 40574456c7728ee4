"""Multiplies a cluster's tables and sums or maximises the product onto its labels.

Where the tables' depths show that no product can underflow, a visit multiplies; elsewhere it adds logarithms.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import int64
from numba import uint64 as u64

from distbp.discrete.joingraph.tables.layout import DOWN, MAX, TOTAL, UP, ContractionPlan
from distbp.discrete.joingraph.tables.storage import (
    DEEPEST,
    LN2,
    UpdateRule,
    as_log,
    log_add,
    store,
    store_logs,
)
from partitioners._core.jit import kernel

# Products start from 2**_HEADROOM, which nearly doubles their range and leaves room for any sum.
_HEADROOM = 900
_START = 2.0**_HEADROOM
# A large message down a tree is floored if the one that came up is shallow. That moves no probability by
# more than 2**(_SHALLOW - _DOWN_FLOOR) < 1e-100, and keeps the clusters below it out of logarithms.
_LARGE, _SHALLOW, _DOWN_FLOOR = 4096, 590.0, 930.0
# In logarithms an entry costs this many more operations: for each table read, each sum, and storing it.
_LOG_READ, _LOG_SUM, _LOG_STORE = 1.0, 6.0, 16.0
# Columns of `VisitScratch.marks`. Rows are a cluster's ends, its targets, or its outer variables.
_STAGE, _OFFSET, _TARGET, _SUMS, _DIGIT = range(5)


class VisitScratch(NamedTuple):
    """Working space for one visit at a time. `changes` gets the change of each edge end that it writes.

    `surcharge[0]` counts the operations that visits in logarithms took beyond those planned.
    """

    sums: np.ndarray
    tiles: np.ndarray
    marks: np.ndarray
    scales: np.ndarray
    changes: np.ndarray
    surcharge: np.ndarray


def scratch_for(layout: ContractionPlan) -> VisitScratch:
    """Allocate what the largest visit needs."""
    clusters, ends = layout.clusters, layout.ends
    outer = int(clusters["outer"].max(initial=0))
    rows = int(clusters["ends"].max(initial=0)) + 1
    # Tile 0 holds the start of every product; each level has two for products and one for sums.
    tiles = np.zeros((3 * outer + 4, int(clusters["tile"].max(initial=0)) + 8))
    tiles[0] = _START
    sums = np.empty(np.add.reduceat(ends["size"], clusters["first"]).max(initial=0))
    marks = np.zeros((max(rows, outer), 5), np.int64)
    return VisitScratch(sums, tiles, marks, np.empty(rows), np.empty(rows), np.zeros(1))


@kernel(inline=True, allocates=False, internal=True)
def _offset(cluster: Any, end: Any, dims: np.ndarray, marks: np.ndarray) -> int:
    index = 0
    for k in range(u64(end.level)):
        if (end.mask >> k) & 1:
            index = index * dims[u64(cluster.dims) + k] + marks[k, _DIGIT]
    return index * end.span


@kernel(inline=True, allocates=False, internal=True)
def _advance(cluster: Any, dims: np.ndarray, marks: np.ndarray) -> int:
    # Moves to the next tile. Returns the least level whose ends move too, which is 0 after the last tile.
    level = int64(cluster.outer)
    while level:
        marks[level - 1, _DIGIT] += 1
        if marks[level - 1, _DIGIT] < dims[cluster.dims + level - 1]:
            break
        marks[level - 1, _DIGIT] = 0
        level -= 1
    return level


@kernel(inline=True, allocates=False, internal=True)
def _multiply(
    tiles: np.ndarray, to: Any, of: Any, n: Any, end: Any, maps: np.ndarray, values: np.ndarray, at: Any
) -> None:
    if u64(end.span) == n:
        for j in range(n):
            tiles[to, j] = tiles[of, j] * values[at + j]
    else:
        entries = u64(end.pattern)
        for j in range(n):
            tiles[to, j] = tiles[of, j] * values[at + maps[entries + j]]


@kernel(inline=True, allocates=False, internal=True)
def _combine(a: float, b: float, maximize: bool) -> float:
    return max(a, b) if maximize else a + b


@kernel(inline=True, allocates=False, internal=True)
def _fold(
    tiles: np.ndarray,
    of: Any,
    n: Any,
    scale: float,
    end: Any,
    maps: np.ndarray,
    sums: np.ndarray,
    at: Any,
    maximize: bool,
) -> None:
    span = u64(end.span)
    if span == n:
        for j in range(n):
            sums[at + j] = _combine(sums[at + j], scale * tiles[of, j], maximize)
    elif end.span == 1:
        total = 0.0
        for j in range(n):
            total = _combine(total, tiles[of, j], maximize)
        sums[at] = _combine(sums[at], scale * total, maximize)
    else:
        firsts = u64(end.pattern) + n
        steps = firsts + span
        if span + span == n:
            step = u64(maps[steps + u64(1)])
            for o in range(span):
                j = u64(maps[firsts + o])
                total = _combine(tiles[of, j], tiles[of, j + step], maximize)
                sums[at + o] = _combine(sums[at + o], scale * total, maximize)
        else:
            others = u64(np.uint32(n) // np.uint32(span))
            for o in range(span):
                j, total = u64(maps[firsts + o]), 0.0
                for r in range(others):
                    total = _combine(total, tiles[of, j + maps[steps + r]], maximize)
                sums[at + o] = _combine(sums[at + o], scale * total, maximize)


@kernel(inline=True, allocates=False, internal=True)
def _contract(
    halt: np.ndarray,
    layout: ContractionPlan,
    cluster: Any,
    values: np.ndarray,
    work: VisitScratch,
    count: int,
    skip: int,
    maximize: bool,
) -> None:
    # Edge ends are sorted by level. The product of those that did not move is kept from the last tile, and a
    # end with no variable inside the tile only scales it. Likewise a target that does not move gathers
    # whole tiles, and is folded once.
    ends, dims, maps = layout.ends, layout.dims, layout.maps
    tiles, marks, scales, n = work.tiles, work.marks, work.scales, u64(cluster.tile)
    marks[0, _STAGE], scales[0], start = 0, 1.0, 0
    while True:
        stage, scale = marks[start, _STAGE], scales[start]
        for k in range(start, cluster.ends):
            end = ends[u64(cluster.first + k)]
            offset = _offset(cluster, end, dims, marks)
            marks[u64(k), _OFFSET] = offset
            if end.source >= 0 and k != skip and scale > 0:
                if end.span == 1:
                    scale *= values[u64(end.source + offset)]
                else:
                    to = 3 * end.level + 1 + (stage == 3 * end.level + 1)
                    _multiply(tiles, u64(to), u64(stage), n, end, maps, values, u64(end.source + offset))
                    stage = to
            marks[u64(k + 1), _STAGE], scales[u64(k + 1)] = stage, scale
        moved, level, gathered = _advance(cluster, dims, marks), int64(cluster.outer), False
        for t in range(count - 1, -1, -1):
            k = marks[u64(t), _TARGET]
            end = ends[u64(cluster.first + k)]
            if end.level < level:
                level = int64(end.level)
                into, of = u64(3 * level + 3), u64(stage)
                if scale > 0:
                    for j in range(n):
                        tiles[into, j] = _combine(tiles[into, j], scale * tiles[of, j], maximize)
                if gathered:
                    for j in range(n):
                        tiles[of, j] = 0.0
                stage, scale, gathered = 3 * level + 3, 1.0, level >= moved
            if level < moved:
                break
            if scale > 0:
                at = u64(marks[u64(t), _SUMS] + marks[u64(k), _OFFSET])
                _fold(tiles, u64(stage), n, scale, end, maps, work.sums, at, maximize)
        if gathered:
            for j in range(n):
                tiles[u64(stage), j] = 0.0
        if moved == 0 or halt[0]:
            return
        start = int64(cluster.ends)
        while start and ends[u64(cluster.first + start - 1)].level >= moved:
            start -= 1


@kernel(inline=True, allocates=False, internal=True)
def _entry(end: Any, maps: np.ndarray, n: int, j: int) -> int:
    return j if end.span == n else 0 if end.span == 1 else int64(maps[end.pattern + j])


@kernel(fastmath=False, allocates=False, internal=True)
def _contract_logs(
    halt: np.ndarray,
    layout: ContractionPlan,
    cluster: Any,
    values: np.ndarray,
    work: VisitScratch,
    count: int,
    skip: int,
    maximize: bool,
) -> None:
    tiles, marks, maps, n = work.tiles, work.marks, layout.maps, cluster.tile
    while True:
        shift = 0.0
        for j in range(n):
            tiles[1, j] = 0.0
        for k in range(cluster.ends):
            end = layout.ends[cluster.first + k]
            marks[k, _OFFSET] = _offset(cluster, end, layout.dims, marks)
            if end.source >= 0 and k != skip and shift > -np.inf:
                for o in range(end.span):
                    tiles[2, o] = as_log(values[end.source + marks[k, _OFFSET] + o])
                if end.span == 1:
                    shift += tiles[2, 0]
                else:
                    for j in range(n):
                        tiles[1, j] += tiles[2, u64(_entry(end, maps, n, j))]
        for t in range(count):
            end = layout.ends[cluster.first + marks[t, _TARGET]]
            start = marks[t, _SUMS] + marks[marks[t, _TARGET], _OFFSET]
            for j in range(n):
                at = start + _entry(end, maps, n, j)
                old, term = work.sums[at], tiles[1, j] + shift
                # A term 40 nats below the sum so far cannot change it.
                if term > old - 40:
                    work.sums[at] = max(old, term) if maximize else log_add(old, term)
        work.surcharge[0] += n * (_LOG_READ * cluster.ends + _LOG_SUM * count)
        if _advance(cluster, layout.dims, marks) == 0 or halt[0]:
            return


@kernel(inline=True, fastmath=False, allocates=False, internal=True)
def _divide(sums: np.ndarray, at: Any, size: Any, values: np.ndarray, source: Any) -> None:
    # Where the divisor is zero, so is the sum: the receiver already knows that entry to be impossible.
    for j in range(size):
        sums[at + j] /= max(values[source + j], 2.0**-DEEPEST)


@kernel(allocates=False)
def propagate(
    halt: np.ndarray,
    layout: ContractionPlan,
    sequence: np.ndarray,
    values: np.ndarray,
    new: np.ndarray,
    work: VisitScratch,
    update: UpdateRule,
) -> tuple[float, float]:
    """Visit the clusters in `sequence`, reading `values` and writing `new`: the same array, or a copy.

    Each edge end of the given kinds gets m(label) = sum or max of the product of the cluster's other tables.
    Returns the summed log normalisers of the UP and TOTAL ends, which is -inf as soon as any table is all
    zero, and the largest change. A halted visit leaves `work` unfit for another.
    """
    ends, marks, sums = layout.ends, work.marks, work.sums
    log_scale, largest = 0.0, 0.0
    for c in sequence:
        if halt[0]:
            break
        cluster = layout.clusters[c]
        count, used, skip = 0, 0, -1
        for k in range(cluster.ends):
            if ends[u64(cluster.first + k)].kind & update.kinds:
                marks[u64(count), _TARGET], marks[u64(count), _SUMS] = k, used
                used += ends[u64(cluster.first + k)].size
                count += 1
        if count == 0:
            continue
        # One target leaves its own table out of the product; several share one product, and divide.
        if count == 1:
            skip = marks[0, _TARGET]
        depth, scalars, deepest = 0.0, 0.0, 0.0
        for k in range(cluster.ends):
            end = ends[u64(cluster.first + k)]
            if end.source >= 0 and k != skip:
                own = values[u64(end.source - 1)]
                depth, deepest = depth + own, max(deepest, own)
                scalars += own if end.span == 1 else 0.0
        linear = depth <= DEEPEST + _HEADROOM and max(deepest, scalars) <= DEEPEST
        empty = 0.0 if linear else -np.inf
        for j in range(u64(used)):
            sums[j] = empty
        if linear:
            _contract(halt, layout, cluster, values, work, count, skip, cluster.operator == MAX)
        else:
            _contract_logs(halt, layout, cluster, values, work, count, skip, cluster.operator == MAX)
        for t in range(0 if halt[0] else count):
            end, at = ends[u64(cluster.first + marks[u64(t), _TARGET])], marks[u64(t), _SUMS]
            shared, total, change = count > 1 and end.source >= 0, -1.0, 0.0
            rule = update
            if shared and end.kind == DOWN and end.size >= _LARGE and values[end.source - 1] <= _SHALLOW:
                rule = UpdateRule(update.kinds, update.damping, _DOWN_FLOOR)
            if linear:
                if shared:
                    _divide(sums, u64(at), u64(end.size), values, u64(end.source))
                total, change = store(sums, u64(at), u64(end.size), new, u64(end.target), rule)
            if total < 0:
                work.surcharge[0] += _LOG_STORE * end.size
                for j in range(end.size):
                    if linear:
                        sums[at + j] = math.log(sums[at + j]) - _HEADROOM * LN2
                    elif shared and sums[at + j] > -np.inf:
                        sums[at + j] -= as_log(values[end.source + j])
                total, change = store_logs(sums, at, end.size, new, end.target, rule)
            elif total > 0 and end.kind & (UP | TOTAL):
                total = math.log(total / _START) if total > 1 else math.log(total) - _HEADROOM * LN2
            elif total == 0:
                total = -np.inf
            if total == -np.inf:
                return total, largest
            if end.kind & (UP | TOTAL):
                log_scale += total
            work.changes[u64(marks[u64(t), _TARGET])], largest = change, max(largest, change)
    return log_scale, largest
