"""Importance sampling with resampling: many assignments grow side by side, last variable first.

The mini-buckets' messages stand in for the variables that are still open. The mean of a run's weights is an
unbiased estimate of Z. See Del Moral, Doucet and Jasra, "Sequential Monte Carlo samplers" (2006).
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numba import uint64 as u64

from distbp.discrete.joingraph.plan import Queries
from distbp.discrete.joingraph.refinement.draw import draw
from distbp.discrete.joingraph.refinement.oracle import Oracle
from distbp.discrete.joingraph.refinement.weighted import Tables, last_readers
from distbp.discrete.model.factors import Factors, joint_sizes
from partitioners._core.interruption import poll
from partitioners._core.jit import kernel
from partitioners._core.segments import pointers

# In operations: the interpreter's share of a variable; a particle's state, and a variable that it reads.
VARIABLE_WORK = 6000
_STATE_WORK, _READ_WORK = 8, 0.4
_KEPT = 32


class Proposal(NamedTuple):
    """The power to which the messages are trusted, and whether an oracle rules out the dead ends."""

    trust: float
    oracle: bool


class Sample(NamedTuple):
    """A run's estimates of log Z and of the marginals, and a few of its assignments.

    `log_z` is NaN if the oracle proved every assignment impossible. `work` counts the run's operations, and
    `particle_work` those that a particle would take in a whole run.
    """

    log_z: float
    probabilities: np.ndarray
    assignments: np.ndarray
    work: float
    particle_work: float


def particle_bytes(factors: Factors) -> float:
    """Return the memory of a particle: its states and ancestors, its scores and the oracle's notes."""
    states = factors.cardinalities
    return float(12 * len(states) + 8 * states.max() + 2 * states.sum() + 100)


class Sampler:
    """Samples `factors` under the guidance of their weighted mini-buckets, for the marginals of `queries`."""

    def __init__(self, factors: Factors, tables: Tables, queries: Queries) -> None:
        self._factors, self._tables = factors, tables
        self._queries = queries.ptr, queries.variables
        self._ptr = pointers(joint_sizes(factors.cardinalities, *self._queries).astype(np.int64))
        self._last_reader = last_readers(tables)
        self._work = _STATE_WORK * tables.cardinalities.sum() + 2 * _READ_WORK * len(tables.variables)

    @cached_property
    def _oracle(self) -> Oracle:
        return Oracle(self._factors)

    def run(self, proposal: Proposal, particles: int, seed: tuple[int, int], allowance: float) -> Sample:
        """Grow so many particles, and resample them whenever their weights have become uneven.

        They all die once the oracle has taken more operations than the `allowance`.
        """
        tables, random, count = self._tables, np.random.default_rng(seed), self._factors.variable_count
        states, weights = np.empty((count, particles), np.int32), np.zeros(particles)
        scores, index = np.empty((tables.cardinalities.max(), particles)), np.empty(particles, np.int64)
        oracle = self._oracle.start(particles) if proposal.oracle else None
        log_z, even, resamplings, v = 0.0, np.ones(particles), [], count
        for v in range(count - 1, -1, -1):
            poll()
            _score(tables, v, proposal.trust, states, index, scores)
            if oracle:
                oracle.draw(v, scores, random.random(particles), weights, states[v])
                weights -= math.inf if oracle.work > allowance else 0.0
            else:
                _draw(scores, tables.cardinalities[v], random.random(particles), weights, states[v])
            if weights.max() == -math.inf:
                break
            even = np.exp(weights - weights.max())
            if v and even.sum() ** 2 < 0.6 * particles * (even @ even):
                log_z += weights.max() + math.log(even.mean())
                marks = (np.arange(particles) + random.random()) * (even.sum() / particles)
                parents = np.searchsorted(even.cumsum(), marks, "right").clip(max=np.flatnonzero(even)[-1])
                live = v + np.flatnonzero(self._last_reader[v:] < v)
                states[live] = states[live].take(parents, axis=1)
                resamplings.append((v, parents.astype(np.int32)))
                weights[:] = 0.0
                if oracle:
                    oracle.resample(parents)
        each = self._work / count + (oracle.work / particles / (count - v) if oracle else 0)
        work = (count - v) * (VARIABLE_WORK + particles * each), count * each
        probabilities = np.zeros(self._ptr[-1])
        if weights.max() == -math.inf:
            proved = v == count - 1 and oracle is not None and oracle.work <= allowance
            return Sample(math.nan if proved else -math.inf, probabilities, states.T[:0].copy(), *work)
        self._trace(states, resamplings)
        _count(
            states, tables.cardinalities, *self._queries, self._ptr, even / even.sum(), index, probabilities
        )
        kept = random.choice(particles, _KEPT, p=even / even.sum())
        return Sample(log_z + weights.max() + math.log(even.mean()), probabilities, states.T[kept], *work)

    def _trace(self, states: np.ndarray, resamplings: list[tuple[int, np.ndarray]]) -> None:
        """Resample the variables that were passed over because no bucket would read them again."""
        ancestors = np.arange(states.shape[1])
        epoch = np.searchsorted([v for v, _ in reversed(resamplings)], self._last_reader, "right")
        for k, (_, parents) in enumerate(reversed(resamplings), 1):
            ancestors = parents[ancestors]
            for u in np.flatnonzero(epoch == k):
                states[u] = states[u, ancestors]


