"""Changes tables so that IJGP runs under a condition, or sets out for another of its fixed points."""

import numpy as np

from distbp.discrete.model.factors import Factors
from partitioners._core.segments import lengths, owners, pointers, spans

# A state is pushed by the inverse of its probability, but of no less than this.
_LEAST = 0.01


def _scaled(factors: Factors, places: np.ndarray, weights: np.ndarray) -> Factors:
    """Multiply each factor along its axes at these places among the scopes, by a weight for each state."""
    values, states, ptr = factors.values.copy(), factors.cardinalities, pointers(factors.cardinalities)
    holder = owners(factors.scope_ptr)[places]
    strides, later = np.ones_like(places), factors.scope_ptr[holder + 1] - 1 - places
    for step in range(1, later.max(initial=0) + 1):
        strides[later >= step] *= states[factors.scopes[places[later >= step] + step]]
    sizes, variables = lengths(factors.table_ptr)[holder], factors.scopes[places]
    entries = spans(np.zeros_like(sizes), sizes)
    state = ptr[variables].repeat(sizes) + entries // strides.repeat(sizes) % states[variables].repeat(sizes)
    np.multiply.at(values, factors.table_ptr[holder].repeat(sizes) + entries, weights[state])
    return factors._replace(values=values)


def conditioned(factors: Factors, variable: int, state: int) -> Factors:
    """Return the factors with every other state of a variable made impossible. Some factor must have it."""
    ptr = pointers(factors.cardinalities)
    return _scaled(
        factors, np.flatnonzero(factors.scopes == variable), np.arange(ptr[-1]) == ptr[variable] + state
    )


def pushed(factors: Factors, probabilities: np.ndarray) -> Factors:
    """Return the same distribution, in tables from which a sweep first moves away from these marginals.

    A variable's factor in the earliest bucket favours its unlikely states, and the one in the latest undoes
    that. It is as if the messages between the two did not start out uniform.
    """
    leader = factors.scopes[factors.scope_ptr[:-1]][owners(factors.scope_ptr)]
    places = np.lexsort((leader, factors.scopes))
    firsts = np.flatnonzero(np.diff(factors.scopes[places], prepend=-1))
    lasts = np.append(firsts[1:], len(places)) - 1
    weights = probabilities[: factors.cardinalities.sum()].clip(_LEAST)
    return _scaled(_scaled(factors, places[firsts], 1 / weights), places[lasts], weights)
