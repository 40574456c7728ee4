"""Fit a Matern field with covariates by maximum likelihood, and map its predictions and their errors.

The unknowns are the field at the mesh's nodes, and then the fixed effects, whose prior is flat.
Give a file name, such as matern.png, to get a picture too.
"""

import sys

import numpy as np
import scipy.sparse as sp
from scipy.optimize import minimize

import distbp

# The sites lie in the unit square. The mesh reaches a range beyond it, since its boundary reflects.
rng = np.random.default_rng(0)
grid = np.indices((60, 60)).reshape(2, -1).T / 59
mesh = distbp.Mesh(1.4 * grid - 0.2)
sites = rng.random((2000, 2))


def design(locations: np.ndarray) -> sp.csr_array:
    """Return the rows that give the field, plus an intercept and a slope, at some locations."""
    elevation = np.sin(9 * locations[:, 0]) * np.cos(7 * locations[:, 1])
    covariates = np.column_stack([np.ones(len(locations)), elevation])
    return sp.hstack([mesh.projector(locations), covariates], format="csr")


def padded(matrix: sp.csr_array) -> sp.csr_array:
    """Add the fixed effects' rows and columns, which are zero."""
    return sp.block_diag([matrix, sp.csr_array((2, 2))], format="csr")


true = np.array([0.2, 1.5, 0.3])  # the range, the variance, and the noise's standard deviation
truth = np.append(distbp.Solver(mesh.precision(*true[:2])).sample(1, seed=1)[0], [10, 2])
H = design(sites)
y = H @ truth + true[2] * rng.standard_normal(len(sites))
HH, Hy = H.T @ H, H.T @ y


def cost(logs: np.ndarray) -> tuple[float, np.ndarray]:
    """Return -log p(y), and its gradient by the logarithms of the parameters."""
    correlation_range, variance, noise = np.exp(logs)
    Q, dQ = (
        mesh.precision(correlation_range, variance),
        mesh.precision_derivative(correlation_range, variance),
    )
    prior.update(Q)
    after.update(padded(Q) + HH / noise**2)
    x = after.solve(Hy / noise**2).x
    u, misfit = x[:-2], np.sum((y - H @ x) ** 2) / noise**2
    energy, seen = u @ Q @ u, after.trace(HH) / noise**2
    constants = len(y) * np.log(noise**2) + (len(y) - 2) * np.log(2 * np.pi)
    value = after.log_det() - prior.log_det() + energy + misfit + constants
    gradient = [
        after.trace(padded(dQ)) - prior.trace(dQ) + u @ dQ @ u,
        len(u) - (len(x) - seen) - energy,
        2 * (len(y) - seen - misfit),
    ]
    return value / 2, np.array(gradient) / 2


# Each solver orders its matrix once, and factors it once for each update.
start = mesh.precision(0.5)
with (
    distbp.Solver(start, method="exact") as prior,
    distbp.Solver(padded(start) + HH, method="exact") as after,
):
    fit = minimize(cost, np.log([0.5, 1, 1]), jac=True, method="L-BFGS-B", bounds=[(-5, 3)] * 3)

correlation_range, variance, noise = np.exp(fit.x)
p = distbp.posterior(padded(mesh.precision(correlation_range, variance)), H, y, noise_std=noise)
pixels = design(np.indices((100, 100)).reshape(2, -1).T / 99)
mean, std = p.predict(pixels)
effects, errors = p.predict([len(truth) - 2, len(truth) - 1])

covered = np.mean(np.abs(mean - pixels @ truth) <= 1.96 * std)
print(f"range, variance, noise: {np.exp(fit.x).round(2)}, truly {true}, in {fit.nfev} evaluations")
print(f"fixed effects: {effects.round(2)} +- {errors.round(2)}, truly {truth[-2:]}")
print(
    f"log-likelihood {p.log_likelihood:.2f}; the 95% intervals hold the truth at {covered:.0%} of the pixels"
)
assert np.isclose(p.log_likelihood, -fit.fun)
assert np.allclose(np.exp(fit.x), true, rtol=0.35)
assert 0.92 < covered < 0.98

if len(sys.argv) > 1:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 4), layout="constrained")
    maps = {"truth": pixels @ truth, "prediction": mean, "standard error": std}
    for axes, (title, values) in zip(figure.subplots(1, 3), maps.items(), strict=True):
        distbp.plots.field(values, (100, 100), title, ax=axes)
    figure.savefig(sys.argv[1])
