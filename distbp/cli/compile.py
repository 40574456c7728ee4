"""``distbp compile``."""

import time
from contextlib import closing

import click

from distbp.compilation.building import GROUPS, build, exercises


@click.command()
@click.argument("groups", nargs=-1, type=click.Choice(GROUPS))
def command(groups: tuple[str, ...]) -> None:
    """Compile the kernels on all cores, so that no later run on this kind of processor has to.

    Name linear or discrete to compile only what that family needs. Kernels are kept beside the package, or
    in the user's cache folder if that is read-only, or in NUMBA_CACHE_DIR if it is set.
    """
    from distbp.runtime.display import Display

    chosen, started = exercises(groups or GROUPS), time.monotonic()
    with closing(Display()) as display:
        compiled = build(chosen, lambda done: display.count(done, len(chosen), "compiling kernels"))
    click.echo(f"compiled in {time.monotonic() - started:.0f} s" if compiled else "already compiled")
