"""The quadratic min-sum messages of one block, and the sweeps that update them.

A message from i to j is a x^2 / 2 + b x. It is stored times its edge weight, as alpha = c a and beta = c b,
in a slot of its receiver, so that a node finds all that it needs side by side:

    P_i = A_ii + sum_k alpha_ki         B_i = h_i - sum_k beta_ki                x_i = B_i / P_i
    alpha_ij = -g_ij A_ij / c_ij        beta_ij = g_ij (B_i + beta_ji / c_ij)

with the gain g_ij = A_ij / (P_i - alpha_ji / c_ij).

Messages to other blocks go to an outbox that follows the last node's slots.
"""

from typing import Any

import numpy as np
from numba import int64

from distbp.gaussian.matrix.blocks import BlockMatrix
from distbp.gaussian.matrix.rows import EPSILON, Indices, Vector
from partitioners._core.heap import sift
from partitioners._core.jit import kernel

# The precision messages count as settled once they move by no more than their own rounding.
_SETTLED = 16 * EPSILON


class Messages:
    """One block's messages. `weights`, a block of the same pattern, holds a c for each edge."""

    def __init__(self, matrix: BlockMatrix, sweep: str, weights: BlockMatrix | None = None) -> None:
        self.matrix, self.order = matrix, sweep
        cut = len(matrix.coupling.data)
        slots = len(matrix.own.data) - matrix.size + cut
        self.starts, self.targets = np.zeros(matrix.size + 1, np.uint32), np.empty(slots, np.uint32)
        cut_slots = np.empty(cut, np.uint32)
        _lay_out(
            *matrix.own[:2], matrix.coupling.indptr, matrix.boundary, self.starts, self.targets, cut_slots
        )
        self._plan_exchange(cut_slots)
        self.couplings = self._per_slot(matrix)
        self.inverse_c = np.ones(1) if weights is None else 1 / self._per_slot(weights)
        self.gains, self.variances = np.empty(slots), np.empty(matrix.size)
        self.alpha, self.beta = np.zeros(slots + cut), np.zeros(slots + cut)
        self._spare = np.zeros(slots + cut if sweep == "parallel" else 0)
        self._queue = _PriorityOrder(self) if sweep == "residual" else None
        self.damping, self.settled, self.broken = 0.0, False, False

    def _plan_exchange(self, cut_slots: Indices) -> None:
        # Both ends list the edges between two blocks by the sender's global id, and then the receiver's.
        received, ghosts = self.matrix.halo.received, self.matrix.coupling.indices
        ends = np.array([place.stop for place in received.values()])
        owners = np.searchsorted(ends, ghosts, side="right")
        outbox = len(self.targets)
        self.targets[cut_slots[np.argsort(owners, kind="stable")]] = outbox + np.arange(len(ghosts))
        self._inbox = cut_slots[np.argsort(ghosts, kind="stable")].astype(np.intp)
        limits = [0, *np.cumsum(np.bincount(owners)).tolist()]
        self._outbox_of = {q: slice(limits[k], limits[k + 1]) for k, q in enumerate(received)}
        self._inbox_of = {q: self._inbox[place] for q, place in self._outbox_of.items()}
        self._packed: Vector | None = None
        self._heard: dict[int, bytes] = {}

    def _per_slot(self, matrix: BlockMatrix) -> Vector:
        values = np.empty(len(self.targets))
        _copy_to_slots(*matrix.own, matrix.coupling.indptr, matrix.coupling.data, matrix.boundary, values)
        return values

    def restart(self, c: float | None, damping: float) -> None:
        """Set every message to zero, and every edge's weight to `c` unless that is None."""
        if c is not None:
            self.inverse_c = np.array([1 / c])
        self.alpha[:] = self.beta[:] = 0.0
        self._packed, self._heard = None, {}
        self.damping, self.settled, self.broken = damping, False, False

    def sweep(self, h: Vector, offset: Vector, x: Vector) -> float:
        """Update each node once, set `x` to the means plus `offset` (if not empty), and return |change|^2."""
        self._packed = None
        if not self.settled:
            self.sweep_precisions()
        graph = self.starts, self.targets, self.inverse_c, self.gains, self.variances, self.damping
        if self._queue is not None:
            change = _sweep_by_priority(*graph, h, offset, x, self.beta, *self._queue.arrays)
        else:
            old, self.beta = self.beta, self._successor(self.beta)
            change = _sweep_means(*graph, h, offset, x, old, self.beta)
        if self.broken:
            x[:] = np.nan
        return change

    def sweep_precisions(self) -> None:
        """Update the precision messages alone. They do not depend on h."""
        old, self.alpha, self._packed = self.alpha, self._successor(self.alpha), None
        graph = self.starts, self.targets, self.inverse_c, self.gains, self.variances, self.damping
        moving, unbounded = _sweep_precisions(*graph, self.matrix.diagonal, self.couplings, old, self.alpha)
        self.settled, self.broken = not moving, self.broken or unbounded > 0

    def _successor(self, messages: Vector) -> Vector:
        """Return the array that a sweep writes to. A parallel sweep must not read what it has written."""
        if self.order != "parallel":
            return messages
        successor, self._spare = self._spare, messages
        successor[self._inbox] = messages[self._inbox]
        return successor

    def outgoing(self, neighbour: int) -> Vector:
        """Return the messages for a neighbouring block, a row (alpha, beta) each, in memory of their own."""
        if self._packed is None:
            outbox = slice(len(self.targets), None)
            self._packed = np.empty((len(self._inbox), 2))
            self._packed[:, 0], self._packed[:, 1] = self.alpha[outbox], self.beta[outbox]
        return self._packed[self._outbox_of[neighbour]]

    def absorb(self, neighbour: int, packed: Vector) -> None:
        """Take in a neighbouring block's `outgoing`."""
        slots, alpha = self._inbox_of[neighbour], packed[:, 0]
        self.beta[slots] = packed[:, 1]
        # Comparing bytes is the cheapest way to see that a settled neighbour has no news.
        heard = alpha.tobytes()
        if heard != self._heard.get(neighbour):
            self._heard[neighbour] = heard
            if not self.settled or (np.abs(self.alpha[slots] - alpha) > _SETTLED * np.abs(alpha)).any():
                self.alpha[slots], self.settled = alpha, False


