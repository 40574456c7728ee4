"""Columns of numbers as people type them and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distbp.errors import InputError
from distbp.formats.extensions import PathLike
from distbp.formats.files import fault, quoted, read_whole, write_text
from distbp.formats.numbers import Numbers, not_a_number, parse_numbers

# What starts like a number, or stands for a missing one, is data: a damaged first value is not a header.
_DATA = re.compile(r"(?i)[-+\u2212($\u20ac]*([.,]?\d\S*|nan|inf(inity)?|#?n/?a|null|none|#\S+[!?])$")
_CELL_BREAK = re.compile(r'[\s;"]+|,(?!\d)|(?<!\d),')
_INDEX_NAMES = {"", "#", "i", "id", "idx", "index", "no", "node", "nr", "row", "unnamed: 0", "vertex"}
# Neither a spreadsheet's #DIV/0! nor a column headed # is a comment.
_COMMENT = re.compile(r"[#%](?<!\S.)(?![A-Z/0]+[!?]|N/A|[,;]).*")
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r\n]")
_PLAIN_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")


def read_columns(path: PathLike) -> tuple[NDArray[np.float64], Numbers]:
    """Return the columns of values, without titles, header, row labels or row numbers, and their lines."""
    text = read_whole(path)
    header, line, body = _split_header(path, _COMMENT.sub("", text) if "#" in text or "%" in text else text)
    if (at := body.find("#")) >= 0:
        raise fault(path, line + body.count("\n", 0, at), not_a_number(body[at:].split(maxsplit=1)[0]))
    names = header.split()
    if any(mark in body for mark in ',;"\t'):
        names, body = _plain_cells(path, header, line, body)
    numbers = parse_numbers(body, path, line)
    if not len(numbers.values):
        raise InputError(f"{path} holds no numbers")
    width = int(numbers.ends[np.argmax(numbers.ends > 0)])
    table = numbers.rows(width, f"{width} number{'s' * (width > 1)}, as on line {numbers.line(0)}")
    if len(names) == 1 < min(table.shape):
        raise numbers.fault(0, f"there are {width} columns here, but the header names 1")
    return _without_row_numbers(numbers, table, names), numbers


def write_csv(path: PathLike, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write rows whose text cells have been through `as_text`."""
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows([header, *rows])
    write_text(path, buffer.getvalue())


def as_text(name: str) -> str:
    """Put an apostrophe before a name that a spreadsheet would run as a formula."""
    name = name.replace("\r", "\n")
    return "'" + name if _FORMULA.match(name) and not _PLAIN_NUMBER.fullmatch(name) else name


def _split_header(path: PathLike, text: str) -> tuple[str, int, str]:
    """Return the last line above the data, the data's first line, and the data."""
    header, line = "", 1
    for found in re.finditer(r".*\n?", text):
        cells = [cell for cell in _CELL_BREAK.split(found[0]) if cell]
        # pandas names its columns 0, 1, ... after an empty cell above the index.
        from_pandas = re.fullmatch(r",0(,\d+)*", found[0].strip())
        if cells and not from_pandas and _is_data(found[0], cells, text[found.end() : found.end() + 200]):
            return header, line, text[found.start() :]
        header, line = found[0].rstrip("\n") if cells else header, line + 1
    raise InputError(f"{path} holds no numbers")


def _is_data(line: str, cells: list[str], following: str) -> bool:
    if all(_DATA.match(cell) for cell in cells):
        return True
    # A label and values. A title such as "Run 3" looks the same, but the next row then has no label.
    delimited = re.split(r"[;\t,]", line.strip().rstrip(";,").replace('"', ""))
    values = delimited[1:] or cells[1:]
    labelled = re.match(r'\s*"?[^\W\d].*[;\t, ]"?[-+.]?\d', following) or not following.strip()
    return bool(values and labelled and all(_DATA.match(cell.strip()) for cell in values))


