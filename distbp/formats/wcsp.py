"""The WCSP format of weighted constraint networks, where every cost function is a plain table."""

import math
import re

import numpy as np

from distbp.discrete.model.network import MAX_STATES
from distbp.discrete.model.scopes import ScopeError, table_sizes
from distbp.discrete.model.weighted import LARGEST_COST, WeightedModel
from distbp.formats.extensions import PathLike
from distbp.formats.files import fault, quoted, read_whole
from distbp.formats.numbers import Numbers, parse_numbers
from partitioners._core.segments import pointers

_NAME = re.compile(r"\s*\S*")
_KEYWORD = re.compile(r"-1\s+([A-Za-z<>=]\S*)")
# A default cost makes a table of any size from a few numbers.
_MOST_ENTRIES = 1 << 28


def read_wcsp(path: PathLike) -> WeightedModel:
    text = read_whole(path)
    name = _NAME.match(text)
    assert name is not None
    if keyword := _KEYWORD.search(text, name.end()):
        line = text.count("\n", 0, keyword.start(1)) + 1
        raise fault(path, line, f"the cost function {quoted(keyword[1])} is no table; list its tuples")
    numbers = parse_numbers(text[name.end() :], path, name[0].count("\n") + 1)
    count, _, functions = _take(numbers, 0, 3, "the header").tolist()
    counts = _take(numbers, 4, count, "the numbers of states")
    if not count or not 1 <= counts.min() <= counts.max() <= MAX_STATES or counts.sum() > _MOST_ENTRIES:
        raise numbers.fault(4, f"a model needs variables, each of 1 to {MAX_STATES:,} states")
    forbidden = numbers.values[3]
    at, entries = 4 + count, 0
    scopes, tables = [np.empty(0, np.int64)], [np.empty(0)]
    for f in range(functions):
        scope, table, at = _function(numbers, at, f, counts, _MOST_ENTRIES - entries)
        table[table >= forbidden] = np.inf
        if table.max(initial=0, where=table < np.inf) > LARGEST_COST:
            raise numbers.fault(at - 1, f"function {f} has a cost above {LARGEST_COST:g}; divide the costs")
        scopes.append(scope)
        tables.append(table)
        entries += len(table)
    if at < len(numbers.values):
        raise numbers.fault(at, f"numbers go on after the last of the {functions} declared functions")
    scope_ptr = pointers([len(scope) for scope in scopes[1:]])
    return WeightedModel.from_costs(counts, scope_ptr, np.concatenate(scopes), np.concatenate(tables))


def _take(numbers: Numbers, at: int, count: int, what: str) -> np.ndarray:
    _require(numbers, at + count, what)
    return numbers.whole(slice(at, at + count), what)


def _require(numbers: Numbers, count: int, what: str) -> None:
    if count > len(numbers.values):
        raise numbers.fault(count, f"the file ends within {what}; is it cut short?")


def _function(
    numbers: Numbers, at: int, f: int, counts: np.ndarray, room: int
) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the scope and the costs of the function at `at`, and where the next begins."""
    arity = int(_take(numbers, at, 1, f"the arity of function {f}")[0])
    scope = _take(numbers, at + 1, arity, f"the scope of function {f}")
    try:
        table_sizes(counts, np.array([0, arity]), scope)
    except ScopeError as error:
        raise numbers.fault(at, str(error).replace("factor 0", f"function {f}")) from None
    shape = counts[scope].tolist()
    if math.prod(shape) > room:
        raise numbers.fault(at, f"with function {f}, the tables have more than {_MOST_ENTRIES:,} entries")
    first = at + arity + 3
    listed = int(_take(numbers, first - 1, 1, f"the number of tuples of function {f}")[0])
    end = first + listed * (arity + 1)
    _require(numbers, end, f"the tuples of function {f}")
    places = np.arange(first, end).reshape(listed, arity + 1)
    states = numbers.whole(places[:, :-1].ravel(), "a state").reshape(listed, arity)
    for wrong in places[:, :-1][states >= shape][:1]:
        raise numbers.fault(wrong, f"function {f} names a state that its variable lacks")
    priced = np.append(first - 2, places[:, -1])
    costs = numbers.values[priced]
    for wrong in priced[(costs < 0) | (costs != np.floor(costs))][:1]:
        raise numbers.fault(
            wrong, f"expected a cost, a whole number from 0 up, found {numbers.values[wrong]:g}"
        )
    table = np.full(math.prod(shape), costs[0])
    table[states @ np.array([math.prod(shape[k + 1 :]) for k in range(arity)], np.int64)] = costs[1:]
    return scope, table, end
