"""The routes to the most probable assignment: min-sum on pairwise costs, and max-product on join-graphs."""

import math
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from distbp.discrete.gap import Minimum, Yardstick
from distbp.discrete.joingraph.budget import MEMORY_SHARE
from distbp.discrete.joingraph.driver import JoinGraphDriver
from distbp.discrete.joingraph.planner import Planner
from distbp.discrete.model.evidence import Evidence, resolve_evidence
from distbp.discrete.model.network import Model
from distbp.discrete.model.simplify import Impossible, reduce_model
from distbp.discrete.options import MapOptions
from distbp.discrete.pairwise.conversion import from_model, to_model, with_evidence
from distbp.discrete.pairwise.model import PairwiseModel
from distbp.discrete.pairwise.scales import levelled
from distbp.errors import InputError, Interrupted
from distbp.results import Reason
from distbp.runtime.checkpoint import fingerprint
from distbp.runtime.deadline import LimitReached
from distbp.runtime.run import Run
from partitioners._core.segments import lengths

# Elimination over this many table entries takes about as long as min-sum needs to give up; once it has
# given up, a proof is worth a few seconds.
_CHEAP_ENTRIES, _AFFORDABLE_ENTRIES = 1e7, 3e8
_ENTRIES_PER_SECOND, _BYTES_PER_ENTRY = 5e7, 8
# The largest model that is converted and ordered for `_CHEAP_ENTRIES`; a larger budget raises both alike.
_MOST_NODES, _MOST_PAIR_COSTS = 1500, 2e5
# Exponentials keep about eight digits of a cost that is this many times smaller than the largest.
_MOST_CONTRAST = 1e8


def minimise(model: Model | PairwiseModel, evidence: Any, options: MapOptions, run: Run) -> Minimum:
    """Return the best that the model's route finds, with infinite energy if it finds nothing feasible."""
    if isinstance(model, PairwiseModel):
        if options.method == "join-graph":
            raise InputError('method="join-graph" takes a Model; "auto" solves small pairwise models exactly')
        options.reject("ibound", because="to a model from grid_model or graph_model")
        return _minimise_pairwise(model if evidence is None else with_evidence(model, evidence), options, run)
    if _suits_min_sum(model, options, run):
        return _minimise_pairwise(from_model(model, evidence), options, run)
    run.resume(
        lambda: fingerprint("max-product", *model.arrays, *evidence.arrays, options.ibound, options.seed)
    )
    return _max_product(model, evidence, options, run)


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


def _max_product(
    model: Model, evidence: Evidence, options: MapOptions, run: Run, entries: float | None = None
) -> Minimum:
    """Run the schedule of i-bounds; or with `entries`, only an exact plan of at most so many."""
    nothing = Minimum(np.maximum(evidence.observed, 0), math.inf, -math.inf, Reason.BUDGET, "join-graph")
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
                return driver.minimum(nothing)
            exact = driver.schedule.exact(entries)
            return driver.minimum(nothing, [exact]) if exact else nothing
    except Impossible:
        return nothing._replace(lower_bound=math.inf, reason=Reason.INFEASIBLE)


def _minimise_pairwise(given: PairwiseModel, options: MapOptions, run: Run) -> Minimum:
    run.resume(
        lambda: fingerprint("map", given.shape, given.label_ptr, given.costs, given.edges, *given.coupling)
    )
    model, yardstick = levelled(given)
    free = options.method == "auto" and not options.for_min_sum
    free &= options.maxiter is None and options.auto_partition
    best = _eliminate(_CHEAP_ENTRIES, model, yardstick, options, run) if free else None
    if best is None:
        from distbp.discrete.pairwise.driver import run_min_sum

        best = run_min_sum(model, yardstick, options, run)
        if free and best.reason == Reason.STALLED:
            with suppress(Interrupted, LimitReached):
                best = _eliminate(_AFFORDABLE_ENTRIES, model, yardstick, options, run) or best
    if model is given:
        return best
    energy = given.energy(best.assignment)
    return best._replace(energy=energy, lower_bound=min(best.lower_bound, energy))


def _eliminate(
    entries: float, model: PairwiseModel, yardstick: Yardstick, options: MapOptions, run: Run
) -> Minimum | None:
    """Return the optimum of a pairwise model, or None if that takes more `entries` or breaks a limit."""
    room = run.memory(share=MEMORY_SHARE) / _BYTES_PER_ENTRY
    entries = min(entries, room, run.deadline.remaining * _ENTRIES_PER_SECOND)
    if not _may_fit(model, entries):
        return None
    # The tables' energies are on another scale, so the caller's history must not see them.
    tables = to_model(model)
    quiet = replace(options, rtol=0.0, checkpoint=None, callback=None)
    while True:
        with run.nested(quiet) as inner:
            found = _max_product(tables.model, resolve_evidence(tables.model, None), quiet, inner, entries)
        if found.energy > found.lower_bound:
            return None
        if found.reason == Reason.INFEASIBLE or tables.most <= _MOST_CONTRAST * tables.least:
            break
        # Small costs were blurred. No optimum pays a cost above this energy, so without those they show.
        ceiling = 2 * found.energy * tables.unit + tables.most / _MOST_CONTRAST
        if ceiling < tables.most / 10:
            tables = to_model(model, ceiling)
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
    allowance = max(1.0, entries / _CHEAP_ENTRIES)
    if model.n_variables > min(allowance * _MOST_NODES, entries):
        return False
    counts = lengths(model.label_ptr).astype(np.float64)
    if model.is_grid:
        cluster = model.n_variables // max(model.shape) + 1
        if cluster * math.log(counts[0]) > math.log(2 * entries / model.n_variables):
            return False
    return counts[model.edges].prod(axis=1).sum() <= allowance * _MOST_PAIR_COSTS