class _PriorityOrder:
    """The work arrays of a sweep that takes the largest change first."""

    def __init__(self, messages: Messages) -> None:
        size = messages.matrix.size
        holders = np.repeat(
            np.arange(size + 1, dtype=np.uint32), np.diff(messages.starts, append=len(messages.beta))
        )
        weights = 1 / np.sqrt(messages.matrix.diagonal)
        heap, places = np.empty(size, np.int64), np.empty(size, np.int64)
        self.arrays = holders[messages.targets], weights, np.empty(size), heap, places


@kernel
def _lay_out(
    indptr: Indices,
    indices: Indices,
    ghost_indptr: Indices,
    boundary: Indices,
    starts: Indices,
    targets: Indices,
    cut_slots: Indices,
) -> None:
    # A node has a slot for each own neighbour, ascending, and then one for each ghost. targets[k] is the slot
    # at the other end of slot k's edge.
    cursor = np.empty(len(starts), np.uint32)
    slot = row = 0
    for i in range(len(starts) - 1):
        for k in range(indptr[i], indptr[i + 1]):
            j = indices[k]
            if j == i:
                cursor[i] = slot
                continue
            if j < i:
                targets[slot], targets[cursor[j]] = cursor[j], slot
                cursor[j] += 1
            slot += 1
        if row < len(boundary) and boundary[row] == i:
            for k in range(ghost_indptr[row], ghost_indptr[row + 1]):
                cut_slots[k] = slot
                slot += 1
            row += 1
        starts[i + 1] = slot


@kernel
def _copy_to_slots(
    indptr: Indices,
    indices: Indices,
    data: Vector,
    ghost_indptr: Indices,
    ghost_data: Vector,
    boundary: Indices,
    values: Vector,
) -> None:
    slot = row = 0
    for i in range(len(indptr) - 1):
        for k in range(indptr[i], indptr[i + 1]):
            if indices[k] != i:
                values[slot] = data[k]
                slot += 1
        if row < len(boundary) and boundary[row] == i:
            for k in range(ghost_indptr[row], ghost_indptr[row + 1]):
                values[slot] = ghost_data[k]
                slot += 1
            row += 1


