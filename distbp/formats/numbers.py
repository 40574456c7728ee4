"""Numbers to and from text: strict, correctly rounded, and aware of the line each came from."""

import io
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distbp.errors import InputError
from distbp.formats.extensions import PathLike
from distbp.formats.files import fault, quoted

# Below these sizes, loading the compiled scanner or SciPy's writer costs more than it saves.
SCANNER_FROM = 1 << 20
_WRITER_FROM = 50_000

# Fortran writes 4.5D+02. Python would read 1_0 as 10, so the underscore becomes something it refuses.
_SPELLING = bytes.maketrans(b"Dd_", b"ee?")
# Only at the start of a word: 50% and 1.#INF are not 50 and 1.
_COMMENT = re.compile(r"[#%](?<!\S.).*")


@dataclass(frozen=True)
class Numbers:
    """The finite numbers in some lines of a file. `ends[k]` counts those up to the end of the k-th line."""

    path: PathLike
    first_line: int
    values: NDArray[np.float64]
    ends: NDArray[np.int64]

    def line(self, index: Any) -> int:
        """Return the line of the number at `index`, or of the last number if there are fewer."""
        return self.first_line + int(np.searchsorted(self.ends, min(index, len(self.values) - 1), "right"))

    def fault(self, index: Any, cause: str) -> InputError:
        return fault(self.path, self.line(index), cause)

    def rows(self, width: int, what: str) -> NDArray[np.float64]:
        """Return the numbers as a table, given that every line with any has `width` of them."""
        counts = np.diff(self.ends, prepend=0)
        for k in np.flatnonzero((counts != width) & (counts != 0))[:1]:
            raise fault(self.path, self.first_line + k, f"expected {what}, found {counts[k]} on this line")
        return self.values.reshape(-1, width)

    def whole(self, where: Any, what: str) -> NDArray[np.int64]:
        """Return the numbers at `where`, which must be counts or indices."""
        values = self.values[where]
        for k in np.flatnonzero((values != np.floor(values)) | (values < 0) | (values > 2**53))[:1]:
            index = np.arange(len(self.values))[where][k]
            raise self.fault(index, f"expected {what}, a whole number from 0 up, found {values[k]:.15g}")
        return values.astype(np.int64)


def parse_numbers(text: str, path: PathLike, first_line: int = 1) -> Numbers:
    """Read numbers set apart by white space. ``#`` and ``%`` start comments; anything else is a fault."""
    if "#" in text or "%" in text:
        text = _COMMENT.sub("", text)
    data = text.encode(errors="surrogateescape")
    values, ends = _split_large(data) if len(data) >= SCANNER_FROM else _split_small(data)
    numbers = Numbers(path, first_line, values, ends)
    if not np.isfinite(values).all():
        index = np.argmin(np.isfinite(values))
        k = numbers.line(index) - first_line
        word = data.split(b"\n", k + 1)[k].split()[index - (ends[k - 1] if k else 0)]
        raise numbers.fault(index, not_a_number(word.decode(errors="replace")))
    return numbers


def not_a_number(word: str) -> str:
    hint = "; write decimals with a point, and set numbers apart with spaces" if "," in word else ""
    return f"{quoted(word)} is not a finite number{hint}"


def spelled(data: bytes) -> list[bytes]:
    """Split text into words for `to_floats`."""
    return data.translate(_SPELLING).split()


def to_floats(words: list[bytes]) -> NDArray[np.float64]:
    """Convert words from `spelled`. The first that is no number becomes NaN, and so do all after it."""
    values, remaining = np.full(len(words), np.nan), iter(words)
    try:
        return np.fromiter(map(float, remaining), np.float64, len(words))
    except ValueError:
        good = len(words) - sum(1 for _ in remaining) - 1
        values[:good] = to_floats(words[:good])
        return values


def _split_small(data: bytes) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    codes = np.frombuffer(b" " + data + b"\n", np.uint8)
    blank = (codes == 32) | (codes - np.uint8(9) < 5)
    starts = np.flatnonzero(blank[:-1] & ~blank[1:])
    return to_floats(spelled(data)), np.searchsorted(starts, np.flatnonzero(codes == 10))


def _split_large(data: bytes) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    from distbp.formats.scanner import scan

    values, ends, declined = scan(data)
    words = b" ".join([data[start:stop] for start, stop in declined[:, 1:].tolist()])
    values[declined[:, 0]] = to_floats(spelled(words))
    return values, ends


def number_lines(values: NDArray[Any]) -> bytes:
    """Return each number on a line of its own, in the fewest digits that read back to the same value."""
    if values.size < _WRITER_FROM:
        return "".join([f"{value!r}\n" for value in values.ravel().tolist()]).encode()
    from scipy.io import mmwrite

    buffer = io.BytesIO()
    mmwrite(buffer, values.reshape(-1, 1), symmetry="general")
    return buffer.getvalue().partition(b"\n%d 1\n" % values.size)[2]


def number_rows(values: NDArray[Any], ends: NDArray[np.int64], separator: str) -> bytes:
    """Return the numbers with a line break after the first `ends[k]` of them, and `separator` elsewhere."""
    codes = np.frombuffer(number_lines(values), np.uint8).copy()
    breaks = np.flatnonzero(codes == 10)
    codes[breaks] = ord(separator)
    codes[breaks[ends - 1]] = 10
    return codes.tobytes()
