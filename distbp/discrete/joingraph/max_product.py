"""Max-product on mini-bucket trees: the most probable assignment of any model, with a bound.

When no bucket splits, one inward pass and decoding are exact. Otherwise the inward pass bounds the maximum
from above, and passing back and forth tightens the bound: before a split bucket sends, its mini-buckets
trade factors that cancel, until they agree on their variable's max-marginal. This is the moment matching of
Ihler, Flerova, Dechter and Otten, "Join-graph based cost-shifting schemes" (2012).
"""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from numba import int64

from distbp.discrete.gap import Minimum, Yardstick
from distbp.discrete.joingraph.decode import Decoder
from distbp.discrete.joingraph.passes import SLICE, IterationSettings, TreePasses
from distbp.discrete.joingraph.plan import PlanCost
from distbp.discrete.joingraph.search import NeighbourhoodSearch
from distbp.discrete.joingraph.tables.contraction import VisitScratch, propagate
from distbp.discrete.joingraph.tables.layout import DOWN, SHIFT, TOTAL, UP, ContractionPlan
from distbp.discrete.joingraph.tables.storage import UpdateRule, as_log, store_logs
from distbp.discrete.model.simplify import Reduced
from distbp.results import Reason
from distbp.runtime.block import Request, SavedArrays, Step
from distbp.runtime.checkpoint import Snapshot
from distbp.runtime.collectives import allgather, allreduce
from distbp.runtime.coordinator import Coordinator, Measurement, limit_reached
from partitioners._core.jit import kernel
from partitioners._core.segments import pointers

_MOST_BACKTRACKS = 200_000
# The step is halved when an iteration closes less than this share of the gap, down to the least step.
_LEAST_GAIN, _LEAST_STEP = 0.002, 1 / 20
# Searching neighbourhoods of the best assignment gets this share of the work.
SEARCH_SHARE = 0.25
_SETTLED = Reason.MAXITER, Reason.STALLED, Reason.BUDGET


class SearchSettings(NamedTuple):
    """What max-product needs beyond its tables. Every block scores assignments on the whole model.

    `best` is what earlier runs found. This one has `done` of its `maxiter` iterations, and reached this
    `step`. The budget has `left` operations, and `allowance` until it is overdrawn.
    """

    reduced: Reduced
    cost: PlanCost
    ibound: int
    maxiter: int
    searches: bool
    left: float
    allowance: float
    memory: float
    seed: int
    best: Minimum
    done: int = 0
    step: float = 1.0

    def resumed(self, saved: Snapshot, same_graph: bool) -> "SearchSettings":
        """Return these settings, taking up from a snapshot."""
        energy, bound, done, step = saved.arrays["figures"].tolist()
        best = self.best._replace(
            lower_bound=max(self.best.lower_bound, bound),
            iterations=max(self.best.iterations, saved.iteration),
        )
        if energy < best.energy:
            best = best._replace(assignment=saved.arrays["assignment"], energy=energy)
        return self._replace(best=best, done=int(done), step=step) if same_graph else self._replace(best=best)


class MaxProductOutput(NamedTuple):
    """A block's answer. `log_z` is -inf if nothing is possible, and NaN if no pass ended in time."""

    log_z: float
    best: Minimum
    planned: float
    surcharge: float


