"""The driver's handle on a factor that lives in the blocks, and the block programs behind it."""

import math
from typing import Any

import numpy as np
import scipy.sparse as sp

from distbp.errors import InputError
from distbp.gaussian.blocks import BlockMatrix, assemble, split
from distbp.gaussian.matrix import EPSILON, Matrix, Vector
from distbp.gaussian.methods.cholesky.subtree import Budget, Forecast, Pivots, Subtree
from distbp.gaussian.methods.cholesky.tree import LONG_WORK
from distbp.gaussian.options import SolveOptions
from distbp.gaussian.validation import IndefiniteError, check_matrix
from distbp.resources import format_bytes
from distbp.runtime.block import Block, Placement, Step
from distbp.runtime.run import Run
from distbp.runtime.session import Session
from partitioners._core.interruption import poll
from partitioners.ordering.dissection import level_blocks, looks_like_lattice
from partitioners.ordering.fill_reducing import find_hubs

FLOPS_PER_SECOND = 1.5e10
"""A core's rough speed, for choosing between methods and placements."""

# The part of the usable memory that a factor may take when there is no `memory_limit`.
_MEMORY_SHARE = 0.8
# Many right-hand sides go in groups, between which the call can end. Narrower ones would slow BLAS down.
_FEWEST_COLUMNS = 32
# Pivots are on the scale of a unit diagonal. No rounding reaches this far below zero.
_PLAINLY_NEGATIVE = -0.01
# An eigenvalue within this many roundings of the entries counts as zero when it comes out negative,
# and within this many when it comes out positive.
_NEGATIVE_ROUNDINGS, _POSITIVE_ROUNDINGS = 64, 0.5


def _analyse(block: Block, payload: tuple[BlockMatrix, Budget]) -> Step[Forecast]:
    matrix, budget = payload
    block.store["subtree"] = Subtree(block.index, matrix)
    return (yield from block.store["subtree"].analyse(block, budget))


def _eliminate(block: Block, matrix: BlockMatrix | None) -> Step[Pivots]:
    if matrix is not None:
        block.store["subtree"].load(matrix)
    return (yield from block.store["subtree"].eliminate(block))


def _solve(block: Block, payload: tuple[Vector, bool]) -> Step[Vector]:
    return (yield from block.store["subtree"].solve(block, *payload))


def _invert(block: Block, covariances: bool) -> Step[tuple[Vector, tuple[np.ndarray, ...]]]:
    return (yield from block.store["subtree"].invert(block, covariances))


