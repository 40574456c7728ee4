"""The flat, read-only arrays in which every kernel sees a sparse matrix."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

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
    view: NDArray[Any] = np.ascontiguousarray(array, dtype=dtype).view()
    view.flags.writeable = False
    return view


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


@dataclass(frozen=True, eq=False)
class Matrix:
    """A checked matrix: finite, exactly symmetric, columns sorted, no duplicates.

    It stores zeros only where its pattern matters: see `validation.with_stored_zeros`.
    """

    rows: Rows
    diagonal: Vector
    """Positive, or zero in an empty row. Solver methods never see an empty row."""
    row_sum_ratio: float = 0.0
    """The mean over rows of ``min(1, |sum_j A_ij| / A_ii)``: near zero when constants have little energy."""
    floating: NDArray[np.int32] | None = None
    """Per node, the number of its connected component if all rows there sum to zero, else -1; or None."""
    rounding: float = EPSILON
    """The epsilon of the caller's type."""
    given: Rows | None = field(default=None, repr=False)
    """The caller's matrix, where it was symmetric only to rounding."""
    scale: Vector | None = None
    """s, if this is ``diag(s) A diag(s)`` for the caller's A. Residuals are measured in A's units."""

    @property
    def size(self) -> int:
        """The number of unknowns."""
        return len(self.diagonal)

    @property
    def nnz(self) -> int:
        """The number of stored entries."""
        return len(self.rows.data)

    def to_scipy(self) -> sp.csr_array:
        """Return a read-only SciPy view of the same memory."""
        return self.rows.to_scipy()


def plus(matrix: Matrix, added: sp.coo_array) -> sp.csr_array:
    """Return the sum on the union of the patterns. SciPy's own sum would drop the zeros."""
    own = matrix.to_scipy().tocoo()
    places = np.append(own.row, added.row), np.append(own.col, added.col)
    return sp.csr_array((np.append(own.data, added.data), places), own.shape)
