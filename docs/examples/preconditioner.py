"""Use the multilevel hierarchy as a preconditioner inside SciPy's solvers."""

import numpy as np
from scipy.sparse.linalg import cg, lobpcg

import distbp

side = 150
A, b = distbp.gallery.poisson2d(side)


def cg_iterations(M: object) -> int:
    steps = []
    _, failed = cg(A, b, rtol=1e-8, M=M, callback=steps.append)
    assert not failed
    return len(steps)


with distbp.Solver(A, method="multilevel") as solver:
    M = solver.aspreconditioner()
    plain, preconditioned = cg_iterations(None), cg_iterations(M)
    start = np.random.default_rng(0).standard_normal((len(b), 1))
    (least,), _ = lobpcg(A, start, M=M, largest=False, tol=1e-7, maxiter=100)

known = 8 * np.sin(np.pi / (2 * side + 2)) ** 2
print(f"conjugate gradients: {plain} iterations alone, {preconditioned} with the preconditioner")
print(f"least eigenvalue: {least:.8e} by LOBPCG, {known:.8e} in closed form")
assert 5 * preconditioned < plain
assert np.isclose(least, known, rtol=1e-6, atol=0)
