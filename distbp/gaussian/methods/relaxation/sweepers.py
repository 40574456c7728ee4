"""One run of a sweeping method on one right-hand side, as the schedules see it."""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from distbp.gaussian.matrix.blocks import BlockMatrix, Stencil
from distbp.gaussian.matrix.rows import Vector
from distbp.gaussian.methods.base import Goal
from distbp.gaussian.methods.relaxation.messages import Messages
from distbp.gaussian.stopping import measurement
from distbp.results import Reason
from distbp.runtime.block import Block, Request, SavedArrays, Step
from distbp.runtime.collectives import exchange
from distbp.runtime.coordinator import Coordinator, Criteria, Measurement, Status
from partitioners._core.jit import kernel


def settle(block: Block, messages: Messages, criteria: Criteria) -> Step[tuple[Vector, Status]]:
    """Sweep the precision messages alone, in rounds, and return the beliefs' precisions P_i."""
    coordinator = Coordinator(block, criteria)
    before, sweeps = np.zeros(messages.matrix.size), 0
    while True:
        messages.sweep_precisions()
        sweeps += 1
        yield Request.SWEPT
        outgoing = {q: messages.outgoing(q) for q in messages.matrix.halo.neighbours}
        for neighbour, incoming in (yield from exchange(block, outgoing)).items():
            messages.absorb(neighbour, incoming)
        after = 1 / messages.variances
        change = math.nan if messages.broken else np.abs(1 - before / after).max(initial=0.0)
        status = yield from coordinator.check(
            sweeps, change, lambda total: Measurement(total, total <= criteria.target), np.maximum
        )
        if status.reason:
            return after, status
        before = after


class Sweeper(ABC):
    """What the methods share as a `Relaxation`: the true residual, the best iterate, and falling quiet."""

    def __init__(self, matrix: BlockMatrix, goal: Goal) -> None:
        self.matrix = matrix
        self.neighbours = matrix.halo.neighbours
        self.b = goal.b[:, 0].copy()
        self.rule = goal.rules[0]
        self.x = np.zeros(matrix.size) if goal.x0 is None else goal.x0[:, 0].copy()
        self.best = self.measured = self.x.copy()
        self.least_error = math.inf
        self._snapshot = goal.snapshot
        self._change = self._quiet = 0.0

    @abstractmethod
    def warm_start(self, block: Block) -> Step[None]:
        """Go on from `x`, which is not zero."""

    @abstractmethod
    def update(self) -> float:
        """Sweep once, and return the squared norm of the change in `x`."""

    @abstractmethod
    def outgoing(self, neighbour: int) -> Any: ...

    @abstractmethod
    def absorb(self, neighbour: int, payload: Any) -> None: ...

    def sweep(self) -> bool:
        self._change = math.sqrt(self.update())
        return not self._change <= self._quiet

    def measure(self, block: Block) -> Step[Vector]:
        self.measured, change = self.x.copy(), self._change
        ghosts = yield from self.matrix.halo.exchange(block, self.measured)
        sums = self.matrix.residual(self.measured, ghosts, self.b)
        block.stats.residual = self.rule.residual(sums.tolist())
        # Change and residual fall together. The block may sleep well within its share of the target.
        excess = measurement(self.rule, (sums * block.count).tolist()).distance
        self._quiet = change / (2 * excess) if excess else change
        return sums

    def combine(self, first: Vector, second: Vector) -> Vector:
        with np.errstate(over="ignore"):
            return first + second

    def judge(self, total: Vector) -> Measurement:
        sums = total.tolist()
        found = measurement(self.rule, sums)
        stuck = self.rule.error(sums) >= self.least_error and self.rule.at_floor(sums)
        return found._replace(reason=Reason.FLOAT64_LIMIT) if stuck else found

    def review(self, status: Status) -> None:
        if status.improved:
            self.best = self.measured
            self.least_error = self.rule.error(status.total)

    def snapshot(self) -> SavedArrays:
        return self._snapshot(self.best[:, None])


class MessageSweeper(Sweeper):
    """Min-sum. Messages start at zero, so from a warm start they solve for the correction to it."""

    def __init__(self, messages: Messages, goal: Goal) -> None:
        super().__init__(messages.matrix, goal)
        self.messages = messages
        self.field = self.b
        self.offset = np.empty(0)

    def warm_start(self, block: Block) -> Step[None]:
        self.offset = self.x.copy()
        self.field = self.b - (yield from self.matrix.times(block, self.x))

    def update(self) -> float:
        return self.messages.sweep(self.field, self.offset, self.x)

    def outgoing(self, neighbour: int) -> Vector:
        return self.messages.outgoing(neighbour)

    def absorb(self, neighbour: int, payload: Vector) -> None:
        self.messages.absorb(neighbour, payload)


class Stationary(Sweeper):
    """Jacobi, or if it works `in_place`, Gauss-Seidel inside each block."""

    def __init__(self, matrix: BlockMatrix, goal: Goal, damping: float, in_place: bool) -> None:
        super().__init__(matrix, goal)
        self.steps = (1 - damping) / matrix.diagonal
        self.ghosts = np.zeros(len(matrix.halo.ghosts))
        self.spare = self.x if in_place else np.empty_like(self.x)

    def warm_start(self, block: Block) -> Step[None]:
        self.ghosts = yield from self.matrix.halo.exchange(block, self.x)

    def update(self) -> float:
        self.x, self.spare = self.spare, self.x
        return _step(self.matrix.stencil, self.steps, self.b, self.ghosts, self.spare, self.x)

    def outgoing(self, neighbour: int) -> Vector:
        return self.x[self.matrix.halo.sent[neighbour]]

    def absorb(self, neighbour: int, payload: Vector) -> None:
        self.ghosts[self.matrix.halo.received[neighbour]] = payload


@kernel(fastmath=False)
def _step(matrix: Stencil, steps: Vector, b: Vector, ghosts: Vector, old: Vector, new: Vector) -> float:
    # x_i <- x_i + (1 - d) (b_i - sum_j A_ij x_j) / A_ii. Gauss-Seidel when `old` is `new`.
    own, coupling, boundary = matrix.own, matrix.coupling, matrix.boundary
    row, moved = 0, 0.0
    for i in range(len(b)):
        r = b[i]
        for k in range(own.indptr[i], own.indptr[i + 1]):
            r -= own.data[k] * old[own.indices[k]]
        if row < len(boundary) and boundary[row] == i:
            for k in range(coupling.indptr[row], coupling.indptr[row + 1]):
                r -= coupling.data[k] * ghosts[coupling.indices[k]]
            row += 1
        new[i] = old[i] + r * steps[i]
        moved += (r * steps[i]) ** 2
    return moved
