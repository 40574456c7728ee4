"""The passes of the smoother over the strict upper triangle U of a level's matrix A = L + D + U.

Precision messages sent from the last node to the first give the pivots E. Mean messages then solve with
E + U on the way in, and with E + L on the way out. Conjugate gradients keeps its residual r and its product
q = A p multiplied by (E + U)^-1 (Eisenstat's trick), so a whole iteration, with the restriction to the
aggregates, the prolongation and every inner product, is one pass in and one pass out over half the matrix.

The trick is from Eisenstat (1981), "Efficient implementation of a class of preconditioned conjugate gradient
methods". The vectors of a call are all single columns or all panels, and so are its `weights` and `sums`.
"""

from typing import NamedTuple

import numpy as np

from distbp.gaussian.matrix.rows import Indices, Rows, Vector
from distbp.gaussian.methods.panels import by_row
from partitioners._core.jit import kernel
from partitioners._core.lanes import least

_ONE = np.uint64(1)
_LEAST_PIVOT = 0.7
# The passes forgo `fastmath`: rows are too short for the vector loops that it would bring.
_pass = kernel(fastmath=False, allocates=False)


class Smoother(NamedTuple):
    """A level's matrix, as the passes take it."""

    indptr: Indices
    indices: Indices
    data: Vector  # with `indptr` and `indices`, the rows of U
    diagonal: Vector
    inverse: Vector  # 1 / E
    aggregate: Indices  # each node's entry of the coarse vector; empty on a level with nothing below it


class State(NamedTuple):
    """The vectors of conjugate gradients on one level."""

    p: Vector  # the last direction
    q: Vector  # (E + U)^-1 A p
    y: Vector  # (E + U)^-1 r
    z: Vector  # the preconditioned residual
    s: Vector  # (A - E - U) z
    coarse: Vector  # the restricted residual, and then its correction. The last entry is for no aggregate


@kernel(allocates=False)
def split_upper(rows: Rows, given_c: float, smoother: Smoother) -> None:
    """Copy U, and send the precision messages. `inverse` brings each node's cut weight and returns 1 / e."""
    indptr, indices, data = rows
    upper_indptr, upper_indices, upper_data, diagonal, inverse, _ = smoother
    # e_i = A_ii - sum_{j>i} A_ij^2 / (c_i e_j), by default with c_i = max(1, 4 sum_j (A_ij / A_ii)^2).
    # The floor keeps 2E - D above the links to other blocks, so that the smoother converges for any blocks.
    filled = np.uint64(len(upper_data))
    upper_indptr[len(diagonal)] = filled
    for step in range(len(diagonal)):
        i = np.uint64(len(diagonal) - 1 - step)
        squares = incoming = 0.0
        for k in range(indptr[i], indptr[i + _ONE]):
            j, value = indices[k], data[k]
            if j != i:
                squares += value * value
            if j > i:
                filled -= _ONE
                upper_indices[filled], upper_data[filled] = j, value
                incoming += value * value * inverse[j]
        upper_indptr[i] = filled
        c = given_c or max(1.0, 4.0 * squares / (diagonal[i] * diagonal[i]))
        floor = _LEAST_PIVOT * diagonal[i] + 0.5 * inverse[i]
        inverse[i] = 1.0 / max(diagonal[i] - incoming / c, floor)


@_pass
def inward_first(smoother: Smoother, state: State, residual: Vector) -> None:
    """Start from the residual r, with no last direction, and clear z for `outward`."""
    # y = (E + U)^-1 r, and coarse += P'(r - A y) = P'(E - D - L) y.
    indptr, indices, data, diagonal, inverse, aggregate = smoother
    p, q, y, z, _, coarse = by_row(state)
    (r,) = by_row((residual,))
    restrict = len(aggregate) > 0
    for step in range(len(diagonal)):
        i = np.uint64(len(diagonal) - 1 - step)
        start, stop = indptr[i], indptr[i + _ONE]
        total = r[i]
        for k in range(start, stop):
            total -= data[k] * y[indices[k]]
        y[i] = value = total * inverse[i]
        p[i] = q[i] = z[i] = 0.0
        if restrict:
            coarse[aggregate[i]] += total - diagonal[i] * value
            for k in range(start, stop):
                coarse[aggregate[indices[k]]] -= data[k] * value