class Factorisation:
    """A = L L' on blocks of its own: `analyse`, then `eliminate`, then any of the other passes.

    The matrix must have a positive diagonal. If it is singular, some nodes are `pinned` to zero. `inverse`
    says that `invert` will be called, which takes more time and memory.
    """

    session: Session

    def __init__(self, matrix: Matrix, options: SolveOptions, inverse: bool = False) -> None:
        self.matrix, self.forecast = matrix, Forecast(complete=False)
        self.pinned, self.log_det = np.empty(0, np.intp), math.nan
        self._options, self._inverse = options, inverse
        self._allowed = options.memory(_MEMORY_SHARE)
        self._assignment: np.ndarray | None = None
        self._nodes: list[Any] = []

    def close(self) -> None:
        """Free the blocks."""
        if hasattr(self, "session"):
            self.session.close()

    def analyse(self, run: Run, work_limit: float = math.inf) -> Forecast:
        """Order the nodes and predict the cost, giving up early beyond `work_limit` flops or the memory."""
        if not self.forecast.complete:
            self._analyse(run, self._options.placement(nodes=self.matrix.size), work_limit)
        return self.forecast

    def _analyse(self, run: Run, placement: Placement, work_limit: float) -> None:
        # An analysis that is cut short is taken up again by the next call.
        options, self.forecast = self._options, Forecast(complete=False)
        if not hasattr(self, "session") or self.session.placement != placement:
            self.close()
            self.session, self._assignment = Session(options, placement), None
        if self._assignment is None and (placement.blocks > 1 or "partitioner" in options.given):
            self._assignment = self._partition(placement.blocks)
        blocks, budget = self._split(), Budget(work_limit, self._allowed, self._inverse)
        self._nodes = [block.nodes for block in blocks]
        forecasts = self.session.prepare(_analyse, lambda k: (blocks[k], budget), run)
        self.forecast = sum(forecasts[1:], forecasts[0])

    def _partition(self, count: int) -> np.ndarray:
        options, (indptr, indices, _) = self._options, self.matrix.rows
        if "partitioner" in options.given:
            return options.partition(self.matrix.to_scipy(), count, shape=options.grid)
        hubs = find_hubs(indptr, indices)
        if not len(hubs):
            return self._cut(self.matrix, count)
        # Of a cut edge, the end in the higher block joins the separator: that must be the hub.
        assignment, rest = np.full(self.matrix.size, count - 1, np.int32), np.ones(self.matrix.size, bool)
        rest[hubs] = False
        assignment[rest] = self._cut(check_matrix(self.matrix.to_scipy()[rest][:, rest], minors=False), count)
        return assignment

    def _cut(self, matrix: Matrix, count: int) -> np.ndarray:
        indptr, indices, _ = matrix.rows
        if looks_like_lattice(indptr):
            # METIS cuts a lattice along its axes. The two sides of a diagonal have smaller separators.
            return level_blocks(indptr, indices, count)
        return self._options.partition(matrix.to_scipy(), count)

    def distribute(self, run: Run) -> None:
        """Move to Ray if the caller left that open and the forecast shows that it pays."""
        here, alone = self.session.placement, self.forecast
        seconds = alone.flops * (3 if self._inverse else 1) / FLOPS_PER_SECOND
        there = self._options.placement(seconds, self.matrix.size)
        if there.workers > here.workers:
            # The cuts between blocks constrain the order, which on some graphs costs more than cores save.
            self._analyse(run, there, alone.flops)
            if not self.fits or self.forecast.flops > alone.flops * math.sqrt(there.workers):
                self._analyse(run, here, math.inf)

    @property
    def fits(self) -> bool:
        """Whether the analysis finished, and found that the memory is enough."""
        return self.forecast.complete and self.forecast.memory <= self._allowed

    def refusal(self, remedy: str) -> InputError:
        """Return the error for a factor that does not fit."""
        forecast, blocks = self.forecast, self.session.blocks
        source = "that memory_limit allows" if self._options.memory_limit is not None else "that it may use"
        amount = (
            f"{'about' if forecast.complete else 'at least'} {format_bytes(forecast.memory)} of memory, more"
        )
        if forecast.memory <= self._allowed:
            amount = "more memory"
        cuts = f". Fewer blocks than {blocks}, or smaller cuts between them, would need less" * (blocks > 1)
        return InputError(
            f"exact elimination needs {amount} than the {format_bytes(self._allowed)} {source}; "
            f"{remedy}{cuts}"
        )

    def eliminate(self, run: Run, matrix: Matrix | None = None) -> None:
        """Factor the matrix, or a new one on the same pattern. Raises `IndefiniteError`."""
        blocks: list[Any] = [None] * self.session.blocks
        if matrix is not None:
            self.matrix = matrix
            blocks = self._split()
        pivots = self.session.prepare(_eliminate, blocks.__getitem__, run)
        self.log_det = sum(part.log_det for part in pivots)
        self.pinned = np.concatenate([part.pinned for part in pivots])
        if len(self.pinned):
            self._check_pinned(run, np.concatenate([part.values for part in pivots]))

    def solve(self, run: Run, b: Vector) -> Vector:
        """Return A^-1 b for a vector, or for an array with a column for each right-hand side."""
        return self._substitute(run, b, sample=False)

    def sample(self, run: Run, white: Vector) -> Vector:
        """Turn columns of independent standard normal numbers into draws with covariance A^-1."""
        return self._substitute(run, white, sample=True)

    def _substitute(self, run: Run, b: Vector, sample: bool) -> Vector:
        def solved(part: Vector) -> Vector:
            shares = self.session.run(_solve, lambda k: (part[self._nodes[k]], sample), run)
            return assemble(self._nodes, shares)

        width = max(_FEWEST_COLUMNS, int(LONG_WORK / (2 * self.forecast.entries + 100 * len(b))))
        if b.ndim == 1 or b.shape[1] <= width:
            return solved(b)
        x = np.empty_like(b)
        for first in range(0, b.shape[1], width):
            poll()
            x[:, first : first + width] = solved(b[:, first : first + width])
        return x

    def invert(self, run: Run, covariances: bool) -> tuple[Vector, sp.csr_array | None]:
        """Return the diagonal of A^-1 and, if asked, its entries on A's pattern."""
        pieces, edges = zip(*self.session.run(_invert, lambda _: covariances, run), strict=True)
        variances = assemble(self._nodes, list(pieces))
        if not covariances:
            return variances, None
        (i, j, values), nodes = map(np.concatenate, zip(*edges, strict=True)), np.arange(len(variances))
        places = np.concatenate([i, j, nodes], dtype=np.int32), np.concatenate([j, i, nodes], dtype=np.int32)
        return variances, sp.csr_array((np.concatenate([values, values, variances]), places))

    def roundings_from_singular(self, run: Run) -> float:
        """Estimate by how many roundings the entries would have to move to make the matrix singular.

        That is the least eigenvalue, found by inverse iteration, over eps |v|'|A||v|. It is 0 for a matrix
        that float64 cannot tell from a singular one: a pivot need not be small for that.
        """
        if len(self.pinned):
            return 0.0
        diagonal = self.matrix.diagonal
        v = np.random.default_rng(0).standard_normal(len(diagonal)) / np.sqrt(diagonal)
        for _ in range(2):
            force = diagonal * (v / math.sqrt(v @ (diagonal * v)))
            v = self.solve(run, force)
        roundings = min(v @ force, v @ (self.matrix.to_scipy() @ v)) / self._rounding(v)
        return float(roundings) if roundings > _POSITIVE_ROUNDINGS else 0.0

    def _check_pinned(self, run: Run, pivots: Vector) -> None:
        """Tell a singular matrix from an indefinite one, by whether the pinned nodes span null vectors."""
        worst = int(np.argmin(pivots))
        error = IndefiniteError(
            f"elimination meets a pivot of {pivots[worst]:.3g} relative to the diagonal "
            f"in row {self.pinned[worst]} (counting from 0), and that is not rounding"
        )
        if not pivots[worst] > _PLAINLY_NEGATIVE:
            raise error
        A, root = self.matrix.to_scipy(), np.sqrt(self.matrix.diagonal[self.pinned])
        mixture = np.random.default_rng(0).uniform(1, 2, len(pivots))
        for weights in (mixture, 1.0 * (np.arange(len(pivots)) == worst))[: len(pivots)]:
            # The extension v of least energy has A v = S weights, with S the pinned nodes' Schur complement.
            v = np.zeros(self.matrix.size)
            v[self.pinned] = weights / root
            v -= self.solve(run, A @ v)
            energy = np.linalg.norm((A @ v)[self.pinned] / root) * np.linalg.norm(weights)
            # A long row's sum is rounded at each of its terms, and like terms round the same way.
            terms = float(np.diff(A.indptr).max()) / 4
            if not energy <= max(_NEGATIVE_ROUNDINGS, terms) * self._rounding(v):
                raise error

    def _rounding(self, v: Vector) -> float:
        """Return eps |v|'|A||v|, the most by which one rounding of each entry can move v'Av."""
        return EPSILON * float(np.abs(v) @ (abs(self.matrix.to_scipy()) @ np.abs(v)))

    def _split(self) -> list[BlockMatrix]:
        return split(self.matrix, self._assignment, self.session.blocks)
