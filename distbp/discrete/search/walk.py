"""One searcher's endless walk: neighbourhoods of its best assignment, and challengers to cross that with."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from distbp.discrete.search import neighbourhood
from distbp.discrete.search.costs import Network
from distbp.discrete.search.moves import NOISE, anneal, fuse, grow
from distbp.discrete.search.neighbourhood import MOST_ENTRIES, MOST_STATES, MOST_VARIABLES, Workspace
from partitioners._core.segments import lengths

# The search counts its work in operations, which are smaller than a join-graph's.
WORK_PER_SECOND = 1e9
# In operations: the most of one call of a kernel, and the interpreter's share of one.
SLICE, _CALL = 2e7, 6e3
SOLVE, KICK, ANNEAL = range(3)
# A kick solves its region under these shares of its noise.
_COOLING = 1.0, 0.5, 0.0, 0.0
# In ordinary steps: the noise that breaks ties, and the rounding within which a change is none.
_TIE_BREAK, _TIE = 1e-6, 1e-10


class Move(NamedTuple):
    """Shares of ranges. `states` also sets how far annealing cools, and `trust` its heat."""

    size: float
    effort: float
    heat: float
    states: float
    trust: float


def _between(low: float, high: float, share: float) -> float:
    return float(min(low, high) * (high / min(low, high)) ** share)


class Walk:
    """Improves `states` in place. All costs are finite, and `step` is an ordinary one.

    Variable-neighbourhood search (Ouali and others, 2020) alternates with annealing. Each kind of move gets
    work by its recent gains, and half the moves vary one that gained.
    """

    def __init__(self, network: Network, states: np.ndarray, step: float, seed: tuple[int, ...]) -> None:
        self.network, self.states, self._step = network, states.copy(), step
        self._random = np.random.default_rng(seed)
        self._noise = self._random.gumbel(size=NOISE)
        self._counts = lengths(network.table_ptr[: len(states) + 1])
        self._room = Workspace.make(self._counts)
        self._all, self._marked = np.arange(len(states)), np.zeros(len(states), np.bool_)
        self._region, self._patch = np.empty((2, len(states)), np.int64)
        self._fields = np.zeros(self._counts.sum())
        self._places = np.empty(len(network.table_ptr), np.int64)
        self._gains: list[deque[Move]] = [deque(maxlen=8) for _ in range(3)]
        self._spent, self._successes, self._debts = np.full(3, SLICE / 10), np.ones(3), np.zeros(3)
        self._ceiling = 2 * network.energy(states) + step
        self._pass = self._anneal(self.states, self._all, np.empty(0))
        rises = self._fields - self._fields[network.table_ptr[: len(states)] + states].repeat(self._counts)
        rises = rises[(rises > _TIE_BREAK * step) & (rises < 0.49 * self._ceiling)]
        self._rises = np.quantile(rises, np.linspace(0.02, 0.8, 64)) if len(rises) else np.full(64, step)
        self.work = 0.0

    def cross(self, other: np.ndarray) -> None:
        """Take every patch of another assignment that is no worse. Both become the result."""
        self._fuse(self.states, other, self._all)

    def steps(self, challengers: Sequence[np.ndarray] = (), trial: float = 0.0) -> Iterator[None]:
        """Walk on, and yield after each short piece of `work`. Given `challengers` get a `trial` of work."""
        for challenger in challengers:
            until = self.work + trial
            yield from takewhile(lambda _: self.work < until, self._improve(challenger))  # noqa: B023
            self.cross(challenger)
        while True:
            yield from self._improve(self.states)
            for kind in ANNEAL, KICK:
                challenger, move = self.states.copy(), Move(*self._random.random(5) ** [0.1, 0.3, 0.5, 1, 1])
                yield from self._shake(challenger, kind, move, max(SLICE, self.work / 10))
                yield from self._improve(challenger)
                yield from self._recombine(challenger)

    def _recombine(self, other: np.ndarray) -> Iterator[None]:
        """Free the variables that differ in another assignment, and solve them from either side."""
        differs = other != self.states
        parts = math.ceil(np.count_nonzero(differs) / MOST_VARIABLES)
        for states in (other, self.states) * 2 * parts:
            around = self._grow(len(other) / parts)
            differing, trial = around[differs[around]][:MOST_VARIABLES], states.copy()
            if not len(differing):
                continue
            self._solve(trial, differing, Move(1.0, 1.0, 0.0, self._random.random(), 0.0), 0.0)
            self._fuse(states, trial, differing)
            yield
        self.cross(other)

    def _shake(self, states: np.ndarray, kind: int, move: Move, most: float) -> Iterator[None]:
        """Heat a region of any size and let it cool, whatever comes of it, in at `most` so much work."""
        hot, count = self._heat(move), len(states)
        if kind == ANNEAL:
            region = self._grow(_between(8, count, min(1.0, 1.1 * move.size))).copy()
            yield from self._cool(states, region, hot, move, most)
            return
        size = _between(8, MOST_VARIABLES, move.size)
        for temperature in np.geomspace(2 * hot, hot / 4, 4 * math.ceil(count / size) + 4):
            self._solve(states, self._grow(size), move._replace(effort=move.effort / 2), temperature)
            yield

    def _improve(self, states: np.ndarray) -> Iterator[None]:
        """Make moves until they have long gained nothing."""
        began = gained = self.work
        patience = max(100 * self._pass, min(self.work / 100, SLICE))
        while self.work - gained < max(patience, (gained - began) / 2):
            kind, before = int(self._debts.argmin()), self.work
            move, trial = self._draw(kind), states.copy()
            if kind == ANNEAL:
                region = self._grow(_between(8, 2 * MOST_VARIABLES, move.size))
                for _ in self._cool(trial, region, self._heat(move), move, SLICE / 4):
                    pass
            else:
                region = self._grow(_between(8, MOST_VARIABLES, move.size))
                for share in _COOLING if kind == KICK else [0.0]:
                    self._solve(trial, region, move, share * self._heat(move))
            if success := self._fuse(states, trial, region) < -_TIE_BREAK * self._step:
                gained = self.work
                self._gains[kind].append(move)
            self._account(kind, self.work - before, success)
            yield

    def _draw(self, kind: int) -> Move:
        shares, gains = self._random.random(6), self._gains[kind]
        if gains and shares[5] < 0.5:
            shares[:5] = np.clip(gains[int(2 * shares[5] * len(gains))] + 0.4 * (shares[:5] - 0.45), 0, 1)
        return Move(*shares[:5].tolist())

    def _account(self, kind: int, work: float, success: bool) -> None:
        fading = math.exp(-work / max(10 * SLICE, self.work / 10))
        self._spent[kind] = self._spent[kind] * fading + work
        self._successes[kind] = self._successes[kind] * fading + success
        rates = (self._successes + 0.1) / self._spent
        self._debts[kind] += work / (0.15 + rates[kind] / rates.max())

    def _heat(self, move: Move) -> float:
        return float(self._rises[round(move.heat * (len(self._rises) - 1))]) / _between(2, 6, move.trust)

    def _seed(self) -> int:
        return int(self._random.random() * 2**52)

    def _grow(self, size: float) -> np.ndarray:
        count = min(round(size), len(self._all))
        if count == len(self._all):
            return self._all
        self.work += _CALL + grow(self.network, self._seed(), count, self._region, self._marked)
        return self._region[:count]

    def _cool(
        self, states: np.ndarray, region: np.ndarray, hot: float, move: Move, most: float
    ) -> Iterator[None]:
        sweep = self._pass / 5 * len(region) / len(states)
        sweeps = int(_between(10, max(10, most / sweep), move.effort))
        last = hot / _between(1.5, 6, move.states)
        quench = np.geomspace(last, min(last, self._rises[0]) / 20, sweeps // 10 + 3)
        temperatures = np.append(np.linspace(hot, last, sweeps), quench)
        at, count = 0, max(1, int(SLICE / 4 / sweep))
        while at < len(temperatures):
            self.work += 2 * _CALL + self._anneal(states, region, temperatures[at : at + count])
            at += count
            yield

    def _anneal(self, states: np.ndarray, region: np.ndarray, temperatures: np.ndarray) -> int:
        room = self._fields, self._places
        return anneal(self.network, states, region, temperatures, self._noise, self._seed(), *room)

    def _solve(self, states: np.ndarray, region: np.ndarray, move: Move, temperature: float) -> None:
        network, room, seed = self.network, self._room, self._seed()
        most = round(_between(2, min(MOST_STATES, self._counts.max()), move.states))
        entries = int(_between(32, min(MOST_ENTRIES, SLICE / 10 / len(region)), move.effort))
        noise = max(temperature, _TIE_BREAK * self._step), self._noise, seed
        work = neighbourhood.choose_states(
            network, room, states, region, most, self._ceiling / 2, move.trust**2, *noise
        )
        free, ordering = neighbourhood.order_variables(network, room, region, entries, seed)
        self.work += (
            4 * _CALL + work + ordering + neighbourhood.eliminate(network, room, states, region, free)
        )

    def _fuse(self, states: np.ndarray, trial: np.ndarray, region: np.ndarray) -> float:
        change, work = fuse(self.network, states, trial, region, _TIE * self._step, self._patch, self._marked)
        self.work += 3 * _CALL + work + len(states) / 4
        return change
