"""Folders that hold a linear system, or its solution, in shards of consecutive rows.

docs/large-problems.md describes the format.
"""

import os
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import count, pairwise
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from distbp.atomic import check_writable, draft_folder
from distbp.errors import InputError
from distbp.formats.extensions import PathLike
from distbp.formats.files import writing
from distbp.formats.json_files import read_json, write_json
from distbp.formats.numpy_files import read_npy, read_npz, write_npy

VERSION = 1
MANIFEST = "manifest.json"
_SHARD_FILE = re.compile(r"(rows|b|x|ids)-\d{5,}\.np[yz]")


@dataclass(frozen=True)
class Draft:
    """A hidden folder that is being filled, for the shards of this `kind` that are meant for `target`."""

    kind: "type[_Folder]"
    path: Path
    target: Path
    manifest: dict[str, Any]

    def move_to(self, target: Path) -> None:
        """Complete the folder, and let it take the place of `target`."""
        write_json(self.path / MANIFEST, self.manifest)
        self.kind.check_target(target)
        if target.exists():
            target.rename(self.path.with_name("old"))
        self.path.rename(target)

    def write(self, shard: int, x: NDArray[Any], ids: NDArray[Any] | None) -> None:
        """Write a shard of a solution."""
        write_npy(shard_path(self.path, "x", shard), x)
        if ids is not None:
            write_npy(shard_path(self.path, "ids", shard), ids)

    def publish(self, finished: bool) -> "ShardedVector":
        """Complete a solution. One that is not `finished` gets a name of its own."""
        name = self.target.name
        others = (self.target.with_name(f"{name}.partial{k if k > 1 else ''}") for k in count(1))
        target = self.target if finished else next(other for other in others if not other.exists())
        self.move_to(target)
        return ShardedVector(target)


class _Folder:
    """A manifest and its shards. Shard k holds the rows from `starts[k]` to `starts[k + 1]`."""

    format: ClassVar[str]

    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder).resolve()
        self._manifest = manifest = self._read_manifest(Path(folder))
        starts: Any = manifest.get("starts")
        whole = isinstance(starts, list) and len(starts) > 1 and all(type(start) is int for start in starts)
        if not (whole and starts[0] == 0 < starts[-1] and starts == sorted(starts)):
            raise InputError(f"{Path(folder) / MANIFEST}: starts must be whole numbers that rise from 0")
        self.starts: list[int] = starts
        self.n = self.starts[-1]
        self.renumbered = manifest.get("renumbered") is True

    @classmethod
    def _read_manifest(cls, folder: Path) -> dict[str, Any]:
        if not (folder / MANIFEST).is_file():
            raise InputError(f"{folder} is no folder of shards: it has no {MANIFEST}")
        manifest = read_json(folder / MANIFEST)
        if not isinstance(manifest, dict) or manifest.get("format") != cls.format:
            raise InputError(f"{folder / MANIFEST} does not have the format {cls.format!r}")
        if manifest.get("version") != VERSION:
            found = manifest.get("version")
            raise InputError(
                f"{folder} has format version {found!r}, and this distbp reads version {VERSION}"
            )
        return manifest

    @classmethod
    def check_target(cls, folder: PathLike) -> None:
        """Refuse a path that `draft` could not take without loss. Shards of the same kind may be replaced."""
        target = Path(folder).resolve()
        check_writable(folder, folder=True)
        if not target.exists() or (target.is_dir() and not any(target.iterdir())):
            return
        try:
            cls._read_manifest(target)
            foreign = any(not _SHARD_FILE.fullmatch(name) for name in set(os.listdir(target)) - {MANIFEST})
        except InputError:
            foreign = True
        if foreign:
            raise InputError(
                f"{folder} exists and holds something other than {cls.format}; choose another name"
            )

    @classmethod
    @contextmanager
    def draft(cls, folder: PathLike, starts: Sequence[int], **fields: Any) -> Iterator[Draft]:
        """Yield a draft of `folder`, which is discarded unless it is moved into place."""
        cls.check_target(folder)
        target = Path(folder).resolve()
        manifest = {"format": cls.format, "version": VERSION, "starts": starts, **fields}
        with draft_folder(target.parent) as scratch:
            draft = Draft(cls, scratch / "new", target, manifest)
            draft.path.mkdir()
            yield draft

    def ids(self, start: int, stop: int) -> NDArray[np.int64]:
        """Return the number that each of these rows had in the original system."""
        if not self.renumbered:
            return np.arange(start, stop)
        ids = np.concatenate([self._vector("ids", k)[part] for k, part in self._parts(start, stop)])
        if ids.dtype.kind not in "iu" or ids.min(initial=0) < 0 or ids.max(initial=0) >= self.n:
            raise InputError(f"{self.folder}: the ids must be whole numbers from 0 to {self.n - 1}")
        return ids.astype(np.int64)

    def check_ids(self) -> None:
        """Refuse ids that are no permutation, which would put values in the wrong places."""
        seen = np.zeros(self.n, np.bool_)
        for start, stop in pairwise(self.starts):
            seen[self.ids(start, stop)] = True
        if not seen.all():
            raise InputError(
                f"{self.folder}: no row has the id {np.argmin(seen)}, and another id is repeated"
            )

    def _parts(self, start: int, stop: int) -> Iterator[tuple[int, slice]]:
        """Yield each shard that the rows lie in, with their place in it."""
        for k in range(min(bisect_right(self.starts, start), len(self.starts) - 1) - 1, len(self.starts) - 1):
            yield k, slice(max(0, start - self.starts[k]), stop - self.starts[k])
            if self.starts[k + 1] >= stop:
                return

    def _vector(self, name: str, k: int) -> NDArray[Any]:
        path = shard_path(self.folder, name, k)
        return _checked_shape(path, read_npy(path), (self.starts[k + 1] - self.starts[k],))


