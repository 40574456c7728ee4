"""``distbp launch``."""

import click

from distbp.cli import launcher


class _Unparsed(click.Command):
    """Leaves the arguments to the launcher, which also runs where Click is not installed."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.args = args
        return args


@click.command(cls=_Unparsed)
@click.pass_context
def command(ctx: click.Context) -> None:
    ctx.exit(launcher.main(ctx.args))
