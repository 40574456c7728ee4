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
        ({"noise_std": -1}, "positive"),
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


def by_saddle_point(prior, H, values, noise):
    """Return the mean, the covariance and log det of the precision, never adding H'H to the prior."""
    size, noise = prior.shape[0], np.broadcast_to(noise, len(H))
    saddle = np.block([[prior.toarray(), H.T], [H, -np.diag(noise**2)]])
    inverse = np.linalg.inv(saddle)
    log_det = np.linalg.slogdet(saddle)[1] - 2 * np.log(noise).sum()
    return inverse[:size, size:] @ values, inverse[:size, :size], log_det


def chains(*lengths):
    steps = [sp.csr_array(np.diff(np.eye(length), 1, 0)) for length in lengths]
    return sp.csr_array(sp.block_diag([step.T @ step for step in steps]))


@pytest.mark.parametrize("noise", [1e-4, 1e-6, 1e-8, 1e-10, 1e-30])
@pytest.mark.parametrize("prior", [PRIOR, chains(70, 50)], ids=["proper", "intrinsic"])
def test_averages_observed_almost_exactly(prior, noise):
    H, values = np.kron(np.eye(30)[::3], np.full(4, 0.25)), np.random.default_rng(0).normal(size=10)
    mean, covariance, _ = by_saddle_point(prior, H, values, noise)
    for options in ({}, {"method": "multilevel", "blocks": 2}, {"variances": True}):
        p = distbp.posterior(prior, H, values, noise_std=noise, **options)
        assert p.converged
        np.testing.assert_allclose(p.mean, mean, atol=1e-6)
    np.testing.assert_allclose(p.std**2, covariance.diagonal(), rtol=1e-4)


@pytest.mark.parametrize("prior", [PRIOR, chains(70, 49, 1)], ids=["proper", "intrinsic"])
def test_dense_and_precise_observations_condition_every_output(prior):
    rng = np.random.default_rng(0)
    H = np.vstack([rng.uniform(0, 1, (3, 120)), np.eye(120)[5] - np.eye(120)[6]])
    values, noise = rng.normal(size=4), np.array([0.5, 1e-9, 2, 1e-9])
    mean, covariance, log_det = by_saddle_point(prior, H, values, noise)
    options = {"noise_std": noise, "variances": True, "covariances": True}
    p = distbp.posterior(prior, H, values, memory_limit=1.5e6, samples=500, **options)
    np.testing.assert_allclose(p.mean, mean, atol=1e-8)
    np.testing.assert_allclose(p.std**2, covariance.diagonal(), rtol=1e-8)
    np.testing.assert_allclose(p.variances.log_det, log_det, rtol=1e-8)
    entries = p.variances.covariances.tocoo()
    assert prior.nnz <= entries.nnz < 120**2
    np.testing.assert_allclose(entries.data, covariance[entries.coords], atol=1e-8)
    np.testing.assert_allclose(p.samples.std(axis=0), p.std, rtol=0.15)
    np.testing.assert_allclose(
        (p.samples @ H.T).std(axis=0)[[0, 2]], np.diag(H @ covariance @ H.T)[[0, 2]] ** 0.5, 0.15
    )
    np.testing.assert_allclose(p.samples @ H[1], values[1], atol=1e-7)


def test_the_sum_of_many_nodes_is_observed():
    size = 50_000
    p = distbp.posterior(sp.eye_array(size), np.ones((1, size)), [3.0], noise_std=0.1, memory_limit=1e9)
    np.testing.assert_allclose(p.mean, 3 / (size + 0.01))
    with pytest.raises(distbp.InputError, match="dense precision matrix needs"):
        p.precision  # noqa: B018


def test_many_dense_observations_are_refused():
    with pytest.raises(distbp.InputError, match="dense precision matrix needs"):
        distbp.posterior(sp.eye_array(600), np.tri(600), np.zeros(600), noise_std=1, memory_limit=1e6)


def test_redundant_precise_observations_must_agree():
    H = np.kron([[1, 0], [0, 1], [1, 1]], np.eye(60)[0] + np.eye(60)[1])
    p = distbp.posterior(PRIOR, H, [1, 2, 3], noise_std=1e-12)
    np.testing.assert_allclose(p.mean, by_saddle_point(PRIOR, H[:2], [1, 2], 1e-12)[0], atol=1e-8)
    with pytest.raises(distbp.InputError, match="follow from others"):
        distbp.posterior(PRIOR, H, [1, 2, 4], noise_std=[1e-12, 1e-12, 1e-10])


@pytest.mark.parametrize("blocks", [1, 2])
@pytest.mark.parametrize("method", ["auto", "multilevel", "min-sum"])
def test_a_thin_plate_seen_only_along_a_line_has_no_mean(method, blocks):
    first, second = (sp.csr_array(np.diff(np.eye(20), order, 0)) for order in (1, 2))
    eye = sp.eye_array(20)
    B = sp.vstack([sp.kron(second, eye), sp.kron(eye, second), 2**0.5 * sp.kron(first, first)])
    with pytest.raises(distbp.InputError, match="singular"):
        distbp.posterior(B.T @ B, [202, 209, 217], [1.0, 2, 1], noise_std=0.1, method=method, blocks=blocks)


def test_levels_that_are_observed_only_in_their_sum_have_no_mean():
    H = np.eye(10)[[0, 1]] + np.eye(10)[[8, 9]]
    with pytest.raises(distbp.InputError, match="singular"):
        distbp.posterior(chains(5, 5), H, [1.0, 2], noise_std=0.3)


def test_a_stiff_prior_has_no_digits_to_spare_for_precise_averages():
    second = sp.csr_array(np.diff(np.eye(400), 2, 0))
    prior, H = second.T @ second, np.kron(np.eye(4), np.eye(100)[0] + np.eye(100)[99])
    H, values = np.vstack([H, np.eye(400)[7]]), np.array([1.0, 2, 0, 1, 3])
    mean, covariance, _ = by_saddle_point(prior, H, values, 1e-5)
    p = distbp.posterior(prior, H, values, noise_std=1e-5, variances=True)
    np.testing.assert_allclose(p.mean, mean, atol=1e-4)
    np.testing.assert_allclose(p.std**2, covariance.diagonal(), rtol=1e-3)
