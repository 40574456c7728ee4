"""The search for one assignment of positive probability, which an approximate answer cannot vouch for."""

import math

from distbp.discrete.factors import Factors
from distbp.discrete.maximum import MaxProduct, plan_maximum
from distbp.discrete.plan import OPERATIONS_PER_SECOND
from distbp.discrete.simplify import Impossible
from distbp.runtime.deadline import Deadline

_IBOUNDS = (4, 8, 12)
# Beyond the first attempt, the search is worth this many operations.
_WORK = 2e7


def find_witness(factors: Factors, deadline: Deadline) -> bool | None:
    """Return True if such an assignment is found and None if not; raise `Impossible` if there is none."""
    for ibound in _IBOUNDS:
        plan = plan_maximum(factors, ibound)
        work = plan.cost.once
        affordable = max(_WORK, 500 * len(factors.values) * (ibound == _IBOUNDS[0]))
        if work > min(affordable, max(deadline.remaining * OPERATIONS_PER_SECOND, _WORK / 10)):
            break
        product = MaxProduct(plan)
        if product.log_scale == -math.inf or product.unmatched() == -math.inf:
            raise Impossible
        states, exhausted = product.decode(20 * factors.variable_count + 1000)
        if exhausted:
            raise Impossible
        if states is not None:
            return True
    return None
