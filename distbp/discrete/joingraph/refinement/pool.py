"""Pools independent runs of the sampler, and weighs them against the answer of IJGP."""

import math
from typing import NamedTuple

import numpy as np

_GROUPS = 16
# The samples correct other marginals only if they differ by this many times their own variance.
_SIGNIFICANT = 4.0


class Blend(NamedTuple):
    """Marginals in which the samples have a `share`, log Z, and whether that is the samples' own.

    `spread` is how far the samples' own marginals lie from those of half of them.
    """

    probabilities: np.ndarray
    share: float
    log_z: float
    sampled: bool
    spread: float


class Pool:
    """Adds runs to a few groups in turn, whose differences show the error of them all."""

    def __init__(self) -> None:
        self.runs = 0
        self._particles = np.zeros(_GROUPS)
        self._log_mass = np.full(_GROUPS, -np.inf)
        self._marginals: dict[int, np.ndarray] = {}

    @property
    def particles(self) -> int:
        return int(self._particles.sum())

    def add(self, particles: int, log_z: float, probabilities: np.ndarray) -> None:
        group, mass = self.runs % _GROUPS, log_z + math.log(particles)
        self.runs += 1
        self._particles[group] += particles
        if mass > -math.inf:
            self._log_mass[group] = np.logaddexp(self._log_mass[group], mass)
            share = math.exp(mass - self._log_mass[group])
            self._marginals[group] = share * probabilities + (1 - share) * self._marginals.get(group, 0.0)

    @property
    def log_zs(self) -> np.ndarray:
        """The estimate of each group in which some particle lived."""
        groups = [*self._marginals]
        return self._log_mass[groups] - np.log(self._particles[groups])

    def blend(self, probabilities: np.ndarray, log_z: float, credible: bool = True) -> Blend:
        """Return these marginals and log Z, corrected as far as the samples tell better.

        The marginals are shrunk as James and Stein's are. The samples' log Z stands if they have a share in
        the marginals, or if the other is beyond their error or not `credible`.
        """
        count = len(self._marginals)
        if count < 3:
            return Blend(probabilities, 0.0, log_z, False, math.inf)
        marginals, masses = np.array([*self._marginals.values()]), self._log_mass[[*self._marginals]]
        total, logs = np.logaddexp.reduce(masses), self.log_zs
        weights, estimate = np.exp(masses - total), float(total - math.log(self.particles))
        mean = weights @ marginals
        noise = marginals.var(axis=0, ddof=1).sum() * (weights @ weights)
        distance = ((mean - probabilities) ** 2).sum()
        # The other marginals keep a part, so that no possible state gets 0.
        share = min(1 - noise / distance, 1 - 1 / self.particles) if distance > _SIGNIFICANT * noise else 0.0
        # Uneven estimates miss the rare large ones, which a log-normal law would make up for.
        # Its variance is that of the higher half, since a run that nearly died says nothing about those.
        error, middle = logs.std(ddof=1) / math.sqrt(count), np.median(logs)
        shortfall = middle + ((logs - middle).clip(0) ** 2).mean() - estimate
        agrees = -3 * error <= log_z - estimate <= 3 * error + 2 * max(shortfall, 0.0)
        halves = (
            np.exp(masses[k::2] - np.logaddexp.reduce(masses[k::2])) @ marginals[k::2] for k in range(2)
        )
        spread = max(np.abs(mean - half).max() for half in halves)
        blended = probabilities + share * (mean - probabilities)
        blended[probabilities > 0] = blended[probabilities > 0].clip(np.finfo(float).tiny)
        sampled = bool(share or not (credible and agrees))
        return Blend(blended, float(share), estimate if sampled else log_z, sampled, float(spread))
