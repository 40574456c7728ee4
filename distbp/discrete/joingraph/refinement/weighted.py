"""Weighted mini-buckets: an upper bound on Z, whose messages foretell what an assignment is worth.

See Liu and Ihler, "Bounding the partition function using Hoelder's inequality" (2011).
"""

import math
from typing import NamedTuple

import numpy as np
from numba import uint64 as u64

from distbp.discrete.joingraph.construction.buckets import mini_buckets
from distbp.discrete.model.factors import Factors, joint_sizes, positions
from partitioners._core.interruption import LONG_ENTRIES, haltable
from partitioners._core.jit import kernel
from partitioners._core.segments import lengths, pointers, select, spans

# In operations of an iteration: an entry of a cluster, each table that it reads, and a table's fixed cost.
_ENTRY_WORK, _READ_WORK, _TABLE_WORK = 8, 1.5, 100
_TABLE_BYTES = 200
_LEAST_WEIGHT, _LEAST_BELIEF = 0.02, 1e-12


class Tables(NamedTuple):
    """The logarithms of the factors, and then of each mini-bucket's message, which lacks its first variable.

    Table t has `variables[variable_ptr[t]:variable_ptr[t + 1]]`, and its values begin at `value_ptr[t]`.
    Variable v has the mini-buckets from `bucket_ptr[v]`, and each of those reads the tables from `input_ptr`.
    """

    cardinalities: np.ndarray
    bucket_ptr: np.ndarray
    input_ptr: np.ndarray
    inputs: np.ndarray
    variable_ptr: np.ndarray
    variables: np.ndarray
    value_ptr: np.ndarray
    values: np.ndarray
    factor_count: int


class _Parameters(NamedTuple):
    """What the iterations adjust. A bucket's `weights` sum to 1, and its `shifts` to 0 for each state."""

    weights: np.ndarray
    entropies: np.ndarray
    shift_ptr: np.ndarray
    shifts: np.ndarray
    beliefs: np.ndarray
    backward: np.ndarray  # laid out as the messages are
    product: np.ndarray
    places: np.ndarray


class MiniBuckets:
    """The mini-buckets of `factors` with at most `ibound` variables, before any table is made.

    `work` is the operations of an iteration, `memory` in bytes, and `split` the variables with several.
    """

    def __init__(self, factors: Factors, ibound: int) -> None:
        arcs, states = mini_buckets(factors, ibound, chained=False), factors.cardinalities
        self.ibound, self._factors = ibound, factors
        self._bucket = arcs.scopes[arcs.scope_ptr[:-1]]
        self.split = np.flatnonzero(np.bincount(self._bucket) > 1)
        self._sizes = joint_sizes(states, arcs.scope_ptr, arcs.scopes)
        self._messages = self._sizes / states[self._bucket]
        self._arities = lengths(arcs.scope_ptr) - 1
        self._labels = arcs.scopes[spans(arcs.scope_ptr[:-1] + 1, self._arities)]
        tables = np.concatenate([np.arange(factors.factor_count), factors.factor_count + arcs.tails])
        self._input_ptr, at = positions(np.concatenate([arcs.factor_home, arcs.heads]), arcs.cluster_count)
        self._inputs = tables[at]
        reads = _ENTRY_WORK + _READ_WORK * lengths(self._input_ptr)
        self.work = float(self._sizes @ reads + _TABLE_WORK * (len(tables) + len(reads)))
        entries = 2 * self._messages.sum() + 2 * self._sizes.max() + 2 * len(factors.values)
        self.memory = float(8 * entries + _TABLE_BYTES * (len(tables) + len(reads)))

    def tighten(self, iterations: int) -> tuple[Tables, float]:
        """Return the tables after so many iterations, and the least upper bound on log Z that was met."""
        tables, parameters = self._allocate()
        long, step = self._sizes.sum() > LONG_ENTRIES / 10, 1.0
        least = last = haltable(_forward, tables, parameters, step, long=long)
        for _ in range(iterations if len(self.split) and least > -math.inf else 0):
            haltable(_backward, tables, parameters, long=long)
            weights, entropies = parameters.weights, parameters.entropies
            mean = np.bincount(self._bucket, weights * entropies)[self._bucket]
            weights *= np.exp(-2 * step * weights * (entropies - mean))
            np.maximum(weights, _LEAST_WEIGHT, out=weights)
            weights /= np.bincount(self._bucket, weights)[self._bucket]
            bound = haltable(_forward, tables, parameters, step, long=long)
            step /= 1 if bound <= last else 2
            least, last = min(least, bound), bound
        return tables, least

    def _allocate(self) -> tuple[Tables, _Parameters]:
        factors, bucket, largest = self._factors, self._bucket, int(self._sizes.max())
        value_ptr = pointers(np.concatenate([lengths(factors.table_ptr), self._messages.astype(np.int64)]))
        values = np.empty(value_ptr[-1])
        with np.errstate(divide="ignore"):
            np.log(factors.values, out=values[: len(factors.values)])
        tables = Tables(
            factors.cardinalities.copy(),
            pointers(np.bincount(bucket)),
            self._input_ptr,
            self._inputs,
            pointers(np.concatenate([factors.arities, self._arities])),
            np.concatenate([factors.scopes, self._labels]),
            value_ptr,
            values,
            factors.factor_count,
        )
        shift_ptr = pointers(factors.cardinalities[bucket])
        return tables, _Parameters(
            1 / np.bincount(bucket)[bucket],
            np.zeros(len(bucket)),
            shift_ptr,
            np.zeros(shift_ptr[-1]),
            np.zeros(shift_ptr[-1]),
            np.zeros(len(values)),
            np.empty(largest),
            np.empty(largest, np.uint64),
        )


