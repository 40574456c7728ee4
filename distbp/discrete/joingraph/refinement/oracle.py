"""Keeps particles out of dead ends, by asking a clause-learning solver which states can still be completed.

Each zero of a table is a clause. A state is ruled out only on a proof, so the weights stay unbiased; this is
the distribution of Gogate and Dechter's SampleSearch (2011). The solver is that of Moskewicz, Madigan, Zhao,
Zhang and Malik's Chaff (2001), with Ryan's move-to-front rule for its decisions.
"""

from typing import NamedTuple, Self

import numpy as np

from distbp.discrete.joingraph.refinement.draw import draw
from distbp.discrete.model.factors import Factors
from partitioners._core.interruption import poll
from partitioners._core.jit import kernel
from partitioners._core.segments import lengths, owners, pointers, select, spans

_MOST_LITERALS = 2_000_000
# The room for learnt clauses, the share at which it counts as full, and the share that the shortest keep.
_ROOM, _FULL, _KEPT = 400_000, 0.5, 0.15
# A search is given up after so many conflicts, and restarts at multiples of the second number.
_CONFLICTS, _RESTART = 2000, 128
# The operations of a visit to a clause, and the visits between two looks at the clock.
_VISIT_WORK, _SLICE = 3, 5_000_000
# A clause in the pool: its length, the next clause on each of its two watch lists, and its literals.
_HEADER = 3
# A particle's note on a Boolean: its value in a known completion, and whether the states so far force that.
_VALUE, _FORCED = 1, 2
# Levels: the particle's states, and the state that is being tried.
_GIVEN, _TRIED = 1, 2
_TOP, _HEAD, _LEVEL, _USED, _VISITS, _FRONT, _CURSOR = range(7)
_NO, _YES, _UNKNOWN = range(3)


class _Solver(NamedTuple):
    """Literal 2b + 1 says that Boolean b is true, and 2b that it is false. `truth` is 1, -1 or 0 if open."""

    counters: np.ndarray
    pool: np.ndarray
    watches: np.ndarray
    truth: np.ndarray
    phase: np.ndarray
    seen: np.ndarray
    level: np.ndarray
    reason: np.ndarray
    trail: np.ndarray
    learnt: np.ndarray
    older: np.ndarray
    newer: np.ndarray


def oracle_bytes(factors: Factors) -> float:
    """Return the memory that an oracle needs, or infinity if the model has no zeros or too many."""
    zeros = (
        np.add.reduceat(factors.values == 0, factors.table_ptr[:-1]) if factors.factor_count else np.zeros(0)
    )
    literals = zeros @ factors.arities
    return float(64 * literals + 24 * _ROOM) if 0 < literals <= _MOST_LITERALS else np.inf


