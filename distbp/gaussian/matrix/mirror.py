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
    mean, lacking = np.empty(len(rows.data)), np.empty((len(rows.data), 2), np.uint32)
    count, gap = _average(rows, diagonal**-0.5, tolerance, rows.indptr.copy(), mean, lacking)
    if not gap <= tolerance:
        return None
    # An entry that cancelled exactly on one side was not stored there.
    places, alone = lacking[:count].T.astype(np.intp)
    i, j = rows.indices[alone], np.searchsorted(rows.indptr, alone, side="right") - 1
    order = np.lexsort((j, i))
    added = 0.0 if gap <= _HARMLESS else mean[alone[order]]
    part = rows if gap <= _HARMLESS else rows.with_values(mean)
    del mean, lacking
    if count:
        indptr = rows.indptr + np.cumsum(np.bincount(i + 1, minlength=len(rows.indptr)))
        places = places[order]
        part = Rows.of(indptr, np.insert(rows.indices, places, j[order]), np.insert(part.data, places, added))
    return part, part if gap <= _HARMLESS else rows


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
def _average(
    rows: Rows, scale: Vector, tolerance: float, cursors: Indices, mean: Vector, lacking: Any
) -> tuple[int, float]:
    # Row j meets its mirror images in the order of its columns, so a cursor finds them without a search.
    # `lacking` gets the place where one is missing, and that of the entry. Returns their number, and the
    # widest gap.
    indptr, indices, data = rows
    count, widest = 0, 0.0
    for i in range(len(scale)):
        for k in range(indptr[i], indptr[i + 1]):
            j = np.uint64(indices[k])
            place, stop = np.uint64(cursors[j]), indptr[j + _ONE]
            while place < stop and indices[place] < i:
                place += _ONE
            mirror = 0.0
            if place < stop and indices[place] == i:
                mirror = data[place]
                place += _ONE
            else:
                lacking[count, 0], lacking[count, 1] = place, k
                count += 1
            cursors[j] = place
            gap = abs(data[k] - mirror) * scale[i] * scale[j]
            if gap > tolerance:
                return count, gap
            widest = max(widest, gap)
            mean[k] = data[k] * 0.5 + mirror * 0.5
    return count, widest
