"""Check and normalise the caller's rows and vectors, whole or block by block.

Clean rows cost one pass and no copy. Anything else takes the slower route through SciPy, which repairs what
is harmless and names what is not.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from distbp.arrays import as_array
from distbp.errors import InputError
from distbp.gaussian.errors import AsymmetricError, IndefiniteError
from distbp.gaussian.matrix.blocks import ALONE, BlockMatrix, alone, extended_rows
from distbp.gaussian.matrix.layout import Layout, grouped
from distbp.gaussian.matrix.mirror import nearly_symmetric, symmetric_part
from distbp.gaussian.matrix.null_space import NullSpace
from distbp.gaussian.matrix.rows import EPSILON, Rows, Vector, read_only, rows_of
from distbp.gaussian.matrix.scan import Tally, first_oversized, scan
from distbp.runtime.block import Block, Step
from distbp.runtime.collectives import allreduce, alltoall
from partitioners.graph import for_scipy

MAX_ENTRIES = 2**31 - 1

# Assembly in another order moves an entry by a few hundred roundings of its row's scale, seldom more.
_ASYMMETRY_FLOAT64 = 1e-11
_ASYMMETRY_ROUNDINGS = 64
# From this many entries on, a kernel that spares the copies of SciPy's route is worth its loading.
_LARGE = 50_000


class Profile(NamedTuple):
    """What every block, and the driver, know of the whole matrix."""

    size: int
    tally: Tally
    rounding: float
    """The epsilon of the caller's type."""
    floats: bool = False
    """Whether it has a `NullSpace`."""
    dirichlet: str = ""
    """If Dirichlet rows make it asymmetric, a pair of entries that shows this."""

    def require_symmetric(self) -> None:
        """Refuse Dirichlet rows, which only a solve can take."""
        if self.dirichlet:
            raise AsymmetricError(
                f"the matrix is not symmetric: {self.dirichlet} (counting from 0). Only a solve takes rows "
                "that hold just their diagonal entry; for anything else, clear their columns too"
            )

    @property
    def entries(self) -> int:
        """The number of stored entries."""
        return self.tally.entries


@dataclass(frozen=True, eq=False)
class Matrix:
    """A block's share of a checked matrix, or all of one.

    `local` is finite, with sorted columns and no duplicates. Its diagonal is positive, or zero in an empty
    row. Its pattern is symmetric, and so are its values: exactly, or in a whole matrix to a few roundings.
    """

    local: BlockMatrix
    profile: Profile
    given: BlockMatrix | None
    """The caller's values, where they were not quite symmetric. A whole one may lack mirror images."""
    null_space: NullSpace | None = None
    fixed: NDArray[np.intp] | None = None
    """The own Dirichlet rows, which hold only their diagonal entry. In `local` so do their columns."""

    @property
    def rows(self) -> Rows:
        """The square part among the own nodes."""
        return self.local.own

    @property
    def diagonal(self) -> Vector:
        """The own nodes' diagonal entries."""
        return self.local.diagonal

    @property
    def size(self) -> int:
        """The number of own nodes."""
        return self.local.size

    @property
    def nnz(self) -> int:
        """The number of entries in `rows`."""
        return len(self.rows.data)

    def to_scipy(self) -> sp.csr_array:
        """Return a read-only SciPy view of `rows`."""
        return self.rows.to_scipy()


def check_matrix(
    A: Any, copy: bool = False, minors: bool = True, zeros: bool = False, dirichlet: bool = False
) -> Matrix:
    """Return all of `A` as a checked `Matrix`, or raise an `InputError` that names the cause and the entry.

    Without `copy` it may share the caller's memory, and is good only while the caller cannot change that.
    With `dirichlet` it may have `Matrix.fixed` rows. See `check_rows` for the rest.
    """
    if isinstance(A, Matrix):
        return A
    csr = _as_csr(A)
    if copy and csr is A:
        csr = csr.copy()
    layout = Layout((0, csr.shape[0]), 0)
    matrix = alone(check_rows(ALONE, [rows_of(csr)], layout, rounding_of(csr), minors, zeros))
    if not dirichlet:
        matrix.profile.require_symmetric()
    return matrix


def check_rows(
    block: Block, pieces: list[Rows], layout: Layout, rounding: float, minors: bool, zeros: bool
) -> Step[Matrix]:
    """Check consecutive pieces of a block's rows, with global columns, and empty the list.

    With `zeros`, stored zeros stay in the pattern, with their mirror images. Without `minors`, an entry may
    be too large for the matrix to be positive definite.
    """
    matrix, anchored = yield from check_entries(block, pieces, layout, rounding, minors, zeros)
    return (yield from with_null_space(block, matrix, anchored))


