"""Making and saving figures."""

import io
import warnings
from typing import Any

from distbp.formats.extensions import PICTURE, PathLike, checked_extension
from distbp.formats.files import writing

try:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("distbp.plots needs Matplotlib: pip install matplotlib") from error

BLUE, ORANGE, GREY = "#2a6fb0", "#e8833a", "#8a8a8a"
PANEL = (5.6, 4.2)

# Keywords under which text is drawn as it is. Matplotlib would otherwise typeset "$5 or $10" as a formula.
VERBATIM: dict[str, Any] = {"parse_math": False, "usetex": False}


class Picture(Figure):
    """A figure that a notebook shows without pyplot."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def new_figure(width: float = PANEL[0], height: float = PANEL[1]) -> Figure:
    return Picture(figsize=(width, height), dpi=110, layout="constrained")


def panel(ax: Axes | None, title: str) -> tuple[Any, Axes]:
    """Return the figure and the axes to draw in, titled."""
    ax = new_figure().add_subplot() if ax is None else ax
    ax.set_title(label(title, 80), loc="left", fontsize=11, **VERBATIM)
    ax.spines[["top", "right"]].set_visible(False)
    return ax.figure, ax


def label(name: object, longest: int = 24) -> str:
    """Return a user's name for a thing as one short line."""
    text = "".join(letter if letter.isprintable() else " " for letter in str(name))
    return text if len(text) <= longest else text[: longest - 1] + "\u2026"


def save(figure: Figure, path: PathLike) -> None:
    """Write a figure as ``.png``, ``.svg`` or ``.pdf``, atomically."""
    kind = checked_extension(path, PICTURE)
    with writing(path) as stream, warnings.catch_warnings(record=True) as caught:
        figure.savefig(stream, format=kind[1:])
    # Matplotlib warns once for every letter that its font lacks.
    causes = {
        "the font lacks some letters of the names" if "Glyph" in str(w.message) else str(w.message)
        for w in caught
    }
    for cause in sorted(causes):
        warnings.warn(f"{path}: {cause}", stacklevel=2)
