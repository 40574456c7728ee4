"""Carry right-hand sides to a method's form of the matrix, and judge the answers against the original."""

import numpy as np

from distbp.errors import InputError
from distbp.gaussian.errors import InconsistentError
from distbp.gaussian.matrix.equilibration import SAFE_EXPONENT, Operator
from distbp.gaussian.matrix.rows import EPSILON, Vector, read_only
from distbp.gaussian.stopping import StopRule, Sums
from distbp.runtime.block import Block, Step
from distbp.runtime.collectives import allreduce

Columns = slice | list[int]

_SAFE_SQUARE = 2.0 ** (2 * SAFE_EXPONENT)


class System:
    """A block's share of n x k right-hand sides, with a rule for each, which is None for one that is zero.

    Its `b` and every `x` are in shifted units: like the operator, each column is divided by a power of two.
    """

    b: Vector
    rules: list[StopRule | None]
    _units: Vector | None

    def __init__(self, block: Block, operator: Operator) -> None:
        self.operator = operator
        self._block = block

    @classmethod
    def of(cls, block: Block, operator: Operator, b: Vector, rtol: float, atol: float) -> Step["System"]:
        """Return the system for the caller's `b`, unless it is plain that it has no solution."""
        system = cls(block, operator)
        yield from system._take(b, rtol, atol)
        system._units = yield from system.units(operator.scale)
        if operator.null_space:
            yield from system._check_consistent()
        return system

    def _take(self, b: Vector, rtol: float, atol: float) -> Step[None]:
        self.operator.spread()
        self._exponents: Vector | None = None
        sums = yield from self._squares(b)
        atols = [atol] * len(sums)
        if not all(1 / _SAFE_SQUARE < total < _SAFE_SQUARE for pair in sums for total in pair):
            safe = ((np.array(sums) > 1 / _SAFE_SQUARE) & (np.array(sums) < _SAFE_SQUARE)).all(axis=1)
            largest = yield from self._largest(b)
            exponents = np.frexp(largest)[1]
            scaled = np.ldexp(b, -exponents) / self.operator.original.diagonal[:, None]
            exponents += np.frexp((yield from self._largest(scaled)))[1] // 2
            self._exponents = exponents = np.where(safe, 0, exponents)
            b = np.ldexp(b, -exponents)
            sums = yield from self._squares(b)
            if not (np.isfinite(sums).all() and np.array(sums)[largest > 0].all()):
                raise InputError(
                    "the diagonal of the matrix spans more orders of magnitude than float64 can square"
                )
            with np.errstate(over="ignore"):
                atols = np.ldexp(atol, -exponents).tolist()
        self.b = read_only(b, np.float64)
        self.zero_sums = [pair * 2 for pair in sums]
        self.rules = [StopRule.of(pair, rtol, atols[j]) if pair[0] else None for j, pair in enumerate(sums)]

    def _squares(self, v: Vector) -> Step[list[Sums]]:
        return (yield from allreduce(self._block, self.operator.original.squares(v))).T.tolist()

    def _largest(self, v: Vector) -> Step[Vector]:
        return (yield from allreduce(self._block, np.abs(v).max(axis=0, initial=0.0), np.maximum))

    def _null_part(self, v: Vector) -> Step[Vector]:
        assert self.operator.null_space
        return self.operator.null_space.means(self._block, v)

    def _check_consistent(self) -> Step[None]:
        null = yield from self._null_part(self.b)
        noise = max(1000 * EPSILON, 10 * self.operator.profile.rounding)
        for j, sums in enumerate((yield from self._squares(null))):
            rule = self.rules[j]
            if rule and not (rule.met(sums) or rule.error(sums) < noise):
                yield from self._name_inconsistency(j, np.abs(null[:, j]))

    def _name_inconsistency(self, column: int, null: Vector) -> Step[None]:
        """Raise on the block that owns the first node of the component whose b has the largest mean."""
        space, ids = self.operator.null_space, self.operator.ids
        assert space
        sums, sizes = yield from space.sums(self._block, self.b[:, [column]])
        largest = yield from allreduce(self._block, null.max(initial=0.0), max)
        first = ids[null == largest].min(initial=self.operator.profile.size - 1)
        node = yield from allreduce(self._block, first, min)
        for i in np.flatnonzero(ids == node):
            label = space.labels[i]
            total = np.ldexp(sums[label, 0], 0 if self._exponents is None else self._exponents[column])
            if not self.operator.symmetric.diagonal[i]:
                raise InconsistentError(
                    f"row {node} is all zero, but b[{node}] = {total:.6g} (counting from 0)"
                )
            raise InconsistentError(
                f"the rows of the {sizes[label, 0]:,.0f} nodes connected to node {node} each sum to zero, "
                f"as a graph Laplacian's do, so b must sum to zero there, but sums to {total:.6g}. Subtract "
                "its mean on each connected component, or fix the value of one node in each"
            )

    def measure(self, x: Vector, columns: Columns) -> Step[list[Sums]]:
        """Return the sums of the true residual of each column of `x`, on the caller's matrix."""
        matrix = self.operator.original
        ghosts = yield from matrix.halo.exchange(self._block, x)
        return (yield from allreduce(self._block, matrix.residual(x, ghosts, self.b[:, columns]))).T.tolist()

    def units(self, scale: Vector | None) -> Step[Vector | None]:
        """Return the power of two that brings each column near 1 once `scale` has equilibrated it."""
        if scale is None:
            return None
        return np.ldexp(1.0, -np.frexp((yield from self._largest(scale[:, None] * self.b)))[1])

    def for_method(self, x: Vector | None, columns: Columns) -> Step[tuple[Vector, Vector | None]]:
        """Return b and the start `x` on the operator's form."""
        operator, b = self.operator, self.b[:, columns]
        if operator.altered:
            # The method's matrix is not quite the caller's, so its b is made to leave the true residual.
            if x is not None:
                b = b - (yield from operator.original.times(self._block, x))
            if operator.fixed is not None:
                # The columns that the method's matrix lacks meet known values, and go to the right-hand side.
                step = self._with_fixed_values(np.zeros(b.shape), b)
                lifted = b - (yield from operator.original.times(self._block, step))
                lifted[operator.fixed] = b[operator.fixed]
                b = lifted
            if operator.null_space:
                b = b - (yield from self._null_part(b))
                if x is not None:
                    x = x - (yield from operator.null_space.spread(self._block, x, operator.ground))
            if x is not None:
                b = b + (yield from operator.symmetric.times(self._block, x))
        if operator.scale is not None and self._units is not None:
            b = b * operator.scale[:, None] * self._units[columns]
            x = None if x is None else x / operator.scale[:, None] * self._units[columns]
        return read_only(b, np.float64), None if x is None else read_only(x, np.float64)

    def _with_fixed_values(self, x: Vector, b: Vector) -> Vector:
        """Solve the Dirichlet rows for `b`, in the memory of `x`."""
        fixed = self.operator.fixed
        x[fixed] = b[fixed] / self.operator.original.diagonal[fixed, None]
        return x

    def rule_for_method(self, column: int, margin: float) -> StopRule:
        """Return a column's rule on the operator's form, tightened by `margin`."""
        rule = self.rules[column]
        assert rule
        unit = 1.0 if self._units is None else float(self._units[column])
        # A recursive residual would chase a smaller tolerance until it underflows.
        rtol = max(rule.rtol * margin, EPSILON / 4)
        return StopRule(rtol, rule.atol * margin * unit, rule.b_norm * unit, rule.scaled_b_norm * unit)

    def unscaled(self, x: Vector, columns: Columns) -> Vector:
        """Undo the equilibration of a method's `x`."""
        scale = self.operator.scale
        return x if scale is None or self._units is None else x * scale[:, None] / self._units[columns]

    def shortest(self, x: Vector, columns: Columns) -> Step[Vector]:
        """Of a Laplacian's many solutions, return the shortest. Dirichlet rows get their exact values."""
        if self.operator.fixed is not None:
            x = self._with_fixed_values(x.copy(), self.b[:, columns])
        if not self.operator.null_space:
            return x
        x = x - (yield from self._null_part(x))
        # Where rows sum to zero only to single precision, x still lacks a constant.
        matrix = self.operator.original
        null = yield from self._null_part(self.b[:, columns] - (yield from matrix.times(self._block, x)))
        rules = self.rules[columns] if isinstance(columns, slice) else [self.rules[j] for j in columns]
        squares = yield from self._squares(2 * null)
        lacking = [bool(rule and not rule.met(sums)) for rule, sums in zip(rules, squares, strict=True)]
        if not any(lacking):
            return x
        sums = yield from matrix.times(self._block, np.ones(matrix.size))
        leak, weight = np.hsplit((yield from self._null_part(np.column_stack([sums, matrix.diagonal]))), 2)
        return x + np.divide(
            null, leak, out=np.zeros(x.shape), where=(abs(leak) > 1000 * EPSILON * weight) & lacking
        )

    def _shifts(self) -> Vector | int:
        """Return the exponents that take x from the shifted units to the caller's."""
        return (
            -self.operator.exponent if self._exponents is None else self._exponents - self.operator.exponent
        )

    def from_caller(self, x: Vector) -> Vector:
        """Bring the caller's starting vectors to the shifted units, in memory of their own."""
        with np.errstate(over="ignore"):
            return np.ldexp(x, -self._shifts())

    def unshifted(self, x: Vector) -> Vector:
        """Undo `from_caller`."""
        if self._exponents is None and not self.operator.exponent:
            return x
        with np.errstate(over="ignore"):
            return np.ldexp(x, self._shifts())

    def to_caller(self, x: Vector) -> Step[Vector]:
        """Return solutions in the caller's units, or refuse those that float64 cannot hold."""
        restored = self.unshifted(x)
        if restored is not x:
            before, after = (yield from self._largest(x)), (yield from self._largest(restored))
            lost = (after <= np.finfo(np.float64).tiny / EPSILON) | (after == np.inf)
            if (lost & (before > 0) & (self._shifts() != 0)).any():
                raise InputError("the solution lies outside the range of float64; rescale the matrix or b")
        return restored
