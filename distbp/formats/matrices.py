"""Matrices, by extension."""

from typing import Any

import numpy as np
from scipy.sparse import csr_array, issparse, save_npz

from distbp.arrays import as_array
from distbp.errors import InputError
from distbp.formats.extensions import MATRIX, PathLike, checked_extension
from distbp.formats.files import writing
from distbp.formats.matrix_market import check_shape, read_matrix_market, write_matrix_market
from distbp.formats.numpy_files import read_npy, read_npz


def read_matrix(path: PathLike) -> csr_array:
    """Read a matrix from Matrix Market (``.mtx``, ``.mtx.gz``), SciPy's ``.npz`` or a dense ``.npy``.

    Returns
    -------
    scipy.sparse.csr_array
        Of float64, or complex128 for a complex file. Entries given more than once are summed.

    Raises
    ------
    InputError
        If the file is damaged or ambiguous. The message names the cause and the line.

    Examples
    --------
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     write_matrix(f"{folder}/A.mtx.gz", [[2, -1], [-1, 2]])
    ...     read_matrix(f"{folder}/A.mtx.gz").toarray().tolist()
    [[2.0, -1.0], [-1.0, 2.0]]
    """
    reader = {".npz": read_npz, ".npy": read_npy}.get(checked_extension(path, MATRIX), read_matrix_market)
    matrix = reader(path)
    if matrix.ndim != 2:
        raise InputError(f"{path} holds an array of shape {matrix.shape}, not a matrix")
    check_shape(str(path), matrix.shape, matrix.size)
    return _in_double_precision(matrix)


def write_matrix(path: PathLike, matrix: Any) -> None:
    """Write a matrix as ``.mtx``, ``.mtx.gz`` or ``.npz``, atomically and at full precision."""
    kind = checked_extension(path, (".mtx", ".mm", ".npz"))
    matrix = matrix if issparse(matrix) else as_array(matrix, "the matrix", "biufc")
    if matrix.ndim != 2:
        raise InputError(f"a matrix has two axes of numbers, not shape {matrix.shape}")
    if kind != ".npz":
        write_matrix_market(path, _in_double_precision(matrix))
        return
    with writing(path) as stream:
        save_npz(stream, _in_double_precision(matrix), compressed=False)


def _in_double_precision(matrix: Any) -> csr_array:
    return csr_array(matrix.astype(np.complex128 if matrix.dtype.kind == "c" else np.float64, copy=False))
