import numpy as np
import pytest
import scipy.sparse as sp
from experiment_quadratic import HARD, ONES, four_nodes, sweeps_needed

import distbp
from distbp import Delays, InputError, NotConvergedError, gallery
from distbp.gaussian.matrix.checks import check_matrix
from distbp.gaussian.methods.relaxation.messages import Messages


def min_sum(A, b, **options):
    return distbp.solve(A, b, **{"method": "min-sum", **options})


def after(sweeps, A, b, **options):
    with pytest.raises(NotConvergedError, match="maxiter") as caught:
        min_sum(A, b, maxiter=sweeps, **options)
    assert caught.value.result.iterations == sweeps
    return caught.value.result


def dense_parallel_sweeps(A, h, c, damping, sweeps):
    """The textbook updates on dense arrays: a[i, j] and b[i, j] go from i to j."""
    off, a, b = A - np.diag(np.diag(A)), np.zeros_like(A), np.zeros_like(A)
    for _ in range(sweeps):
        P, B = np.diag(A) + (c * a).sum(axis=0), h - (c * b).sum(axis=0)
        cavity = P[:, None] - a.T
        new = -((off / c) ** 2) / cavity, off / c * (B[:, None] + b.T) / cavity
        a, b = (damping * old + (1 - damping) * value for old, value in zip((a, b), new, strict=True))
    return B / P


@pytest.mark.parametrize(
    ("A", "c", "parallel", "sequential"),
    [
        (four_nodes(0.3), 1, 19, 12),
        (four_nodes(0.3), 2, 15, 11),
        (four_nodes(0.3), 3, 21, 11),
        (four_nodes(0.398), 1, 261, None),
        (four_nodes(0.398), 2, 23, 18),
        (four_nodes(0.398), 3, 43, 17),
        (four_nodes(0.4), 1, None, None),
        (four_nodes(0.4), 2, 24, 18),
        (four_nodes(0.4), 3, 44, 18),
        (four_nodes(0.49), 1, None, None),
        (four_nodes(0.49), 2, None, None),
        (four_nodes(0.49), 3, 455, 225),
        (HARD, 1, None, None),
        (HARD, 2, None, None),
        (HARD, 3, None, None),
        (HARD, 5, None, 28),
        (HARD, -5, None, 164),
    ],
)
def test_reference_sweep_counts(A, c, parallel, sequential):
    for sweep, expected in (("parallel", parallel), ("sequential", sequential)):
        assert sweeps_needed(A, c, sweep) == (expected and pytest.approx(expected, abs=2))


@pytest.mark.parametrize(("c", "expected"), [(5, 157), (-5, 668)])
def test_damping_rescues_parallel_sweeps(c, expected):
    assert sweeps_needed(HARD, c, "parallel", 0.5) == pytest.approx(expected, abs=2)


@pytest.mark.parametrize(
    ("c", "works", "fails"), [(1, 0.3986, 0.39866), (2, 0.4893, 0.4895), (3, 0.499, None)]
)
@pytest.mark.parametrize("sign", [1, -1])
def test_reference_ranges_of_convergence(c, works, fails, sign):
    A = four_nodes(sign * works)
    np.testing.assert_allclose(min_sum(A, ONES, c=c, sweep="parallel").x, np.linalg.solve(A, ONES), rtol=1e-5)
    if fails:
        with pytest.raises(NotConvergedError):
            min_sum(four_nodes(sign * fails), ONES, c=c, sweep="parallel")


def test_just_past_the_range_the_variances_still_converge():
    messages = Messages(check_matrix(four_nodes(0.39866)).local, "parallel")
    for _ in range(5000):
        messages.sweep_precisions()
    assert messages.settled
    assert not messages.broken


@pytest.mark.parametrize("blocks", [1, 2, 9])
@pytest.mark.parametrize("c", [1, 2.5, -3, "per edge"])
def test_parallel_sweeps_on_any_blocks_follow_the_equations(blocks, c):
    A, b = gallery.poisson2d((6, 5))
    weights = c
    if c == "per edge":
        weights = np.random.default_rng(0).uniform(1, 3, (30, 30))
        weights += weights.T
        c = sp.triu(weights * (A.toarray() != 0))
    result = after(7, A, b, c=c, damping=0.25, sweep="parallel", blocks=blocks, partitioner="random")
    np.testing.assert_allclose(result.x, dense_parallel_sweeps(A.toarray(), b, weights, 0.25, 7), atol=1e-13)


@pytest.mark.parametrize("method", ["jacobi", "gauss-seidel"])
def test_the_baselines_are_the_textbook_iterations(method):
    A, b = gallery.poisson2d((6, 5))
    dense, x = A.toarray(), np.zeros(30)
    splitting = np.diag(np.diag(dense)) / 0.8 + (method == "gauss-seidel") * np.tril(dense, -1)
    for _ in range(5):
        x += np.linalg.solve(splitting, b - dense @ x)
    result = after(5, A, b, method=method, damping=0.2, blocks=4 if method == "jacobi" else 1)
    np.testing.assert_allclose(result.x, x, atol=1e-13)


def test_plain_min_sum_is_exact_on_a_tree():
    parents = np.random.default_rng(0).integers(np.arange(1, 40))
    lower = sp.coo_array((np.ones(39), (np.arange(1, 40), parents)), shape=(40, 40))
    A = lower + lower.T + sp.diags_array((lower + lower.T).sum(axis=0) + 0.01)
    result = min_sum(A, np.ones(40), rtol=1e-12)
    assert result.c == 1
    assert result.iterations <= 12


