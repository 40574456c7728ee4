"""Condition a field on a few observations afterwards (Rue and Held, 2005, section 2.3.3).

With U the observations' rows and B the field's precision, V = B^-1 U' and S = U V + the noise's covariance.
The mean moves by V S^-1 (the misfit), and the covariance falls by V S^-1 V'. No sum holds both B and the
observations' weights, so those may be as large, and the rows as dense, as they like.

Where B is a graph Laplacian, one node of each floating component is tied down first. The components' levels
are then unknowns with a flat prior, as in universal kriging.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import scipy.sparse as sp
from scipy.linalg import LinAlgError, cholesky, solve_triangular

from distbp.errors import InputError
from distbp.gaussian.matrix.blocks import ALONE, alone
from distbp.gaussian.matrix.checks import Matrix, check_matrix
from distbp.gaussian.matrix.rows import Vector
from distbp.gaussian.variances.observations import Observations
from distbp.gaussian.variances.options import Variances
from distbp.gaussian.variances.proper import refuse_floating
from distbp.results import Reason

_RTOL = 1e-11
# No noise variance counts as less than this share of the field's, so that redundant rows can be factored.
_LEAST_NOISE = 1e-13
# A row whose sum over a component cancels to this share of its terms does not see that component's level.
_BLIND = 1e-10


class Levels:
    """The floating components of a matrix: their `indicators`, and the `matrix` with each tied down."""

    def __init__(self, matrix: Matrix, rows: sp.csr_array) -> None:
        self.matrix, self.indicators, self.ties = matrix, np.empty((matrix.size, 0)), np.empty(0)
        space, ids = matrix.null_space, np.arange(matrix.size)
        if space is None:
            return
        ground = alone(space.ground(ALONE, matrix.diagonal, ids))
        ground = ground[np.argsort(space.labels[ground])]
        refusal = refuse_floating(ALONE, space, matrix.diagonal, ids)
        if len(ground) > rows.shape[0]:
            alone(refusal)
        self.indicators = 1.0 * (space.labels[:, None] == np.arange(len(ground)))
        seen, terms = rows @ self.indicators, abs(rows) @ self.indicators
        seen /= np.maximum(terms.max(axis=1, keepdims=True), np.finfo(float).tiny)
        if np.linalg.matrix_rank(seen, tol=_BLIND) < len(ground):
            alone(refusal)
        self.ties = np.where(matrix.diagonal[ground] > 0, matrix.diagonal[ground], 1.0)
        tied = matrix.local.with_more_diagonal(ground, self.ties)
        self.matrix = check_matrix(tied.own.to_scipy(), zeros=True)


class Kriging:
    """The effect of `observations` on a field, given the `inverse` of its precision `levels.matrix`."""

    def __init__(
        self, observations: Observations, levels: Levels, inverse: Callable[[Vector, float], Vector]
    ) -> None:
        self._observations, self._levels = observations, levels
        rows, count = observations.rows, len(observations.values)
        gains = inverse(rows.T.toarray(order="C"), _RTOL).T
        spread = rows @ gains.T
        least = _LEAST_NOISE * spread.diagonal()
        self._noise = np.maximum(1 / observations.weights, least)
        try:
            self._root = cholesky((spread + spread.T) / 2 + np.diag(self._noise), lower=True)
        except LinAlgError:
            raise _redundant() from None
        self._redundant = bool((self._root.diagonal() ** 2 < 1e4 * least).any())
        # The covariance is B^-1 - lost' lost + freed' freed.
        self._lost = self._whiten(gains)
        self._seen = self._whiten(rows @ levels.indicators)
        self._level_root = np.linalg.qr(self._seen).R
        self._freed = np.linalg.solve(self._level_root.T, levels.indicators.T - self._seen.T @ self._lost)
        self._multipliers = np.zeros(count)

    def force(self) -> Vector:
        """Return the observations' term of the residual, as `correct` has left it."""
        return self._observations.rows.T @ self._multipliers

    def correct(self, x: Vector, r: Vector) -> Vector:
        """Return the mean, given an `x` that has just moved by B^-1 `r` for the residual `r`."""
        white = self._whiten(self._observations.misfit(x) - self._noise * self._multipliers)
        free = np.linalg.solve(self._level_root.T, self._seen.T @ white + self._levels.indicators.T @ r)
        rest = white - self._seen @ np.linalg.solve(self._level_root, free)
        self._multipliers += solve_triangular(self._root.T, rest)
        return x + white @ self._lost + free @ self._freed

    def check_consistent(self, x: Vector) -> None:
        """Refuse redundant observations that the mean `x` does not fit, as float64 cannot weigh them."""
        if self._redundant and (np.abs(self._observations.misfit(x)) > 10 * np.sqrt(self._noise)).any():
            raise _redundant()

    def condition(self, spread: Variances, seed: int, accuracy: float) -> Variances:
        """Return the variances, covariances, draws and determinant, from those under `levels.matrix`."""
        rows, weights, _ = self._observations
        values = spread.values - (self._lost**2).sum(axis=0) + (self._freed**2).sum(axis=0)
        # Where the subtraction cancels, the variance given all other nodes is a bound from below.
        values = np.maximum(values, 1 / (self._levels.matrix.diagonal + rows.power(2).T @ weights))
        if spread.log_det is not None:
            roots = np.abs(np.append(self._root.diagonal(), self._level_root.diagonal()))
            gained = 2 * np.log(roots).sum() + np.log(weights).sum() - np.log(self._levels.ties).sum()
            spread = replace(spread, log_det=None if self._redundant else spread.log_det + float(gained))
        if spread.covariances is not None:
            entries = spread.covariances.tocoo()
            for sign, vectors in ((-1, self._lost), (1, self._freed)):
                for vector in vectors:
                    entries.data += sign * vector[entries.row] * vector[entries.col]
            entries.setdiag(values)
            spread = replace(spread, covariances=entries.tocsr())
        if spread.samples is not None:
            spread = replace(spread, samples=self._draws(spread.samples, np.random.default_rng([seed, 1])))
        if spread.stderr is not None and np.mean((spread.stderr / values) ** 2) > accuracy**2:
            note = f"{spread.note} before the dense or precise observations, and a larger one after them"
            spread = replace(spread, reason=Reason.STALLED, note=note)
        return replace(spread, values=values)

    def _draws(self, draws: Vector, rng: np.random.Generator) -> Vector:
        noise = rng.standard_normal((len(draws), len(self._noise))) / np.sqrt(self._observations.weights)
        white = self._whiten(self._observations.rows @ draws.T + noise.T)
        return (
            draws - white.T @ self._lost + rng.standard_normal((len(draws), len(self._freed))) @ self._freed
        )

    def _whiten(self, values: Vector) -> Vector:
        return solve_triangular(self._root, values, lower=True) if values.size else values


def _redundant() -> InputError:
    return InputError(
        "some very precise observations follow from others, and float64 cannot weigh them against each "
        "other; leave those out, or raise noise_std"
    )
