"""Rows of operators on irregular graphs: a Delaunay mesh and a graph with hubs."""

from typing import Any

import numpy as np
from scipy.sparse import csr_array

from distbp.gallery.counters import Stream, uniform
from distbp.gallery.problem import as_rows, row_storage
from partitioners._core.jit import kernel

# With a point in every unit cell no empty circle is wider than 2 sqrt(2), so no edge spans more cells.
_REACH = 3
_WINDOW = 2 * _REACH + 1
_EDGES_PER_NODE = 4
_EDGES_AT_ONCE = 1 << 18


def mesh_rows(shape: tuple[int, ...], seed: int, start: int, stop: int) -> csr_array:
    """Return rows of the linear finite-element Laplacian on the Delaunay mesh of one random point per cell.

    Points in the cells around the domain are held at zero.
    """
    ny, nx = shape
    first, width = start // nx, nx + 2 * _REACH
    lines = max(stop - 1, start) // nx - first + _WINDOW
    draws = uniform(seed, Stream.JITTER, 2 * first * width, 2 * (first + lines) * width)
    # On a binary lattice the products below are exact, so both ends of an edge get the same weight.
    jitter = (np.floor((0.05 + 0.9 * draws) * 2**20) / 2**20).reshape(lines, width, 2)
    # A planar graph has under 3 edges per point, counting the points next to the range.
    storage = row_storage(stop - start, 7 * (stop - start) + min(60 * nx, _WINDOW**2 * (stop - start)))
    _fill_mesh(start, ny, nx, jitter, np.empty((3, _WINDOW**2)), *storage)
    return as_rows(*storage, ny * nx)


@kernel(fastmath=False)
def _fill_mesh(
    start: int, ny: int, nx: int, jitter: Any, scratch: Any, indptr: Any, indices: Any, data: Any
) -> None:
    # A_ij = -(cot a + cot b) / 2 over the two angles that face edge ij. The triangles around a point are
    # found by gift wrapping: the next vertex is the one on the left that sees the current edge widest.
    px, py, weights = scratch[0], scratch[1], scratch[2]
    centre, at = _WINDOW**2 // 2, 0
    for row in range(len(indptr) - 1):
        y, x = (start + row) // nx, (start + row) % nx
        line, nearest, least = y - start // nx, 0, np.inf
        for j in range(_WINDOW**2):
            dy, dx = j // _WINDOW, j % _WINDOW
            px[j] = dx - _REACH + jitter[line + dy, x + dx, 0] - jitter[line + _REACH, x + _REACH, 0]
            py[j] = dy - _REACH + jitter[line + dy, x + dx, 1] - jitter[line + _REACH, x + _REACH, 1]
            weights[j] = 0.0
            if j != centre and px[j] ** 2 + py[j] ** 2 < least:
                nearest, least = j, px[j] ** 2 + py[j] ** 2
        j = nearest
        for _ in range(_WINDOW**2):
            k, dot, cross = 0, 1.0, 0.0
            for m in range(_WINDOW**2):
                left = px[j] * py[m] - py[j] * px[m]
                along = px[m] * (px[m] - px[j]) + py[m] * (py[m] - py[j])
                if (left > 0.0) & (along * cross < dot * left):
                    k, dot, cross = m, along, left
            weights[j] += 0.5 * dot / cross
            weights[k] += 0.5 * (px[j] * (px[j] - px[k]) + py[j] * (py[j] - py[k])) / cross
            j = k
            if j == nearest:
                break
        total = 0.0
        for j in range(_WINDOW**2):
            total += weights[j]
        weights[centre] = -total
        for j in range(_WINDOW**2):
            yj, xj = y + j // _WINDOW - _REACH, x + j % _WINDOW - _REACH
            if weights[j] != 0.0 and 0 <= yj < ny and 0 <= xj < nx:
                indices[at], data[at] = yj * nx + xj, -weights[j]
                at += 1
        indptr[row + 1] = at


def powerlaw_rows(n: int, seed: int, start: int, stop: int) -> csr_array:
    """Return rows of L + 0.01 I on 4n random edges, one end drawn in proportion to (rank + 10)^-0.7."""
    own = np.arange(start, stop, dtype=np.int32)
    rows, columns = [own], [own]
    low, high = 9.5**0.3, (n + 9.5) ** 0.3
    for first in range(0, _EDGES_PER_NODE * n, _EDGES_AT_ONCE):
        last = min(first + _EDGES_AT_ONCE, _EDGES_PER_NODE * n)
        ranks = (low + (high - low) * uniform(seed, Stream.HUBS, first, last)) ** (1 / 0.3) - 9.5
        hubs = np.minimum(ranks, n - 1).astype(np.int32)
        spokes = (n * uniform(seed, Stream.SPOKES, first, last)).astype(np.int32)
        for here, there in ((hubs, spokes), (spokes, hubs)):
            inside = (here >= start) & (here < stop)
            rows.append(here[inside])
            columns.append(there[inside])
    ends = np.concatenate(rows) - start, np.concatenate(columns)
    pattern = csr_array((np.ones(len(ends[0]), bool), ends), shape=(stop - start, n))
    lengths = np.diff(pattern.indptr)
    data = np.full(pattern.nnz, -1.0)
    data[pattern.indices == np.repeat(own, lengths)] = lengths - 1 + 0.01
    return as_rows(pattern.indptr, pattern.indices, data, n)
