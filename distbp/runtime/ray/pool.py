"""A cluster's actors: placing them on nodes, linking them, and replacing the ones that die."""

import itertools
import math
import sys
import threading
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import psutil
import ray
from ray._private.state import available_resources_per_node
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from distbp.errors import ClusterError
from distbp.resources import MemoryShare, format_bytes, total_memory, usable_cores, usable_memory
from distbp.runtime.deadline import Deadline
from distbp.runtime.ray.actor import RemoteActor, versions
from distbp.runtime.ray.calls import answers, results, unanswered
from distbp.runtime.ray.connection import kill_all
from distbp.runtime.ray.speeds import Speed, relative
from distbp.runtime.waiting import PAUSE_SECONDS
from partitioners._core.interruption import poll

# How long an actor may take to answer before it counts as dead.
SILENCE_SECONDS = 120.0
# The same, once its call has to end.
LAST_SILENCE_SECONDS = 0.7
_START_SECONDS = 20.0
_SETUP_SECONDS = 600  # Ray's default
_FREEING_SECONDS = 3.0
_TRIES = 3
_ACTOR_BYTES = 200e6


class Member(NamedTuple):
    node: str
    actor: Any
    memory: MemoryShare
    process: psutil.Process | None  # known on a private Ray


class _Pending(NamedTuple):
    """An actor that is starting. It has until `due` to answer `call`."""

    node: str
    actor: Any
    call: Any
    due: float


def check_room(workers: int) -> None:
    """Refuse more local actors than the memory holds."""
    if workers * _ACTOR_BYTES > usable_memory():
        need, have = format_bytes(workers * _ACTOR_BYTES), format_bytes(usable_memory())
        raise ClusterError(f"{workers} actors need about {need}, and this process may use {have}")


def _free_cores() -> dict[str, int]:
    free = available_resources_per_node()
    nodes = sorted((node["NodeManagerAddress"], node["NodeID"]) for node in ray.nodes() if node["Alive"])
    return {node: int(free.get(node, {}).get("CPU", 0)) for _, node in nodes}


def _spread(workers: int | None) -> list[str]:
    """Return a node for each actor: as evenly as free CPUs allow, with a node's actors next to each other."""
    total = int(ray.cluster_resources().get("CPU", 0))
    give_up = time.monotonic() + _FREEING_SECONDS
    # The CPUs of actors that have just ended take a moment to show as free.
    while sum((free := _free_cores()).values()) < (workers or total) <= total and time.monotonic() < give_up:
        time.sleep(PAUSE_SECONDS)
        poll()
    slots = sorted((turn, rank) for rank, cores in enumerate(free.values()) for turn in range(cores))
    if len(slots) < (workers or 1):
        raise ClusterError(
            f"cannot place {workers or 1} actors: {len(slots)} of the cluster's {total} CPUs are free"
        )
    nodes = list(free)
    return [nodes[rank] for rank in sorted(rank for _, rank in slots[:workers])]


def _setup_seconds() -> float:
    """Return how long Ray lets a node prepare the job's runtime environment, if it has one."""
    environment = ray.get_runtime_context().runtime_env
    seconds = environment.get("config", {}).get("setup_timeout_seconds", _SETUP_SECONDS) if environment else 0
    return math.inf if seconds < 0 else seconds


def last_line(error: BaseException) -> str:
    """Return the end of one of Ray's long messages, where the cause stands."""
    return (str(error).strip().splitlines() or [type(error).__name__])[-1][:300]


