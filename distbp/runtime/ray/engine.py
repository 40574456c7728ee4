"""The engine that runs blocks on Ray actors. The driver hands out payloads, watches, and collects results."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import ray

from distbp.errors import ClusterError
from distbp.results import BlockStats
from distbp.runtime.block import Placement, Program
from distbp.runtime.coordinator import Checked
from distbp.runtime.deadline import GRACE_SECONDS, LimitReached
from distbp.runtime.delays import Delays
from distbp.runtime.engine import BlocksLost, Inputs
from distbp.runtime.monitor import Monitor
from distbp.runtime.ray.actor import Job, Update
from distbp.runtime.ray.calls import results
from distbp.runtime.ray.cluster import Cluster
from distbp.runtime.ray.lease import Lease
from distbp.runtime.ray.payload import Payload
from distbp.runtime.ray.pool import LAST_SILENCE_SECONDS, SILENCE_SECONDS, ActorPool, last_line
from distbp.runtime.ray.transport import LinkLost, Unreachable, owner
from distbp.runtime.waiting import PAUSE_SECONDS, holding
from partitioners._core.interruption import checking

logger = logging.getLogger(__name__)

# Block 0's actor is polled this often; the others when there is something to fetch, or as a heartbeat.
_POLL_SECONDS = 0.2
_HEARTBEAT_SECONDS = 5.0
_PAYLOAD_BYTES_HELD = 1 << 26
# Actors end a run at the limit by themselves. The driver steps in this long after it.
_BACKSTOP_SECONDS = 2 * GRACE_SECONDS
_LEAST_HANDOVER_SECONDS = 5.0


def _limit_reached(monitor: Monitor, awaited: str) -> LimitReached:
    cause = (
        "the call was stopped" if monitor.stopping else f"time_limit={monitor.deadline.limit:g} s was reached"
    )
    return LimitReached(f"{cause} while waiting for {awaited}")


def _check_waiting(monitor: Monitor, awaited: str) -> None:
    if monitor.stopping or monitor.deadline.remaining <= 0:
        raise _limit_reached(monitor, awaited)


class RayEngine:
    """One session's blocks on a cluster's actors."""

    def __init__(self, cluster: Cluster | None, placement: Placement, delays: Delays | None) -> None:
        self._lease = Lease(self, cluster or placement.workers)
        self._blocks = placement.blocks
        self._delays = delays
        self._generation = 0

    def intact(self, monitor: Monitor) -> bool:
        with checking(partial(_check_waiting, monitor, "actors to start")):
            before, pool = self._lease.pool, self._lease.renew()
            with self._turn(pool, monitor):
                if pool.damaged:
                    pool.repair(monitor.deadline)
                unchanged = pool is before and pool.generation == self._generation
                self._generation = pool.generation
                return unchanged

    def speeds(self, monitor: Monitor) -> list[float]:
        pool = self._lease.pool
        assert pool is not None
        with self._turn(pool, monitor), checking(partial(_check_waiting, monitor, "actors to answer")):
            try:
                speeds = pool.speeds()
            except ray.exceptions.RayError:
                pool.damaged = True  # the next run repairs it
                return [1.0] * self._blocks
        return [speeds[owner(k, self._blocks, len(speeds))] for k in range(self._blocks)]

    def run(self, program: Program, inputs: Inputs, monitor: Monitor) -> list[Any]:
        pool = self._lease.pool
        assert pool is not None
        with self._turn(pool, monitor):
            if pool.damaged or pool.generation != self._generation:
                raise BlocksLost("the actors were replaced by another call")
            run = _Dispatch(pool, self._lease.session, self._blocks, monitor)
            try:
                run.start(program, inputs, self._delays)
                return run.follow()
            except BaseException as error:
                run.abandon()
                if isinstance(error, ray.exceptions.RayError | BlocksLost | LinkLost):
                    pool.damaged = True
                    raise BlocksLost(last_line(error)) from error
                raise

    def close(self) -> None:
        self._lease.end()

    @contextmanager
    def _turn(self, pool: ActorPool, monitor: Monitor) -> Iterator[None]:
        """Have the actors to itself, and leave none of them hanging if the call ends meanwhile."""
        with ExitStack() as exits:
            with checking(partial(_check_waiting, monitor, "another call to finish with the cluster")):
                exits.enter_context(holding(pool.turn))
            try:
                yield
            except (LimitReached, KeyboardInterrupt):
                pool.recall()
                raise


class _Dispatch:
    """One program on the actors, seen from the driver."""

    def __init__(self, pool: ActorPool, session: int, blocks: int, monitor: Monitor) -> None:
        self._pool = pool
        self._session = session
        self._number = next(pool.serials)
        self._members = pool.members[:blocks]
        self._actors = [member.actor for member in self._members]
        self._blocks = blocks
        self._monitor = monitor
        self._stats = [BlockStats(k) for k in range(blocks)]
        self._running: dict[Any, int] = {}
        self._loads: list[Any] = []
        self._polls: dict[Any, int] = {}
        self._asked = [time.monotonic()] * len(self._actors)
        self._links_checked = time.monotonic()
        self._forgiven = 0.0
        # These are on the call's clock, which stands still while an actor compiles.
        self._began = self._last_check = monitor.deadline.elapsed
        self._longest_gap = 0.0
        self._stopped_at = math.inf
        self._handing_over = False

    def start(self, program: Program, inputs: Inputs, delays: Delays | None) -> None:
        """Start each actor as soon as its payloads are made, holding few of them at a time."""
        monitor = self._monitor
        monitor.account.blocks = self._stats
        shares: list[list[int]] = [[] for _ in self._actors]
        for k in range(self._blocks):
            shares[owner(k, self._blocks, len(self._actors))].append(k)
        # Payloads for other nodes go first, and travel while those for this one are made.
        here = ray.get_runtime_context().get_node_id()
        for rank in sorted(range(len(shares)), key=lambda rank: self._members[rank].node == here):
            actor, share = self._actors[rank], shares[rank]
            held = self._payloads(actor, share, inputs)
            clock = monitor.deadline.limit, monitor.deadline.elapsed
            job = Payload.of(Job(self._blocks, program, delays, *clock, monitor.control.save_at_end))
            self._running[actor.run.remote(self._number, self._session, job, share, held)] = rank
        self._began = self._last_check = monitor.deadline.elapsed

    def _payloads(self, actor: Any, share: Sequence[int], inputs: Inputs) -> dict[int, Payload]:
        """Return the payloads to send with the job. Those that are too large to wait go ahead."""
        held, size = {}, 0
        for k in share:
            payload = Payload.of(inputs(k))
            if size + payload.nbytes > _PAYLOAD_BYTES_HELD:
                self._loads.append(actor.load.remote(self._session, k, payload))
            else:
                held[k], size = payload, size + payload.nbytes
        return held

    def follow(self) -> list[Any]:
        """Feed the monitor until every actor has ended, and return the results by block."""
        outcomes: dict[int, Any] = {}
        while self._running:
            for call in self._ready(PAUSE_SECONDS):
                outcomes |= self._take(call).results or {}
            if self._running:
                self._check_limit()
            self._poll()
        return [outcomes[k] for k in range(self._blocks)]

    def _ready(self, seconds: float) -> list[Any]:
        # An unanswered poll holds earlier events than the last update, so it is taken first.
        waiting = set(self._polls.values())
        ends = [call for call, rank in self._running.items() if rank not in waiting]
        return list(ray.wait([*self._polls, *ends], timeout=seconds)[0])

    def _take(self, call: Any) -> Update:
        self._polls.pop(call, None)
        rank = self._running.pop(call, None)
        update: Update = ray.get(call, timeout=SILENCE_SECONDS).open()
        deadline = self._monitor.deadline
        if update.compiled > self._forgiven:
            deadline.forgive(update.compiled - self._forgiven)
            self._forgiven = update.compiled
        if rank is not None and self._pool.measured:
            self._pool.measured[rank].add(*update.usage)
        for stats in update.stats:
            self._stats[stats.index] = stats
        for event in update.events:
            self._monitor.handle(event)
            if isinstance(event, Checked):
                self._longest_gap = max(self._longest_gap, deadline.elapsed - self._last_check)
                self._last_check = deadline.elapsed
                self._handing_over = event.reason is not None
        if isinstance(update.error, Unreachable):
            self._explain(*update.error.args)
        if update.error:
            if not isinstance(update.error, LimitReached):
                # The loss of a payload would be the true cause.
                with checking(partial(_check_waiting, self._monitor, "actors to take their data")):
                    results(self._loads, SILENCE_SECONDS)
            raise update.error
        return update

    def _explain(self, failure: str, peer: int) -> None:
        """Raise the cause of a link that was not made: a lost actor, or a network that lets only Ray pass."""
        with checking(partial(_check_waiting, self._monitor, "an actor to answer")):
            if not self._pool.reaches(self._members[peer]):
                raise BlocksLost(failure)
        raise ClusterError(f"{failure}. The nodes must reach each other on any TCP port")

    def _silent(self, seconds: float) -> list[int]:
        now = time.monotonic()
        return [rank for rank in self._polls.values() if now - self._asked[rank] > seconds]

    def _check_limit(self) -> None:
        """Give the run up if it should have ended, and an actor is silent or no end is in sight."""
        deadline = self._monitor.deadline
        now = deadline.elapsed
        if self._monitor.stopping:
            self._stopped_at = min(self._stopped_at, now)
        if now < min(deadline.limit, self._stopped_at) + GRACE_SECONDS:
            return
        if self._ready(0):
            return  # it may have arrived long ago, during a slow callback
        if silent := self._silent(LAST_SILENCE_SECONDS):
            logger.warning("an actor does not answer, and is dismissed")
            self._pool.dismiss([self._members[rank] for rank in silent])
            raise _limit_reached(self._monitor, "an actor that does not answer")
        if self._handing_over:
            due = self._last_check + max(_LEAST_HANDOVER_SECONDS, self._last_check - self._began)
        else:
            # A request to stop is met at the next check, which is worth waiting for: it gives the best state.
            next_check = self._stopped_at + 2 * self._longest_gap
            due = max(min(deadline.limit, next_check), self._last_check) + _BACKSTOP_SECONDS
        if now > due:
            raise _limit_reached(self._monitor, "an actor to finish its step")

    def _poll(self) -> None:
        if self._silent(SILENCE_SECONDS):
            raise BlocksLost(f"an actor has not answered for {SILENCE_SECONDS:g} s")
        now, monitor, control = time.monotonic(), self._monitor, self._monitor.control
        waiting = set(self._polls.values())
        closely = (
            monitor.wants_statistics or monitor.stopping or monitor.deadline.remaining < _BACKSTOP_SECONDS
        )
        others = _POLL_SECONDS * (1 + len(self._actors) / 50) if closely else _HEARTBEAT_SECONDS
        for rank in self._running.values():
            if rank not in waiting and now - self._asked[rank] >= (others if rank else _POLL_SECONDS):
                wishes = control.stop, control.save, self._forgiven
                self._polls[self._actors[rank].poll.remote(self._number, *wishes)] = rank
                self._asked[rank] = now
                control.save &= rank != 0
        if self._running and now > self._links_checked + _HEARTBEAT_SECONDS:
            self._links_checked = now
            for rank in set(range(len(self._actors))).difference(waiting, self._running.values()):
                self._polls[self._actors[rank].check_links.remote()] = rank
                self._asked[rank] = now

    def abandon(self) -> None:
        for actor in self._actors:
            actor.abandon.remote(self._number)
