"""Takes large constants out of a pairwise model, since they would drown the digits of its ordinary costs."""

import math
from dataclasses import replace

import numpy as np

from distbp.discrete.factors import lengths
from distbp.discrete.gap import Yardstick, least_costs, lower_quartile, ordinary_step, sample_tables
from distbp.discrete.labelling.pairwise import PairwiseModel
from distbp.discrete.labelling.terms import TABLE, Coupling, finite_range

# A cost of this many ordinary steps is huge: its rounding errors come near the default tolerance.
HUGE = 1e5
_SAMPLED_WEIGHTS = 4096


def levelled(model: PairwiseModel) -> tuple[PairwiseModel, Yardstick]:
    """Return the model with no huge least cost in any term, and the yardstick that holds what was removed."""
    step = _step(model)
    costs, coupling, removed = model.costs, model.coupling, []
    if finite_range(costs, "costs")[0] > HUGE * step:
        least = least_costs(model.label_ptr, costs)
        if np.abs(least).max() > HUGE * step:
            costs = costs - least.repeat(lengths(model.label_ptr))
            removed.append(least)
    if coupling.kind == TABLE and len(model.edges) and np.isfinite(coupling.weights).all():
        least = _least_pair_costs(coupling)
        if np.abs(least).max() > HUGE * step:
            coupling = _from_zero(coupling)
            removed.append(least)
    offset = math.fsum(np.concatenate([[0.0], *removed]))
    yardstick = Yardstick(step, model.n_variables + len(model.edges), offset)
    return replace(model, costs=costs, coupling=coupling) if removed else model, yardstick


def _table_ptr(coupling: Coupling) -> np.ndarray:
    starts = coupling.starts.reshape(-1) if coupling.kind == TABLE else [0]
    return np.append(starts, len(coupling.tables))


def _step(model: PairwiseModel) -> float:
    step = ordinary_step(*sample_tables(model.label_ptr, model.costs))
    if len(model.edges):
        coupling = model.coupling
        weight = lower_quartile(np.abs(coupling.weights[:: len(model.edges) // _SAMPLED_WEIGHTS | 1]))
        step = min(step, weight * ordinary_step(*sample_tables(_table_ptr(coupling), coupling.tables)))
    return step if 0 < step < math.inf else 1.0


def _least_pair_costs(coupling: Coupling) -> np.ndarray:
    ptr, weights = _table_ptr(coupling), coupling.weights
    entries = least_costs(ptr, coupling.tables)[::2]
    if weights.min() < 0:
        entries = np.where(weights < 0, np.maximum.reduceat(coupling.tables, ptr[:-1])[::2], entries)
    return weights * entries


def _from_zero(coupling: Coupling) -> Coupling:
    _, _, weights, tables, starts = coupling
    ptr = _table_ptr(coupling)
    rising = tables - least_costs(ptr, tables).repeat(lengths(ptr))
    if weights.min() >= 0:
        return coupling._replace(tables=rising)
    # A negative weight favours the greatest entry, and its table has no infinite one.
    finite = np.where(tables < np.inf, tables, 0.0)
    falling = np.maximum.reduceat(finite, ptr[:-1]).repeat(lengths(ptr)) - finite
    starts = starts + len(tables) * (weights < 0)[:, None]
    return coupling._replace(weights=np.abs(weights), tables=np.concatenate([rising, falling]), starts=starts)
