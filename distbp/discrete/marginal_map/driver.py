"""A call for a marginal MAP: exact if that fits, and otherwise a bound and a local search."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from distbp.arrays import as_array
from distbp.discrete.gap import Minimum, Yardstick
from distbp.discrete.joingraph.budget import MEMORY_SHARE, SECONDS
from distbp.discrete.marginal_map.problem import MarginalProblem, Ordered, Scored
from distbp.discrete.marginal_map.program import SUM_SECONDS, QuerySettings, better, query_block
from distbp.discrete.model.evidence import Evidence, resolve_evidence
from distbp.discrete.model.network import Model
from distbp.discrete.model.simplify import Impossible
from distbp.discrete.options import MapOptions, MarginalOptions
from distbp.discrete.search.costs import Costs
from distbp.discrete.search.driver import first_states, trading_criteria
from distbp.errors import InputError, Interrupted
from distbp.results import Reason
from distbp.runtime.checkpoint import fingerprint
from distbp.runtime.deadline import GRACE_SECONDS, LimitReached
from distbp.runtime.run import Run
from distbp.runtime.session import Session

# Without a time limit, the search gets these seconds of operations, but at most so many an assignment.
_SEARCH_SECONDS, _SECONDS_EACH = 6.0, 0.02
# The bound, and the last sum of an estimate, each get this share of the time.
_SHARE = 0.1
# The copies of the tables on the driver, and on a block.
_COPIES, _BLOCK_COPIES = 4, 5


def marginal_map(
    model: Any, evidence: Evidence, query: Any, start: Any, options: MapOptions, run: Run
) -> tuple[Minimum, tuple[int, ...]]:
    """Return the best states of the `query`, and its variables' indices."""
    if not isinstance(model, Model):
        raise InputError("query needs a Model, whose tables are probabilities or potentials")
    model.require_probabilities("marginal MAP")
    if isinstance(query, str) or not isinstance(query, Sequence | np.ndarray) or not len(query):
        raise InputError(f"query must be a list of at least one variable, not {query!r}")
    options.reject(*options.for_min_sum, "method", "partitioner", because="with a query")
    variables = tuple(dict.fromkeys(int(model.index(key)) for key in query))
    asked = np.isin(np.arange(model.n_variables), variables)
    starts = [] if start is None else [_checked_start(model, asked, start)]
    run.resume(lambda: fingerprint("marginal map", *model.arrays, *evidence.arrays, asked))
    copies = _COPIES + _BLOCK_COPIES * options.placement().blocks
    run.require_memory(copies * model.values.nbytes, "marginal MAP on this model")
    memory = run.memory(driver=True, share=MEMORY_SHARE)
    settings = MarginalOptions(
        rtol=1e-4, workers=0, ibound=options.ibound, seed=options.seed, memory_limit=options.memory_limit
    )
    problem = MarginalProblem(model, evidence, asked, settings, memory)
    try:
        return _minimum(problem, starts, options, run), variables
    except Impossible:
        return Minimum(evidence.observed, math.inf, math.inf, Reason.INFEASIBLE, "exact"), variables


def _checked_start(model: Model, asked: np.ndarray, start: Any) -> np.ndarray:
    states = (
        resolve_evidence(model, start).observed
        if isinstance(start, Mapping)
        else as_array(start, "start", "iu")
    )
    if states.shape != asked.shape or (states[asked] < 0).any():
        raise InputError("start must give a state of each variable of the query, as a result does")
    return model.indices(np.where(asked, states, 0))


def _minimum(problem: MarginalProblem, starts: list[np.ndarray], options: MapOptions, run: Run) -> Minimum:
    ordered = problem.ordered(problem.given(problem.evidence.observed))
    timed = options.time_limit is not None
    if exact := problem.exactly(ordered, max(run.deadline.remaining / 2, SUM_SECONDS) if timed else SECONDS):
        run.report(1, 0.0, Reason.OPTIMAL, energy=exact.energy, lower_bound=exact.energy)
        return Minimum(exact.states, exact.energy, exact.energy, Reason.OPTIMAL, "exact", 1)
    return _searched(problem, ordered, starts, options, run)


def _searched(
    problem: MarginalProblem, ordered: Ordered, starts: list[np.ndarray], options: MapOptions, run: Run
) -> Minimum:
    reduced, deadline = ordered.reduced, run.deadline
    choices = np.log(reduced.factors.cardinalities[problem.asked[reduced.variables]]).sum()
    timed = options.time_limit is not None
    seconds = (
        max(deadline.remaining, 0)
        if timed
        else min(_SEARCH_SECONDS, _SECONDS_EACH * math.exp(min(choices, 9)))
    )
    share = max(_SHARE * seconds, SUM_SECONDS)
    costs = Costs.of_logs(problem.given(problem.evidence.observed))
    best = Scored(np.full(len(problem.asked), -2), math.inf)
    if (states := first_states(costs, None, run)) is not None:
        for each in *starts, costs.recoding.assignment(states):
            best = better(problem, best, problem.projected(each), max(deadline.remaining, GRACE_SECONDS))
    if states is None or best.energy == math.inf:
        return Minimum(problem.evidence.observed, math.inf, -math.inf, run.spent() or Reason.BUDGET, "search")
    bound = -math.inf
    with suppress(Interrupted, LimitReached):
        bound, decoded = problem.bound(reduced, share)
        best = best if decoded is None else better(problem, best, decoded, deadline.remaining)
    yardstick = Yardstick.of(reduced.factors)
    problem.spent = 0.0

    def inputs(block: int) -> QuerySettings:
        saved = run.saved
        first = better(problem, best, saved.arrays["labels"], math.inf) if saved and not block else best
        criteria = trading_criteria(options, placement, saved.iteration if saved else 0)
        budget = math.inf if timed else seconds
        return QuerySettings(problem, costs, states, first, bound, yardstick, criteria, budget, 1.5 * share)

    placement = options.placement()
    with Session(options, placement) as session:
        best, reason, iterations = session.run(query_block, inputs, run)[0]
    if best.estimated and reason == Reason.BUDGET:
        with suppress(LimitReached):
            best = problem.sum(best.states, share, deadline.remaining)[0]
        reason = Reason.TIME_LIMIT if timed else reason
    energy = max(best.energy, bound)
    return Minimum(best.states, energy, bound, reason, "search", iterations, estimated=best.estimated)
