"""Marginal MAP: the most probable states of some variables, with all the others summed out.

It is exact if eliminating the others first fits. Otherwise mini-buckets in that order bound it (Dechter and
Rish, 2003), and a local search (Park and Darwiche, 2004) frees some of the query at a time: to solve it
exactly if that is cheap, and else to fix its most certain variables in turns.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from distbp.discrete.gap import Minimum, Yardstick
from distbp.discrete.joingraph.budget import MEMORY_SHARE, SECONDS
from distbp.discrete.joingraph.decode import Decoder
from distbp.discrete.joingraph.driver import JoinGraphDriver
from distbp.discrete.joingraph.plan import OPERATIONS_PER_SECOND, PropagationPlan, plan_maximum
from distbp.discrete.joingraph.planner import Planner
from distbp.discrete.joingraph.question import Question
from distbp.discrete.joingraph.tables.layout import SHIFT, SUM, TOTAL, UP
from distbp.discrete.joingraph.tables.messages import MessageStore
from distbp.discrete.labelling import costs_of, in_process
from distbp.discrete.model.evidence import Evidence, resolve_evidence
from distbp.discrete.model.factors import primal_graph
from distbp.discrete.model.network import Model
from distbp.discrete.model.simplify import Impossible, Reduced, reduce_model
from distbp.discrete.options import MapOptions, MarginalOptions
from distbp.discrete.search import driver as search
from distbp.discrete.search import walk
from distbp.discrete.search.costs import Network
from distbp.errors import InputError, Interrupted
from distbp.results import Reason
from distbp.runtime.deadline import LimitReached
from distbp.runtime.run import Run
from partitioners._core.breadth_first import ball
from partitioners._core.segments import pointers, unsigned
from partitioners.ordering.order_search import OrderSearch

# In seconds of operations: a sum during the search, an exact neighbourhood, the interpreter's share of
# either, and a stretch of the walk that proposes candidates.
_SUM, _NEIGHBOURHOOD, _CALL, _STRETCH = 0.1, 0.01, 0.005, 0.04
# The bound and the last sum each get this share of the time.
_SHARE = 0.1
_WIDEST, _BACKTRACKS, _TIE = 40, 10_000, 1e-9


class MarginalMap:
    """One call's search. An assignment here has -1 for the variables that are summed."""

    def __init__(
        self, model: Model, evidence: Evidence, query: np.ndarray, options: MapOptions, run: Run
    ) -> None:
        self._model = model
        self._evidence = evidence
        self._options = options
        self._run = run
        self._random = np.random.default_rng(options.seed)
        self._asked = np.isin(np.arange(model.n_variables), query)
        self._best = Minimum(evidence.observed, math.inf, -math.inf, Reason.BUDGET, "search", estimated=True)
        self._spent = 0.0
        self._size = 4.0

    def minimum(self, start: np.ndarray | None) -> Minimum:
        """Return the best states found, with infinite energy if none is possible."""
        try:
            reduced = reduce_model(self._model, self._evidence)
            self._run.require_memory(4 * self._model.values.nbytes, "marginal MAP on this model", driver=True)
            self._yardstick = Yardstick.of(reduced.factors)
            try:
                self._solve(reduced, start)
            except (Interrupted, LimitReached):
                if self._best.energy == math.inf:
                    raise
        except Impossible:
            return self._best._replace(lower_bound=math.inf, reason=Reason.INFEASIBLE)
        self._report(reason := Reason.OPTIMAL if self._proved else self._limit() or Reason.BUDGET)
        return self._best._replace(reason=reason)

    def _solve(self, reduced: Reduced, start: np.ndarray | None) -> None:
        options, deadline = self._options, self._run.deadline
        timed = options.time_limit is not None
        seconds = deadline.remaining if timed else 2 * search.WALK_SECONDS
        ordered = self._ordered(reduced)
        plan = self._exact_plan(ordered, max(seconds / 2, _SUM) if timed else SECONDS)
        if plan or not len(reduced.variables):
            energy, states = self._eliminate(ordered[0], plan)
            assert states is not None
            self._best = Minimum(states, energy, energy, Reason.OPTIMAL, "exact", 1)
            return
        if start is not None:
            self._offer(self._projected(start))
        candidates = self._candidates(reduced)
        if (first := next(candidates, None)) is None:
            return
        self._offer(first)
        self._bound(ordered[0], _SHARE * seconds)
        moves = self._moves(reduced, candidates)
        while not (self._proved or self._limit()):
            last = _SHARE * seconds * self._best.estimated
            if (deadline.remaining if timed else seconds - self._spent) <= 1.5 * last:
                break
            next(moves)
        if self._best.estimated and not self._run.spent():
            energy, estimated, _ = self._sum(self._best.assignment, _SHARE * seconds, alone=False)
            self._best = self._best._replace(energy=max(energy, self._best.lower_bound), estimated=estimated)

    @property
    def _gap(self) -> float:
        best = self._best
        return self._yardstick.gap(best.energy, best.lower_bound) if best.energy < math.inf else math.inf

    @property
    def _proved(self) -> bool:
        return not self._best.estimated and self._gap <= self._options.rtol

    def _limit(self) -> Reason | None:
        return self._run.spent(self._best.iterations)

    def _report(self, reason: Reason | None = None) -> None:
        best = self._best
        self._run.report(best.iterations, self._gap, reason, energy=best.energy, lower_bound=best.lower_bound)

    def _given(self, states: np.ndarray) -> Evidence:
        return replace(self._evidence, observed=states)

    def _projected(self, assignment: np.ndarray) -> np.ndarray:
        observed = self._evidence.observed
        return np.where(self._asked & (observed < 0), assignment, observed)

    def _ordered(self, reduced: Reduced) -> tuple[Reduced, float]:
        """Number the summed variables first. Also return the entries of eliminating in that order."""
        factors, asked = reduced.factors, self._asked[reduced.variables]
        count, sizes = len(asked), factors.cardinalities
        if not count:
            return reduced, 0.0
        indptr, indices = primal_graph(count, factors.scope_ptr, factors.scopes)
        graph = csr_array((np.ones(len(indices)), indices, indptr), (count, count))
        summed, kept = np.flatnonzero(~asked), np.flatnonzero(asked)
        # Summing out a connected part joins all the variables of the query around it.
        parts, part = connected_components(graph[summed][:, summed], directed=False)
        members = csr_array((np.ones(len(summed)), (part, summed)), (parts, count))
        around = csr_array((members @ graph).multiply(asked))
        around.eliminate_zeros()
        joined = graph if np.diff(around.indptr).max(initial=0) > _WIDEST else graph + around.T @ around
        order = _min_fill(joined, sizes)
        last = order[asked[order]]
        orders = [order[~asked[order]], summed[_min_fill(graph[summed][:, summed], sizes[summed])]]
        follower = OrderSearch(indptr, indices, sizes, _WIDEST)
        found = [follower.follow(np.concatenate([first, last])) for first in orders]
        best = min(found, key=lambda each: each.entries if each.complete else math.inf)
        self._spent += _CALL + 2e-5 * (count + len(kept))
        return reduced.renumbered(best.order), best.entries if best.complete else math.inf

    def _plan(self, reduced: Reduced, ibound: int, seconds: float) -> PropagationPlan | None:
        plan = plan_maximum(reduced.factors, min(ibound, self._options.ibound or ibound))
        fits = plan.cost.memory <= self._run.memory(driver=True, share=MEMORY_SHARE)
        return plan if fits and plan.cost.once <= seconds * OPERATIONS_PER_SECOND else None

    def _exact_plan(self, ordered: tuple[Reduced, float], seconds: float) -> PropagationPlan | None:
        reduced, entries = ordered
        if not 0 < entries <= seconds * OPERATIONS_PER_SECOND:
            return None
        plan = self._plan(reduced, len(reduced.variables), seconds)
        return plan if plan and plan.exact else None

    def _eliminate(self, reduced: Reduced, plan: PropagationPlan | None) -> tuple[float, np.ndarray | None]:
        """Return a lower bound on the energy, which an exact plan attains, and the states that it decodes."""
        if plan is None:
            return -reduced.log_scale, self._projected(reduced.assignment(reduced.variables))
        factors, messages = plan.factors, MessageStore(plan.graph)
        # Of the mini-buckets of a summed variable, one sums and the rest maximise.
        variables, first = np.unique(plan.groups, return_index=True)
        messages.layout.clusters["operator"][first[~self._asked[reduced.variables[variables]]]] = SUM
        log_z = messages.load(np.arange(factors.factor_count), factors.table_ptr, factors.values).sum()
        if not plan.exact:
            messages.reset(SHIFT | UP)
            log_z += np.log(plan.table_sizes[plan.graph.table[plan.graph.kind == SHIFT]]).sum()
        if log_z == -math.inf or (log_z := log_z + messages.eliminate(UP | TOTAL, plan.inward)) == -math.inf:
            raise Impossible
        self._spent += plan.cost.once / OPERATIONS_PER_SECOND
        states = Decoder(plan.graph, messages).decode(_BACKTRACKS).states
        found = None if states is None else self._projected(reduced.assignment(states))
        return float(-log_z - reduced.log_scale), found

    def _bound(self, reduced: Reduced, seconds: float) -> None:
        plan = None
        for ibound in range(2, _WIDEST, 2):
            if self._limit() or not (larger := self._plan(reduced, ibound, seconds)):
                break
            plan = larger
        if plan:
            bound, states = self._eliminate(reduced, plan)
            self._best = self._best._replace(lower_bound=bound, energy=max(bound, self._best.energy))
            if states is not None:
                self._offer(states)

    def _sum(self, states: np.ndarray, seconds: float, alone: bool = True) -> tuple[float, bool, np.ndarray]:
        """Return the energy given some states, whether it is an estimate, and all the marginals."""
        options = self._options
        question = Question(self._model, self._given(states), None)
        reduced = question.reduced
        self._spent += _CALL
        if not len(reduced.variables):
            return -reduced.log_scale, False, reduced.allowed.astype(float)
        names = "ibound", "seed", "memory_limit", "workers", "cluster", "blocks", "partitioner", "delays"
        settings = MarginalOptions(rtol=1e-4, **{name: getattr(options, name) for name in names})
        settings = in_process(settings) if alone else settings
        with self._run.nested(settings) as inner, ExitStack() as exits:
            driver = JoinGraphDriver(Planner(self._model, reduced, settings), settings, inner, exits)
            driver.schedule.budget.total = seconds * OPERATIONS_PER_SECOND
            beliefs = driver.beliefs()
            self._spent += driver.schedule.budget.spent / OPERATIONS_PER_SECOND
        return -beliefs.log_z, beliefs.reason != Reason.EXACT, question.marginals(beliefs)

    def _offer(self, states: np.ndarray, energy: float | None = None) -> None:
        """Keep the states if they are no worse. An `energy` that is given is exact."""
        best, estimated = self._best, False
        if energy is None and not np.array_equal(states, best.assignment):
            with suppress(Impossible):
                energy, estimated, _ = self._sum(states, _SUM)
            if estimated and self._run.spent() and best.energy < math.inf:
                return
        # An estimate cannot tell that states are impossible, so it needs a witness where tables have zeros.
        if energy is not None and energy <= best.energy + _TIE and (not estimated or self._possible(states)):
            best = best._replace(assignment=states, energy=max(energy, best.lower_bound), estimated=estimated)
        self._best = best._replace(iterations=best.iterations + 1)
        self._report()

    def _possible(self, states: np.ndarray) -> bool:
        if self._model.values.all():
            return True
        with suppress(Impossible):
            costs = costs_of(reduce_model(self._model, self._given(states)), 1.0)
            hint = np.zeros(costs.factors.variable_count, np.int64)
            return search.first_states(costs, hint, self._run, self._report) is not None
        return False

    def _candidates(self, reduced: Reduced) -> Iterator[np.ndarray]:
        """Yield the query's part of ever more probable assignments of all the variables."""
        costs = costs_of(reduced, 1.0)
        states = search.first_states(
            costs, np.zeros(len(reduced.variables), np.int64), self._run, self._report
        )
        if states is None:
            return
        network = Network.of(costs.factors)
        np.minimum(network.tables, 2 * network.energy(states) + self._yardstick.step, out=network.tables)
        walker = walk.Walk(network, states, self._yardstick.step, (self._options.seed,))
        steps = walker.steps()
        while True:
            until = walker.work + _STRETCH * walk.OPERATIONS_PER_SECOND
            while walker.work < until:
                next(steps)
            self._spent += _STRETCH
            yield self._projected(costs.recoding.assignment(walker.states))

    def _moves(self, reduced: Reduced, candidates: Iterator[np.ndarray]) -> Iterator[None]:
        factors, asked = reduced.factors, self._asked[reduced.variables]
        indptr, indices = map(unsigned, primal_graph(len(asked), factors.scope_ptr, factors.scopes))
        query = reduced.variables[asked]

        def near(count: float) -> np.ndarray:
            root = self._random.choice(np.flatnonzero(asked)) if len(query) else 0
            found = reduced.variables[ball(indptr, indices, root, len(asked))]
            return found[self._asked[found]][: math.ceil(count)]

        yield from self._decimate(self._best.assignment, query, 12)
        while True:
            states = next(candidates)
            if self._best.estimated:
                self._offer(states)
                for freed in self._random.permutation(query)[::4], near(16), near(5):
                    yield from self._decimate(self._best.assignment, freed, 3)
                continue
            for turn in range(4):
                states = self._solve_near(states if turn < 3 else self._best.assignment, near(self._size))
                yield

    def _solve_near(self, states: np.ndarray, freed: np.ndarray) -> np.ndarray:
        """Return the best states for the `freed` variables given the rest, and adapt their number."""
        given = states.copy()
        given[freed] = -1
        ordered = self._ordered(reduce_model(self._model, self._given(given)))
        plan = self._exact_plan(ordered, _NEIGHBOURHOOD)
        self._size = min(max(1.0, self._size * (1.05 if plan else 0.8)), len(states))
        if plan:
            energy, found = self._eliminate(ordered[0], plan)
            assert found is not None
            self._offer(found, energy)
            return found
        if len(freed) == 1:
            for _ in self._decimate(states, self._random.permutation(np.flatnonzero(self._asked))[::4], 1):
                pass
            self._offer(states)
        return states

    def _decimate(self, states: np.ndarray, freed: np.ndarray, turns: int) -> Iterator[None]:
        """Free some variables, and give the most certain their likeliest states, more in each turn."""
        states, ptr = states.copy(), pointers(self._model.cardinalities)
        states[freed] = self._evidence.observed[freed]
        total = len(freed)
        for turn in range(1, turns + 1):
            try:
                marginals = self._sum(states, _SUM / 2)[2]
            except Impossible:
                return
            freed = freed[np.argsort(np.maximum.reduceat(marginals, ptr[:-1])[freed], kind="stable")]
            freed, fixed = np.split(freed, [int(total * (1 - (turn / turns) ** 1.5))])
            states[fixed] = [marginals[ptr[v] : ptr[v + 1]].argmax() for v in fixed]
            yield
        self._offer(states)


