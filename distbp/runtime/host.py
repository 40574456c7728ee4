"""The scheduler that drives one process's blocks through one run, in either engine."""

import heapq
import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from distbp.results import BlockStats
from distbp.runtime.blas_threads import one_blas_thread
from distbp.runtime.block import Block, Control, Message, Program, Request, Step
from distbp.runtime.deadline import GRACE_SECONDS, working_time
from distbp.runtime.delays import Delays, Disturbance
from partitioners._core.interruption import checking
from partitioners._core.jit import compile_seconds

_SPELLS_KEPT = 2000


class Network(Protocol):
    """A host's way to the blocks of other hosts, and its clock."""

    modelled: bool

    def now(self) -> float: ...

    def send(self, messages: Sequence[Message]) -> None: ...

    def collect(self, timeout: float | None) -> Iterable[Message]:
        """Return the messages that have arrived, waiting up to `timeout` for the first."""


@dataclass
class _Task:
    block: Block
    steps: Step[Any]
    disturbance: Disturbance | None
    waiting: bool = False
    sweep_time: float = 0.0
    used: float = 0.0  # processor time since the last sweep ended: one with exchanges takes several turns


def _steps(program: Program, block: Block, payload: Any) -> Step[Any]:
    outcome = program(block, payload)
    del payload
    return (yield from outcome) if isinstance(outcome, Generator) else outcome


class Host:
    """Resumes each block that can go on, routes its messages, and applies injected delays."""

    def __init__(
        self,
        stores: Mapping[int, dict[str, Any]],
        count: int,
        control: Control,
        delays: Delays | None,
        network: Network,
        emit: Callable[[Any], None],
    ) -> None:
        self._blocks = {k: Block(k, count, store, control, self._route, emit) for k, store in stores.items()}
        self.stats = [block.stats for block in self._blocks.values()]
        self._delays = delays
        self._network = network
        self._ticks = network.modelled and delays is not None
        self._control, self._deadline = control, control.deadline
        self._tasks: dict[int, _Task] = {}
        self._ready: deque[_Task] = deque()
        self._timers: list[tuple[float, int, _Task | Message]] = []
        self._arrived: deque[Message] = deque()  # during a step, which must not see its mailboxes change
        self._order = itertools.count()
        self._results: dict[int, Any] = {}
        self._sending = 0.0
        self._began = working_time()

    @one_blas_thread
    def run(self, program: Program, inputs: Callable[[int], Any]) -> dict[int, Any]:
        """Run `program` on every block to its end, and return the results by block.

        Raises `LimitReached` at a program's `poll` once the time is up. Between the steps of its blocks, a
        run has `GRACE_SECONDS` more, so a short one always ends. A `Coordinator` extends both.
        """
        for k, block in self._blocks.items():
            block.stats.modelled = self._ticks
            disturbance = Disturbance(self._delays, k) if self._delays else None
            self._tasks[k] = _Task(block, _steps(program, block, inputs(k)), disturbance)
        self._ready.extend(self._tasks.values())
        try:
            with checking(self._check):
                return self._drive()
        finally:
            self._control.end_program()
            # Blocks and host refer to each other; parting them frees the arrays without the collector.
            self._blocks.clear()
            self._tasks.clear()
            self._ready.clear()
            self._arrived.clear()
            self._timers.clear()
            self._results = {}

    def _drive(self) -> dict[int, Any]:
        overdue = max(self._deadline.limit, self._deadline.elapsed) + GRACE_SECONDS
        while True:
            while self._timers and self._timers[0][0] <= self._network.now():
                self._fire(heapq.heappop(self._timers)[2])
            if self._ready:
                self._resume(self._ready.popleft())
            if len(self._results) == len(self._blocks) and not self._timers:
                return self._results
            if overdue < math.inf and self._deadline.elapsed > overdue:
                self._deadline.enforce()
            self._collect()

    def _check(self) -> None:
        self._control.enforce()
        # The network raises if the driver has given the run up.
        self._arrived += self._network.collect(0.0)

    def _collect(self) -> None:
        timeout = None
        while self._arrived:
            self._deliver(self._arrived.popleft())
        if self._ready:
            timeout = 0.0
        elif self._timers:
            timeout = max(0.0, self._timers[0][0] - self._network.now())
        for message in self._network.collect(timeout):
            self._deliver(message)

    def _fire(self, timer: _Task | Message) -> None:
        if isinstance(timer, _Task):
            self._ready.append(timer)
        else:
            self._forward([timer])

    def _resume(self, task: _Task) -> None:
        stats = task.block.stats
        start, sending = working_time(), self._sending
        processor = time.thread_time() - compile_seconds() if task.disturbance else 0.0
        request = None
        try:
            request = next(task.steps)
        except StopIteration as end:
            self._results[stats.index] = end.value
            stats.wait_seconds = start - self._began - stats.compute_seconds - stats.exchange_seconds
        spent = working_time() - start
        stats.exchange_seconds += self._sending - sending
        stats.compute_seconds += spent - (self._sending - sending)
        stats.finished = self._network.now() if self._ticks else self._deadline.elapsed
        if not self._ticks:
            _record(stats, stats.finished - spent, stats.finished, stalled=False)
        task.waiting = request is Request.WAIT
        if task.disturbance:
            task.used += time.thread_time() - compile_seconds() - processor
        if request is Request.SWEPT:
            stats.sweeps += 1
            if task.disturbance:
                used, task.used = task.used, 0.0
                task.sweep_time = 1.0 if self._network.modelled else max(used, 0.0) / task.block.sweep_ticks
            self._rest(task)

    def _rest(self, task: _Task) -> None:
        """Put a block aside for its sweep's modelled time, and for a stall if it draws one."""
        stats = task.block.stats
        ticks = task.block.sweep_ticks
        work = (ticks if self._ticks else 1.0) if self._network.modelled else 0.0
        stall = task.disturbance.stall(ticks) * task.sweep_time if task.disturbance else 0.0
        if self._ticks:
            _record(stats, stats.finished, stats.finished + work, stalled=False)
        if stall:
            _record(stats, stats.finished + work, stats.finished + work + stall, stalled=True)
        self._after(work + stall, task)

    def _after(self, delay: float, timer: _Task | Message) -> None:
        heapq.heappush(self._timers, (self._network.now() + delay, next(self._order), timer))

    def _route(self, messages: Sequence[Message]) -> None:
        if not self._delays:
            self._forward(messages)
            return
        for message in messages:
            task = self._tasks[message.source]
            if task.disturbance and (delay := task.disturbance.link() * task.sweep_time):
                self._after(delay, message)
            else:
                self._forward([message])

    def _forward(self, messages: Sequence[Message]) -> None:
        remote = []
        for message in messages:
            if message.target in self._blocks:
                self._deliver(message)
            else:
                remote.append(message)
        if remote:
            start = time.monotonic()
            self._network.send(remote)
            self._sending += time.monotonic() - start

    def _deliver(self, message: Message) -> None:
        task = self._tasks[message.target]
        task.block.deliver(message)
        if task.waiting:
            task.waiting = False
            self._ready.append(task)


def _record(stats: BlockStats, start: float, end: float, stalled: bool) -> None:
    if len(stats.activity) < _SPELLS_KEPT:
        stats.activity.append((start, end, stalled))
