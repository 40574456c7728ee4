"""The progress bar."""

import math

from rich.console import Console
from rich.progress import BarColumn, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bar

from distbp.results import Progress


class Display:
    """Shows on a terminal's standard error how many of the orders of magnitude to `target` are done."""

    def __init__(self, target: float = 0.0) -> None:
        console = Console(stderr=True)
        columns = (
            SpinnerColumn(),
            BarColumn(20),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
        )
        self._bar = Bar(
            *columns,
            console=console,
            transient=True,
            refresh_per_second=5,
            redirect_stdout=False,
            disable=not (console.is_terminal or console.is_jupyter),
        )
        self._task = self._bar.add_task("setting up", total=None)
        self._target = max(target, 1e-16)
        self._first = 0.0
        self._bar.start()

    def update(self, progress: Progress) -> None:
        text = f"iteration {progress.iteration}  residual {progress.residual:.2e}"
        self._bar.update(self._task, description=text)
        if self._target < progress.residual < math.inf:
            self._first = max(self._first, progress.residual)
            span = math.log(self._first / self._target)
            self._bar.update(self._task, total=span, completed=math.log(self._first / progress.residual))

    def count(self, done: int, total: int, text: str) -> None:
        """Show a share of the work in place of a residual."""
        self._bar.update(self._task, description=text, total=total, completed=done)

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()
