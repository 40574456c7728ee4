"""The linear solvers' test of the true residual r = b - Ax. The error of x has its own; see `accuracy`."""

import math
from typing import Any, NamedTuple

from distbp.gaussian.matrix.rows import EPSILON
from distbp.results import Reason
from distbp.runtime.block import Block, Step
from distbp.runtime.collectives import broadcast
from distbp.runtime.coordinator import Measurement, limit_reached

Sums = Any
"""One column's total over all blocks of what `BlockMatrix.squares` or `BlockMatrix.residual` returns."""

# A backward-stable answer leaves a residual of a few roundings of |A||x| + |b|.
_FLOOR = 4 * EPSILON
# A residual this far below `rtol` leaves x as good as elimination would, by default.
_CONCLUSIVE = 1e-7


class StopRule(NamedTuple):
    """Both ``|r| <= rtol |b|`` and ``|r / D| <= rtol |b / D|``, or else ``|r| <= atol``; D = diag(A)."""

    rtol: float
    atol: float
    b_norm: float
    scaled_b_norm: float

    @classmethod
    def of(cls, b_sums: Sums, rtol: float, atol: float = 0.0) -> "StopRule":
        """Build the rule from the sums of squares of the right-hand side, which must not be zero."""
        return cls(rtol, atol, math.sqrt(b_sums[0]), math.sqrt(b_sums[1]))

    def residual(self, sums: Sums) -> float:
        """Return ``|r| / |b|``, the figure that results and histories show."""
        return math.sqrt(sums[0]) / self.b_norm

    def error(self, sums: Sums) -> float:
        """Return the larger of the two relative residuals; NaN if either is."""
        scaled = math.sqrt(sums[1]) / self.scaled_b_norm
        return scaled if math.isnan(scaled) else max(self.residual(sums), scaled)

    def target(self, sums: Sums) -> float:
        """Return the `error` at which the rule will be met, if both residuals go on falling together."""
        norm = math.sqrt(sums[0])
        return max(self.rtol, self.error(sums) * self.atol / norm) if 0 < norm < math.inf else self.rtol

    def met(self, sums: Sums) -> bool:
        """Say whether the residual is small enough. NaN never is."""
        return self.error(sums) <= self.rtol or math.sqrt(sums[0]) <= self.atol

    @property
    def conclusive_error(self) -> float:
        """The `error` below which the error of x itself needs no estimate."""
        return max(_CONCLUSIVE * self.rtol, EPSILON)

    def conclusive(self, sums: Sums) -> bool:
        """Say whether the residual meets `atol`, or is so small that x needs no further test."""
        return self.error(sums) <= self.conclusive_error or math.sqrt(sums[0]) <= self.atol

    def backward_stable(self, sums: Sums) -> bool:
        """Say whether the residual is as near its own rounding as elimination would leave it."""
        return math.sqrt(sums[1]) <= 2 * _FLOOR * math.sqrt(sums[3]) < math.inf

    def at_floor(self, sums: Sums) -> bool:
        """Say whether each test that fails does so only by the rounding of the residual itself."""
        plain, scaled, plain_terms, scaled_terms = map(math.sqrt, sums[:4])
        return (
            math.isfinite(plain_terms + scaled_terms)
            and plain <= max(self.rtol * self.b_norm, _FLOOR * plain_terms)
            and scaled <= max(self.rtol * self.scaled_b_norm, _FLOOR * scaled_terms)
        )


def measurement(rule: StopRule, sums: Sums) -> Measurement:
    """Return what the coordinator needs to know of a residual's sums of squares."""
    return Measurement(rule.residual(sums), rule.met(sums), rule.error(sums) / max(rule.target(sums), 1e-17))


def spent(block: Block, iterations: int = 0, maxiter: int | None = None) -> Step[Reason | None]:
    """Return on every block the limit that block 0 finds reached, if any."""
    return (yield from broadcast(block, limit_reached(block.control, iterations, maxiter)))
