"""Turns a model and its evidence into plans: simplifies it, orders its variables, and builds join-graphs."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from distbp.discrete.budget import SECONDS
from distbp.discrete.evidence import Evidence
from distbp.discrete.factors import Factors, owners, primal_graph
from distbp.discrete.graphs.buckets import mini_buckets
from distbp.discrete.graphs.clusters import factor_graph
from distbp.discrete.model import Model, pointers
from distbp.discrete.plan import OPERATIONS_PER_SECOND, Plan, Queries, plan_graph
from distbp.discrete.simplify import Reduced, simplify
from distbp.discrete.tables.circuit import UP
from distbp.errors import InputError
from distbp.runtime.deadline import Deadline
from distbp.runtime.options import check_choice
from partitioners.minfill import Elimination
from partitioners.order_search import HEURISTICS, OrderSearch

# The iterations that a run is expected to take.
USUAL_ITERATIONS = 15
# In operations: a step of the order search, and exact inference for each entry of the cluster tree.
_STEP_WORK, _ENTRY_WORK = 1.0, 4.0
# The search may take this share of the work that its best order would need.
_SEARCH_SHARE = 0.3
# Fill is followed to any width that could matter, except in a graph with more edges than this.
_LARGE_GRAPH, _WIDEST, _WIDEST_IF_LARGE = 100_000, 100, 28


def checked_model(model: Any) -> Model:
    """Return `model` if it is one."""
    if not isinstance(model, Model):
        raise InputError(f"expected a distbp.Model, not a {type(model).__name__}; read_model reads one")
    return model


def reduce_model(model: Model, evidence: Evidence) -> Reduced:
    """Apply the evidence, soft evidence as factors, and simplify."""
    factors = Factors(model.cardinalities, model.scope_ptr, model.scope_vars, model.table_ptr, model.values)
    if evidence.soft:
        softened = np.array(list(evidence.soft))
        factors = factors.extended(
            np.ones_like(softened), softened, np.concatenate([*evidence.soft.values()])
        )
    return simplify(factors, observed_states(model, evidence))


def observed_states(model: Model, evidence: Evidence) -> np.ndarray:
    """Return, for each state of each variable, whether it agrees with the hard evidence."""
    state_ptr = pointers(model.cardinalities)
    allowed, observed = (evidence.observed < 0)[owners(state_ptr)], evidence.observed >= 0
    allowed[(state_ptr[:-1] + evidence.observed)[observed]] = True
    return allowed


class Planner:
    """Makes the plans of one reduced model.

    Parameters
    ----------
    joints
        Factors whose scopes' joint marginals are wanted.
    order
        None to search, the name of a heuristic, or the model's variables in order of elimination.
    ibound
        The largest cluster that will be asked for, if that is known.

    Attributes
    ----------
    reduced
        The model, numbered along the order once there is one.
    spent
        The operations that searching for it took.
    """

    def __init__(
        self,
        model: Model,
        reduced: Reduced,
        joints: Sequence[int] = (),
        order: Any = None,
        ibound: int | None = None,
        seed: int = 0,
    ) -> None:
        self._given = self.reduced = reduced
        self._joints = np.array(joints, np.int64)
        self._order, self._ibound, self._seed = _checked_order(model, reduced, order), ibound, seed
        self._search: OrderSearch | None = None
        self.elimination: Elimination | None = None
        self.spent = 0.0

    def find_order(self, most_work: float, deadline: Deadline | None = None) -> Elimination:
        """Search on, while that is cheap beside exact inference and within `most_work` operations in all."""
        if self._search is None:
            factors = self._given.factors
            graph = primal_graph(factors.variable_count, factors.scope_ptr, factors.scopes)
            widest = _WIDEST
            if len(graph[1]) > 2 * _LARGE_GRAPH:
                widest = max(self._ibound + 2, factors.arities.max()) if self._ibound else _WIDEST_IF_LARGE
            self._search = OrderSearch(*graph, factors.cardinalities, int(widest), self._seed)
        if self._order is None:
            clock = deadline or Deadline()
            found = self._search.improve(
                _SEARCH_SHARE * _ENTRY_WORK / _STEP_WORK,
                most_work / _STEP_WORK,
                hurry=lambda: clock.elapsed > 1.5 * _SEARCH_SHARE * clock.limit,
            )
        elif isinstance(self._order, str):
            found = self.elimination or self._search.attempt(self._order)
        else:
            found = self.elimination or self._search.follow(self._order)
        if found is not self.elimination:
            self.elimination, self.reduced = found, self._given.renumbered(found.order)
        self.spent = self._search.steps * _STEP_WORK
        return found

    def order_for_exact(self, work: float, deadline: Deadline | None = None) -> Elimination:
        """Find an order with a budget of `work` operations, searching hardest where exact is within reach."""
        found = self.find_order(0.01 * work, deadline)
        if found.complete and _ENTRY_WORK * found.entries < 3000 * work:
            found = self.find_order(_SEARCH_SHARE * work, deadline)
        return found

    def order_for_bound(
        self, ibound: int, iterations: int, deadline: Deadline | None = None, most_work: float = math.inf
    ) -> Elimination:
        """Find an order at a fraction of the cost of iterating with clusters of `ibound` variables."""
        found = self.find_order(0.0)
        if found.width > 1 and len(found.order) < _LARGE_GRAPH // 10:
            work = min(self.ijgp(ibound).cost.work(iterations), most_work, SECONDS * OPERATIONS_PER_SECOND)
            found = self.find_order(_SEARCH_SHARE / 2 * work, deadline)
        return found

    def order_for(self, ibound: int | None) -> Elimination:
        """Find the order of a run with default options: exact inference, or IJGP if there is an `ibound`."""
        if ibound is None:
            return self.order_for_exact(SECONDS * OPERATIONS_PER_SECOND)
        return self.order_for_bound(ibound, USUAL_ITERATIONS)

    def keep_order(self) -> None:
        """Number the variables without a search: in the order given or found, or else in the model's own."""
        if self._order is not None:
            self.find_order(0.0)
        elif self.elimination is None:
            self.reduced = self._given.renumbered(np.arange(len(self._given.variables)))

    def exact(self) -> Plan | None:
        """Return the plan of cluster-tree elimination, or None if the order is too wide even to follow."""
        assert self.elimination is not None
        return self.ijgp(self.reduced.factors.variable_count) if self.elimination.complete else None

    def ijgp(self, ibound: int, construction: str = "partition") -> Plan:
        factors = self.reduced.factors
        if construction == "partition":
            return plan_graph(factors, mini_buckets(factors, ibound), self._queries())
        from distbp.discrete.graphs.dual import dual_graph

        return plan_graph(factors, dual_graph(factors, ibound, "minimal"), self._queries())

    def bp(self) -> Plan:
        self.keep_order()
        return plan_graph(self.reduced.factors, factor_graph(self.reduced.factors), self._queries())

    def mini_clustering(self, ibound: int, memory: float) -> Plan | None:
        """Return the plan of MC(i), or None if the wiring alone would exceed `memory`."""
        assert self.elimination is not None
        if self.elimination.complete and self.elimination.width < ibound:
            return self.exact()
        from distbp.discrete.graphs.miniclusters import mini_clusters

        factors, queries = self.reduced.factors, self._queries()
        wired = mini_clusters(factors, queries.ptr, queries.variables, ibound, memory)
        if wired is None:
            return None
        wiring, log_scale = wired
        clusters = np.arange(len(wiring.cluster_ptr) - 1)
        inward = np.count_nonzero(wiring.kind == UP)
        return Plan(factors, wiring, clusters[:inward], clusters[:0], clusters[inward:], False, log_scale)

    def _queries(self) -> Queries:
        return Queries.of(self.reduced.factors, self._joints)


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
