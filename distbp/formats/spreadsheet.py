"""Columns of numbers as people type them and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distbp.errors import InputError
from distbp.formats.extensions import PathLike
from distbp.formats.files import fault, quoted, read_whole, write_text
from distbp.formats.numbers import Numbers, not_a_number, parse_numbers

# What starts like a number, or stands for a missing one, is data: a damaged value is never taken for a name.
_DATA = re.compile(r"(?i)[-+\u2212$\u20ac]*(?:[.,]?\d|(?:nan|inf(?:inity)?|#?n/?a|null|none|#\S+[!?])(?!\S))")
# Neither a spreadsheet's #DIV/0! nor a column headed # is a comment.
_COMMENT = re.compile(r"[#%](?<!\S.)(?![A-Z/0]+[!?]|N/A|[,;]).*")
_QUOTED = re.compile(r'"[^"\n]*"')
_SPACED_NAME = re.compile(r' *"[^"]*" +[^\s,]')
_ROW_NAME = re.compile(r' *"[^"]*"(?: +[^\s,;]|[\t,;][^"])')
_GROUPED = re.compile(r"(?:\s*+\d{1,3}+(?: \d{3}+)++(?:[.,]\d++)?+[ \t]*+(?:\n|\Z))++\s*+")
_ONE_COLUMN = re.compile(r"(?:[ \t]*+(?:[-+]?\d++(?:,\d++)?+(?:[eE][-+]?\d++)?+)?+[ \t]*+(?:\n|\Z))*+")
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r\n]")
_PLAIN_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")
_INDEX_NAMES = {"#", "i", "id", "idx", "index", "node", "nr", "row", "unnamed: 0", "vertex"}
_SUMMARIES = {"total", "totals", "grand total", "sum", "mean", "average"}


def read_columns(path: PathLike) -> tuple[NDArray[np.float64], Numbers]:
    """Return the columns of values, without titles, header, labels or row numbers, and their lines."""
    text = read_whole(path)
    text = _COMMENT.sub("", text) if "#" in text or "%" in text else text
    last = text[-100_000:].rstrip().rpartition("\n")[2]
    tail = _QUOTED.sub("", last).lstrip(" ")
    delimiter = next((mark for mark in ";\t" if mark in tail), " " if _SPACED_NAME.match(last) else ",")
    try:
        headers, line, body = _split_header(path, text, delimiter)
        if delimiter == "," and "," in body and max(map(len, headers), default=0) < 2:
            delimiter = _comma_role(path, line, body, bool(headers))
        if delimiter not in body and len(headers[-1] if headers else ()) == 1:
            headers = [headers[-1][0].split()]
        headers = _over_row_names(headers, body, delimiter)
        names, body = _plain_cells(path, line, body, delimiter, list(zip_longest(*headers, fillvalue="")))
    except csv.Error as error:
        raise InputError(f"{path} is not a sound table: {error}") from None
    if (at := body.find("#")) >= 0:
        raise fault(path, line + body.count("\n", 0, at), not_a_number(body[at:].split(maxsplit=1)[0]))
    numbers = parse_numbers(_with_decimal_points(path, line, body), path, line)
    if not len(numbers.values):
        raise InputError(f"{path} holds no column of numbers")
    width = int(numbers.ends[np.argmax(numbers.ends > 0)])
    table = numbers.rows(width, f"{width} number{'s' * (width > 1)}, as on line {numbers.line(0)}")
    counted = len(table) > 2 and (table[:, 0] == np.arange(1, len(table) + 1)).all()
    if counted and len(names) == width - 1 > 0 and not _GROUPED.fullmatch(body):
        names = [("",), *names]  # R's write.table, without quotes
    if len(names) == 1 < min(table.shape):
        raise numbers.fault(0, f"there are {width} columns here, but the header names 1")
    return _without_row_numbers(numbers, table, names), numbers


def write_csv(path: PathLike, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write rows whose text cells have been through `as_text`."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(header)
    writer.writerows(rows)
    write_text(path, buffer.getvalue())


def as_text(name: str) -> str:
    """Put an apostrophe before a name that a spreadsheet would run as a formula."""
    name = name.replace("\r", "\n")
    return "'" + name if _FORMULA.match(name) and not _PLAIN_NUMBER.fullmatch(name) else name


def _split_header(path: PathLike, text: str, delimiter: str) -> tuple[list[list[str]], int, str]:
    """Return the widest of the rows above the data, in lower case, the data's first line, and the data."""
    headers: list[list[str]] = []
    for line, found in enumerate(re.finditer(r".*\n?", text), 1):
        # The csv module limits a cell's length, and a vector may be one long line.
        cells = _trimmed(next(csv.reader([found[0][:100_000]], delimiter=delimiter), []))
        # pandas numbers its columns after an empty cell above the index.
        from_pandas = not headers and len(cells) > 1 and cells == ["", *map(str, range(len(cells) - 1))]
        if any(map(_DATA.match, cells)) and not from_pandas:
            widest = max(map(len, headers), default=0)
            return [row for row in headers if len(row) == widest], line, text[found.start() :]
        headers += [[cell.lower() for cell in cells]] if cells else []
    raise InputError(f"{path} holds no numbers")


