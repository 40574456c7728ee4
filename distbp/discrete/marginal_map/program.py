"""Local search for a marginal MAP (Park and Darwiche, 2004), on blocks that trade their best states.

A move frees some of the query: to solve it exactly if that is cheap, and else to fix its most certain
variables in turns. A walk over all the variables proposes new states to start from.
"""

import copy
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from distbp.discrete.gap import Yardstick
from distbp.discrete.marginal_map.problem import MarginalProblem, Scored
from distbp.discrete.model.factors import primal_graph
from distbp.discrete.model.simplify import Impossible
from distbp.discrete.search.costs import Costs, Network
from distbp.discrete.search.driver import first_states
from distbp.discrete.search.program import partners
from distbp.discrete.search.walk import WORK_PER_SECOND, Walk
from distbp.results import Reason
from distbp.runtime.block import Block, SavedArrays, Step
from distbp.runtime.coordinator import Criteria, Measurement, Status
from distbp.runtime.schedules import iterate
from partitioners._core.breadth_first import ball
from partitioners._core.segments import pointers, unsigned

# In seconds of operations: a sum, an exact neighbourhood, and the walk to the next proposal.
SUM_SECONDS, _NEIGHBOURHOOD, _STRETCH = 0.1, 0.01, 0.04
_TIE = 1e-9


class QuerySettings(NamedTuple):
    """Blocks start from `best`, and their walks from `states` of `costs`.

    Each may spend so many `seconds` of operations. An estimate leaves a `reserve` of them on the clock.
    """

    problem: MarginalProblem
    costs: Costs
    states: np.ndarray
    best: Scored
    bound: float
    yardstick: Yardstick
    criteria: Criteria
    seconds: float
    reserve: float

    def measurement(self, best: Scored, reason: Reason | None = None) -> Measurement:
        gap = self.yardstick.gap(best.energy, self.bound)
        proved = not best.estimated and gap <= self.criteria.target
        details = {"energy": max(best.energy, self.bound), "lower_bound": self.bound}
        return Measurement(gap, False, reason=Reason.OPTIMAL if proved else reason, details=details)


def better(problem: MarginalProblem, best: Scored, states: np.ndarray, remaining: float) -> Scored:
    """Return the states with their energy if they are possible and no worse, and otherwise the `best`."""
    with suppress(Impossible):
        found = (
            best if np.array_equal(states, best.states) else problem.sum(states, SUM_SECONDS, remaining)[0]
        )
        if found is best or found.energy > best.energy + _TIE:
            return best
        # An estimate cannot tell that states are impossible.
        if not found.estimated or problem.model.values.all():
            return found
        if first_states(Costs.of_logs(problem.given(states)), None, problem.side_run(remaining)) is not None:
            return found
    return best


def query_block(block: Block, settings: QuerySettings) -> Step[tuple[Scored, Reason | None, int]]:
    """The block program. It returns what all blocks found, and the reason and iteration of the end."""
    status = yield from iterate(block, QueryBlock(block, settings), settings.criteria)
    return status.total[0], status.reason, status.iteration


