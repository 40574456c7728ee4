"""Exact variances and covariances by selected inversion, and exact draws.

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
from distbp.gaussian.matrix.rows import EPSILON, Vector
from distbp.gaussian.matrix.spectrum import dot
from distbp.gaussian.methods.cholesky.method import Cholesky
from distbp.gaussian.variances.inverse import LEAST_ROUNDINGS
from distbp.gaussian.variances.options import VarianceOptions, Variances
from distbp.results import Reason
from distbp.runtime.block import Block, Step
from distbp.runtime.run import Run
from partitioners._core.interruption import poll

# The relative error from rounding beyond which "exact" needs a warning.
_DOUBTFUL = 1e-4


class _Inversion(NamedTuple):
    values: Vector
    edges: tuple[Any, ...]
    log_det: float
    roundings: float
    """How far the matrix is from a singular one; infinite if it is plainly far."""


def exact(factor: Deployment, options: VarianceOptions, run: Run) -> Variances:
    """Return the variances from a direct method that has been placed."""
    parts: list[_Inversion] = factor.run(_invert, lambda _: options.covariances, run)
    values = factor.distribution.assemble([part.values for part in parts])
    if not np.isfinite(values).all():
        raise InputError("the variances lie outside the range of float64; rescale the matrix")
    note, roundings = "exact, by selected inversion", parts[0].roundings
    if roundings < LEAST_ROUNDINGS:
        raise SingularError
    if 1 / roundings > _DOUBTFUL:
        note += f", but the matrix is so near singular that rounding may cost {1 / roundings:.0e} of a value"
        warn(f"the variances are {note}")
    covariances = samples = None
    if options.covariances:
        i, j, entries = map(np.concatenate, zip(*(part.edges for part in parts), strict=True))
        nodes = np.arange(len(values))
        places = np.concatenate([i, j, nodes], dtype=np.int32), np.concatenate([j, i, nodes], dtype=np.int32)
        covariances = sp.csr_array((np.concatenate([entries, entries, values]), places))
    if options.samples:
        white = np.random.default_rng(options.seed).standard_normal((options.samples, len(values)))
        samples = np.ascontiguousarray(substitute(factor, white.T, run, sample=True).T)
    run.report(1, 0.0, Reason.EXACT)
    return run.result(
        Variances,
        Reason.EXACT,
        method="exact",
        iterations=1,
        values=values,
        exact=True,
        note=note,
        stderr=np.zeros(len(values)),
        log_det=parts[0].log_det,
        covariances=covariances,
        samples=samples,
    )


def substitute(factor: Deployment, b: Vector, run: Run, sample: bool = False) -> Vector:
    """Return A^-1 b for n x k `b`; or with `sample`, turn white columns into draws of covariance A^-1."""
    parts = factor.run(_substitute, lambda k: (b[factor.distribution.nodes(k)], sample), run)
    return factor.distribution.assemble(parts)


def _invert(block: Block, covariances: bool) -> Step[_Inversion]:
    kept = resident(block)
    operator = kept.operator
    method: Cholesky = yield from kept.ready(block)
    if method.null_row is not None:
        raise SingularError(f"elimination meets a zero pivot in row {method.null_row} (counting from 0)")
    with np.errstate(over="ignore"):
        values, edges = yield from method.subtree.invert(block, operator.ids if covariances else None)
        trace = yield from dot(block, values, operator.form.diagonal)
        if operator.exponent:
            values = np.ldexp(values, -operator.exponent)
            edges = edges and (*edges[:2], np.ldexp(edges[2], -operator.exponent))
    # The trace bounds the inverse's norm, which clears nearly every matrix without a solve.
    doubtful = _DOUBTFUL < EPSILON * trace < math.inf
    roundings = (yield from method.roundings_from_singular(block)) if doubtful else math.inf
    log_det = method.log_det + operator.profile.size * operator.exponent * math.log(2)
    return _Inversion((yield from kept.for_driver(block, values)), edges, log_det, roundings)


def _substitute(block: Block, payload: tuple[Vector, bool]) -> Step[Vector]:
    kept, sample = resident(block), payload[1]
    method: Cholesky = yield from kept.ready(block)
    b = yield from kept.from_driver(block, payload[0])
    x = np.empty(b.shape)
    for first in range(0, b.shape[1], method.width):
        poll()
        panel = slice(first, first + method.width)
        x[:, panel] = yield from method.substitute(block, b[:, panel], sample)
    if kept.operator.exponent:
        x *= 2.0 ** (-kept.operator.exponent / (2 if sample else 1))
    return (yield from kept.for_driver(block, x))
