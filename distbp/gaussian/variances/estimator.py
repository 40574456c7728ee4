"""Unbiased variances from Rao-Blackwellised samples (Siden, Lindgren, Bolin and Villani, 2018).

For a node i in the patch P, Var(x_i) = Var(x_i | x outside P) + Var(E[x_i | x outside P]). The first term is
exact, from a factor of the patches, and only the second is sampled. If A x = w for noise w of covariance A,
the conditional mean is x - A_PP^-1 w. A patch lies within one block.

What kriging will subtract is not sampled either, since its noise would stay behind.
"""

import math
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from distbp.errors import NotConvergedError
from distbp.gaussian.deployment import Deployment, resident
from distbp.gaussian.errors import SingularError, warn
from distbp.gaussian.matrix import spectrum
from distbp.gaussian.matrix.blocks import NO_VALUES
from distbp.gaussian.matrix.rows import Vector, read_only
from distbp.gaussian.matrix.sources import Source
from distbp.gaussian.method_table import first_taking, method_class
from distbp.gaussian.methods.base import Goal
from distbp.gaussian.stopping import StopRule
from distbp.gaussian.variances.inverse import LEAST_ROUNDINGS
from distbp.gaussian.variances.noise import EdgeNoise, Noise, PolynomialNoise, heed_limits
from distbp.gaussian.variances.options import Kriged, VarianceOptions, Variances
from distbp.gaussian.variances.patches import patch_factor
from distbp.gaussian.variances.proper import load_proper
from distbp.results import Reason
from distbp.runtime.block import Block, Step
from distbp.runtime.collectives import allreduce
from distbp.runtime.coordinator import Criteria
from distbp.runtime.deadline import LimitReached
from distbp.runtime.run import Run

# Fewer samples give a variance estimate too skewed for a standard error to describe.
_FEWEST_SAMPLES = 48
_TIGHT = 1e-8
# Sampling does not go on for the sake of a variance that kriging takes below this share of the exact term.
_LEAST_SHARE = 0.25
# Numerical error in a draw stays this far below the requested accuracy.
_BIAS_SHARE = 0.05
# The least that the noise, the patches and the running sums take, beside the solver.
_BYTES_PER_ENTRY, _BYTES_PER_NODE = 36, 220


class _DrawTask(NamedTuple):
    """One more sample. It is returned if it is `wanted`; `spare` bytes may go to a block's patches."""

    seed: int
    serial: int
    wanted: bool
    accuracy: float
    spare: float


class _Estimate(NamedTuple):
    """The state after `samples` draws. The arrays are a block's share, where they are asked for."""

    samples: int = 0
    accuracy: float = math.inf
    draw: Any = None
    values: Any = None
    stderr: Any = None


def estimate(source: Source, options: VarianceOptions, run: Run, kriged: Kriged | None = None) -> Variances:
    """Sample until the standard errors meet `options.accuracy`, or the budget ends.

    If the field will be `kriged`, that is their accuracy afterwards.
    """
    name = first_taking(frozenset(), direct=False)
    assert name
    seconds = _FEWEST_SAMPLES * method_class(name).seconds_per_entry * source.entries / 1.5
    with closing(Deployment(name, source, options.for_solver(), seconds)) as field:
        load_proper(field, run)
        needed = field.memory() + _BYTES_PER_ENTRY * source.entries + _BYTES_PER_NODE * source.size
        run.require_memory(needed, "estimating the variances")
        if kriged:
            nodes = field.distribution.nodes
            field.load(run).prepare(_keep, lambda k: Kriged(*(part[nodes(k)] for part in kriged)), run)
        task = _DrawTask(
            options.seed, 0, False, options.accuracy, (run.memory() - needed) / field.placement.blocks
        )
        reason, draws = _sample(field, task, options, run)
        with run.nested() as quiet:
            parts: list[_Estimate] = field.load(quiet).run(_summary, None, quiet)
        count, accuracy = min(part[:2] for part in parts)
        if count < 2 or len(draws) < options.samples:
            raise LimitReached(f"the estimate ended ({reason}) after only {count} samples; allow more time")
        values = field.distribution.assemble([part.values for part in parts])
        stderr = field.distribution.assemble([part.stderr for part in parts])
    note = f"estimated from {count} samples, to a relative standard error of {accuracy:.2g}"
    if reason != Reason.CONVERGED:
        note += f"; stopped early ({reason})"
    if reason in (Reason.TIME_LIMIT, Reason.MAXITER):
        warn(f"the variances are {note}")
    return run.result(
        Variances,
        reason,
        method="estimate",
        iterations=count,
        values=values,
        exact=False,
        note=note,
        stderr=stderr,
        samples=np.array(draws) if draws else None,
    )


