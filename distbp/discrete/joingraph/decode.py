"""Reads an assignment back from an inward pass, with conflict-directed backjumping out of dead ends.

The backjumping is that of Prosser, "Hybrid algorithms for the constraint satisfaction problem" (1993).
"""

from typing import NamedTuple

import numpy as np
from numba import int64

from distbp.discrete.joingraph.subplans import Turns
from distbp.discrete.joingraph.tables.layout import DOWN, INPUT, ClusterGraph, ContractionPlan
from distbp.discrete.joingraph.tables.messages import MessageStore
from distbp.discrete.joingraph.tables.storage import as_log
from distbp.runtime.block import Block, Step
from partitioners._core.jit import kernel
from partitioners._core.segments import pointers

_MOST_BLAMED = 63
# A search stands at a position in the order. It may have jumped there from a dead end, has some steps left,
# and may have forgotten some blame.
_AT, _DEAD_END, _STEPS, _FORGOT = range(4)


class Decoded(NamedTuple):
    """An assignment of positive probability, or None; then `exhausted` says that there is none at all."""

    states: np.ndarray | None
    exhausted: bool


class _Buckets(NamedTuple):
    cluster_ptr: np.ndarray  # each variable's clusters on this block
    tables: np.ndarray  # of each edge end, as the contraction plan numbers them
    table_ptr: np.ndarray
    table_variables: np.ndarray
    state_ptr: np.ndarray


class _Trail(NamedTuple):
    cursor: np.ndarray
    states: np.ndarray
    scores: np.ndarray
    blame: np.ndarray


class Decoder:
    """Gives each variable its best state, last first, from the messages of a mini-bucket tree."""

    def __init__(self, graph: ClusterGraph, messages: MessageStore) -> None:
        self._messages = messages
        self._count = len(graph.cardinalities)
        self.bucket = graph.cluster_variables[graph.cluster_ptr[:-1]]
        tables = np.empty_like(graph.table)
        tables[messages.place] = graph.table
        cluster_ptr = np.searchsorted(self.bucket, np.arange(self._count + 1))
        self._buckets = _Buckets(
            cluster_ptr, tables, graph.table_ptr, graph.table_variables, pointers(graph.cardinalities)
        )

    def decode(self, backtracks: int) -> Decoded:
        """Decode a tree that is all here."""
        trail = self._start(backtracks)
        order = np.arange(self._count)
        _decode(
            self._messages.layout, self._messages.values, self._buckets, trail, order, order, 0, self._count
        )
        return self._end(trail)

    def decode_on(self, block: Block, turns: Turns | None, backtracks: int) -> Step[Decoded]:
        """Decode with all blocks. The one whose turn it is goes on with the search, and tells the others."""
        if turns is None:
            return self.decode(backtracks)
        trail = self._start(backtracks)
        store = self._messages
        cursor, states, _, blame = trail
        while 0 <= cursor[_AT] < self._count and cursor[_STEPS] > 0:
            turn = np.searchsorted(turns.ptr, cursor[_AT], side="right") - 1
            first, stop = turns.ptr[turn : turn + 2].tolist()
            variables = turns.order[first:stop]
            if turns.blocks[turn] == block.index:
                _decode(
                    store.layout, store.values, self._buckets, trail, turns.order, turns.rank, first, stop
                )
                news = cursor.copy(), states[variables], blame[cursor[_DEAD_END]].copy()
                for other in range(block.count):
                    if other != block.index:
                        block.send(other, news)
            else:
                cursor[:], states[variables], blamed = yield from block.receive(int(turns.blocks[turn]))
                blame[cursor[_DEAD_END]] = blamed
        return self._end(trail)

    def _start(self, backtracks: int) -> _Trail:
        count = self._count
        return _Trail(
            cursor=np.array([count - 1, -1, count + backtracks, 0]),
            states=np.zeros(count, np.int64),
            scores=np.empty(self._buckets.state_ptr[-1]),
            blame=np.empty((count + 1, _MOST_BLAMED + 1), np.int32),  # the last row stands for no dead end
        )

    def _end(self, trail: _Trail) -> Decoded:
        at = trail.cursor[_AT]
        return Decoded(
            trail.states if at < 0 else None, bool(at == self._count and not trail.cursor[_FORGOT])
        )


@kernel(allocates=False)
def _decode(
    layout: ContractionPlan,
    values: np.ndarray,
    buckets: _Buckets,
    trail: _Trail,
    order: np.ndarray,
    rank: np.ndarray,
    low: int,
    high: int,
) -> None:
    # Searches while the position is from `low` to below `high`. A state's score is the log product of its
    # bucket's factors and incoming messages, given the later variables. `blame[at]` lists, ascending after
    # their count, the positions whose states killed those at `at`; a dead end jumps back to the first, which
    # inherits the rest. The search ends at -1 on success, and beyond the last position if every branch is
    # dead, which a list that ran full, and so may have lost some blame, cannot prove.
    cursor, states, scores, blame = trail
    cluster_ptr, tables, table_ptr, table_variables, state_ptr = buckets
    at, dead_end = cursor[_AT], cursor[_DEAD_END]
    while low <= at < high and cursor[_STEPS] > 0:
        v = order[at]
        first, count = state_ptr[v], state_ptr[v + 1] - state_ptr[v]
        if dead_end >= 0:
            for k in range(2, blame[dead_end, 0] + 1):
                _add_blame(blame, at, int64(blame[dead_end, k]))
        else:
            blame[at, 0] = 0
            for s in range(count):
                scores[first + s] = 0.0
            last = layout.clusters[cluster_ptr[v + 1] - 1]
            for p in range(layout.clusters[cluster_ptr[v]].first, last.first + last.ends):
                if layout.ends[p].kind & (INPUT | DOWN):
                    index, stride, kills = 0, 1, False
                    begin, stop = table_ptr[tables[p]] + 1, table_ptr[tables[p] + 1]
                    for k in range(stop - 1, begin - 1, -1):
                        index += stride * states[table_variables[k]]
                        stride *= state_ptr[table_variables[k] + 1] - state_ptr[table_variables[k]]
                    for s in range(count):
                        term = as_log(values[layout.ends[p].source + s * stride + index])
                        kills |= term == -np.inf and scores[first + s] > -np.inf
                        scores[first + s] += term
                    for k in range(begin, stop * kills):
                        _add_blame(blame, at, rank[table_variables[k]])
        best = 0
        for s in range(count):
            if scores[first + s] > scores[first + best]:
                best = s
        cursor[_STEPS] -= 1
        if scores[first + best] > -np.inf:
            states[v], scores[first + best] = best, -np.inf
            at, dead_end = at - 1, -1
        else:
            cursor[_FORGOT] |= blame[at, 0] == _MOST_BLAMED
            at, dead_end = int64(blame[at, 1]) if blame[at, 0] else len(order), at
    cursor[_AT], cursor[_DEAD_END] = at, dead_end


@kernel(allocates=False, internal=True)
def _add_blame(blame: np.ndarray, v: int, other: int) -> None:
    at = 1
    while at <= blame[v, 0] and blame[v, at] < other:
        at += 1
    if at <= _MOST_BLAMED and (at > blame[v, 0] or blame[v, at] != other):
        blame[v, 0] = min(blame[v, 0] + 1, _MOST_BLAMED)
        for k in range(blame[v, 0], at, -1):
            blame[v, k] = blame[v, k - 1]
        blame[v, at] = other
