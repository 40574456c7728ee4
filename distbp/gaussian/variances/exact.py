"""What a factor tells of a field: its determinant, exact draws, and variances by selected inversion.

The outward pass is that of Takahashi, Fagan and Chen (1973), "Formation of a sparse bus impedance matrix and
its application to short circuit study".
"""

import math
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from distbp.errors import InputError
from distbp.gaussian.deployment import Deployment, resident
from distbp.gaussian.errors import SingularError, warn
from distbp.gaussian.matrix.rows import EPSILON, Rows, Vector
from distbp.gaussian.matrix.spectrum import dot
from distbp.gaussian.methods.cholesky.method import Cholesky
from distbp.gaussian.variances.inverse import LEAST_ROUNDINGS
from distbp.gaussian.variances.options import Variances
from distbp.results import Reason
from distbp.runtime.block import Block, Step
from distbp.runtime.run import Run
from partitioners._core.interruption import poll

SURE_ROUNDINGS = 1e4
"""Nearer than this to a singular matrix, rounding may cost so much that "exact" needs a warning."""

# One random vector estimates the inverse's trace, and falls short by this factor hardly ever.
_TRACE_MARGIN = 100


class Selected(NamedTuple):
    """The inverse's diagonal, and on request its entries on the matrix's pattern."""

    values: Vector
    covariances: sp.csr_array | None
    log_det: float
    caveat: str

    def result(self, run: Run, samples: Vector | None = None) -> Variances:
        """Return these as the result of `run`."""
        run.report(1, 0.0, Reason.EXACT)
        return run.result(
            Variances,
            Reason.EXACT,
            method="exact",
            iterations=1,
            values=self.values,
            exact=True,
            note=f"exact, by selected inversion{self.caveat}",
            stderr=np.zeros(len(self.values)),
            log_det=self.log_det,
            covariances=self.covariances,
            samples=samples,
        )


def caveat_at(roundings: float) -> str:
    """Refuse a matrix that is this near to a singular one, or warn of it and return the warning's end."""
    if roundings < LEAST_ROUNDINGS:
        raise SingularError
    if roundings >= SURE_ROUNDINGS:
        return ""
    caveat = f", but the matrix is so near singular that rounding may cost {1 / roundings:.0e} of a value"
    warn(f"the results are exact{caveat}")
    return caveat


def require_room_for_samples(count: int, size: int, run: Run) -> None:
    """Refuse more draws than this process can hold."""
    what, remedy = f"drawing {count:,} samples", "draw fewer at a time, with different seeds"
    run.require_memory(24 * count * size, what, remedy, driver=True)


class Factored:
    """Asks a direct method that has been placed, on the clock of `run`."""

    def __init__(self, deployment: Deployment, run: Run) -> None:
        self.deployment = deployment
        self._run = run

    def solve(self, b: Vector) -> Vector:
        """Return A^-1 b for a vector or for columns."""
        factor, columns = self.deployment, b.reshape(len(b), -1)
        parts = factor.run(_substitute, lambda k: columns[factor.distribution.nodes(k)], self._run)
        return factor.distribution.assemble(parts).reshape(b.shape)

    def log_det(self) -> float:
        """Return the logarithm of the determinant, whether or not it is mere rounding."""
        return self._ask(_log_det)[0]

    def null_rows(self) -> np.ndarray:
        """Return the nodes whose pivots are zero."""
        return np.concatenate(self._ask(_null_rows))

    def roundings(self) -> float:
        """Return how far the matrix is from a singular one, or infinity if it is plainly far."""
        return self._ask(_roundings)[0]

    def sample(self, count: int, seed: int) -> Vector:
        """Return draws of covariance A^-1, one in each row."""
        return np.ascontiguousarray(
            self.deployment.distribution.assemble(self._ask(_sample, (count, seed))).T
        )

    def invert(self, covariances: bool) -> Selected:
        """Return the variances, or refuse a singular matrix."""
        parts: list[_Inversion] = self._ask(_invert, covariances)
        values = self.deployment.distribution.assemble([part.values for part in parts])
        if not np.isfinite(values).all():
            raise InputError("the variances lie outside the range of float64; rescale the matrix")
        caveat = caveat_at(parts[0].roundings)
        matrix = _joined([part.covariances for part in parts], len(values)) if covariances else None
        return Selected(values, matrix, parts[0].log_det, caveat)

    def _ask(self, program: Any, payload: Any = None) -> list[Any]:
        return self.deployment.run(program, lambda _: payload, self._run)


