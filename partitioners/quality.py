"""A partition, and the measures of how good it is."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from partitioners._core.segments import owners
from partitioners.graph import undirected


@dataclass(frozen=True, eq=False, repr=False)
class Partition:
    """A block for every node. The measures are computed when first read.

    Attributes
    ----------
    assignment : ndarray of int32
        The block of each node, in row order, or in the order of ``graph.nodes``.
    blocks : int
        The number of blocks. None of them is empty.
    method : str
        The partitioner's name, or ``"given"``.
    """

    assignment: np.ndarray
    blocks: int
    method: str
    _matrix: Any = field(repr=False)
    _node_weights: np.ndarray | None = None
    _weighted: bool = False

    @cached_property
    def sizes(self) -> np.ndarray:
        """The number of nodes in each block."""
        return np.bincount(self.assignment, minlength=self.blocks)

    @cached_property
    def balance(self) -> float:
        """The weight of the heaviest block over the mean; 1 is perfect."""
        loads = np.bincount(self.assignment, self._node_weights, minlength=self.blocks)
        return float(loads.max() / loads.mean()) if loads.any() else 1.0

    @property
    def cut(self) -> int:
        """The number of edges between blocks."""
        return self._crossing.nnz // 2

    @property
    def cut_weight(self) -> float:
        """The total weight of those edges; equal to `cut` unless edge weights were asked for."""
        return float(self._crossing.data.sum() / 2)

    @property
    def boundary(self) -> int:
        """The number of nodes that have a neighbour in another block."""
        return int(np.count_nonzero(np.diff(self._crossing.indptr)))

    @cached_property
    def _crossing(self) -> Any:
        import scipy.sparse as sp

        matrix = self._matrix
        rows = owners(matrix.indptr)
        crossing = np.flatnonzero(self.assignment[rows] != self.assignment[matrix.indices])
        ends = rows[crossing], matrix.indices[crossing]
        return undirected(sp.csr_array((matrix.data[crossing], ends), shape=matrix.shape), self._weighted)

    def to_dict(self, vectors: bool = True) -> dict[str, Any]:
        """Return the fields and measures as plain data; the assignment only with `vectors`."""
        names = "method", "blocks", "cut", "cut_weight", "balance", "boundary"
        fields = {"nodes": len(self.assignment)} | {name: getattr(self, name) for name in names}
        return fields | {"assignment": self.assignment.tolist()} if vectors else fields

    def __repr__(self) -> str:
        return (
            f"Partition(method={self.method!r}, nodes={len(self.assignment)}, blocks={self.blocks}, "
            f"cut={self.cut}, balance={self.balance:.3f}, boundary={self.boundary})"
        )
