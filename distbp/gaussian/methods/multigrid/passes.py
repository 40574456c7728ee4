"""The passes of the smoother over the strict upper triangle U of a level's matrix A = L + D + U.

Precision messages sent from the last node to the first give the pivots E. Mean messages then solve with
E + U on the way in, and with E + L on the way out. Conjugate gradients keeps its residual r and its product
q = A p multiplied by (E + U)^-1 (Eisenstat's trick), so a whole iteration, with the restriction to the
aggregates, the prolongation and every inner product, is one pass in and one pass out over half the matrix.

The trick is from Eisenstat (1981), "Efficient implementation of a class of preconditioned conjugate gradient
methods". The vectors of a call are all single columns or all panels, and so are its `weights` and `sums`.
An inward pass reads each row backwards too, so that the processor sees one stream and fetches ahead.
Single columns may be folded together with the matrix, so that a step takes a whole slice of rows.
"""

from typing import Any, NamedTuple

import numpy as np

from distbp.gaussian.matrix.rows import Indices, Rows, Vector
from distbp.gaussian.methods.panels import add_at, by_row, gather, least_of, summed
from partitioners._core.jit import kernel
from partitioners._core.lanes import least

_ONE = np.uint64(1)
_LEAST_PIVOT = 0.7
_TINY = 1e-300
# The passes forgo `fastmath`: rows are too short for the vector loops that it would bring.
_pass = kernel(fastmath=False, allocates=False)


class Smoother(NamedTuple):
    """A level's matrix, as the passes take it. Each of its rows and vectors is in the order of the slots."""

    shift: int  # log2 of the height of the `Slices`, or 0 if the arrays are folded
    indptr: Indices
    indices: Indices
    data: Vector  # with `indptr` and `indices`, the slices of U
    diagonal: Vector
    inverse: Vector  # 1 / E
    aggregate: Indices  # each slot's entry of the coarse vector; empty on a level with nothing below it


class State(NamedTuple):
    """The vectors of conjugate gradients on one level."""

    p: Vector  # the last direction
    q: Vector  # (E + U)^-1 A p
    y: Vector  # (E + U)^-1 r
    z: Vector  # the preconditioned residual
    s: Vector  # (A - E - U) z
    coarse: Vector  # the restricted residual, and then its correction. The last entry is for no aggregate


@kernel(allocates=False)
def split_upper(
    rows: Rows, place: Indices, nodes: tuple[Vector, Vector, Indices], c: float, out: Smoother
) -> None:
    """Copy U and the `nodes` into their slots, and send the precision messages.

    Each node has its diagonal, its weight of links to other blocks, which is overwritten, and its aggregate.
    """
    indptr, indices, data = rows
    diagonal, inverse, aggregate = nodes
    # e_i = A_ii - sum_{j>i} A_ij^2 / (c_i e_j), by default with c_i = max(1, 4 sum_j (A_ij / A_ii)^2).
    # The floor keeps 2E - D above the links to other blocks, so that the smoother converges for any blocks.
    for step in range(len(diagonal)):
        i = np.uint64(len(diagonal) - 1 - step)
        slot = np.uint64(place[i]) if out.shift else i
        _, filled, height = _entries(out.indptr, out.shift, slot)
        squares = incoming = 0.0
        k = np.uint64(indptr[i + _ONE])
        while k > indptr[i]:
            k -= _ONE
            j, square = indices[k], data[k] * data[k]
            # The entries that are not U's go to the first place, which spares a branch.
            later = np.uint64(j > i)
            filled -= height * later
            out.indices[filled * later] = place[j] if out.shift else j
            out.data[filled * later] = data[k]
            squares += square * (j != i)
            incoming += square * later * inverse[j]
        share = 1.0 / c if c else min(1.0, diagonal[i] * diagonal[i] / (4.0 * squares + _TINY))
        floor = _LEAST_PIVOT * diagonal[i] + 0.5 * inverse[i]
        out.inverse[slot] = inverse[i] = 1.0 / max(diagonal[i] - incoming * share, floor)
        out.diagonal[slot] = diagonal[i]
        if not out.shift:
            out.indptr[slot] = filled
        if len(aggregate):
            out.aggregate[slot] = aggregate[i]


