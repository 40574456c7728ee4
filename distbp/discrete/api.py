"""The entry points: marginals, the probability of evidence, and the most probable assignment."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from distbp.discrete.joingraph.anytime import best_beliefs
from distbp.discrete.joingraph.budget import MEMORY_SHARE
from distbp.discrete.joingraph.driver import ClusterBeliefs, JoinGraphDriver, timely
from distbp.discrete.joingraph.planner import Planner
from distbp.discrete.joingraph.question import Question
from distbp.discrete.joingraph.refinement.elementary import elementary_bounds, widened
from distbp.discrete.joingraph.search import find_witness
from distbp.discrete.labelling import minimise
from distbp.discrete.model.adapters import as_model
from distbp.discrete.model.evidence import Evidence, resolve_evidence
from distbp.discrete.model.network import Model
from distbp.discrete.model.simplify import Reduced, explained
from distbp.discrete.options import MapOptions, MarginalOptions
from distbp.discrete.pairwise.model import PairwiseModel
from distbp.discrete.results import Labelling, Marginals
from distbp.errors import InputError, Interrupted, NotConvergedError
from distbp.results import Reason
from distbp.runtime.checkpoint import fingerprint
from distbp.runtime.deadline import LimitReached
from distbp.runtime.run import Reusable, Run

_ESTIMATES = {"mini-clustering": "mini-bucket estimate", "sampling": "sampling estimate"}


def marginals(
    model: Model, evidence: Mapping[Any, Any] | None = None, *, joint: Any = None, **options: Any
) -> Marginals:
    """Return every variable's distribution given the evidence, and the log of its probability.

    Parameters
    ----------
    model : Model
        Or a network of pgmpy or pyAgrum.
    evidence : mapping, optional
        From variables to states, each by name or index; or to a likelihood per state, as soft evidence.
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
    >>> result["rain"].round(3).tolist(), result.exact, np.exp(result.log_z).round(3).item()
    ([0.308, 0.692], True, 0.26)
    """
    settings = MarginalOptions.parse(options)
    model = as_model(model)
    given = resolve_evidence(model, evidence)
    with Run(settings) as run, ExitStack() as exits, explained(model, given):
        _resume(run, model, settings, joint, given)
        question = Question(model, given, joint)
        driver = _driver(model, question, settings, run, exits)
        beliefs = best_beliefs(driver) if driver else _decided(question.reduced)
        return _marginals(model, question, beliefs, settings, run)


class Inference(Reusable):
    """Orders a model and builds its join-graph once, to answer for one evidence after another.

    Takes the arguments of `marginals`. Its `evidence` holds for every call, and simplifies the model; later
    evidence only changes tables. Use it in a ``with`` block, or `close` it, when it has workers.
    Threads may share it: their calls take turns, and the wait counts towards a `time_limit`.

    Examples
    --------
    >>> model = Model({"a": 2, "b": 2}, [(["a", "b"], [[3, 1], [1, 1]])])
    >>> with Inference(model) as inference:
    ...     [inference.marginals({"b": state})["a"].round(2).tolist() for state in (0, 1)]
    [[0.75, 0.25], [0.5, 0.5]]
    """

    def __init__(
        self, model: Model, evidence: Mapping[Any, Any] | None = None, *, joint: Any = None, **options: Any
    ) -> None:
        super().__init__()
        model = self._model = as_model(model)
        self._joint = joint
        self._options = MarginalOptions.parse(options)
        self._evidence = resolve_evidence(model, evidence)
        with Run(self._options) as run, ExitStack() as exits, explained(model, self._evidence):
            self._question = Question(model, self._evidence, joint, open_to_evidence=True)
            self._driver = _driver(model, self._question, self._options, run, exits)
            if self._driver:
                self._keep(self._driver, exact=True)
            self._exits.enter_context(exits.pop_all())

    def marginals(self, evidence: Mapping[Any, Any] | None = None) -> Marginals:
        """Return the marginals under this evidence and the one given at the start; earlier calls' is gone."""
        model = self._model
        question = self._question
        given = resolve_evidence(self._model, evidence)
        with self._run(self._options) as run, explained(model, self._evidence, given):
            _resume(run, model, self._options, self._joint, self._evidence, given)
            if self._driver:
                beliefs = self._propagate(self._driver, given, run)
            else:
                beliefs = _decided(question.under(given, question.reduced))
            return _marginals(model, question, beliefs, self._options, run)

    def _keep(self, driver: JoinGraphDriver, exact: bool) -> None:
        step = driver.schedule.single(exact)
        self._placed = driver.place(step._replace(may_abort=step.plan.exact), keep=True)

    def _propagate(self, driver: JoinGraphDriver, evidence: Evidence, run: Run) -> ClusterBeliefs:
        budget = driver.schedule.budget
        budget.run = run
        budget.spent = 0.0
        beliefs = self._placed.sum_product(self._question.under(evidence, self._placed.reduced))
        if beliefs is None and driver.schedule.automatic and not budget.timed:
            # Logarithms put the exact plan over the budget, which now knows how slow they are.
            self._keep(driver, exact=False)
            beliefs = self._placed.sum_product(self._question.under(evidence, self._placed.reduced))
        return timely(beliefs)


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
        if query is None:
            best = minimise(model, evidence, start, settings, run)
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


