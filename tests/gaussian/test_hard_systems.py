"""Systems at the edges of what is solvable, on every method."""

import warnings

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.csgraph import laplacian
from scipy.sparse.linalg import spsolve

import distbp
from distbp import InputError, NotConvergedError, gallery

every_method = pytest.mark.parametrize("method", ["auto", "multilevel", "exact", "min-sum", "gauss-seidel"])
fast_methods = pytest.mark.parametrize("method", ["auto", "multilevel", "exact"])


def grid_laplacian(side):
    path = sp.diags_array([1.0, 1.0], offsets=[-1, 1], shape=(side, side))
    return sp.csr_array(laplacian(sp.kronsum(path, path)))


def relative(difference, truth):
    return np.linalg.norm(difference) / np.linalg.norm(truth)


@every_method
@pytest.mark.parametrize("blocks", [1, 3])
def test_trivial_systems(method, blocks):
    options = {"method": method, "blocks": blocks}
    zero = distbp.solve(gallery.poisson2d((4, 4)).matrix(), np.zeros(16), x0=np.ones(16), **options)
    assert (zero.converged, zero.residual, zero.iterations, zero.x.any()) == (True, 0, 0, False)
    assert distbp.solve([[4]], [2], **options).x == pytest.approx([0.5])
    diagonal = np.logspace(-8, 8, 50)
    np.testing.assert_allclose(
        distbp.solve(sp.diags_array(diagonal), diagonal**2, **options).x, diagonal, 1e-6
    )
    assert not distbp.solve(np.zeros((2, 2)), np.zeros(2), **options).x.any()


@every_method
@pytest.mark.parametrize("precision", [1e8, 1e30])
def test_a_field_pinned_by_precise_observations(method, precision):
    side = 70 if method in ("auto", "multilevel") else 16
    rng, weights = np.random.default_rng(0), np.zeros(side**2)
    weights[rng.choice(side**2, 6, replace=False)] = precision
    A, b = grid_laplacian(side) + sp.diags_array(weights), weights * rng.normal(280, 5, side**2)
    truth, result = spsolve(A.tocsc(), b), distbp.solve(A, b, method=method)
    assert relative(result.x - truth, truth) < 1e-5


def test_a_pinned_thin_plate_is_solved_beyond_the_rule():
    rng, weights, L = np.random.default_rng(0), np.zeros(4900), grid_laplacian(70)
    weights[rng.choice(4900, 4, replace=False)] = 1e8
    A, b = L @ L + sp.diags_array(weights), weights * rng.normal(280, 5, 4900)
    truth = spsolve(A.tocsc(), b)
    assert relative(distbp.solve(A, b, method="multilevel").x - truth, truth) < 2e-8


@every_method
@pytest.mark.parametrize("decades", [3, 50])
def test_badly_scaled_rows_and_columns(method, decades):
    A, b = gallery.poisson2d((70, 70) if method in ("auto", "multilevel") else (12, 12))
    D = 10 ** np.random.default_rng(0).uniform(-decades, decades, len(b))
    result = distbp.solve(sp.diags_array(D) @ A @ sp.diags_array(D), D * b, method=method)
    truth = spsolve(A.tocsc(), b)
    assert relative(D * result.x - truth, truth) < 1e-5
    assert result.iterations < (40 if method in ("auto", "multilevel") else 1000)


@pytest.mark.parametrize("side", [10, 70])
def test_a_badly_scaled_system_with_no_small_residual_gets_the_right_answer(side):
    A, _ = gallery.poisson2d((side, side))
    D = 10 ** np.random.default_rng(0).uniform(-50, 50, side**2)
    with pytest.warns(RuntimeWarning, match="float64"):
        result = distbp.solve(sp.diags_array(D) @ A @ sp.diags_array(D), np.ones(side**2))
    np.testing.assert_allclose(D * result.x, spsolve(A.tocsc(), 1 / D), rtol=1e-8)


@every_method
@pytest.mark.parametrize(("a", "b"), [(1e-200, 1e-200), (1e200, 1), (1, 1e-250), (1e100, 1e300)])
def test_extreme_magnitudes(method, a, b):
    A, rhs = gallery.poisson2d((6, 6))
    truth = spsolve(A.tocsc(), rhs)
    result = distbp.solve(a * A, b * rhs, x0=truth * (b / a / 2), method=method)
    assert relative(result.x / (b / a) - truth, truth) < 1e-7


def test_a_solution_beyond_float64_is_refused():
    with pytest.raises(InputError, match="range of float64"):
        distbp.solve([[1e-300]], [1e300])


