"""Solves with a precision matrix that serve a call, but stay out of its history and its checkpoint."""

import numpy as np

from distbp.errors import NotConvergedError
from distbp.gaussian.analysis.spectrum import check_curvature
from distbp.gaussian.choice import Choice
from distbp.gaussian.matrix import Vector
from distbp.gaussian.options import SolveOptions
from distbp.gaussian.refinement import refine
from distbp.gaussian.result import FLOAT64_LIMIT
from distbp.gaussian.system import InconsistentError
from distbp.gaussian.variances.precision import LEAST_ROUNDINGS, SingularError
from distbp.results import Reason
from distbp.runtime.options import RunOptions
from distbp.runtime.run import Run


def in_process(options: RunOptions) -> SolveOptions:
    """Return the options of a fast solver in this process, for a call whose own method is a slow one."""
    return SolveOptions.parse({"memory_limit": options.memory_limit, "workers": 0})


class Inverse:
    """Applies the inverse of the matrix of a `choice`, on the clock and the signals of a call's `run`."""

    def __init__(self, choice: Choice, run: Run) -> None:
        self._choice, self._call = choice, run

    def __call__(self, b: Vector, rtol: float) -> Vector:
        """Return A^-1 b to `rtol`, or to the limit of float64."""
        quiet = Run(SolveOptions(), recoverable=False)
        quiet.control, quiet.deadline = self._call.control, self._call.deadline
        try:
            answer = refine(self._choice, b, None, quiet, rtol)
        except InconsistentError:
            raise SingularError from None
        if answer.reason not in (Reason.CONVERGED, FLOAT64_LIMIT):
            self._call.deliver(None)
            raise NotConvergedError(
                f"a solve that checks or conditions the field did not finish ({answer.reason}); allow more "
                "time and iterations, or use method='exact'"
            )
        return answer.x

    def require_definite(self, roundings: float = LEAST_ROUNDINGS) -> None:
        """Raise `SingularError` if a solve for a random vector finds a direction of next to no energy."""
        matrix = self._choice.conditioned.shifted
        b = np.random.default_rng(0).standard_normal(matrix.size) * np.sqrt(matrix.diagonal)
        if check_curvature(matrix, self(b, 1e-6)) < roundings:
            raise SingularError
