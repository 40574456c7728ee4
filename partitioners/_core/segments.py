"""Ragged arrays, stored as CSR stores rows: segment s is `items[ptr[s]:ptr[s + 1]]`."""

import numpy as np
from numpy.typing import ArrayLike


def pointers(counts: ArrayLike) -> np.ndarray:
    """Return where each of consecutive segments of these lengths starts, and where the last ends."""
    counts = np.asarray(counts).ravel()
    ptr = np.zeros(len(counts) + 1, np.int64)
    np.add.accumulate(counts, dtype=np.int64, out=ptr[1:])
    return ptr


def lengths(ptr: np.ndarray) -> np.ndarray:
    """Return the length of each segment."""
    return ptr[1:] - ptr[:-1]


def owners(ptr: np.ndarray) -> np.ndarray:
    """Return the segment of every position, in the type of `ptr`: for a matrix, the row of each entry."""
    return np.arange(len(ptr) - 1, dtype=ptr.dtype).repeat(lengths(ptr))


def spans(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the concatenation of range(start, start + count)."""
    ptr = pointers(counts)
    return np.arange(ptr[-1]) + (starts - ptr[:-1]).repeat(counts)


def select(ptr: np.ndarray, items: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the pointers and items of the chosen segments."""
    counts = ptr[chosen + 1] - ptr[chosen]
    return pointers(counts), items[spans(ptr[chosen], counts)]


def distinct(items: np.ndarray) -> np.ndarray:
    """Return each item once, in ascending order. `np.unique` hashes, which is far slower on many integers.

    >>> distinct(np.array([5, 2, 5, 0])).tolist(), distinct(np.empty(0, int)).tolist()
    ([0, 2, 5], [])
    """
    ascending, first = np.sort(items), np.ones(len(items), bool)
    np.not_equal(ascending[1:], ascending[:-1], out=first[1:])
    return ascending[first]


def read_only(array: np.ndarray) -> np.ndarray:
    """Return a read-only view. To Numba a writable array is another type, which it would compile again."""
    view = array.view()
    view.flags.writeable = False
    return view


def unsigned(indices: np.ndarray) -> np.ndarray:
    """Return indices as uint32, which spares kernels a test for negative ones. 32 bits are not copied."""
    if indices.dtype == np.int32:
        indices = indices.view(np.uint32)
    return np.ascontiguousarray(indices, np.uint32)
