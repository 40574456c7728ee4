"""Estimates of the error in x, which a small residual does not bound.

Where a matrix is heavy in some directions and light in others, as precise observations of averages make it,
x can be anything in the light ones while the residual is tiny.
"""

from collections.abc import Iterator
from itertools import islice, pairwise

import numpy as np
import scipy.sparse as sp

from distbp.gaussian.analysis.spectrum import absolute
from distbp.gaussian.matrix import EPSILON, Matrix, Rows, Vector
from distbp.runtime.blas_threads import one_blas_thread
from partitioners._core.interruption import poll

ERROR_PER_RTOL = 300
"""The estimated relative error of x may be this many times `rtol`."""

_PATCHES, _PATCH_NODES = 3, 80
_BOUND_STEPS, _ROUGH = 30, 0.1
# An estimate leaves this factor for its own error, which a bound does not need.
_CAUTION = 3


def lightest_patch(rows: Rows, diagonal: Vector) -> float:
    """Return the least eigenvalue of D^-1 A on a few small patches, which bounds the matrix's from above.

    The patches lie at the heaviest rows of parts of the matrix, and at their middles. One with no positive
    coupling is passed over: its light directions are constant on aggregates, so coarse levels find them.
    """
    least, (indptr, _, data) = 1.0, rows
    bounds = np.unique(np.linspace(0, len(diagonal), _PATCHES + 1).astype(int))
    for start, stop in pairwise(bounds):
        for centre in (start + int(np.argmax(diagonal[start:stop])), (start + stop) // 2):
            if np.count_nonzero(data[indptr[centre] : indptr[centre + 1]] > 0) > 1:
                least = min(least, _least_eigenvalue(rows, diagonal, _patch(rows, centre)))
    return max(least, 0.0)


def _patch(rows: Rows, centre: int) -> list[int]:
    """Return the first nodes of a breadth-first search."""
    nodes, seen = [centre], {centre}
    for node in nodes:
        neighbours = rows.indices[rows.indptr[node] : rows.indptr[node + 1]][:_PATCH_NODES].tolist()
        nodes.extend(other for other in neighbours if other not in seen)
        seen.update(neighbours)
        if len(nodes) >= _PATCH_NODES:
            break
    return sorted(nodes[:_PATCH_NODES])


def _least_eigenvalue(rows: Rows, diagonal: Vector, nodes: list[int]) -> float:
    entries, scale = rows.to_scipy()[nodes].tocoo(), diagonal[nodes] ** -0.5
    inside = np.isin(entries.col, nodes, kind="sort")
    dense = np.zeros((len(nodes), len(nodes)))
    dense[entries.row[inside], np.searchsorted(nodes, entries.col[inside])] = entries.data[inside]
    with one_blas_thread:
        return float(np.linalg.eigvalsh(scale[:, None] * dense * scale)[0])


@one_blas_thread
def relative_error(matrix: Matrix, b: Vector, x: Vector, allowed: float, most_steps: int) -> float:
    """Estimate the relative error of `x` in the caller's units, well enough to compare it with `allowed`.

    Diagonal dominance may bound it. Otherwise conjugate gradients solve for the error until the residual is
    down to rounding, where no direction can hide. It is infinite if that takes over `most_steps`.
    """
    A, diagonal = matrix.to_scipy(), matrix.diagonal
    units = np.ones(1) if matrix.scale is None else matrix.scale / matrix.scale.max()
    r, size = b - A @ x, float(np.linalg.norm(units * x)) or np.finfo(float).tiny
    magnitudes = absolute(A)
    rounding = 4 * EPSILON * (magnitudes @ np.abs(x) + np.abs(b))
    bound = _bound(matrix, magnitudes, np.abs(r) + rounding)
    if bound is not None and (relative := float(np.linalg.norm(units * bound)) / size) <= _CAUTION * allowed:
        return min(relative, allowed)
    # Closer to rounding than this, the null space of a singular matrix would pass for an error.
    floor = (rounding**2 / diagonal).sum()
    for step, (error, left) in enumerate(_conjugate_gradients(A, diagonal, r)):
        if left <= floor or (not step % 16 and np.linalg.norm(units * error) > 100 * allowed * size):
            break
        if step == most_steps:
            return np.inf
    return float(np.linalg.norm(units * error)) / size


def _bound(matrix: Matrix, magnitudes: sp.csr_array, r: Vector) -> Vector | None:
    """Bound each entry of A^-1 r by a positive v under which A is diagonally dominant, if one is near."""
    diagonal = matrix.diagonal
    candidates = [np.ones(len(r))]
    if np.count_nonzero(matrix.rows.data > 0) == len(r):
        # With no positive coupling, any rough solution of A v = D will do.
        for v, left in islice(_conjugate_gradients(matrix.to_scipy(), diagonal, diagonal), _BOUND_STEPS):
            if left < _ROUGH**2 * diagonal.sum():
                candidates.insert(0, v)
                break
    for v in candidates:
        slack = 2 * diagonal * v - magnitudes @ v
        if (v > 0).all() and (slack > 0).all():
            return v * (r / slack).max()
    return None


def _conjugate_gradients(A: sp.csr_array, diagonal: Vector, b: Vector) -> Iterator[tuple[Vector, float]]:
    """Yield x, in the same memory each time, and r'D^-1 r, until a direction has no energy."""
    from scipy.linalg.blas import daxpy

    x, p, z = (np.zeros(len(b)) for _ in range(3))
    r, inverse = b.copy(), 1 / diagonal
    before, mass = np.inf, 0.0
    while True:
        now = float(r @ np.multiply(r, inverse, out=z))
        yield x, now
        poll()
        p *= now / before
        p += z
        mass = now + (now / before) ** 2 * mass  # p'Dp
        product = A @ p
        energy = p @ product
        if not energy > EPSILON * mass:
            return
        x = daxpy(p, x, a=now / energy)
        r = daxpy(product, r, a=-now / energy)
        before = now
