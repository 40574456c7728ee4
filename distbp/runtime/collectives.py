"""Steps that all blocks take together, built on `send` and `receive`.

They run over a fixed tree on the block numbers. So a sum is added in the same order whichever engine runs
it, no block talks to more than a few others, and consecutive blocks, which share an actor, combine first.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import Any, TypeVar, cast

from distbp.runtime.block import Block, Step

T = TypeVar("T")

_RADIX = 8


@cache
def _relatives(index: int, count: int) -> tuple[int, tuple[int, ...]]:
    """Return a block's parent and its children. The subtree of a child runs up to the next child."""
    children: list[int] = []
    stride = 1
    while stride < count and index % (stride * _RADIX) == 0:
        children += range(index + stride, min(index + stride * _RADIX, count), stride)
        stride *= _RADIX
    return index - index % (stride * _RADIX), tuple(children)


class _Team:
    def __init__(self, block: Block, members: Sequence[int]) -> None:
        self.index = members.index(block.index)
        self.count = len(members)
        self.control = block.control
        self._block = block
        self._members = members

    def send(self, target: int, payload: Any) -> None:
        self._block.send(self._members[target], payload)

    def send_each(self, outgoing: Mapping[int, Any]) -> None:
        self._block.send_each({self._members[k]: payload for k, payload in outgoing.items()})

    def receive(self, source: int) -> Step[Any]:
        return self._block.receive(self._members[source])


def team(block: Block, members: Sequence[int]) -> Block:
    """Return `block` as one of the `members` alone, numbered from 0, for steps that the others sit out."""
    return cast(Block, _Team(block, members))


def exchange(block: Block, outgoing: Mapping[int, Any]) -> Step[dict[int, Any]]:
    """Send one payload to each neighbour, and return the one that each of them sends back."""
    if outgoing:
        block.send_each(outgoing)
    incoming = {}
    for neighbour in outgoing:
        incoming[neighbour] = yield from block.receive(neighbour)
    return incoming


def reduce(block: Block, value: T, combine: Callable[[T, T], T] = operator.add) -> Step[T]:
    """Combine the blocks' values in block order. Only what block 0 returns is the total."""
    parent, children = _relatives(block.index, block.count)
    for child in children:
        value = combine(value, (yield from block.receive(child)))
    if block.index:
        block.send(parent, value)
    return value


def broadcast(block: Block, value: Any) -> Step[Any]:
    """Return block 0's value on every block."""
    if block.count == 1:
        return value
    parent, children = _relatives(block.index, block.count)
    if block.index:
        value = yield from block.receive(parent)
    block.send_each(dict.fromkeys(reversed(children), value))
    return value


def allreduce(block: Block, value: T, combine: Callable[[T, T], T] = operator.add) -> Step[T]:
    """Return the combination of the blocks' values on every block. `combine` must not work in place."""
    if block.count == 1:
        return value
    if block.count == 2:
        # One crossing instead of two, in the same order of operands as the tree.
        block.send(1 - block.index, value)
        other = yield from block.receive(1 - block.index)
        return combine(other, value) if block.index else combine(value, other)
    total = yield from reduce(block, value, combine)
    return (yield from broadcast(block, total))


def gather(block: Block, value: T) -> Step[list[T]]:
    """Return the blocks' values in order on block 0, and an empty list elsewhere."""
    values = yield from reduce(block, [value])
    return [] if block.index else values


def allgather(block: Block, value: T) -> Step[list[T]]:
    """Return the blocks' values in order on every block."""
    return (yield from allreduce(block, [value]))


def scatter(block: Block, values: Sequence[T] | None) -> Step[T]:
    """Return this block's entry of the list that block 0 passes."""
    parent, children = _relatives(block.index, block.count)
    share = list((yield from block.receive(parent)) if block.index else values or ())
    places = [child - block.index for child in children]
    block.send_each(
        {child: share[slice(*ends)] for child, ends in zip(children, pairwise([*places, None]), strict=True)}
    )
    return share[0]


def alltoall(block: Block, outgoing: Mapping[int, Any]) -> Step[dict[int, Any]]:
    """Send payloads to any blocks, this one too, and return those addressed here by ascending sender."""
    senders: list[list[int]] = []
    if targets := (yield from gather(block, list(outgoing))):
        senders = [[] for _ in targets]
        for source, its_targets in enumerate(targets):
            for target in its_targets:
                senders[target].append(source)
    sources = yield from scatter(block, senders)
    block.send_each(outgoing)
    incoming = {}
    for source in sources:
        incoming[source] = yield from block.receive(source)
    return incoming
