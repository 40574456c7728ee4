"""Exact variances beside CHOLMOD's factor and solve, on one core and two workers; and the estimator.

    python scripts/bench_variances.py --peer-python ENV/bin/python --data FOLDER

The peer's Python needs scikit-sparse. Every time includes validation, ordering and set-up.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from measuring import best_of, print_table, timed

# isort: split
import numpy as np
import scipy.sparse as sp

import distbp
from distbp import gallery

PARTS = ("accuracy", "exact", "estimate")

CHOLMOD = """
import sys, time, numpy, scipy.sparse
from sksparse.cholmod import cholesky
A = scipy.sparse.csc_matrix(scipy.sparse.load_npz(sys.argv[1]))
times = []
for _ in range(int(sys.argv[2])):
    start = time.perf_counter()
    cholesky(A)(numpy.ones(A.shape[0]))
    times.append(time.perf_counter() - start)
print(min(times))
"""


def cholmod_seconds(python: str, A: sp.csr_array, repeats: int) -> float:
    if not shutil.which(python):
        print(f"CHOLMOD skipped: there is no {python}")
        return np.nan
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "A.npz")
        sp.save_npz(path, A, compressed=False)
        run = subprocess.run([python, "-c", CHOLMOD, path, str(repeats)], capture_output=True, text=True)
    if run.returncode:
        print(f"CHOLMOD skipped: {run.stderr.strip().splitlines()[-1:]}")
        return np.nan
    return float(run.stdout)


def probed_error(A: sp.csr_array, values: np.ndarray, probes: int) -> float:
    """Compare a few variances with columns of the inverse that the multilevel solver finds."""
    nodes = np.random.default_rng(0).choice(len(values), probes, replace=False)
    with distbp.Solver(A, method="multilevel", rtol=1e-10, workers=0) as solver:
        truth = [solver.solve(np.eye(1, len(values), node)[0]).x[node] for node in nodes]
    return float(np.abs(values[nodes] / truth - 1).max())


def accuracy(data: Path | None) -> None:
    if data is None:
        print("Real graphs skipped: no --data.\n")
        return
    rows = []
    for path in sorted((data / "matrices" / "graphs").iterdir()):
        A = distbp.gaussian_field(abs(distbp.read_matrix(path)), 0.01)
        values, dense = distbp.variances(A).values, A.shape[0] < 3000
        error = (
            np.abs(values / np.linalg.inv(A.toarray()).diagonal() - 1).max()
            if dense
            else probed_error(A, values, 20)
        )
        rows.append(
            [path.name.split(".")[0], A.shape[0], "dense inverse" if dense else "20 solves", float(error)]
        )
    print_table(["L + 0.01 I", "nodes", "against", "largest relative error (target 1e-6)"], rows)


def exact(families: list[str], side: int, python: str) -> None:
    rows = []
    with distbp.Cluster(workers=2) as cluster:
        for where in ({"workers": 0}, {"cluster": cluster}):
            distbp.variances(gallery.thinplate((400, 400)), **where)
        for family in families:
            A = gallery.linear_problem(family, f"{side}x{side}", 0).matrix()
            repeats = 3 if A.nnz < 6e6 else 1
            peer = cholmod_seconds(python, A, repeats)
            one, v = best_of(repeats, partial(distbp.variances, A, method="exact", workers=0))
            two, w = best_of(repeats, partial(distbp.variances, A, method="exact", cluster=cluster))
            error = max(probed_error(A, v.values, 1), float(np.abs(w.values / v.values - 1).max()))
            rows.append([f"{family} {side}^2", peer, one, one / peer, two, one / two, error])
    header = [
        "exact",
        "CHOLMOD s",
        "one core s",
        "/ CHOLMOD (at most 4)",
        "two workers s",
        "speed-up (1.4)",
        "error",
    ]
    print_table(header, rows)


def poisson3d_variances(side: int) -> np.ndarray:
    """Sum over the eigenvectors, which are products of sines."""
    angles = np.arange(1, side + 1) * np.pi / (side + 1)
    modes, values = (
        np.sin(np.outer(np.arange(1, side + 1), angles)) ** 2 * 2 / (side + 1),
        2 - 2 * np.cos(angles),
    )
    spectrum = values[:, None, None] + values[:, None] + values
    return np.einsum("ia,jb,kc,abc->ijk", modes, modes, modes, 1 / spectrum, optimize=True).ravel()


def estimate(side: int) -> None:
    distbp.variances(gallery.poisson3d((30, 30, 30)), method="estimate", accuracy=1, maxiter=2)
    rows = []
    cases = [
        ("poisson3d", (20,) * 3),
        ("poisson3d", (40,) * 3),
        ("membrane", (60, 60)),
        ("poisson3d", (side,) * 3),
    ]
    for family, shape in cases:
        A = gallery.FAMILIES[family](shape).matrix()
        truth = poisson3d_variances(shape[0]) if family == "poisson3d" else distbp.variances(A).values
        method = "auto" if A.shape[0] >= 10**6 else "estimate"
        seconds, v = timed(partial(distbp.variances, A, method=method, workers=0))
        errors = v.values / truth - 1
        figures = (
            np.median(np.abs(errors)),
            errors.mean(),
            np.mean(np.abs(v.values - truth) <= 1.96 * v.stderr),
        )
        rows.append(
            [
                f"{family} {shape[0]}^{len(shape)}",
                f"{method}: {v.method}",
                v.iterations,
                seconds,
                *(100 * figure for figure in figures),
            ]
        )
    header = [
        "one core",
        "method",
        "samples",
        "s (60)",
        "median error % (2)",
        "mean error %",
        "covered % (92 to 98)",
    ]
    print_table(header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=PARTS, nargs="+", default=PARTS)
    parser.add_argument("--families", nargs="+", default=["membrane", "thinplate"])
    parser.add_argument("--side", type=int, default=1000, help="of the grids for exact variances")
    parser.add_argument("--cube", type=int, default=100, help="the side of the estimator's largest grid")
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--data", type=Path, help="the folder that holds matrices/graphs")
    arguments = parser.parse_args()
    if "accuracy" in arguments.only:
        accuracy(arguments.data)
    if "exact" in arguments.only:
        exact(arguments.families, arguments.side, arguments.peer_python)
    if "estimate" in arguments.only:
        estimate(arguments.cube)


if __name__ == "__main__":
    main()
