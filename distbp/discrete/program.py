"""The block program of every method for marginals: an inward pass, iterations on the loops, an outward pass."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from distbp.discrete.model import pointers
from distbp.discrete.parts import Part, Stage
from distbp.discrete.plan import OPERATIONS_PER_SECOND
from distbp.discrete.tables.circuit import BACKWARD, DOWN, FORWARD, QUERY, TOTAL, UP
from distbp.discrete.tables.contraction import Update
from distbp.discrete.tables.messages import Messages
from distbp.runtime.block import Block, SavedArrays, Step
from distbp.runtime.collectives import allgather, allreduce, exchange
from distbp.runtime.coordinator import Measurement, Rules, Stop, Verdict
from distbp.runtime.relaxation import iterate

# Operations between two looks at the clock, which is also when a signal is seen.
_SLICE = 2e7
# Loops drive ruled-out states towards zero ever faster. Their messages stop at 2**-_FLOOR, or twice as deep
# as the model's own tables, which keeps them in the fast range of the kernels.
_FLOOR = 300.0
# Unless the caller chose, damping begins when this many iterations bring no new least residual.
_PATIENCE, _DAMPING = 10, 0.5


class Job(NamedTuple):
    """One run's input to a block: `tables[starts[k]:]` is the factor that `ports[k]` reads.

    `saved` holds the block's loop messages to resume from. With `punctual`, a pass that would overrun the
    time limit is given up.
    """

    ports: np.ndarray
    starts: np.ndarray
    tables: np.ndarray
    rules: Rules
    sweep: str
    damping: float | None
    iterates: bool
    punctual: bool
    name: str
    ibound: int
    saved: np.ndarray | None


class Ending(NamedTuple):
    """How the iterations ended."""

    stop: Stop = Stop.CONVERGED
    iterations: int = 1
    residual: float = 0.0


class Share(NamedTuple):
    """A block's answer. `log_z` is -inf if the evidence is impossible, and NaN if time ran out."""

    log_z: float
    factor_logs: np.ndarray
    probabilities: np.ndarray
    ending: Ending


def set_up(block: Block, part: Part) -> None:
    """Compile a block's part, in place of any earlier one."""
    block.store.pop("messages", None)
    block.store.update(part=part, messages=Messages(part.wiring))


def infer(block: Block, job: Job) -> Step[Share]:
    """Propagate, and return this block's marginals and its terms of log Z.

    log Z = sum over clusters of log Z_u - sum over edges of log Z_uv, which on trees telescopes into the
    inward normalisers and is exact, and on loops is the Bethe-Kikuchi estimate.
    """
    part, messages = block.store["part"], block.store["messages"]
    factor_logs, ending = messages.load(job.ports, job.starts, job.tables), Ending()
    clock = Clock(block, part.visit_work, job.punctual)
    clock.expect(part.inward + part.outward)
    log_z = -math.inf if (factor_logs == -np.inf).any() else 0.0
    log_z = yield from _tree_pass(block, messages, part.inward, UP, clock, log_z)
    if job.iterates:
        depth = messages.reset() if math.isfinite(log_z) else 0.0
        failure, depth = yield from allreduce(block, (min(log_z, 0.0), depth), _worst)
        if math.isfinite(failure):
            loops = _Loops(block, job, clock, max(_FLOOR, 2 * depth))
            ending, failure = yield from loops.run()
        log_z = log_z - messages.log_overlap() if math.isfinite(failure) else failure
        log_z = -math.inf if log_z == math.inf else log_z
    log_z = yield from _tree_pass(block, messages, part.outward, DOWN | QUERY | TOTAL, clock, log_z)
    queries = np.flatnonzero(part.wiring.kind == QUERY) if math.isfinite(log_z) else part.port_ids[:0]
    return Share(log_z, factor_logs, messages.probabilities(queries), ending)


def _worst(first: tuple[float, float], second: tuple[float, float]) -> tuple[float, float]:
    return first[0] + second[0], max(first[1], second[1])