def last_readers(tables: Tables) -> np.ndarray:
    """Return for each variable the earliest bucket in which a table has it."""
    count = len(tables.cardinalities)
    ptr, members = select(tables.variable_ptr, tables.variables, tables.inputs)
    bucket = np.arange(count).repeat(lengths(ptr[tables.input_ptr[tables.bucket_ptr]]))
    earliest = np.arange(count)
    np.minimum.at(earliest, members, bucket)
    return earliest


@kernel(allocates=False, internal=True)
def _map(tables: Tables, v: int, c: int, t: int, index: np.ndarray) -> None:
    # For each entry of mini-bucket c of variable v, writes where table t holds its value.
    own = tables.factor_count + c
    first, at = tables.variable_ptr[own], tables.variable_ptr[t + 1] - 1
    index[0], size, stride = tables.value_ptr[t], u64(1), 1
    for k in range(tables.variable_ptr[own + 1] - 1, first - 2, -1):
        u = tables.variables[k] if k >= first else v
        held, states = tables.variables[at] == u, tables.cardinalities[u]
        for s in range(1, states):
            to, shift = u64(s) * size, u64(s * stride * held)
            for j in range(size):
                index[to + j] = index[j] + shift
        size *= u64(states)
        if held:
            at, stride = at - 1, stride * states


@kernel(allocates=False, internal=True)
def _multiply(tables: Tables, parameters: _Parameters, v: int, c: int) -> tuple[int, int]:
    # Writes the log product of a mini-bucket, and returns the start and the size of its message.
    start = tables.value_ptr[tables.factor_count + c]
    size, product = tables.value_ptr[tables.factor_count + c + 1] - start, parameters.product
    for s in range(tables.cardinalities[v]):
        shift = parameters.shifts[parameters.shift_ptr[c] + s]
        for j in range(u64(s * size), u64((s + 1) * size)):
            product[j] = shift
    for k in range(tables.input_ptr[c], tables.input_ptr[c + 1]):
        _map(tables, v, c, tables.inputs[k], parameters.places)
        for j in range(u64(size * tables.cardinalities[v])):
            product[j] += tables.values[parameters.places[j]]
    return start, size


