"""Conjugate gradients on a region, while the values around it keep changing."""

import math

import numpy as np
import scipy.sparse as sp

from distbp.gaussian.errors import NEGATIVE, IndefiniteError
from distbp.gaussian.matrix.blocks import ALONE, alone
from distbp.gaussian.matrix.rows import Vector
from distbp.gaussian.methods.multigrid.hierarchy import Hierarchy
from distbp.gaussian.methods.schwarz.region import Region
from partitioners._core.segments import lengths

# An iteration reads each entry of a level about once, and this many further numbers for each node.
_WORK_PER_NODE = 8
# With less than this share of its energy left, a direction only repeats the last one.
_PARALLEL = 1e-8


class LocalSolver:
    """The multigrid hierarchy of a region, and an iterate on it.

    The ghosts of the region's `outer` halo have target values. Beyond the region they are its boundary
    condition. A change there alone would make a step of large energy, so the overlap is drawn towards its
    targets too, the more the further out it lies.
    """

    def __init__(self, region: Region, c: float) -> None:
        outer, drawn = region.outer.ghosts, np.flatnonzero(region.depths)
        in_overlap = np.searchsorted(outer, region.overlap.ghosts)
        self._drawn_ghosts = in_overlap[drawn]
        self._pull = np.ones(len(outer))
        self._pull[in_overlap] = region.depths
        entries = region.edge.tocoo()
        places = np.searchsorted(outer, entries.col)
        kept = (np.append(outer, 0)[places] == entries.col) & (np.append(self._pull, 0)[places] > 0)
        links = sp.csr_array(
            (entries.data[kept], (entries.row[kept], places[kept])), (entries.shape[0], len(outer))
        )
        rim = np.flatnonzero(lengths(links.indptr))
        self._links = links[rim]
        self.hierarchy = Hierarchy(region.matrix, c, leading=int(rim.max(initial=-1)) + 1)
        alone(self.hierarchy.build(ALONE))
        top = self.hierarchy.top
        place = top.outside(np.arange(top.matrix.size, dtype=float)).astype(np.intp)
        self._rim, self._drawn = place[rim], place[drawn]
        self._push = np.zeros((self._rim.max(initial=-1) // top.slices.height + 1) * top.slices.height)

    @property
    def iteration_work(self) -> float:
        """The numbers that an iteration of the synchronous method would read on this region."""
        levels = self.hierarchy.summaries
        # A smoothed interpolation is read twice, and has about as many entries as half the matrix.
        return sum(
            level.passes * ((1 + level.smoothed) * level.entries + _WORK_PER_NODE * level.nodes)
            for level in levels
        )

    @property
    def push_work(self) -> float:
        """The further numbers that a step reads, to take in the new targets."""
        finest = self.hierarchy.summaries[0]
        return (
            self._links.nnz + len(self._push) * (finest.entries / max(finest.nodes, 1) + _WORK_PER_NODE) / 2
        )

    @property
    def x(self) -> Vector:
        """The iterate, in memory that the next step may change."""
        return self.hierarchy.top.outside(self._x)

    def start(self, b: Vector) -> None:
        """Begin from zero, inside the region and beyond."""
        top = self.hierarchy.top
        self._x = np.zeros(top.matrix.size)
        self._outer = np.zeros(len(self._pull))
        self._energy = 0.0
        top.start(top.inside(b))

    def step(self, targets: Vector, damping: float) -> Vector:
        """Move towards the `targets`, take a step, and return the sums of `Level.advance`."""
        top = self.hierarchy.top
        self._outer[self._drawn_ghosts] = self._x[self._drawn]
        change = (targets - self._outer) * self._pull * (1 - damping)
        self._outer += change
        self._x[self._drawn] = self._outer[self._drawn_ghosts]
        self._push[self._rim] = push = -(self._links @ change)
        top.add_to_residual(self._push)
        slope, coupling, energy = alone(top.precondition(ALONE, fixed=False)).tolist()
        # The last step left the residual orthogonal to its direction p, until the push came.
        along = float(push @ top.state.p[self._rim])
        return top.advance(self._x, np.array(self._least_energy(slope, coupling, energy, along)))

    def _least_energy(
        self, slope: float, coupling: float, energy: float, along: float
    ) -> tuple[float, float]:
        """Return the best step alpha (z + beta p) in the plane, given z'r, z'Ap, z'Az and p'r."""
        last, beta = self._energy, 0.0
        if not 0 < energy < math.inf:
            self._check_curvature(self.hierarchy.top.state.z)
            self._energy = 0.0
            return 0.0, 0.0
        if last > 0:
            conjugate = energy - coupling * (coupling / last)
            if conjugate < 0:
                self._check_curvature(
                    self.hierarchy.top.state.z - coupling / last * self.hierarchy.top.state.p
                )
            alpha = (slope - along * (coupling / last)) / conjugate if conjugate > _PARALLEL * energy else 0.0
            beta = (along / alpha - coupling) / last if alpha else 0.0
        self._energy = energy + beta * (2 * coupling + beta * last)
        return (slope + beta * along) / self._energy if self._energy > 0 else 0.0, beta

    def _check_curvature(self, p: Vector) -> None:
        top = self.hierarchy.top
        # The recurrence for the energy may have cancelled, so only a product with A is evidence.
        weight, product = top.matrix.diagonal @ p**2, np.zeros(len(p))
        top.add_product(1.0, p, product)
        energy = p @ product
        if energy < NEGATIVE * weight:
            raise IndefiniteError(f"a block met a direction p with p'Ap = {energy / weight:.3g} p'Dp")
