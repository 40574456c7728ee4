"""One min-sum message, for each kind of pairwise term, and the label loops that the passes share.

The distance transforms are those of Felzenszwalb and Huttenlocher, "Efficient belief propagation for early
vision" (2006). Messages are stored multiplied by their edge's c, so that a belief is a plain sum:

    b_i = phi_i + sum_k M_ki          M_ij(y) = min_x [psi_ij(x, y) + c_ij b_i(x) - M_ji(x)] - const

A loop over labels ends on a vector that overlaps the one before, so it stays inside its array. Only `add`
cannot, and runs past the end instead: its arrays are padded.
"""

import numpy as np

from distbp.discrete.pairwise.layout import LabelField, LabelScratch
from distbp.discrete.pairwise.terms import BAND, LINEAR, PAD, TABLE
from partitioners._core.jit import kernel
from partitioners._core.lanes import (
    Like,
    first_equal,
    least,
    load,
    load_packed,
    lowest,
    or_zero,
    splat,
    store,
)

# Round a loop with hard constraints, messages can grow without limit. Overflow would forbid a label.
_LARGEST_MESSAGE = 1e30


@kernel(inline=True, allocates=False, internal=True)
def label_count(f: LabelField, i: int) -> int:
    return f.label_ptr[i + 1] - f.label_ptr[i]


@kernel(inline=True, allocates=False, internal=True)
def inbox(f: LabelField, half: int, size: int) -> int:
    """Return where the message into the node at `half` starts; it has `size` entries."""
    return f.message_ptr[(half >> 1) + (half & 1)] - (half & 1) * size


@kernel(inline=True, allocates=False, internal=True)
def row_start(f: LabelField, half: int, label: int, size: int) -> int:
    """Return where psi(label at `half`, each of the `size` labels at the other end) starts in the tables."""
    return f.table_start[half & f.table_mask] + label * (size if f.kind == TABLE else -1)


@kernel(inline=True, allocates=False, internal=True)
def cost(f: LabelField, at: int) -> float:
    return lowest(load_packed((0.0,), f.costs, f.cost_size, at))


@kernel(inline=True, allocates=False, internal=True)
def copy_costs(like: Like, f: LabelField, i: int, out: np.ndarray, at: int) -> None:
    start, size = f.label_ptr[i], label_count(f, i)
    for chunk in range(0, size, len(like)):
        k = min(chunk, size - len(like))
        store(out, at + k, load_packed(like, f.costs, f.cost_size, start + k))


@kernel(inline=True, allocates=False, internal=True)
def add(like: Like, source: np.ndarray, start: int, size: int, out: np.ndarray, at: int) -> None:
    for k in range(0, size, len(like)):
        store(out, at + k, load(like, out, at + k) + load(like, source, start + k))


@kernel(inline=True, allocates=False, internal=True)
def argmin(like: Like, values: np.ndarray, start: int, size: int) -> int:
    low = load(like, values, start)
    for chunk in range(len(like), size, len(like)):
        low = least(load(like, values, start + min(chunk, size - len(like))), low)
    low, first = splat(like, lowest(low)), size - 1
    for chunk in range(0, size, len(like)):
        k = min(chunk, size - len(like))
        lane = first_equal(load(like, values, start + k), low)
        first = min(first, k + lane if lane < len(like) else size)
    return first


@kernel(inline=True, allocates=False, internal=True)
def fill_cavity(like: Like, s: LabelScratch, c: float, messages: np.ndarray, back: int, size: int) -> float:
    # cavity = c belief - M_ji; returns its minimum. inf - inf is a forbidden label, which stays inf.
    scale, forbidden = splat(like, c), splat(like, np.inf)
    low = forbidden
    for chunk in range(0, size, len(like)):
        k = min(chunk, size - len(like))
        cavity = least(scale * load(like, s.belief, k) - load(like, messages, back + k), forbidden)
        store(s.cavity, PAD + k, cavity)
        low = least(cavity, low)
    return lowest(low)


