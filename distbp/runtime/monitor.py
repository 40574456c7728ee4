"""The driver's ear for the events of a run: its history, callback, progress bar and snapshots."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from distbp.results import BlockStats, Progress, Reason
from distbp.runtime.block import Control, Placement, SavedPart
from distbp.runtime.checkpoint import Snapshots
from distbp.runtime.coordinator import Checked


@dataclass
class Account:
    """What a call shares with the runs nested in it. `checking` holds the monitors that expect a check."""

    placement: Placement = field(default_factory=Placement)
    blocks: Sequence[BlockStats] = ()
    recoveries: int = 0
    checking: set["Monitor"] = field(default_factory=set)


class Monitor:
    """Takes the events that blocks emit, and answers through `control`. `reason` is the last check's."""

    def __init__(
        self, control: Control, account: Account, callback: Callable[[Progress], Any] | None = None
    ) -> None:
        self.control = control
        self.deadline = control.deadline
        self.account = account
        self.history: list[Progress] = []
        self.reason: Reason | None = None
        self.snapshots = Snapshots(self.deadline)
        self.show: Callable[[Progress], None] | None = None
        self._callback = callback

    @property
    def stopping(self) -> bool:
        """Whether a signal or the callback has asked for the end."""
        return self.control.stop

    @property
    def wants_statistics(self) -> bool:
        """Whether all blocks must be reached before the run ends: for figures, snapshot parts or a stop."""
        return self._callback is not None or self.snapshots.incomplete or self.stopping

    def begin(self, placement: Placement) -> None:
        """Start following a program."""
        self.account.placement = placement
        self.control.save = False
        self.control.save_at_end = self.snapshots.path is not None
        self.snapshots.expect(placement)

    def end(self) -> None:
        """Stop following it."""
        self.account.checking.discard(self)

    def handle(self, event: Checked | SavedPart) -> None:
        """Take an event."""
        if isinstance(event, SavedPart):
            if self.snapshots.completed_by(event):
                self.control.save = False
            return
        self.reason = event.reason
        self.account.checking.add(self)
        if event.reason == Reason.TIME_LIMIT:
            self.deadline.expire()
        self.history.append(event.progress)
        if self.show:
            self.show(event.progress)
        if self._callback:
            answer = self._callback(replace(event.progress, blocks=tuple(self.account.blocks)))
            if answer is True or answer is np.True_:
                self.control.stop = True
        if self.snapshots.claim():
            self.control.save = True
