"""Which factors can affect an answer.

A variable that is neither observed nor asked about, and is only the child of one normalised table, sums to
one with that table. Such barren variables drop out from the leaves up (Shachter, "Evaluating influence
diagrams", 1986).
"""

from typing import NamedTuple

import numpy as np

from distbp.discrete.model.tables import DENSE, Tables
from partitioners._core.jit import kernel

# How far from 1 a row may sum. The files of Bayesian networks round their entries to about seven digits.
_ROUNDED, _EXACT = 1e-6, 1e-14


class Families(NamedTuple):
    """The `factors` that can drop out with their child, children first. No `anchored` variable can."""

    factors: np.ndarray
    anchored: np.ndarray


def find_families(
    cardinalities: np.ndarray, scope_ptr: np.ndarray, scopes: np.ndarray, tables: Tables, bayesian: bool
) -> Families:
    """Return what drops out of a model if nothing is observed and nothing is asked."""
    found = Families(np.empty(len(cardinalities), np.int64), np.ones(len(cardinalities), np.bool_))
    scratch = *np.zeros((3, len(cardinalities)), np.int64), np.zeros(len(tables.kinds), np.bool_)
    tolerance = _ROUNDED if bayesian else _EXACT
    count = _peel(cardinalities, scope_ptr, scopes, tables, tolerance, found, *scratch)
    return found._replace(factors=found.factors[:count])


@kernel(allocates=False)
def _peel(
    cardinalities: np.ndarray,
    scope_ptr: np.ndarray,
    scopes: np.ndarray,
    tables: Tables,
    tolerance: float,
    found: Families,
    degree: np.ndarray,
    holders: np.ndarray,
    queue: np.ndarray,
    normalised: np.ndarray,
) -> int:
    # `holders` sums the factors that hold a variable, which names the last one that is left.
    for f in range(len(scope_ptr) - 1):
        for k in range(scope_ptr[f], scope_ptr[f + 1]):
            degree[scopes[k]] += 1
            holders[scopes[k]] += f
    head, tail, count = 0, 0, 0
    for v in range(len(degree)):
        if degree[v] == 1:
            queue[tail] = v
            tail += 1
    while head < tail:
        v = queue[head]
        head += 1
        f = holders[v]
        if degree[v] != 1 or scopes[scope_ptr[f + 1] - 1] != v:
            continue
        t, worst = tables.ids[f], 0.0
        if tables.kinds[t] == DENSE and not normalised[t]:
            for row in range(tables.ptr[t], tables.ptr[t + 1], cardinalities[v]):
                total = 0.0
                for j in range(row, row + cardinalities[v]):
                    total += tables.values[j]
                worst = max(worst, abs(total - 1))
        if worst > tolerance:
            continue
        normalised[t] = True
        found.factors[count], found.anchored[v] = f, False
        count += 1
        for k in range(scope_ptr[f], scope_ptr[f + 1]):
            degree[scopes[k]] -= 1
            holders[scopes[k]] -= f
            if degree[scopes[k]] == 1:
                queue[tail] = scopes[k]
                tail += 1
    return count


@kernel(allocates=False)
def add_ancestors(
    families: np.ndarray, scope_ptr: np.ndarray, scopes: np.ndarray, needed: np.ndarray, kept: np.ndarray
) -> None:
    """Mark the ancestors of the `needed` variables too, and say which of the `families` are `kept`."""
    for f in families:
        kept[f] = needed[scopes[scope_ptr[f + 1] - 1]]
        if kept[f]:
            for k in range(scope_ptr[f], scope_ptr[f + 1] - 1):
                needed[scopes[k]] = True
