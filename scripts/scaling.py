"""Run the scaling experiments of a TOML description, and write results.csv and one picture each.

Cases that are already in results.csv are not run again, so an interrupted study resumes.
"""

import argparse
import csv
import io
import json
import statistics
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import groupby
from pathlib import Path
from typing import Any

import measuring  # noqa: F401  (one BLAS thread)
from matplotlib.figure import Figure
from scaling_description import Case, Experiment, options_of, problem_of, read

import distbp
from distbp.atomic import atomic_write
from distbp.results import BlockStats

Row = dict[str, Any]

SPLIT = ("compute", "exchange", "wait")
SETTINGS = ("problem", "method", "workers", "schedule", "partitioner", "stall_probability", "link_sweeps")
FIGURES = (
    "unknowns",
    "blocks",
    "reason",
    "iterations",
    "messages",
    "bytes",
    "time",
    "seconds",
    "ticks",
    *SPLIT,
)
COLUMNS = ("experiment", *SETTINGS, *FIGURES, "case")


def key(experiment: Experiment, case: Case) -> tuple[str, str]:
    return experiment.name, json.dumps(case, sort_keys=True)


def solve(case: Case, cluster: distbp.Cluster | None, **changes: Any) -> distbp.SolveResult:
    problem = problem_of(case)
    # Actors build their own rows. In process the system is made first, and is no part of the time.
    system = (problem,) if cluster else tuple(problem)
    try:
        return distbp.solve(*system, **options_of(case) | changes, cluster=cluster)
    except distbp.NotConvergedError as error:
        return error.result


def busy_ticks(block: BlockStats) -> float:
    """Return the modelled time of a block's sweeps, of which its `activity` may list only the first."""
    return block.sweeps * statistics.fmean(
        [end - start for start, end, stalled in block.activity if not stalled] or [0]
    )


def figures(case: Case, result: distbp.SolveResult) -> Row:
    """Take the counts from the iterations of a run. In process, model its time from them."""
    blocks = result.block_stats
    row = {
        "unknowns": problem_of(case).n,
        "blocks": result.blocks,
        "reason": result.reason,
        "iterations": result.iterations,
        "messages": sum(block.messages for block in blocks),
        "bytes": sum(block.bytes for block in blocks),
    }
    if result.workers:
        means = {
            part: statistics.fmean(getattr(block, f"{part}_seconds") for block in blocks) for part in SPLIT
        }
        return row | means | {"time": "measured", "seconds": result.seconds}
    exchange = [block.messages * case["latency"] + block.bytes / case["bandwidth"] for block in blocks]
    compute = [block.compute_seconds for block in blocks]
    seconds = max(map(sum, zip(compute, exchange, strict=True)))
    if blocks[0].modelled:
        row["ticks"] = max(block.finished for block in blocks)
        seconds *= max(1, row["ticks"] / max(1, *map(busy_ticks, blocks)))
    means = {"compute": statistics.fmean(compute), "exchange": statistics.fmean(exchange)}
    return row | means | {"wait": seconds - sum(means.values()), "time": "modelled", "seconds": seconds}


