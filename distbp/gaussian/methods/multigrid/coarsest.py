"""The bottom of the hierarchy: the dense solve of the smallest level."""

import numpy as np

from distbp.gaussian.errors import NEGATIVE, IndefiniteError
from distbp.gaussian.matrix.blocks import BlockMatrix
from distbp.gaussian.matrix.rows import EPSILON, Vector, read_only
from distbp.runtime.block import Block, Step

# A coarse vector's energy is compared with its mass: the sum of the finest diagonal, weighted by the vector.
_NULL = 16 * EPSILON


def positive(energies: Vector, mass: Vector | float, substitute: Vector | float) -> Vector:
    """Return `energies` with `substitute` for those within rounding of zero; refuse any that is negative."""
    least = np.min(energies / mass, initial=0.0)
    if least < NEGATIVE:
        raise IndefiniteError(f"a vector v of a coarse level has v'Av = {least:.3g} v'Dv")
    return read_only(np.where(energies > _NULL * mass, energies, substitute), np.float64)


class Dense:
    """Multiplies by the pseudo-inverse."""

    def __init__(self, matrix: BlockMatrix, mass: Vector) -> None:
        dense, scale = matrix.own.to_scipy().toarray(), 1 / np.sqrt(mass)
        np.fill_diagonal(dense, matrix.diagonal)
        values, vectors = np.linalg.eigh(scale[:, None] * dense * scale)
        factor = scale[:, None] * vectors / np.sqrt(positive(values, values.max(initial=1.0), np.inf))
        self._inverse = factor @ factor.T

    def solve(self, block: Block, values: Vector, factor: float, fixed: bool) -> Step[None]:
        """Act as a `CoarseSolver`."""
        np.multiply(self._inverse @ values, factor, out=values)
        yield from ()
