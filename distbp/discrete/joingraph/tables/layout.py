"""Compiles clusters and the tables around them into the records and index maps that the kernels run.

A cluster's own table is never stored. It is walked in tiles: the last few variables index within a tile,
the outer ones choose it. An edge end ties a cluster to a table over some of its variables.
"""

from typing import NamedTuple

import numpy as np
from numba import int64
from numba import uint64 as u64

from distbp.discrete.model.factors import positions
from partitioners._core.interruption import poll_before
from partitioners._core.jit import kernel
from partitioners._core.segments import lengths, owners

# Kinds of edge end, as bits so that a visit can name several to write. An edge of a tree keeps one table,
# which the downward message overwrites; an edge on a loop keeps one for each direction.
INPUT, UP, DOWN, FORWARD, BACKWARD, QUERY, TOTAL = (1 << bit for bit in range(7))

# A mini-bucket reads its share of a trade through an end of this kind, and writes its max-marginal there.
SHIFT = BACKWARD
# How a bucket eliminates its variable.
SUM, MAX = range(2)

# A tile fits the first-level cache several times over, and uint16 indexes the largest that needs a map.
_TILE, _SMALL_TILE, _LARGEST_TILE = 512, 64, 8192
_PATTERN_CACHE = 4093

CLUSTER = np.dtype(
    [("first", "i8"), ("dims", "i8"), ("ends", "i4"), ("outer", "i2"), ("operator", "i2"), ("tile", "i8")],
    align=True,
)
# `source` and `target` are offsets into the values, or -1. `span` of the table's `size` entries fall in one
# tile. Bit k of `mask` says that it has outer variable k, and `level` is one more than the last such k.
EDGE_END = np.dtype(
    [
        ("source", "i8"),
        ("target", "i8"),
        ("size", "i8"),
        ("pattern", "u4"),
        ("mask", "u4"),
        ("span", "i4"),
        ("level", "i2"),
        ("kind", "i2"),
    ],
    align=True,
)


class ClusterGraph(NamedTuple):
    """Which cluster reads or writes which table: end p joins `cluster[p]` to `table[p]` as `kind[p]`.

    Clusters and tables each have an ascending list of variables. `operators` holds SUM or MAX for each
    variable, and a cluster uses that of its first.
    """

    cardinalities: np.ndarray
    cluster_ptr: np.ndarray
    cluster_variables: np.ndarray
    table_ptr: np.ndarray
    table_variables: np.ndarray
    cluster: np.ndarray
    table: np.ndarray
    kind: np.ndarray
    operators: np.ndarray


class ContractionPlan(NamedTuple):
    """A compiled cluster graph.

    At an edge end's `pattern`, `maps` holds: for each entry of the tile, the table's entry; for each of the
    table's `span` entries, its first place in the tile; and the steps from there to its other places.
    """

    clusters: np.ndarray
    ends: np.ndarray
    dims: np.ndarray
    maps: np.ndarray


class CompiledGraph(NamedTuple):
    """A contraction plan, the place in it of each edge end, and the number of values it needs."""

    layout: ContractionPlan
    place: np.ndarray
    length: int


def plan_contractions(graph: ClusterGraph, given: np.ndarray | None = None, length: int = 0) -> CompiledGraph:
    """Lay out the tables in order of first use, and work out every edge end's view of its cluster.

    A table with an offset `given` other than -1 lies there, among the first `length` values.
    """
    count = len(graph.cluster_ptr) - 1
    total = len(graph.kind)
    end_ptr, by_cluster = positions(graph.cluster, count)
    clusters, ends = np.empty(count, CLUSTER), np.empty(total, EDGE_END)
    clusters["first"] = end_ptr[:-1]
    clusters["ends"] = lengths(end_ptr)
    clusters["dims"] = graph.cluster_ptr[:-1]
    dims = graph.cardinalities[graph.cluster_variables]
    clusters["operator"] = graph.operators[graph.cluster_variables[graph.cluster_ptr[:-1]]]
    offsets = np.full(len(graph.table_ptr) - 1, -1) if given is None else given.copy()
    keys = np.empty(total, np.int64)
    poll_before(total)
    length = _describe_ends(graph, dims, by_cluster, clusters, ends, offsets, keys, length)
    if clusters["outer"].any():
        # Edge ends that change least often come first, so that their product is reused from tile to tile.
        order = np.argsort(owners(end_ptr) * 128 + ends["level"] * 2 + (ends["span"] > 1), kind="stable")
        ends = ends.take(order)
        keys = keys[order]
        by_cluster = by_cluster[order]
    poll_before(total)
    place = np.empty_like(by_cluster)
    place[by_cluster] = np.arange(total)
    maps = np.empty(_number_patterns(clusters, ends, keys), np.uint16)
    _fill_maps(clusters, ends, keys, maps)
    return CompiledGraph(ContractionPlan(clusters, ends, dims, maps), place, length)


