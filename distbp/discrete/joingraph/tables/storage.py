"""How a table is stored, so that none overflows, and zero means impossible and nothing else.

A stored table sums to 1. An entry below 2**-DEEPEST is stored as its logarithm, which is negative. The slot
before a table holds its depth: a bound on -log2 of its least positive entry.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import int64
from numba import uint64 as u64

from distbp.discrete.joingraph.tables.layout import BACKWARD, FORWARD, INPUT
from partitioners._core.jit import kernel

DEEPEST = 1000.0
LN2 = math.log(2.0)


class UpdateRule(NamedTuple):
    """The kinds of edge end that a visit writes, and how. Positive entries are kept above 2**-floor."""

    kinds: int
    damping: float = 0.0
    floor: float = math.inf


@kernel(inline=True, allocates=False, internal=True)
def as_log(entry: float) -> float:
    """Return the logarithm of a stored entry."""
    return entry if entry < 0 else math.log(entry)


@kernel(inline=True, allocates=False, internal=True)
def log_add(a: float, b: float) -> float:
    """Return log(exp(a) + exp(b))."""
    high, low = max(a, b), min(a, b)
    return high if low == -np.inf else high + math.log1p(math.exp(low - high))


@kernel(inline=True, allocates=False, internal=True)
def _bits(number: float) -> int:
    # Non-negative floats are ordered as their bits are, and only an integer minimum or maximum vectorises.
    return int64(np.float64(number).view(np.int64))


@kernel(fastmath=False, allocates=False, internal=True)
def store_logs(
    logs: np.ndarray, at: int, size: int, new: np.ndarray, to: int, update: UpdateRule
) -> tuple[float, float]:
    """Store the table whose logarithms are logs[at:at + size]; return its log normaliser and its change."""
    peak, total, least, change = -np.inf, 0.0, 0.0, 0.0
    for j in range(at, at + size):
        peak = max(peak, logs[j])
    if peak == -np.inf:
        return peak, change
    for j in range(at, at + size):
        total += math.exp(logs[j] - peak)
    total = math.log(total)
    for j in range(size):
        entry = logs[at + j] - peak - total
        if update.kinds & (FORWARD | BACKWARD):
            change = max(change, abs(math.exp(entry) - max(new[to + j], 0.0)))
        if entry > -np.inf:
            entry = max(entry, -update.floor * LN2)
            if update.damping:
                kept = as_log(new[to + j]) + math.log(update.damping)
                entry = log_add(entry + math.log1p(-update.damping), kept)
            least = min(least, entry)
        new[to + j] = entry if -np.inf < entry < -DEEPEST * LN2 else math.exp(entry)
    new[to - 1] = 1 - least / LN2
    return peak + total, change


@kernel(inline=True, allocates=False, internal=True)
def _extent(sums: np.ndarray, at: Any, size: Any) -> tuple[float, float]:
    # Returns the sum, and a bound on log2 of its ratio to the least positive entry.
    total, lowest = 0.0, u64(2**63)
    for j in range(size):
        total += sums[at + j]
        lowest = min(lowest, u64(_bits(sums[at + j]) - 1))
    return total, float((_bits(total) >> 52) - int64(lowest >> u64(52)) + 1)


@kernel(allocates=False, fastmath=False, internal=True)
def store(
    sums: np.ndarray, at: Any, size: Any, new: np.ndarray, to: Any, update: UpdateRule
) -> tuple[float, float]:
    """Store the table sums[at:at + size]; return its normaliser and change, or -1 if it needs logarithms."""
    (total, depth), least = _extent(sums, at, size), 0.0
    if total == 0:
        return total, 0.0
    if depth > update.floor:
        depth, least = update.floor, 2.0**-update.floor
    if depth > DEEPEST - 60:
        return -1.0, 0.0
    scale, change = 1 / total, 0
    if not update.kinds & (FORWARD | BACKWARD):
        for j in range(size):
            new[to + j] = sums[at + j] * scale
    else:
        damping = update.damping
        depth -= math.log2(1 - damping) if damping else 0.0
        for j in range(size):
            old, entry = max(new[to + j], 0.0), max(sums[at + j] * scale, least)
            possible = sums[at + j] > 0
            change = max(change, _bits(abs((entry if possible else 0.0) - old)))
            new[to + j] = (1 - damping) * entry + damping * old if possible else 0.0
    new[to - u64(1)] = depth
    return total, np.int64(change).view(np.float64)


@kernel(allocates=False)
def load(
    ends: np.ndarray,
    places: np.ndarray,
    starts: np.ndarray,
    tables: np.ndarray,
    values: np.ndarray,
    sums: np.ndarray,
    logs: np.ndarray,
) -> None:
    """Store tables[starts[k]:] where end places[k] reads, and its log normaliser in logs[k], for each k."""
    update = UpdateRule(int64(INPUT), 0.0, np.inf)
    for k in range(len(places)):
        end, peak, least, total = ends[places[k]], 0.0, 1.0, -1.0
        for j in range(u64(end.size)):
            entry = sums[j] = tables[u64(starts[k]) + j]
            peak, least = max(peak, entry), min(least, entry if entry > 0 else 1.0)
        if least > 2.0**-900 and peak < 2.0**900:
            total, _ = store(sums, u64(0), u64(end.size), values, u64(end.source), update)
        if total >= 0:
            logs[k] = math.log(total)
        else:
            for j in range(end.size):
                sums[j] = math.log(sums[j])
            logs[k] = store_logs(sums, int64(0), end.size, values, end.source, update)[0]
