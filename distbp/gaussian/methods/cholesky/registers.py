"""Dense products whose sums stay in registers, for processors with 32 vectors of eight numbers.

Most fronts are so small that BLAS spends as long on copying its factors and clearing its result as on
arithmetic. Here only a strip of the left factor is copied, to the stack. Elsewhere `WIDE` is False.
"""

from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic

from partitioners._core.jit import kernel
from partitioners._core.pointers import CHECKED, address, at

_FEATURES = config.CPU_FEATURES or binding.get_host_cpu_features().flatten()
WIDE = bool(config.ENABLE_AVX) and config.CPU_NAME is None and "+avx512f" in _FEATURES
AS_STORED, TRANSPOSE, SYMMETRIC = range(3)
"""How the left factor is read. Of a symmetric one, the lower triangle is stored."""

_LANES, _ROWS, _COLUMNS, _DEPTH = 8, 16, 8, 128
# For a product of many rows, this many columns of the right factor are copied too, to lie side by side.
_MANY_ROWS, _BAND = 200, 256
_STACK = (_ROWS + _BAND) * _DEPTH
_VECTOR = ir.VectorType(ir.DoubleType(), _LANES)


@intrinsic
def _stack_memory(_: Any, like: Any) -> Any:
    """Return room on the stack, as a pointer of the type of `like`."""

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        # Unrolled, or copied into each of its callers, the function would only take longer to compile.
        builder.function.attributes.add("noinline")
        builder.function.attributes.add("optsize")
        memory = cgutils.alloca_once(builder, ir.DoubleType(), _STACK)
        memory.align = 8 * _LANES
        end = builder.gep(memory, [cgutils.intp_t(_STACK)])
        return cgutils.make_anonymous_struct(builder, [memory, memory, end]) if CHECKED else memory

    return like(like), generate


class _Emitter:
    """Writes the vector instructions of an intrinsic whose pointers have the type `kind`."""

    def __init__(self, context: Any, builder: Any, kind: Any) -> None:
        self._context, self._builder, self._kind = context, builder, kind

    def spread(self, value: Any) -> Any:
        blank = ir.Constant(ir.VectorType(value.type, _LANES), ir.Undefined)
        zeros = ir.Constant(ir.VectorType(cgutils.int32_t, _LANES), None)
        return self._builder.shuffle_vector(
            self._builder.insert_element(blank, value, cgutils.int32_t(0)), blank, zeros
        )

    def item(self, base: Any, index: Any, count: Any = 1) -> Any:
        return address(self._context, self._builder, self._kind, base, index, count)

    def _vector(self, base: Any, index: Any, count: Any) -> tuple[Any, Any]:
        builder, lanes = self._builder, count.type(_LANES)
        places = ir.Constant(ir.VectorType(count.type, _LANES), list(range(_LANES)))
        first = self.item(base, index, builder.select(builder.icmp_signed("<", count, lanes), count, lanes))
        return builder.bitcast(first, _VECTOR.as_pointer()), builder.icmp_signed(
            "<", places, self.spread(count)
        )

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        prototype = ir.FunctionType(result, [argument.type for argument in arguments])
        return self._builder.call(
            cgutils.get_or_insert_function(self._builder.module, prototype, name), arguments
        )

    def prefetch(self, base: Any, index: Any) -> None:
        for_writing, into_first_level, as_data = map(cgutils.int32_t, (1, 3, 1))
        self.call(
            "llvm.prefetch.p0",
            ir.VoidType(),
            self.item(base, index, 0),
            for_writing,
            into_first_level,
            as_data,
        )

    def load(self, base: Any, index: Any, count: Any) -> Any:
        """Read at most `count` numbers, with zeros for the rest."""
        pointer, mask = self._vector(base, index, count)
        return self.call(
            "llvm.masked.load.v8f64.p0", _VECTOR, pointer, cgutils.int32_t(8), mask, _VECTOR(None)
        )

    def store(self, base: Any, index: Any, count: Any, vector: Any) -> None:
        pointer, mask = self._vector(base, index, count)
        self.call("llvm.masked.store.v8f64.p0", ir.VoidType(), vector, pointer, cgutils.int32_t(8), mask)


