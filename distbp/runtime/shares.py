"""Cutting work in proportion to the speeds of the blocks' workers."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Unequal blocks are put together from this many equal pieces each, on average.
_PIECES = 12


def starts(size: int, speeds: Sequence[float]) -> NDArray[np.int64]:
    """Return the starts of ranges in proportion to `speeds`, and `size`. None is empty unless it must be."""
    steps = np.arange(len(speeds) + 1)
    if len(set(speeds)) == 1 or size < len(speeds):
        return size * steps // len(speeds)
    shares = np.cumsum([0, *speeds]) / sum(speeds)
    return steps + np.rint(shares * (size - len(speeds))).astype(np.int64)


def in_proportion(size: int, speeds: Sequence[float], cut: Callable[[int], NDArray[Any]]) -> NDArray[Any]:
    """Return the block of each of `size` nodes, given a way to `cut` them into any number of equal pieces.

    Pieces with consecutive numbers should tend to touch, as they do after repeated halving.
    """
    count = len(speeds)
    if len(set(speeds)) == 1 or size < _PIECES * count:
        return cut(count)
    pieces = _PIECES * count
    return np.repeat(np.arange(count, dtype=np.int32), np.diff(starts(pieces, speeds)))[cut(pieces)]
