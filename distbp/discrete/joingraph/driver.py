"""Runs the steps of a schedule on a session's blocks, and keeps the best answer."""

import logging
import math
from collections.abc import Iterable
from contextlib import ExitStack
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from distbp.discrete.gap import Minimum
from distbp.discrete.joingraph import subplans
from distbp.discrete.joingraph.exact.cases import CasesInput, sum_cases
from distbp.discrete.joingraph.exact.cutset import CutsetPlan
from distbp.discrete.joingraph.exact.splitting import cutset_labels
from distbp.discrete.joingraph.max_product import SearchSettings
from distbp.discrete.joingraph.passes import IterationSettings
from distbp.discrete.joingraph.plan import OPERATIONS_PER_SECOND
from distbp.discrete.joingraph.planner import USUAL_ITERATIONS, Planner
from distbp.discrete.joingraph.program import PropagationInput, keep_subplan, propagate_block
from distbp.discrete.joingraph.refinement.modes import contrary_messages
from distbp.discrete.joingraph.schedule import IboundSchedule, IboundStep
from distbp.discrete.joingraph.tables.layout import BACKWARD, FORWARD, QUERY
from distbp.discrete.model.factors import copy_spans
from distbp.discrete.model.simplify import Impossible, Reduced
from distbp.discrete.options import JoinGraphOptions
from distbp.errors import Interrupted, NotConvergedError
from distbp.results import Reason
from distbp.runtime.checkpoint import fingerprint
from distbp.runtime.coordinator import Criteria
from distbp.runtime.deadline import LimitReached
from distbp.runtime.options import MOST_BLOCKS
from distbp.runtime.run import Run
from distbp.runtime.session import Session
from partitioners._core.segments import pointers, select, spans

logger = logging.getLogger(__name__)

# Without `maxiter`, a run has stalled once its rate forecasts more iterations than fit in a minute, within
# these bounds. The grace gives damping its chance first.
_FEWEST_MORE, _MOST_MORE, _GRACE = 50, 2000, 40
# Beliefs that were cut off before this many iterations do not replace those of smaller clusters.
_TRUSTED_ITERATIONS = 3
# The operations of a block between two checks of its cases, without a time limit and with one.
_ROUND_WORK, _TIMED_ROUND_WORK = 1e9, 2e8
_CUT_OFF = Reason.TIME_LIMIT, Reason.INTERRUPTED, Reason.BUDGET


class ClusterBeliefs(NamedTuple):
    """The marginals of a step's queries, one after another. A model that is decided needs no step.

    Beliefs that were refined have `bounds` on log Z, how far they moved in the last refinement as their
    `change`, and perhaps another `method` than the step's.
    """

    reduced: Reduced
    probabilities: np.ndarray
    log_z: float
    reason: Reason = Reason.EXACT
    iterations: int = 1
    residual: float = 0.0
    step: IboundStep | None = None
    bounds: tuple[float, float] = (-math.inf, math.inf)
    change: float | None = None
    method: str | None = None

    def after(self, earlier: "ClusterBeliefs") -> "ClusterBeliefs":
        """Return these beliefs with their change since `earlier` ones, in whichever numbering."""
        now, then = (each.probabilities[np.argsort(each.reduced.states())] for each in (self, earlier))
        return self._replace(change=float(np.abs(now - then).max()))


