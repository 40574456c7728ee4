"""The checks of a model's scopes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from distbp.errors import InputError
from partitioners._core.segments import owners

MAX_ENTRIES = 1 << 31


class ScopeError(InputError):
    """A factor's scope is wrong. Readers use `factor` to add the line."""

    def __init__(self, factor: Any, fault: str = "") -> None:
        super().__init__(f"factor {factor} {fault}" if fault else factor)
        self.factor = factor


def check_scopes(n: int, scope_ptr: NDArray[np.int64], scope_vars: NDArray[np.int64]) -> None:
    widths = np.diff(scope_ptr)
    if not len(scope_ptr) or scope_ptr[0] != 0 or scope_ptr[-1] != len(scope_vars) or (widths < 0).any():
        raise InputError("scope_ptr must rise from 0 to the length of scope_vars")
    owner = owners(scope_ptr)
    for at in np.flatnonzero((scope_vars < 0) | (scope_vars >= n))[:1]:
        raise ScopeError(owner[at], f"names variable {scope_vars[at]}, but the variables are 0 to {n - 1}")
    pairs = np.sort(owner * n + scope_vars)
    for pair in pairs[1:][pairs[1:] == pairs[:-1]][:1]:
        raise ScopeError(pair // n, f"names variable {pair % n} twice")


def table_sizes(
    cardinalities: NDArray[np.int64], scope_ptr: NDArray[np.int64], scope_vars: NDArray[np.int64]
) -> NDArray[np.int64]:
    """Check the scopes and return the number of entries of each factor's table."""
    check_scopes(len(cardinalities), scope_ptr, scope_vars)
    widths = np.diff(scope_ptr)
    # In floats, so that an absurd scope cannot wrap around to a small size.
    sizes = np.ones(len(widths))
    with np.errstate(over="ignore"):
        sizes[widths > 0] = np.multiply.reduceat(cardinalities[scope_vars] * 1.0, scope_ptr[:-1][widths > 0])
    for f in np.flatnonzero(sizes > MAX_ENTRIES)[:1]:
        raise ScopeError(f, f"would have {sizes[f]:.3g} entries; the limit is {MAX_ENTRIES}")
    return sizes.astype(np.int64)
