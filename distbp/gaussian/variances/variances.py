"""Marginal variances of a Gaussian field: exact where that is affordable, and estimated elsewhere."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from distbp.gaussian.matrix.sources import source_of, whole_of
from distbp.gaussian.variances.choice import factor_for, marginalise
from distbp.gaussian.variances.options import VarianceOptions, Variances
from distbp.runtime.run import Run


def variances(A: Any, *, constraints: Any = None, **options: Any) -> Variances:
    """Return the marginal variances of the Gaussian field with precision matrix `A`.

    Parameters
    ----------
    A : sparse matrix or array
        Symmetric and positive definite. It may be a source of rows, as for `distbp.solve`.
    constraints : matrix, or a tuple (matrix, values)
        C for the condition C x = 0, or (C, e) for C x = e. `A` may then be singular, if the constraints
        make up for it. A source of rows is read whole.
    method : {"auto", "exact", "estimate", "min-sum"}
        ``"auto"`` is exact unless that would not fit in memory or take many minutes. Then it estimates,
        without bias and with standard errors. ``"min-sum"`` gives the beliefs of message passing, which on
        a graph with loops are not the true variances.
    covariances : bool
        Also return the covariance at each stored entry of `A`. This needs the exact method.
    samples : int
        Also return this many draws from the field. They depend on `seed`, the method and the blocks.
    accuracy : float
        An estimate runs until the root mean square of its relative standard errors is this small.
        The default is 0.02.
    **options
        `workers`, `cluster`, `blocks`, `partitioner`, `time_limit`, `memory_limit`, `seed`, `callback` and
        `progress`, as in `distbp.solve`. `maxiter` limits an estimate's samples. Min-sum also takes `c`,
        `sweep`, `damping` and `rtol`.

    Returns
    -------
    Variances
        With `values`, `exact`, `stderr`, `log_det`, `covariances` and `samples`.

    Raises
    ------
    InputError
        If `A` is singular or indefinite, or the chosen method does not fit in memory.
    NotConvergedError
        If the time runs out before there is an answer, or an iterative method fails.

    Examples
    --------
    >>> v = variances([[2.0, -1.0], [-1.0, 2.0]], covariances=True)
    >>> v.values.round(4), v.exact, round(v.log_det, 4)
    (array([0.6667, 0.6667]), True, 1.0986)
    >>> float(v.covariances[0, 1].round(4))
    0.3333
    """
    parsed = VarianceOptions.for_matrix(A, options)
    with Run(parsed) as run, ExitStack() as exits:
        if constraints is not None:
            return _constrained(A, constraints, parsed, run)
        source = source_of(A, run, zeros=parsed.covariances)
        return marginalise(source, factor_for(source, parsed, run, exits), parsed, run)


def _constrained(A: Any, constraints: Any, options: VarianceOptions, run: Run) -> Variances:
    from distbp.gaussian.variances.constraints import Problem, checked_constraints
    from distbp.gaussian.variances.field import Field

    matrix = whole_of(A, run, zeros=options.covariances)
    given = checked_constraints(constraints, matrix.size)
    problem = Problem.of(matrix, np.zeros(matrix.size), given, run)
    with Field(problem, problem.observations, problem.observations, options.for_solver(), run) as field:
        field.prepare(options)
        spread = field.variances(options)
        if spread.samples is not None and given.values.any():
            spread = replace(spread, samples=spread.samples + (problem.constraints.start + field.mean()))
        return spread
