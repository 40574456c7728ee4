"""A block's share of one level, and the multigrid cycle through the levels below it.

The K-cycle is from Notay and Vassilevski (2008), "Recursive Krylov-based multigrid cycles".
"""

from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from distbp.gaussian.matrix.blocks import BlockMatrix
from distbp.gaussian.matrix.rows import Indices, Rows, Vector, read_only
from distbp.gaussian.methods.multigrid import passes
from distbp.gaussian.methods.multigrid.slices import Slices
from distbp.gaussian.methods.panels import WIDTH, aligned, by_column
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
# Vectors begin this many cache lines further apart than they need, so as not to compete for the same sets.
_STAGGER = 9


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
    column or a panel, each of whose columns has coefficients of its own. Vectors and `matrix` are in the
    order of the `slices`, except where a method says that they are over the nodes.
    """

    def __init__(
        self,
        matrix: BlockMatrix,
        slices: Slices,
        cut: Vector,
        c: float,
        steps: int,
        aggregate: Indices = NO_AGGREGATES,
        coarse_size: int = 0,
        below: CoarseSolver | None = None,
        over_corrected: bool = False,
        inherited: Inherited = NOTHING_INHERITED,
    ) -> None:
        self.slices = slices
        self._smoother = self._for_state = _smoother(matrix, slices, cut, c, aggregate, coarse_size)
        scale = np.ones(slices.size if len(matrix.scale) else 0)
        scale[slices.slots(np.arange(len(matrix.scale), dtype=np.uint32))] = matrix.scale
        self.matrix = replace(
            matrix,
            own=_NO_ROWS,
            diagonal=read_only(self._smoother.diagonal, np.float64),
            boundary=read_only(slices.slots(matrix.boundary), np.uint32),
            halo=matrix.halo.through(slices.place) if slices.height > 1 else matrix.halo,
            scale=read_only(scale, np.float64),
        )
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
        self.state = self._folded_state = _NO_STATE
        self._spare = _NO_STATE.y
        self._folds = False

    def renumber(self, order: Indices) -> None:
        """Take vectors over the nodes in another numbering, in which node k is called `order[k]`."""
        place = np.empty(len(order), np.uint32)
        place[order] = self.slices.slots(np.arange(len(order), dtype=np.uint32))
        self.slices = self.slices._replace(place=place)

    def inside(self, values: Vector, out: Vector | None = None) -> Vector:
        """Return a vector over the nodes as one over the slots: itself if that is the same, or else `out`."""
        if not len(self.slices.place):
            return values
        out = aligned((self.matrix.size, *values.shape[1:])) if out is None else out
        out.fill(0.0)
        passes.enter(self.slices.place, read_only(values, np.float64), out)
        return out

    def outside(self, values: Vector, out: Vector | None = None) -> Vector:
        """Undo `inside`."""
        place = self.slices.place
        if not len(place):
            return values
        out = np.empty((len(place), *values.shape[1:])) if out is None else out[: len(place)]
        passes.leave(place, values, out)
        return out

    def scratch(self, like: Vector) -> Vector:
        """Return a vector for the columns of `like`, in memory that the next pass overwrites."""
        self._allocate((self.matrix.size, *like.shape[1:]))
        return self.state.s

    def product(self, x: Vector, signed: bool = True) -> Vector:
        """Return A x, or else |A| x, without the links to other blocks; between solves, over the nodes."""
        out = self.scratch(x)
        out.fill(0.0)
        self.add_product(float(signed), self.inside(x, self.state.p), out)
        return self.outside(out) if len(self.slices.place) else out.copy()

    def add_product(self, sign: float, x: Vector, out: Vector) -> None:
        """Apply `passes.add_product`."""
        passes.add_product(self._for_state, sign, self._folded(read_only(x, np.float64)), self._folded(out))

    def residual(self, block: Block, x: Vector, b: Vector) -> Step[Vector]:
        """Return b - A x, in the `scratch`."""
        r = self.scratch(x)
        r[:] = b
        self.add_product(-1.0, x, r)
        ghosts = yield from self.matrix.halo.exchange(block, x)
        passes.add_coupling(self.matrix.coupling, self.matrix.boundary, -1.0, ghosts, r)
        return r

    def start(self, r: Vector) -> None:
        """Begin conjugate gradients from the residual `r`."""
        self._allocate(r.shape)
        self.state.coarse.fill(0.0)
        passes.inward_first(self._for_state, self._folded_state, self._folded(read_only(r, np.float64)))

    def add_to_residual(self, r: Vector) -> None:
        """Add `r` to the residual in the first slices, and keep the last direction."""
        # A pass from the last slot to the first leaves zero at all the others.
        if self._spare.shape != self.state.y.shape:
            self._spare = np.zeros(self.state.y.shape)
        size, unused = len(r), self._folded(np.empty(r.shape))
        state = self._folded_state._replace(p=unused, q=unused, y=self._folded(self._spare))
        passes.inward_first(self._for_state, state, self._folded(read_only(r, np.float64)))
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
        passes.outward(self._for_state, self._folded_state, sums)
        if linked and not last:
            ghosts = self._z_ghosts = yield from matrix.halo.exchange(block, state.z)
            passes.couple_outward(matrix.coupling, matrix.boundary, state, others, ghosts, sums)
        return sums

    def advance(self, x: Vector, weights: Vector) -> Vector:
        """Move `x` by alpha along z + beta p, given the two `weights`; return the sums of `passes.inward`."""
        self.state.coarse.fill(0.0)
        sums = np.empty((4, *x.shape[1:]))
        scale, x = self._folded(self.matrix.scale), self._folded(x)
        passes.inward(self._for_state, self._folded_state, scale, weights, x, sums)
        return sums

    def solve(self, block: Block, values: Vector, factor: float, fixed: bool) -> Step[Vector | None]:
        """Act as a `CoarseSolver`."""
        self.start(self.inside(values, self.scratch(values)))
        weights = np.zeros((2, *values.shape[1:]))
        if self._steps == 1 and self._below and not self._over_corrected:
            # Such a cycle is best taken as it is, which also spares an exchange and a reduction.
            yield from self.precondition(block, fixed, last=True)
            weights[1] = factor
            passes.combine(self.slices.place, self.state, weights, values)
            return None
        sums = yield from self.precondition(block, fixed)
        p_ghosts = self._z_ghosts
        if self._steps > 1:
            # Any first step spans the same plane, so the best one can wait for a single reduction.
            weights[0] = 1.0
            self.advance(values[:0], weights)
            sums = np.concatenate([sums, (yield from self.precondition(block, fixed))])
        if fixed:
            weights[1] = 1.0 if self._steps > 1 else 1 / self._over_correction(fixed)
        else:
            sums = yield from allreduce(block, sums)
            weights.T.flat[:] = [_least_energy(column) for column in by_column(sums)]
        weights *= factor
        passes.combine(self.slices.place, self.state, weights, values)
        return None if p_ghosts is None else weights[0] * p_ghosts + weights[1] * self._z_ghosts

    def _over_correction(self, fixed: bool) -> float:
        if not self._over_corrected:
            return 1.0
        return _FIXED_OVER_CORRECTION if fixed else _OVER_CORRECTION

    def _allocate(self, shape: tuple[int, ...]) -> None:
        if self.state is _NO_STATE or self.state.z.shape != shape:
            self.state = self._folded_state = _NO_STATE
            vectors = aligned((5, (shape[0] // WIDTH + _STAGGER) * WIDTH, *shape[1:]))[:, : shape[0]]
            self.state = passes.State._make([*vectors, aligned((self._coarse_size + 1, *shape[1:]))])
            self._folds = len(shape) == 1 and self.slices.height > 1
            self._folded_state = passes.State._make([*map(self._folded, self.state[:5]), self.state.coarse])
            shift, indptr, *rest = self._smoother
            self._for_state = passes.Smoother(0 if self._folds else shift, indptr, *map(self._folded, rest))

    def _folded(self, values: Any) -> Any:
        return values.reshape(-1, WIDTH) if self._folds else values


def _smoother(
    matrix: BlockMatrix, slices: Slices, cut: Vector, c: float, aggregate: Indices, coarse_size: int
) -> passes.Smoother:
    height, size, entries = slices.height, slices.size, slices.height * int(slices.indptr[-1])
    indices, data = np.empty(entries, np.uint32), aligned((entries,))
    if height > 1:
        indices.reshape(-1, height)[:] = np.arange(size - height, size, dtype=np.uint32)
        data.fill(0.0)
    vectors = np.ones(size), np.ones(size), np.full(size if len(aggregate) else 0, coarse_size, np.uint32)
    smoother = passes.Smoother(height.bit_length() - 1, slices.indptr, indices, data, *vectors)
    passes.split_upper(matrix.own, slices.place, (matrix.diagonal, cut, aggregate), c, smoother)
    return smoother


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
