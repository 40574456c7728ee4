"""The messages that carry the means: forward and backward substitution along the supernode tree.

`x` is numbered by rank. It is a vector, or has a row for each node and a whole number of panels' columns.
A supernode with few pivots takes these as SIMD vectors, since a dense product would cost more than its work.
"""

from typing import Any

import numpy as np

from distbp.gaussian.methods.cholesky.blas import PLAIN, TRANSPOSED
from distbp.gaussian.methods.cholesky.registers import WIDE
from distbp.gaussian.methods.cholesky.tiles import subtract_product
from distbp.gaussian.methods.panels import WIDTH, by_row
from partitioners._core.jit import kernel
from partitioners._core.pointers import at, record

_STRIP = 16
_PRODUCT_FROM = 4 if WIDE else 16


@kernel(allocates=False)
def forward(supernode_array: Any, rows: Any, panels: Any, x: Any, scratch: Any) -> None:
    """x1 <- L11^-1 x1 and x2 <- x2 - L21 x1, from the leaves to the root."""
    front, values = at(scratch, 0), at(x, 0)
    for s in range(len(supernode_array)):
        supernode = record(at(supernode_array, 0), s)
        k, m = supernode.pivots + 0, supernode.pivots + supernode.updates
        own = at(x, supernode.first)
        update_rows = at(rows, supernode.listed - k)
        for i in range(m):
            front[i] = own[i] if i < k else 0.0
        for j in range(k):
            column = at(panels, supernode.panel + j * m)
            own[j] = value = front[j] / column[j]
            for i in range(j + 1, m):
                front[i] -= column[i] * value
        for i in range(k, m):
            values[update_rows[i]] += front[i]


@kernel(allocates=False)
def backward(supernode_array: Any, rows: Any, panels: Any, x: Any, scratch: Any) -> None:
    """x1 <- L11'^-1 (x1 - L21' x2), from the root to the leaves."""
    front, values = at(scratch, 0), at(x, 0)
    for s in range(len(supernode_array) - 1, -1, -1):
        supernode = record(at(supernode_array, 0), s)
        k, m = supernode.pivots + 0, supernode.pivots + supernode.updates
        own = at(x, supernode.first)
        update_rows = at(rows, supernode.listed - k)
        for i in range(k, m):
            front[i] = values[update_rows[i]]
        for j in range(k - 1, -1, -1):
            column, total = at(panels, supernode.panel + j * m), 0.0
            for i in range(j + 1, m):
                total += column[i] * front[i]
            own[j] = front[j] = (own[j] - total) / column[j]


@kernel(allocates=False)
def forward_many(halt_array: Any, supernode_array: Any, rows: Any, panels: Any, x: Any, scratch: Any) -> None:
    """`forward` for many columns. Dense products read the row-major `x` as its transpose."""
    values, front = by_row((x, scratch))
    halt, updates, r = at(halt_array, 0), at(scratch, 0), x.shape[1]
    lanes = r // WIDTH
    for s in range(len(supernode_array)):
        if halt[0]:
            return
        supernode = record(at(supernode_array, 0), s)
        k, b = supernode.pivots + 0, supernode.updates + 0
        m = k + b
        own = supernode.first * lanes
        panel, pivots = at(panels, supernode.panel), at(x, own * WIDTH)
        update_rows = at(rows, supernode.listed)
        for first in range(0, k, _STRIP):
            count = min(_STRIP, k - first)
            if first:
                left, target = at(panel, first), at(pivots, first * r)
                subtract_product(halt, PLAIN, TRANSPOSED, r, count, first, pivots, r, left, m, 1.0, target, r)
            for i in range(count):
                row = at(panel, first * m + first + i)
                inverse = 1.0 / row[i * m]
                for c in range(own + first * lanes, own + (first + 1) * lanes):
                    total = _dot(row, m, values, c, lanes, i)
                    values[c + i * lanes] = (values[c + i * lanes] - total) * inverse
        if k >= _PRODUCT_FROM:
            subtract_product(halt, PLAIN, TRANSPOSED, r, b, k, pivots, r, at(panel, k), m, 0.0, updates, r)
        for i in range(b):
            place = update_rows[i] * lanes
            for c in range(lanes):
                if k >= _PRODUCT_FROM:
                    values[place + c] += front[i * lanes + c]
                else:
                    values[place + c] -= _dot(at(panel, k + i), m, values, own + c, lanes, k)


@kernel(allocates=False)
def backward_many(
    halt_array: Any, supernode_array: Any, rows: Any, panels: Any, x: Any, scratch: Any
) -> None:
    """`backward` for many columns."""
    values, front = by_row((x, scratch))
    halt, updates, r = at(halt_array, 0), at(scratch, 0), x.shape[1]
    lanes = r // WIDTH
    for s in range(len(supernode_array) - 1, -1, -1):
        if halt[0]:
            return
        supernode = record(at(supernode_array, 0), s)
        k, b = supernode.pivots + 0, supernode.updates + 0
        m = k + b
        own = supernode.first * lanes
        panel, pivots = at(panels, supernode.panel), at(x, own * WIDTH)
        update_rows = at(rows, supernode.listed)
        for i in range(b):
            for c in range(lanes):
                front[i * lanes + c] = values[update_rows[i] * lanes + c]
        if k >= _PRODUCT_FROM and b:
            subtract_product(halt, PLAIN, PLAIN, r, k, b, updates, r, at(panel, k), m, 1.0, pivots, r)
        for first in range((k - 1) // _STRIP * _STRIP, -1, -_STRIP):
            stop = min(first + _STRIP, k)
            if stop < k:
                done, below, target = at(pivots, stop * r), at(panel, first * m + stop), at(pivots, first * r)
                subtract_product(halt, PLAIN, PLAIN, r, _STRIP, k - stop, done, r, below, m, 1.0, target, r)
            for j in range(stop - 1, first - 1, -1):
                column = at(panel, j * m)
                inverse = 1.0 / column[j]
                for c in range(lanes):
                    place = own + j * lanes + c
                    total = _dot(at(column, j + 1), 1, values, place + lanes, lanes, stop - j - 1)
                    if k < _PRODUCT_FROM:
                        total += _dot(at(column, k), 1, front, c, lanes, b)
                    values[place] = (values[place] - total) * inverse


@kernel(inline=True, internal=True, allocates=False)
def _dot(entries: Any, step: int, vectors: Any, first: int, stride: int, count: int) -> Any:
    total = 0.0
    for t in range(count):
        total += entries[t * step] * vectors[first + t * stride]
    return total


@kernel(allocates=False)
def rank_rows(b: Any, order: Any, scale: Any, x: Any) -> None:
    """Write row `order[i]` of `b`, times its `scale` unless that is empty, to row i of the wider `x`."""
    (values,) = by_row((x,))
    lanes = x.shape[1] // WIDTH
    for i in range(len(order)):
        values[(i + 1) * lanes - 1] = 0.0
        node = np.uint32(order[i])
        weight = scale[node] if len(scale) else 1.0
        source, target = at(b, node * b.shape[1]), at(x, i * x.shape[1])
        for c in range(b.shape[1]):
            target[c] = source[c] * weight


@kernel(allocates=False)
def restore_rows(x: Any, rank: Any, scale: Any, out: Any) -> None:
    """Write row `rank[i]` of `x`, times `scale[i]`, to row i of the narrower `out`."""
    for i in range(len(out)):
        weight = scale[i]
        source, target = at(x, rank[i] * x.shape[1]), at(out, i * out.shape[1])
        for c in range(out.shape[1]):
            target[c] = source[c] * weight
