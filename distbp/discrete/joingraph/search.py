"""Searches that solve small models in one process: around an assignment, and for any possible one."""

import math

import numpy as np

from distbp.discrete.joingraph.decode import Decoder
from distbp.discrete.joingraph.plan import OPERATIONS_PER_SECOND, PropagationPlan, plan_maximum
from distbp.discrete.joingraph.tables.layout import SHIFT, TOTAL, UP
from distbp.discrete.joingraph.tables.messages import MessageStore
from distbp.discrete.model.factors import Factors, primal_graph
from distbp.discrete.model.simplify import Impossible, simplify
from distbp.runtime.deadline import Deadline
from partitioners._core.segments import distinct, lengths, pointers, select
from partitioners.ordering.order_search import OrderSearch

# Neighbourhoods grow while their cluster trees stay under this many entries.
_ENTRIES = 3e5
# In operations: the interpreter's share of a step, and slicing an entry of the model's tables.
_STEP_WORK, _SLICE_WORK = 1e6, 20


def _decoded(plan: PropagationPlan, backtracks: int) -> np.ndarray | None:
    """Make a plain inward pass, with no trading, and decode it. Raises `Impossible` on a proof."""
    factors = plan.factors
    messages = MessageStore(plan.graph)
    log_z = messages.load(np.arange(factors.factor_count), factors.table_ptr, factors.values).sum()
    if not plan.exact:
        messages.reset(SHIFT | UP)
    if log_z == -math.inf or messages.eliminate(UP | TOTAL, plan.inward) == -math.inf:
        raise Impossible
    states, exhausted = Decoder(plan.graph, messages).decode(backtracks)
    if exhausted:
        raise Impossible
    return states


class NeighbourhoodSearch:
    """Frees the variables around a random one, as many as are cheap to solve exactly given the rest."""

    def __init__(self, factors: Factors, seed: int) -> None:
        self._factors = factors
        self._random = np.random.default_rng(seed)
        self._graph = primal_graph(factors.variable_count, factors.scope_ptr, factors.scopes)
        self._size = min(30.0, factors.variable_count)

    def step(self, states: np.ndarray, memory: float) -> tuple[np.ndarray, float]:
        """Return an assignment at least as probable as the possible one given, and the operations spent."""
        factors = self._factors
        state_ptr = pointers(self._factors.cardinalities)
        allowed = self._neighbourhood().repeat(lengths(state_ptr))
        allowed[state_ptr[:-1] + states] = True
        local = simplify(factors, allowed)
        work = _STEP_WORK + _SLICE_WORK * len(factors.values)
        count = len(local.variables)
        fits = True
        if count:
            search = OrderSearch(*primal_graph(count, *local.factors[1:3]), local.factors.cardinalities)
            order = search.attempt("weighted-min-fill", to_beat=min(_ENTRIES + 10 * count, memory / 16))
            fits = order.complete
            work = work + 3 * search.steps
        self._size = min(self._size * 1.1, factors.variable_count) if fits else max(self._size * 0.8, 1)
        if not (count and fits):
            return states, work
        local = local.renumbered(order.order)
        plan = plan_maximum(local.factors, count)
        best = _decoded(plan, 0)
        assert best is not None
        return local.assignment(best), work + plan.cost.once

    def merged(self, states: np.ndarray, found: list[np.ndarray]) -> np.ndarray:
        """Return the first of several steps from `states`, with the changes of each other that do no harm."""
        best = found[0]
        for other in found[1:]:
            trial = np.where(other == states, best, other)
            best = max(trial, other, best, key=self._factors.log_value)
        return best

    def _neighbourhood(self) -> np.ndarray:
        free = np.zeros(self._factors.variable_count, bool)
        wanted = int(self._size)
        front = np.empty(0, np.int64)
        while wanted:
            if not len(front):
                front = self._random.choice(np.flatnonzero(~free), 1)
            front = self._random.permutation(front)[:wanted]
            free[front] = True
            wanted = wanted - len(front)
            around = distinct(select(*self._graph, front)[1])
            front = around[~free[around]]
        return free


_IBOUNDS = (3, 4, 8, 12)
# An attempt may take this many operations, or so many for each entry of the model's own tables.
_WORK, _WORK_PER_ENTRY = 2e7, 200


def find_witness(factors: Factors, deadline: Deadline, memory: float) -> bool | None:
    """Return True if a possible assignment is found and None if not; raise `Impossible` if there is none."""
    count = factors.variable_count
    ample = max(_WORK, _WORK_PER_ENTRY * len(factors.values))
    for ibound in _IBOUNDS:
        affordable = min(ample, max(deadline.remaining * OPERATIONS_PER_SECOND, _WORK / 10))
        if _WORK_PER_ENTRY * factors.factor_count > affordable:
            break
        if ibound == _IBOUNDS[1]:
            # The variables may still be in the model's own order, which can be a poor one.
            graph = primal_graph(count, factors.scope_ptr, factors.scopes)
            order = OrderSearch(*graph, factors.cardinalities, 2 * _IBOUNDS[-1]).attempt("min-fill").order
            factors = factors.renumbered(order)
        plan = plan_maximum(factors, ibound)
        if plan.cost.once > affordable or plan.cost.memory > memory:
            continue
        if _decoded(plan, min(10 * count, 100_000) + 1000) is not None:
            return True
    return None
