"""IJGP under conditioning, for models on which it has several fixed points, each of them one mode."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from distbp.discrete.joingraph.budget import WorkBudget
from distbp.discrete.joingraph.driver import ClusterBeliefs, PlacedStep
from distbp.discrete.joingraph.refinement.modes import conditioned
from distbp.discrete.model.simplify import Impossible
from distbp.results import Reason
from distbp.runtime.deadline import LimitReached
from partitioners._core.segments import owners, pointers

# Another fixed point counts if a probability differs by this much, and its log Z is at most so much lower.
_DISTINCT, _NEGLIGIBLE = 0.5, 7.0
_MOST_CASES = 32


class _Case(NamedTuple):
    """Some variables and their states, and the fixed points found given them, the higher log Z first."""

    conditions: tuple[tuple[int, int], ...]
    best: ClusterBeliefs
    other: ClusterBeliefs


class Conditioning:
    """Mixes IJGP's answers for the cases of a growing cutset by their estimates of Z.

    The case with the largest part of Z is split next, on the variable where its two fixed points differ most.
    A run of the `placed` step is expected to take `work`.
    """

    def __init__(self, placed: PlacedStep, budget: WorkBudget, work: float) -> None:
        self._placed, self._budget, self._work = placed, budget, work
        self._states = placed.reduced.factors.cardinalities
        self._owner = owners(pointers(self._states))

    def mixtures(self, first: ClusterBeliefs) -> Iterator[ClusterBeliefs]:
        """Yield ever better beliefs than the `first`, or none if that is the only fixed point that counts."""
        cases, last = self._solve((), [first], known=[first]), first
        if cases[0].best.log_z > first.log_z + _NEGLIGIBLE:
            yield (last := self._mixed(cases, last))
        while len(cases) < _MOST_CASES and (rivalled := [case for case in cases if self._has_rival(case)]):
            case = max(rivalled, key=lambda case: case.best.log_z)
            variable = int(self._owner[self._gaps(case).argmax()])
            if 2 * self._states[variable] * self._work > self._budget.left or self._budget.run.stopping:
                return
            cases = [each for each in cases if each is not case]
            for state in range(self._states[variable]):
                cases += self._solve((*case.conditions, (variable, state)), [case.best, case.other], known=[])
            yield (last := self._mixed(cases, last))

    def _gaps(self, case: _Case) -> np.ndarray:
        return np.abs(case.best.probabilities - case.other.probabilities)[: len(self._owner)]

    def _has_rival(self, case: _Case) -> bool:
        return case.other.log_z > case.best.log_z - _NEGLIGIBLE and self._gaps(case).max() > _DISTINCT

    def _solve(
        self,
        conditions: tuple[tuple[int, int], ...],
        shunned: list[ClusterBeliefs],
        known: list[ClusterBeliefs],
    ) -> list[_Case]:
        """Start against each of the `shunned` beliefs. Returns the case, or nothing if it is impossible."""
        reduced, found = self._placed.reduced, [*known]
        for variable, state in conditions:
            reduced = replace(reduced, factors=conditioned(reduced.factors, variable, state))
        for beliefs in shunned:
            try:
                reached = self._placed.sum_product(reduced, beliefs.probabilities)
            except Impossible:
                if not conditions:
                    raise
                return []
            if reached is None or reached.reason in (Reason.TIME_LIMIT, Reason.INTERRUPTED):
                raise LimitReached("a case was cut short")
            found.append(reached._replace(reduced=self._placed.reduced))
        return [_Case(conditions, *sorted(found, key=lambda beliefs: -beliefs.log_z))]

    def _mixed(self, cases: list[_Case], last: ClusterBeliefs) -> ClusterBeliefs:
        if not cases:
            raise Impossible
        logs = np.array([case.best.log_z for case in cases])
        marginals = np.array([case.best.probabilities for case in cases])
        log_z = float(np.logaddexp.reduce(logs))
        mixed = (np.exp(logs - log_z) @ marginals).clip(np.finfo(float).tiny) * marginals.any(axis=0)
        least_settled = max((case.best for case in cases), key=lambda beliefs: beliefs.residual)
        return least_settled._replace(probabilities=mixed, log_z=log_z, method="conditioned ijgp").after(last)
