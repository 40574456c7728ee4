"""What one call asks of a model, put as a reduced model, and the way from its answer back to a result."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from distbp.discrete.evidence import Evidence
from distbp.discrete.factors import lengths
from distbp.discrete.model import Model
from distbp.discrete.planning.planner import reduce_model
from distbp.discrete.sum_product.propagation import Answer
from distbp.errors import InputError

MOST_JOINT_STATES = 1 << 24


class Question:
    """A model under evidence, with a factor of ones over each joint query so that some cluster holds it.

    With `open_to_evidence`, each variable also gets a factor of its own, last of all, for later evidence.
    """

    def __init__(self, model: Model, evidence: Evidence, joint: Any, open_to_evidence: bool = False) -> None:
        self.scopes = _checked_joints(model, joint)
        reduced = reduce_model(model, evidence)
        factors, self.joints = reduced.factors, []
        for scope in self.scopes:
            free = reduced.numbers()[list(scope)]
            if (free >= 0).any():
                self.joints.append(factors.factor_count)
                factors = factors.extended(np.array([(free >= 0).sum()]), free[free >= 0], None)
        if open_to_evidence:
            count = factors.variable_count
            factors = factors.extended(np.ones(count, np.int64), np.arange(count), None)
        self.reduced = replace(reduced, factors=factors)

    def marginals(self, answer: Answer) -> np.ndarray:
        """Return the marginals of all the original variables, one after another."""
        probabilities, states = answer.reduced.allowed.astype(float), answer.reduced.states()
        probabilities[states] = answer.probabilities[: len(states)]
        return probabilities

    def joint_tables(self, answer: Answer) -> dict[tuple[int, ...], np.ndarray]:
        """Return each joint over the original states, with axes in the order asked for."""
        reduced, tables = answer.reduced, {}
        ptr, at = reduced.state_ptr, reduced.factors.cardinalities.sum()
        for scope in self.scopes:
            numbers = reduced.numbers()[list(scope)]
            states = [np.flatnonzero(reduced.allowed[ptr[v] : ptr[v + 1]]) for v in scope]
            axes, flat = np.argsort(numbers), np.ones(1)
            shape = [len(states[axis]) for axis in axes]
            if (numbers >= 0).any():
                flat, at = answer.probabilities[at : at + math.prod(shape)], at + math.prod(shape)
            tables[scope] = np.zeros(lengths(ptr)[list(scope)])
            tables[scope][np.ix_(*states)] = flat.reshape(shape).transpose(np.argsort(axes))
        return tables


def _checked_joints(model: Model, joint: Any) -> list[tuple[int, ...]]:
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
