"""The routes to the most probable assignment: graph cuts, min-sum, join-graphs, and the anytime search."""

import math
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from distbp.discrete.gap import Minimum, Yardstick
from distbp.discrete.joingraph.budget import MEMORY_SHARE, SECONDS
from distbp.discrete.joingraph.driver import JoinGraphDriver
from distbp.discrete.joingraph.plan import OPERATIONS_PER_SECOND
from distbp.discrete.joingraph.planner import Planner
from distbp.discrete.model.evidence import Evidence, resolve_evidence
from distbp.discrete.model.factors import Factors
from distbp.discrete.model.network import Model
from distbp.discrete.model.simplify import Impossible, reduce_model
from distbp.discrete.options import MapOptions
from distbp.discrete.pairwise import cuts
from distbp.discrete.pairwise.conversion import cost_tables, from_model, to_model, with_evidence
from distbp.discrete.pairwise.model import PairwiseModel
from distbp.discrete.pairwise.scales import has_weak_data, levelled
from distbp.discrete.search.costs import Costs, Recoding
from distbp.discrete.search.driver import Search, affordable
from distbp.errors import InputError, Interrupted
from distbp.results import Reason
from distbp.runtime.checkpoint import fingerprint
from distbp.runtime.deadline import LimitReached
from distbp.runtime.run import Run
from distbp.runtime.session import Session
from partitioners._core.segments import lengths

# Elimination over this many table entries, or so many for each of the model's own, comes before all else.
_CHEAP_ENTRIES, _CHEAP_PER_ENTRY = 1e7, 50
_ENTRIES_PER_SECOND, _BYTES_PER_ENTRY = 5e7, 8
# The largest pairwise model that is converted and ordered for that.
_MOST_NODES, _MOST_PAIR_COSTS = 1500, 2e5
# Exponentials keep about eight digits of a cost that is this many times smaller than the largest.
_MOST_CONTRAST = 1e8
# With so many labels, in no order, expansion is quicker than min-sum. With more, it follows on a wide gap.
_FEW_LABELS, _WIDE_GAP = 16, 0.01
# With more terms than this, min-sum's own search of whole trees gains faster than neighbourhoods do.
_MANY_TERMS = 50_000
_ENDLESS = 10**9


def minimise(
    model: Model | PairwiseModel, evidence: Any, start: Any, options: MapOptions, run: Run
) -> Minimum:
    """Return the best that the model's route finds, with infinite energy if it finds nothing feasible."""
    if isinstance(model, PairwiseModel):
        if options.method == "join-graph":
            raise InputError('method="join-graph" takes a Model; "auto" solves small pairwise models exactly')
        options.reject("ibound", because="to a model from grid_model or graph_model")
        return _minimise_pairwise(model if evidence is None else with_evidence(model, evidence), start, run)
    if evidence.soft:
        model.require_probabilities("soft evidence")
    if start is not None:
        start = np.where(evidence.observed < 0, model.indices(start), evidence.observed)
    if _suits_min_sum(model, options, run):
        return _minimise_pairwise(from_model(model, evidence), start, run)
    run.resume(
        lambda: fingerprint("max-product", *model.arrays, *evidence.arrays, options.ibound, options.seed)
    )
    score = partial(_energy, model, evidence)
    first = _first(np.maximum(evidence.observed, 0), start, score, run, "join-graph")
    if run.saved and "labels" in run.saved.arrays:
        run.saved = None
    return _no_worse(_minimise_network(model, evidence, first, run), first, score)


def _is_free(options: MapOptions) -> bool:
    """Say whether the caller has left the choice of methods open."""
    unnamed = options.method == "auto" and not options.for_min_sum and options.auto_partition
    return unnamed and options.maxiter is None and options.ibound is None


def _energy(model: Model, evidence: Evidence, states: np.ndarray) -> float:
    with np.errstate(divide="ignore"):
        soft = sum(float(np.log(likelihood[states[v]])) for v, likelihood in evidence.soft.items())
    return model.energy(states) - soft


