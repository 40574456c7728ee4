"""Raw pointers for kernels that work on many small pieces of a few flat arrays.

A slice costs two atomic reference counts, and a signed index a test for negative values that keeps the loop
around it from being vectorised. A pointer costs neither. It does not keep its array alive, so take pointers
only to a kernel's arguments.

With ``NUMBA_BOUNDSCHECK=1`` a pointer carries the ends of its array, and every access is checked.
"""

import operator
from typing import Any

from numba import config, types
from numba.core.cgutils import if_unlikely, make_anonymous_struct
from numba.extending import intrinsic, lower_builtin, models, register_model

CHECKED = bool(config.BOUNDSCHECK)


class _Bounded(types.CPointer):
    """The type of pointers while they are checked."""


@register_model(_Bounded)
class _BoundedModel(models.StructModel):
    def __init__(self, manager: Any, kind: _Bounded) -> None:
        plain = types.CPointer(kind.dtype)
        super().__init__(manager, kind, [("data", plain), ("begin", plain), ("end", plain)])


def _parts(context: Any, builder: Any, kind: Any, base: Any) -> list[Any]:
    """Return the address of an array or pointer, and, if they are checked, the ends of the array."""
    if isinstance(kind, types.Array):
        array = context.make_array(kind)(context, builder, base)
        return [array.data, array.data, builder.gep(array.data, [array.nitems])] if CHECKED else [array.data]
    return [builder.extract_value(base, k) for k in range(3)] if CHECKED else [base]


def address(context: Any, builder: Any, kind: Any, base: Any, index: Any, count: Any = 1) -> Any:
    """Emit the address of `base[index]`, for an intrinsic that will read or write `count` items there."""
    data, *ends = _parts(context, builder, kind, base)
    first = builder.gep(data, [index], inbounds=not CHECKED)
    if CHECKED:
        count = index.type(count) if isinstance(count, int) else count
        before = builder.icmp_unsigned("<", first, ends[0])
        beyond = builder.icmp_unsigned(">", builder.gep(first, [count]), ends[1])
        touched = builder.icmp_signed(">", count, count.type(0))
        with if_unlikely(builder, builder.and_(touched, builder.or_(before, beyond))):
            context.call_conv.return_user_exc(builder, IndexError, ("pointer is out of bounds",))
    return first


@intrinsic
def at(_: Any, base: Any, offset: Any) -> Any:
    """Return the address of `base[offset]`, where `base` is a contiguous array or a pointer."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data, *ends = _parts(context, builder, base, arguments[0])
        data = builder.gep(data, [arguments[1]], inbounds=not CHECKED)
        return make_anonymous_struct(builder, [data, *ends]) if CHECKED else data

    if isinstance(base, types.Array) and base.layout != "C":
        return None
    return (_Bounded if CHECKED else types.CPointer)(base.dtype)(base, types.intp), generate


@intrinsic
def record(_: Any, base: Any, index: Any) -> Any:
    """Return element `index` of a pointer to records; its fields can be read and assigned."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.bitcast(
            address(context, builder, base, *arguments), context.get_value_type(base.dtype)
        )

    return base.dtype(base, types.intp), generate


def _item(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    index = context.cast(builder, arguments[1], signature.args[1], types.intp)
    return address(context, builder, signature.args[0], arguments[0], index)


@lower_builtin(operator.getitem, _Bounded, types.Integer)
def _load(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.load(_item(context, builder, signature, arguments))


@lower_builtin(operator.setitem, _Bounded, types.Integer, types.Any)
def _store(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    builder.store(arguments[2], _item(context, builder, signature, arguments))
