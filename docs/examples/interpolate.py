"""Interpolate scattered, noisy observations on a grid, with error bars.

Give a file name, such as interpolation.png, to get a picture too.
"""

import sys

import numpy as np

import distbp

shape, noise = (100, 150), 0.1
prior = distbp.gallery.matern(shape, correlation_range=25, variance=1).matrix()

# The truth is a draw from the prior, seen at 300 random cells.
rng = np.random.default_rng(0)
truth = distbp.variances(prior, samples=1, seed=1).samples[0]
rows, columns = rng.integers(shape[0], size=300), rng.integers(shape[1], size=300)
nodes = np.ravel_multi_index((rows, columns), shape)
values = truth[nodes] + noise * rng.standard_normal(len(nodes))

field = distbp.posterior(prior, nodes, values, noise_std=noise, variances=True)

errors = field.mean - truth
covered = np.mean(np.abs(errors) <= 1.96 * field.std)
actual, predicted = np.sqrt(np.mean(errors**2)), np.sqrt(np.mean(field.std**2))
print(f"root mean square error {actual:.2f}, predicted {predicted:.2f}")
print(f"the 95% intervals hold the truth at {covered:.0%} of the cells")
assert 0.9 < covered < 0.99

if len(sys.argv) > 1:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 7), layout="constrained")
    axes = figure.subplots(2, 2).ravel()
    distbp.plots.field(truth, shape, "truth", ax=axes[0])
    distbp.plots.field(field.mean, shape, "posterior mean", ax=axes[1])
    axes[1].images[0].set_clim(axes[0].images[0].get_clim())
    distbp.plots.field(field.std, shape, "standard deviation", ax=axes[2])
    middle = shape[0] // 2
    mean, std, true = (v.reshape(shape)[middle] for v in (field.mean, field.std, truth))
    axes[3].fill_between(
        range(shape[1]), mean - 1.96 * std, mean + 1.96 * std, alpha=0.3, label="95% interval"
    )
    axes[3].plot(mean, label="mean")
    axes[3].plot(true, "k", linewidth=1, label="truth")
    axes[3].set(title=f"row {middle}", xlabel="column")
    axes[3].legend()
    figure.savefig(sys.argv[1])
