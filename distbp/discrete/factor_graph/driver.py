"""Runs ``method="bp"`` straight on a model's factors, where a join-graph would outweigh the messages."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from distbp.discrete.factor_graph.messages import Graph, bethe, sweep
from distbp.discrete.factor_graph.pairs import FEW_STATES, sweep_pairs
from distbp.discrete.joingraph.driver import loop_criteria
from distbp.discrete.joingraph.refinement.elementary import widened
from distbp.discrete.joingraph.sum_product import DAMPING, PATIENCE
from distbp.discrete.model.evidence import Evidence
from distbp.discrete.model.network import Model
from distbp.discrete.model.simplify import observed_states
from distbp.discrete.model.tables import DENSE
from distbp.discrete.options import MarginalOptions
from distbp.discrete.results import Marginals
from distbp.results import Reason
from distbp.runtime.block import Block, Placement, SavedArrays, Step
from distbp.runtime.coordinator import Criteria, Measurement, Status
from distbp.runtime.run import Run
from distbp.runtime.schedules import iterate
from distbp.runtime.session import Session
from partitioners._core.interruption import poll_before
from partitioners._core.segments import lengths, pointers, spans

# A model of dense tables takes this route from so many entries on.
_LARGE = 2e5
# Tables and likelihoods must lie between this and its inverse. Wider ones need the join-graph's logarithms.
_NARROWEST = 1e-50
# The entries between two looks at the clock, and the operations of an entry of a message.
_SLICE, _MESSAGE_WORK = 2e7, 5
_OPTIONS = {
    "method",
    "rtol",
    "maxiter",
    "damping",
    "seed",
    "time_limit",
    "memory_limit",
    "callback",
    "progress",
}


def direct_bp(model: Model, evidence: Evidence, query: np.ndarray | None, run: Run) -> Marginals | None:
    """Return the beliefs, or None if the call is one for the join-graph engine."""
    options, tables = MarginalOptions.of(run), model.tables
    if not _suits(model, options):
        return None
    state_ptr = pointers(model.cardinalities)
    prior = observed_states(model, evidence).astype(np.float64)
    for v, weights in evidence.soft.items():
        prior[state_ptr[v] : state_ptr[v + 1]] *= weights
    least = min(numbers.min(initial=1.0, where=numbers > 0) for numbers in (tables.values, prior))
    most = max(tables.values.max(), prior.max(), 1.0)
    if min(least, 1 / most) < _NARROWEST:
        return None
    message_ptr = pointers(model.cardinalities[model.scope_vars])[model.scope_ptr]
    needed = 8 * (message_ptr[-1] + 3 * len(prior) + 4 * model.n_factors)
    run.require_memory(needed, "belief propagation on this model", driver=True)
    graph = Graph(
        model.scope_ptr,
        model.scope_vars,
        state_ptr,
        message_ptr,
        np.ones(message_ptr[-1]),
        prior,
        np.empty((3, lengths(message_ptr).max())),
    )
    # Checks drive a settled bit's other state towards zero without end.
    floor = min((least / most) ** 2, 1e-12)
    criteria = loop_criteria(options, _MESSAGE_WORK * message_ptr[-1], options.maxiter, 0)
    given = _Input(model, graph, criteria, options.damping, floor)
    with Session(options, Placement()) as session:
        status = session.run(_propagate, lambda _: given, run)[0]
    if status.reason == Reason.DIVERGED:
        return None
    return _result(model, graph, evidence, query, status, run)


def _suits(model: Model, options: MarginalOptions) -> bool:
    here = not options.workers and options.blocks in (None, 1) and options.maxiter != 0
    if not (options.method == "bp" and here and options.given - {"workers", "blocks"} <= _OPTIONS):
        return False
    tables, arities = model.tables, lengths(model.scope_ptr)
    if not (tables.structured or model.written_entries > _LARGE):
        return False
    # With fewer edges the graph may be a forest, on which the join-graph's two passes are exact.
    has_loops = len(model.scope_vars) >= model.n_variables + model.n_factors
    return has_loops and arities.min() > 0 and arities[tables.kinds[tables.ids] == DENSE].max(initial=0) <= 2


class _Input(NamedTuple):
    model: Model
    graph: Graph
    criteria: Criteria
    damping: float | None
    floor: float


def _propagate(block: Block, given: _Input) -> Step[Status]:
    return (yield from iterate(block, _Sweeps(given), given.criteria))


class _Sweeps:
    """The one block's side of `iterate`."""

    neighbours: Sequence[int] = ()

    def __init__(self, given: _Input) -> None:
        self._given = given
        arities = lengths(given.model.scope_ptr)
        self._pieces = math.ceil((given.model.written_entries + len(given.graph.messages)) / _SLICE)
        self._factors = np.flatnonzero(arities > 1)
        counts = given.model.cardinalities
        unrolled = 1 < counts.min() == counts.max() <= FEW_STATES and not given.model.has_zeros
        self._labels = tuple(range(counts[0] * unrolled))
        # The first sweep has no old messages to keep.
        self._damping = 0.0
        self._last_best = 0
        self._change = self._visit(np.flatnonzero(arities == 1), ())

    def _visit(self, factors: np.ndarray, labels: tuple[int, ...]) -> float:
        given = self._given
        changes: list[float] = []
        for piece in np.array_split(factors, self._pieces) if self._pieces > 1 else [factors]:
            poll_before(0, _SLICE * len(changes))
            arguments = given.graph, given.model.tables, piece, self._damping
            changes.append(sweep_pairs(*arguments, labels) if labels else sweep(*arguments, given.floor))
        return math.nan if any(map(math.isnan, changes)) else max(changes)

    def sweep(self) -> bool:
        if not math.isnan(self._change):
            self._change = self._visit(self._factors, self._labels)
            self._damping = float(self._given.damping or self._damping)
        return True

    def outgoing(self, neighbour: int) -> None:
        """There is no neighbour to send to."""

    def absorb(self, neighbour: int, payload: None) -> None:
        """There is no neighbour to hear from."""

    def measure(self, block: Block) -> Step[float]:
        yield from ()
        block.stats.residual = self._change
        return self._change

    def combine(self, first: float, second: float) -> float:
        return max(first, second)

    def judge(self, total: float) -> Measurement:
        return Measurement(total, total <= self._given.criteria.target)

    def review(self, status: Status) -> None:
        if status.improved:
            self._last_best = status.iteration
        elif self._given.damping is None and status.iteration >= self._last_best + PATIENCE:
            self._damping = DAMPING

    def snapshot(self) -> SavedArrays:
        return {}


