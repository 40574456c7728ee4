"""Time the default linear solver beside hypre, AMGCL, CHOLMOD, ICC, Jacobi-CG and PyAMG; and its scaling.

Times cover set-up and solve to a relative residual of 1e-8, without compilation. Each peer runs in a process
of its own, and is stopped once it is slower than the best peer so far.

A file NAME.npz or NAME.mtx may have NAME-b.npy and NAME-coordinates.npy beside it. Without the first, b is
A times a random vector. A file in a folder named graphs stands for its Laplacian, grounded at one node
of each component.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from measuring import PeakMemory, best_of, geometric_mean, print_table, timed

# isort: split
import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components, laplacian
from scipy.sparse.linalg import splu

import distbp
from distbp import gallery

FAMILIES = (
    "poisson2d",
    "poisson3d",
    "aniso2d",
    "jump2d",
    "membrane",
    "thinplate",
    "powerlaw",
    "mesh",
    "shuffled2d",
)
HYPRE = ("hypre-aggressive", "hypre")
PEERS = (
    "amgcl",
    "cholmod-amd",
    "cholmod",
    *HYPRE,
    "petsc-icc",
    "petsc-jacobi",
    "gamg",
    "pyamg-rs",
    "pyamg-sa",
)
PARTS = ("families", "files", "workers", "growth", "blocks", "columns")
_PEER_SCRIPT = str(Path(__file__).with_name("linear_peer.py"))
# No peer runs for longer than this many times distbp's time.
_PATIENCE = 10
# The ranks talk through shared memory. mpiexec listens on every interface, so it gets a network namespace
# with loopback alone, in which it is root.
_ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
# CHOLMOD asks OpenMP for threads whatever OMP_NUM_THREADS says.
_ONE_THREAD = {"OMP_THREAD_LIMIT": "1"}
_MPI = {
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,sm",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}


def system(family: str, unknowns: float) -> tuple[Any, np.ndarray]:
    """Return a family's member with about this many unknowns; `powerlaw` has that many edges instead."""
    size = {"poisson3d": unknowns ** (1 / 3), "powerlaw": unknowns / 4}.get(family, unknowns**0.5)
    A, b = gallery.linear_problem(family, round(size))
    return A, b


def checked(A: Any, b: np.ndarray, result: Any) -> Any:
    if not np.linalg.norm(b - A @ result.x) <= 1e-8 * np.linalg.norm(b):
        raise SystemExit("distbp returned a wrong solution")
    return result


class Peers:
    """Runs the peers that are installed."""

    def __init__(self, python: str, folder: Path) -> None:
        self._folder = folder
        self._python = python
        self._mpiexec = Path(python).with_name("mpiexec")

    def run(
        self,
        A: Any,
        b: np.ndarray,
        peers: Sequence[str],
        own: float,
        repeats: int,
        ranks: int = 1,
        points: Any = None,
    ) -> dict[str, Any]:
        """Return each peer's best seconds, or why it has none, where distbp takes `own` seconds."""
        sp.save_npz(self._folder / "A.npz", A, compressed=False)
        np.save(self._folder / "b.npy", b)
        (self._folder / "coordinates.npy").unlink(missing_ok=True)
        if points is not None:
            np.save(self._folder / "coordinates.npy", points)
        figures: dict[str, Any] = {}
        for peer in peers:
            figures[peer] = self._once(peer, fastest(figures) or _PATIENCE * own, ranks)
        winner = next((peer for peer in peers if figures[peer] == fastest(figures)), None)
        for _ in range(repeats - 1 if winner else 0):
            figures[winner] = fastest({0: figures[winner], 1: self._once(winner, figures[winner], ranks)})
        return figures

    def _once(self, peer: str, limit: float, ranks: int) -> float | str:
        if not shutil.which(self._python) or (
            ranks > 1 and not (self._mpiexec.exists() and shutil.which("unshare"))
        ):
            return "absent"
        launcher = [*_ISOLATED, str(self._mpiexec), "-n", str(ranks), "--oversubscribe"] if ranks > 1 else []
        command = [*launcher, self._python, _PEER_SCRIPT, peer, str(self._folder), str(limit)]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | _MPI | _ONE_THREAD)
        if done.returncode in (-signal.SIGALRM, 128 + signal.SIGALRM):
            return f"> {limit:.3g}"
        if done.returncode:
            print(done.stderr[-500:], file=sys.stderr)
            return "failed"
        figures = json.loads((self._folder / "figures.json").read_text())
        if not figures:
            return "absent"
        # The peers stop on their updated residual, which rounding may leave a little below the true one.
        return figures["seconds"] if figures["error"] < 1e-7 else f"off by {figures['error']:.0e}"


