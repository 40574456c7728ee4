"""The caller's matrix on a block, and the form of it that a method sees.

Powers of two first bring A near 1, which changes no digit. The method's form may then be grounded, where it
is singular by construction, and equilibrated: scaled to a unit diagonal.
"""

import math
from dataclasses import replace
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distbp.errors import InputError
from distbp.gaussian.matrix.blocks import BlockMatrix, BorrowedMatrix, Product
from distbp.gaussian.matrix.checks import Matrix
from distbp.gaussian.matrix.near_null_space import Hint
from distbp.gaussian.matrix.rows import Vector, read_only
from distbp.runtime.block import Block, Step
from distbp.runtime.collectives import allgather, allreduce

# Within 2^-40 .. 2^40, products of entries neither overflow nor underflow, even in single precision.
SAFE_EXPONENT = 40

_NO_NODES = np.empty(0, np.intp)


class Form(Enum):
    """What a method wants done to the matrix.

    Grounding adds to the diagonal at one node of a floating component. Where b is consistent, the solution is
    then zero at that node and solves the original.
    """

    GROUNDED = "grounded, for a method that is blind to scaling"
    DEFINITE = "grounded and equilibrated"
    SEMIDEFINITE = "equilibrated, with only its empty rows grounded"


class Operator:
    """A block's share of 2^-exponent A.

    Residuals are measured on `original`, which has the caller's values, and ones as the `diagonal` of empty
    rows. `symmetric` is its symmetric part, less the columns of the `fixed` rows.
    A method works on `form`, which `scale` has equilibrated unless
    that is None. `nodes` holds the caller's numbers of the own nodes.
    """

    form: BlockMatrix
    scale: Vector | None
    hint = Hint()

    def __init__(self, matrix: Matrix, nodes: slice | NDArray[Any], extremes: tuple[float, float]) -> None:
        self.profile = matrix.profile
        self.null_space = matrix.null_space
        self.fixed = matrix.fixed
        self.nodes = nodes
        self.ground = _NO_NODES
        self._extremes = extremes
        self.exponent = safe_exponent(math.sqrt(extremes[0]) * math.sqrt(extremes[1]))
        self.original = self.symmetric = _shifted(matrix.local, -self.exponent)
        if matrix.given:
            self.original = _shifted(matrix.given, -self.exponent)
        if self.null_space:
            diagonal = np.where(self.original.diagonal > 0, self.original.diagonal, 1.0)
            self.original = replace(self.original, diagonal=read_only(diagonal, np.float64))

    @classmethod
    def of(cls, block: Block, matrix: Matrix, nodes: slice | NDArray[Any], form: Form) -> Step["Operator"]:
        """Return the operator of a checked block, in this `form`."""
        diagonal = matrix.diagonal[matrix.diagonal > 0] if matrix.null_space else matrix.diagonal
        own = float(diagonal.min(initial=math.inf)), float(diagonal.max(initial=0.0))
        extremes = yield from allreduce(block, own, lambda a, b: (min(a[0], b[0]), max(a[1], b[1])))
        operator = cls(matrix, nodes, extremes if extremes[1] else (1.0, 1.0))
        if operator.null_space:
            weights = operator.original.diagonal
            operator.ground = yield from operator.null_space.ground(block, weights, operator.ids)
        operator.form, operator.scale = yield from operator.formed(block, form)
        return operator

    @property
    def ids(self) -> NDArray[Any]:
        """`nodes` as an array."""
        return np.arange(self.nodes.start, self.nodes.stop) if isinstance(self.nodes, slice) else self.nodes

    @property
    def unit(self) -> Any:
        """The diagonal U for which `form` is U A U, apart from grounding. It may be one number."""
        return (1.0 if self.scale is None else self.scale) * 2.0 ** (-self.exponent / 2)

    @property
    def altered(self) -> bool:
        """Whether `form` differs from `original` by more than a scaling."""
        return self.original is not self.symmetric

    def formed(self, block: Block, form: Form) -> Step[tuple[BlockMatrix, Vector | None]]:
        """Return a form of the matrix, and the scale that equilibrated it."""
        nodes = self.ground
        if form is Form.SEMIDEFINITE:
            nodes = nodes[self.symmetric.diagonal[nodes] == 0]
        matrix = self.symmetric.with_more_diagonal(nodes, self.original.diagonal[nodes])
        scale = None if form is Form.GROUNDED else (yield from self.equilibration(block))
        if scale is None:
            return matrix, None
        return replace((yield from matrix.scaled(block, scale)), scale=scale), scale

    def equilibration(self, block: Block) -> Step[Vector | None]:
        """Return the scaling to a unit diagonal, where the matrix is better off with it.

        Coarse graphs assume that constant vectors have little energy. Scaling spoils that for jumping
        coefficients and precise observations, and restores it where the unknowns merely have different units.
        """
        spread, row_sums = self.spread(), self.profile.tally.row_sums
        extreme = spread > 2.0 ** (2 * SAFE_EXPONENT)
        if not extreme and (spread < 4 or row_sums < 0.1 * self.profile.size):
            return None
        scale = read_only(1 / np.sqrt(self.original.diagonal), np.float64)
        ratios = np.minimum(1, np.abs((yield from self.symmetric.times(block, scale))) * scale)
        return scale if extreme or (yield from allreduce(block, ratios.sum())) < row_sums / 2 else None

    def spread(self) -> float:
        """Return the largest diagonal entry over the smallest, or refuse a ratio that overflows."""
        smallest, largest = self._extremes
        if largest / smallest == math.inf:
            raise InputError(
                f"the diagonal runs from {smallest:.3g} to {largest:.3g}, a ratio that float64 cannot hold; "
                "rescale the unknowns"
            )
        return largest / smallest

    def typical_diagonal(self, block: Block) -> Step[float]:
        """Return about the median of the diagonal."""
        sample = np.sort(self.original.diagonal[:: 1 + self.original.size // 256])
        middles = yield from allgather(block, sample[len(sample) // 2 :][:1].tolist())
        medians = sorted(median for middle in middles for median in middle)
        return medians[len(medians) // 2]

    def borrow(self, product: Product) -> None:
        """Let go of the own rows for a method's `product` with `form`, if that is the caller's matrix."""
        if self.form is self.original:
            self.form = self.original = self.symmetric = BorrowedMatrix.of(self.form, product)


def safe_exponent(magnitude: float) -> int:
    """Return the power of two to divide by, which is 0 for a moderate `magnitude`."""
    exponent = math.frexp(magnitude)[1]
    return exponent if abs(exponent) > SAFE_EXPONENT // 2 else 0


def _shifted(matrix: BlockMatrix, exponent: int) -> BlockMatrix:
    if not exponent:
        return matrix
    parts = matrix.own.data, matrix.coupling.data, matrix.diagonal
    return matrix.with_values(*(np.ldexp(part, exponent) for part in parts))
