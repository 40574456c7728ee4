"""The search for one assignment of positive probability, which an approximate answer cannot vouch for."""

import math

from distbp.discrete.factors import Factors, primal_graph
from distbp.discrete.max_product.passes import MaxProduct, plan_maximum
from distbp.discrete.planning.plan import OPERATIONS_PER_SECOND
from distbp.discrete.simplify import Impossible
from distbp.runtime.deadline import Deadline
from partitioners.ordering.order_search import OrderSearch

_IBOUNDS = (3, 4, 8, 12)
# An attempt may take this many operations, or so many for each entry of the model's own tables.
_WORK, _WORK_PER_ENTRY = 2e7, 200


def find_witness(factors: Factors, deadline: Deadline, memory: float) -> bool | None:
    """Return True if such an assignment is found and None if not; raise `Impossible` if there is none."""
    count, ample = factors.variable_count, max(_WORK, _WORK_PER_ENTRY * len(factors.values))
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
        product = MaxProduct(plan)
        if product.log_scale == -math.inf or product.unmatched() == -math.inf:
            raise Impossible
        states, exhausted = product.decode(min(10 * count, 100_000) + 1000)
        if exhausted:
            raise Impossible
        if states is not None:
            return True
    return None
