"""What fitting a field needs: a `Solver`'s determinants, traces and draws, and a `Mesh`."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.special import k1

import distbp
from distbp import gallery

A = gallery.matern((9, 8), correlation_range=4).matrix()


@pytest.mark.parametrize("scale", [1, 1e-30])
@pytest.mark.parametrize("blocks", [1, 2, 5])
def test_a_solver_tells_of_its_field_after_each_update(blocks, scale):
    change = A.copy()
    change.data = np.random.default_rng(0).normal(size=A.nnz)
    with distbp.Solver(A, blocks=blocks) as solver:
        for B in (A, scale * (A + sp.diags_array(np.arange(72.0)))):
            solver.update(B)
            inverse = np.linalg.inv(B.toarray())
            np.testing.assert_allclose(solver.log_det(), np.linalg.slogdet(B.toarray())[1])
            solver.variances().values[:] = 0
            np.testing.assert_allclose(solver.variances(), inverse.diagonal())
            for dA in (change, sp.eye_array(72), sp.triu(change).toarray()):
                np.testing.assert_allclose(solver.trace(dA), np.trace(inverse @ dA))
            covariances = solver.variances(covariances=True).covariances
            np.testing.assert_allclose(covariances.toarray(), inverse * (A != 0).toarray())
            draws = solver.sample(3000, seed=1)
            np.testing.assert_allclose(draws.T @ draws / 3000, inverse, atol=0.12 * inverse.max())


def test_auto_switches_to_the_factor_and_stays():
    large = gallery.poisson2d((80, 70)).matrix()
    spectrum = np.add.outer(*(2 - 2 * np.cos(np.arange(1, n + 1) * np.pi / (n + 1)) for n in (80, 70)))
    with distbp.Solver(large) as solver:
        np.testing.assert_allclose(solver.log_det(), np.log(spectrum).sum())
        solver.update(2 * large)
        assert solver.method == "exact"
        np.testing.assert_allclose(solver.variances().values.sum(), (0.5 / spectrum).sum())


def test_draws_repeat_only_with_a_seed():
    with distbp.Solver(A) as solver:
        np.testing.assert_array_equal(
            solver.sample(3, seed=4), distbp.variances(A, samples=3, seed=4).samples
        )
        assert not np.allclose(solver.sample(1), solver.sample(1))


def test_a_tolerance_holds_for_one_call():
    matrix, b = gallery.poisson2d((30, 30)).matrix(), np.ones(900)
    with distbp.Solver(matrix, method="jacobi") as solver:
        assert 1e-6 < solver.solve(b, rtol=1e-3).residual <= 1e-3
        assert solver.solve(b).residual <= 1e-8


STEPS = np.diff(np.eye(50), 2, 0) * np.random.default_rng(0).uniform(1, 2, 50)


@pytest.mark.parametrize("ask", ["log_det()", "variances()", "sample(1)", "trace(matrix)"])
@pytest.mark.parametrize(
    ("matrix", "method", "cause"),
    [
        (STEPS.T @ STEPS, "exact", "singular"),
        (np.array([[1.0, -1], [-1, 1]]), "auto", "singular"),
        (A, "multilevel", "makes no factor"),
    ],
)
def test_a_solver_without_an_answer_says_why(matrix, method, cause, ask):
    with distbp.Solver(matrix, method=method) as solver, pytest.raises(distbp.InputError, match=cause):
        eval(f"solver.{ask}", {"solver": solver, "matrix": matrix})


@pytest.mark.parametrize(
    ("dA", "cause"), [(np.ones((72, 72)), r"\[0, 3\]"), (np.eye(3), "shape"), (np.nan * A, "not finite")]
)
def test_a_wrong_change_is_named(dA, cause):
    with distbp.Solver(A) as solver, pytest.raises(distbp.InputError, match=cause):
        solver.trace(dA)


GRID = np.indices((61, 61)).reshape(2, -1).T / 6


def test_the_field_on_a_mesh_has_the_matern_covariance():
    points = GRID + np.random.default_rng(0).uniform(-0.04, 0.04, GRID.shape) * (GRID % 10 > 0) + 5e6
    mesh, middle = distbp.Mesh(points), len(GRID) // 2
    np.testing.assert_allclose(mesh.mass.sum(), 100)
    covariances = distbp.solve(mesh.precision(2.5, 3), np.eye(1, len(GRID), middle)[0], method="exact").x
    scaled = np.hypot(*(points - points[middle]).T) * 8**0.5 / 2.5 + 1e-9
    np.testing.assert_allclose(covariances, 3 * scaled * k1(scaled), atol=0.1)
    step = (mesh.precision(2.5 * np.exp(1e-5), 3) - mesh.precision(2.5 * np.exp(-1e-5), 3)) / 2e-5
    assert abs(step - mesh.precision_derivative(2.5, 3)).max() < 1e-8 * abs(step).max()


def test_the_projector_interpolates_on_an_uneven_mesh():
    rng = np.random.default_rng(0)
    mesh = distbp.Mesh(np.r_[rng.normal(0.5, 0.01, (500, 2)), [[0, 0], [0, 1], [1, 0], [1, 1]]])
    locations = np.r_[rng.uniform(0, 1, (300, 2)), mesh.points, [[0, 0.3]]]
    H = mesh.projector(locations)
    np.testing.assert_allclose(H @ mesh.points, locations, atol=1e-12)
    assert H.min() >= 0
    with pytest.raises(distbp.InputError, match=r"locations\[1\].*outside"):
        mesh.projector([[0.5, 0.5], [1.01, 0.5]])


@pytest.mark.parametrize(
    ("points", "triangles", "cause"),
    [
        (np.eye(3), None, "two columns"),
        (GRID[:5], None, "one line"),
        (np.r_[GRID[:70], GRID[:1]], None, "repeated"),
        (GRID[:3], [[0, 1, 2]], "no area"),
        (GRID[:3], [[1, 2, 3]], "from 0 to 2"),
        (GRID[:3], [[0.0, 1, 2]], "node numbers"),
    ],
)
def test_a_wrong_mesh_is_named(points, triangles, cause):
    with pytest.raises(distbp.InputError, match=cause):
        distbp.Mesh(points, triangles)


def test_actors_tell_what_one_process_does(cluster):
    def answers(**where):
        with distbp.Solver(A, method="exact", blocks=2, **where) as solver:
            solver.update(2 * A)
            found = [
                solver.log_det(),
                solver.trace(A.T @ sp.diags_array(np.arange(72.0))),
                *solver.sample(1)[0],
            ]
        steps = np.diff(np.eye(72), 2, 0)
        p = distbp.posterior(
            steps.T @ steps, [5, 50], [1, 2], noise_std=[0, 1], constraints=np.ones(72), blocks=2, **where
        )
        return [*found, p.log_likelihood, *p.predict(np.eye(72))[1]]

    np.testing.assert_allclose(answers(cluster=cluster), answers(workers=0))
