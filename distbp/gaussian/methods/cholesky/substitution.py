"""The messages that carry the means: forward and backward substitution along the supernode tree.

`x` is numbered by rank. It is a vector, or has a row for each node and a whole number of panels' columns.
A supernode with few pivots takes these as SIMD vectors, since a call of BLAS would cost more than its work.
"""

from typing import Any

import numpy as np

from distbp.gaussian.methods.cholesky.blas import LOWER, NON_UNIT, PLAIN, RIGHT, TRANSPOSED, gemm, trsm
from distbp.gaussian.methods.panels import WIDTH, by_row
from partitioners._core.jit import kernel
from partitioners._core.pointers import at, record

_GEMM_FROM, _TRSM_FROM = 16, 96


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
def forward_many(supernode_array: Any, rows: Any, panels: Any, x: Any, scratch: Any) -> None:
    """`forward` for many columns. BLAS reads the row-major `x` as its transpose."""
    values, front = by_row((x, scratch))
    r = x.shape[1]
    lanes = r // WIDTH
    for s in range(len(supernode_array)):
        supernode = record(at(supernode_array, 0), s)
        k, b = supernode.pivots + 0, supernode.updates + 0
        m = k + b
        own = supernode.first * lanes
        panel = at(panels, supernode.panel)
        update_rows = at(rows, supernode.listed)
        if k >= _TRSM_FROM:
            trsm(RIGHT, LOWER, TRANSPOSED, NON_UNIT, r, k, 1.0, panel, m, at(x, own * WIDTH), r)
        else:
            for i in range(k):
                inverse = 1.0 / panel[i * m + i]
                for c in range(own, own + lanes):
                    total = _dot(at(panel, i), m, values, c, lanes, i)
                    values[c + i * lanes] = (values[c + i * lanes] - total) * inverse
        if k >= _GEMM_FROM:
            gemm(
                PLAIN,
                TRANSPOSED,
                r,
                b,
                k,
                1.0,
                at(x, own * WIDTH),
                r,
                at(panel, k),
                m,
                0.0,
                at(scratch, 0),
                r,
            )
        for i in range(b):
            target = update_rows[i] * lanes
            for c in range(lanes):
                if k >= _GEMM_FROM:
                    values[target + c] -= front[i * lanes + c]
                else:
                    values[target + c] -= _dot(at(panel, k + i), m, values, own + c, lanes, k)


@kernel(allocates=False)
def backward_many(supernode_array: Any, rows: Any, panels: Any, x: Any, scratch: Any) -> None:
    """`backward` for many columns."""
    values, front = by_row((x, scratch))
    r = x.shape[1]
    lanes = r // WIDTH
    for s in range(len(supernode_array) - 1, -1, -1):
        supernode = record(at(supernode_array, 0), s)
        k, b = supernode.pivots + 0, supernode.updates + 0
        m = k + b
        own = supernode.first * lanes
        panel = at(panels, supernode.panel)
        update_rows = at(rows, supernode.listed)
        for i in range(b):
            for c in range(lanes):
                front[i * lanes + c] = values[update_rows[i] * lanes + c]
        if k >= _GEMM_FROM:
            gemm(PLAIN, PLAIN, r, k, b, -1.0, at(scratch, 0), r, at(panel, k), m, 1.0, at(x, own * WIDTH), r)
        if k >= _TRSM_FROM:
            trsm(RIGHT, LOWER, PLAIN, NON_UNIT, r, k, 1.0, panel, m, at(x, own * WIDTH), r)
            continue
        for j in range(k - 1, -1, -1):
            column = at(panel, j * m)
            inverse = 1.0 / column[j]
            for c in range(lanes):
                place = own + j * lanes + c
                total = _dot(at(column, j + 1), 1, values, place + lanes, lanes, k - j - 1)
                if k < _GEMM_FROM:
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
