"""Between tables of probabilities and pairwise costs, and evidence as costs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from distbp.discrete.evidence import Evidence
from distbp.discrete.factors import lengths, owners, spans
from distbp.discrete.labelling.pairwise import PairwiseModel
from distbp.discrete.labelling.terms import TABLE, Coupling
from distbp.discrete.model import Model, pointers
from distbp.errors import InputError

# Costs are scaled to this range before they are exponentiated, which changes no assignment's rank.
_EXPONENT_RANGE = 20.0
# Beyond this ratio of the range to an ordinary cost, the exponentials would lose the ordinary ones' digits.
_MOST_CONTRAST = 1e5


def from_model(model: Model, evidence: Evidence) -> PairwiseModel:
    """Return the costs, -log of the tables, of a model whose factors have at most two variables."""
    counts, arities = model.cardinalities, lengths(model.scope_ptr)
    label_ptr = pointers(counts)
    with np.errstate(divide="ignore"):
        logs = -np.log(model.values)
        soft = {v: -np.log(likelihood) for v, likelihood in evidence.soft.items()}
    costs, unary = np.zeros(label_ptr[-1]), np.flatnonzero(arities == 1)
    variables = model.scope_vars[model.scope_ptr[unary]]
    sizes = counts[variables]
    np.add.at(costs, spans(label_ptr[variables], sizes), logs[spans(model.table_ptr[unary], sizes)])
    costs[: counts[0]] += logs[model.table_ptr[:-1][arities == 0]].sum()
    for v, extra in soft.items():
        costs[label_ptr[v] : label_ptr[v + 1]] += extra
    observed = np.flatnonzero(evidence.observed >= 0)
    _clamp(costs, label_ptr, observed, evidence.observed[observed])
    edges, coupling = _merged_pairs(model, np.flatnonzero(arities == 2), logs)
    return PairwiseModel((len(counts),), label_ptr, costs, edges, coupling)


def _merged_pairs(model: Model, factors: np.ndarray, logs: np.ndarray) -> tuple[np.ndarray, Coupling]:
    """Sum the factors of each pair of variables into one edge, which tightens the bound."""
    counts, n = model.cardinalities, model.n_variables
    first, second = (model.scope_vars[model.scope_ptr[factors] + k] for k in (0, 1))
    pairs, edge = np.unique(np.minimum(first, second) * n + np.maximum(first, second), return_inverse=True)
    edges = np.stack(np.divmod(pairs, n), axis=1).astype(np.int32)
    table_ptr = pointers(counts[edges].prod(axis=1).repeat(2))
    sizes = counts[first] * counts[second]
    factor, entry = owners(pointers(sizes)), spans(np.zeros_like(sizes), sizes)
    row, column = np.divmod(entry, counts[second][factor])
    half, values = 2 * edge + (first > second), logs[model.table_ptr[factors][factor] + entry]
    tables = np.zeros(table_ptr[-1])
    np.add.at(tables, table_ptr[half][factor] + entry, values)
    np.add.at(tables, table_ptr[half ^ 1][factor] + column * counts[first][factor] + row, values)
    return edges, Coupling(TABLE, 0, np.ones(len(edges)), tables, table_ptr[:-1].reshape(-1, 2))


def with_evidence(model: PairwiseModel, evidence: Any) -> PairwiseModel:
    """Return the model with each node of a mapping held at its label."""
    if not isinstance(evidence, Mapping):
        raise InputError(f"evidence must map nodes to labels, not be a {type(evidence).__name__}")
    held: dict[int, int] = {}
    for node, label in evidence.items():
        index = model.index(node)
        count = model.label_ptr[index + 1] - model.label_ptr[index]
        if not isinstance(label, int | np.integer) or not 0 <= label < count:
            raise InputError(f"node {node!r} has the labels 0 to {count - 1}, not {label!r}")
        if held.setdefault(index, int(label)) != label:
            raise InputError(f"the evidence gives node {node!r} two labels")
    costs = model.costs.astype(np.result_type(model.costs, np.float32))
    _clamp(costs, model.label_ptr, np.fromiter(held, np.int64), np.fromiter(held.values(), np.int64))
    return replace(model, costs=costs)


def _clamp(costs: np.ndarray, label_ptr: np.ndarray, nodes: np.ndarray, labels: np.ndarray) -> None:
    kept = costs[label_ptr[nodes] + labels]
    costs[spans(label_ptr[nodes], label_ptr[nodes + 1] - label_ptr[nodes])] = np.inf
    costs[label_ptr[nodes] + labels] = kept


def to_model(model: PairwiseModel) -> Model | None:
    """Return tables with the same best assignments, or None if the costs differ too much in size for that."""
    kind, _, weights, tables, starts = model.coupling
    counts, n = lengths(model.label_ptr), model.n_variables
    sizes = counts[model.edges].prod(axis=1)
    edge, entry = owners(pointers(sizes)), spans(np.zeros_like(sizes), sizes)
    if kind != TABLE:
        entry = entry % counts[0] - entry // counts[0]
    entries, weights = tables[np.broadcast_to(starts[:, 0], len(sizes))[edge] + entry], weights[edge]
    pairs = np.multiply(weights, entries, out=np.zeros(len(edge)), where=(weights != 0) & (entries != 0))
    costs, ptr = np.concatenate([model.costs, pairs]), pointers(np.concatenate([counts, sizes]))
    floors = np.minimum.reduceat(costs, ptr[:-1])
    costs -= np.where(floors < np.inf, floors, 0).repeat(lengths(ptr))
    steps = costs[(costs > 0) & (costs < np.inf)]
    if len(steps) and steps.max() > _MOST_CONTRAST * np.quantile(steps, 0.05, method="lower"):
        return None
    values = np.exp(-costs / (steps.max() if len(steps) else 1.0) * _EXPONENT_RANGE)
    scope_ptr = pointers(np.repeat([1, 2], [n, len(sizes)]))
    return Model.from_flat(counts, scope_ptr, np.concatenate([np.arange(n), model.edges.reshape(-1)]), values)
