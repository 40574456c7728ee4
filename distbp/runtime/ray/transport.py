"""An actor's ZeroMQ sockets: Unix sockets in a private folder within its node, encrypted TCP between nodes.

An actor receives on one socket, and opens one to a peer when it first sends there. A connection that breaks
is never made again, since messages may have been lost with it: the driver starts over with new sockets.
"""

import io
import math
import os
import pickle
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import zmq
from zmq.auth.thread import ThreadAuthenticator

from distbp.resources import usable_cores
from distbp.runtime.block import Message
from distbp.runtime.ray.limits import MOST_WORKERS

CONNECT_SECONDS = 20.0
# A link is cut when the other machine has acknowledged nothing for this long.
_CUT_SECONDS = 60
_PAUSE_SECONDS = 0.05
_CHECK_SECONDS = 1.0
# Waking a sleeping core takes longer than most waits last.
_SPIN_SECONDS = 5e-4
# Spinning gives way to any other process on the core, and then pauses for this many times the time it lost.
_RESPITE = 50
# Below this size, copying an array costs less than a frame of its own.
_LARGE_BYTES = 1 << 17

# Arithmetic on ZeroMQ's flags, which are enumerations, would cost more than the calls that take them.
_EVENTS, _POLLIN, _POLLOUT, _NOBLOCK = (
    flag.value for flag in (zmq.EVENTS, zmq.POLLIN, zmq.POLLOUT, zmq.NOBLOCK)
)


class Abandoned(Exception):
    """The driver gave the run up."""


class LinkLost(Exception):
    """A connection broke."""


class Unreachable(Exception):
    """A connection could not be made. The arguments are a description and the peer's rank."""


class Endpoint(NamedTuple):
    """Where an actor listens, and its public key. Only an actor with peers on other nodes has `tcp`."""

    node: str
    host: str
    ipc: str
    tcp: str | None
    key: bytes


def owner(block: int, blocks: int, actors: int) -> int:
    """Return the actor of a block. Consecutive blocks tend to be neighbours, so they stay together."""
    return block * min(actors, blocks) // blocks


class _Pickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        """Describe an array of numbers in half the time that NumPy takes."""
        if type(item) is np.ndarray and item.dtype.kind in "biufc" and item.flags.c_contiguous and item.size:
            return np.ndarray, (item.shape, item.dtype.str, pickle.PickleBuffer(item))  # type: ignore[arg-type]
        return NotImplemented


def _encode(content: Any) -> list[Any]:
    """Return a pickle and, beside it, the buffers of its large arrays."""
    large: list[memoryview] = []

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes >= _LARGE_BYTES:
            large.append(raw)
        return raw.nbytes < _LARGE_BYTES

    stream = io.BytesIO()
    _Pickler(stream, 5, buffer_callback=in_band).dump(content)
    return [stream.getvalue(), *large]


def _aligned(frame: zmq.Frame) -> np.ndarray:
    data = np.frombuffer(frame.buffer, np.uint8)
    return data.copy() if data.ctypes.data % np.dtype(float).alignment else data


