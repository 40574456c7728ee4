"""A block's sense of time: work in slices, and a forecast of whether the rest will be in time."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeVar

import numpy as np

from distbp.discrete.pacing import LONG_ENTRIES, Patience, poll_before, runs
from distbp.discrete.planning.plan import OPERATIONS_PER_SECOND
from distbp.discrete.sum_product.parts import Stage
from distbp.discrete.tables.messages import Messages
from distbp.discrete.tables.storage import Update
from distbp.runtime.block import Block
from distbp.runtime.deadline import GRACE_SECONDS

T = TypeVar("T")

# Operations between two looks at the clock, which is also when a signal is seen.
_SLICE = 2e7
# The share of the time so far that freeing memory and making the result may take.
_CLOSING = 0.02


class Limits(NamedTuple):
    """What ends a run early.

    With `punctual`, a pass that would end too late, or beyond the `allowance` of operations, is given up.
    With `impatient`, so is a long one after a request to stop.
    """

    punctual: bool
    allowance: float
    impatient: bool


class Slice(NamedTuple):
    clusters: np.ndarray
    operations: float


class Clock:
    """Visits clusters in slices, and foresees from the pace so far whether the rest will be in time.

    `planned` counts the operations made as the plan does, and `surcharge` those that logarithms added.
    """

    def __init__(self, block: Block, visit_work: np.ndarray, limits: Limits) -> None:
        self._deadline, self._work = block.control.deadline, visit_work
        self._messages: Messages = block.store["messages"]
        self._limits = limits
        self.patience = Patience(block.control, limits.impatient)
        self.planned = self.surcharge = 0.0
        self._seconds = _SLICE / OPERATIONS_PER_SECOND
        self._owed = self._grace = 0.0
        self._deadline.reprieve(GRACE_SECONDS)

    def expect(self, stages: list[Stage]) -> None:
        """Note visits that must be made before there is an answer."""
        self._owed += sum(self._work[stage.clusters].sum() for stage in stages)

    def spare(self, operations: float = 0.0, margin: float = 2.0) -> float:
        """Return the seconds that would be left after the visits still owed and this much more work.

        The `margin` on what is owed covers the gathering of the answer.
        """
        needed = (margin * self._owed + operations) * self._seconds / (self.planned + _SLICE)
        left = self._deadline.limit - self._deadline.elapsed
        return left - needed - (margin - 1) * _CLOSING * self._deadline.elapsed

    def overspent(self, operations: float = 0.0) -> bool:
        """Say whether logarithms will take the visits still owed, and this much more, over the allowance."""
        slowdown = 1 + self.surcharge / (self.planned + _SLICE)
        foreseen = self.planned + self.surcharge + slowdown * (self._owed + operations)
        return self.surcharge > _SLICE and foreseen > self._limits.allowance

    @property
    def late(self) -> bool:
        if not self._limits.punctual or self._owed <= _SLICE:
            return False
        return self.spare(margin=1.0) < -self._grace or self.overspent()

    def split(self, clusters: np.ndarray) -> list[Slice]:
        """Return runs of the clusters, each with its operations."""
        done = np.concatenate([[0.0], np.cumsum(self._work[clusters])])
        return [Slice(clusters[a:b], done[b] - done[a]) for a, b in runs(done[1:], _SLICE)]

    def visit(
        self, piece: Slice, update: Update, new: np.ndarray | None = None, owed: bool = False
    ) -> tuple[float, float]:
        """Visit a slice as `Messages.visit` does, and count it."""
        start = self._deadline.elapsed
        with self.patience.watching() if piece.operations > LONG_ENTRIES else nullcontext():
            poll_before(0, piece.operations)
            figures = self._messages.visit(piece.clusters, update, new)
        self.count(piece.operations, start)
        self._owed -= piece.operations * owed
        return figures

    def count(self, operations: float, start: float) -> None:
        """Note work that began at this reading of the deadline."""
        self._seconds += self._deadline.elapsed - start
        self.planned += operations
        self.surcharge += self._messages.surcharge()

    def fill(self, write: Callable[..., T], *arguments: Any) -> T:
        """Run `Messages.load` or `Messages.reset`, which give up if they leave no time for an answer."""
        start = self._deadline.elapsed

        def too_slow(done: float) -> bool:
            needed = (self._deadline.elapsed - start) * (1 / done - 1)
            return self._limits.punctual and self.spare(margin=1.0) < needed

        with self.patience.watching():
            return write(*arguments, too_slow=too_slow)

    def settle(self) -> None:
        """Go easy on the last pass: after iterations, giving it up would waste them."""
        self._limits, self._grace = self._limits._replace(allowance=np.inf), GRACE_SECONDS
