"""Tables of costs as the search keeps them, and the reductions that leave the best assignments in place."""

import math
from typing import NamedTuple

import numpy as np

from distbp.discrete.gap import least_costs
from distbp.discrete.model.factors import Factors, positions, restrict
from distbp.discrete.model.simplify import Reduced
from partitioners._core.interruption import poll, poll_before
from partitioners._core.segments import lengths, owners, pointers, select, spans


class Network(NamedTuple):
    """What the kernels read. Table v is the costs of variable v alone, so `table_ptr` also numbers states.

    An entry is a place in `scopes`. `holders` lists each variable's entries in the larger tables.
    """

    scope_ptr: np.ndarray
    scopes: np.ndarray
    strides: np.ndarray
    factor: np.ndarray
    table_ptr: np.ndarray
    tables: np.ndarray
    holder_ptr: np.ndarray
    holders: np.ndarray

    @classmethod
    def of(cls, factors: Factors) -> "Network":
        count, ptr = factors.variable_count, factors.scope_ptr
        strides, factor = np.ones(len(factors.scopes), np.int64), owners(ptr)
        for k in range(2, int(factors.arities.max(initial=0)) + 1):
            at = ptr[1:][factors.arities >= k] - k
            strides[at] = strides[at + 1] * factors.cardinalities[factors.scopes[at + 1]]
        holder_ptr, holders = positions(factors.scopes[count:], count)
        tables = factors.table_ptr, factors.values
        return cls(ptr, factors.scopes, strides, factor, *tables, holder_ptr, holders + count)

    def energy(self, states: np.ndarray) -> float:
        places = np.add.reduceat(self.strides * states[self.scopes], self.scope_ptr[:-1])
        return float(self.tables[self.table_ptr[:-1] + places].sum())


class Recoding(NamedTuple):
    """Original variable v is in state `lookup[ptr[v] + s]` when variable `source[v]` is in state s.

    A source of -1 is always in state 0. Each variable here stands for the original one that it has `kept`.
    """

    source: np.ndarray
    ptr: np.ndarray
    lookup: np.ndarray
    kept: np.ndarray

    @classmethod
    def identity(cls, counts: np.ndarray) -> "Recoding":
        same = np.arange(len(counts))
        return cls(same, pointers(counts), spans(0 * same, counts), same)

    @classmethod
    def keeping(cls, state_ptr: np.ndarray, allowed: np.ndarray) -> "Recoding":
        """Keep only the `allowed` states, and the variables that have several."""
        ptr = pointers(allowed)[state_ptr]
        several = lengths(ptr) > 1
        lookup = np.flatnonzero(allowed) - state_ptr[:-1].repeat(lengths(ptr))
        return cls(np.where(several, np.cumsum(several) - 1, -1), ptr, lookup, np.flatnonzero(several))

    def assignment(self, states: np.ndarray) -> np.ndarray:
        return self.lookup[self.ptr[:-1] + np.append(states, 0)[self.source]]

    def states_of(self, assignment: np.ndarray) -> np.ndarray:
        """Return the states that give an assignment, or else states near it."""
        below = lengths(pointers(self.lookup < assignment.repeat(lengths(self.ptr)))[self.ptr])
        return np.minimum(below, lengths(self.ptr) - 1)[self.kept]

    def then(self, later: "Recoding") -> "Recoding":
        """Return this recoding followed by one of its own variables."""
        ptr, states = select(
            np.append(later.ptr, later.ptr[-1] + 1),
            np.append(later.lookup, 0),
            np.where(self.source < 0, len(later.source), self.source),
        )
        lookup = self.lookup[self.ptr[:-1].repeat(lengths(ptr)) + states]
        return Recoding(np.append(later.source, -1)[self.source], ptr, lookup, self.kept[later.kept])


