"""The driver's side of min-sum, Jacobi and Gauss-Seidel: settings, rolling back, and remedies."""

import logging
import math
from dataclasses import replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from distbp.gaussian.analysis import spectrum
from distbp.gaussian.blocks import assemble, split
from distbp.gaussian.matrix import Matrix, Vector, read_only
from distbp.gaussian.method import Attempt, Goal, Method
from distbp.gaussian.methods.relaxation.programs import Job, Report, Settings, load, relax, settle
from distbp.gaussian.methods.relaxation.weights import edge_weights
from distbp.results import Reason
from distbp.runtime.run import Run

logger = logging.getLogger(__name__)

# A model of a sweep's time, so that where a run is given up does not depend on the machine or the engine.
_SECONDS_PER_ENTRY = 2.5e-9
_SECONDS_PER_BLOCK = 5e-5
_SECONDS_PER_MESSAGE = 1e-5
_REASONABLE_SECONDS = 30.0
_TYPICAL_SWEEPS = 500
# Where a sweep takes less than this, a check is so cheap that the history may as well have them all.
_ALWAYS_CHECKED = 4e-4
# Growth of the error over its least value: what calls for more damping, and what counts as divergence.
_SUSPECT_GROWTH = 30.0
_DIVERGENCE = 1e6
_MOST_ROLLBACKS = 10


class _Sweeps(Method):
    @classmethod
    def memory(cls, matrix: Matrix, blocks: int) -> int:
        return 72 * matrix.size + (blocks > 1) * (12 * matrix.nnz + 28 * matrix.size)

    def set_up(self, run: Run) -> None:
        seconds = _TYPICAL_SWEEPS * _SECONDS_PER_ENTRY * self.matrix.nnz
        self.check_memory(self.memory(self.matrix, self.options.placement(seconds).blocks))
        self._weights = self._edge_weights()
        self.open(seconds)
        self._assignment = self.assignment()
        self.update(self.matrix, run)

    def update(self, matrix: Matrix, run: Run) -> None:
        self.matrix, self.rollbacks = matrix, 0
        vars(self).pop("safe", None)
        self.settings = self._first_settings()
        count = self.session.blocks
        blocks = split(matrix, self._assignment, count)
        weights = [None] * count if self._weights is None else split(self._weights, self._assignment, count)
        self._nodes = [block.nodes for block in blocks]
        messages = sum(len(block.halo.neighbours) for block in blocks)
        self._sweep_seconds = (
            _SECONDS_PER_ENTRY * matrix.nnz + _SECONDS_PER_BLOCK * count + _SECONDS_PER_MESSAGE * messages
        )
        self.session.prepare(load, lambda k: (blocks[k], self.name, self.options.sweep, weights[k]), run)

    def solve(self, goal: Goal) -> Attempt:
        while True:
            reports = self._run(goal)
            x, report = assemble(self._nodes, [report.best for report in reports]), reports[0]
            stop = report.stop
            if report.last is not None:
                last = assemble(self._nodes, [each.last for each in reports if each.last is not None])
                spectrum.check_curvature(self.matrix, last)
                stop = Reason.STALLED if stop == Reason.STALLED and report.growth < 3 else Reason.DIVERGED
            if stop != Reason.DIVERGED or not self._retreat():
                remedy = self._remedy() if stop == Reason.DIVERGED else None
                return Attempt(x, stop, report.iterations, {**self.settings._asdict(), "remedy": remedy})
            logger.info("the residual grew; going back to the best iterate with %s", self.settings)
            goal = replace(goal, x0=read_only(x, np.float64), done=report.iterations)

    def describe(self) -> str:
        chosen = [
            f"{name} = {value:.4g}" for name, value in self.settings._asdict().items() if value is not None
        ]
        return ", ".join([*chosen, f"{self.options.schedule} schedule"])

    def _run(self, goal: Goal) -> list[Report]:
        patience = min(max(_REASONABLE_SECONDS / self._sweep_seconds, 10_000), 100_000)
        limits = {
            "patience": patience,
            "grace": int(patience / 50),
            "spaced": self._sweep_seconds > _ALWAYS_CHECKED,
        }

        def inputs(k: int) -> Job:
            criteria, x0 = goal.start(self.options, **limits, **self._caution())
            nodes = self._nodes[k]
            return Job(goal.b[nodes], None if x0 is None else x0[nodes], goal.rule, criteria, self.settings)

        return self.session.run(relax, inputs, goal.run)

    @cached_property
    def safe(self) -> Settings:
        """Settings under which sweeps have been stable on every positive definite matrix tried."""
        R = spectrum.correlations(self.matrix)
        return Settings(spectrum.safe_weight(R), spectrum.safe_damping(R))

    def _edge_weights(self) -> Matrix | None:
        return None

    def _first_settings(self) -> Settings:
        return Settings(None, float(self.options.damping or 0))

    def _caution(self) -> dict[str, Any]:
        """Return the criteria on growth and staleness."""
        return {"divergence": _DIVERGENCE}

    def _retreat(self) -> bool:
        """Move on to more stable settings, if there are any that the caller left open."""
        return False

    def _remedy(self) -> str:
        return f"Try damping={self._more_damping():g}, or leave method unset"

    def _more_damping(self) -> float:
        step = min(1 - self.safe.damping, (1 - self.settings.damping) / 2)
        return round(1 - _two_digits(step, math.floor), 12)


