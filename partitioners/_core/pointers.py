"""Raw pointers for kernels that work on many small pieces of a few flat arrays.

A slice costs two atomic reference counts, and a signed index a test for negative values that keeps the loop
around it from being vectorised. A pointer costs neither. It does not keep its array alive, so take pointers
only to a kernel's arguments.
"""

from typing import Any

from numba import types
from numba.extending import intrinsic


@intrinsic
def at(_: Any, base: Any, offset: Any) -> Any:
    """Return the address of `base[offset]`, where `base` is a contiguous array or a pointer."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        start, index = arguments
        if isinstance(base, types.Array):
            start = context.make_array(base)(context, builder, start).data
        return builder.gep(start, [index], inbounds=True)

    if isinstance(base, types.Array) and base.layout != "C":
        return None
    return types.CPointer(base.dtype)(base, types.intp), generate


@intrinsic
def record(_: Any, base: Any, index: Any) -> Any:
    """Return element `index` of a pointer to records; its fields can be read and assigned."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        address = builder.gep(arguments[0], [arguments[1]], inbounds=True)
        return builder.bitcast(address, context.get_value_type(base.dtype))

    return base.dtype(base, types.intp), generate
