"""The work and the memory that a call may spend on plans."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from distbp.discrete.joingraph.plan import OPERATIONS_PER_SECOND, PropagationPlan
from distbp.runtime.run import Run

# The defaults: seconds of one core's operations, and the share of the memory that the process may use.
SECONDS, MEMORY_SHARE = 30.0, 0.5
# A run that logarithms have made longer than its plan may take this multiple of the budget.
_OVERDRAFT = 1.2


class WorkBudget:
    """Counts operations, so that results repeat; under a `time_limit` it goes by the clock instead.

    The model's tables take `tables` bytes, and planning keeps `held` more, beside those of any plan.
    """

    def __init__(self, run: Run, held: float, tables: float, maximizes: bool) -> None:
        options = run.options
        self.run = run
        self.timed = options.time_limit is not None
        self.total = (run.deadline.limit if self.timed else SECONDS) * OPERATIONS_PER_SECOND
        self.memory = run.memory(share=MEMORY_SHARE)
        self.driver_memory = run.memory(driver=True, share=MEMORY_SHARE)
        self.spent = self.reserved = 0.0
        self._slowdown = 1.0
        self._held = held
        self._tables = tables
        self._rises = getattr(options, "method", "auto") == "auto"
        # Max-product saves little, but each of its blocks on an actor has a copy of the model.
        on_actors = maximizes and (options.workers or options.cluster)
        self._replicas = tables * options.placement().blocks if on_actors else 0
        self._snapshots = 2 * (options.checkpoint is not None and not maximizes)
        self._copies = 1 + (options.sweep == "parallel") + (options.schedule == "async") + self._snapshots

    @property
    def left(self) -> float:
        """The planned operations that still fit, if logarithms slow them as they did the last ones."""
        if not self.timed:
            return (self.total * (1 - self.reserved) - self.spent) / self._slowdown
        # The pace so far, drawn towards the nominal one while little has been measured.
        deadline = self.run.deadline
        weight = 0.1 * deadline.limit + 1e-9
        pace = (self.spent + weight * OPERATIONS_PER_SECOND) / (deadline.elapsed + weight)
        return (deadline.remaining - self.reserved * deadline.limit) * pace / self._slowdown

    @property
    def share_left(self) -> float:
        """The share of the whole budget that is not yet spent."""
        deadline = self.run.deadline
        return deadline.remaining / max(deadline.limit, 1e-9) if self.timed else 1 - self.spent / self.total

    @contextmanager
    def reserving(self, share: float) -> Iterator[None]:
        """Keep this share of what is left out of `left`."""
        self.reserved = share * self.share_left
        try:
            yield
        finally:
            self.reserved = 0.0

    @property
    def allowance(self) -> float:
        """The operations after which a run is cut off, though its plan promised fewer."""
        return math.inf if self.timed else _OVERDRAFT * self.total - self.spent

    def charge(self, planned: float, surcharge: float) -> None:
        """Count the operations of a run: those of its plan, and those that logarithms added."""
        self.spent += planned + surcharge
        self._slowdown = 1 + surcharge / max(planned, 1.0)

    def bytes_for(self, plan: PropagationPlan) -> float:
        """Return a plan's memory, with the copies of its messages that the options call for."""
        if not len(plan.loop):
            return self._held + self._replicas + plan.cost.memory
        # The schedule has made the next plan by the time that this one runs.
        return self._held + self._replicas + plan.cost.memory * self._copies + plan.own_bytes * self._rises

    def fits(self, plan: PropagationPlan) -> bool:
        return self.bytes_for(plan) <= self.memory and self._driver_bytes(plan) <= self.driver_memory

    def require_tables(self) -> None:
        """Refuse a model that leaves no room for a plan, before it is copied along an order."""
        self.run.require_memory(self._held + 2 * self._tables, "a join-graph of this model")
        self.run.require_memory(self._held + self._tables, "planning for this model", driver=True)

    def require(self, plan: PropagationPlan | None, what: str, remedy: str = "") -> None:
        """Refuse a plan that the run has no memory for. None stands for one that was too large to make."""
        self.run.require_memory(self.bytes_for(plan) if plan else math.inf, what, remedy)
        self.run.require_memory(self._driver_bytes(plan) if plan else math.inf, what, remedy, driver=True)

    def allows(self, plan: PropagationPlan, iterations: float) -> bool:
        return self.fits(plan) and plan.cost.work(iterations) <= self.left

    def iterations_for(self, plan: PropagationPlan) -> int:
        """Return how many iterations of a plan fit in what is left."""
        return max(0, math.floor(min((self.left - plan.cost.once) / (plan.cost.iteration + 1), 1e9)))

    def _driver_bytes(self, plan: PropagationPlan) -> float:
        return self._held + max(plan.own_bytes, self._snapshots * plan.cost.memory * bool(len(plan.loop)))
