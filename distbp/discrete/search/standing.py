"""How far the best assignment of a search is from its bound."""

import math
from typing import NamedTuple

import numpy as np

from distbp.discrete.gap import Yardstick

# A gap within this share of the energy is the rounding of reparameterised costs.
_ROUNDING = 1e-12
# Costs may miss a multiple of the grain by this share of it, in all.
_OFF_GRAIN = 1e-5


class Standing(NamedTuple):
    """The best energy is `excess` above the tables' `offset`. Energies differ by multiples of any `grain`."""

    yardstick: Yardstick
    rtol: float
    grain: float
    bound: float
    offset: float = 0.0
    excess: float = math.inf

    def at(self, excess: float) -> "Standing":
        return self._replace(excess=excess)

    @property
    def energy(self) -> float:
        return self.offset + self.excess

    @property
    def open(self) -> float:
        """The most by which the energy could still fall."""
        room = max(0.0, self.energy - self.bound)
        if self.grain and room < math.inf:
            return self.grain * math.floor(room / self.grain + 10 * _OFF_GRAIN)
        return room

    @property
    def gap(self) -> float:
        return self.yardstick.gap(self.energy, self.energy - self.open) if self.open < math.inf else math.inf

    @property
    def optimal(self) -> bool:
        return self.gap <= max(self.rtol, _ROUNDING)

    @property
    def details(self) -> dict[str, float]:
        """The energy and the bound in the caller's own costs."""
        bound = self.energy - self.open if self.open < math.inf else self.bound
        return {"energy": self.energy + self.yardstick.offset, "lower_bound": bound + self.yardstick.offset}


def grain_of(costs: np.ndarray, terms: int, step: float) -> float:
    """Return a number of which all the finite costs of so many terms are multiples, or 0."""
    sizes = costs[(costs > _ROUNDING * step) & (costs < np.inf)]
    for grain in (sizes.min(initial=np.inf), 1.0) if len(sizes) else ():
        parts = sizes[:1000] / grain, sizes / grain
        fits = (np.abs(part - np.rint(part)).max() * terms < _OFF_GRAIN for part in parts)
        if sizes.min() >= grain / 2 and sizes.max() < 1e10 * grain and all(fits):
            return float(grain)
    return 0.0