@kernel(fastmath=False)
def _sweep_precisions(
    starts: Indices,
    targets: Indices,
    inverse_c: Vector,
    gains: Vector,
    variances: Vector,
    damping: float,
    diagonal: Vector,
    couplings: Vector,
    old: Vector,
    new: Vector,
) -> tuple[int, int]:
    # alpha_ij <- d alpha_ij - (1 - d) g_ij A_ij / c_ij. The gains keep (1 - d) g_ij for the means' sweep.
    # Returns how many messages moved, and how many were the minimum of a parabola that opens downwards.
    per_edge = np.uint64(len(inverse_c) > 1)
    moving = unbounded = 0
    for i in range(len(variances)):
        precision = diagonal[i]
        for k in range(starts[i], starts[i + 1]):
            precision += old[k]
        variances[i] = 1.0 / precision
        for k in range(starts[i], starts[i + 1]):
            weight, before = inverse_c[k * per_edge], old[targets[k]]
            cavity = precision - old[k] * weight
            gain = (1.0 - damping) * couplings[k] / cavity
            after = damping * before - gain * (couplings[k] * weight)
            gains[k], new[targets[k]] = gain, after
            moving += abs(after - before) > _SETTLED * abs(after)
            unbounded += not cavity > 0.0
    return moving, unbounded


@kernel(fastmath=False)
def _sweep_means(
    starts: Indices,
    targets: Indices,
    inverse_c: Vector,
    gains: Vector,
    variances: Vector,
    damping: float,
    h: Vector,
    offset: Vector,
    x: Vector,
    old: Vector,
    new: Vector,
) -> float:
    # beta_ij <- d beta_ij + (1 - d) g_ij (B_i + beta_ji / c_ij). Sequential when `old` is `new`.
    per_edge, moved = np.uint64(len(inverse_c) > 1), 0.0
    for i in range(len(x)):
        start, stop, field = starts[i], starts[i + 1], h[i]
        for k in range(start, stop):
            field -= old[k]
        mean = field * variances[i] + offset[i] if len(offset) else field * variances[i]
        moved += (mean - x[i]) ** 2
        x[i] = mean
        for k in range(start, stop):
            message = gains[k] * (field + old[k] * inverse_c[k * per_edge])
            new[targets[k]] = message + damping * old[targets[k]] if damping else message
    return moved


@kernel(fastmath=False)
def _sweep_by_priority(
    starts: Indices,
    targets: Indices,
    inverse_c: Vector,
    gains: Vector,
    variances: Vector,
    damping: float,
    h: Vector,
    offset: Vector,
    x: Vector,
    beta: Vector,
    receivers: Indices,
    weights: Vector,
    key: Vector,
    heap: Any,
    places: Any,
) -> float:
    # The first n steps only measure each node's pending change, sum_j |change of beta_ij| / sqrt(A_jj), and
    # queue it. The next n update the node on top, and add to its receivers' priorities what they pass on.
    # A node's key is minus its priority.
    size, per_edge, moved = len(x), np.uint64(len(inverse_c) > 1), 0.0
    for step in range(2 * size):
        i = step if step < size else heap[0]
        field, pending = h[i], 0.0
        for k in range(starts[i], starts[i + 1]):
            field -= beta[k]
        mean = field * variances[i] + offset[i] if len(offset) else field * variances[i]
        moved += (mean - x[i]) ** 2
        x[i] = mean
        for k in range(starts[i], starts[i + 1]):
            j, before = receivers[k], beta[targets[k]]
            after = gains[k] * (field + beta[k] * inverse_c[k * per_edge]) + damping * before
            change = abs(after - before) * weights[j if j < size else i]
            pending += change
            if step >= size:
                beta[targets[k]] = after
                if j < size:
                    key[j] -= change
                    sift(heap, places, key, size, int64(j))
        if step < size:
            key[i], places[i] = -pending, i
        else:
            key[i] = -damping * pending
        sift(heap, places, key, min(step + 1, size), i)
    return moved