def _over_row_names(headers: list[list[str]], body: str, delimiter: str) -> list[list[str]]:
    """Give an empty name to the quoted row names of R's ``write.table``, which has none above them."""
    first = body[:100_000].partition("\n")[0]
    if not _ROW_NAME.match(first):
        return headers
    width = len(_trimmed(next(csv.reader([first], delimiter=delimiter, skipinitialspace=delimiter == " "))))
    if not headers and delimiter == " ":
        return [[""] * width]
    return [["", *headers[-1]]] if headers and len(headers[-1]) == width - 1 else headers


def _comma_role(path: PathLike, line: int, body: str, named: bool) -> str:
    """Return the delimiter of data whose commas may be decimal marks."""
    if not _ONE_COLUMN.fullmatch(body):
        return ","
    if named:
        return ";"
    k, row = next((k, row) for k, row in enumerate(body.split("\n")) if "," in row)
    cause = "could be one number with a decimal comma or two numbers; add a header that names each column"
    raise fault(path, line + k, f"{quoted(row.strip())} {cause}")


def _plain_cells(
    path: PathLike, line: int, body: str, delimiter: str, names: list[tuple[str, ...]]
) -> tuple[list[tuple[str, ...]], str]:
    """Return the names of the columns of numbers, and those set apart by spaces on their original lines."""
    if delimiter not in body and '"' not in body:
        return names, body
    first = body[:100_000].partition("\n")[0].split(delimiter)
    gaps = ('"', " ", delimiter * 2, delimiter + "\n", "\n" + delimiter)
    if all(map(_DATA.match, first)) and len(names) <= len(first) and not any(gap in body for gap in gaps):
        return names, body.replace(delimiter, " ")
    if delimiter == "\t" and not names and all(map(_DATA.match, filter(str.strip, first))):
        return names, body
    lines = csv.reader(body.split("\n"), delimiter=delimiter, skipinitialspace=delimiter != "\t")
    rows = {}
    for cells in lines:
        if row := _trimmed(cells):
            rows[line + lines.line_num - 1] = row
    kept = _columns_of_numbers(list(rows.values())[:1000], names)
    plain = [""] * lines.line_num
    for at, row in rows.items():
        plain[at - line] = " ".join([_cell(path, at, row, k) for k in kept])
    at, last = rows.popitem()
    for label in _SUMMARIES.intersection(cell.lower().rstrip(":") for cell in last):
        raise fault(path, at, f"the row {label!r} sums up the others and is no entry; remove it")
    return [names[k] for k in kept if k < len(names)], "\n".join(plain)


def _trimmed(row: list[str]) -> list[str]:
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _columns_of_numbers(rows: list[list[str]], names: list[tuple[str, ...]]) -> list[int]:
    """Leave out the columns that are mostly words, and the margins that have neither a name nor values."""
    kept = []
    for k in range(max(len(names), *map(len, rows))):
        cells = [row[k] for row in rows if k < len(row) and row[k]]
        data = sum(bool(_DATA.match(cell)) for cell in cells)
        if 2 * data >= len(cells) and (cells or (k < len(names) and any(names[k]))):
            kept.append(k)
    return kept


def _cell(path: PathLike, line: int, row: list[str], k: int) -> str:
    if k >= len(row) or not row[k]:
        raise fault(path, line, f"cell {k + 1} is empty")
    if " " in row[k] or row[k][0] in "#%":
        raise fault(path, line, not_a_number(row[k]))
    return row[k]


def _with_decimal_points(path: PathLike, line: int, body: str) -> str:
    if "," not in body:
        return body
    # 1,234 may be a thousand and more. One comma that cannot group thousands settles it for the file.
    if "." not in body and re.search(r"(?<!\d)0,|\d{4},|,(?!\d{3}(?!\d))", body):
        return body.replace(",", ".")
    k, word = next((k, word) for k, row in enumerate(body.split("\n")) for word in row.split() if "," in word)
    cause = "is ambiguous: write numbers with a decimal point and without grouping thousands"
    raise fault(path, line + k, f"{quoted(word)} {cause}")


def _without_row_numbers(
    numbers: Numbers, table: NDArray[np.float64], names: list[tuple[str, ...]]
) -> NDArray[np.float64]:
    rows, width = table.shape
    # pandas and R leave the name above their index empty.
    named = [k for k, name in enumerate(names[:width]) if _INDEX_NAMES & {*name} or not (k or any(name))]
    counted = table[:, named[0] if named else 0]
    wrong = np.flatnonzero(counted != np.arange(rows) + (counted[0] == 1))
    if named and width == 1 and not len(wrong) and rows > 2:
        raise numbers.fault(0, "there are row numbers here but no values")
    if named and width > 1:
        for row in wrong[:1]:
            raise numbers.fault(row * width, "the rows' numbers must count up from 0 or 1 without a gap")
        return np.delete(table, named[0], axis=1)
    if width > 1 and rows > 2 and not len(wrong):
        cause = "the first column counts the rows; head it 'index' if that is all it does, or save as .mtx"
        raise numbers.fault(0, cause)
    return table
