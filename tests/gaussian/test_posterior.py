"""`distbp.posterior` against the dense formulas of kriging."""

import numpy as np
import pytest
import scipy.sparse as sp

import distbp
from distbp import gallery

PRIOR = gallery.matern((12, 10), correlation_range=5).matrix()


@pytest.mark.parametrize("variances", [False, True])
@pytest.mark.parametrize("by_node", [False, True])
def test_the_posterior_is_that_of_kriging(by_node, variances):
    rng = np.random.default_rng(0)
    nodes = np.append(rng.integers(0, 120, 14), [7, 7])
    H = np.eye(120)[nodes] if by_node else sp.random_array((16, 120), density=0.05, rng=rng).toarray()
    values, noise, mean = rng.standard_normal(16), rng.uniform(0.05, 0.5, 16), rng.standard_normal(120)
    covariance = np.linalg.inv(PRIOR.toarray())
    gain = covariance @ H.T @ np.linalg.inv(H @ covariance @ H.T + np.diag(noise**2))
    observed = nodes if by_node else sp.coo_array(H)
    p = distbp.posterior(PRIOR, observed, values, noise_std=noise, mean=mean, variances=variances)
    assert p.converged
    np.testing.assert_allclose(p.mean, mean + gain @ (values - H @ mean), atol=1e-8)
    if variances:
        np.testing.assert_allclose(p.std**2, (covariance - gain @ H @ covariance).diagonal(), rtol=1e-8)
    else:
        assert p.std is None


def test_observations_can_arrive_in_turn():
    first = distbp.posterior(PRIOR, [3], [1.0], noise_std=0.1)
    second = distbp.posterior(first.precision, [50], [-2.0], noise_std=0.1, mean=first.mean)
    np.testing.assert_allclose(
        second.mean, distbp.posterior(PRIOR, [3, 50], [1, -2], noise_std=0.1).mean, atol=1e-9
    )


def test_no_observations_leave_the_prior():
    p = distbp.posterior(PRIOR, [], [], noise_std=1, mean=5, variances=True, samples=400)
    np.testing.assert_array_equal(p.mean, 5)
    np.testing.assert_allclose(p.std**2, np.linalg.inv(PRIOR.toarray()).diagonal())
    assert abs(p.samples.mean() - 5) < 0.2


@pytest.mark.parametrize(
    "options", [{}, {"method": "multilevel"}, {"variances": "estimate", "accuracy": 0.3}]
)
def test_precise_observations_pin_an_improper_prior(options):
    steps = sp.diags_array([-1.0, 1.0], offsets=[0, 1], shape=(200, 201))
    p = distbp.posterior(steps.T @ steps, [0, 200], [279.0, 281.0], noise_std=1e-5, **options)
    np.testing.assert_allclose(p.mean, np.linspace(279, 281, 201), rtol=1e-6)


def test_an_unobserved_component_is_named():
    pair = np.array([[1.0, -1], [-1, 1]])
    with pytest.raises(distbp.InputError, match=r"singular.*connected to node 2"):
        distbp.posterior(sp.block_diag([pair, pair]), [0], [1.0], noise_std=1)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"observed": [0, 120]}, r"observed\[1\] = 120"),
        ({"observed": [-1, 0]}, r"observed\[0\] = -1"),
        ({"observed": [0.5, 1]}, "whole node numbers"),
        ({"observed": np.arange(120) < 2}, "flatnonzero"),
        ({"observed": [[0, 1], [2, 3]]}, "ravel_multi_index"),
        ({"observed": np.full((2, 120), np.nan)}, "not finite"),
        ({"values": [1.0]}, "each of the 2 observations"),
        ({"values": [1.0, np.nan]}, r"values\[1\]"),
        ({"noise_std": 0}, "positive"),
        ({"noise_std": [1, -1]}, "observation 1"),
        ({"mean": np.zeros(3)}, "120 nodes"),
        ({"samples": 3}, "variances=True"),
        ({"variances": "yes"}, "must be one of"),
        ({"noise": 1}, "unknown option"),
    ],
)
def test_wrong_input_is_named(change, cause):
    with pytest.raises(distbp.InputError, match=cause):
        distbp.posterior(PRIOR, **{"observed": [0, 1], "values": [1.0, 2.0], "noise_std": 0.1, **change})