def _sample(
    field: Deployment, task: _DrawTask, options: VarianceOptions, run: Run
) -> tuple[Reason, list[Vector]]:
    """Have the blocks draw one sample after another. Return why that ended, and the draws that are wanted."""
    draws: list[Vector] = []
    reason = run.spent()
    while reason is None:
        task = task._replace(serial=task.serial + 1, wanted=len(draws) < options.samples)
        try:
            with run.nested() as quiet:
                parts = field.load(quiet).run(_draw, lambda _, task=task: task, quiet)  # type: ignore[misc]
        except LimitReached:
            return run.spent() or Reason.TIME_LIMIT, draws
        if task.wanted:
            draws.append(field.distribution.assemble([part.draw for part in parts]))
        count, accuracy = parts[0][:2]
        enough = len(draws) >= options.samples
        if (
            enough
            and accuracy <= options.accuracy
            and count >= min(_FEWEST_SAMPLES, options.maxiter or math.inf)
        ):
            reason = Reason.CONVERGED
        reason = reason or run.spent(count if enough else None)
        run.report(count, accuracy, reason)
        reason = reason or run.spent()
    return reason, draws


def _keep(block: Block, kriged: Kriged) -> None:
    block.store["kriged"] = kriged


def _draw(block: Block, task: _DrawTask) -> Step[_Estimate]:
    if "sampler" not in block.store:
        sampler = _Sampler(block)
        yield from sampler.set_up(block, task)
        block.store["sampler"] = sampler
    return (yield from block.store["sampler"].draw(block, task))


def _summary(block: Block, _: None) -> Step[_Estimate]:
    sampler: _Sampler | None = block.store.get("sampler")
    if not (yield from allreduce(block, sampler.count if sampler else 0, min)) or sampler is None:
        return _Estimate()
    kept, unit = resident(block), resident(block).operator.unit
    values = yield from kept.for_driver(block, sampler.values() * unit**2)
    stderr = yield from kept.for_driver(block, sampler.stderr() * unit**2)
    return _Estimate(sampler.count, (yield from sampler.accuracy(block)), None, values, stderr)


