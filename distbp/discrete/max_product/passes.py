"""Max-product on mini-bucket trees: the most probable assignment of any model, with a bound.

When no bucket splits, one inward pass and a read-back are exact. Otherwise the inward pass bounds the
maximum from above, and passing back and forth tightens the bound: before a split bucket sends, its
mini-buckets trade factors that cancel, until they agree on their variable's max-marginal.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numba import boolean, int64

from distbp.discrete.factors import Factors, lengths, owners
from distbp.discrete.graphs.buckets import mini_buckets
from distbp.discrete.max_product.decoding import MOST_BLAMED, decode
from distbp.discrete.model import pointers
from distbp.discrete.pacing import poll_before, runs
from distbp.discrete.planning.plan import Plan
from distbp.discrete.tables.circuit import BACKWARD, DOWN, INPUT, TOTAL, UP, Circuit, Wiring
from distbp.discrete.tables.contraction import Scratch, propagate
from distbp.discrete.tables.messages import Messages
from distbp.discrete.tables.storage import Update, as_log, store_logs
from partitioners._core.jit import kernel

# A mini-bucket reads its share of the trade through a port of this kind, and writes its max-marginal there.
_SHIFT = BACKWARD


class Decoded(NamedTuple):
    """An assignment of positive probability, or None; then `exhausted` says that there is none at all."""

    states: np.ndarray | None
    exhausted: bool


def plan_maximum(factors: Factors, ibound: int) -> Plan:
    """Plan the passes over the mini-bucket tree with at most `ibound` variables in a cluster."""
    graph, count = mini_buckets(factors, ibound, chained=False), factors.factor_count
    poll_before(len(graph.scopes))
    clusters, bucket = np.arange(graph.cluster_count), graph.scopes[graph.scope_ptr[:-1]]
    split = np.flatnonzero(np.bincount(bucket)[bucket] > 1)
    roots, edges = np.flatnonzero(lengths(graph.scope_ptr) == 1), count + np.arange(len(graph.tails))
    shifts = count + len(edges) + np.arange(len(split))
    groups = [graph.factor_home, graph.tails, graph.heads, split, roots]
    wiring = Wiring(
        factors.cardinalities,
        graph.scope_ptr,
        graph.scopes,
        pointers(np.concatenate([factors.arities, lengths(graph.label_ptr), np.ones_like(split), [0]])),
        np.concatenate([factors.scopes, graph.labels, bucket[split]]),
        np.concatenate(groups),
        np.concatenate(
            [np.arange(count), edges, edges, shifts, np.full_like(roots, count + len(edges) + len(split))]
        ),
        np.repeat([INPUT, UP, DOWN, _SHIFT, TOTAL], [len(group) for group in groups]),
    )
    plan = Plan(factors, wiring, clusters, clusters[:0], clusters[:0], exact=not len(split))
    return replace(plan, loop=clusters) if len(split) else plan


class MaxProduct:
    """The messages of a plan from `plan_maximum`."""

    def __init__(self, plan: Plan) -> None:
        self._plan, wiring, factors = plan, plan.wiring, plan.factors
        self.messages = Messages(wiring)
        bucket = wiring.cluster_variables[wiring.cluster_ptr[:-1]]
        self._bucket_ptr = np.searchsorted(bucket, np.arange(factors.variable_count + 1))
        self._tables = np.empty_like(wiring.table)
        self._tables[self.messages.place] = wiring.table
        self._shift = np.full(len(bucket), -1)
        self._shift[wiring.cluster[wiring.kind == _SHIFT]] = self.messages.place[wiring.kind == _SHIFT]
        logs = self.messages.load(np.arange(factors.factor_count), factors.table_ptr, factors.values)
        self.log_scale = float(logs.sum())
        if not plan.exact:
            self.messages.reset(_SHIFT | UP)

    def variables_by_work(self, operations: float) -> list[range]:
        """Return runs of the variables whose buckets take about this many operations each."""
        done = np.cumsum(self._plan.visit_work)[self._bucket_ptr[1:] - 1]
        return [range(a, b) for a, b in runs(done, operations)]

    def inward(self, variables: range, step: float) -> float:
        """Eliminate these variables, and return their terms of the bound on the log of the maximum.

        Mini-buckets go this fraction of the way towards agreement.
        """
        messages = self.messages
        bucket_ptr = self._bucket_ptr[variables.start : variables.stop + 1]
        return messages.run(
            self._plan.inward[bucket_ptr[0] : bucket_ptr[-1]],
            _inward,
            messages.circuit,
            self._plan.inward,
            bucket_ptr,
            self._shift,
            messages.values,
            messages.scratch,
            step,
        )

    def outward(self, variables: range) -> bool:
        """Send these buckets' max-marginals back, last first. Returns False if nothing is possible."""
        clusters = self._plan.inward[self._bucket_ptr[variables.start] : self._bucket_ptr[variables.stop]]
        return self.messages.visit(clusters[::-1].copy(), Update(DOWN, True))[0] > -math.inf

    def unmatched(self) -> float:
        """Make a plain inward pass, with no trading. Returns -inf if nothing is possible."""
        return self.messages.visit(self._plan.inward, Update(UP | TOTAL, True))[0]

    def decode(self, steps: int) -> Decoded:
        """After an inward pass, give each variable its best state, last first, backtracking `steps` times."""
        wiring, count = self._plan.wiring, len(self._bucket_ptr) - 1
        states, state_ptr = np.zeros(count, np.int64), pointers(wiring.cardinalities)
        reached = decode(
            self.messages.circuit,
            self._bucket_ptr,
            self._tables,
            wiring.table_ptr,
            wiring.table_variables,
            state_ptr,
            self.messages.values,
            np.empty(state_ptr[-1]),
            np.empty((count, MOST_BLAMED + 1), np.int32),
            states,
            count + steps,
        )
        return Decoded(states if reached < 0 else None, reached == count)


