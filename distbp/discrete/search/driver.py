"""The anytime search. In ever longer rounds it tightens the bound, walks, prunes and tries for a proof."""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from distbp.discrete.clauses import Clauses
from distbp.discrete.gap import HUGE, Minimum, Yardstick
from distbp.discrete.model.factors import Factors
from distbp.discrete.model.simplify import Impossible
from distbp.discrete.options import MapOptions
from distbp.discrete.search import dual
from distbp.discrete.search.costs import Costs, Network
from distbp.discrete.search.program import WalkSettings, walk_block
from distbp.discrete.search.standing import Standing, grain_of
from distbp.discrete.search.walk import SLICE, WORK_PER_SECOND
from distbp.errors import Interrupted
from distbp.results import Reason
from distbp.runtime.block import Placement
from distbp.runtime.coordinator import Criteria
from distbp.runtime.deadline import LimitReached
from distbp.runtime.run import Run
from distbp.runtime.session import Session
from partitioners._core.segments import lengths, owners

# Without a time limit: the seconds of operations for walking, and for finding a first assignment.
WALK_SECONDS, FIRST_SECONDS = 3.0, 20.0
# The operations of a visit to a clause.
_VISIT_WORK = 8
# Each round is this many times as long as the one before. Beside the walk, the bound and a proof each get
# this share of its work.
_GROWTH, _SHARE = 3, 0.15
# Planning a proof takes this long for each table, whatever comes of it.
_PLAN_SECONDS = 2e-6
# The walk of a tiny model ends after so many operations for each of its assignments.
_VISITS = 1e4
# Min-sum has settled when this many sweeps close less than this share of the gap.
_SWEEPS, _SETTLED = 5, 1e-3
# The most entries that are searched, and the bytes of each on the driver and on a block.
_MOST_ENTRIES, _BYTES, _BLOCK_BYTES = 2e7, 60, 24
_WORKSPACE_BYTES = 1.5e7

# From costs, and the seconds for an exact answer and for a bound, to a bound and any states.
Prover = Callable[[Factors, float, float], tuple[float, np.ndarray | None]]


def affordable(entries: float, terms: int, blocks: int, run: Run) -> bool:
    """Say whether a model of so many table entries and terms is one to search."""
    size = entries + 10 * terms
    needed = _BYTES * size + blocks * (_BLOCK_BYTES * size + _WORKSPACE_BYTES)
    return size <= _MOST_ENTRIES and needed <= run.memory(driver=True)


def trading_criteria(options: MapOptions, placement: Placement, start: int) -> Criteria:
    """Return the criteria of blocks that search side by side, from iteration `start` on."""
    # A run by the clock does not repeat in any case, and so nobody need wait.
    schedule = "async" if options.time_limit is not None and placement.workers else "sync"
    first_check = int(options.maxiter is None or options.maxiter > start)
    return options.criteria(schedule=schedule, start=start, first_check=first_check, widest_gap=4)


def first_states(
    costs: Costs,
    hint: np.ndarray | None,
    run: Run,
    check: Callable[[], None] = lambda: None,
    seconds: float | None = None,
) -> np.ndarray | None:
    """Return states of finite energy, or None if a limit comes first. Raises `Impossible` on a proof."""
    if costs.offset == math.inf:
        raise Impossible
    hint = np.zeros(costs.factors.variable_count, np.int64) if hint is None else hint
    if not len(hint) or Network.of(costs.factors).energy(hint) < math.inf:
        return hint
    clauses = Clauses(costs.factors, costs.factors.values == np.inf).near(hint, run.options.seed)
    left = (seconds or (FIRST_SECONDS if run.deadline.limit == math.inf else math.inf)) * WORK_PER_SECOND
    while True:
        states, visits = clauses.advance(2 * SLICE / _VISIT_WORK)
        left -= _VISIT_WORK * visits
        if states is not None or left < 0 or run.spent():
            return states
        check()


