"""What the join-graph engine can say about a marginal MAP: sums given some states, optima and bounds.

The bound is that of mini-buckets with the summed variables first (Dechter and Rish, 2003).
"""

import math
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from distbp.discrete.joingraph.decode import Decoder
from distbp.discrete.joingraph.driver import JoinGraphDriver
from distbp.discrete.joingraph.plan import OPERATIONS_PER_SECOND, PropagationPlan, plan_maximum
from distbp.discrete.joingraph.planner import Planner
from distbp.discrete.joingraph.question import Question
from distbp.discrete.joingraph.tables.layout import SHIFT, SUM, TOTAL, UP
from distbp.discrete.joingraph.tables.messages import MessageStore
from distbp.discrete.model.evidence import Evidence
from distbp.discrete.model.factors import primal_graph
from distbp.discrete.model.network import Model
from distbp.discrete.model.simplify import Impossible, Reduced, reduce_model
from distbp.discrete.options import MarginalOptions
from distbp.results import Reason
from distbp.runtime.deadline import LimitReached
from distbp.runtime.run import Run
from partitioners.ordering.order_search import OrderSearch

# In seconds of operations: the interpreter's share of a sum or of an order, and ordering a variable.
_CALL, _ORDERING = 0.005, 2e-5
_WIDEST = 40
_BACKTRACKS = 10_000


class Scored(NamedTuple):
    """States of the query and the evidence, with -1 for the others, and minus the log of their sum."""

    states: np.ndarray
    energy: float
    estimated: bool = False


class Ordered(NamedTuple):
    """A model numbered with its summed variables first, and the entries of eliminating it in that order."""

    reduced: Reduced
    entries: float


