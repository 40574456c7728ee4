"""The driver's side of one call: its clock, history, callback, progress bar, snapshots and signals."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from distbp.errors import Interrupted
from distbp.results import BlockStats
from distbp.runtime.block import Control
from distbp.runtime.block import SavedPart
from distbp.runtime.checkpoint import Snapshot
from distbp.atomic import check_writable
from distbp.runtime.coordinator import Checked
from distbp.results import Progress
from distbp.results import Reason
from distbp.runtime.deadline import Deadline, LimitReached
from distbp.runtime.block import Placement
from distbp.runtime.options import RunOptions
from partitioners._core.interruption import checking

T = TypeVar("T")

logger = logging.getLogger(__name__)

# Snapshots are at least this many seconds apart, and this many times what the last one took.
SAVE_SECONDS = 2.0
_SAVE_SPACING = 40


class Monitor:
    """A context manager around one call of a solver, which every `Session.run` of the call reports to.

    `problem` returns the `fingerprint` of the whole problem, and is called only with ``checkpoint=``.
    `saved` is the newest snapshot, from the checkpoint file or from this call; the inputs of a run read it,
    so that a run which is started again after a failure takes up from there. `recoverable=False` takes no
    snapshots unless there is a checkpoint, for a state that the driver should not hold.

    Inside the block, `partitioners._core.interruption.poll` raises `LimitReached` once the time is up.
    """

    def __init__(
        self, options: RunOptions, problem: Callable[[], str] | None = None, recoverable: bool = True
    ) -> None:
        self.deadline = Deadline(options.time_limit)
        self.control = Control(self.deadline)
        self.history: list[Progress] = []
        self.blocks: Sequence[BlockStats] = ()
        self.placement = Placement(0, 1)
        self.recoveries = 0
        self.saved: Snapshot | None = None
        self.interrupted = False
        self._options = options
        self._recoverable = recoverable
        self._path = Path(options.checkpoint) if options.checkpoint is not None and problem else None
        self._problem = ""
        if self._path and problem:
            check_writable(self._path)
            self._problem = problem()
            if self._path.exists():
                self.saved = Snapshot.read(self._path, self._problem)
                logger.info("resuming from iteration %d of %s", self.saved.iteration, self._path)
        self._parts: dict[int, list[SavedPart]] = {}
        self._next_save = self.deadline.elapsed + SAVE_SECONDS
        self._stop: Reason | None = None
        self._listening = False
        self._show: Callable[[Progress], None] | None = None
        self._exits = ExitStack()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number, usual in (
                (signal.SIGINT, signal.default_int_handler),
                (signal.SIGTERM, signal.SIG_DFL),
            ):
                if signal.getsignal(number) == usual:
                    signal.signal(number, self._on_signal)
                    self._exits.callback(signal.signal, number, usual)
        if self._options.progress:
            from distbp.runtime.display import Display

            display = Display(self._options.rtol)
            self._show = display.update
            self._exits.callback(display.close)
        self._exits.enter_context(checking(lambda: self.deadline.enforce()))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        self._exits.close()
        if kind in (None, LimitReached) and self.interrupted:
            raise Interrupted
        cut_short = self.stopping or self.deadline.remaining <= 0
        finished = self._stop == Reason.CONVERGED or (self._stop is None and not cut_short)
        if kind is None and self._path and finished:
            self._path.unlink(missing_ok=True)

    @property
    def stopping(self) -> bool:
        """Whether a signal or the callback has asked for the end, so that no further run should start."""
        return self.control.stop

    @property
    def curious(self) -> bool:
        """Whether all blocks must be reached before the run ends: for figures, snapshot parts or a stop."""
        return self._options.callback is not None or bool(self._parts) or self.control.stop

    def account(self) -> dict[str, Any]:
        """Return the fields of `RunResult`."""
        return {
            "seconds": self.deadline.elapsed,
            **self.placement._asdict(),
            "recoveries": self.recoveries,
            "history": tuple(self.history),
            "block_stats": tuple(self.blocks),
        }

    def deliver(self, result: T) -> T:
        """Inside the block: return `result`, or raise `Interrupted` with it if a signal ended the run."""
        if self.interrupted:
            raise Interrupted(result)
        return result

    def begin(self, placement: Placement) -> None:
        """Start following a run."""
        self.placement = placement
        self.control.save = False
        self.control.save_at_end = self._path is not None
        self._parts = {}

    def end(self) -> None:
        """Stop following it."""
        self._listening = False

    def handle(self, event: Checked | SavedPart) -> None:
        """Take an event that a block emitted."""
        if isinstance(event, SavedPart):
            self._keep(event)
            return
        self._stop, self._listening = event.reason, True
        if event.reason == Reason.TIME_LIMIT:
            self.deadline.expire()
        self.history.append(event.progress)
        if self._show:
            self._show(event.progress)
        callback = self._options.callback
        if callback:
            answer = callback(replace(event.progress, blocks=tuple(self.blocks)))
            if answer is True or answer is np.True_:
                self.control.stop = True
        wanted = self._path is not None or (self._recoverable and self.placement.workers > 0)
        if wanted and self.deadline.elapsed >= self._next_save:
            self.control.save = True
            self._next_save = self.deadline.elapsed + SAVE_SECONDS

    def _keep(self, part: SavedPart) -> None:
        parts = self._parts.setdefault(part.serial, [])
        parts.append(part)
        if len(parts) < self.placement.blocks:
            return
        start = time.monotonic()
        self.saved = Snapshot.assemble(self._parts.pop(part.serial))
        if self._path:
            self.saved.write(self._path, self._problem)
        self.control.save = False
        self._next_save = self.deadline.elapsed + max(
            SAVE_SECONDS, _SAVE_SPACING * (time.monotonic() - start)
        )

    def _on_signal(self, *_: Any) -> None:
        """Let a run that makes checks end at its next one; stop anything else, or a second time, at once."""
        again, self.interrupted, self.control.stop = self.interrupted, True, True
        if again or not self._listening:
            raise Interrupted