class JoinGraphDriver:
    """Plans and runs one reduced model. Its session opens when it is first needed, and `exits` closes it."""

    def __init__(self, planner: Planner, options: JoinGraphOptions, run: Run, exits: ExitStack) -> None:
        self.schedule = IboundSchedule(planner, options, run)
        self.schedule.budget.require_tables()
        self._options, self._exits = options, exits
        self._session: Session | None = None

    @property
    def session(self) -> Session:
        """The session of the last step that was placed."""
        assert self._session is not None
        return self._session

    def beliefs(
        self, steps: Iterable[IboundStep] | None = None, best: ClusterBeliefs | None = None
    ) -> ClusterBeliefs:
        """Run the schedule of sum-product, or just these `steps`, and return what that makes of `best`."""
        schedule = self.schedule
        try:
            for count, step in enumerate(schedule.steps() if steps is None else steps):
                found = self.place(step).sum_product() if self._in_reach(step) else None
                if found is None:
                    continue
                if not (best and found.reason in _CUT_OFF and found.iterations < _TRUSTED_ITERATIONS):
                    best = found.after(best) if best else found
                if step.plan.exact or not (schedule.automatic or count) or self._over():
                    break
        except (Interrupted, LimitReached):
            if best is None:
                raise
        if best is None and self._options.method != "exact":
            best = self.place(schedule.smallest()).sum_product()
        return timely(best)

    def minimum(self, best: Minimum, steps: Iterable[IboundStep] | None = None) -> Minimum:
        """Run the schedule of max-product, or just these `steps`, and return what that makes of `best`."""
        run, found = self.schedule.budget.run, None
        try:
            for step in self.schedule.steps() if steps is None else steps:
                if self._in_reach(step):
                    found = self.place(step).max_product(found or best) or found
                if found and (found.reason in (Reason.OPTIMAL, Reason.TIME_LIMIT) or run.stopping):
                    break
        except (Interrupted, LimitReached):
            if found is None:
                raise
        if found is None and steps is None:
            found = self.place(self.schedule.smallest()).max_product(best)
        best = found or best
        return best if best.reason == Reason.OPTIMAL else best._replace(reason=run.spent() or best.reason)

    def place(self, step: IboundStep, keep: bool = False) -> "PlacedStep":
        """Cut a step's plan into blocks. If they `keep` it, it takes the place of any that they kept."""
        options, plan = self._options, step.plan
        if step.placement and not (self._session and self._session.placement == step.placement):
            self._session = self._exits.enter_context(Session(options, step.placement))
        if self._session is None:
            # Blocks change the iterations, and a schedule must give one answer on every machine.
            iterations = USUAL_ITERATIONS if options.maxiter is None else options.maxiter
            work = 0 if self.schedule.automatic else iterations * plan.cost.iteration
            seconds = min(work / OPERATIONS_PER_SECOND, self.schedule.budget.run.deadline.remaining)
            # A partition of the caller's numbers its blocks over all variables, observed ones too.
            nodes = plan.groups[-1] + 1 if isinstance(options.partitioner, str) else MOST_BLOCKS
            self._session = self._exits.enter_context(Session(options, options.placement(seconds, nodes)))
        logger.info(
            "%s with clusters of %d variables, %.3g bytes", step.method, plan.ibound, plan.cost.memory
        )
        placed = PlacedCases if isinstance(plan, CutsetPlan) else PlacedStep
        return placed(step, self.schedule, self._session, options, keep)

    def _in_reach(self, step: IboundStep) -> bool:
        budget = self.schedule.budget
        return not (step.may_abort and budget.timed and step.plan.cost.once > 4 * max(budget.left, 1e7))

    def _over(self) -> bool:
        return self.schedule.budget.run.stopping or self.schedule.budget.allowance < 0


def loop_criteria(options: JoinGraphOptions, work: float, maxiter: int | None, start: int) -> Criteria:
    """Return when sum-product stops, for iterations of so many operations."""
    return options.criteria(
        maxiter=maxiter,
        start=start,
        first_check=int(maxiter is None or start < maxiter),
        patience=min(max(60 * OPERATIONS_PER_SECOND / work, _FEWEST_MORE), _MOST_MORE),
        grace=_GRACE,
    )


def timely(beliefs: ClusterBeliefs | None) -> ClusterBeliefs:
    """Return the beliefs, or raise if an exact run gave up."""
    if beliefs is None:
        raise NotConvergedError(
            'exact inference cannot end within time_limit. Raise it, or use method="auto"'
        )
    return beliefs


