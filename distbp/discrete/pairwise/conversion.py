"""Between tables of probabilities and pairwise costs, and evidence as costs."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from distbp.discrete.gap import least_costs
from distbp.discrete.model.evidence import Evidence
from distbp.discrete.model.factors import Factors
from distbp.discrete.model.network import Model
from distbp.discrete.pairwise.model import PairwiseModel
from distbp.discrete.pairwise.terms import TABLE, Coupling
from distbp.errors import InputError
from partitioners._core.interruption import poll_before
from partitioners._core.jit import kernel
from partitioners._core.segments import lengths, owners, pointers, spans

# Costs are scaled to this range before they are exponentiated, which changes no assignment's rank.
_EXPONENT_RANGE = 20.0


class Exponentiated(NamedTuple):
    """Tables whose energy times `unit` is the cost above the terms' least, which rise `least` to `most`."""

    model: Model
    unit: float
    least: float
    most: float


def from_model(model: Model, evidence: Evidence) -> PairwiseModel:
    """Return the costs, -log of the tables, of a model whose factors have at most two variables."""
    counts = model.cardinalities
    arities = lengths(model.scope_ptr)
    label_ptr = pointers(counts)
    costs = np.zeros(label_ptr[-1])
    unary = np.flatnonzero(arities == 1)
    variables = model.scope_vars[model.scope_ptr[unary]]
    sizes = counts[variables]
    with np.errstate(divide="ignore"):
        logs = np.log(model.values[spans(model.table_ptr[unary], sizes)])
        costs[: counts[0]] -= np.log(model.values[model.table_ptr[:-1][arities == 0]]).sum()
        for v, likelihood in evidence.soft.items():
            costs[label_ptr[v] : label_ptr[v + 1]] -= np.log(likelihood)
    np.subtract.at(costs, spans(label_ptr[variables], sizes), logs)
    observed = np.flatnonzero(evidence.observed >= 0)
    _clamp(costs, label_ptr, observed, evidence.observed[observed])
    edges, coupling = _merged_pairs(model, np.flatnonzero(arities == 2))
    if model.unit != 1:
        costs, coupling = model.in_units(costs), coupling._replace(tables=model.in_units(coupling.tables))
    return PairwiseModel((len(counts),), label_ptr, costs, edges, coupling)


def _merged_pairs(model: Model, factors: np.ndarray) -> tuple[np.ndarray, Coupling]:
    """Sum the factors of each pair of variables into one edge, which tightens the bound."""
    counts, n = model.cardinalities, model.n_variables
    first, second = (model.scope_vars[model.scope_ptr[factors] + k] for k in (0, 1))
    poll_before(len(factors), len(model.values))
    pairs, edge = np.unique(np.minimum(first, second) * n + np.maximum(first, second), return_inverse=True)
    edges = np.stack(np.divmod(pairs, n), axis=1).astype(np.int32)
    table_ptr = pointers(counts[edges].prod(axis=1).repeat(2))
    half = 2 * edge + (first > second)
    tables = np.zeros(table_ptr[-1])
    poll_before(len(factors), len(model.values))
    shapes = (counts[first], counts[second])
    places = (table_ptr[half], table_ptr[half ^ 1])
    _add_costs(model.values, model.table_ptr[factors], *shapes, *places, tables)
    return edges, Coupling(TABLE, 0, np.ones(len(edges)), tables, table_ptr[:-1].reshape(-1, 2))


@kernel(fastmath=False, allocates=False)
def _add_costs(
    values: np.ndarray,
    starts: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    straight: np.ndarray,
    turned: np.ndarray,
    tables: np.ndarray,
) -> None:
    for f in range(len(starts)):
        for row in range(rows[f]):
            for column in range(columns[f]):
                cost = -math.log(values[starts[f] + row * columns[f] + column])
                tables[straight[f] + row * columns[f] + column] += cost
                tables[turned[f] + column * rows[f] + row] += cost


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


def cost_tables(model: PairwiseModel) -> Factors:
    """Return a table of costs for each node, and then for each edge."""
    kind, _, weights, tables, starts = model.coupling
    counts = lengths(model.label_ptr)
    sizes = counts[model.edges].prod(axis=1)
    edge = owners(pointers(sizes))
    entry = spans(np.zeros_like(sizes), sizes)
    if kind != TABLE:
        entry = entry % counts[0] - entry // counts[0]
    entries = tables[np.broadcast_to(starts[:, 0], len(sizes))[edge] + entry]
    weights = weights[edge]
    pairs = np.multiply(weights, entries, out=np.zeros(len(edge)), where=(weights != 0) & (entries != 0))
    return Factors(
        counts,
        pointers(np.repeat([1, 2], [len(counts), len(sizes)])),
        np.concatenate([np.arange(len(counts)), model.edges.reshape(-1)]),
        pointers(np.concatenate([counts, sizes])),
        np.concatenate([model.costs, pairs]),
    )


def to_model(factors: Factors, ceiling: float = math.inf) -> Exponentiated:
    """Return tables with the same best assignments, less any cost over `ceiling` above its term's least."""
    ptr = factors.table_ptr
    costs = factors.values - least_costs(ptr, factors.values).repeat(lengths(ptr))
    costs[costs > ceiling] = np.inf
    rises = costs[(costs > 0) & (costs < np.inf)]
    least, most = (float(rises.min()), float(rises.max())) if len(rises) else (1.0, 1.0)
    unit = most / _EXPONENT_RANGE
    return Exponentiated(Model.from_flat(*factors[:3], np.exp(-costs / unit)), unit, least, most)
