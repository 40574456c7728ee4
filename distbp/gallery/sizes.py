"""Sizes and seeds as users give them."""

import math
import re
from collections.abc import Sequence
from numbers import Integral
from typing import Any

from distbp.errors import InputError

Size = int | str | Sequence[int]
Shape = tuple[int, ...]

MAX_UNKNOWNS = 2**31 - 1


def grid_shape(size: Size, dimensions: int | None = None) -> Shape:
    """Turn a size into a checked shape, of this many dimensions if given."""
    sides: Any = size
    if isinstance(size, str):
        words = re.split(r"\s*[xX\u00d7]\s*", size.strip())
        sides = [int(word) if word.isdecimal() and len(word) < 19 else 0 for word in words]
    elif not hasattr(size, "__len__"):
        sides = [size]
    if not len(sides) or not all(isinstance(side, Integral) and int(side) > 0 for side in sides):
        raise InputError(f"a size is made of positive whole numbers, like 100 or 300x200, not {size!r}")
    shape = tuple(map(int, sides)) * (dimensions or 1 if len(sides) == 1 else 1)
    if dimensions and len(shape) != dimensions:
        raise InputError(f"this problem has {dimensions} dimensions, but the size {size!r} has {len(shape)}")
    if math.prod(shape) > MAX_UNKNOWNS:
        raise InputError(f"a size of {size!r} has {math.prod(shape):,} nodes; the limit is {MAX_UNKNOWNS:,}")
    return shape


def checked_seed(seed: int) -> int:
    """Return the seed, if it is one."""
    if not isinstance(seed, Integral) or seed < 0:
        raise InputError(f"seed must be a whole number that is not negative, not {seed!r}")
    return int(seed)
