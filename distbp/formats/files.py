"""Opening files, and saying where in them a fault lies."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import IO, Any

from distbp.atomic import atomic_write
from distbp.errors import InputError
from distbp.formats.extensions import COMPRESSIONS, PathLike, compression

MAX_TEXT = 1 << 30
PIECE = 1 << 22


def fault(path: PathLike, line: Any, cause: str) -> InputError:
    """Return the error for something wrong at a line of a file."""
    return InputError(f"{path}, line {line}: {cause}")


def quoted(text: str) -> str:
    """Return a piece of a file, short and harmless enough for a message."""
    return repr(text if len(text) <= 40 else text[:37] + "...")


def _codec(path: PathLike) -> Any:
    # Python may be built without lzma or bz2, so they are imported only for a file that needs them.
    return import_module(COMPRESSIONS[compression(path)]) if compression(path) else None


@contextmanager
def reading(path: PathLike, *, text: bool = True) -> Iterator[IO[Any]]:
    """Open a file, decompressed if it is so named, and turn every failure to read it into an InputError."""
    codec = _codec(path)
    opener: Any = codec.open if codec else open
    # Bytes that are not UTF-8 are harmless in a comment. Anywhere else they end as a fault with a line.
    mode = {"mode": "rt", "encoding": "utf-8-sig", "errors": "surrogateescape"} if text else {"mode": "rb"}
    try:
        with opener(path, **mode) as stream:
            yield stream
    except (gzip.BadGzipFile, zlib.error, EOFError, getattr(codec, "LZMAError", EOFError)) as error:
        raise InputError(f"{path} is damaged or cut short: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None


def require_text(path: PathLike, piece: str) -> None:
    if "\0" in piece:
        raise InputError(
            f"{path} is not UTF-8 text: it is binary, UTF-16, or compressed but not named .gz, .xz or .bz2"
        )


def read_whole(path: PathLike, *, text: bool = True) -> Any:
    """Return a file's text with plain line ends, or its bytes."""
    pieces = []
    with reading(path, text=text) as stream:
        while piece := stream.read(PIECE):
            pieces.append(piece)
            if text:
                require_text(path, piece)
            if (len(pieces) - 1) * PIECE >= MAX_TEXT:
                raise InputError(
                    f"{path} holds more than {MAX_TEXT >> 30} GiB of text, the limit for its format"
                )
        return piece.join(pieces)


@contextmanager
def writing(path: PathLike) -> Iterator[Any]:
    """Open a file for bytes. It appears only when complete, compressed if it is so named."""
    try:
        with atomic_write(path) as stream:
            if compression(path) == ".gz":
                with gzip.GzipFile("", "wb", compresslevel=1, fileobj=stream, mtime=0) as packed:
                    yield packed
            elif codec := _codec(path):
                with codec.open(
                    stream, "wb", **({"preset": 1} if compression(path) == ".xz" else {})
                ) as packed:
                    yield packed
            else:
                yield stream
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None


def write_text(path: PathLike, text: str) -> None:
    with writing(path) as stream:
        stream.write(text.encode())
