"""The coarse problem P'AP, where P is the product of a few levels of smoothed interpolation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from distbp.gaussian.matrix.blocks import BlockMatrix, Halo, extended_rows
from distbp.gaussian.matrix.layout import Layout, renumbered
from distbp.gaussian.matrix.rows import Rows, Vector, read_only, rows_of
from distbp.gaussian.methods.cholesky.factor import Factor
from distbp.gaussian.methods.multigrid import survey
from distbp.gaussian.methods.multigrid.aggregation import Aggregation, aggregate
from distbp.gaussian.methods.multigrid.coarsening import coarsen, cut_weights
from distbp.gaussian.methods.multigrid.interpolation import Averaged, multiply
from distbp.gaussian.methods.schwarz.region import Region, fetched, halo_of
from distbp.runtime.block import Block, Step
from distbp.runtime.collectives import allreduce, gather
from partitioners._core.grouping import sum_by
from partitioners._core.interruption import poll
from partitioners._core.segments import lengths

# The coarse matrix may have this many entries for each block, but no more than this share of one block's, so
# that solving with it takes about a step at most. It may always have the last number.
_ENTRIES_PER_BLOCK, _SHARE_OF_BLOCK, _ALWAYS = 25_000, 0.8, 40_000
_LEAST_SHRINKING = 0.75
# In a plane, the square of a cut is about twice the nodes on one side of it.
_SOLID = 50
# The roughness of each level's interpolation multiplies that of P, so the small levels are smoothed twice.
_SMOOTH_TWICE_UP_TO, _SMOOTH_UP_TO, _LONGEST_SMOOTHED_ROW = 40, 300, 1000
_LONGEST_FINEST_ROW = 200
# The mean of an aggregate is taken over about this many of its nodes.
_SAMPLE = 32


class _Restriction(NamedTuple):
    """The columns of one level's P' at the own nodes. Its rows are the ghosts of `halo`, taken in `order`."""

    matrix: sp.csr_array
    halo: Halo
    order: NDArray[np.intp]


class _Size(NamedTuple):
    """A level over all blocks."""

    nodes: int
    entries: int
    longest_row: int

    @classmethod
    def of(cls, block: Block, matrix: BlockMatrix) -> Step["_Size"]:
        parts = matrix.own, matrix.coupling
        longest = sum(int(lengths(rows.indptr).max(initial=0)) for rows in parts)
        own = cls(matrix.size, sum(len(rows.data) for rows in parts), longest)
        return (yield from allreduce(block, own, lambda a, b: cls(a[0] + b[0], a[1] + b[1], max(a[2], b[2]))))

    def smoothing(self, finest: bool) -> tuple[float, ...]:
        """Return the weights with which to smooth the level's interpolation."""
        longest = _LONGEST_FINEST_ROW if finest else _LONGEST_SMOOTHED_ROW
        if self.entries > _SMOOTH_UP_TO * self.nodes or self.longest_row > longest:
            return ()
        return (0.9,) if finest or self.entries > _SMOOTH_TWICE_UP_TO * self.nodes else (0.6, 0.9)


