"""A block's passes over trees of clusters: made in slices, with a forecast of whether they end in time."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from distbp.discrete.joingraph.plan import OPERATIONS_PER_SECOND
from distbp.discrete.joingraph.subplans import Stage, Subplan
from distbp.discrete.joingraph.tables.messages import MessageStore, runs
from distbp.runtime.block import Block, Step
from distbp.runtime.coordinator import Criteria
from distbp.runtime.deadline import GRACE_SECONDS
from partitioners._core.interruption import poll_before

T = TypeVar("T")

# Operations between two looks at the clock, which is also when a signal is seen.
SLICE = 2e7
# The share of the time so far that freeing memory and making the result may take.
_CLOSING = 0.02


class IterationSettings(NamedTuple):
    """How to iterate. `saved` holds the block's messages to resume from; snapshots are filed under `name`."""

    criteria: Criteria
    sweep: str
    damping: float | None
    ibound: int
    name: str
    saved: np.ndarray | None

    def snapshot(self, ids: np.ndarray, starts: np.ndarray, values: np.ndarray, base: int) -> dict[str, Any]:
        """Return `values`, to go at `base`, with the start of each message under its edge end's global id."""
        return {
            "values": (slice(base, base + len(values)), values),
            self.name: (ids, base + starts),
            "ibound": (slice(0, 1), np.array([self.ibound])),
        }


class Slice(NamedTuple):
    clusters: np.ndarray
    operations: float


class TreePasses:
    """Visits a block's clusters, and foresees from the pace so far whether the rest will be in time.

    If it `may_abort`, a pass that would end too late, or beyond the `allowance` of operations, is given up.
    `planned` counts the operations made as the plan does, and `surcharge` those that logarithms added.
    """

    def __init__(
        self, block: Block, subplan: Subplan, messages: MessageStore, may_abort: bool, allowance: float
    ) -> None:
        self.block, self.subplan, self.messages = block, subplan, messages
        self.may_abort, self.allowance = may_abort, allowance
        self.planned = self.surcharge = 0.0
        self._deadline = block.control.deadline
        self._seconds = SLICE / OPERATIONS_PER_SECOND
        self._owed = self._grace = 0.0
        self._deadline.reprieve(GRACE_SECONDS)

    def expect(self, stages: list[Stage]) -> None:
        """Note visits that must be made before there is an answer."""
        self._owed += sum(self.subplan.visit_work[stage.clusters].sum() for stage in stages)

    def spare(self, operations: float = 0.0, margin: float = 2.0) -> float:
        """Return the seconds that would be left after the visits still owed and this much more work.

        The `margin` on what is owed covers the gathering of the answer.
        """
        needed = (margin * self._owed + operations) * self._seconds / (self.planned + SLICE)
        left = self._deadline.limit - self._deadline.elapsed
        return left - needed - (margin - 1) * _CLOSING * self._deadline.elapsed

    def overspent(self, operations: float = 0.0) -> bool:
        """Say whether logarithms will take the visits still owed, and this much more, over the allowance."""
        slowdown = 1 + self.surcharge / (self.planned + SLICE)
        foreseen = self.planned + self.surcharge + slowdown * (self._owed + operations)
        return self.surcharge > SLICE and foreseen > self.allowance

    def split(self, clusters: np.ndarray) -> list[Slice]:
        """Return runs of the clusters, each with its operations."""
        work = self.subplan.visit_work[clusters]
        if (total := work.sum()) < SLICE:
            return [Slice(clusters, total)]
        done = np.concatenate([[0.0], work.cumsum()])
        return [Slice(clusters[a:b], done[b] - done[a]) for a, b in runs(done[1:], SLICE)]

    def counted(self, operations: float, work: Callable[..., T], *arguments: Any) -> T:
        """Return `work(*arguments)`, which takes so many operations, and note its pace."""
        start = self._deadline.elapsed
        poll_before(0, operations)
        figures = work(*arguments)
        self._seconds += self._deadline.elapsed - start
        self.planned += operations
        self.surcharge += self.messages.surcharge()
        return figures

    def fill(self, write: Callable[..., T], *arguments: Any) -> T:
        """Run `MessageStore.load` or `reset`, which give up if they leave no time for an answer."""
        start = self._deadline.elapsed

        def too_slow(done: float) -> bool:
            needed = (self._deadline.elapsed - start) * (1 / done - 1)
            return self.may_abort and self.spare(margin=1.0) < needed

        return write(*arguments, too_slow=too_slow)

    def settle(self) -> None:
        """Go easy on the last pass: after iterations, giving it up would waste them."""
        self.allowance = math.inf
        self._grace = GRACE_SECONDS

    def tree_pass(
        self, stages: list[Stage], visit: Callable[[np.ndarray], float], log_z: float
    ) -> Step[float]:
        """Add to `log_z` what `visit` returns for the clusters of expected stages; NaN if it is given up."""
        block, messages = self.block, self.messages
        # A block that has failed sends its log Z in place of tables, so its receivers fail too.
        for stage in stages:
            for clusters, operations in self.split(stage.clusters):
                if math.isfinite(log_z):
                    log_z += math.nan if self._late() else self.counted(operations, visit, clusters)
                    self._owed -= operations
            for target, ends in stage.sends.items():
                block.send(target, messages.pack(ends) if math.isfinite(log_z) else log_z)
            for source, ends in stage.receives.items():
                packed = yield from block.receive(source)
                if isinstance(packed, float):
                    log_z = packed
                else:
                    messages.unpack(ends, packed)
        return log_z

    def _late(self) -> bool:
        if not self.may_abort or self._owed <= SLICE:
            return False
        return self.spare(margin=1.0) < -self._grace or self.overspent()
