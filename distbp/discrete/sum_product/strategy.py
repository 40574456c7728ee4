"""Which plans a call runs: the one that its method names, or under "auto" the best that the budget allows."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple

from distbp.discrete.planning.budget import ITERATIONS, Budget, at_most, ladder
from distbp.discrete.planning.plan import OPERATIONS_PER_SECOND, Plan
from distbp.discrete.planning.planner import USUAL_ITERATIONS, Planner
from distbp.discrete.sum_product.options import DEFAULT_IBOUND, MarginalOptions
from distbp.discrete.sum_product.propagation import Answer, Propagation
from distbp.errors import InputError, Interrupted, NotConvergedError
from distbp.resources import format_bytes
from distbp.results import Reason
from distbp.runtime.deadline import LimitReached
from distbp.runtime.options import MOST_BLOCKS
from distbp.runtime.run import Run
from distbp.runtime.session import Session

logger = logging.getLogger(__name__)

# An answer cut off before this many iterations does not replace that of smaller clusters.
_TRUSTED_ITERATIONS = 3


class Choice(NamedTuple):
    """A plan, its name, and its limit on iterations. With `punctual` it may give up for lack of time."""

    method: str
    ibound: int | None
    plan: Plan
    maxiter: int | None
    punctual: bool = True


class Strategy:
    """Chooses plans and runs them on one session, which `exits` closes."""

    def __init__(self, planner: Planner, options: MarginalOptions, run: Run, exits: ExitStack) -> None:
        self.planner, self._options, self._watch, self._exits = planner, options, run, exits
        self._budget = Budget(run, planner.held)
        self._budget.check_tables(planner.reduced.factors.values)
        self._session: Session | None = None
        self._named: Choice | None = None

    def best(self) -> tuple[Choice, Answer]:
        """Run what the method calls for, and return the best answer."""
        best: tuple[Choice, Answer] | None = None
        try:
            for choice in self._anytime() if self._options.method == "auto" else self._as_named():
                answer = self._run(choice)
                if answer is None:
                    continue
                cut_off = answer.ending.stop in (Reason.TIME_LIMIT, Reason.INTERRUPTED) or self._overspent(
                    answer
                )
                if not (best and cut_off and answer.ending.iterations < _TRUSTED_ITERATIONS):
                    best = choice, answer
                if answer.exact or self._watch.stopping or choice is self._named or self._budget.overdrawn:
                    break
        except (Interrupted, LimitReached):
            if best is None:
                raise
        return best or self._last_resort()

    def single(self) -> Choice:
        """Return the one plan to keep for many calls: under "auto", the top of the ladder."""
        if self._options.method != "auto":
            return self.named()
        choice = self._exact_within_budget()
        if choice is None:
            for choice in self._rungs(reorder=True):  # noqa: B007
                pass
        return choice or self._smallest()

    def compile(self, choice: Choice) -> Propagation:
        options, plan = self._options, choice.plan
        if self._session is None:
            # Only iterations gain from more cores, and "auto" must give one answer on every machine.
            iterations = USUAL_ITERATIONS if options.maxiter is None else options.maxiter
            iterations *= options.method != "auto"
            seconds = min(
                iterations * plan.cost.iteration / OPERATIONS_PER_SECOND, self._watch.deadline.remaining
            )
            # A partition of the caller's numbers its blocks over all variables, observed ones too.
            nodes = len(plan.visit_work) if isinstance(options.partitioner, str) else MOST_BLOCKS
            self._session = self._exits.enter_context(Session(options, options.placement(seconds, nodes)))
        logger.info(
            "%s with clusters of %d variables, %.3g bytes", choice.method, plan.ibound, plan.cost.memory
        )
        return Propagation(self.planner.reduced, plan, self._session, options, self._watch)

    def named(self) -> Choice:
        """Return the plan of a method other than "auto", or refuse it if it does not fit in memory."""
        options, planner, budget = self._options, self.planner, self._budget
        ibound: int | None = None
        if options.method == "exact":
            order = planner.order_for_exact(budget.total, self._watch.deadline, needed=True)
            plan, ibound = planner.exact(), order.width + 1
        elif options.method == "bp":
            plan = planner.bp()
        else:
            # Whatever `maxiter` is: a short run is then the start of a long one, on the same graph.
            ibound = options.ibound or DEFAULT_IBOUND
            planner.order_for_bound(
                ibound, USUAL_ITERATIONS if options.method == "ijgp" else 1, self._watch.deadline
            )
            if options.method == "ijgp":
                plan = planner.ijgp(ibound, options.construction)
            else:
                plan = planner.mini_clustering(ibound, budget.driver_memory)
        if plan is None or not budget.fits(plan):
            raise self._too_large(plan, ibound)
        return Choice(options.method, ibound, plan, options.maxiter)

    def _too_large(self, plan: Plan | None, ibound: int | None) -> InputError:
        size, allowed = self._budget.tightest(plan) if plan else (0.0, self._budget.driver_memory)
        method, limit = self._options.method, f"the limit of {format_bytes(allowed)}"
        need = f"about {format_bytes(size)}, over" if plan else "more memory than"
        if method in ("auto", "bp"):
            return InputError(f"even iterative BP needs {need} {limit}. Raise memory_limit")
        clusters = f"clusters of {'at least ' * (plan is None and method == 'exact')}{ibound} variables"
        remedy = 'method="auto"' if method == "exact" else 'a lower ibound or method="auto"'
        return InputError(f"{method} inference with {clusters} needs {need} {limit}. Use {remedy}")

    def _run(self, choice: Choice) -> Answer | None:
        if choice.punctual and choice.plan.cost.once > 4 * max(self._budget.left, 1e7) and self._budget.timed:
            return None
        plan, budget = (
            choice.plan,
            self._budget if self._options.method == "auto" or self._budget.timed else None,
        )
        answer = self.compile(choice).run(
            self._watch, choice.maxiter, punctual=choice.punctual, budget=budget
        )
        # The run has charged its visits, and this is what making its tables took.
        self._budget.spent += (
            plan.cost.once - plan.visit_work[plan.inward].sum() - plan.visit_work[plan.outward].sum()
        )
        return answer

    def _overspent(self, answer: Answer) -> bool:
        return answer.ending.stop == Reason.MAXITER and answer.ending.iterations != self._options.maxiter

    def _as_named(self) -> Iterator[Choice]:
        self._named = self.named()
        yield self._named
        # That could not end in time, and smaller clusters are the only way to an answer.
        if self._options.method in ("ijgp", "mini-clustering"):
            yield from self._rungs(reorder=False)

    def _anytime(self) -> Iterator[Choice]:
        exact = self._exact_within_budget()
        if exact:
            # A long exact run is preceded by a quick answer, in case time or patience runs out.
            once = exact.plan.cost.once
            if once > min(2 * OPERATIONS_PER_SECOND, 0.2 * self._budget.left):
                first = next(self._rungs(reorder=False), None)
                if first and first.plan.cost.work(ITERATIONS) < 0.1 * once:
                    yield first._replace(maxiter=at_most(ITERATIONS, first.maxiter))
            yield exact
        saved = self._watch.saved
        resumed = saved.arrays["ibound"][0] if saved else 0
        yield from (rung for rung in self._rungs(reorder=True) if rung.plan.ibound >= resumed)

    def _exact_within_budget(self) -> Choice | None:
        planner, budget, ibound = self.planner, self._budget, self._options.ibound
        if ibound:
            planner.order_for_bound(ibound, ITERATIONS, self._watch.deadline, budget.total)
        else:
            planner.order_for_exact(budget.total, self._watch.deadline)
        budget.spent += planner.spent
        order = planner.elimination
        assert order is not None
        # A run too short to matter is never given up for a worse one that takes as long.
        work = max(budget.left, 0.02 * OPERATIONS_PER_SECOND)
        plan = planner.exact() if order.entries <= work and order.width < (ibound or 64) else None
        if plan and budget.fits(plan) and plan.cost.once <= work:
            return Choice("exact", order.width + 1, plan, None)
        return None

    def _rungs(self, reorder: bool) -> Iterator[Choice]:
        options, budget, order = self._options, self._budget, self.planner.elimination
        assert order is not None
        if reorder and not options.ibound:
            budget.spent -= self.planner.spent
            order = self.planner.order_for_ladder(budget.left, self._watch.deadline)
            budget.spent += self.planner.spent
        most = min(
            options.ibound or (64 if options.method == "auto" else DEFAULT_IBOUND),
            max(1, order.width) if order.complete else 64,
        )
        # A run without iterations gains nothing from larger clusters, so it gets those of a usual one.
        wanted = ITERATIONS if options.maxiter == 0 else at_most(ITERATIONS, options.maxiter)
        states = self.planner.reduced.factors.cardinalities
        for count, (ibound, plan, last) in enumerate(ladder(self.planner.ijgp, budget, states, most, wanted)):
            limits = [] if options.maxiter is None else [options.maxiter]
            if not last:
                limits.append(3 * ITERATIONS)
            elif not budget.timed and budget.iterations_for(plan) < max(limits, default=1000):
                limits.append(max(budget.iterations_for(plan), 1))
            yield Choice("ijgp", ibound, plan, min(limits, default=None), punctual=count > 0)

    def _smallest(self) -> Choice:
        plan = self.planner.bp()
        if not self._budget.fits(plan):
            raise self._too_large(plan, None)
        maxiter = self._options.maxiter
        if not self._budget.timed and maxiter is None:
            maxiter = max(self._budget.iterations_for(plan), 1)
        return Choice("bp", None, plan, maxiter, punctual=False)

    def _last_resort(self) -> tuple[Choice, Answer]:
        if self._options.method == "exact":
            raise NotConvergedError(
                'exact inference cannot end within time_limit. Raise it, or use method="auto"'
            )
        choice = self._smallest()
        answer = self._run(choice)
        assert answer is not None
        return choice, answer
