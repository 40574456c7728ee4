"""The budget of an anytime run, and the ladder of ever larger clusters that it is spent on."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from distbp.discrete.planning.plan import OPERATIONS_PER_SECOND, Plan
from distbp.errors import InputError
from distbp.resources import format_bytes
from distbp.runtime.run import Run

# The defaults: seconds of one core's operations, and the share of the memory that the process may use.
SECONDS, MEMORY_SHARE = 30.0, 0.5
# A run that logarithms have made longer than its plan may take this multiple of the budget.
_OVERDRAFT = 1.2
# A rung is worth starting if this many iterations fit; all but the last are cut off at three times that.
ITERATIONS = 10
# The first rung that is run costs about this much, and each later one about `_GROWTH` times the one before.
_FIRST_WORK, _GROWTH = 2e7, 8
# Up to this many entries, a larger cluster costs no more than a smaller one.
_FREE_ENTRIES = 32
# The operations of making a plan, for each of its ports.
_PLAN_WORK = 60


def driver_memory(run: Run, share: float = 1.0) -> float:
    """Return the bytes allowed to arrays that only this process holds, however large the cluster is."""
    return run.memory(driver=True) * (share / 0.9 if share < 1 and run.options.memory_limit is None else 1)


def check_memory(what: str, need: float, limit: float) -> None:
    """Raise an `InputError` if `need` is over `limit`."""
    if need > limit:
        sizes = f"about {format_bytes(need)}, over the limit of {format_bytes(limit)}"
        raise InputError(f"{what} needs {sizes}. Raise memory_limit, or give it more memory")


def at_most(iterations: int, maxiter: int | None) -> int:
    """Return `iterations`, or `maxiter` if there is one and it is less."""
    return iterations if maxiter is None else min(iterations, maxiter)


class Budget:
    """Counts operations, so that results repeat; under a `time_limit` it goes by the clock instead.

    `held` is the bytes of tables that planning keeps, beside those of any plan.
    """

    def __init__(self, run: Run, held: float = 0.0) -> None:
        options, deadline = run.options, run.deadline
        self.timed = options.time_limit is not None
        self.total = (deadline.limit if self.timed else SECONDS) * OPERATIONS_PER_SECOND
        self.memory = run.memory() * (MEMORY_SHARE / 0.9 if options.memory_limit is None else 1)
        self.driver_memory = driver_memory(run, MEMORY_SHARE)
        self.spent = 0.0
        self._slowdown = 1.0
        self._held, self._saves = held, options.checkpoint is not None
        self._deadline = deadline
        self._copies = 1 + (options.sweep == "parallel") + (options.schedule == "async")
        self._copies += 2 * self._saves

    @property
    def left(self) -> float:
        """The planned operations that still fit, if logarithms slow them as they did the last ones."""
        if not self.timed:
            return (self.total - self.spent) / self._slowdown
        # The pace so far, drawn towards the nominal one while little has been measured.
        weight = 0.1 * self._deadline.limit + 1e-9
        pace = (self.spent + weight * OPERATIONS_PER_SECOND) / (self._deadline.elapsed + weight)
        return self._deadline.remaining * pace / self._slowdown

    @property
    def allowance(self) -> float:
        """The operations after which a run is cut off, though its plan promised fewer."""
        return math.inf if self.timed else _OVERDRAFT * self.total - self.spent

    @property
    def overdrawn(self) -> bool:
        return self.allowance < 0

    def charge(self, planned: float, surcharge: float) -> None:
        """Count the operations of a run: those of its plan, and those that logarithms added."""
        self.spent += planned + surcharge
        self._slowdown = 1 + surcharge / max(planned, 1.0)

    def check_tables(self, values: np.ndarray) -> None:
        """Refuse a model whose tables leave no room for a plan, before they are copied along an order."""
        check_memory("a join-graph of this model", self._held + 2 * values.nbytes, self.memory)
        check_memory("planning for this model", self._held + values.nbytes, self.driver_memory)

    def bytes_for(self, plan: Plan) -> float:
        """Return a plan's memory, with the copies of its messages that the options call for."""
        return self._held + plan.cost.memory * (self._copies if len(plan.loop) else 1)

    def tightest(self, plan: Plan) -> tuple[float, float]:
        """Return the bytes needed and allowed: on the driver if it is short of them, or else in all."""
        snapshots = 2 * plan.cost.memory if self._saves and len(plan.loop) else 0.0
        on_driver = self._held + max(plan.own_bytes, snapshots)
        if on_driver > self.driver_memory < self.memory:
            return on_driver, self.driver_memory
        return self.bytes_for(plan), self.memory

    def fits(self, plan: Plan) -> bool:
        need, limit = self.tightest(plan)
        return need <= limit

    def allows(self, plan: Plan, iterations: float) -> bool:
        return self.fits(plan) and plan.cost.work(iterations) <= self.left

    def iterations_for(self, plan: Plan) -> int:
        """Return how many iterations of a plan fit in what is left."""
        return max(0, math.floor(min((self.left - plan.cost.once) / (plan.cost.iteration + 1), 1e9)))


class Rung(NamedTuple):
    ibound: int
    plan: Plan
    last: bool


def ladder(
    make: Callable[[int], Plan], budget: Budget, states: np.ndarray, most: int, iterations: int
) -> Iterator[Rung]:
    """Yield plans of rising cluster size, up to the largest that fits; the caller charges what it runs.

    `make` returns the plan for a cluster size, of which `most` is the largest allowed; `states` are the
    variables' cardinalities. The first plan needs only to fit in memory, so that there is an answer.
    """
    held: Rung | None = None
    ibound = min(max(2, int(math.log(_FREE_ENTRIES + 1) / np.log(states).mean())), most)
    threshold = _FIRST_WORK
    while True:
        plan = make(ibound)
        making = _PLAN_WORK * len(plan.wiring.kind)
        budget.spent += making
        if held and plan.cost.work(iterations) > threshold and budget.allows(plan, iterations):
            work = held.plan.cost.work(iterations)
            if work * _GROWTH <= budget.left:
                yield held
                threshold = max(threshold, _GROWTH * work)
                if not budget.allows(plan, iterations):
                    return
        if not budget.fits(plan) or (held and not budget.allows(plan, iterations)):
            break
        held = Rung(ibound, plan, False)
        if ibound >= most or making + plan.cost.work(iterations) > budget.left:
            break
        ibound = min(most, ibound + (2 if making > 0.002 * budget.total else 1))
    if held:
        yield held._replace(last=True)
