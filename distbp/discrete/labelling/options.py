"""The options of `most_probable`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from distbp.errors import InputError
from distbp.options import check_choice, check_number
from distbp.runtime.options import RunOptions

METHODS = ("auto", "min-sum", "join-graph")
REWEIGHTINGS = ("auto", "tree-reweighted", "convex", "plain")
_MIN_SUM_ONLY = ("c", "sweep", "damping", "partitioner", "max_staleness", "checkpoint", "cluster", "delays")


@dataclass(frozen=True, kw_only=True)
class MapOptions(RunOptions):
    """`most_probable` describes these."""

    method: str = "auto"
    c: Any = "auto"
    min_marginals: bool = False
    ibound: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("method", self.method, METHODS)
        if isinstance(self.c, str):
            check_choice("c", self.c, REWEIGHTINGS)
        check_number("ibound", self.ibound, 1, 10**9, whole=True)
        if not isinstance(self.min_marginals, bool | np.bool_):
            raise InputError(f"min_marginals must be True or False, not {self.min_marginals!r}")
        if self.method == "min-sum":
            self.reject("ibound", because='to method="min-sum"')

    def for_min_sum(self) -> list[str]:
        """Return the options given that only min-sum can obey."""
        asked = {
            "min_marginals": self.min_marginals,
            "schedule": self.schedule == "async",
            "workers": self.workers,
            "blocks": (self.blocks or 1) > 1,
        }
        return [name for name in (*_MIN_SUM_ONLY, *asked) if asked.get(name, name in self.given)]