class RowShards(_Folder):
    """A system on disk, of which any range of rows can be read alone."""

    format = "distbp row shards"

    def __init__(self, folder: PathLike) -> None:
        super().__init__(folder)
        entries = self._manifest.get("entries")
        self.entries_per_row = entries / self.n if type(entries) is int else None
        self.has_b = self._manifest.get("b") is not False
        for k in range(len(self.starts) - 1):
            for name in ["rows"] + ["b"] * self.has_b + ["ids"] * self.renumbered:
                if not shard_path(self.folder, name, k).is_file():
                    raise InputError(f"the shard {shard_path(self.folder, name, k)} is missing")

    def rows(self, start: int, stop: int) -> tuple[sp.csr_array, NDArray[Any]]:
        """Return these rows of A and of b. Where the folder has no b, it is all ones."""
        matrices, vectors = [], []
        for k, part in self._parts(start, stop):
            path, size = shard_path(self.folder, "rows", k), self.starts[k + 1] - self.starts[k]
            matrix = sp.csr_array(_checked_shape(path, read_npz(path), (size, self.n)))
            matrices.append(matrix if part.start == 0 and part.stop >= size else matrix[part])
            vectors.append((self._vector("b", k) if self.has_b else np.ones(size))[part])
        return matrices[0] if len(matrices) == 1 else sp.vstack(matrices, format="csr"), np.concatenate(
            vectors
        )


