"""The schedule of i-bounds: which plans a call runs, for marginals and for the most probable assignment.

A named method has its one plan. Otherwise the plan is exact if that fits the budget, and if not, the i-bound
rises in steps until the budget is spent.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from distbp.discrete.joingraph.budget import WorkBudget
from distbp.discrete.joingraph.exact.splitting import most_workers, split_exact
from distbp.discrete.joingraph.max_product import SEARCH_SHARE
from distbp.discrete.joingraph.plan import OPERATIONS_PER_SECOND, PropagationPlan
from distbp.discrete.joingraph.planner import USUAL_ITERATIONS, Planner
from distbp.discrete.options import DEFAULT_IBOUND, JoinGraphOptions, MarginalOptions
from distbp.runtime.block import Placement
from distbp.runtime.deadline import LimitReached
from distbp.runtime.run import Run

# A step is worth starting if this many iterations fit; all but the last are cut off at three times that.
# Max-product asks for twice as many, and is cut off there.
ITERATIONS = 10
# The first step that is run costs about this much, and each later one about `_GROWTH` times the one before.
_FIRST_WORK, _GROWTH = 2e7, 8
# Up to this many entries, a larger cluster costs no more than a smaller one.
_FREE_ENTRIES = 32
# The operations of making a plan, for each of its edge ends.
_PLAN_WORK = 60
# An exact maximum takes long above this many operations, in all and for each entry of the model's tables.
_LONG, _LONG_PER_ENTRY = 1e8, 200
# No cluster can have more variables than this.
_WIDEST = 64
# Exact inference is refused if conditioning would make it take longer than a day.
_MOST_EXACT_WORK = 86_400 * OPERATIONS_PER_SECOND


class IboundStep(NamedTuple):
    """A plan, its name, and its limit on iterations.

    One that `may_abort` can give up for lack of time. After one that `searches`, max-product goes on to the
    neighbourhoods of its best assignment. A plan that was made for some `placement` runs there.
    """

    method: str
    ibound: int | None
    plan: PropagationPlan
    maxiter: int | None
    may_abort: bool = True
    searches: bool = False
    placement: Placement | None = None


class IboundSchedule:
    """Chooses the plans of one call. Whoever runs a step charges the `budget` before asking for the next."""

    def __init__(self, planner: Planner, options: JoinGraphOptions, run: Run) -> None:
        self.planner, self._options = planner, options
        self.budget = WorkBudget(run, planner.held, planner.reduced.factors.values.nbytes, planner.maximizes)
        self.automatic = planner.maximizes or options.method == "auto"
        self.most = options.ibound or (_WIDEST if self.automatic else DEFAULT_IBOUND)

    def steps(self) -> Iterator[IboundStep]:
        """Yield the steps to run in turn, until one ends the call."""
        if not self.automatic:
            yield self._named()
            # That could not end in time, and smaller clusters are the only way to an answer.
            if self._options.method in ("ijgp", "mini-clustering"):
                yield from self.rising(reorder=False)
            return
        if self.planner.maximizes and self._options.maxiter == 0:
            return
        saved = self.budget.run.saved
        resumed = saved.arrays["ibound"][0] if saved and "ibound" in saved.arrays else 0
        if exact := self.exact():
            yield from self._before(exact)
            yield exact
        yield from (step for step in self.rising(reorder=True) if step.plan.ibound >= resumed)

    def bounding(self) -> Iterator[IboundStep]:
        """Yield only the last of the rising steps of max-product, for its bound. `exact` must come first."""
        for step in [*self.rising(reorder=True)][-1:]:
            yield step._replace(maxiter=at_most(2 * ITERATIONS, step.maxiter), searches=False)

    def single(self, exact: bool = True) -> IboundStep:
        """Return the one step to keep for many calls, which gets all of the budget."""
        if not self.automatic:
            return self._named()
        step = self.exact() if exact else None
        if step is None:
            for step in self.rising(reorder=True):  # noqa: B007
                pass
        return step or self.smallest()

    def foresee(self) -> IboundStep:
        """Return the step that `steps` would end with, if the earlier ones take all their iterations."""
        # No time passes here, so any limit stands for its operations.
        step, self.budget.timed = None, False
        try:
            for step in self.steps():
                if step.plan.exact:
                    break
                self.budget.spent += step.plan.cost.work(min(3 * ITERATIONS, step.maxiter or math.inf))
        except LimitReached:
            if step is None:
                raise
        return step or IboundStep("bp", None, self.planner.bp(), None)

    def exact(self, entries: float | None = None) -> IboundStep | None:
        """Return the exact step, if it fits the budget and its clusters have at most so many `entries`."""
        planner, budget, ibound = self.planner, self.budget, self._options.ibound
        if ibound and not planner.maximizes:
            order = planner.order_for_bound(ibound, ITERATIONS, budget.total)
        else:
            order = planner.order_for_exact(entries or budget.total)
        budget.spent += planner.spent
        # A run too short to matter is never given up for a worse one that takes as long.
        work = max(budget.left, 0.02 * OPERATIONS_PER_SECOND)
        if order.entries > min(work * most_workers(budget), entries or math.inf) or order.width >= (
            ibound or 64
        ):
            return None
        return self._exact_within(work)

    def _exact_within(self, work: float) -> IboundStep | None:
        found = split_exact(self.planner, self.budget, work)
        return found and IboundStep("exact", found.plan.ibound, found.plan, None, placement=found.placement)

    def smallest(self) -> IboundStep:
        """Return the least that gives an answer, or refuse it if even that does not fit in memory."""
        planner, budget, maxiter = self.planner, self.budget, self._options.maxiter
        if planner.maximizes:
            planner.keep_order()
            ibound = min(2, self._options.ibound or 2)
            step = IboundStep("ijgp", ibound, planner.bounded(ibound), at_most(1, maxiter), False)
        else:
            plan = planner.bp()
            if not budget.timed and maxiter is None:
                maxiter = max(budget.iterations_for(plan), 1)
            step = IboundStep("bp", None, plan, maxiter, False)
        budget.require(step.plan, "even the smallest join-graph")
        return step

    def _named(self) -> IboundStep:
        options, planner, budget = self._options, self.planner, self.budget
        assert isinstance(options, MarginalOptions)
        if options.method == "bp":
            return self.smallest()._replace(maxiter=options.maxiter, may_abort=True)
        if options.method == "exact":
            ibound = planner.order_for_exact(budget.total, needed=True).width + 1
            if step := self._exact_within(_MOST_EXACT_WORK):
                return step
            plan = planner.exact()
            remedy = 'use method="auto"'
        else:
            # Whatever `maxiter` is: a short run is then the start of a long one, on the same graph.
            ibound, remedy = options.ibound or DEFAULT_IBOUND, 'use a lower ibound or method="auto"'
            planner.order_for_bound(ibound, USUAL_ITERATIONS if options.method == "ijgp" else 1)
            if options.method == "ijgp":
                plan = planner.bounded(ibound, options.construction)
            else:
                plan = planner.mini_clustering(ibound, budget.run.memory(driver=True))
        size = f"{'at least ' * (plan is None and options.method == 'exact')}{ibound}"
        budget.require(plan, f"{options.method} inference with clusters of {size} variables", remedy)
        assert plan is not None
        return IboundStep(options.method, ibound, plan, options.maxiter)

    def _before(self, exact: IboundStep) -> Iterator[IboundStep]:
        """Yield a quick answer before a long exact run, in case time or patience runs out."""
        once = exact.plan.cost.once
        if self.planner.maximizes:
            if self.budget.timed and once > max(_LONG, _LONG_PER_ENTRY * len(exact.plan.factors.values)):
                yield self.smallest()
        elif once > min(2 * OPERATIONS_PER_SECOND, 0.2 * self.budget.left):
            first = next(self.rising(reorder=False), None)
            if first and first.plan.cost.work(ITERATIONS) < 0.1 * once:
                yield first._replace(maxiter=at_most(ITERATIONS, first.maxiter))

    def rising(self, reorder: bool) -> Iterator[IboundStep]:
        """Yield steps with ever larger clusters, along an order that suits them if they may `reorder`."""
        options, budget, planner, order = self._options, self.budget, self.planner, self.planner.elimination
        assert order is not None
        if reorder and (planner.maximizes or not options.ibound):
            budget.spent -= planner.spent
            order = planner.order_for_steps(budget.left)
            budget.spent += planner.spent
        most = min(
            self.most,
            max(1, order.width + planner.maximizes) if order.complete else 64,
        )
        # A run without iterations gains nothing from larger clusters, so it gets those of a usual one.
        wanted = 2 * ITERATIONS if planner.maximizes else at_most(ITERATIONS, options.maxiter or None)
        for count, (ibound, plan, last) in enumerate(self._plans(most, wanted)):
            yield IboundStep("ijgp", ibound, plan, self._maxiter(plan, last), count > 0, planner.maximizes)

    def _maxiter(self, plan: PropagationPlan, last: bool) -> int | None:
        maxiter = self._options.maxiter
        affordable = self.budget.iterations_for(plan)
        if self.planner.maximizes:
            return max(1, at_most(int((1 - SEARCH_SHARE) * affordable) if last else 2 * ITERATIONS, maxiter))
        if not last:
            return at_most(3 * ITERATIONS, maxiter)
        counted = self.budget.reserved or not self.budget.timed
        binding = counted and affordable < (1000 if maxiter is None else maxiter)
        return max(affordable, 1) if binding else maxiter

    def _plans(self, most: int, iterations: int) -> Iterator[tuple[int, PropagationPlan, bool]]:
        """Yield rising i-bounds, up to `most` or the largest that fits, their plans, and which is the last.

        The first plan needs only to fit in memory, so that there is an answer.
        """
        budget, states = self.budget, self.planner.reduced.factors.cardinalities
        held: tuple[int, PropagationPlan] | None = None
        ibound = min(max(2, int(math.log(_FREE_ENTRIES + 1) / np.log(states).mean())), most)
        threshold = _FIRST_WORK
        while True:
            plan = self.planner.bounded(ibound)
            making = _PLAN_WORK * len(plan.graph.kind)
            budget.spent += making
            if held and plan.cost.work(iterations) > threshold and budget.allows(plan, iterations):
                work = held[1].cost.work(iterations)
                if work * _GROWTH <= budget.left:
                    yield *held, False
                    threshold = max(threshold, _GROWTH * work)
                    if not budget.allows(plan, iterations):
                        return
            if not budget.fits(plan) or (held and not budget.allows(plan, iterations)):
                break
            held = ibound, plan
            if ibound >= most or making + plan.cost.work(iterations) > budget.left:
                break
            ibound = min(most, ibound + (2 if making > 0.002 * budget.total else 1))
        if held:
            yield *held, True


def at_most(iterations: int, maxiter: int | None) -> int:
    return iterations if maxiter is None else min(iterations, maxiter)
