"""What the caller knows of the vectors of little energy, which coarse levels must be able to represent."""

from collections.abc import Callable
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distbp.arrays import as_array
from distbp.errors import InputError

Vector = NDArray[np.float64]


class Hint(NamedTuple):
    """The options `block_size`, `coordinates` and `near_null_space`, for some rows of the matrix.

    `values` has a row for each of them: the near-null vectors, or else the `positions` of their nodes.
    Positions may also be left for a block to `locate` by itself.
    """

    block_size: int | None = None
    values: Vector | None = None
    positions: bool = False
    locate: Callable[[NDArray[Any]], Any] | None = None

    def vectors(self, ids: NDArray[Any], block_size: int) -> Vector:
        """Return the near-null vectors at the rows that the caller numbers `ids`."""
        if self.values is not None and not self.positions:
            return self.values
        points = self.values
        if self.locate is not None:
            nodes, places = np.unique(ids // block_size, return_inverse=True)
            points = table(self.locate(nodes), "what coordinates returns")
            if len(points) != len(nodes):
                raise InputError(f"coordinates returned {len(points):,} positions for {len(nodes):,} nodes")
            points = points[places]
        return rigid_motions(ids % block_size, block_size, points)


def table(values: Any, name: str) -> Vector:
    """Return a checked array of finite numbers with one or more columns."""
    array = as_array(values, name)
    if array.ndim not in (1, 2) or not array.size:
        raise InputError(f"{name} must be a table of numbers, but has shape {array.shape}")
    array = array.reshape(len(array), -1).astype(np.float64, copy=False)
    for row in np.flatnonzero(~np.isfinite(array).all(axis=1))[:1]:
        raise InputError(f"row {row} of {name} (counting from 0) is not finite")
    return array


def rigid_motions(components: NDArray[Any], block_size: int, points: Vector | None) -> Vector:
    """Return a constant in each component, and the rotations of a body whose first ones are displacements.

    A node of a frame or a shell has as many further components as there are rotations: its angles.
    """
    dimensions = 0 if points is None else min(points.shape[1], block_size, 3)
    planes = [(1, 2), (2, 0), (0, 1)] if dimensions == 3 else list(combinations(range(dimensions), 2))
    first = dimensions if block_size == dimensions + len(planes) else block_size
    motions = np.zeros((len(components), first + len(planes)))
    motions[np.arange(len(components)), components] = 1.0
    for column, (i, j) in enumerate(planes, first):
        assert points is not None
        motions[:, column] += (components == j) * points[:, i] - (components == i) * points[:, j]
    return motions
