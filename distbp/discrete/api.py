"""The entry points: marginals, the probability of evidence, and the most probable assignment."""

import math
from collections.abc import Mapping
from typing import Any

from distbp.discrete.batch import answer_cases
from distbp.discrete.gibbs import as_distribution
from distbp.discrete.labelling import minimise
from distbp.discrete.model.adapters import as_model
from distbp.discrete.model.cases import resolve_cases
from distbp.discrete.model.evidence import resolve_evidence
from distbp.discrete.model.network import Model
from distbp.discrete.model.simplify import explained
from distbp.discrete.options import MapOptions, MarginalOptions
from distbp.discrete.pairwise.model import PairwiseModel
from distbp.discrete.propagation import require_written
from distbp.discrete.queries import answer, checked_query
from distbp.discrete.results import Labelling, Marginals
from distbp.discrete.unfolding import eliminated_minimum, unfolded_minimum
from distbp.errors import InputError, NotConvergedError
from distbp.results import Reason
from distbp.runtime.run import Run


def marginals(
    model: Any,
    evidence: Mapping[Any, Any] | None = None,
    *,
    query: Any = None,
    joint: Any = None,
    cases: Any = None,
    **options: Any,
) -> Marginals:
    """Return every variable's distribution given the evidence, and the log of its probability.

    Parameters
    ----------
    model : Model or PairwiseModel
        Or a network of pgmpy or pyAgrum. With costs, p is proportional to exp(-energy).
    evidence : mapping, optional
        From variables to states, each by name or index; or to a likelihood per state, as soft evidence.
    query : list, optional
        The variables whose distributions are wanted. What cannot affect them is left out.
    cases : DataFrame, list of mappings, or array, optional
        Further observations, a row for each case. The result then has a row for each too.
    joint : list, optional
        A few variables whose joint distribution is wanted too, or a list of such lists.
    method : {"auto", "ijgp", "bp", "mini-clustering", "exact"}
        "auto" is exact when that fits the budget, and otherwise spends it on bounds, IJGP and sampling.
    ibound : int
        The most variables in a cluster, 10 by default; for "auto", a cap. A wider factor keeps its own.
    construction : {"partition", "grouping"}
        How "ijgp" builds its join-graph.
    order : str or list
        "min-fill", "weighted-min-fill", "min-size", "sweep", "index", or the variables, first eliminated
        first. By default an order is searched for.
    time_limit, memory_limit : float
        Seconds and bytes. By default "auto" takes about 30 s, counted in operations so that results repeat,
        and at most half the memory that the process may use.
    **options
        The options of every solver: `rtol` (on the largest change of a normalised message), `maxiter`,
        `sweep`, `damping`, `workers`, `cluster`, `blocks`, `partitioner`, `schedule`, `max_staleness`,
        `seed`, `checkpoint`, `callback` and `progress`.

    Returns
    -------
    Marginals
        The best answer reached, with `exact` and `converged` saying what it is.

    Raises
    ------
    InputError
        If the evidence is proved impossible, an option is wrong, or the method named would not fit.

    Examples
    --------
    >>> model = Model(
    ...     {"rain": ["no", "yes"], "grass": ["dry", "wet"]},
    ...     [(["rain"], [0.8, 0.2]), (["rain", "grass"], [[0.9, 0.1], [0.1, 0.9]])],
    ... )
    >>> result = marginals(model, {"grass": "wet"})
    >>> result["rain"].round(3).tolist(), result.exact, round(math.exp(result.log_z), 3)
    ([0.308, 0.692], True, 0.26)
    """
    settings = MarginalOptions.parse(options)
    model = as_distribution(model)
    given, wanted = resolve_evidence(model, evidence), checked_query(model, query)
    if cases is not None and joint is not None:
        raise InputError("joint does not apply to cases; ask for it one case at a time")
    with Run(settings) as run, explained(model, given):
        if cases is None:
            return answer(model, given, wanted, joint, run)
        return answer_cases(model, given, resolve_cases(model, cases), wanted, run)


def most_probable(
    model: Any, evidence: Any = None, *, query: Any = None, start: Any = None, **options: Any
) -> Labelling:
    """Find the assignment of least energy, and a lower bound that shows how good it is.

    The run is anytime: it ends when energy and bound meet, at a limit, or without one after some seconds.

    Parameters
    ----------
    model : Model or PairwiseModel
        From `read_model`, `grid_model` or `graph_model`; or a pgmpy or pyAgrum network.
    evidence : mapping, optional
        For a `Model`, as in `marginals`. Otherwise a label for some nodes, or points such as ``(3, 4)``.
    query : list, optional
        For marginal MAP on a `Model`: the variables to maximise over. All others are summed out.
    start : array or mapping, optional
        An assignment, as the model's ``energy`` takes it. The answer is no worse.
    method : {"auto", "min-sum", "join-graph"}
        Min-sum takes pairwise models. Max-product on join-graphs takes any `Model`, and is
        exact if that fits. ``"auto"`` uses both, with graph cuts and a search of neighbourhoods.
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
    settings = MapOptions.parse(options)
    if not isinstance(model, PairwiseModel):
        model = as_model(model)
        evidence = resolve_evidence(model, evidence)
    with Run(settings) as run:
        if isinstance(model, Model) and model.tables.structured:
            best, query = unfolded_minimum(model, evidence, query, start, settings, run)
        elif query is None:
            quick = isinstance(model, Model) and start is None
            found = eliminated_minimum(model, evidence, settings, run) if quick else None
            if found is None and isinstance(model, Model):
                require_written(model, run)
            best = found or minimise(model, evidence, start, settings, run)
        else:
            from distbp.discrete.marginal_map.driver import marginal_map

            best, query = marginal_map(model, evidence, query, start, settings, run)
        optimal = best.reason == Reason.OPTIMAL
        result = run.result(Labelling, **best._asdict(), optimal=optimal, query=query, _model=model)
    if result.lower_bound == math.inf:
        if isinstance(model, Model) and evidence:
            raise InputError("the evidence is impossible: it has probability zero")
        raise NotConvergedError("no assignment meets all the hard constraints; relax some of them", result)
    if result.energy == math.inf:
        raise NotConvergedError(
            f"found no assignment that meets the hard constraints ({result.reason}); there may be one. "
            "Allow more time or iterations, try another seed, or make some infinite costs finite",
            result,
        )
    return result
