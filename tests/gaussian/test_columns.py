"""Several right-hand sides that go through the kernels together."""

import numpy as np
import pytest
import scipy.sparse as sp

import distbp
from distbp import gallery
from distbp.gaussian.methods import krylov
from distbp.gaussian.methods.multigrid.cycle import Level


def problem(family, size, count):
    A, b = gallery.linear_problem(family, size)
    return A, np.random.default_rng(0).standard_normal((len(b), count))


def errors(X, expected):
    return np.linalg.norm(X - expected, axis=0) / np.linalg.norm(expected, axis=0)


def multilevel(A, B, **options):
    return distbp.solve(A, B, method="multilevel", workers=0, **options)


@pytest.mark.parametrize("blocks", [1, 3])
@pytest.mark.parametrize("count", [2, 5, 17])
@pytest.mark.parametrize("family", ["poisson2d", "thinplate"])
def test_multilevel_columns_match_dense_algebra(family, count, blocks):
    A, B = problem(family, 30, count)
    assert errors(multilevel(A, B, blocks=blocks).x, np.linalg.solve(A.toarray(), B)).max() < 1e-6


@pytest.mark.parametrize("blocks", [1, 3])
@pytest.mark.parametrize("family", ["shuffled2d", "aniso2d"])
def test_each_column_stops_where_it_would_alone(family, blocks):
    A, B = problem(family, 250 if blocks > 1 else 70, 5)
    B[:, 1] = A @ np.ones(len(B))
    B[:, 2] *= 1e30
    B[1:, 3] = 0.0
    with distbp.Solver(A, method="multilevel", workers=0, blocks=blocks, rtol=1e-5) as solver:
        alone = [solver.solve(b) for b in B.T]
        together = solver.solve(B)
    counts = [result.iterations for result in alone]
    assert min(counts) < max(counts) == together.iterations
    assert errors(together.x, np.column_stack([result.x for result in alone])).max() < 1e-11


def test_a_column_that_is_solved_exactly_leaves_the_others_going():
    grid, B = problem("poisson2d", 30, 4)
    A = sp.block_diag([grid, [[2.0]]], format="csr")
    B = np.vstack([B, np.ones(4)])
    B[:-1, 0] = 0.0
    assert errors(multilevel(A, B).x, np.linalg.solve(A.toarray(), B)).max() < 1e-6


def test_columns_go_on_from_their_starts():
    A, B = problem("poisson2d", 30, 6)
    expected = np.linalg.solve(A.toarray(), B)
    result = multilevel(A, B, x0=expected * (1 + 1e-5 * np.arange(6)), blocks=2)
    assert errors(result.x, expected).max() < 1e-6
    assert result.iterations < multilevel(A, B, blocks=2).iterations


def test_a_column_that_overflows_spoils_none(monkeypatch):
    A, B = problem("poisson2d", 30, 4)
    advance = Level.advance

    def overflowing(level, x, weights):
        sums = advance(level, x, weights)
        if x.shape == (level.matrix.size, 8):
            level.state.y[:, 0] = np.inf
        return sums

    def first_attempt(*arguments):
        x, status = yield from iterate(*arguments)
        attempts.append((x.copy(), status.reason))
        return x, status

    iterate, attempts = krylov.conjugate_gradients, []
    monkeypatch.setattr(Level, "advance", overflowing)
    monkeypatch.setattr("distbp.gaussian.methods.multigrid.method.conjugate_gradients", first_attempt)
    multilevel(A, B)
    x, reason = attempts[0]
    assert reason == "diverged"
    assert errors(x, np.linalg.solve(A.toarray(), B))[1:].max() < 1e-6


def test_an_indefinite_matrix_is_refused_with_many_columns():
    A, B = problem("poisson2d", 10, 4)
    with pytest.raises(distbp.InputError, match="definite"):
        multilevel(A - 0.3 * A.diagonal().min() * sp.eye_array(len(B)), B)


def test_columns_go_one_by_one_where_a_panel_would_not_fit(monkeypatch):
    A, B = problem("poisson2d", 100, 4)
    start, shapes = Level.start, set()
    monkeypatch.setattr(Level, "start", lambda level, r: (shapes.add(r.shape[1:]), start(level, r)))
    assert multilevel(A, B, memory_limit=400 * len(B)).converged
    assert shapes == {()}
    multilevel(A, B)
    assert shapes == {(), (8,)}


@pytest.mark.parametrize("blocks", [1, 3])
@pytest.mark.parametrize("count", [2, 8, 21, 129])
def test_exact_columns_match_dense_algebra(count, blocks):
    # Supernodes of every size: those of a grid, and a dense part that is large enough for BLAS.
    grid, _ = gallery.linear_problem("poisson3d", 8)
    rng = np.random.default_rng(count)
    dense = rng.standard_normal((120, 120))
    A = sp.block_diag([grid, dense @ dense.T + np.eye(120)], format="csr")
    links = sp.random_array(A.shape, density=2e-4, rng=rng)
    A = A + sp.csgraph.laplacian(links + links.T)
    B = np.asfortranarray(rng.standard_normal((A.shape[0], count)))
    result = distbp.solve(A, B, method="exact", workers=0, blocks=blocks)
    assert result.iterations == 1
    assert errors(result.x, np.linalg.solve(A.toarray(), B)).max() < 1e-11


@pytest.mark.parametrize("method", ["multilevel", "exact"])
def test_a_block_may_be_empty(method):
    A, B = problem("poisson2d", 20, 5)
    result = distbp.solve(A, B, method=method, workers=0, partitioner=np.repeat([0, 2], 200), blocks=3)
    assert errors(result.x, np.linalg.solve(A.toarray(), B)).max() < 1e-6


def test_the_residual_of_wide_columns_covers_every_component(monkeypatch):
    monkeypatch.setattr("distbp.gaussian.matrix.blocks._CACHE", 0)
    A = sp.block_diag([gallery.shuffled2d(9).matrix(), gallery.mesh(6).matrix()], format="csr")
    B = np.random.default_rng(0).standard_normal((A.shape[0], 30))
    with pytest.raises(distbp.NotConvergedError) as failure:
        distbp.solve(A, B, method="jacobi", x0=B / 9, maxiter=0)
    result = failure.value.result
    assert result.residual == pytest.approx(max(np.hypot.reduce(B - A @ result.x) / np.hypot.reduce(B)))
