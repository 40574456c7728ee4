"""Panels: right-hand sides side by side, so that one kernel serves a single column and `WIDTH` of them.

A panel is a C-ordered array of `WIDTH` columns. Each row fills a cache line, and is one SIMD vector to a
kernel that reads it through `by_row`. The columns never mix, so even a NaN stays in its own.

A single vector that is folded into the shape of a panel serves the same kernel, which then works on `WIDTH`
of its entries at once. The indices of a sparse matrix are folded alike, and a row of them gathers.
"""

import math
import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.cgutils import unpack_tuple
from numba.core.imputils import impl_ret_borrowed
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from distbp.gaussian.matrix.rows import Vector
from partitioners._core.lanes import Lanes, emit_least, reduced
from partitioners._core.pointers import address

WIDTH = 8
_SMALL = 4096
_ROW = Lanes(types.float64, WIDTH)


def aligned(shape: tuple[int, ...]) -> Vector:
    """Return an uninitialised array that begins at a cache line, where that matters."""
    size = math.prod(shape)
    if size < _SMALL:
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


class _Folded(types.Type):
    """A panel, or folded indices, as a sequence of rows. Its value is that of the array."""

    ndim = 2

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Folded({dtype})")


_ROWS, _INDICES = _Folded(types.float64), _Folded(types.uint32)
_PLACES = types.CPointer(types.uint32)  # a row of `_INDICES`
register_model(_Folded)(models.ArrayModel)
type_callable(operator.getitem)(lambda _: lambda rows, index: {_ROWS: _ROW, _INDICES: _PLACES}.get(rows))
type_callable(operator.setitem)(lambda _: lambda rows, index, value: types.none if rows == _ROWS else None)


@intrinsic
def by_row(_: Any, arrays: Any) -> Any:
    """Return a tuple of arrays with each vector as it is, and each panel as a sequence of SIMD vectors."""
    views = types.Tuple([array if array.ndim == 1 else _Folded(array.dtype) for array in arrays])

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        values = context.make_tuple(builder, views, unpack_tuple(builder, args[0], len(arrays)))
        return impl_ret_borrowed(context, builder, views, values)

    return (views(arrays), emit) if all(array.layout == "C" for array in arrays) else None


def _item(context: Any, builder: Any, kind: Any, array: Any, index: Any, count: int) -> Any:
    plain = kind if isinstance(kind, types.Array) else kind.dtype[:, ::1]
    return address(context, builder, plain, array, index, count)


def _row(context: Any, builder: Any, kinds: Any, args: Any) -> Any:
    index = context.cast(builder, args[1], kinds[1], types.intp)
    first = _item(context, builder, kinds[0], args[0], builder.mul(index, index.type(WIDTH)), WIDTH)
    return builder.bitcast(first, context.get_value_type(_ROW).as_pointer()) if kinds[0] == _ROWS else first


def _scattered(context: Any, builder: Any, kinds: Any, args: Any) -> list[Any]:
    """Emit the addresses of a vector's entries at a row of indices. Single loads beat a gather."""
    word = ir.IntType(64)
    places = (builder.zext(builder.load(builder.gep(args[1], [word(k)])), word) for k in range(WIDTH))
    return [_item(context, builder, kinds[0], args[0], place, 1) for place in places]


@lower_builtin(operator.getitem, _Folded, types.Integer)
def _load(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    row = _row(context, builder, signature.args, args)
    return builder.load(row, align=8) if signature.args[0] == _ROWS else row


@lower_builtin(operator.setitem, _Folded, types.Integer, types.Any)
def _store(context: Any, builder: Any, signature: Any, args: Any) -> None:
    row = context.cast(builder, args[2], signature.args[2], _ROW)
    builder.store(row, _row(context, builder, signature.args, args), align=8)


@intrinsic
def gather(_: Any, values: Any, index: Any) -> Any:
    """Return `values[index]`, also for a row of folded indices."""
    kind = _ROW if index == _PLACES or values == _ROWS else types.float64

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if index != _PLACES:
            return context.get_function(operator.getitem, signature)(builder, args)
        row = context.get_value_type(_ROW)(ir.Undefined)
        for lane, item in enumerate(_scattered(context, builder, signature.args, args)):
            row = builder.insert_element(row, builder.load(item), ir.IntType(32)(lane))
        return row

    return kind(values, index), emit


@intrinsic
def add_at(_: Any, values: Any, index: Any, amount: Any) -> Any:
    """Add to `values[index]`, also at a row of folded indices, which may repeat."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if index == _PLACES:
            lanes = (builder.extract_element(args[2], ir.IntType(32)(k)) for k in range(WIDTH))
            terms = zip(_scattered(context, builder, signature.args, args), lanes, strict=True)
        elif values == _ROWS:
            terms = zip([_row(context, builder, signature.args, args)], args[2:], strict=True)
        else:
            place = context.cast(builder, args[1], index, types.intp)
            terms = zip([_item(context, builder, values, args[0], place, 1)], args[2:], strict=True)
        for item, term in terms:
            builder.store(builder.fadd(builder.load(item, align=8), term), item, align=8)
        return context.get_dummy_value()

    return types.none(values, index, amount), emit


def _over_rows(combine: Any) -> Any:
    def typer(_: Any, like: Any, value: Any) -> Any:
        if like.ndim == 1 and value == _ROW:
            return like.dtype(like, value), lambda _, builder, __, args: reduced(builder, args[1], combine)
        return value(like, value), lambda _, __, ___, args: args[1]

    return intrinsic(typer)


summed, least_of = _over_rows(ir.IRBuilder.fadd), _over_rows(emit_least)
"""Return a value as an entry of `like`: the sum or the least of its lanes, unless these are columns."""
