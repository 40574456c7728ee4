"""The memory that a sharded solve needs over all its processes, and the refusal of one that will not fit."""

from typing import NamedTuple

from distbp.errors import InputError
from distbp.gaussian.methods.multigrid.method import hierarchy_bytes
from distbp.resources import format_bytes

_ACTOR_BYTES = 4e8


class Budget(NamedTuple):
    """What a solve of `size` unknowns may use. `vectors` counts those that the driver holds whole."""

    allowed: float
    on_driver: float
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

    def check_whole(self, entries: float, remedy: str) -> None:
        """Raise an `InputError` if the driver cannot build the system, before any method has its share."""
        self._refuse(24 * entries + 32 * self.size, self.on_driver, remedy)

    def check(self, entries: float, smoothed: bool = False, boundary: float | None = None) -> None:
        """Raise an `InputError` if a sharded solve cannot fit."""
        moving = "" if boundary is None else ", or partitioner='contiguous' to leave the rows where they are"
        needed = self.sharded(entries, smoothed, boundary)
        self._refuse(needed, self.allowed, f"use a cluster with more nodes{moving}")
        remedy = "this process cannot hold whole vectors, so give output, and no b, x0, gather or checkpoint"
        self._refuse(16 * self.size * self.vectors, self.on_driver, remedy)

    def _refuse(self, needed: float, allowed: float, remedy: str) -> None:
        if needed > allowed:
            raise InputError(
                f"this problem of {self.size:,} unknowns needs about {format_bytes(needed)} "
                f"({needed / self.size:,.0f} bytes an unknown), but {format_bytes(allowed)} are "
                f"allowed; {remedy}"
            )
