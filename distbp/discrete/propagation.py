"""The marginals of a model of dense tables, from the join-graph engine."""

import math
from contextlib import ExitStack
from typing import Any

import numpy as np

from distbp.discrete.joingraph.anytime import best_beliefs
from distbp.discrete.joingraph.budget import MEMORY_SHARE
from distbp.discrete.joingraph.driver import ClusterBeliefs, JoinGraphDriver, timely
from distbp.discrete.joingraph.planner import Planner
from distbp.discrete.joingraph.question import Question
from distbp.discrete.joingraph.refinement.elementary import elementary_bounds, widened
from distbp.discrete.joingraph.search import find_witness
from distbp.discrete.model.evidence import Evidence
from distbp.discrete.model.network import Model
from distbp.discrete.model.simplify import Reduced
from distbp.discrete.options import MarginalOptions
from distbp.discrete.results import Marginals
from distbp.errors import Interrupted
from distbp.results import Reason
from distbp.runtime.checkpoint import fingerprint
from distbp.runtime.deadline import LimitReached
from distbp.runtime.run import Run

_ESTIMATES = {"mini-clustering": "mini-bucket estimate", "sampling": "sampling estimate"}
# The operations of exact inference for each entry of its clusters.
_ENTRY_WORK = 4


class Propagation:
    """One call's question to the engine. `exits` closes its session."""

    def __init__(
        self,
        model: Model,
        evidence: Evidence,
        joint: Any,
        options: MarginalOptions,
        run: Run,
        exits: ExitStack,
    ) -> None:
        require_written(model, run)
        _resume(run, model, options, joint, evidence)
        self._model, self._options, self._run = model, options, run
        self._question = Question(model, evidence, joint)
        self._driver = _driver(model, self._question, options, run, exits)

    def marginals(self) -> Marginals:
        """Return the best that the method and the budget allow."""
        beliefs = best_beliefs(self._driver) if self._driver else _decided(self._question.reduced)
        return _marginals(self._model, self._question, beliefs, self._options, self._run)

    def first_entries(self) -> float:
        """Return the entries of exact inference along the first order that is tried."""
        if self._driver is None:
            return 0.0
        order = self._driver.schedule.planner.first_order()
        return order.entries if order.complete else math.inf

    def exact(self, entries: float) -> tuple[np.ndarray, float] | None:
        """Return all marginals and log Z, if that takes at most so many entries."""
        beliefs: ClusterBeliefs | None = _decided(self._question.reduced)
        if self._driver:
            step = self._driver.schedule.exact(entries)
            beliefs = self._driver.place(step).sum_product() if step else None
        return (self._question.marginals(beliefs), beliefs.log_z) if beliefs else None

    @property
    def entries_spent(self) -> float:
        """The work so far, searching included, in entries."""
        return self._driver.schedule.budget.spent / _ENTRY_WORK if self._driver else 0.0


class KeptPropagation:
    """One join-graph that stays on its blocks. Later evidence only changes its tables."""

    def __init__(
        self,
        model: Model,
        evidence: Evidence,
        joint: Any,
        options: MarginalOptions,
        run: Run,
        exits: ExitStack,
    ) -> None:
        self._model, self._evidence, self._joint, self._options = model, evidence, joint, options
        require_written(model, run)
        self._question = Question(model, evidence, joint, open_to_evidence=True)
        self._driver = _driver(model, self._question, options, run, exits)
        if self._driver:
            self._keep(self._driver, exact=True)

    def marginals(self, evidence: Evidence, run: Run) -> Marginals:
        """Return the marginals under this further evidence."""
        question = self._question
        _resume(run, self._model, self._options, self._joint, self._evidence, evidence)
        if self._driver:
            beliefs = self._propagate(self._driver, evidence, run)
        else:
            beliefs = _decided(question.under(evidence, question.reduced))
        return _marginals(self._model, question, beliefs, self._options, run)

    def _keep(self, driver: JoinGraphDriver, exact: bool) -> None:
        step = driver.schedule.single(exact)
        self._placed = driver.place(step._replace(may_abort=step.plan.exact), keep=True)

    def _propagate(self, driver: JoinGraphDriver, evidence: Evidence, run: Run) -> ClusterBeliefs:
        budget = driver.schedule.budget
        budget.run = run
        budget.spent = 0.0
        beliefs = self._placed.sum_product(self._question.under(evidence, self._placed.reduced))
        if beliefs is None and driver.schedule.automatic and not budget.timed:
            # Logarithms put the exact plan over the budget, which now knows how slow they are.
            self._keep(driver, exact=False)
            beliefs = self._placed.sum_product(self._question.under(evidence, self._placed.reduced))
        return timely(beliefs)


