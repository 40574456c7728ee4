"""SciPy's BLAS and LAPACK, callable from cached kernels.

Each routine takes Fortran's arguments, with numbers by value and matrices as pointers. Compiled code refers
to it by a symbol that is bound at import, so no address ends up in the cache.
"""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import get_cython_function_address, intrinsic

LOWER, LEFT, RIGHT, PLAIN, TRANSPOSED, NON_UNIT = map(ord, "LLRNTN")


def _routine(library: str, name: str) -> Any:
    symbol = f"distbp_{name}"
    binding.add_symbol(symbol, get_cython_function_address(f"scipy.linalg.cython_{library}", name))

    def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
        addresses = []
        for kind, value in zip(signature.args[0], cgutils.unpack_tuple(builder, packed[0]), strict=True):
            if isinstance(kind, types.Integer):
                # A letter travels as an integer whose first byte it is, on a little-endian machine.
                value = context.cast(builder, value, kind, types.int32)
            if not isinstance(kind, types.CPointer):
                value = cgutils.alloca_once_value(builder, value)
            addresses.append(builder.bitcast(value, cgutils.voidptr_t))
        prototype = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] * len(addresses))
        builder.call(cgutils.get_or_insert_function(builder.module, prototype, symbol), addresses)
        return context.get_dummy_value()

    def call(_: Any, *arguments: Any) -> Any:
        return types.none(types.StarArgTuple.from_types(arguments)), generate

    return intrinsic(call)


gemm, symm, syrk, trmm, trsm = (
    _routine("blas", f"d{name}") for name in ("gemm", "symm", "syrk", "trmm", "trsm")
)
lauum, trtri = (_routine("lapack", f"d{name}") for name in ("lauum", "trtri"))
