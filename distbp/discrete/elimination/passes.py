"""The passes over a bucket tree: inward, and outward for marginals, for samples or for a maximum."""

import math
from typing import NamedTuple

import numpy as np

from distbp.discrete.elimination.buckets import (
    ASKED,
    FIRST,
    HEAD,
    NEXT,
    SIZE,
    START,
    WIDE,
    WIDTH,
    Network,
    Tree,
    axes_of,
    build,
)
from partitioners._core.hashing import splitmix
from partitioners._core.jit import kernel

# In the last two, the tables and messages hold logarithms.
SUM, LOG_SUM, MAX = range(3)
_SAFE, _TINY = 1e-290, 2.2250738585072014e-308
# A cluster is taken in rows of at least this many entries.
ROW = 24


class Work(NamedTuple):
    """The numbers of a pass. Each positive entry of input t lies between `reach[t]` and its inverse.

    `table` holds one cluster at a time, and `rows` and `columns` the places of its entries in another table.
    """

    values: np.ndarray
    reach: np.ndarray
    messages: np.ndarray
    table: np.ndarray
    rows: np.ndarray
    columns: np.ndarray


@kernel(allocates=False, internal=True)
def _locate(
    counts: np.ndarray,
    cluster: np.ndarray,
    axes: np.ndarray,
    strides: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
) -> tuple[int, int, bool]:
    """Put the cluster's entry (r, c) at `rows[r] + columns[c]` of a table over `axes`.

    Returns the numbers of rows and of columns, and whether the columns lie side by side.
    """
    stride = 1
    for k in range(len(axes) - 1, -1, -1):
        strides[axes[k]] = stride
        stride *= counts[axes[k]]
    rows[0] = columns[0] = 0
    height, width, adjacent = 1, 1, True
    for k in range(len(cluster) - 1, -1, -1):
        count, stride = counts[cluster[k]], strides[cluster[k]]
        places, size = (columns, width) if width < ROW else (rows, height)
        for s in range(1, count):
            target = places[s * size :]
            for j in range(size):
                target[j] = places[j] + s * stride
        if width < ROW:
            adjacent &= stride == width
            width *= count
        else:
            height *= count
    for v in axes:
        strides[v] = 0
    return height, width, adjacent


@kernel(allocates=False, internal=True, fastmath=False)
def _rescale(table: np.ndarray) -> tuple[float, float]:
    """Divide by the largest entry. Return that, and the least positive entry afterwards."""
    top, least = 0.0, math.inf
    for entry in table:
        top = max(top, entry)
        least = min(least, entry if entry > 0 else math.inf)
    inverse = 1 / top if top > 0 else 0.0
    for j in range(len(table)):
        table[j] *= inverse
    return top, least / top if least / top > _SAFE else 0.0


@kernel(allocates=False, internal=True, fastmath=False)
def _multiply_out(network: Network, tree: Tree, work: Work, v: int, logs: bool) -> float:
    """Put the product of a bucket's inputs in the table. Return the log of its scale, or NaN on underflow."""
    counts, inputs, table, columns = network.cardinalities, tree.inputs, work.table, work.columns
    first, size, count = tree.buckets[v, FIRST], tree.buckets[v, SIZE], counts[v]
    cluster = tree.members[first : first + tree.buckets[v, WIDTH]]
    for s in range(count):
        table[s] = 0.0 if logs else 1.0
    reach, scale = 1.0, 0.0
    # The inputs over the bucket's variable alone go first, while the table has no other axis.
    for wide in range(1 + (len(cluster) > 1)):
        for s in range(count - 1 if wide else -1, -1, -1):
            entry, row = table[s], table[s * size :]
            for j in range(size):
                row[j] = entry
        following = tree.buckets[v, HEAD]
        while following >= 0:
            t, following = following, inputs[following, NEXT]
            if inputs[t, WIDE] != wide:
                continue
            if not logs and reach * work.reach[t] < _SAFE:
                top, reach = _rescale(table[: count * size if wide else count])
                if top == 0 or reach * work.reach[t] < _SAFE:
                    return math.nan if top else -math.inf
                scale += math.log(top)
            reach *= work.reach[t]
            source = (work.values if t < len(tree.kept) else work.messages)[inputs[t, START] :]
            begin, stop = axes_of(network, tree, t)
            axes = tree.members[begin:stop]
            if not wide:
                stride = 1
                for u in axes:
                    stride = 1 if u == v else stride * counts[u]
                for s in range(count):
                    table[s] = table[s] + source[s * stride] if logs else table[s] * source[s * stride]
                continue
            height, width, adjacent = _locate(counts, cluster, axes, tree.marks, work.rows, columns)
            for r in range(height):
                row, part = table[r * width :], source[work.rows[r] :]
                if adjacent:
                    for j in range(width):
                        row[j] = row[j] + part[j] if logs else row[j] * part[j]
                else:
                    for j in range(width):
                        entry = part[np.uint64(columns[j])]
                        row[j] = row[j] + entry if logs else row[j] * entry
    return scale