class Clock:
    """Hands out clusters in slices, and foresees from the pace so far whether the rest will be in time."""

    def __init__(self, block: Block, visit_work: np.ndarray, punctual: bool) -> None:
        self._deadline, self._work = block.control.deadline, visit_work
        self._punctual = punctual
        self._operations, self._seconds = _SLICE, _SLICE / OPERATIONS_PER_SECOND
        self._owed = 0.0

    def expect(self, stages: list[Stage]) -> None:
        """Note visits that must be made before there is an answer."""
        self._owed += sum(self._work[stage.clusters].sum() for stage in stages)

    def spare(self, operations: float = 0.0) -> float:
        """Return the seconds that would be left after the visits still owed and this much more work."""
        return self._deadline.remaining - (self._owed + operations) * self._seconds / self._operations

    @property
    def late(self) -> bool:
        return self._punctual and self._owed > _SLICE and self.spare() < -0.03 * self._deadline.limit

    def split(self, clusters: np.ndarray) -> list[tuple[np.ndarray, float]]:
        """Return runs of the clusters, each with its operations."""
        done = np.concatenate([[0.0], np.cumsum(self._work[clusters])])
        ends = [0, *(np.flatnonzero(np.diff(done[1:] // _SLICE)) + 1).tolist(), len(clusters)]
        return [(clusters[a:b], done[b] - done[a]) for a, b in zip(ends, ends[1:], strict=False)]

    def timed(self, slices: list[tuple[np.ndarray, float]], owed: bool) -> Iterator[np.ndarray]:
        for clusters, operations in slices:
            start = self._deadline.elapsed
            yield clusters
            self._seconds += self._deadline.elapsed - start
            self._operations += operations
            self._owed -= operations * owed


def _tree_pass(
    block: Block, messages: Messages, stages: list[Stage], kinds: int, clock: Clock, log_z: float
) -> Step[float]:
    # A block that has failed sends its log Z in place of tables, so the failure reaches all who depend on it.
    for stage in stages:
        for clusters in clock.timed(clock.split(stage.clusters), owed=True):
            if math.isfinite(log_z):
                log_z += math.nan if clock.late else messages.visit(clusters, Update(kinds))[0]
        for target, ports in stage.sends.items():
            block.send(target, messages.pack(ports) if math.isfinite(log_z) else log_z)
        for source, ports in stage.receives.items():
            packed = yield from block.receive(source)
            if isinstance(packed, float):
                log_z = packed
            else:
                messages.unpack(ports, packed)
    return log_z


class _Figures(NamedTuple):
    change: float
    impossible: bool
    late: bool


class _Loops:
    """The `Relaxation` of one block's clusters on loops."""

    def __init__(self, block: Block, job: Job, clock: Clock, floor: float) -> None:
        part: Part = block.store["part"]
        self._block, self._job, self._clock, self._part = block, job, clock, part
        self._messages: Messages = block.store["messages"]
        self._update = Update(FORWARD | BACKWARD, False, float(job.damping or 0), floor)
        self._forward = clock.split(part.loop.clusters)
        self._backward = [(clusters[::-1].copy(), work) for clusters, work in reversed(self._forward)]
        self._work = 2 * sum(work for _, work in self._forward)
        self._unsynchronised = job.rules.schedule == "async" and block.count > 1
        self.neighbours = sorted(part.loop.sends)
        self._change, self._impossible, self._last_best = math.inf, False, job.rules.start
        self._used: dict[int, np.ndarray] = {}
        self._measured: np.ndarray | None = None
        self._base = 0
        if job.saved is not None:
            self._messages.unpack(self._ports(), job.saved, "target")
        if job.sweep == "parallel":
            self._spare = self._messages.values.copy()
        elif job.sweep == "residual":
            from distbp.discrete.tables.priority import Priorities

            self._priorities = Priorities(self._messages, part.wiring, part.loop.clusters)

    def run(self) -> Step[tuple[Ending, float]]:
        """Iterate, and return the ending, with -inf if the evidence turned out impossible."""
        block = self._block
        self._base = sum((yield from allgather(block, len(self._messages.values)))[: block.index])
        yield from self._agree()
        verdict = yield from iterate(block, self, self._job.rules)
        if self._unsynchronised:
            if verdict.stop == Stop.CONVERGED and self._measured is not None:
                self._messages.values = self._measured
            yield from self._agree()
        failed = yield from allreduce(block, self._impossible, max)
        return Ending(
            verdict.stop or Stop.METHOD, verdict.iteration, verdict.total.change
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
        if self._job.sweep == "sequential":
            self._visit(self._forward, update._replace(kinds=FORWARD), None)
            self._visit(self._backward, update._replace(kinds=BACKWARD), None)
        elif self._job.sweep == "residual":
            self._note(*self._priorities.sweep(update))
        elif self._visit(self._forward, update, self._spare):
            ghosts = {k: messages.pack(ports, "source") for k, ports in self._part.loop.receives.items()}
            messages.values, self._spare = self._spare, messages.values
            for neighbour, payload in ghosts.items():
                self.absorb(neighbour, payload)
        return self._job.rules.target < self._change < math.inf

    def _visit(self, slices: list[tuple[np.ndarray, float]], update: Update, new: np.ndarray | None) -> bool:
        for turn, clusters in enumerate(self._clock.timed(slices, owed=False)):
            if turn and self._clock.spare() < 0:
                self._change = math.inf
                return False
            self._note(*self._messages.visit(clusters, update, new))
        return True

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
            self._measured = self._messages.values.copy() if change <= self._job.rules.target else None
            current = yield from exchange(block, {k: self.outgoing(k) for k in self.neighbours})
            for neighbour, packed in used.items():
                lag = np.abs(np.maximum(current[neighbour], 0) - np.maximum(packed, 0))
                sizes = self._messages.extents(self._part.loop.receives[neighbour], "source")[1]
                lag[pointers(sizes)[:-1]] = 0
                change = max(change, float(lag.max()))
        block.stats.residual = change
        return _Figures(change, self._impossible, self._clock.spare(self._work / 2) < 0)

    def combine(self, first: _Figures, second: _Figures) -> _Figures:
        return _Figures(*map(max, first, second))

    def judge(self, total: _Figures) -> Measurement:
        stop = Stop.METHOD if total.impossible else Stop.TIME_LIMIT if total.late else None
        details = {"ibound": self._job.ibound}
        return Measurement(total.change, total.change <= self._job.rules.target, stop=stop, details=details)

    def review(self, verdict: Verdict) -> None:
        if verdict.improved:
            self._last_best = verdict.iteration
        elif self._job.damping is None and verdict.iteration >= self._last_best + _PATIENCE:
            self._update = self._update._replace(damping=_DAMPING)

    def snapshot(self) -> SavedArrays:
        # The values go as they lie, with the place of each message under the plan's number for its port.
        ports, name = self._ports(), self._job.name
        places: Any = self._base + self._messages.extents(ports, "target")[0]
        return {
            "values": (slice(self._base, self._base + len(self._messages.values)), self._messages.values),
            name: (self._part.port_ids[ports], places),
            "ibound": (slice(0, 1), np.array([self._job.ibound])),
        }
