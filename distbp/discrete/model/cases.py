"""Tables of cases as users give them, checked against a model and put into indices."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from distbp.arrays import as_array
from distbp.discrete.model.evidence import is_missing
from distbp.discrete.model.names import Index
from distbp.discrete.model.network import Model
from distbp.errors import InputError


def resolve_cases(model: Model, cases: Any) -> np.ndarray:
    """Return a row of states for each case, with -1 where a variable is unobserved.

    `cases` is a DataFrame, a list of mappings, or such an array itself.

    Examples
    --------
    >>> model = Model({"rain": ["no", "yes"], "grass": ["dry", "wet"]}, [])
    >>> resolve_cases(model, [{"grass": "wet"}, {"rain": "no", "grass": None}]).tolist()
    [[-1, 1], [0, -1]]
    """
    if hasattr(cases, "columns") and hasattr(cases, "iloc"):
        columns = ((key, *_distinct(column)) for key, column in cases.items())
        states = from_columns(model, len(cases), columns)
    elif isinstance(cases, Sequence) and all(isinstance(case, Mapping) for case in cases):
        states = _from_mappings(model, cases)
    elif isinstance(cases, list | tuple | np.ndarray):
        states = _from_array(model, cases)
    else:
        raise InputError(
            "cases must be a pandas DataFrame, a list of mappings or an array of state indices, "
            f"not a {type(cases).__name__}; read_cases reads them from a file"
        )
    if not len(states):
        raise InputError("there are no cases")
    model.check_observed(states)
    return states


def from_columns(
    model: Model,
    count: int,
    columns: Iterable[tuple[Any, np.ndarray, Sequence[Any]]],
    place: Callable[[int], str] = "case {}".format,
) -> np.ndarray:
    """Return the states of `count` cases. A column is a variable, each case's code, and the codes' values.

    The code -1 is unobserved. `place` names a case in a message.
    """
    states, seen = np.full((model.n_variables, count), -1, np.int32), set()
    for key, codes, values in columns:
        try:
            v = model.index(key)
        except InputError as error:
            raise InputError(f"{error} Leave out the columns that are not variables.") from None
        if v in seen:
            raise InputError(f"the cases have two columns for variable {model.name(v)!r}")
        seen.add(v)
        lookup = np.full(len(values) + 1, -1, np.int32)
        for code, value in enumerate(values):
            lookup[code] = _state(model, v, value, partial(_first_place, place, codes, code))
        states[v] = lookup[codes]
    return np.ascontiguousarray(states.T)


def _first_place(place: Callable[[int], str], codes: np.ndarray, code: int) -> str:
    return place(int(np.argmax(codes == code)))


def _distinct(column: Any) -> tuple[np.ndarray, list[Any]]:
    try:
        codes, values = column.factorize()
    except TypeError:
        raise InputError(f"column {column.name!r} must hold one state in each cell") from None
    # pandas takes True and 1 for one value, though they may pick different states.
    if column.dtype == object and any(not isinstance(value, str) for value in values):
        cells = column.tolist()
        return np.where(codes < 0, -1, np.arange(len(cells))), cells
    return codes, list(values.to_numpy())


def _state(model: Model, v: int, value: Any, place: Callable[[], str]) -> int:
    if is_missing(model, v, value):
        return -1
    try:
        if isinstance(value, Mapping | list | tuple | np.ndarray):
            raise InputError("a case holds states; give soft evidence as evidence, for all cases")
        # A column of whole numbers with a gap in it holds floats.
        if isinstance(value, float | np.floating) and float(value).is_integer():
            value = int(value)
        return model.state_index(v, value)
    except InputError as error:
        raise InputError(f"{place()}: {error}") from None


def _from_mappings(model: Model, cases: Sequence[Mapping[Any, Any]]) -> np.ndarray:
    states = np.full((len(cases), model.n_variables), -1, np.int32)
    known: dict[tuple[Any, ...], tuple[int, int]] = {}
    for number, case in enumerate(cases):
        pairs = []
        for key, value in case.items():
            # The types tell True from 1, and an Index from a number.
            cell = key, type(key), value if value.__hash__ else None, type(value)
            if (pair := known.get(cell)) is None:
                v = model.index(key)
                pair = known[cell] = v, _state(model, v, value, partial("case {}".format, number))
            pairs.append(pair)
        row = dict(pairs)
        if len(row) < len(pairs):
            raise InputError(f"case {number} gives a variable twice")
        states[number, list(row)] = list(row.values())
    return states


def _from_array(model: Model, cases: Any) -> np.ndarray:
    array = as_array(cases, "an array of cases")
    if array.ndim != 2 or array.shape[1] != model.n_variables or array.dtype.kind == "b":
        raise InputError(
            f"an array of cases needs a row of {model.n_variables} state indices for each case, "
            f"not {array.dtype} of shape {array.shape}"
        )
    array = np.where(np.isnan(array), -1, array) if array.dtype.kind == "f" else array
    wrong = (array < -1) | (array >= model.cardinalities)
    if array.dtype.kind == "f":
        wrong |= array != np.floor(array)
    if wrong.any():
        case, v = np.argwhere(wrong)[0]
        raise InputError(
            f"case {case}: variable {model.name(Index(v))!r} has the states 0 to "
            f"{model.cardinalities[v] - 1}, and -1 for unobserved, not {array[case, v]}"
        )
    return np.array(array, np.int32, order="C")
