"""The memory that a sharded solve needs over all its processes, and the refusal of one that will not fit."""

from typing import NamedTuple

from distbp.errors import InputError
from distbp.gaussian.multilevel.method import hierarchy_bytes
from distbp.runtime.resources import format_bytes

_ACTOR_BYTES = 4e8


class Budget(NamedTuple):
    """What a solve of `size` unknowns may use. `vectors` counts those that the driver holds whole."""

    allowed: float
    size: int
    workers: int
    vectors: int = 0

    def sharded(self, entries: float, smoothed: bool = False, boundary: float | None = None) -> float:
        """Estimate the peak. `boundary` is the ranges' share of boundary nodes, if the rows are to move."""
        rows = 12 * entries + 12 * self.size
        # A block lets go of its rows before it makes the vectors of conjugate gradients.
        peak = hierarchy_bytes(self.size, int(entries), smoothed) + max(16 * self.size, rows - 48 * self.size)
        if boundary is not None:
            peak = max(peak + rows, (3 + 8 * boundary) * rows)
        return peak + 16 * self.size * self.vectors + _ACTOR_BYTES * self.workers

    def whole(self, entries: float) -> float:
        """Estimate what it takes to build the system on the driver, before any method has its share."""
        return 24 * entries + 32 * self.size

    def check(self, entries: float, smoothed: bool = False, boundary: float | None = None) -> None:
        """Raise an `InputError` if a sharded solve cannot fit."""
        moving = "" if boundary is None else ", or partitioner='contiguous' to leave the rows where they are"
        self.refuse(self.sharded(entries, smoothed, boundary), f"use a cluster with more nodes{moving}")

    def refuse(self, needed: float, remedy: str) -> None:
        """Raise an `InputError` if `needed` bytes are too many."""
        if needed > self.allowed:
            raise InputError(
                f"this problem of {self.size:,} unknowns needs about {format_bytes(needed)} "
                f"({needed / self.size:,.0f} bytes an unknown), but {format_bytes(self.allowed)} are "
                f"allowed; {remedy}"
            )
