"""Panels: right-hand sides side by side, so that one kernel serves a single column and `WIDTH` of them.

A panel is a C-ordered array of `WIDTH` columns. Each row fills a cache line, and is one SIMD vector to a
kernel that reads it through `by_row`. The columns never mix, so even a NaN stays in its own.
"""

import math
import operator
from typing import Any

import numpy as np
from numba import types
from numba.core.cgutils import unpack_tuple
from numba.core.imputils import impl_ret_borrowed
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from distbp.gaussian.matrix.rows import Vector
from partitioners._core.lanes import Lanes
from partitioners._core.pointers import address

WIDTH = 8
_SMALL = 4096
_ROW = Lanes(types.float64, WIDTH)


def aligned(shape: tuple[int, ...]) -> Vector:
    """Return an uninitialised vector, or panel whose rows do not straddle cache lines where that matters."""
    size = math.prod(shape)
    if len(shape) == 1 or size < _SMALL:
        return np.empty(shape)
    memory = np.empty(size + WIDTH)
    start = -memory.ctypes.data // memory.itemsize % WIDTH
    return memory[start : start + size].reshape(shape)


def packed(columns: Vector) -> Vector:
    """Return up to `WIDTH` columns as the kernels take them: one as a vector, more padded with zeros."""
    count = columns.shape[1]
    if count == 1:
        return columns[:, 0]
    return columns if count == WIDTH else np.pad(columns, ((0, 0), (0, WIDTH - count)))


def unpacked(values: Vector, count: int) -> Vector:
    """Undo `packed`."""
    return values[:, None] if values.ndim == 1 else np.ascontiguousarray(values[:, :count])


def by_column(sums: Vector) -> list[list[float]]:
    """Return the few figures of a single column, or of each column of a panel, as plain floats."""
    return [sums.tolist()] if sums.ndim == 1 else sums.T.tolist()


class _Rows(types.Type):
    """A panel as a sequence of SIMD vectors. Its value is that of the array."""

    dtype = types.float64
    ndim = 2


_ROWS = _Rows("PanelRows")
register_model(_Rows)(models.ArrayModel)
type_callable(operator.getitem)(lambda _: lambda rows, index: _ROW if rows == _ROWS else None)
type_callable(operator.setitem)(lambda _: lambda rows, index, value: types.none if rows == _ROWS else None)


@intrinsic
def by_row(_: Any, arrays: Any) -> Any:
    """Return a tuple of arrays with each vector as it is, and each panel as a sequence of SIMD vectors."""
    views = types.Tuple([array if array.ndim == 1 else _ROWS for array in arrays])

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        values = context.make_tuple(builder, views, unpack_tuple(builder, args[0], len(arrays)))
        return impl_ret_borrowed(context, builder, views, values)

    return (views(arrays), emit) if all(array.layout == "C" for array in arrays) else None


def _row(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    index = context.cast(builder, args[1], signature.args[1], types.intp)
    first = address(
        context, builder, types.float64[:, ::1], args[0], builder.mul(index, index.type(WIDTH)), WIDTH
    )
    return builder.bitcast(first, context.get_value_type(_ROW).as_pointer())


@lower_builtin(operator.getitem, _Rows, types.Integer)
def _load(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.load(_row(context, builder, signature, args), align=8)


@lower_builtin(operator.setitem, _Rows, types.Integer, types.Any)
def _store(context: Any, builder: Any, signature: Any, args: Any) -> None:
    row = context.cast(builder, args[2], signature.args[2], _ROW)
    builder.store(row, _row(context, builder, signature, args), align=8)