class ActorPool:
    """The actors of one `Cluster`. `generation` changes whenever their stores have been wiped."""

    def __init__(self, private: bool) -> None:
        self.members: list[Member] = []
        self.generation = 0
        self.damaged = False
        self.turn = threading.RLock()  # the actors do one run at a time
        self.serials = itertools.count(1)
        self.measured: list[Speed] = []  # by rank, once somebody has asked for speeds
        self._private = private
        self._trouble = ""
        # These two outlast a repair that is cut short, so that calls with short limits still complete it.
        self._nodes: list[str] = []
        self._pending: list[_Pending] = []
        self._closing = threading.Lock()

    @property
    def memory(self) -> int:
        return total_memory(member.memory for member in self.members)

    def start(self, workers: int | None) -> None:
        here = ray.get_runtime_context().get_node_id()
        for _ in range(_TRIES):
            nodes = [here] * (workers or usable_cores()) if self._private else _spread(workers)
            self._start_missing(nodes)
            if len(self.members) == len(nodes):
                break
            # On a private Ray a missing actor was killed. Elsewhere its node is unfit, unless that has died.
            if not self._private:
                if set(nodes) <= set(_free_cores()):
                    break
                self.dismiss(self.members)
        if len(self.members) < len(nodes):
            raise ClusterError(f"only {len(self.members)} of {len(nodes)} actors started. {self._trouble}")
        self._nodes = nodes
        self.damaged = not self._link(Deadline())

    def repair(self, deadline: Deadline) -> None:
        """Replace each dead actor if its node still stands, go on without it if not, and link them anew."""
        for _ in range(_TRIES):
            replies = answers([member.actor.describe.remote() for member in self.members], _START_SECONDS)
            pairs = zip(self.members, replies, strict=True)
            self.dismiss([member for member, reply in pairs if isinstance(reply, Exception)])
            standing = _free_cores()
            self._start_missing([node for node in self._nodes if node in standing])
            if not self.members:
                spare = [node for node, cores in _free_cores().items() for _ in range(cores)]
                self._start_missing(spare[: len(self._nodes)])
            self._nodes = [member.node for member in self.members] or self._nodes
            if self.members and self._link(deadline):
                self.damaged = False
                return
        raise ClusterError(f"the lost actors could not be replaced. {self._trouble}")

    def speeds(self) -> list[float]:
        """Return the actors' relative speeds. The first call after a start or a repair calibrates them."""
        if not self.measured:
            self.measured = results(
                [member.actor.calibrate.remote() for member in self.members], SILENCE_SECONDS
            )
        return relative(self.measured)

    def reaches(self, member: Member) -> bool:
        """Say whether Ray reaches an actor."""
        return not isinstance(answers([member.actor.compiled.remote()], _FREEING_SECONDS)[0], Exception)

    def recall(self) -> None:
        """End what the actors do for a call that has ended. Those that do not answer are dismissed."""
        run = next(self.serials)
        calls = {member.actor.recall.remote(run): member for member in self.members}
        self.dismiss([calls[call] for call in unanswered(list(calls), LAST_SILENCE_SECONDS)])

    def forget(self, session: int) -> None:
        """Free the blocks of a session. This needs no turn, and does not wait."""
        # A call after Ray's shutdown would start another Ray.
        with self._closing:
            for member in self.members if ray.is_initialized() else ():
                member.actor.forget.remote(session)

    def close(self) -> None:
        with self._closing:
            if ray.is_initialized():
                for pending in self._pending:
                    ray.kill(pending.actor)
                self.dismiss(self.members)
            self.members, self._pending = [], []

    def dismiss(self, members: Sequence[Member]) -> None:
        for member in members:
            self.damaged = True
            ray.kill(member.actor)
        # Ray gives an actor that hangs some seconds more.
        kill_all(member.process for member in members if member.process)
        self.members = [member for member in self.members if member not in members]

    def _start_missing(self, nodes: Sequence[str]) -> None:
        """Try once to start the actors that `nodes` lists and the pool lacks."""
        present = Counter([member.node for member in self.members] + [each.node for each in self._pending])
        missing = list((Counter(nodes) - present).elements())
        due = time.monotonic() + _START_SECONDS + (10 * len(missing) if self._private else _setup_seconds())
        for node in missing:
            actor = self._spawn(node)
            self._pending.append(_Pending(node, actor, actor.describe.remote(), due))
        if not self._pending:
            return
        seconds = max(pending.due for pending in self._pending) - time.monotonic()
        for answer in answers([pending.call for pending in self._pending], seconds):
            self._admit(self._pending.pop(0), answer)
        first = {node: rank for rank, node in reversed(list(enumerate(nodes)))}
        self.members.sort(key=lambda member: first.get(member.node, 0))

    def _admit(self, pending: _Pending, answer: Any) -> None:
        if isinstance(answer, Exception):
            ray.kill(pending.actor)
            self._trouble = f"On {_address(pending.node)}: {last_line(answer)}"
            return
        theirs, memory, pid = answer
        process = None
        if self._private:
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(pid)
        self.members.append(Member(pending.node, pending.actor, memory, process))
        for name, mine in versions().items():
            if theirs[name] != mine:
                found = f"{_address(pending.node)} has {name} {theirs[name]}"
                raise ClusterError(f"version mismatch: {found}, and the driver {mine}")

    def _spawn(self, node: str) -> Any:
        # A private Ray serves nobody else, so its actors need not queue for CPUs.
        strategy = NodeAffinitySchedulingStrategy(node, soft=False)
        remote = RemoteActor.options(num_cpus=0 if self._private else 1, scheduling_strategy=strategy)
        return remote.remote(sys.path if node == ray.get_runtime_context().get_node_id() else [])

    def _link(self, deadline: Deadline) -> bool:
        self.generation += 1
        self.measured = []
        alone = len({member.node for member in self.members}) == 1
        try:
            listening = [member.actor.listen.remote(alone) for member in self.members]
            self._await_kernels(listening, deadline)
            endpoints = ray.put(results(listening))
            calls = [member.actor.introduce.remote(k, endpoints) for k, member in enumerate(self.members)]
            results(calls, _START_SECONDS)
        except ray.exceptions.RayError as error:
            self._trouble = last_line(error)
            return False
        return True

    def _await_kernels(self, calls: Sequence[Any], deadline: Deadline) -> None:
        """Wait for calls that queue behind a kernel, however long, while the actors show that they live."""
        before = None
        while unanswered(calls, PAUSE_SECONDS):
            compiled = results([member.actor.compiled.remote() for member in self.members], SILENCE_SECONDS)
            if before:
                deadline.forgive(max(now - then for now, then in zip(compiled, before, strict=True)))
                poll()
            before = compiled


def _address(node: str) -> str:
    return next(entry["NodeManagerAddress"] for entry in ray.nodes() if entry["NodeID"] == node)
