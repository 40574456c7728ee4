"""What `most_probable` returns."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from distbp.results import RunResult


@dataclass(frozen=True, repr=False, eq=False)
class Labelling(RunResult):
    """The best assignment found. ``result[variable]`` is one variable's or node's label.

    Attributes
    ----------
    assignment : ndarray of int
        In the grid's shape, or else one state index per variable or node.
    energy : float
        The assignment's total cost: minus the natural log of its unnormalised probability.
    lower_bound : float
        No assignment has less energy.
    optimal : bool
        Whether the two meet within ``rtol``.
    reason : str
        Why the run ended.
    min_marginals : ndarray or None
        On request, each label's belief above that of the node's best, with labels on the last axis.
    unique : bool or None
        With them, whether every node has a single best label.
    """

    assignment: np.ndarray
    energy: float
    lower_bound: float
    optimal: bool
    ibound: int | None = None
    min_marginals: np.ndarray | None = None
    unique: bool | None = None
    _model: Any = None

    def __getitem__(self, variable: Any) -> int:
        return int(self.assignment.reshape(-1)[self._model.index(variable)])

    __iter__ = None
