"""What is called converged is accurate, even where a small residual hides a large error."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import spsolve

import distbp
from distbp import InputError, NotConvergedError, gallery
from distbp.gaussian.analysis.loading import diagonal_loading


def grid_laplacian(side):
    steps = sp.csr_array(np.diff(np.eye(side), 1, 0))
    return sp.csr_array(sp.kronsum(*[steps.T @ steps] * 2))


def downscaling(side, noise, width=2):
    """Return the prior, H, y and the mean of a field whose averages are observed at every second node."""
    starts = np.arange(0, side - width + 1, 2)[:, None]
    windows = sp.csr_array(((np.arange(side) >= starts) & (np.arange(side) < starts + width)) / width)
    prior, H, u = grid_laplacian(side), sp.kron(windows, windows, "csr"), np.linspace(0, 6, side)
    y = H @ (280 + 5 * np.outer(np.sin(u), np.cos(u))).ravel()
    saddle = sp.block_array([[prior, H.T], [H, -(noise**2) * sp.eye_array(len(y))]], format="csc")
    return prior, H, y, spsolve(saddle, np.r_[np.zeros(side**2), y])[: side**2]


def normal_equations(side, noise, width=2):
    prior, H, y, truth = downscaling(side, noise, width)
    return sp.csr_array(prior + H.T @ H / noise**2), H.T @ y / noise**2, truth


def relative(x, truth):
    return np.linalg.norm(x - truth) / np.linalg.norm(truth)


@pytest.mark.parametrize(("width", "method"), [(2, "multilevel"), (3, "auto")])
@pytest.mark.parametrize("noise", [1e-2, 1e-3, 1e-5])
def test_precise_averages_are_solved_from_a_matrix_and_from_a_source(noise, width, method):
    A, b, truth = normal_equations(40, noise, width)
    source = distbp.RowSource(len(b), lambda i, j: (A[i:j], b[i:j]))
    for system, blocks in (((A, b), 1), ((A, b), 3), ((source,), 3)):
        result = distbp.solve(*system, method=method, blocks=blocks, workers=0)
        assert result.converged
        assert relative(result.x, truth) < 1e-5


@pytest.mark.parametrize("method", ["min-sum", "gauss-seidel", "jacobi"])
@pytest.mark.parametrize("blocks", [1, 2])
def test_sweeps_do_not_call_a_wrong_answer_converged(method, blocks):
    options = {"method": method, "blocks": blocks, "damping": 0.8 * (method == "jacobi") or None}
    A, b, _ = normal_equations(8, 1e-5)
    with pytest.raises(NotConvergedError, match="error of x"):
        distbp.solve(A, b, maxiter=300, **options)
    A, b, truth = normal_equations(8, 0.1)
    assert relative(distbp.solve(A, b, **options).x, truth) < 1e-5


def test_overlapping_averages_and_diagonal_loading_do_not_hide_the_error():
    with pytest.raises(NotConvergedError):
        distbp.solve(*normal_equations(40, 1e-5, 3)[:2], method="multilevel", maxiter=100)
    with pytest.raises(NotConvergedError):
        diagonal_loading(*normal_equations(8, 1e-5)[:2], maxiter=1000)


@pytest.mark.parametrize("method", ["auto", "multilevel", "exact", "min-sum"])
def test_a_start_with_a_small_residual_is_not_taken_on_trust(method):
    A, b, truth = normal_equations(12, 1e-4)
    checkers = (-1.0) ** np.add.outer(range(12), range(12)).ravel()
    start = truth + checkers
    assert np.linalg.norm(b - A @ start) < 1e-8 * np.linalg.norm(b)
    outcome = pytest.raises(NotConvergedError) if method == "min-sum" else contextlib.nullcontext()
    with distbp.Solver(A, method=method, maxiter=300) as solver, outcome:
        assert relative(solver.solve(b, x0=start).x, truth) < 1e-5


def test_a_looser_rtol_loosens_the_test_of_the_error():
    A, b, truth = normal_equations(40, 1e-3)
    tight, loose = (distbp.solve(A, b, method="multilevel", rtol=rtol) for rtol in (1e-8, 1e-5))
    assert loose.iterations < tight.iterations
    assert relative(loose.x, truth) < 1e-2


@pytest.mark.parametrize("options", [{}, {"method": "multilevel"}, {"method": "multilevel", "blocks": 3}])
@pytest.mark.parametrize("noise", [1e-2, 1e-5, 1e-7])
def test_the_mean_of_a_downscaled_field_is_within_a_hundredth_of_its_deviation(noise, options):
    prior, H, y, truth = downscaling(92 if noise < 1e-6 else 40, noise)
    p = distbp.posterior(prior, H, y, noise_std=noise, **options)
    assert p.converged
    assert np.abs(p.mean - truth).max() < 0.01 * 0.4


def test_too_many_averages_that_are_too_precise_are_refused():
    prior, H, y, _ = downscaling(92, 1e-10)
    with pytest.raises(InputError, match="too precise"):
        distbp.posterior(prior, H, y, noise_std=1e-10)


@pytest.mark.filterwarnings("ignore:x is as accurate")
@pytest.mark.parametrize("seed", range(8))
def test_a_nearly_singular_chain_is_not_called_indefinite(seed):
    rng = np.random.default_rng(seed)
    W = sp.diags_array(rng.uniform(0.1, 1, 4), offsets=1)
    A, b = sp.diags_array((W + W.T).sum(axis=1) + 1e-9) - W - W.T, rng.normal(size=5)
    assert relative(distbp.solve(A, b, method="multilevel").x, np.linalg.solve(A.toarray(), b)) < 1e-5


def test_a_singular_model_with_a_long_row_is_not_called_indefinite():
    eye = sp.eye_array(10_000)
    prior = sp.block_diag([grid_laplacian(100), 10 * eye, [[0.0]]])
    H = sp.hstack([eye, eye, np.ones((10_000, 1))])
    with pytest.raises(InputError, match="is singular"):
        distbp.posterior(prior, H, np.zeros(10_000), noise_std=1, variances=True, workers=0)


@pytest.mark.parametrize("blocks", [1, 2])
def test_a_stored_zero_belongs_to_the_pattern(blocks):
    A = sp.csr_array(([2.0, -1, 0, -1, 2, -1, -1, 2], [0, 1, 2, 0, 1, 2, 1, 2], [0, 3, 6, 8]))
    covariances = distbp.variances(A, covariances=True, blocks=blocks).covariances
    np.testing.assert_allclose(covariances.toarray(), np.linalg.inv(A.toarray()))
    p = distbp.posterior(A, [1], [1.0], noise_std=1, variances=True, covariances=True, blocks=blocks)
    np.testing.assert_allclose(p.variances.covariances.toarray(), np.linalg.inv(A + np.diag([0, 1, 0])))
    assert (p.precision.nnz, A.nnz) == (9, 8)
    for method in ("exact", "multilevel", "min-sum", "gauss-seidel"):
        with distbp.Solver(A, method=method, blocks=blocks) as solver:
            for matrix in (A.toarray(), A.toarray() + 0.1):
                solver.update(matrix)
                np.testing.assert_allclose(matrix @ solver.solve([1, 2, 3]).x, [1, 2, 3], rtol=1e-7)


@pytest.mark.parametrize(
    ("first", "second"), [("min-sum", "auto"), ("multilevel", "min-sum"), ("multilevel", "exact")]
)
@pytest.mark.parametrize("unit", [1, 1e20])
def test_another_method_resumes_the_checkpoint_of_a_source(first, second, unit, tmp_path):
    A, b = gallery.membrane(20)
    A, path = A * unit, tmp_path / "state"
    source = distbp.RowSource(len(b), lambda i, j: (A[i:j], b[i:j]))
    with pytest.raises(NotConvergedError) as caught:
        distbp.solve(source, method=first, maxiter=5, checkpoint=path)
    with pytest.raises(InputError, match="another problem"):
        distbp.solve(source, 2 * b, method=second, checkpoint=path)
    resumed = distbp.solve(source, method=second, checkpoint=path)
    assert resumed.history[0].iteration >= 5
    assert resumed.history[0].residual < 2 * caught.value.result.residual
    assert relative(resumed.x, spsolve(A.tocsc(), b)) < 1e-6
    assert not path.exists()


@pytest.mark.parametrize("method", ["multilevel", "exact"])
def test_threads_share_a_solver_and_its_preconditioner_until_one_closes_it(method):
    A, b = gallery.poisson2d((30, 30))
    solver = distbp.Solver(A, method=method, blocks=2)
    x, z = spsolve(A.tocsc(), b), solver.aspreconditioner() @ b

    def use(k):
        try:
            [lambda: solver.update(A), lambda: repr(solver), solver.close][2 if k == 40 else k % 2]()
            return max(relative(solver.solve(k * b).x, k * x), relative(solver.aspreconditioner() @ b, z))
        except InputError as error:
            return str(error)

    with ThreadPoolExecutor(4) as pool:
        outcomes = list(pool.map(use, range(1, 50)))
    errors = [outcome for outcome in outcomes if outcome != "this Solver is closed"]
    assert len(errors) > 30
    assert max(errors) < 1e-6


def test_what_only_the_driver_holds_must_fit_on_the_driver(cluster, monkeypatch):
    monkeypatch.setattr(type(cluster), "memory", 1e20, raising=False)
    with pytest.raises(InputError, match="samples need"):
        distbp.variances(sp.eye_array(1000), samples=10**11, cluster=cluster)


@pytest.mark.parametrize("noise", [1e-2, 1e-3])
def test_an_error_in_one_corner_does_not_vanish_in_the_mean(noise):
    A, b, truth = normal_equations(200, noise)
    assert abs(distbp.solve(A, b, method="multilevel").x - truth).max() < 1e-5 * abs(truth).max()
