"""A prior with its constraints and observations, kept so that a posterior can answer more when it is asked.

The likelihood is the ratio of two Gaussian integrals over the directions that the constraints leave free:
that of the prior's kernel times the observations' density, and that of the kernel alone. The second leaves
out the directions in which the prior is flat.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from distbp.errors import InputError
from distbp.gaussian.matrix.checks import Matrix
from distbp.gaussian.matrix.rows import Vector
from distbp.gaussian.options import SolveOptions
from distbp.gaussian.variances.constraints import Constraints, Problem
from distbp.gaussian.variances.exact import caveat_at
from distbp.gaussian.variances.field import Field, with_field
from distbp.gaussian.variances.observations import Observations
from distbp.gaussian.variances.prediction import predicted_variances
from distbp.runtime.run import Run

KEPT_OPTIONS = ("workers", "cluster", "blocks", "partitioner", "seed", "memory_limit", "time_limit")

# A direction that is not flat must be this many roundings from it, or weaker ones may have passed for flat.
_PLAINLY_CURVED = 1e3
_REMEDY = "use a coarser field, since the likelihood needs a factor"


class Integral(NamedTuple):
    """A Gaussian integral: its precision's log-determinant, its least energy, and its dimensions."""

    log_det: float
    energy: float
    dimensions: int

    @classmethod
    def of(cls, field: Field, mean: Vector) -> "Integral | None":
        """Return that of a field with this `mean`, if its determinant is at hand."""
        log_det, bound = field.log_det(), len(field.problem.constraints.chosen) + field.kriging.flat
        return None if log_det is None else cls(log_det, field.energy(mean), len(mean) - bound)

    def log(self) -> float:
        """Return its logarithm."""
        return (self.dimensions * math.log(2 * math.pi) - self.log_det - self.energy) / 2


@dataclass(frozen=True, eq=False)
class FieldModel:
    """x has the precision `prior` about `centre`. Later work runs under `options`."""

    prior: Matrix
    centre: Vector
    constraints: Observations
    observations: Observations
    options: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        parts = self.prior, self.centre, self.constraints, self.observations
        return FieldModel, (*parts, self.options | {"cluster": None})

    def problem(self, run: Run) -> Problem:
        """Return the posterior's."""
        return Problem.of(self.prior, self.centre, self.constraints.followed_by(self.observations), run)

    def _options(self) -> SolveOptions:
        options, cluster = self.options, self.options.get("cluster")
        if cluster is not None and cluster.closed:
            options = options | {"cluster": None, "workers": None}
        return SolveOptions.parse(options | {"method": "exact"})

    def precision(self) -> sp.csr_array:
        """Return the posterior's precision matrix, which cannot hold what is known exactly."""
        if np.isinf(self.observations.weights).any():
            raise InputError(
                "observations without noise have no finite precision; pass them on as constraints"
            )
        with Run(SolveOptions(memory_limit=self.options.get("memory_limit"))) as run:
            return self.observations.precision(self.prior, run)

    def variances_of(self, rows: sp.csr_array) -> Vector:
        """Return the posterior variance of each row's product with x."""
        options = self._options()
        with Run(options) as run:
            return with_field(self.problem(run), options, run, partial(predicted_variances, rows))

    def log_likelihood(self, joint: Integral | None) -> float:
        """Return log p(y), given the posterior's integral if that is known already."""
        options, weights = self._options(), self.observations.weights
        with Run(options) as run:
            jacobian = self._log_jacobian(run) if np.isinf(weights).any() else 0.0
            joint = joint or with_field(self.problem(run), options, run, _integral)
            prior = replace(self, observations=self._flat_nodes()).problem(run)
            with Field(prior, prior.observations, prior.observations, options, run, flat=True) as field:
                alone = _integral(field)
        noisy = weights[np.isfinite(weights)]
        noise = (np.log(noisy).sum() - len(noisy) * math.log(2 * math.pi)) / 2
        return float(joint.log() - alone.log() + noise + jacobian)

    def _flat_nodes(self) -> Observations:
        """Return exact observations of the nodes that neither the prior nor a constraint says anything of."""
        flat = self.prior.diagonal == 0
        flat[self.constraints.rows.indices] = False
        rows = sp.eye_array(len(flat), format="csr")[flat]
        return Observations(rows, np.full(flat.sum(), np.inf), self.centre[flat])

    def _log_jacobian(self, run: Run) -> float:
        """Return what turns a density across the exact observations' rows into one of their values."""
        before = Constraints(self.constraints, self.centre, run)
        exact = self.observations.part(np.isinf(self.observations.weights))
        rows = self.constraints.part(before.chosen).followed_by(exact)
        after = Constraints(rows, self.centre, run)
        if len(after.chosen) < len(rows.values):
            raise _no_density()
        return (before.log_volume - after.log_volume) / 2


def _integral(field: Field) -> Integral:
    field.factorise(_REMEDY)
    if field.kriging.flat and field.kriging.roundings < _PLAINLY_CURVED:
        raise InputError(
            "the prior is so near singular that float64 cannot tell in which directions it is flat, so the "
            "likelihood is unknown; use a coarser field"
        )
    caveat_at(field.kriging.roundings)
    integral = Integral.of(field, field.mean())
    if integral is None:
        raise _no_density()
    return integral


def _no_density() -> InputError:
    return InputError(
        "some exact or very precise observations follow from others or from the constraints, so the "
        "observations have no joint density; leave those out, or raise noise_std"
    )