def _result(
    model: Model, graph: Graph, evidence: Evidence, query: np.ndarray | None, status: Status, run: Run
) -> Marginals:
    assert status.reason
    tables, counts, starts, beliefs = model.tables, model.cardinalities, graph.state_ptr[:-1], graph.beliefs
    best = np.empty(model.n_variables, np.int64)
    log_z, lower = bethe(graph, tables, best)
    own = model.log_scale + sum(math.log(weights[best[v]]) for v, weights in evidence.soft.items())
    largest = np.where(tables.kinds == DENSE, np.maximum.reduceat(tables.values, tables.ptr[:-1]), 1.0)
    upper = model.log_scale + np.log(largest) @ np.bincount(tables.ids, minlength=len(largest))
    upper += np.log(counts[evidence.observed < 0]).sum()
    upper += sum(math.log(weights.max()) for weights in evidence.soft.values())
    return run.result(
        Marginals,
        status.reason,
        method="bp",
        iterations=status.iteration,
        probabilities=beliefs if query is None else beliefs[spans(starts[query], counts[query])],
        exact=False,
        ibound=None,
        residual=status.total,
        log_z=float(log_z + own - np.log(beliefs[starts + best]).sum()),
        log_z_kind="Bethe estimate",
        log_z_bounds=widened(float(lower + own), float(upper), model.n_factors),
        marginal_change=None,
        evidence_possible=True if lower > -math.inf else None,
        _model=model,
        _query=query,
    )
