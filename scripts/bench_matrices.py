"""Time the default solver against SciPy's spsolve on public matrices, and show what awkward ones get.

    python scripts/bench_matrices.py --data DIR

DIR holds matrices/spd and matrices/awkward. Each b is A times a random vector.
"""

import argparse
import multiprocessing
import warnings
from pathlib import Path
from typing import Any

from measuring import best_of, geometric_mean, print_table, timed  # isort: skip

import numpy as np
from scipy.sparse.linalg import spsolve

import distbp


def _time_spsolve(A: Any, b: np.ndarray, pipe: Any) -> None:
    seconds, _ = timed(lambda: spsolve(A, b))
    pipe.send(seconds if seconds > 1 else best_of(5, lambda: spsolve(A, b))[0])


def spsolve_seconds(A: Any, b: np.ndarray, limit: float) -> float:
    """Return spsolve's best time, or `limit` if it takes longer. Only a process can be stopped inside it."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=_time_spsolve, args=(A.tocsc(), b, sender))
    process.start()
    seconds = receiver.recv() if receiver.poll(limit) else limit
    process.kill()
    process.join()
    return seconds


def compare(path: Path, limit: float) -> list[Any]:
    A = distbp.read_matrix(path)
    b = A @ np.random.default_rng(0).standard_normal(A.shape[0])
    distbp.solve(A, b)
    seconds, result = best_of(5, lambda: distbp.solve(A, b))
    residual = float(np.linalg.norm(b - A @ result.x) / np.linalg.norm(b))
    peer = spsolve_seconds(A, b, limit)
    method = f"{result.switched_from}, then {result.method}" if result.switched_from else result.method
    figures = result.iterations, residual, 1e3 * seconds, 1e3 * peer, peer / seconds
    return [path.name.split(".")[0], A.shape[0], method, *figures]


def outcome(path: Path) -> str:
    try:
        A = distbp.read_matrix(path)
        b = A @ np.random.default_rng(0).standard_normal(A.shape[1])
        x = distbp.solve(A, b).x
    except distbp.InputError as error:
        return str(error).replace(str(path), path.name)
    return f"solved: residual {np.linalg.norm(b - A @ x) / np.linalg.norm(b):.1e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the public data folder")
    parser.add_argument("--limit", type=float, default=60, help="seconds after which spsolve is stopped")
    arguments = parser.parse_args()
    warnings.simplefilter("error", RuntimeWarning)
    rows = [compare(path, arguments.limit) for path in sorted((arguments.data / "matrices/spd").iterdir())]
    print_table(["matrix", "n", "method", "iterations", "residual", "ms", "spsolve ms", "ratio"], rows)
    print(f"Worst residual {max(row[4] for row in rows):.1e} (target 1e-8).")
    print(f"Slowest {max(row[5] for row in rows) / 1e3:.2f} s (target 2).")
    print(f"Geometric mean of the ratios {geometric_mean(row[7] for row in rows):.2f} (target 2).\n")
    awkward = sorted((arguments.data / "matrices/awkward").iterdir())
    print_table(["file", "outcome"], [[path.name, outcome(path)] for path in awkward])


if __name__ == "__main__":
    main()
