"""Diagonal loading: the baseline for plain min-sum on a matrix that is not walk-summable."""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from distbp.errors import InputError, NotConvergedError
from distbp.gaussian.accuracy import ERROR_PER_RTOL, relative_error
from distbp.gaussian.analysis.spectrum import absolute, correlations, ritz_values
from distbp.gaussian.conditioning import Conditioned
from distbp.gaussian.result import SolveResult
from distbp.gaussian.solver import Solver
from distbp.gaussian.system import System
from distbp.gaussian.validation import check_matrix, check_vectors
from distbp.options import check_number
from distbp.results import Progress, Reason
from distbp.runtime.deadline import Deadline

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
    check_number("rtol", rtol, 0)
    check_number("maxiter", maxiter, 0, whole=True)
    matrix, clock = check_matrix(A), Deadline()
    b = check_vectors(b, matrix.size, "b")
    if b.ndim != 1:
        raise InputError(f"b must be one vector, but has shape {b.shape}")
    result = SolveResult(np.zeros(len(b)), True, str(Reason.CONVERGED), 0.0, 0, "diagonal loading", 1.0, 0.0)
    if not b.any():
        return result
    if loading is None:
        radius = ritz_values(absolute(correlations(matrix)), np.ones(matrix.size), steps=60).greatest
        loading = max(0.0, radius / _LOADED_RADIUS - 1)
    system = System(Conditioned(matrix), b, rtol, 0.0)
    shifted, x, sweeps, history = system.conditioned.shifted, np.zeros(len(b)), 0, []
    A, loaded = shifted.to_scipy(), shifted.to_scipy() + sp.diags_array(loading * shifted.diagonal)
    allowed = ERROR_PER_RTOL * rtol
    with Solver(loaded, method="min-sum", c=1, rtol=_INNER_RTOL, workers=0) as inner:
        while True:
            sums = system.measure(x)
            history.append(Progress(sweeps, system.rule.residual(sums), clock.elapsed))
            converged = system.rule.met(sums) and (
                system.rule.backward_stable(sums)
                or relative_error(shifted, system.b, x, allowed, 1000 + sweeps) <= allowed
            )
            if converged or sweeps >= maxiter or not np.isfinite(sums).all():
                break
            step = inner.solve(system.b - A @ x)
            x, sweeps = x + step.x, sweeps + max(step.iterations, 1)
    figures: dict[str, Any] = {
        "residual": history[-1].residual,
        "iterations": sweeps,
        "seconds": clock.elapsed,
    }
    result = replace(result, x=system.to_caller(x), history=tuple(history), **figures)
    if converged:
        return result
    raise NotConvergedError(
        f"diagonal loading has a relative residual of {result.residual:.2g} after {sweeps:,} sweeps. "
        "Raise maxiter, or use distbp.solve",
        replace(
            result, converged=False, reason=str(Reason.MAXITER if sweeps >= maxiter else Reason.DIVERGED)
        ),
    )
