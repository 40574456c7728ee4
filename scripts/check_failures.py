"""Kill an actor at a seeded moment of each of many runs, set-up included, and check every answer.

With --checkpoints, measure instead what a checkpoint adds to a run.
"""

import argparse
import os
import random
import signal
import statistics
import sys
import tempfile
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from measuring import print_table, timed

# isort: split
import numpy as np

import distbp
from distbp import gallery
from distbp.runtime.options import RunOptions
from distbp.runtime.run import Run
from distbp.runtime.session import Session


class Job(NamedTuple):
    """A call that takes ``cluster=``, and a test of its result against an answer got without failures."""

    name: str
    call: Callable[..., Any]
    is_right: Callable[[Any], bool]


def jobs(side: int) -> list[Job]:
    """Return one job for every method and schedule, on grids whose size follows `side`."""
    problem = gallery.membrane(side)
    A, b = problem

    def solves(result: Any) -> bool:
        return bool(np.linalg.norm(b - A @ result.x) <= 1e-8 * np.linalg.norm(b))

    def close_to(expected: np.ndarray, field: str) -> Callable[[Any], bool]:
        return lambda result: np.allclose(getattr(result, field), expected, rtol=0, atol=1e-6)

    def near_optimum(result: Any) -> bool:
        return bool(result.lower_bound <= labelled.energy + 1e-6 and result.energy <= 1.001 * labelled.energy)

    wide, narrow = gallery.ising_grid(side // 6, 0.3), gallery.ising_grid((12, side // 2), 0.3)
    grid = distbp.grid_model(np.random.default_rng(0).random((side // 2, side // 2, 6)), distbp.Potts(0.2))
    labelled = distbp.most_probable(grid, workers=0)
    variances = distbp.variances(A, workers=0).values
    found = [
        Job("multilevel", partial(distbp.solve, A, b, method="multilevel"), solves),
        Job("multilevel, sharded", partial(distbp.solve, problem, method="multilevel"), solves),
        Job("exact", partial(distbp.solve, A, b, method="exact"), solves),
        Job("variances", partial(distbp.variances, A), close_to(variances, "values")),
    ]
    for model, settings, schedules in (
        (narrow, {"method": "exact"}, ["sync"]),
        (wide, {"method": "mini-clustering", "ibound": 6}, ["sync"]),
        (wide, {"method": "bp"}, ["sync", "async"]),
        (wide, {"method": "ijgp", "ibound": 4}, ["sync", "async"]),
    ):
        agrees = close_to(distbp.marginals(model, workers=0, **settings).probabilities, "probabilities")
        for schedule in schedules:
            call = partial(distbp.marginals, model, schedule=schedule, **settings)
            found.append(Job(f"marginals {settings['method']}, {schedule}", call, agrees))
    for schedule in ("sync", "async"):
        found.append(
            Job(f"map, {schedule}", partial(distbp.most_probable, grid, schedule=schedule), near_optimum)
        )
        for method in ("async-multilevel", "min-sum", "jacobi", "gauss-seidel"):
            call = partial(distbp.solve, A, b, method=method, schedule=schedule)
            found.append(Job(f"{method}, {schedule}", call, solves))
    return found


def actor_ids(cluster: distbp.Cluster) -> list[int]:
    options = RunOptions(cluster=cluster)
    with Session(options, options.placement()) as session:
        return session.run(lambda *_: os.getpid(), None, Run(options))


def run_with_a_kill(job: Job, cluster: distbp.Cluster, seconds: float, draw: random.Random) -> Any:
    """Repeat `job`, which takes about `seconds`, until a kill strikes inside it, and return that result."""
    while True:
        victim = draw.choice(actor_ids(cluster))
        killer = threading.Timer(draw.uniform(0, seconds), os.kill, (victim, signal.SIGKILL))
        killer.start()
        try:
            result = job.call(cluster=cluster)
        finally:
            killer.cancel()
            killer.join()
        if result.recoveries or not job.is_right(result):
            return result
        seconds *= 0.7


def kills(count: int, side: int) -> bool:
    tally = {}
    with distbp.Cluster(workers=2) as cluster:
        every = jobs(side)
        for seed in range(count):
            job = every[seed % len(every)]
            seconds = timed(partial(job.call, cluster=cluster))[1].seconds
            result = run_with_a_kill(job, cluster, seconds, random.Random(seed))
            tally.setdefault(job.name, []).append((job.is_right(result), result.recoveries))
    rows = [(name, len(runs), *map(sum, zip(*runs, strict=True))) for name, runs in tally.items()]
    rows.append(("all", *(sum(row[column] for row in rows) for column in (1, 2, 3))))
    print_table(["job", "kills", "right answers", "recoveries"], rows)
    return rows[-1][2] == count


def checkpoint_cost(side: int, repeats: int) -> None:
    A, b = gallery.membrane(side)
    rows = []
    with distbp.Cluster(workers=2) as cluster, tempfile.TemporaryDirectory() as folder:
        for method in ("min-sum", "multilevel"):
            call = partial(distbp.solve, A, b, method=method, cluster=cluster)
            call()
            saving = partial(call, checkpoint=Path(folder, "run.ckpt"))
            times = [(timed(call)[0], timed(saving)[0]) for _ in range(repeats)]
            plain, saved = map(statistics.median, zip(*times, strict=True))
            rows.append((method, plain, saved, f"{saved / plain - 1:+.1%}"))
    print_table(["membrane, two workers", "seconds", "with a checkpoint", "cost"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--checkpoints", action="store_true")
    parser.add_argument("--side", type=int, help="of the grids (default: 300, or 2000 with --checkpoints)")
    arguments = parser.parse_args()
    if arguments.checkpoints:
        checkpoint_cost(arguments.side or 2000, repeats=3)
    else:
        sys.exit(not kills(arguments.kills, arguments.side or 300))
