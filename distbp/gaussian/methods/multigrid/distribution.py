"""Which blocks hold a coarse level, and how often the cycle visits it."""

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp

from distbp.gaussian.matrix.blocks import ALONE, BlockMatrix, links_of
from distbp.gaussian.matrix.rows import Vector, read_only, rows_of
from distbp.gaussian.methods.multigrid.cycle import CoarseSolver
from distbp.runtime.block import Block, Step
from distbp.runtime.collectives import gather, scatter

# A level is gathered once its exchanges would take longer than its arithmetic.
_GATHERED, _GATHERED_PER_BLOCK = 6000, 100
# A level takes two steps a visit if its work then stays below this share, per level, of the finest level's.
_WORK_DECAY = 0.7

Builder = Callable[[Block, BlockMatrix, Vector], Step[CoarseSolver]]
"""Makes the solver of a level from its matrix and mass, on the blocks that hold it."""


def holders(blocks: int, nodes: int, entries: int) -> int:
    """Return how many of the `blocks` that have made a level should hold it."""
    return 1 if nodes <= max(_GATHERED, _GATHERED_PER_BLOCK * blocks) else blocks


def affords_two_steps(finest: int, depth: int, visits: int, entries: int) -> bool:
    """Say whether a level, `depth` below one of `finest` entries, may take two steps a visit."""
    return 2 * visits * entries <= _WORK_DECAY**depth * finest


def moved(block: Block, matrix: BlockMatrix, mass: Vector, count: int, build: Builder) -> Step[CoarseSolver]:
    """Move a level to `count` of the blocks, among which is block 0, and `build` its solver there."""
    whole = yield from gather_level(block, matrix, mass)
    if whole is None:
        return Gathered(None, [])
    return Gathered((yield from build(ALONE, *whole[:2])), whole[2])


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
