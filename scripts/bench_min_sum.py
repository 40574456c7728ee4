"""Time min-sum on the membrane: a sweep against SciPy's product, two workers, and async against sync.

python scripts/bench_min_sum.py [sweep] [workers] [quiet] [stalls]
"""

import argparse
import statistics
from typing import Any

from measuring import best_of, print_table  # isort: skip

import numpy as np

import distbp
from distbp import gallery

PARTS = ("sweep", "workers", "quiet", "stalls")


def sweep_seconds(A: Any, b: np.ndarray, **options: Any) -> float:
    """Return the time of a sweep once the precision messages have settled, with its share of the checks."""
    try:
        history = distbp.solve(A, b, method="min-sum", maxiter=260, rtol=0, **options).history
    except distbp.NotConvergedError as error:
        history = error.result.history
    first, last = next(entry for entry in history if entry.iteration >= 150), history[-1]
    return (last.seconds - first.seconds) / (last.iteration - first.iteration)


def sweep_rows(side: int, with_workers: bool) -> list[list[Any]]:
    A, b = gallery.membrane((side, side))
    product, alone = best_of(20, lambda: A @ b)[0], sweep_seconds(A, b, workers=0)
    rows = [
        [
            f"sweep / A @ x, {side}^2",
            f"{1e3 * alone:.1f} ms",
            f"{1e3 * product:.1f} ms",
            alone / product,
            "<= 3",
        ]
    ]
    if with_workers:
        with distbp.Cluster(workers=2) as cluster:
            shared = sweep_seconds(A, b, cluster=cluster)
        times = f"{1e3 * alone:.1f} ms", f"{1e3 * shared:.1f} ms"
        rows.append([f"sweep, one core / two workers, {side}^2", *times, alone / shared, ">= 1.7"])
    return rows


def schedule_times(
    side: int, workers: int, stall_probability: float, runs: int
) -> tuple[list[float], list[float]]:
    """Return the times to 1e-8 under sync and under async, taken in turns on the same blocks and stalls."""
    A, b = gallery.membrane((side, side))
    times: dict[str, list[float]] = {"sync": [], "async": []}
    with distbp.Cluster(workers=workers) as cluster:
        distbp.solve(A, b, method="min-sum", cluster=cluster, rtol=0.1)
        for seed in range(runs):
            delays = (
                distbp.Delays(stall_probability, stall_sweeps=10, seed=seed) if stall_probability else None
            )
            for schedule, seconds in times.items():
                options = {"cluster": cluster, "schedule": schedule, "delays": delays}
                seconds.append(distbp.solve(A, b, method="min-sum", **options).seconds)
    return times["sync"], times["async"]


def comparison(title: str, first: list[float], second: list[float], target: str) -> list[Any]:
    spreads = (f"{statistics.median(t):.2f} s ({min(t):.2f} to {max(t):.2f})" for t in (first, second))
    return [title, *spreads, statistics.median(first) / statistics.median(second), target]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="part", help=f"of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--side", type=int, default=2000, help="grid side for the cost of a sweep")
    parser.add_argument("--schedule-side", type=int, default=700, help="grid side for the schedules")
    parser.add_argument("--runs", type=int, default=5, help="runs of each schedule")
    arguments = parser.parse_args()
    parts, side, rows = arguments.parts or PARTS, arguments.schedule_side, []
    if unknown := set(parts) - set(PARTS):
        parser.error(f"unknown part {unknown.pop()!r}")
    if "sweep" in parts or "workers" in parts:
        rows += sweep_rows(arguments.side, "workers" in parts)
    if "quiet" in parts:
        waiting, free = schedule_times(side, 2, 0.0, arguments.runs)
        rows.append(comparison(f"async / sync, two quiet workers, {side}^2", free, waiting, "<= 1.1"))
    if "stalls" in parts:
        waiting, free = schedule_times(side, 4, 0.2, arguments.runs)
        rows.append(comparison(f"sync / async, four stalling workers, {side}^2", waiting, free, ">= 1.3"))
    print_table(["ratio of", "first", "second", "ratio", "target"], rows)


if __name__ == "__main__":
    main()
