"""``distbp scale``."""

from importlib.util import find_spec
from pathlib import Path

import click

from distbp.cli.terminal import notify, printable


@click.command()
@click.argument("description", type=click.Path(path_type=Path))
@click.option(
    "--output",
    type=click.Path(path_type=Path),
    default="results/scaling",
    show_default=True,
    help="The folder.",
)
@click.option("--address", metavar="HOST:PORT", help="Run the cases that have workers on this cluster.")
def command(description: Path, output: Path, address: str | None) -> None:
    """Run the experiments of a TOML DESCRIPTION, and write results.csv and a picture of each.

    Cases that results.csv holds are skipped, so the same command resumes an interrupted study.

    \b
        [strong]
        matrix = "A.mtx"
        x = "workers"
        workers = [1, 2, 4]
    """
    from distbp.scaling import study
    from distbp.scaling.description import read

    experiments, table = read(description), output / "results.csv"
    output.mkdir(parents=True, exist_ok=True)
    varied = {experiment.name: [experiment.x, *experiment.varied] for experiment in experiments}
    for row in study.run(experiments, table, address):
        case = ", ".join([row["experiment"], *(f"{name}={row[name]}" for name in varied[row["experiment"]])])
        time = f", {row['blocks']} blocks, {row['seconds']:.3g} s {row['time']}" if "seconds" in row else ""
        click.echo(printable(f"{case}: {row['reason']}{time}"))
    if find_spec("matplotlib") is None:
        notify(f"the figures are in {table}. For pictures, pip install matplotlib and run this again")
        return
    from distbp.scaling.pictures import draw

    for experiment in experiments:
        draw(experiment, study.rows_of(experiment, table), output / f"{experiment.name}.png")
