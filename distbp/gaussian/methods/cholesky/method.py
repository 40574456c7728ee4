"""`method="exact"`: one inward and one outward pass of Gaussian messages on a tree of supernodes.

That is the multifrontal Cholesky factorisation of Duff and Reid (1983), "The multifrontal solution of
indefinite sparse symmetric linear equations".
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distbp.gaussian.errors import IndefiniteError
from distbp.gaussian.matrix.checks import Profile
from distbp.gaussian.matrix.equilibration import Form, Operator
from distbp.gaussian.matrix.rows import Rows, Vector, rows_of, spread_out
from distbp.gaussian.matrix.sources import Sample
from distbp.gaussian.matrix.spectrum import dot, rounding
from distbp.gaussian.methods.base import THIN, Attempt, Cost, CostLimit, Goal, Method, iteration_flops
from distbp.gaussian.methods.cholesky.subtree import Subtree
from distbp.gaussian.methods.cholesky.tree import LONG_WORK
from distbp.gaussian.methods.panels import WIDTH
from distbp.gaussian.options import SolveOptions
from distbp.resources import format_bytes
from distbp.results import Reason
from distbp.runtime.block import Block, Step
from distbp.runtime.collectives import allreduce
from partitioners._core.breadth_first import ball
from partitioners.ordering.dissection import level_blocks, looks_like_lattice
from partitioners.ordering.fill_reducing import find_hubs

# Pivots are on the scale of a unit diagonal. No rounding reaches this far below zero.
_PLAINLY_NEGATIVE = -0.01
# An eigenvalue within this many roundings of the entries counts as zero when it comes out negative,
# and within this many when it comes out positive.
_NEGATIVE_ROUNDINGS, _POSITIVE_ROUNDINGS = 64, 0.5
# The call can end between panels of columns. Narrower ones would slow BLAS down, and wider ones the cache.
_FEWEST_COLUMNS, _MOST_COLUMNS = 32, 128
# Ordering, analysis and the small fronts take as long as this many operations on a large front.
_FLOPS_PER_ENTRY, _FLOPS_PER_NODE = 1900, 7000
_BALLS, _BALL, _EXPANDING = 4, 3000, 0.8


def _half_way_surface(rows: Rows) -> tuple[float, float]:
    """Estimate the surface of a ball that holds half the graph, and the power of the volume that it grows by.

    Hubs, which are eliminated last, are added to the surface instead of being passed through.
    """
    size, hubs = len(rows.indptr) - 1, find_hubs(*rows[:2])
    large, roots = max(min(_BALL, size // 16), 8), spread_out(size, _BALLS)
    small, surface = (
        np.mean([max(len(ball(*rows[:2], root, nodes, hubs)) - nodes, 1) for root in roots])
        for nodes in (large // 8, large)
    )
    power = min(max(math.log(surface / small, 8), 0.0), 1.0)
    return float(surface * (size / 2 / large) ** power) + len(hubs), power


class Cholesky(Method):
    """A = L L'. Solving again from an answer is a step of iterative refinement.

    In a singular matrix the nodes of the null pivots are held at zero. `null` lists the block's own,
    `null_row` is the caller's number of one, and `log_det` is that of the operator's form.
    """

    form = Form.GROUNDED
    whole_graph_entries = 5e7
    makes_checks = False

    def __init__(self, options: SolveOptions) -> None:
        super().__init__(options)
        self._cost = Cost(complete=False)

    @classmethod
    def memory(cls, sample: Sample) -> float:
        """Return the least that any factor takes. Only `cost` can tell the fill."""
        return 4 * sample.entries + 100 * sample.size

    @classmethod
    def effort(cls, sample: Sample, profile: Profile, options: SolveOptions, enough: float) -> float:
        """The work on the largest separator, which is about as large as a ball's surface, and on the rest."""
        size, entries, rows, _ = sample
        iteration = iteration_flops(size, entries)
        least = (_FLOPS_PER_ENTRY * entries + _FLOPS_PER_NODE * size) / iteration
        thin = entries < THIN * size
        if rows is None:
            return least if thin else least + (entries**2 / size / 7) ** 1.5 / iteration
        surface, power = _half_way_surface(rows)
        if thin:
            # Chains and trees swell a ball's surface and cost nothing. Only cycles need separating.
            surface = min(surface, max(entries - 3 * size, 0) / 6) if power > _EXPANDING else 0.0
        return least + surface**3 / iteration

    @classmethod
    def partition(cls, matrix: Rows, speeds: Sequence[float], options: SolveOptions) -> NDArray[Any] | None:
        if not options.auto_partition:
            return super().partition(matrix, speeds, options)
        count = len(speeds)
        size, hubs = len(matrix.indptr) - 1, find_hubs(matrix.indptr, matrix.indices)
        # Of a cut edge, the end in the higher block joins the separator: that must be the hub.
        assignment = np.full(size, count - 1, np.int32)
        rest = np.ones(size, bool)
        rest[hubs] = False
        if len(hubs):
            matrix = rows_of(matrix.to_scipy()[rest][:, rest])
        if looks_like_lattice(matrix.indptr):
            # METIS cuts a lattice along its axes. The two sides of a diagonal have smaller separators.
            assignment[rest] = level_blocks(matrix.indptr, matrix.indices, count)
        else:
            assignment[rest] = options.partition(matrix.to_scipy(), count)
        return assignment

    def cost(self, block: Block, operator: Operator, limit: CostLimit) -> Step[Cost]:
        self.subtree = Subtree(block.index, operator.form)
        own = yield from self.subtree.analyse(block, limit)
        self._cost = yield from allreduce(block, own, Cost.plus)
        return self._cost

    def set_up(self, block: Block, operator: Operator) -> Step[None]:
        if not self._cost.complete:
            yield from self.cost(block, operator, CostLimit())
        self._matrix = matrix = operator.form
        column = 2 * self._cost.entries + 100 * operator.profile.size
        self.width = min(max(int(LONG_WORK / column) // WIDTH * WIDTH, _FEWEST_COLUMNS), _MOST_COLUMNS)
        self.subtree.load(matrix)
        own = yield from self.subtree.eliminate(block)
        null, pivots, self.log_det = yield from allreduce(block, own, type(own).plus)
        inside = (matrix.nodes.start <= null) & (null < matrix.nodes.stop)
        self.null = null[inside] - matrix.nodes.start
        self.null_row: int | None = None
        if len(null):
            worst = np.arange(len(null)) == np.argmin(pivots)
            self.null_row = yield from allreduce(block, int(operator.ids[self.null[worst[inside]]].sum()))
            mixture = np.random.default_rng(0).uniform(1, 2, len(null))
            probes = [weights[inside] for weights in (mixture, 1.0 * worst)[: len(null)]]
            if not (pivots.min() > _PLAINLY_NEGATIVE and (yield from self._are_null(block, probes))):
                raise IndefiniteError(
                    f"elimination meets a pivot of {pivots.min():.3g} relative to the diagonal "
                    f"in row {self.null_row} (counting from 0), and that is not rounding"
                )

    def _are_null(self, block: Block, probes: list[Vector]) -> Step[bool]:
        """Tell a singular matrix from an indefinite one, by the energy of weights on the null pivots."""
        matrix, root = self._matrix, np.sqrt(self._matrix.diagonal[self.null])
        longest = sum(int(np.diff(rows.indptr).max(initial=0)) for rows in (matrix.own, matrix.coupling))
        # A long row's sum is rounded at each of its terms, and like terms round the same way.
        allowed = max(_NEGATIVE_ROUNDINGS, (yield from allreduce(block, longest, max)) / 4)
        for weights in probes:
            # The extension v of least energy has A v = S weights, with S these nodes' Schur complement.
            v = np.zeros(matrix.size)
            v[self.null] = weights / root
            v -= yield from self.subtree.solve(block, (yield from matrix.times(block, v)))
            force = (yield from matrix.times(block, v))[self.null] / root
            squares = (yield from dot(block, force, force)) * (yield from dot(block, weights, weights))
            if not math.sqrt(squares) <= allowed * (yield from rounding(block, matrix, v)):
                return False
        return True

    def solve(self, block: Block, goal: Goal) -> Step[Attempt]:
        if goal.x0 is None:
            x = yield from self.subtree.solve(block, goal.b)
        else:
            x = yield from self.subtree.solve(block, goal.b - (yield from self._matrix.times(block, goal.x0)))
            x += goal.x0
        return Attempt(x, Reason.CONVERGED, goal.criteria.start + 1)

    def apply(self, block: Block, r: Vector) -> Step[Vector]:
        x = yield from self.subtree.solve(block, r)
        x[self.null] = r[self.null] / self._matrix.diagonal[self.null, None]
        return x

    def finds_singular(self, block: Block, operator: Operator, x: Vector) -> Step[bool]:
        return not (yield from self.roundings_from_singular(block))

    def roundings_from_singular(self, block: Block) -> Step[float]:
        """Estimate by how many roundings the entries would have to move to make the matrix singular.

        That is the least eigenvalue, found by inverse iteration, over eps |v|'|A||v|. It is 0 for a matrix
        that float64 cannot tell from a singular one: a pivot need not be small for that.
        """
        if self.null_row is not None:
            return 0.0
        matrix, diagonal = self._matrix, self._matrix.diagonal
        v = np.random.default_rng(block.index).standard_normal(matrix.size) / np.sqrt(diagonal)
        for _ in range(2):
            force = diagonal * (v / math.sqrt((yield from dot(block, v, diagonal * v))))
            v = yield from self.subtree.solve(block, force)
        product = yield from matrix.times(block, v)
        energy = min((yield from dot(block, v, force)), (yield from dot(block, v, product)))
        roundings = energy / (yield from rounding(block, matrix, v))
        return roundings if roundings > _POSITIVE_ROUNDINGS else 0.0

    def describe(self) -> str:
        flops, memory, entries, _ = self._cost
        return f"factor: {entries:,} numbers, {flops:.2g} operations, {format_bytes(memory)} at the peak"
