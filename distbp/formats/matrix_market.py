"""Matrix Market files, read strictly and a piece at a time."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, issparse

from distbp.errors import InputError
from distbp.formats.extensions import PathLike, is_compressed
from distbp.formats.files import PIECE, fault, quoted, reading, require_text, writing
from distbp.formats.numbers import Numbers, number_lines, parse_numbers

MAX_SIDE = 2**31 - 1
# An empty row costs memory but no text, so beyond this many rows a file must have entries to show for them.
MAX_HOLLOW_SIDE = 1 << 24
_ROWS_PER_ENTRY = 16

_LAYOUTS = ("coordinate", "array")
_FIELD_WIDTHS = {"real": 1, "double": 1, "integer": 1, "unsigned-integer": 1, "complex": 2, "pattern": 0}
_SYMMETRIES = ("general", "symmetric", "skew-symmetric", "hermitian")


@dataclass(frozen=True)
class _Header:
    sparse: bool
    field: str
    symmetry: str
    shape: tuple[int, int]
    entries: int
    line: int


def read_matrix_market(path: PathLike) -> Any:
    """Return a coordinate file as a ``csr_array`` and an array file as a dense array."""
    with reading(path) as stream:
        header = _read_header(stream, path)
        parts = [_entries(header, numbers, table) for numbers, table in _tables(stream, path, header)]
    columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
    parts.clear()
    return _sparse(path, header, *columns) if header.sparse else _dense(header, *columns)


def write_matrix_market(path: PathLike, matrix: Any) -> None:
    """Write a sparse matrix in coordinates, one triangle if it is symmetric, or a real array of two axes."""
    with writing(path) as stream:
        if issparse(matrix):
            from scipy.io import mmwrite

            symmetric = matrix.shape[0] == matrix.shape[1] and not (matrix != matrix.T).nnz
            mmwrite(stream, matrix, symmetry="symmetric" if symmetric else "general")
            return
        field = "real" if matrix.dtype.kind == "f" else "integer"
        stream.write(
            f"%%MatrixMarket matrix array {field} general\n{len(matrix)} {matrix.shape[1]}\n".encode()
        )
        for column in matrix.T:
            for start in range(0, len(column), PIECE):
                stream.write(number_lines(column[start : start + PIECE]))


def check_shape(place: str, shape: tuple[int, ...], entries: int) -> None:
    """Refuse a sparse shape that would take memory out of all proportion to the file."""
    if max(shape) > MAX_SIDE:
        raise InputError(f"{place}: a side of {max(shape):,} is beyond the limit of {MAX_SIDE:,}")
    if max(shape) > max(MAX_HOLLOW_SIDE, _ROWS_PER_ENTRY * entries):
        raise InputError(
            f"{place}: a side of {max(shape):,} with only {entries:,} entries is refused; above "
            f"{MAX_HOLLOW_SIDE:,} the limit is {_ROWS_PER_ENTRY} rows for each entry"
        )


def _read_header(stream: IO[str], path: PathLike) -> _Header:
    kind = None
    for line, text in enumerate(iter(lambda: stream.readline(PIECE), ""), 1):
        require_text(path, text)
        words = text.lower().split()
        if kind is None and words and words[0].lstrip("%") == "matrixmarket":
            kind = _banner(path, line, words[1:])
        elif words and words[0][0] not in "%#":
            if kind is None:
                raise fault(path, line, f"expected '%%MatrixMarket matrix ...', found {quoted(text.strip())}")
            return _sized(parse_numbers(text, path, line), *kind)
    raise InputError(f"{path} is empty, or ends before the line that gives the matrix's size")


def _banner(path: PathLike, line: int, words: list[str]) -> tuple[bool, str, str]:
    for k, known in enumerate((("matrix",), _LAYOUTS, tuple(_FIELD_WIDTHS), _SYMMETRIES)):
        if k >= len(words) or words[k] not in known:
            found = quoted(words[k]) if k < len(words) else "nothing"
            raise fault(path, line, f"expected {' or '.join(known)} in the header, found {found}")
    if words[1:3] == ["array", "pattern"]:
        raise fault(path, line, "an array file needs values, so its field cannot be 'pattern'")
    return words[1] == "coordinate", words[2], words[3]


def _sized(numbers: Numbers, sparse: bool, field: str, symmetry: str) -> _Header:
    numbers.rows(2 + sparse, "3 numbers (rows, columns, entries)" if sparse else "2 numbers (rows, columns)")
    rows, columns, *declared = numbers.whole(slice(None), "a size").tolist()
    if symmetry != "general" and rows != columns:
        raise numbers.fault(0, f"a {symmetry} matrix must be square, not {rows} x {columns}")
    if sparse:
        entries = declared[0]
    elif symmetry == "general":
        entries = rows * columns
    else:
        entries = rows * (rows + (-1 if symmetry == "skew-symmetric" else 1)) // 2
    check_shape(f"{numbers.path}, line {numbers.first_line}", (rows, columns), entries)
    # Deflate packs at most 1032 bytes into one.
    room = os.path.getsize(numbers.path) * (1032 if is_compressed(numbers.path) else 1)
    if entries > room and os.path.isfile(numbers.path):
        raise numbers.fault(0, f"the header claims {entries:,} entries, more than the file can hold")
    return _Header(sparse, field, symmetry, (rows, columns), entries, numbers.first_line)


def _tables(
    stream: IO[str], path: PathLike, header: _Header
) -> Iterator[tuple[Numbers, NDArray[np.float64]]]:
    """Yield the entries, one a row, in at least one piece."""
    names = ["row", "column"] * header.sparse + ["value", "imaginary part"][: _FIELD_WIDTHS[header.field]]
    line, found, more = header.line + 1, 0, True
    while more:
        text = stream.read(PIECE)
        rest = stream.readline(PIECE)
        if len(rest) == PIECE:
            raise fault(path, line + text.count("\n"), f"this line is longer than {PIECE:,} characters")
        numbers = parse_numbers(text + rest, path, line)
        table = numbers.rows(len(names), f"{len(names)} number{'s' * (len(names) > 1)} ({', '.join(names)})")
        if found + len(table) > header.entries:
            cause = f"there are more than the {header.entries:,} entries that line {header.line} declares"
            raise numbers.fault((header.entries - found) * len(names), cause)
        yield numbers, table
        line, found, more = line + len(numbers.ends) - 1, found + len(table), len(text) == PIECE
    if found < header.entries:
        cause = (
            f"{header.entries:,} entries are declared, but the file ends after {found:,}; is it cut short?"
        )
        raise fault(path, header.line, cause)


def _entries(header: _Header, numbers: Numbers, table: NDArray[np.float64]) -> list[NDArray[Any]]:
    width = table.shape[1]
    if header.field == "complex":
        values = table[:, -2] + 1j * table[:, -1]
    else:
        values = np.ones(len(table)) if header.field == "pattern" else table[:, -1].copy()
    if "integer" in header.field:
        for k in np.flatnonzero(values != np.floor(values))[:1]:
            raise numbers.fault(k * width, f"the header says 'integer', but this value is {values[k]}")
    if not header.sparse:
        return [values]
    indices = []
    for axis, name in enumerate(("row", "column")):
        given, side = table[:, axis].copy(), header.shape[axis]
        index = given.clip(1, max(side, 1)).astype(np.int32)
        for k in np.flatnonzero((index != given) | (side == 0))[:1]:
            cause = f"{name} {given[k]:.15g} does not exist: Matrix Market counts them from 1, here to {side}"
            raise numbers.fault(k * width, cause)
        indices.append(index - 1)
    return [*indices, values]


def _mirrored(values: NDArray[Any], symmetry: str) -> NDArray[Any]:
    return -values if symmetry == "skew-symmetric" else values.conj() if symmetry == "hermitian" else values


def _sparse(path: PathLike, header: _Header, rows: Any, columns: Any, values: Any) -> csr_array:
    if header.symmetry != "general":
        lower, upper = rows > columns, rows < columns
        if lower.any() and upper.any():
            _refuse_both_triangles(path, header, rows, columns)
        off = lower | upper
        stored = rows, columns, values
        mirror = columns[off], rows[off], _mirrored(values[off], header.symmetry)
        # With the lower triangle first, a sorted file gives sorted rows.
        halves = (mirror, stored) if upper.any() else (stored, mirror)
        rows, columns, values = map(np.concatenate, zip(*halves, strict=True))
    matrix = csr_array((values, (rows, columns)), shape=header.shape)
    if header.field == "pattern":
        matrix.data[:] = 1.0
    return matrix


def _refuse_both_triangles(path: PathLike, header: _Header, rows: Any, columns: Any) -> None:
    keys = np.maximum(rows, columns).astype(np.int64) * header.shape[0] + np.minimum(rows, columns)
    for entry in np.flatnonzero((rows < columns) & np.isin(keys, keys[rows > columns]))[:1]:
        i, j = rows[entry] + 1, columns[entry] + 1
        raise fault(
            path,
            _line_of(path, entry),
            f"both ({i}, {j}) and ({j}, {i}) are stored, but a {header.symmetry} file holds one triangle; "
            "if it holds the whole matrix, change the header to 'general'",
        )


def _line_of(path: PathLike, entry: int) -> int:
    with reading(path) as stream:
        for numbers, table in _tables(stream, path, _read_header(stream, path)):
            if entry < len(table):
                return numbers.line(entry * table.shape[1])
            entry -= len(table)
    raise InputError(f"{path} changed while it was read")


def _dense(header: _Header, values: NDArray[Any]) -> NDArray[Any]:
    if header.symmetry == "general":
        return values.reshape(header.shape, order="F")
    matrix = np.zeros(header.shape, values.dtype)
    columns, rows = np.triu_indices(header.shape[0], header.symmetry == "skew-symmetric")
    matrix[columns, rows] = _mirrored(values, header.symmetry)
    matrix[rows, columns] = values
    return matrix
