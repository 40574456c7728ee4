"""The asynchronous multilevel method, against direct solves."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import cg, spsolve

import distbp
from distbp import Delays, gallery
from distbp.gaussian.methods.schwarz.local import LocalSolver

DISTURBED = Delays(0.05, 10, 1, seed=1)
SIZES = {"poisson3d": 14, "powerlaw": 3000}


def solve(*system, **options):
    return distbp.solve(*system, **{"schedule": "async", "blocks": 4, "workers": 0} | options)


def error(A, b, x):
    truth = spsolve(sp.csc_array(A), b)
    return np.linalg.norm(x - truth) / np.linalg.norm(truth)


def ticks(result):
    return max(stats.finished for stats in result.block_stats)


@pytest.mark.parametrize("family", sorted(set(gallery.FAMILIES) - {"elastic2d", "elastic3d"}))
def test_every_family_converges_without_rounds_under_stalls_and_delays(family):
    A, b = gallery.linear_problem(family, SIZES.get(family, 60))
    result = solve(A, b, delays=DISTURBED, blocks=6)
    assert (result.method, result.switched_from, result.damping) == ("async-multilevel", None, 0)
    assert np.linalg.norm(b - A @ result.x) <= 1e-8 * np.linalg.norm(b)
    assert error(A, b, result.x) < 1e-5


def test_steps_stay_flat():
    small, large = (solve(*gallery.poisson2d(side)).iterations for side in (100, 400))
    assert large <= 1.3 * small < 60


def test_it_is_the_default_at_every_entry():
    problem = gallery.membrane(40)
    A, b = problem
    with distbp.Solver(A, schedule="async", blocks=3, workers=0) as solver:
        assert "coarse problem" in str(solver)
        columns = solver.solve(np.c_[b, b[::-1]])
        assert error(A, b[::-1], columns.x[:, 1]) < 1e-6
        assert cg(A, b, M=solver.aspreconditioner(), maxiter=30)[1] == 0
        solver.update(2 * A)
        assert error(2 * A, b, solver.solve(b).x) < 1e-6
    field = distbp.posterior(A, [3, 900], [1.0, 2.0], noise_std=0.1, schedule="async", blocks=3, workers=0)
    results = [columns, field, solve(problem), solve(A, b, method="multilevel")]
    assert {result.method for result in results} == {"async-multilevel"}
    assert solve(A, b, method="min-sum").method == "min-sum"


@pytest.mark.parametrize("seed", range(12))
def test_small_and_hard_systems_are_solved(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.integers(2, 300))
    root = sp.random_array((size, size), density=min(1, 3 / size), rng=rng, data_sampler=rng.standard_normal)
    A = sp.csr_array(root @ root.T + 10 ** rng.uniform(-5, 0) * sp.eye_array(size))
    b = rng.standard_normal(size)
    cut = rng.choice(["auto", "random", "contiguous"])
    result = solve(A, b, blocks=int(rng.integers(2, 9)), partitioner=str(cut), delays=DISTURBED)
    assert result.converged
    assert error(A, b, result.x) < 1e-5


def test_a_floating_laplacian_gets_its_shortest_solution():
    line = sp.diags_array([-np.ones(39), np.r_[1, np.full(38, 2.0), 1], -np.ones(39)], offsets=[-1, 0, 1])
    A, x = sp.csr_array(sp.kronsum(line, line)), np.cos(np.arange(1600.0) ** 1.5)
    result = solve(A, A @ x)
    assert result.method == "async-multilevel"
    assert np.allclose(result.x, x - x.mean(), atol=1e-5)


def test_an_indefinite_matrix_is_refused():
    A, b = gallery.poisson2d(40)
    with pytest.raises(distbp.InputError, match="not positive definite"):
        solve(A - 0.5 * sp.eye_array(1600), b)


@pytest.mark.parametrize("noise", [1e-2, 1e-5])
def test_a_small_residual_does_not_hide_a_large_error(noise):
    L, _ = gallery.poisson2d(30)
    pairs = sp.kron(sp.eye_array(300), np.ones((1, 3)) / 3)
    A = sp.csr_array(L + pairs.T @ pairs / noise**2)
    b = pairs.T @ (280 + 5 * np.sin(np.arange(300) / 7)) / noise**2
    assert error(A, b, solve(A, b).x) < 1e-5


@pytest.mark.parametrize(("always", "method"), [(False, "async-multilevel"), (True, "multilevel")])
def test_growth_is_rolled_back_and_damped_and_at_last_left_to_rounds(monkeypatch, always, method):
    step = LocalSolver.step

    def unstable(self, targets, damping):
        return step(self, targets, -3 if always or not damping else damping)

    monkeypatch.setattr(LocalSolver, "step", unstable)
    A, b = gallery.poisson2d(40)
    result = solve(A, b)
    assert result.method == method
    assert error(A, b, result.x) < 1e-6
    assert (result.switched_from, result.damping) == (("async-multilevel", None) if always else (None, 0.5))


def test_the_best_iterate_is_never_worse_than_the_start():
    A, b = gallery.jump2d(60)
    with pytest.raises(distbp.NotConvergedError) as failure:
        solve(A, b, maxiter=2)
    assert np.linalg.norm(b - A @ failure.value.result.x) <= np.linalg.norm(b)


@pytest.mark.parametrize("limit", [0, 3])
def test_staleness_is_bounded(limit):
    A, b = gallery.poisson2d(50)
    result = solve(A, b, delays=Delays(0.2, 10, 2), max_staleness=limit)
    assert max(stats.staleness for stats in result.block_stats) <= limit
    assert result.method == "async-multilevel"
    assert error(A, b, result.x) < 1e-6


def test_blocks_step_on_while_the_owner_of_the_coarse_problem_is_stalled():
    result = solve(*gallery.poisson2d(60), delays=Delays(0.02, 100, seed=1))
    owner, *others = result.block_stats
    stalls = [(start, end) for start, end, stalled in owner.activity if stalled]
    steps = [start for stats in others for start, _, stalled in stats.activity if not stalled]
    assert max(sum(start < step < end for step in steps) for start, end in stalls) > 15


def test_it_outruns_rounds_on_slow_links():
    A, b = gallery.poisson2d(150)
    slow = {"delays": Delays(link_sweeps=1), "blocks": 16, "method": "multilevel"}
    assert 2 * ticks(solve(A, b, **slow)) < ticks(solve(A, b, **slow, schedule="sync"))


def test_a_checkpoint_resumes_on_other_blocks(tmp_path):
    A, b = gallery.poisson2d(60)
    options = {"checkpoint": tmp_path / "run.ckpt", "delays": DISTURBED}
    with pytest.raises(distbp.NotConvergedError) as failure:
        solve(A, b, maxiter=15, **options)
    stopped, result = failure.value.result, solve(A, b, blocks=3, **options)
    assert stopped.residual < 0.1
    assert result.history[0].residual == pytest.approx(stopped.residual)
    assert result.history[0].iteration == stopped.iterations
    assert error(A, b, result.x) < 1e-6


@pytest.mark.parametrize("size", [2, 5, 40])
def test_blocks_may_be_single_nodes_or_have_no_links(size):
    b = np.arange(1.0, size + 1)
    chain = sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(size, size))
    for A in (chain, sp.diags_array(b**2)):
        assert error(A, b, solve(A, b, blocks=size).x) < 1e-6
