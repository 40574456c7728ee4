"""Rows of operators on regular grids of up to three dimensions."""

from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from distbp.gallery.counters import Stream, permute, uniform
from distbp.gallery.problem import as_rows, row_storage
from distbp.gallery.sizes import Shape
from partitioners._core.jit import kernel

_OBSERVED_SHARE = 0.05
_PATCHES = 10


def dirichlet_rows(shape: Shape, weights: tuple[float, ...], start: int, stop: int) -> csr_array:
    """Return rows of the Laplacian with a weight per axis and a boundary held at zero."""
    return _laplacian(shape, np.arange(start, stop, dtype=np.int32), weights, grounded_sides=6)


def shuffled_rows(shape: Shape, seed: int, start: int, stop: int) -> csr_array:
    """Return rows of the Dirichlet Laplacian with its nodes numbered at random."""
    nodes = np.arange(start, stop, dtype=np.int32)
    permute(seed, prod(shape), nodes)
    rows = _laplacian(shape, nodes, grounded_sides=6)
    columns = rows.indices.astype(np.int32, copy=False)
    permute(seed, prod(shape), columns, inverse=True)
    return as_rows(rows.indptr, columns, rows.data, prod(shape)).sorted_indices()


def jump_rows(shape: Shape, seed: int, start: int, stop: int) -> csr_array:
    """Return rows of a diffusion operator whose coefficient is 10^U(-3, 3) on each of 10 x 10 patches."""
    exponents = 6 * uniform(seed, Stream.PATCHES, 0, _PATCHES**2) - 3
    patches = np.array([10.0**e for e in exponents.tolist()]).reshape(_PATCHES, _PATCHES)
    return _laplacian(shape, np.arange(start, stop, dtype=np.int32), grounded_sides=1, patches=patches)


def observed_rows(shape: Shape, order: int, seed: int, start: int, stop: int) -> csr_array:
    """Return rows of L^order + D, where D is 1 at a random 5% of the nodes."""
    rows = power_rows(shape, order if prod(shape) > 1 else 1, 0.0, 1.0, start, stop)
    observed = uniform(seed, Stream.OBSERVED, start, stop) < _OBSERVED_SHARE
    # One node is always observed, or a small grid could be singular.
    anchor = int(uniform(seed, Stream.ANCHOR, 0, 1)[0] * prod(shape))
    if start <= anchor < stop:
        observed[anchor - start] = True
    local = np.flatnonzero(observed)
    if len(local):
        rows[local, local + start] += 1.0
    return rows


def power_rows(shape: Shape, order: int, shift: float, scale: float, start: int, stop: int) -> csr_array:
    """Return rows of scale (L + shift I)^order, with L the grid's graph Laplacian."""
    n = prod(shape)
    rows = _laplacian(shape, np.arange(start, stop, dtype=np.int32), shift=shift)
    if order > 1 and stop > start:
        # Only a window of rows and columns is within reach, and SciPy's product allocates by columns.
        reach = order * prod(shape[1:])
        low, high = max(0, start - reach), min(n, stop + reach)
        window = _laplacian(shape, np.arange(low, high, dtype=np.int32), shift=shift)
        if high - low < n:
            rows, window = rows[:, low:high], window[:, low:high]
        for _ in range(order - 1):
            rows = rows @ window
            rows.sort_indices()
        rows = as_rows(rows.indptr, rows.indices + low, rows.data, n)
    if scale != 1.0:
        rows.data *= scale
    return rows


def _laplacian(
    shape: Shape,
    nodes: NDArray[np.int32],
    weights: tuple[float, ...] | None = None,
    *,
    grounded_sides: int = 0,
    patches: NDArray[np.float64] | None = None,
    shift: float = 0.0,
) -> csr_array:
    missing = 3 - len(shape)
    extents = np.array((1,) * missing + shape, np.int64)
    strengths = np.array((0.0,) * missing + (weights or (1.0,) * len(shape)), np.float64)
    storage = row_storage(len(nodes), (2 * len(shape) + 1) * len(nodes))
    patches = np.ones((1, 1)) if patches is None else patches
    _fill_laplacian(nodes, extents, strengths, grounded_sides, patches, float(shift), *storage)
    return as_rows(*storage, prod(shape))


@kernel(fastmath=False)
def _fill_laplacian(
    nodes: Any,
    extents: Any,
    strengths: Any,
    grounded_sides: int,
    patches: Any,
    shift: float,
    indptr: Any,
    indices: Any,
    data: Any,
) -> None:
    # A_ij = -w_axis 2 k_i k_j / (k_i + k_j), and A_ii = shift - sum_j A_ij + w_axis k_i for each grounded
    # side that node i lies on. One grounded side means x = 0; six means all.
    nz, ny, nx = extents[0], extents[1], extents[2]
    per_side = len(patches)
    at = 0
    for row in range(len(nodes)):
        line, x = np.uint32(nodes[row]) // np.uint32(nx), np.uint32(nodes[row]) % np.uint32(nx)
        z, y = np.uint32(line) // np.uint32(ny), np.uint32(line) % np.uint32(ny)
        k = 1.0 if per_side == 1 else patches[np.int64(y) * per_side // ny, np.int64(x) * per_side // nx]
        diagonal, centre = 0.0, 0
        for step in range(-3, 4):
            if step == 0:
                centre = at
                at += 1
                continue
            sign, axis = (1 if step > 0 else -1), 3 - abs(step)
            zj, yj = np.int64(z) + sign * (axis == 0), np.int64(y) + sign * (axis == 1)
            xj = np.int64(x) + sign * (axis == 2)
            weight = strengths[axis] * k
            if 0 <= zj < nz and 0 <= yj < ny and 0 <= xj < nx:
                if per_side > 1:
                    kj = patches[yj * per_side // ny, xj * per_side // nx]
                    weight = strengths[axis] * (2.0 * (k * kj) / (k + kj))
                indices[at], data[at] = (zj * ny + yj) * nx + xj, -weight
                at += 1
                diagonal += weight
            elif grounded_sides == 6 or (grounded_sides == 1 and xj < 0):
                diagonal += weight
        indices[centre], data[centre] = nodes[row], diagonal + shift
        indptr[row + 1] = at
