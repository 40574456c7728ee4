"""Condition a Gaussian field on noisy linear observations."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from distbp.errors import InputError, Interrupted, NotConvergedError
from distbp.gaussian.matrix.checks import Matrix, check_vectors, real_array
from distbp.gaussian.matrix.rows import Vector
from distbp.gaussian.matrix.sources import whole_of
from distbp.gaussian.options import SolveOptions
from distbp.gaussian.result import SolveResult
from distbp.gaussian.variances.field import condition
from distbp.gaussian.variances.observations import Observations
from distbp.gaussian.variances.options import VarianceOptions, Variances
from distbp.results import RunResult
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
    _assemble: Callable[[], sp.csr_array] = field(kw_only=True, repr=False)

    @cached_property
    def precision(self) -> sp.csr_array:
        """The posterior precision, which can be the prior of a further call. It is formed on first use."""
        return self._assemble()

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
    variances: bool | str = False,
    **options: Any,
) -> Posterior:
    """Return the posterior of x ~ N(mean, precision^-1), given values = H x + independent Gaussian noise.

    Parameters
    ----------
    precision : sparse matrix or array
        The prior precision. It may be singular, as a graph Laplacian is, if the observations make up for it.
        A source of rows is read whole.
    observed : sequence of int, or matrix
        The node of each observation, which may repeat; or H, with one row for each observation.
    values : array_like
        What was observed.
    noise_std : float or array_like
        The standard deviation of the noise: one for all observations, or one each.
    mean : float or array_like
        The prior mean.
    variances : bool or str
        Whether to compute variances, or the name of a method of `distbp.variances`.
    **options
        Those of `distbp.solve`; with `variances`, also `covariances`, `samples` and `accuracy`.

    Returns
    -------
    Posterior
        With `mean`, and on request `std` and `variances`. By default the mean is within a hundredth of a
        standard deviation at every node.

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
        H = _observation_matrix(observed, prior.size)
        weights = _precisions(_per_row(noise_std, H.shape[0], "noise_std", "observations"))
        centre = _per_row(mean, prior.size, "mean", "nodes")
        # Solving for the change from the prior mean keeps a large common offset out of the tolerance.
        misfit = _per_row(values, H.shape[0], "values", "observations", False) - H @ centre
        observations = Observations(H, weights, misfit)
        assemble = partial(_precision, prior, observations, for_mean.memory_limit)
        try:
            return _posterior(centre, assemble, *condition(prior, observations, for_mean, for_variances, run))
        except (NotConvergedError, Interrupted) as error:
            if isinstance(error.result, SolveResult):
                error.result = _posterior(centre, assemble, error.result, None)
            raise


def _posterior(
    centre: Vector, assemble: Callable[[], sp.csr_array], solution: SolveResult, spread: Variances | None
) -> Posterior:
    account = {entry.name: getattr(solution, entry.name) for entry in fields(RunResult) if entry.init}
    if solution.converged and spread is not None and not spread.converged:
        account["reason"] = spread.reason
    return Posterior(centre + solution.x, solution, spread, _assemble=assemble, **account)


def _precision(prior: Matrix, observations: Observations, memory_limit: float | None) -> sp.csr_array:
    with Run(SolveOptions(memory_limit=memory_limit)) as run:
        return observations.precision(prior, run)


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


def _observation_matrix(observed: Any, size: int) -> sp.csr_array:
    array = real_array(observed, "observed")
    if array.ndim == 2:
        if array.shape[1] != size:
            raise InputError(
                f"as a matrix, observed must be real with a column for each of the {size} nodes, but is "
                f"{array.shape[0]} x {array.shape[1]} of {array.dtype}. "
                "np.ravel_multi_index turns positions on a grid into node numbers"
            )
        H = sp.csr_array(array, dtype=np.float64, copy=True)
        H.sum_duplicates()
        H.eliminate_zeros()
        if not np.isfinite(H.data).all():
            entries = H.tocoo()
            k = int(np.argmin(np.isfinite(entries.data)))
            raise InputError(
                f"observed is not finite: H[{entries.row[k]}, {entries.col[k]}] = {entries.data[k]}"
            )
        return H
    if sp.issparse(array) or array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        advice = "; np.flatnonzero turns a mask into node numbers" if array.dtype == bool else ""
        raise InputError(
            f"observed must be a list of whole node numbers or a matrix, not {array.dtype}{advice}"
        )
    outside = np.flatnonzero((array < 0) | (array >= size))
    if outside.size:
        raise InputError(f"observed[{outside[0]}] = {array[outside[0]]}, but nodes run from 0 to {size - 1}")
    count = len(array)
    return sp.csr_array(
        (np.ones(count), array.astype(np.int32), np.arange(count + 1, dtype=np.int32)), (count, size)
    )


def _per_row(values: Any, count: int, name: str, things: str, or_one: bool = True) -> Vector:
    shape = real_array(values, name).shape
    if shape == () and (or_one or count == 1):
        return np.full(count, check_vectors([values], 1, name)[0])
    if shape != (count,):
        raise InputError(
            f"{name} must have one entry for each of the {count} {things}, but has shape {shape}"
        )
    return check_vectors(values, count, name)


def _precisions(deviations: Vector) -> Vector:
    bad = np.flatnonzero(deviations < 1e-150)
    if bad.size:
        raise InputError(
            f"noise_std must be positive, but is {deviations[bad[0]]:g} for observation {bad[0]}; "
            "give an exact observation a small one"
        )
    return deviations**-2.0
