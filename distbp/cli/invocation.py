"""The course of every command: check the paths, run the solver, then save, draw and report its result."""

import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any

import click

from distbp.cli.outputs import check_outputs, partial_path
from distbp.cli.terminal import notify, print_fields
from distbp.errors import InputError, Interrupted, NotConvergedError, suggestion
from distbp.formats.extensions import PICTURE, checked_extension

# Of a time limit, what is kept back for writing and exiting, and for drawing; at most a fifth of it.
_CLOSING_SECONDS = 0.25
_DRAWING_SECONDS = 1.5


class Invocation:
    """One call of a command. Make it first, so that a bad path is refused before anything is read.

    `flags` are the command's keywords. Those of `distbp.cli.flags` that are no option of a solver are taken
    here, and `options` holds the rest that were given. `inputs` are the files read, and `extensions` those
    that ``-o`` may have; None leaves that open. `outputs` are further files that the command writes.
    """

    def __init__(
        self,
        flags: Mapping[str, Any],
        inputs: Sequence[str | None],
        extensions: Sequence[str] | None = None,
        outputs: Sequence[str] = (),
    ) -> None:
        self.options = {name: value for name, value in flags.items() if value is not None}
        self.output: str | None = self.options.pop("output", None)
        self.plot: str | None = self.options.pop("plot", None)
        self.as_json: bool = self.options.pop("as_json", False)
        self._address = self.options.pop("address", None)
        self._shows_progress = "progress" in flags
        self._partition_file = _partition_file(self.options.get("partitioner"))
        self._inputs = [path for path in (*inputs, self._partition_file) if path is not None]
        if self.output is not None and extensions is not None:
            checked_extension(self.output, extensions)
        if self.plot is not None:
            checked_extension(self.plot, PICTURE)
            if find_spec("matplotlib") is None:
                raise InputError("--plot needs Matplotlib: pip install matplotlib")
        written = (self.output, self.plot, self.options.get("checkpoint"), *outputs)
        check_outputs([path for path in written if path is not None], self._inputs)
        self._deadline = None
        if self.options.get("time_limit", 0) > 0:
            from distbp.runtime.deadline import Deadline

            limit = self.options["time_limit"]
            started = click.get_current_context().obj or time.monotonic()
            closing = min(limit / 5, _CLOSING_SECONDS + _DRAWING_SECONDS * bool(self.plot))
            self._deadline = Deadline(limit - closing, elapsed=time.monotonic() - started)

    def run(self, solver: Callable[..., Any], *arguments: Any, **parts: Any) -> None:
        """Call ``solver(*arguments, **options)``, and `report` its result with the keywords `parts`.

        If the solver gives up or is interrupted, its best state is reported and saved under a name that
        marks it as partial, and the error goes on to `main`.
        """
        try:
            with ExitStack() as exits:
                result = solver(*arguments, **self._solver_options(exits))
        except (NotConvergedError, Interrupted) as error:
            if error.result is not None:
                self.report(error.result, **parts, partial=True)
            raise
        self.report(result, **parts)

    def report(
        self,
        result: Any,
        *,
        summary: Callable[[Any], Mapping[str, Any]],
        save: Callable[[str, Any], None] | None = None,
        draw: Callable[[Any, Any], Any] | None = None,
        extra: Mapping[str, Any] | None = None,
        details: Callable[[Any], None] | None = None,
        partial: bool = False,
    ) -> None:
        """Write ``-o`` by ``save(path, result)``, print the result, and make the ``--plot``.

        The terminal gets what ``details(result)`` prints, then the labels and values of ``summary(result)``.
        ``--json`` gets the result's scalar fields and `extra` instead. ``draw(result, ax)`` fills a panel
        beside those of the history and the blocks' activity.
        """
        written = None
        if self.output is not None and save is not None:
            written = partial_path(self.output, self._inputs) if partial else self.output
            save(written, result)
        if self.as_json:
            from distbp.formats.json_files import to_json

            click.echo(to_json({**result.to_dict(vectors=False), **(extra or {}), "output": written}))
        else:
            if details is not None:
                details(result)
            print_fields({**summary(result), "written to": written})
        if partial and written:
            notify(f"the best state so far is in {written}")
        if self.plot is not None:
            from distbp import plots

            panels = [] if draw is None else [lambda ax: draw(result, ax)]
            plots.save(plots.overview(result, *panels), self.plot)

    def _solver_options(self, exits: ExitStack) -> dict[str, Any]:
        options = dict(self.options)
        if self._partition_file is not None:
            from distbp.formats.vectors import read_partition

            options["partitioner"] = read_partition(self._partition_file)
        if self._shows_progress:
            options.setdefault("progress", sys.stderr.isatty())
        if self._address is not None:
            from distbp.runtime.ray.cluster import Cluster

            options["cluster"] = exits.enter_context(Cluster(options.pop("workers", None), self._address))
        if self._deadline is not None:
            options["time_limit"] = max(0.0, self._deadline.remaining)
        return options


def run_fields(result: Any) -> dict[str, Any]:
    """Return the lines of a summary that say where a `RunResult` ran, and for how long."""
    place = f"{result.workers} Ray worker{'s' * (result.workers > 1)}" if result.workers else "this process"
    return {
        "ran on": f"{place}, {result.blocks} block{'s' * (result.blocks > 1)}",
        "recoveries": result.recoveries or None,
        "time": f"{result.seconds:.3g} s",
    }


def _partition_file(partitioner: str | None) -> str | None:
    if partitioner in (None, "auto"):
        return None
    from partitioners import METHODS

    if partitioner not in METHODS and not os.path.exists(partitioner):
        known = f"{', '.join(METHODS)} nor a file.{suggestion(partitioner, METHODS)}"
        raise InputError(f"the partitioner {partitioner!r} is neither one of {known}")
    return None if partitioner in METHODS else partitioner
