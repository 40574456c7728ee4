"""Max-product on mini-bucket trees: the most probable assignment of any model, with a bound.

When no bucket splits, one inward pass and a read-back are exact. Otherwise the inward pass bounds the
maximum from above, and passing back and forth tightens the bound: before a split bucket sends, its
mini-buckets trade factors that cancel, until they agree on their variable's max-marginal.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from distbp.discrete.factors import Factors, lengths, owners
from distbp.discrete.graphs.buckets import mini_buckets
from distbp.discrete.model import pointers
from distbp.discrete.plan import Plan
from distbp.discrete.tables.circuit import BACKWARD, DOWN, INPUT, TOTAL, UP, Circuit, Wiring
from distbp.discrete.tables.contraction import Scratch, Update, as_log, propagate, store_logs
from distbp.discrete.tables.messages import Messages
from partitioners.jit import kernel

# A mini-bucket reads its share of the trade through a port of this kind, and writes its max-marginal there.
_SHIFT = BACKWARD


class Decoded(NamedTuple):
    """An assignment of positive probability, or None; then `exhausted` says that there is none at all."""

    states: np.ndarray | None
    exhausted: bool


def plan_maximum(factors: Factors, ibound: int) -> Plan:
    """Plan the passes over the mini-bucket tree with at most `ibound` variables in a cluster."""
    graph, count = mini_buckets(factors, ibound, chained=False), factors.factor_count
    clusters, bucket = np.arange(graph.count), graph.scopes[graph.scope_ptr[:-1]]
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
        self._heard = False

    def variables_by_work(self, operations: float) -> list[range]:
        """Return runs of the variables whose buckets take about this many operations each."""
        done = np.cumsum(self._plan.visit_work)[self._bucket_ptr[1:] - 1] // operations
        ends = [0, *(np.flatnonzero(np.diff(done)) + 1).tolist(), len(done)]
        return [range(a, b) for a, b in zip(ends, ends[1:], strict=False)]

    def inward(self, variables: range) -> float:
        """Eliminate these variables, and return their terms of the bound on the log of the maximum."""
        messages = self.messages
        return _inward(
            messages.circuit,
            self._plan.inward,
            self._bucket_ptr[variables.start : variables.stop + 1],
            self._shift,
            messages.values,
            messages.scratch,
            self._heard,
        )

    def outward(self, variables: range) -> bool:
        """Send these buckets' max-marginals back, last first. Returns False if nothing is possible."""
        clusters = self._plan.inward[self._bucket_ptr[variables.start] : self._bucket_ptr[variables.stop]]
        self._heard = True
        return self.messages.visit(clusters[::-1].copy(), Update(DOWN, True))[0] > -math.inf

    def unmatched(self) -> float:
        """Make a plain inward pass, with no trading. Returns -inf if nothing is possible."""
        self.messages.reset()
        return self.messages.visit(self._plan.inward, Update(UP | TOTAL, True))[0]

    def decode(self, steps: int) -> Decoded:
        """After an inward pass, give each variable its best state, last first, backtracking `steps` times."""
        wiring, count = self._plan.wiring, len(self._bucket_ptr) - 1
        states, state_ptr = np.zeros(count, np.int64), pointers(wiring.cardinalities)
        reached = _decode(
            self.messages.circuit,
            self._bucket_ptr,
            self._tables,
            wiring.table_ptr,
            wiring.table_variables,
            state_ptr,
            self.messages.values,
            np.empty(state_ptr[-1]),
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


@kernel(allocates=False, fastmath=False)
def _match(ports: np.ndarray, shifts: np.ndarray, values: np.ndarray, logs: np.ndarray) -> float:
    # shift_k = (geometric mean of the max-marginals) / max-marginal_k, so that the shifts multiply to 1
    # on every state that is still possible.
    log_scale, size = 0.0, ports[shifts[0]].size
    for s in range(size):
        logs[size + s] = 0.0
        for p in shifts:
            logs[size + s] += as_log(values[ports[p].target + s]) / len(shifts)
    for p in shifts:
        for s in range(size):
            mean = logs[size + s]
            logs[s] = mean - as_log(values[ports[p].target + s]) if mean > -np.inf else mean
        update = Update(np.int64(UP), np.bool_(True), 0.0, np.inf)
        log_scale += store_logs(logs, np.int64(0), size, values, values, ports[p].source, update)[0]
    return log_scale


@kernel(allocates=False)
def _inward(
    circuit: Circuit,
    clusters: np.ndarray,
    bucket_ptr: np.ndarray,
    shift: np.ndarray,
    values: np.ndarray,
    work: Scratch,
    heard: bool,
) -> float:
    bound = 0.0
    for v in range(len(bucket_ptr) - 1):
        first, last = bucket_ptr[v], bucket_ptr[v + 1]
        for sending in range(np.int64(last - first == 1), 2):
            if not (sending or heard):
                # Nothing has come back yet, so what each mini-bucket would hear is uniform.
                for p in range(
                    circuit.clusters[first].first,
                    circuit.clusters[last - 1].first + circuit.clusters[last - 1].ports,
                ):
                    port = circuit.ports[p]
                    if port.kind == UP:
                        for j in range(-1, port.size):
                            values[port.source + j] = 1.0
            update = Update(np.int64(UP | TOTAL if sending else _SHIFT), np.bool_(True), 0.0, np.inf)
            bound += propagate(circuit, clusters[first:last], values, values, work, update)[0]
            if bound > -np.inf and not sending:
                bound += _match(circuit.ports, shift[first:last], values, work.sums)
            if bound == -np.inf:
                return bound
    return bound


@kernel(allocates=False)
def _decode(
    circuit: Circuit,
    bucket_ptr: np.ndarray,
    tables: np.ndarray,
    table_ptr: np.ndarray,
    table_variables: np.ndarray,
    state_ptr: np.ndarray,
    values: np.ndarray,
    scores: np.ndarray,
    states: np.ndarray,
    steps: int,
) -> int:
    # A state's score is the log product of its bucket's factors and incoming messages, given the later
    # variables. Returns -1 on success, and the number of variables if every branch is dead.
    v, arriving = len(states) - 1, True
    while 0 <= v < len(states) and steps > 0:
        first, count = state_ptr[v], state_ptr[v + 1] - state_ptr[v]
        if arriving:
            for s in range(count):
                scores[first + s] = 0.0
            last = circuit.clusters[bucket_ptr[v + 1] - 1]
            for p in range(circuit.clusters[bucket_ptr[v]].first, last.first + last.ports):
                if circuit.ports[p].kind & (INPUT | DOWN):
                    index, stride = 0, 1
                    for k in range(table_ptr[tables[p] + 1] - 1, table_ptr[tables[p]], -1):
                        index += stride * states[table_variables[k]]
                        stride *= state_ptr[table_variables[k] + 1] - state_ptr[table_variables[k]]
                    for s in range(count):
                        scores[first + s] += as_log(values[circuit.ports[p].source + s * stride + index])
        best = 0
        for s in range(count):
            if scores[first + s] > scores[first + best]:
                best = s
        arriving = scores[first + best] > -np.inf
        states[v], scores[first + best] = best, -np.inf
        v, steps = v - 1 if arriving else v + 1, steps - 1
    return v
