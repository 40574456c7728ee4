"""The most probable assignment of a model with factors of any size: exact if that fits, else anytime."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from distbp.discrete.evidence import Evidence
from distbp.discrete.gap import Yardstick, ordinary_step, sample_tables
from distbp.discrete.max_product.passes import MaxProduct, log_value, plan_maximum
from distbp.discrete.max_product.polish import Polisher
from distbp.discrete.model import Model
from distbp.discrete.pacing import poll_before
from distbp.discrete.planning.budget import ITERATIONS, Budget, at_most, check_memory, ladder
from distbp.discrete.planning.plan import OPERATIONS_PER_SECOND, Plan
from distbp.discrete.planning.planner import Planner, reduce_model
from distbp.discrete.simplify import Impossible, explained
from distbp.errors import Interrupted
from distbp.results import Reason
from distbp.runtime.deadline import LimitReached
from distbp.runtime.options import RunOptions
from distbp.runtime.run import Run

_SLICE = 2e7
# An exact run is long above this many operations, in all and for each entry of the model's tables.
_LONG, _LONG_PER_ENTRY = 1e8, 200
_MOST_BACKTRACKS = 200_000
# The step is halved when an iteration closes less than this share of the gap, down to the least step.
_LEAST_GAIN, _LEAST_STEP = 0.002, 1 / 20
# The share of the budget that is kept for polishing the assignment.
_POLISH_SHARE = 0.25


class Maximum(NamedTuple):
    """The best assignment seen, or None, with its energy and a lower bound on every energy."""

    assignment: np.ndarray | None
    energy: float
    lower_bound: float
    optimal: bool
    ibound: int
    iterations: int
    stop: Reason


def maximize(
    model: Model, evidence: Evidence, options: RunOptions, run: Run, ibound: int | None = None
) -> Maximum:
    """Minimise the energy, minus the log of the product of the factors, in this process.

    Obeys `rtol` (on the gap), `maxiter` (for each cluster size), `time_limit`, `memory_limit` and `seed`,
    and reports every iteration to `run`. `ibound` caps the variables of a cluster. Evidence that is
    proved impossible is an `InputError`.
    """
    with explained(model, evidence):
        reduced = reduce_model(model, evidence)
        if not len(reduced.variables):
            energy = -reduced.log_scale
            return Maximum(
                reduced.assignment(reduced.variables), energy, energy, True, 1, 0, Reason.CONVERGED
            )
        search = _Search(Planner(model, reduced, ibound=ibound, seed=options.seed), options, run)
        try:
            search.climb(ibound)
        except Interrupted:
            search.best = search.best._replace(stop=Reason.INTERRUPTED)
        except LimitReached:
            if not search.best.iterations:
                raise
            search.best = search.best._replace(stop=Reason.TIME_LIMIT)
        return search.best


class _Search:
    def __init__(self, planner: Planner, options: RunOptions, run: Run) -> None:
        self._planner, self._options, self._watch = planner, options, run
        self._budget = Budget(run, planner.held)
        self._budget.check_tables(planner.reduced.factors.values)
        self.best = Maximum(None, math.inf, -math.inf, False, 0, 0, Reason.METHOD)
        self._states: np.ndarray | None = None
        self._polisher: Polisher | None = None

    @cached_property
    def _yardstick(self) -> Yardstick:
        factors = self._planner.reduced.factors
        ptr, values = sample_tables(factors.table_ptr, factors.values)
        with np.errstate(divide="ignore"):
            step = ordinary_step(ptr, -np.log(values))
        return Yardstick(step if step < math.inf else 1.0, max(1, factors.factor_count))

    def climb(self, ibound: int | None) -> None:
        planner, budget = self._planner, self._budget
        if self._options.maxiter == 0:
            planner.keep_order()
            self._run_smallest(ibound or 2)
            self.best = self.best._replace(stop=Reason.CONVERGED if self.best.optimal else Reason.MAXITER)
            return
        order = planner.order_for_exact(budget.total, self._watch.deadline)
        budget.spent += planner.spent
        count = planner.reduced.factors.variable_count
        if order.complete and order.width < (ibound or count) and order.entries < budget.left:
            plan = plan_maximum(planner.reduced.factors, count)
            if budget.allows(plan, 0) and plan.cost.once < (0.5 if budget.timed else 1) * budget.left:
                # A long exact run is preceded by a quick answer, in case time runs out.
                if budget.timed and plan.cost.once > max(_LONG, _LONG_PER_ENTRY * len(plan.factors.values)):
                    self._run_smallest(order.width + 1)
                self._run(order.width + 1, plan, 1)
                return
        budget.spent -= planner.spent
        order = planner.order_for_ladder(budget.left, self._watch.deadline)
        budget.spent += planner.spent
        factors, most = planner.reduced.factors, min(ibound or 64, order.width + 1 if order.complete else 64)
        for rung in ladder(
            lambda i: plan_maximum(factors, i), budget, factors.cardinalities, most, 2 * ITERATIONS
        ):
            before = budget.spent
            allowed = (
                int((1 - _POLISH_SHARE) * budget.iterations_for(rung.plan)) if rung.last else 2 * ITERATIONS
            )
            used = self._run(rung.ibound, rung.plan, max(1, at_most(allowed, self._options.maxiter)))
            if rung.last and used == self._options.maxiter and self.best.stop == Reason.METHOD:
                self.best = self.best._replace(stop=Reason.MAXITER)
            self._polish(min(max(_POLISH_SHARE * (budget.spent - before), _SLICE), budget.left))
            if self.best.optimal or self.best.stop in (Reason.INTERRUPTED, Reason.TIME_LIMIT):
                break
        if not self.best.iterations:
            self._run_smallest(most)

    def _run_smallest(self, most: int) -> None:
        """Make the one pass that any assignment needs."""
        plan = plan_maximum(self._planner.reduced.factors, min(2, most))
        check_memory("even the smallest join-graph", *self._budget.tightest(plan))
        self._run(min(2, most), plan, 1)

    def _run(self, ibound: int, plan: Plan, iterations: int) -> int:
        """Tighten the bound and decode, and return the iterations made."""
        product, reduced = MaxProduct(plan), self._planner.reduced
        runs, record, step = product.variables_by_work(_SLICE), -math.inf, 1.0
        self._budget.spent += plan.cost.once
        for iteration in range(iterations):
            if iteration and not all(self._halted() or product.outward(run) for run in reversed(runs)):
                raise Impossible
            bound = -product.log_scale - reduced.log_scale
            for run in runs:
                if self._halted():
                    return iteration
                poll_before(0, plan.cost.once)
                bound -= product.inward(run, step)
                if bound == math.inf:
                    raise Impossible
            self._budget.charge(plan.cost.iteration, product.messages.surcharge())
            self._record(ibound, plan, product, bound)
            # All buckets trade on the same old news, so a full step can overshoot.
            if bound - record < _LEAST_GAIN * min(self.best.energy - bound, max(1.0, abs(bound))):
                step /= 2
            record = max(record, bound)
            if plan.exact or self.best.optimal or step < _LEAST_STEP or self._budget.overdrawn:
                return iteration + 1
        return iterations

    def _polish(self, work: float) -> None:
        """Spend about this much on solving neighbourhoods of the best assignment exactly."""
        reduced, until = self._planner.reduced, self._budget.spent + work
        if self._states is None or self.best.optimal:
            return
        self._polisher = self._polisher or Polisher(reduced.factors, self._options.seed)
        states = self._states
        while self._budget.spent < until and not self._halted():
            states, spent = self._polisher.step(states, self._budget.memory)
            self._budget.spent += spent
        self._report(states, self.best.lower_bound, self.best.ibound)

    def _halted(self) -> bool:
        """Say whether to stop; the very first pass goes on, so that there is an answer."""
        late = self._watch.deadline.remaining < _SLICE / OPERATIONS_PER_SECOND and self._budget.timed
        if self.best.iterations and (late or self._watch.stopping):
            self.best = self.best._replace(
                stop=Reason.INTERRUPTED if self._watch.stopping else Reason.TIME_LIMIT
            )
            return True
        return False

    def _record(self, ibound: int, plan: Plan, product: MaxProduct, bound: float) -> None:
        steps = int(min(_MOST_BACKTRACKS, max(plan.cost.iteration / 200, 1000)))
        states, exhausted = product.decode(steps)
        if exhausted:
            raise Impossible
        self._report(states, math.inf if plan.exact else bound, ibound)

    def _report(self, states: np.ndarray | None, bound: float, ibound: int) -> None:
        best, reduced = self.best, self._planner.reduced
        energy = math.inf if states is None else -log_value(reduced.factors, states) - reduced.log_scale
        if states is not None and energy < best.energy:
            best, self._states = best._replace(assignment=reduced.assignment(states), energy=energy), states
        bound = min(best.energy, max(best.lower_bound, bound))
        gap = self._yardstick.gap(best.energy, bound) if bound < best.energy else 0.0
        optimal = gap <= self._options.rtol
        stop = Reason.CONVERGED if optimal else best.stop
        iterations = best.iterations + (self._options.maxiter != 0)
        self.best = Maximum(best.assignment, best.energy, bound, optimal, ibound, iterations, stop)
        details: dict[str, Any] = {"energy": best.energy, "lower_bound": bound, "ibound": ibound}
        self._watch.report(iterations, gap, Reason.OPTIMAL if optimal else None, **details)
        self._watch.monitor.end()
