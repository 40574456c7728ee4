import itertools
import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.spatial import Delaunay

from distbp import InputError, gallery
from distbp.gallery.counters import Stream, permute, uniform

SIZES = dict.fromkeys(gallery.FAMILIES, (13, 17)) | {
    "poisson3d": (5, 6, 7),
    "powerlaw": 221,
    "elastic3d": (4, 3, 3),
}


def path(n, ends):
    T = 2 * np.eye(n) - np.eye(n, k=1) - np.eye(n, k=-1)
    T[0, 0] = T[-1, -1] = ends
    return T


def kronecker_sum(first, second):
    return np.kron(first, np.eye(len(second))) + np.kron(np.eye(len(first)), second)


def dense(problem):
    return problem.matrix().toarray()


@pytest.mark.parametrize("name", gallery.FAMILIES)
def test_any_split_gives_the_same_positive_definite_system(name):
    problem = pickle.loads(pickle.dumps(gallery.linear_problem(name, SIZES[name], seed=3)))
    A, b = problem
    cuts = [0, 0, 1, 18, 19, 77, 140, problem.n - 1, problem.n, problem.n]
    parts = [problem.rows(start, stop) for start, stop in itertools.pairwise(cuts)]
    assert np.array_equal(sp.vstack([rows for rows, _ in parts]).toarray(), A.toarray())
    assert np.array_equal(np.concatenate([part for _, part in parts]), b)
    assert A.indices.dtype == np.int32
    assert sp.csr_array((A.data, A.indices, A.indptr)).has_canonical_format
    assert (A != A.T).nnz == 0
    assert np.linalg.eigvalsh(A.toarray())[0] > 0


@pytest.mark.parametrize("name", gallery.FAMILIES)
@pytest.mark.parametrize("side", [1, 2, 3])
def test_tiny_problems_are_positive_definite(name, side):
    assert np.linalg.eigvalsh(dense(gallery.linear_problem(name, side)))[0] > 1e-9


def test_stencils_match_kronecker_sums():
    y, x = path(4, 2), path(6, 2)
    assert np.array_equal(dense(gallery.poisson2d("4x6")), kronecker_sum(y, x))
    assert np.allclose(dense(gallery.aniso2d("4x6")), kronecker_sum(1e-3 * y, x), rtol=1e-15)
    assert np.array_equal(dense(gallery.poisson3d((3, 4, 6))), kronecker_sum(path(3, 2), kronecker_sum(y, x)))


def test_fields_add_the_same_observations_to_powers_of_the_laplacian():
    L = kronecker_sum(path(30, 1), path(40, 1))
    D = dense(gallery.membrane((30, 40))) - L
    assert np.array_equal(D, np.diag(np.diag(D) == 1))
    assert 0.03 < D.trace() / 1200 < 0.07
    assert np.array_equal(dense(gallery.thinplate((30, 40))), L @ L + D)


def test_jumps_use_harmonic_means_and_ground_one_side():
    A = dense(gallery.jump2d(20))
    left, right = -A[0, 1], -A[2, 3]
    assert -A[1, 2] == pytest.approx(2 / (1 / left + 1 / right))
    grounded = A.sum(axis=1) > 1e-9 * A.diagonal()
    assert np.array_equal(np.flatnonzero(grounded), np.arange(0, 400, 20))


def test_shuffled_grid_is_a_renumbered_poisson_problem():
    nodes = np.arange(99, dtype=np.int32)
    permute(5, 99, nodes)
    assert sorted(nodes) == list(range(99))
    assert np.abs(np.diff(nodes)).mean() > 20
    assert np.array_equal(
        dense(gallery.shuffled2d((9, 11), 5)), dense(gallery.poisson2d((9, 11)))[nodes][:, nodes]
    )


