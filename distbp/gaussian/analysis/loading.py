"""Diagonal loading: the baseline for plain min-sum on a matrix that is not walk-summable."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from distbp.errors import InputError, NotConvergedError
from distbp.gaussian.accuracy import ERROR_PER_RTOL, relative_error
from distbp.gaussian.api import Solver
from distbp.gaussian.matrix.blocks import ALONE, alone
from distbp.gaussian.matrix.checks import check_matrix, check_vectors
from distbp.gaussian.matrix.equilibration import Form, Operator
from distbp.gaussian.matrix.rows import Vector
from distbp.gaussian.matrix.spectrum import walk_radius
from distbp.gaussian.options import SolveOptions
from distbp.gaussian.result import SolveResult
from distbp.gaussian.system import System
from distbp.options import check_number
from distbp.results import Reason
from distbp.runtime.run import Run

_LOADED_RADIUS = 0.9
_INNER_RTOL = 1e-2


def diagonal_loading(
    A: Any, b: Any, *, loading: float | None = None, rtol: float = 1e-8, maxiter: int = 100_000
) -> SolveResult:
    """Solve A x = b by plain min-sum on a matrix with more diagonal, inside a loop that makes up for it.

    Each outer step solves ``(A + loading D) d = b - A x`` to two digits and adds d to x. It runs in this
    process, as a baseline for reweighting, which needs no outer loop.

    Parameters
    ----------
    A, b
        As for `distbp.solve`, with one right-hand side.
    loading : float, optional
        By default, what brings the spectral radius of ``|R|`` down to 0.9.
    rtol : float
        The tolerance of the usual stopping rule.
    maxiter : int
        The most sweeps over all outer steps.

    Returns
    -------
    SolveResult
        `iterations` counts sweeps, and `history` has an entry for each outer step.

    Examples
    --------
    >>> import numpy as np
    >>> diagonal_loading(0.4 * np.eye(3) + 0.6, [2.2, 2.2, 2.2]).x.round(6)
    array([1., 1., 1.])
    """
    check_number("loading", loading, 0)
    matrix = check_matrix(A)
    b = check_vectors(b, matrix.size, "b")
    if b.ndim != 1:
        raise InputError(f"b must be one vector, but has shape {b.shape}")
    if loading is None:
        loading = max(0.0, alone(walk_radius(ALONE, matrix.local, steps=60)) / _LOADED_RADIUS - 1)
    with Run(SolveOptions(rtol=rtol, maxiter=maxiter)) as run:
        operator = alone(Operator.of(ALONE, matrix, slice(0, matrix.size), Form.SEMIDEFINITE))
        system = alone(System.of(ALONE, operator, b[:, None], rtol, 0.0))
        x, reason = _iterate(system, loading, run)
        last = run.history[-1]
        x = alone(system.to_caller(x))[:, 0]
        figures = {"iterations": last.iteration, "residual": last.residual, "c": 1.0, "damping": 0.0}
        result = run.result(SolveResult, reason, method="diagonal loading", x=x, **figures)
    if result.converged:
        return result
    raise NotConvergedError(
        f"diagonal loading has a relative residual of {last.residual:.2g} after {last.iteration:,} sweeps. "
        "Raise maxiter, or use distbp.solve",
        result,
    )


def _iterate(system: System, loading: float, run: Run) -> tuple[Vector, Reason]:
    x, sweeps, rule, column = np.zeros(system.b.shape), 0, system.rules[0], slice(None)
    if rule is None:
        run.report(0, 0.0, Reason.CONVERGED)
        return x, Reason.CONVERGED
    A, allowed = system.operator.symmetric.own.to_scipy(), ERROR_PER_RTOL * rule.rtol

    def is_accurate() -> bool:
        b, start = alone(system.for_method(x, column))
        assert start is not None
        step = relative_error(ALONE, system.operator, b[:, 0], start[:, 0], allowed, 1000 + sweeps)
        return alone(step) <= allowed

    loaded = A + sp.diags_array(loading * A.diagonal())
    with Solver(loaded, method="min-sum", c=1, rtol=_INNER_RTOL, workers=0) as inner:
        while True:
            (sums,) = alone(system.measure(x, column))
            reason = run.spent(sweeps) if np.isfinite(sums).all() else Reason.DIVERGED
            if rule.met(sums) and (rule.backward_stable(sums) or is_accurate()):
                reason = Reason.CONVERGED
            run.report(sweeps, rule.residual(sums), reason)
            if reason:
                return x, reason
            step = inner.solve(system.b - A @ x)
            x = x + step.x
            sweeps += max(step.iterations, 1)
