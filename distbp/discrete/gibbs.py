"""The distribution of a pairwise model, in which p is proportional to exp(-energy), as a `Model`."""

from typing import Any

import numpy as np

from distbp.discrete.model.adapters import as_model
from distbp.discrete.model.names import Index
from distbp.discrete.model.network import Model
from distbp.discrete.model.tables import Tables
from distbp.discrete.pairwise.model import PairwiseModel
from distbp.discrete.pairwise.terms import TABLE
from distbp.errors import InputError

# The largest finite cost above a term's least that a table holds.
_RANGE = 700.0
# A label is as good as impossible if its own cost is this much more than its edges could make up for.
_NEGLIGIBLE = 230.0


class GibbsModel(Model):
    """Its variables are picked as the nodes of the pairwise model are."""

    _pairwise: PairwiseModel
    _capped: np.ndarray

    def index(self, variable: Any) -> int:
        return (
            super().index(variable) if isinstance(variable, Index) else Index(self._pairwise.index(variable))
        )

    def name(self, variable: int) -> str:
        return str(self._pairwise.nodes[variable] if self._pairwise.nodes else variable)

    def check_observed(self, states: np.ndarray) -> None:
        for v, label in self._capped[
            (states[..., self._capped[:, 0]] == self._capped[:, 1]).nonzero()[-1][:1]
        ]:
            raise InputError(
                f"label {label} of node {self.name(v)} costs over {_RANGE:g} more than another, too much to "
                "be observed; lower that cost"
            )


def as_distribution(source: Any) -> Model:
    """Return a `Model` for all that `as_model` takes, and for a `PairwiseModel`."""
    if not isinstance(source, PairwiseModel):
        model = as_model(source)
        model.require_probabilities("probabilities")
        return model
    count, edges = source.n_variables, source.edges
    unary = source.costs.reshape(count, -1).astype(np.float64)
    pairs = _pair_costs(source, unary.shape[1])
    least = _subtract_least(unary) + _subtract_least(pairs) * (len(edges) if len(pairs) == 1 else 1)
    capped = np.stack(np.divmod(np.flatnonzero((unary > _RANGE) & (unary < np.inf)), unary.shape[1]), 1)
    if len(capped):
        rises = np.broadcast_to(pairs.max(axis=1), len(edges)).repeat(2)
        _require(np.bincount(edges.ravel(), rises, count)[capped[:, 0]].max() <= _RANGE - _NEGLIGIBLE)
        unary[*capped.T] = _RANGE
    _require(pairs.max(initial=0, where=pairs < np.inf) <= _RANGE)
    tables = [
        Tables.of(np.exp(np.negative(costs, out=costs), out=costs), n)
        for costs, n in ((unary, count), (pairs, len(edges)))
    ]
    model = GibbsModel.from_tables(
        np.full(count, unary.shape[1]),
        np.concatenate([np.arange(count), count + 2 * np.arange(len(edges) + 1)]),
        np.concatenate([np.arange(count), edges.ravel()]),
        Tables.joined(tables),
        False,
    )
    vars(model).update(log_scale=-least, _pairwise=source, _capped=capped)
    return model


def _pair_costs(model: PairwiseModel, labels: int) -> np.ndarray:
    """Return a row of costs for each edge, or one row if they are all alike."""
    kind, _, weights, tables, starts = model.coupling
    rows, columns = np.indices((labels, labels)).reshape(2, -1)
    costs = tables[starts[: len(weights), :1] + rows * (labels if kind == TABLE else -1) + columns]
    weights = (weights[:1] if (weights == weights[:1]).all() else weights)[:, None]
    out = np.zeros(np.broadcast_shapes(costs.shape, weights.shape))
    return np.multiply(weights, costs, out=out, where=(weights != 0) & (costs != 0))


def _subtract_least(costs: np.ndarray) -> float:
    # NumPy is slow to reduce a short last axis.
    least = np.minimum.reduceat(costs.ravel(), np.arange(0, costs.size, costs.shape[1]))[:, None]
    least[least == np.inf] = 0
    costs -= least
    return float(least.sum())


def _require(in_range: Any) -> None:
    if not in_range:
        raise InputError(
            f"this model's costs differ by more than {_RANGE:g} within a term, too much for probabilities; "
            "divide them by a temperature, or use inf to forbid a label"
        )
