"""The tables of one compiled wiring, and everything that is done to them outside a visit."""

import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
from numba import uint64 as u64

from distbp.discrete.factors import copy_spans, joint_sizes, spans
from distbp.discrete.model import pointers
from distbp.discrete.pacing import LONG_ENTRIES, poll_before, runs
from distbp.discrete.tables.circuit import BACKWARD, FORWARD, Wiring, compile_circuit
from distbp.discrete.tables.contraction import propagate, scratch_for
from distbp.discrete.tables.storage import DEEPEST, Update, as_log, load, log_add
from partitioners._core.interruption import haltable, poll
from partitioners._core.jit import kernel

T = TypeVar("T")
# Is given the share of some work that is done, and says whether to give up the rest.
TooSlow = Callable[[float], bool]


class Messages:
    """Holds the values of every table. Ports are numbered as in the wiring."""

    def __init__(self, wiring: Wiring) -> None:
        poll_before(len(wiring.kind))
        self.circuit, self.place, length = compile_circuit(wiring)
        self.values = np.empty(length)
        self.scratch = scratch_for(self.circuit)
        self._sizes = joint_sizes(wiring.cardinalities, wiring.cluster_ptr, wiring.cluster_variables)
        self._large = self._sizes.sum() > LONG_ENTRIES

    def load(
        self, ports: np.ndarray, starts: np.ndarray, tables: np.ndarray, too_slow: TooSlow | None = None
    ) -> np.ndarray:
        """Store tables[starts[k]:] for ports[k] to read. Return the log normalisers, with NaN if too slow."""
        logs, places, records = np.full(len(ports), np.nan), self.place[ports], self.circuit.ports
        # The tables lie all over the values, and each write brings in the page around it.
        spacing = len(self.values) / max(len(ports), 1)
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
        self, clusters: np.ndarray, update: Update, new: np.ndarray | None = None
    ) -> tuple[float, float]:
        """Run `propagate`, writing to `new` if it is given."""
        new = self.values if new is None else new
        return self.run(clusters, propagate, self.circuit, clusters, self.values, new, self.scratch, update)

    def run(self, clusters: np.ndarray, visits: Callable[..., T], *arguments: Any) -> T:
        """Run a haltable kernel that visits these clusters."""
        long = self._large and self._sizes[clusters].sum() > LONG_ENTRIES
        try:
            return haltable(visits, *arguments, long=long)
        except BaseException:
            self.scratch = scratch_for(self.circuit)
            raise

    def surcharge(self) -> float:
        """Return the operations that logarithms have added since the last call."""
        operations, self.scratch.surcharge[0] = self.scratch.surcharge[0], 0.0
        return float(operations)

    def reset(self, kinds: int = FORWARD | BACKWARD, too_slow: TooSlow | None = None) -> float:
        """Make these kinds of port's tables uniform. Return the others' top depth, or NaN if too slow."""
        ports, deepest, done = self.circuit.ports, 0.0, 0
        for at in self._pieces(lambda: ports["size"] * (ports["kind"] & kinds > 0) + 1, too_slow):
            deepest, done = max(deepest, _reset(ports[at], self.values, kinds)), done + len(ports[at])
        return deepest if done == len(ports) else math.nan

    def extents(self, ports: np.ndarray, side: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the start and length of each port's "source" or "target", depth included."""
        records = self.circuit.ports
        return records[side][self.place[ports]] - 1, records["size"][self.place[ports]] + 1

    def pack(self, ports: np.ndarray, side: str = "target") -> np.ndarray:
        """Return a copy of these ports' tables, one after another."""
        starts, counts = self.extents(ports, side)
        ptr = pointers(counts)
        packed = np.empty(ptr[-1])
        copy_spans(self.values, starts, packed, ptr, counts)
        return packed

    def unpack(self, ports: np.ndarray, packed: np.ndarray, side: str = "source") -> None:
        """Take in what `pack` returned."""
        starts, counts = self.extents(ports, side)
        copy_spans(packed, pointers(counts), self.values, starts, counts)

    def probabilities(self, ports: np.ndarray) -> np.ndarray:
        """Return the tables that these ports wrote. What is possible stays positive, however small."""
        starts, counts = self.extents(ports, "target")
        stored = self.values[spans(starts + 1, counts - 1)]
        return np.where(stored < 0, np.maximum(np.exp(stored), np.finfo(float).tiny), stored)

    def log_overlap(self) -> float:
        """Return the sum, over edges whose FORWARD port is here, of log sum m_uv m_vu."""
        return _log_overlap(self.circuit.ports, self.values)


@kernel(allocates=False)
def _reset(ports: np.ndarray, values: np.ndarray, kinds: int) -> float:
    deepest = 0.0
    for p in range(len(ports)):
        port = ports[p]
        if port.kind & kinds:
            values[port.source - 1] = values[port.target - 1] = math.log2(port.size)
            for j in range(u64(port.size)):
                values[u64(port.source) + j] = values[u64(port.target) + j] = 1 / port.size
        elif port.source >= 0:
            deepest = max(deepest, values[port.source - 1])
    return deepest


@kernel(allocates=False)
def _log_overlap(ports: np.ndarray, values: np.ndarray) -> float:
    total = 0.0
    for p in range(len(ports)):
        port = ports[p]
        if port.kind == FORWARD:
            source, target, overlap = u64(port.source), u64(port.target), 0.0
            if values[port.source - 1] + values[port.target - 1] <= DEEPEST:
                for j in range(u64(port.size)):
                    overlap += values[source + j] * values[target + j]
                total += math.log(overlap)
            else:
                overlap = -np.inf
                for j in range(u64(port.size)):
                    overlap = log_add(overlap, as_log(values[source + j]) + as_log(values[target + j]))
                total += overlap
    return total
