"""Marginals and the probability of evidence of Bayesian and Markov networks."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Self

import numpy as np

from distbp.discrete.adapters import as_model
from distbp.discrete.evidence import Evidence, resolve_evidence
from distbp.discrete.max_product.witness import find_witness
from distbp.discrete.model import Model
from distbp.discrete.planning.budget import MEMORY_SHARE, driver_memory
from distbp.discrete.planning.planner import Planner, observed_states
from distbp.discrete.simplify import Impossible, Reduced, explained
from distbp.discrete.sum_product.loops import Ending
from distbp.discrete.sum_product.options import MarginalOptions
from distbp.discrete.sum_product.propagation import Answer
from distbp.discrete.sum_product.question import Question
from distbp.discrete.sum_product.result import Marginals
from distbp.discrete.sum_product.strategy import Choice, Strategy
from distbp.errors import InputError, Interrupted, NotConvergedError
from distbp.results import Reason
from distbp.runtime.checkpoint import fingerprint
from distbp.runtime.deadline import GRACE_SECONDS, LimitReached
from distbp.runtime.run import Run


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
        "auto" is exact when that fits the budget, and otherwise runs IJGP with ever larger clusters.
    ibound : int
        The most variables in a cluster, 10 by default; for "auto", a cap. A wider factor keeps its own.
    construction : {"partition", "grouping"}
        How "ijgp" builds its join-graph.
    order : str or list
        "min-fill", "weighted-min-fill", "min-size", "sweep", "index", or the variables, first eliminated
        first. By default an order is searched for.
    time_limit, memory_limit : float
        Seconds and bytes. By default "auto" takes about 30 s, counted in operations so that results repeat,
        and every method at most half the memory that the process may use.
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
        choice, answer = None, _settled(question.reduced)
        if len(question.reduced.variables):
            choice, answer = _strategy(model, question, settings, run, exits).best()
        return _result(model, question, choice, answer, settings, run)


class Inference:
    """Orders a model and builds its join-graph once, to answer for one evidence after another.

    Takes the arguments of `marginals`. Its `evidence` holds for every call, and simplifies the model; later
    evidence only changes tables. Use it in a ``with`` block, or `close` it, when it has workers.
    Threads may share it: their calls take turns, and a `time_limit` counts from the turn.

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
        model = self._model = as_model(model)
        self._joint, self._options = joint, MarginalOptions.parse(options)
        self._evidence = resolve_evidence(model, evidence)
        self._choice: Choice | None = None
        self._closed = self._busy = False
        self._lock = threading.RLock()
        with Run(self._options) as run, ExitStack() as exits, explained(model, self._evidence):
            self._question = Question(model, self._evidence, joint, open_to_evidence=True)
            self._reduced = self._question.reduced
            if len(self._reduced.variables):
                strategy = _strategy(model, self._question, self._options, run, exits)
                self._choice = strategy.single()
                self._propagation, self._reduced = strategy.compile(self._choice), strategy.planner.reduced
            self._exits = exits.pop_all()

    def marginals(self, evidence: Mapping[Any, Any] | None = None) -> Marginals:
        """Return the marginals under this evidence and the one given at the start; earlier calls' is gone."""
        model, given = self._model, resolve_evidence(self._model, evidence)
        with (
            self._turn(),
            Run(self._options) as run,
            explained(model, self._evidence, given),
        ):
            _resume(run, model, self._options, self._joint, self._evidence, given)
            reduced = self._with_evidence(given)
            answer: Answer | None = _settled(reduced)
            if self._choice:
                punctual = self._choice.plan.exact
                answer = self._propagation.run(run, self._choice.maxiter, reduced, punctual)
            if answer is None:
                raise NotConvergedError("exact inference cannot end within time_limit. Raise it")
            return _result(model, self._question, self._choice, answer, self._options, run)

    def close(self) -> None:
        """Free the tables, and stop Ray if this object started it."""
        with self._lock:
            self._closed = True
            self._exits.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Keep the tables, which every call overwrites, to one call at a time."""
        with self._lock:
            if self._closed:
                raise InputError("this Inference is closed")
            if self._busy:
                raise InputError("a callback cannot ask the Inference that is running it; use a second one")
            try:
                self._busy = True
                yield
            finally:
                self._busy = False

    def _with_evidence(self, evidence: Evidence) -> Reduced:
        reduced = self._reduced
        ptr, states = reduced.state_ptr, reduced.states()
        likelihoods = observed_states(self._model, evidence).astype(float)
        for v, weights in evidence.soft.items():
            likelihoods[ptr[v] : ptr[v + 1]] = weights
        best = np.maximum.reduceat(likelihoods * reduced.allowed, ptr[:-1])
        if not best.all():
            raise Impossible(int(best.argmin()))
        # The open factors follow the variables' first numbering, which is their original order.
        values = reduced.factors.values.copy()
        values[len(values) - len(states) :] = likelihoods[np.sort(states)]
        log_scale = reduced.log_scale + float(np.log(best[reduced.numbers() < 0]).sum())
        return replace(reduced, factors=reduced.factors._replace(values=values), log_scale=log_scale)


def _resume(run: Run, model: Model, options: MarginalOptions, joint: Any, *evidence: Evidence) -> None:
    def problem() -> str:
        arrays = model.cardinalities, model.scope_ptr, model.scope_vars, model.values
        given = [part for e in evidence for part in (e.observed, list(e.soft), *e.soft.values())]
        graph = options.method, options.ibound, options.construction, options.seed, options.order, joint
        return fingerprint(*arrays, *given, *graph)

    run.resume(problem)
    run.deadline.reprieve(GRACE_SECONDS)


def _strategy(
    model: Model, question: Question, options: MarginalOptions, run: Run, exits: ExitStack
) -> Strategy:
    planner = Planner(model, question.reduced, question.joints, options.order, options.ibound, options.seed)
    return Strategy(planner, options, run, exits)


def _settled(reduced: Reduced) -> Answer:
    """Return the answer for a model in which every variable is decided."""
    return Answer(reduced, np.empty(0), reduced.log_scale, Ending(), True)


def _reason(method: str, answer: Answer, options: MarginalOptions) -> str:
    if answer.exact:
        return "exact"
    if method == "mini-clustering":
        return "two passes"
    budgeted = answer.ending.stop == Reason.MAXITER and answer.ending.iterations != options.maxiter
    return "budget" if budgeted and options.method == "auto" else str(answer.ending.stop)


def _possible(answer: Answer, choice: Choice | None, options: MarginalOptions, run: Run) -> bool | None:
    factors = answer.reduced.factors
    if choice is None or answer.exact or factors.values.all():
        return True
    in_use = choice.plan.own_bytes if run.account.placement.workers else choice.plan.cost.memory
    spare = driver_memory(run, MEMORY_SHARE) - in_use
    try:
        return None if run.stopping else find_witness(factors, run.deadline, spare)
    except (Interrupted, LimitReached):
        return None


def _result(
    model: Model,
    question: Question,
    choice: Choice | None,
    answer: Answer,
    options: MarginalOptions,
    run: Run,
) -> Marginals:
    method = choice.method if choice else "exact" if options.method == "auto" else options.method
    stop, iterations, residual = answer.ending
    if not (choice and len(choice.plan.loop)):
        run.report(iterations, residual, stop)
    estimate = "mini-bucket estimate" if method == "mini-clustering" else "Bethe estimate"
    possible = _possible(answer, choice, options, run)
    return run.result(
        Marginals,
        probabilities=question.marginals(answer),
        exact=answer.exact,
        reason=Reason(_reason(method, answer, options)),
        method=method,
        ibound=choice.ibound if choice else options.ibound,
        iterations=iterations,
        residual=residual,
        log_z=answer.log_z,
        log_z_kind="exact" if answer.exact else estimate,
        evidence_possible=possible,
        _model=model,
        _joints=question.joint_tables(answer),
    )
