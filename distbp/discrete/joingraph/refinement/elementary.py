"""Certain bounds on log Z that take one look at the tables."""

import math

import numpy as np

from distbp.discrete.model.factors import Factors
from partitioners._core.segments import lengths, owners, pointers, spans

# A bound gives way by this share of its size, for the rounding of its sums.
_ROUNDING = 1e-10


def likeliest(factors: Factors, probabilities: np.ndarray) -> np.ndarray:
    """Return the most probable state of each variable, from marginals that begin with the variables'."""
    ptr = pointers(factors.cardinalities)
    single, owner = probabilities[: ptr[-1]], owners(ptr)
    best = np.flatnonzero(single == np.maximum.reduceat(single, ptr[:-1])[owner])
    return best[np.searchsorted(best, ptr[:-1])] - ptr[:-1]


def elementary_bounds(factors: Factors, probabilities: np.ndarray, possible: bool) -> tuple[float, float]:
    """Bound log Z by giving each factor its least or greatest entry for each state of its first variable.

    Z is also at least the term of the likeliest states, and if it is known to be `possible`, the least term
    that could be positive.
    """
    ptr, first = pointers(factors.cardinalities), factors.scopes[factors.scope_ptr[:-1]]
    counts = factors.cardinalities[first]
    rows, states = (
        pointers((lengths(factors.table_ptr) // counts).repeat(counts))[:-1],
        spans(ptr[first], counts),
    )

    def bound(extreme: np.ufunc) -> float:
        logs = np.bincount(states, np.log(extreme.reduceat(factors.values, rows)), ptr[-1])
        return float(np.logaddexp.reduceat(logs, ptr[:-1]).sum())

    with np.errstate(divide="ignore"):
        lower, upper = bound(np.minimum), bound(np.maximum)
    lower = max(lower, factors.log_value(likeliest(factors, probabilities)))
    if possible and lower == -math.inf:
        positive = np.where(factors.values > 0, factors.values, np.inf)
        lower = float(np.log(np.minimum.reduceat(positive, factors.table_ptr[:-1])).sum())
    return lower, upper


def widened(lower: float, upper: float, terms: int) -> tuple[float, float]:
    """Return bounds that hold in spite of the rounding of so many terms."""
    return float(lower - _ROUNDING * (terms + abs(lower))), float(upper + _ROUNDING * (terms + abs(upper)))
