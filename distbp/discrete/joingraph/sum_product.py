"""Sum-product on one block: an inward pass, iterations over the clusters on loops, and an outward pass.

This is IJGP: Mateescu, Kask, Gogate and Dechter, "Join-graph propagation algorithms" (2010).
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from distbp.discrete.joingraph.passes import IterationSettings, Slice, TreePasses
from distbp.discrete.joingraph.tables.layout import BACKWARD, DOWN, FORWARD, QUERY, TOTAL, UP
from distbp.discrete.joingraph.tables.messages import Priorities
from distbp.discrete.joingraph.tables.storage import UpdateRule
from distbp.results import Reason
from distbp.runtime.block import Block, SavedArrays, Step
from distbp.runtime.collectives import allgather, allreduce, exchange
from distbp.runtime.coordinator import Measurement, Status
from distbp.runtime.schedules import agree, iterate
from partitioners._core.segments import pointers

# Loops drive ruled-out states towards zero ever faster. Their messages stop at 2**-_FLOOR, or twice as deep
# as the model's own tables, which keeps them in the fast range of the kernels.
_FLOOR = 300.0
# A first snapshot is worth its cost once there has been a second of iterating for this many of its bytes.
_SAVED_BYTES = 1e7
# Unless the caller chose, damping begins when this many iterations bring no new least residual.
PATIENCE, DAMPING = 10, 0.5


class SumProductOutput(NamedTuple):
    """A block's answer. `log_z` is -inf if the evidence is impossible, and NaN if the run was given up.

    `ending` holds the reason, the number and the last residual of any iterations.
    """

    log_z: float
    factor_logs: np.ndarray
    probabilities: np.ndarray
    ending: tuple[Reason, int, float] | None
    planned: float
    surcharge: float


def sum_product(
    passes: TreePasses, settings: IterationSettings | None, factor_logs: np.ndarray
) -> Step[SumProductOutput]:
    """Propagate, and return this block's marginals and its terms of log Z.

    log Z = sum over clusters of log Z_u - sum over edges of log Z_uv, which on trees telescopes into the
    inward normalisers and is exact, and on loops is the Bethe-Kikuchi estimate.
    """
    subplan, messages, ending = passes.subplan, passes.messages, None
    log_z = float(factor_logs[~np.isfinite(factor_logs)].sum())
    log_z = yield from passes.tree_pass(subplan.inward, partial(messages.eliminate, UP), log_z)
    if settings:
        depth = passes.fill(messages.reset) if math.isfinite(log_z) else 0.0
        log_z = math.nan if math.isnan(depth) else log_z
        failure, depth = yield from allreduce(passes.block, (min(log_z, 0.0), depth), _worst)
        if math.isfinite(failure):
            status, failure = yield from _Loops(passes, settings, depth).run()
            assert status.reason
            ending = status.reason, status.iteration, status.total.change
        passes.settle()
        log_z = log_z - messages.log_overlap() if math.isfinite(failure) else failure
        log_z = -math.inf if log_z == math.inf else log_z
    log_z = yield from passes.tree_pass(
        subplan.outward, partial(messages.eliminate, DOWN | QUERY | TOTAL), log_z
    )
    queries = np.flatnonzero(subplan.graph.kind == QUERY) if math.isfinite(log_z) else subplan.end_ids[:0]
    probabilities = messages.probabilities(queries)
    return SumProductOutput(log_z, factor_logs, probabilities, ending, passes.planned, passes.surcharge)


def _worst(first: tuple[float, float], second: tuple[float, float]) -> tuple[float, float]:
    return first[0] + second[0], max(first[1], second[1])


class _LoopFigures(NamedTuple):
    change: float
    impossible: bool
    late: bool
    overspent: bool


class _Loops:
    """Sweeps a block whose inward pass is done. `depth` is the greatest among the model's own tables."""

    def __init__(self, passes: TreePasses, settings: IterationSettings, depth: float) -> None:
        block, subplan = passes.block, passes.subplan
        self._passes, self._settings = passes, settings
        self._block = block
        self._subplan = subplan
        self._messages = passes.messages
        self._ends = np.flatnonzero(subplan.graph.kind & (FORWARD | BACKWARD))
        self._update = UpdateRule(FORWARD | BACKWARD, float(settings.damping or 0), max(_FLOOR, 2 * depth))
        self._forward = passes.split(subplan.loop.clusters)
        self._backward = [Slice(clusters[::-1].copy(), work) for clusters, work in reversed(self._forward)]
        self._work = 2 * sum(work for _, work in self._forward)
        self._unsynchronised = settings.criteria.schedule == "async" and block.count > 1
        self._halves = [(self._forward, FORWARD), (self._backward, BACKWARD)]
        # Neighbours that go opposite ways, and trade at each turn, hand a pass on as one block would.
        self._staggered = settings.sweep == "sequential" and block.count > 1 and not self._unsynchronised
        if self._staggered and block.index % 2:
            self._halves.reverse()
        self.neighbours = sorted(subplan.loop.sends)
        self._change = math.inf
        self._impossible = False
        self._last_best = settings.criteria.start
        self._used: dict[int, np.ndarray] = {}
        self._measured: np.ndarray | None = None
        self._base = 0
        self._began = block.control.deadline.elapsed
        if settings.saved is not None:
            self._messages.unpack(self._ends, settings.saved, "target")
        if settings.sweep == "parallel":
            self._spare = np.empty_like(self._messages.values)
        elif settings.sweep == "residual":
            self._priorities = Priorities(self._messages, subplan.graph, subplan.loop.clusters)

    def run(self) -> Step[tuple[Status, float]]:
        """Iterate, and return the last status, with -inf if the evidence turned out impossible."""
        block = self._block
        self._base = sum((yield from allgather(block, len(self._messages.values)))[: block.index])
        yield from agree(block, self)
        first_half = self._first_half if self._staggered else None
        status = yield from iterate(block, self, self._settings.criteria, first_half)
        if self._unsynchronised:
            if status.reason == Reason.CONVERGED and self._measured is not None:
                self._messages.values = self._measured
            yield from agree(block, self)
        failed = yield from allreduce(block, self._impossible, max)
        return status, -math.inf if failed else 0.0

    def _first_half(self) -> None:
        self._change = 0.0
        self._half(0)

    def _half(self, number: int) -> None:
        slices, kinds = self._halves[number]
        self._visit(slices, self._update._replace(kinds=kinds), None)

    def sweep(self) -> bool:
        messages, update = self._messages, self._update
        if self._unsynchronised:
            self._used = {k: messages.pack(ends, "source") for k, ends in self._subplan.loop.receives.items()}
        if not self._staggered:
            self._change = 0.0
        if self._settings.sweep == "sequential":
            for number in range(self._staggered, 2):
                self._half(number)
        elif self._settings.sweep == "residual":
            self._note(*self._passes.counted(self._work, self._priorities.sweep, update))
        else:
            np.copyto(self._spare, messages.values)
            self._visit(self._forward, update, self._spare)
            messages.values, self._spare = self._spare, messages.values
        return self._settings.criteria.target < self._change < math.inf

    def _visit(self, slices: list[Slice], update: UpdateRule, new: np.ndarray | None) -> None:
        for turn, (clusters, operations) in enumerate(slices):
            if turn and (self._passes.spare() < 0 or self._block.control.stop):
                self._change = math.inf
                return
            self._note(*self._passes.counted(operations, self._messages.visit, clusters, update, new))

    def _note(self, log_scale: float, change: float) -> None:
        self._impossible |= log_scale == -math.inf
        self._change = max(self._change, change)

    def outgoing(self, neighbour: int) -> np.ndarray:
        return self._messages.pack(self._subplan.loop.sends[neighbour])

    def absorb(self, neighbour: int, payload: np.ndarray) -> None:
        self._messages.unpack(self._subplan.loop.receives[neighbour], payload)

    def measure(self, block: Block) -> Step[_LoopFigures]:
        change, used = self._change, self._used
        if self._unsynchronised:
            # A small change proves little if the sweep read messages that their senders have since moved on.
            self._measured = (
                self._messages.values.copy() if change <= self._settings.criteria.target else None
            )
            current = yield from exchange(block, {k: self.outgoing(k) for k in self.neighbours})
            for neighbour, packed in used.items():
                lag = np.abs(np.maximum(current[neighbour], 0) - np.maximum(packed, 0))
                sizes = self._messages.extents(self._subplan.loop.receives[neighbour], "source")[1]
                lag[pointers(sizes)[:-1]] = 0
                change = max(change, float(lag.max()))
        block.stats.residual = change
        late = self._passes.spare(self._work / 2) < 0
        return _LoopFigures(change, self._impossible, late, self._passes.overspent(self._work))

    def combine(self, first: _LoopFigures, second: _LoopFigures) -> _LoopFigures:
        return _LoopFigures._make(map(max, first, second))

    def judge(self, total: _LoopFigures) -> Measurement:
        control = self._block.control
        # The driver spaces snapshots by what the last one took, which says nothing about the first.
        control.save &= control.deadline.elapsed - self._began >= self._messages.values.nbytes / _SAVED_BYTES
        reason = Reason.INFEASIBLE if total.impossible else Reason.TIME_LIMIT if total.late else None
        reason = reason or (Reason.BUDGET if total.overspent else None)
        details = {"ibound": self._settings.ibound}
        return Measurement(
            total.change, total.change <= self._settings.criteria.target, reason=reason, details=details
        )

    def review(self, status: Status) -> None:
        if status.improved:
            self._last_best = status.iteration
        elif self._settings.damping is None and status.iteration >= self._last_best + PATIENCE:
            self._update = self._update._replace(damping=DAMPING)

    def snapshot(self) -> SavedArrays:
        starts = self._messages.extents(self._ends, "target")[0]
        return self._settings.snapshot(
            self._subplan.end_ids[self._ends], starts, self._messages.values, self._base
        )
