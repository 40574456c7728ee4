"""Harwell-Boeing and Rutherford-Boeing files: compressed columns in Fortran's fixed-width fields.

SciPy's reader takes only real unsymmetric matrices whose fields do not touch.
"""

import re
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from distbp.errors import InputError
from distbp.formats.entries import assembled, check_shape
from distbp.formats.extensions import PathLike
from distbp.formats.files import fault, quoted, read_whole
from distbp.formats.numbers import Numbers, parse_numbers

_SYMMETRIES = {"u": "general", "r": "general", "s": "symmetric", "h": "hermitian", "z": "skew-symmetric"}
_TYPE = re.compile(r"(?i)\s*([rcipq])([urshz])([ae])(\s.*)")
_FORMAT = re.compile(r"(?i)\((?:(-?\d)P,?)?([1-9]\d{0,3})?\(?([IEDFG])S?([1-9]\d{0,2})(?:\.(\d+))?(?:E\d)?\)")
# Fortran drops the letter from an exponent of three digits, and may write a blank for its plus sign.
_BLANK_SIGN = re.compile("[EeDd] ")
_BARE_EXPONENT = re.compile(r"[-+](?<=[\d.].)")


class _Format(NamedTuple):
    per_line: int
    width: int
    implied_point: bool
    scaled: bool


def read_harwell_boeing(path: PathLike) -> csr_array:
    lines = read_whole(path).rstrip().split("\n")
    at = next((k for k, line in enumerate(lines[2:], 2) if _TYPE.fullmatch(line)), None)
    if at is None:
        raise fault(path, 3, "expected the matrix's type and size, such as 'RSA 48 48 224 0'")
    field, symmetry, shape, count = _described(path, at + 1, lines[at])
    cards = parse_numbers(lines[at - 1], path, at).values
    formats = _formats(path, at + 2, "".join(lines[at + 1 : at + 2]), 2 + (field not in "pq"))
    at += 2 + (len(cards) > 4 and cards[4] > 0)
    sections = []
    for form, size in zip(formats, (shape[1] + 1, count, count * (1 + (field == "c"))), strict=False):
        stop = at - size // -form.per_line
        sections.append(_section(path, at + 1, lines[at:stop], form, size))
        at = stop
    starts = sections[0].whole(slice(None), "a column's start")
    for k in np.flatnonzero(np.diff(starts, prepend=1, append=count + 1) < 0)[:1]:
        raise sections[0].fault(k, f"the columns' starts must rise from 1 to {count + 1}")
    if (starts[0], starts[-1]) != (1, count + 1):
        raise sections[0].fault(0, f"the columns' starts must run from 1 to {count + 1}")
    rows = sections[1].whole(slice(None), "a row")
    for k in np.flatnonzero((rows < 1) | (rows > shape[0]))[:1]:
        raise sections[1].fault(k, f"row {rows[k]} does not exist: they count from 1, here to {shape[0]}")
    values = np.ones(count) if field in "pq" else sections[2].values
    columns = np.repeat(np.arange(shape[1], dtype=np.int32), np.diff(starts))
    entries = [(rows - 1).astype(np.int32), columns, values.view(np.complex128) if field == "c" else values]

    def blame(entry: int, cause: str) -> InputError:
        return sections[1].fault(
            entry, f"{cause}; if it holds the whole matrix, make the type's middle letter U"
        )

    return assembled(entries, shape, symmetry, blame)


def _described(path: PathLike, line: int, text: str) -> tuple[str, str, tuple[int, int], int]:
    found = _TYPE.fullmatch(text.lower())
    assert found
    if found[3] == "e":
        raise fault(path, line, "these are unassembled elements; sum them, and save that with write_matrix")
    sizes = parse_numbers(found[4], path, line).whole(slice(None), "a size").tolist()
    if len(sizes) < 3:
        raise fault(path, line, "expected the numbers of rows, columns and entries after the type")
    shape, symmetry = (sizes[0], sizes[1]), _SYMMETRIES[found[2]]
    if symmetry != "general" and shape[0] != shape[1]:
        raise fault(path, line, f"a {symmetry} matrix must be square, not {shape[0]} x {shape[1]}")
    check_shape(f"{path}, line {line}", shape, sizes[2])
    return found[1], symmetry, shape, sizes[2]


def _formats(path: PathLike, line: int, text: str, count: int) -> list[_Format]:
    found = _FORMAT.findall("".join(text.split()))[:count]
    if len(found) < count:
        cause = f"expected {count} Fortran formats, such as (16I5) or (4E20.12), found {quoted(text.strip())}"
        raise fault(path, line, cause)
    return [
        _Format(
            int(repeats or 1),
            int(width),
            letter not in "iI" and int(decimals or 0) > 0,
            bool(int(scale or 0)),
        )
        for scale, repeats, letter, width, decimals in found
    ]


def _section(path: PathLike, line: int, lines: list[str], form: _Format, count: int) -> Numbers:
    widths = np.minimum(form.per_line, count - form.per_line * np.arange(len(lines)))
    text, numbers = "\n".join(lines), None
    with suppress(InputError):
        numbers = parse_numbers(text, path, line)
    # In most files the fields do not touch, and need not be cut apart line by line.
    if numbers is None or not np.array_equal(numbers.ends[: len(lines)], np.cumsum(widths)):
        lines = [
            _fields(text, form.width, fields) for text, fields in zip(lines, widths.tolist(), strict=True)
        ]
        text = _BARE_EXPONENT.sub(r"E\g<0>", "\n".join(lines))
        numbers = parse_numbers(text, path, line)
    if len(numbers.values) != count:
        cause = f"expected {count:,} numbers from here, found {len(numbers.values):,}; is the file cut short?"
        raise fault(path, line, cause)
    for needed, marks, what in ((form.implied_point, ".", "point"), (form.scaled, "EeDd", "exponent")):
        if needed and sum(map(text.count, marks)) < count:
            for k, word in enumerate(text.split()):
                if numbers.values[k] and not any(mark in word for mark in marks):
                    cause = f"has no {what}, so Fortran would rescale it and other readers would not; add one"
                    raise numbers.fault(k, f"{quoted(word)} {cause}")
    return numbers


def _fields(text: str, width: int, count: int) -> str:
    """Return a line's `count` numbers with spaces between them."""
    # Some writers, SciPy among them, do not keep to the widths that they declare.
    if len(text.split()) == count and not _BLANK_SIGN.search(text):
        return text
    return " ".join(
        [text[start : start + width].replace(" ", "") for start in range(0, count * width, width)]
    )
