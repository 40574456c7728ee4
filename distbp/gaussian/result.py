"""What a linear solve returns."""

from dataclasses import dataclass

from distbp.errors import NotConvergedError
from distbp.gaussian.driver import Driver
from distbp.gaussian.errors import warn
from distbp.gaussian.matrix.rows import Vector
from distbp.gaussian.method_table import first_taking
from distbp.gaussian.refinement import Outcome
from distbp.results import Reason, RunResult
from distbp.runtime.run import Run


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
    reason : Reason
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


def concluded(outcome: Outcome, driver: Driver, run: Run) -> SolveResult:
    """Return the result, with a warning if only rounding keeps it from converging; or raise with it."""
    method = outcome.settings.get("method", driver.active.name)
    result = run.result(
        SolveResult,
        outcome.reason,
        method=method,
        iterations=outcome.iterations,
        x=outcome.x,
        residual=outcome.residual,
        c=outcome.settings.get("c"),
        damping=outcome.settings.get("damping"),
        switched_from=driver.switched_from if method == driver.active.name else driver.active.name,
    )
    if outcome.reason in (Reason.CONVERGED, Reason.INTERRUPTED):
        return result
    rtol = run.options.rtol
    reached = f"a relative residual of {outcome.residual:.2g}"
    if outcome.error > 2 * outcome.residual:
        reached += f" ({outcome.error:.2g} when each row is divided by its diagonal entry)"
    if outcome.reason == Reason.FLOAT64_LIMIT:
        warn(
            f"x is {outcome.reason}, with {reached}, which is short of rtol={rtol:g}: "
            "it solves a system that differs from this one only by rounding"
        )
        return result
    ending = {
        Reason.DIVERGED: "diverged",
        Reason.STALLED: "gets no further" if driver.active.direct else "is converging too slowly to finish",
        Reason.MAXITER: "reached maxiter",
        Reason.TIME_LIMIT: "reached the time limit",
    }[outcome.reason]
    verdict = f"against rtol={rtol:g}"
    if outcome.error <= rtol:
        verdict = f"which meets rtol={rtol:g}, but the error of x may still be large"
    remedy = outcome.settings.get("remedy") or _remedy(outcome.reason, driver)
    raise NotConvergedError(
        f"{result.method} {ending}: after {result.iterations:,} iteration{'s' * (result.iterations != 1)} "
        f"the best iterate has {reached}, {verdict}. {remedy}",
        result,
    )


def _remedy(reason: Reason, driver: Driver) -> str:
    slow = not driver.active.kind.scalable
    faster = "use method='auto' with no c, sweep or damping, which is far faster"
    if reason in (Reason.MAXITER, Reason.TIME_LIMIT):
        return reason.remedy + f", or {faster}" * slow
    if slow:
        return f"Give maxiter to run on regardless, or {faster} on such systems"
    if driver.active.direct:
        return "The matrix is nearly singular; fix the values of unknowns that it barely holds, or raise rtol"
    if driver.options.method == "auto" and first_taking(driver.options.demands, direct=True):
        return "Elimination would not fit in memory: allow more, raise rtol, or give maxiter to run on"
    return "Use method='exact', or give maxiter to run on regardless"