@_pass
def inward(smoother: Smoother, state: State, scale: Vector, weights: Vector, x: Vector, sums: Vector) -> None:
    """Move x by alpha along p = z + beta p, where `weights` holds alpha and beta, and restrict the residual.

    `sums` gets `BlockMatrix.squares` of r, and the squares of the step and of x in the caller's units.
    An error may sit in a few nodes, so the step's is raised to its share of x in the maximum norm.
    """
    # A z = (E + U) z + s, so q = z + (E + U)^-1 s + beta q. Then x += alpha p, y -= alpha q, r = (E + U) y.
    indptr, indices, data, diagonal, inverse, aggregate = smoother
    p, q, y, z, s, coarse = by_row(state)
    weights, x, sums = by_row((weights, x, sums))
    alpha, beta = weights[0], weights[1]
    restrict = len(aggregate) > 0
    plain = scaled = moved = size = 0.0
    peak_move = peak_size = -1e-300  # minus the largest squares
    for step in range(len(diagonal)):
        i = np.uint64(len(diagonal) - 1 - step)
        start, stop = indptr[i], indptr[i + _ONE]
        total = s[i]
        later = 0.0
        for k in range(start, stop):
            j, entry = indices[k], data[k]
            total -= entry * s[j]
            later += entry * y[j]
        weight = inverse[i]
        change = z[i]
        s[i] = total = total * weight
        p[i] = direction = change + beta * p[i]
        q[i] = product = change + total + beta * q[i]
        y[i] = value = y[i] - alpha * product
        move = alpha * direction
        x[i] = position = x[i] + move
        z[i] = 0.0
        own = value / weight
        residual = own + later
        relative = residual / diagonal[i]
        if len(scale):
            residual /= scale[i]
            relative *= scale[i]
            move *= scale[i]
            position *= scale[i]
        moved += move * move
        size += position * position
        peak_move = least(0.0 - move * move, peak_move)
        peak_size = least(0.0 - position * position, peak_size)
        plain += residual * residual
        scaled += relative * relative
        if restrict:
            coarse[aggregate[i]] += own - diagonal[i] * value
            for k in range(start, stop):
                coarse[aggregate[indices[k]]] -= data[k] * value
    moved = 0.0 - least(0.0 - size * (peak_move / peak_size), 0.0 - moved)
    sums[0], sums[1], sums[2], sums[3] = plain, scaled, moved, size


@_pass
def outward(smoother: Smoother, state: State, sums: Vector) -> None:
    """Finish the preconditioned residual z and s = (D - E + L) z; `sums` gets z'r, z'Ap and z'Az."""
    # With w = P coarse: (E + L) z = h = (2E - D) y - (D - E + U) w. Until i's turn, z_i sums (L z)_i.
    indptr, indices, data, diagonal, inverse, aggregate = smoother
    _, q, y, z, s, coarse = by_row(state)
    (sums,) = by_row((sums,))
    prolong = len(aggregate) > 0
    with_residual = with_product = energy = 0.0
    for step in range(len(diagonal)):
        i = np.uint64(step)
        start, stop = indptr[i], indptr[i + _ONE]
        weight = inverse[i]
        earlier = z[i]
        pivot = 1.0 / weight
        gap = diagonal[i] - pivot
        h = (pivot - gap) * y[i]
        if prolong:
            h -= gap * coarse[aggregate[i]]
            for k in range(start, stop):
                h -= data[k] * coarse[aggregate[indices[k]]]
        value = (h - earlier) * weight
        for k in range(start, stop):
            z[indices[k]] += data[k] * value
        z[i] = value
        s[i] = rest = gap * value + earlier
        with_residual += h * y[i]
        with_product += h * q[i]
        energy += (h + rest) * value
    sums[0], sums[1], sums[2] = with_residual, with_product, energy


@_pass
def combine(state: State, weights: Vector, out: Vector) -> None:
    """Write a coarse level's correction: the sum of p and z with the two `weights`."""
    size = len(out)
    p, z, weights, out = by_row((state.p, state.z, weights, out))
    p_weight, z_weight = weights[0], weights[1]
    for i in range(size):
        out[i] = p_weight * p[i] + z_weight * z[i]


@_pass
def subtract_product(smoother: Smoother, x: Vector, out: Vector) -> None:
    """Subtract (L + D + U) x from `out`."""
    indptr, indices, data, diagonal, _, _ = smoother
    x, out = by_row((x, out))
    for i in range(len(diagonal)):
        total = diagonal[i] * x[i]
        for k in range(indptr[i], indptr[i + 1]):
            total += data[k] * x[indices[k]]
            out[indices[k]] -= data[k] * x[i]
        out[i] -= total


@_pass
def add_coupling(coupling: Rows, targets: Indices, sign: float, ghosts: Vector, out: Vector) -> None:
    """Add each row's product with `ghosts`, times `sign`, to its target in `out`."""
    indptr, indices, data = coupling
    ghosts, out = by_row((ghosts, out))
    for row in range(len(targets)):
        for k in range(indptr[row], indptr[row + 1]):
            out[targets[row]] += sign * data[k] * ghosts[indices[k]]


@_pass
def couple_outward(
    coupling: Rows, boundary: Indices, state: State, v_ghosts: Vector, z_ghosts: Vector, sums: Vector
) -> None:
    """Complete s and the `sums` of `outward` with the links C to other blocks."""
    # With v = y + w, `outward` found C v in z, and so added it to s where it should have taken it from h.
    indptr, indices, data = coupling
    _, q, y, z, s, _ = by_row(state)
    v_ghosts, z_ghosts, sums = by_row((v_ghosts, z_ghosts, sums))
    with_residual = with_product = energy = 0.0
    for row in range(len(boundary)):
        i = boundary[row]
        of_v = of_z = 0.0
        for k in range(indptr[row], indptr[row + 1]):
            of_v += data[k] * v_ghosts[indices[k]]
            of_z += data[k] * z_ghosts[indices[k]]
        s[i] += of_z - of_v
        with_residual -= of_v * y[i]
        with_product -= of_v * q[i]
        energy += (of_z - 2.0 * of_v) * z[i]
    sums[0] += with_residual
    sums[1] += with_product
    sums[2] += energy
