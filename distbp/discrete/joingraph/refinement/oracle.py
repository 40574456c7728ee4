"""Keeps particles out of dead ends, by asking a clause-learning solver which states can still be completed.

Each zero of a table is a clause. A state is ruled out only on a proof, so the weights stay unbiased; this is
the distribution of Gogate and Dechter's SampleSearch (2011).
"""

from typing import Self

import numpy as np

from distbp.discrete.clauses import (
    LEVEL,
    NO,
    ROOM,
    TOP,
    USED,
    VISITS,
    YES,
    Clauses,
    Solver,
    assign,
    propagate,
    retreat,
    search,
)
from distbp.discrete.joingraph.refinement.draw import draw
from distbp.discrete.model.factors import Factors
from partitioners._core.interruption import poll
from partitioners._core.jit import kernel
from partitioners._core.segments import lengths

_MOST_LITERALS = 2_000_000
# The operations of a visit to a clause, and the visits between two looks at the clock.
_VISIT_WORK, _SLICE = 3, 5_000_000
# A particle's note on a Boolean: its value in a known completion, and whether the states so far force that.
_VALUE, _FORCED = 1, 2
# Levels: the particle's states, and the state that is being tried.
_GIVEN, _TRIED = 1, 2


def oracle_bytes(factors: Factors) -> float:
    """Return the memory that an oracle needs, or infinity if the model has no zeros or too many."""
    zeros = (
        np.add.reduceat(factors.values == 0, factors.table_ptr[:-1]) if factors.factor_count else np.zeros(0)
    )
    literals = zeros @ factors.arities
    return float(64 * literals + 24 * ROOM) if 0 < literals <= _MOST_LITERALS else np.inf


class Oracle:
    """Draws each particle's next state among those that can be completed. `work` is a run's operations."""

    def __init__(self, factors: Factors) -> None:
        self._clauses = Clauses(factors, factors.values == 0)

    def start(self, particles: int) -> Self:
        """Begin a run with nothing learnt, so that it does not depend on the runs before it."""
        count = self._clauses.booleans
        self._clauses.start(np.arange(count)[::-1])
        # The last column says whether the values are a completion.
        self._notes = np.zeros((particles, count + 1), np.int8)
        self._trials = np.empty((lengths(self._clauses.state_ptr).max(), count + 1), np.int8)
        return self

    @property
    def work(self) -> float:
        return _VISIT_WORK * float(self._clauses.solver.counters[VISITS])

    def resample(self, parents: np.ndarray) -> None:
        self._notes = self._notes[parents]

    def draw(
        self, v: int, scores: np.ndarray, uniforms: np.ndarray, weights: np.ndarray, states: np.ndarray
    ) -> None:
        """Give each particle a state of variable v by its `scores`, and update its log weight."""
        clauses, done = self._clauses, 0
        literals = clauses.literals[clauses.state_ptr[v] : clauses.state_ptr[v + 1]]
        while done < len(states):
            poll()
            clauses.make_room()
            done = _draw(
                clauses.solver, literals, self._notes, self._trials, done, scores, uniforms, weights, states
            )


@kernel(allocates=False, internal=True)
def _try(solver: Solver, literal: int, notes: np.ndarray, p: int, trials: np.ndarray, s: int) -> bool:
    # Says whether particle p may be completed with this literal, and leaves its notes if so in trials[s].
    count, outcome = len(solver.seen), YES
    if solver.truth[literal] < 0:
        return False
    solver.counters[LEVEL] = _TRIED
    if solver.truth[literal] == 0:
        assign(solver, literal, -1)
    for b in range(count + 1):
        trials[s, b] = notes[p, b]
    if propagate(solver) >= 0:
        outcome = NO
    elif not notes[p, count] or notes[p, literal >> 1] & _VALUE != literal & 1:
        for b in range(count * notes[p, count]):
            solver.phase[b] = notes[p, b] & _VALUE
        outcome = search(solver, _TRIED, np.inf)
        trials[s, count] = outcome == YES
    for k in range(solver.counters[TOP]):
        b = solver.trail[k] >> 1
        trials[s, b] = (solver.trail[k] & 1) + _FORCED * (solver.level[b] <= _TRIED)
    retreat(solver, _GIVEN)
    return outcome != NO


@kernel(allocates=False)
def _draw(
    solver: Solver,
    literals: np.ndarray,
    notes: np.ndarray,
    trials: np.ndarray,
    first: int,
    scores: np.ndarray,
    uniforms: np.ndarray,
    weights: np.ndarray,
    states: np.ndarray,
) -> int:
    # Returns the first particle that has not had its turn.
    count, counters = len(solver.seen), solver.counters
    until = counters[VISITS] + _SLICE
    for p in range(first, len(states)):
        if counters[VISITS] > until or (p > first and len(solver.pool) - counters[USED] < ROOM // 4):
            return p
        undecided = False
        for s in range(len(literals)):
            note = notes[p, literals[s] >> 1]
            if note == _FORCED + 1 - (literals[s] & 1):
                scores[s, p] = -np.inf
            undecided |= note < _FORCED and scores[s, p] > -np.inf and weights[p] > -np.inf
        if undecided:
            counters[LEVEL] = _GIVEN
            for b in range(count):
                if notes[p, b] >= _FORCED:
                    assign(solver, 2 * b + (notes[p, b] & _VALUE), -1)
            alive = propagate(solver) < 0
            for s in range(len(literals)):
                if not (alive and scores[s, p] > -np.inf and _try(solver, literals[s], notes, p, trials, s)):
                    scores[s, p] = -np.inf
            retreat(solver, 0)
            counters[VISITS] += count
        states[p] = draw(scores, len(literals), p, uniforms[p], weights)
        for b in range((count + 1) * undecided):
            notes[p, b] = trials[states[p], b]
    return len(states)