class PlacedStep:
    """A step whose plan is cut into the blocks of a session. Each run of it is charged to the budget."""

    def __init__(
        self,
        step: IboundStep,
        schedule: IboundSchedule,
        session: Session,
        options: JoinGraphOptions,
        keep: bool,
    ) -> None:
        self.step = step
        self.reduced = schedule.planner.reduced
        self._schedule, self._session, self._options, self._kept = schedule, session, options, keep
        self._distribute()

    def _distribute(self) -> None:
        self._subplans = subplans.split(self.step.plan, self.reduced, self._session.blocks, self._options)
        self._readers = [self._factor_readers(subplan) for subplan in self._subplans]
        if self._kept:
            self._session.prepare(keep_subplan, self._subplans.__getitem__, self._schedule.budget.run)

    def sum_product(
        self, reduced: Reduced | None = None, shunned: np.ndarray | None = None
    ) -> ClusterBeliefs | None:
        """Propagate, with the tables of `reduced` if given. Returns None if that was given up.

        The messages on loops start out against any `shunned` marginals.
        """
        plan, reduced, budget = self.step.plan, reduced or self.reduced, self._schedule.budget
        outputs = self._run(
            reduced, None, budget.allowance if self._schedule.automatic else math.inf, shunned
        )
        budget.charge(sum(output.planned for output in outputs), sum(output.surcharge for output in outputs))
        # Those were its visits, and this is what making its tables took.
        budget.spent += plan.making
        log_z = sum(output.log_z for output in outputs)
        if math.isnan(log_z):
            return None
        count = plan.factors.factor_count
        ptr = pointers(
            plan.table_sizes[count : count + np.count_nonzero(plan.graph.kind == QUERY)].astype(int)
        )
        probabilities = np.empty(ptr[-1])
        factor_logs = np.zeros(count)
        for subplan, (factors, _), output in zip(self._subplans, self._readers, outputs, strict=True):
            queries = subplan.table_ids[subplan.graph.table[subplan.graph.kind == QUERY]] - count
            probabilities[spans(ptr[queries], ptr[queries + 1] - ptr[queries])] = output.probabilities
            factor_logs[factors] = output.factor_logs
        log_z += factor_logs.sum() + plan.log_scale + reduced.log_scale
        reason, iterations, residual = outputs[0].ending or (
            Reason.EXACT if plan.exact else Reason.TWO_PASSES,
            1,
            0.0,
        )
        return ClusterBeliefs(
            reduced, probabilities, float(log_z), self._reason(reason), iterations, residual, self.step
        )

    def max_product(self, best: Minimum) -> Minimum | None:
        """Improve on `best`. Returns None if the first pass was given up."""
        step, budget = self.step, self._schedule.budget
        search = SearchSettings(
            reduced=self.reduced,
            cost=step.plan.cost,
            ibound=step.ibound or 1,
            maxiter=1 if step.maxiter is None else step.maxiter,
            searches=step.searches,
            left=budget.left,
            allowance=budget.allowance,
            memory=budget.memory,
            seed=self._options.seed,
            best=best,
        )
        log_z, best, planned, surcharge = self._run(self.reduced, search, math.inf)[0]
        budget.charge(step.plan.cost.once + planned, surcharge)
        # Below the caller's own i-bound, larger clusters would go further.
        if best.reason == Reason.STALLED and step.ibound != self._options.ibound:
            best = best._replace(reason=Reason.BUDGET)
        return None if math.isnan(log_z) else best._replace(reason=self._reason(best.reason))

    def _reason(self, reason: Reason) -> Reason:
        """Blame the budget for a limit on iterations that is not the caller's."""
        return (
            Reason.BUDGET
            if reason == Reason.MAXITER and self.step.maxiter != self._options.maxiter
            else reason
        )

    def _run(
        self,
        reduced: Reduced,
        search: SearchSettings | None,
        allowance: float,
        shunned: np.ndarray | None = None,
    ) -> list[Any]:
        run, plan = self._schedule.budget.run, self.step.plan

        def inputs(k: int) -> PropagationInput:
            starts, tables, (factors, ends) = plan.factors.table_ptr, reduced.factors.values, self._readers[k]
            if len(self._subplans) > 1:
                starts, tables = select(starts, tables, factors)
            resumed = (
                search.resumed(run.saved, self._name in run.saved.arrays) if search and run.saved else search
            )
            return PropagationInput(
                subplan=None if self._kept else self._subplans[k],
                ends=ends,
                starts=starts,
                tables=tables,
                iterations=self._iterations(k, resumed, shunned) if search or len(plan.loop) else None,
                search=resumed,
                may_abort=self.step.may_abort,
                allowance=allowance,
                # Without a callback, only a signal asks for a stop, and then nobody waits long.
                abortable=self._options.callback is None,
            )

        outputs = self._session.run(propagate_block, inputs, run)
        if any(output.log_z == -math.inf for output in outputs):
            raise Impossible
        return outputs

    def _factor_readers(self, subplan: subplans.Subplan) -> tuple[np.ndarray, np.ndarray]:
        """Return the factors that a block needs, and for each an edge end that reads it."""
        reader = np.empty(len(subplan.table_ids), np.int64)
        reader[subplan.graph.table] = np.arange(len(subplan.graph.table))
        count = np.searchsorted(subplan.table_ids, self.step.plan.factors.factor_count)
        return subplan.table_ids[:count], reader[:count]

    @cached_property
    def _name(self) -> str:
        """What snapshots of this cluster graph are filed under, so that no other takes them for its own."""
        return f"places {fingerprint(self.reduced.variables, self.step.plan.graph.cluster_variables)[:16]}"

    def _iterations(
        self, k: int, search: SearchSettings | None, shunned: np.ndarray | None
    ) -> IterationSettings:
        plan, subplan, options, maxiter = self.step.plan, self._subplans[k], self._options, self.step.maxiter
        name = self._name if options.checkpoint or self._session.placement.workers else ""
        snapshot, saved, start = self._schedule.budget.run.saved, None, 0
        ids = subplan.end_ids[subplan.graph.kind & (FORWARD | BACKWARD) > 0]
        if shunned is not None:
            saved = contrary_messages(plan, ids, shunned)
        elif snapshot and name in snapshot.arrays:
            counts = plan.table_sizes[plan.graph.table[ids]].astype(np.int64) + 1
            saved = np.empty(counts.sum())
            start = snapshot.iteration
            copy_spans(snapshot.arrays["values"], snapshot.arrays[name][ids], saved, pointers(counts), counts)
        if search:
            # Its iterations are numbered through all the steps, and it keeps its own limit for each.
            criteria = options.criteria(maxiter=None, start=search.best.iterations)
        else:
            criteria = loop_criteria(options, plan.cost.iteration, maxiter, start)
        return IterationSettings(criteria, options.sweep, options.damping, plan.ibound, name, saved)


