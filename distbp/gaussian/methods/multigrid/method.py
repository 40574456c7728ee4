"""`method="multilevel"`: conjugate gradients, preconditioned by aggregation-based algebraic multigrid.

The K-cycle is that of Notay (2010), "An aggregation-based algebraic multigrid method". Smoothed interpolation
is that of Vanek, Mandel and Brezina (1996), "Algebraic multigrid by smoothed aggregation for second and
fourth order elliptic problems".
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distbp.gaussian.matrix.blocks import ALONE, BlockMatrix, Product, alone
from distbp.gaussian.matrix.checks import Profile
from distbp.gaussian.matrix.equilibration import Form, Operator
from distbp.gaussian.matrix.partitioning import THIN_BOUNDARY
from distbp.gaussian.matrix.rows import Rows, Vector, read_only
from distbp.gaussian.matrix.scan import FIRM
from distbp.gaussian.matrix.sources import Sample, row_bytes
from distbp.gaussian.methods.base import THIN, Attempt, Goal, Method
from distbp.gaussian.methods.krylov import conjugate_gradients
from distbp.gaussian.methods.multigrid import survey
from distbp.gaussian.methods.multigrid.hierarchy import Hierarchy
from distbp.gaussian.methods.multigrid.nodes import finest_modes, found_block_size
from distbp.gaussian.methods.multigrid.strategy import FEW_LOOSE
from distbp.gaussian.methods.multigrid.trial import Kind, may_smooth, trial
from distbp.gaussian.methods.panels import WIDTH
from distbp.gaussian.options import SolveOptions
from distbp.runtime.block import Block, Step

# The effort of a set-up and a solve, in iterations on a regular grid.
_OF_SMOOTHER = 3  # its set-up alone
_OF_DOMINANT = 15
_OF_DIFFUSION = 21
_OF_JUMPS = 30  # in the coefficients, along which aggregates stay small
_OF_THIN = _OF_SMOOTHED = 45
_OF_NODES = 70  # with their rotations; twice that without
_OF_HOPELESS = 2000
# In a Laplacian the magnitudes of a row sum to twice the diagonal. Dominance lowers that, and positive links
# raise it.
_DOMINANT, _POSITIVE = 1.7, 2.05
# With no more entries a row, the rows must wait for each other.
_FOREST = 3


class Multigrid(Method):
    """Message passing on a hierarchy of Galerkin coarse matrices."""

    form = Form.DEFINITE
    seconds_per_entry = 6e-8
    lends_product = True
    width = WIDTH
    narrowest = 4
    panel_bytes = 90 * WIDTH
    # A smooth field that hangs from a few pins turns a small residual into an error hundreds of times larger.
    pinned_margin = 0.01

    @classmethod
    def memory(cls, sample: Sample) -> float:
        size, entries, rows, diagonal = sample
        if rows is None or diagonal is None:
            return 100 * size + 8 * entries
        smoothed = may_smooth(rows, read_only(diagonal, np.float64)) or entries > 20 * size
        renumbering = survey.scattered(rows) * (row_bytes(size, entries) + 4 * size)
        return 100 * size + (28 if smoothed else 8) * entries + renumbering

    @classmethod
    def effort(cls, sample: Sample, profile: Profile, options: SolveOptions, enough: float) -> float:
        size, entries, rows, diagonal = sample
        magnitude, balance = profile.tally.row_magnitudes / size, profile.tally.row_sums / size
        if profile.tally.loose <= FEW_LOOSE * size and entries > _FOREST * size:
            return _OF_SMOOTHER + 1.5 / math.sqrt(max(2 - magnitude, FIRM))
        if magnitude < _DOMINANT:
            return _OF_DOMINANT
        if magnitude + balance < _POSITIVE:
            if entries < THIN * size:
                return _OF_THIN
            if diagonal is None:
                return _OF_DIFFUSION
            low, high = np.quantile(diagonal[survey.windows(size, 32)], [0.1, 0.9])
            return _OF_JUMPS if high > 3 * low else _OF_DIFFUSION
        if enough < _OF_SMOOTHED:
            return _OF_SMOOTHED
        if rows is None or diagonal is None or options.given & {"coordinates", "near_null_space"}:
            return _OF_NODES
        matrix = BlockMatrix.whole(rows, diagonal)
        if (options.block_size or alone(found_block_size(ALONE, matrix, matrix.nodes, profile))) > 1:
            return 2 * _OF_NODES
        kind, ratio, _ = trial(rows, diagonal)
        if kind is Kind.NOTHING:
            return 3 * math.sqrt(ratio)
        return _OF_SMOOTHED if kind is Kind.SMOOTHED else min(_OF_DIFFUSION + ratio**2 / 2, _OF_HOPELESS)

    @classmethod
    def partition(cls, matrix: Rows, speeds: Sequence[float], options: SolveOptions) -> NDArray[Any] | None:
        thin = THIN_BOUNDARY * (len(matrix.indptr) - 1)
        if options.auto_partition and 2 * (len(speeds) - 1) * survey.band(matrix) <= thin:
            return None
        return options.partition(
            matrix.to_scipy(), len(speeds), speeds, shape=options.grid, edge_weights=True
        )

    def set_up(self, block: Block, operator: Operator) -> Step[None]:
        # Conjugate gradients has long plateaus, which a small problem can sit out.
        self._grace = min(max(int(2e9 / max(operator.profile.entries, 1)), 200), 5000)
        modes = (yield from finest_modes(block, operator)) if operator.profile.tally.loose else None
        self._hierarchy = Hierarchy(operator.form, float(self.options.c or 0), modes)
        yield from self._hierarchy.build(block, operator.profile)
        self.complete = not self._hierarchy.shallow

    def solve(self, block: Block, goal: Goal) -> Step[Attempt]:
        goal = goal.with_criteria(grace=self._grace, patience=20_000)
        x, status = yield from conjugate_gradients(block, self._hierarchy, goal)
        self.complete = not self._hierarchy.shallow
        assert status.reason
        return Attempt(x, status.reason, status.iteration, {"c": self.options.c})

    def apply(self, block: Block, r: Vector) -> Step[Vector]:
        x = yield from self._hierarchy.apply(block, r)
        self.complete = True
        return x

    def product(self) -> Product | None:
        return self._hierarchy.top.product if self.complete else None

    def describe(self) -> str:
        lines = [f"{'level':>5} {'nodes':>13} {'entries':>14} {'blocks':>6} {'passes':>6}  next"]
        for index, (nodes, entries, blocks, passes, kind) in enumerate(self._hierarchy.summaries):
            lines.append(f"{index:>5} {nodes:>13,} {entries:>14,} {blocks:>6} {passes:>6}  {kind}")
        return "\n".join(lines)
