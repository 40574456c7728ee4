"""A block's share of one level, and the cycle through the levels below it."""

from dataclasses import replace
from typing import Protocol

import numpy as np

from distbp.gaussian.matrix.blocks import BlockMatrix
from distbp.gaussian.matrix.rows import Indices, Rows, Vector, read_only
from distbp.gaussian.methods.multigrid import passes
from distbp.runtime.block import Block, Step
from distbp.runtime.collectives import allreduce

NO_AGGREGATES = np.empty(0, np.uint32)
_NO_ROWS = Rows.of(np.zeros(1), NO_AGGREGATES, np.empty(0))

# A correction that is constant on aggregates has too much energy and so comes out too short. Below 2, the
# factor that makes up for it keeps the fixed cycle positive definite.
_STRETCH = 1.5
_FIXED_STRETCH = 1.8
# With less than this share of its energy left, a second direction only repeats the first.
_PARALLEL = 1e-8


class CoarseSolver(Protocol):
    """Whatever lies below a level."""

    def solve(self, block: Block, values: Vector, factor: float, fixed: bool) -> Step[None]:
        """Replace `values` by `factor` times an approximation B of the inverse applied to them.

        With `fixed`, B is linear and symmetric, and the eigenvalues of B A lie between 0 and 1.
        """