class Costs(NamedTuple):
    """The energy is `offset` plus an entry of each table. The least entry of each is 0, and no two have one
    scope, so `offset` is a lower bound. The first tables are those of the variables alone.
    """

    factors: Factors
    offset: float
    recoding: Recoding

    @classmethod
    def of(cls, factors: Factors, offset: float, recoding: Recoding) -> "Costs":
        """Take any tables of costs whose scopes ascend."""
        poll_before(len(factors.scopes), len(factors.values))
        count = factors.variable_count
        if not count:
            empty = factors.table_ptr[:1]
            none = factors._replace(scope_ptr=empty, table_ptr=empty, values=factors.values[:0])
            return cls(none, offset + math.fsum(factors.values), recoding)
        constants = factors.values[factors.table_ptr[:-1][factors.arities == 0]]
        zeros = np.zeros(factors.cardinalities.sum())
        factors = _merged(factors.extended(np.ones(count, np.int64), np.arange(count), zeros))
        return cls(factors, offset + math.fsum(constants), recoding).levelled()

    @classmethod
    def of_logs(cls, reduced: Reduced, unit: float = 1.0) -> "Costs":
        """Take minus the logs of a model's tables, times `unit`. Its variables are in their first order."""
        with np.errstate(divide="ignore"):
            factors = reduced.factors._replace(values=-unit * np.log(reduced.factors.values))
        factors = factors.renumbered(np.arange(factors.variable_count))
        return cls.of(
            factors, -unit * reduced.log_scale, Recoding.keeping(reduced.state_ptr, reduced.allowed)
        )

    @property
    def state_ptr(self) -> np.ndarray:
        return self.factors.table_ptr[: self.factors.variable_count + 1]

    def levelled(self) -> "Costs":
        """Move each table's least entry into the offset, in place."""
        ptr, values = self.factors.table_ptr, self.factors.values
        least = least_costs(ptr, values)
        values -= least.repeat(lengths(ptr))
        return self._replace(offset=self.offset + math.fsum(least))

    def restricted(self, allowed: np.ndarray) -> "Costs":
        """Keep only the `allowed` states, of which each variable needs one."""
        step = Recoding.keeping(self.state_ptr, allowed)
        factors = restrict(
            self.factors, allowed, step.source[self.factors.scopes], lengths(step.ptr)[step.kept]
        )
        return Costs.of(factors, self.offset, self.recoding.then(step))

    def substituted(self) -> "Costs":
        """Remove variables that a hard constraint makes a function of one with no more states.

        Such a pair can change only together, which single moves would never find.
        """
        factors, counts = self.factors, self.factors.cardinalities
        finite = np.add.reduceat(factors.values < np.inf, factors.table_ptr[:-1], dtype=np.int64)
        leader = np.arange(len(counts))
        maps = {}
        taken: set[int] = set()
        pairs = np.flatnonzero(factors.arities == 2)
        for f in pairs[finite[pairs] <= counts[factors.scopes[factors.scope_ptr[pairs]]]].tolist():
            v, w = factors.scopes[factors.scope_ptr[f] :][:2].tolist()
            allowed = _table(factors, f) < np.inf
            if counts[v] <= counts[w] and allowed.sum(axis=1).max() == 1 and not {v, w} & taken:
                leader[w], maps[w] = v, allowed.argmax(axis=1)
                taken |= {v, w}
        if not maps:
            return self
        stays = leader == np.arange(len(counts))
        source, ptr = (np.cumsum(stays) - 1)[leader], pointers(counts[leader])
        lookup = spans(np.zeros_like(leader), lengths(ptr))
        for w, states in maps.items():
            lookup[ptr[w] : ptr[w + 1]] = states
        step = Recoding(source, ptr, lookup, np.flatnonzero(stays))
        return Costs.of(_recoded(factors, step, stays), self.offset, self.recoding.then(step))


def _table(factors: Factors, f: int) -> np.ndarray:
    shape = factors.cardinalities[factors.scopes[factors.scope_ptr[f] : factors.scope_ptr[f + 1]]]
    return factors.values[factors.table_ptr[f] : factors.table_ptr[f + 1]].reshape(shape)


def _recoded(factors: Factors, step: Recoding, stays: np.ndarray) -> Factors:
    touched = np.logical_or.reduceat(~stays[factors.scopes], factors.scope_ptr[:-1])
    scopes, tables = [], []
    for f in np.flatnonzero(touched).tolist():
        poll()
        old = factors.scopes[factors.scope_ptr[f] : factors.scope_ptr[f + 1]]
        scopes.append(sorted(set(step.source[old].tolist())))
        axes = [[-1 if u == step.source[v] else 1 for u in scopes[-1]] for v in old]
        places = [
            step.lookup[step.ptr[v] : step.ptr[v + 1]].reshape(a) for v, a in zip(old, axes, strict=True)
        ]
        tables.append(_table(factors, f)[tuple(places)].ravel())
    rest = np.flatnonzero(~touched)
    scope_ptr, members = select(factors.scope_ptr, factors.scopes, rest)
    kept = Factors(
        factors.cardinalities[stays],
        scope_ptr,
        step.source[members],
        *select(factors.table_ptr, factors.values, rest),
    )
    return kept.extended(np.array([len(s) for s in scopes]), np.concatenate(scopes), np.concatenate(tables))


def _merged(factors: Factors) -> Factors:
    """Add up the tables of each scope, in the order of their size and variables, and drop the constants."""
    arities = factors.arities
    target = np.zeros(factors.factor_count, np.int64)
    examples: list[np.ndarray] = []
    for arity in np.unique(arities[arities > 0]):
        alike = np.flatnonzero(arities == arity)
        key = np.zeros(len(alike), np.int64)
        for k in range(arity):
            key = key * factors.variable_count + factors.scopes[factors.scope_ptr[alike] + k]
            _, first, key = np.unique(key, return_index=True, return_inverse=True)
        target[alike] = key + sum(map(len, examples))
        examples.append(alike[first])
    chosen, sizes = np.concatenate(examples), lengths(factors.table_ptr)
    table_ptr = pointers(sizes[chosen])
    places = spans(np.where(arities > 0, table_ptr[target], table_ptr[-1]), sizes)
    values = np.bincount(places, factors.values)[: table_ptr[-1]]
    return Factors(
        factors.cardinalities, *select(factors.scope_ptr, factors.scopes, chosen), table_ptr, values
    )
