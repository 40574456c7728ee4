"""Vectors and partitions, by extension."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from distbp.arrays import as_array
from distbp.errors import InputError
from distbp.formats.conversions import advice_for
from distbp.formats.extensions import BINARY, PETSC, VECTOR, PathLike, checked_extension, extension
from distbp.formats.files import PIECE, writing
from distbp.formats.json_files import read_json, write_json
from distbp.formats.numbers import number_rows
from distbp.formats.numpy_files import read_npy, read_npz, write_npy
from distbp.formats.spreadsheet import read_columns

_MAX_DENSE_ENTRIES = 1 << 31


def read_vector(path: PathLike) -> NDArray[np.float64]:
    """Read a vector from ``.mtx``, ``.npy``, ``.mat``, ``.petsc``, ``.json``, or text such as ``.csv``.

    Text may have titles, a header, comments, and a first column of labels or row numbers.

    Returns
    -------
    numpy.ndarray
        Of one axis, or of two if the file holds several vectors as columns.

    Examples
    --------
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     write_vector(f"{folder}/x.csv", [0.1, 1 / 3])
    ...     read_vector(f"{folder}/x.csv").tolist()
    [0.1, 0.3333333333333333]
    """
    array = _read_array(path)
    if array.dtype.kind not in "biuf" or array.ndim > 2:
        raise InputError(f"{path} holds {array.dtype} values in shape {array.shape}, not a real vector")
    return np.ascontiguousarray(array.ravel() if 1 in array.shape or not array.ndim else array, np.float64)


def read_partition(path: PathLike) -> NDArray[np.int64]:
    """Read a block number for each node, from any file that `read_vector` reads."""
    blocks = read_vector(path)
    if blocks.ndim != 1:
        raise InputError(f"{path} has {blocks.shape[1]} columns; a partition is one block number per node")
    for node in np.flatnonzero(~((blocks >= 0) & (blocks < 2**31) & (blocks == np.floor(blocks))))[:1]:
        cause = f"the block of node {node} is {blocks[node]:.15g}, not a whole number from 0 up"
        if extension(path) in (".mtx", ".mm", ".json", *BINARY):
            raise InputError(f"{path}: {cause}")
        numbers = read_columns(path)[1]
        raise numbers.fault(node * (len(numbers.values) // len(blocks)), cause)
    return blocks.astype(np.int64)


def write_vector(path: PathLike, values: ArrayLike, names: list[str] | None = None) -> None:
    """Write a vector, or several as columns, atomically and at full precision.

    The extension is ``.mtx``, ``.npy``, ``.txt``, ``.json``, or ``.csv`` or ``.tsv``, headed by `names`.
    """
    kind = checked_extension(path, VECTOR)
    array = as_array(values, "the vector")
    if array.ndim not in (1, 2) or not array.size:
        raise InputError(f"a vector has one or two axes of real numbers, not shape {array.shape}")
    array = array.astype(np.float64 if array.dtype.kind == "f" else np.int64, copy=False)
    table = array[:, None] if array.ndim == 1 else array
    if kind == ".npy":
        write_npy(path, array)
    elif kind == ".json" and array.ndim == 1 and np.isfinite(array).all():
        with writing(path) as stream:
            stream.write(b"[%s]\n" % number_rows(array, np.array([len(array)]), ",").rstrip())
    elif kind == ".json":
        write_json(path, array)
    elif kind in (".mtx", ".mm"):
        from distbp.formats.matrix_market import write_matrix_market

        write_matrix_market(path, table)
    else:
        _write_columns(path, table, {".csv": ",", ".tsv": "\t"}.get(kind, " "), names)


def _write_columns(path: PathLike, table: NDArray[Any], separator: str, names: list[str] | None) -> None:
    width = table.shape[1]
    names = names or (["value"] if width == 1 else [f"value{k + 1}" for k in range(width)])
    with writing(path) as stream:
        if separator != " ":
            stream.write((separator.join(names) + "\n").encode())
        for start in range(0, len(table), PIECE):
            piece = table[start : start + PIECE]
            stream.write(number_rows(piece, width * np.arange(1, len(piece) + 1), separator))


def _read_array(path: PathLike) -> NDArray[Any]:
    kind = extension(path)
    if advice := advice_for(kind):
        raise InputError(f"{path} is in a format that is not read. {advice}")
    if kind in BINARY:
        checked_extension(path, (*VECTOR, ".npz", ".mat", *PETSC))
    if kind in PETSC:
        from distbp.formats.petsc import read_petsc_vector

        return read_petsc_vector(path)
    if kind == ".json":
        return as_array(read_json(path), str(path))
    if kind in (".mtx", ".mm"):
        from distbp.formats.matrix_market import read_matrix_market

        array = read_matrix_market(path)
    elif kind == ".mat":
        from distbp.formats.matlab import read_mat

        array = read_mat(path, "b")
    elif kind in (".npy", ".npz"):
        array = read_npy(path) if kind == ".npy" else read_npz(path)
    else:
        return read_columns(path)[0]
    if isinstance(array, np.ndarray):
        return array
    in_proportion = max(1 << 24, 64 * max(array.shape), array.nnz)
    if np.prod(array.shape, dtype=float) > min(_MAX_DENSE_ENTRIES, in_proportion):
        raise InputError(f"{path} holds a sparse matrix of shape {array.shape}, not a vector")
    return array.toarray()
