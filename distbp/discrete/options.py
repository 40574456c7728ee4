"""The options of `marginals` and `most_probable`."""

from dataclasses import dataclass
from typing import Any, Self

from distbp.errors import InputError
from distbp.options import check_choice, check_flag, check_number
from distbp.runtime.options import RunOptions
from distbp.runtime.run import Run

MARGINAL_METHODS = ("auto", "ijgp", "bp", "mini-clustering", "exact")
CONSTRUCTIONS = ("partition", "grouping")
DEFAULT_IBOUND = 10
MAP_METHODS = ("auto", "min-sum", "join-graph")
REWEIGHTINGS = ("auto", "tree-reweighted", "convex", "plain")
_MIN_SUM_ONLY = ("c", "sweep", "damping", "min_marginals", "schedule", "max_staleness")


@dataclass(frozen=True, kw_only=True)
class JoinGraphOptions(RunOptions):
    """What the join-graph engine is told, whatever it is asked."""

    anytime = True

    method: str = "auto"
    ibound: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("ibound", self.ibound, 1, 10**9, whole=True)

    @classmethod
    def of(cls, run: Run) -> Self:
        """Return a run's options, which must be of this kind."""
        assert isinstance(run.options, cls)
        return run.options


@dataclass(frozen=True, kw_only=True)
class MarginalOptions(JoinGraphOptions):
    """`marginals` describes these."""

    construction: str = "partition"
    order: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("method", self.method, MARGINAL_METHODS)
        check_choice("construction", self.construction, CONSTRUCTIONS)
        because = f'to method="{self.method}"'
        if self.method in ("bp", "exact"):
            self.reject("ibound", because=because)
        if self.method != "ijgp":
            self.reject("construction", because=because)
        if self.method in ("mini-clustering", "exact"):
            self.reject("rtol", "sweep", "damping", "maxiter", because=f"{because}, which makes two passes")
            if self.schedule == "async":
                raise InputError(
                    f'schedule="async" does not apply {because}, whose passes wait for each other'
                )


@dataclass(frozen=True, kw_only=True)
class MapOptions(JoinGraphOptions):
    """`most_probable` describes these."""

    c: Any = "auto"
    min_marginals: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("method", self.method, MAP_METHODS)
        if isinstance(self.c, str):
            check_choice("c", self.c, REWEIGHTINGS)
        check_flag("min_marginals", self.min_marginals)
        if self.method == "min-sum":
            self.reject("ibound", because='to method="min-sum"')

    @property
    def for_min_sum(self) -> list[str]:
        """The options whose values only min-sum can obey."""
        return [name for name in _MIN_SUM_ONLY if name in self.given]
