"""Noisy linear observations, and which of them a precision matrix can hold."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from distbp.errors import InputError
from distbp.gaussian.matrix.checks import Matrix, check_vectors, real_array
from distbp.gaussian.matrix.rows import EPSILON, Vector, rows_of
from distbp.runtime.run import Run
from partitioners._core.interruption import poll

_DENSE_ENTRIES = 1e6
_LONG = 100
_MOST_SET_ASIDE = 2000
_BYTES_PER_ENTRY = 36
_COUNTED_AT_ONCE = 4e6


class Observations(NamedTuple):
    """values = rows x + independent noise, whose precisions are `weights`: infinite where there is none."""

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
        return self._replace(weights=weights).part(weights != 0)

    def part(self, chosen: np.ndarray) -> "Observations":
        """Return some of them, by a mask or by their numbers."""
        if chosen.dtype == bool and chosen.all():
            return self
        return Observations(self.rows[chosen], self.weights[chosen], self.values[chosen])

    def followed_by(self, other: "Observations") -> "Observations":
        """Return these and the `other` ones."""
        rows = sp.vstack([self.rows, other.rows], format="csr")
        return Observations(
            rows, np.append(self.weights, other.weights), np.append(self.values, other.values)
        )

    def heaviness(self, prior: Matrix) -> Vector:
        """Return each observation's weight over the prior's. It is 0 for one node, which swamps no other."""
        several, ratios = np.flatnonzero(np.diff(self.rows.indptr) > 1), np.zeros(len(self.values))
        if len(several):
            rows = self.rows[several]
            own = self.weights[several] * np.maximum.reduceat(rows.data**2, rows.indptr[:-1])
            others = np.maximum.reduceat(prior.diagonal[rows.indices], rows.indptr[:-1])
            ratios[several] = own / np.where(others > 0, others, np.inf)
        return ratios

    def split(self, prior: Matrix, memory: float, heaviest: float) -> tuple["Observations", "Observations"]:
        """Return the part that goes into the precision matrix, and the part to condition on afterwards.

        The second has those heavier than `heaviest`, and the dense ones, if they are few. A
        heavy one leaves as much weight in the matrix as the prior has, which keeps the matrix proper.
        """
        most = min(_MOST_SET_ASIDE, memory / (64 * prior.size))
        lengths, heaviness = np.diff(self.rows.indptr).astype(float), self.heaviness(prior)
        entries = min(max(_DENSE_ENTRIES, 4 * prior.nnz), memory / (4 * _BYTES_PER_ENTRY))
        # In a factor, long rows that lie across each other fill as one would that held all their nodes.
        for wide in (lengths > min(_LONG, entries**0.5), lengths**2 > entries, np.zeros(len(lengths), bool)):
            if lengths[wide].sum() ** 2 > entries and wide.sum() <= min(most, lengths.max() / 4):
                break
        precise = (heaviness > heaviest) & ~wide
        precise &= precise.sum() + wide.sum() <= most
        kept = np.where(wide, 0.0, self.weights / np.where(precise, heaviness, 1.0))
        return self.reweighted(kept), self.reweighted(self.weights - kept)

    def precision(self, prior: Matrix, run: Run, pairs: sp.csr_array | None = None) -> sp.csr_array:
        """Return the posterior's precision matrix.

        It stores every entry that `prior` does, and one for any two nodes in a row of `pairs`.
        """
        rows = rows_of(self.rows)
        whitened = rows.with_values(np.sqrt(self.weights)[rows.entry_rows()] * rows.data).to_scipy(prior.size)
        _check_fits(whitened, run)
        added = whitened.T.tocsr() @ whitened
        added.sort_indices()
        if pairs is None and not prior.profile.tally.zeros and np.diff(rows.indptr).max(initial=0) <= 1:
            return prior.to_scipy() + added
        terms = [prior.to_scipy().tocoo(), added.tocoo()]
        if pairs is not None:
            _check_fits(pairs, run)
            terms.append(0.0 * (pairs.T.astype(bool) @ pairs.astype(bool)).tocoo())
        # SciPy's own sum would drop the entries that are zero, or that cancel.
        data, i, j = (
            np.concatenate(parts) for parts in zip(*((t.data, *t.coords) for t in terms), strict=True)
        )
        return sp.csr_array((data, (i, j)), terms[0].shape)


def checked_rows(array: Any, size: int, name: str, advice: str = "") -> sp.csr_array:
    """Return a copy of a real matrix with a column for each node, in sorted rows without zeros."""
    if array.ndim != 2 or array.shape[1] != size:
        raise InputError(
            f"as a matrix, {name} must have a column for each of the {size} nodes, but has shape "
            f"{array.shape}{advice}"
        )
    H = sp.csr_array(array, dtype=np.float64, copy=True)
    H.sum_duplicates()
    H.eliminate_zeros()
    if not np.isfinite(H.data).all():
        entries = H.tocoo()
        k = int(np.argmin(np.isfinite(entries.data)))
        raise InputError(
            f"{name} is not finite: {name}[{entries.row[k]}, {entries.col[k]}] = {entries.data[k]}"
        )
    return H


def observed_rows(observed: Any, size: int, name: str) -> sp.csr_array:
    """Return the rows H that a matrix or a list of nodes stands for."""
    array = real_array(observed, name)
    if array.ndim == 2:
        return checked_rows(array, size, name, ". np.ravel_multi_index turns positions on a grid into nodes")
    if sp.issparse(array) or array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        advice = "; np.flatnonzero turns a mask into node numbers" if array.dtype == bool else ""
        raise InputError(
            f"{name} must be a list of whole node numbers or a matrix, not {array.dtype}{advice}"
        )
    outside = np.flatnonzero((array < 0) | (array >= size))
    if outside.size:
        raise InputError(f"{name}[{outside[0]}] = {array[outside[0]]}, but nodes run from 0 to {size - 1}")
    count = len(array)
    return sp.csr_array(
        (np.ones(count), array.astype(np.int32), np.arange(count + 1, dtype=np.int32)), (count, size)
    )


def per_row(values: Any, count: int, name: str, things: str, or_one: bool = True) -> Vector:
    """Return a finite number for each of `count` things; with `or_one`, a single one may stand for all."""
    shape = real_array(values, name).shape
    if shape == () and (or_one or count == 1):
        return np.full(count, check_vectors([values], 1, name)[0])
    if shape != (count,):
        raise InputError(
            f"{name} must have one entry for each of the {count} {things}, but has shape {shape}"
        )
    return check_vectors(values, count, name)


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