class ShardedVector(_Folder):
    """A solution that lies on disk in shards.

    Parameters
    ----------
    folder : path
        What ``output=`` named.

    Examples
    --------
    >>> import distbp, tempfile
    >>> with tempfile.TemporaryDirectory() as place:
    ...     x = distbp.solve(distbp.gallery.membrane(20), blocks=2, output=f"{place}/x").x
    ...     [len(values) for ids, values in x.shards()], x.gather().shape
    ([200, 200], (400,))
    """

    format = "distbp solution shards"

    def shards(self) -> Iterator[tuple[NDArray[np.int64], NDArray[np.float64]]]:
        """Yield the numbers of the unknowns in each shard and their values, reading one shard at a time."""
        for k in range(len(self.starts) - 1):
            yield self.ids(self.starts[k], self.starts[k + 1]), self._vector("x", k)

    def gather(self) -> NDArray[np.float64]:
        """Return the whole vector, in the numbering of the original system."""
        self.check_ids()
        whole = np.empty(self.n)
        for ids, values in self.shards():
            whole[ids] = values
        return whole

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.gather(), dtype)

    def __len__(self) -> int:
        return self.n

    def __repr__(self) -> str:
        return f"ShardedVector({str(self.folder)!r})"


class SolutionFolder:
    """The place to which a solve writes its `ShardedVector`."""

    def __init__(self, folder: PathLike) -> None:
        ShardedVector.check_target(folder)
        self._folder = folder

    def draft(self, starts: Sequence[int], renumbered: bool) -> AbstractContextManager[Draft]:
        """Yield a draft for these ranges of rows."""
        return ShardedVector.draft(self._folder, starts, renumbered=renumbered)


def shard_path(folder: Path, name: str, k: int) -> Path:
    """Return the file of one part of shard k."""
    return folder / f"{name}-{k:05}.{'npz' if name == 'rows' else 'npy'}"


def write_shards(folder: PathLike, A: Any, b: Any = None, *, blocks: Any) -> None:
    """Write a system as a folder of row shards, from which actors read their own blocks.

    Parameters
    ----------
    folder : path
        A new folder, or one of row shards, which is replaced.
    A : sparse matrix or array_like
        A square matrix.
    b : array_like, optional
        The right-hand side. Without it, a solve takes ones.
    blocks : int or array_like
        A number of equal ranges of rows, or a block number for each row, as `partitioners.partition` gives.

    Examples
    --------
    >>> import distbp, tempfile
    >>> with tempfile.TemporaryDirectory() as place:
    ...     write_shards(f"{place}/system", [[2, -1], [-1, 2]], [0, 3], blocks=[1, 0])
    ...     distbp.solve(f"{place}/system").x.round(6)
    array([1., 2.])
    """
    A = sp.csr_array(A)
    n = A.shape[0]
    _checked_shape("the matrix", A, (n, n))
    b = None if b is None else _checked_shape("b", np.asarray(b), (n,))
    assignment = np.asarray(getattr(blocks, "assignment", blocks))
    if assignment.dtype.kind not in "iu" or assignment.min(initial=1) < (assignment.ndim == 0):
        raise InputError("blocks must be a positive whole number, or a block number from 0 up for each row")
    if assignment.ndim == 0:
        assignment = np.arange(n) * min(int(assignment), n) // n
    order = np.argsort(_checked_shape("blocks", assignment, (n,)), kind="stable")
    starts = [0, *np.cumsum(np.unique(assignment, return_counts=True)[1]).tolist()]
    place, renumbered = np.argsort(order).astype(A.indices.dtype), bool((np.diff(order) < 0).any())
    with RowShards.draft(folder, starts, entries=A.nnz, b=b is not None, renumbered=renumbered) as draft:
        for k, ids in enumerate(np.split(order, starts[1:-1])):
            rows = A[ids]
            rows = sp.csr_array((rows.data, place[rows.indices], rows.indptr), shape=rows.shape)
            rows.sort_indices()
            with writing(shard_path(draft.path, "rows", k)) as stream:
                sp.save_npz(stream, rows, compressed=False)
            if b is not None:
                write_npy(shard_path(draft.path, "b", k), b[ids])
            if renumbered:
                write_npy(shard_path(draft.path, "ids", k), ids)
        draft.move_to(draft.target)


def _checked_shape(name: Any, array: Any, shape: tuple[int, ...]) -> Any:
    if array.shape != shape:
        raise InputError(f"{name} has the shape {array.shape}, where {shape} is needed")
    return array
