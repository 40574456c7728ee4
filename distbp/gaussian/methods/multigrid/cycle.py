"""A block's share of one level, and the multigrid cycle through the levels below it.

The K-cycle is from Notay and Vassilevski (2008), "Recursive Krylov-based multigrid cycles".
"""

from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from distbp.gaussian.matrix.blocks import BlockMatrix
from distbp.gaussian.matrix.rows import Indices, Rows, Vector, read_only
from distbp.gaussian.methods.multigrid import passes
from distbp.gaussian.methods.panels import aligned, by_column
from distbp.runtime.block import Block, Step
from distbp.runtime.collectives import allreduce

NO_AGGREGATES = np.empty(0, np.uint32)
_NO_ROWS = Rows.of(np.zeros(1), NO_AGGREGATES, np.empty(0))
_NO_STATE = passes.State(*np.empty((6, 0)))

# A correction that is constant on aggregates has too much energy and so comes out too short. Below 2, the
# factor that makes up for it keeps the fixed cycle positive definite.
_OVER_CORRECTION = 1.5
_FIXED_OVER_CORRECTION = 1.8
# With less than this share of its energy left, a second direction only repeats the first.
_PARALLEL = 1e-8


class CoarseSolver(Protocol):
    """Whatever lies below a level."""

    def solve(self, block: Block, values: Vector, factor: float, fixed: bool) -> Step[Vector | None]:
        """Replace `values` by `factor` times an approximation B of the inverse applied to them.

        With `fixed`, B is linear and symmetric, and the eigenvalues of B A lie between 0 and 1. A solver
        that knows the result at the ghosts of its matrix returns that.
        """


class Inherited(NamedTuple):
    """The `neighbours` that need not send their correction: at `ghosts`, it is that at coarse `places`."""

    neighbours: frozenset[int]
    ghosts: NDArray[np.intp]
    places: NDArray[np.intp]


NOTHING_INHERITED = Inherited(frozenset(), *np.empty((2, 0), np.intp))


