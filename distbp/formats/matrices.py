"""Matrices, by extension."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy.sparse import csr_array, issparse, save_npz

from distbp.arrays import as_array
from distbp.errors import InputError
from distbp.formats.entries import check_shape
from distbp.formats.extensions import BOEING, GRAPH, MATRIX, PETSC, PathLike, checked_extension
from distbp.formats.files import writing
from distbp.formats.graphs import read_graph
from distbp.formats.harwell_boeing import read_harwell_boeing
from distbp.formats.matlab import read_mat
from distbp.formats.matrix_market import read_matrix_market, write_matrix_market
from distbp.formats.numpy_files import read_npy, read_npz
from distbp.formats.petsc import read_petsc_matrix

_READERS: dict[str, Callable[[PathLike], Any]] = {
    ".npz": read_npz,
    ".npy": read_npy,
    ".mat": partial(read_mat, name="A"),
    **dict.fromkeys(BOEING, read_harwell_boeing),
    **dict.fromkeys(GRAPH, read_graph),
    **dict.fromkeys(PETSC, read_petsc_matrix),
}


def read_matrix(path: PathLike) -> csr_array:
    """Read a matrix, in the format that its extension names.

    That is Matrix Market (``.mtx``), SciPy's ``.npz``, a dense ``.npy``, MATLAB's ``.mat``, Harwell- or
    Rutherford-Boeing (``.rb``, ``.rsa``, ...), PETSc's binary form (``.petsc``), or the adjacency of a METIS
    or R-INLA ``.graph``. Text may be compressed, as ``.gz``, ``.xz`` or ``.bz2``.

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
    matrix = _READERS.get(checked_extension(path, MATRIX), read_matrix_market)(path)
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
