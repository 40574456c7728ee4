"""The routes to the marginals under one evidence, of all variables or of a query."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from distbp.discrete.elimination.eliminator import Eliminator, leaves_choice
from distbp.discrete.factor_graph.driver import direct_bp
from distbp.discrete.joingraph.budget import MEMORY_SHARE
from distbp.discrete.joingraph.question import checked_joints
from distbp.discrete.model.evidence import Evidence
from distbp.discrete.model.names import Index
from distbp.discrete.model.network import Model
from distbp.discrete.model.part import Part, relevant
from distbp.discrete.model.simplify import Impossible
from distbp.discrete.options import MarginalOptions
from distbp.discrete.propagation import Propagation
from distbp.discrete.results import Marginals, exact_marginals
from distbp.errors import InputError, Interrupted
from distbp.runtime.run import Run
from partitioners._core.interruption import poll
from partitioners._core.segments import pointers, spans

# A network is too wide as a whole with this many entries along a first order, or so many a second or byte.
TOO_WIDE, _PER_SECOND, _PER_BYTE = 2e9, 1e8, 0.25
# In entries: the most for one variable's part, and what planning a part costs, once and for each variable.
_WIDEST_PART, _PLANNING, _PLANNING_EACH = 1e8, 3e5, 2e3


def checked_query(model: Model, query: Any) -> np.ndarray | None:
    """Return the distinct variables of a query, in its order."""
    if query is None:
        return None
    if isinstance(query, str | Mapping) or not isinstance(query, Iterable):
        raise InputError(f"query must be a list of variables, not {query!r}")
    return np.array(list(dict.fromkeys(map(model.index, query))), np.int64)


def answer(model: Model, evidence: Evidence, query: np.ndarray | None, joint: Any, run: Run) -> Marginals:
    """Return the marginals by the route that suits the model and the run's options."""
    scopes = checked_joints(model, joint)
    if query is not None:
        query = np.array(list(dict.fromkeys([*query, *(v for scope in scopes for v in scope)])), np.int64)
    if not scopes and (found := direct_bp(model, evidence, query, run)):
        return found
    part = Part(model, evidence, query)
    with ExitStack() as exits, part.blaming():
        if not scopes and part.model.compact and leaves_choice(MarginalOptions.of(run)):
            eliminator = Eliminator(
                part.model, part.evidence, run.memory(share=MEMORY_SHARE), run.options.seed
            )
            eliminator.share_order(part.numbers[every(model, query)], 1)
            if found := eliminated(model, eliminator, part.evidence, query, run, part.numbers):
                return found
        propagation = Propagation(
            part.model, part.evidence, joint_in(part, model, joint), options_in(part, model, run), run, exits
        )
        free = run.options.given.isdisjoint(("method", "ibound", "maxiter", "order", "checkpoint"))
        if free and model.bayesian and not scopes:
            allowed = min(TOO_WIDE, _PER_SECOND * run.deadline.limit, _PER_BYTE * run.memory())
            if propagation.first_entries() > allowed:
                return _Piecewise(model, evidence, query, run).marginals(
                    lambda: restored(part, model, query, propagation.marginals)
                )
        return restored(part, model, query, propagation.marginals)


def every(model: Model, query: np.ndarray | None) -> np.ndarray:
    """Return the variables that a result holds."""
    return np.arange(model.n_variables) if query is None else query


def eliminated(
    model: Model,
    eliminator: Eliminator,
    evidence: Evidence,
    query: np.ndarray | None,
    run: Run,
    numbers: np.ndarray,
) -> Marginals | None:
    """Return the marginals from an eliminator, which has the variables by these `numbers`, if it can."""
    probabilities, log_z = eliminator.posteriors(
        evidence.observed[None], numbers[every(model, query)], reorders=query is not None
    )
    if log_z[0] == -math.inf:
        raise Impossible
    if math.isnan(log_z[0]):
        return None
    return exact_marginals(run, model, query, probabilities[0], float(log_z[0]) + model.log_scale)


def joint_in(part: Part, model: Model, joint: Any) -> Any:
    """Return the joint queries in a part's numbering."""
    if part.model is model:
        return joint
    return [part.numbers[list(scope)].tolist() for scope in checked_joints(model, joint)]


