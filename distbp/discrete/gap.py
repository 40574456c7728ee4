"""The least energy found, and its gap to the bound on a scale that huge costs do not stretch."""

import math
from typing import NamedTuple

import numpy as np

from distbp.discrete.model.factors import Factors
from distbp.results import Reason
from partitioners._core.segments import lengths, pointers, spans

_SAMPLED_ENTRIES, _FEWEST_SAMPLED = 1 << 16, 32
# A cost of this many ordinary steps is huge: its rounding errors come near the default tolerance.
HUGE = 1e5


class Minimum(NamedTuple):
    """What a search has found so far, as `Labelling` describes it. With no assignment, the energy is inf."""

    assignment: np.ndarray
    energy: float
    lower_bound: float
    reason: Reason
    method: str
    iterations: int = 0
    ibound: int | None = None
    min_marginals: np.ndarray | None = None
    unique: bool | None = None
    estimated: bool = False


class Yardstick(NamedTuple):
    """A model has this many `terms`, and leaving a term's best entry ordinarily costs `step` or more.

    `offset` is a constant that was taken out of the costs, and so of the energies measured here.
    """

    step: float
    terms: int
    offset: float = 0.0

    @classmethod
    def of(cls, factors: Factors, unit: float = 1.0) -> "Yardstick":
        """Measure tables of probabilities, whose costs are minus their logs times `unit`."""
        ptr, values = sample_tables(factors.table_ptr, factors.values)
        with np.errstate(divide="ignore"):
            step = ordinary_step(ptr, -np.log(values)) if len(values) else math.inf
        return cls(unit * step if step < math.inf else 1.0, max(1, factors.factor_count))

    def gap(self, energy: float, bound: float) -> float:
        """Return the gap over the size of the energy, which counts as at most one step for each term."""
        if energy <= bound:
            return 0.0
        size = max(min(abs(energy), abs(energy + self.offset)), min(1.0, self.step))
        return (energy - bound) / min(size, self.terms * self.step)


def sample_tables(ptr: np.ndarray, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the pointers and entries of evenly spaced tables, with only the start of a huge one."""
    count = len(ptr) - 1
    # An odd stride does not fall in step with rows of a grid.
    chosen = np.arange(0, count, min(len(entries) // _SAMPLED_ENTRIES, count // _FEWEST_SAMPLED) | 1)
    sizes = np.minimum(ptr[chosen + 1] - ptr[chosen], _SAMPLED_ENTRIES)
    return pointers(sizes), entries[spans(ptr[chosen], sizes)].astype(np.float64)


def least_costs(ptr: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """Return the least cost of each table, or 0 if it has no finite one."""
    least = np.minimum.reduceat(costs, ptr[:-1]).astype(np.float64)
    return np.where(least < np.inf, least, 0.0)


def ordinary_step(ptr: np.ndarray, costs: np.ndarray) -> float:
    """Return the lower quartile of the tables' rises from best to next best cost, or inf if all are flat."""
    least = least_costs(ptr, costs).repeat(lengths(ptr))
    rises = costs - least
    # Costs that differ only by rounding are a tie.
    rises[rises <= 4 * np.spacing(np.abs(least))] = np.inf
    return lower_quartile(np.minimum.reduceat(rises, ptr[:-1]))


def lower_quartile(sizes: np.ndarray) -> float:
    """Return that of the positive, finite sizes, or inf if there are none."""
    sizes = np.sort(sizes[(sizes > 0) & (sizes < np.inf)])
    return float(sizes[len(sizes) // 4]) if len(sizes) else math.inf
