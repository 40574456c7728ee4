"""The sizes of a model's numbers, which set the precision of its messages and the noise of its search."""

import math
from typing import Any, NamedTuple

import numpy as np

from distbp.discrete.factors import lengths
from distbp.discrete.gap import Yardstick
from distbp.discrete.labelling.levelling import HUGE
from distbp.discrete.labelling.pairwise import LARGE, PairwiseModel, holds
from distbp.discrete.labelling.terms import TABLE, finite_range
from partitioners._core.lanes import Like, lanes_for

_SAMPLE = 4096
# float32 has seven digits, and messages should keep three of a typical pairwise cost.
_SINGLE_RANGE = 1e4


class Scales(NamedTuple):
    typical: float  # the spread of an ordinary edge's costs
    fine: float  # the same, but with huge costs left out
    steep: bool  # messages can be huge, though finite
    penalty: float  # above the energy that breaking a hard constraint could save
    integral: bool  # every energy is a whole number
    dtype: Any  # of the messages
    fewest_labels: int
    yardstick: Yardstick

    @property
    def like(self) -> Like:
        return lanes_for(self.fewest_labels, self.dtype)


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
    single = (
        len(model.costs) > LARGE
        and fine > 1e-20
        and total < 1e30
        and max(_typical_offset(model), weight * entry) < _SINGLE_RANGE * fine
    )
    integral = total < 2**52 and all(_whole(array) for array in (weights, tables, model.costs))
    fewest = int(lengths(model.label_ptr).min())
    penalty = 2 * total + 4 * typical if hard else math.inf
    dtype = np.float32 if single else np.float64
    return Scales(typical, fine, steep, penalty, integral, dtype, fewest, yardstick)


def _sample(array: np.ndarray) -> np.ndarray:
    # An odd stride does not fall in step with rows of 2, 4 or 64 labels.
    return array[:: len(array) // _SAMPLE | 1]


def _typical_spread(model: PairwiseModel) -> float:
    kind, _, weights, tables, _ = model.coupling
    weights, entries = np.abs(_sample(weights)), _sample(tables)
    weights, entries = weights[(weights > 0) & (weights < np.inf)], entries[entries < np.inf]
    if not (len(weights) and len(entries) and np.ptp(entries)):
        return 1.0
    spread = 2 * np.abs(entries - np.median(entries)).mean() if kind == TABLE else entries.max()
    return float(np.median(weights) * spread)


def _typical_offset(model: PairwiseModel) -> float:
    """Return the size of an ordinary node's least cost."""
    first, stop = _sample(model.label_ptr[:-1])[::64], _sample(model.label_ptr[1:])[::64]
    return float(np.median([abs(float(model.costs[a:b].min())) for a, b in zip(first, stop, strict=True)]))


def _whole(array: np.ndarray) -> bool:
    return holds(np.int64, array) or (array.max() == np.inf and holds(np.int64, array[array < np.inf]))
