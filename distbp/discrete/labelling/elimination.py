"""The other route to the best assignment: max-product on join-graphs, which is exact where it fits."""

import math

import numpy as np

from distbp.discrete.evidence import Evidence, resolve_evidence
from distbp.discrete.factors import lengths
from distbp.discrete.labelling.conversion import to_model
from distbp.discrete.labelling.options import MapOptions
from distbp.discrete.labelling.pairwise import PairwiseModel
from distbp.discrete.labelling.result import Labelling
from distbp.discrete.model import Model
from distbp.errors import InputError
from distbp.runtime.coordinator import Checked, Progress, Stop
from distbp.runtime.watch import Watch

# Elimination over this many table entries takes about as long as min-sum needs to give up.
_CHEAP_ENTRIES = 1e7
_MOST_NODES = 1500


def run_join_graph(
    model: Model, evidence: Evidence, options: MapOptions, watch: Watch, ibound: int | None = None
) -> Labelling:
    """Return the best labelling that max-product finds, with infinite energy if there is none."""
    from distbp.discrete.max_product.search import maximize
    from distbp.discrete.simplify import Impossible

    labels = np.maximum(evidence.observed, 0)
    try:
        best = maximize(model, evidence, options, watch, ibound)
    except InputError as error:
        if not isinstance(error.__context__, Impossible):
            raise
        return Labelling(labels, math.inf, math.inf, False, "infeasible", "join-graph", 0, **watch.account())
    labels = labels if best.assignment is None else best.assignment.astype(np.int64)
    reason = "optimal" if best.optimal else "budget spent" if best.stop == Stop.METHOD else best.stop.value
    figures = best.energy, best.lower_bound, best.optimal, reason, "join-graph", best.iterations, best.ibound
    return Labelling(labels, *figures, **watch.account())


def eliminate_if_cheap(model: PairwiseModel, options: MapOptions, watch: Watch) -> Labelling | None:
    """Return the optimum of a small pairwise model, or None if min-sum is the better way."""
    tables = to_model(model) if _may_be_cheap(model, options.memory(0.5)) else None
    if tables is None:
        return None
    from distbp.discrete.planning.planner import Planner, reduce_model
    from distbp.discrete.simplify import Impossible

    evidence = resolve_evidence(tables, None)
    try:
        reduced = reduce_model(tables, evidence)
    except Impossible:
        pass
    else:
        if len(reduced.variables):
            order = Planner(tables, reduced, seed=options.seed).order_for_exact(
                _CHEAP_ENTRIES, watch.deadline
            )
            if not order.complete or order.entries > _CHEAP_ENTRIES:
                return None
    # The tables' energies are on another scale, so the caller's history must not see them.
    quiet = MapOptions(rtol=0.0, seed=options.seed)
    found = run_join_graph(tables, evidence, quiet, Watch(quiet))
    if found.energy > found.lower_bound:
        return None
    labels = found.assignment.reshape(model.shape)
    energy = model.energy(labels) if found.optimal else math.inf
    details = {"energy": energy, "lower_bound": energy}
    watch.handle(Checked(Progress(1, 0.0, watch.deadline.elapsed, details), Stop.CONVERGED))
    figures = energy, energy, found.optimal, found.reason, "join-graph", 1, found.ibound
    return Labelling(labels, *figures, **watch.account())


def _may_be_cheap(model: PairwiseModel, memory: float) -> bool:
    if model.n_variables > _MOST_NODES or memory < 16 * _CHEAP_ENTRIES:
        return False
    counts = lengths(model.label_ptr).astype(np.float64)
    if model.is_grid:
        cluster = model.n_variables // max(model.shape) + 1
        if cluster * math.log(counts[0]) > math.log(_CHEAP_ENTRIES / model.n_variables):
            return False
    return counts[model.edges].prod(axis=1).sum() <= _CHEAP_ENTRIES / 50