class _Inversion(NamedTuple):
    values: Vector
    covariances: Any
    log_det: float
    roundings: float


def _joined(parts: list[tuple[Rows, np.ndarray]], size: int) -> sp.csr_array:
    """Return the matrix of which each block has some entries, with the caller's numbers of their nodes."""
    rows, ids = parts[0]
    if len(parts) == 1 and (np.diff(ids) > 0).all():
        return rows.to_scipy().copy()
    i = np.concatenate([ids[rows.entry_rows()] for rows, ids in parts], dtype=np.int32)
    j = np.concatenate([ids[rows.indices] for rows, ids in parts], dtype=np.int32)
    return sp.csr_array((np.concatenate([rows.data for rows, _ in parts]), (i, j)), (size, size))


def _definite(block: Block) -> Step[Cholesky]:
    method: Cholesky = yield from resident(block).ready(block)
    if method.null_row is not None:
        raise SingularError(f"elimination meets a zero pivot in row {method.null_row} (counting from 0)")
    return method


def _log_det(block: Block, _: None) -> Step[float]:
    operator, method = resident(block).operator, (yield from _definite(block))
    return method.log_det + operator.profile.size * operator.exponent * math.log(2)


def _null_rows(block: Block, _: None) -> Step[np.ndarray]:
    method: Cholesky = yield from resident(block).ready(block)
    return resident(block).operator.ids[method.null]


def _roundings(block: Block, _: None) -> Step[float]:
    method, diagonal = (yield from _definite(block)), resident(block).operator.form.diagonal
    signs = np.random.default_rng(block.index).integers(2, size=len(diagonal)) * 2.0 - 1.0
    x = yield from method.subtree.solve(block, signs, white=True)
    return (yield from _given_trace(block, method, _TRACE_MARGIN * (yield from dot(block, x, diagonal * x))))


def _given_trace(block: Block, method: Cholesky, trace: float) -> Step[float]:
    # The trace of D A^-1 bounds the inverse's norm, which clears nearly every matrix without a solve.
    doubtful = 1 / SURE_ROUNDINGS < EPSILON * trace < math.inf
    return (yield from method.roundings_from_singular(block)) if doubtful else math.inf


def _invert(block: Block, covariances: bool) -> Step[_Inversion]:
    kept, method = resident(block), (yield from _definite(block))
    operator, entries = kept.operator, None
    with np.errstate(over="ignore"):
        values, rows = yield from method.subtree.invert(block, covariances)
        trace = yield from dot(block, values, operator.form.diagonal)
        if operator.exponent:
            values = np.ldexp(values, -operator.exponent)
            rows = rows and rows.with_values(np.ldexp(rows.data, -operator.exponent))
    if covariances:
        entries = rows, (yield from method.subtree.with_ghosts(block, operator.ids))
    roundings = yield from _given_trace(block, method, trace)
    log_det = yield from _log_det(block, None)
    return _Inversion((yield from kept.for_driver(block, values)), entries, log_det, roundings)


def _substitute(block: Block, b: Vector) -> Step[Vector]:
    kept, method = resident(block), (yield from _definite(block))
    b = yield from kept.from_driver(block, b)
    x = np.empty(b.shape)
    for first in range(0, b.shape[1], method.width):
        poll()
        panel = slice(first, first + method.width)
        x[:, panel] = yield from method.subtree.solve(block, b[:, panel])
    if kept.operator.exponent:
        x *= 2.0**-kept.operator.exponent
    return (yield from kept.for_driver(block, x))


def _sample(block: Block, payload: tuple[int, int]) -> Step[Vector]:
    kept, method = resident(block), (yield from _definite(block))
    count, seed = payload
    draws = np.empty((count, kept.operator.form.size))
    yield from method.subtree.sample(block, np.random.Generator(np.random.SFC64([seed, block.index])), draws)
    if kept.operator.exponent:
        draws *= 2.0 ** (-kept.operator.exponent / 2)
    return (yield from kept.for_driver(block, draws.T))
