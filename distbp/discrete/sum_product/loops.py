"""The iterations over one block's clusters on loops, as a `Relaxation`."""

import math
from typing import Any, NamedTuple

import numpy as np

from distbp.discrete.model import pointers
from distbp.discrete.sum_product.clock import Clock, Slice
from distbp.discrete.sum_product.parts import Part
from distbp.discrete.tables.circuit import BACKWARD, FORWARD
from distbp.discrete.tables.messages import Messages
from distbp.discrete.tables.storage import Update
from distbp.results import Reason
from distbp.runtime.block import Block, SavedArrays, Step
from distbp.runtime.collectives import allgather, allreduce, exchange
from distbp.runtime.coordinator import Criteria, Measurement, Status
from distbp.runtime.schedules import iterate

# Loops drive ruled-out states towards zero ever faster. Their messages stop at 2**-_FLOOR, or twice as deep
# as the model's own tables, which keeps them in the fast range of the kernels.
_FLOOR = 300.0
# A first snapshot is worth its cost once there has been a second of iterating for this many of its bytes.
_SAVED_BYTES = 1e7
# Unless the caller chose, damping begins when this many iterations bring no new least residual.
_PATIENCE, _DAMPING = 10, 0.5


class Settings(NamedTuple):
    """How to iterate. `saved` holds the block's messages to resume from; snapshots are filed under `name`."""

    criteria: Criteria
    sweep: str
    damping: float | None
    ibound: int
    name: str
    saved: np.ndarray | None


class Ending(NamedTuple):
    """How the iterations ended."""

    stop: Reason = Reason.CONVERGED
    iterations: int = 1
    residual: float = 0.0


class _Figures(NamedTuple):
    change: float
    impossible: bool
    late: bool
    overspent: bool


