"""`most_probable`: choose the route, run it, and refuse to return an infeasible answer."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

from distbp.discrete.adapters import as_model
from distbp.discrete.evidence import Evidence, resolve_evidence
from distbp.discrete.factors import lengths
from distbp.discrete.gap import Yardstick
from distbp.discrete.labelling.conversion import conversion_bytes, from_model, with_evidence
from distbp.discrete.labelling.elimination import (
    AFFORDABLE_ENTRIES,
    CHEAP_ENTRIES,
    eliminate_within,
    run_join_graph,
)
from distbp.discrete.labelling.levelling import levelled
from distbp.discrete.labelling.options import MapOptions
from distbp.discrete.labelling.pairwise import PairwiseModel
from distbp.discrete.labelling.result import Labelling
from distbp.discrete.model import Model
from distbp.discrete.planning.budget import check_memory, driver_memory
from distbp.errors import InputError, Interrupted, NotConvergedError
from distbp.results import Reason
from distbp.runtime.checkpoint import fingerprint
from distbp.runtime.deadline import GRACE_SECONDS, LimitReached
from distbp.runtime.run import Run


def most_probable(model: Any, evidence: Any = None, **options: Any) -> Labelling:
    """Find the assignment of least energy, and a lower bound that shows how good it is.

    The run is anytime: it ends when energy and bound meet, when both stall, or at a limit.

    Parameters
    ----------
    model : Model or PairwiseModel
        From `read_model`, `grid_model` or `graph_model`; or a pgmpy or pyAgrum network.
    evidence : mapping, optional
        For a `Model`, as in `marginals`. Otherwise a label for some nodes, or points such as ``(3, 4)``.
    method : {"auto", "min-sum", "join-graph"}
        Min-sum takes pairwise models. Max-product on join-graphs takes any `Model`, in this process, and is
        exact if that fits. ``"auto"`` uses it for larger factors and for small pairwise models.
    c : {"auto", "tree-reweighted", "convex", "plain"}, float, or one per edge
        The reweighting of min-sum. ``"auto"`` is tree-reweighted, and starts a grid from coarser grids.
    min_marginals : bool
        Also return the min-marginals, and whether they decode uniquely.
    ibound : int, optional
        The most variables in a cluster of the join-graph.
    rtol : float
        The gap between energy and bound, relative to the energy, that counts as optimal. A large
        constant or a huge cost in the energy does not widen it.
    **options
        Those of every solver: ``workers``, ``cluster``, ``blocks``, ``partitioner``, ``schedule``,
        ``sweep``, ``damping``, ``max_staleness``, ``maxiter``, ``time_limit``, ``memory_limit``, ``seed``,
        ``checkpoint``, ``callback`` and ``progress``.

    Returns
    -------
    Labelling

    Raises
    ------
    InputError
        If the model, the evidence or an option is wrong, or the evidence is proved impossible.
    NotConvergedError
        If no assignment that meets the hard constraints was found.

    Examples
    --------
    >>> import distbp
    >>> costs = [[[0, 4], [3, 2], [0, 4]], [[0, 4], [1, 3], [9, 0]]]
    >>> result = most_probable(distbp.grid_model(costs, distbp.Potts(weight=1)))
    >>> result.assignment.tolist(), result.energy, result.optimal
    ([[0, 0, 0], [0, 0, 1]], 6.0, True)
    """
    chosen = MapOptions.parse(options)
    model = model if isinstance(model, PairwiseModel) else as_model(model)
    with Run(chosen) as run:
        run.deadline.reprieve(GRACE_SECONDS)
        problem, observed = _problem(model, evidence, chosen, run)
        run.resume(lambda: _fingerprint(problem))
        if isinstance(problem, PairwiseModel):
            result = _solve_pairwise(problem, chosen, run)
        else:
            result = run_join_graph(model, problem, chosen, run, chosen.ibound)
        result = replace(result, _model=model)
    if result.lower_bound == math.inf:
        if observed and isinstance(model, Model):
            raise InputError("the evidence is impossible: it has probability zero")
        raise NotConvergedError("no assignment meets all the hard constraints; relax some of them", result)
    if result.energy == math.inf:
        raise NotConvergedError(
            f"found no assignment that meets the hard constraints ({result.reason}); there may be one. "
            "Allow more time or iterations, try another seed, or make some infinite costs finite",
            result,
        )
    return result


def _fingerprint(model: PairwiseModel) -> str:
    return fingerprint("map", model.shape, model.label_ptr, model.costs, model.edges, *model.coupling)


def _problem(model: Any, evidence: Any, options: MapOptions, run: Run) -> tuple[Any, bool]:
    """Return the costs for min-sum or the evidence for the join-graph, and whether there is evidence."""
    if isinstance(model, PairwiseModel):
        if options.method == "join-graph":
            raise InputError('method="join-graph" takes a Model; "auto" solves small pairwise models exactly')
        options.reject("ibound", because="to a model from grid_model or graph_model")
        return (model, False) if evidence is None else (with_evidence(model, evidence), True)
    given: Evidence = resolve_evidence(model, evidence)
    observed = bool(given.soft or (given.observed >= 0).any())
    widest = int(lengths(model.scope_ptr).max(initial=0))
    if widest <= 2 and options.method != "join-graph" and options.ibound is None:
        # Min-sum's blocks copy the costs once more. A join-graph needs half as much.
        need, limit = conversion_bytes(model) * (1 + (options.cluster is None)), driver_memory(run)
        if need > limit and options.method == "auto" and not options.for_min_sum():
            return given, observed
        check_memory("min-sum on this model", need, limit)
        return from_model(model, given), observed
    why = f"this model has a factor over {widest} variables" if widest > 2 else "a join-graph was asked for"
    if options.method == "min-sum":
        raise InputError(f'method="min-sum" needs a pairwise model, and {why}')
    options.reject(*options.for_min_sum(), because=f"here: it is for min-sum on pairwise models, and {why}")
    return given, observed


def _solve_pairwise(model: PairwiseModel, options: MapOptions, run: Run) -> Labelling:
    level, yardstick = levelled(model)
    result = _solve_levelled(level, yardstick, options, run)
    if level is model:
        return result
    energy = model.energy(result.assignment)
    return replace(result, energy=energy, lower_bound=min(result.lower_bound, energy))


def _solve_levelled(model: PairwiseModel, yardstick: Yardstick, options: MapOptions, run: Run) -> Labelling:
    free = options.method == "auto" and not options.for_min_sum() and options.maxiter is None
    if free and (exact := eliminate_within(CHEAP_ENTRIES, model, yardstick, options, run)) is not None:
        return exact
    from distbp.discrete.labelling.driver import run_min_sum

    result = run_min_sum(model, yardstick, options, run)
    if free and result.reason == Reason.STALLED:
        with suppress(Interrupted, LimitReached):
            result = eliminate_within(AFFORDABLE_ENTRIES, model, yardstick, options, run) or result
        return replace(result, seconds=run.deadline.elapsed)
    return result
