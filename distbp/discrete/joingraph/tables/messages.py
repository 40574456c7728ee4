"""The tables of one compiled cluster graph, and everything that is done to them outside a visit."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
from numba import uint64 as u64

from distbp.discrete.joingraph.tables.contraction import VisitScratch, propagate, scratch_for
from distbp.discrete.joingraph.tables.layout import (
    BACKWARD,
    FORWARD,
    ClusterGraph,
    ContractionPlan,
    plan_contractions,
)
from distbp.discrete.joingraph.tables.storage import DEEPEST, UpdateRule, as_log, load, log_add, store_logs
from distbp.discrete.model.factors import copy_spans, joint_sizes
from partitioners._core.heap import sift
from partitioners._core.interruption import LONG_ENTRIES, haltable, poll, poll_before
from partitioners._core.jit import kernel
from partitioners._core.segments import pointers, spans

T = TypeVar("T")
# Is given the share of some work that is done, and says whether to give up the rest.
TooSlow = Callable[[float], bool]


def runs(done: np.ndarray, work: float) -> list[tuple[int, int]]:
    """Return the start and stop of runs of items that take about this much `work`, from its running total."""
    return list(pairwise([0, *(np.flatnonzero(np.diff(done // work)) + 1).tolist(), len(done)]))


class MessageStore:
    """Holds the values of every table. Edge ends are numbered as in the cluster graph.

    Tables with `offsets` other than -1 take turns to use the first `length` values.
    """

    def __init__(self, graph: ClusterGraph, offsets: np.ndarray | None = None, length: int = 0) -> None:
        poll_before(len(graph.kind))
        self.layout, self.place, length = plan_contractions(graph, offsets, length)
        self.values = np.empty(length)
        self.scratch = scratch_for(self.layout)
        self._sizes = joint_sizes(graph.cardinalities, graph.cluster_ptr, graph.cluster_variables)
        self._large = self._sizes.sum() > LONG_ENTRIES

    def load(
        self, ends: np.ndarray, starts: np.ndarray, tables: np.ndarray, too_slow: TooSlow | None = None
    ) -> np.ndarray:
        """Store tables[starts[k]:] for ends[k] to read. Return the log normalisers, with NaN if too slow."""
        logs = np.full(len(ends), np.nan)
        places = self.place[ends]
        records = self.layout.ends
        # The tables lie all over the values, and each write brings in the page around it.
        spacing = len(self.values) / max(len(ends), 1)
        for at in self._pieces(lambda: records["size"][places] + spacing, too_slow):
            load(records, places[at], starts[at], tables, self.values, self.scratch.sums, logs[at])
        return logs

    def _pieces(self, entries: Callable[[], np.ndarray], too_slow: TooSlow | None) -> Iterator[slice]:
        """Yield runs of items that write so many `entries` each, since first writing to memory is slow."""
        if len(self.values) <= LONG_ENTRIES:
            yield slice(None)
            return
        done = np.cumsum(entries())
        for start, stop in runs(done, LONG_ENTRIES):
            poll()
            if start and too_slow and too_slow(done[start - 1] / done[-1]):
                return
            yield slice(start, stop)

    def visit(
        self, clusters: np.ndarray, update: UpdateRule, new: np.ndarray | None = None
    ) -> tuple[float, float]:
        """Run `propagate`, writing to `new` if it is given."""
        new = self.values if new is None else new
        return self.run(clusters, propagate, self.layout, clusters, self.values, new, self.scratch, update)

    def eliminate(self, kinds: int, clusters: np.ndarray) -> float:
        """Write these kinds of edge end of the clusters of a tree, and return their log normalisers."""
        return self.visit(clusters, UpdateRule(kinds))[0]

    def run(self, clusters: np.ndarray, visits: Callable[..., T], *arguments: Any) -> T:
        """Run a haltable kernel that visits these clusters."""
        long = self._large and self._sizes[clusters].sum() > LONG_ENTRIES
        try:
            return haltable(visits, *arguments, long=long)
        except BaseException:
            self.scratch = scratch_for(self.layout)
            raise

    def surcharge(self) -> float:
        """Return the operations that logarithms have added since the last call."""
        operations, self.scratch.surcharge[0] = self.scratch.surcharge[0], 0.0
        return float(operations)

    def reset(self, kinds: int = FORWARD | BACKWARD, too_slow: TooSlow | None = None) -> float:
        """Make these kinds of edge end's tables uniform. Return the others' top depth, or NaN if too slow."""
        ends, deepest, done = self.layout.ends, 0.0, 0
        for at in self._pieces(lambda: ends["size"] * (ends["kind"] & kinds > 0) + 1, too_slow):
            deepest = max(deepest, _reset(ends[at], self.values, kinds))
            done = done + len(ends[at])
        return deepest if done == len(ends) else math.nan

    def extents(self, ends: np.ndarray, side: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the start and length of each edge end's "source" or "target", depth included."""
        records = self.layout.ends
        return records[side][self.place[ends]] - 1, records["size"][self.place[ends]] + 1

    def pack(self, ends: np.ndarray, side: str = "target") -> np.ndarray:
        """Return a copy of these ends' tables, one after another."""
        starts, counts = self.extents(ends, side)
        ptr = pointers(counts)
        packed = np.empty(ptr[-1])
        copy_spans(self.values, starts, packed, ptr, counts)
        return packed

    def unpack(self, ends: np.ndarray, packed: np.ndarray, side: str = "source") -> None:
        """Take in what `pack` returned."""
        starts, counts = self.extents(ends, side)
        copy_spans(packed, pointers(counts), self.values, starts, counts)

    def probabilities(self, ends: np.ndarray) -> np.ndarray:
        """Return the tables that these ends wrote. What is possible stays positive, however small."""
        starts, counts = self.extents(ends, "target")
        stored = self.values[spans(starts + 1, counts - 1)]
        return np.where(stored < 0, np.maximum(np.exp(stored), np.finfo(float).tiny), stored)

    def logs(self, ends: np.ndarray) -> np.ndarray:
        """Return the logarithms of the tables that these ends wrote."""
        starts, counts = self.extents(ends, "target")
        stored = self.values[spans(starts + 1, counts - 1)]
        with np.errstate(divide="ignore"):
            return np.log(stored, out=stored, where=stored >= 0)

    def store_logs(self, ends: np.ndarray, logs: np.ndarray) -> None:
        """Write these ends' tables from their logarithms, which need not be normalised."""
        starts, counts = self.extents(ends, "target")
        _store_logs(logs, pointers(counts - 1), self.values, starts + 1, UpdateRule(0))

    def log_overlap(self) -> float:
        """Return the sum, over edges whose FORWARD end is here, of log sum m_uv m_vu."""
        return _log_overlap(self.layout.ends, self.values)


