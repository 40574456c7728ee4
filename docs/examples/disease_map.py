"""Smooth Poisson counts on regions with the BYM model, by Newton steps.

A region's log risk is a flat intercept, plus an intrinsic field that sums to zero on each island, plus an
independent effect. Each step is a Gaussian posterior given working observations, and the last one is the
Laplace approximation.
"""

import networkx as nx
import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

import distbp

regions = nx.disjoint_union_all([nx.grid_2d_graph(20, 20), nx.path_graph(6), nx.empty_graph(1)])
L, n = distbp.laplacian(regions), len(regions)
count, island = connected_components(L)

Q = sp.block_diag([4 * L, 50 * sp.eye_array(n), [[0]]])
C = sp.csr_array((np.ones(n), (island, np.arange(n))), shape=(count, 2 * n + 1))
H = sp.hstack([sp.eye_array(n), sp.eye_array(n), np.ones((n, 1))])

rng = np.random.default_rng(0)
spatial = distbp.variances(4 * L, constraints=C[:, :n], samples=1).samples[0]
truth = 0.3 + spatial + rng.normal(0, 50**-0.5, n)
expected = rng.uniform(2, 20, n)
cases = rng.poisson(expected * np.exp(truth))

log_risk, step = np.log((cases + 0.5) / expected), np.inf
while step > 1e-6:
    rate = expected * np.exp(log_risk)
    p = distbp.posterior(Q, H, log_risk + cases / rate - 1, noise_std=rate**-0.5, constraints=C)
    step, log_risk = np.abs(H @ p.mean - log_risk).max(), H @ p.mean

log_risk, std = p.predict(H)
covered = np.mean(np.abs(log_risk - truth) <= 1.96 * std)
print(f"intercept {p.mean[-1]:.2f}, truly 0.3; {np.sum(log_risk > 1.96 * std)} of {n} risks are raised")
print(f"the 95% intervals hold the truth in {covered:.0%} of the regions")
assert 0.9 < covered < 0.99
