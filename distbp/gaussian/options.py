"""The options of the linear solvers."""

import math
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, Self

from distbp.errors import InputError
from distbp.gaussian.method_table import METHODS
from distbp.options import check_choice, check_number
from distbp.runtime.options import RunOptions


@dataclass(frozen=True, kw_only=True)
class MatrixOptions(RunOptions):
    """What solves and variances share. `c` is None when it is to be chosen from the matrix."""

    method: str = "auto"
    c: Any = None
    grid: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.c, str):
            if self.c != "auto":
                raise InputError(f"c must be a number, a matrix of edge weights or 'auto', not {self.c!r}")
            object.__setattr__(self, "c", None)
        if isinstance(self.c, Real) and (isinstance(self.c, bool) or not 0 < abs(float(self.c)) < math.inf):
            raise InputError(f"c must be a finite number other than zero, not {self.c!r}")
        super().__post_init__()
        if self.grid is not None:
            if not isinstance(self.grid, tuple | list):
                raise InputError(f"grid must be a shape such as (300, 200), not {self.grid!r}")
            for side in self.grid:
                check_number("each side of grid", side, 1, whole=True)

    @classmethod
    def for_matrix(cls, A: Any, keywords: dict[str, Any]) -> Self:
        """Parse a caller's keywords. A gallery problem brings its own `grid`."""
        if keywords.get("grid") is None:
            keywords = {**keywords, "grid": getattr(A, "grid", None)}
        return cls.parse(keywords)

    def check_grid(self, size: int) -> None:
        """Refuse a `grid` that has not a point for each unknown."""
        if self.grid is not None and math.prod(self.grid) != size:
            raise InputError(
                f"the grid has {math.prod(self.grid):,} points, but the matrix has {size:,} rows"
            )


@dataclass(frozen=True, kw_only=True)
class SolveOptions(MatrixOptions):
    """The options of `distbp.solve`."""

    atol: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("method", self.method, ("auto", *METHODS))
        check_number("atol", self.atol, 0)
        if self.method == "auto":
            return
        unmet = self.demands - METHODS[self.method].takes
        for name in sorted(unmet - {"async", "any c"}):
            raise InputError(f"the option {name} does not apply to method {self.method!r}")
        if "async" in unmet:
            others = ", ".join(name for name, listing in METHODS.items() if "async" in listing.takes)
            raise InputError(f"method {self.method!r} runs in rounds; async needs one of {others}")
        if unmet:
            raise InputError(f"method {self.method!r} takes one number from 1 up as c, not {self.c!r}")

    @cached_property
    def demands(self) -> frozenset[str]:
        """What a method must take to obey these options; "any c" is one below 1, or one for each edge."""
        wanted = {
            "c": self.c is not None,
            "any c": not (self.c is None or (isinstance(self.c, Real) and float(self.c) >= 1)),
            "sweep": self.sweep != "sequential",
            "damping": bool(self.damping) or (self.damping == 0 and self.method == "auto"),
            "async": self.schedule == "async",
        }
        return frozenset(name for name, demanded in wanted.items() if demanded)
