"""The best states of a region given the rest, by bucket elimination in one call.

A neighbourhood takes some microseconds, too few for the planning of a join-graph. Variables with many states
keep the promising ones, and wherever a cluster would be too large, a variable stays as it is: a w-cutset
(Bidyuk and Dechter, 2007).
"""

from typing import NamedTuple

import numpy as np
from numba import int64
from numba import uint64 as u64

from distbp.discrete.search.costs import Network
from distbp.discrete.search.moves import NOISE, draw, place_of
from partitioners._core.heap import sift
from partitioners._core.jit import kernel

MOST_VARIABLES, MOST_STATES, MOST_ENTRIES = 1024, 64, 1 << 14
_POOL, _AXES = 1 << 20, 16
_WAITING, _HELD = -1, -2


class Workspace(NamedTuple):
    """Variables of the region go by their `local` number. `rank` is a place in `order`, or a mark."""

    local: np.ndarray
    sizes: np.ndarray
    rank: np.ndarray
    order: np.ndarray
    heap: np.ndarray
    place: np.ndarray
    degree: np.ndarray
    width: np.ndarray
    child: np.ndarray
    sibling: np.ndarray
    start: np.ndarray
    axis: np.ndarray
    weight: np.ndarray
    logs: np.ndarray
    domains: np.ndarray
    costs: np.ndarray
    joined: np.ndarray
    neighbours: np.ndarray
    clusters: np.ndarray
    scores: np.ndarray
    strides: np.ndarray
    offsets: np.ndarray
    table: np.ndarray
    messages: np.ndarray
    choices: np.ndarray

    @classmethod
    def make(cls, counts: np.ndarray) -> "Workspace":
        most = min(len(counts), MOST_VARIABLES)
        return cls._make(
            [
                np.full(len(counts), -1),
                *np.zeros((11, most), np.int64),
                *np.empty((2, most)),
                np.empty((most, MOST_STATES), np.int64),
                np.empty((most, MOST_STATES)),
                np.zeros((most, most), np.bool_),
                np.empty((most, most), np.int16),
                np.empty((most, _AXES), np.int64),
                np.empty((2, counts.max())),
                np.empty(_AXES, np.int64),
                np.empty((2, 2 * MOST_ENTRIES), np.int64),
                np.empty(2 * MOST_ENTRIES),
                np.empty(_POOL),
                np.empty(_POOL, np.uint8),
            ]
        )


@kernel(allocates=False)
def choose_states(
    network: Network,
    room: Workspace,
    states: np.ndarray,
    region: np.ndarray,
    most: int,
    ceiling: float,
    trust: float,
    temperature: float,
    noise: np.ndarray,
    seed: int,
) -> int:
    """Give each variable its present state and the best others, up to `most`, and return the work.

    A state whose costs outside the region reach `ceiling` is left out. Those inside count by the share
    `trust`. The states' own costs get noise of this `temperature`.
    """
    scope_ptr, scopes, strides, factor, table_ptr, tables, holder_ptr, holders = network
    local, scores, work, turn = room.local, room.scores, 0, draw(seed, 0, NOISE)
    for i in range(len(region)):
        local[region[i]] = i
    for i in range(len(region)):
        v = region[i]
        first, count = table_ptr[v], table_ptr[v + 1] - table_ptr[v]
        for s in range(count):
            scores[0, s], scores[1, s] = tables[first + s], 0.0
        for k in holders[holder_ptr[v] : holder_ptr[v + 1]]:
            inside = 0
            for j in range(scope_ptr[factor[k]], scope_ptr[factor[k] + 1]):
                inside |= j != k and local[scopes[j]] >= 0
            if count > most or not inside:
                at = place_of(network, factor[k], states) - strides[k] * states[v]
                for s in range(count):
                    scores[u64(inside), s] += tables[u64(at + s * strides[k])]
            work += 15 + count
        for s in range(count):
            jolt = temperature * noise[(turn + first + s) & (NOISE - 1)]
            scores[1, s] = scores[0, s] + trust * scores[1, s] - jolt if scores[0, s] < ceiling else np.inf
        size, s = 0, states[v]
        while size < most and (not size or scores[1, s] < np.inf):
            room.domains[i, size], scores[1, s] = s, np.inf
            room.costs[i, size] = tables[first + s] - temperature * noise[(turn + first + s) & (NOISE - 1)]
            size += 1
            for t in range(count):
                s = t if scores[1, t] < scores[1, s] else s
        room.sizes[i] = size
        work += 20 + size * count
    return work