@kernel(inline=True, internal=True, allocates=False)
def _entries(indptr: Indices, shift: int, slot: Any) -> tuple[Any, Any, Any]:
    """Return the start, the stop and the stride of a row's entries."""
    bits = np.uint64(shift)
    height, which = _ONE << bits, slot >> bits
    lane = slot & (height - _ONE)
    return (np.uint64(indptr[which]) << bits) + lane, (np.uint64(indptr[which + _ONE]) << bits) + lane, height


@kernel(inline=True, internal=True, allocates=False, fastmath=False)
def _restrict(smoother: Smoother, state: State) -> None:
    """Add P'z to the coarse vector, and clear z for `outward`."""
    aggregate, z, coarse = by_row((smoother.aggregate, state.z, state.coarse))
    for i in range(len(smoother.aggregate)):
        add_at(coarse, aggregate[i], z[i])
        z[i] = 0.0


@_pass
def inward_first(smoother: Smoother, state: State, residual: Vector) -> None:
    """Start from the residual r, with no last direction. It is zero beyond the slots that are given."""
    # y = (E + U)^-1 r, and coarse += P'(r - A y) = P'(E - D - L) y.
    shift, indptr = smoother[:2]
    indices, data, diagonal, inverse, _ = by_row(smoother[2:])
    p, q, y, z, _, _ = by_row(state)
    (r,) = by_row((residual,))
    restrict = len(smoother.aggregate) > 0
    for step in range(len(residual)):
        i = np.uint64(len(residual) - 1 - step)
        start, stop, stride = _entries(indptr, shift, i)
        total, k = r[i], stop
        while k > start:
            k -= stride
            total -= data[k] * gather(y, indices[k])
        y[i] = value = total * inverse[i]
        p[i] = q[i] = z[i] = 0.0
        if restrict:
            z[i] = total - diagonal[i] * value
            _spread(indices, data, start, stop, stride, 0.0 - value, z)
    _restrict(smoother, state)


@kernel(inline=True, internal=True, allocates=False, fastmath=False)
def _spread(indices: Any, data: Any, k: Any, stop: Any, stride: Any, value: Any, out: Any) -> None:
    """Add `value` times a row of U to `out`."""
    while k < stop:
        add_at(out, indices[k], data[k] * value)
        k += stride


@_pass
def inward(smoother: Smoother, state: State, scale: Vector, weights: Vector, x: Vector, sums: Vector) -> None:
    """Move x by alpha along p = z + beta p, where `weights` holds alpha and beta, and restrict the residual.

    Unless x is empty, `sums` gets `BlockMatrix.squares` of r, and the squares of the step and of x in the
    caller's units. An error may sit in a few nodes, so the step's is raised to its share of x in the maximum
    norm.
    """
    # A z = (E + U) z + s, so q = z + (E + U)^-1 s + beta q. Then x += alpha p, y -= alpha q, r = (E + U) y.
    shift, indptr = smoother[:2]
    indices, data, diagonal, inverse, _ = by_row(smoother[2:])
    p, q, y, z, s, _ = by_row(state)
    restrict, watched, rescaled = len(smoother.aggregate) > 0, len(x) > 0, len(scale) > 0
    units, weights, x, sums = by_row((scale, weights, x, sums))
    alpha, beta = weights[0], weights[1]
    plain = scaled = moved = size = 0.0
    peak_move = peak_size = -1e-300  # minus the largest squares
    for step in range(len(state.p)):
        i = np.uint64(len(state.p) - 1 - step)
        start, stop, stride = _entries(indptr, shift, i)
        total, k = s[i], stop
        later = 0.0
        while k > start:
            k -= stride
            j, entry = indices[k], data[k]
            total -= entry * gather(s, j)
            if watched:
                later += entry * gather(y, j)
        weight = inverse[i]
        change = z[i]
        s[i] = total = total * weight
        p[i] = direction = change + beta * p[i]
        q[i] = product = change + total + beta * q[i]
        y[i] = value = y[i] - alpha * product
        own = value / weight
        z[i] = 0.0
        if restrict:
            z[i] = own - diagonal[i] * value
            _spread(indices, data, start, stop, stride, 0.0 - value, z)
        if not watched:
            continue
        move = alpha * direction
        x[i] = position = x[i] + move
        residual = own + later
        relative = residual / diagonal[i]
        if rescaled:
            residual /= units[i]
            relative *= units[i]
            move *= units[i]
            position *= units[i]
        moved += move * move
        size += position * position
        peak_move = least(0.0 - move * move, peak_move)
        peak_size = least(0.0 - position * position, peak_size)
        plain += residual * residual
        scaled += relative * relative
    _restrict(smoother, state)
    sums[0], sums[1], sums[3] = summed(sums, plain), summed(sums, scaled), summed(sums, size)
    raised = sums[3] * (least_of(sums, peak_move) / least_of(sums, peak_size))
    sums[2] = 0.0 - least(0.0 - raised, 0.0 - summed(sums, moved))


