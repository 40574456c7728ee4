"""The options and the result of `distbp.variances`."""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from distbp.errors import InputError
from distbp.gaussian.matrix.rows import Vector
from distbp.gaussian.options import MatrixOptions, SolveOptions
from distbp.options import check_choice, check_flag, check_number
from distbp.results import RunResult

METHODS = ("auto", "exact", "estimate", "min-sum")

_OF_SWEEPS = ("c", "sweep", "damping", "rtol")
_INAPPLICABLE = {
    "auto": _OF_SWEEPS,
    "exact": (*_OF_SWEEPS, "accuracy", "maxiter"),
    "estimate": _OF_SWEEPS,
    "min-sum": ("accuracy",),
}


@dataclass(frozen=True, kw_only=True)
class VarianceOptions(MatrixOptions):
    """`accuracy` is the root mean square, over the nodes, of an estimate's relative standard error."""

    covariances: bool = False
    samples: int = 0
    accuracy: float = 0.02

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("method", self.method, METHODS)
        check_number("samples", self.samples, 0, whole=True)
        check_number("accuracy", self.accuracy, 1e-4, 1)
        check_flag("covariances", self.covariances)
        self.reject(*_INAPPLICABLE[self.method], because=f"to variances by method {self.method!r}")
        self.reject("checkpoint", because="to variances")
        if self.schedule == "async":
            raise InputError("variances are computed in rounds, so schedule='async' does not apply")
        if self.covariances and self.method in ("estimate", "min-sum"):
            raise InputError(f"only method 'exact' gives covariances, not {self.method!r}")
        if self.samples and self.method == "min-sum":
            raise InputError("method 'min-sum' draws no samples; use 'exact' or 'estimate'")
        if self.method != "min-sum":
            check_number("maxiter, the most samples for an estimate,", self.maxiter, 2)

    def for_solver(self) -> SolveOptions:
        """Return the options of the linear method that does the work."""
        names = self.given & {option.name for option in fields(MatrixOptions)} - {"method"}
        return SolveOptions(**{name: getattr(self, name) for name in names})


class Kriged(NamedTuple):
    """Kriging will take away `directions`, which are orthonormal under A, and `change` the variances."""

    directions: Vector
    change: Vector


@dataclass(frozen=True, repr=False, eq=False)
class Variances(RunResult):
    """The marginal variances of the Gaussian field with precision matrix A.

    Attributes
    ----------
    values : numpy.ndarray
        The diagonal of the inverse of A, or an estimate of it.
    exact : bool
        Whether `values` is exact but for rounding.
    method : str
        ``"exact"``, ``"estimate"`` or ``"min-sum"``.
    note : str
        What the values are, in words.
    stderr : numpy.ndarray or None
        The standard error of each value: zero if `exact`, and None for min-sum, whose error is unknown.
    converged : bool
        False if an estimate was stopped short of the requested accuracy.
    iterations : int
        The samples behind an estimate, or the sweeps of min-sum.
    log_det : float or None
        The natural logarithm of the determinant of A, if `exact`. Under constraints, that of A in an
        orthonormal basis of the directions that they leave free.
    covariances : scipy.sparse.csr_array or None
        On request, the inverse of A at the stored entries of A.
    samples : numpy.ndarray or None
        On request, independent draws from the field with mean zero, one in each row. Under constraints
        C x = e they have the mean that those imply.
    """

    values: Vector
    exact: bool
    note: str
    stderr: Vector | None = None
    log_det: float | None = None
    covariances: sp.csr_array | None = None
    samples: Vector | None = None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Vector:
        return np.array(self.values, dtype, copy=copy)
