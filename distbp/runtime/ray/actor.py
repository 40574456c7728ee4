"""The Ray actor that owns blocks."""

import os
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import Any, NamedTuple

import ray

import distbp
from distbp.resources import MemoryShare
from distbp.results import BlockStats
from distbp.runtime.block import Control, Program
from distbp.runtime.deadline import Deadline, working_time
from distbp.runtime.delays import Delays
from distbp.runtime.host import Host
from distbp.runtime.ray.payload import Payload
from distbp.runtime.ray.speeds import Speed, calibrate
from distbp.runtime.ray.transport import Endpoint, Transport
from partitioners._core.jit import compile_seconds

_LIBRARIES = ("numpy", "scipy", "numba", "pymetis")
# How long a run may go on after its call has ended, compilation aside.
_LEAVING_SECONDS = 3.0


class Job(NamedTuple):
    """One run, as the driver asks for it. `limit` and `elapsed` give the call's clock."""

    blocks: int
    program: Program
    delays: Delays | None
    limit: float
    elapsed: float
    save_at_end: bool


class Update(NamedTuple):
    """What has happened on an actor since its last update.

    `compiled` counts the seconds of this run in which it has compiled, or has been told that another did.
    `usage` comes with the results: the seconds for which it had a processor, and those for which it had work.
    """

    events: list[Any]
    stats: Sequence[BlockStats]
    compiled: float
    results: dict[int, Any] | None = None
    usage: tuple[float, float] = (0.0, 0.0)
    error: Exception | None = None


def versions() -> dict[str, str]:
    """Return what must agree between nodes: distbp's version, and the libraries' minor series."""
    return {"distbp": distbp.__version__} | {
        name: ".".join(version(name).split(".")[:2]) for name in _LIBRARIES
    }


class Actor:
    """Methods of the group "work" run in order on one thread, while the others answer on a second."""

    def __init__(self, import_path: Sequence[str]) -> None:
        sys.path += [entry for entry in import_path if entry not in sys.path]
        self._transport = Transport()
        self._stores: dict[int, dict[int, dict[str, Any]]] = {}
        self._inputs: dict[int, dict[int, Payload]] = {}  # by session and block, as the stores are
        self._working = 0  # the run that the first thread is in
        self._run = 0  # the same, once it can be reported on
        self._control = Control()
        self._events: deque[Any] = deque()
        self._stats: Sequence[BlockStats] = ()
        self._compiled = 0.0
        self._reporting = threading.Lock()

    def describe(self) -> tuple[dict[str, str], MemoryShare, int]:
        return versions(), MemoryShare.here(), os.getpid()

    def compiled(self) -> float:
        return compile_seconds()

    def abandon(self, run: int) -> None:
        self._transport.abandon(run)

    def recall(self, run: int) -> None:
        """Abandon all runs up to `run`, and end this process if one of them hangs."""
        self._transport.abandon(run)
        threading.Thread(target=self._exit_if_stuck, args=(run,), daemon=True).start()

    def _exit_if_stuck(self, run: int) -> None:
        give_up = working_time() + _LEAVING_SECONDS
        while working_time() < give_up:
            time.sleep(0.1)
        if 0 < self._working <= run:
            os._exit(1)

    def poll(self, run: int, stop: bool, save: bool, compiled: float) -> Payload:
        """Pass on the driver's wishes, and report if the run is under way."""
        if run != self._run:
            return Payload.of(Update([], (), 0.0))
        self._control.stop |= stop
        self._control.save |= save
        # This actor has waited while another one compiled.
        waited = max(0.0, compiled - (compile_seconds() - self._compiled))
        self._control.deadline.forgive(waited)
        self._compiled -= waited
        return Payload.of(self._update([replace(stats, activity=[]) for stats in self._stats]))

    @ray.method(concurrency_group="work")
    def listen(self, alone: bool) -> Endpoint:
        self._stores.clear()
        node = ray._private.worker._global_node
        # The sockets lie beside Ray's own, where paths are short enough and are removed with the node's.
        folder = os.path.dirname(node.raylet_socket_name)
        return self._transport.listen(
            ray.get_runtime_context().get_node_id(), folder, node.node_ip_address, alone
        )

    @ray.method(concurrency_group="work")
    def introduce(self, rank: int, peers: Sequence[Endpoint]) -> None:
        self._transport.introduce(rank, peers)

    @ray.method(concurrency_group="work")
    def check_links(self) -> Payload:
        """Take the place of `poll` once this actor has ended a run, whose last messages may yet be lost."""
        self._transport.check_links()
        return Payload.of(Update([], (), 0.0))

    @ray.method(concurrency_group="work")
    def calibrate(self) -> Speed:
        return calibrate()

    @ray.method(concurrency_group="work")
    def forget(self, session: int) -> None:
        self._stores.pop(session, None)
        self._inputs.pop(session, None)

    @ray.method(concurrency_group="work")
    def load(self, session: int, block: int, payload: Payload) -> None:
        self._inputs.setdefault(session, {})[block] = payload

    @ray.method(concurrency_group="work")
    def run(
        self, run: int, session: int, sealed: Payload, blocks: Sequence[int], inputs: Mapping[int, Payload]
    ) -> Payload:
        """Run blocks whose payloads are in `inputs`, or were loaded before."""
        self._working = run
        self._inputs.setdefault(session, {}).update(inputs)
        del inputs
        self._events.clear()
        self._stats, self._compiled = (), compile_seconds()
        compiled, processor = compile_seconds(), time.process_time() - self._transport.spun
        try:
            results = self._execute(run, session, sealed.open(), blocks)
            update = self._update(self._stats)._replace(results=results)
            if compile_seconds() == compiled:
                busy = sum(stats.compute_seconds for stats in update.stats)
                update = update._replace(usage=(time.process_time() - self._transport.spun - processor, busy))
            return Payload.of(update)
        except Exception as error:
            error.add_note("On the actor:\n" + "".join(traceback.format_tb(error.__traceback__)))
            return Payload.of(self._update(())._replace(error=error.with_traceback(None)))
        finally:
            self._run = self._working = 0
            del self._inputs[session]

    def _execute(self, run: int, session: int, job: Job, blocks: Sequence[int]) -> dict[int, Any]:
        kept = self._stores.setdefault(session, {})
        stores = {k: kept.setdefault(k, {}) for k in blocks}
        self._control = Control(Deadline(job.limit, job.elapsed), save_at_end=job.save_at_end)
        self._transport.begin(run, job.blocks)
        host = Host(stores, job.blocks, self._control, job.delays, self._transport, self._events.append)
        self._run, self._stats = run, host.stats
        return host.run(job.program, lambda k: self._inputs[session].pop(k).open())

    def _update(self, stats: Sequence[BlockStats]) -> Update:
        with self._reporting:
            events = [self._events.popleft() for _ in range(len(self._events))]
        return Update(events, stats, compile_seconds() - self._compiled)


RemoteActor = ray.remote(concurrency_groups={"work": 1}, max_restarts=0, max_task_retries=0)(Actor)