@kernel(allocates=False, internal=True)
def _believe(tables: Tables, parameters: _Parameters, v: int, c: int) -> None:
    # Turns a mini-bucket's product into its normalised belief, and notes the logarithms of that of v.
    start, size = _multiply(tables, parameters, v, c)
    product, states, peak, total = parameters.product, tables.cardinalities[v], -1e300, 1e-300
    for s in range(states):
        for j in range(u64(size)):
            product[u64(s * size) + j] += parameters.backward[u64(start) + j]
            peak = max(peak, product[u64(s * size) + j])
    first, power = parameters.shift_ptr[c], 1 / parameters.weights[c]
    for s in range(states):
        mass = 0.0
        for j in range(u64(s * size), u64((s + 1) * size)):
            product[j] = math.exp((product[j] - peak) * power)
            mass += product[j]
        parameters.beliefs[first + s] = mass
        total += mass
    for s in range(first, first + states):
        parameters.beliefs[s] = math.log(max(parameters.beliefs[s] / total, _LEAST_BELIEF))
    for j in range(u64(states * size)):
        product[j] /= total


@kernel(allocates=False)
def _forward(halt: np.ndarray, tables: Tables, parameters: _Parameters, step: float) -> float:
    # Shifts each bucket's tables until its mini-buckets agree on its variable, and sends their power sums.
    weights, beliefs, ptr, product = (
        parameters.weights,
        parameters.beliefs,
        parameters.shift_ptr,
        parameters.product,
    )
    bound = 0.0
    for v in range(len(tables.cardinalities)):
        if halt[0]:
            break
        first, stop, states = tables.bucket_ptr[v], tables.bucket_ptr[v + 1], tables.cardinalities[v]
        if stop > first + 1:
            for c in range(first, stop):
                _believe(tables, parameters, v, c)
            for s in range(states):
                mean = 0.0
                for c in range(first, stop):
                    mean += weights[c] * beliefs[ptr[c] + s]
                for c in range(first, stop):
                    parameters.shifts[ptr[c] + s] += step * weights[c] * (mean - beliefs[ptr[c] + s])
        for c in range(first, stop):
            start, size = _multiply(tables, parameters, v, c)
            for j in range(size):
                peak, total = -np.inf, 0.0
                for s in range(states):
                    peak = max(peak, product[u64(s * size + j)])
                for s in range(states):
                    term = product[u64(s * size + j)]
                    total += 1.0 if term == peak else math.exp((term - peak) / weights[c])
                tables.values[u64(start + j)] = peak + weights[c] * math.log(total)
            bound += tables.values[start] if size == 1 else 0.0
    return bound


@kernel(allocates=False)
def _backward(halt: np.ndarray, tables: Tables, parameters: _Parameters) -> None:
    # Tells each mini-bucket the belief of its message's variables, and notes its conditional entropy.
    backward, product = parameters.backward, parameters.product
    for v in range(len(tables.cardinalities) - 1, -1, -1):
        if halt[0]:
            break
        for c in range(tables.bucket_ptr[v], tables.bucket_ptr[v + 1]):
            own = tables.factor_count + c
            start, size = tables.value_ptr[own], tables.value_ptr[own + 1] - tables.value_ptr[own]
            for j in range(u64(start), u64(start + size)):
                belief = math.log(max(backward[j], 1e-300)) if size > 1 else 0.0
                possible = tables.values[j] > -np.inf
                backward[j] = parameters.weights[c] * belief - tables.values[j] if possible else 0.0
            _believe(tables, parameters, v, c)
            entropy = 0.0
            for j in range(size * (tables.bucket_ptr[v + 1] > tables.bucket_ptr[v] + 1)):
                total = 0.0
                for s in range(tables.cardinalities[v]):
                    total += product[u64(s * size + j)]
                for s in range(tables.cardinalities[v]):
                    if product[u64(s * size + j)] > 1e-4 / size:
                        entropy -= product[u64(s * size + j)] * math.log(product[u64(s * size + j)] / total)
            parameters.entropies[c] = entropy
            for k in range(tables.input_ptr[c], tables.input_ptr[c + 1]):
                t = tables.inputs[k]
                if t >= tables.factor_count:
                    for j in range(u64(tables.value_ptr[t]), u64(tables.value_ptr[t + 1])):
                        backward[j] = 0.0
                    _map(tables, v, c, t, parameters.places)
                    for j in range(u64(size * tables.cardinalities[v])):
                        backward[parameters.places[j]] += product[j]