class MaxProduct:
    """Tightens the bound and decodes, then searches around the best assignment. All blocks keep that."""

    def __init__(self, passes: TreePasses, iterations: IterationSettings, settings: SearchSettings) -> None:
        self._passes, self._iterations, self._settings = passes, iterations, settings
        self._block = passes.block
        self._messages = passes.messages
        graph = passes.subplan.graph
        self._decoder = Decoder(graph, self._messages)
        self._shifts = np.flatnonzero(graph.kind == SHIFT)
        self._shift_of = np.full(len(graph.cluster_ptr) - 1, -1)
        self._shift_of[graph.cluster[self._shifts]] = self._messages.place[self._shifts]
        self._best, self._done, self._step = settings.best, settings.done, settings.step
        self._exact = not settings.cost.iteration
        self._record = -math.inf
        self._planned = self._surcharge = 0.0

    def run(self, log_scale: float) -> Step[MaxProductOutput]:
        """Iterate until the coordinator says stop. `log_scale` was taken out of the block's factors."""
        block, settings, saved = self._block, self._settings, self._iterations.saved
        if not self._exact and math.isnan(self._passes.fill(self._messages.reset, SHIFT | UP | DOWN)):
            log_scale = math.nan
        if saved is not None:
            self._messages.unpack(self._shifts, saved)
        coordinator = Coordinator(block, self._iterations.criteria)
        may_search = settings.searches
        # The first pass of a resumed run trades nothing: it makes the messages of the saved shifts again.
        log_z, reason = yield from self._tighten(log_scale, True, saved is None and settings.maxiter > 0)
        if not math.isfinite(log_z):
            return MaxProductOutput(log_z, self._best, self._planned, self._surcharge)
        while log_z != -math.inf:
            searching = may_search and reason in _SETTLED and self._best.energy < math.inf
            measurement = self._measurement(None if searching else reason)
            iterations = self._best.iterations - self._iterations.criteria.start
            status = yield from coordinator.check(
                iterations, measurement, lambda total: total, lambda a, _: a
            )
            if status.save:
                block.save(status.iteration, (yield from self._snapshot()))
            if status.reason:
                self._best = self._best._replace(reason=status.reason)
                return MaxProductOutput(0.0, self._best, self._planned, self._surcharge)
            if searching:
                reason = (yield from self._search()) or reason
                may_search = False
            else:
                log_z, reason = yield from self._tighten(log_scale, False, True)
        return MaxProductOutput(log_z, self._best, self._planned, self._surcharge)

    def _tighten(self, log_scale: float, first: bool, counts: bool) -> Step[tuple[float, Reason | None]]:
        """Pass outward and inward, and decode. Return the bound on the log maximum, and any reason to end."""
        passes, subplan, settings = self._passes, self._passes.subplan, self._settings
        inward: Callable[[np.ndarray], float] = partial(self._inward, self._step * (counts or not self._done))
        if not first:
            passes.may_abort = True
            inward = partial(self._attempt, inward)
            passes.expect(subplan.outward + subplan.inward)
            outward = partial(self._attempt, partial(self._messages.eliminate, DOWN))
            log_scale += yield from passes.tree_pass(subplan.outward, outward, 0.0)
        log_z = yield from passes.tree_pass(subplan.inward, inward, log_scale)
        yield Request.SWEPT
        totals = yield from allreduce(
            self._block, np.array([log_z, passes.surcharge, self._block.control.stop])
        )
        log_z, self._surcharge, stopped = totals.tolist()
        if not math.isfinite(log_z):
            return log_z, Reason.INTERRUPTED if stopped else Reason.TIME_LIMIT
        self._planned += settings.cost.iteration
        backtracks = int(min(_MOST_BACKTRACKS, max(settings.cost.iteration / 200, 1000)))
        states, exhausted = yield from self._decoder.decode_on(self._block, subplan.turns, backtracks)
        if exhausted:
            return -math.inf, Reason.INFEASIBLE
        bound = -log_z - settings.reduced.log_scale
        self._offer(states, math.inf if self._exact else bound, counts)
        # All buckets trade on the same old news, so a full step can overshoot.
        if bound - self._record < _LEAST_GAIN * min(self._best.energy - bound, max(1.0, abs(bound))):
            self._step /= 2
        self._record = max(self._record, bound)
        self._done += counts
        if self._done >= settings.maxiter:
            return log_z, Reason.MAXITER
        if self._step < _LEAST_STEP:
            return log_z, Reason.STALLED
        return log_z, Reason.BUDGET if self._spent > settings.allowance else None

    def _attempt(self, visit: Callable[[np.ndarray], float], clusters: np.ndarray) -> float:
        """Make a visit that the answer can do without."""
        control = self._block.control
        return math.nan if control.stop else control.attempt(math.nan, visit, clusters)

    def _inward(self, step: float, clusters: np.ndarray) -> float:
        store = self._messages
        arguments = clusters, self._decoder.bucket, self._shift_of, store.values, store.scratch, step
        return store.run(clusters, _eliminate_buckets, store.layout, *arguments)

    def _search(self) -> Step[Reason | None]:
        """Solve neighbourhoods of the best assignment, one on each block at a time. Return any limit met."""
        block, settings, reduced = self._block, self._settings, self._settings.reduced
        if "search" not in block.store:
            block.store["search"] = NeighbourhoodSearch(reduced.factors, settings.seed + block.index)
        until = self._planned + min(max(SEARCH_SHARE * self._spent, SLICE), settings.left - self._spent)
        states = reduced.states_of(self._best.assignment)
        limit = None
        while self._planned < until and not limit:
            found, work = block.control.attempt(
                (states, 0.0), block.store["search"].step, states, settings.memory
            )
            offers = yield from allgather(block, (found, work, limit_reached(block.control, 0, None)))
            states = block.store["search"].merged(states, [offer[0] for offer in offers])
            self._planned += max(offer[1] for offer in offers)
            limit = next((offer[2] for offer in offers if offer[2]), None)
        self._offer(states, -math.inf, True)
        return limit

    @property
    def _spent(self) -> float:
        return self._settings.cost.once + self._planned + self._surcharge

    def _offer(self, states: np.ndarray | None, bound: float, counts: bool) -> None:
        best, reduced = self._best, self._settings.reduced
        energy = math.inf if states is None else -reduced.factors.log_value(states) - reduced.log_scale
        if states is not None and energy < best.energy:
            best = best._replace(assignment=reduced.assignment(states), energy=energy)
        bound = min(best.energy, max(best.lower_bound, bound))
        self._best = best._replace(
            lower_bound=bound, ibound=self._settings.ibound, iterations=best.iterations + counts
        )

    def _measurement(self, reason: Reason | None) -> Measurement:
        energy, bound = self._best.energy, self._best.lower_bound
        gap = self._yardstick.gap(energy, bound) if bound < energy else 0.0
        reason = Reason.OPTIMAL if gap <= self._iterations.criteria.target else reason
        details = {"energy": energy, "lower_bound": bound, "ibound": self._settings.ibound}
        return Measurement(gap, False, reason=reason, details=details)

    @cached_property
    def _yardstick(self) -> Yardstick:
        return Yardstick.of(self._settings.reduced.factors)

    def _snapshot(self) -> Step[SavedArrays]:
        # The shifts are enough: an inward pass makes the other messages.
        best = self._best
        values = self._messages.pack(self._shifts, "source")
        base = sum((yield from allgather(self._block, len(values)))[: self._block.index])
        starts = pointers(self._messages.extents(self._shifts, "source")[1])[:-1]
        arrays = self._iterations.snapshot(self._passes.subplan.end_ids[self._shifts], starts, values, base)
        if self._block.index == 0:
            arrays["assignment"] = slice(None), best.assignment
            arrays["figures"] = slice(None), np.array([best.energy, best.lower_bound, self._done, self._step])
        return arrays


