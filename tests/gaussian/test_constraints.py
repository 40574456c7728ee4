"""Constraints, predictions and likelihoods against dense algebra in a basis of the free directions."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.linalg import block_diag, null_space
from scipy.stats import multivariate_normal

import distbp
from distbp import gallery


def walk(size, order):
    steps = np.diff(np.eye(size), order, 0)
    return steps.T @ steps


def lattice(rows, columns):
    return np.kron(walk(rows, 1), np.eye(columns)) + np.kron(np.eye(rows), walk(columns, 1))


def conditioned(Q, C, e, force=0.0):
    """Return the mean, the covariance and the log-determinant of exp(force'x - x'Qx / 2) on C x = e."""
    free, start = null_space(C), np.linalg.pinv(C) @ e
    inner = free.T @ Q @ free
    covariance = free @ np.linalg.solve(inner, free.T)
    return start + covariance @ (force - Q @ start), covariance, np.linalg.slogdet(inner)[1]


def likelihood(Q, C, e, centre, H, y, noise):
    """Return log p(y) by generalised least squares for the flat directions."""
    free = null_space(C)
    curvatures, directions = np.linalg.eigh(free.T @ Q @ free)
    flat, directions = curvatures < 1e-11 * curvatures.max(), free @ directions
    covariance = directions[:, ~flat] / curvatures[~flat] @ directions[:, ~flat].T
    start = np.linalg.pinv(C) @ e
    misfit = y - H @ (start + covariance @ Q @ (centre - start))
    S, X = H @ covariance @ H.T + np.diag(noise**2), H @ directions[:, flat]
    information = X.T @ np.linalg.solve(S, X)
    misfit -= X @ np.linalg.solve(information, X.T @ np.linalg.solve(S, misfit))
    return multivariate_normal.logpdf(misfit, cov=S) - np.linalg.slogdet(information / (2 * np.pi))[1] / 2


ISLANDS = block_diag(lattice(5, 6), lattice(2, 3), [[0]], walk(3, 1))
PER_ISLAND = block_diag(*(np.ones((1, size)) for size in (30, 6, 1, 3)))
TREND = np.vander(np.arange(1990.0, 2030), 2).T
MATERN = gallery.matern((8, 5), correlation_range=4).matrix().toarray()
ONES = np.ones((1, 40))
FIELDS = {
    "proper": (MATERN, np.random.default_rng(0).normal(size=(3, 40))),
    "icar": (lattice(8, 5), ONES),
    "islands": (0.7 * ISLANDS, PER_ISLAND),
    "first order": (walk(40, 1), np.eye(40)[[7]]),
    "second order": (0.3 * walk(40, 2), TREND),
    "third order": (1e5 / 3 * walk(40, 3), np.vander(np.linspace(0, 1, 40), 3).T),
    "seasonal": (np.abs(walk(40, 1)), (-1.0) ** np.arange(40)[None] + 0.5),
    "redundant": (ISLANDS, np.vstack([ONES, PER_ISLAND, 2 * PER_ISLAND[2]])),
    "fixed and summed": (walk(40, 2), np.vstack([ONES, 3 * np.eye(40)[4]])),
    "nearly singular": (lattice(8, 5) + 1e-13 * np.eye(40), ONES),
}


@pytest.mark.parametrize("blocks", [1, 3])
@pytest.mark.parametrize("name", FIELDS)
def test_constrained_variances(name, blocks):
    Q, C = FIELDS[name]
    e = C @ np.cos(np.arange(40))
    mean, covariance, log_det = conditioned(Q, C, e)
    v = distbp.variances(Q, constraints=(C, e), covariances=True, samples=2000, blocks=blocks)
    close = {"rtol": 1e-7, "atol": 1e-9 * covariance.max()}
    np.testing.assert_allclose(v.values, covariance.diagonal(), **close)
    np.testing.assert_allclose(v.covariances.toarray(), covariance * (Q != 0), **close)
    np.testing.assert_allclose(v.log_det, log_det, atol=1e-7)
    np.testing.assert_allclose(v.samples @ C.T - e, 0, atol=1e-9 * np.abs(C).sum())
    np.testing.assert_allclose(v.samples.mean(axis=0), mean, atol=0.1 * covariance.max() ** 0.5)
    np.testing.assert_allclose(np.cov(v.samples.T), covariance, atol=0.15 * covariance.max())


def regional_models():
    rng = np.random.default_rng(1)
    eye, covariates = np.eye(40), np.c_[np.ones(40), 100 * rng.normal(size=40)]
    flat, none = np.zeros((2, 2)), np.empty((0, 40))
    yield (
        "bym",
        (
            block_diag(ISLANDS, 4 * eye, flat),
            np.c_[PER_ISLAND, np.zeros((4, 42))],
            np.c_[eye, eye, covariates],
        ),
    )
    yield "walk with a free slope", (block_diag(0.3 * walk(40, 2), [[0]]), np.c_[ONES, 0], np.c_[eye, ONES.T])
    yield "unconstrained walk", (0.3 * walk(40, 2), none, eye[::2])
    yield "unconstrained islands", (ISLANDS, none, eye)
    yield "proper", (MATERN, none, (eye + np.roll(eye, 1, 1))[::3])
    yield "redundant", (*FIELDS["redundant"], eye[:29:2] + eye[1:30:2])


MODELS = dict(regional_models())


@pytest.mark.parametrize("options", [{}, {"variances": True, "blocks": 2}, {"method": "multilevel"}], ids=str)
@pytest.mark.parametrize("exact", [0, 3])
@pytest.mark.parametrize("name", MODELS)
def test_the_posterior_with_its_predictions_and_likelihood(name, exact, options):
    Q, C, H = MODELS[name]
    rng = np.random.default_rng(2)
    centre, y, e = rng.normal(size=len(Q)), rng.normal(size=len(H)), C @ rng.normal(size=len(Q))
    noise = np.append(np.zeros(exact), rng.uniform(0.2, 1, len(H) - exact))
    weighted = H[exact:].T / noise[exact:] ** 2
    mean, covariance, _ = conditioned(
        Q + weighted @ H[exact:], np.r_[C, H[:exact]], np.r_[e, y[:exact]], Q @ centre + weighted @ y[exact:]
    )
    p = distbp.posterior(Q, H, y, noise_std=noise, mean=centre, constraints=(C, e), **options)
    np.testing.assert_allclose(p.mean, mean, atol=1e-6)
    if "variances" in options:
        np.testing.assert_allclose(p.std**2, covariance.diagonal(), atol=1e-9)
    np.testing.assert_allclose(p.log_likelihood, likelihood(Q, C, e, centre, H, y, noise), atol=1e-6)
    rows = np.r_[H, C, sp.random_array((90, len(Q)), density=0.05, rng=rng).toarray(), np.ones((1, len(Q)))]
    for new in (rows, rows[-3:]):
        predicted, std = p.predict(new)
        np.testing.assert_allclose(predicted, new @ p.mean)
        np.testing.assert_allclose(std**2, np.diag(new @ covariance @ new.T), rtol=1e-7, atol=1e-9)


def test_a_variance_that_is_all_but_removed_keeps_its_digits():
    eye = np.eye(40)
    H = np.array([eye[0] + eye[1], eye[0] - eye[1]])
    p = distbp.posterior(MATERN, H, [1, 2], noise_std=1e-9, variances=True)
    np.testing.assert_allclose(p.std[:2], 1e-9 / 2**0.5, rtol=1e-6)
    np.testing.assert_allclose(p.predict(np.tile(H, (40, 1)))[1], 1e-9, rtol=1e-6)


def test_a_long_walk_of_second_order():
    size = 1000
    steps = sp.diags_array([1.0, -2, 1], offsets=[0, 1, 2], shape=(size - 2, size))
    C = np.vander(np.arange(size), 2).T
    # The walk is a double sum of white noise, less its fitted line.
    root, line = np.tri(size, size - 2, -2).cumsum(axis=0), np.linalg.qr(C.T).Q
    truth = ((root - line @ (line.T @ root)) ** 2).sum(axis=1)
    np.testing.assert_allclose(
        distbp.variances(0.1 * steps.T @ steps, constraints=C).values, 10 * truth, 1e-5
    )


def test_many_nodes_are_known_exactly_and_a_dense_row_fills_nothing():
    size = 40_001
    steps = sp.diags_array([-1.0, 1.0], offsets=[0, 1], shape=(size - 1, size))
    nodes, odd = np.arange(0, size, 2), np.arange(size) % 2
    options = {"noise_std": 0, "variances": True, "memory_limit": 2e8}
    p = distbp.posterior(steps.T @ steps, nodes, 0.0 * nodes + 5, constraints=(odd, 0), **options)
    np.testing.assert_allclose(p.mean, 5 - 5 * odd, atol=1e-9)
    np.testing.assert_allclose(p.std**2, odd * (1 - 1 / odd.sum()) / 2)


@pytest.mark.parametrize("blocks", [1, 2])
@pytest.mark.parametrize("name", ["icar", "islands"])
def test_constrained_estimates(name, blocks):
    Q, C = FIELDS[name]
    v = distbp.variances(1e20 * Q, constraints=C, method="estimate", accuracy=0.1, blocks=blocks)
    truth = conditioned(Q, C, 0 * C[:, 0])[1].diagonal() / 1e20
    assert v.converged
    assert v.iterations < 300
    assert (np.abs(v.values - truth) <= 4 * v.stderr + 1e-29).all()


def test_a_posterior_answers_after_pickling_and_after_its_inputs_change():
    y, centre = np.array([1.0, 2.0]), np.zeros(40)
    p = distbp.posterior(
        MATERN, [3, 9], y, noise_std=0.5, mean=centre, method="multilevel", callback=lambda _: 0
    )
    truth = multivariate_normal.logpdf(y, cov=np.linalg.inv(MATERN)[np.ix_([3, 9], [3, 9])] + np.eye(2) / 4)
    y[:], centre[:] = 0, 7
    np.testing.assert_allclose(pickle.loads(pickle.dumps(p)).log_likelihood, truth)


def test_repeated_exact_observations_have_no_density():
    p = distbp.posterior(MATERN, [3, 3], [1, 1], noise_std=0)
    assert p.mean[3] == 1
    with pytest.raises(distbp.InputError, match="no joint density"):
        p.log_likelihood  # noqa: B018


@pytest.mark.parametrize(
    ("Q", "constraints", "cause"),
    [
        (ISLANDS, ONES, "improper"),
        (ISLANDS, PER_ISLAND[:3], "connected to node 3[789].*improper"),
        (0.3 * walk(40, 2), ONES, "improper"),
        (lattice(8, 5), np.eye(40)[0] - np.eye(40)[9], "improper"),
        (lattice(8, 5) - 0.01 * np.eye(40), ONES, "indefinite"),
        (MATERN, (np.r_[ONES, 2 * ONES], [1, 3]), "contradict"),
        (MATERN, (np.eye(40)[[2, 2]], [1, 3]), "contradict"),
        (MATERN, np.ones((40, 1)), "each of the 40 nodes"),
        (MATERN, (ONES, [1, 2]), "each of the 1 constraints"),
        (MATERN, np.nan * ONES, "not finite"),
    ],
)
def test_constraints_that_do_not_suffice_are_named(Q, constraints, cause):
    with pytest.raises(distbp.InputError, match=cause):
        distbp.variances(Q, constraints=constraints)
    with pytest.raises(distbp.InputError, match=cause):
        distbp.posterior(Q, [], [], noise_std=1, constraints=constraints)


@pytest.mark.parametrize("constrained", [False, True])
def test_dense_and_precise_observations_make_a_walk_proper_and_count_in_the_likelihood(constrained):
    rng, Q = np.random.default_rng(3), 0.3 * walk(120, 2)
    H = np.vstack([rng.uniform(0, 1, (3, 120)), np.eye(120)[5] - np.eye(120)[60]])
    y, noise = rng.normal(size=4), np.array([0.5, 1e-9, 2, 1e-9])
    C, e = np.ones((int(constrained), 120)), np.ones(int(constrained))
    p = distbp.posterior(Q, H, y, noise_std=noise, constraints=(C, e), memory_limit=1.5e6)
    np.testing.assert_allclose(p.log_likelihood, likelihood(Q, C, e, np.zeros(120), H, y, noise), atol=1e-6)
    np.testing.assert_allclose(p.predict(H)[1], noise, rtol=0.1)


@pytest.mark.parametrize("size", range(210, 400, 12))
def test_an_improper_posterior_is_named_even_where_the_solve_that_checks_it_stalls(size):
    noise = np.random.default_rng(size).uniform(0.2, 1, size)
    H = np.c_[np.eye(size), np.ones(size)]
    with pytest.raises(distbp.InputError, match="improper"):
        distbp.posterior(
            block_diag(0.3 * walk(size, 2), [[0]]), H, noise, noise_std=noise, method="multilevel"
        )
