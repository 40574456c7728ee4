"""The options of `marginals`."""

from dataclasses import dataclass
from typing import Any

from distbp.errors import InputError
from distbp.options import check_choice, check_number
from distbp.runtime.options import RunOptions

METHODS = ("auto", "ijgp", "bp", "mini-clustering", "exact")
CONSTRUCTIONS = ("partition", "grouping")
DEFAULT_IBOUND = 10


@dataclass(frozen=True, kw_only=True)
class MarginalOptions(RunOptions):
    """`marginals` describes these."""

    method: str = "auto"
    ibound: int | None = None
    construction: str = "partition"
    order: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("method", self.method, METHODS)
        check_choice("construction", self.construction, CONSTRUCTIONS)
        check_number("ibound", self.ibound, 1, 10**9, whole=True)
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
