"""Turns a reduced model into plans: orders its variables, and builds join-graphs."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from distbp.discrete.joingraph.budget import SECONDS
from distbp.discrete.joingraph.construction.buckets import eliminate_scopes, factor_graph, mini_buckets
from distbp.discrete.joingraph.plan import (
    OPERATIONS_PER_SECOND,
    PropagationPlan,
    Queries,
    plan_graph,
    plan_maximum,
)
from distbp.discrete.joingraph.tables.layout import UP
from distbp.discrete.model.factors import joint_sizes, primal_graph
from distbp.discrete.model.network import Model
from distbp.discrete.model.simplify import Reduced
from distbp.discrete.options import JoinGraphOptions, MarginalOptions
from distbp.errors import InputError
from distbp.options import check_choice
from distbp.runtime.deadline import Deadline
from partitioners.ordering.minfill import EliminationOrder
from partitioners.ordering.order_search import HEURISTICS, OrderSearch

# The iterations that a run is expected to take.
USUAL_ITERATIONS = 15
_DEFAULT_BUDGET = SECONDS * OPERATIONS_PER_SECOND
# In operations: a step of the order search, and exact inference for each entry of the cluster tree.
_STEP_WORK, _ENTRY_WORK = 3.0, 4.0
# The search may take this share of the work that its best order would need.
_SEARCH_SHARE = 0.3
# It leaves time for a first answer, which takes this many operations for each variable of each factor.
_ANSWER_WORK = 700
# For bounded clusters the order decides the accuracy, so even a short run gets a few quick trials.
_FEW_TRIALS, _QUICK_WORK = 36, 1.5e7
# Between orders whose iterations cost less than this, only the splits decide.
_CHEAP_ITERATION = 1e7
# Fill is followed to any width that could matter, except in a graph with more edges than this.
_LARGE_GRAPH, _WIDEST, _WIDEST_IF_LARGE = 100_000, 64, 28


class Planner:
    """Makes the plans of one reduced model.

    Parameters
    ----------
    options
        They give the seed, any `order`, and any `ibound` as the largest cluster that will be asked for.
    deadline
        Hurries the search for an order.
    joints
        Factors whose scopes' joint marginals are wanted.
    maximizes
        Whether the plans are for max-product.

    Attributes
    ----------
    reduced
        The model, numbered along the order once there is one.
    narrowest
        The order that `order_for_exact` found.
    spent
        The operations that searching for it took.
    held
        The bytes of the tables that simplifying has copied.
    """

    def __init__(
        self,
        model: Model,
        reduced: Reduced,
        options: JoinGraphOptions,
        deadline: Deadline | None = None,
        joints: Sequence[int] = (),
        maximizes: bool = False,
    ) -> None:
        self._given = self.reduced = reduced
        self.joints = np.array(joints, np.int64)
        self._order = _checked_order(
            model, reduced, options.order if isinstance(options, MarginalOptions) else None
        )
        self._ibound = options.ibound
        self._seed = options.seed
        self._deadline = deadline
        self.maximizes = maximizes
        self.elimination: EliminationOrder | None = None
        self._first: EliminationOrder | None = None
        self.spent = 0.0
        self.held = 0 if reduced.factors.values is model.values else reduced.factors.values.nbytes

    @cached_property
    def _search(self) -> OrderSearch:
        factors = self._given.factors
        graph = primal_graph(factors.variable_count, factors.scope_ptr, factors.scopes)
        widest = _WIDEST
        if len(graph[1]) > 2 * _LARGE_GRAPH:
            widest = max(self._ibound + 2, factors.arities.max()) if self._ibound else _WIDEST_IF_LARGE
        elif self._ibound:
            widest = max(2 * self._ibound + 4, _WIDEST_IF_LARGE)
        tables = factors.scope_ptr, factors.scopes
        return OrderSearch(*graph, factors.cardinalities, int(min(widest, _WIDEST)), self._seed, tables)

    def first_order(self, in_time: bool = True) -> EliminationOrder:
        """Return the order that a search starts from."""
        deadline = self._deadline
        if in_time and deadline and self._order is None:
            reserve = _ANSWER_WORK * len(self._given.factors.scopes) / OPERATIONS_PER_SECOND
            until = min(1.5 * _SEARCH_SHARE * deadline.limit, deadline.limit - reserve)
            self._search.out_of_time = lambda: deadline.elapsed > until
        if isinstance(self._order, np.ndarray):
            return self.elimination or self._search.follow(self._order)
        self._first = self.elimination or self._first or self._search.attempt(self._order or HEURISTICS[0])
        return self._first

    def _improve(
        self,
        best: EliminationOrder,
        work: Callable[[EliminationOrder], float],
        score: Callable[[EliminationOrder], float] | None = None,
    ) -> EliminationOrder:
        def worth(found: EliminationOrder) -> float:
            done = self._search.out_of_time() or (found.complete and found.width <= 1)
            return 0.0 if done else work(found) / _STEP_WORK

        return self._search.improve(best, worth, score) if self._order is None else best

    def adopt(self, found: EliminationOrder) -> EliminationOrder:
        """Number the model along this order."""
        if found is not self.elimination:
            # The last numbering's tables go before the next are made.
            self.reduced = self._given
            self.elimination = found
            self.reduced = self._given.renumbered(found.order)
        self.spent = self._search.steps * _STEP_WORK
        return found

    def order_for_exact(self, budget: float = _DEFAULT_BUDGET, needed: bool = False) -> EliminationOrder:
        """Find an order with few entries, searching hardest where exact is within reach of `budget`.

        If exact is `needed`, the first order is followed to its end even when time is short.
        """

        def work(found: EliminationOrder) -> float:
            needed = _ENTRY_WORK * found.entries if found.complete else math.inf
            return _SEARCH_SHARE * min(needed, budget, max(budget / 30, 100 * budget * budget / needed))

        if needed:
            self.adopt(self.first_order(in_time=False))
        self.narrowest = self.adopt(self._improve(self.first_order(), work))
        return self.narrowest

    def order_for_bound(
        self, ibound: int, iterations: int, budget: float = _DEFAULT_BUDGET
    ) -> EliminationOrder:
        """Find an order that splits few buckets at `ibound`, for a fraction of the cost of `iterations`.

        Each split closes a loop, and their number foretells the error far better than the width does.
        """
        factors, search, already = self._given.factors, self._search, self.spent
        count, costs = factors.variable_count, {}

        def judge(found: EliminationOrder) -> tuple[int, float]:
            if (key := hash(found.order.tobytes())) not in costs:
                rank = np.empty_like(found.order)
                rank[found.order] = np.arange(count)
                ptr, members, _ = eliminate_scopes(count, factors.scope_ptr, rank[factors.scopes], ibound)
                entries = joint_sizes(factors.cardinalities[found.order], ptr, members).sum()
                costs[key] = len(ptr) - 1 - count, _ENTRY_WORK * entries + 100 * len(ptr)
                search.steps += 4 * len(members) + 2 * len(factors.scopes)
            return costs[key]

        def work(found: EliminationOrder) -> float:
            splits, iteration = judge(found)
            if not splits:
                return _SEARCH_SHARE * min(iteration, budget)
            quick = _QUICK_WORK * (search.trials < _FEW_TRIALS)
            return already + min(max(_SEARCH_SHARE / 2 * iterations * iteration, quick), budget / 10)

        def score(found: EliminationOrder) -> float:
            splits, iteration = judge(found)
            return (splits + 0.1) * (iteration + _CHEAP_ITERATION) ** 0.25

        return self.adopt(self._improve(self.first_order(), work, score))

    def order_for_steps(self, budget: float) -> EliminationOrder:
        """Exchange the order for one that suits the largest clusters that `budget` is likely to allow."""
        states = self._given.factors.cardinalities
        entries = max(budget / (USUAL_ITERATIONS * _ENTRY_WORK * len(states)), 4.0)
        ibound = min(math.log(entries) / np.log(states).mean() + 2, self.first_order().width)
        return self.order_for_bound(max(2, int(ibound)), USUAL_ITERATIONS, budget)

    def keep_order(self) -> None:
        """Number the variables without a search: in the order given or found, or else in the model's own."""
        if self._order is not None:
            self.adopt(self.first_order())
        elif self.elimination is None:
            self.reduced = self._given.renumbered(np.arange(len(self._given.variables)))

    def exact(self) -> PropagationPlan | None:
        """Return the plan of cluster-tree elimination, or None if the order is too wide even to follow."""
        assert self.elimination is not None
        return self.bounded(self.reduced.factors.variable_count) if self.elimination.complete else None

    def bounded(self, ibound: int, construction: str = "partition") -> PropagationPlan:
        """Return the plan of IJGP(i), or of max-product on mini-buckets."""
        factors = self.reduced.factors
        if self.maximizes:
            return plan_maximum(factors, ibound)
        if construction == "partition":
            return plan_graph(factors, mini_buckets(factors, ibound), self._queries())
        from distbp.discrete.joingraph.construction.dual import dual_graph

        return plan_graph(factors, dual_graph(factors, ibound, "minimal"), self._queries())

    def bp(self) -> PropagationPlan:
        self.keep_order()
        return plan_graph(self.reduced.factors, factor_graph(self.reduced.factors), self._queries())

    def mini_clustering(self, ibound: int, memory: float) -> PropagationPlan | None:
        """Return the plan of MC(i), or None if the cluster graph alone would exceed `memory`."""
        assert self.elimination is not None
        if self.elimination.complete and self.elimination.width < ibound:
            return self.exact()
        from distbp.discrete.joingraph.construction.miniclusters import mini_clusters

        factors = self.reduced.factors
        queries = self._queries()
        built = mini_clusters(factors, queries.ptr, queries.variables, ibound, memory)
        if built is None:
            return None
        graph, log_scale = built
        clusters = np.arange(len(graph.cluster_ptr) - 1)
        inward = np.count_nonzero(graph.kind == UP)
        return PropagationPlan(
            factors, graph, clusters[:inward], clusters[:0], clusters[inward:], False, log_scale
        )

    def _queries(self) -> Queries:
        return Queries.of(self.reduced.factors, self.joints)


def _checked_order(model: Model, reduced: Reduced, order: Any) -> str | np.ndarray | None:
    if order is None:
        return None
    if isinstance(order, str):
        check_choice("order", order, HEURISTICS)
        return order
    if not isinstance(order, Sequence | np.ndarray | range):
        raise InputError(f"order must be a heuristic's name or a list of the variables, not {order!r}")
    indices = np.array([model.index(key) for key in order], np.int64)
    counts = np.bincount(indices, minlength=model.n_variables)
    for v in np.flatnonzero(counts != 1)[:1]:
        raise InputError(f"order must list each variable once, but has {model.name(v)!r} {counts[v]} times")
    numbers = reduced.numbers()[indices]
    return numbers[numbers >= 0]
