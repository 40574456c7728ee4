"""How a model stores its tables: each distinct one once, and a structured one by its parameters."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from distbp.arrays import as_array
from distbp.errors import InputError
from partitioners._core.segments import lengths, pointers, select

DENSE, NOISY_OR, PARITY = range(3)


@dataclass(frozen=True, eq=False)
class NoisyOr:
    """The distribution of a binary child, the last of the scope, given any number of binary parents.

    A parent in state 1 puts the child in state 1 with the probability of its strength, and so does the
    `leak`, all independently.

    Examples
    --------
    >>> NoisyOr([0.5, 0.75]).table(3)[1, 1].round(3).tolist()
    [0.125, 0.875]
    """

    kind: ClassVar[int] = NOISY_OR

    strengths: Any
    leak: float = 0.0

    def parameters(self, width: int) -> np.ndarray:
        """Return the strengths and then the leak, checked for a scope of `width` variables."""
        strengths, leak = as_array(self.strengths, "strengths"), as_array(self.leak, "leak")
        if strengths.shape != (width - 1,) or leak.ndim:
            raise InputError(
                f"a NoisyOr over {width} variables needs {width - 1} strengths, one for each parent, and one "
                f"leak, not the shapes {strengths.shape} and {leak.shape}; the child is last in the scope"
            )
        both = np.append(strengths, leak).astype(np.float64)
        for wrong in both[~((both >= 0) & (both <= 1))][:1]:
            raise InputError(f"the strengths and the leak of a NoisyOr are probabilities, but one is {wrong}")
        return both

    def entries(self, states: np.ndarray) -> np.ndarray:
        """Return the entries for states of the scope, which is the first axis."""
        with np.errstate(divide="ignore"):
            logs = np.log1p(-self.parameters(len(states)))
        off = sum(np.where(on, log, 0.0) for on, log in zip([*states[:-1], 1], logs, strict=True))
        return np.where(states[-1], 0.0 - np.expm1(off), np.exp(off))

    def table(self, width: int) -> np.ndarray:
        """Return the whole table."""
        return self.entries(np.indices([2] * width, np.int8))


@dataclass(frozen=True)
class Parity:
    """A check on any number of binary variables: 1 if an even number of them are in state 1, and else 0.

    Examples
    --------
    >>> Parity().table(2).tolist()
    [[1.0, 0.0], [0.0, 1.0]]
    """

    kind: ClassVar[int] = PARITY

    def parameters(self, width: int) -> np.ndarray:
        """Return a placeholder for each variable, so that all structured factors are stored alike."""
        return np.zeros(width)

    def entries(self, states: np.ndarray) -> np.ndarray:
        """Return the entries for states of the scope, which is the first axis."""
        return 1.0 - states.sum(axis=0) % 2

    def table(self, width: int) -> np.ndarray:
        """Return the whole table."""
        return self.entries(np.indices([2] * width, np.int8))


class Tables(NamedTuple):
    """Factor f has table t = `ids[f]`, of kind `kinds[t]`, stored in `values[ptr[t]:ptr[t + 1]]`."""

    ptr: np.ndarray
    values: np.ndarray
    kinds: np.ndarray
    ids: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray, count: int, kind: int = DENSE) -> "Tables":
        """Return the tables of `count` factors: a row for each, or one row that all share."""
        index = np.arange(count) if len(rows) == count else np.zeros(count, np.int64)
        ptr = np.arange(len(rows) + 1) * rows.shape[1]
        return cls(ptr, rows.reshape(-1), np.full(len(rows), kind, np.int8), index)

    @classmethod
    def dense(cls, ptr: np.ndarray, values: np.ndarray) -> "Tables":
        """Return a table for each factor."""
        return cls(ptr, values, np.zeros(len(ptr) - 1, np.int8), np.arange(len(ptr) - 1))

    @classmethod
    def joined(cls, parts: Sequence["Tables"]) -> "Tables":
        """Return a copy of the tables of several lists of factors, one after another."""
        parts = [cls.dense(np.zeros(1, np.int64), np.empty(0)), *parts]
        firsts = pointers([len(part.kinds) for part in parts])
        return cls(
            pointers(np.concatenate([lengths(part.ptr) for part in parts])),
            np.concatenate([part.values for part in parts]),
            np.concatenate([part.kinds for part in parts]),
            np.concatenate([part.ids + first for part, first in zip(parts, firsts, strict=False)]),
        )

    @property
    def structured(self) -> bool:
        return bool(self.kinds.any())

    def selected(self, factors: np.ndarray) -> "Tables":
        """Return the tables of some factors."""
        used, index = np.unique(self.ids[factors], return_inverse=True)
        return Tables(*select(self.ptr, self.values, used), self.kinds[used], index)

    def numbers(self, factor: int) -> np.ndarray:
        """Return a view of a factor's entries or parameters."""
        return self.values[self.ptr[self.ids[factor]] : self.ptr[self.ids[factor] + 1]]

    def structure(self, factor: int) -> NoisyOr | Parity | None:
        """Return a structured factor as it was given."""
        kind, numbers = self.kinds[self.ids[factor]], self.numbers(factor)
        if kind == NOISY_OR:
            return NoisyOr(numbers[:-1], numbers[-1])
        return Parity() if kind == PARITY else None

    def ranges(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each table's least positive number, or 1 if it has none, and its largest."""
        least = np.minimum.reduceat(np.where(self.values > 0, self.values, np.inf), self.ptr[:-1])
        return np.where(least < np.inf, least, 1.0), np.maximum.reduceat(self.values, self.ptr[:-1])
