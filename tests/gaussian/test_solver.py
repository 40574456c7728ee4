import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import cg, lobpcg, minres, spsolve

import distbp
import partitioners
from distbp import InputError, Interrupted, NotConvergedError, gallery
from distbp.gaussian.methods.multigrid.method import Multigrid

METHODS = ["multilevel", "exact", "min-sum", "jacobi", "gauss-seidel"]
ITERATIVE = ["multilevel", "min-sum", "gauss-seidel"]


def residual(A, x, b):
    return np.linalg.norm(b - A @ x) / np.linalg.norm(b)


def with_random_signs(side):
    """A grid whose smooth vectors no coarse graph can guess, though most of its couplings are negative."""
    A, b = gallery.poisson2d((side, side))
    signs = sp.diags_array(np.random.default_rng(0).choice([-1.0, 1.0], len(b), p=[0.1, 0.9]))
    return sp.csr_array(signs @ A @ signs), b


@pytest.mark.parametrize("method", METHODS)
def test_a_result_describes_its_own_x_and_the_input_is_untouched(method):
    A, b = gallery.poisson2d((9, 7))
    x0 = np.ones(63)
    before = A.data.copy(), A.indices.copy(), b.copy(), x0.copy()
    result = distbp.solve(A, b, x0=x0, method=method, blocks=2)
    np.testing.assert_equal((A.data, A.indices, b, x0), before)
    assert (result.converged, result.reason, result.method, result.blocks) == (True, "converged", method, 2)
    assert result.residual == pytest.approx(residual(A, result.x, b), abs=1e-14)
    assert result.history[-1].iteration == result.iterations
    assert json.loads(json.dumps(result.to_dict()))["x"] == result.x.tolist()
    again = distbp.solve(A, b, x0=result.x, method=method)
    assert (again.iterations, np.shares_memory(again.x, result.x), again.x.flags.writeable) == (
        0,
        False,
        True,
    )


@pytest.mark.parametrize("method", ITERATIVE)
def test_an_absolute_tolerance_ends_the_run_early(method):
    A, b = gallery.poisson2d((20, 20))
    result = distbp.solve(A, 1e30 * b, method=method, rtol=0, atol=1e28)
    assert 1e25 < np.linalg.norm(1e30 * b - A @ result.x) <= 1e28


@pytest.mark.parametrize("method", ["auto", *ITERATIVE])
@pytest.mark.parametrize(
    ("budget", "reason"), [({"maxiter": 2}, "maxiter"), ({"time_limit": 0}, "time limit")]
)
def test_a_spent_budget_raises_with_the_best_iterate(method, budget, reason):
    A, b = gallery.poisson3d(24)
    with pytest.raises(NotConvergedError, match=f"Raise {next(iter(budget))}") as caught:
        distbp.solve(A, b, method=method, **budget)
    result = caught.value.result
    assert (result.converged, result.reason, result.iterations) == (False, reason, budget.get("maxiter", 0))
    assert result.residual == pytest.approx(residual(A, result.x, b))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tol": 1e-3}, "Did you mean '[ar]tol'"),
        ({"method": "minsum"}, "Did you mean 'min-sum'"),
        ({"method": "exact", "c": 2}, "c does not apply"),
        ({"method": "jacobi", "sweep": "parallel"}, "sweep does not apply"),
        ({"method": "multilevel", "damping": 0.5}, "damping does not apply"),
        ({"method": "multilevel", "c": -1}, "from 1 up"),
        ({"method": "exact", "schedule": "async"}, "runs in rounds"),
        ({"method": "min-sum", "memory_limit": 100}, "memory"),
        ({"memory_limit": 100}, "memory"),
        ({"atol": -1}, "atol"),
        ({"grid": (4, 4)}, "16 points"),
        ({"partitioner": [0, 1]}, "2"),
        ({"x0": np.ones((9, 2))}, "x0 has shape"),
    ],
)
def test_a_wrong_option_is_an_error(options, message):
    with pytest.raises(InputError, match=message):
        distbp.solve(*gallery.poisson2d((3, 3)), **options)


