"""Matrix Market files, read strictly and a piece at a time."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, issparse

from distbp.errors import InputError
from distbp.formats.entries import assembled, check_shape, mirrored
from distbp.formats.extensions import PathLike, compression
from distbp.formats.files import PIECE, fault, quoted, reading, require_text, writing
from distbp.formats.numbers import Numbers, number_lines, parse_numbers

_LAYOUTS = ("coordinate", "array")
_FIELD_WIDTHS = {"real": 1, "double": 1, "integer": 1, "unsigned-integer": 1, "complex": 2, "pattern": 0}
_SYMMETRIES = ("general", "symmetric", "skew-symmetric", "hermitian")
_IF_WHOLE = "if it holds the whole matrix, change the header to 'general'"


@dataclass(frozen=True)
class _Header:
    axes: tuple[str, ...]
    """Those along which an entry gives its place; none in an array file."""
    field: str
    symmetry: str
    shape: tuple[int, int]
    entries: int
    line: int

    @property
    def sparse(self) -> bool:
        return bool(self.axes)


def read_matrix_market(path: PathLike) -> Any:
    """Return a coordinate file as a ``csr_array`` and an array file as a dense array."""
    with reading(path) as stream:
        header = _read_header(stream, path)
        parts = [_entries(header, numbers, table) for numbers, table in _tables(stream, path, header)]
    columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
    parts.clear()
    return _sparse(path, header, columns) if header.sparse else _dense(header, *columns)


def write_matrix_market(path: PathLike, matrix: Any) -> None:
    """Write a sparse matrix in coordinates, one triangle if it is symmetric, or a real array of two axes."""
    with writing(path) as stream:
        if issparse(matrix):
            from scipy.io import mmwrite

            symmetric = matrix.shape[0] == matrix.shape[1] and not (matrix != matrix.T).nnz
            # Given a stream that has `seek`, SciPy uses it, which a compressor refuses.
            mmwrite(
                SimpleNamespace(write=stream.write), matrix, symmetry="symmetric" if symmetric else "general"
            )
            return
        field = "real" if matrix.dtype.kind == "f" else "integer"
        stream.write(
            f"%%MatrixMarket matrix array {field} general\n{len(matrix)} {matrix.shape[1]}\n".encode()
        )
        for column in matrix.T:
            for start in range(0, len(column), PIECE):
                stream.write(number_lines(column[start : start + PIECE]))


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


def _banner(path: PathLike, line: int, words: list[str]) -> tuple[bool, bool, str, str]:
    if len(words) == 3 and words[0] == "vector":
        words = [*words, "general"]
    for k, known in enumerate((("matrix", "vector"), _LAYOUTS, tuple(_FIELD_WIDTHS), _SYMMETRIES)):
        if k >= len(words) or words[k] not in known:
            found = quoted(words[k]) if k < len(words) else "nothing"
            raise fault(path, line, f"expected {' or '.join(known)} in the header, found {found}")
    if words[1:3] == ["array", "pattern"]:
        raise fault(path, line, "an array file needs values, so its field cannot be 'pattern'")
    return words[0] == "vector", words[1] == "coordinate", words[2], words[3]


def _sized(numbers: Numbers, vector: bool, sparse: bool, field: str, symmetry: str) -> _Header:
    axes = ("row",) if vector and len(numbers.values) != 2 + sparse else ("row", "column")
    names = [f"{axis}s" for axis in axes] + ["entries"] * sparse
    numbers.rows(len(names), _counted(names))
    sizes = numbers.whole(slice(None), "a size").tolist()
    rows, columns = sizes[0], sizes[1] if len(axes) == 2 else 1
    if symmetry != "general" and rows != columns:
        raise numbers.fault(0, f"a {symmetry} matrix must be square, not {rows} x {columns}")
    if sparse:
        entries = sizes[-1]
    elif symmetry == "general":
        entries = rows * columns
    else:
        entries = rows * (rows + (-1 if symmetry == "skew-symmetric" else 1)) // 2
    check_shape(f"{numbers.path}, line {numbers.first_line}", (rows, columns), entries)
    if (
        os.path.isfile(numbers.path)
        and not compression(numbers.path)
        and entries > os.path.getsize(numbers.path)
    ):
        raise numbers.fault(0, f"the header claims {entries:,} entries, more than the file can hold")
    return _Header(axes * sparse, field, symmetry, (rows, columns), entries, numbers.first_line)


def _counted(names: list[str]) -> str:
    return f"{len(names)} number{'s' * (len(names) > 1)} ({', '.join(names)})"


def _tables(
    stream: IO[str], path: PathLike, header: _Header
) -> Iterator[tuple[Numbers, NDArray[np.float64]]]:
    """Yield the entries, one a row, in at least one piece."""
    names = [*header.axes, *["value", "imaginary part"][: _FIELD_WIDTHS[header.field]]]
    line, found, more = header.line + 1, 0, True
    while more:
        text = stream.read(PIECE)
        rest = stream.readline(PIECE)
        if len(rest) == PIECE:
            raise fault(path, line + text.count("\n"), f"this line is longer than {PIECE:,} characters")
        numbers = parse_numbers(text + rest, path, line)
        table = numbers.rows(len(names), _counted(names))
        if found + len(table) > header.entries:
            cause = f"there are more than the {header.entries:,} entries that line {header.line} declares"
            cause += f"; {_IF_WHOLE}" * (header.symmetry != "general")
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
    for axis, name in enumerate(header.axes):
        given, side = table[:, axis].copy(), header.shape[axis]
        index = given.clip(1, max(side, 1)).astype(np.int32)
        for k in np.flatnonzero((index != given) | (side == 0))[:1]:
            cause = f"{name} {given[k]:.15g} does not exist: Matrix Market counts them from 1, here to {side}"
            raise numbers.fault(k * width, cause)
        indices.append(index - 1)
    if len(indices) == 1:
        indices.append(np.zeros_like(indices[0]))
    return [*indices, values]


def _sparse(path: PathLike, header: _Header, entries: list[NDArray[Any]]) -> csr_array:
    def blame(entry: int, cause: str) -> InputError:
        return fault(path, _line_of(path, entry), f"{cause}; {_IF_WHOLE}")

    matrix = assembled(entries, header.shape, header.symmetry, blame)
    if header.field == "pattern":
        matrix.data[:] = 1.0
    return matrix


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
    matrix[columns, rows] = mirrored(values, header.symmetry)
    matrix[rows, columns] = values
    return matrix
