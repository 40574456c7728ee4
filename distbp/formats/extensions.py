"""Which extension means which format."""

import os
from collections.abc import Sequence
from pathlib import Path

from distbp.errors import InputError
from distbp.formats import conversions

PathLike = str | os.PathLike[str]

BOEING = (
    ".rb",
    ".hb",
    ".rsa",
    ".rua",
    ".rra",
    ".rza",
    ".isa",
    ".iua",
    ".psa",
    ".pua",
    ".pra",
    ".csa",
    ".cua",
    ".cha",
)
GRAPH = (".graph", ".metis", ".adj")
PETSC = (".petsc", ".bin")
MATRIX = (".mtx", ".mm", ".npz", ".npy", ".mat", *PETSC, *GRAPH, *BOEING)
VECTOR = (".mtx", ".mm", ".npy", ".txt", ".csv", ".tsv", ".dat", ".json")
MODEL = (".uai", ".wcsp", ".bif", ".xmlbif", ".bifxml", ".xbif", ".xml", ".net", ".xdsl")
MARGINALS = (".MAR", ".PR", ".json", ".csv")
SCORES = (".csv", ".json")
ASSIGNMENT = (".MAP", ".MPE", ".MMAP", ".npy", ".json", ".csv")
PICTURE = (".png", ".svg", ".pdf")

BINARY = (".npy", ".npz", ".mat", *PETSC, *PICTURE)
# With the module of the standard library for each.
COMPRESSIONS = {".gz": "gzip", ".xz": "lzma", ".bz2": "bz2"}

TABLE_ORDERS = ("standard", "pgmpy", "pyagrum")


def compression(path: PathLike) -> str:
    """Return the last extension if it is one of `COMPRESSIONS`, or else nothing."""
    suffix = Path(path).suffix.lower()
    return suffix if suffix in COMPRESSIONS else ""


def extension(path: PathLike) -> str:
    """Return the extension that decides the format, in lower case and without its `compression`."""
    return Path(Path(path).stem if compression(path) else path).suffix.lower()


def checked_extension(path: PathLike, known: Sequence[str]) -> str:
    """Return the `extension`, which must be one of `known`."""
    found = extension(path)
    if found not in map(str.lower, known):
        choices = f"{', '.join(known[:-1])} or {known[-1]}" if len(known) > 1 else known[0]
        raise InputError(
            f"{path}: the format follows the extension, which here must be {choices}{_advice(found, known)}"
        )
    if found in BINARY and compression(path):
        raise InputError(f"{path}: only text formats can be compressed with {compression(path)}")
    return found


def _advice(found: str, known: Sequence[str]) -> str:
    """Say how to convert a file, if `known` are the formats of an input."""
    for formats, general in ((MATRIX, conversions.FOR_A_MATRIX), (MODEL, conversions.FOR_A_MODEL)):
        if {*formats} <= {*known}:
            return f". {conversions.advice_for(found) or general}"
    return ""
