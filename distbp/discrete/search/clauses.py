"""A first assignment that meets the hard constraints, or the proof that there is none.

Each forbidden entry becomes a clause, and the search propagates, learns from its conflicts and restarts:
Marques-Silva and Sakallah, "GRASP" (1999), with the watched literals and activities of Moskewicz and others,
"Chaff" (2001), keeping the clauses of few levels as Audemard and Simon do (2009).
"""

from typing import NamedTuple

import numpy as np

from distbp.discrete.model.simplify import Impossible
from distbp.discrete.search.costs import Network
from partitioners._core.heap import sift
from partitioners._core.jit import kernel
from partitioners._core.segments import lengths, owners, pointers, select, spans

_OPEN, _SATISFIED, _REFUTED = range(3)
_FIRST_ROOM, _RESTART, _DECAY = 2000, 64, 0.95
# In operations: looking at a watched clause, and a decision or a step back.
_WATCH_WORK, _HEAP_WORK = 8, 30


class _Formula(NamedTuple):
    """Literal 2b says that boolean b is true, and 2b + 1 that it is false. A clause watches its first two.

    `figures` holds the number of clauses, and of conflicts so far.
    """

    ptr: np.ndarray
    literals: np.ndarray
    levels: np.ndarray  # that a learnt clause spanned
    figures: np.ndarray
    key: np.ndarray  # minus each boolean's activity
    phase: np.ndarray  # the literal to try first


class _Trail(NamedTuple):
    true: np.ndarray  # by literal
    watch: np.ndarray  # by literal: the first of a list of watches, 2c and 2c + 1 for clause c
    following: np.ndarray
    literals: np.ndarray
    level: np.ndarray
    reason: np.ndarray
    heap: np.ndarray
    place: np.ndarray
    seen: np.ndarray