@pytest.mark.parametrize(
    ("side", "options", "method"),
    [
        (10, {}, "exact"),
        (80, {}, "exact"),
        (300, {}, "multilevel"),
        (10, {"c": "auto"}, "exact"),
        (10, {"c": 2}, "multilevel"),
        (10, {"c": -2}, "min-sum"),
        (10, {"schedule": "async", "blocks": 2}, "async-multilevel"),
        (10, {"sweep": "parallel"}, "min-sum"),
        (10, {"damping": 0.1}, "min-sum"),
    ],
)
def test_auto_picks_a_method_that_suits_the_matrix_and_the_options(side, options, method):
    A, _ = gallery.poisson2d((side, side))
    result = distbp.solve(A, np.ones(side**2), **options)
    assert (result.method, result.switched_from, result.workers) == (method, None, 0)


@pytest.mark.parametrize("options", [{}, {"maxiter": 5000, "rtol": 1e-12}, {"blocks": 3}])
def test_auto_switches_to_elimination_when_progress_is_slow(options, monkeypatch):
    monkeypatch.setattr(Multigrid, "effort", lambda *_: 0.0)
    A, b = with_random_signs(150)
    with distbp.Solver(A, **options) as solver:
        M = solver.aspreconditioner()
        before, result = M @ b, solver.solve(b)
        assert (result.switched_from, result.method) == ("multilevel", "exact")
        assert residual(A, result.x, b) <= 1e-8
        assert solver.solve(2 * b).iterations == 1
        np.testing.assert_array_equal(M @ b, before)


def test_auto_goes_straight_to_elimination_where_aggregates_fail_or_the_graph_is_thin():
    grid = sp.triu(gallery.poisson2d(300).matrix(), 1).tocsr()
    grid.data *= -1.0 * (np.random.default_rng(0).random(grid.nnz) < 0.7)
    roads = sp.csgraph.laplacian(grid + grid.T) + 1e-6 * sp.eye_array(90_000)
    for A in (roads, with_random_signs(300)[0]):
        result = distbp.solve(A, A @ np.cos(np.arange(90_000)))
        assert (result.method, result.switched_from) == ("exact", None)


def test_auto_never_orders_a_social_graph(monkeypatch):
    monkeypatch.delattr("distbp.gaussian.methods.cholesky.method.Cholesky.cost")
    A, b = gallery.powerlaw(20_000)
    A = A - sp.diags_array(0.0099999 * (np.arange(20_000) > 0))
    assert distbp.solve(A, b).method == "multilevel"


def test_auto_keeps_iterating_when_elimination_does_not_fit():
    A, b = with_random_signs(150)
    result = distbp.solve(A, b, memory_limit=6e6)
    assert result.method == "multilevel"
    assert residual(A, result.x, b) <= 1e-8


@pytest.mark.parametrize("method", METHODS)
def test_a_solver_takes_many_right_hand_sides_and_new_values(method, monkeypatch):
    A, _ = gallery.poisson2d((8, 8))
    B = np.random.default_rng(0).normal(size=(64, 3)) * [1, 0, 1e-12]
    with distbp.Solver(A, method=method, blocks=3) as solver:
        monkeypatch.delattr(partitioners, "partition")
        dense = A.toarray()
        A.data[:] = np.nan
        for _ in range(2):
            truth = np.linalg.solve(dense, B)
            assert (np.abs(solver.solve(B).x - truth) <= 1e-6 * np.abs(truth).max(axis=0)).all()
            assert solver.solve(B[:, :1]).x.shape == (64, 1)
            dense += np.diag(np.arange(64.0))
            dense[0, 1] = dense[1, 0] = 0
            solver.update(dense)
        dense[0, 5] = dense[5, 0] = 0.1
        with pytest.raises(InputError, match=r"another pattern: A\[0, 5\]"):
            solver.update(dense)
        assert f"method={method!r}, unknowns=64" in repr(solver)
    with pytest.raises(InputError, match="closed"):
        solver.solve(B)


