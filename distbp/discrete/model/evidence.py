"""Evidence as users give it, checked against a model and put into indices."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distbp.discrete.model.network import Indices, Model
from distbp.errors import InputError

# Likelihoods in such a ratio can outweigh a table as an observation does.
_DECISIVE = 1e-50


@dataclass(frozen=True, eq=False)
class Evidence:
    """`observed` holds each variable's state, or -1. `soft` maps a variable to its states' likelihoods."""

    observed: Indices
    soft: dict[int, NDArray[np.float64]]

    def __bool__(self) -> bool:
        return bool(self.soft or (self.observed >= 0).any())

    @property
    def arrays(self) -> tuple[Any, ...]:
        """All that it holds, for a fingerprint."""
        return self.observed, list(self.soft), *self.soft.values()


def resolve_evidence(model: Model, evidence: Mapping[Any, Any] | Evidence | None) -> Evidence:
    """Check evidence against a model.

    A key is a variable's name or index. A value is a state's name or index, or for soft evidence a
    likelihood per state: a sequence in state order, or a mapping that names every state. None, NaN and
    empty text leave a variable unobserved.

    Examples
    --------
    >>> model = Model({"rain": ["no", "yes"], "grass": ["dry", "wet"]}, [])
    >>> found = resolve_evidence(model, {"grass": "wet", "rain": [0.2, 0.6]})
    >>> found.observed.tolist(), found.soft[0].tolist()
    ([-1, 1], [0.2, 0.6])
    """
    if isinstance(evidence, Evidence):
        return evidence
    if evidence is not None and not isinstance(evidence, Mapping):
        raise InputError(
            f"evidence must map variables to states, not be a {type(evidence).__name__}; "
            "read_evidence reads it from a file"
        )
    observed = np.full(model.n_variables, -1, np.int64)
    soft = {}
    for key, value in (evidence or {}).items():
        v = model.index(key)
        if is_missing(model, v, value):
            continue
        if observed[v] >= 0 or v in soft:
            raise InputError(f"the evidence gives variable {model.name(v)!r} twice")
        if isinstance(value, Mapping | list | tuple | np.ndarray):
            soft[v] = _likelihood(model, v, value)
        else:
            observed[v] = model.state_index(v, value)
    favoured = observed.copy() if soft else observed
    for v, weights in soft.items():
        favoured[v] = weights.argmax() if weights.min() < _DECISIVE * weights.max() else -1
    model.check_observed(favoured)
    return Evidence(observed, soft)


def is_missing(model: Model, v: int, value: Any) -> bool:
    """Say whether a value stands for no observation: None, NaN, pandas' NA, or text that is empty."""
    if isinstance(value, str):
        return not value.strip() and value not in model.state_names(v)
    if isinstance(value, float | np.floating):
        return bool(value != value)
    return value is None or type(value).__name__ == "NAType"


def _likelihood(model: Model, v: int, given: Any) -> NDArray[np.float64]:
    count = model.cardinalities[v]
    subject = f"soft evidence on {model.name(v)!r}"
    if isinstance(given, Mapping):
        by_state = {model.state_index(v, state): weight for state, weight in given.items()}
        given = [by_state[s] for s in sorted(by_state)]
    numeric = isinstance(given, np.ndarray) and given.dtype.kind == "f" and given.ndim == 1
    if not numeric and any(
        isinstance(weight, str) or np.ndim(weight) for weight in np.array(given, object, ndmin=1)
    ):
        raise InputError(f"{subject} must be one number per state, not {given!r}")
    weights = np.array(given, np.float64)
    if weights.shape != (count,):
        raise InputError(f"{subject} needs a likelihood for each of its {count} states, not {weights.size}")
    if not (np.isfinite(weights).all() and weights.min() >= 0):
        raise InputError(f"{subject} must be finite and not negative, but is {weights.tolist()}")
    if not weights.any():
        raise InputError(f"{subject} is impossible: every state has likelihood 0")
    return weights