class Transport:
    """The `Network` of an actor. Only `abandon` may be called from another thread."""

    modelled = False

    def __init__(self) -> None:
        self._sockets = ExitStack()
        self._senders: dict[int, zmq.Socket] = {}
        self._peers: Sequence[Endpoint] = ()
        self._keys: set[bytes] = set()
        self._early: list[tuple[int, list[Any]]] = []
        self._run = self._abandoned = self._blocks = self._rank = 0
        self._spin_after = self._checked = 0.0
        self.spun = 0.0  # the processor seconds spent on waiting

    def listen(self, node: str, folder: str, host: str, alone: bool) -> Endpoint:
        """Drop all connections, and listen anew: below `folder`, and at `host` unless the node is `alone`."""
        self.close()
        self._context = zmq.Context()
        self._sockets.callback(self._context.destroy)
        self._context.set(zmq.MAX_SOCKETS, MOST_WORKERS + 8)
        # No queue has a limit, so sending never waits. The block protocol bounds what is in flight.
        self._context.sndhwm = self._context.rcvhwm = self._context.linger = 0
        self._public, self._secret = zmq.curve_keypair()
        receiver = self._receiver = self._context.socket(zmq.PULL)
        receiver.backlog = MOST_WORKERS
        ipc = f"ipc://{tempfile.mkdtemp(prefix='', dir=folder)}/s"
        receiver.bind(ipc)
        if alone:
            return Endpoint(node, host, ipc, None, self._public)
        authenticator = ThreadAuthenticator(self._context)
        authenticator.configure_curve_callback(credentials_provider=self)
        authenticator.start()
        self._sockets.callback(authenticator.stop)
        # Options apply to the addresses that are bound after them.
        receiver.curve_secretkey = self._secret
        receiver.curve_server = True
        receiver.ipv6 = ":" in host
        self._sockets.callback(receiver.close)  # first, since without an authenticator any key is admitted
        receiver.bind(f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*")
        return Endpoint(node, host, ipc, receiver.get_string(zmq.LAST_ENDPOINT), self._public)

    def close(self) -> None:
        self._sockets.close()
        self._senders, self._keys = {}, set()

    def callback(self, domain: str, key: bytes) -> bool:
        """Tell the authenticator whether to admit a client that has proved to own `key`."""
        return key in self._keys

    def introduce(self, rank: int, peers: Sequence[Endpoint]) -> None:
        """Learn every actor's endpoint, among which this one's has the number `rank`."""
        self._rank, self._peers = rank, peers
        self._keys = {peer.key for peer in peers}
        sharing = sum(peer.node == peers[rank].node for peer in peers)
        self._spin_after = 0.0 if sharing <= usable_cores() else math.inf

    def begin(self, run: int, blocks: int) -> None:
        self._run, self._blocks = run, blocks

    def abandon(self, run: int) -> None:
        self._abandoned = run

    def now(self) -> float:
        return time.monotonic()

    def send(self, messages: Sequence[Message]) -> None:
        batches: dict[int, list[Any]] = {}
        for message in messages:
            batches.setdefault(owner(message.target, self._blocks, len(self._peers)), []).append(message[:])
        for peer, batch in batches.items():
            sender = self._senders.get(peer) or self._connect(peer)
            frames = _encode((self._run, batch))
            try:
                if len(frames) == 1:
                    sender.send(frames[0], _NOBLOCK)
                else:
                    sender.send_multipart(frames, _NOBLOCK, copy=False)
            except zmq.Again:
                raise LinkLost(f"{self._link(peer)} broke") from None

    def _connect(self, peer: int) -> zmq.Socket:
        endpoint = self._peers[peer]
        sender = self._senders[peer] = self._context.socket(zmq.PUSH)
        # With these two, a socket takes messages from the end of its handshake until its connection breaks.
        sender.immediate = True
        sender.reconnect_ivl = -1
        if endpoint.node != self._peers[self._rank].node:
            sender.curve_publickey, sender.curve_secretkey = self._public, self._secret
            sender.curve_serverkey = endpoint.key
            sender.ipv6 = ":" in endpoint.host
            sender.tcp_maxrt = 1000 * _CUT_SECONDS
            sender.tcp_keepalive = True
            sender.tcp_keepalive_idle = sender.tcp_keepalive_intvl = _CUT_SECONDS // 3
        sender.connect(self._address(peer))
        give_up = time.monotonic() + CONNECT_SECONDS
        while not sender.poll(int(1e3 * _PAUSE_SECONDS), zmq.POLLOUT):
            if self._abandoned >= self._run or time.monotonic() > give_up:
                self._senders.pop(peer).close()
                self._check_wanted()
                raise Unreachable(f"{self._link(peer)} could not be made in {CONNECT_SECONDS:g} s", peer)
        return sender

    def _address(self, peer: int) -> str:
        endpoint = self._peers[peer]
        return str(endpoint.ipc if endpoint.node == self._peers[self._rank].node else endpoint.tcp)

    def _link(self, peer: int) -> str:
        here = self._peers[self._rank].host
        return f"the link from actor {self._rank} on {here} to actor {peer} at {self._address(peer)}"

    def _check_wanted(self) -> None:
        if self._abandoned >= self._run:
            raise Abandoned

    def check_links(self) -> None:
        """Raise if a connection has broken. Its receiver could otherwise wait for a lost message for ever."""
        self._checked = time.monotonic()
        for peer, sender in self._senders.items():
            if not sender.getsockopt(_EVENTS) & _POLLOUT:  # type: ignore[operator]
                raise LinkLost(f"{self._link(peer)} broke")

    def collect(self, timeout: float | None) -> list[Message]:
        self._check_wanted()
        if time.monotonic() > self._checked + _CHECK_SECONDS:
            self.check_links()
        batches, self._early = self._early, []
        if timeout != 0 and not any(run == self._run for run, _ in batches):
            self._wait(timeout)
        while self._readable():
            batches.append(self._receive())
        # A faster actor may be in the next run already; what is left of an earlier one is dropped.
        self._early = [entry for entry in batches if entry[0] > self._run]
        return [Message(*fields) for run, batch in batches if run == self._run for fields in batch]

    def _readable(self) -> int:
        return self._receiver.getsockopt(_EVENTS) & _POLLIN  # type: ignore[operator]

    def _receive(self) -> Any:
        first = frame = self._receiver.recv(copy=False)
        buffers = []
        while frame.more:
            frame = self._receiver.recv(copy=False)
            buffers.append(_aligned(frame))
        return pickle.loads(first.buffer, buffers=buffers)

    def _wait(self, timeout: float | None) -> None:
        if timeout is not None and timeout < 1e-3:
            time.sleep(timeout)  # poll counts in whole milliseconds
            return
        if timeout is None and time.monotonic() > self._spin_after and self._spin():
            return
        zmq.zmq_poll([(self._receiver, _POLLIN)], int(1e3 * min(timeout or 1.0, _PAUSE_SECONDS)))

    def _spin(self) -> int:
        start, processor = time.monotonic(), time.thread_time()
        while not (ready := self._readable()) and time.monotonic() < start + _SPIN_SECONDS:
            os.sched_yield()  # ZeroMQ's thread may be waiting for this very core
        self.spun += time.thread_time() - processor
        if (lost := time.monotonic() - start) > 2 * _SPIN_SECONDS:
            self._spin_after = start + min(_RESPITE * lost, _CHECK_SECONDS)
        return ready