def require_written(model: Model, run: Run) -> None:
    """Refuse a model whose shared tables do not fit once they are written out and simplified."""
    if model.compact:
        run.require_memory(2 * 8 * model.written_entries, "writing out the shared tables", driver=True)


def _resume(run: Run, model: Model, options: MarginalOptions, joint: Any, *evidence: Evidence) -> None:
    given = (part for each in evidence for part in each.arrays)
    graph = options.method, options.ibound, options.construction, options.seed, options.order, joint
    run.resume(lambda: fingerprint(*model.arrays, *given, *graph))


def _driver(
    model: Model, question: Question, options: MarginalOptions, run: Run, exits: ExitStack
) -> JoinGraphDriver | None:
    if not len(question.reduced.variables):
        return None
    planner = Planner(model, question.reduced, options, run.deadline, question.joints)
    return JoinGraphDriver(planner, options, run, exits)


def _decided(reduced: Reduced) -> ClusterBeliefs:
    return ClusterBeliefs(reduced, np.empty(0), reduced.log_scale)


def _possible(beliefs: ClusterBeliefs, run: Run) -> bool | None:
    factors, step = beliefs.reduced.factors, beliefs.step
    if step is None or step.plan.exact or beliefs.bounds[0] > -math.inf or factors.values.all():
        return True
    in_use = step.plan.own_bytes if run.account.placement.workers else step.plan.cost.memory
    spare = run.memory(driver=True, share=MEMORY_SHARE) - in_use
    try:
        return None if run.stopping else find_witness(factors, run.deadline, spare)
    except (Interrupted, LimitReached):
        return None


def _bounds(beliefs: ClusterBeliefs, possible: bool) -> tuple[float, float]:
    factors, scale = beliefs.reduced.factors, beliefs.reduced.log_scale
    lower, upper = elementary_bounds(factors, beliefs.probabilities, possible)
    lower, upper = max(lower + scale, beliefs.bounds[0]), min(upper + scale, beliefs.bounds[1])
    return widened(lower, upper, factors.factor_count)


def _marginals(
    model: Model, question: Question, beliefs: ClusterBeliefs, options: MarginalOptions, run: Run
) -> Marginals:
    step = beliefs.step
    exact = beliefs.reason == Reason.EXACT
    method = step.method if step else "exact" if options.method == "auto" else options.method
    method = beliefs.method or method
    if not (step and len(step.plan.loop)):
        run.report(beliefs.iterations, beliefs.residual, beliefs.reason)
    possible = _possible(beliefs, run)
    lower, upper = (beliefs.log_z,) * 2 if exact else _bounds(beliefs, bool(possible))
    return run.result(
        Marginals,
        beliefs.reason,
        method=method,
        iterations=beliefs.iterations,
        probabilities=question.marginals(beliefs),
        exact=exact,
        ibound=step.ibound if step else options.ibound,
        residual=beliefs.residual,
        log_z=min(max(beliefs.log_z, lower), upper) if options.method == "auto" else beliefs.log_z,
        log_z_kind="exact" if exact else _ESTIMATES.get(method, "Bethe estimate"),
        log_z_bounds=(lower, upper),
        marginal_change=0.0 if exact else beliefs.change,
        evidence_possible=True if lower > -math.inf else possible,
        _model=model,
        _joints=question.joint_tables(beliefs),
    )
