"""NumPy's ``.npy`` and SciPy's ``.npz``, read without pickle and without trusting their headers."""

import math
import os
import tokenize
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from distbp.errors import InputError
from distbp.formats.extensions import PathLike
from distbp.formats.files import reading, writing

_DAMAGE = (
    ValueError,
    TypeError,
    LookupError,
    RuntimeError,
    SyntaxError,
    tokenize.TokenError,
    zipfile.BadZipFile,
)


def read_npy(path: PathLike) -> NDArray[Any]:
    """Return the array of numbers in a ``.npy`` file."""
    with _unpacking(path) as stream:
        _check_claim(stream, os.path.getsize(path))
        stream.seek(0)
        return _numeric(path, npy.read_array(stream, allow_pickle=False))


def write_npy(path: PathLike, array: NDArray[Any]) -> None:
    with writing(path) as stream:
        np.save(stream, array, allow_pickle=False)


def read_npz(path: PathLike) -> Any:
    """Return the sparse matrix that ``scipy.sparse.save_npz`` wrote, or an archive's only array."""
    from scipy.sparse import load_npz

    with _unpacking(path) as stream, zipfile.ZipFile(stream) as archive:
        names = archive.namelist()
        for member in archive.infolist():
            with archive.open(member) as packed:
                _check_claim(packed, member.file_size)
        if len(names) == 1:
            with archive.open(names[0]) as packed:
                return _numeric(path, npy.read_array(packed, allow_pickle=False))
        if "format.npy" not in names:
            raise InputError(f"{path} holds {len(names)} arrays, not one matrix; use scipy.sparse.save_npz")
        matrix = load_npz(path)
        # Compiled code follows the indices without looking, so they are all checked here.
        if hasattr(matrix, "check_format"):
            matrix.check_format(full_check=True)
        return _numeric(path, matrix)


def _numeric(path: PathLike, array: Any) -> Any:
    if array.dtype.kind not in "biufc":
        raise InputError(f"{path} holds values of type {array.dtype}, not numbers")
    return array


@contextmanager
def _unpacking(path: PathLike) -> Iterator[IO[bytes]]:
    with reading(path, text=False) as stream:
        try:
            yield stream
        except InputError:
            raise
        except _DAMAGE as error:
            raise InputError(f"{path} is not a sound NumPy file: {error}") from None


def _check_claim(stream: IO[bytes], size: int) -> None:
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    if dtype.hasobject:
        raise ValueError("it holds pickled Python objects, which are never loaded")
    if math.prod(shape) * dtype.itemsize > size:
        raise ValueError(f"its header claims an array of shape {shape}, more than the file holds")