def check_entries(
    block: Block, pieces: list[Rows], layout: Layout, rounding: float, minors: bool, zeros: bool
) -> Step[tuple[Matrix, NDArray[np.bool_]]]:
    """Do as `check_rows` but for the null space, and also return `Findings.anchored`."""
    given, fixed, dirichlet = None, None, ""
    tally, found = yield from scan(block, pieces, layout, rounding)
    if tally.faults or (tally.zeros and not zeros):
        first = layout.own.start
        for k, rows in enumerate(pieces):
            pieces[k] = rows_of(canonical(rows, first, layout.total, zeros))
            first += len(rows.indptr) - 1
        tally, found = yield from scan(block, pieces, layout, rounding)
    large = block.count == len(pieces) == 1 and tally.entries > _LARGE and not tally.faults
    large = large and bool(found.diagonal.all())
    if large and tally.imbalance % 2**64 and nearly_symmetric(pieces[0], found.diagonal):
        given = BlockMatrix.whole(pieces[0], read_only(found.diagonal, np.float64))
    elif tally.faults or tally.imbalance % 2**64:
        if large and (parts := symmetric_part(pieces[0], found.diagonal, _allowed_asymmetry(rounding))):
            pieces[0], given = parts[0], BlockMatrix.whole(parts[1], read_only(found.diagonal, np.float64))
        else:
            given, fixed, dirichlet = yield from _symmetrise(block, pieces, layout, rounding)
            yield from _check_diagonal(block, pieces[0], layout)
        tally, found = yield from scan(block, pieces, layout, rounding)
    if block.count == 1 and len(pieces) == 1:
        local = BlockMatrix.whole(pieces.pop(), read_only(found.diagonal, np.float64))
    else:
        local = layout.block(pieces)
    if minors and tally.undominated:
        yield from _check_minors(block, local)
    profile = Profile(layout.total, tally, rounding, dirichlet=dirichlet)
    return Matrix(local, profile, given, fixed=fixed), found.anchored


def with_null_space(block: Block, matrix: Matrix, anchored: NDArray[np.bool_]) -> Step[Matrix]:
    """Complete what `check_entries` returned. It is cheapest once the blocks have few links between them."""
    profile = matrix.profile
    space = profile.tally.unanchored and (
        yield from NullSpace.find(block, matrix.local, anchored, profile.rounding)
    )
    return replace(matrix, profile=profile._replace(floats=True), null_space=space) if space else matrix


def on_pattern(matrix: Matrix, pattern: Matrix) -> Matrix:
    """Return a whole `matrix` with the entries of `pattern`, storing zeros where it has none of its own."""
    if all(map(np.array_equal, matrix.rows[:2], pattern.rows[:2])):
        return matrix

    def keys(rows: Rows) -> Any:
        return rows.entry_rows() * np.int64(matrix.size) + rows.indices

    old, new = keys(pattern.rows), keys(matrix.rows)
    for k in np.flatnonzero(~np.isin(new, old, assume_unique=True))[:1]:
        entry = _entry(*divmod(int(new[k]), matrix.size), matrix.rows.data[k])
        raise InputError(
            f"the new matrix has another pattern: {entry}, which was not stored; make a new Solver"
        )

    def spread(whole: BlockMatrix) -> BlockMatrix:
        values = np.zeros(len(old))
        values[np.searchsorted(old, keys(whole.own))] = whole.own.data
        return replace(whole, own=pattern.rows.with_values(values))

    return replace(matrix, local=spread(matrix.local), given=matrix.given and spread(matrix.given))


def check_vectors(values: Any, size: int, name: str) -> Vector:
    """Return a finite float64 array of shape (size,) or (size, k); it may be the caller's own memory."""
    array = real_array(values.toarray() if sp.issparse(values) else values, name)
    if array.ndim not in (1, 2) or array.shape[0] != size:
        found = f"length {len(array)}" if array.ndim == 1 else f"shape {array.shape}"
        raise InputError(f"{name} has {found}, but the matrix has {size} rows")
    return finite(array.astype(np.float64, copy=False), name)


def finite(array: Vector, name: str, first: int = 0) -> Vector:
    """Return `array`, whose rows are counted from `first`, or name an entry that is not finite."""
    sound = np.isfinite(array)
    if not sound.all():
        place = np.argwhere(~sound)[0]
        index = ", ".join(map(str, [first + place[0], *place[1:]]))
        raise InputError(f"{name} is not finite: {name}[{index}] = {array[tuple(place)]}")
    return array


def real_array(values: Any, name: str) -> Any:
    """Return `values` as a sparse or dense array of real numbers."""
    array = values if sp.issparse(values) else as_array(values, name, "biufc")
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
    return array


