"""Speed and accuracy of `distbp.marginals` on public networks and on a large grid.

    python scripts/bench_marginals.py --data DIR [--only merlin uai2014 pyagrum grid]

DIR holds networks/{uai2014,uai2006,bnlearn}, each model with its .evid and exact .MAR file. Times are those
of a warm process. Merlin is in no package registry, so its times and errors are recorded figures, taken on a
2.8 GHz Xeon with its chain edges labelled by the bucket's variable alone.
"""

import argparse
import statistics
import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from measuring import PeakMemory, best_of, geometric_mean, print_table, timed

# isort: split
import numpy as np

import distbp

# Ten iterations: the cluster size, and the seconds of the whole process.
MERLIN_TIMES = {
    "Grids_15": (17, 2.16),
    "Promedus_14": (17, 1.32),
    "Pedigree_12": (15, 0.38),
    "linkage_14": (11, 1.23),
    "Segmentation_11": (16, 0.80),
    "CSP_13": (9, 0.25),
    "ObjectDetection_11": (5, 1.23),
}
# Ten iterations: the errors at cluster sizes 5 and 11.
MERLIN_ERRORS = {
    "cpcs54": (3.4e-4, 4.1e-6),
    "Grids_15": (0.12, 0.063),
    "Promedus_11": (0.073, 0.033),
    "Pedigree_11": (0.040, 0.034),
    "linkage_14": (0.0055, 0.0026),
    "Segmentation_11": (0.28, 0.17),
    "CSP_12": (0.014, 0.0014),
}
# The published marginals have six digits, so a smaller error cannot be told and must not flatter a mean.
LEAST_ERROR = 1e-6


def solve(path: Path, **options: Any) -> distbp.Marginals:
    """Read a model and its evidence, and return the marginals on one core."""
    return distbp.marginals(distbp.read_model(path), evidence_of(path), workers=0, **options)


def evidence_of(path: Path) -> dict[int, int]:
    return distbp.read_evidence(f"{path}.evid")


def hellinger(path: Path, result: distbp.Marginals) -> float:
    """Return the mean distance to the exact marginals over unobserved variables with several states."""
    numbers = np.array(Path(f"{path}.MAR").read_text().split()[2:], float)
    at, distances, observed = 0, [], evidence_of(path)
    for v, found in enumerate(result):
        exact, at = numbers[at + 1 : at + 1 + len(found)], at + 1 + len(found)
        if v not in observed and len(found) > 1:
            distances.append(np.linalg.norm(np.sqrt(found) - np.sqrt(exact)) / np.sqrt(2))
    return float(np.mean(distances))


def merlin(networks: Path) -> None:
    paths = {path.stem: path for path in networks.glob("uai20*/*.uai")}
    rows = []
    solve(paths["Pedigree_12"], method="ijgp", ibound=5)
    for name, (ibound, theirs) in MERLIN_TIMES.items():
        seconds, result = best_of(
            3, partial(solve, paths[name], method="ijgp", ibound=ibound, maxiter=10, rtol=0)
        )
        rows.append([name, ibound, result.iterations, result.exact, seconds, theirs, theirs / seconds])
    rows.append(["geometric mean (target 5)", *[""] * 5, geometric_mean(row[-1] for row in rows)])
    print_table(["model", "size", "iterations", "exact", "distbp s", "Merlin s", "speed-up"], rows)
    rows = []
    for name, theirs in MERLIN_ERRORS.items():
        results = (solve(paths[name], method="ijgp", ibound=ibound, maxiter=10) for ibound in (5, 11))
        small, large = (max(hellinger(paths[name], result), LEAST_ERROR) for result in results)
        rows.append([name, small, theirs[0], large, theirs[1]])
    rows.append(["geometric mean", *(geometric_mean(row[k] for row in rows) for k in range(1, 5))])
    print_table(["model", "error at 5", "Merlin", "error at 11", "Merlin"], rows)


def uai2014(networks: Path) -> None:
    solve(networks / "uai2014" / "Pedigree_12.uai", method="ijgp", ibound=5)
    rows = []
    for path in sorted(networks.glob("uai2014/*.uai")):
        seconds, result = timed(partial(solve, path, time_limit=20))
        rows.append([path.stem, result.exact, result.ibound, seconds, hellinger(path, result)])
    exact, error = sum(row[1] for row in rows), statistics.mean(row[4] for row in rows)
    rows.append(["all", f"{exact} of {len(rows)}", "", sum(r[3] for r in rows), error])
    print_table(["model, 20 s allowed", "exact", "cluster size", "seconds", "mean Hellinger"], rows)