@kernel(allocates=False)
def _store_logs(
    logs: np.ndarray, ptr: np.ndarray, values: np.ndarray, targets: np.ndarray, update: UpdateRule
) -> None:
    for k in range(len(targets)):
        store_logs(logs, ptr[k], ptr[k + 1] - ptr[k], values, targets[k], update)


@kernel(allocates=False)
def _reset(ends: np.ndarray, values: np.ndarray, kinds: int) -> float:
    deepest = 0.0
    for p in range(len(ends)):
        end = ends[p]
        if end.kind & kinds:
            values[end.source - 1] = values[end.target - 1] = math.log2(end.size)
            for j in range(u64(end.size)):
                values[u64(end.source) + j] = values[u64(end.target) + j] = 1 / end.size
        elif end.source >= 0:
            deepest = max(deepest, values[end.source - 1])
    return deepest


@kernel(allocates=False)
def _log_overlap(ends: np.ndarray, values: np.ndarray) -> float:
    total = 0.0
    for p in range(len(ends)):
        end = ends[p]
        if end.kind == FORWARD:
            source, target, overlap = u64(end.source), u64(end.target), 0.0
            if values[end.source - 1] + values[end.target - 1] <= DEEPEST:
                for j in range(u64(end.size)):
                    overlap += values[source + j] * values[target + j]
                total += math.log(overlap)
            else:
                overlap = -np.inf
                for j in range(u64(end.size)):
                    overlap = log_add(overlap, as_log(values[source + j]) + as_log(values[target + j]))
                total += overlap
    return total


class Priorities:
    """The residual sweep (Elidan, McGraw and Koller, "Residual belief propagation", 2006).

    Keeps, from sweep to sweep, minus the change that each cluster has not yet passed on.
    """

    def __init__(self, messages: MessageStore, graph: ClusterGraph, clusters: np.ndarray) -> None:
        self._messages, self._clusters = messages, clusters
        on_loops = np.flatnonzero(graph.kind & (FORWARD | BACKWARD))
        table = graph.table[on_loops]
        forward = (graph.kind[on_loops] == FORWARD).astype(int)
        sides = np.full((len(graph.table_ptr), 2), -1)
        sides[table, forward] = graph.cluster[on_loops]
        self._receiver = np.full(len(graph.kind), -1)
        self._receiver[messages.place[on_loops]] = sides[table, 1 - forward]
        self._key = np.full(len(graph.cluster_ptr), -1.0)
        self._heap = clusters.copy()
        self._place = np.empty(len(self._key), np.int64)
        self._place[clusters] = np.arange(len(clusters))

    def sweep(self, update: UpdateRule) -> tuple[float, float]:
        """Make as many visits by priority as there are clusters, then one to each in order.

        The second half takes in other blocks' news, and lets the largest change speak for every message.
        """
        messages, largest = self._messages, 0.0
        for by_priority in (True, False):
            log_scale, largest = messages.run(
                self._clusters,
                _visit,
                messages.layout,
                self._clusters,
                messages.values,
                messages.scratch,
                update,
                self._receiver,
                self._heap,
                self._place,
                self._key,
                by_priority,
            )
            if log_scale == -np.inf:
                break
        return log_scale, largest


@kernel
def _visit(
    halt: np.ndarray,
    layout: ContractionPlan,
    clusters: np.ndarray,
    values: np.ndarray,
    work: VisitScratch,
    update: UpdateRule,
    receiver: np.ndarray,
    heap: np.ndarray,
    place: np.ndarray,
    key: np.ndarray,
    by_priority: bool,
) -> tuple[float, float]:
    chosen, largest = np.empty(1, np.int64), 0.0
    for turn in range(len(clusters)):
        c = chosen[0] = heap[0] if by_priority else clusters[turn]
        if halt[0] or (by_priority and key[c] == 0):
            break
        log_scale, change = propagate(halt, layout, chosen, values, values, work, update)
        if log_scale == -np.inf:
            return log_scale, largest
        largest, key[c] = max(largest, change), -update.damping * change
        sift(heap, place, key, len(heap), c)
        for k in range(layout.clusters[c].ends):
            other = receiver[layout.clusters[c].first + k]
            if other >= 0:
                key[other] -= work.changes[k]
                sift(heap, place, key, len(heap), other)
    return 0.0, largest
