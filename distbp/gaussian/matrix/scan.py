"""The streaming passes that find out whether rows are clean, and what the solvers need to know of them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distbp.gaussian.matrix.layout import Layout
from distbp.gaussian.matrix.rows import Rows, Vector, read_only
from distbp.runtime.block import Block, Step
from distbp.runtime.collectives import allreduce
from partitioners._core.hashing import FIRST, SECOND, mixed
from partitioners._core.jit import kernel

_ONE, _HALF = np.uint64(1), np.uint64(32)
FIRM = 0.01
"""With this much diagonal dominance, a smoother alone is as fast as a hierarchy."""


class Tally(NamedTuple):
    """What a scan counts. It adds up over pieces of rows, and over blocks."""

    faults: int = 0
    """Unsorted or repeated columns, damaged indices, values that are not finite, and wrong diagonals."""
    imbalance: int = 0
    """Zero modulo 2^64 if the matrix is symmetric."""
    entries: int = 0
    zeros: int = 0
    positives: int = 0
    undominated: int = 0
    loose: int = 0
    """The rows in which the diagonal does not exceed the rest by the share `FIRM`."""
    unanchored: int = 0
    row_sums: float = 0.0
    """The sum over rows of ``min(1, |sum_j A_ij| / A_ii)``."""
    row_magnitudes: float = 0.0
    """The sum over rows of ``sum_j |A_ij| / A_ii``."""

    def plus(self, other: "Tally") -> "Tally":
        """Return the tally of both."""
        return Tally(*(a + b for a, b in zip(self, other, strict=True)))  # type: ignore[arg-type]


class Findings(NamedTuple):
    """For each own node. It is `anchored` if its row, or a linked node's, does not sum to zero."""

    diagonal: Vector
    anchored: NDArray[np.bool_]


def scan(block: Block, pieces: list[Rows], layout: Layout, rounding: float) -> Step[tuple[Tally, Findings]]:
    """Scan consecutive pieces of the block's rows, and return the tally of all blocks.

    `rounding` is the epsilon of the type in which the entries were computed.
    """
    found = Findings(np.empty(layout.size), np.zeros(layout.size, np.bool_))
    tally, first = Tally(), 0
    for rows in pieces:
        place = layout.own.start, first, layout.total
        tally = tally.plus(Tally(*_scan(rows, rows.data.view(np.uint64), place, rounding, found)))
        first += len(rows.indptr) - 1
    return (yield from allreduce(block, tally, Tally.plus)), found


def digest(rows: Rows, b: Vector, start: int) -> int:
    """Return the rows' term of a sum modulo 2^64 that names a system, however its rows are cut."""
    return int(_digest(rows, rows.data.view(np.uint64), read_only(b, np.float64).view(np.uint64), start))


@kernel(fastmath=False, allocates=False)
def _scan(rows: Rows, bits: Any, place: tuple[int, int, int], rounding: float, found: Findings) -> Any:
    # Looking up each entry's mirror image would miss the cache on an unordered matrix. Instead the hashes of
    # (ends, value) are added above the diagonal and subtracted below: by chance they cancel once in 2^64.
    indptr, indices, data = rows
    origin, first, size = np.uint64(place[0]), np.uint64(place[1]), np.uint64(place[2])
    balance = np.uint64(0)
    faults = zeros = positives = undominated = loose = unanchored = 0
    sums = magnitudes = 0.0
    for row in range(np.uint64(len(indptr) - 1)):
        start, stop = indptr[row], indptr[row + _ONE]
        if start > stop or stop > len(data):
            faults += 1
            break
        i = origin + first + row
        k, least = np.uint64(start), np.uint64(0)
        own = total = absolute = 0.0
        while k < stop:
            j, value = np.uint64(indices[k]), data[k]
            faults += int(j < least)
            zeros += value == 0.0
            positives += value > 0.0
            total += value
            absolute += abs(value)
            if j < i:
                balance -= mixed(bits[k] + i * FIRST + j * SECOND)
            elif j > i:
                balance += mixed(bits[k] + j * FIRST + i * SECOND)
            else:
                own = value
            k, least = k + _ONE, j + _ONE
        found.diagonal[first + row] = own
        faults += int(least > size)
        if absolute == 0.0:
            unanchored += 1
            continue
        faults += not own > 0.0
        if not absolute < np.inf:
            for entry in range(start, stop):
                faults += not abs(data[entry]) < np.inf
        undominated += not absolute <= 2.000001 * own
        loose += not absolute <= (2 - FIRM) * own
        sums += min(1.0, abs(total) / own)
        magnitudes += absolute / own
        # A Laplacian's diagonal is a rounded sum of its row, and `total` is rounded again.
        held = not abs(total) < (3 + 0.125 * (stop - start)) * rounding * absolute
        earlier = np.uint64(indices[start]) - origin
        if earlier < first + row and data[start] != 0.0:
            held |= found.anchored[earlier]
        found.anchored[first + row] = held
        unanchored += not held
    return faults, balance, len(data), zeros, positives, undominated, loose, unanchored, sums, magnitudes


@kernel(allocates=False)
def first_oversized(rows: Rows, row_roots: Vector, column_roots: Vector) -> int:
    """Return the position of the first entry whose 2 x 2 principal minor is negative, or else -1."""
    for i in range(len(row_roots)):
        for k in range(rows.indptr[i], rows.indptr[i + 1]):
            if abs(rows.data[k]) > row_roots[i] * column_roots[rows.indices[k]] * (1 + 1e-6):
                return int(np.int64(k))
    return -1


@kernel
def _digest(rows: Rows, bits: Any, b: Any, start: int) -> Any:
    total = np.uint64(0)
    for i in range(len(b)):
        row = np.uint64(start + i + 1) << _HALF
        total += mixed(mixed(~row) ^ b[i])
        for k in range(rows.indptr[i], rows.indptr[i + 1]):
            total += mixed(mixed(row | np.uint64(rows.indices[k])) ^ bits[k])
    return total