def fastest(figures: dict[Any, Any]) -> float | None:
    return min((value for value in figures.values() if isinstance(value, float)), default=None)


def saved_system(path: Path) -> tuple[Any, np.ndarray, Any]:
    """Return the matrix, the right-hand side and the coordinates, if any, that a file stands for."""
    A = sp.csr_array(distbp.read_matrix(path))
    if path.parent.name == "graphs":
        ground = np.zeros(A.shape[0])
        ground[np.unique(connected_components(A)[1], return_index=True)[1]] = 1.0
        A = sp.csr_array(laplacian(abs(A).maximum(abs(A).T)) + sp.diags_array(ground))
    b, points = (path.with_name(f"{path.name.split('.')[0]}-{part}.npy") for part in ("b", "coordinates"))
    rhs = np.load(b) if b.exists() else A @ np.random.default_rng(0).standard_normal(A.shape[0])
    return A, rhs, np.load(points) if points.exists() else None


def compare(peers: Peers, arguments: argparse.Namespace, systems: Iterable[tuple[Any, ...]]) -> None:
    rows, ratios = [], []
    for name, A, b, points in systems:
        solve = partial(distbp.solve, A, b, coordinates=points, workers=0)
        solve()
        seconds, result = best_of(arguments.repeats, solve)
        figures = peers.run(A, b, arguments.peers, seconds, arguments.repeats, points=points)
        best = fastest(figures)
        if best:
            ratios.append(best / seconds)
            arguments.bars[f"{name}, against {next(p for p in figures if figures[p] == best)}"] = ratios[-1]
        own = seconds, checked(A, b, result).method, result.iterations
        rows.append([name, *own, *figures.values(), best / seconds if best else "-"])
    print_table(["system", "distbp", "method", "iterations", *arguments.peers, "best peer / distbp"], rows)
    if ratios:
        mean, least = geometric_mean(ratios), min(ratios)
        print(f"Geometric mean {mean:.2f}x, least {least:.2f}x.\n")


def draw(bars: dict[str, float], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 0.9 + 0.23 * len(bars)), layout="constrained")
    ax = figure.subplots()
    names = sorted(bars, key=bars.__getitem__)
    drawn = ax.barh(
        names, [bars[name] for name in names], color=["C0" if bars[n] >= 1 else "C3" for n in names]
    )
    ax.bar_label(drawn, fmt="%.1f", padding=3)
    ax.axvline(1, color="black", linewidth=0.8)
    ax.set(xlabel="the best peer's time over distbp's, on one core")
    ax.margins(x=0.07, y=0.01)
    distbp.plots.save(figure, path)


def families(peers: Peers, arguments: argparse.Namespace) -> None:
    print(f"## One core, {arguments.unknowns:,.0f} unknowns: seconds\n")
    compare(
        peers, arguments, ((name, *system(name, arguments.unknowns), None) for name in arguments.families)
    )


def files(peers: Peers, arguments: argparse.Namespace) -> None:
    paths = [
        path for given in arguments.files for path in (sorted(given.iterdir()) if given.is_dir() else [given])
    ]
    if paths:
        print("## One core, saved systems: seconds\n")
        compare(
            peers, arguments, ((p.name.split(".")[0], *saved_system(p)) for p in paths if p.suffix != ".npy")
        )


def workers(peers: Peers, arguments: argparse.Namespace) -> None:
    A, b = system("poisson2d", 4 * arguments.unknowns)
    print(f"## Two warm workers, poisson2d, {len(b):,} unknowns: seconds\n")

    def phases(**options: Any) -> list[float]:
        whole, result = best_of(arguments.repeats, lambda: distbp.solve(A, b, **options))
        with distbp.Solver(A, **options) as solver:
            return [
                best_of(arguments.repeats, lambda: solver.solve(b))[0],
                whole,
                checked(A, b, result).iterations,
            ]

    one = phases(workers=0)
    with distbp.Cluster(workers=2) as cluster:
        distbp.solve(A, b, cluster=cluster)
        two = phases(cluster=cluster)
    hypre = fastest(peers.run(A, b, HYPRE, two[1], arguments.repeats, ranks=2))
    rows = [["one core", *one], ["two workers", *two], ["hypre, two ranks", "-", hypre or "absent", "-"]]
    print_table(["", "solve phase", "with partitioning and set-up", "iterations"], rows)
    against = f"{hypre / two[1]:.2f}x" if hypre else "not measured"
    print(f"Against one core in the solve phase: {one[0] / two[0]:.2f}x (target 1.6x).")
    print(f"Against one core in all: {one[1] / two[1]:.2f}x (target 1.25x).")
    print(f"Against hypre on two ranks: {against} (target 2x).\n")


