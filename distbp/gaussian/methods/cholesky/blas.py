"""SciPy's BLAS and LAPACK, callable from cached kernels.

Each routine takes Fortran's arguments, with numbers by value and matrices as pointers. Compiled code refers
to it by a symbol that is bound at import, so no address ends up in the cache. The library's integers may
have 32 or 64 bits, so one that it writes needs room for 64.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import get_cython_function_address, intrinsic

from partitioners._core.pointers import CHECKED, address

LOWER, LEFT, PLAIN, TRANSPOSED, NON_UNIT = map(ord, "LLNTN")


def _extents(context: Any, builder: Any, shapes: Any, kinds: Any, values: Any) -> list[Any]:
    """Emit how many items each matrix of a call spans. Its leading dimension follows its pointer."""
    numbers = [
        context.cast(builder, value, kind, types.intp)
        for kind, value in zip(kinds, values, strict=True)
        if isinstance(kind, types.Integer)
    ]
    leading = shapes.__code__.co_argcount
    matrices = types.UniTuple(types.UniTuple(types.intp, 2), len(numbers) - leading)
    found = context.compile_internal(builder, shapes, matrices(*[types.intp] * leading), numbers[:leading])
    signature = types.intp(matrices.dtype, types.intp)
    return [
        context.compile_internal(builder, _extent, signature, pair)
        for pair in zip(cgutils.unpack_tuple(builder, found), numbers[leading:], strict=True)
    ]


def _extent(shape: tuple[int, int], lead: int) -> int:
    return (shape[1] - 1) * lead + shape[0] if min(shape) > 0 else 0


def _routine(library: str, name: str, shapes: Callable[..., Any]) -> Any:
    """Bind a routine; `shapes` gives the shapes of its matrices from its leading letters and sizes."""
    symbol = f"distbp_{name}"
    binding.add_symbol(symbol, get_cython_function_address(f"scipy.linalg.cython_{library}", name))

    def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
        kinds, values = signature.args[0], cgutils.unpack_tuple(builder, packed[0])
        extents = iter(_extents(context, builder, shapes, kinds, values) if CHECKED else ())
        addresses = []
        for kind, value in zip(kinds, values, strict=True):
            if isinstance(kind, types.Integer):
                # On a little-endian machine this also reads as a letter, and as an integer of 32 bits.
                value = context.cast(builder, value, kind, types.int64)
            if isinstance(kind, types.CPointer):
                value = address(context, builder, kind, value, cgutils.intp_t(0), next(extents, 1))
            else:
                value = cgutils.alloca_once_value(builder, value)
            addresses.append(builder.bitcast(value, cgutils.voidptr_t))
        prototype = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] * len(addresses))
        builder.call(cgutils.get_or_insert_function(builder.module, prototype, symbol), addresses)
        return context.get_dummy_value()

    def call(_: Any, *arguments: Any) -> Any:
        return types.none(types.StarArgTuple.from_types(arguments)), generate

    return intrinsic(call)


def _product_shapes(form_a: int, form_b: int, m: int, n: int, k: int) -> Any:
    return (m, k) if form_a == PLAIN else (k, m), (k, n) if form_b == PLAIN else (n, k), (m, n)


gemm = _routine("blas", "dgemm", _product_shapes)
symm = _routine("blas", "dsymm", lambda side, _, m, n: ((m, m) if side == LEFT else (n, n), (m, n), (m, n)))
syrk = _routine("blas", "dsyrk", lambda _, form, n, k: ((n, k) if form == PLAIN else (k, n), (n, n)))
lauum = _routine("lapack", "dlauum", lambda _, n: ((n, n),))
trtri = _routine("lapack", "dtrtri", lambda _, unit, n: ((n, n),))
