"""Sparse products for building coarse levels. Their columns come out unsorted.

The `data` of an interpolation may be a panel. Each entry then stands for `width` consecutive columns.
Sums of zero stay stored, so that P'AP has a symmetric pattern.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from distbp.gaussian.matrix.rows import Indices, Rows, Vector
from distbp.gaussian.methods.panels import WIDTH, aligned, by_row
from partitioners._core.interruption import poll
from partitioners._core.jit import kernel

_ONE = np.uint64(1)
_BETWEEN_POLLS = 10**6


class _Work(NamedTuple):
    """One row of P'A as dense `sums` and a list of `columns`, with the marks of it and of a row of P'AP."""

    sums: Vector
    columns: Indices
    seen: Indices
    ends: Indices


def numbered(rows: Rows, columns: int) -> Any:
    """Return a SciPy matrix of the same pattern, which holds the place of each entry."""
    return rows._replace(data=np.arange(len(rows.indices), dtype=np.int32)).to_scipy(columns)


def multiply(left: Rows, right: Rows, columns: int) -> Rows:
    """Return the product, whose arrays may be written to."""
    ends = np.zeros(columns, np.uint32)
    size, read = len(left.indptr) - 1, len(left.data)
    return _filled(lambda *rest: _multiply(left, right, ends, *rest), size, read, columns, right.data)


def triple_product(transpose: Rows, matrix: Rows, right: Rows, width: int = 1) -> Rows:
    """Return P' A R, without ever holding P'A. R has as many columns as P.

    If R's data is a panel, `transpose` holds no values but their places in it, as from `numbered`.
    """
    size, inner = len(transpose.indptr) - 1, len(right.indptr) - 1
    sums = aligned((inner, *right.data.shape[1:]))
    sums.fill(0.0)
    work = _Work(sums, np.empty(inner + 1, np.uint32), np.zeros(inner, np.uint32), np.zeros(size, np.uint32))
    panel = right.data.ndim == 2
    values, places = (
        (right.data, transpose.data.view(np.uint32)) if panel else (transpose.data, right.indptr[:0])
    )
    factors = transpose._replace(data=values), matrix, right._replace(data=right.data.reshape(-1))
    read = len(matrix.indices)
    return _filled(lambda *rest: _triple(factors, places, width, work, *rest), size, read, size * width, sums)


def _filled(fill: Callable[[int, int, Rows], int], size: int, read: int, longest: int, like: Vector) -> Rows:
    """Return the rows that `fill` writes, from one to before another, while the `longest` would fit.

    They are made from about `read` entries.
    """
    out = Rows(np.zeros(size + 1, np.uint32), np.empty(0, np.uint32), like[:0])
    done = filled = 0
    while done < size:
        poll()
        if filled + longest >= len(out.indices):
            # The rows so far tell how much room the rest will need.
            room = (
                (max(filled + size, int(1.15 * filled * size / done)) if done else read // 64) + longest + 1
            )
            old, out = out, Rows(out.indptr, np.empty(room, np.uint32), aligned((room, *like.shape[1:])))
            out.indices[:filled], out.data[:filled] = old.indices[:filled], old.data[:filled]
            del old
        done = fill(done, min(size, done + 1 + size * _BETWEEN_POLLS // (read + 1)), out)
        filled = int(out.indptr[done])
    return Rows(out.indptr, out.indices[:filled], out.data[:filled])


@kernel(allocates=False)
def _multiply(left: Rows, right: Rows, ends: Indices, start: int, stop: int, out: Rows) -> int:
    # C_ib = sum_j A_ij B_jb. Returns the row reached.
    # Column b was last written just before `ends[b]`, which tells whether this row holds it yet.
    indptr, indices, data = left
    right_indptr, right_indices, _ = right
    out_indptr, out_indices, _ = out
    right_data, out_data = by_row((right.data, out.data))
    filled = np.uint64(out_indptr[start])
    for row in range(start, stop):
        if np.int64(filled) + len(ends) >= len(out_indices):
            return row
        i, first = np.uint64(row), filled
        for k in range(indptr[i], indptr[i + _ONE]):
            j, value = np.uint64(indices[k]), data[k]
            for m in range(right_indptr[j], right_indptr[j + _ONE]):
                b = right_indices[m]
                if ends[b] > first:
                    out_data[ends[b] - _ONE] += value * right_data[m]
                else:
                    out_indices[filled], out_data[filled] = b, value * right_data[m]
                    filled += _ONE
                    ends[b] = filled
        out_indptr[i + _ONE] = filled
    return stop


@kernel(allocates=False)
def _triple(
    factors: tuple[Rows, Rows, Rows],
    places: Indices,
    width: int,
    work: _Work,
    start: int,
    stop: int,
    out: Rows,
) -> int:
    # W = P'[a] A, and then C[a] = W R, with `ends` as in `_multiply`. R's data is flat.
    (left_indptr, left_indices, left), (indptr, indices, data), (right_indptr, right_indices, right) = factors
    out_indptr, out_indices, _ = out
    _, columns, seen, ends = work
    left_data, sums, out_data = by_row((left, work.sums, out.data))
    count, stride = (np.uint64(width), np.uint64(WIDTH)) if left.ndim == 2 else (_ONE, _ONE)
    filled = np.uint64(out_indptr[start])
    for row in range(start, stop):
        if np.int64(filled) + len(ends) * width >= len(out_indices):
            return row
        a, first, found = np.uint64(row), filled, np.uint64(0)
        for k in range(left_indptr[a], left_indptr[a + _ONE]):
            i, value = np.uint64(left_indices[k]), left_data[places[k] if left.ndim == 2 else k]
            for m in range(indptr[i], indptr[i + _ONE]):
                j = indices[m]
                sums[j] += value * data[m]
                columns[found] = j
                found += np.uint64(seen[j] <= a)
                seen[j] = a + _ONE
        for place in range(found):
            i = np.uint64(columns[place])
            value = sums[i]
            sums[i] = 0.0
            for m in range(right_indptr[i], right_indptr[i + _ONE]):
                b = right_indices[m]
                if ends[b] <= first:
                    for c in range(count):
                        out_indices[filled + c], out_data[filled + c] = b * count + c, 0.0
                    filled += count
                    ends[b] = filled
                target = ends[b] - count
                for c in range(count):
                    out_data[target + c] += value * right[m * stride + c]
        out_indptr[a + _ONE] = filled
    return stop
