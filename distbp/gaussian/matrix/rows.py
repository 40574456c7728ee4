"""The flat, read-only arrays in which every kernel sees a sparse matrix."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from partitioners._core import segments
from partitioners._core.segments import owners, select

Vector = NDArray[np.float64]
Indices = NDArray[np.uint32]

EPSILON = float(np.finfo(np.float64).eps)


def read_only(array: NDArray[Any], dtype: type) -> NDArray[Any]:
    """Return a contiguous view that cannot be written to, copying only to change the type or the layout.

    It keeps kernels off the caller's data, and arrays that arrive through Ray are read-only too, so one
    compiled specialisation serves both engines.
    """
    if dtype is np.uint32 and array.dtype == np.int32:
        array = array.view(np.uint32)
    return segments.read_only(np.ascontiguousarray(array, dtype=dtype))


class Rows(NamedTuple):
    """Compressed sparse rows. Indices are unsigned, which spares kernels the check for negative ones."""

    indptr: Indices
    indices: Indices
    data: Vector

    @classmethod
    def of(cls, indptr: NDArray[Any], indices: NDArray[Any], data: NDArray[Any]) -> "Rows":
        """Wrap arrays of any type as read-only ones of the kernels' types."""
        return cls(read_only(indptr, np.uint32), read_only(indices, np.uint32), read_only(data, np.float64))

    def __reduce__(self) -> tuple[Any, ...]:
        return Rows.of, tuple(self)

    def to_scipy(self, columns: int | None = None) -> sp.csr_array:
        """Return a SciPy view of the same memory; square unless `columns` is given."""
        rows = len(self.indptr) - 1
        view = sp.csr_array((rows, rows if columns is None else columns))
        # Assigned rather than passed, because the constructor may copy, and scans the indices.
        view.indptr, view.indices = self.indptr.view(np.int32), self.indices.view(np.int32)
        view.data = self.data
        return view

    def entry_rows(self) -> NDArray[np.int32]:
        """Return the row of each entry."""
        return owners(self.indptr.view(np.int32))

    def taken(self, nodes: NDArray[Any]) -> "Rows":
        """Return a copy of a few rows."""
        indptr, indices = select(self.indptr, self.indices, nodes)
        return Rows.of(indptr, indices, select(self.indptr, self.data, nodes)[1])

    def among(self, nodes: NDArray[Any]) -> "Rows":
        """Return the rows and columns of the sorted `nodes`, in time that does not grow with the matrix."""
        part = self.taken(nodes)
        places = np.minimum(np.searchsorted(nodes, part.indices), len(nodes) - 1)
        inside = nodes[places] == part.indices
        return Rows.of(np.append(0, np.cumsum(inside))[part.indptr], places[inside], part.data[inside])

    def at_unit_diagonal(self, diagonal: Vector) -> Vector:
        """Return square rows as a dense matrix, scaled by their `diagonal`."""
        scale, rows, dense = diagonal**-0.5, self.entry_rows(), np.zeros((len(diagonal),) * 2)
        dense[rows, self.indices] = self.data * scale[rows] * scale[self.indices]
        return dense

    def with_entries(self, rows: NDArray[Any], columns: NDArray[Any], data: Vector) -> "Rows":
        """Return a copy that may be written to, with a few more entries at the ends of their `rows`."""
        order = np.argsort(rows, kind="stable")
        ends = self.indptr[rows[order] + 1].astype(np.intp)
        indptr = self.indptr.copy()
        indptr[1:] += np.cumsum(np.bincount(rows, minlength=len(indptr) - 1), dtype=np.uint32)
        return Rows(
            indptr, np.insert(self.indices, ends, columns[order]), np.insert(self.data, ends, data[order])
        )

    def with_values(self, data: Vector) -> "Rows":
        """Return other values on the same pattern."""
        return Rows(self.indptr, self.indices, read_only(data, np.float64))


def spread_out(size: int, count: int) -> list[int]:
    """Return a few rows from all over a matrix. Irrational steps keep them off the edges of a grid."""
    return [int(size * ((0.5**0.5 + k * (5**0.5 - 1) / 2) % 1)) for k in range(count)]


def rows_of(matrix: sp.csr_array) -> Rows:
    """Return a SciPy matrix's arrays as the kernels take them."""
    return Rows.of(matrix.indptr, matrix.indices[: matrix.nnz], matrix.data[: matrix.nnz])
