"""Snapshots of a run, and the file that holds one. docs/clusters.md describes the format."""

import json
import logging
import os
import time
import zipfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from distbp.atomic import atomic_write, check_writable
from distbp.errors import InputError
from distbp.runtime.block import Placement, SavedPart
from distbp.runtime.deadline import Deadline

logger = logging.getLogger(__name__)

FORMAT = "distbp checkpoint"
VERSION = 1
_HEADER = "header.json"
_PIECE = 1 << 15
# Snapshots are at least this many seconds apart, and this many times what the last one took.
SAVE_SECONDS = 2.0
_SAVE_SPACING = 40


def fingerprint(*parts: Any) -> str:
    """Return a digest of arrays and plain values. Integer arrays count by value, whatever their width."""
    # It guards against mix-ups, not forgery, and must cost little beside a solve.
    digest = xxhash.xxh3_128()
    for part in parts:
        if not isinstance(part, np.ndarray):
            digest.update(repr(part).encode() + b"\0")
            continue
        digest.update(repr(part.shape).encode())
        flat = part.reshape(-1)
        for start in range(0, flat.size, _PIECE):
            piece = flat[start : start + _PIECE]
            digest.update(np.ascontiguousarray(piece, np.int64 if piece.dtype.kind in "iu" else None).data)
    return digest.hexdigest()


@dataclass(frozen=True)
class Snapshot:
    """The state of a whole run in global numbering, so that any other blocks can take it up."""

    iteration: int
    arrays: Mapping[str, np.ndarray]

    @classmethod
    def assemble(cls, parts: Iterable[SavedPart]) -> "Snapshot":
        pieces: dict[str, list[tuple[Any, np.ndarray]]] = {}
        iteration = 0
        for part in parts:
            iteration = part.iteration
            for name, piece in part.arrays.items():
                pieces.setdefault(name, []).append(piece)
        arrays = {}
        for name, shares in pieces.items():
            length = max(_end(ids, values) for ids, values in shares)
            arrays[name] = np.zeros((length, *shares[0][1].shape[1:]), shares[0][1].dtype)
            for ids, values in shares:
                arrays[name][ids] = values
        return cls(iteration, arrays)

    def write(self, path: str | os.PathLike[str], problem: str) -> None:
        """Replace the checkpoint. A run is worth more than its checkpoint, so a failure is only logged."""
        try:
            self._write(path, problem)
        except OSError as error:
            logger.warning("cannot write the checkpoint %s (%s); any older one is kept", path, error)

    def _write(self, path: str | os.PathLike[str], problem: str) -> None:
        header = {"format": FORMAT, "version": VERSION, "problem": problem, "iteration": int(self.iteration)}
        with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr(_HEADER, json.dumps(header | {"arrays": list(self.arrays)}))
            for number, values in enumerate(self.arrays.values()):
                with archive.open(f"{number}.npy", "w", force_zip64=True) as member:
                    np.save(member, values, allow_pickle=False)

    @classmethod
    def read(cls, path: str | os.PathLike[str], problem: str) -> "Snapshot":
        """Load a checkpoint of the problem with this fingerprint, or say why the file is not one."""
        try:
            with zipfile.ZipFile(path) as archive:
                header = json.loads(archive.read(_HEADER))
                objection = _objection(header, problem)
                if not objection and archive.testzip() is not None:
                    objection = "is damaged (a checksum does not match)"
                if not objection:
                    arrays = {
                        name: np.lib.format.read_array(archive.open(f"{number}.npy"), allow_pickle=False)
                        for number, name in enumerate(header["arrays"])
                    }
                    return cls(int(header["iteration"]), arrays)
        except (
            zipfile.BadZipFile,
            OSError,
            EOFError,
            KeyError,
            TypeError,
            ValueError,
            RuntimeError,
        ) as error:
            objection = f"is damaged, or is no distbp checkpoint ({error})"
        raise InputError(f"{path} {objection}. It was left as it is; delete it or name another checkpoint")


class Snapshots:
    """Collects the blocks' parts into snapshots, spaces them, and keeps the newest, also in a checkpoint."""

    def __init__(self, deadline: Deadline) -> None:
        self.newest: Snapshot | None = None
        self.path: Path | None = None
        self.recoverable = True
        self._deadline = deadline
        self._problem = ""
        self._placement = Placement()
        self._parts: dict[int, list[SavedPart]] = {}
        self._due = deadline.elapsed + SAVE_SECONDS

    def open(self, path: str | os.PathLike[str], problem: Callable[[], str]) -> None:
        """Write snapshots to `path` from now on, and take up the one that it holds."""
        check_writable(path, f"the checkpoint {path}")
        self._problem = problem()
        if os.path.exists(path):
            self.newest = Snapshot.read(path, self._problem)
            logger.info("resuming from iteration %d of %s", self.newest.iteration, path)
        self.path = Path(path)

    def discard_file(self) -> None:
        if self.path:
            self.path.unlink(missing_ok=True)

    def expect(self, placement: Placement) -> None:
        """Get ready for the parts of a new program."""
        self._placement = placement
        self._parts = {}

    @property
    def incomplete(self) -> bool:
        """Whether some blocks still owe their part."""
        return bool(self._parts)

    def claim(self) -> bool:
        """Say whether it is time to ask for a snapshot, and if so start the wait for the next."""
        wanted = self.path is not None or (self.recoverable and self._placement.workers > 0)
        if not wanted or self._deadline.elapsed < self._due:
            return False
        self._due = self._deadline.elapsed + SAVE_SECONDS
        return True

    def completed_by(self, part: SavedPart) -> bool:
        """Take a part, and say whether it was the last of its snapshot."""
        parts = self._parts.setdefault(part.serial, [])
        parts.append(part)
        if len(parts) < self._placement.blocks:
            return False
        start = time.monotonic()
        self.newest = Snapshot.assemble(self._parts.pop(part.serial))
        if self.path:
            self.newest.write(self.path, self._problem)
        self._due = self._deadline.elapsed + max(SAVE_SECONDS, _SAVE_SPACING * (time.monotonic() - start))
        return True


def _end(ids: Any, values: np.ndarray) -> int:
    if isinstance(ids, slice):
        return (ids.start or 0) + len(values)
    return int(np.max(ids)) + 1 if len(ids) else 0


def _objection(header: Mapping[str, Any], problem: str) -> str | None:
    if header["format"] != FORMAT:
        return "is no distbp checkpoint"
    if header["version"] != VERSION:
        return f"has format version {header['version']}, and this distbp reads version {VERSION}"
    return None if header["problem"] == problem else "is the checkpoint of another problem"
