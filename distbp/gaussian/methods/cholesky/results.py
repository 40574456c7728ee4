"""Kernels that put covariances and draws in the form that the caller gets."""

from typing import Any

import numpy as np

from distbp.gaussian.matrix.rows import Rows
from partitioners._core.jit import kernel
from partitioners._core.pointers import at

_BAND = 32


@kernel(allocates=False)
def complete(pattern: Rows, scale: Any, variances: Any, values: Any, cursor: Any) -> None:
    """Unscale `values`, which has one of each two mirror images and zero for the other, and fill it in."""
    indptr, indices, _ = pattern
    for i in range(len(indptr) - 1):
        for e in range(indptr[i], indptr[i + 1]):
            j = indices[e]
            if j >= i:
                values[e], cursor[i] = variances[i], e + 1
                break
            mirror = cursor[j]
            cursor[j] += 1
            values[e] = values[mirror] = (values[e] + values[mirror]) * scale[i] * scale[j]


@kernel(allocates=False)
def restore_columns(x: Any, rank: Any, scale: Any, out: Any) -> None:
    """Write row `rank[i]` of `x`, times `scale[i]`, to column i of `out`, as far as that goes."""
    count, size = out.shape
    for first in range(0, size, _BAND):
        ranks, weights = at(rank, first), at(scale, first)
        for c in range(count):
            source, target = at(x, c), at(out, c * size + first)
            for i in range(min(_BAND, size - first)):
                target[i] = source[np.int64(ranks[i]) * x.shape[1]] * weights[i]
