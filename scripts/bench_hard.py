"""Hard discrete models: exact on pedigrees, within a memory limit and on two workers; and estimates of log Z.

    python scripts/bench_hard.py --data DIR [--only pedigrees memory formulas workers nodes] [--seconds 20]

DIR holds networks/{uai2014,hard}, each model with its .evid and .PR file. `workers` and `nodes` need two idle
cores, and `nodes` are two Ray nodes on loopback. `bench_marginals.py --only uai2014` times all 34 models.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

from measuring import PeakMemory, best_of, print_table, timed

# isort: split
import launch
import numpy as np
from bench_marginals import grid_model, hellinger, solve

import distbp

PARTS = ("pedigrees", "memory", "formulas", "workers", "nodes")
_TWO_GIGABYTES = 2e9


def published_log10_z(path: Path) -> float:
    return float(Path(f"{path}.PR").read_text().split()[-1])


def bipartite(side: int) -> distbp.Model:
    """Return two fully joined layers, as in the DBN models of UAI 2014, which are too quick to time."""
    pairs = np.argwhere(np.ones((side, side))) + np.array([0, side])
    tables = np.exp(np.random.default_rng(0).normal(size=(len(pairs), 2, 2)))
    return distbp.Model.from_arrays(np.full(2 * side, 2), [(pairs, tables)])


def warm_up(**where: Any) -> None:
    for limit in ({}, {"memory_limit": 1e7}):
        distbp.marginals(grid_model(18), time_limit=5, **limit, **where)


def pedigrees(arguments: argparse.Namespace) -> None:
    rows = []
    for number in (11, 13, 14, 15, 25):
        (path,) = {p.name: p for p in arguments.data.glob(f"networks/*/linkage_{number}.uai")}.values()
        seconds, result = timed(partial(solve, path, memory_limit=_TWO_GIGABYTES, time_limit=20))
        error = result.log_z / math.log(10) - published_log10_z(path)
        rows.append([path.stem, result.exact, seconds, error, hellinger(path, result)])
    print_table(["within 2 GB", "exact", "seconds", "log10 Z less the published", "mean Hellinger"], rows)


def memory(_: argparse.Namespace) -> None:
    rows = []
    for limit in (5e8, None):
        with PeakMemory() as peak:
            seconds, result = timed(partial(distbp.marginals, grid_model(22), memory_limit=limit, workers=0))
        rows.append([limit or "none", result.exact, seconds, peak.own / 1e6])
    print_table(["22 x 22 grid, limit", "exact", "seconds", "peak MB of the process"], rows)


def formulas(arguments: argparse.Namespace) -> None:
    rows = []
    for path in sorted(arguments.data.glob("networks/hard/*.cnf.uai")):
        result = solve(path, memory_limit=_TWO_GIGABYTES, time_limit=arguments.seconds)
        logs = np.array([result.log_z, *result.log_z_bounds]) / math.log(10) - published_log10_z(path)
        rows.append([path.stem, result.method, *logs.tolist()])
    rows.append(["mean size (target 0.3)", "", statistics.mean(abs(row[2]) for row in rows), "", ""])
    header = [
        f"log10 Z less the true one, in {arguments.seconds:g} s",
        "method",
        "estimate",
        "lower",
        "upper",
    ]
    print_table(header, rows)


def exact_seconds(arguments: argparse.Namespace, **where: Any) -> dict[str, float]:
    warm_up(**where)
    models = {"22 x 22 grid": grid_model(22), "DBN of 25 + 25": bipartite(25)}
    if arguments.data:
        models["linkage_15"] = distbp.read_model(arguments.data / "networks/hard/linkage_15.uai")
    return {
        name: best_of(arguments.repeats, partial(distbp.marginals, model, method="exact", **where))[0]
        for name, model in models.items()
    }


def on_two(arguments: argparse.Namespace) -> dict[str, float]:
    with distbp.Cluster(workers=2, address=arguments.address) as cluster:
        return exact_seconds(arguments, cluster=cluster)


def on_nodes(arguments: argparse.Namespace) -> dict[str, float]:
    command = [sys.executable, launch.__file__, "--hosts", "0,1", "--shell", "sh -c", "--cpus", "1"]
    command += ["--python", sys.executable, "--head-ip", "127.0.0.1", "--", __file__]
    command += ["--repeats", str(arguments.repeats), *(["--data", arguments.data] if arguments.data else [])]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=lambda name: Path(name).resolve(), help="the folder of public data")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seconds", type=float, default=20, help="the time limit of a formula")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--address", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.address:
        print(json.dumps(on_two(arguments)))
        return
    warm_up(workers=0)
    for part in (memory, pedigrees, formulas):
        if part.__name__ in arguments.only and (arguments.data or part is memory):
            part(arguments)
    if places := {
        name: run for name, run in (("workers", on_two), ("nodes", on_nodes)) if name in arguments.only
    }:
        one, others = exact_seconds(arguments, workers=0), [run(arguments) for run in places.values()]
        rows = [[name, one[name], *(one[name] / two[name] for two in others)] for name in one]
        print_table(["exact", "one core, s", *(f"speed on two {name}" for name in places)], rows)


if __name__ == "__main__":
    main()