def _resume(run: Run, model: Model, options: MarginalOptions, joint: Any, *evidence: Evidence) -> None:
    given = (part for each in evidence for part in each.arrays)
    graph = options.method, options.ibound, options.construction, options.seed, options.order, joint
    run.resume(lambda: fingerprint(*model.arrays, *given, *graph))


def _driver(
    model: Model, question: Question, options: MarginalOptions, run: Run, exits: ExitStack
) -> JoinGraphDriver | None:
    if not len(question.reduced.variables):
        return None
    planner = Planner(model, question.reduced, options, run.deadline, question.joints)
    return JoinGraphDriver(planner, options, run, exits)


def _decided(reduced: Reduced) -> ClusterBeliefs:
    return ClusterBeliefs(reduced, np.empty(0), reduced.log_scale)


def _possible(beliefs: ClusterBeliefs, run: Run) -> bool | None:
    factors, step = beliefs.reduced.factors, beliefs.step
    if step is None or step.plan.exact or beliefs.bounds[0] > -math.inf or factors.values.all():
        return True
    in_use = step.plan.own_bytes if run.account.placement.workers else step.plan.cost.memory
    spare = run.memory(driver=True, share=MEMORY_SHARE) - in_use
    try:
        return None if run.stopping else find_witness(factors, run.deadline, spare)
    except (Interrupted, LimitReached):
        return None


def _bounds(beliefs: ClusterBeliefs, possible: bool) -> tuple[float, float]:
    factors, scale = beliefs.reduced.factors, beliefs.reduced.log_scale
    lower, upper = elementary_bounds(factors, beliefs.probabilities, possible)
    lower, upper = max(lower + scale, beliefs.bounds[0]), min(upper + scale, beliefs.bounds[1])
    return widened(lower, upper, factors.factor_count)


def _marginals(
    model: Model, question: Question, beliefs: ClusterBeliefs, options: MarginalOptions, run: Run
) -> Marginals:
    step = beliefs.step
    exact = beliefs.reason == Reason.EXACT
    method = step.method if step else "exact" if options.method == "auto" else options.method
    method = beliefs.method or method
    if not (step and len(step.plan.loop)):
        run.report(beliefs.iterations, beliefs.residual, beliefs.reason)
    possible = _possible(beliefs, run)
    lower, upper = (beliefs.log_z,) * 2 if exact else _bounds(beliefs, bool(possible))
    return run.result(
        Marginals,
        beliefs.reason,
        method=method,
        iterations=beliefs.iterations,
        probabilities=question.marginals(beliefs),
        exact=exact,
        ibound=step.ibound if step else options.ibound,
        residual=beliefs.residual,
        log_z=min(max(beliefs.log_z, lower), upper) if options.method == "auto" else beliefs.log_z,
        log_z_kind="exact" if exact else _ESTIMATES.get(method, "Bethe estimate"),
        log_z_bounds=(lower, upper),
        marginal_change=0.0 if exact else beliefs.change,
        evidence_possible=True if lower > -math.inf else possible,
        _model=model,
        _joints=question.joint_tables(beliefs),
    )
