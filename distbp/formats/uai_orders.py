"""The orders in which pgmpy and pyAgrum write UAI tables, which are not the standard's."""

import re
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from distbp.discrete.model.network import Model
from distbp.errors import InputError
from distbp.formats.extensions import PathLike

_PGMPY_LAYOUT = re.compile(r"BAYES\r?\n(?:\d[\d ]*+\r?\n)++(?:\r?\n\d++\r?\n\d++[.e][-+.e\d ]*+)++\s*")
_PYAGRUM_SCOPE = re.compile(r"\d   # ")
_PYAGRUM_AXES = re.compile(r" # \{(\d{1,18}(?:, \d{1,18})*+)\}")

# How far from 1 a row may sum: in a network that pgmpy accepts, and once it is rounded to one decimal.
_PGMPY_SLACK = 0.011
_ROUNDED_SLACK = 0.25


def in_order(model: Model, text: str, path: PathLike, order: str | None) -> Model:
    """Return the model that `text` means, given the `model` that it is by the standard.

    Without an `order`, a file is refused if it shows signs of a writer whose order would change the model.
    """
    if order == "pgmpy":
        return _as_pgmpy(model)
    if order == "pyagrum":
        return _as_pyagrum(model, text, path)
    if order is None:
        if _commented_by_pyagrum(model, text) and not _same(model, _as_pyagrum(model, text, path)):
            raise order_needed(path, "pyAgrum", "comments")
        if _summed_by_pgmpy(model, text) and not _same(model, _as_pgmpy(model)):
            raise order_needed(path, "pgmpy", "row sums")
    return model


def order_needed(path: PathLike, writer: str, signs: str) -> InputError:
    return InputError(
        f"{path}: state the table order, with table_order='{writer.lower()}' in read_model or --table-order "
        f"{writer.lower()}. By its {signs} this file is from {writer}, which orders tables otherwise than "
        "the standard; if it is not, state 'standard'"
    )


def _commented_by_pyagrum(model: Model, text: str) -> bool:
    comment = _PYAGRUM_SCOPE if model.bayesian else _PYAGRUM_AXES
    return "#" in text and len(comment.findall(text)) >= model.n_factors


def _summed_by_pgmpy(model: Model, text: str) -> bool:
    if not model.bayesian or model.n_factors != model.n_variables:
        return False
    error = 0.0
    for table in _child_slowest(model):
        error = max(error, abs(table.sum(axis=1) - 1).max())
        if error > _ROUNDED_SLACK:
            return False
    standard = max(abs(np.atleast_1d(model.table(f)).sum(axis=-1) - 1).max() for f in range(model.n_factors))
    if _PGMPY_LAYOUT.fullmatch(text):
        # Tables may sum to 1 in both orders, and then only the layout tells.
        return error <= max(standard, _PGMPY_SLACK)
    return error <= _PGMPY_SLACK and standard > 2 * error + 1e-6


def _child_slowest(model: Model) -> Iterator[NDArray[np.float64]]:
    """Yield each table with a row for each state of the parents, given that the child ran slowest."""
    for table in map(np.atleast_1d, map(model.table, range(model.n_factors))):
        yield table.reshape(table.shape[-1], -1).T


def _as_pgmpy(model: Model) -> Model:
    """In pgmpy's conditional tables the first scope variable runs fastest. Its MARKOV files are standard."""
    if not (model.bayesian and model.n_factors):
        return model
    values = np.concatenate([table.ravel() for table in _child_slowest(model)])
    return _rebuilt(model, _parents_reversed(model), values)


def _as_pyagrum(model: Model, text: str, path: PathLike) -> Model:
    """The child runs fastest, then the first parent. A potential's comment lists its axes, fastest first."""
    if model.bayesian:
        return _rebuilt(model, _parents_reversed(model), model.values)
    scopes = [[*map(int, axes.split(","))][::-1] for axes in _PYAGRUM_AXES.findall(text)]
    if [*map(sorted, scopes)] != [sorted(model.scope(f)) for f in range(model.n_factors)]:
        raise InputError(
            f"{path}: pyAgrum gives the order of each MARKOV table in a comment such as '# {{0, 1}}', but "
            "these are missing or do not match the scopes; if the file is not its, state the order 'standard'"
        )
    return _rebuilt(model, scopes, model.values)


def _parents_reversed(model: Model) -> list[list[int]]:
    scopes = (model.scope(f).tolist() for f in range(model.n_factors))
    return [scope[-2::-1] + scope[-1:] for scope in scopes]


def _rebuilt(model: Model, scopes: list[list[int]], values: NDArray[np.float64]) -> Model:
    members = [v for scope in scopes for v in scope]
    return Model.from_flat(model.cardinalities, model.scope_ptr, members, values, bayesian=model.bayesian)


def _same(first: Model, second: Model) -> bool:
    def aligned(model: Model, f: int) -> NDArray[np.float64]:
        return model.table(f).transpose(np.argsort(model.scope(f)))

    return all(np.array_equal(aligned(first, f), aligned(second, f)) for f in range(first.n_factors))
