"""Unbiased variances from Rao-Blackwellised samples (Siden, Lindgren, Bolin and Villani, 2018).

For a node i in the patch P, Var(x_i) = Var(x_i | x outside P) + Var(E[x_i | x outside P]). The first term is
exact, from a factor of the patches, and only the second is sampled. If A x = w for noise w of covariance A,
the conditional mean is x - A_PP^-1 w.
"""

import math
import warnings
from contextlib import closing
from dataclasses import replace

import numpy as np

from distbp.errors import InputError, NotConvergedError
from distbp.gaussian.analysis.spectrum import check_curvature
from distbp.gaussian.blocks import BlockMatrix
from distbp.gaussian.matrix import Matrix, Vector, read_only
from distbp.gaussian.method import Goal
from distbp.gaussian.methods.cholesky.factor import Factor
from distbp.gaussian.methods.multigrid.method import SECONDS_PER_ENTRY, Multilevel
from distbp.gaussian.options import driver_memory
from distbp.gaussian.stopping import StopRule
from distbp.gaussian.variances.noise import Noise, edge_noise, is_dominant, polynomial_noise
from distbp.gaussian.variances.options import VarianceOptions, Variances
from distbp.gaussian.variances.patches import patch_factor
from distbp.gaussian.variances.precision import LEAST_ROUNDINGS, SingularError, for_iteration
from distbp.resources import format_bytes
from distbp.results import Progress, Reason
from distbp.runtime.blas_threads import one_blas_thread
from distbp.runtime.coordinator import Checked
from distbp.runtime.deadline import LimitReached
from distbp.runtime.run import Run

# Fewer samples give a variance estimate too skewed for a standard error to describe.
_FEWEST_SAMPLES = 48
_TIGHT = 1e-8
# Numerical error in a draw stays this far below the requested accuracy.
_BIAS_SHARE = 0.05
# The least that the noise, the patches and the running sums take, beside the solver.
_BYTES_PER_ENTRY, _BYTES_PER_NODE = 36, 220


class _Field:
    """Solves with a precision matrix again and again, leaving the solves out of the caller's history."""

    def __init__(self, matrix: Matrix, options: VarianceOptions, run: Run) -> None:
        quiet = options.for_solver("multilevel", "callback", "progress", "maxiter")
        placement = quiet.placement(_FEWEST_SAMPLES * SECONDS_PER_ENTRY * matrix.nnz / 4)
        quiet = replace(quiet, workers=placement.workers)
        self.matrix, self.method, self.run = (
            matrix,
            Multilevel(matrix, quiet),
            Run(quiet, recoverable=False),
        )
        self.run.control, self.run.deadline = run.control, run.deadline
        self.memory = Multilevel.memory(matrix, placement.blocks)

    def close(self) -> None:
        self.method.close()

    def check(self) -> None:
        if self.run.stopping:
            raise LimitReached("the estimate was stopped in the middle of a draw")
        self.run.deadline.enforce()

    def solve(self, b: Vector, rtol: float, x0: Vector | None = None) -> Vector:
        self.check()
        b = read_only(b, np.float64)
        rule = StopRule.of(BlockMatrix.whole(self.matrix).squares(b), rtol)
        start = None if x0 is None else read_only(x0, np.float64)
        attempt = self.method.solve(Goal(b, start, rule, self.run))
        self.run.history.clear()
        if attempt.stop != Reason.CONVERGED:
            self.check()
            if check_curvature(self.matrix, attempt.x) < LEAST_ROUNDINGS:
                raise SingularError
            raise NotConvergedError(
                f"the multilevel solver {attempt.stop.value} while drawing from the field, so the matrix is "
                "singular or very ill-conditioned; use method='exact'"
            )
        return attempt.x

    def least_eigenvalue(self, rng: np.random.Generator, steps: int) -> float:
        """Estimate that of D^-1 A from above by inverse iteration, which also exposes a singular matrix."""
        diagonal, A = self.matrix.diagonal, self.matrix.to_scipy()
        v = rng.standard_normal(len(diagonal)) / np.sqrt(diagonal)
        for step in range(steps):
            v = self.solve(diagonal * v, 1e-3 if step else 10 * _TIGHT)
            v /= math.sqrt(v @ (diagonal * v))
        if check_curvature(self.matrix, v) < LEAST_ROUNDINGS:
            raise SingularError
        return float(v @ (A @ v))

    def noise(self, rng: np.random.Generator, tolerance: float) -> Noise:
        if is_dominant(self.matrix):
            self.least_eigenvalue(rng, 1)
            self.check()
            return edge_noise(self.matrix)
        return polynomial_noise(self.matrix, self.least_eigenvalue(rng, 6) / 2, tolerance, self.check)

    def loosest_rtol(self, w: Vector, allowed: Vector) -> float:
        """Return the largest tolerance at which no entry of A^-1 w errs by more than `allowed`."""
        tolerances = np.geomspace(1e-3, _TIGHT, 6)
        iterates: list[Vector] = []
        for rtol in tolerances:
            iterates.append(self.solve(w, rtol, iterates[-1] if iterates else None))
        return next(
            t for t, x in zip(tolerances, iterates, strict=True) if (abs(x - iterates[-1]) <= allowed).all()
        )


