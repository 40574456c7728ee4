"""The messages that carry the means: forward and backward substitution along the cluster tree.

`x` is numbered by rank, and is a vector or has one row for each node and a column for each right-hand side.
"""

from typing import Any

from distbp.gaussian.methods.cholesky.blas import LOWER, NON_UNIT, PLAIN, RIGHT, TRANSPOSED, gemm, trsm
from partitioners._core.jit import kernel
from partitioners._core.pointers import at, record


@kernel
def forward(cluster_array: Any, rows: Any, panels: Any, x: Any, scratch: Any) -> None:
    """x1 <- L11^-1 x1 and x2 <- x2 - L21 x1, from the leaves to the root."""
    front, values = at(scratch, 0), at(x, 0)
    for s in range(len(cluster_array)):
        cluster = record(at(cluster_array, 0), s)
        k, m = cluster.pivots + 0, cluster.pivots + cluster.border
        own, border = at(x, cluster.first), at(rows, cluster.listed - k)
        for i in range(m):
            front[i] = own[i] if i < k else 0.0
        for j in range(k):
            column = at(panels, cluster.panel + j * m)
            own[j] = value = front[j] / column[j]
            for i in range(j + 1, m):
                front[i] -= column[i] * value
        for i in range(k, m):
            values[border[i]] += front[i]


@kernel
def backward(cluster_array: Any, rows: Any, panels: Any, x: Any, scratch: Any) -> None:
    """x1 <- L11'^-1 (x1 - L21' x2), from the root to the leaves."""
    front, values = at(scratch, 0), at(x, 0)
    for s in range(len(cluster_array) - 1, -1, -1):
        cluster = record(at(cluster_array, 0), s)
        k, m = cluster.pivots + 0, cluster.pivots + cluster.border
        own, border = at(x, cluster.first), at(rows, cluster.listed - k)
        for i in range(k, m):
            front[i] = values[border[i]]
        for j in range(k - 1, -1, -1):
            column, total = at(panels, cluster.panel + j * m), 0.0
            for i in range(j + 1, m):
                total += column[i] * front[i]
            own[j] = front[j] = (own[j] - total) / column[j]


@kernel
def forward_many(cluster_array: Any, rows: Any, panels: Any, x: Any, scratch: Any) -> None:
    """`forward` for many columns. BLAS reads the row-major `x` as its transpose."""
    front, r = at(scratch, 0), x.shape[1]
    for s in range(len(cluster_array)):
        cluster = record(at(cluster_array, 0), s)
        k, b, m = cluster.pivots, cluster.border, cluster.pivots + cluster.border
        own, panel = at(x, cluster.first * r), at(panels, cluster.panel)
        if k:
            trsm(RIGHT, LOWER, TRANSPOSED, NON_UNIT, r, k, 1.0, panel, m, own, r)
            gemm(PLAIN, TRANSPOSED, r, b, k, 1.0, own, r, at(panel, k), m, 0.0, front, r)
            for i in range(b):
                target = at(x, rows[cluster.listed + i] * r)
                for c in range(r):
                    target[c] -= front[i * r + c]


@kernel
def backward_many(cluster_array: Any, rows: Any, panels: Any, x: Any, scratch: Any) -> None:
    """`backward` for many columns."""
    front, r = at(scratch, 0), x.shape[1]
    for s in range(len(cluster_array) - 1, -1, -1):
        cluster = record(at(cluster_array, 0), s)
        k, b, m = cluster.pivots, cluster.border, cluster.pivots + cluster.border
        own, panel = at(x, cluster.first * r), at(panels, cluster.panel)
        if k:
            for i in range(b):
                source = at(x, rows[cluster.listed + i] * r)
                for c in range(r):
                    front[i * r + c] = source[c]
            gemm(PLAIN, PLAIN, r, k, b, -1.0, front, r, at(panel, k), m, 1.0, own, r)
            trsm(RIGHT, LOWER, PLAIN, NON_UNIT, r, k, 1.0, panel, m, own, r)
