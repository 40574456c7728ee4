"""A randomised search for a cheap elimination order, which stops once more search would not pay."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from partitioners._core.breadth_first import LevelOrder
from partitioners._core.segments import unsigned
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
        self, indptr: np.ndarray, indices: np.ndarray, states: np.ndarray, widest: int = 60, seed: int = 0
    ) -> None:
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
        that last won.
        """
        judge = score or (lambda found: (-found.followed, found.entries))
        record = None
        while self.steps * (1 + 1 / self.trials) <= worth(best):
            randomised = self.trials >= len(HEURISTICS)
            if not randomised:
                heuristic = _OPENING[self.trials - 1]
            else:
                heuristic = self._winner if self.trials % 2 else _ROUND[self.trials // 2 % len(_ROUND)]
            record = judge(best) if record is None else record
            to_beat = best.entries if best.complete and not score else np.inf
            found = self.attempt(heuristic, randomised, to_beat)
            if (mark := judge(found)) < record:
                best, record, self._winner = found, mark, heuristic
        return best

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
