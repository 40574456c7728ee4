"""A randomised search for a cheap elimination order, which stops once more search would not pay."""

from collections.abc import Callable

import numpy as np

from partitioners.minfill import Elimination, Rule, eliminate, levels

HEURISTICS = ("min-fill", "weighted-min-fill", "min-size", "sweep")

# The interpreter's share of one trial, in steps.
_TRIAL_STEPS = 15_000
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
        self._widest = widest
        self._seed = seed
        self._random: np.random.Generator | None = None
        self._trials = 0
        self._winner = HEURISTICS[0]
        self.steps = 0
        self.best: Elimination | None = None

    def follow(self, order: np.ndarray) -> Elimination:
        """Return the cost of a given order."""
        n = len(order)
        position = np.empty(n)
        position[order] = np.arange(n)
        found = self._run(Rule(np.ones(n, np.int64), np.zeros(n), position, 0.0, -1.0))
        return found._replace(order=order)

    def attempt(self, heuristic: str, randomised: bool = False) -> Elimination:
        """Run one of `HEURISTICS` once, and return the best order so far."""
        before = self.best
        self._run(self._rule(heuristic, randomised))
        if self.best is not before:
            self._winner = heuristic
        assert self.best is not None
        return self.best

    def improve(
        self, steps_per_entry: float, most_steps: float, hurry: Callable[[], bool] = bool
    ) -> Elimination:
        """Try orders until the steps reach a multiple of the best one's entries or `most_steps`, or `hurry()`."""
        best = self.best or self.attempt(HEURISTICS[0])
        while best.width > 1 or not best.complete:
            worth = min(steps_per_entry * best.entries, most_steps) if best.complete else most_steps
            if self.steps * (1 + 1 / self._trials) > worth or hurry():
                break
            if self._trials < len(HEURISTICS):
                best = self.attempt(HEURISTICS[-self._trials])
            else:
                fresh = HEURISTICS[self._trials // 2 % len(HEURISTICS)]
                best = self.attempt(self._winner if self._trials % 2 else fresh, randomised=True)
        return best

    def _run(self, rule: Rule) -> Elimination:
        best = self.best
        to_beat = best.entries if best and best.complete else np.inf
        found, steps = eliminate(*self._graph, self._bits, rule, self._widest, to_beat)
        self.steps += steps + _TRIAL_STEPS
        self._trials += 1
        if best is None or (-found.followed, found.entries) < (-best.followed, best.entries):
            self.best = found
        return found

    def _rule(self, heuristic: str, randomised: bool) -> Rule:
        n = len(self._bits)
        weight = self._states if heuristic == "weighted-min-fill" else np.ones(n, np.int64)
        by_size = 8.0 if heuristic == "min-size" else 0.01
        noise, bias, free_bits, start = np.ones(n), np.zeros(n), 0.0, 0
        if randomised:
            random = self._random = self._random or np.random.default_rng(self._seed)
            noise += random.random(n) * random.choice((0.05, 0.3, 0.6))
            by_size *= 30 ** random.random() if by_size < 1 else 1
            free_bits, start = random.uniform(2, 9) * self._bits.mean(), int(random.integers(n))
        if heuristic == "sweep":
            # Min-fill eats a grid from all sides, and the fronts meet in clusters wider than one front.
            bias = (levels(*self._graph, start) + 1) * _STRICT
        return Rule(weight, noise, bias, by_size, free_bits)
