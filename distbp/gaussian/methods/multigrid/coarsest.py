"""The bottom of the hierarchy: small levels gathered on one block, and the dense solve of the smallest."""

import numpy as np
import scipy.sparse as sp

from distbp.gaussian.errors import NEGATIVE, IndefiniteError
from distbp.gaussian.matrix.blocks import ALONE, BlockMatrix, links_of
from distbp.gaussian.matrix.rows import EPSILON, Vector, read_only, rows_of
from distbp.gaussian.methods.multigrid.cycle import CoarseSolver
from distbp.runtime.block import Block, Step
from distbp.runtime.collectives import gather, scatter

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


class Gathered:
    """Solves on block 0, which alone has `solver` and the `starts` of the blocks' shares."""

    def __init__(self, solver: CoarseSolver | None, starts: list[int]) -> None:
        self._solver, self._starts = solver, starts

    def solve(self, block: Block, values: Vector, factor: float, fixed: bool) -> Step[None]:
        """Act as a `CoarseSolver`."""
        shares = yield from gather(block, values)
        if self._solver:
            whole = np.concatenate(shares)
            yield from self._solver.solve(ALONE, whole, factor, fixed)
            shares = [whole[start:stop] for start, stop in zip(self._starts, self._starts[1:], strict=False)]
        values[:] = yield from scatter(block, shares)


def gather_level(
    block: Block, matrix: BlockMatrix, mass: Vector
) -> Step[tuple[BlockMatrix, Vector, list[int]] | None]:
    """Return on block 0 the whole of a level that is numbered block by block, its mass and its starts."""
    own, (nodes, ghosts, links) = matrix.own.to_scipy().tocoo(), links_of(matrix)
    rows = matrix.ids[np.concatenate([own.row, nodes])]
    columns = np.concatenate([matrix.ids[own.col], matrix.halo.ghosts[ghosts]])
    shares = yield from gather(
        block, (rows, columns, np.concatenate([own.data, links]), matrix.diagonal, mass)
    )
    if not shares:
        return None
    rows, columns, data, diagonal, mass = map(np.concatenate, zip(*shares, strict=True))
    whole = sp.csr_array((data, (rows, columns)), shape=(len(mass), len(mass)))
    level = BlockMatrix.whole(rows_of(whole), read_only(diagonal, np.float64))
    starts = np.cumsum([0] + [len(share[-1]) for share in shares]).tolist()
    return level, read_only(mass, np.float64), starts
