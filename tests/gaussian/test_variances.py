"""`distbp.variances` against dense inverses."""

import json

import numpy as np
import pytest
import scipy.sparse as sp

import distbp
from distbp import gallery


def inverse(A):
    return np.linalg.inv(A.toarray())


def laplacian(side):
    steps = sp.diags_array([-1.0, 1.0], offsets=[0, 1], shape=(side - 1, side))
    return sp.csr_array(sp.kronsum(steps.T @ steps, steps.T @ steps))


@pytest.fixture(scope="module")
def cube():
    A = gallery.poisson3d((14, 14, 14)).matrix()
    # The eigenvectors are products of sines.
    k = np.arange(1, 15)
    modes, values = np.sin(np.outer(k, k) * np.pi / 15) ** 2 * 2 / 15, 2 - 2 * np.cos(k * np.pi / 15)
    spectrum = values[:, None, None] + values[:, None] + values
    return A, np.einsum("ia,jb,kc,abc->ijk", modes, modes, modes, 1 / spectrum, optimize=True).ravel()


@pytest.mark.parametrize("family", ["membrane", "thinplate", "jump2d", "matern", "mesh"])
def test_the_default_is_exact(family):
    problem = gallery.linear_problem(family, "21x17", 0)
    A, v = problem.matrix(), distbp.variances(problem, covariances=True)
    assert (v.exact, v.converged, v.method, v.stderr.any()) == (True, True, "exact", False)
    np.testing.assert_allclose(v.values, inverse(A).diagonal(), rtol=1e-7)
    np.testing.assert_allclose(v.covariances.data, inverse(A)[A.nonzero()], rtol=1e-6, atol=1e-14)
    assert v.log_det == pytest.approx(np.linalg.slogdet(A.toarray())[1])
    assert json.loads(json.dumps(v.to_dict()))["exact"] is True


def test_fields_on_real_graphs(data):
    for name in ("germany", "munich", "scotland", "sardinia", "Erdos971"):
        A = distbp.gaussian_field(distbp.read_matrix(data / "matrices" / "graphs" / f"{name}.mtx"), 0.01)
        np.testing.assert_allclose(distbp.variances(A, blocks=3).values, inverse(A).diagonal(), rtol=1e-9)


def test_actors_estimate_what_one_process_does(cube, cluster):
    here, there = (
        distbp.variances(cube[0], method="estimate", accuracy=0.1, blocks=2, **where)
        for where in ({"workers": 0}, {"cluster": cluster})
    )
    assert there.workers == 2
    np.testing.assert_array_equal(there.values, here.values)


def test_ray_is_used_unasked_only_where_it_pays(cube, cluster, monkeypatch):
    assert distbp.variances(cube[0]).workers == 0
    monkeypatch.setattr("distbp.runtime.options.usable_cores", lambda: 2)
    monkeypatch.setattr("distbp.gaussian.deployment.FLOPS_PER_SECOND", 1.0)
    A = gallery.membrane((60, 60)).matrix()
    v = distbp.variances(A)
    assert v.workers == 2
    np.testing.assert_allclose(v.values, distbp.variances(A, workers=0).values)


def test_actors_give_the_same_bits_as_one_process(cluster):
    A = gallery.thinplate((40, 30)).matrix()
    here, there = (
        distbp.variances(A, blocks=5, samples=2, covariances=True, **where)
        for where in ({"workers": 0}, {"cluster": cluster})
    )
    assert (there.workers, there.blocks, there.log_det) == (2, 5, here.log_det)
    np.testing.assert_array_equal(there.values, here.values)
    np.testing.assert_array_equal(there.samples, here.samples)
    np.testing.assert_array_equal(there.covariances.data, here.covariances.data)