def components(side):
    """The Laplacian of two grids, an edge and two isolated nodes, beside a definite block."""
    parts = [
        grid_laplacian(side),
        3.7 * grid_laplacian(4),
        [[2, -2], [-2, 2]],
        np.zeros((2, 2)),
        [[2, 1], [1, 2]],
    ]
    return sp.csr_array(sp.block_diag([sp.csr_array(part) for part in parts]))


@every_method
@pytest.mark.parametrize("blocks", [1, 4])
def test_a_consistent_laplacian_gets_its_shortest_solution(method, blocks):
    A = components(9)
    b = A @ np.random.default_rng(0).normal(size=A.shape[0])
    for x0 in (None, np.full(len(b), 5.0)):
        x = distbp.solve(A, b, x0=x0, method=method, blocks=blocks).x
        np.testing.assert_allclose(x, np.linalg.pinv(A.toarray()) @ b, atol=1e-5)


def test_a_large_laplacian_takes_few_cycles():
    A = components(120)
    b = A @ np.random.default_rng(0).normal(size=A.shape[0])
    result = distbp.solve(A, b, method="multilevel")
    assert relative(b - A @ result.x, b) <= 1e-8
    assert result.iterations < 30


@every_method
def test_an_inconsistent_laplacian_is_named(method):
    A = components(5)
    b = A @ np.random.default_rng(0).normal(size=A.shape[0])
    with pytest.raises(InputError, match=r"inconsistent.*16 nodes connected to node 25"):
        distbp.solve(A, b + 1e-4 * np.eye(len(b))[30], method=method)
    with pytest.raises(InputError, match=r"inconsistent: row 43 is all zero"):
        distbp.solve(A, b + np.eye(len(b))[43], method=method)


@pytest.mark.parametrize("side", [7, 70])
@pytest.mark.parametrize("kind", ["normalised", "signless", "rescaled"])
def test_singular_matrices_whose_null_vector_is_not_constant(kind, side):
    L, rng = grid_laplacian(side), np.random.default_rng(side)
    scale = {
        "normalised": L.diagonal() ** -0.5,
        "signless": (-1.0) ** np.add.outer(range(side), range(side)).ravel(),
        "rescaled": rng.uniform(0.1, 10, side**2),
    }[kind]
    A = sp.diags_array(scale) @ L @ sp.diags_array(scale)
    b = A @ rng.normal(size=side**2)
    assert relative(b - A @ distbp.solve(A, b).x, b) <= 1e-8
    for part in (1, 1e-4):
        with pytest.raises(InputError, match="inconsistent"):
            distbp.solve(A, b + part / scale)


@every_method
@pytest.mark.parametrize(("side", "shift"), [(10, 1.0), (10, 0.2), (70, 0.01)])
def test_an_indefinite_matrix_is_named(method, side, shift):
    A, b = gallery.poisson2d((side, side))
    with pytest.raises(InputError, match="indefinite"):
        distbp.solve(A - shift * sp.eye_array(side**2), b, method=method)


@every_method
@pytest.mark.parametrize("rtol", [1e-20, 0])
def test_a_tolerance_beyond_float64_gives_a_warning_and_a_backward_stable_answer(method, rtol):
    A, b = gallery.poisson2d((70, 70) if method in ("auto", "multilevel") else (8, 8))
    with pytest.warns(RuntimeWarning, match="as accurate as float64 allows"):
        result = distbp.solve(A, b, method=method, rtol=rtol)
    assert (result.converged, "float64" in result.reason) == (False, True)
    assert relative(b - A @ result.x, abs(A) @ abs(result.x) + abs(b)) < 1e-15


@pytest.mark.parametrize("size", [2000, 9000])
def test_a_beam_too_ill_conditioned_for_the_tolerance(size):
    second = sp.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(size, size), format="csc")
    with pytest.warns(RuntimeWarning, match="float64"):
        result = distbp.solve(second @ second, np.ones(size))
    truth = spsolve(second, spsolve(second, np.ones(size)))
    assert relative(result.x - truth, truth) < 1e-16 * size**4


@every_method
def test_the_residual_is_that_of_the_callers_slightly_asymmetric_matrix(method):
    A, b = gallery.poisson2d((10, 10))
    A = A.astype(np.float32)
    A.data *= 1 + np.random.default_rng(0).integers(-2, 3, A.nnz) * np.finfo(np.float32).eps
    result = distbp.solve(A, b, method=method, rtol=1e-10)
    assert relative(b - A.astype(float) @ result.x, b) == pytest.approx(result.residual, abs=1e-14)
    assert result.residual <= 1e-10