class _Sampler:
    """A block's estimate: the conditional variances, plus the mean square of the conditional means."""

    def __init__(self, block: Block) -> None:
        self._kept = resident(block)
        # The draws are those of the equilibrated field, so residuals are measured in its units too.
        self._matrix = self._kept.operator.form = replace(self._kept.operator.form, scale=NO_VALUES)
        self._squares = np.zeros(self._matrix.size)
        self.count = 0

    def set_up(self, block: Block, task: _DrawTask) -> Step[None]:
        matrix, operator = self._matrix, self._kept.operator
        self._patches, self._conditional = patch_factor(matrix, operator.profile.size, task.spare)
        yield from self._kept.method.set_up(block, operator)
        rng, tolerance = np.random.default_rng([task.seed, block.index]), _BIAS_SHARE * task.accuracy
        dominant = yield from spectrum.is_dominant(block, matrix)
        least = yield from self._least_eigenvalue(block, rng, 1 if dominant else 6)
        self._noise: Noise
        if dominant:
            self._noise = EdgeNoise(block, matrix, (yield from spectrum.slack(block, matrix)))
        else:
            self._noise = yield from PolynomialNoise.of(block, matrix, least / 2, tolerance / 2)
        w = yield from self._noise.draw(block, [task.seed, 0])
        self._rtol = yield from self._loosest_rtol(block, w, tolerance * np.sqrt(self._conditional))
        yield from self._set_aside(block, block.store.get("kriged") or Kriged(np.empty((len(w), 0)), 0 * w))

    def _set_aside(self, block: Block, kriged: Kriged) -> Step[None]:
        """Find each direction's effect on the conditional means. Its weight is its product with w."""
        unit = np.broadcast_to(self._kept.operator.unit, self._matrix.size)
        self._directions, self._change = kriged.directions.T / unit, kriged.change / unit**2
        self._effects = self._directions.copy()
        for effect in self._effects:
            force = yield from self._matrix.times(block, effect)
            effect -= self._patches.solve(force) if len(force) else 0.0
        self._exact = self._conditional + (self._effects**2).sum(axis=0)

    def draw(self, block: Block, task: _DrawTask) -> Step[_Estimate]:
        w = yield from self._noise.draw(block, [task.seed, task.serial])
        x = yield from self._solve(block, w, _TIGHT if task.wanted else self._rtol)
        means = x - self._patches.solve(w) if len(w) else x
        if len(self._effects):
            means -= (yield from allreduce(block, self._directions @ w)) @ self._effects
        self._squares += means**2
        self.count += 1
        draw = (
            (yield from self._kept.for_driver(block, x * self._kept.operator.unit)) if task.wanted else None
        )
        return _Estimate(self.count, (yield from self.accuracy(block)), draw)

    def values(self) -> Vector:
        return self._exact + self._squares / self.count

    def stderr(self) -> Vector:
        # The sampled term is its expectation times chi^2_N / N, of variance 2 / N. A low draw shrinks its own
        # error bar too; N - 8 in place of N restores the coverage of +-1.96 standard errors.
        return self._squares * (math.sqrt(2 / max(self.count - 8, self.count / 6)) / self.count)

    def accuracy(self, block: Block) -> Step[float]:
        relative = self.stderr() / np.maximum(self.values() + self._change, _LEAST_SHARE * self._conditional)
        return math.sqrt(
            (yield from spectrum.dot(block, relative, relative)) / self._kept.operator.profile.size
        )

    def _solve(self, block: Block, b: Vector, rtol: float, x0: Vector | None = None) -> Step[Vector]:
        yield from heed_limits(block)
        rule = StopRule.of((yield from allreduce(block, self._matrix.squares(b))), rtol)
        start = None if x0 is None else read_only(x0[:, None], np.float64)
        goal = Goal(read_only(b[:, None], np.float64), start, [rule], Criteria(rtol), lambda _: {})
        x, reason, *_ = yield from self._kept.method.solve(block, goal)
        if reason in (Reason.TIME_LIMIT, Reason.INTERRUPTED):
            raise LimitReached("the estimate was stopped in the middle of a draw")
        if reason != Reason.CONVERGED:
            yield from self._require_curved(block, x[:, 0])
            raise NotConvergedError(
                f"the multilevel solver {reason} while drawing from the field, so the matrix is singular or "
                "very ill-conditioned; use method='exact'"
            )
        return x[:, 0]

    def _require_curved(self, block: Block, v: Vector) -> Step[None]:
        if (yield from spectrum.curvature(block, self._matrix, v)) < LEAST_ROUNDINGS:
            raise SingularError

    def _least_eigenvalue(self, block: Block, rng: np.random.Generator, steps: int) -> Step[float]:
        """Estimate that of D^-1 A from above by inverse iteration, which also exposes a singular matrix."""
        diagonal = self._matrix.diagonal
        v = rng.standard_normal(len(diagonal)) / np.sqrt(diagonal)
        for step in range(steps):
            v = yield from self._solve(block, diagonal * v, 1e-3 if step else 10 * _TIGHT)
            v /= math.sqrt((yield from spectrum.dot(block, v, diagonal * v)))
        yield from self._require_curved(block, v)
        return (yield from spectrum.dot(block, v, (yield from self._matrix.times(block, v))))

    def _loosest_rtol(self, block: Block, w: Vector, allowed: Vector) -> Step[float]:
        """Return the largest tolerance at which no entry of A^-1 w errs by more than `allowed`."""
        tolerances = np.geomspace(1e-3, _TIGHT, 6).tolist()
        iterates: list[Vector] = []
        for rtol in tolerances:
            iterates.append((yield from self._solve(block, w, rtol, iterates[-1] if iterates else None)))
        misses = np.array([np.count_nonzero(abs(x - iterates[-1]) > allowed) for x in iterates])
        return tolerances[int(np.argmin((yield from allreduce(block, misses)) > 0))]