def _plain_cells(path: PathLike, header: str, line: int, body: str) -> tuple[list[str], str]:
    """Return the column names, and the data as numbers set apart by spaces, each on its original line."""
    unquoted = re.sub(r'"[^"\n]*"', "", body)
    delimiter = next((mark for mark in ";\t," if mark in unquoted), ";")
    if delimiter == "," and "," not in header:
        delimiter = _comma_role(path, line, body, single_name=bool(header))
    try:
        names = _trimmed(next(csv.reader([header], delimiter=delimiter), []))
        gaps = ('"', " ", delimiter * 2, delimiter + "\n", "\n" + delimiter)
        if not any(gap in body for gap in gaps) and _DATA.match(body[:200].partition(delimiter)[0]):
            return names, _with_decimal_points(path, line, body.replace(delimiter, " "))
        rows = [_trimmed(row) for row in csv.reader(body.split("\n"), delimiter=delimiter, strict=True)]
    except csv.Error as error:
        raise InputError(f"{path} is not a sound table: {error}") from None
    while any(rows) and not any(row[0] for row in rows if row):
        names, rows = names[1:], [row[1:] for row in rows]
    if all(row[0][:1].isalpha() and not _DATA.match(row[0]) and len(row) > 1 for row in rows if row):
        names, rows = names[1:], [row[1:] for row in rows]
    # Without a header, tabs may be mere white space.
    if delimiter != "\t" or len(names) > 1:
        _check_cells(path, line, rows)
    return names, _with_decimal_points(path, line, "\n".join([" ".join(row) for row in rows]))


def _trimmed(row: list[str]) -> list[str]:
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _check_cells(path: PathLike, line: int, rows: list[list[str]]) -> None:
    for k, row in enumerate(rows):
        if not all(row):
            raise fault(path, line + k, f"cell {row.index('') + 1} is empty")
        for cell in row:
            if " " in cell:
                raise fault(path, line + k, not_a_number(cell))


def _comma_role(path: PathLike, line: int, body: str, *, single_name: bool) -> str:
    """Return the delimiter of data whose commas may be decimal marks."""
    if not re.fullmatch(r"(?:[ \t]*+(?:[-+]?\d++(?:,\d++)?+(?:[eE][-+]?\d++)?+)?+[ \t]*+(?:\n|\Z))*+", body):
        return ","
    if single_name:
        return ";"
    k, row = next((k, row) for k, row in enumerate(body.split("\n")) if "," in row)
    cause = "could be one number with a decimal comma or two numbers; add a header that names each column"
    raise fault(path, line + k, f"{quoted(row.strip())} {cause}")


def _with_decimal_points(path: PathLike, line: int, body: str) -> str:
    if "," not in body:
        return body
    # 1,234 may be a thousand and more. One comma that cannot group thousands settles it for the file.
    decimal = re.search(r"(?<!\d)0,|\d{4},|,(?!\d{3}(?!\d))", body)
    if decimal and "." not in body:
        return body.replace(",", ".")
    k, word = next((k, word) for k, row in enumerate(body.split("\n")) for word in row.split() if "," in word)
    cause = "is ambiguous: write numbers with a decimal point and without grouping thousands"
    raise fault(path, line + k, f"{quoted(word)} {cause}")


def _without_row_numbers(
    numbers: Numbers, table: NDArray[np.float64], names: list[str]
) -> NDArray[np.float64]:
    if table.shape[1] == 1:
        return table
    first, name = table[:, 0], names[0].strip().lower() if names else None
    counting = first[0] in (0, 1) and bool((np.diff(first) == 1).all())
    if name in _INDEX_NAMES and not counting:
        row = np.argmax(np.diff(first) != 1) + 1 if first[0] in (0, 1) else 0
        raise numbers.fault(row * table.shape[1], "the rows' numbers must count up from 0 or 1 without a gap")
    if name in _INDEX_NAMES:
        return table[:, 1:]
    if counting and len(table) > 2:
        cause = "the first column counts the rows; head it 'index' if that is all it does, or save as .mtx"
        raise numbers.fault(0, cause)
    return table
