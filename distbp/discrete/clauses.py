"""A clause-learning solver for a model's hard constraints, in which each forbidden entry is a clause.

Marques-Silva and Sakallah, "GRASP" (1999), with the watched literals and activities of Moskewicz and others,
"Chaff" (2001).
"""

from typing import NamedTuple, Self

import numpy as np

from distbp.discrete.model.factors import Factors
from distbp.discrete.model.simplify import Impossible
from partitioners._core.heap import sift
from partitioners._core.jit import kernel
from partitioners._core.segments import lengths, owners, pointers, select, spans

# The room for learnt clauses, the share at which it counts as full, and the share that the shortest keep.
ROOM, _FULL, _KEPT = 400_000, 0.5, 0.15
# A search is given up after so many conflicts, and restarts at multiples of the second number.
_CONFLICTS, _RESTART = 2000, 128
_DECAY = 0.95
# A clause in the pool: its length, the next clause on each of its two watch lists, and its literals.
_HEADER = 3
TOP, _HEAD, LEVEL, USED, VISITS, _WAITING = range(6)
NO, YES, _UNKNOWN = range(3)


class Solver(NamedTuple):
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
    heap: np.ndarray  # holds at least the open Booleans
    place: np.ndarray
    key: np.ndarray  # minus each Boolean's activity, and last what a conflict adds to that


