"""Plain text for the terminal. Names from users' files are shown, never interpreted."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import click


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def notify(message: str) -> None:
    """Print a message on standard error."""
    click.echo("\n".join(map(printable, f"distbp: {message}".split("\n"))), err=True)


def print_fields(fields: Mapping[str, Any]) -> None:
    """Print a label and a value on each line, leaving out the values that are None."""
    print_table([(label, value) for label, value in fields.items() if value is not None])


def print_table(rows: Iterable[Sequence[Any]]) -> None:
    """Print rows in aligned columns: floats to four digits, truth values as yes and no."""
    cells = [[_cell(value) for value in row] for row in rows]
    widths: dict[int, int] = {}
    for row in cells:
        for k, cell in enumerate(row[:-1]):
            widths[k] = max(widths.get(k, 0), _width(cell))
    for row in cells:
        padded = [cell + " " * (widths[k] - _width(cell)) for k, cell in enumerate(row[:-1])]
        click.echo("  ".join(padded + row[-1:]).rstrip())


def _cell(value: Any) -> str:
    value = value.item() if hasattr(value, "item") else value
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.4g}"
    return f"{value:,}" if isinstance(value, int) else printable(str(value))


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else not unicodedata.combining(c) for c in text)
