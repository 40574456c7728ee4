"""Condition a Gaussian field on noisy linear observations."""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from distbp.errors import InputError, Interrupted, NotConvergedError
from distbp.gaussian.matrix.rows import Vector
from distbp.gaussian.matrix.sources import whole_of
from distbp.gaussian.options import SolveOptions
from distbp.gaussian.result import SolveResult
from distbp.gaussian.variances.constraints import checked_constraints
from distbp.gaussian.variances.field import Field, with_field
from distbp.gaussian.variances.model import KEPT_OPTIONS, FieldModel, Integral
from distbp.gaussian.variances.observations import Observations, observed_rows, per_row
from distbp.gaussian.variances.options import VarianceOptions, Variances
from distbp.results import Reason, RunResult
from distbp.runtime.run import Run

_OF_VARIANCES = ("covariances", "samples", "accuracy")
# With variances, these still go to the solve for the mean alone.
_OF_MEAN = (
    "method",
    "rtol",
    "atol",
    "c",
    "sweep",
    "damping",
    "schedule",
    "max_staleness",
    "maxiter",
    "checkpoint",
)


@dataclass(frozen=True, repr=False, eq=False)
class Posterior(RunResult):
    """A Gaussian field given its observations.

    Attributes
    ----------
    mean : numpy.ndarray
    converged : bool
        Whether the mean, and the variances if any, reached the accuracy asked for.
    solution : distbp.SolveResult
        The account of the solve, whose `x` is the change from the prior mean.
    variances : distbp.Variances or None
        On request. Its `samples` have mean zero; `samples` here has the mean added.
    """

    mean: Vector
    solution: SolveResult
    variances: Variances | None = None
    _model: FieldModel = field(kw_only=True, repr=False)
    _integral: Integral | None = field(kw_only=True, repr=False)

    @cached_property
    def precision(self) -> sp.csr_array:
        """The posterior precision, formed on first use. It can be a prior, under the same constraints."""
        return self._model.precision()

    @cached_property
    def log_likelihood(self) -> float:
        """The log of the observations' density, log p(y), computed exactly on first use.

        The prior is conditioned on the constraints. Along any directions in which it is then still flat, its
        density counts as 1 per unit of length. For flat fixed effects that gives the restricted likelihood.
        """
        return self._model.log_likelihood(self._integral)

    def predict(self, rows: Any) -> tuple[Vector, Vector]:
        """Return the posterior mean and the exact standard deviation of H x, without any noise.

        `rows` is any matrix H with a column for each node, or a list of nodes. A call costs about as much as
        exact variances do, so give it all rows at once.
        """
        H = observed_rows(rows, len(self.mean), "rows")
        return H @ self.mean, np.sqrt(self._model.variances_of(H))

    @property
    def std(self) -> Vector | None:
        """The standard deviation at each node, if variances were requested."""
        return None if self.variances is None else np.sqrt(self.variances.values)

    @property
    def samples(self) -> Vector | None:
        """Draws from the posterior, one in each row, if they were requested."""
        draws = None if self.variances is None else self.variances.samples
        return None if draws is None else self.mean + draws