def test_mesh_matches_assembly_on_a_delaunay_triangulation():
    draws = uniform(1, Stream.JITTER, 0, 2 * 18 * 20).reshape(18, 20, 2)
    points = np.floor((0.05 + 0.9 * draws) * 2**20) / 2**20 + np.dstack(np.meshgrid(range(20), range(18)))
    points, K = points.reshape(-1, 2), np.zeros((360, 360))
    for triangle in Delaunay(points).simplices:
        corners = np.column_stack([np.ones(3), points[triangle]])
        gradients = np.linalg.inv(corners)[1:]
        K[np.ix_(triangle, triangle)] += abs(np.linalg.det(corners)) / 2 * gradients.T @ gradients
    inside = np.arange(360).reshape(18, 20)[3:-3, 3:-3].ravel()
    assert np.allclose(dense(gallery.mesh((12, 14), 1)), K[np.ix_(inside, inside)], atol=1e-9)


@pytest.mark.parametrize("cells", [(3, 2), (2, 1, 2)])
def test_a_body_stores_the_energy_of_a_uniform_strain(cells):
    d = len(cells)
    problem = gallery.linear_problem(f"elastic{d}d", cells)
    gradient = np.outer([0.3, -0.7, 0.2][:d], np.eye(d)[0])
    u = ((problem.coordinates(np.arange(problem.n // d)) + np.eye(d)[0]) @ gradient.T).ravel()
    strain = (gradient + gradient.T) / 2
    assert u @ dense(problem) @ u == pytest.approx(
        np.prod(cells) * (3 * strain.trace() ** 2 + 4 * (strain**2).sum())
    )


def test_powerlaw_has_hubs_and_four_edges_a_node():
    A = gallery.powerlaw(20_000).matrix()
    degrees, share = np.diff(A.indptr) - 1, (np.arange(20_000) + 10.0) ** -0.7
    assert np.allclose(A.sum(axis=1), 0.01)
    assert degrees.mean() == pytest.approx(8, rel=0.01)
    assert degrees[:50].sum() == pytest.approx(80_000 * share[:50].sum() / share.sum() + 200, rel=0.05)


def test_matern_has_the_asked_variance_and_range():
    covariance = np.linalg.inv(dense(gallery.matern(41, correlation_range=10, variance=3)))
    centre = 20 * 41 + 20
    assert covariance[centre, centre] == pytest.approx(3, rel=0.06)
    assert covariance[centre, centre + 10] / 3 == pytest.approx(0.14, abs=0.02)


def test_right_hand_side_is_standard_normal_and_follows_the_seed():
    b, other = (gallery.poisson2d(400, seed).rhs() for seed in (0, 1))
    moments = [b.mean(), b.var() - 1, (b**4).mean() / 3 - 1, (b[1:] * b[:-1]).mean(), (b * other).mean()]
    assert np.abs(moments).max() < 0.02


@pytest.mark.parametrize("name", sorted(set(gallery.FAMILIES) - {"powerlaw"}))
def test_a_few_rows_of_a_huge_problem_take_little_memory(name):
    problem = gallery.linear_problem(name, 465 if name.endswith("3d") else 10_000)
    problem.rows(0, 1)
    tracemalloc.start()
    rows, _ = problem.rows(99_000_000, 99_001_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (rows.diagonal(99_000_000) > 0).sum() == 1000
    assert peak < 20e6


def test_a_matrix_that_cannot_fit_is_refused(monkeypatch):
    monkeypatch.setattr("distbp.gallery.problem.usable_memory", lambda: 10**9)
    with pytest.raises(InputError, match=r"need at least 7\.6 GB"):
        gallery.membrane(10_000).matrix()


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("membrain", 10, "Did you mean 'membrane'"),
        ("poisson3d", "10x10", "3 dimensions"),
        ("poisson2d", "10x", "positive whole numbers"),
        ("poisson2d", 2.5, "positive whole numbers"),
        ("poisson2d", "100000x100000", "the limit is"),
    ],
)
def test_wrong_requests_name_the_cause(name, size, message):
    with pytest.raises(InputError, match=message):
        gallery.linear_problem(name, size)
