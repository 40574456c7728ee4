"""Improves an assignment by freeing a neighbourhood of variables and solving that exactly."""

import numpy as np

from distbp.discrete.factors import Factors, lengths, primal_graph, select
from distbp.discrete.max_product.passes import MaxProduct, plan_maximum
from distbp.discrete.model import pointers
from distbp.discrete.simplify import simplify
from partitioners.ordering.order_search import OrderSearch

# Neighbourhoods grow while their cluster trees stay under this many entries.
_ENTRIES = 3e5
# In operations: the interpreter's share of a step, and slicing an entry of the model's tables.
_STEP_WORK, _SLICE_WORK = 1e6, 20


class Polisher:
    """Draws neighbourhoods around random variables, as large as are cheap to solve."""

    def __init__(self, factors: Factors, seed: int) -> None:
        self._factors, self._random = factors, np.random.default_rng(seed)
        self._graph = primal_graph(factors.variable_count, factors.scope_ptr, factors.scopes)
        self._size = min(30.0, factors.variable_count)

    def step(self, states: np.ndarray, memory: float) -> tuple[np.ndarray, float]:
        """Return an assignment at least as probable as the possible one given, and the operations spent."""
        factors, state_ptr = self._factors, pointers(self._factors.cardinalities)
        allowed = self._neighbourhood().repeat(lengths(state_ptr))
        allowed[state_ptr[:-1] + states] = True
        local, work = simplify(factors, allowed), _STEP_WORK + _SLICE_WORK * len(factors.values)
        count, fits = len(local.variables), True
        if count:
            search = OrderSearch(*primal_graph(count, *local.factors[1:3]), local.factors.cardinalities)
            order = search.attempt("weighted-min-fill", to_beat=min(_ENTRIES + 10 * count, memory / 16))
            fits, work = order.complete, work + 3 * search.steps
        self._size = min(self._size * 1.1, factors.variable_count) if fits else max(self._size * 0.8, 1)
        if not (count and fits):
            return states, work
        local = local.renumbered(order.order)
        plan = plan_maximum(local.factors, count)
        product = MaxProduct(plan)
        product.unmatched()
        best = product.decode(0).states
        assert best is not None
        return local.assignment(best), work + plan.cost.once

    def _neighbourhood(self) -> np.ndarray:
        free, wanted = np.zeros(self._factors.variable_count, bool), int(self._size)
        front = np.empty(0, np.int64)
        while wanted:
            if not len(front):
                front = self._random.choice(np.flatnonzero(~free), 1)
            front = self._random.permutation(front)[:wanted]
            free[front], wanted = True, wanted - len(front)
            around = np.unique(select(*self._graph, front)[1])
            front = around[~free[around]]
        return free