def posterior(
    precision: Any,
    observed: Any,
    values: Any,
    *,
    noise_std: Any,
    mean: Any = 0.0,
    constraints: Any = None,
    variances: bool | str = False,
    **options: Any,
) -> Posterior:
    """Return the posterior of x ~ N(mean, precision^-1), given values = H x + independent Gaussian noise.

    Parameters
    ----------
    precision : sparse matrix or array
        The prior precision. It may be singular, as a graph Laplacian is, if the observations and the
        constraints make up for it. A source of rows is read whole.
    observed : sequence of int, or matrix
        The node of each observation, which may repeat; or H, with one row for each observation.
    values : array_like
        What was observed.
    noise_std : float or array_like
        The standard deviation of the noise: one for all observations, or one each. Zero makes one exact.
    mean : float or array_like
        The prior mean.
    constraints : matrix, or a tuple (matrix, values)
        C for the condition C x = 0, or (C, e) for C x = e.
    variances : bool or str
        Whether to compute variances, or the name of a method of `distbp.variances`.
    **options
        Those of `distbp.solve`; with `variances`, also `covariances`, `samples` and `accuracy`.

    Returns
    -------
    Posterior
        With `mean`, `predict` and `log_likelihood`, and on request `std` and `variances`. By default the mean
        is within a hundredth of a standard deviation at every node.

    Raises
    ------
    InputError
        If the posterior is improper, or very precise or dense observations are too many to condition on.

    Examples
    --------
    >>> chain = [[1, -1, 0], [-1, 2, -1], [0, -1, 1]]
    >>> p = posterior(chain, [0, 2], [1.0, 3.0], noise_std=1e-3, variances=True)
    >>> p.mean.round(3), p.std.round(3)
    (array([1., 2., 3.]), array([0.001, 0.707, 0.001]))
    """
    for_mean, for_variances = _sort_options(options, variances)
    with Run(for_mean) as run:
        # The prior is copied, because the result keeps it.
        prior = whole_of(precision, run, zeros=True, copy=True)
        H = observed_rows(observed, prior.size, "observed")
        weights = _precisions(per_row(noise_std, H.shape[0], "noise_std", "observations"))
        centre = per_row(mean, prior.size, "mean", "nodes").copy()
        observations = Observations(
            H, weights, per_row(values, H.shape[0], "values", "observations", False).copy()
        )
        kept = {name: options.get(name) for name in KEPT_OPTIONS}
        model = FieldModel(prior, centre, checked_constraints(constraints, prior.size), observations, kept)
        problem = model.problem(run)
        conclude = partial(_posterior, model, problem.constraints.start)
        try:
            return conclude(*with_field(problem, for_mean, run, partial(_condition, for_variances)))
        except (NotConvergedError, Interrupted) as error:
            if isinstance(error.result, SolveResult):
                error.result = conclude(error.result)
            raise


def _condition(
    wanted: VarianceOptions | None, field: Field
) -> tuple[SolveResult, Variances | None, Integral | None]:
    field.prepare(wanted)
    spread = field.variances(wanted) if wanted else None
    solution = field.solution()
    return solution, spread, None if solution.reason == Reason.INTERRUPTED else Integral.of(field, solution.x)


def _posterior(
    model: FieldModel,
    start: Vector,
    solution: SolveResult,
    spread: Variances | None = None,
    integral: Integral | None = None,
) -> Posterior:
    account = {entry.name: getattr(solution, entry.name) for entry in fields(RunResult) if entry.init}
    if solution.converged and spread is not None and not spread.converged:
        account["reason"] = spread.reason
    mean, solution = start + solution.x, replace(solution, x=solution.x + (start - model.centre))
    return Posterior(mean, solution, spread, _model=model, _integral=integral, **account)


def _sort_options(options: dict[str, Any], variances: Any) -> tuple[SolveOptions, VarianceOptions | None]:
    given = {name: value for name, value in options.items() if value is not None}
    for_mean = {name: value for name, value in given.items() if name not in _OF_VARIANCES}
    solving = SolveOptions.parse(for_mean)
    if not isinstance(variances, bool | np.bool_ | str):
        raise InputError(f"variances must be True, False or the name of a method, not {variances!r}")
    if not isinstance(variances, str) and not variances:
        for name in given.keys() - for_mean.keys():
            raise InputError(f"the option {name} applies only with variances=True")
        return solving, None
    shared = {name: value for name, value in given.items() if name not in _OF_MEAN}
    return solving, VarianceOptions.parse(
        shared | {"method": variances if isinstance(variances, str) else None}
    )


def _precisions(deviations: Vector) -> Vector:
    for k in np.flatnonzero(deviations < 0)[:1]:
        raise InputError(f"noise_std must be positive or zero, but is {deviations[k]:g} for observation {k}")
    with np.errstate(divide="ignore"):
        return np.where(deviations < 1e-150, 0.0, deviations) ** -2.0
