"""The sizes of a model's numbers, which set the precision of its messages and the noise of its search.

Large constants are taken out first, since they would drown the digits of the ordinary costs.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from distbp.discrete.gap import HUGE, Yardstick, least_costs, lower_quartile, ordinary_step, sample_tables
from distbp.discrete.pairwise.model import LARGE, PairwiseModel, holds
from distbp.discrete.pairwise.terms import TABLE, Coupling, finite_range
from partitioners._core.segments import lengths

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
    ptr = _table_ptr(coupling)
    weights = coupling.weights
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


_SAMPLE = 4096
# float32 has seven digits, and messages should keep three of a typical pairwise cost.
_SINGLE_RANGE = 1e4
# With fewer labels the messages take little of the memory and the time, and do not repay more kernels.
_SINGLE_LABELS = 4


class Scales(NamedTuple):
    typical: float  # the spread of an ordinary edge's costs
    fine: float  # the same, but with huge costs left out
    steep: bool  # messages can be huge, though finite
    penalty: float  # above the energy that breaking a hard constraint could save
    integral: bool  # every energy is a whole number
    dtype: Any  # of the messages
    fewest_labels: int
    yardstick: Yardstick


def scales_of(model: PairwiseModel, yardstick: Yardstick) -> Scales:
    """Measure a model."""
    _, _, weights, tables, _ = model.coupling
    (unary, hard_unary), (weight, hard_weight), (entry, hard_entry) = (
        finite_range(array, "costs") for array in (model.costs, weights, tables)
    )
    total = unary * model.n_variables + weight * entry * len(weights)
    hard = hard_unary or hard_weight or hard_entry
    typical = _typical_spread(model)
    huge = HUGE * yardstick.step
    fine = typical if typical < huge else yardstick.step
    steep = weight * entry > huge or (hard and unary > huge)
    fewest = int(lengths(model.label_ptr).min())
    single = (
        len(model.costs) > LARGE
        and fewest >= _SINGLE_LABELS
        and fine > 1e-20
        and total < 1e30
        and max(_typical_offset(model), weight * entry) < _SINGLE_RANGE * fine
    )
    integral = total < 2**52 and all(_whole(array) for array in (weights, tables, model.costs))
    penalty = 2 * total + 4 * typical if hard else math.inf
    dtype = np.float32 if single else np.float64
    return Scales(typical, fine, steep, penalty, integral, dtype, fewest, yardstick)


def _sample(array: np.ndarray) -> np.ndarray:
    # An odd stride does not fall in step with rows of 2, 4 or 64 labels.
    return array[:: len(array) // _SAMPLE | 1]


def _typical_spread(model: PairwiseModel) -> float:
    kind, _, weights, tables, _ = model.coupling
    weights = np.abs(_sample(weights))
    entries = _sample(tables)
    weights = weights[(weights > 0) & (weights < np.inf)]
    entries = entries[entries < np.inf]
    if not (len(weights) and len(entries) and np.ptp(entries)):
        return 1.0
    spread = 2 * np.abs(entries - np.median(entries)).mean() if kind == TABLE else entries.max()
    return float(np.median(weights) * spread)


def _typical_offset(model: PairwiseModel) -> float:
    """Return the size of an ordinary node's least cost."""
    first = _sample(model.label_ptr[:-1])[::64]
    stop = _sample(model.label_ptr[1:])[::64]
    return float(np.median([abs(float(model.costs[a:b].min())) for a, b in zip(first, stop, strict=True)]))


def _whole(array: np.ndarray) -> bool:
    return holds(np.int64, array) or (array.max() == np.inf and holds(np.int64, array[array < np.inf]))


def has_weak_data(model: PairwiseModel) -> bool:
    """Say whether most nodes care little for their label, beside an edge. All have the same labels."""
    costs = _sample(model.costs.reshape(model.n_variables, -1)).astype(np.float64)
    return bool(np.median(costs.max(axis=1) < costs.min(axis=1) + _typical_spread(model) / 20))