def growth(_: Peers, arguments: argparse.Namespace) -> None:
    print("## Growth on one core, poisson2d\n")
    rows = []
    for factor in (0.1, 1, 10):
        A, b = system("poisson2d", factor * arguments.unknowns)
        with PeakMemory(interval=0.05) as memory:
            seconds, result = timed(lambda A=A, b=b: distbp.solve(A, b, workers=0))
        if factor < 10:
            seconds = best_of(5, lambda A=A, b=b: distbp.solve(A, b, workers=0))[0]
        rows.append([f"{len(b):,}", checked(A, b, result).iterations, seconds, 1e6 * seconds / len(b)])
    print_table(["unknowns", "iterations", "seconds", "microseconds an unknown"], rows)
    peak = (memory.own - memory.before) / len(b)
    print(f"Time per unknown grows {rows[-1][-1] / rows[0][-1]:.2f}x (target at most 1.5x).")
    print(f"Peak memory beyond the input at the largest size: {peak:.0f} bytes an unknown (target 120).\n")


def blocks(_: Peers, arguments: argparse.Namespace) -> None:
    print("## Iterations on 1 and on 64 blocks (target: at most 1.3x)\n")
    rows = []
    for family in arguments.families:
        A, b = system(family, arguments.unknowns)
        one, many = (checked(A, b, distbp.solve(A, b, workers=0, blocks=k)).iterations for k in (1, 64))
        rows.append([family, one, many, many / one])
    print_table(["family", "1 block", "64 blocks", "ratio"], rows)


def columns(_: Peers, arguments: argparse.Namespace) -> None:
    print(
        "## Multilevel on one core, after set-up: seconds for 16 columns (target: a ratio of at most 0.5)\n"
    )
    rows = [_together(family, arguments.unknowns, arguments.repeats) for family in arguments.families]
    print_table(["family", "one by one", "together", "ratio"], rows)
    print("## Exact on one core, poisson2d, against SciPy's splu: milliseconds\n")
    shapes = [(unknowns, count) for unknowns in (100, 1200, 100_000) for count in (2, 16, 128, 1000)]
    rows = [_against_splu(*shape, arguments.repeats) for shape in shapes]
    print_table(
        ["unknowns", "columns", "Solver.solve", "splu's solve", "distbp.solve", "splu and solve"], rows
    )


def _together(family: str, unknowns: float, repeats: int) -> list[Any]:
    A, b = system(family, unknowns)
    B = np.random.default_rng(0).standard_normal((len(b), 16))
    with distbp.Solver(A, method="multilevel", workers=0) as solver:
        apart, _ = best_of(repeats, lambda: [solver.solve(column) for column in B.T])
        together, result = best_of(repeats, lambda: solver.solve(B))
    checked(A, B, result)
    return [family, apart, together, together / apart]


def _against_splu(unknowns: int, count: int, repeats: int) -> list[Any]:
    A, b = system("poisson2d", unknowns)
    A = sp.csc_array(A)
    B = np.random.default_rng(0).standard_normal((len(b), count))
    factor = splu(A)
    with distbp.Solver(A, method="exact", workers=0) as solver:
        checked(A, B, solver.solve(B))
        calls = [
            lambda: solver.solve(B),
            lambda: factor.solve(B),
            lambda: distbp.solve(A, B, method="exact", workers=0),
            lambda: splu(A).solve(B),
        ]
        repeats = max(repeats, min(50, 10**7 // B.size))
        return [f"{len(b):,}", count, *(1000 * best_of(repeats, call)[0] for call in calls)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has the peers")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--unknowns", type=float, default=1e6)
    parser.add_argument("--repeats", type=int, default=2, help="runs of distbp and of the best peer")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--files", nargs="+", type=Path, default=[], help="systems, or folders of them")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--plot", type=Path, help="draw the ratios of the families and the files")
    arguments = parser.parse_args(namespace=argparse.Namespace(bars={}))
    for family in arguments.families if arguments.parts != ["files"] else ():
        distbp.solve(*system(family, 100_000))
    with tempfile.TemporaryDirectory() as folder:
        peers = Peers(arguments.peer_python, Path(folder))
        for part in (families, files, workers, growth, blocks, columns):
            if part.__name__ in arguments.parts:
                part(peers, arguments)
    if arguments.plot:
        draw(arguments.bars, arguments.plot)


if __name__ == "__main__":
    main()
