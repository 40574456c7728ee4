"""Tables of cases as spreadsheets save them: a column for each variable, and a row for each case."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable

import numpy as np

from distbp.discrete.model.cases import from_columns
from distbp.discrete.model.network import Model
from distbp.errors import InputError
from distbp.formats.extensions import PathLike
from distbp.formats.files import fault, quoted, read_whole

# How R, pandas, databases and spreadsheets write a missing value.
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "<na>", "?"}
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,(\d{1,2}|\d{4,})")
_HEADER_WITHIN = 20


def read_cases(path: PathLike, model: Model) -> np.ndarray:
    """Read a CSV file as state indices, cases by variables, with -1 for an empty cell.

    The header names variables, and a cell a state. Commas, semicolons or tabs set them apart.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> model = Model({"rain": ["no", "yes"], "grass": ["dry", "wet"]}, [])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = pathlib.Path(folder, "cases.csv").write_text("grass;rain\\nwet;\\ndry;no\\n")
    ...     read_cases(f"{folder}/cases.csv", model).tolist()
    [[-1, 1], [0, 0]]
    """
    lines = io.StringIO(read_whole(path)).readlines()
    variables = _spellings(map(model.name, range(model.n_variables)))
    try:
        above, delimiter = _header(path, lines[:_HEADER_WITHIN], variables)
        reader = csv.reader(
            lines[above:], delimiter=delimiter, skipinitialspace=delimiter != "\t", strict=True
        )
        header = [cell.strip() for cell in next(reader)]
        found = [(above + reader.line_num, row) for row in reader]
    except csv.Error as error:
        raise InputError(f"{path} is not a sound table: {error}") from None
    # A case without observations still has its delimiters, so a blank line is one only under one column.
    rows = {line: row or [""] for line, row in found if len(header) == 1 or row[1:] or "".join(row).strip()}
    named = max(k for k, name in enumerate(header) if name) + 1
    for line, row in rows.items():
        if len(row) < named or any(cell.strip() for cell in row[named:]):
            raise fault(path, line, f"there are {len(row)} cells here, but the header names {named}")
    if not rows:
        raise InputError(f"{path} holds no cases below its header")
    columns, numbers = [], list(rows)
    for k, (name, cells) in enumerate(zip(header, zip(*rows.values(), strict=False), strict=False)):
        codes: dict[str, int] = {}
        coded = np.array([codes.setdefault(cell, len(codes)) for cell in cells])
        if name:
            known = _spelled(name, variables)
            states = _spellings(model.state_names(known) if known else ())
            columns.append((known or name, coded, [_meant(cell, states) for cell in codes]))
        # pandas and R leave the name above their index empty.
        elif any(map(str.strip, codes)) and any(header[:k]):
            raise fault(path, above + 1, f"column {k + 1} has values but no name")
    try:
        return from_columns(model, len(rows), columns, lambda case: f"line {numbers[case]}")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip().removeprefix("'")).casefold()


def _spellings(names: Iterable[str]) -> dict[str, str | None]:
    """Map each name to itself, and its form without case to it, unless another name has that form too."""
    exact = {name: name for name in names}
    folded: dict[str, str | None] = {}
    for name in exact:
        folded[_folded(name)] = None if _folded(name) in folded else name
    return folded | exact


def _spelled(cell: str, spellings: dict[str, str | None]) -> str | None:
    return spellings.get(cell) or spellings.get(cell.strip()) or spellings.get(_folded(cell))


def _header(path: PathLike, lines: list[str], variables: dict[str, str | None]) -> tuple[int, str]:
    """Return the number of lines above the first that names variables, and its delimiter."""

    def names(place: tuple[int, str]) -> int:
        cells = next(csv.reader([lines[place[0]]], delimiter=place[1], skipinitialspace=place[1] != "\t"), [])
        return sum(bool(_spelled(cell, variables)) for cell in cells)

    for above in range(len(lines)):
        best = max(((above, delimiter) for delimiter in ",;\t"), key=names)
        if names(best):
            return best
    first = quoted("".join(lines[:1]).strip())
    raise fault(
        path,
        1,
        f"{first} is no header: it must name variables, such as {next(filter(None, variables.values()))!r}",
    )


def _meant(cell: str, states: dict[str, str | None]) -> str | None:
    """Undo what a spreadsheet does to a state's name. A cell that is a name always stands for that state."""
    text = cell.strip()
    if (state := _spelled(cell, states)) or text.casefold() in _MISSING:
        return state
    text = text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text
    return re.sub(r"^(\d+)\.0+$", r"\1", text)
