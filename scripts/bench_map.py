"""Time `most_probable` on images beside PyMaxflow for two labels and for stereo, and gco for eight labels.

A heading gives its target in brackets.
Targets on stereo: within 1% of the energy of three expansion cycles in a tenth of their time, and at or below
it in half; two workers 1.6 times as fast an iteration; peak memory at most 4 float32 cost volumes.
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
PARTS = ("binary", "colours", "expansion", "defaults", "workers")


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


Problem = tuple[np.ndarray, tuple[np.ndarray, ...]]


def contrast(image: np.ndarray, axes: int, scale: float = 1.0) -> tuple[np.ndarray, ...]:
    """Return Potts weights along each axis that fall where the image has an edge."""
    steps = [np.diff(image, axis=axis) ** 2 for axis in range(axes)]
    steps = [step.sum(axis=-1) if image.ndim > axes else step for step in steps]
    return tuple(scale * (np.exp(-step / sum(each.mean() for each in steps)) + 0.01) for step in steps)


def denoising(truth: np.ndarray, weight: float) -> Problem:
    noisy = truth + np.random.default_rng(0).normal(0, 0.7, truth.shape)
    weights = tuple(np.full(np.diff(noisy, axis=axis).shape, weight) for axis in range(truth.ndim))
    return np.stack([noisy, noisy - 1], -1) ** 2, weights


def binary_problems(side: int) -> dict[str, Problem]:
    """Return the costs, and the Potts weights along each axis, for a photograph and for a cube of blobs."""
    from scipy.ndimage import gaussian_filter
    from skimage.data import camera

    image = camera() / 255
    strokes = np.zeros((*image.shape, 2))
    strokes[220:400, 60:80, 0] = strokes[10:25, 10:500, 1] = strokes[250:500, 480:495, 1] = 1000
    random = np.random.default_rng(1)
    field = gaussian_filter(random.normal(size=(side,) * 3), side / 16)
    seeds = 1000.0 * np.stack([field > 2 * field.std(), field < -2 * field.std()], -1)
    return {
        "denoising, 2-D": denoising(image > 0.4, 1.0),
        "strokes, 2-D": (strokes, contrast(image, 2)),
        "denoising, 3-D": denoising(field > 0, 0.5),
        "seeds, 3-D": (seeds, contrast((field > 0) + random.normal(0, 0.1, field.shape), 3)),
    }


def minimum_cut(costs: np.ndarray, weights: tuple[np.ndarray, ...]) -> np.ndarray:
    from maxflow import GraphFloat

    graph = GraphFloat(costs.size // 2, sum(weight.size for weight in weights))
    nodes = graph.add_grid_nodes(costs.shape[:-1])
    for axis, weight in enumerate(weights):
        tails, heads = (np.delete(nodes, end, axis).ravel() for end in (-1, 0))
        graph.add_edges(tails, heads, weight.ravel(), weight.ravel())
    graph.add_grid_tedges(nodes, costs[..., 1], costs[..., 0])
    graph.maxflow()
    return graph.get_grid_segments(nodes).astype(int)


def segment(costs: np.ndarray, weights: tuple[np.ndarray, ...], **options: Any) -> Any:
    return distbp.most_probable(distbp.grid_model(costs, distbp.Potts(weights)), workers=0, **options)


def against_max_flow(side: int) -> None:
    rows = []
    for name, problem in binary_problems(side).items():
        segment(*denoising(np.zeros((9,) * len(problem[1])), 1.0))
        peer, labels = timed(partial(minimum_cut, *problem))
        optimum = distbp.grid_model(problem[0], distbp.Potts(problem[1])).energy(labels)
        seconds, result = timed(partial(segment, *problem))
        rows.append(
            (name, peer, f"{optimum:.3f}", seconds, f"{result.energy:.3f}", result.reason, seconds / peer)
        )
    print_table(("two labels", "max-flow s", "optimum", "distbp s", "energy", "end", "share (1)"), rows)


def colour_problems(labels: int = 8) -> dict[str, Problem]:
    """Return two segmentations of a photograph, in whole numbers as gco takes them."""
    from scipy.cluster.vq import kmeans2
    from skimage.data import astronaut

    image, random = astronaut() / 255, np.random.default_rng(0)
    weights = tuple(np.rint(weight) for weight in contrast(image, 2, 100))
    strokes = np.zeros((*image.shape[:2], labels))
    for k, (row, column) in enumerate(random.integers(20, 420, (labels, 2))):
        strokes[row : row + 10, column : column + 70] = 10_000 * (np.arange(labels) != k)
    colours = kmeans2(image[::4, ::4].reshape(-1, 3), labels, minit="++", seed=0)[0]
    distances = np.rint(300 * ((image[:, :, None] - colours) ** 2).sum(axis=-1))
    return {"strokes": (strokes, weights), "colours": (distances, weights)}


def expansion_by_gco(costs: np.ndarray, weights: tuple[np.ndarray, ...]) -> np.ndarray:
    from gco import cut_grid_graph

    arrays = (array.astype(np.int32) for array in (costs, 1 - np.eye(costs.shape[-1]), *weights))
    return cut_grid_graph(*arrays, n_iter=-1, algorithm="expansion").reshape(costs.shape[:2])


def against_gco() -> None:
    rows = []
    for name, (costs, weights) in colour_problems().items():
        segment(costs, weights, time_limit=1)
        peer, labels = timed(partial(expansion_by_gco, costs, weights))
        energy = distbp.grid_model(costs, distbp.Potts(weights)).energy(labels)
        options = {"time_limit": peer, "callback": lambda step, goal=energy: step.details["energy"] <= goal}
        seconds, result = timed(partial(segment, costs, weights, **options))
        rows.append((name, peer, f"{energy:.0f}", seconds, f"{result.energy:.0f}", seconds / peer))
    print_table(("eight labels", "gco s", "its energy", "distbp s", "energy", "share (0.5)"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--settings", type=int, default=3, help="how many weights and caps, up to 4")
    parser.add_argument("--side", type=int, default=100, help="of the cube with two labels")
    arguments = parser.parse_args()
    if not (find_spec("skimage") and find_spec("maxflow") and find_spec("gco")):
        raise SystemExit('This needs scikit-image, PyMaxflow and gco: pip install -e ".[bench]"')
    if "binary" in arguments.parts:
        against_max_flow(arguments.side)
    if "colours" in arguments.parts:
        against_gco()
    if set(arguments.parts) <= {"binary", "colours"}:
        return
    costs = stereo_costs()
    warm_up(costs)
    if "expansion" in arguments.parts:
        against_alpha_expansion(costs, arguments.settings)
    if "defaults" in arguments.parts:
        with_defaults(costs)
    if "workers" in arguments.parts:
        two_workers(costs)


if __name__ == "__main__":
    main()
