"""Compare `most_probable` on public networks with toulbar2 and with the best known values.

toulbar2 runs its default search and then VNS, each for the same time as distbp. Reading is not timed, and
every assignment is scored here, from the model's tables. Energies are natural logarithms; lower is better.
"""

import argparse
import csv
import lzma
import math
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

from measuring import print_table, timed

# isort: split
import numpy as np

import distbp
from distbp.formats.evidence import read_query

# toulbar2's `vns` option; -4 starts from the first solution of a depth-first search.
SEARCHES = {"toulbar2": None, "toulbar2 VNS": -4}
PARTS = ("peer", "marginal", "workers")
# Energies closer than this are a tie.
TIE = 1e-3


def best_known(networks: Path) -> dict[Path, float]:
    """Return the energies in records.tsv."""
    with (networks / "records.tsv").open() as stream:
        rows = list(csv.DictReader(stream, delimiter="\t"))
    scale = {"log10 probability": -math.log(10)}
    return {networks / row["file"]: float(row["best_known"]) * scale.get(row["unit"], 1) for row in rows}


def unpacked(path: Path, folder: Path) -> Path:
    """Return a plain file of the model with a table for each observation, so all solvers get one problem."""
    plain = folder / path.name.removesuffix(".xz")
    plain.write_bytes(lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes())
    case = Path(f"{path}.evid")
    if evidence := case.exists() and distbp.read_evidence(case):
        model = distbp.read_model(plain)
        factors = [(model.scope(f), model.table(f)) for f in range(model.n_factors)]
        factors += [([v], np.arange(model.cardinalities[v]) == state) for v, state in evidence.items()]
        distbp.write_model(plain, distbp.Model(model.cardinalities, factors))
    return plain


def energy(model: distbp.Model, states: np.ndarray | None) -> float:
    if states is None:
        return math.inf
    entries = [model.table(f)[tuple(states[model.scope(f)])] for f in range(model.n_factors)]
    return 0.0 - model.unit * float(np.log(entries).sum()) if all(entries) else math.inf


def run_distbp(model: distbp.Model, limit: int) -> tuple[float, np.ndarray | None, bool]:
    try:
        result = distbp.most_probable(model, workers=0, time_limit=limit)
    except distbp.NotConvergedError:
        return limit, None, False
    return result.seconds, result.assignment, result.optimal


def run_toulbar2(path: Path, vns: int | None, limit: int) -> tuple[float, np.ndarray | None, bool]:
    from pytoulbar2 import CFN

    problem = CFN(vns=vns)
    problem.Read(str(path))
    seconds, found = timed(partial(problem.Solve, timeLimit=limit))
    return seconds, np.array(found[0]) if found else None, bool(found) and vns is None and seconds < limit


def cell(model: distbp.Model, seconds: float, states: np.ndarray | None, proved: bool) -> str:
    return f"{energy(model, states):.3f}{', proved' if proved else ''} ({seconds:.2g} s)"


def against_toulbar2(paths: dict[Path, Path], records: dict[Path, float], seconds: int, peer: bool) -> None:
    searches = SEARCHES if peer else {}
    rows, margins = [], []
    # toulbar2 keeps its options in globals, so each search gets a fresh process.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        for path, plain in paths.items():
            model = distbp.read_model(plain)
            runs = [run_distbp(model, seconds)]
            runs += [fresh.submit(run_toulbar2, plain, vns, seconds).result() for vns in searches.values()]
            own, *others = (energy(model, run[1]) for run in runs)
            margins.append(min(others, default=own) - own)
            record = f"{records[path]:.2f}" if path in records else "-"
            rows.append([plain.name, *(cell(model, *run) for run in runs), record])
    print_table(["energy", "distbp", *searches, "best known"], rows)
    if peer:
        print(f"{sum(each > TIE for each in margins)} wins, {sum(each < -TIE for each in margins)} losses\n")


def marginal_maps(paths: list[Path], records: dict[Path, float], seconds: int) -> None:
    rows = []
    for path in paths:
        model = distbp.read_model(path)
        query = read_query(f"{path}.query", model)
        result = distbp.most_probable(model, query=query, workers=0, time_limit=seconds)
        logs = (f"{-each / math.log(10):.2f}" for each in (result.energy, result.lower_bound, records[path]))
        rows.append([path.name, *logs, "estimated" if result.estimated else "exact", result.seconds])
    print_table(["log10 of marginal MAP", "distbp", "bound", "best known", "its sum is", "seconds"], rows)


def two_workers(paths: dict[Path, Path], seconds: int) -> None:
    rows = []
    with distbp.Cluster(workers=2) as cluster:
        for plain in paths.values():
            solve = partial(distbp.most_probable, distbp.read_model(plain))
            with suppress(distbp.NotConvergedError):
                solve(cluster=cluster, time_limit=0.5)  # The actors load their kernels.
            alone = solve(workers=0, time_limit=seconds)
            goal = alone.energy + TIE
            first = next(check.seconds for check in alone.history if check.details["energy"] <= goal)
            options = {"time_limit": seconds, "callback": lambda c, goal=goal: c.details["energy"] <= goal}
            both = solve(cluster=cluster, **options)
            rows.append(
                [plain.name, f"{alone.energy:.3f}", first, both.seconds if both.energy <= goal else math.inf]
            )
    print_table(["model", f"one core's energy after {seconds} s", "found after s", "two workers, s"], rows)
    print(f"Median of two workers: {np.median([row[-1] for row in rows]):.2g} s\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds networks/records.tsv")
    parser.add_argument("--seconds", type=int, default=10, help="the time limit of each search")
    parser.add_argument("--models", nargs="+", help="names such as Grids_19; by default all")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--alone", action="store_true", help="leave toulbar2 out")
    arguments = parser.parse_args()
    networks = arguments.data / "networks"
    records = best_known(networks)

    def models(*folders: str) -> list[Path]:
        paths = (path for folder in folders for path in sorted((networks / folder).iterdir()))
        plain = (path for path in paths if path.name.removesuffix(".xz").endswith((".uai", ".wcsp")))
        return [path for path in plain if not arguments.models or path.name.split(".")[0] in arguments.models]

    with TemporaryDirectory() as folder:
        paths = {path: unpacked(path, Path(folder)) for path in models("map", "mpe", "hard")}
        if "peer" in arguments.parts:
            peer = not arguments.alone and find_spec("pytoulbar2") is not None
            against_toulbar2(paths, records, arguments.seconds, peer)
        if "workers" in arguments.parts:
            two_workers(paths, arguments.seconds)
    if "marginal" in arguments.parts:
        marginal_maps(models("mmap"), records, arguments.seconds)


if __name__ == "__main__":
    main()
