"""The engine that runs blocks on Ray actors. The driver hands out payloads, watches, and collects results."""

import threading
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import ray

from distbp.runtime.actor import Order, Report
from distbp.runtime.block import BlockStats, Program
from distbp.runtime.cluster import Cluster
from distbp.runtime.crew import SILENCE_SECONDS, Crew, last_line
from distbp.runtime.delays import Delays
from distbp.runtime.links import owner
from distbp.runtime.options import Placement
from distbp.runtime.parcel import Parcel
from distbp.runtime.session import BlocksLost, Inputs
from distbp.runtime.watch import Watch

# Block 0's actor is polled this often; the others when there is something to fetch, or as a heartbeat.
_POLL_SECONDS = 0.2
_HEARTBEAT_SECONDS = 5.0
_PAYLOAD_BYTES_HELD = 1 << 26

# Sessions that name no cluster share one per number of workers, for as long as any of them is open.
_implicit: dict[int, Cluster] = {}
_borrowers: Counter[int] = Counter()
_lending = threading.RLock()


def _borrow(workers: int) -> Cluster:
    with _lending:
        if not _borrowers[workers]:
            _implicit[workers] = Cluster(workers).__enter__()
        _borrowers[workers] += 1
        return _implicit[workers]


def _give_back(workers: int) -> None:
    with _lending:
        _borrowers[workers] -= 1
        if not _borrowers[workers]:
            _implicit.pop(workers).close()


class RayEngine:
    """One session's blocks on a cluster's actors."""

    def __init__(self, cluster: Cluster | None, placement: Placement, delays: Delays | None) -> None:
        self._borrowed = 0 if cluster else placement.workers
        self._cluster = cluster or _borrow(placement.workers)
        self._crew = self._cluster.crew()
        self._blocks = placement.blocks
        self._delays = delays
        self._session = next(self._crew.serials)
        self._generation = self._crew.generation

    def intact(self) -> bool:
        crew = self._cluster.crew()
        with crew.turn:
            if crew.damaged:
                crew.repair()
            unchanged = crew is self._crew and crew.generation == self._generation
            self._crew, self._generation = crew, crew.generation
            return unchanged

    def run(self, program: Program, inputs: Inputs, watch: Watch) -> list[Any]:
        crew = self._crew
        with crew.turn:
            if crew.damaged or crew.generation != self._generation:
                raise BlocksLost("the actors were replaced by another call")
            run = _Run(crew, self._blocks, watch)
            try:
                run.start(self._session, program, inputs, self._delays)
                return run.follow()
            except BaseException as error:
                run.abandon()
                if isinstance(error, ray.exceptions.RayError | BlocksLost):
                    crew.damaged = True
                    raise BlocksLost(last_line(error)) from error
                raise

    def close(self) -> None:
        if ray.is_initialized():
            for member in self._crew.members:
                member.actor.forget.remote(self._session)
        borrowed, self._borrowed = self._borrowed, 0
        if borrowed:
            _give_back(borrowed)


class _Run:
    """One run, seen from the driver."""

    def __init__(self, crew: Crew, blocks: int, watch: Watch) -> None:
        self._number = next(crew.serials)
        self._actors = [member.actor for member in crew.members[:blocks]]
        self._blocks = blocks
        self._watch = watch
        self._stats = [BlockStats(k) for k in range(blocks)]
        self._running: dict[Any, int] = {}
        self._loads: list[Any] = []
        self._polls: dict[Any, int] = {}
        self._asked = [time.monotonic()] * len(self._actors)
        self._forgiven = 0.0

    def start(self, session: int, program: Program, inputs: Inputs, delays: Delays | None) -> None:
        """Start each actor as soon as its payloads are made, holding few of them at a time."""
        watch = self._watch
        watch.blocks = self._stats
        shares: list[list[int]] = [[] for _ in self._actors]
        for k in range(self._blocks):
            shares[owner(k, self._blocks, len(self._actors))].append(k)
        for rank, (actor, share) in enumerate(zip(self._actors, shares, strict=True)):
            held = self._payloads(actor, share, inputs)
            clock = watch.deadline.limit, watch.deadline.elapsed
            order = Order(
                self._number, session, self._blocks, program, delays, *clock, watch.control.save_at_end
            )
            self._running[actor.run.remote(Parcel.of(order), share, held)] = rank

    def _payloads(self, actor: Any, share: Sequence[int], inputs: Inputs) -> dict[int, Parcel]:
        """Return the payloads to send with the order. Those that are too large to wait go ahead."""
        held, size = {}, 0
        for k in share:
            parcel = Parcel.of(inputs(k))
            weight = len(parcel.skeleton) + sum(buffer.nbytes for buffer in parcel.buffers)
            if size + weight > _PAYLOAD_BYTES_HELD:
                self._loads.append(actor.load.remote(k, parcel))
            else:
                held[k], size = parcel, size + weight
        return held

    def follow(self) -> list[Any]:
        """Feed the watch until every actor has ended, and return the results by block."""
        results: dict[int, Any] = {}
        while self._running:
            ready, _ = ray.wait([*self._running, *self._polls], timeout=_POLL_SECONDS)
            for call in ready:
                if call in self._polls:
                    self._take(call)
                    continue
                rank = self._running.pop(call)
                # An unanswered poll holds earlier events than the last report.
                for poll in [poll for poll, polled in self._polls.items() if polled == rank]:
                    self._take(poll)
                results |= self._take(call).results or {}
            self._poll()
        return [results[k] for k in range(self._blocks)]

    def _take(self, call: Any) -> Report:
        self._polls.pop(call, None)
        report: Report = ray.get(call, timeout=SILENCE_SECONDS).open()
        if report.error:
            ray.get(self._loads, timeout=SILENCE_SECONDS)
            raise report.error
        if report.compiled > self._forgiven:
            self._watch.deadline.forgive(report.compiled - self._forgiven)
            self._forgiven = report.compiled
        for stats in report.stats:
            self._stats[stats.index] = stats
        for event in report.events:
            self._watch.handle(event)
        return report

    def _poll(self) -> None:
        now, control = time.monotonic(), self._watch.control
        waiting = set(self._polls.values())
        if any(now - self._asked[rank] > SILENCE_SECONDS for rank in waiting):
            raise BlocksLost(f"an actor has not answered for {SILENCE_SECONDS:g} s")
        others = _POLL_SECONDS * (1 + len(self._actors) / 50) if self._watch.curious else _HEARTBEAT_SECONDS
        for rank in self._running.values():
            if rank not in waiting and now - self._asked[rank] >= (others if rank else _POLL_SECONDS):
                self._polls[self._actors[rank].poll.remote(self._number, control.stop, control.save)] = rank
                self._asked[rank] = now
                control.save &= rank != 0

    def abandon(self) -> None:
        for actor in self._actors:
            actor.abandon.remote(self._number)
