"""An actor's links to the other actors: pipes within its node, Ray calls between nodes."""

import os
import pickle
import select
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray

from distbp.resources import usable_cores
from distbp.runtime.block import Message
from distbp.runtime.ray.pipes import PipeReader, PipeWriter

# Waking a sleeping core takes longer than most waits within a node last.
_SPIN_SECONDS = 5e-4
_IDLE_SECONDS = 1.0
_CALLS_UNCHECKED = 256
# Linux gives a user 64 MB of pipe buffers, so only a few actors get large ones.
_MOST_ROOMY_PEERS = 6


class Abandoned(Exception):
    """The driver gave the run up."""


def owner(block: int, blocks: int, actors: int) -> int:
    """Return the actor of a block. Consecutive blocks tend to be neighbours, so they stay together."""
    return block * min(actors, blocks) // blocks


class Links:
    """The `Network` of an actor. Only `arrive` and `abandon` may be called from another thread."""

    modelled = False

    def __init__(self) -> None:
        self._wake_reader, self._wake_writer = os.pipe()
        os.set_blocking(self._wake_writer, False)
        self._arrived: deque[bytes] = deque()
        self._readers: dict[int, PipeReader] = {}
        self._writers: dict[int, PipeWriter] = {}
        self._peers: Sequence[Any] = ()
        self._calls: list[Any] = []
        self._early: list[tuple[int, Message]] = []
        self._run = self._abandoned = self._blocks = 0
        self._spin = 0.0
        self.listen(())

    def listen(self, locals_: Sequence[int]) -> dict[int, Path]:
        """Drop all pipes, and make one for each of the node's other actors to write to."""
        for reader in self._readers.values():
            reader.close()
        for writer in self._writers.values():
            writer.close()
        folder = Path(tempfile.mkdtemp(prefix="distbp-pipes-") if locals_ else "")
        paths = {peer: folder / str(peer) for peer in locals_}
        readers = [PipeReader(path, len(paths) <= _MOST_ROOMY_PEERS) for path in paths.values()]
        self._readers, self._writers = {reader.descriptor: reader for reader in readers}, {}
        self._poll = select.poll()
        for descriptor in (self._wake_reader, *self._readers):
            self._poll.register(descriptor, select.POLLIN)
        self._spin = _SPIN_SECONDS if 0 < len(paths) < usable_cores() else 0.0
        return paths

    def dial(self, peers: Sequence[Any], paths: Mapping[int, Path]) -> None:
        self._peers = peers
        self._writers = {peer: PipeWriter(path) for peer, path in paths.items()}

    def begin(self, run: int, blocks: int) -> None:
        self._run, self._blocks, self._calls = run, blocks, []

    def arrive(self, frame: bytes) -> None:
        self._arrived.append(frame)
        self._wake()

    def abandon(self, run: int) -> None:
        self._abandoned = run
        self._wake()

    def _wake(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._wake_writer, b"!")

    def now(self) -> float:
        return time.monotonic()

    def send(self, message: Message) -> None:
        peer = owner(message.target, self._blocks, len(self._peers))
        frame = pickle.dumps((self._run, *message), protocol=5)
        if peer in self._writers:
            self._writers[peer].send(frame)
            return
        self._calls.append(self._peers[peer].arrive.remote(frame))
        if len(self._calls) > _CALLS_UNCHECKED:
            self._check_calls(block=True)

    def flush(self) -> None:
        """Wait until every message sent through Ray has arrived."""
        while self._calls:
            self._check_calls(block=True)

    def _check_calls(self, block: bool) -> None:
        """Raise the error of any failed call, which would otherwise be a message lost in silence."""
        if self._abandoned >= self._run:
            raise Abandoned
        if block:
            ray.wait(self._calls, timeout=_IDLE_SECONDS)
        done, self._calls = ray.wait(self._calls, num_returns=len(self._calls), timeout=0)
        ray.get(done)

    def collect(self, timeout: float | None) -> list[Message]:
        if self._abandoned >= self._run:
            raise Abandoned
        waiting, self._early = self._early, []
        due = any(run <= self._run for run, _ in waiting)
        for frame in self._frames(0.0 if due else timeout):
            run, *fields = pickle.loads(frame)
            waiting.append((run, Message(*fields)))
        # A faster actor may be in the next run already; what is left of an earlier one is dropped.
        self._early = [entry for entry in waiting if entry[0] > self._run]
        return [message for run, message in waiting if run == self._run]

    def _frames(self, timeout: float | None) -> Iterator[bytes | bytearray]:
        for descriptor, _ in self._readable(timeout):
            if descriptor == self._wake_reader:
                os.read(self._wake_reader, 4096)
            else:
                yield from self._readers[descriptor].frames()
        while self._arrived:
            yield self._arrived.popleft()

    def _readable(self, timeout: float | None) -> list[tuple[int, int]]:
        if timeout is not None:
            if timeout >= 1e-3:
                return self._poll.poll(int(1e3 * timeout))
            if timeout:
                time.sleep(timeout)  # poll counts in whole milliseconds
            return self._poll.poll(0)
        spin_until = time.monotonic() + self._spin
        while time.monotonic() < spin_until:
            if ready := self._poll.poll(0):
                return ready
            os.sched_yield()  # the sender may be waiting for this very core
        ready = self._poll.poll(1e3 * _IDLE_SECONDS)
        if not ready and self._calls:
            self._check_calls(block=False)
        return ready