@kernel(inline=True, allocates=False, internal=True)
def _join(room: Workspace, i: int, j: int) -> None:
    if i != j and not room.joined[u64(i), u64(j)]:
        room.joined[u64(i), u64(j)], room.neighbours[u64(i), u64(room.degree[u64(i)])] = True, j
        room.degree[u64(i)] += 1
        room.weight[u64(i)] += room.logs[u64(j)]


@kernel(allocates=False)
def order_variables(
    network: Network, room: Workspace, region: np.ndarray, entries: int, seed: int
) -> tuple[int, int]:
    """Eliminate the smallest cluster first, holding variables to keep it within `entries`.

    Returns the number of variables that are free, and the work.
    """
    scope_ptr, scopes, _, factor, _, _, holder_ptr, holders = network
    sizes, rank, heap, place, weight = room.sizes, room.rank, room.heap, room.place, room.weight
    logs, waiting, free, work = room.logs, 0, 0, 0
    limit = np.log(max(min(entries, _POOL // len(region)), MOST_STATES)) + 0.05
    for i in range(len(region)):
        logs[i] = np.log(sizes[i])
        rank[i], room.degree[i] = _WAITING if sizes[i] > 1 else _HELD, 0
        weight[i] = logs[i] + 4e-5 * draw(seed, i, 1000)
    for i in range(len(region)):
        if rank[i] == _WAITING:
            for k in holders[holder_ptr[region[i]] : holder_ptr[region[i] + 1]]:
                for v in scopes[scope_ptr[factor[k]] : scope_ptr[factor[k] + 1]]:
                    if room.local[v] >= 0 and rank[room.local[v]] == _WAITING:
                        _join(room, i, room.local[v])
                work += 10
            heap[waiting], place[i], waiting = i, waiting, waiting + 1
            sift(heap, place, weight, waiting, i)
    while waiting:
        i = heap[0]
        fits = weight[i] <= limit
        if not fits:
            for j in room.neighbours[i, : room.degree[i]]:
                i = j if rank[j] == _WAITING and weight[j] > weight[i] else i
        waiting -= 1
        heap[place[i]], place[heap[waiting]] = heap[waiting], place[i]
        if place[i] < waiting:
            sift(heap, place, weight, waiting, heap[place[i]])
        rank[i], room.order[free], room.clusters[i, 0], room.width[i] = free if fits else _HELD, i, i, 1
        free += fits
        for j in room.neighbours[i, : room.degree[i] * fits]:
            if rank[j] == _WAITING:
                room.clusters[i, room.width[i]] = j
                room.width[i] += 1
        for j in room.neighbours[i, : room.degree[i]]:
            room.joined[i, j] = False
            if rank[j] == _WAITING:
                weight[j] -= logs[i]
                for a in range(1, room.width[i]):
                    _join(room, int64(j), room.clusters[i, a])
                sift(heap, place, weight, waiting, int64(j))
                work += 30 + 3 * room.width[i]
        work += 80
    return free, work


@kernel(allocates=False, internal=True)
def _add_table(room: Workspace, i: int, source: np.ndarray, base: int, own: bool) -> None:
    # Adds to the table of cluster i one that has `strides` along its axes. A message of the region's `own`
    # has only the chosen states. The offsets of the first and of the last axes are listed apart.
    offsets, rows, columns, half = room.offsets, 1, 1, room.width[i] // 3
    offsets[0, 0], offsets[1, 0] = base, 0
    for a in range(room.width[i] - 1, -1, -1):
        j, part, stride = room.clusters[i, a], offsets[int64(a >= half)], room.strides[a]
        done = columns if a >= half else rows
        for s in range(1, room.sizes[j]):
            shift = stride * (s if own else room.domains[j, s] - room.domains[j, 0])
            for k in range(done):
                part[u64(s * done + k)] = part[k] + shift
        columns *= room.sizes[j] if a >= half else 1
        rows *= 1 if a >= half else room.sizes[j]
        room.strides[a] = 0
    for row in range(rows):
        start = offsets[0, row]
        for k in range(columns):
            room.table[u64(row * columns + k)] += source[u64(start + offsets[1, k])]


@kernel(allocates=False)
def eliminate(network: Network, room: Workspace, states: np.ndarray, region: np.ndarray, free: int) -> int:
    """Give the free variables their best states, and return the work."""
    scope_ptr, scopes, strides, factor, _, tables, holder_ptr, holders = network
    sizes, rank, clusters, width, table = room.sizes, room.rank, room.clusters, room.width, room.table
    used = work = 0
    for i in room.order[:free]:
        room.child[i] = -1
    for i in room.order[:free]:
        kept, size, parent = 0, 1, -1
        for j in clusters[i, : width[i]]:
            if rank[j] >= 0:
                clusters[i, kept], room.axis[j], room.strides[kept] = j, kept, 0
                parent = j if kept and (parent < 0 or rank[j] < rank[parent]) else parent
                kept, size = kept + 1, size * sizes[j]
        width[i], rest = kept, size // sizes[i]
        for k in range(size):
            table[k] = 0.0
        for k in holders[holder_ptr[region[i]] : holder_ptr[region[i] + 1]]:
            f, first, alone = factor[k], True, True
            for v in scopes[scope_ptr[f] : scope_ptr[f + 1]]:
                if room.local[v] >= 0:
                    first &= not 0 <= rank[room.local[v]] < rank[i]
                    alone &= rank[room.local[v]] <= rank[i]
            work += 10
            if first and alone:
                at = place_of(network, f, states)
                for s in range(sizes[i]):
                    room.costs[i, s] += tables[at + strides[k] * (room.domains[i, s] - room.domains[i, 0])]
            elif first:
                for e in range(scope_ptr[f], scope_ptr[f + 1]):
                    if room.local[scopes[e]] >= 0 and rank[room.local[scopes[e]]] >= 0:
                        room.strides[room.axis[room.local[scopes[e]]]] = strides[e]
                _add_table(room, i, tables, place_of(network, f, states), False)
                work += 60 + size
        c = room.child[i]
        while c >= 0:
            stride = 1
            for a in range(width[c] - 1, 0, -1):
                room.strides[room.axis[clusters[c, a]]] = stride
                stride *= sizes[clusters[c, a]]
            _add_table(room, i, room.messages, room.start[c], True)
            c, work = room.sibling[c], work + 60 + size
        for k in range(rest):
            least, choice = np.inf, 0
            for s in range(sizes[i]):
                cost = table[u64(s * rest + k)] + room.costs[i, s]
                choice = s if cost < least else choice
                least = min(least, cost)
            room.messages[u64(used + k)], room.choices[u64(used + k)] = least, choice
        room.start[i], used, work = used, used + rest, work + 60 + 2 * size
        if parent >= 0:
            room.sibling[i], room.child[parent] = room.child[parent], i
    for i in room.order[:free][::-1]:
        at = 0
        for j in clusters[i, 1 : width[i]]:
            at = at * sizes[j] + room.axis[j]
        room.axis[i] = room.choices[room.start[i] + at]
        states[region[i]] = room.domains[i, room.axis[i]]
    for v in region:
        room.local[v] = -1
    return work