@kernel(allocates=False, internal=True, fastmath=False)
def _eliminate(table: np.ndarray, count: int, message: np.ndarray, mode: int) -> None:
    """Sum or maximise a table over its slowest axis, of `count` states."""
    size = len(message)
    for j in range(size):
        message[j] = table[j]
    for s in range(1, count):
        row = table[s * size :]
        if mode == SUM:
            for j in range(size):
                message[j] += row[j]
        else:
            for j in range(size):
                message[j] = row[j] if row[j] > message[j] else message[j]
    for j in range(size if mode == LOG_SUM else 0):
        if message[j] > -math.inf:
            total = 0.0
            for s in range(count):
                total += math.exp(table[s * size + j] - message[j])
            message[j] += math.log(total)


@kernel(allocates=False, fastmath=False)
def inward(halt: np.ndarray, network: Network, tree: Tree, work: Work, mode: int) -> float:
    """Send every message. Return log Z or the log of the maximum; NaN if a product may have underflowed."""
    factors, log_z = len(tree.kept), 0.0
    for v in tree.order:
        if halt[0]:
            return math.nan
        if not tree.buckets[v, WIDTH]:
            continue
        log_z += _multiply_out(network, tree, work, v, mode != SUM)
        if not math.isfinite(log_z):
            return log_z
        message = work.messages[tree.inputs[factors + v, START] :][: tree.buckets[v, SIZE]]
        _eliminate(work.table, network.cardinalities[v], message, mode)
        if mode == SUM:
            top, work.reach[factors + v] = _rescale(message)
            log_z += math.log(top)
    t, product = tree.buckets[len(tree.order), HEAD], 1.0
    while t >= 0 and math.isfinite(log_z):
        entry = (work.values if t < factors else work.messages)[tree.inputs[t, START]]
        if mode != SUM:
            log_z += entry
        elif _SAFE < product * entry < 1 / _SAFE:
            product *= entry
        else:
            log_z += math.log(entry)
        t = tree.inputs[t, NEXT]
    return log_z + math.log(product)


@kernel(allocates=False, internal=True, fastmath=False)
def _outward(
    halt: np.ndarray, network: Network, tree: Tree, work: Work, mode: int, places: np.ndarray, out: np.ndarray
) -> None:
    """Write the marginal of each variable v that is asked about at `out[places[v]:]`.

    Each message gives way to the marginal of its variables, by which its sender weighs its conditionals.
    """
    counts, table, factors = network.cardinalities, work.table, len(tree.kept)
    for v in tree.order[::-1]:
        if halt[0] or not (tree.buckets[v, WIDTH] and tree.buckets[v, ASKED]):
            continue
        first, size = tree.buckets[v, FIRST], tree.buckets[v, SIZE]
        cluster = tree.members[first : first + tree.buckets[v, WIDTH]]
        _multiply_out(network, tree, work, v, mode != SUM)
        weights, sums = (
            work.messages[tree.inputs[factors + v, START] :],
            table[size * counts[v] : size * (counts[v] + 1)],
        )
        if len(cluster) == 1:
            weights[0] = 1.0
        _eliminate(table, counts[v], sums, mode)
        for s in range(counts[v]):
            row = table[s * size :]
            if mode == SUM:
                for j in range(size):
                    possible = (row[j] > 0) & (weights[j] > 0)
                    row[j] = max(row[j] / sums[j] * weights[j], _TINY) if possible else 0.0
            else:
                for j in range(size):
                    possible = (row[j] > -math.inf) & (weights[j] > 0)
                    row[j] = max(math.exp(row[j] - sums[j]) * weights[j], _TINY) if possible else 0.0
            if places[v] >= 0:
                out[places[v] + s] = _total(row[:size])
        following = tree.buckets[v, HEAD]
        while following >= 0:
            t, following = following, tree.inputs[following, NEXT]
            if t < factors or not tree.buckets[t - factors, ASKED]:
                continue
            target = work.messages[tree.inputs[t, START] :][: tree.buckets[t - factors, SIZE]]
            if not tree.inputs[t, WIDE]:
                for s in range(counts[v]):
                    target[s] = _total(table[s * size : (s + 1) * size])
                continue
            for j in range(len(target)):
                target[j] = 0.0
            begin, stop = axes_of(network, tree, t)
            axes = tree.members[begin:stop]
            height, width, _ = _locate(counts, cluster, axes, tree.marks, work.rows, work.columns)
            for r in range(height):
                row, part = table[r * width :], target[work.rows[r] :]
                for j in range(width):
                    part[np.uint64(work.columns[j])] += row[j]