def _first(nothing: np.ndarray, start: Any, score: Any, run: Run, method: str) -> Minimum:
    """Return the better of the caller's start and the checkpoint's labels, if there is either."""
    best = Minimum(nothing, math.inf, -math.inf, Reason.BUDGET, method)
    if start is not None:
        best = best._replace(energy=score(start), assignment=np.array(start, np.int64))
    if run.saved and "labels" in run.saved.arrays:
        labels = run.saved.arrays["labels"].astype(np.int64).reshape(nothing.shape)
        best = best._replace(iterations=run.saved.iteration, lower_bound=float(run.saved.arrays["bound"][0]))
        if (energy := score(labels)) < best.energy:
            best = best._replace(assignment=labels, energy=energy)
    return best


def _no_worse(best: Minimum, first: Minimum, score: Any) -> Minimum:
    """Score the answer on the caller's own model, and fall back on the start if that is better."""
    energy = score(best.assignment) if best.energy < math.inf else math.inf
    bound = energy if best.lower_bound >= best.energy else min(best.lower_bound, energy)
    if first.energy < energy:
        return best._replace(
            assignment=first.assignment, energy=first.energy, lower_bound=min(bound, first.energy)
        )
    return best._replace(energy=energy, lower_bound=bound)


def _suits_min_sum(model: Model, options: MapOptions, run: Run) -> bool:
    widest = int(lengths(model.scope_ptr).max(initial=0))
    if widest <= 2 and options.method != "join-graph" and options.ibound is None:
        # Its costs hold each table both ways round, and its blocks copy them. A join-graph needs half.
        need = 2 * model.values.nbytes * (1 + (options.cluster is None))
        if need > run.memory(driver=True) and options.method == "auto" and not options.for_min_sum:
            return False
        run.require_memory(need, "min-sum on this model", driver=True)
        return True
    why = f"this model has a factor over {widest} variables" if widest > 2 else "a join-graph was asked for"
    if options.method == "min-sum":
        raise InputError(f'method="min-sum" needs a pairwise model, and {why}')
    options.reject(*options.for_min_sum, because=f"here: it is for min-sum on pairwise models, and {why}")
    return False


def _minimise_network(model: Model, evidence: Evidence, best: Minimum, run: Run) -> Minimum:
    options = MapOptions.of(run)
    placement = options.placement()
    if not (_is_free(options) and affordable(len(model.values), model.n_factors, placement.blocks, run)):
        return _max_product(model, evidence, best, run)
    # While this session is open, all others of the call share its actors.
    with Session(options, placement) as session:
        best = _max_product(
            model, evidence, best, run, max(_CHEAP_ENTRIES, _CHEAP_PER_ENTRY * len(model.values))
        )
        if best.reason in (Reason.OPTIMAL, Reason.INFEASIBLE):
            return best
        reduced = reduce_model(model, evidence)
        yardstick = Yardstick.of(reduced.factors, model.unit)
        search = Search(Costs.of_logs(reduced, model.unit), best, yardstick, options, run, session)
        return search.minimum(partial(_prove, run, SECONDS))


def _max_product(
    model: Model, evidence: Evidence, best: Minimum | None, run: Run, entries: float | None = None
) -> Minimum:
    """Run the schedule of i-bounds; or with `entries`, only an exact plan of at most so many."""
    options = MapOptions.of(run)
    best = best or Minimum(np.maximum(evidence.observed, 0), math.inf, -math.inf, Reason.BUDGET, "join-graph")
    if model.unit != 1:
        return _in_units(model, evidence, best, run, entries)
    try:
        reduced = reduce_model(model, evidence)
        if not len(reduced.variables):
            energy = -reduced.log_scale
            run.report(0, 0.0, Reason.OPTIMAL, energy=energy, lower_bound=energy)
            return Minimum(
                reduced.assignment(reduced.variables), energy, energy, Reason.OPTIMAL, "join-graph", 0, 1
            )
        with ExitStack() as exits:
            planner = Planner(model, reduced, options, run.deadline, maximizes=True)
            driver = JoinGraphDriver(planner, options, run, exits)
            if entries is None:
                return driver.minimum(best)
            exact = driver.schedule.exact(entries)
            return driver.minimum(best, [exact]) if exact else best
    except Impossible:
        return best._replace(lower_bound=math.inf, reason=Reason.INFEASIBLE)