@kernel(allocates=False, fastmath=False, internal=True)
def _match(ends: np.ndarray, shifts: np.ndarray, values: np.ndarray, logs: np.ndarray, step: float) -> float:
    # With mu_k the max-marginal of mini-bucket k, its own shift included, and mu their geometric mean:
    # shift_k *= (mu / mu_k)**step. The shifts keep one product over the states that are still possible.
    # Returns minus its log.
    size, possible = ends[shifts[0]].size, -1
    for s in range(size):
        logs[size + s] = 0.0
        for p in shifts:
            logs[size + s] += as_log(values[ends[p].target + s]) + as_log(values[ends[p].source + s])
        possible = s if logs[size + s] > -np.inf else possible
    if possible < 0:
        return -np.inf
    update, log_product = UpdateRule(int64(UP), 0.0, np.inf), 0.0
    for p in shifts:
        for s in range(size):
            logs[s] = logs[size + s] / len(shifts)
            if logs[s] > -np.inf:
                old = as_log(values[ends[p].source + s])
                logs[s] = old + step * (logs[s] - as_log(values[ends[p].target + s]) - old)
        store_logs(logs, int64(0), size, values, ends[p].source, update)
        log_product += as_log(values[ends[p].source + possible])
    return -log_product


@kernel(allocates=False)
def _eliminate_buckets(
    halt: np.ndarray,
    layout: ContractionPlan,
    clusters: np.ndarray,
    bucket: np.ndarray,
    shift_of: np.ndarray,
    values: np.ndarray,
    work: VisitScratch,
    step: float,
) -> float:
    # The mini-buckets of a bucket have consecutive numbers. Returns their terms of the bound.
    bound, first = 0.0, 0
    for last in range(1, len(clusters) + 1):
        if last < len(clusters) and bucket[clusters[last]] == bucket[clusters[first]]:
            continue
        for sending in range(int64(last - first == 1), 2):
            update = UpdateRule(int64(UP | TOTAL if sending else SHIFT), 0.0, np.inf)
            bound += propagate(halt, layout, clusters[first:last], values, values, work, update)[0]
            if halt[0]:
                return bound
            if bound > -np.inf and not sending:
                shifts = shift_of[clusters[first] : clusters[last - 1] + 1]
                bound += _match(layout.ends, shifts, values, work.sums, step)
            if bound == -np.inf:
                return bound
        first = last
    return bound
