"""The options of the linear solvers."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

from distbp.errors import InputError
from distbp.options import check_choice, check_number
from distbp.resources import usable_memory
from distbp.runtime.options import RunOptions

METHODS = ("auto", "min-sum", "multilevel", "exact", "jacobi", "gauss-seidel")

_INAPPLICABLE = {
    "min-sum": (),
    "multilevel": ("sweep", "damping"),
    "exact": ("c", "sweep", "damping"),
    "jacobi": ("c", "sweep"),
    "gauss-seidel": ("c", "sweep"),
}


def driver_memory(options: RunOptions, share: float = 1.0) -> float:
    """Return the bytes allowed for arrays that only this process holds, however large the cluster is."""
    return share * usable_memory() if options.memory_limit is None else options.memory_limit


@dataclass(frozen=True, kw_only=True)
class SolveOptions(RunOptions):
    """The options of `distbp.solve`. `c` is None when it is to be chosen from the matrix."""

    method: str = "auto"
    atol: float = 0.0
    c: Any = None
    grid: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("method", self.method, METHODS)
        check_number("atol", self.atol, 0)
        if self.grid is not None:
            if not isinstance(self.grid, tuple | list):
                raise InputError(f"grid must be a shape such as (300, 200), not {self.grid!r}")
            for side in self.grid:
                check_number("each side of grid", side, 1, whole=True)
        if isinstance(self.c, str):
            if self.c != "auto":
                raise InputError(f"c must be a number, a matrix of edge weights or 'auto', not {self.c!r}")
            object.__setattr__(self, "c", None)
            object.__setattr__(self, "given", self.given - {"c"})
        if isinstance(self.c, Real) and (isinstance(self.c, bool) or not 0 < abs(float(self.c)) < math.inf):
            raise InputError(f"c must be a finite number other than zero, not {self.c!r}")
        if self.method != "auto":
            self.reject(*_INAPPLICABLE[self.method], because=f"to method {self.method!r}")
        if self.method in ("multilevel", "exact") and self.schedule == "async":
            raise InputError(
                f"method {self.method!r} runs in rounds; async needs min-sum, jacobi or gauss-seidel"
            )
        if self.method == "multilevel" and not self.multilevel_takes_c:
            raise InputError(f"method 'multilevel' takes one number from 1 up as c, not {self.c!r}")

    @property
    def multilevel_takes_c(self) -> bool:
        """Whether `c` is one that the multilevel smoother can use."""
        return self.c is None or (isinstance(self.c, Real) and float(self.c) >= 1)
