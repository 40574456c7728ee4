"""The streaming pass that finds out whether a matrix is clean, and what the solvers need to know of it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from distbp.gaussian.matrix import EPSILON, Indices, Matrix, Rows, Vector, read_only
from partitioners._core.jit import kernel

# The multipliers of the SplitMix64 generator.
_FIRST, _SECOND = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_ONE, _HALF = np.uint64(1), np.uint64(32)


def scan(rows: Rows, rounding: float) -> tuple[Matrix, bool] | None:
    """Return the matrix and whether it is diagonally dominant, or None if it is not a `Matrix`.

    `rounding` is the epsilon of the type in which the entries were computed.
    """
    size = len(rows.indptr) - 1
    diagonal, anchored = np.empty(size), np.zeros(size, np.bool_)
    clean, dominated, ratios = _scan(*rows, rows.data.view(np.uint64), rounding, diagonal, anchored)
    if not clean:
        return None
    floating = None if anchored.all() else _floating_components(rows, anchored, rounding)
    return Matrix(rows, read_only(diagonal, np.float64), ratios / size, floating, rounding), dominated


def oversized_entry(matrix: Matrix) -> int | None:
    """Return the position of the first entry whose 2 x 2 principal minor is negative, if there is one."""
    position = _first_oversized(*matrix.rows, np.sqrt(matrix.diagonal))
    return None if position < 0 else position


@kernel(fastmath=False, allocates=False)
def _scan(
    indptr: Indices,
    indices: Indices,
    data: Vector,
    bits: Any,
    rounding: float,
    diagonal: Vector,
    anchored: Any,
) -> tuple[bool, bool, float]:
    # Looking up each entry's mirror image would miss the cache on an unordered matrix. Instead the hashes of
    # (ends, value) are added above the diagonal and subtracted below: by chance they cancel once in 2^64.
    # A node is anchored if its row does not sum to zero, or if an earlier neighbour is.
    size, balance, dominated, ratios = np.uint64(len(diagonal)), np.uint64(0), True, 0.0
    for i in range(size):
        start, stop = indptr[i], indptr[i + _ONE]
        if start > stop or stop > len(data):
            return False, False, 0.0
        k, least, own, total, absolute = np.uint64(start), np.uint64(0), 0.0, 0.0, 0.0
        while k < stop:
            j, value = np.uint64(indices[k]), data[k]
            if j < least or value == 0.0:
                return False, False, 0.0
            total += value
            absolute += abs(value)
            if j < i:
                balance -= mixed(bits[k] + i * _FIRST + j * _SECOND)
            elif j > i:
                balance += mixed(bits[k] + j * _FIRST + i * _SECOND)
            else:
                own = value
            k, least = k + _ONE, j + _ONE
        diagonal[i] = own
        if start == stop:
            continue
        if least > size or not own > 0.0:
            return False, False, 0.0
        if not absolute < np.inf:
            for entry in range(start, stop):
                if not abs(data[entry]) < np.inf:
                    return False, False, 0.0
        dominated &= absolute <= 2.000001 * own
        ratios += min(1.0, abs(total) / own)
        # A Laplacian's diagonal is a rounded sum of its row, and `total` is rounded again.
        held = not abs(total) < (3 + 0.125 * (stop - start)) * rounding * absolute
        anchored[i] = held | anchored[indices[start]]
    return balance == 0, dominated, ratios


@kernel(inline=True, allocates=False)
def mixed(word: Any) -> Any:
    """Return a 64-bit hash of a word."""
    word = (word ^ (word >> _HALF)) * _FIRST
    word = (word ^ (word >> _HALF)) * _SECOND
    return word ^ (word >> _HALF)


@kernel(allocates=False)
def _first_oversized(indptr: Indices, indices: Indices, data: Vector, root: Vector) -> int:
    for i in range(len(root)):
        for k in range(indptr[i], indptr[i + 1]):
            if abs(data[k]) > root[i] * root[indices[k]] * (1 + 1e-6):
                return int(np.int64(k))
    return -1


def _floating_components(
    rows: Rows, anchored: NDArray[np.bool_], rounding: float
) -> NDArray[np.int32] | None:
    labels = np.empty(len(anchored), np.int32)
    count = _label_floating(rows.indptr, rows.indices, anchored, labels)
    if count and rounding > EPSILON:
        # Row sums that all lean one way are a small shift, which float64 resolves, and not mere rounding.
        sums = rows.to_scipy() @ np.ones(len(labels))
        shifted = np.bincount(labels + 1, sums) > 0.9 * np.bincount(labels + 1, np.abs(sums))
        count = _label_floating(rows.indptr, rows.indices, anchored | shifted[labels + 1], labels)
    return labels if count else None


@kernel(allocates=False)
def _label_floating(indptr: Indices, indices: Indices, anchored: Any, parents: Any) -> int:
    # Union-find by Rem's splicing, in which a parent precedes its child and -1 is the ground. Then the
    # parents give way to the numbers of the components that are not tied to the ground.
    for i in range(len(parents)):
        parents[i] = -1 if anchored[i] else i
    for i in range(len(parents)):
        if anchored[i]:
            continue
        for k in range(indptr[i], indptr[i + 1]):
            a, b = np.int64(i), np.int64(indices[k])
            if b > a and not anchored[b]:
                continue
            above_a, above_b = np.int64(parents[a]), np.int64(parents[b])
            while above_a != above_b:
                if above_a < above_b:
                    a, b, above_a, above_b = b, a, above_b, above_a
                parents[a] = above_b
                if a == above_a:
                    break
                a, above_a = above_a, np.int64(parents[above_a])
    count = 0
    for i in range(len(parents)):
        if parents[i] == i:
            parents[i] = count
            count += 1
        elif parents[i] >= 0:
            parents[i] = parents[parents[i]]
    return count