class _Average:
    """The running estimate: the conditional variances, plus the mean square of the conditional means."""

    def __init__(self, conditional: Vector) -> None:
        self.conditional, self.squares, self.count = conditional, np.zeros(len(conditional)), 0
        self.draws: list[Vector] = []

    def add(self, means: Vector) -> None:
        self.squares += means * means
        self.count += 1

    def values(self) -> Vector:
        return self.conditional + self.squares / self.count

    def stderr(self) -> Vector:
        # The sampled term is its expectation times chi^2_N / N, of variance 2 / N. A low draw shrinks its own
        # error bar too; N - 8 in place of N restores the coverage of +-1.96 standard errors.
        return self.squares * (math.sqrt(2 / max(self.count - 8, self.count / 6)) / self.count)

    def accuracy(self) -> float:
        return float(np.linalg.norm(self.stderr() / self.values())) / math.sqrt(len(self.squares))


def estimate(matrix: Matrix, options: VarianceOptions, run: Run) -> Variances:
    """Sample until the standard errors meet `options.accuracy`, or the budget ends."""
    conditioned, unit = for_iteration(matrix)
    with closing(_Field(conditioned, options, run)) as field, one_blas_thread:
        factor, conditional = patch_factor(conditioned, _spare_memory(field, options))
        field.method.set_up(field.run)
        average = _Average(conditional)
        try:
            stop = _sample(field, factor, average, options, run)
        except LimitReached:
            stop = Reason.INTERRUPTED if run.stopping else Reason.TIME_LIMIT
    run.placement, run.blocks = field.run.placement, field.run.blocks
    run.recoveries += field.run.recoveries
    if average.count < max(2, options.samples):
        run.deliver(None)
        raise NotConvergedError(
            f"the estimate ended ({stop}) after only {average.count} samples; allow more time"
        )
    return Variances(
        average.values() * unit**2,
        False,
        "estimate",
        _reason(average, stop),
        stderr=average.stderr() * unit**2,
        converged=stop == Reason.CONVERGED,
        iterations=average.count,
        samples=np.array(average.draws) * unit if average.draws else None,
        **run.account(),
    )


def _sample(field: _Field, patches: Factor, average: _Average, options: VarianceOptions, run: Run) -> Reason:
    rng, tolerance = np.random.default_rng(options.seed), _BIAS_SHARE * options.accuracy
    noise = field.noise(rng, tolerance / 2)
    rtol = field.loosest_rtol(noise(rng), tolerance * np.sqrt(average.conditional))
    while True:
        w, wanted = noise(rng), len(average.draws) < options.samples
        x = field.solve(w, _TIGHT if wanted else rtol)
        if wanted:
            average.draws.append(x)
        average.add(x - patches.solve(w))
        if stop := _judge(average, options, run):
            return stop


def _reason(average: _Average, stop: Reason) -> str:
    reason = (
        f"estimated from {average.count} samples, to a relative standard error of {average.accuracy():.2g}"
    )
    if stop != Reason.CONVERGED:
        reason += f"; stopped early ({stop})"
    if stop in (Reason.TIME_LIMIT, Reason.MAXITER):
        warnings.warn(f"the variances are {reason}", RuntimeWarning, stacklevel=5)
    return reason


def _spare_memory(field: _Field, options: VarianceOptions) -> float:
    """Return the bytes that the patches' factor may take, or refuse."""
    matrix, allowed = field.matrix, driver_memory(options, 0.8)
    # The solver's share counts only as far as the rest of the cluster cannot hold it.
    solver = max(0.0, field.memory - max(0.0, options.memory(0.8) - allowed))
    needed = solver + _BYTES_PER_ENTRY * matrix.nnz + _BYTES_PER_NODE * matrix.size
    if needed > allowed:
        raise InputError(
            f"estimating the variances needs about {format_bytes(needed)} of memory, "
            f"but only {format_bytes(allowed)} are allowed"
        )
    return allowed - needed


def _judge(average: _Average, options: VarianceOptions, run: Run) -> Reason | None:
    accuracy, stop = average.accuracy(), None
    if average.count >= options.samples:
        if accuracy <= options.accuracy and average.count >= min(
            _FEWEST_SAMPLES, options.maxiter or math.inf
        ):
            stop = Reason.CONVERGED
        elif average.count >= (options.maxiter or math.inf):
            stop = Reason.MAXITER
    run.handle(Checked(Progress(average.count, accuracy, run.deadline.elapsed), stop))
    return stop
