"""Check and normalise the caller's matrix and vectors, once, at the edge.

A clean CSR matrix costs one pass and no copy. Anything else takes the slower route through SciPy, which
repairs what is harmless and names what is not.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from distbp.errors import InputError
from distbp.gaussian.matrix import EPSILON, Matrix, Rows, Vector
from distbp.gaussian.scan import oversized_entry, scan

MAX_ENTRIES = 2**31 - 1

# Assembly in another order moves an entry by a few hundred roundings of its row's scale, seldom more.
_ASYMMETRY_FLOAT64 = 1e-11
_ASYMMETRY_ROUNDINGS = 64


class IndefiniteError(InputError):
    """The matrix has a negative eigenvalue. `evidence` says how that was found."""

    def __init__(self, evidence: str, kind: str = "indefinite") -> None:
        super().__init__(f"the matrix is {kind}, not positive definite: {evidence}")
        self.evidence, self.kind = evidence, kind


class AsymmetricError(InputError):
    """The matrix differs from its transpose by more than rounding."""


def check_matrix(A: Any, copy: bool = False, minors: bool = True) -> Matrix:
    """Return `A` as a checked `Matrix`, or raise an `InputError` that names the cause and the entry.

    Without `copy` it may share the caller's memory, and is good only while the caller cannot change that.
    Without `minors`, an entry may be too large for the matrix to be positive definite.
    """
    if isinstance(A, Matrix):
        return A
    csr = _as_csr(A)
    if copy and csr is A:
        csr = csr.copy()
    rounding = max(EPSILON, float(np.finfo(csr.dtype).eps)) if csr.dtype.kind == "f" else EPSILON
    matrix = _inspect(Rows.of(csr.indptr, csr.indices[: csr.nnz], csr.data[: csr.nnz]), rounding, minors)
    if matrix is not None:
        return matrix
    given = _canonical(csr)
    symmetric = _symmetric_part(given, rounding)
    _check_diagonal(symmetric)
    matrix = _inspect(Rows.of(symmetric.indptr, symmetric.indices, symmetric.data), rounding, minors)
    assert matrix is not None
    if symmetric is given:
        return matrix
    return replace(matrix, given=Rows.of(given.indptr, given.indices, given.data))


def with_stored_zeros(matrix: Matrix, A: Any) -> Matrix:
    """Return the checked form of `A` with the zeros that `A` stores, and their mirror images, put back."""
    if not sp.issparse(A):
        return matrix
    given = A.tocsr()
    if given.nnz == matrix.nnz and given.data[: given.nnz].all() and given.has_canonical_format:
        return matrix
    stored = sp.csr_array(
        (np.ones(given.nnz), given.indices[: given.nnz], given.indptr), given.shape, copy=True
    )
    stored.sum_duplicates()
    pattern = stored + stored.T
    return on_pattern(matrix, replace(matrix, rows=Rows.of(pattern.indptr, pattern.indices, pattern.data)))


def on_pattern(matrix: Matrix, pattern: Matrix) -> Matrix:
    """Return `matrix` with the entries of `pattern`, storing zeros where it has none of its own."""
    if matrix.size != pattern.size:
        raise InputError(f"the new matrix has {matrix.size} rows, but the solver's has {pattern.size}")
    if all(map(np.array_equal, matrix.rows[:2], pattern.rows[:2])):
        return matrix
    old, new = _keys(pattern), _keys(matrix)
    outside = np.flatnonzero(~np.isin(new, old, assume_unique=True))
    if outside.size:
        entry = _entry(matrix.to_scipy(), *divmod(int(new[outside[0]]), matrix.size))
        raise InputError(
            f"the new matrix has another pattern: {entry}, which was not stored; make a new Solver"
        )
    values = np.zeros(len(old))
    values[np.searchsorted(old, new)] = matrix.rows.data
    return replace(matrix, rows=Rows.of(*pattern.rows[:2], values))


def _keys(matrix: Matrix) -> NDArray[np.int64]:
    return np.repeat(np.arange(matrix.size) * matrix.size, np.diff(matrix.rows.indptr)) + matrix.rows.indices


def check_vectors(values: Any, size: int, name: str) -> Vector:
    """Return a finite float64 array of shape (size,) or (size, k); it may be the caller's own memory."""
    array = _as_array(values.toarray() if sp.issparse(values) else values, name)
    _check_real(array, name)
    if array.ndim not in (1, 2) or array.shape[0] != size:
        found = f"length {len(array)}" if array.ndim == 1 else f"shape {array.shape}"
        raise InputError(f"{name} has {found}, but the matrix has {size} rows")
    array = array.astype(np.float64, copy=False)
    finite = np.isfinite(array)
    if not finite.all():
        place = tuple(np.argwhere(~finite)[0])
        raise InputError(f"{name} is not finite: {name}[{', '.join(map(str, place))}] = {array[place]}")
    return array


def _as_array(values: Any, name: str) -> NDArray[Any]:
    if np.ma.is_masked(values):
        raise InputError(f"{name} has masked entries; fill them in first")
    try:
        array = np.asarray(values)
        return array.astype(np.float64) if array.dtype == object and array.ndim else array
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not an array of real numbers: {error}") from None


def _check_real(array: Any, name: str) -> None:
    if array.dtype.kind == "c":
        entries = sp.coo_array(array.imag)
        found = np.flatnonzero(entries.data)
        if not found.size:
            raise InputError(f"{name} has a complex type, with no imaginary part; pass its .real")
        place = ", ".join(str(axis[found[0]]) for axis in entries.coords)
        raise InputError(
            f"{name} is complex: entry [{place}] has the imaginary part {entries.data[found[0]]:g}; "
            "only real systems are supported"
        )
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold real numbers, not {array.dtype}")


