"""Make a singular precision matrix definite by tying a few nodes down, in a way that kriging undoes exactly.

A tie adds to one diagonal entry. Floating components, as of a graph Laplacian, show in the rows. Other
directions of next to no energy are found with the factor, and one tie too many does no harm.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import qr

from distbp.gaussian.errors import SingularError
from distbp.gaussian.matrix.blocks import ALONE, alone
from distbp.gaussian.matrix.checks import Matrix, check_matrix
from distbp.gaussian.matrix.rows import EPSILON, Vector
from distbp.gaussian.matrix.sources import InMemory
from distbp.gaussian.variances.constraints import BYTES_PER_GAIN
from distbp.gaussian.variances.exact import SURE_ROUNDINGS, Factored
from distbp.gaussian.variances.observations import Observations
from distbp.gaussian.variances.proper import refuse_floating
from distbp.runtime.run import Run

# The ties that may go to directions that are merely weak, beside one for each row to condition on.
_SPARE = 64
# A tie goes wherever the distance from a singular matrix, in roundings, is anywhere near a warning.
_WEAK = 10 * SURE_ROUNDINGS
_FIRST_PROBES = 8
_FIRMER = 5


class Levels(NamedTuple):
    """The directions in which the ties act, as the columns of `basis`, and what is left when they go.

    With E the tied nodes, T the ties and Z = B^-1 E T for the tied B, `basis` is Z R^-1, orthonormal in the
    metric of B's diagonal, and `energy` is R'^-1 (T - T E'Z) R^-1. `log_det` is that of R'R T^-1.
    """

    basis: Vector
    energy: Vector
    log_det: float


class Ties:
    """The `source` of a matrix with ties, of which the rows that are conditioned on `later` take the place.

    With `flat`, the field may stay improper.
    """

    def __init__(self, matrix: Matrix, later: Observations, flat: bool, run: Run) -> None:
        self.untied, self.source = matrix, InMemory(matrix)
        self._nodes, self._weights = np.empty(0, np.intp), np.empty(0)
        self._most = matrix.size if flat else len(later.values) + _SPARE
        self._run = run
        space, ids = matrix.null_space, np.arange(matrix.size)
        if space is not None:
            ground = alone(space.ground(ALONE, matrix.diagonal, ids))
            if not (flat or len(later.values)):
                alone(refuse_floating(ALONE, space, matrix.diagonal, ids))
            unseen = ground[~np.isin(space.labels[ground], space.labels[later.rows.indices])]
            if len(unseen) and not flat:
                raise SingularError(f"no constraint reaches the nodes connected to node {unseen[0]}")
            self._tie(ground, _weights(matrix.diagonal, later)[ground])
        self._floating = len(self._nodes)

    def _tie(self, nodes: np.ndarray, weights: Vector) -> None:
        self._nodes, self._weights = np.append(self._nodes, nodes), np.append(self._weights, weights)
        if len(self._nodes) > self._most:
            raise SingularError("it has more directions of no energy than there are constraints")
        what = f"a field with {len(self._nodes):,} directions of no energy"
        self._run.require_memory(BYTES_PER_GAIN * len(self._nodes) * self.untied.size, what, driver=True)
        tied = self.untied.local.with_more_diagonal(self._nodes, self._weights)
        self.source = InMemory(check_matrix(tied.own.to_scipy(), zeros=True))

    def complete(self, factor: Factored) -> None:
        """Tie more nodes, and update the `factor`, until the matrix is far from singular."""
        while len(nodes := self._weak_nodes(factor)):
            self._tie_more(nodes, factor)
        if len(self._nodes) > max(self._floating, 1) and len(nodes := self._firmer_nodes(factor)):
            self._most += len(nodes)
            self._tie_more(nodes, factor)

    def _tie_more(self, nodes: np.ndarray, factor: Factored) -> None:
        self._tie(nodes, self.source.matrix.diagonal[nodes])
        factor.deployment.update(self.source, self._run)

    def _firmer_nodes(self, factor: Factored) -> np.ndarray:
        """Return nodes that hold the same directions far better, as a beam's ends do than two neighbours."""
        basis = self._held(factor.solve)[0]
        best = _pivots(basis)
        now, then = (np.linalg.norm(basis[nodes], -2) for nodes in (self._nodes, best))
        return np.setdiff1d(best, self._nodes) if then > _FIRMER * now else best[:0]

    def _held(self, solve: Callable[[Vector], Vector]) -> tuple[Vector, Vector]:
        """Return the QR factors of Z, in the units in which the diagonal is 1."""
        forces = np.zeros((self.untied.size, len(self._nodes)))
        forces[self._nodes, np.arange(len(self._nodes))] = self._weights
        return qr(np.sqrt(self.source.matrix.diagonal)[:, None] * solve(forces), mode="economic")

    def _weak_nodes(self, factor: Factored) -> np.ndarray:
        nodes, matrix = factor.null_rows(), self.source.matrix
        if len(nodes) or factor.roundings() >= _WEAK:
            return nodes
        root = np.sqrt(matrix.diagonal)[:, None]
        count = min(matrix.size, _FIRST_PROBES + len(self._nodes) - self._floating)
        vectors = np.random.default_rng(0).standard_normal((matrix.size, count))
        for _ in range(2):
            vectors = np.linalg.qr(root * factor.solve(root * vectors)).Q
        energies, mixtures = np.linalg.eigh((vectors / root).T @ (matrix.to_scipy() @ (vectors / root)))
        vectors = vectors @ mixtures
        weak = self.roundings(vectors / root, energies) < _WEAK
        weak[0] = True
        return _pivots(vectors[:, weak])

    def roundings(self, vectors: Vector, energies: Vector) -> Vector:
        """Return the `energies` of the columns, over the most by which one rounding of each entry moves them.

        Where that is plainly large it is a bound from below. No column counts as shorter than a unit one.
        """
        if not vectors.size:
            return np.empty(0)
        rows, diagonal = self.source.matrix.rows, self.source.matrix.diagonal
        terms = np.einsum("i,ij,ij->j", diagonal * np.diff(rows.indptr), vectors, vectors)
        if (doubtful := energies < _WEAK * EPSILON * np.maximum(terms, 1)).any():
            sizes, absolute = np.abs(vectors[:, doubtful]), rows.with_values(np.abs(rows.data)).to_scipy()
            terms[doubtful] = np.einsum("ij,ij->j", sizes, absolute @ sizes)
        return energies / (EPSILON * np.maximum(terms, 1))

    def levels(self, solve: Callable[[Vector], Vector]) -> Levels:
        """Return what the ties hold, given what applies the inverse of the tied matrix."""
        nodes, weights, diagonal = self._nodes, self._weights, self.source.matrix.diagonal
        count, space = len(nodes), self.untied.null_space
        if count == self._floating:
            basis = (
                1.0 * (space.labels[:, None] == space.labels[nodes])
                if space
                else np.empty((len(diagonal), 0))
            )
            squares = diagonal @ basis
            return Levels(basis / np.sqrt(squares), np.zeros((count, count)), np.log(squares / weights).sum())
        basis, R = self._held(solve)
        basis /= np.sqrt(diagonal)[:, None]
        # As a sum of squares, the energy is of second order in the error of the solve.
        gaps = np.sqrt(weights)[:, None] * (np.linalg.inv(R) - basis[nodes])
        energy = basis.T @ (self.untied.to_scipy() @ basis) + gaps.T @ gaps
        return Levels(basis, energy, np.log(R.diagonal() ** 2 / weights).sum())


def _pivots(vectors: Vector) -> np.ndarray:
    """Return a node for each column, such that the columns are far from dependent on those nodes."""
    return qr(vectors.T, mode="r", pivoting=True)[1][: vectors.shape[1]]


def _weights(diagonal: Vector, later: Observations) -> Vector:
    """Return a tie for each node in its own units: its diagonal entry, or what the rows tell of it."""
    if diagonal.all():
        return diagonal
    squares = later.rows.power(2)
    spread = squares @ (1 / np.where(diagonal > 0, diagonal, np.inf)) + 1 / later.weights
    told = squares.T @ (1 / np.where(spread > 0, spread, np.inf))
    return np.where(diagonal > 0, diagonal, np.where(told > 0, told, 1.0))
