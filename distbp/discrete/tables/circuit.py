"""Compiles clusters and the tables around them into the records and index maps that the kernels run.

A cluster's own table is never stored. It is walked in tiles: the last few variables index within a tile,
the outer ones choose it. A port ties a cluster to a table over some of its variables.
"""

from typing import NamedTuple

import numpy as np
from numba import int64
from numba import uint64 as u64

from distbp.discrete.factors import lengths, owners, transpose
from distbp.discrete.pacing import poll_before
from partitioners._core.jit import kernel

# Kinds of port, as bits so that a visit can name several to write. An edge of a tree keeps one table, which
# the downward message overwrites; an edge on a loop keeps one for each direction.
INPUT, UP, DOWN, FORWARD, BACKWARD, QUERY, TOTAL = (1 << bit for bit in range(7))

# A tile fits the first-level cache several times over, and uint16 indexes the largest that needs a map.
_TILE, _SMALL_TILE, _LARGEST_TILE = 512, 64, 8192
_PATTERN_CACHE = 4093

CLUSTER = np.dtype(
    [("first", "i8"), ("dims", "i8"), ("ports", "i4"), ("outer", "i4"), ("tile", "i8")], align=True
)
# `source` and `target` are offsets into the values, or -1. `span` of the table's `size` entries fall in one
# tile. Bit k of `mask` says that it has outer variable k, and `level` is one more than the last such k.
PORT = np.dtype(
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


class Wiring(NamedTuple):
    """Which cluster reads or writes which table: port p joins `cluster[p]` to `table[p]` as `kind[p]`.

    Clusters and tables each have an ascending list of variables.
    """

    cardinalities: np.ndarray
    cluster_ptr: np.ndarray
    cluster_variables: np.ndarray
    table_ptr: np.ndarray
    table_variables: np.ndarray
    cluster: np.ndarray
    table: np.ndarray
    kind: np.ndarray


class Circuit(NamedTuple):
    """A compiled wiring.

    At a port's `pattern`, `maps` holds: for each entry of the tile, the table's entry; for each of the
    table's `span` entries, its first place in the tile; and the steps from there to its other places.
    """

    clusters: np.ndarray
    ports: np.ndarray
    dims: np.ndarray
    maps: np.ndarray


class Compiled(NamedTuple):
    """A circuit, the place in it of each port of the wiring, and the number of values it needs."""

    circuit: Circuit
    place: np.ndarray
    length: int


def compile_circuit(wiring: Wiring) -> Compiled:
    """Lay out the tables in order of first use, and work out every port's view of its cluster."""
    count, total = len(wiring.cluster_ptr) - 1, len(wiring.kind)
    port_ptr, by_cluster = transpose(np.arange(total + 1), wiring.cluster, count)
    clusters, ports = np.empty(count, CLUSTER), np.empty(total, PORT)
    clusters["first"], clusters["ports"] = port_ptr[:-1], lengths(port_ptr)
    clusters["dims"] = wiring.cluster_ptr[:-1]
    dims = wiring.cardinalities[wiring.cluster_variables]
    offsets, keys = np.full(len(wiring.table_ptr) - 1, -1), np.empty(total, np.int64)
    poll_before(total)
    length = _describe_ports(wiring, dims, by_cluster, clusters, ports, offsets, keys)
    if clusters["outer"].any():
        # Ports that change least often come first, so that their product is reused from tile to tile.
        order = np.argsort(owners(port_ptr) * 128 + ports["level"] * 2 + (ports["span"] > 1), kind="stable")
        ports, keys, by_cluster = ports.take(order), keys[order], by_cluster[order]
    poll_before(total)
    place = np.empty_like(by_cluster)
    place[by_cluster] = np.arange(total)
    maps = np.empty(_number_patterns(clusters, ports, keys), np.uint16)
    _fill_maps(clusters, ports, keys, maps)
    return Compiled(Circuit(clusters, ports, dims, maps), place, length)


@kernel(allocates=False)
def _describe_ports(
    wiring: Wiring,
    dims: np.ndarray,
    by_cluster: np.ndarray,
    clusters: np.ndarray,
    ports: np.ndarray,
    offsets: np.ndarray,
    keys: np.ndarray,
) -> int:
    # A port's key spells out the tile's variables, slowest in the highest bits: for each, its number of
    # states d in as many bits as d needs, whether the table has it, and that number of bits in unary.
    length = 0
    for c in range(len(clusters)):
        cluster, end = clusters[c], wiring.cluster_ptr[c + 1]
        split, tile = end - 1, dims[end - 1]
        while split > cluster.dims and tile * dims[split - 1] <= (
            _TILE if tile >= _SMALL_TILE else _LARGEST_TILE
        ):
            split -= 1
            tile *= dims[split]
        cluster.outer, cluster.tile = split - cluster.dims, tile
        for p in range(cluster.first, cluster.first + cluster.ports):
            port, table, kind = ports[p], wiring.table[by_cluster[p]], wiring.kind[by_cluster[p]]
            at, size, span, mask, level, key = wiring.table_ptr[table], 1, 1, 0, 0, 1
            for k in range(cluster.dims, end):
                held = at < wiring.table_ptr[table + 1] and (
                    wiring.table_variables[at] == wiring.cluster_variables[k]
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
            port.source = far if kind == FORWARD else -1 if kind & (QUERY | TOTAL) else near
            port.target = far if kind == BACKWARD else -1 if kind == INPUT else near
            port.size, port.span, port.mask, port.level, port.kind = size, span, mask, level, kind
            keys[p] = key if 1 < span < tile else 0
    return length


@kernel
def _number_patterns(clusters: np.ndarray, ports: np.ndarray, keys: np.ndarray) -> int:
    # Ports with equal keys share their maps. Only the port that is to fill them keeps its key.
    known = np.empty((_PATTERN_CACHE, 2), np.int64)
    for slot in range(_PATTERN_CACHE):
        known[slot, 0], known[slot, 1] = 0, 0
    length = 0
    for c in range(len(clusters)):
        for p in range(clusters[c].first, clusters[c].first + clusters[c].ports):
            slot = keys[p] % _PATTERN_CACHE
            if keys[p] == 0 or known[slot, 0] == keys[p]:
                keys[p] = 0
            else:
                known[slot, 0], known[slot, 1] = keys[p], length
                length += clusters[c].tile + ports[p].span + clusters[c].tile // ports[p].span
            ports[p].pattern = known[slot, 1]
    return length


@kernel(inline=True, allocates=False, internal=True)
def _repeat(maps: np.ndarray, start: int, size: int, copies: int, step: int) -> None:
    for copy in range(1, copies):
        source, target = u64(start), u64(start + copy * size)
        for j in range(u64(size)):
            maps[target + j] = maps[source + j] + copy * step


@kernel(allocates=False)
def _fill_maps(clusters: np.ndarray, ports: np.ndarray, keys: np.ndarray, maps: np.ndarray) -> None:
    for c in range(len(clusters)):
        for p in range(clusters[c].first, clusters[c].first + clusters[c].ports):
            key, entries = keys[p], int64(ports[p].pattern)
            firsts = entries + clusters[c].tile
            steps, span, others = firsts + ports[p].span, 1, 1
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
