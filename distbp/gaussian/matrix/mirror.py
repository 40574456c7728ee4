"""The symmetric part of a whole matrix that assembly has left symmetric only to rounding."""

from typing import Any

import numpy as np

from distbp.gaussian.matrix.rows import EPSILON, Indices, Rows, Vector
from partitioners._core.hashing import FIRST, SECOND, mixed
from partitioners._core.jit import kernel

_ONE = np.uint64(1)
# At a unit diagonal, this is no more than the rounding in an elimination.
_HARMLESS = 64 * EPSILON


def nearly_symmetric(rows: Rows, diagonal: Vector) -> bool:
    """Say whether the pattern is symmetric, and the values so nearly that no method could tell.

    Like the scan, it looks up no mirror image: it takes the product of A - A' with a random vector.
    """
    roots = np.sqrt(diagonal)
    draws = np.random.default_rng(0).random(len(roots))
    with np.errstate(all="ignore"):
        difference = np.zeros(len(roots))
        balanced = _skew_product(rows, (1 + draws) / roots, difference)
        return balanced and bool((np.abs(difference) <= _HARMLESS * roots).all())


def symmetric_part(rows: Rows, diagonal: Vector, tolerance: float) -> tuple[Rows, Rows] | None:
    """Return the symmetric part of sorted `rows`, and their own values; one copy if no method could tell.

    Returns None if an entry and its mirror image differ by more than `tolerance`, at a unit diagonal.
    """
    scale, lacking = diagonal**-0.5, np.empty((len(rows.data), 3), np.uint32)
    count, gap = _pair_up(rows, scale, tolerance, rows.indptr.copy(), lacking, np.empty(0))
    if not gap <= tolerance:
        return None
    part = rows
    if count:
        # An entry that cancelled exactly on one side was not stored there.
        i, j, places = lacking[np.lexsort(lacking[:count, 1::-1].T)].T.astype(np.intp)
        indptr = rows.indptr + np.cumsum(np.bincount(i + 1, minlength=len(rows.indptr)))
        part = Rows.of(indptr, np.insert(rows.indices, places, j), np.insert(rows.data, places, 0.0))
    if gap <= _HARMLESS:
        return part, part
    mean = part.data.copy()
    _pair_up(part, scale, tolerance, part.indptr.copy(), lacking, mean)
    return part.with_values(mean), rows


@kernel(fastmath=False, allocates=False)
def _skew_product(rows: Rows, v: Vector, out: Vector) -> bool:
    # Says whether the hashes of the pattern and of its transpose agree, and if so adds (A - A') v to `out`.
    indptr, indices, data = rows
    balance = np.uint64(0)
    for i in range(np.uint64(len(v))):
        for k in range(indptr[i], indptr[i + _ONE]):
            j = np.uint64(indices[k])
            balance += mixed(i * FIRST + j * SECOND) - mixed(j * FIRST + i * SECOND)
    for i in range(np.uint64(0 if balance else len(v))):
        total, own = 0.0, v[i]
        for k in range(indptr[i], indptr[i + _ONE]):
            j = np.uint64(indices[k])
            total += data[k] * v[j]
            out[j] -= data[k] * own
        out[i] += total
    return bool(balance == 0)


@kernel(fastmath=False, allocates=False)
def _pair_up(
    rows: Rows, scale: Vector, tolerance: float, cursors: Indices, lacking: Any, mean: Vector
) -> tuple[int, float]:
    # Row j meets the mirror images of its lower entries in their order, so a cursor finds them without a
    # search, and passes over those that have none. `lacking` gets the row, column and place of each missing
    # image, and `mean`, unless empty, that of each pair. Returns the number missing, and the widest gap.
    indptr, indices, data = rows
    count, widest = 0, 0.0
    for i in range(np.uint64(len(scale))):
        for k in range(cursors[i], indptr[i + _ONE]):
            j, mirror = np.uint64(indices[k]), 0.0
            place, stop = np.uint64(cursors[j]), indptr[j + _ONE]
            while j > i and place < stop and indices[place] < i:
                widest = max(widest, abs(data[place]) * scale[j] * scale[indices[place]])
                count = _note(rows, np.uint64(indices[place]), j, lacking, count)
                place += _ONE
            if j > i and place < stop and indices[place] == i:
                mirror = data[place]
                if len(mean):
                    mean[k] = mean[place] = data[k] * 0.5 + mirror * 0.5
                place += _ONE
            elif j != i:
                count = _note(rows, j, i, lacking, count)
            cursors[j] = place
            widest = max(widest, abs(data[k] - mirror) * scale[i] * scale[j] * (j != i))
        if widest > tolerance:
            break
    return count, widest


@kernel(allocates=False, internal=True)
def _note(rows: Rows, i: Any, j: Any, lacking: Any, count: int) -> int:
    low, high = np.int64(rows.indptr[i]), np.int64(rows.indptr[i + _ONE])
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if rows.indices[middle] < j else (low, middle)
    lacking[count, 0], lacking[count, 1], lacking[count, 2] = i, j, low
    return count + 1
