"""The most probable assignment of a model whose tables are structured or mostly shared."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from distbp.discrete.elimination.eliminator import Eliminator, leaves_choice
from distbp.discrete.gap import Minimum
from distbp.discrete.joingraph.budget import MEMORY_SHARE
from distbp.discrete.labelling import minimise
from distbp.discrete.model.evidence import Evidence, resolve_evidence
from distbp.discrete.model.network import Model
from distbp.discrete.model.part import Part
from distbp.discrete.model.simplify import Impossible, reduce_model
from distbp.discrete.options import MapOptions
from distbp.discrete.queries import checked_query
from distbp.errors import InputError
from distbp.results import Reason
from distbp.runtime.run import Run


def eliminated_minimum(model: Model, evidence: Evidence, options: MapOptions, run: Run) -> Minimum | None:
    """Return the optimum of a narrow model without writing out its shared tables, or else None."""
    if not (model.compact and leaves_choice(options)):
        return None
    memory = run.memory(share=MEMORY_SHARE)
    eliminator = Eliminator(model, evidence, memory, options.seed)
    entries, needed = eliminator.plan(maximizes=True)
    if entries > eliminator.limit or needed > memory:
        return None
    try:
        energy = 0.0 - eliminator.send()
    except Impossible:
        return Minimum(np.maximum(evidence.observed, 0), math.inf, math.inf, Reason.INFEASIBLE, "join-graph")
    run.report(1, 0.0, Reason.OPTIMAL, energy=energy, lower_bound=energy)
    return Minimum(eliminator.assignments(0, 1)[0], energy, energy, Reason.OPTIMAL, "join-graph", 1)


def unfolded_minimum(
    model: Model, evidence: Evidence, query: Any, start: Any, options: MapOptions, run: Run
) -> tuple[Minimum, tuple[int, ...] | None]:
    """Return the best states of a model with structured factors, and the variables of any `query`."""
    from distbp.discrete.marginal_map.driver import marginal_map

    wanted = checked_query(model, query)
    part = Part(model, evidence, wanted, maximizes=wanted is None)
    if start is not None:
        start = part.spread(_start(model, evidence, start, whole=wanted is None))
    if wanted is None and not part.noisy:
        best = minimise(part.model, part.evidence, _completed(part, start), options, run)
    else:
        # The hidden variables of a noisy-OR are summed out, as they are in its table.
        asked = part.numbers if wanted is None else part.numbers[wanted]
        best = marginal_map(part.model, part.evidence, asked, start, options, run)[0]
    if best.min_marginals is not None:
        raise InputError("min_marginals needs a pairwise model without structured factors")
    states = np.where(part.numbers < 0, -1, best.assignment[part.numbers])
    return best._replace(assignment=states), None if wanted is None else tuple(wanted.tolist())


def _start(model: Model, evidence: Evidence, start: Any, whole: bool) -> np.ndarray:
    if whole:
        return np.where(evidence.observed < 0, model.indices(start), evidence.observed)
    states = resolve_evidence(model, start).observed if isinstance(start, Mapping) else np.asarray(start)
    model.indices(np.maximum(states, 0))
    return states


def _completed(part: Part, start: np.ndarray | None) -> np.ndarray | None:
    """Return a start with the hidden states that follow from it, unless it breaks a check."""
    if start is None:
        return None
    try:
        decided = reduce_model(part.model, Evidence(start, {}))
    except Impossible:
        return None
    return decided.assignment(decided.variables)
