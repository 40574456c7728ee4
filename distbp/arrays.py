"""The check of whatever a user passes as an array."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from distbp.errors import InputError

_KINDS = {"iu": "integers", "biuf": "real numbers", "biufc": "numbers"}


def as_array(given: Any, what: str, kinds: str = "biuf") -> NDArray[Any]:
    """Return `given` as an array of real numbers, in their own type and without a copy if it is one.

    `kinds` may be ``"iu"`` for integers alone, or ``"biufc"`` to allow complex numbers. Python objects, such
    as fractions, become floats. An empty array may have any type.
    """
    if np.ma.is_masked(given):
        raise InputError(f"{what} has masked entries; fill them in first")
    try:
        array = np.asarray(given)
    except ValueError:
        raise InputError(f"{what} is not an array: its rows differ in length") from None
    if array.dtype.kind == "O" and "f" in kinds and all(hasattr(x, "__float__") for x in array.flat):
        try:
            array = array.astype(np.float64)
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f"{what} must hold {_KINDS[kinds]}: {error}") from None
    if array.size and array.dtype.kind not in kinds:
        found = array.dtype if array.ndim else type(given).__name__
        raise InputError(f"{what} must hold {_KINDS[kinds]}, not {found}")
    return array