@pytest.mark.parametrize("method", ["multilevel", "exact"])
def test_a_solver_recovers_from_an_indefinite_update(method):
    A, b = gallery.poisson2d((20, 20))

    def use(matrix):
        solver.update(matrix)
        return solver.solve(b).x

    with distbp.Solver(A, method=method) as solver:
        with pytest.raises(InputError, match="indefinite"):
            use(A - sp.eye_array(400))
        with pytest.raises(InputError, match="indefinite"):
            solver.solve(b)
        assert residual(2 * A, use(2 * A), b) <= 1e-8


@pytest.mark.parametrize("method", ["multilevel", "exact"])
@pytest.mark.parametrize("decades", [0, 2])
def test_the_preconditioner_is_a_fixed_spd_operator_that_scipy_can_use(method, decades):
    A, b = gallery.poisson2d((30, 30))
    D = sp.diags_array(10 ** np.random.default_rng(0).uniform(-decades, decades, 900))
    A = D @ A @ D * 1e12
    M = distbp.Solver(A, method=method).aspreconditioner()
    V = D @ np.random.default_rng(1).normal(size=(900, 6))
    gram = V.T @ (M @ V)
    np.testing.assert_allclose(gram, gram.T, atol=1e-5 * gram.max())
    assert np.linalg.eigvalsh(gram).min() > 0
    truth = spsolve(A.tocsc(), b)
    for krylov in (cg, minres):
        x, info = krylov(A, b, M=M, rtol=1e-10, maxiter=60)
        assert info == 0
        np.testing.assert_allclose(x, truth, atol=1e-4 * np.abs(truth).max())


def test_the_preconditioner_finds_eigenvalues():
    A, _ = gallery.poisson2d((80, 80))
    start = np.random.default_rng(0).normal(size=(6400, 1))
    (least,), _ = lobpcg(A, start, M=distbp.Solver(A).aspreconditioner(), largest=False, maxiter=40, tol=1e-6)
    assert least == pytest.approx(4 - 4 * np.cos(np.pi / 81))
    with pytest.raises(InputError, match="no preconditioner"):
        distbp.Solver(A, method="jacobi").aspreconditioner()


@pytest.mark.parametrize("method", ITERATIVE)
@pytest.mark.parametrize("decades", [0, 30])
def test_ctrl_c_keeps_the_best_state_and_the_checkpoint_resumes_on_other_blocks(method, decades, tmp_path):
    A, b = gallery.poisson2d((25, 25))
    D = sp.diags_array(10 ** np.random.default_rng(0).uniform(-decades, decades, 625))
    A, b, path = D @ A @ D, D @ b, tmp_path / "state"
    pressed = []

    def press(progress):
        if progress.residual < 1e-5 and not pressed:
            pressed.append(True)
            os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(Interrupted) as caught:
        distbp.solve(A, b, method=method, blocks=2, checkpoint=path, callback=press)
    partial = caught.value.result
    assert (partial.reason, residual(A, partial.x, b) < 1e-4) == ("interrupted", True)
    with pytest.raises(InputError, match="another problem"):
        distbp.solve(A, 2 * b, method=method, checkpoint=path)
    resumed = distbp.solve(A, b, method=method, blocks=3, checkpoint=path)
    assert resumed.history[0].iteration >= partial.iterations
    assert max(entry.residual for entry in resumed.history) < 1e-3
    assert (resumed.converged, path.exists()) == (True, False)


def test_a_callback_can_end_the_run():
    A, b = gallery.poisson2d((20, 20))
    result = distbp.solve(A, b, method="min-sum", callback=lambda progress: progress.iteration == 4)
    assert (result.converged, result.reason, result.iterations <= 5) == (False, "interrupted", True)


