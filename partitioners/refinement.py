"""Fiduccia-Mattheyses refinement of a k-way cut, in time that grows with the boundary alone."""

import heapq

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


def refine(
    graph: Graph,
    loads: np.ndarray,
    assignment: np.ndarray,
    candidates: np.ndarray,
    block_loads: np.ndarray,
    limit: float,
) -> np.ndarray:
    """Move nodes to lower the cut, loading no block beyond `limit`, and return the new boundary.

    `candidates` must include the present boundary. `assignment` and `block_loads` are updated in place.
    """
    listed, state = np.empty(len(loads), np.uint32), np.zeros(len(loads), np.uint8)
    listed[: len(candidates)], state[candidates] = candidates, _LISTED
    count, cut = _keep_boundary(*graph, assignment, listed, len(candidates), state)
    pull = np.zeros(len(block_loads))
    for _ in range(min(_MOST_PASSES, max(_FEWEST_PASSES, len(loads) // (_PASS_COST * count + 1)))):
        poll()
        count = _improve(*graph, loads, assignment, block_loads, limit, listed, count, state, pull)
        before, (count, cut) = cut, _keep_boundary(*graph, assignment, listed, count, state)
        if cut >= (1 - _LEAST_IMPROVEMENT) * before:
            break
    return listed[:count]


@kernel
def _keep_boundary(
    indptr: np.ndarray,
    indices: np.ndarray,
    weights: np.ndarray,
    assignment: np.ndarray,
    listed: np.ndarray,
    count: int,
    state: np.ndarray,
) -> tuple[int, float]:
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
def _best_move(
    indptr: np.ndarray,
    indices: np.ndarray,
    weights: np.ndarray,
    assignment: np.ndarray,
    block_loads: np.ndarray,
    room: float,
    pull: np.ndarray,
    i: int,
) -> tuple[float, int]:
    # gain(i, b) = w(i, block b) - w(i, own block), over the neighbouring blocks with a load within `room`
    for e in range(indptr[i], indptr[i + 1]):
        if indices[e] != i:
            pull[assignment[indices[e]]] += weights[e] if len(weights) else 1.0
    held, strongest, target = pull[assignment[i]], 0.0, -1
    for e in range(indptr[i], indptr[i + 1]):
        b = assignment[indices[e]]
        if b != assignment[i] and pull[b] > strongest and block_loads[b] <= room:
            strongest, target = pull[b], b
        pull[b] = 0.0
    return strongest - held, target


@kernel
def _improve(
    indptr: np.ndarray,
    indices: np.ndarray,
    weights: np.ndarray,
    loads: np.ndarray,
    assignment: np.ndarray,
    block_loads: np.ndarray,
    limit: float,
    listed: np.ndarray,
    count: int,
    state: np.ndarray,
    pull: np.ndarray,
) -> int:
    # Take the best move again and again, uphill too, then return to the lowest cut seen. Among equal
    # gains the newest goes first, so that a run of moves follows one ledge of the boundary to its end.
    queue = [(0.0, 0, 0) for _ in range(0)]
    moves = [(0, 0) for _ in range(0)]
    for k in range(count):
        i = int64(listed[k])
        gain, target = _best_move(
            indptr, indices, weights, assignment, block_loads, limit - loads[i], pull, i
        )
        if target >= 0:
            heapq.heappush(queue, (-gain, 0, i))
    patience = min(100 + count, 2000)
    total, best, kept = 0.0, 0.0, 0
    while len(queue) and len(moves) - kept < patience:
        key, _, i = heapq.heappop(queue)
        if state[i] == _MOVED:
            continue
        gain, target = _best_move(
            indptr, indices, weights, assignment, block_loads, limit - loads[i], pull, i
        )
        if target < 0 or gain < -key:
            continue
        moves.append((i, int64(assignment[i])))
        block_loads[assignment[i]] -= loads[i]
        block_loads[target] += loads[i]
        assignment[i], state[i] = target, _MOVED
        total += gain
        if total > best:
            best, kept = total, len(moves)
        for e in range(indptr[i], indptr[i + 1]):
            j = int64(indices[e])
            if state[j] == 0:
                listed[count], state[j] = j, _LISTED
                count += 1
            if state[j] != _MOVED and indptr[j + 1] - indptr[j] <= _HUB_DEGREE:
                room = limit - loads[j]
                gain, target = _best_move(indptr, indices, weights, assignment, block_loads, room, pull, j)
                if target >= 0:
                    heapq.heappush(queue, (-gain, -len(moves), j))
    for k in range(kept, len(moves)):
        i, source = moves[k]
        block_loads[assignment[i]] -= loads[i]
        block_loads[source] += loads[i]
        assignment[i] = source
    return count
