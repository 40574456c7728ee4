"""Answers about a discrete model: UAI's MAR, PR and MAP files, JSON and CSV."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from distbp.discrete.model.network import Model
from distbp.errors import InputError
from distbp.formats.extensions import ASSIGNMENT, MARGINALS, SCORES, PathLike, checked_extension, extension
from distbp.formats.files import write_text, writing
from distbp.formats.json_files import write_json
from distbp.formats.numbers import number_lines, number_rows
from distbp.formats.numpy_files import write_npy
from distbp.formats.spreadsheet import as_text, write_csv
from partitioners._core.segments import pointers


def write_marginals(path: PathLike, result: Any) -> None:
    """Write a result of `distbp.marginals` as ``.MAR``, ``.json`` or ``.csv``, or its log10 Z as ``.PR``.

    With cases, a CSV file has a row for each: its probabilities, and its natural log Z.

    Examples
    --------
    >>> import pathlib, tempfile, distbp
    >>> result = distbp.marginals(Model([2], [([0], [1, 1])]))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     write_marginals(f"{folder}/coin.MAR", result)
    ...     pathlib.Path(folder, "coin.MAR").read_text().split()
    ['MAR', '1', '2', '0.5', '0.5']
    """
    kind, model = checked_extension(path, MARGINALS), result.model
    if result.probabilities.ndim > 1 and checked_extension(path, SCORES) == ".csv":
        _write_cases(path, result)
    elif kind == ".pr":
        if math.isnan(result.log_z):
            raise InputError(f"{path}: this run gave no probability of the evidence to write")
        write_text(path, f"PR\n{float(result.log_z) / math.log(10)!r}\n")
    elif kind == ".mar":
        if result.variables != list(range(model.n_variables)):
            raise InputError(f"{path}: a MAR file lists every variable; leave out the query, or write .csv")
        rows = number_rows(result.probabilities, pointers(model.cardinalities)[1:], " ").splitlines()
        body = b"".join([b" %d %s" % pair for pair in zip(model.cardinalities.tolist(), rows, strict=True)])
        with writing(path) as stream:
            stream.write(b"MAR\n%d%s\n" % (model.n_variables, body))
    elif kind == ".json":
        write_json(path, result.to_dict())
    else:
        write_csv(path, ("variable", "state", "probability"), _cells(result))


def write_assignment(path: PathLike, result: Any, model: Model | None = None) -> None:
    """Write a result of `distbp.most_probable` as ``.MAP``, ``.MPE``, ``.npy``, ``.json`` or ``.csv``.

    A marginal MAP goes to ``.MMAP`` in place of the first two. JSON and CSV use the names of `model`, if it
    is given and has any.
    """
    kind = checked_extension(path, ASSIGNMENT)
    states, query = result.assignment.ravel(), getattr(result, "query", None)
    check_task(path, query is not None)
    variables = query or range(len(states))
    if kind == ".npy":
        write_npy(path, result.assignment)
    elif kind in (".map", ".mpe", ".mmap"):
        words = np.c_[query, states[list(query)]].ravel() if query else states
        with writing(path) as stream:
            stream.write(f"{kind[1:].upper()}\n".encode())
            stream.write(number_rows(np.append(len(variables), words), np.array([len(words) + 1]), " "))
    elif model is not None and model.names:
        chosen = {model.name(v): model.state_names(v)[states[v]] for v in variables}
        if kind == ".json":
            write_json(path, {**result.to_dict(vectors=False), "assignment": chosen})
        else:
            write_csv(path, ("variable", "state"), (tuple(map(as_text, pair)) for pair in chosen.items()))
    elif kind == ".json":
        write_json(path, {**result.to_dict(vectors=False), "assignment": result.assignment})
    else:
        write_csv(path, ("variable", "state"), zip(variables, states[list(variables)].tolist(), strict=True))


def check_task(path: PathLike, marginal: bool) -> None:
    """Refuse a UAI answer file of the other task: MAP for a `marginal` MAP, or the reverse."""
    kind = extension(path)
    if kind in ((".map", ".mpe") if marginal else (".mmap",)):
        remedy = "write a marginal MAP to .MMAP" if marginal else "give a query, or write to .MAP"
        raise InputError(f"{path} is for the answer of another task; {remedy}")


def _cells(result: Any) -> Iterator[tuple[str, str, str]]:
    model, numbers = result.model, iter(number_lines(result.probabilities).decode().split())
    for v in result.variables:
        name = as_text(model.name(v))
        for state in map(as_text, model.states[v]) if model.states else model.state_names(v):
            yield name, state, next(numbers)


def _write_cases(path: PathLike, result: Any) -> None:
    model = result.model
    header = [as_text(f"{model.name(v)}={state}") for v in result.variables for state in model.state_names(v)]
    rows = zip(result.probabilities.tolist(), result.log_z.tolist(), strict=True)
    cells = ([*([""] * len(row) if log_z == -math.inf else row), log_z] for row, log_z in rows)
    write_csv(path, [*header, "log_z"], cells)
