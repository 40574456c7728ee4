"""Factors as flat arrays, and the one operation that slices, drops and reorders their variables."""

from typing import NamedTuple

import numpy as np
from numba import uint64 as u64

from partitioners._core.grouping import group_by
from partitioners._core.interruption import poll_before
from partitioners._core.jit import kernel
from partitioners._core.segments import lengths, owners, pointers


class Factors(NamedTuple):
    """Factor f has the variables `scopes[scope_ptr[f]:scope_ptr[f + 1]]`, the last of them fastest in its
    table `values[table_ptr[f]:table_ptr[f + 1]]`. Integers are int64.
    """

    cardinalities: np.ndarray
    scope_ptr: np.ndarray
    scopes: np.ndarray
    table_ptr: np.ndarray
    values: np.ndarray

    @property
    def variable_count(self) -> int:
        return len(self.cardinalities)

    @property
    def factor_count(self) -> int:
        return len(self.scope_ptr) - 1

    @property
    def arities(self) -> np.ndarray:
        return lengths(self.scope_ptr)

    def extended(self, arities: np.ndarray, scopes: np.ndarray, values: np.ndarray | None) -> "Factors":
        """Return these factors followed by new ones; without `values` their tables are all ones."""
        sizes = joint_sizes(self.cardinalities, pointers(arities), scopes).astype(np.int64)
        return Factors(
            self.cardinalities,
            np.concatenate([self.scope_ptr, self.scope_ptr[-1] + np.cumsum(arities)]),
            np.concatenate([self.scopes, scopes]),
            np.concatenate([self.table_ptr, self.table_ptr[-1] + np.cumsum(sizes)]),
            np.concatenate([self.values, np.ones(sizes.sum()) if values is None else values]),
        )

    def log_value(self, states: np.ndarray) -> float:
        """Return the log of the product of the factors at an assignment."""
        with np.errstate(divide="ignore"):
            return float(np.log(_entries_at(self, np.asarray(states, np.int64))).sum())

    def renumbered(self, order: np.ndarray) -> "Factors":
        """Return the factors with variable `order[k]` called k, and every scope ascending."""
        rank = np.empty_like(order)
        rank[order] = np.arange(len(order))
        allowed = np.ones(self.cardinalities.sum(), np.bool_)
        return restrict(self, allowed, rank[self.scopes], self.cardinalities[order])


@kernel
def _entries_at(factors: Factors, states: np.ndarray) -> np.ndarray:
    entries = np.empty(len(factors.scope_ptr) - 1, np.float64)
    for f in range(len(entries)):
        index = 0
        for k in range(factors.scope_ptr[f], factors.scope_ptr[f + 1]):
            index = index * factors.cardinalities[factors.scopes[k]] + states[factors.scopes[k]]
        entries[f] = factors.values[factors.table_ptr[f] + index]
    return entries


@kernel(allocates=False)
def copy_spans(
    source: np.ndarray, starts: np.ndarray, target: np.ndarray, places: np.ndarray, counts: np.ndarray
) -> None:
    """Copy source[starts[k]:][:counts[k]] to target[places[k]:] for each k."""
    for k in range(len(counts)):
        at, to = u64(starts[k]), u64(places[k])
        for j in range(u64(counts[k])):
            target[to + j] = source[at + j]


@kernel
def joint_sizes(cardinalities: np.ndarray, ptr: np.ndarray, variables: np.ndarray) -> np.ndarray:
    """Return the number of joint states of each scope, as floats, which cannot overflow."""
    sizes = np.empty(len(ptr) - 1, np.float64)
    for s in range(len(sizes)):
        sizes[s] = 1.0
        for k in range(ptr[s], ptr[s + 1]):
            sizes[s] *= cardinalities[variables[k]]
    return sizes