class Search:
    """Improves on `best`, whose energy and bound are in the caller's own costs."""

    def __init__(
        self,
        costs: Costs,
        best: Minimum,
        yardstick: Yardstick,
        options: MapOptions,
        run: Run,
        session: Session,
    ) -> None:
        self._costs = costs = costs.substituted()
        self._given = best
        self._options = options
        self._run = run
        self._session = session
        self._iterations = best.iterations
        self._states = costs.recoding.states_of(best.assignment)
        self._challengers: list[np.ndarray] = []
        self._huge = HUGE * yardstick.step * yardstick.terms
        # Beside a huge cost that must be paid, the ordinary ones may have been lost in adding up the tables.
        self._blurred = abs(costs.offset) > self._huge
        grain = grain_of(costs.factors.values, costs.factors.factor_count, yardstick.step)
        self._standing = Standing(yardstick, options.rtol, grain, best.lower_bound - yardstick.offset)
        self._settled = False

    def minimum(self, prove: Prover | None) -> Minimum:
        """Search until the answer is proved, or the time or the budget is spent."""
        try:
            with suppress(Interrupted, LimitReached):
                states = first_states(self._costs, self._states, self._run, self._report)
                if states is not None:
                    self._states = states
                    self._avoid_huge_costs()
                    self._rounds(prove)
        except Impossible:
            self._run.report(self._iterations, 0.0, Reason.INFEASIBLE, energy=math.inf, lower_bound=math.inf)
            return self._given._replace(lower_bound=math.inf, reason=Reason.INFEASIBLE)
        reason = Reason.OPTIMAL if self._standing.optimal else self._run.spent() or Reason.BUDGET
        self._report(reason)
        assignment = self._costs.recoding.assignment(self._states).reshape(self._given.assignment.shape)
        energy, bound = self._standing.details.values()
        return Minimum(assignment, energy, bound, reason, "search", self._iterations)

    def _avoid_huge_costs(self) -> None:
        """Try briefly to treat huge costs as the hard constraints that they may stand for."""
        costs, factors = self._costs, self._costs.factors
        if len(self._states) and Network.of(factors).energy(self._states) > self._huge:
            hard = factors._replace(values=np.where(factors.values > self._huge, np.inf, factors.values))
            seconds = min(WALK_SECONDS, self._run.deadline.limit) / 3
            with suppress(Impossible):
                states = first_states(costs._replace(factors=hard), self._states, self._run, seconds=seconds)
                self._states = self._states if states is None else states

    def _rounds(self, prove: Prover | None) -> None:
        timed = self._options.time_limit is not None
        assignments = math.exp(min(np.log(self._costs.factors.cardinalities).sum(), 100.0))
        budget = math.inf if timed else min(WALK_SECONDS * WORK_PER_SECOND, _VISITS * assignments)
        done, length = 0.0, max(SLICE, 100.0 * len(self._costs.factors.values))
        self._assess()
        self._report()
        while not self._over() and done < budget:
            until = budget if done + 2 * length > budget else done + length
            seconds = min((until - done) / WORK_PER_SECOND, self._run.deadline.remaining)
            share = _SHARE * seconds / max(1, self._session.placement.workers)
            self._tighten(3 * share * WORK_PER_SECOND)
            if not self._over():
                self._walk(done, until)
            self._prune()
            worth = until == budget or share > _PLAN_SECONDS * self._costs.factors.factor_count
            if prove and worth and not self._over() and self._provable:
                exact = math.inf if until == budget else min(share / _SHARE, self._run.deadline.remaining / 2)
                self._prove(prove, exact, min(share, self._run.deadline.remaining / 4))
            done, length = until, length * _GROWTH

    def _over(self) -> bool:
        return self._standing.optimal or bool(self._run.spent()) or not len(self._states)

    @property
    def _provable(self) -> bool:
        return not self._blurred and self._standing.excess < self._huge

    def _report(self, reason: Reason | None = None) -> None:
        self._run.report(self._iterations, self._standing.gap, reason, **self._standing.details)

    def _assess(self) -> None:
        """Score the states, and cut down the costs that no better assignment could pay."""
        costs, standing = self._costs, self._standing
        excess = Network.of(costs.factors).energy(self._states) if len(self._states) else 0.0
        bound = standing.bound if self._blurred else max(standing.bound, costs.offset)
        self._standing = standing._replace(bound=bound, offset=costs.offset, excess=excess)
        np.minimum(costs.factors.values, 2 * excess + standing.yardstick.step, out=costs.factors.values)

    def _sweeper(self) -> Callable[[int], np.ndarray]:
        factors = self._costs.factors
        network, beliefs = Network.of(factors), np.empty(factors.cardinalities.sum())
        pulled = np.empty((lengths(network.holder_ptr) * factors.cardinalities).max())

        def sweep(way: int) -> np.ndarray:
            dual.sweep(network, way, beliefs, pulled)
            return beliefs

        return sweep

    def _tighten(self, work: float) -> None:
        """Raise the offset by min-sum, and offer each variable's best state to the walk."""
        if not self._provable or self._settled:
            return
        factors, sweep = self._costs.factors, self._sweeper()
        each = 3 * (lengths(factors.table_ptr) @ factors.arities) + 40 * len(factors.scopes)
        while work > 0 and not (self._settled or self._over()):
            before = self._costs.offset
            for way in [dual.FORWARD, dual.BACKWARD] * _SWEEPS:
                if not self._run.spent():
                    beliefs = sweep(way)
            work -= _SWEEPS * each
            self._costs = self._costs.levelled()
            self._assess()
            self._settled = self._costs.offset - before < _SETTLED * self._standing.excess
        if not self._over():
            ptr = self._costs.state_ptr
            self._challengers.append(np.lexsort((beliefs, owners(ptr)))[ptr[:-1]] - ptr[:-1])

    def _walk(self, done: float, until: float) -> None:
        costs, options, run = self._costs, self._options, self._run
        network = Network.of(costs.factors)
        criteria = trading_criteria(options, self._session.placement, self._iterations)

        def inputs(_: int) -> WalkSettings:
            saved = run.saved.arrays.get("labels") if run.saved else None
            others = self._challengers + ([] if saved is None else [costs.recoding.states_of(saved)])
            tables = network, costs.recoding, self._standing
            return WalkSettings(*tables, self._states, others, criteria, done, until, options.seed)

        found, self._iterations = self._session.run(walk_block, inputs, run)[0]
        self._settled &= found.excess > 0.9 * self._standing.excess
        self._states, self._challengers = found.states, []
        self._assess()

    def _prune(self) -> None:
        """Drop the states that only assignments no better than the best can have."""
        if self._over() or not self._provable:
            return
        costs, standing = self._costs, self._standing
        allowed = self._sweeper()(dual.BELIEFS) < standing.excess - 0.99 * standing.grain
        allowed[costs.state_ptr[:-1] + self._states] = True
        if allowed.mean() < 0.98:
            assignment = costs.recoding.assignment(self._states)
            costs = costs.restricted(allowed)
            self._costs, self._states = costs, costs.recoding.states_of(assignment)
            self._settled = False
            self._assess()

    def _prove(self, prove: Prover, exact_seconds: float, seconds: float) -> None:
        costs = self._costs
        bound, states = prove(costs.factors, exact_seconds, seconds)
        self._standing = self._standing._replace(bound=max(self._standing.bound, costs.offset + bound))
        if states is not None and Network.of(costs.factors).energy(states) < self._standing.excess:
            self._states, states = states, self._states
            self._assess()
        self._challengers += [] if states is None else [states]
        self._report()