def pyagrum(networks: Path) -> None:
    diabetes = networks / "bnlearn" / "diabetes.bif"
    print(f"reading diabetes.bif: {best_of(3, lambda: distbp.read_model(diabetes))[0]:.3g} s (target 0.5)\n")
    if not find_spec("pyagrum"):
        print("pyAgrum is not installed: skipped\n")
        return
    rows = [_beside_pyagrum(path) for path in sorted(networks.glob("bnlearn/*.bif"))]
    slow = geometric_mean(row[3] for row in rows if row[2] > 0.02)
    rows.append(["geometric mean where pyAgrum needs over 20 ms (target 2)", "", "", slow, ""])
    print_table(["network", "distbp s", "LazyPropagation s", "speed-up", "largest difference"], rows)


def _beside_pyagrum(path: Path) -> list[Any]:
    import pyagrum

    model, evidence, network = distbp.read_model(path), evidence_of(path), pyagrum.BayesNet()
    for v, states in enumerate(model.cardinalities.tolist()):
        network.add(f"v{v}", states)
    for f in range(model.n_factors):
        *parents, child = model.scope(f).tolist()
        # pyAgrum's arrays list the parent added last first.
        for parent in reversed(parents):
            network.addArc(parent, child)
        network.cpt(child).fillWith(model.table(f).ravel().tolist())

    def lazy_propagation() -> list[Any]:
        engine = pyagrum.LazyPropagation(network)
        engine.setNumberOfThreads(1)
        engine.setEvidence(evidence)
        engine.makeInference()
        return [engine.posterior(v) for v in range(model.n_variables)]

    theirs, posteriors = best_of(2, lazy_propagation)
    ours, result = best_of(3, lambda: distbp.marginals(model, evidence, method="exact"))
    difference = np.abs(np.concatenate([p.toarray() for p in posteriors]) - result.probabilities).max()
    return [path.stem, ours, theirs, theirs / ours, float(difference)]


def grid_model(side: int) -> distbp.Model:
    return distbp.gallery.ising_grid((side, side), coupling=1.0)


def iterate_grid(model: distbp.Model, **options: Any) -> tuple[float, float]:
    """Return the seconds until the first iteration, and the median seconds of an iteration."""
    result = distbp.marginals(model, method="ijgp", ibound=6, maxiter=10, rtol=0, **options)
    iteration = float(np.median(np.diff([check.seconds for check in result.history])))
    return result.history[0].seconds - iteration, iteration


def one_grid(side: int) -> None:
    iterate_grid(grid_model(10), workers=0)
    model = grid_model(side)
    with PeakMemory() as memory:
        times = iterate_grid(model, workers=0)
    print(*times, memory.own - memory.before)


def grid(_: Path | None) -> None:
    rows = []
    for side in (250, 500):
        # A process of its own for each size, so that its peak memory is its own.
        output = subprocess.check_output([sys.executable, __file__, "--one-grid", str(side)], text=True)
        build, iteration, memory = map(float, output.split())
        per_variable = [1e6 * build / side**2, 1e6 * iteration / side**2, round(memory / side**2)]
        rows.append([f"{side} x {side}", build, iteration, *per_variable])
    header = [
        "grid, i = 6",
        "build s (target 10)",
        "iteration s",
        "build us/variable",
        "iteration us/variable",
    ]
    print_table([*header, "bytes/variable"], rows)
    model, one_core, rows = grid_model(500), rows[-1][2], []
    with distbp.Cluster(workers=2) as cluster:
        # Large enough to load every kernel that the partitioner needs.
        iterate_grid(grid_model(230), cluster=cluster)
        for schedule in ("sync", "async"):
            result = distbp.marginals(
                model, method="ijgp", ibound=6, maxiter=30, rtol=0, cluster=cluster, schedule=schedule
            )
            first, last = result.history[0], result.history[-1]
            iteration = (last.seconds - first.seconds) / (last.iteration - first.iteration)
            rows.append([schedule, result.seconds, iteration, one_core / iteration])
    print_table(["two warm workers", "30 iterations in all, s", "iteration s", "speed-up (target 1.6)"], rows)


def main() -> None:
    sections = {section.__name__: section for section in (merlin, uai2014, pyagrum, grid)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, help="the folder of public data")
    parser.add_argument("--only", nargs="+", choices=sections, default=list(sections))
    parser.add_argument("--one-grid", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one_grid:
        one_grid(arguments.one_grid)
        return
    for name in arguments.only:
        if name == "grid" or arguments.data:
            sections[name](arguments.data and arguments.data / "networks")
        else:
            print(f"{name} needs --data: skipped\n")


if __name__ == "__main__":
    main()
