"""A generated linear system, described by a recipe and built a range of rows at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from distbp.errors import InputError
from distbp.gallery.counters import Stream, normal
from distbp.resources import format_bytes, usable_memory


@dataclass(frozen=True)
class LinearProblem:
    """The recipe for a system Ax = b with a standard normal b. It holds no arrays, and unpacks to A and b.

    Attributes
    ----------
    name, n, seed
        The family, the number of unknowns, and the seed of all that is random.
    grid
        The shape in which the unknowns form a grid in row-major order, or None.
    entries_per_row
        The typical number of non-zeros in a row.
    block_size, coordinates
        For a body, the unknowns of a node, and a function that gives the positions of an array of nodes.

    Examples
    --------
    >>> from distbp import gallery
    >>> A, b = gallery.membrane((30, 40))
    >>> rows, part = gallery.membrane((30, 40)).rows(100, 150)
    >>> rows.shape, (rows != A[100:150]).nnz, bool((part == b[100:150]).all())
    ((50, 1200), 0, True)
    """

    name: str
    n: int
    grid: tuple[int, ...] | None
    seed: int
    entries_per_row: int = field(repr=False)
    build: Callable[[int, int], csr_array] = field(repr=False, compare=False)
    block_size: int | None = field(default=None, repr=False)
    coordinates: Callable[[Any], Any] | None = field(default=None, repr=False, compare=False)

    def matrix(self, start: int = 0, stop: int | None = None) -> csr_array:
        """Return rows `start` to `stop` of A, by default all, with global and sorted column indices."""
        start, stop = self._range(start, stop)
        needed = (12 * self.entries_per_row + 16) * (stop - start)
        if needed > usable_memory():
            raise InputError(
                f"{stop - start:,} rows of {self.name} need at least {format_bytes(needed)}, "
                f"but this process may use {format_bytes(usable_memory())}"
            )
        return self.build(start, stop)

    def rhs(self, start: int = 0, stop: int | None = None) -> NDArray[np.float64]:
        """Return entries `start` to `stop` of b, by default all."""
        return normal(self.seed, Stream.RHS, *self._range(start, stop))

    def rows(self, start: int, stop: int) -> tuple[csr_array, NDArray[np.float64]]:
        """Return rows `start` to `stop` of A and of b, in memory proportional to that range."""
        return self.matrix(start, stop), self.rhs(start, stop)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.rows(0, self.n))

    def _range(self, start: int, stop: int | None) -> tuple[int, int]:
        stop = self.n if stop is None else stop
        if not 0 <= start <= stop <= self.n:
            raise InputError(f"rows {start} to {stop} lie outside a problem of {self.n} unknowns")
        return int(start), int(stop)


def row_storage(rows: int, entries: int) -> tuple[NDArray[np.int64], NDArray[np.int32], NDArray[np.float64]]:
    """Return row pointers, and room for this many column indices and values, for a kernel to fill."""
    return np.zeros(rows + 1, np.int64), np.empty(entries, np.int32), np.empty(entries)


def as_rows(indptr: NDArray[Any], indices: NDArray[np.int32], data: NDArray[np.float64], n: int) -> csr_array:
    """Wrap filled storage as a matrix of `n` columns."""
    used = int(indptr[-1])
    indptr = indptr.astype(np.int32 if used < 2**31 else np.int64, copy=False)
    return csr_array((data[:used], indices[:used], indptr), shape=(len(indptr) - 1, n))