class Oracle:
    """Draws each particle's next state among those that can be completed. `work` is a run's operations.

    A variable with two states is one Boolean. Any other has one a state, of which at least one is true.
    """

    def __init__(self, factors: Factors) -> None:
        states = factors.cardinalities
        self._state_ptr = pointers(states)
        first, owner = pointers(np.where(states == 2, 1, states)), owners(self._state_ptr)
        state = np.arange(len(owner)) - self._state_ptr[owner]
        self._literals = 2 * first[owner] + np.where(states[owner] == 2, state, 2 * state + 1)
        self._count = int(first[-1])
        ptr, forbidden = self._nogoods(factors)
        choice_ptr, choices = select(self._state_ptr, self._literals, np.flatnonzero(states > 2))
        self._clauses = np.append(ptr, ptr[-1] + choice_ptr[1:]), np.append(forbidden ^ 1, choices)
        self._learnt_from = _HEADER * (len(self._clauses[0]) - 1) + len(self._clauses[1])

    def _nogoods(self, factors: Factors) -> tuple[np.ndarray, np.ndarray]:
        """Return the literals of the states of each zero."""
        zeros = np.flatnonzero(factors.values == 0)
        holder = np.searchsorted(factors.table_ptr, zeros, "right") - 1
        ptr, variables = select(factors.scope_ptr, factors.scopes, holder)
        rest, states = zeros - factors.table_ptr[holder], np.empty_like(variables)
        for axis in range(1, lengths(ptr).max() + 1):
            long = np.flatnonzero(lengths(ptr) >= axis)
            at = ptr[long + 1] - axis
            rest[long], states[at] = np.divmod(rest[long], factors.cardinalities[variables[at]])
        return ptr, self._literals[self._state_ptr[variables] + states]

    def start(self, particles: int) -> Self:
        """Begin a run with nothing learnt, so that it does not depend on the runs before it."""
        count, booleans = self._count, np.arange(self._count, dtype=np.int32)
        self._solver = _Solver(
            counters=np.array([0, 0, 0, 0, 0, count - 1, count - 1]),
            pool=np.empty(self._learnt_from + _ROOM + _HEADER + count, np.int32),
            watches=np.full(2 * count, -1, np.int32),
            truth=np.zeros(2 * count, np.int8),
            phase=np.zeros(count, np.int8),
            seen=np.zeros(count, np.int8),
            level=np.empty(count, np.int32),
            reason=np.empty(count, np.int32),
            trail=np.empty(count, np.int32),
            learnt=np.empty(count + 1, np.int32),
            older=booleans - 1,
            newer=np.where(booleans + 1 < count, booleans + 1, -1).astype(np.int32),
        )
        _add_clauses(self._solver, *self._clauses)
        # The last column says whether the values are a completion.
        self._notes = np.zeros((particles, count + 1), np.int8)
        self._trials = np.empty((lengths(self._state_ptr).max(), count + 1), np.int8)
        return self

    @property
    def work(self) -> float:
        return _VISIT_WORK * float(self._solver.counters[_VISITS])

    def resample(self, parents: np.ndarray) -> None:
        self._notes = self._notes[parents]

    def draw(
        self, v: int, scores: np.ndarray, uniforms: np.ndarray, weights: np.ndarray, states: np.ndarray
    ) -> None:
        """Give each particle a state of variable v by its `scores`, and update its log weight."""
        literals, done = self._literals[self._state_ptr[v] : self._state_ptr[v + 1]], 0
        while done < len(states):
            poll()
            if self._solver.counters[_USED] > self._learnt_from + _FULL * _ROOM:
                self._forget()
            done = _draw(
                self._solver, literals, self._notes, self._trials, done, scores, uniforms, weights, states
            )

    def _forget(self) -> None:
        solver, at, places = self._solver, self._learnt_from, []
        while at < solver.counters[_USED]:
            places.append(at)
            at += _HEADER + int(solver.pool[at])
        starts = np.array(places)[np.argsort(solver.pool[places], kind="stable")]
        starts = starts[np.cumsum(_HEADER + solver.pool[starts]) < _KEPT * _ROOM]
        sizes = solver.pool[starts].astype(np.int64)
        literals = solver.pool[spans(starts + _HEADER, sizes)].astype(np.int64)
        solver.watches[:], solver.counters[_USED] = -1, 0
        _add_clauses(solver, *self._clauses)
        _add_clauses(solver, pointers(sizes), literals)


@kernel(inline=True, allocates=False, internal=True)
def _watch(solver: _Solver, size: int) -> int:
    # Takes in the clause whose literals have been written at the pool's end.
    clause, pool = solver.counters[_USED], solver.pool
    pool[clause] = size
    for side in range(2):
        literal = pool[clause + _HEADER + side]
        pool[clause + 1 + side], solver.watches[literal] = solver.watches[literal], clause
    solver.counters[_USED] += _HEADER + size
    return clause


@kernel(allocates=False)
def _add_clauses(solver: _Solver, ptr: np.ndarray, literals: np.ndarray) -> None:
    for c in range(len(ptr) - 1):
        for k in range(ptr[c], ptr[c + 1]):
            solver.pool[solver.counters[_USED] + _HEADER + k - ptr[c]] = literals[k]
        if ptr[c + 1] - ptr[c] > 1:
            _watch(solver, ptr[c + 1] - ptr[c])


