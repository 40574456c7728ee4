"""Sparse matrices from the entries that a file stores, which may be one triangle's."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from distbp.errors import InputError

MAX_SIDE = 2**31 - 1
# An empty row costs memory but no text, so beyond this many rows a file must have entries to show for them.
MAX_HOLLOW_SIDE = 1 << 24
_ROWS_PER_ENTRY = 16


def check_shape(place: str, shape: tuple[int, ...], entries: int) -> None:
    """Refuse a sparse shape that would take memory out of all proportion to the file."""
    if max(shape) > MAX_SIDE:
        raise InputError(f"{place}: a side of {max(shape):,} is beyond the limit of {MAX_SIDE:,}")
    if max(shape) > max(MAX_HOLLOW_SIDE, _ROWS_PER_ENTRY * entries):
        raise InputError(
            f"{place}: a side of {max(shape):,} with only {entries:,} entries is refused; above "
            f"{MAX_HOLLOW_SIDE:,} the limit is {_ROWS_PER_ENTRY} rows for each entry"
        )


def mirrored(values: NDArray[Any], symmetry: str) -> NDArray[Any]:
    """Return the values of the other triangle."""
    return -values if symmetry == "skew-symmetric" else values.conj() if symmetry == "hermitian" else values


def assembled(
    entries: list[NDArray[Any]],
    shape: tuple[int, int],
    symmetry: str,
    blame: Callable[[int, str], InputError],
) -> csr_array:
    """Return the matrix of rows, columns and values. ``blame(entry, cause)`` gives the error for an entry."""
    rows, columns, values = entries
    if symmetry != "general":
        lower, upper = rows > columns, rows < columns
        if lower.any() and upper.any():
            keys = np.maximum(rows, columns).astype(np.int64) * shape[0] + np.minimum(rows, columns)
            for entry in np.flatnonzero(upper & np.isin(keys, keys[lower]))[:1]:
                i, j = rows[entry] + 1, columns[entry] + 1
                cause = f"both ({i}, {j}) and ({j}, {i}) are stored, but a {symmetry} file holds one triangle"
                raise blame(entry, cause)
        off = lower | upper
        mirror = [columns[off], rows[off], mirrored(values[off], symmetry)]
        # With the lower triangle first, a sorted file gives sorted rows.
        halves = (mirror, entries) if upper.any() else (entries, mirror)
        rows, columns, values = map(np.concatenate, zip(*halves, strict=True))
    return csr_array((values, (rows, columns)), shape=shape)
