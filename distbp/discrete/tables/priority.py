"""The residual sweep: the cluster whose incoming messages changed most is visited next."""

import numpy as np

from distbp.discrete.tables.circuit import BACKWARD, FORWARD, Circuit, Wiring
from distbp.discrete.tables.contraction import Scratch, propagate
from distbp.discrete.tables.messages import Messages
from distbp.discrete.tables.storage import Update
from partitioners._core.heap import sift
from partitioners._core.jit import kernel


class Priorities:
    """Keeps, from sweep to sweep, minus the change that each cluster has not yet passed on."""

    def __init__(self, messages: Messages, wiring: Wiring, clusters: np.ndarray) -> None:
        self._messages, self._clusters = messages, clusters
        on_loops = np.flatnonzero(wiring.kind & (FORWARD | BACKWARD))
        table, forward = wiring.table[on_loops], (wiring.kind[on_loops] == FORWARD).astype(int)
        ends = np.full((len(wiring.table_ptr), 2), -1)
        ends[table, forward] = wiring.cluster[on_loops]
        self._receiver = np.full(len(wiring.kind), -1)
        self._receiver[messages.place[on_loops]] = ends[table, 1 - forward]
        self._key = np.full(len(wiring.cluster_ptr), -1.0)
        self._heap, self._place = clusters.copy(), np.empty(len(self._key), np.int64)
        self._place[clusters] = np.arange(len(clusters))

    def sweep(self, update: Update) -> tuple[float, float]:
        """Make as many visits by priority as there are clusters, then one to each in order.

        The second half takes in other blocks' news, and lets the largest change speak for every message.
        """
        messages, largest = self._messages, 0.0
        for by_priority in (True, False):
            log_scale, largest = messages.run(
                self._clusters,
                _visit,
                messages.circuit,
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
    circuit: Circuit,
    clusters: np.ndarray,
    values: np.ndarray,
    work: Scratch,
    update: Update,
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
        log_scale, change = propagate(halt, circuit, chosen, values, values, work, update)
        if log_scale == -np.inf:
            return log_scale, largest
        largest, key[c] = max(largest, change), -update.damping * change
        sift(heap, place, key, len(heap), c)
        for k in range(circuit.clusters[c].ports):
            other = receiver[circuit.clusters[c].first + k]
            if other >= 0:
                key[other] -= work.changes[k]
                sift(heap, place, key, len(heap), other)
    return 0.0, largest
