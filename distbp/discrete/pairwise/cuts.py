"""Graph cuts: the optimum of a submodular binary energy, and expansion moves for more labels.

Boykov, Veksler and Zabih, "Fast approximate energy minimization via graph cuts" (2001). A flow is a
reparameterisation, so each label keeps its own for the next cycle, as in Alahari, Kohli and Torr, "Reduce,
reuse and recycle" (2008).
"""

import math
from collections.abc import Iterator
from contextlib import nullcontext, suppress

import numpy as np

from distbp.discrete.gap import HUGE, Minimum, Yardstick
from distbp.discrete.pairwise.flow import BYTES_PER_EDGE, BYTES_PER_NODE, FlowGraph, minimum_cut
from distbp.discrete.pairwise.model import PairwiseModel
from distbp.discrete.pairwise.terms import TABLE, Coupling
from distbp.errors import Interrupted
from distbp.results import Reason
from distbp.runtime.run import Run
from partitioners._core.interruption import haltable, poll_before
from partitioners._core.jit import kernel

# The most triples of labels that are tried for the triangle inequality, and the rounding that it is allowed.
_MOST_TRIPLES, _ROUNDING = 1e8, 1e-14
# In ordinary steps: the excess that is taken for a recycled flow's rounding.
_NEGLIGIBLE = 1e-10
# A cut of fewer edges is over before anyone could want to stop it.
_LONG_EDGES = 50_000
_CHUNK = 1 << 14


def suits_cuts(model: PairwiseModel, yardstick: Yardstick, run: Run) -> bool:
    """Say whether every expansion move is a minimum cut, and there is memory for them."""
    kind, _, weights, tables, starts = model.coupling
    labels, edges = int(model.label_ptr[1]), len(model.edges)
    needed = BYTES_PER_NODE * model.n_variables + (BYTES_PER_EDGE + 8 * labels * (labels > 2)) * edges
    if not edges or labels < 2 or needed > run.memory(driver=True) or model.ragged:
        return False
    if kind != TABLE:
        row = tables[labels - 1 :]
        return bool((np.diff(row, 2) <= 0).all())
    if labels > 2 and (len(starts) * labels**3 > _MOST_TRIPLES or max(tables.max(), weights.max()) == np.inf):
        return False
    if len(starts) == 1 and weights.min() < 0 < weights.max():
        return False
    signs = np.where((weights if len(starts) > 1 else weights.min(keepdims=True)) < 0, -1, 1)[:, None]
    # Costs of equal labels become unary ones, where a huge one would blur the others.
    spread, count = HUGE * yardstick.step / max(float(np.abs(weights).max()), 1e-100), _CHUNK // labels**2 + 1
    for at in range(0, len(starts), count):
        poll_before(0, len(starts) * labels**3)
        chunk = signs[at : at + count] * tables[starts[at : at + count, :1] + np.arange(labels**2)]
        if not _are_metric(chunk.reshape(-1, labels, labels), spread):
            return False
    return True


def _are_metric(tables: np.ndarray, spread: float) -> bool:
    """Say whether the triangle inequality holds, and the costs of equal labels are within `spread`."""
    same = tables.diagonal(axis1=1, axis2=2)
    if not np.isfinite(same).all() or (same.any() and not np.ptp(same, axis=1).max() < spread):
        return False
    slack = _ROUNDING * np.abs(same).max(axis=1)[:, None, None]
    return all(
        (tables + same[:, k, None, None] <= tables[:, :, k, None] + tables[:, None, k] + slack).all()
        for k in range(same.shape[1])
    )


class Moves:
    """Lets any set of nodes take one label, at the least energy. The model must suit cuts."""

    def __init__(self, model: PairwiseModel, run: Run) -> None:
        poll_before(len(model.edges))
        self._run = run
        self.costs = model.costs.reshape(model.n_variables, -1)
        self._first = model.label_ptr[:-1]
        self._ends = np.ascontiguousarray(model.edges).view(np.uint32)
        self._graph = FlowGraph.of(model.n_variables, self._ends)
        # Weights may be one number, broadcast, and the kernels are compiled for one kind of array.
        weights = model.coupling.weights
        self._coupling = model.coupling._replace(
            weights=np.array(weights if weights.strides[0] else weights[:1])
        )

    def paid(self, labels: np.ndarray) -> np.ndarray:
        """Return each node's own cost."""
        return self.costs.reshape(-1).take(self._first + labels)

    def energy(self, labels: np.ndarray, paid: np.ndarray) -> float:
        pairs = _pair_energy(self._ends, self._coupling, self.costs.shape[1], labels)
        return float(paid.sum(dtype=np.float64)) + pairs

    def cut(
        self, labels: np.ndarray, paid: np.ndarray, label: int, shifts: np.ndarray, negligible: float
    ) -> tuple[np.ndarray, float]:
        """Return the nodes that should take `label`, and the flow. `shifts`, unless empty, keeps that."""
        graph, chosen = self._graph, np.zeros(len(labels), np.bool_)
        move = graph, self._ends, self._coupling, self.costs.shape[1], labels, label, shifts
        np.subtract(paid, self.costs[:, label], out=graph.excess, dtype=np.float64)
        _reparameterise(*move, negligible, False)
        long = len(self._ends) > _LONG_EDGES
        flow = 0.0
        # A cut that is stopped still marks a side, and the run knows that it must end.
        with suppress(Interrupted) if long else nullcontext():
            flow = haltable(minimum_cut, graph, chosen, long=long, until=lambda: bool(self._run.spent()))
        if len(shifts):
            _reparameterise(*move, negligible, True)
        return chosen, flow