def test_a_solver_on_actors(cluster):
    A, b = with_random_signs(150)
    with distbp.Solver(A, cluster=cluster) as solver:
        result = solver.solve(b)
        assert (result.workers, residual(A, result.x, b) <= 1e-8) == (2, True)
        solver.update(3 * A)
        np.testing.assert_allclose(3 * solver.solve(b).x, result.x, atol=1e-6)


def test_a_small_solve_never_imports_ray():
    code = "import sys, distbp; distbp.solve([[2, 1], [1, 2]], [1, 1]); sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_auto_factors_for_a_chain_or_for_many_right_hand_sides():
    chain = sp.diags_array([-1.0, 2.1, -1], offsets=[-1, 0, 1], shape=(70_000, 70_000))
    assert distbp.solve(chain, np.ones(70_000)).method == "exact"
    assert distbp.solve(gallery.poisson2d((80, 80)).matrix(), np.ones((6400, 20))).method == "exact"


def test_threads_can_share_a_solver():
    problem = gallery.poisson2d((80, 80))
    A, b = problem
    with distbp.Solver(problem) as solver, ThreadPoolExecutor(3) as pool:
        for k, result in enumerate(pool.map(solver.solve, (b, 2 * b, 3 * b)), 1):
            assert residual(A, result.x, k * b) <= 1e-8


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("size", [1e12, 1e300])
def test_a_wild_start_does_no_harm(method, size):
    A, b = gallery.poisson2d((6, 6))
    assert residual(A, distbp.solve(A, b, x0=np.full(36, size), method=method).x, b) <= 1e-8


def test_the_memory_limit_counts_the_solutions_of_many_columns():
    A, columns = sp.eye_array(1000) * 2, np.ones((1000, 200))
    with pytest.raises(distbp.InputError, match=r"solutions alone needs about 3\.2 MB"):
        distbp.solve(A, columns, memory_limit=3e6)
    assert np.allclose(distbp.solve(A, columns, memory_limit=6e6).x, 0.5)


def test_a_solver_factors_once_repeated_solves_pay_for_it():
    A, b = gallery.poisson3d(24)
    with distbp.Solver(A) as solver:
        results = [solver.solve(k * b) for k in range(1, 16)]
        assert (results[2].method, results[-1].method) == ("multilevel", "exact")
        assert residual(A, results[-1].x, 15 * b) <= 1e-8
    with distbp.Solver(A) as solver:
        assert solver.solve(np.ones((len(b), 20))).method == "exact"
    with distbp.Solver(A) as solver:
        for k in range(1, 16):
            solver.update(k * A)
            assert solver.solve(b).method == "multilevel"


@pytest.mark.parametrize("method", ["exact", "multilevel"])
def test_more_columns_than_one_panel_holds(method):
    A, _ = gallery.poisson2d((9, 9))
    B = np.random.default_rng(0).normal(size=(81, 140)) * np.resize([1, 0, 1e200, 1e-200], 140)
    truth = np.linalg.solve(A.toarray(), B)
    for x0 in (None, truth * np.resize([1, 1, 0.5], 140)):
        x = distbp.solve(A, B, x0=x0, method=method, blocks=2).x
        assert (np.abs(x - truth) <= 1e-6 * np.abs(truth).max(axis=0)).all()


@pytest.mark.parametrize("method", ["min-sum", "jacobi"])
def test_late_messages_of_one_column_do_not_reach_the_next(method):
    A, b = gallery.poisson2d((8, 8))
    options = {"method": method, "schedule": "async", "blocks": 4, "delays": distbp.Delays(link_sweeps=5)}
    result = distbp.solve(A, np.column_stack([1e5 * b, 1e-5 * b]), **options)
    assert max(check.residual for check in result.history) < 2
    assert residual(A, result.x[:, 1], 1e-5 * b) <= 1e-8
