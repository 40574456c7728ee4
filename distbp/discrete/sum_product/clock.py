"""A block's sense of time: work in slices, and a forecast of whether the rest will be in time."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from distbp.discrete.planning.plan import OPERATIONS_PER_SECOND
from distbp.discrete.sum_product.parts import Stage
from distbp.runtime.block import Block

# Operations between two looks at the clock, which is also when a signal is seen.
_SLICE = 2e7
# The share of the time so far that freeing memory and making the result may take.
_CLOSING = 0.02


class Clock:
    """Hands out clusters in slices, and foresees from the pace so far whether the rest will be in time."""

    def __init__(self, block: Block, visit_work: np.ndarray, punctual: bool) -> None:
        self._deadline, self._work = block.control.deadline, visit_work
        self._punctual = punctual
        self._operations, self._seconds = _SLICE, _SLICE / OPERATIONS_PER_SECOND
        self._owed = 0.0

    def expect(self, stages: list[Stage]) -> None:
        """Note visits that must be made before there is an answer."""
        self._owed += sum(self._work[stage.clusters].sum() for stage in stages)

    def spare(self, operations: float = 0.0, margin: float = 2.0) -> float:
        """Return the seconds that would be left after the visits still owed and this much more work.

        The `margin` on what is owed covers the gathering of the answer.
        """
        needed = (margin * self._owed + operations) * self._seconds / self._operations
        return self._deadline.remaining - needed - (margin - 1) * _CLOSING * self._deadline.elapsed

    @property
    def late(self) -> bool:
        return self._punctual and self._owed > _SLICE and self.spare(margin=1.0) < 0

    def split(self, clusters: np.ndarray) -> list[tuple[np.ndarray, float]]:
        """Return runs of the clusters, each with its operations."""
        done = np.concatenate([[0.0], np.cumsum(self._work[clusters])])
        ends = [0, *(np.flatnonzero(np.diff(done[1:] // _SLICE)) + 1).tolist(), len(clusters)]
        return [(clusters[a:b], done[b] - done[a]) for a, b in pairwise(ends)]

    def timed(self, slices: list[tuple[np.ndarray, float]], owed: bool) -> Iterator[np.ndarray]:
        for clusters, operations in slices:
            start = self._deadline.elapsed
            yield clusters
            self._seconds += self._deadline.elapsed - start
            self._operations += operations
            self._owed -= operations * owed
