"""Makes IJGP run under a condition, or set out for another of its fixed points."""

import numpy as np

from distbp.discrete.joingraph.plan import PropagationPlan
from distbp.discrete.model.factors import Factors
from partitioners._core.segments import owners, pointers, spans

# A state is favoured by the inverse of its probability, but of no less than this.
_LEAST = 0.01


def conditioned(factors: Factors, variable: int, state: int) -> Factors:
    """Return the factors with every other state of a variable made impossible. Some factor must have it."""
    values, place = factors.values.copy(), np.flatnonzero(factors.scopes == variable)[0]
    f = owners(factors.scope_ptr)[place]
    shape = factors.cardinalities[factors.scopes[factors.scope_ptr[f] : factors.scope_ptr[f + 1]]]
    table = values[factors.table_ptr[f] : factors.table_ptr[f + 1]].reshape(shape)
    along = np.moveaxis(table, place - factors.scope_ptr[f], 0)
    along[np.arange(len(along)) != state] = 0.0
    return factors._replace(values=values)


def contrary_messages(plan: PropagationPlan, ends: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return packed messages for these edge ends that favour the unlikely states of their first variables."""
    graph, tables = plan.graph, plan.graph.table[ends]
    ptr, first = pointers(graph.cardinalities), graph.table_variables[graph.table_ptr[tables]]
    weights = 1 / probabilities[: ptr[-1]].clip(_LEAST)
    weights /= np.add.reduceat(weights, ptr[:-1]).repeat(graph.cardinalities)
    sizes, states = plan.table_sizes[tables].astype(np.int64), graph.cardinalities[first]
    copies = (sizes // states).repeat(states)
    values = (weights[spans(ptr[first], states)] / copies).repeat(copies)
    return np.insert(values, pointers(sizes)[:-1], np.log2(sizes / _LEAST))
