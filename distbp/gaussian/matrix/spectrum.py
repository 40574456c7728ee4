"""Cheap facts about R = I - D^-1/2 A D^-1/2, on which the convergence of message passing depends."""

import math
from typing import NamedTuple

import numpy as np

from distbp.gaussian.errors import IndefiniteError
from distbp.gaussian.matrix.blocks import BlockMatrix
from distbp.gaussian.matrix.rows import EPSILON, Vector
from distbp.runtime.block import Block, Step
from distbp.runtime.collectives import allreduce
from partitioners._core.interruption import poll


class RitzValues(NamedTuple):
    """Estimates of the extreme eigenvalues from inside the spectrum."""

    least: float
    greatest: float


def dot(block: Block, u: Vector, v: Vector) -> Step[float]:
    """Return the inner product over all blocks."""
    return (yield from allreduce(block, float(u @ v)))


def correlations(block: Block, matrix: BlockMatrix) -> Step[BlockMatrix]:
    """Return R, on the pattern of A. Empty rows stay empty."""
    scale = 1 / np.sqrt(np.where(matrix.diagonal > 0, matrix.diagonal, 1.0))
    unit = yield from matrix.scaled(block, scale)
    own = np.where(unit.own.entry_rows() == unit.own.indices, 0.0, -unit.own.data)
    return unit.with_values(own, -unit.coupling.data, np.zeros(matrix.size))


def safe_weight(block: Block, R: BlockMatrix) -> Step[float]:
    """Return c = max(1, 4 max_i sum_j R_ij^2), which keeps every P_i - a_ji above A_ii / 2."""
    squared = R.with_values(R.own.data**2, R.coupling.data**2, R.diagonal)
    sums = yield from squared.times(block, np.ones(R.size))
    return (yield from allreduce(block, 4 * float(sums.max(initial=0.25)), max))


def safe_damping(block: Block, R: BlockMatrix) -> Step[float]:
    """Return 1 - 1 / lambda_max(D^-1 A), under which no error component of a Jacobi step changes sign.

    Raises `IndefiniteError` if the estimate of the spectrum shows that no damping would do.
    """
    start = np.random.default_rng(block.index).standard_normal(R.size)
    least, greatest = yield from ritz_values(block, R, start, steps=30)
    if greatest > 1 + 1e-9:
        raise IndefiniteError(f"scaled to a unit diagonal, it has an eigenvalue below {1 - greatest:.3g}")
    return max(0.0, 1 - 1 / (1 - least))


def walk_radius(block: Block, matrix: BlockMatrix, steps: int) -> Step[float]:
    """Estimate the spectral radius of |R| from below."""
    R = yield from correlations(block, matrix)
    return (yield from ritz_values(block, R.absolute(), np.ones(R.size), steps)).greatest


def slack(block: Block, matrix: BlockMatrix) -> Step[Vector]:
    """Return each diagonal entry less the sum of the sizes of the others in its row."""
    return 2 * matrix.diagonal - (yield from matrix.absolute().times(block, np.ones(matrix.size)))


def is_dominant(block: Block, matrix: BlockMatrix) -> Step[bool]:
    """Say whether no row's `slack` is negative."""
    short = (yield from slack(block, matrix)) < -16 * EPSILON * matrix.diagonal
    return not (yield from allreduce(block, bool(short.any())))


def rounding(block: Block, matrix: BlockMatrix, x: Vector) -> Step[float]:
    """Return eps |x|'|A||x|, the most by which one rounding of each entry can move x'Ax."""
    size = np.abs(x)
    return EPSILON * (yield from dot(block, size, (yield from matrix.absolute().times(block, size))))


def curvature(block: Block, matrix: BlockMatrix, x: Vector) -> Step[float]:
    """Return x'Ax in units of its own rounding, and raise `IndefiniteError` if it is clearly negative."""
    own = np.abs(x * np.sqrt(matrix.diagonal)).max(initial=0.0)
    largest = yield from allreduce(block, own, np.maximum)
    if not 0 < largest < np.inf:
        return np.inf
    x = x / largest
    energy = yield from dot(block, x, (yield from matrix.times(block, x)))
    roundings = energy / (yield from rounding(block, matrix, x))
    if roundings < -100:
        raise IndefiniteError("the iteration found a vector x with x'Ax < 0")
    return roundings


def ritz_values(block: Block, S: BlockMatrix, start: Vector, steps: int) -> Step[RitzValues]:
    """Run at most `steps` steps of Lanczos on the symmetric `S`, fewer once the Krylov space is exhausted."""
    from scipy.linalg import eigvalsh_tridiagonal

    previous = np.zeros_like(start)
    current = start / math.sqrt((yield from dot(block, start, start)))
    diagonal, beside = [], [0.0]
    for _ in range(steps):
        poll()
        image = yield from S.times(block, current)
        previous *= beside[-1]
        image -= previous
        diagonal.append((yield from dot(block, current, image)))
        image -= np.multiply(current, diagonal[-1], out=previous)
        beside.append(math.sqrt((yield from dot(block, image, image))))
        if beside[-1] < 1e-12:
            break
        image /= beside[-1]
        previous, current = current, image
    values = eigvalsh_tridiagonal(np.array(diagonal), np.array(beside[1:-1]))
    return RitzValues(float(values[0]), float(values[-1]))
