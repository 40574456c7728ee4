"""The two schedules, for any method that repeats local sweeps and trades boundary messages."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from distbp.runtime.block import Block, Request, SavedArrays, Step
from distbp.runtime.collectives import allreduce, exchange
from distbp.runtime.coordinator import Coordinator, Criteria, Measurement, Status, limit_reached

# Between checks that lie far apart, blocks ask this often whether the driver wants the run to stop.
_SWEEPS_UNASKED = 16


class Relaxation(Protocol):
    """One block's side of a sweeping method. Being neighbours is mutual."""

    @property
    def neighbours(self) -> Sequence[int]: ...

    def sweep(self) -> bool:
        """Update the block once, and say whether the change is worth waking the neighbours for."""

    def outgoing(self, neighbour: int) -> Any:
        """Return a fresh copy of all that `neighbour` needs; under `async` it may never see earlier ones."""

    def absorb(self, neighbour: int, payload: Any) -> None:
        """Take in a neighbour's `outgoing`."""

    def measure(self, block: Block) -> Step[Any]:
        """Return this block's figures for `judge`. All blocks call it together, so it may exchange.

        Under `async` sweeps go on at each yield, so it first copies the state that it measures. The copies
        of all blocks are the consistent state that the status speaks of, and the one to return.
        """

    def combine(self, first: Any, second: Any) -> Any:
        """Merge the figures of two groups of blocks, changing neither."""

    def judge(self, total: Any) -> Measurement:
        """On block 0, turn the figures of all blocks into a measurement."""

    def review(self, status: Status) -> None:
        """Act on a status: keep the measured state if it `improved`."""

    def snapshot(self) -> SavedArrays:
        """Return what a restart needs, keyed by global ids."""


def iterate(
    block: Block, method: Relaxation, criteria: Criteria, first_half: Callable[[], None] | None = None
) -> Step[Status]:
    """Sweep under `criteria.schedule` until the coordinator says stop, and return its last status.

    Under "sync", a method may do a `first_half` before each sweep, and the blocks exchange after that too.
    """
    if criteria.schedule == "async" and block.count > 1:
        status = yield from _Asynchronous(block, method, criteria).run()
        # The program may iterate again, from another state.
        yield from block.discard_posts(method.neighbours)
        return status
    coordinator = Coordinator(block, criteria)
    sweeps, gap = 0, criteria.first_check
    while True:
        for done in range(gap):
            asking = done and done % _SWEEPS_UNASKED == 0
            if asking and (yield from allreduce(block, block.control.stop, operator.or_)):
                break
            if first_half:
                first_half()
                yield from agree(block, method)
            method.sweep()
            sweeps += 1
            yield Request.SWEPT
            yield from agree(block, method)
        status = yield from _check(block, method, coordinator, sweeps)
        if status.reason:
            return status
        gap = status.gap


def agree(block: Block, method: Relaxation) -> Step[None]:
    """Trade the newest boundary messages with all neighbours."""
    outgoing = {neighbour: method.outgoing(neighbour) for neighbour in method.neighbours}
    for neighbour, payload in (yield from exchange(block, outgoing)).items():
        method.absorb(neighbour, payload)


def _check(block: Block, method: Relaxation, coordinator: Coordinator, sweeps: int) -> Step[Status]:
    local = yield from method.measure(block)
    status = yield from coordinator.check(sweeps, local, method.judge, method.combine)
    method.review(status)
    if status.save:
        block.save(status.iteration, method.snapshot())
    return status


class _Post(NamedTuple):
    clock: int
    active: bool
    wakes: int
    """The active posts so far. One may be replaced on its way, but the next still counts it."""
    payload: Any


class _Asynchronous:
    """The `async` schedule: sweeps never wait, and each check advances between them as its messages come.

    A block joins the next check once it has made its share of sweeps or cannot sweep. Falling quiet only
    brings that check forward, and every status wakes every block, so quiet can neither end nor hang a run.
    """

    def __init__(self, block: Block, method: Relaxation, criteria: Criteria) -> None:
        self._block, self._method, self._criteria = block, method, criteria
        self._coordinator = Coordinator(block, criteria)
        self._sweeps = 0
        self._clock = 0  # sweeps, plus the rounds that passed while asleep
        self._awake = True
        self._wakes = 0
        self._allowance = math.inf if criteria.maxiter is None else criteria.maxiter - criteria.start
        self._heard = dict.fromkeys(method.neighbours, _Post(0, True, 0, None))

    def run(self) -> Step[Status]:
        checks = self._checks()
        while True:
            self._listen()
            try:
                next(checks)
            except StopIteration as end:
                return end.value
            if self._may_sweep():
                yield from self._sweep()
            else:
                yield Request.WAIT

    def _checks(self) -> Step[Status]:
        due = self._criteria.first_check
        while True:
            if due:
                while self._sweeps < due and self._may_sweep():
                    if self._sweeps and limit_reached(self._block.control, 0, None):
                        break
                    yield Request.WAIT
                # All blocks then copy their states at nearly the same time.
                yield from allreduce(self._block, 0)
            measured = self._sweeps
            status = yield from _check(self._block, self._method, self._coordinator, measured)
            if status.reason:
                return status
            due = max(measured + status.gap, self._sweeps + 1)
            self._awake = True

    def _may_sweep(self) -> bool:
        if not self._awake or self._sweeps >= self._allowance:
            return False
        limit = self._criteria.max_staleness
        return limit is None or all(self._clock - post.clock <= limit for post in self._heard.values())

    def _sweep(self) -> Step[None]:
        stats = self._block.stats
        lags = [self._clock - post.clock for post in self._heard.values() if post.active]
        stats.staleness = max([stats.staleness, *lags])
        self._awake = active = bool(self._method.sweep())
        self._sweeps += 1
        self._clock += 1
        yield Request.SWEPT
        # A block that passes news on, as the owner of a coarse problem does, should post the newest.
        self._listen()
        self._post(active)

    def _post(self, active: bool) -> None:
        self._wakes += active
        for neighbour in self._method.neighbours:
            payload = self._method.outgoing(neighbour)
            self._block.post(neighbour, _Post(self._clock, active, self._wakes, payload))

    def _listen(self) -> None:
        news = self._block.news()
        asleep = not self._awake
        for neighbour, post in news.items():
            self._method.absorb(neighbour, post.payload)
            self._awake |= post.wakes > self._heard[neighbour].wakes
            self._heard[neighbour] = post._replace(payload=None)
        if asleep and news:
            self._keep_up()

    def _keep_up(self) -> None:
        """Move a sleeping block's clock on: its messages are current, so it must not hold others back."""
        lead = max(post.clock for post in self._heard.values()) - self._awake
        if lead > self._clock:
            self._clock = lead
            if self._criteria.max_staleness is not None:
                self._post(active=False)
