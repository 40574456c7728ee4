"""Solves the cases of a cutset, and sums them: the block program of exact inference under conditioning."""

import math
from typing import NamedTuple

import numpy as np

from distbp.discrete.joingraph.exact.cutset import CutsetPlan, Part
from distbp.discrete.joingraph.tables.layout import DOWN, QUERY, TOTAL, UP
from distbp.discrete.joingraph.tables.messages import MessageStore
from distbp.discrete.model.factors import Factors, restrict
from distbp.results import Reason
from distbp.runtime.block import Block, Step
from distbp.runtime.collectives import reduce
from distbp.runtime.coordinator import Coordinator, Criteria, Measurement
from partitioners._core.interruption import poll
from partitioners._core.segments import pointers


class CaseSolver:
    """Passes the tree of a plan for one case after another. `factors` are numbered along the plan's order.

    The sums of a case are logarithms, none of them divided by Z: of Z, the cutset's marginals, the other
    marginals that the varying clusters give, and the messages that these send to the shared subtrees.
    """

    def __init__(self, plan: CutsetPlan, factors: Factors) -> None:
        self._plan, self._factors = plan, factors
        graph, free = plan.graph, plan.factors.variable_count
        self.messages = MessageStore(graph, plan.offsets, plan.length)
        self._names = np.where(factors.scopes < free, factors.scopes, -1)
        self._state_ptr = pointers(factors.cardinalities)[free:]
        self._queries = np.flatnonzero(graph.kind == QUERY)
        self._varying = self._queries[np.isin(graph.cluster[self._queries], plan.varying.clusters)]
        self._ends = np.concatenate([self._varying, plan.boundary])
        self._sizes = plan.table_sizes[graph.table[self._ends]].astype(np.int64)
        self._first = 1 + plan.states.sum()
        self.width = int(self._first + self._sizes.sum())
        tables = self._tables(np.zeros_like(plan.states))
        self._log_scale = self._load(tables, ~plan.sliced)
        if self._log_scale > -math.inf:
            self._log_scale += self.messages.eliminate(UP | TOTAL, plan.shared.clusters)
        self._sent = self.messages.pack(plan.boundary)
        self._sent_logs = self.messages.logs(plan.boundary)

    def log_z(self, case: np.ndarray, kinds: int = UP | TOTAL) -> float:
        """Make the inward pass for a state of each variable of the cutset, and return its part of log Z."""
        poll()
        plan, tables = self._plan, self._tables(case)
        with np.errstate(divide="ignore"):
            log_z = self._log_scale + np.log(tables.values[tables.table_ptr[:-1][tables.arities == 0]]).sum()
        log_z += self._load(tables, plan.sliced)
        if log_z > -math.inf:
            self.messages.unpack(plan.boundary, self._sent)
            log_z += self.messages.eliminate(kinds, plan.varying.clusters)
        return float(log_z)

    def add(self, case: np.ndarray, sums: np.ndarray) -> None:
        """Add a case to the `sums`."""
        log_z = self.log_z(case, UP)
        if log_z == -math.inf or (log_z := log_z + self._outward(self._plan.varying)) == -math.inf:
            return
        logs, sizes = self.messages.logs(self._ends), self._sizes[len(self._varying) :]
        if len(sizes):
            # Scaled so, a message's product with the one that came up sums to 1.
            down = logs[-len(self._sent_logs) :]
            down -= np.logaddexp.reduceat(down + self._sent_logs, pointers(sizes)[:-1]).repeat(sizes)
        states = np.append(0, 1 + self._state_ptr[:-1] - self._state_ptr[0] + case)
        sums[states] = np.logaddexp(sums[states], log_z)
        np.logaddexp(sums[self._first :], logs + log_z, out=sums[self._first :])

    def marginals(self, sums: np.ndarray) -> np.ndarray:
        """Return the marginals of all variables, and then the joints, from the sums of all the cases."""
        plan, messages = self._plan, self.messages
        messages.eliminate(UP, plan.shared.clusters)
        messages.store_logs(self._ends, sums[self._first :])
        self._outward(plan.shared)
        cutset = sums[1 : self._first] - sums[0]
        cutset = np.where(cutset > -np.inf, np.maximum(np.exp(cutset), np.finfo(float).tiny), 0.0)
        return np.insert(messages.probabilities(self._queries), self._state_ptr[0], cutset)

    def _tables(self, case: np.ndarray) -> Factors:
        allowed = np.arange(self._state_ptr[-1]) < self._state_ptr[0]
        allowed[self._state_ptr[:-1] + case] = True
        return restrict(self._factors, allowed, self._names, self._plan.factors.cardinalities)

    def _load(self, tables: Factors, chosen: np.ndarray) -> float:
        starts = tables.table_ptr[self._plan.kept[chosen]]
        return float(self.messages.load(np.flatnonzero(chosen), starts, tables.values).sum())

    def _outward(self, part: Part) -> float:
        log_z = 0.0
        for leg in part.recomputation.legs:
            if log_z > -math.inf:
                self.messages.eliminate(UP, leg.again)
                log_z += self.messages.eliminate(DOWN | QUERY | TOTAL, leg.outward)
        return log_z


