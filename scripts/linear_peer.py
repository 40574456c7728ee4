"""Time one peer's set-up and solve of a saved system, and print the result as JSON.

Usage: linear_peer.py PEER FOLDER LIMIT. It needs only NumPy and the peer, so that it runs in the peers' own
environment, and under mpiexec. The process ends by SIGALRM once the peer has used LIMIT seconds.
"""

import json
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

RTOL = 1e-8
_HYPRE = {
    "pc_type": "hypre",
    "pc_hypre_boomeramg_coarsen_type": "HMIS",
    "pc_hypre_boomeramg_interp_type": "ext+i",
    "pc_hypre_boomeramg_P_max": 4,
    "pc_hypre_boomeramg_no_CF": True,
    "pc_hypre_boomeramg_relax_type_down": "l1-Gauss-Seidel",
    "pc_hypre_boomeramg_relax_type_up": "backward-l1-Gauss-Seidel",
}
PETSC = {
    "hypre": _HYPRE,
    "hypre-aggressive": {**_HYPRE, "pc_hypre_boomeramg_agg_nl": 1},
    "petsc-icc": {"pc_type": "icc"},
}
PYAMG = {"pyamg-rs": "ruge_stuben_solver", "pyamg-sa": "smoothed_aggregation_solver"}


def timed(work: Callable[[], Any], limit: float) -> tuple[float, Any]:
    signal.setitimer(signal.ITIMER_REAL, limit)
    start = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - start
    signal.setitimer(signal.ITIMER_REAL, 0)
    return seconds, result


def run_petsc(peer: str, arrays: list[np.ndarray], limit: float) -> dict[str, float] | None:
    from petsc4py import PETSc

    indptr, indices, data, b = arrays
    world = PETSc.COMM_WORLD
    start, stop = (len(b) * rank // world.size for rank in (world.rank, world.rank + 1))
    entries, sizes = slice(indptr[start], indptr[stop]), (stop - start, len(b))
    rows = indptr[start : stop + 1] - indptr[start], indices[entries], data[entries]
    A = PETSc.Mat().createAIJ((sizes, sizes), csr=rows)
    A.setOption(PETSc.Mat.Option.SPD, True)
    x, rhs = A.createVecs()
    rhs.array[:] = b[start:stop]
    for key, value in PETSC[peer].items():
        PETSc.Options()[key] = value
    ksp = PETSc.KSP().create()
    ksp.setOperators(A)
    ksp.setType("cg")
    ksp.setNormType(PETSc.KSP.NormType.UNPRECONDITIONED)
    ksp.setTolerances(rtol=RTOL, max_it=100_000)
    ksp.setFromOptions()
    world.barrier()
    seconds, _ = timed(lambda: ksp.solve(rhs, x), limit)
    residual = (rhs - A * x).norm() / rhs.norm()
    return None if world.rank else {"seconds": seconds, "iterations": ksp.its, "residual": residual}


def run_pyamg(peer: str, arrays: list[np.ndarray], limit: float) -> dict[str, float]:
    import pyamg
    import scipy.sparse as sp

    indptr, indices, data, b = arrays
    A, history = sp.csr_array((data, indices, indptr)), []
    build = getattr(pyamg, PYAMG[peer])
    seconds, x = timed(
        lambda: build(A).solve(b, tol=RTOL, maxiter=1000, accel="cg", residuals=history), limit
    )
    residual = float(np.linalg.norm(b - A @ x) / np.linalg.norm(b))
    return {"seconds": seconds, "iterations": len(history) - 1, "residual": residual}


if __name__ == "__main__":
    name, folder, seconds = sys.argv[1:]
    saved = [np.load(Path(folder) / f"{part}.npy") for part in ("indptr", "indices", "data", "b")]
    figures = (run_petsc if name in PETSC else run_pyamg)(name, saved, float(seconds))
    if figures:
        print(json.dumps(figures))