class PlacedCases(PlacedStep):
    """An exact step under conditioning, whose blocks take turns at the cases."""

    def _distribute(self) -> None:
        """Leave the plan whole, as every block runs all of it."""

    def sum_product(
        self, reduced: Reduced | None = None, shunned: np.ndarray | None = None
    ) -> ClusterBeliefs | None:
        plan, budget, given = self.step.plan, self._schedule.budget, reduced or self.reduced
        assert isinstance(plan, CutsetPlan)
        run, labels = budget.run, cutset_labels(given.variables, plan)
        reduced, automatic = given.renumbered(plan.order), self._schedule.automatic

        def inputs(k: int) -> CasesInput:
            saved = run.saved
            if saved and not all(np.array_equal(saved.arrays.get(name, -1), labels[name]) for name in labels):
                saved = None
            return CasesInput(
                plan=plan,
                factors=reduced.factors,
                turns=max(1, int((_TIMED_ROUND_WORK if budget.timed else _ROUND_WORK) / plan.case_work)),
                done=saved.iteration if saved else 0,
                sums=saved.arrays["sums"] if saved and not k else None,
                labels=labels,
                # With a checkpoint, no finished case is in vain.
                may_abort=automatic or self._options.checkpoint is None,
                allowance=budget.allowance if automatic else math.inf,
            )

        output = self._session.run(sum_cases, inputs, run)[0]
        budget.charge(output.planned, output.surcharge)
        if output.log_z == -math.inf:
            raise Impossible
        if math.isnan(output.log_z):
            if run.stopping:
                raise LimitReached("the run was stopped before there was an answer")
            return None
        return ClusterBeliefs(reduced, output.probabilities, output.log_z + reduced.log_scale, step=self.step)