@pytest.mark.parametrize("schedule", ["sync", "async"])
@pytest.mark.parametrize(
    "options",
    [{}, {"sweep": "parallel"}, {"sweep": "residual"}, {"method": "jacobi"}, {"method": "gauss-seidel"}],
    ids=str,
)
def test_every_sweep_converges_under_delays(schedule, options):
    A, b = gallery.poisson2d((9, 8))
    delays = Delays(stall_probability=0.2, stall_sweeps=5, link_sweeps=2)
    result = min_sum(A, b, blocks=5, schedule=schedule, delays=delays, **options)
    assert result.residual == pytest.approx(np.linalg.norm(b - A @ result.x) / np.linalg.norm(b), rel=1e-4)
    assert result.residual <= 1e-8
    assert result.history[-1].residual == pytest.approx(result.residual, rel=1e-4)


def test_priorities_pay_where_the_work_is_local():
    A, _ = gallery.poisson2d((40, 40))
    b = np.eye(1, 1600, 820)[0]
    A = A + sp.eye_array(1600)
    assert min_sum(A, b, sweep="residual").iterations < min_sum(A, b).iterations / 2


def test_quiet_blocks_sleep():
    hard, b = gallery.poisson2d((15, 15))
    A = sp.block_diag([hard, hard + 20 * sp.eye_array(225)])
    result = min_sum(A, np.tile(b, 2), blocks=2, partitioner="contiguous", schedule="async")
    busy, idle = (stats.sweeps for stats in result.block_stats)
    assert idle < busy / 3


@pytest.mark.parametrize("schedule", ["sync", "async"])
@pytest.mark.parametrize(
    ("blocks", "sweep"), [(1, "sequential"), (1, "parallel"), (1, "residual"), (12, "sequential")]
)
def test_chosen_settings_converge_where_plain_min_sum_fails(blocks, sweep, schedule):
    rng = np.random.default_rng(1)
    factor = rng.normal(size=(12, 6)) + 1
    A, b = factor @ factor.T + 2 * np.eye(12), rng.normal(size=12)
    with pytest.raises(NotConvergedError, match="diverged"):
        min_sum(A, b, c=1)
    result = min_sum(A, b, blocks=blocks, sweep=sweep, schedule=schedule, rtol=1e-6)
    np.testing.assert_allclose(result.x, np.linalg.solve(A, b), atol=1e-4)
    assert result.c > 1
    assert (result.damping > 0) == (blocks > 1 or sweep == "parallel")


@pytest.mark.parametrize(("p", "plain"), [(0.3, True), (0.39, True), (0.391, False), (0.49, False)])
def test_c_is_one_exactly_where_that_is_safe(p, plain):
    assert (min_sum(four_nodes(p), ONES).c == 1) == plain


@pytest.mark.parametrize(
    "options",
    [{"c": 1}, {"c": 0.2}, {"c": 5, "sweep": "parallel"}, {"damping": 0, "blocks": 4}, {"method": "jacobi"}],
)
def test_settings_that_diverge_are_reported_early_with_ones_that_work(options):
    with pytest.raises(NotConvergedError, match="diverged") as caught:
        min_sum(HARD, ONES, **options)
    assert caught.value.result.iterations < 100
    assert np.isfinite(caught.value.result.x).all()
    words = str(caught.value).split("Try ")[1].split(",")[0].split(" with ")
    remedy = {name: float(value) for name, value in (word.split("=") for word in words)}
    np.testing.assert_allclose(
        min_sum(HARD, ONES, **options | remedy).x, np.linalg.solve(HARD, ONES), rtol=1e-5
    )


def test_a_hopeless_rate_ends_the_run_unless_maxiter_is_given(monkeypatch):
    monkeypatch.setattr("distbp.gaussian.methods.relaxation.method._REASONABLE_SECONDS", 0)
    second = sp.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(3000, 3000))
    with pytest.raises(NotConvergedError, match="too slowly") as caught:
        min_sum(second @ second, np.ones(3000))
    assert caught.value.result.reason == "stalled"
    after(caught.value.result.iterations + 10, second @ second, np.ones(3000))


@pytest.mark.parametrize("method", ["min-sum", "jacobi", "gauss-seidel"])
def test_a_warm_start_saves_sweeps(method):
    A, b = gallery.poisson2d((10, 10))
    rough = min_sum(A, b, method=method, rtol=1e-6, blocks=3)
    assert min_sum(A, b, method=method, x0=rough.x, blocks=3).iterations < rough.iterations / 2


@pytest.mark.parametrize(
    ("c", "message"),
    [
        (0, "other than zero"),
        (np.nan, "finite"),
        ("big", "'auto'"),
        (np.ones(4), "4 x 4"),
        (np.eye(4), r"edge \(0, 1\) needs"),
        (np.arange(1.0, 17).reshape(4, 4), "different weight"),
    ],
)
def test_a_faulty_c_is_named(c, message):
    with pytest.raises(InputError, match=message):
        min_sum(HARD, ONES, c=c)


@pytest.mark.parametrize("method", ["min-sum", "gauss-seidel"])
def test_actors_give_the_same_bits_as_one_process(cluster, method):
    A, b = gallery.poisson2d((12, 12))
    here, there = (min_sum(A, b, method=method, blocks=3, **where) for where in ({}, {"cluster": cluster}))
    np.testing.assert_array_equal(here.x, there.x)
    assert (there.workers, there.iterations) == (2, here.iterations)


@pytest.mark.parametrize("schedule", ["sync", "async"])
@pytest.mark.parametrize("name", ["obstclae", "crystm01"])
def test_public_matrices_on_actors(cluster, data, name, schedule):
    A = distbp.read_matrix(data / f"matrices/spd/{name}.mtx.gz")
    b = A @ np.random.default_rng(0).standard_normal(A.shape[0])
    x = min_sum(A, b, cluster=cluster, schedule=schedule).x
    assert np.linalg.norm(b - A @ x) <= 1e-8 * np.linalg.norm(b)