@intrinsic
def _copy_column(_: Any, source: Any, rows: Any, target: Any) -> Any:
    """Copy `rows` numbers to a column of the strip, and pad them with zeros."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        emit, number = _Emitter(context, builder, source), cgutils.intp_t
        for first in map(number, range(0, _ROWS, _LANES)):
            vector = emit.load(arguments[0], first, builder.sub(arguments[1], first))
            emit.store(arguments[2], first, number(_LANES), vector)
        return context.get_dummy_value()

    return types.none(source, types.intp, target), generate


@intrinsic
def _subtract_tile(_: Any, sizes: Any, strip: Any, B: Any, steps: Any, keep: Any, C: Any, ldc: Any) -> Any:
    """C <- keep C - strip B on one tile. `steps` lead to the next row and to the next column of B."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        emit, number = _Emitter(context, builder, strip), cgutils.intp_t
        sizes, left, right, steps, keep, target, lead = arguments
        rows, columns, depth = cgutils.unpack_tuple(builder, sizes)
        down, across = cgutils.unpack_tuple(builder, steps)
        firsts = [number(first) for first in range(0, _ROWS, _LANES)]
        inside = [builder.icmp_signed("<", number(j), columns) for j in range(_COLUMNS)]
        # A column beyond the edge reads the first one again, and is not stored.
        offsets = [
            builder.select(inside[j], builder.mul(number(j), across), number(0)) for j in range(_COLUMNS)
        ]
        for j in range(_COLUMNS):
            for first in (*firsts, number(_ROWS - 1)):
                emit.prefetch(target, builder.add(builder.mul(number(j), lead), first))
        sums = [[cgutils.alloca_once_value(builder, _VECTOR(None)) for _ in firsts] for _ in offsets]
        with cgutils.for_range(builder, depth) as loop:
            start, row = builder.mul(loop.index, number(_ROWS)), builder.mul(loop.index, down)
            parts = [emit.load(left, builder.add(start, first), number(_LANES)) for first in firsts]
            for offset, column in zip(offsets, sums, strict=True):
                factor = emit.spread(builder.load(emit.item(right, builder.add(row, offset))))
                for part, total in zip(parts, column, strict=True):
                    builder.store(
                        emit.call("llvm.fma.v8f64", _VECTOR, part, factor, builder.load(total)), total
                    )
        for j, column in enumerate(sums):
            with builder.if_then(inside[j], likely=True):
                for first, total in zip(firsts, column, strict=True):
                    index, count = builder.add(builder.mul(number(j), lead), first), builder.sub(rows, first)
                    old = emit.load(target, index, builder.select(keep, count, number(0)))
                    emit.store(target, index, count, builder.fsub(old, builder.load(total)))
        return context.get_dummy_value()

    triple, pair = (types.UniTuple(types.intp, count) for count in (3, 2))
    return types.none(triple, strip, B, pair, types.boolean, C, types.intp), generate


@kernel(inline=True, internal=True, allocates=False)
def _copy_strip(form: int, A: Any, lda: int, i: int, rows: int, start: int, depth: int, strip: Any) -> None:
    # Of a symmetric factor, each row is read along itself from the diagonal on.
    stored = depth if form == AS_STORED else 0 if form == TRANSPOSE else min(depth, i + rows - start)
    for p in range(depth if rows < _ROWS else stored):
        _copy_column(at(A, (start + p) * lda + i), rows if p < stored else 0, at(strip, p * _ROWS))
    for r in range(0 if form == AS_STORED else rows):
        row = at(A, (i + r) * lda + start)
        for p in range(0 if form == TRANSPOSE else max(0, i + r - start), depth):
            strip[p * _ROWS + r] = row[p]


@kernel(internal=True, allocates=False)
def subtract(
    halt: Any, form: int, lower: bool, m: int, n: int, k: int,
    A: Any, lda: int, B: Any, down: int, across: int, keep: bool, C: Any, ldc: int,
) -> None:  # fmt: skip
    """C <- keep C - A B, where B[p, j] lies at p `down` + j `across`, and C is m by n.

    With `lower`, what lies above C's diagonal may be left out.
    """
    strip = _stack_memory(C)
    band, copied = at(strip, _ROWS * _DEPTH), m > _MANY_ROWS and across == 1
    for first in range(0, n, _BAND):
        stop = min(n, first + _BAND)
        for start in range(0, max(k, 1), _DEPTH):
            depth = min(_DEPTH, k - start)
            for p in range(depth if copied else 0):
                for j in range(first, stop, _ROWS):
                    target = at(band, (j - first) * depth + p * _ROWS)
                    _copy_column(at(B, (start + p) * down + j), stop - j, target)
            for i in range(first if lower else 0, m, _ROWS):
                if halt[0]:
                    return
                rows = min(_ROWS, m - i)
                _copy_strip(form, A, lda, i, rows, start, depth, strip)
                for j in range(first, min(stop, i + rows) if lower else stop, _COLUMNS):
                    right, steps = at(B, start * down + j * across), (down, across)
                    if copied:
                        right, steps = at(band, (j - first - j % _ROWS) * depth + j % _ROWS), (_ROWS, 1)
                    corner = at(C, j * ldc + i)
                    _subtract_tile(
                        (rows, stop - j, depth), strip, right, steps, keep or start > 0, corner, ldc
                    )
