"""Compare the asynchronous multilevel method with the synchronous one.

`steps` counts iterations with and without disturbances, `growth` does so over sizes, `modelled` compares the
schedules on the modelled clock, and `workers` on real actors.
"""

import argparse
from typing import Any

from measuring import best_of, geometric_mean, print_table

import distbp
from distbp import Delays, gallery

FAMILIES = [name for name in gallery.FAMILIES if not name.startswith("elastic")]
DISTURBANCES = {"quiet": Delays(), "stalls": Delays(0.05, 10), "slow links": Delays(link_sweeps=1)}


def problem(family: str, unknowns: float) -> Any:
    dimensions = 3 if family == "poisson3d" else 2
    return gallery.linear_problem(family, (round(unknowns ** (1 / dimensions)),) * dimensions)


def solve(system: Any, schedule: str, **options: Any) -> distbp.SolveResult:
    return distbp.solve(*system, method="multilevel", schedule=schedule, **options)


def count(system: Any, blocks: int, delays: Delays | None = None) -> str:
    """Return the steps, with a mark if the solve ended in rounds."""
    result = solve(system, "async", blocks=blocks, workers=0, delays=delays)
    return f"{result.iterations}{'*' if result.switched_from else ''}"


def steps(arguments: argparse.Namespace) -> None:
    rows = []
    for family in arguments.families:
        system = tuple(problem(family, arguments.unknowns[0]))
        pairs = [
            (count(system, k, Delays()), count(system, k, Delays(0.05, 10, 1))) for k in arguments.blocks
        ]
        rows.append([family, *map(", ".join, pairs)])
    print_table(["Steps when quiet, and disturbed", *(f"{k} blocks" for k in arguments.blocks)], rows)


def growth(arguments: argparse.Namespace) -> None:
    rows = [
        [f"{family}, {k} blocks", *(count(tuple(problem(family, n)), k) for n in arguments.unknowns)]
        for family in arguments.families
        for k in arguments.blocks
    ]
    print_table(["Steps", *(f"{n:,.0f}" for n in arguments.unknowns)], rows)


def modelled(arguments: argparse.Namespace) -> None:
    def ticks(system: Any, schedule: str, **options: Any) -> float:
        return max(stats.finished for stats in solve(system, schedule, workers=0, **options).block_stats)

    rows = []
    for family in arguments.families:
        system = tuple(problem(family, arguments.unknowns[0]))
        for k in arguments.blocks:
            ratios = [
                ticks(system, "sync", blocks=k, delays=delays)
                / ticks(system, "async", blocks=k, delays=delays)
                for delays in DISTURBANCES.values()
            ]
            rows.append([f"{family}, {k} blocks", *ratios])
    print_table(["Speed of async over sync", *DISTURBANCES], rows)


def workers(arguments: argparse.Namespace) -> None:
    delays = None if arguments.disturbance == "quiet" else DISTURBANCES[arguments.disturbance]
    rows, ratios = [], []
    with distbp.Cluster(arguments.workers) as cluster:

        def seconds(system: Any, schedule: str) -> float:
            return best_of(
                arguments.repeats, lambda: solve(system, schedule, cluster=cluster, delays=delays)
            )[0]

        for family in arguments.families:
            warming, system = (tuple(problem(family, n)) for n in (3e4, arguments.unknowns[0]))
            for schedule in ("sync", "async"):
                solve(warming, schedule, cluster=cluster)
            waiting, free = seconds(system, "sync"), seconds(system, "async")
            ratios.append(free / waiting)
            rows.append([family, waiting, free, ratios[-1]])
    mean = ["geometric mean", "", "", geometric_mean(ratios)]
    print_table([f"{arguments.disturbance}, seconds", "sync", "async", "ratio"], [*rows, mean])


def main() -> None:
    tables = {table.__name__: table for table in (steps, growth, modelled, workers)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--unknowns", nargs="+", type=float, default=[1e5], help="`growth` takes several")
    parser.add_argument("--blocks", nargs="+", type=int, default=[2, 16, 64])
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--disturbance", choices=DISTURBANCES, default="quiet")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    tables[arguments.table](arguments)


if __name__ == "__main__":
    main()
