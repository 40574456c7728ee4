"""Exact linear conditions on a field, reduced to fixed nodes and to independent rows on the others."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.linalg import qr, solve_triangular

from distbp.errors import InputError
from distbp.gaussian.matrix.checks import Matrix, check_matrix, real_array
from distbp.gaussian.matrix.rows import Vector
from distbp.gaussian.variances.observations import Observations, checked_rows, per_row
from distbp.runtime.run import Run

BYTES_PER_GAIN = 48
"""What conditioning on a row afterwards takes, for each node."""

# Unit rows whose Gram matrix has no smaller eigenvalue serve as they are. Others are made orthonormal.
_PLAINLY_INDEPENDENT = 1e-4
# A unit row this near to the span of the others follows from them, and its value must, to this share.
_DEPENDENT, _AGREEING = 1e-11, 1e-8


def checked_constraints(constraints: Any, size: int) -> Observations:
    """Return the caller's C or (C, e) as observations without noise."""
    C, e = sp.csr_array((0, size)) if constraints is None else constraints, 0.0
    if isinstance(C, tuple):
        if len(C) != 2:
            raise InputError(f"constraints must be a matrix C or a pair (C, e), not a tuple of {len(C)}")
        C, e = C
    array = real_array(C, "constraints")
    rows = checked_rows(array.reshape(1, -1) if array.ndim == 1 else array, size, "constraints")
    count = rows.shape[0]
    return Observations(rows, np.full(count, np.inf), per_row(e, count, "e", "constraints"))


class Constraints:
    """The conditions `given` on x, as conditions on x - `start`.

    A row of one node fixes it: `start` is `centre` with the values of the `fixed` nodes. The `rest` are
    independent, and hold no fixed node. `chosen` lists given rows from which all follow. `log_volume` is the
    log-determinant of their Gram matrix, and `log_gram` is that of the rest's.
    """

    def __init__(self, given: Observations, centre: Vector, run: Run) -> None:
        single = np.flatnonzero(np.diff(given.rows.indptr) == 1)
        self.fixed, first = np.unique(given.rows.indices[given.rows.indptr[single]], return_index=True)
        self.chosen = single[first]
        coefficients = given.rows.data[given.rows.indptr[self.chosen]]
        self.start = centre.copy()
        self.start[self.fixed] = given.values[self.chosen] / coefficients
        self.log_volume = 2 * float(np.log(np.abs(coefficients)).sum())
        self.log_gram = 0.0
        rows, _, values = self.reduced(given)
        slack = _AGREEING * (np.abs(given.values) + abs(given.rows) @ np.abs(self.start))
        live = np.diff(rows.indptr) > 0
        _require_agreement(np.flatnonzero(~live), values[~live], slack[~live])
        what = f"conditioning on {live.sum():,} constraints or exact observations of several nodes"
        needed = BYTES_PER_GAIN * int(live.sum()) * len(centre)
        run.require_memory(needed, what, "give the observations their noise", driver=True)
        rows, values = rows[live], values[live]
        if live.any():
            rows, values = self._independent(np.flatnonzero(live), rows, values, slack[live])
        self.rest = Observations(rows, np.full(len(values), np.inf), values)

    def _independent(
        self, numbers: np.ndarray, rows: sp.csr_array, values: Vector, slack: Vector
    ) -> tuple[sp.csr_array, Vector]:
        lengths = np.hypot.reduceat(np.abs(rows.data), rows.indptr[:-1])
        rows.data /= lengths.repeat(np.diff(rows.indptr))
        values, slack = values / lengths, slack / lengths
        spectrum = np.linalg.eigvalsh((rows @ rows.T).toarray())
        chosen = np.arange(len(values))
        if spectrum[0] > _PLAINLY_INDEPENDENT:
            self.log_gram = float(np.log(spectrum).sum())
        else:
            basis, R, order = qr(rows.T.toarray(), mode="economic", pivoting=True)
            rank = np.count_nonzero(np.abs(R.diagonal()) > _DEPENDENT)
            chosen, others = order[:rank], order[rank:]
            weights = solve_triangular(R[:rank, :rank], R[:rank, rank:]).T
            gaps = values[others] - weights @ values[chosen]
            allowed = slack[others] + (np.abs(weights) + _AGREEING) @ slack[chosen]
            _require_agreement(numbers[others], gaps, allowed)
            basis[self.fixed] = 0.0
            rows, values = (
                sp.csr_array(basis[:, :rank].T),
                solve_triangular(R[:rank, :rank], values[chosen], 1),
            )
            self.log_volume += 2 * float(np.log(np.abs(R.diagonal()[:rank])).sum())
        self.log_volume += self.log_gram + 2 * float(np.log(lengths[chosen]).sum())
        self.chosen = np.append(self.chosen, numbers[chosen])
        return rows, values

    def on_free(self, rows: sp.csr_array) -> sp.csr_array:
        """Return a copy of `rows` without the fixed nodes."""
        rows = rows.copy()
        rows.data[np.isin(rows.indices, self.fixed)] = 0.0
        rows.eliminate_zeros()
        return rows

    def reduced(self, observations: Observations) -> Observations:
        """Return observations of x as those of x - `start`."""
        rows, weights, values = observations
        return Observations(self.on_free(rows), weights, values - rows @ self.start)

    def cut_loose(self, prior: Matrix) -> Matrix:
        """Return `prior` with zeros between each fixed node and all others, and a positive diagonal there."""
        if not len(self.fixed):
            return prior
        i, j, data = prior.rows.entry_rows(), prior.rows.indices.view(np.int32), prior.rows.data
        fixed, empty = np.zeros(prior.size, bool), self.fixed[prior.diagonal[self.fixed] == 0]
        fixed[self.fixed] = True
        data = np.append(np.where((fixed[i] | fixed[j]) & (i != j), 0.0, data), np.ones(len(empty)))
        places = np.append(i, empty), np.append(j, empty)
        return check_matrix(sp.csr_array((data, places), (prior.size,) * 2), zeros=True)


def _require_agreement(numbers: np.ndarray, gaps: Vector, allowed: Vector) -> None:
    for k in numbers[np.abs(gaps) > allowed][:1]:
        raise InputError(
            f"the constraints and the observations without noise contradict each other: number {k} of them "
            "(counting from 0, constraints first) follows from others, but has another value"
        )


class Problem(NamedTuple):
    """A field x - `constraints.start`, of energy x'Qx - 2 force'x + `energy`, and its noisy observations."""

    prior: Matrix
    force: Vector
    energy: float
    observations: Observations
    constraints: Constraints

    @classmethod
    def of(cls, prior: Matrix, centre: Vector, observations: Observations, run: Run) -> "Problem":
        """Return the problem for a prior about `centre`, and observations some of which may be exact."""
        exact = np.isinf(observations.weights)
        constraints = Constraints(observations.part(exact), centre, run)
        # Solving for the change from the prior mean keeps a large common offset out of the tolerance.
        shift = constraints.start - centre
        force = prior.to_scipy() @ -shift if shift.any() else np.zeros(prior.size)
        energy = -float(force @ shift)
        force[constraints.fixed] = 0.0
        noisy = constraints.reduced(observations.part(~exact))
        return cls(constraints.cut_loose(prior), force, energy, noisy, constraints)
