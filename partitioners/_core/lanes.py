"""Short vectors of floats for Numba kernels, which LLVM maps onto the processor's SIMD registers.

LLVM will not vectorise a minimum unless told that there are no NaNs, and its loops carry more checks than
a few dozen labels repay. So such loops name their vectors. The kernels take an argument `like`, a
tuple whose length and item type set the width and precision at compile time. In arithmetic with a vector,
a float stands for itself in every lane.
"""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.core.cgutils import alloca_once
from numba.core.typeconv import Conversion
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, lower_cast, models, register_model

from partitioners._core.pointers import address

WIDEST = 16
Like = tuple[Any, ...]


def lanes_for(labels: int, dtype: Any) -> Like:
    """Return the `like` of the widest vector that fits in `labels` entries."""
    return (np.dtype(dtype).type(0),) * next(width for width in (WIDEST, 4, 1) if width <= labels)


class Lanes(types.Type):
    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(name=f"Lanes({dtype} x {count})")

    def can_convert_from(self, _: Any, other: Any) -> Any:
        return Conversion.safe if other == self.dtype else None


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        item = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(item, lanes.count))


def _pointer(context: Any, builder: Any, signature: Any, array: Any, at: Any, count: int) -> Any:
    array_type, index_type = signature
    item = address(
        context, builder, array_type, array, context.cast(builder, at, index_type, types.intp), count
    )
    return builder.bitcast(item, ir.VectorType(context.get_data_type(array_type.dtype), count).as_pointer())


def _converted(context: Any, builder: Any, vector: Any, source: Any, target: Any) -> Any:
    if source == target:
        return vector
    wanted = ir.VectorType(context.get_value_type(target), vector.type.count)
    if isinstance(source, types.Integer):
        return (builder.sitofp if source.signed else builder.uitofp)(vector, wanted)
    return (builder.fpext if target.bitwidth > source.bitwidth else builder.fptrunc)(vector, wanted)


def _shuffled(builder: Any, vector: Any, places: Any) -> Any:
    mask = ir.Constant(ir.VectorType(ir.IntType(32), len(places)), list(places))
    return builder.shuffle_vector(vector, vector, mask)


def emit_least(builder: Any, a: Any, b: Any) -> Any:
    """Emit `least`."""
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


@intrinsic
def load(_: Any, like: Any, array: Any, at: Any) -> Any:
    """Return array[at : at + len(like)]."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _pointer(context, builder, signature.args[1:], args[1], args[2], like.count)
        return _converted(context, builder, builder.load(pointer, align=1), array.dtype, like.dtype)

    return Lanes(like.dtype, like.count)(like, array, at), emit


@intrinsic
def load_packed(_: Any, like: Any, raw: Any, size: Any, at: Any) -> Any:
    """`load` from the bytes of an array of uint8, int16, float32 or float64, which its item `size` tells."""
    lanes = Lanes(like.dtype, like.count)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = alloca_once(builder, context.get_value_type(lanes))
        for dtype in (types.uint8, types.int16, types.float32, types.float64):
            known = args[2].type(dtype.bitwidth // 8)
            with builder.if_then(builder.icmp_signed("==", args[2], known)):
                first = address(
                    context, builder, raw, args[1], builder.mul(args[3], known), known.constant * like.count
                )
                items = builder.bitcast(
                    first, ir.VectorType(context.get_data_type(dtype), like.count).as_pointer()
                )
                builder.store(
                    _converted(context, builder, builder.load(items, align=1), dtype, like.dtype), vector
                )
        return builder.load(vector)

    return lanes(like, raw, types.int64, types.int64), emit


@intrinsic
def store(_: Any, array: Any, at: Any, vector: Any) -> Any:
    """Write a vector to array[at:]."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _pointer(context, builder, signature.args[:2], args[0], args[1], vector.count)
        builder.store(_converted(context, builder, args[2], vector.dtype, array.dtype), pointer, align=1)
        return context.get_dummy_value()

    return types.none(array, at, vector), emit


@lower_cast(types.Float, Lanes)
def _spread(context: Any, builder: Any, source: Any, lanes: Lanes, value: Any) -> Any:
    item = context.cast(builder, value, source, lanes.dtype)
    blank = ir.Constant(context.get_value_type(lanes), ir.Undefined)
    return _shuffled(builder, builder.insert_element(blank, item, ir.IntType(32)(0)), [0] * lanes.count)


@intrinsic
def splat(_: Any, like: Any, value: Any) -> Any:
    """Return a vector with `value` in every lane."""
    lanes = Lanes(like.dtype, like.count)
    return lanes(like, value), lambda context, builder, _, args: _spread(
        context, builder, value, lanes, args[1]
    )


@intrinsic
def least(_: Any, a: Any, b: Any) -> Any:
    """Return the minimum in each lane, and b's lane where a's is NaN."""
    return a(a, b), lambda context, builder, signature, args: emit_least(builder, *args)


@intrinsic
def or_zero(_: Any, vector: Any) -> Any:
    """Return the vector with zero for each NaN."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("==", args[0], args[0]), args[0], args[0].type(None))

    return vector(vector), emit


def reduced(builder: Any, vector: Any, combine: Any) -> Any:
    """Emit the lanes of a vector, joined in pairs by `combine`."""
    while (count := vector.type.count) > 1:
        halves = range(count // 2), range(count // 2, count)
        vector = combine(builder, *(_shuffled(builder, vector, half) for half in halves))
    return builder.extract_element(vector, ir.IntType(32)(0))


@intrinsic
def lowest(_: Any, vector: Any) -> Any:
    """Return the minimum over the lanes."""
    return vector.dtype(vector), lambda _, builder, __, args: reduced(builder, args[0], emit_least)


@intrinsic
def first_equal(_: Any, a: Any, b: Any) -> Any:
    """Return the first lane in which two vectors agree, or 64."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered("==", *args), ir.IntType(a.count))
        return builder.cttz(builder.zext(bits, ir.IntType(64)), ir.IntType(1)(0))

    return types.int64(a, b), emit


class _Arithmetic(AbstractTemplate):
    def generic(self, args: Any, _: Any) -> Any:
        lanes = next((kind for kind in args if isinstance(kind, Lanes)), None)
        return lanes(lanes, lanes) if lanes and set(args) <= {lanes, lanes.dtype} else None


def _define(name: str, instruction: str) -> None:
    for symbol in (getattr(operator, name), getattr(operator, f"i{name}")):
        infer_global(symbol)(_Arithmetic)
        lower_builtin(symbol, Lanes, Lanes)(lambda _, builder, __, args: getattr(builder, instruction)(*args))


_define("add", "fadd")
_define("sub", "fsub")
_define("mul", "fmul")
_define("truediv", "fdiv")