@kernel(allocates=False)
def _describe_ends(
    graph: ClusterGraph,
    dims: np.ndarray,
    by_cluster: np.ndarray,
    clusters: np.ndarray,
    ends: np.ndarray,
    offsets: np.ndarray,
    keys: np.ndarray,
    length: int,
) -> int:
    # An edge end's key spells out the tile's variables, slowest in the highest bits: for each, its number of
    # states d in as many bits as d needs, whether the table has it, and that number of bits in unary.
    for c in range(len(clusters)):
        cluster, stop = clusters[c], graph.cluster_ptr[c + 1]
        split, tile = stop - 1, dims[stop - 1]
        while split > cluster.dims and tile * dims[split - 1] <= (
            _TILE if tile >= _SMALL_TILE else _LARGEST_TILE
        ):
            split -= 1
            tile *= dims[split]
        cluster.outer, cluster.tile = split - cluster.dims, tile
        for p in range(cluster.first, cluster.first + cluster.ends):
            end, table, kind = ends[p], graph.table[by_cluster[p]], graph.kind[by_cluster[p]]
            at, size, span, mask, level, key = graph.table_ptr[table], 1, 1, 0, 0, 1
            for k in range(cluster.dims, stop):
                held = at < graph.table_ptr[table + 1] and (
                    graph.table_variables[at] == graph.cluster_variables[k]
                )
                if held:
                    at += 1
                    size *= dims[k]
                    if k < split:
                        mask |= 1 << (k - cluster.dims)
                        level = k - cluster.dims + 1
                    else:
                        span *= dims[k]
                if k >= split:
                    bits = 1
                    while dims[k] >> (bits + 1):
                        bits += 1
                    key = ((((key << bits) + dims[k] - (1 << bits)) * 2 + held) * 2 + 1) << (bits - 1)
            if offsets[table] < 0:
                # The slot before a table holds its depth.
                offsets[table] = length + 1
                length += (size + 1) * (2 if kind & (FORWARD | BACKWARD) else 1)
            near, far = offsets[table], offsets[table] + size + 1
            end.source = far if kind == FORWARD else -1 if kind & (QUERY | TOTAL) else near
            end.target = far if kind == BACKWARD else -1 if kind == INPUT else near
            end.size, end.span, end.mask, end.level, end.kind = size, span, mask, level, kind
            keys[p] = key if 1 < span < tile else 0
    return length


@kernel
def _number_patterns(clusters: np.ndarray, ends: np.ndarray, keys: np.ndarray) -> int:
    # Edge ends with equal keys share their maps. Only the end that is to fill them keeps its key.
    known = np.empty((_PATTERN_CACHE, 2), np.int64)
    for slot in range(_PATTERN_CACHE):
        known[slot, 0], known[slot, 1] = 0, 0
    length = 0
    for c in range(len(clusters)):
        for p in range(clusters[c].first, clusters[c].first + clusters[c].ends):
            slot = keys[p] % _PATTERN_CACHE
            if keys[p] == 0 or known[slot, 0] == keys[p]:
                keys[p] = 0
            else:
                known[slot, 0], known[slot, 1] = keys[p], length
                length += clusters[c].tile + ends[p].span + clusters[c].tile // ends[p].span
            ends[p].pattern = known[slot, 1]
    return length


@kernel(inline=True, allocates=False, internal=True)
def _repeat(maps: np.ndarray, start: int, size: int, copies: int, step: int) -> None:
    for copy in range(1, copies):
        source, target = u64(start), u64(start + copy * size)
        for j in range(u64(size)):
            maps[target + j] = maps[source + j] + copy * step


@kernel(allocates=False)
def _fill_maps(clusters: np.ndarray, ends: np.ndarray, keys: np.ndarray, maps: np.ndarray) -> None:
    for c in range(len(clusters)):
        for p in range(clusters[c].first, clusters[c].first + clusters[c].ends):
            key, entries = keys[p], int64(ends[p].pattern)
            firsts = entries + clusters[c].tile
            steps, span, others = firsts + ends[p].span, 1, 1
            if key:
                maps[entries], maps[firsts], maps[steps] = 0, 0, 0
            while key > 1:
                bits = 1
                while not (key >> (bits - 1)) & 1:
                    bits += 1
                held, key = (key >> bits) & 1, key >> (bits + 1)
                states, key = (1 << bits) + (key & ((1 << bits) - 1)), key >> bits
                _repeat(maps, entries, span * others, states, span * held)
                _repeat(maps, firsts if held else steps, span if held else others, states, span * others)
                span, others = (span * states, others) if held else (span, others * states)
