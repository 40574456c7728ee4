"""The inward pass of precision messages: multifrontal Cholesky factorisation.

A supernode sums its own entries and its children's messages into a front [F11 F21'; F21 F22], keeps the panel
[L11; L21] with L11 L11' = F11 and L21 L11' = F21, and sends F22 - L21 L21' to its parent.
"""

import math
from typing import Any

from distbp.gaussian.matrix.rows import Rows
from distbp.gaussian.methods.cholesky.blas import PLAIN, TRANSPOSED
from distbp.gaussian.methods.cholesky.tiles import subtract_product, subtract_square
from distbp.gaussian.methods.cholesky.tree import Storage, SupernodeTree
from partitioners._core.jit import kernel
from partitioners._core.lanes import load, store
from partitioners._core.pointers import at, record

# The matrix is scaled to a diagonal near 1, so a smaller pivot is nothing but rounding.
LEAST_PIVOT = 2.0**-48
# Correlations decay exponentially with distance, and arithmetic on subnormal numbers is slow.
_NEGLIGIBLE = 1e-100
_STRIP = 8
_RUN = (0.0,) * 8
_BLAS_FROM = 600


@kernel(inline=True, internal=True)
def _subtract_columns(target: Any, length: int, columns: Any, lead: int, count: int) -> None:
    # target -= sum over t < count of columns[:, t] columns[0, t]
    t = 0
    while t + 4 <= count:
        a = at(columns, t * lead)
        b, c, d = at(a, lead), at(a, 2 * lead), at(a, 3 * lead)
        a0, b0, c0, d0 = a[0], b[0], c[0], d[0]
        for i in range(length):
            target[i] -= a[i] * a0 + b[i] * b0 + c[i] * c0 + d[i] * d0
        t += 4
    if t + 2 <= count:
        a, b = at(columns, t * lead), at(columns, (t + 1) * lead)
        a0, b0 = a[0], b[0]
        for i in range(length):
            target[i] -= a[i] * a0 + b[i] * b0
        t += 2
    if t < count:
        a = at(columns, t * lead)
        a0 = a[0]
        for i in range(length):
            target[i] -= a[i] * a0


@kernel(internal=True)
def _factor_panel(halt: Any, panel: Any, m: int, k: int, pivots: Any) -> None:
    # Strips of columns are factored by hand. Strip number t then updates as many of the next strips as the
    # lowest set bit of t says, which is the schedule of recursive Cholesky and puts most work in BLAS.
    for start in range(0, k, _STRIP):
        if halt[0]:
            return
        stop = min(start + _STRIP, k)
        for j in range(start, stop):
            column = at(panel, j * m + j)
            _subtract_columns(column, m - j, at(panel, start * m + j), m, j - start)
            pivots[j] = column[0]
            # At a null pivot, an infinite root holds the node at zero, so a singular matrix is solved too.
            root = math.sqrt(column[0]) if column[0] > LEAST_PIVOT else math.inf
            inverse = 1.0 / root
            for i in range(1, m - j):
                value = column[i] * inverse
                column[i] = value if abs(value) > _NEGLIGIBLE else 0.0
            column[0] = root
        if stop < k:
            depth = stop & -stop
            width = min(depth, k - stop)
            done, ahead = at(panel, (stop - depth) * m + stop), at(panel, stop * m + stop)
            skip = width if width > 32 else 0
            if skip:
                subtract_square(halt, width, depth, done, m, 1.0, ahead, m)
            rest, below, target = m - stop - skip, at(done, skip), at(ahead, skip)
            subtract_product(halt, PLAIN, TRANSPOSED, rest, width, depth, below, m, done, m, 1.0, target, m)


@kernel(inline=True, internal=True)
def _add_columns(
    halt: Any, target: Any, lead: int, shift: int, message: Any, size: int, places: Any, j: int, stop: int
) -> int:
    # Add the message's columns from j on whose places are below `stop`, at their places less `shift`.
    while j < size and places[j] < stop and not halt[0]:
        column, source = at(target, (places[j] - shift) * lead - shift), at(message, j * size)
        i = j
        while i < size:
            # Most of a large message goes to runs of consecutive places.
            if i + len(_RUN) <= size and places[i + len(_RUN) - 1] - places[i] == len(_RUN) - 1:
                store(column, places[i], load(_RUN, column, places[i]) + load(_RUN, source, i))
                i += len(_RUN)
            else:
                stop_at = min(size, (i | len(_RUN) - 1) + 1)
                while i < stop_at:
                    column[places[i]] += source[i]
                    i += 1
        j += 1
    return j


@kernel
def eliminate(
    halt_array: Any, matrix: Rows, scale_array: Any, tree: SupernodeTree, storage: Storage, pivots: Any
) -> None:
    """Factor diag(scale) A diag(scale), plus the messages that are given, into panels that start at zero."""
    indptr, indices, data = matrix
    order, rows, places = tree.order, tree.rows, tree.places
    panels, stack = storage.panels, storage.stack
    supernodes = at(tree.supernodes, 0)
    position = at(storage.position, 0)
    scale = at(scale_array, 0)
    rank = at(tree.rank, 0)
    halt = at(halt_array, 0)
    for s in range(tree.given, len(tree.supernodes)):
        if halt[0]:
            return
        supernode = record(supernodes, s)
        first, k, b = supernode.first, supernode.pivots + 0, supernode.updates + 0
        m = k + b
        panel = at(panels, supernode.panel)
        message = at(stack, supernode.slot)
        if len(indptr):
            update_rows = at(rows, supernode.listed)
            for i in range(k):
                position[first + i] = i
            for i in range(b):
                position[update_rows[i]] = k + i
            for j in range(k):
                node, column = at(order, first)[j], at(panel, j * m)
                for e in range(at(indptr, node)[0], at(indptr, node)[1]):
                    other = indices[e]
                    if rank[other] >= first + j:
                        column[position[rank[other]]] = data[e] * scale[other] * scale[node]
        c = supernode.child
        while c >= 0:
            child = record(supernodes, c)
            _add_columns(
                halt, panel, m, 0, at(stack, child.slot), child.updates, at(places, child.listed), 0, k
            )
            c = child.sibling

        _factor_panel(halt, panel, m, k, at(pivots, first))
        if k > 1 and k * b * b >= _BLAS_FROM:
            subtract_square(halt, b, k, at(panel, k), m, 0.0, message, b)
        else:
            for i in range(b * b):
                message[i] = 0.0
            for j in range(b):
                _subtract_columns(at(message, j * b + j), b - j, at(panel, k + j), m, k)

        c = supernode.child
        while c >= 0:
            child = record(supernodes, c)
            place, j = at(places, child.listed), 0
            while j < child.updates and place[j] < k:
                j += 1
            _add_columns(halt, message, b, k, at(stack, child.slot), child.updates, place, j, m)
            c = child.sibling
