"""Condition a field on a few rows afterwards (Rue and Held, 2005, section 2.3.3).

With U the rows and B the field's precision, V = B^-1 U' and S = U V + the noise's covariance. The mean moves
by V S^-1 (the misfit), and the covariance falls by V S^-1 V'. No sum holds both B and the rows' weights, so
those may be infinite, and the rows as dense as they like.

B has ties where the field's own precision is singular. Taking them away again adds a term of low rank to the
covariance, as the unknown trend does in universal kriging.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import scipy.sparse as sp
from scipy.linalg import LinAlgError, cholesky, solve_triangular

from distbp.errors import InputError
from distbp.gaussian.errors import IndefiniteError, SingularError
from distbp.gaussian.matrix.rows import Vector
from distbp.gaussian.variances.inverse import LEAST_ROUNDINGS
from distbp.gaussian.variances.observations import Observations
from distbp.gaussian.variances.options import Kriged, Variances
from distbp.gaussian.variances.ties import Ties
from partitioners._core.interruption import poll

# A sum below the first share of its terms has lost half its digits. One below the second may have, if the
# matrix is ill-conditioned.
_CANCELLED, _REDUCED = 1e-7, 1e-3
# No noise variance counts as less than this share of the field's, so that redundant rows can be factored.
_LEAST_NOISE = 1e-13
# An estimate is told of each direction that loses at least this share of its variance.
_WORTH_KNOWING = 0.01
_NUMBERS_AT_ONCE, _MOST_COLUMNS = 2**24, 256


class Kriging:
    """The effect of `observations` on a field, given what applies the inverse of its matrix with `ties`.

    `log_det` is what they add to that of the matrix, less the logarithms of their weights. `roundings` says
    how far the result is from improper. With `flat` it may be so, in `flat` directions that `log_det` omits.
    """

    def __init__(
        self, observations: Observations, ties: Ties, solve: Callable[[Vector], Vector], flat: bool = False
    ) -> None:
        self._observations, self._ties, self._solve = observations, ties, solve
        rows, count = observations.rows, len(observations.values)
        gains = solve(rows.T.toarray(order="C")) if count else np.empty((rows.shape[1], 0))
        spread = rows @ gains
        least = _LEAST_NOISE * spread.diagonal() * np.isfinite(observations.weights)
        self._noise = np.maximum(1 / observations.weights, least)
        try:
            self._root = cholesky((spread + spread.T) / 2 + np.diag(self._noise), lower=True)
        except LinAlgError:
            raise _redundant() from None
        self.redundant = bool((self._root.diagonal() ** 2 < 1e4 * least).any())
        self._multipliers = np.zeros(count)
        # The covariance is B^-1 - lost' lost + freed' freed.
        self._lost = self._whiten(gains.T)
        self._untie(flat)

    def _untie(self, flat: bool) -> None:
        basis, energy, log_det = self._ties.levels(self._solve)
        seen = self._whiten(self._observations.rows @ basis)
        energies, mixtures = np.linalg.eigh(energy + seen.T @ seen)
        basis, seen = basis @ mixtures, seen @ mixtures
        freed = basis - self._lost.T @ seen
        roundings = self._ties.roundings(freed, energies)
        free = roundings < LEAST_ROUNDINGS
        if (roundings < -100).any():
            raise IndefiniteError("it has a direction of negative energy")
        if free.any() and not flat:
            node = np.argmax(np.abs(freed[:, free][:, 0]))
            raise SingularError(
                f"node {node} can move within the constraints at no energy that float64 shows"
            )
        if free.any():
            log_det += 2 * np.log(np.abs(np.linalg.qr(freed[:, free]).R.diagonal())).sum()
        self.flat = int(free.sum())
        self.roundings = float(roundings[~free].min(initial=math.inf))
        self.log_det = float(
            log_det + np.log(energies[~free]).sum() + 2 * np.log(self._root.diagonal()).sum()
        )
        scale = 1 / np.sqrt(np.where(free, np.inf, energies))
        self._basis, self._seen, self._freed = basis * scale, seen * scale, (freed * scale).T

    def force(self) -> Vector:
        """Return the observations' term of the residual, as `correct` has left it."""
        return self._observations.rows.T @ self._multipliers

    def energy(self) -> float:
        """Return their weighted squared misfit, likewise."""
        return float(self._noise @ self._multipliers**2)

    def correct(self, x: Vector, r: Vector) -> Vector:
        """Return the mean, given an `x` that has just moved by B^-1 `r` for the residual `r`."""
        white = self._whiten(self._observations.misfit(x) - self._noise * self._multipliers)
        free = self._seen.T @ white + self._basis.T @ r
        self._multipliers += self._whiten(white - self._seen @ free, transposed=True)
        return x + white @ self._lost + free @ self._freed

    def check_consistent(self, x: Vector) -> None:
        """Refuse redundant observations that the mean `x` does not fit, as float64 cannot weigh them."""
        misfit = np.abs(self._observations.misfit(x))
        if self.redundant and (misfit > 10 * np.sqrt(self._noise))[self._noise > 0].any():
            raise _redundant()

    def change_in(self, rows: sp.csr_array) -> Vector:
        """Return what the variance of each row's product with the field gains."""
        change = np.zeros(rows.shape[0])
        for sign, vectors in ((-1, self._lost), (1, self._freed)):
            for vector in vectors:
                change += sign * (rows @ vector) ** 2
        return change

    def cancelled(self, values: Vector, terms: Vector) -> np.ndarray:
        """Say which variances to find again by `variances_of`, given the sizes of the terms that they sum."""
        shares = np.divide(values, terms, out=np.ones(len(values)), where=terms > 0)
        chosen, reduced = shares < _CANCELLED, np.flatnonzero(shares < _REDUCED)
        # These take no more solves than the kriging did.
        chosen[reduced[np.argsort(shares[reduced])[: len(self._noise)]]] = True
        return chosen

    def variances_of(self, rows: sp.csr_array) -> Vector:
        """Return the variance of each row's product with the field, by a solve each that subtracts nothing.

        That is the variance of what the best combination of the observations leaves, plus their noise's.
        """
        observed, weights, _ = self._observations
        values, width = np.empty(rows.shape[0]), np.clip(_NUMBERS_AT_ONCE // rows.shape[1], 8, _MOST_COLUMNS)
        for first in range(0, len(values), width):
            poll()
            left = rows[first : first + width].T.toarray(order="C")
            shares = np.zeros((len(weights), left.shape[1]))
            # The second round makes up for rounding, and for the least noise that the factor assumes.
            for _ in range(2 if len(weights) else 0):
                step = self._whiten(
                    self._lost @ left - self._whiten(shares / weights[:, None]), transposed=True
                )
                shares += step
                left -= observed.T @ step
            freed = self._basis.T @ left
            own = np.einsum("ij,ij->j", left, self._solve(left))
            values[first : first + width] = own + (1 / weights) @ shares**2 + (freed**2).sum(axis=0)
        return np.maximum(values, 0.0)

    def _change(self) -> Vector:
        lost, freed = (np.einsum("ij,ij->j", vectors, vectors) for vectors in (self._lost, self._freed))
        return freed - lost

    def forecast(self) -> Kriged:
        """Return what an estimate should know beforehand."""
        energies, mixtures = np.linalg.eigh(self._lost @ (self._ties.source.matrix.to_scipy() @ self._lost.T))
        large = energies > _WORTH_KNOWING
        return Kriged(self._lost.T @ (mixtures[:, large] / np.sqrt(energies[large])), self._change())

    def condition(self, spread: Variances, seed: int) -> Variances:
        """Return the variances, covariances and draws, from those under the matrix with ties."""
        rows, weights, _ = self._observations
        values = spread.values + self._change()
        if not spread.exact:
            # An estimate may fall below the variance given all other nodes, which is a bound.
            values = np.maximum(values, 1 / (self._ties.source.matrix.diagonal + rows.power(2).T @ weights))
        elif (cancelled := self.cancelled(values, spread.values)).any():
            values[cancelled] = self.variances_of(sp.eye_array(len(values), format="csr")[cancelled])
        if spread.covariances is not None:
            entries = spread.covariances.tocoo()
            for sign, vectors in ((-1, self._lost), (1, self._freed)):
                for vector in vectors:
                    entries.data += sign * vector[entries.row] * vector[entries.col]
            entries.data[entries.row == entries.col] = values
            spread = replace(spread, covariances=entries.tocsr())
        if spread.samples is not None:
            spread = replace(spread, samples=self._draws(spread.samples, np.random.default_rng([seed, 1])))
        return replace(spread, values=values)

    def _draws(self, draws: Vector, rng: np.random.Generator) -> Vector:
        noise = rng.standard_normal((len(draws), len(self._noise))) / np.sqrt(self._observations.weights)
        white = self._whiten(self._observations.rows @ draws.T + noise.T)
        levels = rng.standard_normal((len(draws), len(self._freed)))
        return draws + np.hstack([-white.T, levels]) @ np.vstack([self._lost, self._freed])

    def _whiten(self, values: Vector, transposed: bool = False) -> Vector:
        return solve_triangular(self._root, values, int(transposed), lower=True) if values.size else values


def _redundant() -> InputError:
    return InputError(
        "some very precise observations follow from others, and float64 cannot weigh them against each "
        "other; leave those out, or raise noise_std"
    )
