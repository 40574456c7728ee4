"""Reads an assignment back from an inward pass, with conflict-directed backjumping out of dead ends."""

import numpy as np
from numba import int64

from distbp.discrete.tables.circuit import DOWN, INPUT, Circuit
from distbp.discrete.tables.storage import as_log
from partitioners._core.jit import kernel

MOST_BLAMED = 63


@kernel(allocates=False)
def decode(
    circuit: Circuit,
    bucket_ptr: np.ndarray,
    tables: np.ndarray,
    table_ptr: np.ndarray,
    table_variables: np.ndarray,
    state_ptr: np.ndarray,
    values: np.ndarray,
    scores: np.ndarray,
    blame: np.ndarray,
    states: np.ndarray,
    steps: int,
) -> int:
    # A state's score is the log product of its bucket's factors and incoming messages, given the later
    # variables. `blame[v]` lists, ascending after their count, the variables whose states killed those of v;
    # a dead end jumps back to the first, which inherits the rest.
    # Returns -1 on success, and the number of variables if every branch is proved dead, which a list that
    # ran full, and so may have lost some blame, cannot prove.
    n = len(states)
    v, arriving, forgot = n - 1, True, False
    while 0 <= v < n and steps > 0:
        first, count = state_ptr[v], state_ptr[v + 1] - state_ptr[v]
        if arriving:
            blame[v, 0] = 0
            for s in range(count):
                scores[first + s] = 0.0
            last = circuit.clusters[bucket_ptr[v + 1] - 1]
            for p in range(circuit.clusters[bucket_ptr[v]].first, last.first + last.ports):
                if circuit.ports[p].kind & (INPUT | DOWN):
                    index, stride, kills = 0, 1, False
                    begin, end = table_ptr[tables[p]] + 1, table_ptr[tables[p] + 1]
                    for k in range(end - 1, begin - 1, -1):
                        index += stride * states[table_variables[k]]
                        stride *= state_ptr[table_variables[k] + 1] - state_ptr[table_variables[k]]
                    for s in range(count):
                        term = as_log(values[circuit.ports[p].source + s * stride + index])
                        kills |= term == -np.inf and scores[first + s] > -np.inf
                        scores[first + s] += term
                    for k in range(begin, end * kills):
                        _add_blame(blame, v, table_variables[k])
        best = 0
        for s in range(count):
            if scores[first + s] > scores[first + best]:
                best = s
        arriving, steps = scores[first + best] > -np.inf, steps - 1
        states[v], scores[first + best] = best, -np.inf
        if arriving:
            v -= 1
        elif blame[v, 0] == 0:
            return 0 if forgot else n
        else:
            forgot |= blame[v, 0] == MOST_BLAMED
            culprit = int64(blame[v, 1])
            for k in range(2, blame[v, 0] + 1):
                _add_blame(blame, culprit, int64(blame[v, k]))
            v = culprit
    return v


@kernel(allocates=False, internal=True)
def _add_blame(blame: np.ndarray, v: int, other: int) -> None:
    at = 1
    while at <= blame[v, 0] and blame[v, at] < other:
        at += 1
    if at <= MOST_BLAMED and (at > blame[v, 0] or blame[v, at] != other):
        blame[v, 0] = min(blame[v, 0] + 1, MOST_BLAMED)
        for k in range(blame[v, 0], at, -1):
            blame[v, k] = blame[v, k - 1]
        blame[v, at] = other