class CasesInput(NamedTuple):
    """A run of a plan, whose first cases may be `done`, with these `sums`. Snapshots also hold the `labels`.

    Each block takes so many `turns` between two checks.
    One that `may_abort` is given up once it foresees that it will take too long, or more operations than
    its `allowance`.
    """

    plan: CutsetPlan
    factors: Factors
    turns: int
    done: int
    sums: np.ndarray | None
    labels: dict[str, np.ndarray]
    may_abort: bool
    allowance: float


class CasesOutput(NamedTuple):
    """Block 0's answer. `log_z` is -inf if the evidence is impossible, and NaN if the run was given up."""

    log_z: float
    probabilities: np.ndarray
    planned: float
    surcharge: float


def sum_cases(block: Block, given: CasesInput) -> Step[CasesOutput | None]:
    """Take turns at the cases with the other blocks, in rounds that end with a check."""
    plan, done, deadline = given.plan, given.done, block.control.deadline
    coordinator = Coordinator(block, Criteria(start=done))
    block.control.abortable = True
    solver, began = CaseSolver(plan, given.factors), deadline.elapsed
    sums = given.sums.copy() if given.sums is not None and not block.index else np.full(solver.width, -np.inf)
    stride, surcharge = _stride(plan.cases), 0.0

    def judge(total: float) -> Measurement:
        ahead, extra = (plan.cases - done) / max(done - given.done, 1), total / block.count
        late = ahead * (deadline.elapsed - began) > deadline.remaining + 0.2 * deadline.limit
        costly = extra > 0 and plan.cost.once + (1 + ahead) * extra > given.allowance
        reason = Reason.BUDGET if given.may_abort and (late or costly) else None
        details = {"cases": plan.cases}
        return Measurement(1 - done / plan.cases, done == plan.cases, reason=reason, details=details)

    while True:
        first, done = done, min(done + block.count * given.turns, plan.cases)
        for turn in range(first + block.index, done, block.count):
            solver.add(np.array(np.unravel_index(turn * stride % plan.cases, plan.states), np.int64), sums)
            block.stats.sweeps += 1
        surcharge += solver.messages.surcharge()
        status = yield from coordinator.check(done - given.done, surcharge, judge)
        if status.save or status.reason == Reason.CONVERGED:
            total = yield from reduce(block, sums.copy(), np.logaddexp)
        if status.save:
            arrays = {} if block.index else {"sums": total, **given.labels}
            block.save(done, {name: (slice(0, len(values)), values) for name, values in arrays.items()})
        if status.reason:
            break
    if block.index:
        return None
    log_z = float(total[0]) if status.reason == Reason.CONVERGED else math.nan
    probabilities = solver.marginals(total) if math.isfinite(log_z) else sums[:0]
    return CasesOutput(log_z, probabilities, plan.cost.once * done / plan.cases, status.total / block.count)


def _stride(cases: int) -> int:
    """Return a step that reaches every case, and that spreads the impossible ones, which end early."""
    return next(step for step in range(int(0.618 * cases), cases + 1) if math.gcd(step, cases) == 1)