class Level:
    """The smoother of one level, with the state of conjugate gradients on it (see `passes`).

    `aggregate` maps the nodes to the `coarse_size` entries that `below` solves for. As a coarse solver, a
    level takes `steps` steps: two make a K-cycle, or with fixed coefficients a W-cycle. A vector is a single
    column or a panel, each of whose columns has coefficients of its own.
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
        over_corrected: bool = False,
        inherited: Inherited = NOTHING_INHERITED,
    ) -> None:
        entries = (len(matrix.own.data) - matrix.size) // 2
        upper = np.empty(matrix.size + 1, np.uint32), np.empty(entries, np.uint32), np.empty(entries)
        self._smoother = passes.Smoother(*upper, matrix.diagonal, cut, aggregate)
        passes.split_upper(matrix.own, c, self._smoother)
        self.upper = Rows.of(*upper)
        self.matrix = replace(matrix, own=_NO_ROWS)
        self._steps = steps
        self._below = below
        self._coarse_size = coarse_size
        self._over_corrected = over_corrected
        if below:
            self._boundary_aggregates = read_only(aggregate[matrix.boundary], np.uint32)
            self._coarse_halo = matrix.halo.through(aggregate)
            self._other_halo = self._coarse_halo.without(inherited.neighbours)
            self._inherited = inherited
        self._z_ghosts: Vector | None = None
        # The vectors wait for the first solve, by when the rows of the matrix may have been freed.
        self.state = _NO_STATE
        self._spare = _NO_STATE.y

    def residual(self, block: Block, x: Vector, b: Vector) -> Step[Vector]:
        """Return b - A x, in memory that the next pass overwrites."""
        self._allocate(x.shape)
        r = self.state.s
        r[:] = b
        passes.subtract_product(self._smoother, x, r)
        ghosts = yield from self.matrix.halo.exchange(block, x)
        passes.add_coupling(self.matrix.coupling, self.matrix.boundary, -1.0, ghosts, r)
        return r

    def start(self, r: Vector) -> None:
        """Begin conjugate gradients from the residual `r`."""
        self._allocate(r.shape)
        self.state.coarse.fill(0.0)
        passes.inward_first(self._smoother, self.state, read_only(r, np.float64))

    def add_to_residual(self, r: Vector) -> None:
        """Add `r` to the residual at the first `len(r)` nodes, and keep the last direction."""
        # A pass from the last node to the first leaves zero at all the others.
        if self._spare.shape != self.state.y.shape:
            self._spare = np.zeros(self.state.y.shape)
        size, unused = len(r), np.empty(r.shape)
        first = self._smoother._replace(diagonal=self._smoother.diagonal[:size])
        state = self.state._replace(p=unused, q=unused, y=self._spare, z=unused)
        passes.inward_first(first, state, read_only(r, np.float64))
        self.state.y[:size] += self._spare[:size]
        self._spare[:size] = 0.0

    def precondition(self, block: Block, fixed: bool, last: bool = False) -> Step[Vector]:
        """Finish the cycle that the last inward pass began, and return this block's z'r, z'Ap and z'Az.

        After the `last` cycle only z is needed, and the sums leave out the links to other blocks.
        """
        matrix, state = self.matrix, self.state
        linked = bool(matrix.halo.sent)
        # The other blocks' iterate, from which the outward pass goes on: y, and then y + w.
        others = (yield from matrix.halo.exchange(block, state.y)) if linked else state.y[:0]
        if self._below:
            if linked:
                passes.add_coupling(matrix.coupling, self._boundary_aggregates, -1.0, others, state.coarse)
            factor = self._over_correction(fixed)
            coarse_ghosts = yield from self._below.solve(block, state.coarse[:-1], factor, fixed)
            state.coarse[-1] = 0.0
            if linked:
                halo = self._coarse_halo if coarse_ghosts is None else self._other_halo
                correction = yield from halo.exchange(block, state.coarse)
                if coarse_ghosts is not None:
                    correction[self._inherited.ghosts] = coarse_ghosts.take(self._inherited.places, axis=0)
                others += correction
        if linked:
            passes.add_coupling(matrix.coupling, matrix.boundary, 1.0, others, state.z)
        sums = np.empty((3, *state.z.shape[1:]))
        passes.outward(self._smoother, state, sums)
        if linked and not last:
            ghosts = self._z_ghosts = yield from matrix.halo.exchange(block, state.z)
            passes.couple_outward(matrix.coupling, matrix.boundary, state, others, ghosts, sums)
        return sums

    def advance(self, x: Vector, weights: Vector) -> Vector:
        """Move `x` by alpha along z + beta p, given the two `weights`; return the sums of `passes.inward`."""
        self.state.coarse.fill(0.0)
        sums = np.empty((4, *x.shape[1:]))
        passes.inward(self._smoother, self.state, self.matrix.scale, weights, x, sums)
        return sums

    def solve(self, block: Block, values: Vector, factor: float, fixed: bool) -> Step[Vector | None]:
        """Act as a `CoarseSolver`."""
        self.start(values)
        if self._steps == 1 and self._below and not self._over_corrected:
            # Such a cycle is best taken as it is, which also spares an exchange and a reduction.
            yield from self.precondition(block, fixed, last=True)
            np.multiply(self.state.z, factor, out=values)
            return None
        sums = yield from self.precondition(block, fixed)
        p_ghosts = self._z_ghosts
        weights = np.zeros((2, *values.shape[1:]))
        if self._steps > 1:
            # Any first step spans the same plane, so the best one can wait for a single reduction.
            # `values` is spent, and takes the iterate that is not needed.
            weights[0] = 1.0
            self.advance(values, weights)
            sums = np.concatenate([sums, (yield from self.precondition(block, fixed))])
        if fixed:
            weights[1] = 1.0 if self._steps > 1 else 1 / self._over_correction(fixed)
        else:
            sums = yield from allreduce(block, sums)
            weights.T.flat[:] = [_least_energy(column) for column in by_column(sums)]
        weights *= factor
        passes.combine(self.state, weights, values)
        return None if p_ghosts is None else weights[0] * p_ghosts + weights[1] * self._z_ghosts

    def _over_correction(self, fixed: bool) -> float:
        if not self._over_corrected:
            return 1.0
        return _FIXED_OVER_CORRECTION if fixed else _OVER_CORRECTION

    def _allocate(self, shape: tuple[int, ...]) -> None:
        if self.state is _NO_STATE or self.state.z.shape != shape:
            self.state = _NO_STATE
            shapes = [shape] * 5 + [(self._coarse_size + 1, *shape[1:])]
            self.state = passes.State(*map(aligned, shapes))


def _least_energy(sums: list[float]) -> tuple[float, float]:
    """Return the weights of p and z that minimise the error's energy, from the sums of one or two cycles.

    A direction of negative curvature is handed up as it is, and shows the finest level what is wrong.
    """
    p_residual, _, p_energy = sums[:3]
    z_residual, coupling, z_energy = sums[-3:]
    if len(sums) == 3:
        return 0.0, z_residual / z_energy if z_energy > 0 else 1.0
    if not p_energy > 0:
        return 1.0, 0.0
    # The second residual is r - A p, and z - beta p is conjugate to p.
    alpha = p_residual / p_energy
    beta = coupling / p_energy
    energy = z_energy - beta * coupling
    weight = (z_residual - (alpha - 1) * coupling) / energy if energy > _PARALLEL * abs(z_energy) else 0.0
    return alpha - weight * beta, weight