class MarginalProblem:
    """The variables that are `asked` are maximised over. Its work, in seconds, adds up in `spent`."""

    def __init__(
        self, model: Model, evidence: Evidence, asked: np.ndarray, options: MarginalOptions, memory: float
    ) -> None:
        self.model = model
        self.evidence = evidence
        self.asked = asked
        self.options = options
        self._memory = memory
        self.spent = 0.0

    def given(self, states: np.ndarray) -> Reduced:
        """Return the model with these states observed. Raises `Impossible` if that shows at once."""
        return reduce_model(self.model, replace(self.evidence, observed=states))

    def projected(self, assignment: np.ndarray) -> np.ndarray:
        """Return the query's part of an assignment, with the evidence."""
        observed = self.evidence.observed
        return np.where(self.asked & (observed < 0), assignment, observed)

    def sum(self, states: np.ndarray, seconds: float, remaining: float) -> tuple[Scored, np.ndarray]:
        """Sum out all variables without a state, and also return all the marginals.

        That takes about `seconds` of operations. It raises `LimitReached` after `remaining` on the clock.
        """
        question = Question(self.model, replace(self.evidence, observed=states), None)
        reduced = question.reduced
        self.spent += _CALL
        if not len(reduced.variables):
            return Scored(states, -reduced.log_scale), reduced.allowed.astype(float)
        run = self.side_run(remaining)
        with ExitStack() as exits:
            driver = JoinGraphDriver(Planner(self.model, reduced, self.options), self.options, run, exits)
            driver.schedule.budget.total = seconds * OPERATIONS_PER_SECOND
            beliefs = driver.beliefs()
            self.spent += driver.schedule.budget.spent / OPERATIONS_PER_SECOND
        if beliefs.reason == Reason.TIME_LIMIT:
            raise LimitReached("time_limit was reached before there was an answer; raise it")
        return Scored(states, -beliefs.log_z, beliefs.reason != Reason.EXACT), question.marginals(beliefs)

    def side_run(self, remaining: float) -> Run:
        """Return a run that counts operations, but ends after the `remaining` seconds."""
        run = Run(self.options)
        run.deadline.limit = remaining
        return run

    def ordered(self, reduced: Reduced) -> Ordered:
        factors = reduced.factors
        asked, sizes = self.asked[reduced.variables], factors.cardinalities
        count = len(asked)
        if not count:
            return Ordered(reduced, 0.0)
        indptr, indices = primal_graph(count, factors.scope_ptr, factors.scopes)
        graph = sp.csr_array((np.ones(len(indices)), indices, indptr), (count, count))
        summed = np.flatnonzero(~asked)
        inner = graph[summed][:, summed]
        # Summing out a connected part joins all the variables of the query around it.
        parts, part = connected_components(inner, directed=False)
        members = sp.csr_array((np.ones(len(summed)), (part, summed)), (parts, count))
        around = sp.csr_array((members @ graph).multiply(asked))
        around.eliminate_zeros()
        joined = graph if np.diff(around.indptr).max(initial=0) > _WIDEST else graph + around.T @ around
        order = _min_fill(joined, sizes)
        follower = OrderSearch(indptr, indices, sizes, _WIDEST)
        firsts = order[~asked[order]], summed[_min_fill(inner, sizes[summed])]
        found = [follower.follow(np.concatenate([first, order[asked[order]]])) for first in firsts]
        entries = [each.entries if each.complete else math.inf for each in found]
        self.spent += _CALL + _ORDERING * count
        return Ordered(reduced.renumbered(found[int(np.argmin(entries))].order), min(entries))

    def exactly(self, ordered: Ordered, seconds: float) -> Scored | None:
        """Return the optimum, unless it would take more than `seconds` of operations."""
        reduced, entries = ordered
        if not len(reduced.variables):
            return Scored(self.projected(reduced.assignment(reduced.variables)), -reduced.log_scale)
        if entries > seconds * OPERATIONS_PER_SECOND:
            return None
        plan = self._plan(reduced, len(reduced.variables), seconds)
        if not (plan and plan.exact):
            return None
        energy, states = self._eliminate(reduced, plan)
        assert states is not None
        return Scored(states, energy)

    def bound(self, reduced: Reduced, seconds: float) -> tuple[float, np.ndarray | None]:
        """Return a lower bound on the energy of an ordered model, and any states that it decodes to."""
        plan = None
        for ibound in range(2, min(_WIDEST, (self.options.ibound or _WIDEST) + 2), 2):
            if not (larger := self._plan(reduced, ibound, seconds)):
                break
            plan = larger
        return self._eliminate(reduced, plan) if plan else (-math.inf, None)

    def _plan(self, reduced: Reduced, ibound: int, seconds: float) -> PropagationPlan | None:
        plan = plan_maximum(reduced.factors, min(ibound, self.options.ibound or ibound))
        fits = plan.cost.memory <= self._memory and plan.cost.once <= seconds * OPERATIONS_PER_SECOND
        return plan if fits else None

    def _eliminate(self, reduced: Reduced, plan: PropagationPlan) -> tuple[float, np.ndarray | None]:
        factors, graph = plan.factors, plan.graph
        messages = MessageStore(graph)
        # Of the mini-buckets of a summed variable, one sums and the rest maximise.
        variables, first = np.unique(plan.groups, return_index=True)
        messages.layout.clusters["operator"][first[~self.asked[reduced.variables[variables]]]] = SUM
        log_z = messages.load(np.arange(factors.factor_count), factors.table_ptr, factors.values).sum()
        if not plan.exact:
            # That makes each shift uniform, where it should be 1.
            messages.reset(SHIFT | UP)
            log_z += np.log(plan.table_sizes[graph.table[graph.kind == SHIFT]]).sum()
        if log_z > -math.inf:
            log_z += messages.eliminate(UP | TOTAL, plan.inward)
        if log_z == -math.inf:
            raise Impossible
        self.spent += plan.cost.once / OPERATIONS_PER_SECOND
        states = Decoder(graph, messages).decode(_BACKTRACKS).states
        found = None if states is None else self.projected(reduced.assignment(states))
        return float(-log_z - reduced.log_scale), found


def _min_fill(graph: sp.csr_array, sizes: np.ndarray) -> np.ndarray:
    if not len(sizes):
        return np.empty(0, np.int64)
    graph = sp.csr_array(graph - sp.diags_array(graph.diagonal()))
    return OrderSearch(graph.indptr, graph.indices, sizes, _WIDEST).attempt("min-fill").order
