"""The options that every solver takes."""

import math
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from distbp.errors import InputError, suggestion
from distbp.runtime.delays import Delays
from distbp.resources import usable_cores, usable_memory

if TYPE_CHECKING:
    from distbp.runtime.ray.cluster import Cluster
    from distbp.results import Progress

SCHEDULES = ("sync", "async")
SWEEPS = ("parallel", "sequential", "residual")
MOST_WORKERS = 4096
MOST_BLOCKS = 65536

# Starting Ray and its actors, loading kernels there, and stopping it all again.
_RAY_SECONDS = 7.0
# The share of each added core that a run turns into speed.
_EFFICIENCY = 0.6


class Placement(NamedTuple):
    """How many actors run (0: this process), and how many blocks they share."""

    workers: int
    blocks: int


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    """Raise an `InputError` unless `value` is one of `choices`."""
    if not (isinstance(value, str) and value in choices):
        raise InputError(
            f"{name} must be one of {', '.join(choices)}, not {value!r}.{suggestion(value, choices)}"
        )


def check_number(name: str, value: Any, least: float, most: float = math.inf, whole: bool = False) -> None:
    """Raise an `InputError` unless `value` is None or a finite number from `least` to `most`."""
    if value is None:
        return
    kind = Integral if whole else Real
    if (
        isinstance(value, bool)
        or not isinstance(value, kind)
        or not least <= float(value) <= min(most, 1e308)
    ):
        span = f"from {least:g} " + ("up" if most == math.inf else f"to {most:g}")
        raise InputError(f"{name} must be a {'whole ' * whole}number {span}, not {value!r}")


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """A solver subclasses this with its own options, extends `__post_init__`, and builds it with `parse`."""

    rtol: float = 1e-8
    workers: int | None = None
    cluster: "Cluster | None" = None
    blocks: int | None = None
    partitioner: Any = "metis"
    schedule: str = "sync"
    sweep: str = "sequential"
    damping: float | None = None
    max_staleness: int | None = None
    maxiter: int | None = None
    time_limit: float | None = None
    memory_limit: float | None = None
    seed: int = 0
    checkpoint: str | os.PathLike[str] | None = None
    callback: "Callable[[Progress], Any] | None" = None
    progress: bool = False
    delays: Delays | None = None
    given: frozenset[str] = field(default=frozenset(), repr=False)

    @classmethod
    def parse(cls, keywords: Mapping[str, Any]) -> Self:
        """Build the options from a caller's keywords, where None stands for the default."""
        known = [option.name for option in fields(cls) if option.name != "given"]
        for name in keywords:
            if name not in known:
                raise InputError(f"unknown option {name!r}.{suggestion(name, known)}")
        chosen = {name: value for name, value in keywords.items() if value is not None}
        return cls(**chosen, given=frozenset(chosen))

    def __post_init__(self) -> None:
        check_choice("schedule", self.schedule, SCHEDULES)
        check_choice("sweep", self.sweep, SWEEPS)
        for name in ("rtol", "time_limit", "memory_limit"):
            check_number(name, getattr(self, name), 0)
        for name in ("max_staleness", "maxiter", "seed"):
            check_number(name, getattr(self, name), 0, whole=True)
        check_number("workers", self.workers, 0, MOST_WORKERS, whole=True)
        check_number("blocks", self.blocks, 1, MOST_BLOCKS, whole=True)
        check_number("damping", self.damping, 0, 1)
        if self.damping == 1:
            raise InputError("damping must be below 1: at 1 no message ever changes")
        if self.max_staleness is not None and self.schedule != "async":
            raise InputError('max_staleness applies only with schedule="async"')
        self._check_objects()

    def _check_objects(self) -> None:
        if self.callback is not None and not callable(self.callback):
            raise InputError(f"callback must be callable, not {self.callback!r}")
        if not isinstance(self.delays, Delays | None):
            raise InputError(f"delays must be a distbp.Delays, not {self.delays!r}")
        if not isinstance(self.checkpoint, str | os.PathLike | None):
            raise InputError(f"checkpoint must be a file's path, not {self.checkpoint!r}")
        if self.cluster is not None:
            from distbp.runtime.ray.cluster import Cluster

            if not isinstance(self.cluster, Cluster):
                raise InputError(f"cluster must be a distbp.Cluster, not {self.cluster!r}")
            if self.workers not in (None, self.cluster.workers):
                raise InputError(f"workers={self.workers} contradicts the cluster's {self.cluster.workers}")

    def reject(self, *names: str, because: str) -> None:
        """Raise an `InputError` if the caller set one of the options `names`."""
        for name in names:
            if name in self.given:
                raise InputError(f"the option {name} does not apply {because}")

    def memory(self, share: float = 1.0) -> float:
        """Return `memory_limit`, or else `share` of the bytes that the run's machines allow."""
        if self.memory_limit is not None:
            return self.memory_limit
        return share * (usable_memory() if self.cluster is None else self.cluster.memory)

    def placement(self, seconds: float = 0.0, nodes: int = MOST_BLOCKS) -> Placement:
        """Choose workers and blocks for work that would take about `seconds` on one core.

        There are no more blocks than `nodes`, nor than the numbers that the caller's own partition uses.
        """
        blocks = self.blocks
        if not isinstance(self.partitioner, str):
            assignment = np.asarray(getattr(self.partitioner, "assignment", self.partitioner))
            if assignment.size and assignment.dtype.kind in "biuf":
                blocks = len(np.unique(assignment))
                check_number("the number of blocks in partitioner", blocks, 1, MOST_BLOCKS)
        workers = self.workers if self.cluster is None else self.cluster.workers
        if workers is None:
            cores = min(usable_cores(), blocks or MOST_WORKERS)
            workers = cores if _RAY_SECONDS + seconds / (1 + _EFFICIENCY * (cores - 1)) < seconds else 0
        return Placement(int(workers), int(max(1, min(blocks or workers, nodes))))

    def partition(self, graph: Any, blocks: int, **hints: Any) -> np.ndarray:
        """Return a block number per node of `graph`. `hints` go to `partitioners.partition`."""
        import partitioners

        count = blocks if isinstance(self.partitioner, str) else self.blocks
        try:
            return partitioners.partition(graph, count, self.partitioner, seed=self.seed, **hints).assignment
        except partitioners.PartitionError as error:
            raise InputError(str(error)) from error
