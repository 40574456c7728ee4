"""A model whose energy is a sum of whole costs, which may be far too large to exponentiate."""

import math
from typing import Any

import numpy as np

from distbp.discrete.model.network import Model

# Up to this, a table's entry gives its cost back to the unit.
LARGEST_COST = 1e14
_LARGEST_EXPONENT = 700


class WeightedModel(Model):
    """Its tables hold exp(-cost / unit), with the least power of two for `unit` that keeps them above 0."""

    @classmethod
    def from_costs(
        cls, cardinalities: np.ndarray, scope_ptr: np.ndarray, scope_vars: np.ndarray, costs: np.ndarray
    ) -> "WeightedModel":
        largest = costs.max(initial=_LARGEST_EXPONENT, where=costs < np.inf)
        unit = 2.0 ** math.ceil(math.log2(largest / _LARGEST_EXPONENT))
        model = cls.from_flat(cardinalities, scope_ptr, scope_vars, np.exp(-costs / unit))
        assert isinstance(model, WeightedModel)
        vars(model)["unit"] = unit
        return model

    def in_units(self, logs: Any) -> Any:
        return np.rint(self.unit * logs)