def measure(case: Case, cluster: distbp.Cluster | None) -> Row:
    """Return the figures of the run with the median time, after a small one that loads the kernels."""
    solve(
        case | {"size": 32 if case["problem"] == "poisson3d" else 200},
        cluster,
        blocks=max(2, case["workers"]),
    )
    rows = sorted(
        (figures(case, solve(case, cluster)) for _ in range(case["repeats"])), key=lambda r: r["seconds"]
    )
    return {name: case.get(name) for name in SETTINGS} | rows[len(rows) // 2]


def load(path: Path) -> dict[tuple[str, str], Row]:
    if not path.exists():
        return {}
    with path.open(newline="", encoding="utf-8-sig") as file:
        reader = csv.DictReader(file)
        if tuple(reader.fieldnames or ()) != COLUMNS:
            raise distbp.InputError(
                f"{path} has other columns than this script writes; choose another --output"
            )
        return {(row["experiment"], row["case"]): row for row in reader}


def store(path: Path, rows: Sequence[Row]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, COLUMNS)
    writer.writeheader()
    writer.writerows(rows)
    with atomic_write(path) as file:
        file.write(text.getvalue().encode())


def draw(experiment: Experiment, rows: Sequence[Row], path: Path) -> None:
    figure = Figure(
        figsize=(3.6 * len(experiment.y) + 2.5 * bool(experiment.varied), 3.3), layout="constrained"
    )
    kind = " or ".join(sorted({row["time"] for row in rows}))
    series: dict[str, list[tuple[str, Row]]] = {}
    for case, row in zip(experiment.cases, rows, strict=True):
        label = ", ".join(f"{name}={case[name]}" for name in experiment.varied)
        series.setdefault(label, []).append((str(case[experiment.x]), row))
    for ax, name in zip(figure.subplots(1, len(experiment.y), squeeze=False)[0], experiment.y, strict=True):
        if name == "split":
            draw_split(ax, [(f"{x}\n{label}", row) for label, points in series.items() for x, row in points])
            ax.set_ylabel(f"seconds a block, {kind}")
        else:
            for label, points in series.items():
                values = [float(row.get(name) or "nan") for _, row in points]
                ax.plot([x for x, _ in points], values, "o-", label=label)
            ax.set_ylabel(
                {"seconds": f"seconds, {kind}", "ticks": "time in sweeps, modelled"}.get(name, name)
            )
            ax.set_yscale("log") if name in ("messages", "bytes") else ax.set_ylim(0, 1.05 * ax.get_ylim()[1])
        ax.set_xlabel(experiment.x)
    if experiment.varied:
        figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center", fontsize=7)
    figure.suptitle(experiment.name)
    figure.savefig(path, dpi=80)


def draw_split(ax: Any, points: Sequence[tuple[str, Row]]) -> None:
    bottoms = [0.0] * len(points)
    for part in SPLIT:
        heights = [float(row[part]) for _, row in points]
        ax.bar([x for x, _ in points], heights, bottom=bottoms, label=part)
        bottoms = [bottom + height for bottom, height in zip(bottoms, heights, strict=True)]
    ax.margins(y=0.35)
    ax.legend(ncols=3, fontsize=7)


def study(description: Path, output: Path, address: str | None) -> None:
    experiments = read(description)
    output.mkdir(parents=True, exist_ok=True)
    done = load(output / "results.csv")
    todo = [(experiment, case) for experiment in experiments for case in experiment.cases]
    todo = sorted((pair for pair in todo if key(*pair) not in done), key=lambda pair: pair[1]["workers"])
    for workers, pairs in groupby(todo, lambda pair: pair[1]["workers"]):
        with distbp.Cluster(workers, address) if workers else nullcontext() as cluster:
            for experiment, case in pairs:
                name, text = key(experiment, case)
                row = done[name, text] = {"experiment": name, "case": text} | measure(case, cluster)
                store(output / "results.csv", list(done.values()))
                print(
                    f"{name}, {row['blocks']} blocks: {row['reason']}, {row['seconds']:.3g} s {row['time']}"
                )
    for experiment in experiments:
        rows = [done[key(experiment, case)] for case in experiment.cases]
        draw(experiment, rows, output / f"{experiment.name}.png")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("description", type=Path, nargs="?", default=Path(__file__).with_suffix(".toml"))
    parser.add_argument("--output", type=Path, default=Path("results/scaling"))
    parser.add_argument("--address", help="run the cases that have workers on this cluster")
    arguments = parser.parse_args(argv)
    try:
        study(arguments.description, arguments.output, arguments.address)
    except (distbp.InputError, distbp.ClusterError) as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        print("interrupted; the same command goes on from here", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
