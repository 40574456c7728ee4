"""`method="exact"`: one inward and one outward pass on the cluster tree."""

import math

from distbp.gaussian.matrix import Matrix, Vector
from distbp.gaussian.method import Attempt, Goal, Method
from distbp.gaussian.methods.cholesky.factorisation import Factorisation
from distbp.gaussian.methods.cholesky.subtree import Forecast
from distbp.gaussian.options import SolveOptions
from distbp.resources import format_bytes
from distbp.results import Reason
from distbp.runtime.run import Run


class Exact(Method):
    """Multifrontal Cholesky factorisation. Solving again from an answer is a step of iterative refinement."""

    name = "exact"

    def __init__(self, matrix: Matrix, options: SolveOptions) -> None:
        super().__init__(matrix, options)
        self.factorisation = Factorisation(matrix, options)

    @classmethod
    def memory(cls, matrix: Matrix, blocks: int) -> int:
        """Return the least that any factor takes. Only `analyse` can tell the fill."""
        return 4 * matrix.nnz + 100 * matrix.size

    def analyse(self, run: Run, work_limit: float = math.inf) -> Forecast:
        """Predict work and memory, for `set_up` to reuse; stop short of `complete` beyond `work_limit`."""
        self.factorisation.analyse(run, work_limit)
        self.session = self.factorisation.session
        return self.factorisation.forecast

    def set_up(self, run: Run) -> None:
        self.analyse(run)
        if not self.factorisation.fits:
            raise self.factorisation.refusal("use method='multilevel', or allow more memory")
        self.factorisation.distribute(run)
        self.session = self.factorisation.session
        self.factorisation.eliminate(run)

    def update(self, matrix: Matrix, run: Run) -> None:
        self.matrix = matrix
        self.factorisation.eliminate(run, matrix)

    def solve(self, goal: Goal) -> Attempt:
        if goal.x0 is None:
            x = self.factorisation.solve(goal.run, goal.b)
        else:
            x = goal.x0 + self.factorisation.solve(goal.run, goal.b - self.matrix.to_scipy() @ goal.x0)
        return Attempt(x, Reason.CONVERGED, goal.done + 1, {"null_pivots": len(self.factorisation.pinned)})

    def precondition(self, r: Vector, run: Run) -> Vector:
        x, pinned = self.factorisation.solve(run, r), self.factorisation.pinned
        x[pinned] = r[pinned] / self.matrix.diagonal[pinned]
        return x

    def describe(self) -> str:
        forecast = self.factorisation.forecast
        return (
            f"cluster tree: {forecast.clusters:,} clusters of up to {forecast.widest:,} nodes\n"
            f"factor: {forecast.entries:,} numbers, {forecast.flops:.2g} operations, "
            f"{format_bytes(forecast.memory)} at the peak"
        )

    def close(self) -> None:
        self.factorisation.close()