@kernel(inline=True, allocates=False, internal=True)
def _assign(solver: _Solver, literal: int, reason: int) -> None:
    solver.truth[literal], solver.truth[literal ^ 1] = 1, -1
    solver.level[literal >> 1], solver.reason[literal >> 1] = solver.counters[_LEVEL], reason
    solver.trail[solver.counters[_TOP]] = literal
    solver.counters[_TOP] += 1


@kernel(allocates=False, internal=True)
def _retreat(solver: _Solver, level: int) -> None:
    counters, top = solver.counters, solver.counters[_TOP]
    while top and solver.level[solver.trail[top - 1] >> 1] > level:
        top -= 1
        literal = solver.trail[top]
        solver.truth[literal] = solver.truth[literal ^ 1] = 0
        solver.phase[literal >> 1] = literal & 1
    counters[_TOP], counters[_HEAD], counters[_LEVEL] = top, top, level
    counters[_CURSOR] = counters[_FRONT]


@kernel(allocates=False, internal=True)
def _propagate(solver: _Solver) -> int:
    # Assigns what clauses with one open literal force. Returns a clause with none, or -1.
    counters, pool, truth, watches = solver.counters, solver.pool, solver.truth, solver.watches
    while counters[_HEAD] < counters[_TOP]:
        false = solver.trail[counters[_HEAD]] ^ 1
        counters[_HEAD] += 1
        clause, link, visits = watches[false], -1, 2
        while clause >= 0:
            first = clause + _HEADER
            side = np.int64(pool[first + 1] == false)
            other, following = pool[first + 1 - side], pool[clause + 1 + side]
            k, stop = first + 2, first + pool[clause]
            visits += 1
            if truth[other] > 0:
                k = stop
            while k < stop and truth[pool[k]] < 0:
                k += 1
            if k < stop:
                literal = pool[k]
                pool[first + side], pool[k] = literal, false
                pool[clause + 1 + side], watches[literal] = watches[literal], clause
                if link < 0:
                    watches[false] = following
                else:
                    pool[link] = following
            elif truth[other] < 0:
                return clause
            else:
                link = clause + 1 + side
                if truth[other] == 0:
                    _assign(solver, other, clause)
            clause = following
        counters[_VISITS] += visits
    return -1


@kernel(inline=True, allocates=False, internal=True)
def _promote(solver: _Solver, b: int) -> None:
    front, older, newer = solver.counters[_FRONT], solver.older, solver.newer
    if b != front:
        older[newer[b]] = older[b]
        if older[b] >= 0:
            newer[older[b]] = newer[b]
        older[b], newer[b], newer[front], solver.counters[_FRONT] = front, -1, b, b


@kernel(allocates=False, internal=True)
def _learn(solver: _Solver, clause: int) -> None:
    # Resolves a conflict until one literal of its level is left, jumps back, and assigns that literal.
    pool, seen, level, learnt = solver.pool, solver.seen, solver.level, solver.learnt
    at, size, pending, literal = solver.counters[_TOP], 1, 0, -1
    while True:
        for k in range(clause + _HEADER, clause + _HEADER + pool[clause]):
            b = pool[k] >> 1
            if not seen[b] and pool[k] != literal:
                seen[b] = 1
                _promote(solver, b)
                if level[b] == solver.counters[_LEVEL]:
                    pending += 1
                else:
                    learnt[size] = pool[k]
                    size += 1
        solver.counters[_VISITS] += pool[clause]
        at -= 1
        while not seen[solver.trail[at] >> 1]:
            at -= 1
        literal, pending = solver.trail[at], pending - 1
        seen[literal >> 1], clause = 0, solver.reason[literal >> 1]
        if not pending:
            break
    first = solver.counters[_USED] + _HEADER
    pool[first], back = literal ^ 1, 0
    for k in range(1, size):
        seen[learnt[k] >> 1], pool[first + k] = 0, learnt[k]
        if level[learnt[k] >> 1] > back:
            back, pool[first + k], pool[first + 1] = level[learnt[k] >> 1], pool[first + 1], learnt[k]
    _retreat(solver, max(back, _TRIED))
    _assign(solver, literal ^ 1, _watch(solver, size) if size > 1 else -1)


