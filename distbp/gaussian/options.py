"""The options of the linear solvers."""

import math
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, Self

import numpy as np

from distbp.errors import InputError
from distbp.gaussian.matrix.near_null_space import Hint, table
from distbp.gaussian.method_table import METHODS
from distbp.options import check_choice, check_number
from distbp.runtime.options import RunOptions

_LARGEST_BLOCK = 64
_OF_NODES = "block_size", "coordinates", "near_null_space"


@dataclass(frozen=True, kw_only=True)
class MatrixOptions(RunOptions):
    """What solves and variances share. `c` is None when it is to be chosen from the matrix."""

    method: str = "auto"
    c: Any = None
    grid: tuple[int, ...] | None = None
    block_size: int | None = None
    coordinates: Any = None
    near_null_space: Any = None

    def __post_init__(self) -> None:
        if isinstance(self.c, str):
            if self.c != "auto":
                raise InputError(f"c must be a number, a matrix of edge weights or 'auto', not {self.c!r}")
            object.__setattr__(self, "c", None)
        if isinstance(self.c, Real) and (isinstance(self.c, bool) or not 0 < abs(float(self.c)) < math.inf):
            raise InputError(f"c must be a finite number other than zero, not {self.c!r}")
        super().__post_init__()
        check_number("block_size", self.block_size, 1, _LARGEST_BLOCK, whole=True)
        if self.coordinates is not None and self.near_null_space is not None:
            raise InputError("give coordinates or near_null_space, not both: the first only makes the second")
        for name in ("coordinates", "near_null_space"):
            values = getattr(self, name)
            if not (values is None or (name == "coordinates" and callable(values))):
                object.__setattr__(self, name, table(values, name))
        if self.grid is not None:
            if not isinstance(self.grid, tuple | list):
                raise InputError(f"grid must be a shape such as (300, 200), not {self.grid!r}")
            for side in self.grid:
                check_number("each side of grid", side, 1, whole=True)

    @classmethod
    def for_matrix(cls, A: Any, keywords: dict[str, Any]) -> Self:
        """Parse a caller's keywords. A gallery problem brings its own `grid` and nodes."""
        if keywords.get("grid") is None:
            keywords = {**keywords, "grid": getattr(A, "grid", None)}
        if all(keywords.get(name) is None for name in _OF_NODES):
            keywords = keywords | {name: getattr(A, name, None) for name in _OF_NODES}
        return cls.parse(keywords)

    @property
    def of_nodes(self) -> dict[str, Any]:
        """The options that describe the nodes, by name."""
        return {name: getattr(self, name) for name in _OF_NODES}

    def check_grid(self, size: int) -> None:
        """Refuse a `grid` that has not a point for each unknown, and the like for the nodes' options."""
        self.hint(size, slice(0))
        if self.grid is not None and math.prod(self.grid) != size:
            raise InputError(
                f"the grid has {math.prod(self.grid):,} points, but the matrix has {size:,} rows"
            )

    def hint(self, size: int, rows: Any) -> Hint:
        """Return what the options say of the near-null space at some `rows` of a matrix of this `size`."""
        block_size, points, vectors = self.block_size, self.coordinates, self.near_null_space
        if block_size and size % block_size:
            raise InputError(f"the matrix has {size:,} rows, which is no multiple of {block_size=}")
        if vectors is not None:
            if len(vectors) != size or vectors.shape[1] > _LARGEST_BLOCK:
                raise InputError(
                    f"near_null_space has shape {vectors.shape}, but needs a row for each of the {size:,} "
                    f"unknowns, and at most {_LARGEST_BLOCK} columns"
                )
            return Hint(block_size, vectors[rows])
        if points is None or callable(points):
            return Hint(block_size, locate=points)
        block_size = block_size or size // len(points)
        if len(points) * block_size != size or block_size > _LARGEST_BLOCK or points.shape[1] > 3:
            raise InputError(
                f"coordinates has shape {points.shape}, but needs up to 3 columns and a row for each node, "
                f"where the {size:,} unknowns are "
                + (f"{block_size} a node" if self.block_size else "equally many a node")
            )
        ids = np.arange(*rows.indices(size)) if isinstance(rows, slice) else rows
        return Hint(block_size, points.take(ids // block_size, axis=0), positions=True)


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
        if self.schedule == "async" and (other := METHODS[self.method].asynchronous):
            object.__setattr__(self, "method", other)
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
