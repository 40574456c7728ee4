"""What `Solver` asks of a method."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

from distbp.errors import InputError
from distbp.gaussian.matrix import Matrix, Vector
from distbp.gaussian.stopping import StopRule


@dataclass(frozen=True)
class Attempt:
    """What one run of a method gave. `Solver` judges `x` by its true residual, whatever the run says."""

    x: Vector
    """The best iterate, in global order."""
    outcome: Any
    """What `Session.run` returned: the reason for stopping, iterations, history and statistics."""
    settings: dict[str, Any] = field(default_factory=dict)
    """What the method chose for itself, such as c and damping."""


class Method(ABC):
    """A way to solve A x = b on the blocks of a session that it has to itself.

    The matrix is exactly symmetric, with a positive diagonal of moderate range, and b is not zero. A method
    that finds a direction of negative curvature raises `IndefiniteError`.
    """

    name: ClassVar[str]

    def __init__(self, matrix: Matrix, options: Any, session: Any) -> None:
        self.matrix, self.options, self.session = matrix, options, session

    @classmethod
    @abstractmethod
    def memory(cls, matrix: Matrix, blocks: int) -> int:
        """Estimate the peak bytes beyond the input, over all blocks, without setting anything up."""

    @abstractmethod
    def set_up(self) -> None:
        """Partition, and build in the blocks whatever does not depend on b."""

    @abstractmethod
    def update(self, matrix: Matrix) -> None:
        """Take new values on the same pattern, keeping the partition or the elimination order."""

    @abstractmethod
    def solve(self, b: Vector, x0: Vector | None, rule: StopRule) -> Attempt:
        """Run until `rule` is met or the coordinator ends the run. `b` and `x0` are read-only."""

    @abstractmethod
    def describe(self) -> str:
        """Return a few lines on what was set up."""

    def precondition(self, r: Vector) -> Vector:
        """Apply a fixed, symmetric, positive definite approximation of the inverse."""
        raise InputError(f"method {self.name!r} has no preconditioner; use 'multilevel' or 'exact'")