@pytest.mark.parametrize("method", ["exact", "estimate"])
def test_samples_have_the_fields_covariance_and_follow_the_seed(method):
    A = 1e30 * (laplacian(3) @ laplacian(3) + sp.eye_array(9))
    options = {"method": method} | ({"accuracy": 1} if method == "estimate" else {})
    samples = distbp.variances(A, samples=800, **options).samples
    whitened = samples @ np.linalg.cholesky(A.toarray())
    assert np.abs(whitened.T @ whitened / 800 - np.eye(9)).max() < 0.18
    np.testing.assert_allclose(distbp.variances(A, samples=2, **options).samples, samples[:2], rtol=1e-9)
    assert not np.allclose(distbp.variances(A, samples=2, seed=1, **options).samples, samples[:2], atol=0)


@pytest.mark.parametrize("blocks", [1, 3])
def test_an_estimate_has_the_accuracy_and_the_error_bars_that_it_claims(cube, blocks):
    A, truth = cube
    v = distbp.variances(A, method="estimate", accuracy=0.03, blocks=blocks)
    errors = v.values / truth - 1
    assert (v.exact, v.converged, v.log_det, v.blocks) == (False, True, None, blocks)
    assert 0.025 < np.sqrt(np.mean(errors**2)) < 0.033
    assert abs(errors.mean()) < 0.004
    assert 0.92 < np.mean(np.abs(v.values - truth) <= 1.96 * v.stderr) < 0.98
    assert [entry.iteration for entry in v.history] == list(range(1, v.iterations + 1))


def test_an_estimate_needs_no_diagonal_dominance_and_no_common_unit():
    A = gallery.matern((45, 45), correlation_range=3).matrix()
    units = 10 ** np.random.default_rng(0).uniform(-40, 40, A.shape[0])
    v = distbp.variances(sp.diags_array(units) @ A @ sp.diags_array(units), method="estimate", accuracy=0.05)
    truth = distbp.variances(A).values / units**2
    assert abs(np.mean(v.values / truth) - 1) < 0.01
    assert 0.92 < np.mean(np.abs(v.values - truth) <= 1.96 * v.stderr) < 0.98


def test_auto_estimates_what_does_not_fit(cube):
    A, truth = cube
    v = distbp.variances(A, memory_limit=2.5e6, accuracy=0.05)
    assert v.method == "estimate"
    assert np.median(np.abs(v.values / truth - 1)) < 0.04
    for options in ({"method": "exact"}, {"covariances": True}, {"memory_limit": 1e5}):
        with pytest.raises(distbp.InputError, match=r"needs .* of memory"):
            distbp.variances(A, **{"memory_limit": 2.5e6, **options})


def test_auto_estimates_what_would_take_long_unless_estimating_takes_longer(cube, monkeypatch):
    from distbp.gaussian.variances import choice

    monkeypatch.setattr(choice, "_AFFORDABLE_FLOPS", 0)
    monkeypatch.setattr(choice, "_DOMINANT_PER_ENTRY", 100)
    assert distbp.variances(cube[0], accuracy=0.1).method == "estimate"
    assert distbp.variances(cube[0] @ cube[0], accuracy=0.1).method == "exact"


def test_an_estimate_that_is_cut_short_says_so(cube):
    with pytest.warns(RuntimeWarning, match="stopped early"):
        v = distbp.variances(cube[0], method="estimate", maxiter=10)
    assert (v.converged, v.iterations) == (False, 10)
    v = distbp.variances(cube[0], method="estimate", callback=lambda progress: progress.iteration == 5)
    assert (v.converged, v.iterations) == (False, 5)


@pytest.mark.parametrize("method", ["auto", "estimate", "min-sum"])
def test_no_time_is_an_error(cube, method):
    with pytest.raises(distbp.NotConvergedError, match="time"):
        distbp.variances(cube[0], method=method, time_limit=0)