@kernel(inline=True, allocates=False, internal=True)
def _locate(
    states: np.ndarray,
    cardinalities: np.ndarray,
    variables: np.ndarray,
    first: int,
    stop: int,
    index: np.ndarray,
) -> None:
    for p in range(len(index)):
        index[p] = 0
    for k in range(first, stop):
        u = u64(variables[k])
        count = cardinalities[u]
        for p in range(u64(len(index))):
            index[p] = index[p] * count + states[u, p]


@kernel(allocates=False)
def _score(
    tables: Tables, v: int, trust: float, states: np.ndarray, index: np.ndarray, scores: np.ndarray
) -> None:
    # A state's score is the log product of its bucket's tables, over the messages that stood in for them.
    count, ptr, values = tables.cardinalities[v], tables.variable_ptr, tables.values
    for s in range(count):
        for p in range(len(index)):
            scores[s, p] = 0.0
    for c in range(tables.bucket_ptr[v], tables.bucket_ptr[v + 1]):
        for k in range(tables.input_ptr[c], tables.input_ptr[c + 1] + 1):
            sent = k == tables.input_ptr[c + 1]
            t = tables.factor_count + c if sent else tables.inputs[k]
            if ptr[t] == ptr[t + 1]:
                continue
            _locate(states, tables.cardinalities, tables.variables, ptr[t] + (not sent), ptr[t + 1], index)
            stride = 0 if sent else (tables.value_ptr[t + 1] - tables.value_ptr[t]) // count
            power = -trust if sent else trust if t >= tables.factor_count else 1.0
            for s in range(count):
                start = tables.value_ptr[t] + s * stride
                for p in range(u64(len(index))):
                    value = values[u64(start + index[p])]
                    scores[s, p] += power * value if value > -np.inf else value


@kernel(allocates=False)
def _draw(
    scores: np.ndarray, count: int, uniforms: np.ndarray, weights: np.ndarray, states: np.ndarray
) -> None:
    for p in range(len(states)):
        states[p] = draw(scores, count, p, uniforms[p], weights)


@kernel(allocates=False)
def _count(
    states: np.ndarray,
    cardinalities: np.ndarray,
    query_ptr: np.ndarray,
    queries: np.ndarray,
    ptr: np.ndarray,
    weights: np.ndarray,
    index: np.ndarray,
    probabilities: np.ndarray,
) -> None:
    for q in range(len(ptr) - 1):
        _locate(states, cardinalities, queries, query_ptr[q], query_ptr[q + 1], index)
        for p in range(len(index)):
            probabilities[ptr[q] + index[p]] += weights[p]