class Loops:
    """Sweeps a block whose inward pass is done. `depth` is the greatest among the model's own tables."""

    def __init__(self, block: Block, settings: Settings, clock: Clock, depth: float) -> None:
        part: Part = block.store["part"]
        self._block, self._settings, self._clock, self._part = block, settings, clock, part
        self._messages: Messages = block.store["messages"]
        self._update = Update(FORWARD | BACKWARD, False, float(settings.damping or 0), max(_FLOOR, 2 * depth))
        self._forward = clock.split(part.loop.clusters)
        self._backward = [Slice(clusters[::-1].copy(), work) for clusters, work in reversed(self._forward)]
        self._work = 2 * sum(work for _, work in self._forward)
        self._unsynchronised = settings.criteria.schedule == "async" and block.count > 1
        self.neighbours = sorted(part.loop.sends)
        self._change, self._impossible, self._last_best = math.inf, False, settings.criteria.start
        self._used: dict[int, np.ndarray] = {}
        self._measured: np.ndarray | None = None
        self._base, self._began = 0, block.control.deadline.elapsed
        if settings.saved is not None:
            self._messages.unpack(self._ports(), settings.saved, "target")
        if settings.sweep == "parallel":
            self._spare = np.empty_like(self._messages.values)
        elif settings.sweep == "residual":
            from distbp.discrete.tables.priority import Priorities

            self._priorities = Priorities(self._messages, part.wiring, part.loop.clusters)

    def run(self) -> Step[tuple[Ending, float]]:
        """Iterate, and return the ending, with -inf if the evidence turned out impossible."""
        block = self._block
        self._base = sum((yield from allgather(block, len(self._messages.values)))[: block.index])
        yield from self._agree()
        status = yield from iterate(block, self, self._settings.criteria)
        if self._unsynchronised:
            if status.reason == Reason.CONVERGED and self._measured is not None:
                self._messages.values = self._measured
            yield from self._agree()
        failed = yield from allreduce(block, self._impossible, max)
        return Ending(
            status.reason or Reason.METHOD, status.iteration, status.total.change
        ), -math.inf if failed else 0.0

    def _ports(self) -> np.ndarray:
        return np.flatnonzero(self._part.wiring.kind & (FORWARD | BACKWARD))

    def _agree(self) -> Step[None]:
        incoming = yield from exchange(self._block, {k: self.outgoing(k) for k in self.neighbours})
        for neighbour, payload in incoming.items():
            self.absorb(neighbour, payload)

    def sweep(self) -> bool:
        messages, update = self._messages, self._update
        if self._unsynchronised:
            self._used = {k: messages.pack(ports, "source") for k, ports in self._part.loop.receives.items()}
        self._change = 0.0
        if self._settings.sweep == "sequential":
            self._visit(self._forward, update._replace(kinds=FORWARD), None)
            self._visit(self._backward, update._replace(kinds=BACKWARD), None)
        elif self._settings.sweep == "residual":
            start = self._block.control.deadline.elapsed
            with self._clock.patience.watching():
                self._note(*self._priorities.sweep(update))
            self._clock.count(self._work, start)
        else:
            np.copyto(self._spare, messages.values)
            self._visit(self._forward, update, self._spare)
            messages.values, self._spare = self._spare, messages.values
        return self._settings.criteria.target < self._change < math.inf

    def _visit(self, slices: list[Slice], update: Update, new: np.ndarray | None) -> None:
        for turn, piece in enumerate(slices):
            if turn and (self._clock.spare() < 0 or self._block.control.stop):
                self._change = math.inf
                return
            self._note(*self._clock.visit(piece, update, new))

    def _note(self, log_scale: float, change: float) -> None:
        self._impossible |= log_scale == -math.inf
        self._change = max(self._change, change)

    def outgoing(self, neighbour: int) -> np.ndarray:
        return self._messages.pack(self._part.loop.sends[neighbour])

    def absorb(self, neighbour: int, payload: np.ndarray) -> None:
        self._messages.unpack(self._part.loop.receives[neighbour], payload)

    def measure(self, block: Block) -> Step[_Figures]:
        change, used = self._change, self._used
        if self._unsynchronised:
            # A small change proves little if the sweep read messages that their senders have since moved on.
            self._measured = (
                self._messages.values.copy() if change <= self._settings.criteria.target else None
            )
            current = yield from exchange(block, {k: self.outgoing(k) for k in self.neighbours})
            for neighbour, packed in used.items():
                lag = np.abs(np.maximum(current[neighbour], 0) - np.maximum(packed, 0))
                sizes = self._messages.extents(self._part.loop.receives[neighbour], "source")[1]
                lag[pointers(sizes)[:-1]] = 0
                change = max(change, float(lag.max()))
        block.stats.residual = change
        late = self._clock.spare(self._work / 2) < 0
        return _Figures(change, self._impossible, late, self._clock.overspent(self._work))

    def combine(self, first: _Figures, second: _Figures) -> _Figures:
        return _Figures._make(map(max, first, second))

    def judge(self, total: _Figures) -> Measurement:
        control = self._block.control
        # The driver spaces snapshots by what the last one took, which says nothing about the first.
        control.save &= control.deadline.elapsed - self._began >= self._messages.values.nbytes / _SAVED_BYTES
        stop = Reason.METHOD if total.impossible else Reason.TIME_LIMIT if total.late else None
        stop = stop or (Reason.MAXITER if total.overspent else None)
        details = {"ibound": self._settings.ibound}
        return Measurement(
            total.change, total.change <= self._settings.criteria.target, reason=stop, details=details
        )

    def review(self, status: Status) -> None:
        if status.improved:
            self._last_best = status.iteration
        elif self._settings.damping is None and status.iteration >= self._last_best + _PATIENCE:
            self._update = self._update._replace(damping=_DAMPING)

    def snapshot(self) -> SavedArrays:
        # The values go as they lie, with the place of each message under the plan's number for its port.
        ports, name = self._ports(), self._settings.name
        places: Any = self._base + self._messages.extents(ports, "target")[0]
        return {
            "values": (slice(self._base, self._base + len(self._messages.values)), self._messages.values),
            name: (self._part.port_ids[ports], places),
            "ibound": (slice(0, 1), np.array([self._settings.ibound])),
        }
