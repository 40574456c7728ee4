"""One call of a solver: its limits, signals, checkpoint and result."""

import copy
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Self, TypeVar

from distbp.errors import InputError, Interrupted
from distbp.resources import format_bytes, usable_memory
from distbp.results import Progress, Reason, RunResult
from distbp.runtime.block import Control
from distbp.runtime.checkpoint import Snapshot
from distbp.runtime.coordinator import Checked, limit_reached
from distbp.runtime.deadline import GRACE_SECONDS, Deadline, LimitReached
from distbp.runtime.monitor import Account, Monitor
from distbp.runtime.options import RunOptions
from distbp.runtime.ray import limits
from distbp.runtime.waiting import holding
from partitioners._core.interruption import checking

R = TypeVar("R", bound=RunResult)

# Without `memory_limit`, the rest is left for the caller's own data and the system.
_MEMORY_SHARE = 0.9


class Run:
    """A context manager around one call of a solver, to which every `Session` of the call reports.

    Inside it, `interruption.poll` raises `LimitReached` once the time is up, Ctrl-C and SIGTERM
    end the work at its next check, and `lock` is held.
    """

    def __init__(self, options: RunOptions, lock: AbstractContextManager[Any] | None = None) -> None:
        self.options = options
        self.deadline = Deadline(options.time_limit)
        if options.anytime:
            self.deadline.reprieve(GRACE_SECONDS)
        self.account = Account()
        self.monitor = Monitor(Control(self.deadline), self.account, options.callback)
        self._lock = lock
        self._signals: list[int] = []
        self._leases: dict[int, Any] = {}
        self._exits = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as exits:
            self._catch_signals(exits)
            exits.enter_context(checking(self.deadline.enforce))
            if self._lock is not None:
                exits.enter_context(self._lock)
            if self.options.progress:
                from distbp.runtime.display import Display

                display = Display(self.options.rtol)
                self.monitor.show = display.update
                exits.callback(display.close)
            self._exits = exits.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        with self._exits:
            # Numba makes a SystemError of a signal that arrives while a kernel returns a tuple.
            if kind in (None, LimitReached, SystemError) and self._signals:
                raise Interrupted
            reason = self.monitor.reason
            if kind is None and reason and (reason.converged or reason == Reason.FLOAT64_LIMIT):
                self.monitor.snapshots.discard_file()

    @contextmanager
    def nested(self, options: RunOptions | None = None, visible: bool = False) -> Iterator["Run"]:
        """Yield a run for a part of the work, under other `options`, on this one's clock and account.

        Unless it is `visible`, the history, the callback and the checkpoint see nothing of it.
        """
        inner = copy.copy(self)
        inner.options = options or self.options
        if visible:
            yield inner
            return
        inner.monitor = Monitor(self.monitor.control, self.account)
        inner.recoverable = False
        try:
            yield inner
        finally:
            inner.monitor.end()

    def resume(self, problem: Callable[[], str]) -> None:
        """Open the checkpoint, if one was asked for. `problem` returns the problem's `fingerprint`."""
        if self.options.checkpoint is not None:
            self.monitor.snapshots.open(self.options.checkpoint, problem)

    @property
    def saved(self) -> Snapshot | None:
        """The newest snapshot. A program's inputs read it, so that one started again takes up from there."""
        return self.monitor.snapshots.newest

    @saved.setter
    def saved(self, snapshot: Snapshot | None) -> None:
        self.monitor.snapshots.newest = snapshot

    @property
    def recoverable(self) -> bool:
        """Whether actors send snapshots without a checkpoint. Unset it for a very large state."""
        return self.monitor.snapshots.recoverable

    @recoverable.setter
    def recoverable(self, value: bool) -> None:
        self.monitor.snapshots.recoverable = value

    @property
    def history(self) -> list[Progress]:
        """An entry for each check so far."""
        return self.monitor.history

    @property
    def stopping(self) -> bool:
        """Whether a signal or the callback has asked for the end, so that no further work should start."""
        return self.monitor.stopping

    def spent(self, iterations: int | None = None) -> Reason | None:
        """Return the limit that has been reached, if any; `maxiter` counts only if `iterations` is given."""
        maxiter = None if iterations is None else self.options.maxiter
        return limit_reached(self.monitor.control, iterations or 0, maxiter)

    def report(self, iteration: int, residual: float, reason: Reason | None = None, **details: Any) -> None:
        """Record a check that the driver made itself. Without a `reason`, another one must follow."""
        self.monitor.handle(Checked(Progress(iteration, residual, self.deadline.elapsed, details), reason))
        if reason:
            self.monitor.end()

    def memory(self, driver: bool = False, share: float = _MEMORY_SHARE) -> float:
        """Return the bytes that the call may use, on all its nodes or on the `driver` alone.

        Without a `memory_limit` that is a `share` of what there is.
        """
        limit, cluster, workers = self.options.memory_limit, self.options.cluster, self.options.workers
        joined = cluster is not None or (bool(workers) and limits.elsewhere())
        if joined and not driver:
            return share * (cluster or self._implicit_pool()).memory if limit is None else limit
        own = share * usable_memory()
        return own if limit is None else min(limit, own) if joined else limit

    def _implicit_pool(self) -> Any:
        """Return the actors that the call's sessions will share, on a Ray that distbp has not started."""
        from distbp.runtime.ray.lease import Lease

        workers = int(self.options.workers or 0)
        if workers not in self._leases:
            self._leases[workers] = Lease(self._exits, workers)
            self._exits.callback(self._leases[workers].end)
        return self._leases[workers].renew()

    def require_memory(self, needed: float, what: str, remedy: str = "", driver: bool = False) -> None:
        """Refuse `what` before it is allocated, if it needs more bytes than `memory` allows."""
        allowed = self.memory(driver)
        if needed <= allowed:
            return
        if allowed == self.options.memory_limit:
            more = "raise memory_limit"
        else:
            more = "use a machine with more memory" if driver else "use a cluster with more memory"
        amount = f"about {format_bytes(needed)} of" if needed < float("inf") else "far more"
        raise InputError(
            f"{what} needs {amount} memory, but only {format_bytes(allowed)} are allowed; "
            + (f"{remedy}, or {more}" if remedy else more)
        )

    def result(self, kind: type[R], reason: Reason, **fields: Any) -> R:
        """Return the call's result with its account, or raise `Interrupted` with it after a signal."""
        self.monitor.reason = reason
        result = kind(
            reason=reason,
            seconds=self.deadline.elapsed,
            workers=self.account.placement.workers,
            blocks=self.account.placement.blocks,
            recoveries=self.account.recoveries,
            history=tuple(self.history),
            block_stats=tuple(self.account.blocks),
            **fields,
        )
        if self._signals:
            raise Interrupted(result)
        return result

    def _catch_signals(self, exits: ExitStack) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        for number, usual in ((signal.SIGINT, signal.default_int_handler), (signal.SIGTERM, signal.SIG_DFL)):
            if signal.getsignal(number) == usual:
                signal.signal(number, self._on_signal)
                exits.callback(signal.signal, number, usual)

    def _on_signal(self, number: int, _: Any) -> None:
        """Let work that makes checks end at its next one; stop anything else, or a second time, at once."""
        self._signals.append(number)
        self.monitor.control.stop = True
        if len(self._signals) > 1 or not self.account.checking:
            raise Interrupted


class Reusable:
    """Base of the objects that keep blocks between calls. Calls from several threads take turns.

    A subclass makes each call inside `_run`, and has `_exits` close what it opens.
    """

    def __init__(self) -> None:
        self._exits = ExitStack()
        self._lock = threading.RLock()
        self._closed = False
        self._busy = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def close(self) -> None:
        """Free the blocks, and stop Ray if this object started it."""
        with self._lock:
            self._closed = True
            self._exits.close()

    def _run(self, options: RunOptions) -> Run:
        return Run(options, self._turn())

    @contextmanager
    def _turn(self) -> Iterator[None]:
        name = type(self).__name__
        with holding(self._lock):
            if self._closed:
                raise InputError(f"this {name} is closed")
            if self._busy:
                raise InputError(f"a callback cannot ask the {name} that is running it; use a second one")
            try:
                self._busy = True
                yield
            finally:
                self._busy = False
