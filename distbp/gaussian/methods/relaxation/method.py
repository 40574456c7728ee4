"""Min-sum, Jacobi and Gauss-Seidel: their settings, rolling back, and remedies.

The reweighted messages are those of Ruozzi and Tatikonda (2013), "Message-passing algorithms for quadratic
minimization".
"""

import logging
import math
from abc import abstractmethod
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

from distbp.gaussian.matrix import spectrum
from distbp.gaussian.matrix.equilibration import Form, Operator
from distbp.gaussian.matrix.rows import Vector
from distbp.gaussian.matrix.sources import Sample
from distbp.gaussian.methods.base import Attempt, Goal, Method
from distbp.gaussian.methods.relaxation.messages import Messages
from distbp.gaussian.methods.relaxation.sweepers import MessageSweeper, Stationary, Sweeper, settle
from distbp.gaussian.methods.relaxation.weights import edge_weights
from distbp.results import Reason
from distbp.runtime.block import Block, Step
from distbp.runtime.collectives import allreduce
from distbp.runtime.coordinator import Criteria, Status
from distbp.runtime.schedules import iterate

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


class Weighting(NamedTuple):
    """`c` is None where the blocks hold a weight per edge, and for the methods that have no weights."""

    c: float | None
    damping: float


class _Relaxation(Method):
    form = Form.SEMIDEFINITE
    seconds_per_entry = _TYPICAL_SWEEPS * _SECONDS_PER_ENTRY
    tests_error = False
    scalable = False
    complete = False  # A solve may change the weighting.

    @classmethod
    def memory(cls, sample: Sample) -> float:
        return 72 * sample.size

    def set_up(self, block: Block, operator: Operator) -> Step[None]:
        self._matrix = operator.form
        self._safe: Weighting | None = None
        self.weighting = Weighting(None, float(self.options.damping or 0))
        messages = yield from allreduce(block, len(self._matrix.halo.neighbours))
        seconds = _SECONDS_PER_ENTRY * operator.profile.entries
        seconds += _SECONDS_PER_BLOCK * block.count + _SECONDS_PER_MESSAGE * messages
        patience = min(max(_REASONABLE_SECONDS / seconds, 10_000), 100_000)
        self._limits = {
            "patience": patience,
            "grace": int(patience / 50),
            "spaced": seconds > _ALWAYS_CHECKED,
        }

    def solve(self, block: Block, goal: Goal) -> Step[Attempt]:
        while True:
            sweeper = self._sweeper(goal)
            if goal.x0 is not None:
                yield from sweeper.warm_start(block)
            criteria = goal.with_criteria(**self._limits, **self._caution()).criteria
            status = yield from iterate(block, sweeper, criteria)
            x, reason = sweeper.best[:, None], status.reason
            assert reason
            if reason in (Reason.DIVERGED, Reason.STALLED):
                yield from spectrum.curvature(block, self._matrix, sweeper.measured)
                if not sweeper.rule.error(status.total) < 3 * sweeper.least_error:
                    reason = Reason.DIVERGED
            if reason != Reason.DIVERGED:
                return Attempt(x, reason, status.iteration, self.weighting._asdict())
            safe = yield from self._safe_weighting(block)
            if not self._retreat(safe):
                settings = {**self.weighting._asdict(), "remedy": self._remedy(safe)}
                return Attempt(x, reason, status.iteration, settings)
            if not block.index:
                logger.info("the residual grew; going back to the best iterate with %s", self.weighting)
            goal = goal._replace(x0=x, criteria=replace(goal.criteria, start=status.iteration))

    def describe(self) -> str:
        named = self.weighting._asdict().items()
        chosen = [f"{name} = {value:.4g}" for name, value in named if value is not None]
        return ", ".join([*chosen, f"{self.options.schedule} schedule"])

    def _safe_weighting(self, block: Block) -> Step[Weighting]:
        """Return the settings under which sweeps have been stable on every positive definite matrix tried."""
        if self._safe is None:
            R = yield from spectrum.correlations(block, self._matrix)
            c = yield from spectrum.safe_weight(block, R)
            self._safe = Weighting(c, (yield from spectrum.safe_damping(block, R)))
        return self._safe

    @abstractmethod
    def _sweeper(self, goal: Goal) -> Sweeper: ...

    def _caution(self) -> dict[str, Any]:
        """Return the criteria on growth and staleness."""
        return {"divergence": _DIVERGENCE}

    def _retreat(self, safe: Weighting) -> bool:
        """Move on to more stable settings, if there are any that the caller left open."""
        return False

    def _remedy(self, safe: Weighting) -> str:
        return f"Try damping={self._more_damping(safe):g}, or leave method unset"

    def _more_damping(self, safe: Weighting) -> float:
        step = min(1 - safe.damping, (1 - self.weighting.damping) / 2)
        return round(1 - _two_digits(step, math.floor), 12)


