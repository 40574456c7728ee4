"""What a block program sees of the runtime.

A block program is a module-level generator ``program(block, payload)``. It calls `Block.send`, and hands
control back only through ``yield from block.receive(...)`` or the steps built on it, so one process can
drive any number of blocks. A payload belongs to the message once sent: in process it arrives as the very
same object, so neither side may write to an array that the other still uses.
"""

import math
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from distbp.results import BlockStats
from distbp.runtime.deadline import GRACE_SECONDS, Deadline, LimitReached

T = TypeVar("T")


class Request(Enum):
    """Why a program hands control back."""

    WAIT = "resume when a message arrives"
    SWEPT = "a sweep has ended: let the other blocks have a turn"


Step: TypeAlias = Generator[Request, None, T]
Program: TypeAlias = Callable[["Block", Any], Any]
# A block's share of a snapshot: by name, the global ids of the rows (an array or a slice) and the rows.
SavedArrays: TypeAlias = Mapping[str, tuple[Any, np.ndarray]]

# The most unacknowledged posts on one link; a newer one waits at the sender, replacing any that waits.
POSTS_IN_FLIGHT = 4


# The kinds of message. They are plain numbers, which pickle much faster than an enumeration.
_ORDERED, _POST, _RECEIPT = range(3)


class Message(NamedTuple):
    kind: int
    source: int
    target: int
    serial: int
    payload: Any


class Placement(NamedTuple):
    """How many actors run (0: this process), and how many blocks they share."""

    workers: int = 0
    blocks: int = 1


class SavedPart(NamedTuple):
    """The event by which a block hands the driver its share of snapshot number `serial`."""

    serial: int
    block: int
    iteration: int
    arrays: SavedArrays


@dataclass
class Control:
    """The driver's wishes for a run, which block 0 reads at each check.

    A request to stop waits for that check, unless the program has declared itself `abortable`.
    """

    deadline: Deadline = field(default_factory=Deadline)
    stop: bool = False
    save: bool = False
    save_at_end: bool = False
    abortable: bool = False
    _abort_at: float = math.inf

    def enforce(self) -> None:
        """The check of `poll`: it raises if the time is up, or abortable work has had its grace."""
        self.deadline.enforce()
        if self.abortable:
            now = self.deadline.elapsed
            if self.stop:
                self._abort_at = min(self._abort_at, now + GRACE_SECONDS)
            if now >= self._abort_at:
                raise LimitReached("the run was stopped before there was an answer")

    def attempt(self, otherwise: T, work: Callable[..., T], *arguments: Any) -> T:
        """Return `work(*arguments)`, which the answer can do without, or `otherwise` if it is cut short."""
        before, self.abortable = self.abortable, True
        self._abort_at = min(self._abort_at, self.deadline.limit + GRACE_SECONDS)
        try:
            self.enforce()
            return work(*arguments)
        except LimitReached:
            # What is left is short, and ends with the best answer so far.
            before, self._abort_at = False, -math.inf
            self.deadline.reprieve(math.inf)
            return otherwise
        finally:
            self.abortable = before

    def end_program(self) -> None:
        """Forget the graces of the program that has ended."""
        self.deadline.reprieve(None)
        self.abortable, self._abort_at = False, math.inf


def payload_bytes(payload: Any) -> int:
    """Return the bytes of the numbers in a message."""
    if isinstance(payload, np.ndarray):
        return payload.nbytes
    if isinstance(payload, (tuple, list)):
        return sum(map(payload_bytes, payload))
    if isinstance(payload, dict):
        return sum(map(payload_bytes, payload.values()))
    return 0 if payload is None else 8


class Block:
    """One block's identity, lasting store and mailboxes."""

    def __init__(
        self,
        index: int,
        count: int,
        store: dict[str, Any],
        control: Control,
        route: Callable[[Sequence[Message]], None],
        emit: Callable[[Any], None],
    ) -> None:
        self.index = index
        self.count = count
        self.store = store
        self.control = control
        self.stats = BlockStats(index)
        self.emit = emit
        self.sweep_ticks = 1.0
        """The work of the last sweep, for a method whose sweeps cost more than those it is compared with."""
        self._route = route
        self._sent: dict[int, int] = {}
        self._taken: dict[int, int] = {}
        self._inbox: dict[tuple[int, int], Any] = {}
        self._posted: dict[int, int] = {}
        self._acknowledged: dict[int, int] = {}
        self._held: dict[int, Any] = {}
        self._newest: dict[int, int] = {}
        self._news: dict[int, Any] = {}
        self._saves = 0

    def send(self, target: int, payload: Any) -> None:
        """Send without waiting. `target` receives this block's messages in the order they were sent."""
        self._route([self._message(_ORDERED, self._sent, int(target), payload)])

    def send_each(self, outgoing: Mapping[int, Any]) -> None:
        """Send a payload to each of several blocks. Those for the blocks of one actor travel together."""
        if outgoing:
            self._route([self._message(_ORDERED, self._sent, int(k), each) for k, each in outgoing.items()])

    def receive(self, source: int) -> Step[Any]:
        """Wait for the next message from `source`."""
        serial = self._taken[source] = self._taken.get(source, 0) + 1
        while (source, serial) not in self._inbox:
            yield Request.WAIT
        return self._inbox.pop((source, serial))

    def post(self, target: int, payload: Any) -> None:
        """Send a message that makes this block's earlier posts to `target` obsolete."""
        if self._posted.get(target, 0) - self._acknowledged.get(target, 0) < POSTS_IN_FLIGHT:
            self._route([self._message(_POST, self._posted, int(target), payload)])
        else:
            self._held[target] = payload

    def news(self) -> dict[int, Any]:
        """Return the newest unread post of each block that has one."""
        news, self._news = self._news, {}
        return news

    def discard_posts(self, neighbours: Sequence[int]) -> Step[None]:
        """Together with the `neighbours`, void all posts so far, also those that are still on their way."""
        self._held.clear()
        for neighbour in neighbours:
            self.send(neighbour, self._posted.get(neighbour, 0))
        for neighbour in neighbours:
            last = yield from self.receive(neighbour)
            if self._newest.get(neighbour, 0) <= last:
                self._newest[neighbour] = last
                self._news.pop(neighbour, None)

    def save(self, iteration: int, arrays: SavedArrays) -> None:
        """Hand over this block's share of a snapshot. Every block does so when a status says `save`."""
        self._saves += 1
        copies = {name: (ids, np.array(values)) for name, (ids, values) in arrays.items()}
        self.emit(SavedPart(self._saves, self.index, iteration, copies))

    def deliver(self, message: Message) -> None:
        """File an arriving message. The host calls this, also while the program is stalled."""
        kind, source, _, serial, payload = message
        if kind == _ORDERED:
            self._inbox[source, serial] = payload
        elif kind == _POST:
            if serial > self._newest.get(source, 0):
                self._newest[source] = serial
                self._news[source] = payload
            if serial % (POSTS_IN_FLIGHT // 2) == 0:
                self._route([Message(_RECEIPT, self.index, source, serial, None)])
        elif serial > self._acknowledged.get(source, 0):
            self._acknowledged[source] = serial
            if source in self._held:
                self.post(source, self._held.pop(source))

    def _message(self, kind: int, serials: dict[int, int], target: int, payload: Any) -> Message:
        serial = serials[target] = serials.get(target, 0) + 1
        self.stats.messages += 1
        self.stats.bytes += payload_bytes(payload)
        return Message(kind, self.index, target, serial, payload)
