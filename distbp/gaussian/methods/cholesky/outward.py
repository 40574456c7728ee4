"""The outward pass of covariance messages: selected inversion by Takahashi's equations.

A supernode receives the covariance Z22 of its update rows. With G = L21 L11^-1 the rest of its front is
Z21 = -Z22 G and Z11 = (L11 L11')^-1 - G' Z21, from which each child gets the part on its own update rows.
See Erisman and Tinney (1975), "On computing certain elements of the inverse of a sparse matrix".
"""

from typing import Any

from distbp.gaussian.matrix.rows import Rows
from distbp.gaussian.methods.cholesky.blas import LOWER, NON_UNIT, PLAIN, TRANSPOSED, lauum, trtri
from distbp.gaussian.methods.cholesky.tiles import TILE, negated_symmetric_product, subtract_product
from distbp.gaussian.methods.cholesky.tree import Storage, SupernodeTree
from partitioners._core.jit import kernel
from partitioners._core.pointers import at, record

_STRIP = 8
_BAND = 64
_BLAS_FROM = 400
_NEGLIGIBLE = 1e-100


@kernel(inline=True, internal=True)
def _subtract_image(target: Any, matrix: Any, lead: int, size: int, vector: Any) -> None:
    # target -= S vector, where S is symmetric and its lower triangle is stored
    for j in range(size):
        column, factor = at(matrix, j * lead), vector[j]
        total = column[j] * factor
        for i in range(j + 1, size):
            target[i] -= column[i] * factor
            total += column[i] * vector[i]
        target[j] -= total


@kernel(internal=True)
def _invert_strip(panel: Any, front: Any, m: int, k: int) -> None:
    # Given Y = -Z22 L21 in the rows from k on of `front`, finish its k columns from the last to the first:
    # Z[i, j] = (delta_ij / L[j, j] - sum over t > j of Z[i, t] L[t, j]) / L[j, j]
    for j in range(k - 1, -1, -1):
        column, factor = at(front, j * m), at(panel, j * m)
        inverse = 1.0 / factor[j]
        for t in range(j + 1, k):
            later, weight = at(front, t * m), factor[t]
            total = 0.0
            for i in range(k, m):
                column[i] -= later[i] * weight
                total += later[i] * factor[i]
            for i in range(j + 1, k):
                total += front[min(i, t) * m + max(i, t)] * factor[i]
            column[t] = -total
        total = 0.0
        for i in range(j + 1, m):
            value = column[i] * inverse
            column[i] = value if abs(value) > _NEGLIGIBLE else 0.0
            total += value * factor[i]
        column[j] = (inverse - total) * inverse


@kernel(internal=True)
def _invert_tile(
    halt: Any, panel: Any, message: Any, w: int, p: int, b: int, m: int, front: Any, gain: Any, info: Any
) -> None:
    # The equations above for w pivots. Their update rows are the p later pivots, which are done, and then
    # the supernode's own. `panel` and `front` point at the first of the w on the diagonal.
    r, below = p + b, at(front, w)
    for j in range(w):
        for i in range(w):
            front[j * m + i] = -panel[j * m + i] if i >= j else 0.0
    trtri(LOWER, NON_UNIT, w, front, m, info)
    for j in range(0, w, _BAND):
        left, right, target = at(panel, j * m + w), at(front, j * m + j), at(gain, j * r)
        subtract_product(halt, PLAIN, PLAIN, r, min(_BAND, w - j), w - j, left, m, right, m, 0.0, target, r)
    lauum(LOWER, w, front, m, info)
    outer_gain, outer = at(gain, p), at(below, p)
    negated_symmetric_product(halt, b, w, message, b, outer_gain, r, outer, m)
    if p:
        later, across = at(below, w * m), at(outer, w * m)
        negated_symmetric_product(halt, p, w, later, m, gain, r, below, m)
        subtract_product(halt, TRANSPOSED, PLAIN, p, w, b, across, m, outer_gain, r, 1.0, below, m)
        subtract_product(halt, PLAIN, PLAIN, b, w, p, across, m, gain, r, 1.0, outer, m)
    for j in range(0, w, _BAND):
        left, right, target = at(gain, j * r), at(below, j * m), at(front, j * m + j)
        subtract_product(
            halt, TRANSPOSED, PLAIN, w - j, min(_BAND, w - j), r, left, r, right, m, 1.0, target, m
        )


@kernel(internal=True)
def _invert_front(
    halt: Any, panel: Any, message: Any, k: int, b: int, front: Any, gain: Any, info: Any
) -> None:
    m, below = k + b, at(front, k)
    if k > _STRIP:
        for first in range((k - 1) // TILE * TILE, -1, -TILE):
            if halt[0]:
                return
            w, corner = min(TILE, k - first), first * m + first
            _invert_tile(
                halt, at(panel, corner), message, w, k - first - w, b, m, at(front, corner), gain, info
            )
        return
    if k > 1 and k * b * b >= _BLAS_FROM:
        negated_symmetric_product(halt, b, k, message, b, at(panel, k), m, below, m)
    else:
        for j in range(k):
            for i in range(b):
                below[j * m + i] = 0.0
            _subtract_image(at(below, j * m), message, b, b, at(panel, j * m + k))
    _invert_strip(panel, front, m, k)


@kernel
def invert(
    halt_array: Any, matrix: Rows, tree: SupernodeTree, storage: Storage, scratch: Any, out: Any
) -> None:
    """Write to `out` the inverse's diagonal by rank, and its entries on the pattern of `matrix`.

    Unless that second array is empty, it gets each entry whose row is eliminated first.
    """
    indptr, indices, _ = matrix
    order, rows, places = tree.order, tree.rows, tree.places
    panels, stack = storage.panels, storage.stack
    diagonal, covariances = out
    supernodes = at(tree.supernodes, 0)
    position = at(storage.position, 0)
    rank = at(tree.rank, 0)
    front, gain = at(scratch, 0), at(scratch, len(scratch) // 2)
    halt = at(halt_array, 0)
    for s in range(len(tree.supernodes) - 1, tree.given - 1, -1):
        if halt[0]:
            return
        supernode = record(supernodes, s)
        first, k, b = supernode.first, supernode.pivots + 0, supernode.updates + 0
        m, message = k + b, at(stack, supernode.slot)
        _invert_front(halt, at(panels, supernode.panel), message, k, b, front, gain, position)
        for j in range(k):
            at(diagonal, first)[j] = front[j * m + j]
        if len(covariances):
            for i in range(m):
                position[first + i if i < k else rows[supernode.listed + i - k]] = i
            for j in range(k):
                node = order[first + j]
                for e in range(indptr[node], indptr[node + 1]):
                    if rank[indices[e]] > first + j:
                        covariances[e] = front[j * m + position[rank[indices[e]]]]
        c = supernode.child
        while c >= 0:
            child = record(supernodes, c)
            size, place = child.updates + 0, at(places, child.listed)
            for j in range(size):
                if halt[0]:
                    return
                target = at(stack, child.slot + j * size)
                source = at(front, place[j] * m) if place[j] < k else at(message, (place[j] - k) * b - k)
                for i in range(j, size):
                    target[i] = source[place[i]]
            c = child.sibling
