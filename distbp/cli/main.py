"""The ``distbp`` command: finds the subcommand, and turns errors into messages and exit codes."""

import gc
import logging
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

import click

from distbp import __version__
from distbp.cli.terminal import notify
from distbp.compilation.ahead import compiling_ahead
from distbp.errors import ClusterError, InputError, Interrupted, NotConvergedError, suggestion

# Each is the `command` of the module of its name, which is imported only when it is called.
COMMANDS = {
    "solve": "Solve a sparse positive definite system Ax = b.",
    "variances": "Compute the marginal variances of a Gaussian field.",
    "diagnose": "Say how hard a matrix or a model is, before a run.",
    "marginals": "Compute the marginals of a Bayesian or Markov network.",
    "map": "Find the most probable assignment of a network or a grid.",
    "partition": "Cut a graph into blocks.",
    "compile": "Compile all kernels now, so that no later run has to.",
    "launch": "Run a command on several hosts, over SSH or Slurm.",
    "scale": "Run a scaling study on your own matrix or model.",
}
_COMPILER = logging.getLogger("partitioners._core.jit")


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in COMMANDS:
            ctx.fail(f"there is no command {cmd_name!r}.{suggestion(cmd_name, COMMANDS)}")
        return import_module(f"distbp.cli.{cmd_name}").command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.group(
    cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(__version__, prog_name="distbp")
@click.pass_context
def _distbp(ctx: click.Context) -> None:
    """Distributed message passing for sparse linear systems, Gaussian fields and discrete graphical models.

    Exit codes: 0 done, 2 bad input, 3 not converged, 4 cluster failure, 130 interrupted.
    """
    ctx.with_resource(compiling_ahead(str(ctx.invoked_subcommand), _COMPILER))


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, by default this process's own, and return its exit code."""
    started, whole_process = time.monotonic(), arguments is None
    if whole_process:
        # The interpreter's own start-up counts towards a time limit.
        started -= time.process_time()
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
        # The imports make a million lasting objects, which the collector would keep walking.
        gc.set_threshold(100_000, 20, 20)
    try:
        with _notices():
            return _distbp.main(arguments, "distbp", standalone_mode=False, obj=started) or 0
    except click.ClickException as error:
        error.show()
        return InputError.exit_code
    except click.Abort:
        notify("interrupted")
        return Interrupted.exit_code
    except (InputError, NotConvergedError, ClusterError) as error:
        notify(f"error: {error}")
        return error.exit_code
    except MemoryError as error:
        notify(f"error: this problem does not fit in memory. {error}")
        return InputError.exit_code
    except ImportError as error:
        if error.name != "numba":
            raise
        notify(f"error: {error}")
        return InputError.exit_code
    except OSError as error:
        notify(f"error: {error}")
        return InputError.exit_code
    finally:
        if whole_process:
            gc.freeze()


class _Notice(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        notify(record.getMessage())


@contextmanager
def _notices() -> Iterator[None]:
    """Show warnings, and the announcement of a compilation, as one line each on standard error."""

    def show(message: Any, *_: Any, **__: Any) -> None:
        notify(f"warning: {message}")

    with ExitStack() as exits, warnings.catch_warnings():
        warnings.showwarning = show
        exits.callback(_COMPILER.setLevel, _COMPILER.level)
        _COMPILER.setLevel(logging.INFO)
        handler = _Notice()
        for logger in _COMPILER, logging.getLogger("distbp"):
            logger.addHandler(handler)
            exits.callback(logger.removeHandler, handler)
        yield
