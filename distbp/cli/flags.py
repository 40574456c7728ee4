"""Flags that several commands share. Each carries the name of its Python option, and None when not given."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import click

from distbp.formats.extensions import TABLE_ORDERS

Decorator = Callable[[Any], Any]

_BYTES = re.compile(r"(?i)\s*(\d+\.?\d*(?:e\+?\d+)?|\.\d+)\s*(?:([kmgt])(i?))?b?\s*")


class _Bytes(click.ParamType):
    name = "bytes"

    def convert(self, value: Any, param: Any, ctx: Any) -> float:
        found = _BYTES.fullmatch(str(value))
        if not found:
            self.fail(f"{value!r} is not a size such as 500MB, 4GiB or 2e9.", param, ctx)
        return float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index((found[2] or " ").lower())


def _together(*flags: Decorator) -> Decorator:
    def decorate(command: Any) -> Any:
        for flag in reversed(flags):
            command = flag(command)
        return command

    return decorate


def choice(*names: str) -> click.Choice[str]:
    """The type of a flag that takes one of `names`, in any case."""
    return click.Choice(names, case_sensitive=False)


def number_or_name(text: str) -> float | str:
    """Return the value of a flag such as ``--c``."""
    try:
        return float(text)
    except ValueError:
        return text.lower()


def output_flag(what: str, extensions: Sequence[str]) -> Decorator:
    """``-o``, which arrives as `output`."""
    return click.option("-o", "--output", metavar="FILE", help=f"Write {what}: {', '.join(extensions)}.")


json_flag = click.option("--json", "as_json", is_flag=True, help="Print the summary as one JSON object.")
plot_flag = click.option("--plot", metavar="FILE", help="Draw the run: .png, .svg, .pdf.")
seed_flag = click.option("--seed", type=int, help="Seed of all that is random.  [default: 0]")
grid_flag = click.option(
    "--grid", metavar="SHAPE", help="The grid of a file's unknowns, for blocks and pictures."
)
memory_flag = click.option("--memory-limit", type=_Bytes(), help="Most memory to use, such as 4GB.")

problem_flags = _together(
    click.option("--problem", metavar="NAME", help="Generate a problem, such as membrane or poisson3d."),
    click.option("--size", metavar="SHAPE", help="Its size, such as 1000x1000."),
)

node_flags = _together(
    click.option("--block-size", type=int, help="Unknowns a node.  [default: found from the matrix]"),
    click.option("--coordinates", metavar="FILE", help="The nodes' positions, one a row, for elasticity."),
    click.option("--near-null-space", metavar="FILE", help="Vectors of little energy, one a column."),
)

model_flags = _together(
    click.option(
        "--table-order", type=choice(*TABLE_ORDERS), help="Who ordered the tables of .uai or .xdsl."
    ),
    click.option("-e", "--evidence", metavar="FILE", help="Evidence: UAI's format, or .json by name."),
    click.option(
        "--observe",
        metavar="VARIABLE=STATE",
        multiple=True,
        help="One observation, by name or as #INDEX; may be repeated.",
    ),
)

run_flags = _together(
    click.option("--workers", type=int, help="Ray actors; 0 runs in this process.  [default: the faster]"),
    click.option("--address", metavar="HOST:PORT", help="Join a running Ray cluster."),
    click.option("--blocks", type=int, help="Blocks to cut the problem into.  [default: one per worker]"),
    click.option(
        "--partitioner",
        metavar="NAME|FILE",
        help="auto, metis, geometric, contiguous, random, or a file of block numbers.  [default: auto]",
    ),
    click.option("--schedule", type=choice("sync", "async"), help="Whether blocks wait.  [default: sync]"),
    click.option(
        "--sweep",
        type=choice("parallel", "sequential", "residual"),
        help="Order of updates inside a block.  [default: sequential]",
    ),
    click.option("--damping", type=float, help="Weight of the old message, from 0 to below 1."),
    click.option("--max-staleness", type=int, help="Under async, the most sweeps by which a block may lead."),
    click.option("--rtol", type=float, help="Relative tolerance of the stopping rule."),
    click.option("--maxiter", type=int, help="Most iterations; turns off the exit on a stall."),
    click.option("--time-limit", type=float, metavar="SECONDS", help="For the whole command."),
    memory_flag,
    seed_flag,
    click.option(
        "--checkpoint", metavar="FILE", help="Save the state here, and resume from it if it exists."
    ),
    click.option("--progress/--no-progress", default=None, help="Progress bar.  [default: on a terminal]"),
    json_flag,
    plot_flag,
)
