"""Rows that are built or read a range at a time, and the place to which a solution can be written."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from distbp.errors import InputError
from distbp.gaussian.matrix.checks import MAX_ENTRIES, canonical, compressed, finite, real_array, rounding_of
from distbp.gaussian.matrix.rows import Rows, Vector, rows_of
from distbp.gaussian.matrix.scan import digest
from distbp.options import check_number
from partitioners._core.interruption import poll

# Rows are asked for this many at a time, which bounds what a user's function holds while it builds them.
_PIECE = 1 << 20


class RowReader(Protocol):
    """A `RowSource`, a gallery problem or a folder of shards.

    It may have a `grid`, and `starts` at which it is cut already. If it is `renumbered`, ``ids(start, stop)``
    gives the caller's numbers of its rows, and ``check_ids()`` refuses those that are no permutation.
    """

    @property
    def n(self) -> int: ...

    @property
    def entries_per_row(self) -> float | None: ...

    def rows(self, start: int, stop: int) -> Any: ...


class SolutionDraft(Protocol):
    """A solution that is being written. It travels to the blocks."""

    def write(self, shard: int, x: Vector, ids: NDArray[Any] | None) -> None:
        """Write one range of rows, with their `ids` if they are renumbered."""

    def publish(self, finished: bool) -> Any:
        """On the driver, keep the draft and return what stands for the solution."""


class Output(Protocol):
    """Where the blocks leave a solution."""

    def draft(self, starts: Sequence[int], renumbered: bool) -> AbstractContextManager[SolutionDraft]:
        """Yield a draft for these ranges of rows, which is discarded unless it is published."""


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


class Piece(NamedTuple):
    """The rows of A and b from `start` on, unchecked but for their shapes, with the epsilon of A's type."""

    start: int
    rows: Rows
    b: Vector
    rounding: float

    def digest(self, columns: int) -> int:
        """Return the piece's term of the fingerprint, in which an empty row counts as a unit one."""
        rows = canonical(self.rows, self.start, columns, zeros=False)
        empty = np.flatnonzero(rows.indptr[1:] == rows.indptr[:-1])
        if len(empty):
            rows += sp.csr_array((np.ones(len(empty)), (empty, self.start + empty)), shape=rows.shape)
        return digest(rows_of(rows), self.b, self.start)


def reads_rows(A: Any) -> bool:
    """Say whether `A` is a `RowReader`."""
    return callable(getattr(A, "rows", None)) and hasattr(A, "entries_per_row")


def original_ids(reader: Any, rows: slice) -> NDArray[Any] | None:
    """Return the caller's numbers of these rows, if the reader holds them in another order."""
    return reader.ids(rows.start, rows.stop) if getattr(reader, "renumbered", False) else None


def read_pieces(reader: RowReader, rows: slice) -> Iterator[Piece]:
    """Yield consecutive pieces of these rows."""
    cuts = getattr(reader, "starts", None) or range(rows.start, rows.stop, _PIECE)
    inner = [cut for cut in cuts if rows.start < cut < rows.stop]
    for start, stop in pairwise(sorted({rows.start, *inner, rows.stop})):
        if start > rows.start:
            poll()
        yield read_piece(reader, start, stop)


def read_piece(reader: RowReader, start: int, stop: int) -> Piece:
    """Ask for a range of rows in one call."""
    pair, name = reader.rows(start, stop), f"rows({start}, {stop})"
    if not (isinstance(pair, tuple | list) and len(pair) == 2):
        raise InputError(f"{name} must return a pair: those rows of A, and of b")
    A, b = real_array(pair[0], f"the A of {name}"), real_array(pair[1], f"the b of {name}")
    for part, array, shape in (("A", A, (stop - start, reader.n)), ("b", b, (stop - start,))):
        if array.shape != shape:
            found = f"{array.dtype} of shape {array.shape}"
            raise InputError(
                f"{name} gave {found} for {part}, where real numbers of shape {shape} are needed"
            )
    A = compressed(A)
    return Piece(start, rows_of(A), finite(b.astype(np.float64, copy=False), "b", start), rounding_of(A))
