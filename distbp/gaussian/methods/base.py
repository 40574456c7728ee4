"""What the driver asks of a linear method."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

from numpy.typing import NDArray

from distbp.gaussian.matrix import spectrum
from distbp.gaussian.matrix.blocks import Product
from distbp.gaussian.matrix.checks import Profile
from distbp.gaussian.matrix.equilibration import Form, Operator
from distbp.gaussian.matrix.rows import Rows, Vector
from distbp.gaussian.matrix.sources import Sample
from distbp.gaussian.options import SolveOptions
from distbp.gaussian.stopping import StopRule
from distbp.results import Reason
from distbp.runtime.block import Block, SavedArrays, Step
from distbp.runtime.coordinator import Criteria

FLOPS_PER_SECOND = 1.5e10
"""A core's rough speed in dense algebra, for choosing between methods and placements."""
THIN = 4.5
"""With fewer entries a row, a graph is mostly chains and trees, as roads and power lines are."""


def iteration_flops(size: int, entries: float) -> float:
    """Return the operations of dense algebra that take as long as an iteration of multigrid."""
    return 56 * entries + 210 * size + 9e6


class Goal(NamedTuple):
    """A block's share of right-hand sides, none of them zero, and their start: read-only n x k arrays.

    `snapshot` turns an iterate into what `Block.save` takes. `patience` is finite when another
    method stands by: it is the number of further iterations that would cost as much as switching.
    """

    b: Vector
    x0: Vector | None
    rules: list[StopRule]
    criteria: Criteria
    snapshot: Callable[[Vector], SavedArrays]
    patience: float = math.inf

    def with_criteria(self, **settings: Any) -> "Goal":
        """Return the goal with a method's own `settings` in its criteria, as far as `patience` allows."""
        criteria = replace(self.criteria, **settings)
        if self.patience < math.inf:
            grace = min(criteria.grace, int(min(self.patience / 5, 2.5 * math.sqrt(self.patience))))
            # `maxiter` turns off the exit on a stall, but must not keep the other method waiting.
            maxiter = criteria.maxiter and min(criteria.maxiter, criteria.start + math.ceil(self.patience))
            criteria = replace(criteria, patience=self.patience, grace=grace, maxiter=maxiter)
        return self._replace(criteria=criteria)


class Attempt(NamedTuple):
    """What one run of a method gave. Whatever it says, `x` is judged by its true residual."""

    x: Vector
    """The best iterate, n x k, in memory that the method will not touch again."""
    reason: Reason
    iterations: int
    """Counted from the start of the call, as in `Status.iteration`."""
    settings: Mapping[str, Any] = {}
    """What the method chose, "c" and "damping", the "method" that it gave way to, or a "remedy"."""


class Cost(NamedTuple):
    """What a direct method's set-up takes over all blocks. Unless `complete`, these are lower bounds."""

    flops: float = 0.0
    memory: float = 0.0
    entries: int = 0
    """The numbers that a solve reads."""
    complete: bool = True

    def plus(self, other: "Cost") -> "Cost":
        """Return the cost of both."""
        return Cost(
            self.flops + other.flops,
            self.memory + other.memory,
            self.entries + other.entries,
            self.complete and other.complete,
        )


class CostLimit(NamedTuple):
    """The operations and bytes beyond which an analysis gives up, and whether an inversion will follow."""

    flops: float = math.inf
    memory: float = math.inf
    inverse: bool = False
    reused: bool = False
    """Whether the analysis will serve several sets of values."""


class Method(ABC):
    """One block's side of a way to solve A x = b. All blocks take each of its steps together.

    It works on `Operator.form`, which is symmetric, with a positive diagonal of moderate range. A
    method that finds a direction of negative curvature raises `IndefiniteError`.
    """

    form: ClassVar[Form]
    seconds_per_entry: ClassVar[float] = 0.0
    """One core's time for a typical call, which decides whether Ray pays."""
    whole_graph_entries: ClassVar[float] = 5e5
    """Up to this size, a source's graph is gathered for `partition`."""
    lends_product: ClassVar[bool] = False
    """Whether `product` usually has one to give."""
    tests_error: ClassVar[bool] = True
    """Whether `solve` reports convergence only when the error of x is small too."""
    scalable: ClassVar[bool] = True
    """Whether its iterations stay few as the problem grows."""
    makes_checks: ClassVar[bool] = True
    """Whether `solve` runs a `Coordinator`, and so writes the history itself."""
    pinned_margin: ClassVar[float] = 1.0
    """The factor on the tolerance where b lives in a few very heavy rows."""

    width = 1
    """The most columns that `solve` takes at once."""
    narrowest: ClassVar[int] = 1
    """Fewer columns than this are solved sooner one by one."""
    panel_bytes: ClassVar[int] = 0
    """The further memory for each unknown that several columns at once take."""
    complete = True
    """False while `solve` or `apply` may still add to the set-up, so that cutting them short spoils it."""

    def __init__(self, options: SolveOptions) -> None:
        self.options = options

    @classmethod
    @abstractmethod
    def memory(cls, sample: Sample) -> float:
        """Estimate the peak bytes beyond the rows, over all blocks, without setting anything up."""

    @classmethod
    def effort(cls, sample: Sample, profile: Profile, options: SolveOptions, enough: float) -> float:
        """Guess the time of the set-up and one solve, in iterations; any bound above `enough` will do."""
        return 0.0

    @classmethod
    def partition(cls, matrix: Rows, speeds: Sequence[float], options: SolveOptions) -> NDArray[Any] | None:
        """Return the block of each node of a whole matrix, or None for ranges of rows.

        There is a block for each of the `speeds`, and its size should be in proportion.
        """
        return options.partition(matrix.to_scipy(), len(speeds), speeds, shape=options.grid)

    def cost(self, block: Block, operator: Operator, limit: CostLimit) -> Step[Cost]:
        """In a direct method, predict the set-up without allocating it."""
        raise NotImplementedError

    @abstractmethod
    def set_up(self, block: Block, operator: Operator) -> Step[None]:
        """Build whatever does not depend on b. A further call brings new values on the same pattern."""

    @abstractmethod
    def solve(self, block: Block, goal: Goal) -> Step[Attempt]:
        """Run until the goal's rules are met or the coordinator ends the run."""

    def apply(self, block: Block, r: Vector) -> Step[Vector]:
        """Apply a fixed, symmetric, positive definite approximation of the inverse to the columns of `r`."""
        raise NotImplementedError

    @abstractmethod
    def describe(self) -> str:
        """On block 0, return a few lines on what was set up."""

    def product(self) -> Product | None:
        """Return the product with the method's own copy of the form's rows."""
        return None

    def finds_singular(self, block: Block, operator: Operator, x: Vector) -> Step[bool]:
        """After a solve has failed at `x`, say whether float64 cannot tell the matrix from a singular one."""
        return (yield from spectrum.curvature(block, operator.symmetric, x)) < 0.5
