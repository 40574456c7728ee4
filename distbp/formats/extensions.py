"""Which extension means which format."""

import os
from collections.abc import Sequence
from pathlib import Path

from distbp.errors import InputError

PathLike = str | os.PathLike[str]

MATRIX = (".mtx", ".mm", ".npz", ".npy")
VECTOR = (".mtx", ".mm", ".npy", ".txt", ".csv", ".tsv", ".dat", ".json")
MODEL = (".uai", ".wcsp", ".bif", ".xmlbif", ".bifxml", ".xml")
MARGINALS = (".MAR", ".PR", ".json", ".csv")
ASSIGNMENT = (".MAP", ".MPE", ".MMAP", ".npy", ".json", ".csv")
PICTURE = (".png", ".svg", ".pdf")

_BINARY = (".npy", ".npz", *PICTURE)

TABLE_ORDERS = ("standard", "pgmpy", "pyagrum")


def is_compressed(path: PathLike) -> bool:
    return Path(path).suffix.lower() == ".gz"


def extension(path: PathLike) -> str:
    """Return the extension that decides the format, in lower case and without a further ``.gz``."""
    return Path(Path(path).stem if is_compressed(path) else path).suffix.lower()


def checked_extension(path: PathLike, known: Sequence[str]) -> str:
    """Return the `extension`, which must be one of `known`."""
    found = extension(path)
    if found not in map(str.lower, known):
        raise InputError(f"{path}: the format follows the extension, which here must be {' or '.join(known)}")
    if found in _BINARY and is_compressed(path):
        raise InputError(f"{path}: only text formats can be compressed with .gz")
    return found
