"""Fiduccia-Mattheyses refinement of a k-way cut, in time that grows with the boundary alone.

Fiduccia and Mattheyses, "A linear-time heuristic for improving network partitions", 1982.
"""

import heapq
from typing import NamedTuple

import numpy as np
from numba import int64

from partitioners._core.contraction import Graph
from partitioners._core.interruption import poll
from partitioners._core.jit import kernel

# A pass costs about as much as this many nodes of coarsening for each node on the boundary.
_PASS_COST = 25
_FEWEST_PASSES, _MOST_PASSES = 2, 12
_LEAST_IMPROVEMENT = 0.002
# A neighbour's move changes little for a hub, and finding the hub's gain again would cost its degree.
_HUB_DEGREE = 128
_LISTED, _MOVED = 1, 2


class Blocks(NamedTuple):
    """The block and the load of each node, the load of each block, and the most that a block may bear."""

    assignment: np.ndarray
    loads: np.ndarray
    totals: np.ndarray
    limit: float


def refine(graph: Graph, blocks: Blocks, candidates: np.ndarray) -> np.ndarray:
    """Move nodes between `blocks` to lower the cut, and return the new boundary.

    `candidates` must include the present boundary.
    """
    graph = graph.read_only()
    nodes = len(blocks.loads)
    listed, state = np.empty(nodes, np.uint32), np.zeros(nodes, np.uint8)
    listed[: len(candidates)] = candidates
    state[candidates] = _LISTED
    count, cut = _keep_boundary(graph, blocks.assignment, listed, len(candidates), state)
    pull = np.zeros(len(blocks.totals))
    for _ in range(min(_MOST_PASSES, max(_FEWEST_PASSES, nodes // (_PASS_COST * count + 1)))):
        poll()
        before = cut
        count = _improve(graph, blocks, listed, count, state, pull)
        count, cut = _keep_boundary(graph, blocks.assignment, listed, count, state)
        if cut >= (1 - _LEAST_IMPROVEMENT) * before:
            break
    return listed[:count]


@kernel(allocates=False)
def _keep_boundary(
    graph: Graph, assignment: np.ndarray, listed: np.ndarray, count: int, state: np.ndarray
) -> tuple[int, float]:
    indptr, indices, weights = graph
    kept, cut = 0, 0.0
    for k in range(count):
        i = listed[k]
        state[i] = 0
        for e in range(indptr[i], indptr[i + 1]):
            if assignment[indices[e]] != assignment[i]:
                state[i] = _LISTED
                cut += weights[e] if len(weights) else 1.0
        if state[i]:
            listed[kept] = i
            kept += 1
    return kept, cut / 2


@kernel(inline=True, allocates=False, internal=True)
def _best_move(graph: Graph, blocks: Blocks, pull: np.ndarray, i: int) -> tuple[float, int]:
    # gain(i, b) = w(i, block b) - w(i, own block), over the neighbouring blocks with room for i
    indptr, indices, weights = graph
    assignment, loads, totals, limit = blocks
    for e in range(indptr[i], indptr[i + 1]):
        if indices[e] != i:
            pull[assignment[indices[e]]] += weights[e] if len(weights) else 1.0
    held = pull[assignment[i]]
    strongest, target = 0.0, -1
    for e in range(indptr[i], indptr[i + 1]):
        b = assignment[indices[e]]
        if b != assignment[i] and pull[b] > strongest and totals[b] <= limit - loads[i]:
            strongest, target = pull[b], b
        pull[b] = 0.0
    return strongest - held, target


@kernel(inline=True, allocates=False, internal=True)
def _move(blocks: Blocks, i: int, target: int) -> None:
    blocks.totals[blocks.assignment[i]] -= blocks.loads[i]
    blocks.totals[target] += blocks.loads[i]
    blocks.assignment[i] = target


@kernel
def _improve(
    graph: Graph, blocks: Blocks, listed: np.ndarray, count: int, state: np.ndarray, pull: np.ndarray
) -> int:
    # Take the best move again and again, uphill too, then return to the lowest cut seen. Among equal
    # gains the newest goes first, so that a run of moves follows one ledge of the boundary to its end.
    indptr, indices, _ = graph
    queue = [(0.0, 0, 0) for _ in range(0)]
    moves = [(0, 0) for _ in range(0)]
    for k in range(count):
        i = int64(listed[k])
        gain, target = _best_move(graph, blocks, pull, i)
        if target >= 0:
            heapq.heappush(queue, (-gain, 0, i))
    patience = min(100 + count, 2000)
    total = best = 0.0
    kept = 0
    while len(queue) and len(moves) - kept < patience:
        key, _, i = heapq.heappop(queue)
        if state[i] == _MOVED:
            continue
        gain, target = _best_move(graph, blocks, pull, i)
        if target < 0 or gain < -key:
            continue
        moves.append((i, int64(blocks.assignment[i])))
        _move(blocks, i, target)
        state[i] = _MOVED
        total += gain
        if total > best:
            best, kept = total, len(moves)
        for e in range(indptr[i], indptr[i + 1]):
            j = int64(indices[e])
            if state[j] == 0:
                listed[count], state[j] = j, _LISTED
                count += 1
            if state[j] != _MOVED and indptr[j + 1] - indptr[j] <= _HUB_DEGREE:
                gain, target = _best_move(graph, blocks, pull, j)
                if target >= 0:
                    heapq.heappush(queue, (-gain, -len(moves), j))
    for k in range(kept, len(moves)):
        _move(blocks, *moves[k])
    return count
