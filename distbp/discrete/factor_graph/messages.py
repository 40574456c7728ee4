"""The kernels of belief propagation, one factor at a time.

A variable keeps the product of its incoming messages, and a factor divides its own message out of that.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import uint64 as u64

from distbp.discrete.model.tables import DENSE, PARITY, Tables
from partitioners._core.jit import kernel

# A positive belief below this ends the run, long before a product could underflow.
LEAST = 1e-200
_TINY = 1e-308


class Graph(NamedTuple):
    """Factor f's messages lie side by side from `messages[message_ptr[f]]`, in the order of its scope.

    `scratch` has three rows, for what a factor hears, for what it says, and for partial products.
    """

    scope_ptr: np.ndarray
    scopes: np.ndarray
    state_ptr: np.ndarray
    message_ptr: np.ndarray
    messages: np.ndarray
    beliefs: np.ndarray
    scratch: np.ndarray


@kernel(inline=True, allocates=False, internal=True)
def _states(graph: Graph, k: int) -> tuple[int, int]:
    """Return where the states of the variable at place k of the scopes begin, and how many they are."""
    v = u64(graph.scopes[u64(k)])
    return u64(graph.state_ptr[v]), u64(graph.state_ptr[v + u64(1)] - graph.state_ptr[v])


@kernel(inline=True, allocates=False, internal=True)
def _speak(graph: Graph, tables: Tables, f: int) -> bool:
    """Compute what a factor hears and says, neither normalised. Return False on underflow."""
    heard, said, beliefs = graph.scratch[0], graph.scratch[1], graph.beliefs
    first = graph.scope_ptr[u64(f)]
    width = graph.scope_ptr[u64(f + 1)] - first
    base, at, rows = u64(graph.message_ptr[u64(f)]), u64(0), u64(0)
    for k in range(width):
        start, count = _states(graph, first + k)
        for s in range(count):
            heard[at + s] = beliefs[start + s] / max(graph.messages[base + at + s], _TINY)
        rows = at
        at += count
    t = u64(tables.ids[u64(f)])
    table, entry = tables.values, u64(tables.ptr[t])
    if tables.kinds[t] != DENSE:
        return _speak_structured(
            table[entry:], tables.kinds[t] == PARITY, width, heard, said, graph.scratch[2]
        )
    for b in range(at - rows):
        total = table[entry + b] if width == 1 else 0.0
        for a in range(rows):
            total += table[entry + a * (at - rows) + b] * heard[a]
        said[rows + b] = total
    for a in range(rows):
        total = 0.0
        for b in range(at - rows):
            total += table[entry + a * (at - rows) + b] * heard[rows + b]
        said[a] = total
    return True


@kernel(inline=True, allocates=False, internal=True)
def _joined(parity: bool, off: float, on: float, other_off: float, other_on: float) -> tuple[float, float]:
    if parity:
        return off * other_off + on * other_on, off * other_on + on * other_off
    return off * other_off, on + off * other_on


@kernel(allocates=False, internal=True)
def _speak_structured(
    numbers: np.ndarray, parity: bool, width: int, heard: np.ndarray, said: np.ndarray, before: np.ndarray
) -> bool:
    # The child, last of the scope, is the OR or the sum of what its parents pass on. Products from the left
    # and from the right leave out one parent at a time, without a subtraction or a division.
    child = 2 * (width - 1)
    off, on = (1.0, 0.0) if parity else (1 - numbers[width - 1], numbers[width - 1])
    for k in range(0, child, 2):
        before[k], before[k + 1] = off, on
        strength, scale = 1.0 if parity else numbers[k // 2], 1 / (heard[k] + heard[k + 1])
        said[k], said[k + 1] = (
            (heard[k] + heard[k + 1] * (1 - strength)) * scale,
            heard[k + 1] * strength * scale,
        )
        if not parity and off > 0 and said[k] > 0 and off * said[k] < LEAST:
            return False
        off, on = _joined(parity, off, on, said[k], said[k + 1])
    said[child], said[child + 1] = off, on
    after_off, after_on = 1.0, 0.0
    for k in range(child - 2, -1, -2):
        off, on = _joined(parity, before[k], before[k + 1], after_off, after_on)
        after_off, after_on = _joined(parity, after_off, after_on, said[k], said[k + 1])
        said[k] = off * heard[child] + on * heard[child + 1]
        strength = 1.0 if parity else numbers[k // 2]
        off, on = _joined(parity, off, on, 1 - strength, strength)
        said[k + 1] = off * heard[child] + on * heard[child + 1]
    return True


@kernel(allocates=False)
def sweep(graph: Graph, tables: Tables, factors: np.ndarray, damping: float, floor: float) -> float:
    """Update the factors in turn. Return the largest change of a message, or NaN if a belief vanished.

    The positive entries of a parity check's messages stay above the `floor`.
    """
    heard, said, beliefs, messages = graph.scratch[0], graph.scratch[1], graph.beliefs, graph.messages
    change = 0.0
    for f in factors:
        sound = _speak(graph, tables, f)
        least = floor if tables.kinds[u64(tables.ids[u64(f)])] == PARITY else 0.0
        first, base, at = graph.scope_ptr[u64(f)], u64(graph.message_ptr[u64(f)]), u64(0)
        for k in range(graph.scope_ptr[u64(f + 1)] - first):
            start, count = _states(graph, first + k)
            total, mass, moved = 0.0, 0.0, 0.0
            for s in range(count):
                total += said[at + s]
            scale = (1 - damping) / total
            for s in range(count):
                old = messages[base + at + s]
                new = max(said[at + s] * scale + damping * old, least) if said[at + s] > 0 else 0.0
                moved = max(moved, abs(new - old))
                messages[base + at + s] = new
                mass += new * heard[at + s]
            change = max(change, moved)
            sound &= mass > 1e-100
            scale = 1 / mass
            for s in range(count):
                new, other = messages[base + at + s], heard[at + s]
                beliefs[start + s] = new * other * scale
                if new * other < LEAST:
                    sound &= said[at + s] == 0 or other == 0
            at += count
        if not sound:
            return math.nan
    return change


@kernel(allocates=False)
def bethe(graph: Graph, tables: Tables, states: np.ndarray) -> tuple[float, float]:
    """Find the likeliest `states`. Return the factors' terms of the Bethe estimate, and their logs there.

    A variable's own term is read off at its likeliest state, where it splits into one for each message.
    """
    heard, said, log_z, log_value = graph.scratch[0], graph.scratch[1], 0.0, 0.0
    for v in range(len(states)):
        belief, total, states[v] = graph.beliefs[graph.state_ptr[v] : graph.state_ptr[v + 1]], 0.0, 0
        for s in range(len(belief)):
            total += belief[s]
            states[v] = s if belief[s] > belief[states[v]] else states[v]
        # A variable in no factor still has its prior as it was given.
        for s in range(len(belief)):
            belief[s] /= total
    for f in range(len(tables.ids)):
        _speak(graph, tables, f)
        t, first, last = tables.ids[f], graph.scope_ptr[f], graph.scope_ptr[f + 1]
        table, old, kind = (
            tables.values[tables.ptr[t] :],
            graph.messages[graph.message_ptr[f] :],
            tables.kinds[t],
        )
        at, entry, ones, product, log_off = 0, 0, 0, 1.0, 0.0
        for k in range(first, last):
            v = graph.scopes[k]
            count, total = graph.state_ptr[v + 1] - graph.state_ptr[v], 0.0
            for j in range(at, at + count):
                total += heard[j] * (said[j] if k == last - 1 else 1.0)
            product *= old[at + states[v]] * (total if k == last - 1 or kind != DENSE else 1.0)
            if k == last - 1 or not 1e-50 < product < 1e50:
                log_z += math.log(product)
                product = 1.0
            if kind == DENSE:
                entry = entry * count + states[v]
            elif kind != PARITY and (states[v] or k == last - 1):
                log_off += math.log1p(-table[k - first])
            ones += states[v]
            at += count
        if kind == DENSE:
            log_value += math.log(table[entry])
        elif kind == PARITY:
            log_value += -math.inf if ones % 2 else 0.0
        else:
            log_value += math.log(-math.expm1(log_off)) if states[graph.scopes[last - 1]] else log_off
    return log_z, log_value
