"""Exercises for linear systems and Gaussian fields."""

from functools import partial
from tempfile import TemporaryDirectory

import numpy as np

import distbp


def solve(family: str, size: int, **options: object) -> None:
    """Solve for one column and for several, on one block and on two."""
    problem = distbp.gallery.linear_problem(family, size)
    b = problem.rhs()
    for blocks in 1, 2:
        with distbp.Solver(problem, workers=0, blocks=blocks, **options) as solver:
            for given in b, np.outer(b, np.arange(1, 17)):
                solver.solve(given, x0=solver.solve(given).x * 0.9)


def exact() -> None:
    solve("poisson3d", 16, method="exact")


def relaxation() -> None:
    for method, sweep in [("min-sum", "sequential"), ("min-sum", "residual"), ("jacobi", None)]:
        solve("membrane", 8, method=method, sweep=sweep, rtol=0.3)


def fields() -> None:
    A = distbp.gallery.membrane(50).matrix()
    distbp.variances(A, workers=0, covariances=True, samples=2)
    distbp.variances(A, workers=0, method="estimate", accuracy=0.2)
    distbp.posterior(A, [0, 9], [1.0, 2.0], noise_std=1.0, variances=True, workers=0).predict(A[:100])
    with distbp.Solver(A, workers=0) as solver:
        solver.trace(A)


def checks() -> None:
    """A singular matrix, one that is symmetric only up to rounding, and rows that a checkpoint must know."""
    problem = distbp.gallery.poisson2d(110)
    A, b = problem
    distbp.solve(distbp.laplacian(abs(A)), b - b.mean(), workers=0)
    for gap in 1e-15, 1e-12:
        A.data[1] *= 1 + gap
        distbp.solve(A, b, workers=0)
    with TemporaryDirectory() as folder:
        distbp.solve(problem, checkpoint=f"{folder}/run", method="multilevel", workers=0)


def diagnosis() -> None:
    distbp.diagnose(distbp.gallery.poisson2d(20).matrix())


def gallery() -> None:
    for family in distbp.gallery.FAMILIES:
        tuple(distbp.gallery.linear_problem(family, 4))


EXERCISES = (
    exact,
    partial(solve, "shuffled2d", 70, method="multilevel"),
    partial(solve, "powerlaw", 10_000, method="multilevel"),
    partial(solve, "elastic3d", 8, method="multilevel"),
    partial(solve, "thinplate", 40, method="multilevel"),
    partial(solve, "poisson2d", 30, method="async-multilevel"),
    fields,
    relaxation,
    checks,
    diagnosis,
    gallery,
)