def _as_csr(A: Any) -> Any:
    if callable(getattr(A, "matrix", None)):  # a problem of the gallery
        A = A.matrix()
    if hasattr(A, "adjacency"):
        raise InputError("the matrix is a graph; distbp.laplacian or distbp.gaussian_field builds its matrix")
    array: Any = A if sp.issparse(A) else _as_array(A, "the matrix")
    if array.ndim == 0:
        advice = "; distbp.read_matrix reads files" if isinstance(A, str) or hasattr(A, "__fspath__") else ""
        raise InputError(f"the matrix must be SciPy sparse or a 2-D array, not {type(A).__name__}{advice}")
    if array.ndim != 2 or array.shape[0] != array.shape[1]:
        raise InputError(f"the matrix is not square: its shape is {' x '.join(map(str, array.shape))}")
    if array.shape[0] == 0:
        raise InputError("the matrix is empty: its shape is 0 x 0")
    _check_real(array, "the matrix")
    if not sp.issparse(array):
        # SciPy takes neither half precision nor the other byte order, which FITS and netCDF files have.
        native = array.dtype.newbyteorder("=")
        return sp.csr_array(array.astype(np.float32 if native == np.float16 else native, copy=False))
    if max(array.shape[0], array.nnz) > MAX_ENTRIES:
        raise InputError(f"the matrix has more than {MAX_ENTRIES:,} rows or entries; use a sharded problem")
    if array.format == "coo" and array.dtype.kind != "f":
        # Duplicates are summed in the matrix's own type, and small integers would wrap.
        array = sp.coo_array((array.data.astype(np.float64), array.coords), shape=array.shape)
    return array.tocsr()


def _inspect(rows: Rows, rounding: float, minors: bool) -> Matrix | None:
    """Return the checked matrix, or None if it needs repair or has a fault that is yet to be named."""
    found = scan(rows, rounding)
    if found is None:
        return None
    matrix, dominated = found
    if minors and not dominated:
        _check_minors(matrix)
    return matrix


def _canonical(csr: Any) -> sp.csr_array:
    """Return a float64 copy with sorted columns, duplicates summed and zeros dropped."""
    try:
        parts = csr.data.astype(np.float64), csr.indices.copy(), csr.indptr.copy()
        copy = sp.csr_array(parts, shape=csr.shape)
        copy.check_format(full_check=True)
    except ValueError as error:
        raise InputError(f"the matrix's index arrays are damaged: {error}") from None
    copy.sum_duplicates()
    copy.eliminate_zeros()
    bad = np.flatnonzero(~np.isfinite(copy.data))
    if bad.size:
        raise InputError(f"the matrix is not finite: {_entry(copy, *_place(copy, bad[0]))}")
    return copy


def _symmetric_part(given: sp.csr_array, rounding: float) -> sp.csr_array:
    transposed = given.T.tocsr()
    difference = given - transposed
    if not difference.nnz:
        return given
    tolerance = max(_ASYMMETRY_FLOAT64, _ASYMMETRY_ROUNDINGS * rounding)
    root, entries = np.sqrt(np.abs(given.diagonal())), difference.tocoo()
    with np.errstate(divide="ignore", over="ignore"):
        relative = np.abs(entries.data) / root[entries.row] / root[entries.col]
    worst = int(np.argmax(relative))
    if relative[worst] > tolerance:
        i, j = entries.row[worst], entries.col[worst]
        triangular = not sp.triu(given, 1).nnz or not sp.tril(given, -1).nnz
        advice = "; it holds one triangle only, so add the other" if triangular else ""
        raise AsymmetricError(
            f"the matrix is not symmetric: {_entry(given, i, j)} but {_entry(given, j, i)} "
            f"(counting from 0){advice}"
        )
    symmetric = given * 0.5 + transposed * 0.5
    symmetric.eliminate_zeros()
    return symmetric


def _check_diagonal(csr: sp.csr_array) -> None:
    diagonal = csr.diagonal()
    if (diagonal < 0).any():
        i = int(np.argmax(diagonal < 0))
        evidence = f"it has the negative diagonal entry {_entry(csr, i, i)} (counting from 0)"
        if (diagonal > 0).any():
            raise IndefiniteError(evidence)
        raise IndefiniteError(
            f"{evidence} and no positive one; if it is negative definite, solve -A x = -b",
            kind="negative definite or indefinite",
        )
    hollow = np.flatnonzero((diagonal == 0) & (np.diff(csr.indptr) > 0))
    if hollow.size:
        i = hollow[0]
        raise IndefiniteError(
            f"it has a zero diagonal entry A[{i}, {i}] in a row that holds "
            f"{_entry(csr, i, csr.indices[csr.indptr[i]])} (counting from 0)"
        )


def _check_minors(matrix: Matrix) -> None:
    position = oversized_entry(matrix)
    if position is not None:
        csr = matrix.to_scipy()
        i, j = _place(csr, position)
        raise IndefiniteError(
            f"{_entry(csr, i, j)} exceeds the geometric mean of {_entry(csr, i, i)} and {_entry(csr, j, j)} "
            "in size (counting from 0)"
        )


def _place(csr: sp.csr_array, position: int) -> tuple[int, int]:
    return int(np.searchsorted(csr.indptr, position, side="right")) - 1, int(csr.indices[position])


def _entry(csr: sp.csr_array, i: int, j: int) -> str:
    return f"A[{i}, {j}] = {csr[i, j]:.15g}"