class Jacobi(_Sweeps):
    """Every node at once, from its neighbours' previous values."""

    name = "jacobi"


class GaussSeidel(_Sweeps):
    """Node after node inside a block, from the newest values."""

    name = "gauss-seidel"


class MinSum(_Sweeps):
    """Reweighted min-sum. Left to itself it starts with the fastest settings that may work, and retreats."""

    name = "min-sum"

    @classmethod
    def memory(cls, matrix: Matrix, blocks: int) -> int:
        return super().memory(matrix, blocks) + 36 * (matrix.nnz - matrix.size)

    def describe(self) -> str:
        weights = "" if self._weights is None else "a c for each edge, "
        return f"{self.options.sweep} sweeps, {weights}{super().describe()}"

    def precisions(self, run: Run) -> tuple[Vector, Reason, int, dict[str, Any]]:
        """Return the beliefs' precisions P_i once a sweep moves none by `rtol`, and how the run ended."""
        criteria = self.options.criteria(schedule="sync", patience=100_000, grace=1000)
        while True:
            results = self.session.run(settle, lambda _: (self.settings, criteria), run)
            status = results[0][1]
            if status.reason != Reason.DIVERGED or not self._retreat():
                precisions = assemble(self._nodes, [piece for piece, _ in results])
                return precisions, status.reason, status.iteration, self.settings._asdict()

    def _edge_weights(self) -> Matrix | None:
        c = self.options.c
        return None if c is None or isinstance(c, Real) else edge_weights(c, self.matrix)

    def _first_settings(self) -> Settings:
        c, damping = self.options.c, self.options.damping
        if c is not None:
            return Settings(float(c) if self._weights is None else None, float(damping or 0))
        if spectrum.looks_walk_summable(self.matrix):
            return Settings(1.0, float(damping or 0))
        if damping is None and self.options.sweep == "parallel":
            return self.safe
        return Settings(self.safe.c, float(damping or 0))

    def _caution(self) -> dict[str, Any]:
        options = self.options
        if options.c is not None or options.damping is not None or self.settings == (1.0, 0.0):
            return super()._caution()
        # An ill-conditioned system's residual can rise while its error falls, so each alarm raises the bar.
        caution: dict[str, Any] = {"divergence": min(_SUSPECT_GROWTH * 3**self.rollbacks, _DIVERGENCE)}
        if options.schedule == "async" and options.max_staleness is None and self.settings.damping:
            # No damping holds a block that may sweep for ever on old messages.
            caution["max_staleness"] = 4
        return caution

    def _retreat(self) -> bool:
        if self.options.c is not None or self.rollbacks == _MOST_ROLLBACKS:
            return False
        if self.settings.c != self.safe.c:
            self.settings = self.settings._replace(c=self.safe.c)
        elif self.options.damping is None:
            self.settings = self.settings._replace(damping=self._more_damping())
        else:
            return False
        self.rollbacks += 1
        return True

    def _remedy(self) -> str:
        if self.options.c is None and self.options.damping is None:
            return "No damping helped, so the matrix may be indefinite; method='exact' decides that"
        assert self.safe.c is not None
        c, damping = _two_digits(self.safe.c, math.ceil), self._more_damping()
        return f"Try c={c:g} with damping={damping:g}, or leave both unset to have stable ones chosen"


def _two_digits(value: float, rounding: Any) -> float:
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    return round(rounding(value / unit) * unit, 12)
