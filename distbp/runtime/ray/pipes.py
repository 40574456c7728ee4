"""Named pipes between the actors of one node.

A Ray call costs about a millisecond and a pipe some tens of microseconds, which decides whether a
multilevel cycle gains from a second core. The pipes live in a private folder, and only until both ends
are open.
"""

import fcntl
import os
import select
import struct
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

_LENGTH = struct.Struct("<Q")
_CAPACITY = 1 << 20


class PipeReader:
    """Creates a pipe, and cuts what arrives on it into frames."""

    def __init__(self, path: Path, roomy: bool) -> None:
        os.mkfifo(path, 0o600)
        # Open for writing too, so that a pipe without a writer reads as empty and not as ended.
        self.descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        if roomy and hasattr(fcntl, "F_SETPIPE_SZ"):
            with suppress(PermissionError):
                fcntl.fcntl(self.descriptor, fcntl.F_SETPIPE_SZ, _CAPACITY)
        self._header = bytearray(_LENGTH.size)
        self._frame = self._header
        self._filled = 0

    def frames(self) -> Iterator[bytearray]:
        """Yield the frames that are complete, without waiting."""
        with suppress(BlockingIOError):
            while True:
                self._filled += os.readv(self.descriptor, [memoryview(self._frame)[self._filled :]])
                if self._filled == len(self._frame):
                    frame, self._filled = self._frame, 0
                    if frame is self._header:
                        self._frame = bytearray(_LENGTH.unpack(frame)[0])
                    else:
                        self._frame = self._header
                        yield frame

    def close(self) -> None:
        os.close(self.descriptor)


class PipeWriter:
    """Sends frames without ever waiting: what does not fit into the pipe goes out on a thread.

    Frames for a reader that has died are dropped. The driver hears of the death from Ray.
    """

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
        path.unlink()
        with suppress(OSError):
            path.parent.rmdir()
        self._thread = ThreadPoolExecutor(1)
        self._backlog: Future[None] | None = None

    def send(self, frame: bytes) -> None:
        header, written = _LENGTH.pack(len(frame)), 0
        if self._backlog is None or self._backlog.done():
            with suppress(BlockingIOError, BrokenPipeError):
                written = os.writev(self._descriptor, [header, frame])
        if written < len(header) + len(frame):
            rest = memoryview(header)[written:], memoryview(frame)[max(0, written - len(header)) :]
            self._backlog = self._thread.submit(self._write_all, *rest)

    def _write_all(self, *pieces: memoryview) -> None:
        room = select.poll()
        room.register(self._descriptor, select.POLLOUT)
        for piece in pieces:
            while piece:
                room.poll()
                with suppress(BlockingIOError):
                    piece = piece[os.write(self._descriptor, piece) :]

    def close(self) -> None:
        self._thread.submit(os.close, self._descriptor)
        self._thread.shutdown(wait=False)
