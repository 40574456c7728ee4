"""Answers about a discrete model: UAI's MAR, PR and MAP files, JSON and CSV."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distbp.discrete.model import Model, pointers
from distbp.errors import InputError
from distbp.formats.extensions import ASSIGNMENT, MARGINALS, PathLike, checked_extension
from distbp.formats.files import write_text, writing
from distbp.formats.json_files import write_json
from distbp.formats.numbers import number_rows
from distbp.formats.numpy_files import write_npy
from distbp.formats.spreadsheet import as_text, write_csv


def write_marginals(
    path: PathLike, model: Model, values: NDArray[np.float64], fields: Mapping[str, Any]
) -> None:
    """Write all marginals, laid end to end in `values`, as ``.MAR``, ``.json`` or ``.csv``, or ``.PR``.

    JSON also holds the result's `fields`. A PR file holds ``fields["log_z"]`` in base 10.
    """
    kind = checked_extension(path, MARGINALS)
    if kind == ".pr":
        if fields.get("log_z") is None or math.isnan(fields["log_z"]):
            raise InputError(f"{path}: this run gave no probability of the evidence to write")
        write_text(path, f"PR\n{float(fields['log_z']) / math.log(10)!r}\n")
    elif kind == ".mar":
        rows = number_rows(values, pointers(model.cardinalities)[1:], " ").splitlines()
        body = b"".join([b" %d %s" % pair for pair in zip(model.cardinalities.tolist(), rows, strict=True)])
        with writing(path) as stream:
            stream.write(b"MAR\n%d%s\n" % (model.n_variables, body))
    elif kind == ".json":
        write_json(path, {**fields, "marginals": dict(_named(model, values))})
    else:
        cells = (
            (as_text(name), as_text(state), p)
            for name, row in _named(model, values)
            for state, p in row.items()
        )
        write_csv(path, ("variable", "state", "probability"), cells)


def write_assignment(
    path: PathLike, model: Model | None, assignment: NDArray[Any], fields: Mapping[str, Any]
) -> None:
    """Write a state per variable as ``.MAP``, ``.npy``, ``.json`` or ``.csv``, by name if there are any."""
    kind, states = checked_extension(path, ASSIGNMENT), assignment.ravel()
    if kind == ".npy":
        write_npy(path, assignment)
    elif kind in (".map", ".mpe"):
        with writing(path) as stream:
            stream.write(f"{kind[1:].upper()}\n".encode())
            stream.write(number_rows(np.append(len(states), states), np.array([len(states) + 1]), " "))
    elif model is not None and model.names:
        chosen = {model.name(v): model.state_names(v)[s] for v, s in enumerate(states.tolist())}
        if kind == ".json":
            write_json(path, {**fields, "assignment": chosen})
        else:
            write_csv(path, ("variable", "state"), (tuple(map(as_text, pair)) for pair in chosen.items()))
    elif kind == ".json":
        write_json(path, {**fields, "assignment": assignment})
    else:
        write_csv(path, ("variable", "state"), enumerate(states.tolist()))


def _named(model: Model, values: NDArray[np.float64]) -> Iterator[tuple[str, dict[str, float]]]:
    remaining = iter(values.tolist())
    for v in range(model.n_variables):
        yield model.name(v), dict(zip(model.state_names(v), remaining, strict=False))