def _in_units(model: Model, evidence: Evidence, best: Minimum, run: Run, entries: float | None) -> Minimum:
    """Run max-product on tables whose logs are on another scale, which the history must not see."""
    with run.nested() as inner:
        found = _max_product(Model.from_flat(*model.arrays), evidence, None, inner, entries)
    if found.lower_bound == -math.inf:
        return best
    figures = {"energy": model.in_units(found.energy), "lower_bound": model.in_units(found.lower_bound)}
    run.report(
        found.iterations, inner.history[-1].residual if inner.history else 0.0, found.reason, **figures
    )
    return found._replace(**figures)


def _prove(
    run: Run, last: float, costs: Factors, exact_seconds: float, seconds: float
) -> tuple[float, np.ndarray | None]:
    """Bound the least of some costs on join-graphs, and decode them. Each table's least cost is 0.

    The last attempt at an exact answer, for which no seconds are set, gets `last`.
    """
    tables = to_model(costs)
    options = MapOptions(rtol=0.0, workers=0, seed=run.options.seed, memory_limit=run.options.memory_limit)
    best = Minimum(np.zeros(costs.variable_count, np.int64), math.inf, -math.inf, Reason.BUDGET, "join-graph")
    reduced = reduce_model(tables.model, resolve_evidence(tables.model, None))
    placement, blocks = run.account.placement, run.account.blocks
    with run.nested(options) as inner, ExitStack() as exits:
        exits.callback(vars(run.account).update, placement=placement, blocks=blocks)
        planner = Planner(tables.model, reduced, options, run.deadline, maximizes=True)
        driver = JoinGraphDriver(planner, options, inner, exits)
        schedule, budget = driver.schedule, driver.schedule.budget
        budget.total = (exact_seconds if exact_seconds < math.inf else last) * OPERATIONS_PER_SECOND
        if exact := schedule.exact():
            best = driver.minimum(best, [exact])
        else:
            budget.total = budget.spent + seconds * OPERATIONS_PER_SECOND
            best = driver.minimum(best, schedule.bounding())
    return tables.unit * best.lower_bound, best.assignment if best.energy < math.inf else None


def _minimise_pairwise(given: PairwiseModel, start: Any, run: Run) -> Minimum:
    run.resume(
        lambda: fingerprint("map", given.shape, given.label_ptr, given.costs, given.edges, *given.coupling)
    )
    first = _first(np.zeros(given.shape, np.int64), start, given.energy, run, "min-sum")
    model, yardstick = levelled(given)
    if _is_free(MapOptions.of(run)):
        best = _by_all_means(model, yardstick, first, run)
    else:
        best = _min_sum(model, yardstick, first, MapOptions.of(run), run)
    plain = model is given and first.energy == math.inf and best.method != "search"
    return best if plain else _no_worse(best, first, given.energy)


def _min_sum(
    model: PairwiseModel,
    yardstick: Yardstick,
    best: Minimum,
    options: MapOptions,
    run: Run,
    brief: bool = False,
) -> Minimum:
    from distbp.discrete.pairwise.driver import run_min_sum

    return run_min_sum(model, yardstick, best, options, run, brief)


