"""Where the rows of a sharded system come from."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from distbp.errors import InputError
from distbp.gaussian.matrix import Vector
from distbp.gaussian.validation import MAX_ENTRIES
from distbp.options import check_number

# Rows are asked for this many at a time, which bounds what a user's function holds while it builds them.
_PIECE = 1 << 20


class Source(Protocol):
    """A `RowSource`, a gallery problem or a folder of shards."""

    @property
    def n(self) -> int: ...

    @property
    def entries_per_row(self) -> float | None: ...

    def rows(self, start: int, stop: int) -> Any: ...


@dataclass(frozen=True)
class RowSource:
    """A system A x = b given by a function that builds any range of its rows.

    Parameters
    ----------
    n : int
        The number of unknowns.
    rows : callable
        ``rows(start, stop)`` returns those rows of A, as a sparse matrix with `n` columns, and of b. It runs
        on the actors, and must give the same rows however the range is cut.
    entries_per_row : float, optional
        Their mean number of non-zeros. With it, a problem that cannot fit is refused before Ray starts.

    Examples
    --------
    >>> import distbp, numpy as np, scipy.sparse as sp
    >>> def rows(start, stop):
    ...     offsets = start + np.array([-1, 0, 1])
    ...     A = sum(v * sp.eye_array(stop - start, 5, k=k) for v, k in zip([-1, 2, -1], offsets) if k < 5)
    ...     return A, np.ones(stop - start)
    >>> distbp.solve(RowSource(5, rows), blocks=2).x.round(6)
    array([2.5, 4. , 4.5, 4. , 2.5])
    """

    n: int
    rows: Callable[[int, int], Any]
    entries_per_row: float | None = None

    def __post_init__(self) -> None:
        check_number("n", self.n or 0, 1, MAX_ENTRIES, whole=True)
        check_number("entries_per_row", self.entries_per_row, 0)
        if not callable(self.rows):
            raise InputError(f"rows must be a function of (start, stop), not {self.rows!r}")


def as_source(A: Any) -> Source | None:
    """Return the source that `A` is or names, or None if it is anything else."""
    if isinstance(A, str | os.PathLike) and os.path.isdir(A):
        from distbp.formats.shards import RowShards

        return RowShards(A)
    return A if callable(getattr(A, "rows", None)) and hasattr(A, "entries_per_row") else None


def original_ids(source: Source, rows: slice) -> NDArray[Any] | slice:
    """Return the caller's numbers of these rows, which a folder of shards may hold in another order."""
    folder: Any = source
    return folder.ids(rows.start, rows.stop) if getattr(source, "renumbered", False) else rows


def read_pieces(source: Source, rows: slice) -> Iterator[tuple[int, sp.csr_array, Vector]]:
    """Yield consecutive pieces of these rows as `read_piece` gives them, each after its first row."""
    cuts = getattr(source, "starts", None) or range(rows.start, rows.stop, _PIECE)
    inner = [cut for cut in cuts if rows.start < cut < rows.stop]
    for start, stop in pairwise(sorted({rows.start, *inner, rows.stop})):
        yield start, *read_piece(source, start, stop)


def read_piece(source: Source, start: int, stop: int) -> tuple[sp.csr_array, Vector]:
    """Return finite float64 rows of A, sorted and with no duplicates or zeros, and of b."""
    piece, name = source.rows(start, stop), f"rows({start}, {stop})"
    if not (isinstance(piece, tuple | list) and len(piece) == 2):
        raise InputError(f"{name} must return a pair: those rows of A, and of b")
    A, b = piece[0] if sp.issparse(piece[0]) else np.asarray(piece[0]), np.asarray(piece[1])
    for part, array, shape in (("A", A, (stop - start, source.n)), ("b", b, (stop - start,))):
        if array.shape != shape or array.dtype.kind not in "biuf":
            found = f"{array.dtype} of shape {array.shape}"
            raise InputError(
                f"{name} gave {found} for {part}, where real numbers of shape {shape} are needed"
            )
    try:
        A = sp.csr_array(A.astype(np.float64, copy=False))
        A.check_format(full_check=True)
    except ValueError as error:
        raise InputError(f"{name} gave a matrix with damaged index arrays: {error}") from None
    if not (A.has_canonical_format and A.data.all()):
        A = A.copy()
        A.sum_duplicates()
        A.eliminate_zeros()
    _check_finite(A, b, start)
    return A, b.astype(np.float64, copy=False)


def read_whole(source: Source) -> tuple[sp.csr_array, Vector]:
    """Return A and b in the caller's numbering."""
    rows = slice(0, source.n)
    _, matrices, vectors = zip(*read_pieces(source, rows), strict=True)
    A, b = matrices[0] if len(matrices) == 1 else sp.vstack(matrices, format="csr"), np.concatenate(vectors)
    ids = original_ids(source, rows)
    if isinstance(ids, slice):
        return A, b
    place = np.argsort(ids)
    return A[place][:, place], b[place]


def _check_finite(A: sp.csr_array, b: NDArray[Any], start: int) -> None:
    for k in np.flatnonzero(~np.isfinite(A.data))[:1]:
        row = start + np.searchsorted(A.indptr, k, side="right") - 1
        raise InputError(f"the matrix is not finite: A[{row}, {A.indices[k]}] = {A.data[k]}")
    for k in np.flatnonzero(~np.isfinite(b))[:1]:
        raise InputError(f"b is not finite: b[{start + k}] = {b[k]}")
