"""The cost of a pair of neighbouring labels: as users state it, and as the kernels read it."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from distbp.errors import InputError

# How a message is computed: from the labels within `reach`, by a distance transform, or from a table.
BAND, LINEAR, QUADRATIC, TABLE = range(4)
# The widest band, and so the margin that shifted loads need on either side of a vector of labels.
PAD = 16
_WIDEST_LINEAR_BAND = 6
LARGEST_COST = 1e100


@dataclass(frozen=True, eq=False)
class Potts:
    """The cost ``weight`` for labels that differ, and 0 for equal ones.

    In every term, `weight` is a number or one per edge; `grid_model` and `graph_model` say how.

    Examples
    --------
    >>> Potts(2).table(2).tolist()
    [[0.0, 1.0], [1.0, 0.0]]
    """

    weight: Any = 1.0

    def profile(self, distances: np.ndarray) -> np.ndarray:
        """Return the cost of each distance between labels, before weighting."""
        return np.minimum(distances, 1.0)

    def table(self, labels: int) -> np.ndarray:
        """Return the cost of each pair of labels, before weighting."""
        return self.profile(np.abs(np.subtract.outer(np.arange(labels), np.arange(labels))))


@dataclass(frozen=True, eq=False)
class TruncatedLinear(Potts):
    """The cost ``weight * min(|a - b|, cap)``.

    Examples
    --------
    >>> TruncatedLinear(weight=6, cap=2).table(4)[0].tolist()
    [0.0, 1.0, 2.0, 2.0]
    """

    cap: float = math.inf

    def __post_init__(self) -> None:
        if isinstance(self.cap, bool) or not isinstance(self.cap, Real) or not self.cap >= 0:
            raise InputError(f"cap must be a number from 0 up, not {self.cap!r}")

    def profile(self, distances: np.ndarray) -> np.ndarray:
        return np.minimum(distances, float(self.cap))


@dataclass(frozen=True, eq=False)
class TruncatedQuadratic(TruncatedLinear):
    """The cost ``weight * min((a - b)**2, cap)``.

    Examples
    --------
    >>> TruncatedQuadratic(weight=2, cap=5).table(4)[0].tolist()
    [0.0, 1.0, 4.0, 5.0]
    """

    def profile(self, distances: np.ndarray) -> np.ndarray:
        return np.minimum(distances**2, float(self.cap))


@dataclass(frozen=True, eq=False)
class Table:
    """The cost ``weight * costs[a, b]``, where a is the label of the edge's first node.

    `costs` is one labels x labels table for all edges, or one per edge. ``inf`` forbids a pair.

    Examples
    --------
    >>> never_falls = Table([[0, 0], [np.inf, 0]])
    """

    costs: Any
    weight: Any = 1.0


class Coupling(NamedTuple):
    """Edge e costs ``weights[e]`` times an entry of `tables`.

    For a `TABLE`, the rows by the label of the edge's first and second node begin at `starts[e]`, or at
    `starts[0]` if there is only one. Otherwise `tables` is one row, of the cost of the differences from
    1 - labels to labels - 1, and is constant from the distance `reach` on.
    """

    kind: int
    reach: int
    weights: np.ndarray
    tables: np.ndarray
    starts: np.ndarray


def by_distance(term: Potts, labels: int, weights: np.ndarray) -> Coupling:
    """Return the coupling of a term that depends only on the distance between labels."""
    if len(weights) and not 0 <= weights.min() <= weights.max() < math.inf:
        # The distance transforms assume that equal labels are cheapest and that costs are finite.
        return by_tables(term.table(labels)[None], weights)
    row = term.profile(np.abs(np.arange(1 - labels, labels)))
    reach = max(1, int(np.argmax(row[labels - 1 :])))
    if isinstance(term, TruncatedQuadratic):
        kind = QUADRATIC if reach > PAD else BAND
    else:
        kind = LINEAR if reach > _WIDEST_LINEAR_BAND else BAND
    return Coupling(kind, reach, weights, row, np.full((1, 2), labels - 1))


def by_tables(tables: np.ndarray, weights: np.ndarray) -> Coupling:
    """Return the coupling of one square table, or of one per edge."""
    if ((weights < 0) & np.isinf(tables).any(axis=(1, 2))).any() or (
        np.isinf(weights) & (tables < 0).any(axis=(1, 2))
    ).any():
        raise InputError(
            "a weight times a table entry is minus infinity; use +inf to forbid a pair of labels"
        )
    both = np.stack([tables, tables.transpose(0, 2, 1)], axis=1)
    starts = np.arange(2 * len(tables)).reshape(-1, 2) * math.prod(tables.shape[1:])
    return Coupling(TABLE, 0, weights, both.reshape(-1), starts)


def finite_range(array: np.ndarray, what: str) -> tuple[float, bool]:
    """Return the largest finite magnitude and whether +inf occurs. Refuse NaN, -inf and overflowing sums."""
    low, high = float(array.min(initial=0)), float(array.max(initial=0))
    hard = high == math.inf
    if hard:
        high = float(array.max(initial=0, where=array < math.inf))
    if not (low >= -LARGEST_COST and high <= LARGEST_COST):
        wrong = ~(np.abs(array) <= np.float64(LARGEST_COST)) & (array != math.inf)
        place = np.unravel_index(np.argmax(wrong), array.shape)
        raise InputError(
            f"{what}{list(map(int, place)) or ''} is {array[place]}; it must be a number "
            f"within ±{LARGEST_COST:g}, or +inf for a hard constraint"
        )
    return max(-low, high), hard