def options_in(part: Part, model: Model, run: Run) -> MarginalOptions:
    """Return the run's options, with any order or partition of the caller's in a part's numbering."""
    options = MarginalOptions.of(run)
    if part.model is model:
        return options
    if isinstance(options.order, list | tuple | range | np.ndarray):
        order = np.array([model.index(key) for key in options.order])
        if not np.array_equal(np.sort(order), np.arange(model.n_variables)):
            raise InputError("order must list each variable once")
        options = replace(options, order=np.argsort(np.argsort(order)[part.hosts], kind="stable"))
    if not isinstance(options.partitioner, str):
        blocks = np.asarray(getattr(options.partitioner, "assignment", options.partitioner))
        if blocks.shape != (model.n_variables,):
            raise InputError(f"partitioner needs a block for each of the {model.n_variables} variables")
        options = replace(options, partitioner=blocks[part.hosts])
    return options


def restored(part: Part, model: Model, query: np.ndarray | None, solve: Callable[[], Marginals]) -> Marginals:
    """Return the result of solving a part, or raise with it, in the terms of the whole model."""

    def restore(result: Marginals) -> Marginals:
        if part.model is model and query is None and not model.log_scale:
            return result
        lower, upper = result.log_z_bounds
        return replace(
            result,
            probabilities=result.probabilities[part.states(every(model, query))],
            log_z=result.log_z + model.log_scale,
            log_z_bounds=(lower + model.log_scale, upper + model.log_scale),
            _model=model,
            _query=query,
            _joints={tuple(part.variables[list(key)].tolist()): p for key, p in result._joints.items()},
        )

    try:
        return restore(solve())
    except Interrupted as stop:
        stop.result = stop.result and restore(stop.result)
        raise


class _Piecewise:
    """Exact marginals of a wide Bayesian network, each from the ancestors of its variable and the evidence.

    Together the parts may take half of the time limit, or without one an allowance of entries.
    """

    def __init__(self, model: Model, evidence: Evidence, query: np.ndarray | None, run: Run) -> None:
        self._model, self._evidence, self._query = model, evidence, query
        self._run = run
        self._allowance = TOO_WIDE / 2 if run.options.time_limit is None else math.inf
        self._ptr = pointers(model.cardinalities)
        self._probabilities = np.empty(self._ptr[-1])
        self._known = np.zeros(model.n_variables, np.bool_)

    def marginals(self, approximate: Callable[[], Marginals]) -> Marginals:
        """Return the result, with what `approximate` gives for the variables whose parts are too wide."""
        model, run, wanted = self._model, self._run, every(self._model, self._query)
        pending = relevant(model, self._evidence, wanted)[0]
        shared = relevant(model, self._evidence, wanted[:0])[0]
        log_z = None if np.array_equal(pending, shared) else self._solve([])
        if log_z is None:
            return approximate()
        asked = np.isin(np.arange(model.n_variables), wanted)
        # Children come first, since a part also answers for all its ancestors.
        for v in model.scope_vars[model.scope_ptr[model.families.factors + 1] - 1]:
            if self._allowance < 0 or run.deadline.remaining < run.deadline.elapsed:
                break
            if asked[v] and not self._known[v]:
                self._solve([v])
        exact = self._known[wanted]
        probabilities = self._probabilities[spans(self._ptr[wanted], model.cardinalities[wanted])]
        if exact.all():
            return exact_marginals(run, model, self._query, probabilities, log_z)
        result = approximate()
        if result.exact:
            return result
        return replace(
            result,
            probabilities=np.where(
                exact.repeat(model.cardinalities[wanted]), probabilities, result.probabilities
            ),
            exact_variables=tuple(map(Index, wanted[exact])),
            log_z=log_z,
            log_z_kind="exact",
            log_z_bounds=(log_z, log_z),
            evidence_possible=True,
        )

    def _solve(self, variables: list[int]) -> float | None:
        poll()
        given = self._run.options
        options = MarginalOptions(workers=0, seed=given.seed, memory_limit=given.memory_limit)
        part = Part(self._model, self._evidence, np.array(variables, np.int64))
        with self._run.nested(options) as run, ExitStack() as exits, part.blaming():
            propagation = Propagation(part.model, part.evidence, None, options, run, exits)
            found = propagation.exact(min(_WIDEST_PART, self._allowance))
        self._allowance -= propagation.entries_spent + _PLANNING + _PLANNING_EACH * part.model.n_variables
        if found is None:
            return None
        solved = part.variables[part.variables >= 0]
        places = spans(self._ptr[solved], self._model.cardinalities[solved])
        self._probabilities[places], self._known[solved] = found[0][part.states(solved)], True
        return found[1]
