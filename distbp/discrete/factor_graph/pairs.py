"""Belief propagation on positive tables over pairs of variables with the same few states.

The factors go in tiles, so that the arithmetic runs on vectors. Those of a tile hear the same beliefs.
"""

import math

import numpy as np
from numba import uint64 as u64

from distbp.discrete.factor_graph.messages import LEAST, Graph
from distbp.discrete.model.tables import Tables
from partitioners._core.jit import kernel

TILE = 32
FEW_STATES = 4


@kernel
def sweep_pairs(
    graph: Graph, tables: Tables, factors: np.ndarray, damping: float, labels: tuple[int, ...]
) -> float:
    """Do what `sweep` does. The length of `labels` is the number of states, which unrolls the loops."""
    n = len(labels)
    beliefs, messages = graph.beliefs, graph.messages
    heard, old, new = np.ones((2 * n, TILE)), np.ones((2 * n, TILE)), np.ones((2 * n, TILE))
    table, scale, moved = np.ones((n * n, TILE)), np.ones(TILE), np.zeros(TILE)
    loaded, sound = np.full(TILE, -1), True
    # A tile takes every other factor, since one often shares a variable with the next.
    for tile in range(2 * (len(factors) // (2 * TILE) + 1)):
        members = factors[tile // 2 * 2 * TILE + tile % 2 :: 2][:TILE]
        for j in range(len(members)):
            f = u64(members[j])
            first, base = u64(graph.scope_ptr[f]), u64(graph.message_ptr[f])
            for k in range(2):
                start = u64(graph.scopes[first + u64(k)] * n)
                for s in range(n):
                    heard[k * n + s, j] = beliefs[start + u64(s)]
                    old[k * n + s, j] = messages[base + u64(k * n + s)]
            if loaded[j] != tables.ids[f]:
                loaded[j] = tables.ids[f]
                for e in range(n * n):
                    table[e, j] = tables.values[u64(tables.ptr[loaded[j]] + e)]
        for row in range(2 * n):
            for j in range(len(members)):
                heard[row, j] /= old[row, j]
        for k in range(2):
            for j in range(TILE):
                scale[j] = 0.0
            for s in range(n):
                for j in range(TILE):
                    total = 0.0
                    for t in range(n):
                        total += table[t * n + s if k else s * n + t, j] * heard[(1 - k) * n + t, j]
                    new[k * n + s, j] = total
                    scale[j] += total
            for row in range(k * n, k * n + n):
                for j in range(len(members)):
                    new[row, j] = (1 - damping) * new[row, j] / scale[j] + damping * old[row, j]
                    moved[j] = max(moved[j], abs(new[row, j] - old[row, j]))
                    old[row, j] = new[row, j] / old[row, j]
        for j in range(len(members)):
            f = u64(members[j])
            first, base = u64(graph.scope_ptr[f]), u64(graph.message_ptr[f])
            for k in range(2):
                start, mass = u64(graph.scopes[first + u64(k)] * n), 0.0
                for s in range(n):
                    mass += beliefs[start + u64(s)] * old[k * n + s, j]
                inverse = 1 / mass
                for s in range(n):
                    belief = beliefs[start + u64(s)] * inverse * old[k * n + s, j]
                    if not belief > LEAST:
                        sound &= beliefs[start + u64(s)] == 0 and mass > 0
                    beliefs[start + u64(s)] = belief
                    messages[base + u64(k * n + s)] = new[k * n + s, j]
    change = 0.0
    for j in range(TILE):
        change = max(change, moved[j])
    return change if sound else math.nan