def transpose(ptr: np.ndarray, items: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each of `count` items, the ascending segments that hold it: pointers and segments."""
    starts, places = group_by(items, count)
    return starts.astype(np.int64), owners(ptr)[places]


def positions(keys: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each of `count` keys, its ascending positions: pointers and positions."""
    starts, places = group_by(keys, count)
    return starts.astype(np.int64), places.astype(np.int64)


def primal_graph(count: int, ptr: np.ndarray, scopes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the adjacency of the graph that joins variables which share a scope."""
    poll_before(len(scopes))
    indptr = np.zeros(count + 1, np.int64)
    indices = np.empty(int((lengths(ptr) ** 2).sum()), np.int64)
    _join_scopes(ptr, scopes, *transpose(ptr, scopes, count), np.full(count, -1), indptr, indices)
    return indptr, indices[: indptr[-1]]


@kernel(allocates=False)
def _join_scopes(
    ptr: np.ndarray,
    scopes: np.ndarray,
    holder_ptr: np.ndarray,
    holders: np.ndarray,
    mark: np.ndarray,
    indptr: np.ndarray,
    indices: np.ndarray,
) -> None:
    used = 0
    for v in range(len(mark)):
        mark[v] = v
        for h in range(holder_ptr[v], holder_ptr[v + 1]):
            for k in range(ptr[holders[h]], ptr[holders[h] + 1]):
                if mark[scopes[k]] != v:
                    mark[scopes[k]], indices[used] = v, scopes[k]
                    used += 1
        indptr[v + 1] = used


def restrict(factors: Factors, allowed: np.ndarray, names: np.ndarray, cardinalities: np.ndarray) -> Factors:
    """Keep only the `allowed` states, and give each scope entry its new name, with scopes ascending.

    An entry named -1 is dropped: its variable is held at its first allowed state. `cardinalities` are
    those of the new variables.
    """
    poll_before(len(names), len(factors.values))
    kept = names >= 0
    scope_ptr = pointers(kept)[factors.scope_ptr]
    scopes = names[kept]
    table_ptr = pointers(joint_sizes(cardinalities, scope_ptr, scopes).astype(np.int64))
    result = Factors(cardinalities, scope_ptr, scopes, table_ptr, np.empty(table_ptr[-1]))
    state_ptr = pointers(factors.cardinalities)
    states = np.flatnonzero(allowed)
    states -= state_ptr[owners(state_ptr)[states]]
    source = np.empty(lengths(table_ptr).max(initial=1), np.int64)
    axes = np.empty((2, 64), np.int64)
    _gather(factors, pointers(allowed)[state_ptr], states, names, result, source, *axes)
    return result


@kernel(allocates=False)
def _gather(
    old: Factors,
    state_ptr: np.ndarray,
    states: np.ndarray,
    names: np.ndarray,
    new: Factors,
    source: np.ndarray,
    strides: np.ndarray,
    variables: np.ndarray,
) -> None:
    # A new table's entries are old.values[source], and `source` grows by one variable at a time, fastest
    # variable first.
    for f in range(len(new.table_ptr) - 1):
        first, count, stride, base = new.scope_ptr[f], 0, 1, old.table_ptr[f]
        for k in range(old.scope_ptr[f + 1] - 1, old.scope_ptr[f] - 1, -1):
            v = old.scopes[k]
            base += stride * states[state_ptr[v]]
            if names[k] >= 0:
                at = count
                while at and new.scopes[first + at - 1] > names[k]:
                    new.scopes[first + at] = new.scopes[first + at - 1]
                    strides[at], variables[at] = strides[at - 1], variables[at - 1]
                    at -= 1
                new.scopes[first + at], strides[at], variables[at] = names[k], stride, v
                count += 1
            stride *= old.cardinalities[v]
        source[0], size = base, 1
        for k in range(count - 1, -1, -1):
            begin, end = state_ptr[variables[k]], state_ptr[variables[k] + 1]
            for s in range(1, end - begin):
                shift = strides[k] * (states[begin + s] - states[begin])
                for j in range(size):
                    source[s * size + j] = source[j] + shift
            size *= end - begin
        for j in range(size):
            new.values[new.table_ptr[f] + j] = old.values[source[j]]