class QueryBlock:
    """An iteration is one sum or one exact neighbourhood."""

    def __init__(self, block: Block, settings: QuerySettings) -> None:
        self._control = block.control
        self._settings = settings
        self._problem = copy.copy(settings.problem)
        self._seed = self._problem.options.seed, block.index
        self._random = np.random.default_rng(self._seed)
        self._best = settings.best
        self._size = 4.0
        factors = settings.costs.factors
        self._graph = [
            *map(unsigned, primal_graph(factors.variable_count, factors.scope_ptr, factors.scopes))
        ]
        self._variables = settings.costs.recoding.kept
        self._query = self._variables[self._problem.asked[self._variables]]
        self._steps = self._moves(decimates=block.index == 0)
        self.neighbours = partners(block)

    def sweep(self) -> bool:
        self._control.attempt(None, next, self._steps, None)
        return True

    def outgoing(self, neighbour: int) -> Scored:
        return self._best

    def absorb(self, neighbour: int, payload: Scored) -> None:
        self._best = payload if payload.energy < self._best.energy else self._best

    def measure(self, block: Block) -> Step[tuple[Scored, float]]:
        yield from ()
        return self._best, self._problem.spent

    def combine(self, first: tuple[Scored, float], second: tuple[Scored, float]) -> tuple[Scored, float]:
        return min(first[0], second[0], key=lambda each: each.energy), max(first[1], second[1])

    def judge(self, total: tuple[Scored, float]) -> Measurement:
        (best, spent), settings = total, self._settings
        late = best.estimated and self._remaining < settings.reserve
        tired = spent > settings.seconds and settings.criteria.maxiter is None
        return settings.measurement(best, Reason.BUDGET if late or tired else None)

    def review(self, status: Status) -> None:
        self.absorb(0, status.total[0])

    def snapshot(self) -> SavedArrays:
        return {"labels": (slice(None), self._best.states)}

    @property
    def _remaining(self) -> float:
        return self._control.deadline.remaining

    def _moves(self, decimates: bool) -> Iterator[None]:
        if decimates:
            yield from self._decimate(self._best.states, self._query, 12)
        for states in self._proposals():
            if not len(self._query):
                yield
            elif self._best.estimated:
                self._best = better(self._problem, self._best, states, self._remaining)
                yield
                for freed in self._random.permutation(self._query)[::4], self._near(16), self._near(5):
                    yield from self._decimate(self._best.states, freed, 3)
            else:
                for turn in range(4):
                    states = self._solve_near(states if turn < 3 else self._best.states)
                    yield

    def _proposals(self) -> Iterator[np.ndarray]:
        """Yield the query's part of ever more probable assignments of all the variables."""
        costs, states, step = self._settings.costs, self._settings.states, self._settings.yardstick.step
        network = Network.of(costs.factors)
        network = network._replace(tables=np.minimum(network.tables, 2 * network.energy(states) + step))
        walk = Walk(network, states, step, self._seed)
        steps = walk.steps()
        while True:
            until = walk.work + min(_STRETCH, self._settings.seconds / 20) * WORK_PER_SECOND
            self._problem.spent += (until - walk.work) / WORK_PER_SECOND
            while walk.work < until:
                next(steps)
            yield self._problem.projected(costs.recoding.assignment(walk.states))

    def _near(self, count: float) -> np.ndarray:
        """Return the variables of the query that are nearest to a random one."""
        asked = self._problem.asked[self._variables]
        found = ball(self._graph[0], self._graph[1], self._random.choice(np.flatnonzero(asked)), len(asked))
        return self._variables[found[asked[found]][: math.ceil(count)]]

    def _solve_near(self, states: np.ndarray) -> np.ndarray:
        """Return the best states of some variables given the rest, and adapt their number."""
        problem, given = self._problem, states.copy()
        given[self._near(self._size)] = -1
        found = problem.exactly(problem.ordered(problem.given(given)), _NEIGHBOURHOOD)
        self._size = min(max(1.0, self._size * (1.05 if found else 0.8)), len(self._query))
        if found is None:
            if self._size == 1:
                self._best = better(problem, self._best, states, self._remaining)
                for _ in self._decimate(self._best.states, self._random.permutation(self._query)[::4], 2):
                    pass
            return states
        self._best = found if found.energy <= self._best.energy + _TIE else self._best
        return found.states

    def _decimate(self, states: np.ndarray, freed: np.ndarray, turns: int) -> Iterator[None]:
        """Free some variables, and give the most certain their likeliest states, more in each turn."""
        problem, states = self._problem, states.copy()
        ptr = pointers(problem.model.cardinalities)
        states[freed] = -1
        total, turns = len(freed), min(turns, len(freed))
        for turn in range(1, turns + 1):
            try:
                marginals = problem.sum(states, SUM_SECONDS / 2, self._remaining)[1]
            except Impossible:
                return
            freed = freed[np.argsort(np.maximum.reduceat(marginals, ptr[:-1])[freed], kind="stable")]
            freed, fixed = np.split(freed, [int(total * (1 - (turn / turns) ** 1.5))])
            states[fixed] = [marginals[ptr[v] : ptr[v + 1]].argmax() for v in fixed]
            yield
        self._best = better(problem, self._best, states, self._remaining)
        yield