class ClauseSearch:
    """Searches near the states `hint`. A variable of two states is a boolean; a larger has one a state."""

    def __init__(self, network: Network, hint: np.ndarray, seed: int) -> None:
        self._state_ptr = state_ptr = network.table_ptr[: len(hint) + 1]
        counts, variable = lengths(state_ptr), owners(state_ptr)
        first, state = pointers(np.where(counts == 2, 1, counts)), spans(np.zeros_like(counts), counts)
        self._says = 2 * first[variable] + np.where(counts[variable] == 2, state, 2 * state)
        forbidden = np.flatnonzero(network.tables == np.inf)
        factor = np.searchsorted(network.table_ptr, forbidden, side="right") - 1
        arities = lengths(network.scope_ptr)[factor]
        entries = spans(network.scope_ptr[factor], arities)
        members, places = network.scopes[entries], (forbidden - network.table_ptr[factor]).repeat(arities)
        denials = self._says[state_ptr[members] + places // network.strides[entries] % counts[members]] ^ 1
        # No clause keeps a variable from having two states, since either will then do.
        some = self._says[counts[variable] != 2]
        self._ptr = pointers(np.concatenate([arities, counts[counts != 2]]))
        self._literals = np.concatenate([denials, some]).astype(np.int32)
        self._given, self._levels = len(self._ptr) - 1, np.zeros(len(self._ptr) - 1, np.int32)
        self._phase = np.empty(first[-1], np.int32)
        self._phase[self._says >> 1] = self._says ^ (state != hint[variable])
        self._key = -1e-3 * np.random.default_rng(seed).random(first[-1])
        self._room, self._conflicts = _FIRST_ROOM, 0

    def advance(self, work: float) -> tuple[np.ndarray | None, float]:
        """Return the states, if they are found within about `work` operations, and the operations made."""
        count, booleans = len(self._levels), len(self._key)
        formula = _Formula(
            np.pad(self._ptr, (0, self._room)),
            np.pad(self._literals, (0, 40 * self._room + booleans)),
            np.pad(self._levels, (0, self._room)),
            np.array([count, self._conflicts]),
            self._key,
            self._phase,
        )
        watches = np.full(2 * booleans, -1, np.int32), np.empty(2 * len(formula.levels), np.int32)
        trail = _Trail(np.zeros(2 * booleans, np.bool_), *watches, *np.zeros((6, booleans + 1), np.int32))
        outcome, spent = _solve(formula, trail, max(work, 20.0 * len(self._literals)))
        if outcome == _REFUTED:
            raise Impossible
        if outcome == _SATISFIED:
            held = np.flatnonzero(trail.true[self._says])
            return held[np.searchsorted(held, self._state_ptr[:-1])] - self._state_ptr[:-1], spent
        count, self._conflicts = formula.figures.tolist()
        kept, learnt = np.arange(count), formula.levels[self._given : count]
        if len(learnt) > self._room:
            worst = np.argsort(-learnt, kind="stable")[: min(len(learnt) // 2, np.count_nonzero(learnt > 2))]
            kept, self._room = np.delete(kept, self._given + worst), self._room + _FIRST_ROOM // 10
        self._ptr, self._literals = select(formula.ptr, formula.literals, kept)
        self._levels = formula.levels[kept]
        return None, spent + 5 * len(self._literals)


@kernel(inline=True, allocates=False, internal=True)
def _assign(trail: _Trail, size: int, literal: int, level: int, reason: int) -> int:
    trail.true[literal], trail.literals[size] = True, literal
    trail.level[literal >> 1], trail.reason[literal >> 1] = level, reason
    return size + 1


@kernel(inline=True, allocates=False, internal=True)
def _watch(trail: _Trail, literal: int, watch: int) -> None:
    trail.following[watch], trail.watch[literal] = trail.watch[literal], watch


@kernel(allocates=False, internal=True)
def _propagate(formula: _Formula, trail: _Trail, done: int, size: int, level: int) -> tuple[int, int, int]:
    # Returns a clause in conflict or -1, the size of the trail, and the watches that were looked at.
    ptr, literals, true, looks = formula.ptr, formula.literals, trail.true, 0
    while done < size:
        false = trail.literals[done] ^ 1
        done += 1
        watch, trail.watch[false], conflict = trail.watch[false], -1, -1
        while watch >= 0:
            clause, after = watch >> 1, trail.following[watch]
            mine, other = ptr[clause] + (watch & 1), literals[ptr[clause] + 1 - (watch & 1)]
            if conflict < 0 and not true[other]:
                k = ptr[clause] + 2
                while k < ptr[clause + 1] and true[literals[k] ^ 1]:
                    k += 1
                if k < ptr[clause + 1]:
                    literals[mine], literals[k] = literals[k], false
                elif true[other ^ 1]:
                    conflict = clause
                else:
                    size = _assign(trail, size, other, level, clause)
            _watch(trail, literals[mine], watch)
            watch = after
            looks += 1
        if conflict >= 0:
            return conflict, size, looks
    return -1, size, looks


@kernel(allocates=False, internal=True)
def _learn(formula: _Formula, trail: _Trail, clause: int, size: int, waiting: int, bump: float) -> int:
    # Resolves back to the first unique implication point, and adds that clause. Its first literal is the
    # one that it implies, and its second is of the latest other level, which is returned.
    ptr, literals, levels, figures, key, _ = formula
    level, seen, new = trail.level, trail.seen, figures[0]
    start, now = ptr[new], level[trail.literals[size - 1] >> 1]
    end, unresolved, pivot = start + 1, 0, -1
    while pivot < 0 or unresolved:
        for k in range(ptr[clause], ptr[clause + 1]):
            b = literals[k] >> 1
            if b != pivot and not seen[b] and level[b]:
                seen[b] = 1
                key[b] -= bump
                if trail.place[b] >= 0:
                    sift(trail.heap, trail.place, key, waiting, b)
                unresolved += level[b] == now
                literals[end] = literals[k]
                end += level[b] != now
        size -= 1
        while not seen[trail.literals[size] >> 1]:
            size -= 1
        pivot = trail.literals[size] >> 1
        seen[pivot], clause, unresolved = 0, trail.reason[pivot], unresolved - 1
    literals[start], kept, back, spanned = trail.literals[size] ^ 1, start + 1, 0, 0
    for j in range(start + 1, end):
        b = literals[j] >> 1
        clause = trail.reason[b]
        needed = clause < 0
        for k in range(ptr[max(clause, 0)], ptr[clause + 1]):
            needed |= not seen[literals[k] >> 1] and level[literals[k] >> 1] > 0
        if needed:
            spanned |= 1 << (level[b] % 63)
            literals[j], literals[kept] = literals[kept], literals[j]
            if level[b] > back:
                literals[start + 1], literals[kept], back = literals[kept], literals[start + 1], level[b]
            kept += 1
    for j in range(start + 1, end):
        seen[literals[j] >> 1] = 0
    ptr[new + 1], levels[new], figures[0] = kept, 1, new + 1
    while spanned:
        spanned &= spanned - 1
        levels[new] += 1
    return back


@kernel(allocates=False)
def _solve(formula: _Formula, trail: _Trail, work: float) -> tuple[int, float]:
    ptr, literals, levels, figures, key, phase = formula
    heap, place, waiting = trail.heap, trail.place, 0
    for b in range(len(key)):
        heap[b], place[b], waiting = b, b, b + 1
        sift(heap, place, key, waiting, b)
    size = done = level = entered = calm = 0
    spent, bump = 0.0, 1.0
    while True:
        # All the clauses at first, and then each that is learnt.
        for clause in range(entered, figures[0]):
            first, unit = literals[ptr[clause]], ptr[clause + 1] == ptr[clause] + 1
            if not unit:
                _watch(trail, first, 2 * clause)
                _watch(trail, literals[ptr[clause] + 1], 2 * clause + 1)
            if unit and trail.true[first ^ 1]:
                return _REFUTED, spent
            if (unit or entered) and not trail.true[first]:
                size = _assign(trail, size, first, level, clause)
        entered = figures[0]
        conflict, size, looks = _propagate(formula, trail, done, size, level)
        spent += _WATCH_WORK * looks + _HEAP_WORK * (size - done)
        done, back = size, level
        if conflict >= 0:
            if not level:
                return _REFUTED, spent
            if (
                spent > work
                or entered == len(levels)
                or ptr[entered] + len(key) >= len(literals)
                or bump > 1e100
            ):
                for b in range(len(key)):
                    key[b] /= bump
                return _OPEN, spent
            back = _learn(formula, trail, conflict, size, waiting, bump)
            bump, calm = bump / _DECAY, calm + 1
            figures[1] += 1
        else:
            # Each doubling of the length of a run between restarts is half as frequent.
            turn = figures[1] // _RESTART + 1
            if calm > _RESTART * (turn & -turn) // 2:
                back = calm = 0
        if back < level:
            while size and trail.level[trail.literals[size - 1] >> 1] > back:
                size -= 1
                b = trail.literals[size] >> 1
                phase[b], trail.true[trail.literals[size]] = trail.literals[size], False
                if place[b] < 0:
                    heap[waiting], place[b] = b, waiting
                    waiting += 1
                    sift(heap, place, key, waiting, b)
            level, done = back, size
            continue
        if size == len(key):
            return _SATISFIED, spent
        while size == done:
            b, waiting = heap[0], waiting - 1
            heap[0], place[heap[waiting]] = heap[waiting], 0
            sift(heap, place, key, waiting, heap[0])
            place[b] = -1
            if not (trail.true[2 * b] or trail.true[2 * b + 1]):
                level += 1
                size = _assign(trail, size, phase[b], level, -1)
