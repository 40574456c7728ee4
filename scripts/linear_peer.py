"""Time one peer's set-up and solve of a saved system, and write the result to figures.json beside it.

Usage: linear_peer.py PEER FOLDER LIMIT. It needs only SciPy and the peer, so that it runs in the peers' own
environment, and under mpiexec. The process ends by SIGALRM once the peer has used LIMIT seconds.
With coordinates.npy there, GAMG gets the rigid motions, and hypre the block size.
Selected inversion takes the saved vector as the inverse's expected diagonal, and reports its relative error.
For a likelihood the matrix has the prior's and the posterior's precision on its diagonal, and b fits one.
"""

import json
import resource
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse as sp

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
    "gamg": {
        "pc_type": "gamg",
        "mg_levels_ksp_type": "richardson",
        "mg_levels_ksp_max_it": 1,
        "mg_levels_pc_type": "sor",
    },
    "petsc-icc": {"pc_type": "icc"},
    "petsc-jacobi": {"pc_type": "jacobi"},
}
PYAMG = {"pyamg-rs": "ruge_stuben_solver", "pyamg-sa": "smoothed_aggregation_solver"}
CHOLMOD = {"cholmod-amd": "amd", "cholmod": "default"}
# SelInv orders by minimum degree, unless it is given one of CHOLMOD's orderings.
SELINV = {"selinv": None, "selinv-amd": "amd", "selinv-metis": "metis"}
# These reuse an analysis, which is not timed.
LIKELIHOOD = {f"likelihood-{ordering}": ordering for ordering in ("nesdis", "metis")}
SAMPLES = {f"samples-{mode}": mode for mode in ("supernodal", "simplicial")}
DRAWS = 200
_AMGCL = {
    "krylov_type": "cg",
    "coarsening_type": "smoothed_aggregation",
    "smoother_type": "spai0",
    "tolerance": RTOL,
    "max_iteration": 100_000,
    "verbosity": 0,
}


def timed(work: Callable[[], Any], limit: float) -> tuple[float, Any]:
    signal.setitimer(signal.ITIMER_REAL, limit)
    start = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - start
    signal.setitimer(signal.ITIMER_REAL, 0)
    return seconds, result


