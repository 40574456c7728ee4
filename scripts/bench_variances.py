"""Exact variances beside selected inversion, on one core and two workers; fitting; and the estimator.

    python scripts/bench_variances.py --peer-python ENV/bin/python --data FOLDER

The peer's Python needs selinv and scikit-sparse. SelInv is timed in the best of three orderings. CHOLMOD's
factor and solve, in the better of two, gives no variances and is a floor for methods that start from it.
Every time includes validation, ordering and set-up, but in fitting both sides reuse their analysis.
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
from linear_peer import CHOLMOD, DRAWS, LIKELIHOOD, SAMPLES, SELINV

import distbp
from distbp import gallery

PARTS = ("accuracy", "exact", "fitting", "constraints", "estimate")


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


def spatial_model(nodes: int) -> tuple[distbp.Mesh, sp.csr_array, sp.csr_array, sp.csr_array, np.ndarray]:
    """Return a mesh, a Matern prior with its derivative, a posterior precision, and its right-hand side."""
    rng, side = np.random.default_rng(0), round(nodes**0.5)
    grid = np.indices((side, side)).reshape(2, -1).T
    mesh = distbp.Mesh((grid + rng.uniform(-0.3, 0.3, grid.shape) * (grid % (side - 1) > 0)) / (side - 1))
    prior, H = mesh.precision(0.1), mesh.projector(rng.random((nodes // 5, 2)))
    b = H.T @ rng.standard_normal(H.shape[0])
    return mesh, prior, mesh.precision_derivative(0.1), (prior + 10 * (H.T @ H)).tocsr().sorted_indices(), b


def fitting(nodes: int, repeats: int, peers: Peers) -> None:
    mesh, prior, slope, precision, b = spatial_model(nodes)
    exact = partial(distbp.Solver, method="exact", workers=0)
    with exact(prior) as before, exact(precision) as after:

        def likelihood() -> float:
            before.update(prior)
            after.update(precision)
            return before.log_det() - after.log_det() + b @ after.solve(b).x

        def gradient() -> list[float]:
            return [likelihood(), before.trace(slope), after.trace(slope), after.trace(prior)]

        works = likelihood, gradient, partial(after.sample, DRAWS)
        value, both, draws = (best_of(1 + repeats, work)[0] for work in works)
    pair = sp.block_diag([prior, precision], format="csr")
    peer = fastest(peers.run(pair, b, list(LIKELIHOOD), value, repeats))
    sampler = fastest(peers.run(precision, b, list(SAMPLES), draws, repeats))
    cases = [
        ("likelihood", value, peer, 0.7),
        ("with its gradient, against the likelihood alone", both, peer, 2.5),
        (f"{DRAWS} samples", draws, sampler, 0.5),
    ]
    rows = [
        [name, own, other or "absent", own / other if other else "-", aim] for name, own, other, aim in cases
    ]
    print_table([f"{len(mesh.points):,} nodes, seconds", "distbp", "CHOLMOD", "ratio", "target"], rows)


def constraints(side: int, repeats: int) -> None:
    line = sp.diags_array([-1.0, 1.0], offsets=[0, 1], shape=(side - 1, side))
    L = sp.csr_array(sp.kronsum(line.T @ line, line.T @ line))
    call = partial(distbp.variances, method="exact", workers=0)
    call(gallery.membrane((200, 200)).matrix(), constraints=np.ones(200**2))
    free = best_of(repeats, partial(call, L + 0.01 * sp.eye_array(side**2, format="csr")))[0]
    bound, v = best_of(repeats, partial(call, L, constraints=np.ones(side**2)))
    # The eigenvectors are products of cosines, and the constraint removes the constant one.
    angles = np.arange(side) * np.pi / side
    modes, values = np.cos(np.outer(np.arange(side) + 0.5, angles)) ** 2, 4 * np.sin(angles / 2) ** 2
    modes /= modes.sum(axis=0)
    spectrum = values[:, None] + values
    spectrum[0, 0] = np.inf
    error = float(np.abs(v.values / (modes @ (1 / spectrum) @ modes.T).ravel() - 1).max())
    header = ["lattice, seconds", "proper", "singular, zero sum", "ratio (target 1.3)", "error"]
    print_table(header, [[f"{side}^2", free, bound, bound / free, error]])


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
    parser.add_argument("--nodes", type=int, default=100_000, help="of the mesh for fitting")
    parser.add_argument("--repeats", type=int, default=2, help="runs of distbp and of the best peer")
    parser.add_argument("--cube", type=int, default=100, help="the side of the estimator's largest grid")
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--data", type=Path, help="the folder that holds matrices/graphs")
    arguments = parser.parse_args()
    if "accuracy" in arguments.only:
        accuracy(arguments.data)
    with tempfile.TemporaryDirectory() as folder:
        peers = Peers(arguments.peer_python, Path(folder))
        if "exact" in arguments.only:
            exact(arguments.families, arguments.side, arguments.repeats, peers)
        if "fitting" in arguments.only:
            fitting(arguments.nodes, arguments.repeats, peers)
    if "constraints" in arguments.only:
        constraints(arguments.side, arguments.repeats)
    if "estimate" in arguments.only:
        estimate(arguments.cube)


if __name__ == "__main__":
    main()
