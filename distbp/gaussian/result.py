"""What a linear solve returns."""

import warnings
from dataclasses import dataclass

from distbp.errors import NotConvergedError
from distbp.gaussian.matrix import Vector
from distbp.gaussian.options import SolveOptions
from distbp.results import Reason, RunResult

FLOAT64_LIMIT = "as accurate as float64 allows"


@dataclass(frozen=True, repr=False, eq=False)
class SolveResult(RunResult):
    """The solution of A x = b, with the account of its run.

    With several right-hand sides, the scalar fields describe the worst column.

    Attributes
    ----------
    x : numpy.ndarray
        The solution, in the shape of b.
    converged : bool
        Whether the true residual of this very `x` meets the stopping rule, and its estimated error is small.
    reason : str
        "converged", "as accurate as float64 allows", "diverged", "stalled", "maxiter", "time limit" or
        "interrupted".
    residual : float
        ``|b - A x| / |b|`` in the 2-norm.
    iterations : int
        Sweeps, cycles or exact solves.
    method : str
        The method that finished the solve.
    c, damping : float or None
        The settings that it ended with, where it has them.
    switched_from : str or None
        The method that ``method="auto"`` gave up on, if any.
    history : tuple
        One entry for each check, with its ``iteration``, ``residual`` and ``seconds``.
    """

    x: Vector
    residual: float
    c: float | None = None
    damping: float | None = None
    switched_from: str | None = None


def concluded(result: SolveResult, error: float, options: SolveOptions, remedy: str | None) -> SolveResult:
    """Return `result`, with a warning if only rounding keeps it from converging; or raise with it."""
    if result.reason not in (Reason.CONVERGED, Reason.INTERRUPTED):
        message = failure_message(result, error, options, remedy)
        if result.reason != FLOAT64_LIMIT:
            raise NotConvergedError(message, result)
        warnings.warn(message, RuntimeWarning, stacklevel=4)
    return result


def failure_message(result: SolveResult, error: float, options: SolveOptions, remedy: str | None) -> str:
    """Say why `result` misses the stopping rule, and what to do. `error` is the rule's larger residual."""
    reached = f"a relative residual of {result.residual:.2g}"
    if error > 2 * result.residual:
        reached += f" ({error:.2g} when each row is divided by its diagonal entry)"
    if result.reason == FLOAT64_LIMIT:
        return (
            f"x is {FLOAT64_LIMIT}, with {reached}, which is short of rtol={options.rtol:g}: "
            "it solves a system that differs from this one only by rounding"
        )
    ending = {
        Reason.DIVERGED: "diverged",
        Reason.STALLED: "gets no further"
        if result.method == "exact"
        else "is converging too slowly to finish",
        Reason.MAXITER: "reached maxiter",
        Reason.TIME_LIMIT: "reached the time limit",
    }[Reason(result.reason)]
    status = f"against rtol={options.rtol:g}"
    if error <= options.rtol:
        status = f"which meets rtol={options.rtol:g}, but the error of x may still be large"
    return (
        f"{result.method} {ending}: after {result.iterations:,} iteration{'s' * (result.iterations != 1)} "
        f"the best iterate has {reached}, {status}. {remedy or _remedy(result, options)}"
    )


def _remedy(result: SolveResult, options: SolveOptions) -> str:
    sweeps = result.method not in ("multilevel", "exact")
    faster = "use method='auto' with schedule='sync' and no c, sweep or damping, which is far faster"
    if result.reason in (Reason.MAXITER, Reason.TIME_LIMIT):
        budget = "maxiter" if result.reason == Reason.MAXITER else "time_limit"
        return f"Raise {budget} or rtol" + f", or {faster}" * sweeps
    if sweeps:
        return f"Give maxiter to run on regardless, or {faster} on such systems"
    if result.method == "exact":
        return "The matrix is nearly singular; add a small multiple of its diagonal, or raise rtol"
    if options.method == "auto" and options.c is None:
        return "Elimination would not fit in memory: allow more, raise rtol, or give maxiter to run on"
    return "Use method='exact', or give maxiter to run on regardless"
