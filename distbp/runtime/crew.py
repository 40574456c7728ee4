"""A cluster's actors: placing them on nodes, linking them, and replacing the ones that die."""

import itertools
import sys
import threading
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import ray
from ray._private.state import available_resources_per_node
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from distbp.errors import ClusterError
from distbp.runtime.actor import RemoteWorker, versions
from distbp.runtime.resources import format_bytes, usable_cores, usable_memory

# How long an actor may take to answer before it counts as dead.
SILENCE_SECONDS = 120.0
_START_SECONDS = 20.0
_FREEING_SECONDS = 3.0
_TRIES = 3
_ACTOR_BYTES = 200e6


class Member(NamedTuple):
    node: str
    actor: Any
    memory: int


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
        time.sleep(0.1)
    slots = sorted((turn, rank) for rank, cores in enumerate(free.values()) for turn in range(cores))
    if len(slots) < (workers or 1):
        raise ClusterError(
            f"cannot place {workers or 1} actors: {len(slots)} of the cluster's {total} CPUs are free"
        )
    nodes = list(free)
    return [nodes[rank] for rank in sorted(rank for _, rank in slots[:workers])]


def _answers(calls: Sequence[Any], seconds: float) -> list[Any]:
    """Return each call's result, or the error in its place."""
    ray.wait(list(calls), num_returns=len(calls), timeout=seconds)
    answers = []
    for call in calls:
        try:
            answers.append(ray.get(call, timeout=0.01))
        except ray.exceptions.RayError as error:
            answers.append(error)
    return answers


def last_line(error: BaseException) -> str:
    """Return the end of one of Ray's long messages, where the cause stands."""
    return (str(error).strip().splitlines() or [type(error).__name__])[-1][:300]


class Crew:
    """The actors of one `Cluster`. `generation` changes whenever their stores have been wiped."""

    def __init__(self, private: bool) -> None:
        self.members: list[Member] = []
        self.generation = 0
        self.damaged = False
        self.turn = threading.RLock()  # the actors do one run at a time
        self.serials = itertools.count(1)
        self._private = private
        self._trouble = ""

    @property
    def memory(self) -> int:
        return sum({member.node: member.memory for member in self.members}.values())

    def start(self, workers: int | None) -> None:
        here = ray.get_runtime_context().get_node_id()
        for _ in range(_TRIES):
            nodes = [here] * (workers or usable_cores()) if self._private else _spread(workers)
            self._hire(nodes)
            if len(self.members) == len(nodes):
                break
            # On a private Ray a missing actor was killed. Elsewhere its node is unfit, unless that has died.
            if not self._private:
                if set(nodes) <= set(_free_cores()):
                    break
                self._dismiss(self.members)
        if len(self.members) < len(nodes):
            raise ClusterError(f"only {len(self.members)} of {len(nodes)} actors started. {self._trouble}")
        self.damaged = not self._link()

    def repair(self) -> None:
        """Replace each dead actor if its node still stands, go on without it if not, and link them anew."""
        for _ in range(_TRIES):
            nodes = [member.node for member in self.members]
            answers = _answers([member.actor.describe.remote() for member in self.members], _START_SECONDS)
            dead = [
                m for m, answer in zip(self.members, answers, strict=True) if isinstance(answer, Exception)
            ]
            self._dismiss(dead)
            standing = _free_cores()
            self._hire([node for node in nodes if node in standing])
            if not self.members:
                spare = [node for node, cores in _free_cores().items() for _ in range(cores)]
                self._hire(spare[: len(nodes) or 1])
            if self.members and self._link():
                self.damaged = False
                return
        raise ClusterError(f"the lost actors could not be replaced. {self._trouble}")

    def close(self) -> None:
        if ray.is_initialized():
            self._dismiss(self.members)

    def _dismiss(self, members: Sequence[Member]) -> None:
        for member in members:
            ray.kill(member.actor)
        self.members = [member for member in self.members if member not in members]

    def _hire(self, nodes: Sequence[str]) -> None:
        """Try once to start the actors that `nodes` lists and the crew lacks."""
        missing = list((Counter(nodes) - Counter(member.node for member in self.members)).elements())
        if not missing:
            return
        actors = [self._spawn(node) for node in missing]
        seconds = _START_SECONDS + (10 * len(missing) if self._private else 0)
        answers = _answers([actor.describe.remote() for actor in actors], seconds)
        for node, actor, answer in zip(missing, actors, answers, strict=True):
            if isinstance(answer, Exception):
                ray.kill(actor)
                self._trouble = f"On {_address(node)}: {last_line(answer)}"
                continue
            self.members.append(Member(node, actor, answer[1]))
            for name, mine in versions().items():
                if answer[0][name] != mine:
                    theirs = f"{_address(node)} has {name} {answer[0][name]}"
                    raise ClusterError(f"version mismatch: {theirs}, and the driver {mine}")
        first = {node: rank for rank, node in reversed(list(enumerate(nodes)))}
        self.members.sort(key=lambda member: first.get(member.node, 0))

    def _spawn(self, node: str) -> Any:
        # A private Ray serves nobody else, so its actors need not queue for CPUs.
        strategy = NodeAffinitySchedulingStrategy(node, soft=False)
        remote = RemoteWorker.options(num_cpus=0 if self._private else 1, scheduling_strategy=strategy)
        return remote.remote(sys.path if node == ray.get_runtime_context().get_node_id() else [])

    def _link(self) -> bool:
        self.generation += 1
        actors = [member.actor for member in self.members]
        by_node: dict[str, list[int]] = {}
        for rank, member in enumerate(self.members):
            by_node.setdefault(member.node, []).append(rank)
        near = [[peer for peer in by_node[m.node] if peer != rank] for rank, m in enumerate(self.members)]
        try:
            # No time limit: an actor first has to finish the kernel it is in.
            pipes = ray.get([actor.listen.remote(peers) for actor, peers in zip(actors, near, strict=True)])
            everyone = ray.put(actors)
            paths = [{peer: pipes[peer][rank] for peer in peers} for rank, peers in enumerate(near)]
            ray.get([actor.dial.remote(everyone, own) for actor, own in zip(actors, paths, strict=True)])
        except ray.exceptions.RayError as error:
            self._trouble = last_line(error)
            return False
        return True


def _address(node: str) -> str:
    return next(entry["NodeManagerAddress"] for entry in ray.nodes() if entry["NodeID"] == node)