class Jacobi(_Relaxation):
    """Every node at once, from its neighbours' previous values."""

    def _sweeper(self, goal: Goal) -> Sweeper:
        return Stationary(self._matrix, goal, self.weighting.damping, in_place=False)


class GaussSeidel(_Relaxation):
    """Node after node inside a block, from the newest values."""

    def _sweeper(self, goal: Goal) -> Sweeper:
        return Stationary(self._matrix, goal, self.weighting.damping, in_place=True)


class MinSum(_Relaxation):
    """Reweighted min-sum. Left to itself it starts with the fastest settings that may work, and retreats."""

    @classmethod
    def memory(cls, sample: Sample) -> float:
        return super().memory(sample) + 36 * (sample.entries - sample.size)

    def set_up(self, block: Block, operator: Operator) -> Step[None]:
        yield from super().set_up(block, operator)
        vars(self).pop("_messages", None)
        self._rollbacks = 0
        c, weights = self.options.c, None
        if c is None:
            yield from self._choose_weighting(block, operator)
        elif isinstance(c, Real):
            self.weighting = self.weighting._replace(c=float(c))
        else:
            weights = yield from edge_weights(block, c, operator)
        self._messages = Messages(self._matrix, self.options.sweep, weights)

    def _choose_weighting(self, block: Block, operator: Operator) -> Step[None]:
        """Take c = 1 unless a few passes show that the matrix is not walk-summable."""
        profile = operator.profile
        # A positive definite matrix with no positive coupling is an M-matrix.
        if not profile.floats and (
            profile.tally.positives == profile.size
            or (yield from spectrum.walk_radius(block, self._matrix, steps=40)) < 1
        ):
            self.weighting = self.weighting._replace(c=1.0)
            return
        safe = yield from self._safe_weighting(block)
        damped = self.options.damping is None and self.options.sweep == "parallel"
        self.weighting = safe if damped else self.weighting._replace(c=safe.c)

    def describe(self) -> str:
        weights = "a c for each edge, " if self.weighting.c is None else ""
        return f"{self.options.sweep} sweeps, {weights}{super().describe()}"

    def precisions(self, block: Block, criteria: Criteria) -> Step[tuple[Vector, Status]]:
        """Return the beliefs' precisions P_i once a sweep moves none by the target, and how the run ended."""
        while True:
            self._messages.restart(*self.weighting)
            precisions, status = yield from settle(block, self._messages, criteria)
            if status.reason != Reason.DIVERGED or not self._retreat(
                (yield from self._safe_weighting(block))
            ):
                return precisions, status

    def _sweeper(self, goal: Goal) -> Sweeper:
        self._messages.restart(*self.weighting)
        return MessageSweeper(self._messages, goal)

    def _caution(self) -> dict[str, Any]:
        options = self.options
        if options.c is not None or options.damping is not None or self.weighting == (1.0, 0.0):
            return super()._caution()
        # An ill-conditioned system's residual can rise while its error falls, so each alarm raises the bar.
        caution: dict[str, Any] = {"divergence": min(_SUSPECT_GROWTH * 3**self._rollbacks, _DIVERGENCE)}
        if options.schedule == "async" and options.max_staleness is None and self.weighting.damping:
            # No damping holds a block that may sweep for ever on old messages.
            caution["max_staleness"] = 4
        return caution

    def _retreat(self, safe: Weighting) -> bool:
        if self.options.c is not None or self._rollbacks == _MOST_ROLLBACKS:
            return False
        if self.weighting.c != safe.c:
            self.weighting = self.weighting._replace(c=safe.c)
        elif self.options.damping is None:
            self.weighting = self.weighting._replace(damping=self._more_damping(safe))
        else:
            return False
        self._rollbacks += 1
        return True

    def _remedy(self, safe: Weighting) -> str:
        if self.options.c is None and self.options.damping is None:
            return "No damping helped, so the matrix may be indefinite; method='exact' decides that"
        assert safe.c is not None
        c, damping = _two_digits(safe.c, math.ceil), self._more_damping(safe)
        return f"Try c={c:g} with damping={damping:g}, or leave both unset to have stable ones chosen"


def _two_digits(value: float, rounding: Any) -> float:
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    return round(rounding(value / unit) * unit, 12)
