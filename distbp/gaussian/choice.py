"""Which method runs, and when ``method="auto"`` gives one up for another.

The multilevel method costs a little for each iteration, and elimination a lot once. So `auto` iterates until
the measured rate forecasts more work than an elimination would take. Costs are modelled, never timed, so that
the choice repeats exactly.
"""

import logging
import math
from importlib import import_module
from typing import TYPE_CHECKING, cast

import numpy as np

from distbp.errors import InputError
from distbp.gaussian.conditioning import Conditioned
from distbp.gaussian.matrix import Matrix
from distbp.gaussian.method import Method
from distbp.gaussian.options import SolveOptions
from distbp.runtime.run import Run

if TYPE_CHECKING:
    from distbp.gaussian.methods.cholesky.method import Exact

logger = logging.getLogger(__name__)

# Each is imported on first use, so that a run loads only the kernels that it needs.
_CLASSES = {
    "min-sum": ("sweeps", "MinSum"),
    "jacobi": ("sweeps", "Jacobi"),
    "gauss-seidel": ("sweeps", "GaussSeidel"),
    "multilevel": ("multilevel", "Multilevel"),
    "exact": ("exact", "Exact"),
}

# Elimination does this many operations in the time of one multilevel iteration: per matrix entry, and anyway.
_FLOPS_PER_ENTRY = 90
_FLOPS_PER_ITERATION = 3e6
# In iterations: the forecast that first calls for an analysis, and the most that is ever waited out.
_FIRST_PATIENCE = 100
_LAST_PATIENCE = 20_000
# The iterations that a factor saves on each right-hand side.
_SAVED_PER_COLUMN = 15
_SMALL = 4_000
_MODERATE = 60_000


def method_class(name: str) -> type[Method]:
    """Return the class of the method `name`."""
    package, title = _CLASSES[name]
    return getattr(import_module(f"distbp.gaussian.{package}.method"), title)


class Choice:
    """The method in use, and the one that stands by. `patience` is finite while one does."""

    def __init__(self, conditioned: Conditioned, options: SolveOptions, columns: int = 1) -> None:
        size = conditioned.original.size
        if options.grid is not None and math.prod(options.grid) != size:
            raise InputError(
                f"the grid has {math.prod(options.grid):,} points, but the matrix has {size:,} rows"
            )
        self.conditioned, self.options = conditioned, options
        self.method = self._make(_first_method(conditioned, options, columns))
        self._worthwhile = max(2 * _FIRST_PATIENCE, _SAVED_PER_COLUMN * columns)
        self.switched_from: str | None = None
        self.patience = math.inf
        self.lent: Method | None = None  # serves as a preconditioner, so it outlives a switch
        self._exact: Exact | None = None
        self._decided = options.method != "auto" or options.c is not None or self.method.name == "min-sum"
        self._built = self._current = False

    def decide(self, run: Run) -> Method:
        """Return the method to start with, after analysing an elimination if that looks promising."""
        if not self._decided:
            self.patience = _FIRST_PATIENCE
            if self.method.name == "exact":
                self._exact = cast("Exact", self.method)
                cost = self._elimination_cost(run, self._worthwhile)
                if cost < self._worthwhile:
                    self.patience = math.inf
                else:
                    self.method, self.patience = self._make("multilevel"), cost
            self._decided = True
        return self.method

    def set_up(self, run: Run) -> None:
        """Bring the method in use up to date with the matrix, unless it is."""
        method = self.decide(run)
        if not self._built:
            method.set_up(run)
        elif not self._current:
            for each in {method, self.lent or method}:
                each.update(self._form(each.name), run)
        self._built = self._current = True

    def update(self, conditioned: Conditioned, run: Run) -> None:
        """Take a matrix of the same pattern."""
        self.conditioned, self._current = conditioned, False
        if self._exact is not None and self._exact is not self.method:
            self._exact.close()
            self._exact = None
        self.set_up(run)

    def reconsider(self, run: Run, slow: bool) -> bool:
        """After a run that was `slow`, or else stuck, say whether another one is worth making."""
        if self.patience == math.inf:
            return False
        limit = 10 * self.patience if slow and self.patience < _LAST_PATIENCE else math.inf
        cost = self._elimination_cost(run, limit)
        if cost == math.inf or (limit < math.inf and cost > 2 * self.patience):
            self.patience = min(cost, _LAST_PATIENCE) if cost < math.inf else cost
            return slow
        logger.info("%s is not converging fast enough; switching to exact", self.method.name)
        assert self._exact is not None
        abandoned, self.method = self.method, self._exact
        if abandoned is not self.lent:
            abandoned.close()
        self.switched_from, self.patience, self._built = abandoned.name, math.inf, False
        return True

    def close(self) -> None:
        """Free every method's blocks."""
        for method in {self.method, self.lent, self._exact}:
            if method is not None:
                method.close()

    def _make(self, name: str) -> Method:
        return method_class(name)(self._form(name), self.options)

    def _form(self, name: str) -> Matrix:
        if name == "exact":
            return self.conditioned.grounded
        return self.conditioned.definite if name == "multilevel" else self.conditioned.semidefinite

    def _elimination_cost(self, run: Run, limit: float) -> float:
        """Return the iterations that elimination is worth, at most `limit`; infinity if it cannot fit."""
        exact = self._exact = self._exact or cast("Exact", self._make("exact"))
        iteration = _FLOPS_PER_ENTRY * exact.matrix.nnz + _FLOPS_PER_ITERATION
        forecast = exact.analyse(run, limit * iteration)
        if exact.factorisation.fits:
            return min(limit, forecast.flops / iteration)
        return math.inf if forecast.complete else limit


def _first_method(conditioned: Conditioned, options: SolveOptions, columns: int) -> str:
    if options.method != "auto":
        return options.method
    if options.schedule == "async" or options.given & {"sweep", "damping"} or not options.multilevel_takes_c:
        return "min-sum"
    promising = _SAVED_PER_COLUMN * columns > 2 * _FIRST_PATIENCE or _favours_elimination(
        conditioned.grounded
    )
    return "exact" if options.c is None and promising else "multilevel"


def _favours_elimination(matrix: Matrix) -> bool:
    """Say whether the matrix is small, nearly a forest, or of moderate size and unlike a diffusion."""
    if matrix.size <= _SMALL or matrix.nnz <= 3.1 * matrix.size:
        return True
    if matrix.size > _MODERATE:
        return False
    indptr, _, data = matrix.rows
    if np.count_nonzero(data > 0) - matrix.size < 0.2 * (matrix.nnz - matrix.size):
        return False
    # Where the diagonal outweighs the rest of its row, smoothing alone converges, whatever the signs.
    return bool((np.add.reduceat(np.abs(data), indptr[:-1]) / matrix.diagonal).mean() > 1.9)
