"""Exact variances beside selected inversion, on one core and two workers; and the estimator.

    python scripts/bench_variances.py --peer-python ENV/bin/python --data FOLDER

The peer's Python needs selinv and scikit-sparse. SelInv is timed in the best of three orderings. CHOLMOD's
factor and solve, in the better of two, gives no variances and is a floor for methods that start from it.
Every time includes validation, ordering and set-up.
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

from measuring import best_of, print_table, timed

# isort: split
import numpy as np
import scipy.sparse as sp
from bench_linear import Peers, fastest
from linear_peer import CHOLMOD, SELINV

import distbp
from distbp import gallery

PARTS = ("accuracy", "exact", "estimate")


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


def exact(families: list[str], side: int, repeats: int, peers: Peers) -> None:
    rows = []
    with distbp.Cluster(workers=2) as cluster:
        for family in families:
            for where in ({"workers": 0}, {"cluster": cluster}):
                distbp.variances(gallery.linear_problem(family, "400x400", 0), method="exact", **where)
            A, b = gallery.linear_problem(family, f"{side}x{side}", 0)
            one, v = best_of(repeats, partial(distbp.variances, A, method="exact", workers=0))
            two, w = best_of(repeats, partial(distbp.variances, A, method="exact", cluster=cluster))
            error = max(probed_error(A, v.values, 1), float(np.abs(w.values / v.values - 1).max()))
            row = [f"{family} {side}^2", one, two, error]
            for names, vector in ((SELINV, v.values), (CHOLMOD, b)):
                figures = peers.run(A, vector, list(names), one, repeats)
                best = fastest(figures)
                row += [*figures.values(), one / best if best else "-"]
            rows.append(row)
    ours = ["exact, seconds", "one core", "two workers", "error"]
    print_table([*ours, *SELINV, "one core / SelInv", *CHOLMOD, "one core / CHOLMOD"], rows)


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
    parser.add_argument("--repeats", type=int, default=2, help="runs of distbp and of the best peer")
    parser.add_argument("--cube", type=int, default=100, help="the side of the estimator's largest grid")
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--data", type=Path, help="the folder that holds matrices/graphs")
    arguments = parser.parse_args()
    if "accuracy" in arguments.only:
        accuracy(arguments.data)
    if "exact" in arguments.only:
        with tempfile.TemporaryDirectory() as folder:
            peers = Peers(arguments.peer_python, Path(folder))
            exact(arguments.families, arguments.side, arguments.repeats, peers)
    if "estimate" in arguments.only:
        estimate(arguments.cube)


if __name__ == "__main__":
    main()
