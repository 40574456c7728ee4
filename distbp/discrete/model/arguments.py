"""The checks of what a caller passes to make a `Model`, and its conversion to flat arrays."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from distbp.arrays import as_array
from distbp.discrete.model.tables import DENSE, NoisyOr, Parity, Tables
from distbp.errors import InputError
from partitioners._core.segments import pointers

Indices = NDArray[np.int64]


def declared(variables: Any) -> tuple[Any, Any, Any]:
    """Return the variables' numbers of states, and any names of them and of their states."""
    if not isinstance(variables, Mapping):
        return variables, None, None
    for name, states in variables.items():
        if isinstance(states, str) or not isinstance(states, int | np.integer | Sequence | np.ndarray):
            raise InputError(f"variable {name!r} needs a list of state names or a number of states")
    counts = [s if isinstance(s, int | np.integer) else len(s) for s in variables.values()]
    if all(isinstance(s, int | np.integer) for s in variables.values()):
        return counts, list(variables), None
    states = [range(s) if isinstance(s, int | np.integer) else s for s in variables.values()]
    return counts, list(variables), states


def listed_factors(
    factors: Any, cardinalities: Indices, find: Callable[[Any], int], name: Callable[[int], str]
) -> tuple[Indices, Indices, Tables]:
    """Return the scopes' pointers and variables, and the tables, of pairs of a scope and a table."""
    scopes, index = [], []
    stored: list[tuple[int, NDArray[np.float64]]] = []
    places: dict[int, int] = {}
    for f, pair in enumerate(factors.items() if isinstance(factors, Mapping) else factors):
        keys, table = _scope_and_table(f, pair)
        scopes.append([find(key) for key in keys])
        kind, array = _checked_table(f, map(name, scopes[-1]), cardinalities[scopes[-1]], table)
        at = places.get(id(table))
        if at is None or kind != stored[at][0] or not _same(array, stored[at][1]):
            at = places[id(table)] = len(stored)
            stored.append((kind, array))
        index.append(at)
    tables = Tables(
        pointers([array.size for _, array in stored]),
        np.concatenate([np.empty(0), *(array.ravel() for _, array in stored)]),
        np.array([kind for kind, _ in stored], np.int8),
        np.array(index, np.int64),
    )
    flat = np.array([v for scope in scopes for v in scope], np.int64)
    return pointers([len(scope) for scope in scopes]), flat, tables


def grouped_factors(groups: Iterable[Any], cardinalities: Indices) -> tuple[Indices, Indices, Tables]:
    """Return the same for groups of like factors."""
    parts = [_flattened(cardinalities, g, *group) for g, group in enumerate(groups)]
    widths, scope_vars = (np.concatenate([np.empty(0, np.int64), *(p[k] for p in parts)]) for k in (0, 1))
    return pointers(widths), scope_vars, Tables.joined([p[2] for p in parts])


def _checked_table(
    factor: int, names: Iterable[str], shape: Indices, table: Any
) -> tuple[int, NDArray[np.float64]]:
    if isinstance(table, NoisyOr | Parity):
        return table.kind, _parameters(f"factor {factor}", table, shape)
    array = reals(table, f"the table of factor {factor}")
    if list(array.shape) != shape.tolist():
        raise InputError(
            f"factor {factor} over ({', '.join(names)}) needs a table of shape "
            f"{tuple(shape.tolist())}, one axis per variable, but has {array.shape}"
        )
    return DENSE, array


def _flattened(cardinalities: Indices, group: int, scopes: ArrayLike, tables: Any) -> tuple[Any, Any, Tables]:
    members = integers(scopes, "scopes")
    members = members[:, None] if members.ndim == 1 else members
    if members.ndim != 2:
        raise InputError(f"the scopes of group {group} need one row per factor, not shape {members.shape}")
    count, width = members.shape
    # An index out of range is reported with the scopes, once they are all known.
    wanted = cardinalities.take(members, mode="clip")
    if isinstance(tables, NoisyOr | Parity):
        rows = _parameters(f"group {group}", tables, wanted)[None]
        return np.full(count, width), members.ravel(), Tables.of(rows[:count], count, tables.kind)
    array = reals(tables, f"the tables of group {group}")
    if array.ndim != width and (array.ndim != width + 1 or len(array) != count):
        raise InputError(
            f"group {group} needs {count} tables of {width} axes, or a shared one, not {array.shape}"
        )
    shape = array.shape[array.ndim - width :]
    for f in np.flatnonzero((wanted != shape).any(axis=1))[:1]:
        raise InputError(
            f"factor {f} of group {group} needs a table of shape {tuple(wanted[f].tolist())}, not {shape}"
        )
    rows = array.reshape(count if array.ndim > width else 1, math.prod(shape))
    return np.full(count, width), members.ravel(), Tables.of(rows[:count], count)


def _parameters(owner: str, table: NoisyOr | Parity, counts: Indices) -> NDArray[np.float64]:
    if (counts != 2).any() or not counts.shape[-1]:
        raise InputError(f"{owner} is a {type(table).__name__}, which needs variables of two states each")
    try:
        return table.parameters(counts.shape[-1])
    except InputError as error:
        raise InputError(f"{owner}: {error}") from None


def _same(first: NDArray[np.float64], second: NDArray[np.float64]) -> bool:
    return first is second or np.array_equal(first, second)


def _scope_and_table(factor: int, pair: Any) -> tuple[Any, Any]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise InputError(f"factor {factor} must be a pair of a scope and a table")
    keys = [pair[0]] if isinstance(pair[0], str | int | np.integer) else pair[0]
    if not isinstance(keys, Sequence | np.ndarray):
        raise InputError(f"the scope of factor {factor} must be a list, in the order of its table's axes")
    return keys, pair[1]


def distinct_names(names: Iterable[Any], count: int, what: str) -> tuple[str, ...]:
    texts = tuple(map(str, names))
    if len(texts) != count:
        raise InputError(f"expected {count} {what}, found {len(texts)}")
    if len(set(texts)) != count:
        raise InputError(f"{Counter(texts).most_common(1)[0][0]!r} occurs twice among the {what}")
    return texts


def integers(given: ArrayLike, what: str) -> Indices:
    return as_array(given, what, "iu").astype(np.int64)


def reals(given: ArrayLike, what: str) -> NDArray[np.float64]:
    return as_array(given, what).astype(np.float64, copy=False)
