"""Estimates of the error in x, which a small residual does not bound.

Where a matrix is heavy in some directions and light in others, as precise observations of averages make it,
x can be anything in the light ones while the residual is tiny.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from distbp.gaussian.matrix.blocks import BlockMatrix
from distbp.gaussian.matrix.equilibration import Operator
from distbp.gaussian.matrix.rows import EPSILON, Rows, Vector
from distbp.gaussian.matrix.spectrum import dot
from distbp.gaussian.stopping import StopRule, Sums, spent
from distbp.runtime.block import Block, Step
from distbp.runtime.collectives import allreduce
from partitioners._core.breadth_first import ball

ERROR_PER_RTOL = 300
"""The estimated relative error of x may be this many times `rtol`."""

# The steps over this last share of the iterations, and at least the last two, stand for the error.
_RECENT = 0.1
_PATCHES, _PATCH_NODES = 3, 80
_BOUND_STEPS, _ROUGH = 30, 0.1
# An estimate leaves this factor for its own error, which a bound does not need.
_CAUTION = 3
# The steps between two looks at the clock.
_STEPS_UNASKED = 8


def recent_steps(squares: Sequence[Any]) -> Any:
    """Bound the square of the distance that an iteration has lately moved, given that of each step."""
    count = max(2, int(_RECENT * len(squares)))
    return count * sum(squares[-count:]) if len(squares) >= count else math.inf


def doubt(rule: StopRule, sums: Sums, steps: float, size: float, lightest: float) -> float:
    """Return the factor by which the estimated error of a multilevel iterate x is too large.

    `sums` are its residual's, `steps` its `recent_steps`, `size` its square, and `lightest` a patch's.
    """
    if rule.conclusive(sums):
        return 0.0
    error = rule.error(sums)
    moved = math.sqrt(steps / size) if steps < size else 1.0
    # Light directions move x only once the residual has come down to their level.
    hidden = error / max(lightest, EPSILON)
    excess = max(moved, hidden) / (ERROR_PER_RTOL * max(rule.rtol, EPSILON))
    return min(excess, error / rule.conclusive_error)


def lightest_patch(rows: Rows, diagonal: Vector) -> float:
    """Return the least eigenvalue of D^-1 A on a few small patches, which bounds the matrix's from above.

    The patches lie at the heaviest rows of parts of the matrix, and at their middles. One with no positive
    coupling is passed over: its light directions are constant on aggregates, so coarse levels find them.
    """
    indptr, indices, data = rows
    least = 1.0
    bounds = np.unique(np.linspace(0, len(diagonal), _PATCHES + 1).astype(int))
    for start, stop in pairwise(bounds):
        for centre in (start + int(np.argmax(diagonal[start:stop])), (start + stop) // 2):
            if np.count_nonzero(data[indptr[centre] : indptr[centre + 1]] > 0) > 1:
                patch = ball(indptr, indices, centre, _PATCH_NODES)[:_PATCH_NODES]
                least = min(least, _least_eigenvalue(rows, diagonal, np.sort(patch)))
    return max(least, 0.0)


def _least_eigenvalue(rows: Rows, diagonal: Vector, nodes: np.ndarray) -> float:
    return float(np.linalg.eigvalsh(rows.among(nodes).at_unit_diagonal(diagonal[nodes]))[0])


def relative_error(
    block: Block, operator: Operator, b: Vector, x: Vector, allowed: float, most_steps: int
) -> Step[float]:
    """Estimate the relative error in the caller's units of an `x` on the operator's form, against `allowed`.

    Diagonal dominance may bound it. Otherwise conjugate gradients solve for the error until the residual is
    down to rounding, where no direction can hide. It is infinite if that takes over `most_steps`.
    """
    matrix, units = operator.form, np.ones(1)
    if operator.scale is not None:
        units = operator.scale / (yield from allreduce(block, operator.scale.max(initial=0.0), max))

    def norm(v: Vector) -> Step[float]:
        v = units * v
        return math.sqrt((yield from dot(block, v, v)))

    r = b - (yield from matrix.times(block, x))
    size = (yield from norm(x)) or float(np.finfo(float).tiny)
    magnitudes = matrix.absolute()
    rounding = 4 * EPSILON * ((yield from magnitudes.times(block, np.abs(x))) + np.abs(b))
    bound = yield from _bound(block, operator, magnitudes, np.abs(r) + rounding)
    if bound is not None and (relative := (yield from norm(bound)) / size) <= _CAUTION * allowed:
        return min(relative, allowed)
    # Closer to rounding than this, the null space of a singular matrix would pass for an error.
    floor = yield from dot(block, rounding, rounding / matrix.diagonal)
    error = _JacobiConjugateGradients(matrix, r)
    for step in range(most_steps + 1):
        if not (yield from error.advance(block, floor)):
            return (yield from norm(error.x)) / size
        if not step % _STEPS_UNASKED:
            if (estimate := (yield from norm(error.x)) / size) > 100 * allowed:
                return estimate
            if (yield from spent(block)):
                break
    return math.inf


def _bound(block: Block, operator: Operator, magnitudes: BlockMatrix, r: Vector) -> Step[Vector | None]:
    """Bound each entry of A^-1 r by a positive v under which A is diagonally dominant, if one is near."""
    diagonal = operator.form.diagonal
    candidates = [np.ones(len(r))]
    if operator.profile.tally.positives <= operator.profile.size:
        # With no positive coupling, any rough solution of A v = D will do.
        rough = _JacobiConjugateGradients(operator.form, diagonal)
        enough = _ROUGH**2 * (yield from allreduce(block, diagonal.sum()))
        for step in range(_BOUND_STEPS):
            if not step % _STEPS_UNASKED and (yield from spent(block)):
                break
            if not (yield from rough.advance(block, enough)):
                candidates.insert(0, rough.x)
                break
    for v in candidates:
        slack = 2 * diagonal * v - (yield from magnitudes.times(block, v))
        sound = (v > 0).all() and (slack > 0).all()
        factor = yield from allreduce(block, (r / slack).max(initial=0.0) if sound else math.inf, max)
        if factor < math.inf:
            return v * factor
    return None


class _JacobiConjugateGradients:
    """Solves A x = b from zero, with no set-up."""

    def __init__(self, matrix: BlockMatrix, b: Vector) -> None:
        self.x, self._p, self._z = np.zeros((3, len(b)))
        self._matrix = matrix
        self._r = b.copy()
        self._before = math.inf
        self._mass = 0.0  # p'Dp

    def advance(self, block: Block, floor: float) -> Step[bool]:
        """Take a step, unless r'D^-1 r is down to `floor` or the direction has no energy."""
        p, r, z = self._p, self._r, self._z
        now = yield from dot(block, r, np.divide(r, self._matrix.diagonal, out=z))
        if not now > floor:
            return False
        beta, self._before = now / self._before, now
        p *= beta
        p += z
        self._mass = now + beta**2 * self._mass
        product = yield from self._matrix.times(block, p)
        energy = yield from dot(block, p, product)
        if not energy > EPSILON * self._mass:
            return False
        self.x += np.multiply(p, now / energy, out=z)
        r -= np.multiply(product, now / energy, out=product)
        return True