@_pass
def outward(smoother: Smoother, state: State, sums: Vector) -> None:
    """Finish the preconditioned residual z and s = (D - E + L) z; `sums` gets z'r, z'Ap and z'Az."""
    # With w = P coarse: (E + L) z = h = (2E - D) y - (D - E + U) w. Until i's turn, z_i sums (L z)_i, and
    # s_i holds w_i.
    shift, indptr = smoother[:2]
    indices, data, diagonal, inverse, aggregate = by_row(smoother[2:])
    _, q, y, z, s, coarse = by_row(state)
    (sums,) = by_row((sums,))
    prolong = len(smoother.aggregate) > 0
    for slot in range(len(smoother.aggregate)):
        s[slot] = gather(coarse, aggregate[slot])
    with_residual = with_product = energy = 0.0
    for step in range(len(state.p)):
        i = np.uint64(step)
        start, stop, stride = _entries(indptr, shift, i)
        weight = inverse[i]
        earlier = z[i]
        pivot = 1.0 / weight
        gap = diagonal[i] - pivot
        h, k = (pivot - gap) * y[i], start
        if prolong:
            h -= gap * s[i]
            while k < stop:
                h -= data[k] * gather(s, indices[k])
                k += stride
        z[i] = value = (h - earlier) * weight
        _spread(indices, data, start, stop, stride, value, z)
        s[i] = rest = gap * value + earlier
        with_residual += h * y[i]
        with_product += h * q[i]
        energy += (h + rest) * value
    sums[0], sums[1], sums[2] = summed(sums, with_residual), summed(sums, with_product), summed(sums, energy)


@_pass
def enter(place: Indices, values: Vector, out: Vector) -> None:
    """Write a vector over the nodes into their slots."""
    source, target = by_row((values, out))
    for i in range(len(place)):
        target[place[i]] = source[i]


@_pass
def leave(place: Indices, values: Vector, out: Vector) -> None:
    """Undo `enter`."""
    source, target = by_row((values, out))
    for i in range(len(place)):
        target[i] = source[place[i]]


@_pass
def combine(place: Indices, state: State, weights: Vector, out: Vector) -> None:
    """Write a coarse level's correction for each node: the sum of p and z with the two `weights`."""
    size = len(out)
    p, z, weights, out = by_row((state.p, state.z, weights, out))
    p_weight, z_weight = weights[0], weights[1]
    for i in range(size):
        slot = place[i] if len(place) else np.uint32(i)
        out[i] = p_weight * p[slot] + z_weight * z[slot]


@_pass
def add_product(smoother: Smoother, sign: float, x: Vector, out: Vector) -> None:
    """Add `sign` (L + D + U) x to `out`. A `sign` of 0 adds the product with the entries' magnitudes."""
    shift, indptr = smoother[:2]
    indices, data, diagonal, _, _ = by_row(smoother[2:])
    size = len(x)
    x, out = by_row((x, out))
    for step in range(size):
        i = np.uint64(step)
        k, stop, stride = _entries(indptr, shift, i)
        total = (sign or 1.0) * diagonal[i] * x[i]
        while k < stop:
            entry = sign * data[k] if sign else 0.0 - least(data[k], 0.0 - data[k])
            total += entry * gather(x, indices[k])
            add_at(out, indices[k], entry * x[i])
            k += stride
        out[i] += total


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