def _as_csr(A: Any) -> Any:
    if callable(getattr(A, "matrix", None)):  # a problem of the gallery
        A = A.matrix()
    if hasattr(A, "adjacency"):
        raise InputError("the matrix is a graph; distbp.laplacian or distbp.gaussian_field builds its matrix")
    if not (sp.issparse(A) or isinstance(A, list | tuple) or np.ndim(A)):
        advice = "; distbp.read_matrix reads files" if isinstance(A, str) or hasattr(A, "__fspath__") else ""
        raise InputError(f"the matrix must be SciPy sparse or a 2-D array, not {type(A).__name__}{advice}")
    array = real_array(A, "the matrix")
    if array.ndim != 2 or array.shape[0] != array.shape[1]:
        raise InputError(f"the matrix is not square: its shape is {' x '.join(map(str, array.shape))}")
    if array.shape[0] == 0:
        raise InputError("the matrix is empty: its shape is 0 x 0")
    return compressed(array)


def compressed(array: Any) -> Any:
    """Return a real 2-D array, sparse or dense, in compressed rows of its own type."""
    if not sp.issparse(array):
        return sp.csr_array(for_scipy(array))
    if max(array.shape[0], array.nnz) > MAX_ENTRIES:
        raise InputError(f"the matrix has more than {MAX_ENTRIES:,} rows or entries; use a sharded problem")
    if array.format == "coo" and array.dtype.kind != "f":
        # Duplicates are summed in the matrix's own type, and small integers would wrap.
        array = sp.coo_array((array.data.astype(np.float64), array.coords), shape=array.shape)
    return array.tocsr()


def rounding_of(array: Any) -> float:
    """Return the epsilon of the type in which an array's entries were computed."""
    return max(EPSILON, float(np.finfo(array.dtype).eps)) if array.dtype.kind == "f" else EPSILON


def canonical(rows: Rows, first: int, columns: int, zeros: bool) -> sp.csr_array:
    """Return a finite copy of the rows from `first` on, with sorted columns and duplicates summed."""
    try:
        parts = rows.data.copy(), rows.indices.astype(np.int32), rows.indptr.astype(np.int32)
        copy = sp.csr_array(parts, shape=(len(rows.indptr) - 1, columns))
        copy.check_format(full_check=True)
    except ValueError as error:
        raise InputError(f"the matrix's index arrays are damaged: {error}") from None
    copy.sum_duplicates()
    if not zeros:
        copy.eliminate_zeros()
    for k in np.flatnonzero(~np.isfinite(copy.data))[:1]:
        entry = _entry(first + _row_of(copy, k), copy.indices[k], copy.data[k])
        raise InputError(f"the matrix is not finite: {entry}")
    return copy


def _allowed_asymmetry(rounding: float) -> float:
    return max(_ASYMMETRY_FLOAT64, _ASYMMETRY_ROUNDINGS * rounding)


def _symmetrise(
    block: Block, pieces: list[Rows], layout: Layout, rounding: float
) -> Step[tuple[BlockMatrix | None, NDArray[np.intp] | None, str]]:
    """Put the symmetric part in the place of `pieces`, with the columns of Dirichlet rows cleared.

    Return the rows as they were, if that differs, then `Matrix.fixed` and `Profile.dirichlet`.
    """
    rows = sp.vstack([piece.to_scipy(layout.total) for piece in pieces], format="csr")
    # One complex sum puts the rows and their mirror images on one pattern. NaN keeps a stored zero in it.
    rows.data = np.where(rows.data == 0, np.nan, rows.data)
    mirrored = (yield from _transposed(block, rows, layout)).astype(complex)
    mirrored.data.imag, mirrored.data.real = mirrored.data.real, 0.0
    both = rows + mirrored
    np.nan_to_num(both.data, copy=False)
    given, mirror = (Rows.of(both.indptr, both.indices, part) for part in (both.data.real, both.data.imag))
    pieces[:] = [given]
    differs = given.data != mirror.data
    if not (yield from allreduce(block, bool(differs.any()))):
        return None, None, ""
    values = given.data * 0.5 + mirror.data * 0.5
    matrix = layout.block([given])
    root = np.sqrt(np.abs(matrix.diagonal))
    ghost_roots = yield from matrix.halo.exchange(block, root)
    places = np.flatnonzero(differs)
    i, j = given.entry_rows()[places], given.indices[places].astype(np.int64)
    inside = (layout.own.start <= j) & (j < layout.own.stop)
    slots = j - layout.own.start
    slots[~inside] = layout.size + np.searchsorted(matrix.halo.ghosts, j[~inside])
    with np.errstate(divide="ignore", over="ignore"):
        # Both ends of an entry must arrive at the same figure.
        scales = root[i] * np.append(root, ghost_roots)[slots]
        gaps = np.abs(given.data[places] - mirror.data[places]) / scales

    def worst(among: NDArray[np.bool_]) -> Step[str]:
        found = (0.0, "")
        for k in np.flatnonzero(among)[np.argsort(-gaps[among], kind="stable")[:1]]:
            row, at = layout.own.start + i[k], places[k]
            found = gaps[k], f"{_entry(row, j[k], given.data[at])} but {_entry(j[k], row, mirror.data[at])}"
        return (yield from allreduce(block, found, lambda a, b: b if b[0] > a[0] * (1 + 1e-9) else a))[1]

    wide, fixed = gaps > _allowed_asymmetry(rounding), None
    if entries := (yield from worst(wide)):
        sides = np.sign(given.indices - (layout.own.start + given.entry_rows())) * (given.data != 0)
        if not (yield from allreduce(block, np.array([(sides < 0).sum(), (sides > 0).sum()]))).all():
            raise _asymmetric(entries, "; it holds one triangle only, so add the other")
        lone = matrix.diagonal > 0
        lone[given.entry_rows()[sides != 0]] = False
        ghosts_lone = (yield from matrix.halo.exchange(block, lone.astype(np.float64))) > 0
        cleared = lone[i] | np.append(lone, ghosts_lone)[slots]
        if others := (yield from worst(wide & ~cleared)):
            raise _asymmetric(others)
        values[places[cleared]] = 0.0
        fixed = np.flatnonzero(lone)
    pieces[:] = [given.with_values(values)]
    return matrix, fixed, entries


