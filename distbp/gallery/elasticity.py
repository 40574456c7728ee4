"""Linear elasticity on a grid of unit squares or cubes, with a Poisson ratio of 0.3."""

import math
from functools import reduce
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from distbp.gallery.problem import as_rows
from distbp.gallery.sizes import Shape

# Lame's constants, and six times the integrals over one interval of its two hat functions or their slopes.
# They are whole numbers, so the matrix comes out exactly symmetric.
_LAME, _SHEAR = 3, 2
_INTEGRALS = np.array([[[[2, 1], [1, 2]], [[-3, 3], [-3, 3]]], [[[-3, -3], [3, 3]], [[6, -6], [-6, 6]]]])


def positions(shape: Shape, nodes: NDArray[Any]) -> NDArray[np.float64]:
    """Return the coordinates of these nodes."""
    return np.column_stack(np.unravel_index(nodes, shape)).astype(np.float64)


def elastic_rows(shape: Shape, start: int, stop: int) -> csr_array:
    """Return rows of the stiffness of a body that is clamped one cell before the first axis begins."""
    dimensions = len(shape)
    nodes, components = np.divmod(np.arange(start, stop), dimensions)
    kinds = np.zeros(len(nodes), np.intp)
    for side, place in zip(shape, np.unravel_index(nodes, shape), strict=True):
        kinds = 4 * kinds + 2 * (place > 0) + (place < side - 1)
    values = _stencils(dimensions)[kinds, components]
    strides = [math.prod(shape[axis + 1 :]) for axis in range(dimensions)]
    steps = np.array(list(product((-1, 0, 1), repeat=dimensions))) @ strides
    offsets = (dimensions * steps[:, None] + np.arange(dimensions)).ravel()
    stored = values != 0
    columns = ((dimensions * nodes).astype(np.int32)[:, None] + offsets.astype(np.int32))[stored]
    indptr = np.append(0, np.cumsum(stored.sum(axis=1)))
    return as_rows(indptr, columns, values[stored], dimensions * math.prod(shape))


def _stencils(dimensions: int) -> NDArray[np.float64]:
    """Return the row of each component, for each kind of node: whether it has each neighbour on each axis."""
    axes = range(dimensions)

    def gradients(i: int, j: int) -> Any:
        return reduce(np.kron, (_line(_INTEGRALS[int(k == i), int(k == j)], clamped=k == 0) for k in axes))

    stencils = np.empty((4**dimensions, dimensions, 3**dimensions, dimensions))
    laplacian = sum(gradients(k, k) for k in axes)
    for i, j in product(axes, axes):
        stencils[:, i, :, j] = _LAME * gradients(i, j) + _SHEAR * (gradients(j, i) + (i == j) * laplacian)
    return stencils.reshape(4**dimensions, dimensions, -1) / 6**dimensions


def _line(element: Any, clamped: bool) -> Any:
    rows = np.zeros((2, 2, 3))
    rows[1, :, :2] += element[1]
    rows[:, 1, 1:] += element[0]
    rows[0, :, 1] += clamped * element[1, 1]
    return rows.reshape(4, 3)