def cut_exactly(model: PairwiseModel, yardstick: Yardstick, run: Run) -> Minimum | None:
    """Return the optimum of two labels, or None if it breaks a hard constraint or pays a huge cost."""
    costs = model.costs.reshape(-1, 2)
    if costs.max() == np.inf and np.minimum(*costs.T).max() == np.inf:
        return None
    moves = Moves(model, run)
    chosen, flow = moves.cut(np.zeros(len(costs), np.int32), costs[:, 0], 1, np.empty(0), 0.0)
    limit = run.spent() if len(model.edges) > _LONG_EDGES else None
    if not flow <= HUGE * yardstick.step * yardstick.terms:
        return None
    energy = (
        moves.energy(chosen.astype(np.int32), np.where(chosen, costs[:, 1], costs[:, 0])) + yardstick.offset
    )
    bound, reason = (-math.inf, limit) if limit else (energy, Reason.OPTIMAL)
    run.report(1, yardstick.gap(energy, bound), reason, energy=energy, lower_bound=bound)
    return Minimum(chosen.astype(np.int64).reshape(model.shape), energy, bound, reason, "graph-cut", 1)


def expand(model: PairwiseModel, yardstick: Yardstick, best: Minimum, run: Run) -> Minimum:
    """Make expansion moves from `best`, or else from each node's first possible label, until none gains."""
    moves = Moves(model, run)
    start = best.assignment if best.energy < math.inf else (moves.costs < np.inf).argmax(axis=1)
    labels, bound = start.reshape(-1).astype(np.int32), best.lower_bound
    for energy in _descend(moves, labels, len(model.edges), _NEGLIGIBLE * yardstick.step):
        best = best._replace(iterations=best.iterations + 1)
        if energy + yardstick.offset < best.energy:
            best = best._replace(energy=energy + yardstick.offset, method="graph-cut")
        gap = yardstick.gap(energy, bound - yardstick.offset)
        run.report(best.iterations, gap, energy=best.energy, lower_bound=min(bound, best.energy))
        if run.spent():
            break
    return best._replace(assignment=labels.astype(np.int64).reshape(model.shape))


def _descend(moves: Moves, labels: np.ndarray, edges: int, negligible: float) -> Iterator[float]:
    """Improve `labels` in place, and yield the energy after each move."""
    count, paid = moves.costs.shape[1], moves.paid(labels)
    energy, shifts = moves.energy(labels, paid), np.zeros((count, edges))
    label, waiting = 0, count if energy < math.inf else 0
    while waiting:
        chosen = moves.cut(labels, paid, label, shifts[label], negligible)[0] & (labels != label)
        waiting -= 1
        if chosen.any():
            trial = np.where(chosen, np.int32(label), labels)
            costs = np.where(chosen, moves.costs[:, label], paid)
            if (found := moves.energy(trial, costs)) < energy:
                labels[:], paid, energy, waiting = trial, costs, found, count - 1
        label = (label + 1) % count
        yield energy


@kernel(inline=True, allocates=False, fastmath=False, internal=True)
def _cost(coupling: Coupling, count: int, e: int, a: int, b: int) -> float:
    kind, _, weights, tables, starts = coupling
    weight = weights[np.uint64(e if len(weights) > 1 else 0)]
    start = starts[np.uint64(e if len(starts) > 1 else 0), 0]
    entry = tables[np.uint64(start + a * (count if kind == TABLE else -1) + b)]
    return weight * entry if weight != 0 and entry != 0 else 0.0


@kernel(allocates=False, fastmath=False)
def _pair_energy(ends: np.ndarray, coupling: Coupling, count: int, labels: np.ndarray) -> float:
    total = 0.0
    for first in range(0, len(ends), 1024):
        part = 0.0
        for e in range(first, min(first + 1024, len(ends))):
            part += _cost(coupling, count, e, labels[ends[e, 0]], labels[ends[e, 1]])
        total += part
    return total


@kernel(allocates=False, fastmath=False)
def _reparameterise(
    graph: FlowGraph,
    ends: np.ndarray,
    coupling: Coupling,
    count: int,
    labels: np.ndarray,
    label: int,
    shifts: np.ndarray,
    negligible: float,
    recording: bool,
) -> None:
    # When both ends of an edge move, its cost rises by `rise`. The second node is charged `shift` of that
    # and the first the rest. What is left when one moves alone is an arc's capacity, and is not negative
    # for a shift from `low` to `high`. `shifts` holds the shift less half the rise.
    _, _, sister, forward, residual, excess, _, _ = graph
    for e in range(len(ends)):
        v, w, out = ends[e, 0], ends[e, 1], forward[e]
        now, moved = _cost(coupling, count, e, labels[v], labels[w]), _cost(coupling, count, e, label, label)
        low = moved - _cost(coupling, count, e, label, labels[w])
        high = _cost(coupling, count, e, labels[v], label) - now
        rise, back = moved - now, sister[out]
        if recording:
            shift = low + residual[out] if residual[out] < residual[back] else high - residual[back]
            shifts[e] = shift - rise / 2
            continue
        shift = min(max(rise / 2 + (shifts[e] if len(shifts) else 0.0), low), high)
        residual[out] = shift - low if shift - low > negligible else 0.0
        residual[back] = high - shift if high - shift > negligible else 0.0
        excess[v] -= rise - shift
        excess[w] -= shift
    for v in range(len(excess) if negligible else 0):
        if abs(excess[v]) < negligible:
            excess[v] = 0.0