@fast_methods
def test_no_random_system_gets_a_wrong_answer(method):
    """Whatever the rank, signs and scales, a result is backward stable or an error says why there is none."""
    rng, solved = np.random.default_rng(0), 0
    for _ in range(150):
        size = rng.integers(1, 25)
        factor = sp.random_array(
            (size, size + rng.integers(0, 3)), density=rng.uniform(0.1, 0.9), rng=rng
        ).toarray()
        factor *= rng.choice([-1, 1], factor.shape) * 10 ** rng.uniform(-3, 3, (size, 1))
        A = factor @ factor.T
        consistent = rng.random() < 0.6
        b = A @ rng.normal(size=size) if consistent else rng.normal(size=size)
        try:
            with warnings.catch_warnings(action="ignore"):
                result = distbp.solve(A, b, method=method)
        except (InputError, NotConvergedError) as error:
            assert not consistent or method == "multilevel", error  # noqa: PT017
            continue
        solved += 1
        allowed = 1.01e-8 * np.linalg.norm(b) * result.converged + 1e-14 * np.linalg.norm(
            abs(A) @ abs(result.x)
        )
        assert np.linalg.norm(b - A @ result.x) <= allowed
    assert solved > 80


def test_the_public_matrices(data):
    paths = sorted((data / "matrices/spd").iterdir())
    assert paths
    for path in paths:
        A = distbp.read_matrix(path)
        b = A @ np.random.default_rng(0).standard_normal(A.shape[0])
        assert relative(b - A @ distbp.solve(A, b).x, b) <= 1e-8, path.name
    with pytest.warns(RuntimeWarning, match="float64"):
        distbp.solve(distbp.read_matrix(data / "matrices/spd/bloweybq.mtx.gz"), np.ones(10001))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("LFAT5_hypersparse.mtx", "inconsistent"),
        ("Trec4.mtx", "not square"),
        ("cholmod_c.mtx", "complex"),
        ("full_symmetric.mtx", "indefinite"),
        ("jagmesh7.mtx", "indefinite"),
        ("saylr3.mtx", "negative definite"),
        ("tuma2.mtx.gz", "zero diagonal"),
        ("west0479.mtx", "not symmetric"),
        ("young1c.mtx", "complex"),
        ("zenios.mtx", "zero diagonal"),
    ],
)
def test_the_awkward_public_matrices(data, name, cause):
    def run():
        A = distbp.read_matrix(data / "matrices/awkward" / name)
        distbp.solve(A, np.ones(A.shape[0]))

    with pytest.raises(InputError, match=cause):
        run()


@fast_methods
@pytest.mark.parametrize("seed", range(4))
def test_a_laplacian_in_single_precision(method, seed):
    rng = np.random.default_rng(seed)
    weights = sp.random_array((60, 60), density=0.1, rng=rng, dtype=np.float32)
    A, b = laplacian(weights + weights.T), rng.normal(size=60).astype(np.float32)
    b -= b.mean()
    x = distbp.solve(A, b, method=method).x
    assert relative(b - A.astype(float) @ x, b) <= 1e-8
    np.testing.assert_allclose(x - x.mean(), np.linalg.pinv(A.toarray().astype(float), 1e-5) @ b, atol=1e-4)
    with pytest.raises(InputError, match="inconsistent"):
        distbp.solve(A, b + 1, method=method)


def test_a_shift_near_the_rounding_of_single_precision_is_still_a_shift():
    A = (grid_laplacian(6) + 2.0**-20 * sp.eye_array(36)).astype(np.float32)
    np.testing.assert_allclose(distbp.solve(A, np.ones(36)).x, 2**20)


@pytest.mark.parametrize("size", [10, 12, 13])
def test_hilbert_matrices_get_a_backward_stable_answer(size):
    A, b = 1 / (np.add.outer(range(size), range(size)) + 1), np.ones(size)
    with pytest.warns(RuntimeWarning, match="float64"):
        x = distbp.solve(A, b, rtol=1e-12).x
    assert relative(b - A @ x, A @ abs(x)) < 1e-15


def test_a_diagonal_beyond_the_range_of_float64_is_refused():
    assert distbp.solve(np.diag([1e-150, 1e150]), [1, 1]).x == pytest.approx([1e150, 1e-150])
    with pytest.raises(InputError, match="rescale"):
        distbp.solve(np.diag([1e-300, 1e300]), [1, 1])
