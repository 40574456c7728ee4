"""Time `most_probable` on stereo beside PyMaxflow's alpha-expansion, and on the public MAP problems.

Targets: within 1% of the energy of three expansion cycles in a tenth of their time, and at or below it in
half; two workers 1.6 times as fast an iteration; peak memory at most 4 float32 cost volumes; the proved
optima found, and toulbar2's 25 s figures beaten within 5 s.
"""

import argparse
import math
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from measuring import PeakMemory, print_table, timed

# isort: split
import numpy as np

import distbp

SMOOTHNESS = ((6, 3), (20, 2), (2, 8), (10, 10))
# log10 of the unnormalised probability: proved optima, and what toulbar2 reaches in 25 s.
REFERENCE = {"Promedas_70": -4.1216, "Segmentation_12": -22.2144, "Grids_19": 1169.96, "Grids_20": 4589.00}


def stereo_costs(disparities: int = 64) -> np.ndarray:
    from skimage.data import stereo_motorcycle

    left, right = (image.astype(np.int16) for image in stereo_motorcycle()[:2])
    costs = np.full((*left.shape[:2], disparities), 20, np.float32)
    for d in range(disparities):
        costs[:, d:, d] = np.minimum(np.abs(left[:, d:] - right[:, : left.shape[1] - d]).sum(axis=2), 60) // 3
    return costs


def label(costs: np.ndarray, weight: float = 6, cap: float = 3, **options: Any) -> Any:
    return distbp.most_probable(distbp.grid_model(costs, distbp.TruncatedLinear(weight, cap)), **options)


def warm_up(costs: np.ndarray, **options: Any) -> None:
    label(costs[:140, :140], maxiter=2, **options)


def alpha_expansion(costs: np.ndarray, weight: int, cap: int) -> tuple[float, float]:
    from maxflow.fastmin import aexpansion_grid

    term = distbp.TruncatedLinear(weight, cap)
    unary, pairwise = costs.astype(np.int64), (weight * term.table(costs.shape[-1])).astype(np.int64)
    seconds, labels = timed(partial(aexpansion_grid, unary, pairwise, max_cycles=3))
    return seconds, distbp.grid_model(costs, term).energy(labels)


def seconds_to(costs: np.ndarray, weight: int, cap: int, energy: float, limit: float) -> float:
    """Time a whole call, from the cost volume to the returned labels, that stops on reaching `energy`."""
    options = {"workers": 0, "time_limit": limit, "callback": lambda step: step.details["energy"] <= energy}
    seconds, result = timed(partial(label, costs, weight, cap, **options))
    return seconds if result.energy <= energy else math.inf


def against_alpha_expansion(costs: np.ndarray, settings: int) -> None:
    rows = []
    for weight, cap in SMOOTHNESS[:settings]:
        peer, energy = alpha_expansion(costs, weight, cap)
        near, below = (seconds_to(costs, weight, cap, factor * energy, peer) for factor in (1.01, 1))
        rows.append((weight, cap, peer, f"{energy:.0f}", near, near / peer, below, below / peer))
    peer_columns = "alpha-expansion s", "its energy"
    print_table(("weight", "cap", *peer_columns, "s to 1%", "share (0.1)", "s to equal", "share (0.5)"), rows)


def default_run(path: Path) -> tuple[Any, ...]:
    """Run with nothing set. A fresh process has no freed memory to reuse unseen."""
    costs = np.load(path)
    warm_up(costs)
    with PeakMemory(interval=0.002) as memory:
        label(costs, maxiter=20)
    # Sampling that often takes a good part of a core.
    seconds, result = timed(partial(label, costs))
    figures = f"{result.energy:.0f}", f"{result.lower_bound:.0f}", result.iterations, result.reason
    return seconds, *figures, (memory.own - memory.before) / costs.nbytes


def with_defaults(costs: np.ndarray) -> None:
    with TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        np.save(Path(folder) / "costs.npy", costs)
        row = fresh.submit(default_run, Path(folder) / "costs.npy").result()
    print_table(("defaults: seconds", "energy", "bound", "iterations", "end", "peak / volume (4)"), [row])


def iteration_seconds(costs: np.ndarray, **options: Any) -> tuple[float, float, float]:
    """Take the difference of two calls: under `async` the history's times lag behind the sweeps."""
    (short, first), (long, last) = (timed(partial(label, costs, maxiter=k, **options)) for k in (4, 44))
    return (long - short) / (last.iterations - first.iterations), long, last.energy


def two_workers(costs: np.ndarray) -> None:
    runs = {"one core": iteration_seconds(costs, workers=0)}
    with distbp.Cluster(workers=2) as cluster:
        warm_up(costs, cluster=cluster)
        for schedule in ("sync", "async"):
            runs[f"two workers, {schedule}"] = iteration_seconds(costs, cluster=cluster, schedule=schedule)
    alone = runs["one core"][0]
    rows = [
        (name, pace, alone / pace, whole, f"{energy:.0f}") for name, (pace, whole, energy) in runs.items()
    ]
    print_table(("44 iterations", "s an iteration", "speed-up (1.6)", "whole call s", "energy"), rows)


def public_problems(folder: Path) -> None:
    rows = []
    for name, reference in REFERENCE.items():
        path = folder / "networks" / "map" / f"{name}.uai"
        problem = distbp.read_model(path), distbp.read_evidence(f"{path}.evid")
        distbp.most_probable(*problem, time_limit=0.5)
        seconds, result = timed(partial(distbp.most_probable, *problem, time_limit=4.9))
        found = f"{-result.energy / math.log(10):.4f}"
        rows.append((name, found, f"{reference:.4f}", seconds, result.method, result.reason))
    print_table(("problem", "log10 probability", "reference", "seconds", "method", "end"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the folder of public data")
    parser.add_argument("--settings", type=int, default=3, help="how many weights and caps, up to 4")
    parser.add_argument("--skip", nargs="*", default=[], choices=["peer", "defaults", "workers"])
    arguments = parser.parse_args()
    if arguments.data:
        public_problems(arguments.data)
    else:
        print("Skipped the public problems: no --data.\n")
    if not find_spec("skimage"):
        print("Skipped stereo: scikit-image is not installed.")
        return
    costs = stereo_costs()
    warm_up(costs)
    if not find_spec("maxflow"):
        print("Skipped alpha-expansion: PyMaxflow is not installed.\n")
    elif "peer" not in arguments.skip:
        against_alpha_expansion(costs, arguments.settings)
    if "defaults" not in arguments.skip:
        with_defaults(costs)
    if "workers" not in arguments.skip:
        two_workers(costs)


if __name__ == "__main__":
    main()
