"""The options that every solver takes."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from distbp.errors import InputError
from distbp.options import Options, check_choice, check_flag, check_number
from distbp.resources import usable_cores
from distbp.results import Progress
from distbp.runtime.block import Placement
from distbp.runtime.coordinator import Criteria
from distbp.runtime.delays import Delays
from distbp.runtime.ray import limits
from distbp.runtime.ray.cluster import Cluster
from distbp.runtime.ray.limits import MOST_WORKERS
from distbp.runtime.shares import in_proportion

SCHEDULES = ("sync", "async")
SWEEPS = ("parallel", "sequential", "residual")
MOST_BLOCKS = 65536

# Starting Ray and its actors, loading kernels there, and stopping it all again.
_RAY_SECONDS = 7.0
# The share of each added core that a run turns into speed.
_EFFICIENCY = 0.6


@dataclass(frozen=True, kw_only=True)
class RunOptions(Options):
    """docs/clusters.md describes these. A solver's own options extend them."""

    # Whether a call gets the grace of a block program from its start, so that a small one always answers.
    anytime: ClassVar[bool] = False

    rtol: float = 1e-8
    workers: int | None = None
    cluster: Cluster | None = None
    blocks: int | None = None
    partitioner: Any = "auto"
    schedule: str = "sync"
    sweep: str = "sequential"
    damping: float | None = None
    max_staleness: int | None = None
    maxiter: int | None = None
    time_limit: float | None = None
    memory_limit: float | None = None
    seed: int = 0
    checkpoint: str | os.PathLike[str] | None = None
    callback: Callable[[Progress], Any] | None = None
    progress: bool = False
    delays: Delays | None = None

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
        check_flag("progress", self.progress)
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
            if not isinstance(self.cluster, Cluster):
                raise InputError(f"cluster must be a distbp.Cluster, not {self.cluster!r}")
            if self.workers not in (None, self.cluster.workers):
                raise InputError(f"workers={self.workers} contradicts the cluster's {self.cluster.workers}")

    def criteria(self, **settings: Any) -> Criteria:
        """Return the stopping criteria that these options set, completed by a method's own `settings`."""
        shared = {name: getattr(self, name) for name in ("maxiter", "schedule", "max_staleness")}
        return Criteria(**{"target": self.rtol, **shared, **settings})

    @property
    def auto_partition(self) -> bool:
        """Whether the solver may cut the problem as it sees fit."""
        return isinstance(self.partitioner, str) and self.partitioner == "auto"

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
            pays = _RAY_SECONDS + seconds / (1 + _EFFICIENCY * (cores - 1)) < seconds
            workers = cores if pays and not (limits.obstacle() or limits.remoteness()) else 0
        return Placement(int(workers), int(max(1, min(blocks or workers, nodes))))

    def partition(self, graph: Any, blocks: int, speeds: Sequence[float] = (), **hints: Any) -> np.ndarray:
        """Return a block number per node of `graph`. Here "auto" is METIS, which gets the `hints`.

        The blocks are equal, or in proportion to the `speeds` that a session has given.
        """
        import partitioners

        method = "metis" if self.auto_partition else self.partitioner

        def cut(pieces: int) -> np.ndarray:
            count = pieces if isinstance(self.partitioner, str) else self.blocks
            return partitioners.partition(graph, count, method, seed=self.seed, **hints).assignment

        try:
            return in_proportion(graph.shape[0], speeds, cut) if speeds else cut(blocks)
        except partitioners.PartitionError as error:
            raise InputError(str(error)) from error
