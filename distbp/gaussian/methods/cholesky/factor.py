"""The Cholesky factor of one supernode tree, in one process."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from distbp.gaussian.matrix.rows import Rows, Vector, read_only
from distbp.gaussian.methods.cholesky import inward, outward, substitution
from distbp.gaussian.methods.cholesky.tiles import TILE
from distbp.gaussian.methods.cholesky.tree import LONG_WORK, Storage, SupernodeTree, analyse
from distbp.gaussian.methods.panels import WIDTH, aligned
from partitioners._core.interruption import haltable, poll
from partitioners.ordering.fill_reducing import fill_reducing

NO_ROWS = Rows.of(np.empty(0), np.empty(0), np.empty(0))
NO_NODES = np.empty(0, np.intp)
# Visiting a node takes as long as this many operations on a dense front.
_WORK_PER_NODE = 2000


def balancing(diagonal: Vector) -> Vector:
    """Return the powers of two s that bring s^2 times a positive diagonal between 1/2 and 2."""
    return np.ldexp(1.0, -(np.frexp(diagonal)[1] >> 1))


def _copied(message: Vector, target: Vector | None = None) -> Vector:
    """Copy a message, which can hold gigabytes, in bands between which the call can end."""
    target = np.empty(message.shape) if target is None else target
    for first in range(0, len(message), TILE):
        poll()
        target[first : first + TILE] = message[first : first + TILE]
    return target


class Factor:
    """L with L L' = S A S on the eliminated nodes, for a diagonal scaling S.

    Messages are in the scaled units and on the kept nodes. A node with a null pivot, negative or within
    rounding of zero, is held at zero; see `pivots`. The two passes raise what `poll` raises.
    """

    def __init__(self, tree: SupernodeTree) -> None:
        self.tree = tree
        self.free = len(tree.order) - tree.kept
        self.scale = self.pivots = self._panels = np.empty(0)

    @classmethod
    def of(cls, rows: Rows, diagonal: Vector, work_limit: float = math.inf) -> "Factor | None":
        """Order and factor a whole symmetric matrix, or return None if that takes over `work_limit` flops."""
        elimination = fill_reducing(rows.indptr, rows.indices, work_limit=work_limit)
        if elimination is None:
            return None
        factor = cls(analyse(rows.indptr, rows.indices, elimination, NO_NODES))
        factor.eliminate(rows, balancing(diagonal))
        return factor

    def eliminate(self, rows: Rows, scale: Vector, messages: Sequence[Vector] = ()) -> Vector:
        """Factor the sum of `rows` and `messages`; return what that adds to the kept nodes' precision."""
        tree = self.tree
        # The old factor goes before the new one is allocated.
        self._panels = np.empty(0)
        self._panels = np.zeros(tree.entries)
        self.scale = scale
        self.pivots = np.empty(self.free)
        stack = np.empty(tree.stack)
        for child, message in enumerate(messages):
            _copied(message, tree.message(stack, child))
        storage = Storage(self._panels, stack, np.empty_like(tree.rank))
        self._pass(inward.eliminate, rows, scale, tree, storage, self.pivots)
        return _copied(tree.message(stack, -1))

    def ranked(self, b: Vector, scaled: bool = True) -> Vector:
        """Return S b, or else b, as `forward` takes it: in the order of elimination, and in whole panels."""
        if b.shape[1:] in ((), (1,)):
            return (b.ravel() * self.scale if scaled else b.ravel()).take(self.tree.order)
        x = aligned((len(b), WIDTH * max(1, math.ceil(b.shape[1] / WIDTH))))
        scale = self.scale if scaled else self.scale[:0]
        substitution.rank_rows(read_only(b, np.float64), self.tree.order, scale, x)
        return x

    def forward(self, x: Vector) -> None:
        """Replace the ranked `x` by L^-1 x. Its rows from `free` on become the message to the kept nodes."""
        self._substitute(substitution.forward if x.ndim == 1 else substitution.forward_many, x)

    def backward(self, x: Vector) -> None:
        """Replace the ranked `x` by L'^-1 x, given the kept nodes' values in its rows from `free` on."""
        self._substitute(substitution.backward if x.ndim == 1 else substitution.backward_many, x)

    def restored(self, x: Vector, shape: tuple[int, ...]) -> Vector:
        """Return S x in the matrix's own order, cut to the `shape` of the right-hand side."""
        if x.ndim == 1:
            return (x.take(self.tree.rank) * self.scale)[: shape[0]].reshape(shape)
        out = np.empty(shape)
        substitution.restore_rows(x, self.tree.rank, self.scale, out)
        return out

    def solve(self, b: Vector) -> Vector:
        """Return A^-1 b, where no node is kept. `b` is a vector or has a column for each right-hand side."""
        x = self.ranked(b)
        self.forward(x)
        self.backward(x)
        return self.restored(x, b.shape)

    def invert(self, rows: Rows, message: Vector, covariances: Vector) -> tuple[Vector, list[Vector]]:
        """Given the kept nodes' covariance, return all variances, and the messages for the given supernodes.

        Unless `covariances` is empty, it gets a scaled value at each entry whose row is eliminated first.
        """
        tree = self.tree
        stack, scratch, diagonal = map(np.empty, (tree.stack, 2 * tree.largest_panel, len(tree.order)))
        _copied(message, tree.message(stack, -1))
        diagonal[self.free :] = message.diagonal()
        storage = Storage(self._panels, stack, np.empty_like(tree.rank))
        self._pass(outward.invert, rows, tree, storage, scratch, (diagonal, covariances))
        messages = [_copied(tree.message(stack, child)) for child in range(tree.given)]
        return self.restored(diagonal, diagonal.shape) * self.scale, messages

    def _pass(self, kernel: Callable[..., None], *arguments: Any) -> None:
        poll()
        haltable(kernel, *arguments, long=self.tree.work + _WORK_PER_NODE * self.free > LONG_WORK)

    def _substitute(self, sweep: Callable[..., None], x: Vector) -> None:
        scratch = aligned((self.tree.widest, *x.shape[1:]))
        arguments = self.tree.supernodes, self.tree.rows, self._panels, x, scratch
        if x.ndim == 1:
            sweep(*arguments)
        else:
            haltable(sweep, *arguments, long=2 * self.tree.entries * x.shape[1] > 10 * LONG_WORK)
