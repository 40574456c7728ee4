"""The other route to the best assignment: max-product on join-graphs, which is exact where it fits."""

import math

import numpy as np

from distbp.discrete.evidence import Evidence, resolve_evidence
from distbp.discrete.factors import lengths
from distbp.discrete.gap import Yardstick
from distbp.discrete.labelling.conversion import to_model
from distbp.discrete.labelling.options import MapOptions
from distbp.discrete.labelling.pairwise import PairwiseModel
from distbp.discrete.labelling.result import Labelling
from distbp.discrete.model import Model
from distbp.errors import InputError
from distbp.results import Reason
from distbp.runtime.deadline import Deadline
from distbp.runtime.run import Run

# Elimination over this many table entries takes about as long as min-sum needs to give up; once it has
# given up, a proof is worth a few seconds.
CHEAP_ENTRIES, AFFORDABLE_ENTRIES = 1e7, 3e8
_ENTRIES_PER_SECOND, _BYTES_PER_ENTRY = 5e7, 8
# The largest model that is converted and ordered for `CHEAP_ENTRIES`; a larger budget raises both alike.
_MOST_NODES, _MOST_PAIR_COSTS = 1500, 2e5
# Exponentials keep about eight digits of a cost that is this many times smaller than the largest.
_MOST_CONTRAST = 1e8


def run_join_graph(
    model: Model, evidence: Evidence, options: MapOptions, run: Run, ibound: int | None = None
) -> Labelling:
    """Return the best labelling that max-product finds, with infinite energy if there is none."""
    from distbp.discrete.max_product.search import maximize
    from distbp.discrete.simplify import Impossible

    labels = np.maximum(evidence.observed, 0)
    try:
        best = maximize(model, evidence, options, run, ibound)
    except InputError as error:
        if not isinstance(error.__context__, Impossible):
            raise
        return _result(run, Reason.INFEASIBLE, labels, math.inf, math.inf, 0, None)
    labels = labels if best.assignment is None else best.assignment.astype(np.int64)
    reason = Reason.OPTIMAL if best.optimal else Reason.BUDGET if best.stop == Reason.METHOD else best.stop
    return _result(run, reason, labels, best.energy, best.lower_bound, best.iterations, best.ibound)


def _result(
    run: Run,
    reason: Reason,
    labels: np.ndarray,
    energy: float,
    bound: float,
    iterations: int,
    ibound: int | None,
) -> Labelling:
    return run.result(
        Labelling,
        reason,
        method="join-graph",
        iterations=iterations,
        assignment=labels,
        energy=energy,
        lower_bound=bound,
        optimal=reason == Reason.OPTIMAL,
        ibound=ibound,
    )


def eliminate_within(
    entries: float, model: PairwiseModel, yardstick: Yardstick, options: MapOptions, run: Run
) -> Labelling | None:
    """Return the optimum of a pairwise model, or None if that takes more `entries` or breaks a limit."""
    deadline = run.deadline
    entries = min(entries, 0.5 * run.memory() / _BYTES_PER_ENTRY, deadline.remaining * _ENTRIES_PER_SECOND)
    tables = to_model(model) if _may_fit(model, entries) else None
    if tables is None or not _fits(tables.model, entries, options.seed, deadline):
        return None
    while True:
        # The tables' energies are on another scale, so the caller's history must not see them.
        limit = None if options.time_limit is None else max(0.0, deadline.remaining)
        quiet = MapOptions(rtol=0.0, seed=options.seed, time_limit=limit, memory_limit=options.memory_limit)
        with run.nested(quiet) as inner:
            found = run_join_graph(tables.model, resolve_evidence(tables.model, None), quiet, inner)
        if found.energy > found.lower_bound:
            return None
        if not found.optimal or tables.most <= _MOST_CONTRAST * tables.least:
            break
        # Small costs were blurred. No optimum pays a cost above this energy, so without those they show.
        ceiling = 2 * found.energy * tables.unit + tables.most / _MOST_CONTRAST
        if ceiling < tables.most / 10:
            tables = to_model(model, ceiling)
        elif tables.most <= _MOST_CONTRAST * yardstick.step:
            break
        else:
            return None
    labels, iteration = found.assignment.reshape(model.shape), len(run.history) + 1
    energy = model.energy(labels) + yardstick.offset if found.optimal else math.inf
    run.report(iteration, 0.0, found.reason, energy=energy, lower_bound=energy)
    return _result(run, found.reason, labels, energy, energy, iteration, found.ibound)


def _may_fit(model: PairwiseModel, entries: float) -> bool:
    allowance = max(1.0, entries / CHEAP_ENTRIES)
    if model.n_variables > min(allowance * _MOST_NODES, entries):
        return False
    counts = lengths(model.label_ptr).astype(np.float64)
    if model.is_grid:
        cluster = model.n_variables // max(model.shape) + 1
        if cluster * math.log(counts[0]) > math.log(2 * entries / model.n_variables):
            return False
    return counts[model.edges].prod(axis=1).sum() <= allowance * _MOST_PAIR_COSTS


def _fits(model: Model, entries: float, seed: int, deadline: Deadline) -> bool:
    from distbp.discrete.planning.planner import Planner, reduce_model
    from distbp.discrete.simplify import Impossible

    try:
        reduced = reduce_model(model, resolve_evidence(model, None))
    except Impossible:
        return True
    if not len(reduced.variables):
        return True
    order = Planner(model, reduced, seed=seed).order_for_exact(entries, deadline)
    return order.complete and order.entries <= entries
