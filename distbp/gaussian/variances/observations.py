"""Noisy linear observations, and which of them a precision matrix can hold."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from distbp.gaussian.matrix.checks import Matrix
from distbp.gaussian.matrix.rows import EPSILON, Vector, rows_of
from distbp.runtime.run import Run
from partitioners._core.interruption import poll

_DENSE_ENTRIES = 1e6
_MOST_SET_ASIDE = 2000
_BYTES_PER_ENTRY = 36
_COUNTED_AT_ONCE = 4e6


class Observations(NamedTuple):
    """values = rows x + independent noise, whose precisions are `weights`."""

    rows: sp.csr_array
    weights: Vector
    values: Vector

    def misfit(self, x: Vector) -> Vector:
        """Return values - rows x, with zero for what is mere rounding."""
        if not x.any():
            return self.values
        misfit = self.values - self.rows @ x
        return np.where(np.abs(misfit) > 2 * EPSILON * (abs(self.rows) @ np.abs(x)), misfit, 0.0)

    def force(self, x: Vector) -> Vector:
        """Return the observations' term of the posterior's residual at `x`."""
        return self.rows.T @ (self.weights * self.misfit(x))

    def reweighted(self, weights: Vector) -> "Observations":
        """Return the observations with other weights, without those whose weight is zero."""
        kept = np.flatnonzero(weights)
        if len(kept) == len(weights):
            return self._replace(weights=weights)
        return Observations(self.rows[kept], weights[kept], self.values[kept])

    def heaviness(self, prior: Matrix) -> Vector:
        """Return each observation's weight over the prior's. It is 0 for one node, which swamps no other."""
        several, ratios = np.flatnonzero(np.diff(self.rows.indptr) > 1), np.zeros(len(self.values))
        if len(several):
            rows = self.rows[several]
            own = self.weights[several] * np.maximum.reduceat(rows.data**2, rows.indptr[:-1])
            others = np.maximum.reduceat(prior.diagonal[rows.indices], rows.indptr[:-1])
            ratios[several] = own / np.where(others > 0, others, np.inf)
        return ratios

    def split(
        self, prior: Matrix, memory: float, dense: bool, heaviest: float
    ) -> tuple["Observations", "Observations"]:
        """Return the part that goes into the precision matrix, and the part to condition on afterwards.

        The second has those heavier than `heaviest`, and with `dense` the dense ones, if they are few. A
        heavy one leaves as much weight in the matrix as the prior has, which keeps the matrix proper.
        """
        most = min(_MOST_SET_ASIDE, memory / (64 * prior.size))
        lengths, heaviness = np.diff(self.rows.indptr).astype(float), self.heaviness(prior)
        wide = lengths**2 > min(max(_DENSE_ENTRIES, 4 * prior.nnz), memory / (4 * _BYTES_PER_ENTRY))
        wide &= dense and wide.sum() <= min(most, lengths.max(initial=0) / 4)
        precise = (heaviness > heaviest) & ~wide
        precise &= precise.sum() + wide.sum() <= most
        kept = np.where(wide, 0.0, self.weights / np.where(precise, heaviness, 1.0))
        return self.reweighted(kept), self.reweighted(self.weights - kept)

    def precision(self, prior: Matrix, run: Run) -> sp.csr_array:
        """Return the posterior's precision matrix, which stores every entry that `prior` does."""
        rows = rows_of(self.rows)
        whitened = rows.with_values(np.sqrt(self.weights)[rows.entry_rows()] * rows.data).to_scipy(prior.size)
        _check_fits(whitened, run)
        added = whitened.T.tocsr() @ whitened
        added.sort_indices()
        if not prior.profile.tally.zeros and np.diff(rows.indptr).max(initial=0) <= 1:
            return prior.to_scipy() + added
        # SciPy's own sum would drop the entries that are zero, or that cancel.
        own, added = prior.to_scipy().tocoo(), added.tocoo()
        places = np.append(own.row, added.row), np.append(own.col, added.col)
        return sp.csr_array((np.append(own.data, added.data), places), own.shape)


def _check_fits(rows: sp.csr_array, run: Run) -> None:
    """Refuse rows H whose H'H would not fit. Where a bound leaves doubt, count its entries piece by piece."""
    lengths, size = np.diff(rows.indptr), rows.shape[1]
    bounds = np.cumsum(np.minimum(size, np.bincount(rows.indices, np.repeat(lengths, lengths), size)))
    if _BYTES_PER_ENTRY * bounds[-1] <= run.memory(driver=True):
        return
    pattern, entries = rows.astype(bool), 0
    columns = pattern.T.tocsr()
    for nodes in np.split(np.arange(size), np.flatnonzero(np.diff(bounds // _COUNTED_AT_ONCE)) + 1):
        poll()
        entries += (columns[nodes] @ pattern).nnz
        what = (
            f"with observations of up to {lengths.max():,} nodes each, the posterior's dense precision matrix"
        )
        run.require_memory(_BYTES_PER_ENTRY * entries, what, "observe fewer nodes at a time", driver=True)