class CoarseSpace:
    """A block's share of P, whose columns are numbered by `layout`. Block 0 also has the coarse `problem`.

    `frontier` counts the nodes of the block's largest aggregates that touch another block. `means` estimates
    the mean of a vector over each own aggregate.
    """

    def __init__(self) -> None:
        self.frontier = 0
        self.depth = 0
        self.problem: CoarseProblem | None = None

    def build(self, block: Block, matrix: BlockMatrix) -> Step[None]:
        """Coarsen until the problem is small."""
        level, mass = matrix, matrix.diagonal
        size = yield from _Size.of(block, level)
        most = max(
            _ALWAYS, min(_ENTRIES_PER_BLOCK * block.count, _SHARE_OF_BLOCK * size.entries / block.count)
        )
        layer = len(matrix.halo.ghosts)
        # Two halves of a solid overlap so far that smoothed levels, which are costly there, gain nothing.
        solid = block.count == 2 and layer**2 > _SOLID * matrix.size
        expanding = solid or survey.expands(matrix.own) or layer > 2 * matrix.size
        lumped = 2 * (yield from allreduce(block, int(expanding))) > block.count and size.entries > most
        restrictions: list[_Restriction] = []
        of = np.arange(matrix.size, dtype=np.uint32)
        while not restrictions or (size.entries > most and not lumped):
            poll()
            aggregates = aggregate(level.own, level.diagonal, (yield from cut_weights(block, level)))
            stuck = (yield from allreduce(block, aggregates.size)) > _LEAST_SHRINKING * size.nodes
            lumped |= stuck and size.entries > most
            if lumped:
                # Where the graph expands, or will not coarsen, each block is one aggregate.
                left_out = (aggregates.of == aggregates.size) & (aggregates.size > 0)
                aggregates = Aggregation(left_out.astype(np.uint32), min(aggregates.size, 1))
            self.layout = yield from Layout.agree(block, aggregates.size)
            weights = () if lumped or not self.layout.total else size.smoothing(finest=not restrictions)
            restriction, level, mass = yield from _coarser(
                block, level, mass, aggregates, self.layout, weights
            )
            size = yield from _Size.of(block, level)
            of = np.append(aggregates.of, np.uint32(aggregates.size))[of] if restrictions else aggregates.of
            restrictions.append(restriction)
            touching = np.zeros(aggregates.size + 1, bool)
            touching[of[matrix.boundary]] = True
            touching[-1] = False
            self.frontier = max(self.frontier, int(np.count_nonzero(touching[of])))
        self.depth = len(restrictions)
        self.means = _means(of, self.layout.size, matrix.diagonal)
        self._coarsest = level
        yield from self._compose(block, restrictions)

    def join(self, block: Block, matrix: BlockMatrix, layout: Layout, region: Region) -> Step[None]:
        """Prepare the block's terms of P'Ax, and factor the coarse problem on block 0."""
        ids, places = np.unique(region.edge.indices, return_inverse=True)
        rows = yield from self.rows_at(block, (yield from halo_of(block, layout, ids)))
        self._edge = np.flatnonzero(lengths(region.edge.indptr) * region.weights)
        links = Rows.of(region.edge.indptr, places, region.edge.data).to_scipy(len(ids))[self._edge]
        across = links @ rows
        touched = np.zeros(self.layout.total, bool)
        touched[self._rest.indices] = touched[across.indices] = True
        columns = np.flatnonzero(touched)
        self._down = self._rest.T.tocsr()[columns]
        self._across = across.T.tocsr()[columns]
        self._across.data *= region.weights[self._edge][self._across.indices]
        product = multiply(rows_of(self._first), matrix.own, matrix.size)
        weights = region.weights[len(region.overlap.ghosts) :]
        self._product = product.with_values(product.data * weights[product.indices]).to_scipy(matrix.size)
        level = self._coarsest
        ids = np.append(level.ids, level.halo.ghosts)
        own = renumbered(extended_rows(level).to_scipy(len(ids)).copy(), ids, self.layout.total)
        if shares := (yield from gather(block, (own.to_scipy(self.layout.total), columns))):
            self.problem = CoarseProblem(*zip(*shares, strict=True))

    def rows_at(self, block: Block, halo: Halo) -> Step[sp.csr_array]:
        """Return the rows of P at the ghosts of `halo`."""
        return fetched(block, halo, self._rows, self.layout.total)

    def restrict(self, b: Vector) -> Vector:
        """Return the block's term of P'b."""
        return self._down @ (self._first @ b)

    def restrict_product(self, x: Vector) -> Vector:
        """Return the block's term of P'Ax, given its region's solution."""
        return (
            self._down @ (self._product @ x[len(x) - self._product.shape[1] :]) + self._across @ x[self._edge]
        )

    @property
    def entries(self) -> int:
        """The numbers that `restrict_product` and the coarse problem read."""
        solving = 2 * self.problem.entries if self.problem else 0
        return self._down.nnz + self._product.nnz + self._across.nnz + solving

    def _compose(self, block: Block, restrictions: list[_Restriction]) -> Step[None]:
        """Write P as the first level's interpolation times the rest."""
        own, total = self.layout.own, self.layout.total
        rest = Rows.of(
            np.arange(self.layout.size + 1), np.arange(own.start, own.stop), np.ones(self.layout.size)
        )
        rows = rest.to_scipy(total)
        for restriction in reversed(restrictions):
            rows = (yield from fetched(block, restriction.halo, rows.__getitem__, total))[restriction.order]
            if restriction is not restrictions[0]:
                rows = restriction.matrix.T.tocsr() @ rows
        self._first, self._rest = restrictions[0].matrix, rows

    def _rows(self, nodes: NDArray[np.intp]) -> sp.csr_array:
        return self._first[:, nodes].T.tocsr() @ self._rest


class CoarseProblem:
    """P'AP, from each block's `rows` and the `columns` at which it has terms."""

    def __init__(self, rows: Sequence[sp.csr_array], columns: Sequence[NDArray[np.intp]]) -> None:
        whole = sp.vstack(rows, format="csr")
        # A basis function with no energy is held at zero, as the factor does with any null pivot.
        diagonal = read_only(np.where(whole.diagonal() > 0, whole.diagonal(), 1.0), np.float64)
        self.size = len(diagonal)
        self._columns = np.concatenate(columns)
        self._factor = Factor.of(rows_of(whole), diagonal) if self.size else None
        self.entries = self._factor.tree.entries if self._factor else 0

    def solve(self, terms: list[Vector]) -> Vector:
        """Return the solution for the sum of the blocks' `terms`."""
        if self._factor is None:
            return np.empty(0)
        return self._factor.solve(sum_by(self._columns, np.concatenate(terms), self.size))


def _coarser(
    block: Block,
    matrix: BlockMatrix,
    mass: Vector,
    aggregates: Aggregation,
    layout: Layout,
    weights: tuple[float, ...],
) -> Step[tuple[_Restriction, BlockMatrix, Vector]]:
    """Return one level's restriction, smoothed with the `weights`, and the next level with its mass."""
    if not weights:
        coarse, mass = yield from coarsen(block, matrix, mass, aggregates, layout)
        members = np.flatnonzero(aggregates.of < aggregates.size).astype(np.int32)
        places = aggregates.of[members].astype(np.int32), members
        transpose = sp.csr_array((np.ones(len(members)), places), shape=(aggregates.size, matrix.size))
        ids = np.arange(layout.own.start, layout.own.stop)
    else:
        interpolation = Averaged(layout, aggregates, weights)
        coarse, mass = yield from interpolation.coarsen(block, matrix, mass)
        transpose, ids = interpolation.restriction(matrix.size)
    ascending, order = np.unique(ids, return_inverse=True)
    return _Restriction(transpose, (yield from halo_of(block, layout, ascending)), order), coarse, mass


def _means(of: NDArray[Any], count: int, weights: Vector) -> sp.csr_array:
    """Return the matrix that estimates each aggregate's weighted mean from a sample of its nodes."""
    share = min(1.0, _SAMPLE * count / max(len(of), 1))
    sample = np.sort(np.random.default_rng(0).choice(len(of), int(share * len(of)), replace=False))
    sample = sample[of[sample] < count]
    totals = np.bincount(of[sample], weights[sample], count)
    return sp.csr_array((weights[sample] / totals[of[sample]], (of[sample], sample)), shape=(count, len(of)))