@kernel(allocates=False, internal=True)
def _total(row: np.ndarray) -> float:
    total = 0.0
    for j in range(len(row)):
        total += row[j]
    return total


@kernel(allocates=False, fastmath=False)
def posteriors(
    halt: np.ndarray,
    network: Network,
    tree: Tree,
    work: Work,
    mode: int,
    cases: np.ndarray,
    asked: np.ndarray,
    places: np.ndarray,
    most: float,
    out: np.ndarray,
    log_z: np.ndarray,
    entries: np.ndarray,
) -> None:
    """Fill in each case's row of `out`, its `log_z` and the `entries` of its clusters.

    `log_z` is NaN for a case with more than the `most` entries, and for one that needs logarithms.
    """
    for c in range(len(cases)):
        if halt[0]:
            return
        entries[c] = build(network, tree, cases[c], asked)[0]
        log_z[c] = inward(halt, network, tree, work, mode) if entries[c] <= most else math.nan
        if math.isfinite(log_z[c]):
            _outward(halt, network, tree, work, mode, places, out[c])
        for v in range(len(places)):
            if places[v] >= 0 and (cases[c, v] >= 0 or not math.isfinite(log_z[c])):
                for s in range(network.cardinalities[v]):
                    out[c, places[v] + s] = 1.0 * (s == cases[c, v]) if math.isfinite(log_z[c]) else math.nan


@kernel(allocates=False, fastmath=False)
def decode(
    halt: np.ndarray,
    network: Network,
    tree: Tree,
    work: Work,
    mode: int,
    seed: int,
    first: int,
    out: np.ndarray,
) -> None:
    """After `inward`, fill in the -1s of each row: with the best states, or with draw `first` and onwards.

    The variables that the tree left out follow, parents first, each from its own table.
    """
    counts, weights = network.cardinalities, work.table
    n, families = len(counts), len(network.families)
    for d in range(len(out)):
        states, stream = out[d], splitmix(seed, first + d + 1)
        for step in range(0 if halt[0] else n + families):
            if step < n:
                v = tree.order[n - 1 - step]
                t = tree.buckets[v, HEAD]
            else:
                t = network.families[n + families - 1 - step]
                v = network.scopes[network.scope_ptr[t + 1] - 1]
            if states[v] >= 0 or (step < n and not tree.needed[v]):
                continue
            for s in range(counts[v]):
                weights[s] = 1.0 if mode == SUM else 0.0
            while t >= 0:
                offset, stride = 0, 0
                begin, stop = axes_of(network, tree, t)
                for u in tree.members[begin:stop]:
                    offset = offset * counts[u] + max(states[u], 0)
                    stride = 1 if u == v else stride * counts[u]
                factor = t < len(tree.kept)
                source = (
                    work.values[network.starts[t] :] if factor else work.messages[tree.inputs[t, START] :]
                )
                for s in range(counts[v]):
                    entry = source[offset + s * stride]
                    weights[s] = weights[s] * entry if mode == SUM else weights[s] + entry
                t = tree.inputs[t, NEXT] if step < n else -1
                if mode == SUM and t >= 0:
                    _rescale(weights[: counts[v]])
            best = 0
            for s in range(counts[v]):
                best = s if weights[s] > weights[best] else best
            if mode != MAX:
                top = weights[best]
                for s in range(counts[v] if mode == LOG_SUM else 0):
                    weights[s] = math.exp(weights[s] - top)
                left = (splitmix(stream, v + 1) >> np.uint64(11)) * 2.0**-53 * _total(weights[: counts[v]])
                for s in range(counts[v]):
                    if weights[s] > 0 and left >= 0:
                        best = s
                    left -= weights[s]
            states[v] = best