@kernel(allocates=False, internal=True)
def _search(solver: _Solver) -> int:
    # Completes the assignment, keeping the `phase` of each Boolean where it can.
    counters, conflicts = solver.counters, 0
    counters[_CURSOR] = counters[_FRONT]
    while True:
        clause = _propagate(solver)
        if clause >= 0:
            conflicts += 1
            if counters[_LEVEL] <= _TRIED:
                return _NO
            if conflicts > _CONFLICTS or counters[_USED] + _HEADER + len(solver.seen) > len(solver.pool):
                return _UNKNOWN
            if conflicts % _RESTART:
                _learn(solver, clause)
            else:
                _retreat(solver, _TRIED)
            continue
        b = counters[_CURSOR]
        while b >= 0 and solver.truth[2 * b]:
            b = solver.older[b]
        if b < 0:
            return _YES
        counters[_CURSOR] = b
        counters[_LEVEL] += 1
        _assign(solver, 2 * b + solver.phase[b], -1)


@kernel(allocates=False, internal=True)
def _try(solver: _Solver, literal: int, notes: np.ndarray, p: int, trials: np.ndarray, s: int) -> bool:
    # Says whether particle p may be completed with this literal, and leaves its notes if so in trials[s].
    count, outcome = len(solver.seen), _YES
    if solver.truth[literal] < 0:
        return False
    solver.counters[_LEVEL] = _TRIED
    if solver.truth[literal] == 0:
        _assign(solver, literal, -1)
    for b in range(count + 1):
        trials[s, b] = notes[p, b]
    if _propagate(solver) >= 0:
        outcome = _NO
    elif not notes[p, count] or notes[p, literal >> 1] & _VALUE != literal & 1:
        for b in range(count * notes[p, count]):
            solver.phase[b] = notes[p, b] & _VALUE
        outcome = _search(solver)
        trials[s, count] = outcome == _YES
    for k in range(solver.counters[_TOP]):
        b = solver.trail[k] >> 1
        trials[s, b] = (solver.trail[k] & 1) + _FORCED * (solver.level[b] <= _TRIED)
    _retreat(solver, _GIVEN)
    return outcome != _NO


@kernel(allocates=False)
def _draw(
    solver: _Solver,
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
    until = counters[_VISITS] + _SLICE
    for p in range(first, len(states)):
        if counters[_VISITS] > until or (p > first and len(solver.pool) - counters[_USED] < _ROOM // 4):
            return p
        undecided = False
        for s in range(len(literals)):
            note = notes[p, literals[s] >> 1]
            if note == _FORCED + 1 - (literals[s] & 1):
                scores[s, p] = -np.inf
            undecided |= note < _FORCED and scores[s, p] > -np.inf and weights[p] > -np.inf
        if undecided:
            counters[_LEVEL] = _GIVEN
            for b in range(count):
                if notes[p, b] >= _FORCED:
                    _assign(solver, 2 * b + (notes[p, b] & _VALUE), -1)
            alive = _propagate(solver) < 0
            for s in range(len(literals)):
                if not (alive and scores[s, p] > -np.inf and _try(solver, literals[s], notes, p, trials, s)):
                    scores[s, p] = -np.inf
            _retreat(solver, 0)
            counters[_VISITS] += count
        states[p] = draw(scores, len(literals), p, uniforms[p], weights)
        for b in range((count + 1) * undecided):
            notes[p, b] = trials[states[p], b]
    return len(states)