def _min_fill(graph: csr_array, sizes: np.ndarray) -> np.ndarray:
    if not len(sizes):
        return np.empty(0, np.int64)
    graph = csr_array(graph - csr_array((graph.diagonal(), np.diag_indices(len(sizes))), graph.shape))
    indptr, indices = graph.indptr.astype(np.int64), graph.indices.astype(np.int64)
    return OrderSearch(indptr, indices, sizes, _WIDEST).attempt("min-fill").order


def marginal_map(
    model: Any, evidence: Evidence, query: Any, start: Any, options: MapOptions, run: Run
) -> tuple[Minimum, tuple[int, ...]]:
    """Return the best states of the `query`, and its variables' indices."""
    if not isinstance(model, Model):
        raise InputError("query needs a Model, whose tables are probabilities or potentials")
    model.require_probabilities("marginal MAP")
    if isinstance(query, str) or not isinstance(query, Sequence | np.ndarray) or not len(query):
        raise InputError(f"query must be a list of at least one variable, not {query!r}")
    options.reject(*options.for_min_sum, "method", "checkpoint", because="with a query")
    variables = tuple(dict.fromkeys(int(model.index(key)) for key in query))
    if isinstance(start, Mapping):
        start = resolve_evidence(model, start).observed
    if start is not None:
        asked = np.isin(np.arange(model.n_variables), variables)
        if np.shape(start) != asked.shape or (np.asarray(start)[asked] < 0).any():
            raise InputError("start must give a state of each variable of the query, as a result does")
        start = model.indices(np.where(asked, start, 0))
    return MarginalMap(model, evidence, np.array(variables), options, run).minimum(start), variables
