"""Carry a right-hand side to a method's form of the matrix, and judge the answers against the original."""

import math
from dataclasses import astuple

import numpy as np

from distbp.errors import InputError
from distbp.gaussian.conditioning import SAFE_EXPONENT, Conditioned
from distbp.gaussian.matrix import EPSILON, Matrix, Vector, read_only
from distbp.gaussian.stopping import StopRule


class InconsistentError(InputError):
    """The matrix is singular and b is not in its range."""

    def __init__(self, evidence: str) -> None:
        super().__init__(f"the matrix is singular and the system is inconsistent: {evidence}")


class System:
    """One right-hand side on a conditioned matrix. Its `b` and every `x` are in the shifted units."""

    def __init__(self, conditioned: Conditioned, b: Vector, rtol: float, atol: float) -> None:
        self.conditioned = conditioned
        sums = conditioned.judged.squares(b)
        self._exponent = 0
        if not all(2.0 ** (-2 * SAFE_EXPONENT) < total < 2.0 ** (2 * SAFE_EXPONENT) for total in sums):
            self._exponent = math.frexp(np.abs(b).max())[1]
            scaled_b = np.ldexp(b, -self._exponent) / conditioned.judged.diagonal
            self._exponent += math.frexp(np.abs(scaled_b).max())[1] // 2
            b = np.ldexp(b, -self._exponent)
            sums = conditioned.judged.squares(b)
        if not (np.isfinite(sums).all() and sums.all()):
            raise InputError(
                "the diagonal of the matrix spans more orders of magnitude than float64 can square"
            )
        self.b = read_only(b, np.float64)
        with np.errstate(over="ignore"):
            self.rule = StopRule.of(sums, rtol, float(np.ldexp(atol, -self._exponent)))
        if conditioned.original.floating is not None:
            self._check_consistent()

    def _check_consistent(self) -> None:
        null = self.conditioned.null_part(self.b)
        sums = self.conditioned.judged.squares(null)
        original = self.conditioned.original
        if self.rule.met(sums) or self.rule.error(sums) < max(1000 * EPSILON, 10 * original.rounding):
            return
        assert original.floating is not None
        node = int(np.argmax(np.abs(null)))
        members = original.floating == original.floating[node]
        total = np.ldexp(self.b[members].sum(), self._exponent)
        if not original.diagonal[node]:
            raise InconsistentError(f"row {node} is all zero, but b[{node}] = {total:.6g} (counting from 0)")
        raise InconsistentError(
            f"the rows of the {members.sum():,} nodes connected to node {node} each sum to zero, as a graph "
            f"Laplacian's do, so b must sum to zero there, but sums to {total:.6g}. Subtract its mean on "
            "each connected component, or add a small multiple of the identity to the matrix"
        )

    @property
    def pinned(self) -> bool:
        """Whether b lives in a few rows that are far heavier than the rest, as with precise observations."""
        diagonal = self.conditioned.judged.diagonal
        sample = np.sort(diagonal[:: 1 + len(diagonal) // 256])
        return bool(self.rule.b_norm > 1e5 * sample[len(sample) // 2] * self.rule.scaled_b_norm)

    def measure(self, x: Vector) -> Vector:
        """Return the sums of the true residual of `x`, on the caller's matrix."""
        return self.conditioned.judged.residual(x, np.empty(0), self.b)

    def for_method(
        self, form: Matrix, x: Vector | None, margin: float
    ) -> tuple[Vector, Vector | None, StopRule]:
        """Return b, the start and the rule on a method's `form` of the matrix; `margin` tightens the rule."""
        conditioned, b, unit = self.conditioned, self.b, 1.0
        floating = conditioned.original.floating
        if floating is not None or conditioned.original.given is not None:
            # The method's matrix is not quite the caller's, so its b is made to leave the true residual.
            b = b if x is None else self._residual(x)
            if floating is not None:
                b = b - conditioned.null_part(b)
                x = None if x is None else x - np.append(x[conditioned.ground], 0.0)[floating]
            b = b if x is None else b + conditioned.shifted.to_scipy() @ x
        if form.scale is not None:
            unit = self._unit(form.scale)
            b, x = b * form.scale * unit, None if x is None else x / form.scale * unit
        rtol, atol, b_norm, scaled_b_norm = astuple(self.rule)
        # A recursive residual would chase a smaller tolerance until it underflows.
        rule = StopRule(
            max(rtol * margin, EPSILON / 4), atol * margin * unit, b_norm * unit, scaled_b_norm * unit
        )
        return read_only(b, np.float64), None if x is None else read_only(x, np.float64), rule

    def from_method(self, x: Vector, scale: Vector | None) -> Vector:
        """Undo `for_method` on a solution. Of a Laplacian's many, this gives the shortest."""
        if scale is not None:
            x = x * scale / self._unit(scale)
        if self.conditioned.original.floating is None:
            return x
        x = x - self.conditioned.null_part(x)
        return x + self._level(x)

    def _level(self, x: Vector) -> Vector | float:
        """Return the constants that `x` lacks, where rows sum to zero only to single precision."""
        conditioned = self.conditioned
        null = conditioned.null_part(self._residual(x))
        if self.rule.met(conditioned.judged.squares(2 * null)):
            return 0.0
        sums = conditioned.judged.own.to_scipy() @ np.ones(len(x))
        leak, rounding = (
            conditioned.null_part(sums),
            1000 * EPSILON * conditioned.null_part(conditioned.judged.diagonal),
        )
        return np.divide(null, leak, out=np.zeros(len(x)), where=np.abs(leak) > rounding)

    def _residual(self, x: Vector) -> Vector:
        return self.b - self.conditioned.judged.own.to_scipy() @ x

    def _unit(self, scale: Vector) -> float:
        return 2.0 ** -math.frexp(np.abs(scale * self.b).max())[1]

    def from_caller(self, x: Vector) -> Vector:
        """Bring the caller's starting vector to the shifted units."""
        return np.ldexp(x, self.conditioned.exponent - self._exponent)

    def to_caller(self, x: Vector) -> Vector:
        """Bring a solution back to the caller's units, in memory that is the caller's to change."""
        exponent = self._exponent - self.conditioned.exponent
        if not exponent:
            return x if x.flags.writeable else x.copy()
        with np.errstate(over="ignore"):
            restored = np.ldexp(x, exponent)
        if x.any() and not np.finfo(np.float64).tiny / EPSILON < np.abs(restored).max() < np.inf:
            raise InputError("the solution lies outside the range of float64; rescale the matrix or b")
        return restored
