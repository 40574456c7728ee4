"""Compare `most_probable` on public networks with toulbar2 and with the best known values.

toulbar2 runs its default search and then VNS, each for the same time as distbp. Reading is not timed, and
every assignment is scored here, from the model's tables. Energies are natural logarithms; lower is better.
"""

import argparse
import csv
import lzma
import math
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

from measuring import print_table, timed

# isort: split
import numpy as np

import distbp

# toulbar2's `vns` option; -4 starts from the first solution of a depth-first search.
SEARCHES = {"toulbar2": None, "toulbar2 VNS": -4}


def best_known(networks: Path) -> dict[Path, float]:
    """Return the energies in records.tsv, but for marginal MAP, which is another task."""
    with (networks / "records.tsv").open() as stream:
        rows = [row for row in csv.DictReader(stream, delimiter="\t") if not row["file"].startswith("mmap")]
    scale = {"log10 probability": -math.log(10)}
    return {networks / row["file"]: float(row["best_known"]) * scale.get(row["unit"], 1) for row in rows}


def conditioned(path: Path, scratch: Path) -> distbp.Model:
    """Return the model with a table for each observation, so that every solver gets the same problem."""
    if path.suffix == ".xz":
        scratch.write_bytes(lzma.decompress(path.read_bytes()))
    model = distbp.read_model(scratch if path.suffix == ".xz" else path)
    case = Path(f"{path}.evid")
    evidence = distbp.read_evidence(case) if case.exists() else {}
    factors = [(model.scope(f), model.table(f)) for f in range(model.n_factors)]
    factors += [([v], np.arange(model.cardinalities[v]) == state) for v, state in evidence.items()]
    return distbp.Model(model.cardinalities, factors)


def energy(model: distbp.Model, states: np.ndarray | None) -> float:
    if states is None:
        return math.inf
    entries = [model.table(f)[tuple(states[model.scope(f)])] for f in range(model.n_factors)]
    return 0.0 - float(np.log(entries).sum()) if all(entries) else math.inf


def run_distbp(model: distbp.Model, limit: int) -> tuple[float, np.ndarray | None, bool]:
    def search() -> tuple[np.ndarray | None, bool]:
        try:
            result = distbp.most_probable(model, workers=0, time_limit=limit)
        except distbp.NotConvergedError:
            return None, False
        return result.assignment, result.optimal

    seconds, found = timed(search)
    return seconds, *found


def run_toulbar2(path: Path, vns: int | None, limit: int) -> tuple[float, np.ndarray | None, bool]:
    from pytoulbar2 import CFN

    problem = CFN(vns=vns)
    problem.Read(str(path))
    seconds, found = timed(partial(problem.Solve, timeLimit=limit))
    return seconds, np.array(found[0]) if found else None, bool(found) and vns is None and seconds < limit


def cell(model: distbp.Model, seconds: float, states: np.ndarray | None, proved: bool) -> str:
    return f"{energy(model, states):.3f}{', proved' if proved else ''} ({seconds:.2g} s)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds networks/records.tsv")
    parser.add_argument("--seconds", type=int, default=10, help="the time limit of each search")
    parser.add_argument("--models", nargs="+", help="names such as Grids_19; by default all")
    arguments = parser.parse_args()
    records = best_known(arguments.data / "networks")
    paths = dict.fromkeys([*sorted(arguments.data.glob("networks/map/*.uai")), *records])
    named = {path.name.split(".")[0]: path for path in paths if ".uai" in path.suffixes}
    searches = SEARCHES if find_spec("pytoulbar2") else {}
    if not searches:
        print("Skipped toulbar2: pytoulbar2 is not installed.\n")
    rows = []
    # toulbar2 keeps its options in globals, so each search gets a fresh process.
    with (
        TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh,
    ):
        scratch = Path(folder, "model.uai")
        for name in arguments.models or named:
            model = conditioned(named[name], scratch)
            distbp.write_model(scratch, model)
            run_distbp(model, 1)  # Compiles, or loads, the kernels that this model needs.
            runs = [run_distbp(model, arguments.seconds)]
            runs += [
                fresh.submit(run_toulbar2, scratch, vns, arguments.seconds).result()
                for vns in searches.values()
            ]
            record = f"{records[named[name]]:.2f}" if named[name] in records else "-"
            rows.append([name, *(cell(model, *run) for run in runs), record])
    print_table(["energy", "distbp", *searches, "best known"], rows)


if __name__ == "__main__":
    main()
