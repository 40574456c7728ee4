"""Dense products in tiles, so that work on a large front can stop within a few hundredths of a second.

Matrices are column-major, each given by a pointer and its leading dimension. One that fits a tile takes one
call of BLAS; with `WIDE`, the kernels of `registers` do all the work instead. Once `halt[0]` is set, the
functions return with the product unfinished.
"""

from typing import Any

from distbp.gaussian.methods.cholesky.blas import LEFT, LOWER, PLAIN, TRANSPOSED, gemm, symm, syrk
from distbp.gaussian.methods.cholesky.registers import AS_STORED, SYMMETRIC, TRANSPOSE, WIDE, subtract
from partitioners._core.jit import kernel
from partitioners._core.pointers import at

TILE = 768


@kernel(internal=True)
def subtract_product(
    halt: Any, form_a: int, form_b: int, m: int, n: int, k: int,
    A: Any, lda: int, B: Any, ldb: int, beta: float, C: Any, ldc: int,
) -> None:  # fmt: skip
    """C <- beta C - A B, where C is m by n, and each factor is in `PLAIN` or `TRANSPOSED` form."""
    if WIDE:
        form = AS_STORED if form_a == PLAIN else TRANSPOSE
        down, across = (1, ldb) if form_b == PLAIN else (ldb, 1)
        subtract(halt, form, False, m, n, k, A, lda, B, down, across, beta != 0, C, ldc)
        return
    for j in range(0, n, TILE):
        for i in range(0, m, TILE):
            for p in range(0, k, TILE):
                if halt[0]:
                    return
                a = at(A, p * lda + i if form_a == PLAIN else i * lda + p)
                b = at(B, j * ldb + p if form_b == PLAIN else p * ldb + j)
                rows, columns, depth = min(TILE, m - i), min(TILE, n - j), min(TILE, k - p)
                c = at(C, j * ldc + i)
                gemm(form_a, form_b, rows, columns, depth, -1.0, a, lda, b, ldb, 1.0 if p else beta, c, ldc)


@kernel(internal=True)
def subtract_square(halt: Any, n: int, k: int, A: Any, lda: int, beta: float, C: Any, ldc: int) -> None:
    """C <- beta C - A A' in the lower triangle, where A is n by k."""
    if WIDE:
        subtract(halt, AS_STORED, True, n, n, k, A, lda, A, lda, 1, beta != 0, C, ldc)
        return
    for j in range(0, n, TILE):
        width, corner = min(TILE, n - j), at(C, j * ldc + j)
        for p in range(0, k, TILE):
            if halt[0]:
                return
            a = at(A, p * lda + j)
            syrk(LOWER, PLAIN, width, min(TILE, k - p), -1.0, a, lda, 1.0 if p else beta, corner, ldc)
        rest = n - j - width
        if rest:
            lower, upper, below = at(A, j + width), at(A, j), at(corner, width)
            subtract_product(
                halt, PLAIN, TRANSPOSED, rest, width, k, lower, lda, upper, lda, beta, below, ldc
            )


@kernel(internal=True)
def negated_symmetric_product(
    halt: Any, m: int, n: int, S: Any, lds: int, B: Any, ldb: int, C: Any, ldc: int
) -> None:
    """C <- -S B, where the lower triangle of the symmetric S is stored, and B is m by n <= `TILE`."""
    if WIDE:
        subtract(halt, SYMMETRIC, False, m, n, m, S, lds, B, 1, ldb, False, C, ldc)
        return
    for i in range(0, m, TILE):
        if halt[0]:
            return
        rows, corner, c = min(TILE, m - i), at(S, i * lds + i), at(C, i)
        symm(LEFT, LOWER, rows, n, -1.0, corner, lds, at(B, i), ldb, 0.0, c, ldc)
        if m > TILE:
            subtract_product(halt, PLAIN, PLAIN, rows, n, i, at(S, i), lds, B, ldb, 1.0, c, ldc)
            below, later = at(corner, rows), at(B, i + rows)
            subtract_product(
                halt, TRANSPOSED, PLAIN, rows, n, m - i - rows, below, lds, later, ldb, 1.0, c, ldc
            )
