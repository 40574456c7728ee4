"""Building a block's share of every level of the multigrid hierarchy."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from distbp.gaussian.matrix.blocks import BlockMatrix
from distbp.gaussian.matrix.checks import Profile
from distbp.gaussian.matrix.layout import Layout
from distbp.gaussian.matrix.rows import Indices, Vector
from distbp.gaussian.methods.multigrid import distribution, survey
from distbp.gaussian.methods.multigrid.aggregation import Aggregation, aggregate
from distbp.gaussian.methods.multigrid.coarsening import coarsen, cut_weights
from distbp.gaussian.methods.multigrid.coarsest import Dense, positive
from distbp.gaussian.methods.multigrid.cycle import CoarseSolver, Level
from distbp.gaussian.methods.multigrid.fitted import Fitted
from distbp.gaussian.methods.multigrid.interpolation import Averaged, Interpolation
from distbp.gaussian.methods.multigrid.nodes import Modes, aggregate_nodes
from distbp.gaussian.methods.multigrid.slices import sliced
from distbp.gaussian.methods.multigrid.strategy import Strategy, choose
from distbp.gaussian.methods.panels import packed, unpacked
from distbp.runtime.block import Block, Step
from distbp.runtime.collectives import allreduce
from partitioners._core.interruption import poll

_DENSE = 200
# A level that keeps more than this share of the nodes has failed to coarsen.
_LEAST_SHRINKING = 0.75
# Smoothing the interpolation fills the coarse matrix in, by the square of the rows' lengths.
_SMOOTH_TWICE_UP_TO, _SMOOTH_UP_TO, _LONGEST_SMOOTHED_ROW = 30, 80, 200


class Summary(NamedTuple):
    """One level over all blocks. `passes` is how often an iteration smooths it, or solves it if `dense`."""

    nodes: int
    entries: int
    blocks: int = 1
    passes: int = 1
    kind: str = ""

    @property
    def smoothed(self) -> bool:
        """Whether the interpolation from the next level is smoothed."""
        return self.kind.startswith("smoothed")


class Hierarchy:
    """The levels of one block. Only block 0 is sure to hold, and have `summaries` of, them all.

    The `strategy` may let coarse levels wait for `deepen`. With `modes`, the interpolation is fitted to them
    on every level. The `leading` nodes get the first slots.
    """

    strategy: Strategy
    top: Level

    def __init__(self, matrix: BlockMatrix, c: float, modes: Modes | None = None, leading: int = 0) -> None:
        self._modes = modes
        self._leading = leading
        self.nodes = matrix.nodes
        self._c = c
        self.summaries: list[Summary] = []
        self._waiting: BlockMatrix | None = matrix
        self._order: Indices | None = None
        self._deep = False

    @property
    def shallow(self) -> bool:
        """Whether the coarse levels are yet to be built."""
        return self._waiting is not None

    def build(self, block: Block, profile: Profile | None = None) -> Step[None]:
        """Build the finest level, and the others unless they can wait."""
        matrix = self._waiting
        assert matrix is not None
        self.strategy = strategy = yield from choose(block, matrix, profile, bool(self._modes))
        self._finest = size = yield from _size(block, matrix)
        if strategy.renumbers and survey.scattered(matrix.own):
            matrix, self._order = survey.renumbered(matrix)
        self._waiting = matrix
        if not strategy.patience or size.nodes <= _DENSE:
            del matrix
            yield from self.deepen(block)
            return
        if strategy.patience == math.inf:
            self._waiting = None
        cut = yield from cut_weights(block, matrix)
        self._crown(Level(matrix, sliced(matrix.own, self._leading), cut, self._c or strategy.c_alone, 1))
        self.summaries = [size._replace(blocks=block.count, kind="smoother alone")]

    def deepen(self, block: Block) -> Step[None]:
        """Build all the levels. The slots of the finest stay as they are."""
        matrix = self._waiting
        assert matrix is not None
        self._waiting = None
        self.summaries = []
        modes, self._modes = self._modes, None
        self._crown((yield from self._level(block, matrix, matrix.diagonal, modes, self._finest, 1)))

    def _crown(self, top: Level) -> None:
        self.top = top
        if self._order is not None:
            top.renumber(self._order)
        if not self.shallow:
            self._order = None

    def _smoother(self, matrix: BlockMatrix, cut: Vector, steps: int, *below: Any) -> Level:
        leading = self._leading if matrix.nodes is self.nodes else 0
        return Level(matrix, sliced(matrix.own, leading), cut, self._c or self.strategy.c, steps, *below)

    def apply(self, block: Block, r: Vector) -> Step[Vector]:
        """Return one fixed cycle applied to up to a panel of columns."""
        if self.shallow:
            yield from self.deepen(block)
        self.top.start(self.top.inside(packed(r)))
        yield from self.top.precondition(block, fixed=True)
        return unpacked(self.top.outside(self.top.state.z.copy()), r.shape[1])

    def _level(
        self, block: Block, matrix: BlockMatrix, mass: Vector, modes: Modes | None, size: Summary, steps: int
    ) -> Step[Level]:
        """Build a level with its smoother, after all that lies below it."""
        poll()
        cut = yield from cut_weights(block, matrix)
        if size.nodes <= _DENSE:
            modes = None
            aggregates = Aggregation(np.arange(matrix.size, dtype=np.uint32), matrix.size)
        elif modes:
            aggregates = aggregate_nodes(matrix, modes)
        else:
            aggregates = aggregate(matrix.own, matrix.diagonal, cut)
        layout = yield from Layout.agree(block, aggregates.size)
        unknowns = layout.total * (modes.vectors.shape[1] if modes else 1)
        stuck = unknowns > max(_DENSE, _LEAST_SHRINKING * size.nodes)
        if not layout.total or (stuck and block.count == 1):
            self.summaries.append(size._replace(blocks=block.count, kind="smoother alone"))
            return self._smoother(matrix, cut, steps)

        poll()
        shrinks = unknowns <= _LEAST_SHRINKING * size.nodes
        interpolation: Interpolation
        if modes:
            interpolation = Fitted(layout, aggregates, modes.vectors)
            kind = f"smoothed aggregates of {modes.vectors.shape[1]} vectors"
        elif shrinks and (weights := (yield from self._smoothing(block, matrix, size))):
            interpolation, kind = Averaged(layout, aggregates, weights), "smoothed aggregates"
        else:
            self.summaries.append(size._replace(blocks=block.count, kind="aggregates"))
            coarse = yield from coarsen(block, matrix, mass, aggregates, layout)
            below = yield from self._coarse_solver(block, *coarse, size.passes, gather=stuck, twice=shrinks)
            inherited = yield from distribution.inherited(block, matrix, aggregates.of, coarse[0])
            del coarse
            return self._smoother(matrix, cut, steps, *aggregates, below, shrinks, inherited)
        self.summaries.append(size._replace(blocks=block.count, kind=kind))
        twice = bool(modes) and shrinks
        del aggregates, modes
        coarse = yield from interpolation.coarsen(block, matrix, mass)
        interpolation.below = yield from self._coarse_solver(block, *coarse, size.passes, stuck, twice)
        del coarse
        return self._smoother(
            matrix, cut, steps, np.arange(matrix.size, dtype=np.uint32), matrix.size, interpolation
        )

    def _coarse_solver(
        self, block: Block, matrix: BlockMatrix, carried: Vector, visits: int, gather: bool, twice: bool
    ) -> Step[CoarseSolver]:
        """Build the solver of a coarse level, which has `carried` down its mass, or else a table of modes."""
        mass, modes = (carried, None) if carried.ndim == 1 else (np.ones(matrix.size), Modes.coarse(carried))
        matrix = replace(matrix, diagonal=positive(matrix.diagonal, mass, mass))
        nodes, entries, *_ = yield from _size(block, matrix)
        holders = 1 if gather or nodes <= _DENSE else distribution.holders(block.count, nodes, entries)
        if holders < block.count:
            build = partial(self._coarse_solver, visits=visits, gather=False, twice=twice)
            return (yield from distribution.moved(block, matrix, carried, holders, build))
        if nodes <= _DENSE:
            self.summaries.append(Summary(nodes, entries, 1, visits, "dense"))
            return Dense(matrix, mass)
        finest, depth = self.summaries[0].entries, len(self.summaries)
        self._deep |= twice and not modes and distribution.too_deep_for_two_steps(block.count, depth, entries)
        steps = (
            2
            if twice and not self._deep and distribution.affords_two_steps(finest, depth, visits, entries)
            else 1
        )
        size = Summary(nodes, entries, passes=steps * visits)
        return (yield from self._level(block, matrix, mass, modes, size, steps))

    def _smoothing(self, block: Block, matrix: BlockMatrix, size: Summary) -> Step[tuple[float, ...]]:
        """Return the weights with which to smooth a level's interpolation; none leaves it constant."""
        if not (self.strategy.smoothed or self._deep) or size.entries > _SMOOTH_UP_TO * size.nodes:
            return ()
        longest = sum(int(np.diff(rows.indptr).max(initial=0)) for rows in (matrix.own, matrix.coupling))
        if (yield from allreduce(block, longest, max)) > _LONGEST_SMOOTHED_ROW:
            return ()
        return (
            (0.6, 0.9)
            if self.strategy.smoothed and size.entries <= _SMOOTH_TWICE_UP_TO * size.nodes
            else (0.7,)
        )


def _size(block: Block, matrix: BlockMatrix) -> Step[Summary]:
    own = np.array([matrix.size, len(matrix.own.data) + len(matrix.coupling.data)])
    return Summary(*(yield from allreduce(block, own)).tolist())