def _by_all_means(model: PairwiseModel, yardstick: Yardstick, best: Minimum, run: Run) -> Minimum:
    """Try the methods in the order of their speed, each from the best so far, until one proves it."""
    options, labels = MapOptions.of(run), model.label_ptr[1]
    metric = cuts.suits_cuts(model, yardstick, run)
    if metric and labels == 2 and (exact := cuts.cut_exactly(model, yardstick, run)):
        return exact
    metric &= labels > 2
    few = labels <= _FEW_LABELS
    if exact := _eliminate(model, yardstick, options, run):
        return exact
    placement = options.placement()
    try:
        # While this session is open, all others of the call share its actors.
        with Session(options, placement) as session:
            if metric and not run.saved and ((few and model.coupling.reach <= 1) or has_weak_data(model)):
                best = cuts.expand(model, yardstick, best, run)
            if best.energy < math.inf and (limit := run.spent()):
                return best._replace(reason=limit)
            counts = lengths(model.label_ptr)
            entries = counts[model.edges].prod(axis=1).sum() if model.ragged else len(model.edges) * labels**2
            searches = affordable(entries + len(model.costs), yardstick.terms, placement.blocks, run)
            best = _min_sum(model, yardstick, best, options, run, searches and yardstick.terms < _MANY_TERMS)
            timed = options.time_limit is not None
            wide = (
                timed
                or few
                or best.energy - best.lower_bound > _WIDE_GAP * abs(best.energy - yardstick.offset)
            )
            if metric and wide and best.reason == Reason.STALLED:
                best = cuts.expand(model, yardstick, best, run)
            if best.reason != Reason.STALLED or run.spent():
                return best._replace(reason=(best.reason == Reason.STALLED and run.spent()) or best.reason)
            if searches:
                search = Search(_pair_costs(model), best, yardstick, options, run, session)
                return search.minimum(partial(_prove, run, SECONDS / 5))
            return (
                _min_sum(model, yardstick, best, replace(options, maxiter=_ENDLESS), run) if timed else best
            )
    except (Interrupted, LimitReached):
        if best.energy == math.inf:
            raise
        return best._replace(reason=run.spent() or Reason.TIME_LIMIT)


def _pair_costs(model: PairwiseModel) -> Costs:
    factors = cost_tables(model).renumbered(np.arange(model.n_variables))
    return Costs.of(factors, 0.0, Recoding.identity(factors.cardinalities))


def _eliminate(model: PairwiseModel, yardstick: Yardstick, options: MapOptions, run: Run) -> Minimum | None:
    """Return the optimum of a pairwise model, or None if that takes long or breaks a limit."""
    room = run.memory(share=MEMORY_SHARE) / _BYTES_PER_ENTRY
    entries = min(_CHEAP_ENTRIES, room, run.deadline.remaining * _ENTRIES_PER_SECOND)
    if not _may_fit(model, entries):
        return None
    # The tables' energies are on another scale, so the caller's history must not see them.
    costs = cost_tables(model)
    tables = to_model(costs)
    quiet = replace(options, rtol=0.0, checkpoint=None, callback=None)
    while True:
        with run.nested(quiet) as inner:
            found = _max_product(tables.model, resolve_evidence(tables.model, None), None, inner, entries)
        if found.energy > found.lower_bound:
            return None
        if found.reason == Reason.INFEASIBLE or tables.most <= _MOST_CONTRAST * tables.least:
            break
        # Small costs were blurred. No optimum pays a cost above this energy, so without those they show.
        ceiling = 2 * found.energy * tables.unit + tables.most / _MOST_CONTRAST
        if ceiling < tables.most / 10:
            tables = to_model(costs, ceiling)
        elif tables.most <= _MOST_CONTRAST * yardstick.step:
            break
        else:
            return None
    labels = found.assignment.reshape(model.shape)
    iteration = run.history[-1].iteration + 1 if run.history else 1
    energy = model.energy(labels) + yardstick.offset if found.reason == Reason.OPTIMAL else math.inf
    run.report(iteration, 0.0, found.reason, energy=energy, lower_bound=energy)
    return found._replace(assignment=labels, energy=energy, lower_bound=energy, iterations=iteration)


def _may_fit(model: PairwiseModel, entries: float) -> bool:
    if model.n_variables > min(_MOST_NODES, entries):
        return False
    counts = lengths(model.label_ptr).astype(np.float64)
    if model.is_grid:
        cluster = model.n_variables // max(model.shape) + 1
        if cluster * math.log(counts[0]) > math.log(2 * entries / model.n_variables):
            return False
    return counts[model.edges].prod(axis=1).sum() <= _MOST_PAIR_COSTS
