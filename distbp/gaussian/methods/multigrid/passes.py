"""The passes of the smoother over the strict upper triangle U of a level's matrix A = L + D + U.

Precision messages sent from the last node to the first give the pivots E. Mean messages then solve with
E + U on the way in, and with E + L on the way out. Conjugate gradients keeps its residual r and its product
q = A p multiplied by (E + U)^-1 (Eisenstat's trick), so a whole iteration, with the restriction to the
aggregates, the prolongation and every inner product, is one pass in and one pass out over half the matrix.

`aggregate` maps nodes to entries of the coarse vectors; it is empty on a level with nothing below it.
"""

import numpy as np

from distbp.gaussian.matrix.rows import Indices, Vector
from partitioners._core.jit import kernel

_ONE = np.uint64(1)
_LEAST_PIVOT = 0.7
# The passes forgo `fastmath`: rows are too short for the vector loops that it would bring.


@kernel
def split_upper(
    indptr: Indices,
    indices: Indices,
    data: Vector,
    diagonal: Vector,
    given_c: float,
    upper_indptr: Indices,
    upper_indices: Indices,
    upper_data: Vector,
    inverse: Vector,
) -> None:
    """Copy U, and send the precision messages. `inverse` brings each node's cut weight and returns 1 / e."""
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


@kernel(fastmath=False)
def inward_first(
    indptr: Indices,
    indices: Indices,
    data: Vector,
    diagonal: Vector,
    inverse: Vector,
    aggregate: Indices,
    r: Vector,
    y: Vector,
    z: Vector,
    coarse: Vector,
) -> None:
    """Start from the residual r, and clear z for `outward`."""
    # y = (E + U)^-1 r, and coarse += P'(r - A y) = P'(E - D - L) y.
    restrict = len(aggregate) > 0
    for step in range(len(y)):
        i = np.uint64(len(y) - 1 - step)
        start, stop = indptr[i], indptr[i + _ONE]
        total = r[i]
        for k in range(start, stop):
            total -= data[k] * y[indices[k]]
        value = total * inverse[i]
        y[i], z[i] = value, 0.0
        if restrict:
            coarse[aggregate[i]] += total - diagonal[i] * value
            for k in range(start, stop):
                coarse[aggregate[indices[k]]] -= data[k] * value


@kernel(fastmath=False)
def inward(
    indptr: Indices,
    indices: Indices,
    data: Vector,
    diagonal: Vector,
    inverse: Vector,
    aggregate: Indices,
    scale: Vector,
    alpha: float,
    beta: float,
    x: Vector,
    p: Vector,
    q: Vector,
    y: Vector,
    z: Vector,
    s: Vector,
    coarse: Vector,
) -> tuple[float, float, float, float]:
    """Take a step along p = z + beta p and do as `inward_first`.

    Return `BlockMatrix.squares` of r, and the squares of the step and of x in the caller's units.
    """
    # A z = (E + U) z + s, so q = z + (E + U)^-1 s + beta q. Then x += alpha p, y -= alpha q, r = (E + U) y.
    restrict = len(aggregate) > 0
    plain = scaled = moved = size = 0.0
    for step in range(len(y)):
        i = np.uint64(len(y) - 1 - step)
        start, stop = indptr[i], indptr[i + _ONE]
        total, later = s[i], 0.0
        for k in range(start, stop):
            j, entry = indices[k], data[k]
            total -= entry * s[j]
            later += entry * y[j]
        weight, change = inverse[i], z[i]
        total *= weight
        direction, product = change + beta * p[i], change + total + beta * q[i]
        value = y[i] - alpha * product
        move = alpha * direction
        x[i] = position = x[i] + move
        s[i], p[i], q[i], y[i], z[i] = total, direction, product, value, 0.0
        own = value / weight
        residual = own + later
        relative = residual / diagonal[i]
        if len(scale):
            residual, relative = residual / scale[i], relative * scale[i]
            move, position = move * scale[i], position * scale[i]
        moved += move * move
        size += position * position
        plain += residual * residual
        scaled += relative * relative
        if restrict:
            coarse[aggregate[i]] += own - diagonal[i] * value
            for k in range(start, stop):
                coarse[aggregate[indices[k]]] -= data[k] * value
    return plain, scaled, moved, size


@kernel(fastmath=False)
def outward(
    indptr: Indices,
    indices: Indices,
    data: Vector,
    diagonal: Vector,
    inverse: Vector,
    aggregate: Indices,
    coarse: Vector,
    q: Vector,
    y: Vector,
    z: Vector,
    s: Vector,
) -> tuple[float, float, float]:
    """Finish the preconditioned residual z and s = (D - E + L) z; return z'r, z'Ap and z'Az."""
    # With w = P coarse: (E + L) z = h = (2E - D) y - (D - E + U) w. Until i's turn, z_i sums (L z)_i.
    prolong = len(aggregate) > 0
    with_residual = with_product = energy = 0.0
    for step in range(len(y)):
        i = np.uint64(step)
        start, stop = indptr[i], indptr[i + _ONE]
        weight, earlier = inverse[i], z[i]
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
        rest = gap * value + earlier
        z[i], s[i] = value, rest
        with_residual += h * y[i]
        with_product += h * q[i]
        energy += (h + rest) * value
    return with_residual, with_product, energy


@kernel
def combine(p_weight: float, p: Vector, z_weight: float, z: Vector, out: Vector) -> None:
    """Write a coarse level's correction."""
    for i in range(len(out)):
        out[i] = p_weight * p[i] + z_weight * z[i]


@kernel
def subtract_product(
    indptr: Indices, indices: Indices, data: Vector, diagonal: Vector, x: Vector, out: Vector
) -> None:
    """Subtract (L + D + U) x from `out`."""
    for i in range(len(out)):
        total = diagonal[i] * x[i]
        for k in range(indptr[i], indptr[i + 1]):
            total += data[k] * x[indices[k]]
            out[indices[k]] -= data[k] * x[i]
        out[i] -= total


@kernel
def add_coupling(
    indptr: Indices,
    indices: Indices,
    data: Vector,
    targets: Indices,
    sign: float,
    ghosts: Vector,
    out: Vector,
) -> None:
    """Add each row's product with `ghosts`, times `sign`, to its target in `out`."""
    for row in range(len(targets)):
        for k in range(indptr[row], indptr[row + 1]):
            out[targets[row]] += sign * data[k] * ghosts[indices[k]]


@kernel
def couple_outward(
    indptr: Indices,
    indices: Indices,
    data: Vector,
    boundary: Indices,
    v_ghosts: Vector,
    z_ghosts: Vector,
    q: Vector,
    y: Vector,
    z: Vector,
    s: Vector,
) -> tuple[float, float, float]:
    """Complete s with the links C to other blocks, and return what they add to the sums of `outward`."""
    # With v = y + w, `outward` found C v in z, and so added it to s where it should have taken it from h.
    with_residual = with_product = energy = 0.0
    for row in range(len(boundary)):
        i, of_v, of_z = boundary[row], 0.0, 0.0
        for k in range(indptr[row], indptr[row + 1]):
            of_v += data[k] * v_ghosts[indices[k]]
            of_z += data[k] * z_ghosts[indices[k]]
        s[i] += of_z - of_v
        with_residual -= of_v * y[i]
        with_product -= of_v * q[i]
        energy += (of_z - 2.0 * of_v) * z[i]
    return with_residual, with_product, energy