class Clauses:
    """The constraints that no `forbidden` entry of the factors is chosen.

    A variable with two states is one Boolean. Any other has one a state, of which at least one is true.
    `literals` has the literal of each state, from `state_ptr` on for each variable.
    """

    def __init__(self, factors: Factors, forbidden: np.ndarray) -> None:
        states = factors.cardinalities
        self.state_ptr = pointers(states)
        first, owner = pointers(np.where(states == 2, 1, states)), owners(self.state_ptr)
        state = np.arange(len(owner)) - self.state_ptr[owner]
        self.literals = 2 * first[owner] + np.where(states[owner] == 2, state, 2 * state + 1)
        self.booleans = int(first[-1])
        ptr, nogoods = self._nogoods(factors, np.flatnonzero(forbidden))
        choice_ptr, choices = select(self.state_ptr, self.literals, np.flatnonzero(states != 2))
        self._given = np.append(ptr, ptr[-1] + choice_ptr[1:]), np.append(nogoods ^ 1, choices)
        self._learnt_from = _HEADER * (len(self._given[0]) - 1) + len(self._given[1])

    def _nogoods(self, factors: Factors, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the literals of the states of each entry."""
        holder = np.searchsorted(factors.table_ptr, entries, "right") - 1
        ptr, variables = select(factors.scope_ptr, factors.scopes, holder)
        rest, states = entries - factors.table_ptr[holder], np.empty_like(variables)
        for axis in range(1, lengths(ptr).max(initial=0) + 1):
            long = np.flatnonzero(lengths(ptr) >= axis)
            at = ptr[long + 1] - axis
            rest[long], states[at] = np.divmod(rest[long], factors.cardinalities[variables[at]])
        return ptr, self.literals[self.state_ptr[variables] + states]

    def start(self, order: np.ndarray) -> None:
        """Make a `solver` that has learnt nothing, and at first decides the Booleans in this `order`."""
        count, place = self.booleans, np.argsort(order)
        self.solver = Solver(
            counters=np.array([0, 0, 0, 0, 0, count]),
            pool=np.empty(self._learnt_from + ROOM + _HEADER + count, np.int32),
            watches=np.full(2 * count, -1, np.int32),
            truth=np.zeros(2 * count, np.int8),
            phase=np.zeros(count, np.int8),
            seen=np.zeros(count, np.int8),
            level=np.empty(count, np.int32),
            reason=np.empty(count, np.int32),
            trail=np.empty(count, np.int32),
            learnt=np.empty(count + 1, np.int32),
            heap=order.astype(np.int32),
            place=place.astype(np.int32),
            key=np.append(place / count - 1, 1e3),
        )
        _add_clauses(self.solver, *self._given)

    def near(self, hint: np.ndarray, seed: int) -> Self:
        """Start a search near the states `hint`, which `advance` carries on."""
        self.start(np.random.default_rng(seed).permutation(self.booleans))
        wanted = self.literals[self.state_ptr[:-1] + hint]
        self.solver.phase[wanted >> 1] = wanted & 1
        return self

    def advance(self, visits: float) -> tuple[np.ndarray | None, int]:
        """Return states that meet the constraints, or None after about so many visits; and those made.

        Raises `Impossible` on a proof that there are none.
        """
        (ptr, literals), before = self._given, int(self.solver.counters[VISITS])
        self.make_room()
        outcome = _solve(self.solver, literals[ptr[:-1][lengths(ptr) == 1]], before + float(visits))
        if outcome == NO:
            raise Impossible
        held, starts = np.flatnonzero(self.solver.truth[self.literals] > 0), self.state_ptr[:-1]
        states = held[np.searchsorted(held, starts)] - starts if outcome == YES else None
        return states, int(self.solver.counters[VISITS]) - before

    def make_room(self) -> None:
        """Forget all but the shortest of the learnt clauses, if they have become too many."""
        solver, at, places = self.solver, self._learnt_from, []
        if solver.counters[USED] <= at + _FULL * ROOM:
            return
        while at < solver.counters[USED]:
            places.append(at)
            at += _HEADER + int(solver.pool[at])
        starts = np.array(places)[np.argsort(solver.pool[places], kind="stable")]
        starts = starts[np.cumsum(_HEADER + solver.pool[starts]) < _KEPT * ROOM]
        sizes = solver.pool[starts].astype(np.int64)
        literals = solver.pool[spans(starts + _HEADER, sizes)].astype(np.int64)
        solver.watches[:], solver.counters[USED] = -1, 0
        _add_clauses(solver, *self._given)
        _add_clauses(solver, pointers(sizes), literals)
        solver.counters[_HEAD] = 0


@kernel(inline=True, allocates=False, internal=True)
def _watch(solver: Solver, size: int) -> int:
    # Takes in the clause whose literals have been written at the pool's end.
    clause, pool = solver.counters[USED], solver.pool
    pool[clause] = size
    for side in range(2):
        literal = pool[clause + _HEADER + side]
        pool[clause + 1 + side], solver.watches[literal] = solver.watches[literal], clause
    solver.counters[USED] += _HEADER + size
    return clause


@kernel(allocates=False)
def _add_clauses(solver: Solver, ptr: np.ndarray, literals: np.ndarray) -> None:
    for c in range(len(ptr) - 1):
        for k in range(ptr[c], ptr[c + 1]):
            solver.pool[solver.counters[USED] + _HEADER + k - ptr[c]] = literals[k]
        if ptr[c + 1] - ptr[c] > 1:
            _watch(solver, ptr[c + 1] - ptr[c])


@kernel(inline=True, allocates=False, internal=True)
def assign(solver: Solver, literal: int, reason: int) -> None:
    solver.truth[literal], solver.truth[literal ^ 1] = 1, -1
    solver.level[literal >> 1], solver.reason[literal >> 1] = solver.counters[LEVEL], reason
    solver.trail[solver.counters[TOP]] = literal
    solver.counters[TOP] += 1


@kernel(allocates=False, internal=True)
def retreat(solver: Solver, level: int) -> None:
    counters, top = solver.counters, solver.counters[TOP]
    while top and solver.level[solver.trail[top - 1] >> 1] > level:
        top -= 1
        literal = solver.trail[top]
        solver.truth[literal] = solver.truth[literal ^ 1] = 0
        b = literal >> 1
        solver.phase[b] = literal & 1
        if solver.place[b] < 0:
            solver.heap[counters[_WAITING]], solver.place[b] = b, counters[_WAITING]
            counters[_WAITING] += 1
            sift(solver.heap, solver.place, solver.key, counters[_WAITING], b)
    counters[TOP], counters[_HEAD], counters[LEVEL] = top, top, level


@kernel(allocates=False, internal=True)
def propagate(solver: Solver) -> int:
    """Assign what clauses with one open literal force. Returns a clause with none, or -1."""
    counters, pool, truth, watches = solver.counters, solver.pool, solver.truth, solver.watches
    while counters[_HEAD] < counters[TOP]:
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
                    assign(solver, other, clause)
            clause = following
        counters[VISITS] += visits
    return -1


@kernel(allocates=False, internal=True)
def _learn(solver: Solver, clause: int, base: int) -> None:
    # Resolves a conflict until one literal of its level is left, jumps back, and assigns that literal.
    pool, seen, level, learnt, key = solver.pool, solver.seen, solver.level, solver.learnt, solver.key
    at, size, pending, literal = solver.counters[TOP], 1, 0, -1
    while True:
        for k in range(clause + _HEADER, clause + _HEADER + pool[clause]):
            b = pool[k] >> 1
            if not seen[b] and pool[k] != literal and level[b]:
                seen[b] = 1
                key[b] -= key[-1]
                if solver.place[b] >= 0:
                    sift(solver.heap, solver.place, key, solver.counters[_WAITING], b)
                if level[b] == solver.counters[LEVEL]:
                    pending += 1
                else:
                    learnt[size] = pool[k]
                    size += 1
        solver.counters[VISITS] += pool[clause]
        at -= 1
        while not seen[solver.trail[at] >> 1]:
            at -= 1
        literal, pending = solver.trail[at], pending - 1
        seen[literal >> 1], clause = 0, solver.reason[literal >> 1]
        if not pending:
            break
    first = solver.counters[USED] + _HEADER
    pool[first], kept, back = literal ^ 1, 1, 0
    for j in range(1, size):
        # A literal that the others imply is left out.
        b = learnt[j] >> 1
        clause = solver.reason[b]
        needed = clause < 0
        for k in range(clause + _HEADER, clause + _HEADER + (0 if needed else pool[clause])):
            needed |= not seen[pool[k] >> 1] and level[pool[k] >> 1] > 0
        if needed:
            pool[first + kept] = learnt[j]
            if level[b] > back:
                back, pool[first + kept], pool[first + 1] = level[b], pool[first + 1], learnt[j]
            kept += 1
    for j in range(1, size):
        seen[learnt[j] >> 1] = 0
    key[-1] /= _DECAY
    for b in range(len(key) if key[-1] > 1e100 else 0):
        key[b] *= 1e-100
    retreat(solver, max(back, base))
    assign(solver, literal ^ 1, _watch(solver, kept) if kept > 1 else -1)


@kernel(allocates=False, internal=True)
def search(solver: Solver, base: int, until: float) -> int:
    """Complete the assignment up to level `base`, keeping each `phase` if it can, within `until` visits."""
    counters, heap = solver.counters, solver.heap
    conflicts = cursor = 0
    while True:
        clause = propagate(solver)
        if clause >= 0:
            conflicts += 1
            if counters[LEVEL] <= base:
                return NO
            full = counters[USED] + _HEADER + len(solver.seen) > len(solver.pool)
            if full or conflicts > _CONFLICTS or counters[VISITS] > until:
                return _UNKNOWN
            if conflicts % _RESTART:
                _learn(solver, clause, base)
            else:
                retreat(solver, base)
            continue
        if counters[TOP] == len(solver.seen):
            return YES
        b = heap[0 if conflicts else cursor]
        # Most searches meet no conflict, and only read the heap. Its first places hold the most active.
        while solver.truth[2 * b]:
            if conflicts:
                counters[_WAITING] -= 1
                heap[0], solver.place[heap[counters[_WAITING]]] = heap[counters[_WAITING]], 0
                sift(heap, solver.place, solver.key, counters[_WAITING], heap[0])
                solver.place[b] = -1
            cursor = 0 if conflicts else cursor + 1
            b = heap[cursor]
        counters[LEVEL] += 1
        assign(solver, 2 * b + solver.phase[b], -1)


@kernel(allocates=False)
def _solve(solver: Solver, units: np.ndarray, until: float) -> int:
    for literal in units:
        if solver.truth[literal] < 0:
            return NO
        if solver.truth[literal] == 0:
            assign(solver, literal, -1)
    outcome = search(solver, 0, until)
    if outcome == _UNKNOWN:
        retreat(solver, 0)
    return outcome
