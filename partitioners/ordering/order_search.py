"""A randomised search for a cheap elimination order, which stops once more search would not pay."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from partitioners._core.breadth_first import LevelOrder
from partitioners._core.segments import unsigned
from partitioners.ordering.annealing import Annealer
from partitioners.ordering.minfill import EliminationOrder, Rule, eliminate

HEURISTICS = ("min-fill", "weighted-min-fill", "min-size", "sweep", "index")
# After min-fill, each of the others runs once as it is; then randomised runs go round.
_OPENING = ("sweep", "weighted-min-fill", "min-size", "index")
_ROUND = ("min-fill", "weighted-min-fill", "sweep", "min-size")
_NOISES = (0.05, 0.3, 0.6)

# The interpreter's share of one trial, in steps.
_TRIAL_STEPS = 12_000
# Larger than any fill, and small enough to leave fill its digits in a float64 score.
_STRICT = 2.0**30
# Annealing begins with this many sweeps, and doubles them until so many runs in a row gain little.
_FIRST_SWEEPS, _ANNEALING_MISSES = 300, 2
# An order gains little if it keeps this share of the entries.
_LITTLE = 0.93
# Without a gain, trials go on for as long again as they took to the last, and this share of the worth.
_PATIENCE = 0.08
# A shorter search is not worth ending early, nor worth annealing.
_SHORT_STEPS = 3e6


class OrderSearch:
    """Finds elimination orders of a graph whose nodes have `states` states each.

    Work is counted in steps of a few nanoseconds, never by the clock, so a seed gives one result.

    Parameters
    ----------
    indptr, indices : ndarray
        A symmetric adjacency without a diagonal.
    states : ndarray
        Each node's number of states.
    widest : int
        Fill is followed up to this width only, which keeps large graphs near-linear.
    seed : int
    tables : pair of ndarray, optional
        The pointers and nodes of the cliques that make up the graph. With them, orders are also annealed.

    Attributes
    ----------
    out_of_time : callable
        Set it to end a long trial, whose order is then incomplete, once it returns True.

    Examples
    --------
    >>> ring = np.array([1, 3, 0, 2, 1, 3, 0, 2])
    >>> search = OrderSearch(np.arange(0, 9, 2), ring, np.full(4, 2))
    >>> search.attempt("min-fill").width
    2
    """

    def __init__(
        self,
        indptr: np.ndarray,
        indices: np.ndarray,
        states: np.ndarray,
        widest: int = 60,
        seed: int = 0,
        tables: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> None:
        self._tables = tables
        self._sweeps = _FIRST_SWEEPS
        self._misses = 0
        self._outclassed = False  # whether annealing has left the heuristics far behind
        self._annealed = 0  # steps
        self._graph = np.asarray(indptr, np.int64), np.asarray(indices, np.int64)
        self._states = np.minimum(states, 1024).astype(np.int64)
        self._bits = np.log2(states)
        self._mean_bits = self._bits.sum() / max(len(states), 1)
        self._widest = widest
        self._seed = seed
        self._random: np.random.Generator | None = None
        self._winner = HEURISTICS[0]
        self.out_of_time: Callable[[], bool] = lambda: False
        self.trials = 0
        self.steps = 0

    def follow(self, order: np.ndarray) -> EliminationOrder:
        """Return the cost of a given order."""
        n = len(order)
        position = np.empty(n)
        position[order] = np.arange(n)
        found = self._run(Rule(np.ones(n, np.int64), np.zeros(n), position, 0.0, -1.0), np.inf)
        return found._replace(order=order)

    def attempt(self, heuristic: str, randomised: bool = False, to_beat: float = np.inf) -> EliminationOrder:
        """Run one of `HEURISTICS` once, giving up when its entries pass `to_beat`."""
        return self._run(self._rule(heuristic, randomised), to_beat)

    def improve(
        self,
        best: EliminationOrder,
        worth: Callable[[EliminationOrder], float],
        score: Callable[[EliminationOrder], Any] | None = None,
    ) -> EliminationOrder:
        """Try for a better order than `best`, while all steps so far stay within ``worth(best)``.

        Better means fewer entries, or a lower `score`. Every other randomised trial goes to the heuristic
        that last won. A long search for fewer entries also anneals, and ends early once it gains no more.
        """
        judge = score or (lambda found: (-found.followed, found.entries))
        record, gained = None, self.steps - self._annealed
        while self.steps * (1 + 1 / self.trials) <= (allowed := worth(best)):
            opened = best.complete and self.trials >= len(HEURISTICS)
            patience = 2 * gained + max(_PATIENCE * allowed, _SHORT_STEPS)
            settled = self._outclassed and self._misses == _ANNEALING_MISSES
            if opened and not score and (settled or self.steps - self._annealed > patience):
                break
            record = judge(best) if record is None else record
            found = None if score else self._anneal(best, allowed)
            heuristic = self._winner
            if found is None:
                heuristic, randomised = self._next_heuristic()
                found = self.attempt(
                    heuristic, randomised, best.entries if best.complete and not score else np.inf
                )
            if (mark := judge(found)) < record:
                gained = self.steps - self._annealed if _gains(found, best) else gained
                best, record, self._winner = found, mark, heuristic
        return best

    def _next_heuristic(self) -> tuple[str, bool]:
        """Return the heuristic whose turn it is, and whether it is randomised."""
        if self.trials < len(HEURISTICS):
            return _OPENING[self.trials - 1], False
        return self._winner if self.trials % 2 else _ROUND[self.trials // 2 % len(_ROUND)], True

    def _anneal(self, best: EliminationOrder, allowed: float) -> EliminationOrder | None:
        """Anneal an order, if that is due and fits in the steps `allowed` in all."""
        if self._tables is None or self._misses == _ANNEALING_MISSES or allowed < _SHORT_STEPS:
            return None
        if self.trials < len(HEURISTICS) and self.steps < allowed / 4:
            return None
        sweeps = min(self._sweeps, self._annealer.sweeps(allowed - self.steps))
        if sweeps < self._sweeps / 2:
            return None
        order = self._annealer.run(best.order, sweeps, self._seed + sweeps, out_of_time=self.out_of_time)
        found = self.follow(order)
        # The heuristics keep their turns.
        self.trials -= 1
        self.steps += self._annealer.steps(sweeps)
        self._annealed += self._annealer.steps(sweeps)
        self._sweeps *= 2
        self._outclassed |= best.complete and found.complete and found.entries < best.entries / 10
        # A run that gains nothing even on a heuristic's order counts twice.
        self._misses = 0 if _gains(found, best) else self._misses + 1 + (self._sweeps == 2 * _FIRST_SWEEPS)
        return found

    @cached_property
    def _annealer(self) -> Annealer:
        assert self._tables is not None
        return Annealer(*self._tables, self._bits)

    @cached_property
    def _by_levels(self) -> LevelOrder:
        return LevelOrder(*map(unsigned, self._graph))

    def _run(self, rule: Rule, to_beat: float) -> EliminationOrder:
        found, steps = eliminate(*self._graph, self._bits, rule, self._widest, to_beat, self.out_of_time)
        self.steps += steps + _TRIAL_STEPS
        self.trials += 1
        return found

    def _rule(self, heuristic: str, randomised: bool) -> Rule:
        n = len(self._bits)
        weight = self._states if heuristic == "weighted-min-fill" else np.ones(n, np.int64)
        by_size = 8.0 if heuristic == "min-size" else 0.01
        bias: np.ndarray = np.zeros(n)
        noise, free_bits, start = np.ones(n), 0.0, 0
        if randomised:
            random = self._random = self._random or np.random.default_rng(self._seed)
            noise += random.random(n) * _NOISES[random.integers(len(_NOISES))]
            by_size *= 30 ** random.random() if by_size < 1 else 1
            free_bits = random.uniform(2, 9) * self._mean_bits
            start = int(random.integers(n))
        if heuristic == "sweep":
            # Min-fill eats a grid from all sides, and the fronts meet in clusters wider than one front.
            nodes = np.arange(n, dtype=np.int32)
            self._by_levels.of(np.concatenate([nodes[start:], nodes[:start]]), bias)
            bias = (bias + 1) * _STRICT
        elif heuristic == "index":
            # Images and unrolled networks are numbered row by row or step by step, which is a sweep already.
            bias = np.arange(1, n + 1) * _STRICT
        return Rule(weight, noise, bias, by_size, free_bits)


def _gains(found: EliminationOrder, best: EliminationOrder) -> bool:
    return found.complete and (not best.complete or found.entries < _LITTLE * best.entries)
