"""Times the first run of each command, from an empty cache of kernels, and then a second run.

python scripts/bench_first_run.py DATA [--only WORD ...]

The difference is what compiling adds. The last row is `distbp compile`.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import print_table, timed

# isort: split
import numpy as np

import distbp

STUDY = '[study]\nmatrix = "{}"\nx = "blocks"\nblocks = [1, 2]\nworkers = 0\n'
COMMANDS = [
    "solve {data}/matrices/spd/1138_bus.mtx",
    "solve {data}/matrices/spd/shallow_water1.mtx.gz",
    "solve {data}/matrices/spd/bcsstk38.mtx.gz",
    "variances {data}/matrices/spd/cvxbqp1.mtx.gz",
    "variances {data}/matrices/spd/jnlbrng1.mtx.gz --method estimate",
    "diagnose {data}/matrices/spd/bcsstk38.mtx.gz",
    "diagnose {data}/networks/hard/linkage_13.uai",
    "partition {made}/large.npz --blocks 8",
    "marginals {data}/networks/bnlearn/alarm.bif",
    "marginals {data}/networks/hard/log-1.cnf.uai --time-limit 3",
    "map {data}/networks/bnlearn/alarm.bif",
    "map {made}/costs.npy --pairwise linear --cap 3 --time-limit 3",
    "map {data}/networks/hard/linkage_13.uai --time-limit 3",
    "map {data}/networks/uai2014/Grids_15.uai",
    "scale {made}/study.toml --output {made}/{run}",
    "compile",
]


def make_inputs(folder: Path, data: Path) -> None:
    distbp.write_matrix(folder / "large.npz", distbp.gallery.shuffled2d(500).matrix())
    truth = np.indices((300, 400)).sum(axis=0) // 40 % 16
    noisy = np.random.default_rng(0).normal(truth, 2)
    np.save(folder / "costs.npy", np.abs(np.arange(16) - noisy[..., None]).astype(np.float32))
    (folder / "study.toml").write_text(STUDY.format(data.resolve() / "matrices/spd/jnlbrng1.mtx.gz"))


def seconds(words: list[str], cache: str) -> tuple[float, float]:
    """Return a command's time on the clock, and on all cores together."""
    command, environment = [sys.executable, "-m", "distbp", *words], os.environ | {"NUMBA_CACHE_DIR": cache}
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    wall, done = timed(lambda: subprocess.run(command, capture_output=True, text=True, env=environment))
    if done.returncode:
        sys.exit(f"distbp {' '.join(words)} failed:\n{done.stderr}")
    return wall, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def row(line: str, data: Path, folder: str) -> list[object]:
    cache = tempfile.mkdtemp(dir=folder)
    (first, processor), (later, _) = (
        seconds([word.format(data=data, made=folder, run=run) for word in line.split()], cache)
        for run in "12"
    )
    return [" ".join(Path(word).name for word in line.split()), first, processor, later, first - later]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of public problems")
    parser.add_argument("--only", nargs="+", default=[""], help="commands that hold one of these words")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        make_inputs(Path(folder), given.data)
        lines = [line for line in COMMANDS if any(word in line for word in given.only)]
        columns = ["distbp ..., seconds", "first", "on all cores", "later", "compiling adds"]
        print_table(columns, (row(line, given.data, folder) for line in lines))


if __name__ == "__main__":
    main()
