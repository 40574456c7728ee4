"""What one call asks of a model, put as a reduced model, and the way from its answer back to a result."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from distbp.discrete.joingraph.driver import ClusterBeliefs
from distbp.discrete.model.evidence import Evidence
from distbp.discrete.model.network import Model
from distbp.discrete.model.simplify import Impossible, Reduced, observed_states, reduce_model
from distbp.errors import InputError
from partitioners._core.segments import lengths

MOST_JOINT_STATES = 1 << 24


class Question:
    """A model under evidence, with a factor of ones over each joint query so that some cluster holds it.

    With `open_to_evidence`, each variable also gets a factor of its own, last of all, for later evidence.
    """

    def __init__(self, model: Model, evidence: Evidence, joint: Any, open_to_evidence: bool = False) -> None:
        model.require_probabilities("marginals")
        self._model = model
        self.scopes = checked_joints(model, joint)
        reduced = reduce_model(model, evidence)
        factors = reduced.factors
        self.joints = []
        for scope in self.scopes:
            free = reduced.numbers()[list(scope)]
            if (free >= 0).any():
                self.joints.append(factors.factor_count)
                factors = factors.extended(np.array([(free >= 0).sum()]), free[free >= 0], None)
        if open_to_evidence:
            count = factors.variable_count
            factors = factors.extended(np.ones(count, np.int64), np.arange(count), None)
        self.reduced = replace(reduced, factors=factors)

    def under(self, evidence: Evidence, reduced: Reduced) -> Reduced:
        """Return a numbering of the open model, with later evidence in its factors."""
        ptr = reduced.state_ptr
        states = reduced.states()
        likelihoods = observed_states(self._model, evidence).astype(float)
        for v, weights in evidence.soft.items():
            likelihoods[ptr[v] : ptr[v + 1]] = weights
        best = np.maximum.reduceat(likelihoods * reduced.allowed, ptr[:-1])
        if not best.all():
            raise Impossible(int(best.argmin()))
        # The open factors follow the variables' first numbering, which is their original order.
        values = reduced.factors.values.copy()
        values[len(values) - len(states) :] = likelihoods[np.sort(states)]
        log_scale = reduced.log_scale + float(np.log(best[reduced.numbers() < 0]).sum())
        return replace(reduced, factors=reduced.factors._replace(values=values), log_scale=log_scale)

    def marginals(self, beliefs: ClusterBeliefs) -> np.ndarray:
        """Return the marginals of all the original variables, one after another."""
        probabilities = beliefs.reduced.allowed.astype(float)
        states = beliefs.reduced.states()
        probabilities[states] = beliefs.probabilities[: len(states)]
        return probabilities

    def joint_tables(self, beliefs: ClusterBeliefs) -> dict[tuple[int, ...], np.ndarray]:
        """Return each joint over the original states, with axes in the order asked for."""
        reduced, tables = beliefs.reduced, {}
        ptr = reduced.state_ptr
        at = reduced.factors.cardinalities.sum()
        for scope in self.scopes:
            numbers = reduced.numbers()[list(scope)]
            states = [np.flatnonzero(reduced.allowed[ptr[v] : ptr[v + 1]]) for v in scope]
            axes = np.argsort(numbers)
            flat = np.ones(1)
            shape = [len(states[axis]) for axis in axes]
            if (numbers >= 0).any():
                flat = beliefs.probabilities[at : at + math.prod(shape)]
                at = at + math.prod(shape)
            tables[scope] = np.zeros(lengths(ptr)[list(scope)])
            tables[scope][np.ix_(*states)] = flat.reshape(shape).transpose(np.argsort(axes))
        return tables


def checked_joints(model: Model, joint: Any) -> list[tuple[int, ...]]:
    if joint is None:
        return []
    if isinstance(joint, str) or not isinstance(joint, Sequence | np.ndarray):
        raise InputError(f"joint must be a list of variables, or a list of such lists, not {joint!r}")
    nested = all(isinstance(item, list | tuple | np.ndarray) for item in joint)
    scopes = [tuple(map(model.index, keys)) for keys in (joint if nested else [joint])]
    for scope in scopes:
        if len(set(scope)) < len(scope) or not 0 < len(scope) <= 32:
            raise InputError(f"a joint needs 1 to 32 distinct variables, not {[*map(model.name, scope)]}")
        size = math.prod(model.cardinalities[list(scope)].tolist())
        if size > MOST_JOINT_STATES:
            raise InputError(f"a joint may have {MOST_JOINT_STATES} states, but this one has {size:.3g}")
    return scopes
