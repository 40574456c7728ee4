"""Writing a file so that a reader sees either its old content or all of the new.

The content goes to a hidden draft, which its writer keeps locked. A draft that nobody holds is what a killed
writer left, and the next write to the same folder removes it.
"""

import fcntl
import os
import secrets
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from distbp.errors import InputError

_SUFFIX = ".distbp-draft"
# Where locks cannot tell, a draft counts as abandoned after this long without a write.
_ABANDONED_SECONDS = 30 * 24 * 3600


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a binary file that takes the place of `path` only if the block ends without an error."""
    if os.path.exists(path) and not os.path.isfile(path):
        # A device or a pipe, such as /dev/stdout, must be written to and never replaced.
        with open(path, "wb") as stream:
            yield stream
        return
    target = Path(path).resolve()
    _remove_abandoned_drafts(target.parent)
    with _draft(target.parent) as file:
        if target.exists():
            shutil.copymode(target, file.name)
        yield file
        file.flush()
        os.fsync(file.fileno())
        os.replace(file.name, target)


@contextmanager
def draft_folder(parent: Path) -> Iterator[Path]:
    """Yield a hidden folder in `parent`. It goes when the block ends, or after a kill as any draft does."""
    _remove_abandoned_drafts(parent)
    with _draft(parent) as lock:
        folder = _folder_of(Path(lock.name))
        folder.mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def check_writable(path: str | os.PathLike[str], name: str = "", folder: bool = False) -> None:
    """Refuse, before any work, a file or a `folder` that could not be put at `path`."""
    target, name = Path(os.path.realpath(path)), name or str(path)
    try:
        if target.is_dir() and not folder:
            raise InputError(f"cannot write {name}: it is a folder")
        if not target.parent.is_dir():
            raise InputError(f"cannot write {name}: the folder {target.parent} does not exist")
        if target.exists() and not os.access(target, os.W_OK):
            raise InputError(f"cannot write {name}: it is read-only")
        if folder or target.is_file() or not target.exists():
            _remove_abandoned_drafts(target.parent)
            with _draft(target.parent):
                pass
    except OSError as error:
        raise InputError(f"cannot write {name}: {error.strerror}") from None


def _remove_abandoned_drafts(folder: Path) -> None:
    """Remove the drafts in `folder` whose writers have died."""
    for draft in folder.glob(f".*{_SUFFIX}"):
        with suppress(OSError), open(draft, "rb") as file:
            if time.time() - draft.stat().st_mtime < _ABANDONED_SECONDS:
                # Some network file systems show a lock only to the host that holds it.
                if not draft.name.endswith(_own_ending()):
                    continue
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            shutil.rmtree(_folder_of(draft), ignore_errors=True)
            draft.unlink()


def _folder_of(draft: Path) -> Path:
    return draft.with_name(f"{draft.name}.d")


def _own_ending() -> str:
    return f".{socket.gethostname()}{_SUFFIX}"


@contextmanager
def _draft(folder: Path) -> Iterator[BinaryIO]:
    while True:
        draft = folder / f".{secrets.token_hex(8)}{_own_ending()}"
        try:
            with open(draft, "xb") as file:
                with suppress(OSError):
                    fcntl.flock(file, fcntl.LOCK_EX)
                # Until it was locked, another writer could take it for abandoned.
                if draft.exists():
                    yield file
                    return
        finally:
            draft.unlink(missing_ok=True)
