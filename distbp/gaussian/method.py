"""What `Solver` asks of a method."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from distbp.errors import InputError
from distbp.gaussian.matrix import Matrix, Vector, read_only
from distbp.gaussian.options import SolveOptions
from distbp.gaussian.stopping import StopRule
from distbp.resources import format_bytes
from distbp.results import Reason
from distbp.runtime.coordinator import Criteria, Measurement
from distbp.runtime.run import Run
from distbp.runtime.session import Session


@dataclass
class Goal:
    """One run's right-hand side, which is not zero, with its start and its end. The arrays are read-only.

    `done` counts the iterations of the call's earlier runs. `patience` is set when another method stands by:
    it is the number of further iterations that would cost as much as switching.
    """

    b: Vector
    x0: Vector | None
    rule: StopRule
    run: Run
    done: int = 0
    patience: float = math.inf

    def __post_init__(self) -> None:
        self._stale = self.run.saved

    def start(self, options: SolveOptions, **settings: Any) -> tuple[Criteria, Vector | None]:
        """Return the criteria, completed by `settings`, and the whole starting vector or None for zero.

        Call it inside a run's `inputs`: after a lost actor it gives the newest snapshot, which blocks save
        under the name "x".
        """
        done, x0, saved = self.done, self.x0, self.run.saved
        if saved is not None and saved is not self._stale:
            done, x0 = saved.iteration, read_only(saved.arrays["x"], np.float64)
        criteria = options.criteria(start=done, **{"target": self.rule.rtol, **settings})
        if self.patience < math.inf:
            criteria = replace(
                criteria, patience=self.patience, grace=min(criteria.grace, int(self.patience / 5))
            )
            if criteria.maxiter is not None:
                # `maxiter` turns off the exit on a stall, but must not keep the other method waiting.
                criteria = replace(
                    criteria, maxiter=min(criteria.maxiter, self.done + math.ceil(self.patience))
                )
        return criteria, x0


def measurement(rule: StopRule, sums: Vector) -> Measurement:
    """Return what the coordinator needs to know of a residual's sums of squares."""
    return Measurement(rule.residual(sums), rule.met(sums), rule.error(sums) / max(rule.target(sums), 1e-17))


@dataclass(frozen=True)
class Attempt:
    """What one run of a method gave. `Solver` judges `x` by its true residual, whatever the run says."""

    x: Vector
    """The best iterate, in global order, in memory that the method will not touch again."""
    stop: Reason
    iterations: int
    """Counted from the start of the call, as in `Status.iteration`."""
    settings: dict[str, Any] = field(default_factory=dict)
    """What the method chose or found: "c", "damping", "null_pivots", or a "remedy" for a failure."""


class Method(ABC):
    """A way to solve A x = b, on a session of its own.

    The matrix is exactly symmetric, with a positive diagonal of moderate range. A method that finds a
    direction of negative curvature raises `IndefiniteError`.
    """

    name: ClassVar[str]
    session: Session

    def __init__(self, matrix: Matrix, options: SolveOptions) -> None:
        self.matrix, self.options = matrix, options

    @classmethod
    @abstractmethod
    def memory(cls, matrix: Matrix, blocks: int) -> int:
        """Estimate the peak bytes beyond the input, over all blocks, without setting anything up."""

    @abstractmethod
    def set_up(self, run: Run) -> None:
        """Call `open`, partition, and build in the blocks whatever does not depend on b."""

    @abstractmethod
    def update(self, matrix: Matrix, run: Run) -> None:
        """Take new values on the same pattern, keeping the partition or the elimination order."""

    @abstractmethod
    def solve(self, goal: Goal) -> Attempt:
        """Run until the goal's rule is met or the coordinator ends the run."""

    @abstractmethod
    def describe(self) -> str:
        """Return a few lines on what was set up."""

    def precondition(self, r: Vector, run: Run) -> Vector:
        """Apply a fixed, symmetric, positive definite approximation of the inverse."""
        raise NotImplementedError

    def open(self, seconds: float) -> None:
        """Start `session`, for work that would take about `seconds` on one core."""
        self.session = Session(self.options, self.options.placement(seconds, self.matrix.size))

    def assignment(self, **hints: Any) -> np.ndarray | None:
        """Return the block of each node by the caller's partitioner, or None for one block by default."""
        if self.session.blocks == 1 and "partitioner" not in self.options.given:
            return None
        graph = self.matrix.to_scipy()
        return self.options.partition(graph, self.session.blocks, shape=self.options.grid, **hints)

    def check_memory(self, needed: float) -> None:
        """Refuse, before allocating, what will not fit."""
        allowed = self.options.memory()
        if needed > allowed:
            raise InputError(
                f"method {self.name!r} needs about {format_bytes(needed)} of memory, but only "
                f"{format_bytes(allowed)} are allowed; raise memory_limit, or use a cluster with more nodes"
            )

    def close(self) -> None:
        """Free the blocks."""
        if hasattr(self, "session"):
            self.session.close()
