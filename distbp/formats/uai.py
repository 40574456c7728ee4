"""The UAI format of models: sizes, scopes, then tables whose last scope variable runs fastest."""

import re

import numpy as np

from distbp.discrete.model.network import MAX_STATES, Indices, Model
from distbp.discrete.model.scopes import ScopeError, table_sizes
from distbp.errors import InputError
from distbp.formats.extensions import PathLike
from distbp.formats.files import fault, quoted, read_whole, writing
from distbp.formats.numbers import Numbers, number_lines, number_rows, parse_numbers
from distbp.formats.uai_orders import in_order
from partitioners._core.segments import pointers

_COMMENT_LINE = re.compile(r"(?m)^[ \t]*+[cC](?!\S).*")
_KIND = re.compile(r"(?:\s++|[#%].*+)*+([^\s#%]*)")


def read_uai(path: PathLike, table_order: str | None = None) -> Model:
    text = read_whole(path)
    text = _COMMENT_LINE.sub("", text) if "c" in text or "C" in text else text
    kind = _KIND.match(text)
    assert kind is not None
    line = text.count("\n", 0, kind.end()) + 1
    if kind[1].upper() not in ("BAYES", "MARKOV"):
        found = quoted(kind[1]) if kind[1] else "the end of the file"
        raise fault(path, line, f"expected BAYES or MARKOV, found {found}")
    numbers = parse_numbers(text[kind.end() :], path, line)
    cardinalities = _cardinalities(numbers)
    marks = _scope_marks(numbers, len(cardinalities) + 1)
    scope_ptr = marks - marks[0] - np.arange(len(marks))
    scope_vars = numbers.whole(np.delete(np.arange(marks[0], marks[-1]), marks[:-1] - marks[0]), "a variable")
    try:
        sizes = table_sizes(cardinalities, scope_ptr, scope_vars)
    except ScopeError as error:
        raise numbers.fault(marks[error.factor], str(error)) from None
    # A variable in no factor costs memory but no text.
    if np.delete(cardinalities, scope_vars).sum() > MAX_STATES:
        raise numbers.fault(1, f"the variables in no factor have more than {MAX_STATES:,} states, the limit")
    values = _tables(numbers, marks[-1], sizes)
    model = Model.from_flat(cardinalities, scope_ptr, scope_vars, values, bayesian=kind[1].upper() == "BAYES")
    return in_order(model, text, path, table_order)


def write_uai(path: PathLike, model: Model) -> None:
    factors = np.arange(model.n_factors)
    scopes = np.insert(model.scope_vars, model.scope_ptr[:-1], np.diff(model.scope_ptr))
    with writing(path) as stream:
        stream.write(f"{'BAYES' if model.bayesian else 'MARKOV'}\n{model.n_variables}\n".encode())
        stream.write(number_rows(model.cardinalities, np.array([model.n_variables]), " "))
        stream.write(f"{model.n_factors}\n".encode())
        stream.write(number_rows(scopes, model.scope_ptr[1:] + factors + 1, " "))
        sizes = number_lines(np.diff(model.table_ptr)).splitlines()
        tables = number_rows(model.values, model.table_ptr[1:], " ").splitlines()
        stream.write(b"".join([b"\n%s\n%s\n" % pair for pair in zip(sizes, tables, strict=True)]))


def _cut_short(numbers: Numbers, what: str) -> InputError:
    return numbers.fault(len(numbers.values), f"the file ends within {what}; is it cut short?")


def _count(numbers: Numbers, at: int, what: str) -> int:
    """Return a count of things that follow, each of which takes at least one number."""
    if at >= len(numbers.values):
        raise _cut_short(numbers, "its header")
    count = int(numbers.whole(slice(at, at + 1), f"the number of {what}")[0])
    if count >= len(numbers.values) - at:
        raise numbers.fault(at, f"{count:,} {what} are declared, more than the file holds; is it cut short?")
    return count


def _cardinalities(numbers: Numbers) -> Indices:
    cardinalities = numbers.whole(slice(1, 1 + _count(numbers, 0, "variables")), "a number of states")
    if not len(cardinalities):
        raise numbers.fault(0, "a model needs at least one variable")
    for v in np.flatnonzero((cardinalities < 1) | (cardinalities > MAX_STATES))[:1]:
        raise numbers.fault(
            1 + v, f"variable {v} has {cardinalities[v]} states; it needs 1 to {MAX_STATES:,}"
        )
    return cardinalities


def _scope_marks(numbers: Numbers, at: int) -> Indices:
    """Return where each scope's width stands among the numbers, and where the tables begin."""
    count = _count(numbers, at, "factors")
    number, end = numbers.values.item, len(numbers.values)
    at += 1
    marks = [at]
    for _ in range(count):
        if not 0 <= at < end:
            break
        at += 1 + max(0, int(number(at)))
        marks.append(min(at, end))
    numbers.whole(marks[:-1], "the size of a scope")
    if len(marks) <= count or at > end:
        raise _cut_short(numbers, f"the scope of factor {len(marks) - 1 - (at > end)}")
    return np.array(marks)


def _tables(numbers: Numbers, start: int, sizes: Indices) -> np.ndarray:
    marks, end = start + pointers(sizes + 1), len(numbers.values)
    present = marks[:-1][marks[:-1] < end]
    for f in np.flatnonzero(numbers.values[present] != sizes[: len(present)])[:1]:
        cause = f"expected {sizes[f]}, the size of factor {f}'s table, found {numbers.values[marks[f]]:.15g}"
        raise numbers.fault(marks[f], f"{cause}; a number is missing or extra here or just above")
    if marks[-1] > end:
        raise _cut_short(numbers, f"the table of factor {np.argmax(marks > end) - 1}")
    if marks[-1] < end:
        raise numbers.fault(marks[-1], f"numbers go on after the last of the {len(sizes)} declared tables")
    for at in start + np.flatnonzero(numbers.values[start:] < 0)[:1]:
        raise numbers.fault(
            at, f"{numbers.values[at]} is negative; tables hold potentials, not their logarithms"
        )
    return np.delete(numbers.values[start:], marks[:-1] - start)