@kernel(inline=True, allocates=False, internal=True)
def propagate(
    like: Like,
    f: LabelField,
    s: LabelScratch,
    half: int,
    size: int,
    far: int,
    low: float,
    out: np.ndarray,
    at: int,
) -> float:
    """Write min_x [psi(x, y) + cavity(x)] for the `far` labels y, less its minimum, which is returned.

    `low` is the minimum of the `size` entries of the cavity.
    """
    if f.kind == TABLE:
        return _through_table(like, f, s, half, size, far, out, at)
    weight, source, taps = f.weights[half >> 1], s.cavity, f.reach - 1
    if f.kind == LINEAR:
        # A distance is 16 q + 4 r + t with r, t < 4, and each part has its own pass.
        if f.reach > PAD:
            _strides(like, s.cavity, size, weight * PAD)
        _band(like, f, s.cavity, size, min(3, taps // 4), 4, weight, 0.0, s.spread, PAD, np.inf)
        source, taps = s.spread, 3
    elif f.kind != BAND:
        _parabolas(s, size, weight)
        source, taps = s.spread, 0
    _band(like, f, source, size, taps, 1, weight, low, out, at, weight * f.tables[2 * size - 2])
    return low


@kernel(inline=True, allocates=False, internal=True)
def _band(
    like: Like,
    f: LabelField,
    source: np.ndarray,
    size: int,
    taps: int,
    step: int,
    weight: float,
    low: float,
    out: np.ndarray,
    at: int,
    ceiling: float,
) -> None:
    # out(y) = min(ceiling, min over |d| <= taps of source(y + d step) + psi(d step) - low)
    for chunk in range(0, size, len(like)):
        k = min(chunk, size - len(like))
        best = load(like, source, PAD + k)
        for tap in range(taps):
            d = (tap + 1) * step
            nearer = least(load(like, source, PAD + k - d), load(like, source, PAD + k + d))
            best = least(nearer + splat(like, weight * f.tables[size - 1 + d]), best)
        store(out, at + k, least(best - splat(like, low), splat(like, ceiling)))


@kernel(inline=True, allocates=False, internal=True)
def _strides(like: Like, values: np.ndarray, size: int, rise: float) -> None:
    # v(y) = min over q of v(y + PAD q) + rise |q|, by one pass up and one down
    for sign in (-1, 1):
        for chunk in range(0, size, len(like)):
            k = min(chunk, size - len(like))
            k = PAD + (k if sign < 0 else size - len(like) - k)
            reached = load(like, values, k + sign * PAD) + splat(like, rise)
            store(values, k, least(reached, load(like, values, k)))


@kernel(inline=True, allocates=False, internal=True)
def _parabolas(s: LabelScratch, size: int, weight: float) -> None:
    # spread(y) = min_x cavity(x) + weight (x - y)^2, from the lower envelope of these parabolas:
    # the one at apex[k] is lowest from takeover[k] on.
    count = 0
    for x in range(size):
        height, start = np.float64(s.cavity[PAD + x]), -np.inf
        if height == np.inf:
            continue
        while count:
            other = s.apex[count - 1]
            start = ((height - s.cavity[PAD + other]) / (weight * (x - other)) + (x + other)) / 2
            if start > s.takeover[count - 1]:
                break
            count, start = count - 1, -np.inf
        s.apex[count], s.takeover[count] = x, start
        count += 1
    k = 0
    for y in range(size):
        while k + 1 < count and s.takeover[k + 1] < y:
            k += 1
        x = s.apex[k] if count else y
        s.spread[PAD + y] = s.cavity[PAD + x] + weight * (x - y) * (x - y)


@kernel(inline=True, allocates=False, internal=True)
def _through_table(
    like: Like, f: LabelField, s: LabelScratch, half: int, size: int, far: int, out: np.ndarray, at: int
) -> float:
    # A zero, of the weight or in the table, outweighs an infinity in the other.
    weight, table = splat(like, f.weights[half >> 1]), row_start(f, half, 0, far)
    low = splat(like, np.inf)
    for chunk in range(0, far, len(like)):
        k = min(chunk, far - len(like))
        best = splat(like, np.inf)
        for x in range(size):
            psi = or_zero(weight * load(like, f.tables, table + x * far + k))
            best = least(psi + splat(like, s.cavity[PAD + x]), best)
        store(out, at + k, best)
        low = least(best, low)
    shift = lowest(low)
    for y in range(at, at + far):
        if out[y] < np.inf:
            out[y] = min(out[y] - shift, _LARGEST_MESSAGE)
    return shift
