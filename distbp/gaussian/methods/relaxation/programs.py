"""The block programs of the sweeping methods."""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from distbp.gaussian.blocks import BlockMatrix
from distbp.gaussian.matrix import Indices, Vector
from distbp.gaussian.method import measurement
from distbp.gaussian.methods.relaxation.messages import Messages
from distbp.gaussian.stopping import StopRule
from distbp.results import Reason
from distbp.runtime.block import Block, Request, SavedArrays, Step
from distbp.runtime.collectives import exchange
from distbp.runtime.coordinator import Coordinator, Criteria, Measurement, Status
from distbp.runtime.schedules import iterate
from partitioners._core.jit import kernel


class Settings(NamedTuple):
    """`c` is None where the blocks hold a weight per edge, and for the methods that have no weights."""

    c: float | None
    damping: float


class Job(NamedTuple):
    """One block's input to a run."""

    b: Vector
    x0: Vector | None
    rule: StopRule
    criteria: Criteria
    settings: Settings


class Report(NamedTuple):
    """One block's output. `last` is given only after a failure, and `growth` is its error over the best's."""

    best: Vector
    last: Vector | None
    stop: Reason
    iterations: int
    growth: float


def load(block: Block, payload: tuple[BlockMatrix, str, str, BlockMatrix | None]) -> None:
    """Keep the block's rows, and lay out its messages."""
    matrix, method, sweep, weights = payload
    block.store.clear()
    block.store.update(matrix=matrix, method=method)
    if method == "min-sum":
        block.store["messages"] = Messages(matrix, sweep, weights)


def relax(block: Block, job: Job) -> Step[Report]:
    """Sweep from the job's start until the coordinator says stop."""
    state = (_MinSum if "messages" in block.store else _Stationary)(block, job)
    if job.x0 is not None:
        state.warm_start((yield from state.matrix.halo.exchange(block, state.x)))
    status = yield from iterate(block, state, job.criteria)
    assert status.reason is not None
    last = state.measured if status.reason in (Reason.DIVERGED, Reason.STALLED) else None
    growth = job.rule.error(status.total) / state.least_error if state.least_error else 1.0
    return Report(state.best, last, status.reason, status.iteration, growth)


def settle(block: Block, payload: tuple[Settings, Criteria]) -> Step[tuple[Vector, Status]]:
    """Sweep the precision messages alone, in rounds, and return the beliefs' precisions P_i."""
    (settings, criteria), messages = payload, block.store["messages"]
    messages.restart(*settings)
    coordinator, before, sweeps = Coordinator(block, criteria), np.zeros(messages.matrix.size), 0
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


class _Sweeper(ABC):
    """What the methods share as a `Relaxation`: the true residual, the best iterate, and falling quiet."""

    def __init__(self, block: Block, job: Job) -> None:
        self.matrix: BlockMatrix = block.store["matrix"]
        self.neighbours = self.matrix.halo.neighbours
        self.b, self.rule = np.array(job.b), job.rule
        self.x = np.zeros(self.matrix.size) if job.x0 is None else np.array(job.x0)
        self.best = self.measured = self.x.copy()
        self.least_error = math.inf
        self._change = self._quiet = 0.0

    @abstractmethod
    def warm_start(self, ghosts: Vector) -> None:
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
        block.stats.residual = self.rule.residual(sums)
        # Change and residual fall together. The block may sleep well within its share of the target.
        excess = measurement(self.rule, sums * block.count).distance
        self._quiet = change / (2 * excess) if excess else change
        return sums

    def combine(self, first: Vector, second: Vector) -> Vector:
        with np.errstate(over="ignore"):
            return first + second

    def judge(self, total: Vector) -> Measurement:
        stuck = self.rule.error(total) >= self.least_error and self.rule.at_floor(total)
        return measurement(self.rule, total)._replace(stop=Reason.METHOD if stuck else None)

    def review(self, status: Status) -> None:
        if status.improved:
            self.best, self.least_error = self.measured, self.rule.error(status.total)

    def snapshot(self) -> SavedArrays:
        return {"x": (self.matrix.nodes, self.best)}


class _MinSum(_Sweeper):
    """Messages start at zero, so from a warm start they solve for the correction to it."""

    def __init__(self, block: Block, job: Job) -> None:
        super().__init__(block, job)
        self.messages: Messages = block.store["messages"]
        self.messages.restart(*job.settings)
        self.field, self.offset = self.b, np.empty(0)

    def warm_start(self, ghosts: Vector) -> None:
        self.field, self.offset = np.empty_like(self.b), self.x.copy()
        self.matrix.residual(self.x, ghosts, self.b, self.field)

    def update(self) -> float:
        return self.messages.sweep(self.field, self.offset, self.x)

    def outgoing(self, neighbour: int) -> Vector:
        return self.messages.outgoing(neighbour)

    def absorb(self, neighbour: int, payload: Vector) -> None:
        self.messages.absorb(neighbour, payload)


class _Stationary(_Sweeper):
    """Jacobi, or Gauss-Seidel inside each block."""

    def __init__(self, block: Block, job: Job) -> None:
        super().__init__(block, job)
        self.steps = (1 - job.settings.damping) / self.matrix.diagonal
        self.ghosts = np.zeros(len(self.matrix.halo.ghosts))
        self.spare = np.empty_like(self.x) if block.store["method"] == "jacobi" else self.x

    def warm_start(self, ghosts: Vector) -> None:
        self.ghosts = ghosts

    def update(self) -> float:
        self.x, self.spare, matrix = self.spare, self.x, self.matrix
        return _step(
            *matrix.own,
            *matrix.coupling,
            matrix.boundary,
            self.steps,
            self.b,
            self.ghosts,
            self.spare,
            self.x,
        )

    def outgoing(self, neighbour: int) -> Vector:
        return self.x[self.matrix.halo.sent[neighbour]]

    def absorb(self, neighbour: int, payload: Vector) -> None:
        self.ghosts[self.matrix.halo.received[neighbour]] = payload


@kernel(fastmath=False)
def _step(
    indptr: Indices,
    indices: Indices,
    data: Vector,
    ghost_indptr: Indices,
    ghost_indices: Indices,
    ghost_data: Vector,
    boundary: Indices,
    steps: Vector,
    b: Vector,
    ghosts: Vector,
    old: Vector,
    new: Vector,
) -> float:
    # x_i <- x_i + (1 - d) (b_i - sum_j A_ij x_j) / A_ii. Gauss-Seidel when `old` is `new`.
    row, moved = 0, 0.0
    for i in range(len(b)):
        r = b[i]
        for k in range(indptr[i], indptr[i + 1]):
            r -= data[k] * old[indices[k]]
        if row < len(boundary) and boundary[row] == i:
            for k in range(ghost_indptr[row], ghost_indptr[row + 1]):
                r -= ghost_data[k] * ghosts[ghost_indices[k]]
            row += 1
        new[i] = old[i] + r * steps[i]
        moved += (r * steps[i]) ** 2
    return moved