def run_petsc(
    peer: str, matrix: sp.csr_array, b: np.ndarray, limit: float, points: Any = None
) -> dict[str, float] | None:
    from petsc4py import PETSc

    indptr, indices, data = matrix.indptr, matrix.indices, matrix.data
    world = PETSc.COMM_WORLD
    start, stop = (len(b) * rank // world.size for rank in (world.rank, world.rank + 1))
    entries, sizes = slice(indptr[start], indptr[stop]), (stop - start, len(b))
    rows = indptr[start : stop + 1] - indptr[start], indices[entries], data[entries]
    A = PETSc.Mat().createAIJ((sizes, sizes), bsize=1 if points is None else len(b) // len(points), csr=rows)
    if points is not None and peer == "gamg":
        positions = PETSc.Vec().createWithArray(points.ravel(), bsize=points.shape[1])
        A.setNearNullSpace(PETSc.NullSpace().createRigidBody(positions))
    A.setOption(PETSc.Mat.Option.SPD, True)
    x, rhs = A.createVecs()
    for key, value in PETSC[peer].items():
        PETSc.Options()[key] = value
    ksp = PETSc.KSP().create()
    ksp.setOperators(A)
    ksp.setType("cg")
    ksp.setNormType(PETSc.KSP.NormType.UNPRECONDITIONED)
    ksp.setTolerances(rtol=RTOL, max_it=100_000)
    ksp.setFromOptions()

    def solve() -> None:
        for column in b.reshape(len(b), -1).T:
            rhs.array[:] = column[start:stop]
            ksp.solve(rhs, x)

    world.barrier()
    seconds, _ = timed(solve, limit)
    residual = (rhs - A * x).norm() / rhs.norm()
    return None if world.rank else {"seconds": seconds, "error": residual, "iterations": ksp.its}


def solved(A: sp.csr_array, b: np.ndarray, seconds: float, x: np.ndarray) -> dict[str, float]:
    return {"seconds": seconds, "error": float(np.linalg.norm(b - A @ x) / np.linalg.norm(b))}


def run_pyamg(peer: str, A: sp.csr_array, b: np.ndarray, limit: float) -> dict[str, float]:
    import pyamg

    build = getattr(pyamg, PYAMG[peer])
    return solved(A, b, *timed(lambda: build(A).solve(b, tol=RTOL, maxiter=1000, accel="cg"), limit))


def run_amgcl(_: str, A: sp.csr_array, b: np.ndarray, limit: float) -> dict[str, float]:
    import KratosMultiphysics as kratos

    matrix, rhs, x = kratos.CompressedMatrix(), kratos.Vector(b), kratos.Vector(len(b), 0.0)
    with tempfile.NamedTemporaryFile(suffix=".mtx") as file:
        scipy.io.mmwrite(file.name, A, symmetry="general")
        kratos.ReadMatrixMarketMatrix(file.name, matrix)
    solver = kratos.AMGCLSolver(kratos.Parameters(json.dumps(_AMGCL)))
    seconds, _ = timed(lambda: solver.Solve(matrix, x, rhs), limit)
    return solved(A, b, seconds, np.array(x))


def run_cholmod(peer: str, A: sp.csr_array, b: np.ndarray, limit: float) -> dict[str, float]:
    from sksparse.cholmod import cholesky

    columns = sp.csc_matrix(A)
    return solved(A, b, *timed(lambda: cholesky(columns, ordering_method=CHOLMOD[peer])(b), limit))


def run_likelihood(peer: str, both: sp.csr_array, b: np.ndarray, limit: float) -> dict[str, float]:
    from sksparse.cholmod import analyze

    matrices = [sp.csc_matrix(both[half, half]) for half in (slice(len(b)), slice(len(b), None))]
    factors = [analyze(matrix, ordering_method=LIKELIHOOD[peer]) for matrix in matrices]

    def evaluate() -> np.ndarray:
        for factor, matrix in zip(factors, matrices, strict=True):
            factor.cholesky_inplace(matrix)
            factor.logdet()
        return factors[1](b)

    evaluate()
    return solved(matrices[1], b, *timed(evaluate, limit))


def run_samples(peer: str, A: sp.csr_array, b: np.ndarray, limit: float) -> dict[str, float]:
    from sksparse.cholmod import cholesky

    factor = cholesky(sp.csc_matrix(A), mode=SAMPLES[peer], ordering_method="nesdis")
    x, rng = factor(b), np.random.Generator(np.random.SFC64(0))

    def draw() -> np.ndarray:
        white = rng.standard_normal((DRAWS, len(b))).T
        return factor.solve_Lt(white, use_LDLt_decomposition=False).T.take(np.argsort(factor.P()), axis=1)

    return solved(A, b, timed(draw, limit)[0], x)


def run_selinv(peer: str, A: sp.csr_array, expected: np.ndarray, limit: float) -> dict[str, float]:
    from selinv import selinv
    from sksparse.cholmod import analyze

    lower = sp.csc_matrix(sp.tril(A))

    def invert() -> np.ndarray:
        order = SELINV[peer] and analyze(lower, mode="simplicial", ordering_method=SELINV[peer]).P()
        return selinv(lower, order)

    seconds, diagonal = timed(invert, limit)
    return {"seconds": seconds, "error": float(np.abs(diagonal / expected - 1).max())}


# Each peer's runner, and the modules that it needs.
RUNNERS = {
    **dict.fromkeys(PETSC, (run_petsc, ["petsc4py"])),
    **dict.fromkeys(PYAMG, (run_pyamg, ["pyamg"])),
    **dict.fromkeys(CHOLMOD, (run_cholmod, ["sksparse"])),
    **dict.fromkeys(SELINV, (run_selinv, ["selinv", "sksparse"])),
    **dict.fromkeys(LIKELIHOOD, (run_likelihood, ["sksparse"])),
    **dict.fromkeys(SAMPLES, (run_samples, ["sksparse"])),
    "amgcl": (run_amgcl, ["KratosMultiphysics"]),
}


def main(peer: str, folder: str, limit: str) -> dict[str, Any] | None:
    run, modules = RUNNERS[peer]
    A, b, points = (
        sp.load_npz(Path(folder, "A.npz")),
        np.load(Path(folder, "b.npy")),
        Path(folder, "coordinates.npy"),
    )
    if not all(map(find_spec, modules)) or (b.ndim > 1 and peer not in PETSC | CHOLMOD):
        return {}
    further = [np.load(points)] if points.exists() and peer in PETSC else []
    A.sum_duplicates()
    A = sp.csr_array((A.data, A.indices.astype(np.int32), A.indptr.astype(np.int32)), shape=A.shape)
    figures = run(peer, A, b, float(limit), *further)
    return figures and figures | {"peak": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}


if __name__ == "__main__":
    figures = main(*sys.argv[1:])
    if figures is not None:
        Path(sys.argv[2], "figures.json").write_text(json.dumps(figures))
