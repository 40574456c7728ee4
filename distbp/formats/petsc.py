"""PETSc's binary files: big-endian matrices and vectors, one after another, of real double precision."""

import os
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from distbp.errors import InputError
from distbp.formats.entries import check_shape
from distbp.formats.extensions import PathLike
from distbp.formats.files import reading

_MATRIX, _VECTOR, _INDEX_SET = 1211216, 1211214, 1211218
_DENSE = -1


def read_petsc_matrix(path: PathLike) -> Any:
    return _only(path, _MATRIX, "matrices")


def read_petsc_vector(path: PathLike) -> Any:
    return _only(path, _VECTOR, "vectors")


def _only(path: PathLike, kind: int, plural: str) -> Any:
    with reading(path, text=False) as stream:
        file, found = _File(path, stream), []
        while file.left:
            class_id, array = file.next_object()
            found += [array] * (class_id == kind)
    if len(found) != 1:
        raise InputError(f"{path} holds {len(found)} {plural}; write the one to read to a file of its own")
    return found[0]


class _File:
    """The file does not say what its scalars are. With any but real doubles, its lengths do not add up."""

    def __init__(self, path: PathLike, stream: IO[bytes]) -> None:
        self.path = path
        self.left = os.path.getsize(path)
        self._stream = stream
        head = stream.read(8)
        self._integer = ">i4" if any(head[:4]) else ">i8"
        if int.from_bytes(head[: np.dtype(self._integer).itemsize]) not in (_MATRIX, _VECTOR, _INDEX_SET):
            raise InputError(
                f"{path} is not in PETSc's binary form, which its extension stands for. Write it with "
                "PetscViewerBinaryOpen, or as Matrix Market (.mtx)"
            )
        stream.seek(0)

    def next_object(self) -> tuple[int, Any]:
        class_id, rows = self._take(self._integer, 2).tolist()
        if class_id in (_VECTOR, _INDEX_SET):
            return class_id, self._take(">f8" if class_id == _VECTOR else self._integer, rows)
        columns, count = self._take(self._integer, 2).tolist()
        if class_id != _MATRIX or min(rows, columns) < 0:
            raise self._damage()
        if count == _DENSE:
            return class_id, self._take(">f8", rows * columns).reshape(rows, columns)
        check_shape(str(self.path), (rows, columns), count)
        lengths, indices = self._take(self._integer, rows), self._take(self._integer, count)
        starts = np.append(0, np.cumsum(lengths))
        if starts[-1] != count or ((lengths < 0) | (lengths > count)).any():
            raise self._damage()
        if ((indices < 0) | (indices >= columns)).any():
            raise self._damage()
        return class_id, csr_array((self._take(">f8", count), indices, starts), shape=(rows, columns))

    def _take(self, kind: str, count: int) -> NDArray[Any]:
        size = count * np.dtype(kind).itemsize
        if not 0 <= size <= self.left:
            raise self._damage()
        self.left -= size
        return np.frombuffer(self._stream.read(size), kind).astype(kind[1:])

    def _damage(self) -> InputError:
        return InputError(
            f"{self.path} is damaged, cut short, or from a PETSc whose scalars are not real doubles; such a "
            "PETSc can write Matrix Market with -mat_view :A.mtx:ascii_matrixmarket"
        )