def log_value(factors: Factors, states: np.ndarray) -> float:
    """Return the log of the product of the factors at an assignment."""
    index, owner = np.zeros(factors.factor_count, np.int64), owners(factors.scope_ptr)
    axis = np.arange(len(owner)) - factors.scope_ptr[owner]
    for k in range(int(factors.arities.max(initial=0))):
        held, variables = owner[axis == k], factors.scopes[axis == k]
        index[held] = index[held] * factors.cardinalities[variables] + states[variables]
    with np.errstate(divide="ignore"):
        return float(np.log(factors.values[factors.table_ptr[:-1] + index]).sum())


@kernel(allocates=False, fastmath=False, internal=True)
def _match(ports: np.ndarray, shifts: np.ndarray, values: np.ndarray, logs: np.ndarray, step: float) -> float:
    # With mu_k the max-marginal of mini-bucket k, its own shift included, and mu their geometric mean:
    # shift_k *= (mu / mu_k)**step. The shifts keep one product over the states that are still possible.
    # Returns minus its log.
    size, possible = ports[shifts[0]].size, -1
    for s in range(size):
        logs[size + s] = 0.0
        for p in shifts:
            logs[size + s] += as_log(values[ports[p].target + s]) + as_log(values[ports[p].source + s])
        possible = s if logs[size + s] > -np.inf else possible
    if possible < 0:
        return -np.inf
    update, log_product = Update(int64(UP), boolean(True), 0.0, np.inf), 0.0
    for p in shifts:
        for s in range(size):
            logs[s] = logs[size + s] / len(shifts)
            if logs[s] > -np.inf:
                old = as_log(values[ports[p].source + s])
                logs[s] = old + step * (logs[s] - as_log(values[ports[p].target + s]) - old)
        store_logs(logs, int64(0), size, values, ports[p].source, update)
        log_product += as_log(values[ports[p].source + possible])
    return -log_product


@kernel(allocates=False)
def _inward(
    halt: np.ndarray,
    circuit: Circuit,
    clusters: np.ndarray,
    bucket_ptr: np.ndarray,
    shift: np.ndarray,
    values: np.ndarray,
    work: Scratch,
    step: float,
) -> float:
    bound = 0.0
    for v in range(len(bucket_ptr) - 1):
        first, last = bucket_ptr[v], bucket_ptr[v + 1]
        for sending in range(int64(last - first == 1), 2):
            update = Update(int64(UP | TOTAL if sending else _SHIFT), boolean(True), 0.0, np.inf)
            bound += propagate(halt, circuit, clusters[first:last], values, values, work, update)[0]
            if halt[0]:
                return bound
            if bound > -np.inf and not sending:
                bound += _match(circuit.ports, shift[first:last], values, work.sums, step)
            if bound == -np.inf:
                return bound
    return bound