def test_beliefs_are_right_on_a_chain_and_labelled_on_a_grid():
    chain = sp.diags_array([-1.0, 2.1, -1.0], offsets=[-1, 0, 1], shape=(30, 30))
    v = distbp.variances(chain, method="min-sum", rtol=1e-12)
    np.testing.assert_allclose(v.values, inverse(chain).diagonal(), rtol=1e-9)
    A = gallery.poisson2d((30, 30)).matrix()
    v = distbp.variances(A, method="min-sum", blocks=2)
    assert (v.exact, v.stderr) == (False, None)
    assert "not the true variances" in v.note
    assert 0.4 < np.median(v.values / inverse(A).diagonal()) < 0.8


SIGNS = sp.diags_array(np.where(np.arange(400) % 3, 1.0, -1.0))
IMPROPER = {
    "Laplacian": (laplacian(20), "singular"),
    "empty row": (np.diag([1.0, 0.0]), "singular"),
    "signed Laplacian": (SIGNS @ laplacian(20) @ SIGNS, "singular"),
    "signed square": (0.1 * SIGNS @ laplacian(20) @ laplacian(20) @ SIGNS, "singular"),
    "rank one": (np.outer([1.0, 2, 3], [1.0, 2, 3]), "singular"),
    "shifted Laplacian": (laplacian(20) - 0.01 * sp.eye_array(400), "indefinite"),
    "negative": (-np.eye(3), "negative definite"),
}


@pytest.mark.parametrize("method", ["auto", "estimate", "min-sum"])
@pytest.mark.parametrize("name", IMPROPER)
def test_a_matrix_without_variances_is_named(name, method):
    A, cause = IMPROPER[name]
    with pytest.raises(distbp.InputError, match=cause):
        distbp.variances(A, method=method)


def test_a_nearly_singular_matrix_gets_a_warning():
    with pytest.warns(RuntimeWarning, match="near singular"):
        v = distbp.variances(laplacian(10) + 2.0**-40 * sp.eye_array(100))
    np.testing.assert_allclose(v.values, 2.0**40 / 100, rtol=1e-2)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "bp"},
        {"acuracy": 0.1},
        {"c": 2},
        {"rtol": 1e-3},
        {"schedule": "async"},
        {"checkpoint": "state"},
        {"samples": -1},
        {"samples": 10**15},
        {"covariances": "no"},
        {"grid": (3, 3)},
        {"accuracy": 0},
        {"method": "exact", "accuracy": 0.1},
        {"method": "estimate", "covariances": True},
        {"method": "min-sum", "samples": 1},
    ],
)
def test_wrong_options_are_refused(options):
    with pytest.raises(distbp.InputError):
        distbp.variances(np.eye(2), **options)


@pytest.mark.parametrize("blocks", [2, 3, 5])
def test_hubs_on_and_off_the_boundary(blocks):
    size = 900
    weights = sp.lil_array(sp.eye_array(size, k=1))
    weights[0, 2::2] = weights[400, 401::3] = weights[20, 30:170] = 0.5
    A = distbp.gaussian_field(weights + weights.T, 0.1)
    found = distbp.variances(A, blocks=blocks, partitioner="contiguous", covariances=True)
    inverse = np.linalg.inv(A.toarray())
    assert np.allclose(found.values, inverse.diagonal(), rtol=1e-9)
    assert np.allclose(found.covariances.toarray(), inverse * (A.toarray() != 0), rtol=1e-9)


@pytest.mark.parametrize("blocks", [2, 5])
@pytest.mark.parametrize("field", [sp.eye_array(4900), gallery.poisson2d(70).matrix()])
def test_an_intercept_does_not_widen_the_separators(field, blocks):
    # Every node is observed together with one intercept. Its variance is a Schur complement's inverse.
    ones, inner = np.ones((4900, 1)), sp.csc_array(field + sp.eye_array(4900))
    A = sp.block_array([[[[4901.0]], ones.T], [ones, inner]])
    found = distbp.variances(A, method="exact", blocks=blocks, memory_limit=2e7)
    assert found.values[0] == pytest.approx(1 / (4901 - sp.linalg.spsolve(inner, ones).sum()), rel=1e-9)