def _asymmetric(entries: str, advice: str = "") -> AsymmetricError:
    return AsymmetricError(f"the matrix is not symmetric: {entries} (counting from 0){advice}")


def _transposed(block: Block, rows: sp.csr_array, layout: Layout) -> Step[sp.csr_array]:
    """Return the block's rows of the transpose."""
    if block.count == 1:
        return rows.T.tocsr()
    entries = rows.tocoo()
    outgoing = {
        k: (entries.col[at], entries.row[at] + layout.own.start, entries.data[at])
        for k, at in grouped(layout.owner(entries.col)).items()
    }
    incoming = yield from alltoall(block, outgoing)
    nothing = entries.col[:0], entries.row[:0], entries.data[:0]
    i, j, data = map(np.concatenate, zip(nothing, *incoming.values(), strict=True))
    return sp.csr_array((data, (i - layout.own.start, j)), shape=rows.shape)


def _check_diagonal(block: Block, rows: Rows, layout: Layout) -> Step[None]:
    first, csr = layout.own.start, rows.to_scipy(layout.total)
    diagonal = csr.diagonal(first)
    positive = yield from allreduce(block, bool((diagonal > 0).any()))
    for i in np.flatnonzero(diagonal < 0)[:1]:
        entry = _entry(first + i, first + i, diagonal[i])
        evidence = f"it has the negative diagonal entry {entry} (counting from 0)"
        if positive:
            raise IndefiniteError(evidence)
        raise IndefiniteError(
            f"{evidence} and no positive one; if it is negative definite, solve -A x = -b",
            kind="negative definite or indefinite",
        )
    for k in np.flatnonzero((diagonal[rows.entry_rows()] == 0) & (rows.data != 0))[:1]:
        i = first + _row_of(rows, k)
        raise IndefiniteError(
            f"it has a zero diagonal entry A[{i}, {i}] in a row that holds "
            f"{_entry(i, rows.indices[k], rows.data[k])} (counting from 0)"
        )


def _check_minors(block: Block, matrix: BlockMatrix) -> Step[None]:
    diagonal = np.append(matrix.diagonal, (yield from matrix.halo.exchange(block, matrix.diagonal)))
    root = np.sqrt(diagonal)
    own, ghosts = root[: matrix.size], root[matrix.size :]
    inside = first_oversized(matrix.own, own, own)
    if max(inside, first_oversized(matrix.coupling, own[matrix.boundary], ghosts)) < 0:
        return
    rows, ids = extended_rows(matrix), np.append(matrix.ids, matrix.halo.ghosts)
    k = first_oversized(rows, own, root)
    ends = _row_of(rows, k), rows.indices[k]
    first, second = (_entry(ids[end], ids[end], diagonal[end]) for end in ends)
    raise IndefiniteError(
        f"{_entry(ids[ends[0]], ids[ends[1]], rows.data[k])} exceeds the geometric mean of {first} and "
        f"{second} in size (counting from 0)"
    )


def _row_of(rows: Any, position: int) -> int:
    return int(np.searchsorted(rows.indptr, position, side="right")) - 1


def _entry(i: int, j: int, value: float) -> str:
    return f"A[{i}, {j}] = {value:.15g}"
