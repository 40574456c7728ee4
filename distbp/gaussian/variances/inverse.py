"""Solves with a precision matrix that serve a call, but stay out of its history and its checkpoint."""

from contextlib import closing

from distbp.errors import NotConvergedError
from distbp.gaussian.driver import Driver
from distbp.gaussian.errors import InconsistentError, SingularError
from distbp.gaussian.matrix.rows import Vector
from distbp.gaussian.matrix.sources import InMemory, Source
from distbp.gaussian.options import MatrixOptions, SolveOptions
from distbp.gaussian.refinement import Outcome
from distbp.results import Reason
from distbp.runtime.deadline import LimitReached
from distbp.runtime.run import Run

LEAST_ROUNDINGS = 10
"""A least eigenvalue within this many roundings of the entries leaves no variance a correct digit."""


def fast_driver(source: Source, options: MatrixOptions, columns: int = 1) -> closing[Driver]:
    """Return a driver under `auto` for a call whose own method is slow, in this process if it can be."""
    if isinstance(source, InMemory):
        return closing(Driver(source, SolveOptions(workers=0, **options.of_nodes), columns))
    placed = SolveOptions(
        workers=options.workers, cluster=options.cluster, blocks=options.blocks, **options.of_nodes
    )
    return closing(Driver(source, placed, columns))


class Inverse:
    """Applies the inverse of a driver's matrix, on the clock and the signals of a call's `run`."""

    def __init__(self, driver: Driver, run: Run) -> None:
        self._driver = driver
        self._run = run

    def __call__(self, b: Vector, rtol: float) -> Vector:
        """Return A^-1 b for a vector or for columns, to `rtol` or to the limit of float64."""
        return self._solve(b.reshape(len(b), -1), rtol).x.reshape(b.shape)

    def require_definite(self, roundings: float = LEAST_ROUNDINGS) -> None:
        """Raise `SingularError` if a solve for a random vector finds a direction of next to no energy."""
        self._solve(None, 1e-6, roundings)

    def _solve(self, b: Vector | None, rtol: float, roundings: float = 0.0) -> Outcome:
        call = self._run.options
        options = SolveOptions(rtol=rtol, cluster=call.cluster, memory_limit=call.memory_limit)
        try:
            with self._run.nested(options) as quiet:
                outcome = self._driver.solve(b, None, quiet, gather=b is not None, probe=b is None)
        except InconsistentError:
            raise SingularError from None
        # Such a direction is evidence however the solve ended, and is just what makes one stall.
        if outcome.curvature < roundings:
            raise SingularError
        if outcome.reason not in (Reason.CONVERGED, Reason.FLOAT64_LIMIT):
            raise (LimitReached if self._run.spent() else NotConvergedError)(
                f"a solve that checks or conditions the field did not finish ({outcome.reason}); allow more "
                "time, or use method='exact'"
            )
        return outcome