class Level:
    """The smoother of one level, with the state of conjugate gradients on it (see `passes`).

    `aggregate` maps the nodes to the `coarse_size` entries that `below` solves for. As a coarse solver, a
    level takes `steps` steps: two make a K-cycle, or with fixed coefficients a W-cycle.
    """

    def __init__(
        self,
        matrix: BlockMatrix,
        cut: Vector,
        c: float,
        steps: int,
        aggregate: Indices = NO_AGGREGATES,
        coarse_size: int = 0,
        below: CoarseSolver | None = None,
        stretched: bool = False,
    ) -> None:
        size, entries = matrix.size, (len(matrix.own.data) - matrix.size) // 2
        self._upper = np.empty(size + 1, np.uint32), np.empty(entries, np.uint32), np.empty(entries)
        passes.split_upper(*matrix.own, matrix.diagonal, c, *self._upper, cut)
        self._arrays = (*self._upper, matrix.diagonal, cut, aggregate)
        self.matrix = replace(matrix, own=_NO_ROWS)
        self._steps, self._below, self._stretched = steps, below, stretched
        # The last entry takes the nodes that lie in no aggregate.
        self._coarse = np.zeros(coarse_size + 1)
        if below:
            self._boundary_aggregates = read_only(aggregate[matrix.boundary], np.uint32)
            sent = {
                neighbour: aggregate[nodes].astype(np.intp) for neighbour, nodes in matrix.halo.sent.items()
            }
            self._coarse_halo = replace(matrix.halo, sent=sent)
        # The vectors wait for the first solve, by when the rows of the matrix may have been freed.
        self.p = self._q = self._y = self.z = self._s = np.empty(0)
        self._energy = 0.0

    def residual(self, block: Block, x: Vector, b: Vector) -> Step[Vector]:
        """Return b - A x, in memory that the next pass overwrites."""
        self._allocate()
        self._s[:] = b
        passes.subtract_product(*self._upper, self.matrix.diagonal, x, self._s)
        ghosts = yield from self.matrix.halo.exchange(block, x)
        passes.add_coupling(*self.matrix.coupling, self.matrix.boundary, -1.0, ghosts, self._s)
        return self._s

    def start(self, r: Vector) -> None:
        """Begin conjugate gradients from the residual `r`."""
        self._allocate()
        for vector in (self.p, self._q, self._coarse):
            vector.fill(0.0)
        self._energy = 0.0
        passes.inward_first(*self._arrays, read_only(r, np.float64), self._y, self.z, self._coarse)

    def precondition(self, block: Block, fixed: bool) -> Step[Vector]:
        """Finish the cycle that the last inward pass began, and return this block's z'r, z'Ap and z'Az."""
        matrix, vectors = self.matrix, (self._q, self._y, self.z, self._s)
        linked = bool(matrix.halo.sent)
        # The other blocks' iterate, from which the outward pass goes on: y, and then y + w.
        others = yield from matrix.halo.exchange(block, self._y)
        if self._below:
            if linked:
                passes.add_coupling(*matrix.coupling, self._boundary_aggregates, -1.0, others, self._coarse)
            yield from self._below.solve(block, self._coarse[:-1], self._stretch(fixed), fixed)
            self._coarse[-1] = 0.0
            others += yield from self._coarse_halo.exchange(block, self._coarse)
        if linked:
            passes.add_coupling(*matrix.coupling, matrix.boundary, 1.0, others, self.z)
        sums = np.array(passes.outward(*self._arrays, self._coarse, *vectors))
        if linked:
            ghosts = yield from matrix.halo.exchange(block, self.z)
            sums += passes.couple_outward(*matrix.coupling, matrix.boundary, others, ghosts, *vectors)
        return sums

    def direction(self, block: Block) -> Step[tuple[float, float, float]]:
        """Return alpha, beta and p'Ap for the next direction p = z + beta p; alpha is 0 if p'Ap <= 0."""
        sums = yield from self.precondition(block, fixed=False)
        with_residual, with_product, energy = (yield from allreduce(block, sums)).tolist()
        # Flexible conjugate gradients: the cycle varies, so p is made conjugate to the last one explicitly.
        beta = -with_product / self._energy if self._energy else 0.0
        self._energy = energy + beta * with_product
        return with_residual / self._energy if self._energy > 0 else 0.0, beta, self._energy

    def advance(self, x: Vector, alpha: float, beta: float) -> tuple[float, float, float, float]:
        """Move `x` along the next direction, and return the sums of squares from `passes.inward`."""
        self._coarse.fill(0.0)
        vectors = self.p, self._q, self._y, self.z, self._s, self._coarse
        return passes.inward(*self._arrays, self.matrix.scale, alpha, beta, x, *vectors)

    def solve(self, block: Block, values: Vector, factor: float, fixed: bool) -> Step[None]:
        """Act as a `CoarseSolver`."""
        self.start(values)
        sums = yield from self.precondition(block, fixed)
        if self._steps > 1:
            # Any first step spans the same plane, so the best one can wait for a single reduction.
            # `values` is spent, and takes the iterate that is not needed.
            self.advance(values, 1.0, 0.0)
            sums = np.append(sums, (yield from self.precondition(block, fixed)))
        if fixed:
            weights = (1.0, 1.0) if self._steps > 1 else (0.0, 1 / self._stretch(fixed))
        else:
            weights = _least_energy((yield from allreduce(block, sums)).tolist())
        passes.combine(factor * weights[0], self.p, factor * weights[1], self.z, values)

    def _stretch(self, fixed: bool) -> float:
        return 1.0 if not self._stretched else _FIXED_STRETCH if fixed else _STRETCH

    def _allocate(self) -> None:
        if len(self.z) != self.matrix.size:
            self.p, self._q, self._y, self.z, self._s = (np.empty(self.matrix.size) for _ in range(5))


def _least_energy(sums: list[float]) -> tuple[float, float]:
    """Return the weights of p and z that minimise the error's energy, from the sums of one or two cycles.

    A direction of negative curvature is handed up as it is, and shows the finest level what is wrong.
    """
    (p_residual, _, p_energy), (z_residual, coupling, z_energy) = sums[:3], sums[-3:]
    if len(sums) == 3:
        return 0.0, z_residual / z_energy if z_energy > 0 else 1.0
    if not p_energy > 0:
        return 1.0, 0.0
    # The second residual is r - A p, and z - beta p is conjugate to p.
    alpha, beta = p_residual / p_energy, coupling / p_energy
    energy = z_energy - beta * coupling
    weight = (z_residual - (alpha - 1) * coupling) / energy if energy > _PARALLEL * abs(z_energy) else 0.0
    return alpha - weight * beta, weight
