"""The exact passes against dense algebra, for any cut into blocks."""

import tracemalloc
from contextlib import closing, contextmanager

import numpy as np
import pytest
import scipy.sparse as sp

import distbp
from distbp import gallery
from distbp.gaussian.deployment import Deployment, resident
from distbp.gaussian.errors import IndefiniteError
from distbp.gaussian.matrix.checks import check_matrix
from distbp.gaussian.matrix.sources import InMemory
from distbp.gaussian.methods.cholesky.factor import Factor
from distbp.gaussian.options import SolveOptions
from distbp.gaussian.variances.exact import Factored
from distbp.runtime.run import Run
from partitioners.ordering import dissection


def random_spd(size, degree, seed, hubs=0):
    rng = np.random.default_rng(seed)
    edges = sp.random_array((size, size), density=min(1, degree / size), rng=rng).tolil()
    edges[:hubs] = rng.random((hubs, size))
    edges = sp.csr_array(edges)
    edges.data -= 0.5
    edges = edges + edges.T
    return sp.csr_array(edges + sp.diags_array(2 * abs(edges.diagonal()) + abs(edges).sum(axis=1) + 0.1))


def path_laplacian(size):
    steps = sp.diags_array([-1.0, 1.0], offsets=[0, 1], shape=(size - 1, size))
    return steps.T @ steps


def grid_laplacian(side):
    return sp.csr_array(sp.kronsum(path_laplacian(side), path_laplacian(side)))


MATRICES = {
    "one node": lambda: np.array([[4.0]]),
    "diagonal": lambda: sp.diags_array(np.arange(1.0, 8)),
    "chain": lambda: path_laplacian(90) + 0.1 * sp.eye_array(90),
    "forest": lambda: random_spd(200, 0.4, 1),
    "sparse": lambda: random_spd(400, 2, 2),
    "dense": lambda: random_spd(150, 150, 3),
    "hubs": lambda: random_spd(400, 1, 4, hubs=3),
    "thinplate": lambda: gallery.thinplate((23, 19)).matrix(),
    "cube": lambda: gallery.poisson3d((9, 8, 7)).matrix(),
}


@contextmanager
def factorised(A, **keywords):
    options = SolveOptions.parse(keywords)
    factor = Deployment("exact", InMemory(check_matrix(A)), options, inverse=True)
    with Run(options) as run, closing(factor):
        factor.place(run, "")
        factor.set_up(run)
        yield factor, run


def roundings_from_singular(block, _):
    return resident(block).method.roundings_from_singular(block)


def exponent(block, _):
    return resident(block).operator.exponent


def solved(block, payload):
    return resident(block).method.subtree.solve(block, *payload)


def substitute(factor, b, run, sample=False):
    factor.set_up(run)
    parts = factor.run(solved, lambda k: (b[factor.distribution.nodes(k)], sample), run)
    return factor.distribution.assemble(parts)


def check_against_dense(A, **keywords):
    dense = sp.csr_array(A).toarray()
    inverse, size = np.linalg.inv(dense), len(dense)
    b = np.random.default_rng(0).standard_normal((size, 3))
    with factorised(A, **keywords) as (factor, run):
        found = Factored(factor, run).invert(covariances=True)
        variances, covariances = found.values, found.covariances
        unit = 2.0 ** (-factor.run(exponent, lambda _: None, run)[0] / 2)
        root = unit * substitute(factor, np.eye(size), run, sample=True)
        close = {"rtol": 1e-9, "atol": 1e-11 * inverse.max()}
        np.testing.assert_allclose(Factored(factor, run).solve(b), inverse @ b, **close)
        np.testing.assert_allclose(Factored(factor, run).solve(b[:, :1]), inverse @ b[:, :1], **close)
    np.testing.assert_allclose(variances, inverse.diagonal(), rtol=1e-9)
    np.testing.assert_allclose(covariances.toarray(), inverse * (dense != 0), **close)
    np.testing.assert_allclose(root @ root.T, inverse, **close)
    assert covariances.nnz == np.count_nonzero(dense)
    assert found.log_det == pytest.approx(np.linalg.slogdet(dense)[1], rel=1e-10, abs=1e-10)


@pytest.mark.parametrize("blocks", [1, 2, 3, 11])
@pytest.mark.parametrize("name", MATRICES)
def test_every_pass_matches_dense_algebra(name, blocks):
    check_against_dense(MATRICES[name](), blocks=blocks)


@pytest.mark.parametrize("seed", range(20))
def test_any_partition_gives_the_same_answers(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.integers(2, 70))
    A = random_spd(size, rng.uniform(0.3, 4), seed)
    check_against_dense(A, partitioner=rng.integers(0, rng.integers(1, 14), size))


def test_a_large_lattice_is_cut_along_level_sets(monkeypatch):
    monkeypatch.setattr(dissection, "_LARGE", 100)
    A = gallery.poisson2d((24, 50)).matrix()
    assert dissection.looks_like_lattice(A.indptr)
    check_against_dense(A, blocks=3)


def test_passes_can_run_under_supervision(monkeypatch):
    monkeypatch.setattr("distbp.gaussian.methods.cholesky.factor.LONG_WORK", 1000.0)
    check_against_dense(MATRICES["cube"](), blocks=3)


@pytest.mark.parametrize("blocks", [1, 4])
def test_scaling_changes_nothing(blocks):
    A = MATRICES["thinplate"]()
    scale = 10 ** np.random.default_rng(0).uniform(-50, 50, A.shape[0])
    variances = distbp.variances(sp.diags_array(scale) @ A @ sp.diags_array(scale), blocks=blocks).values
    np.testing.assert_allclose(variances * scale**2, np.linalg.inv(A.toarray()).diagonal(), rtol=1e-8)


@pytest.mark.parametrize("blocks", [1, 5])
@pytest.mark.parametrize("seed", range(6))
def test_singular_matrices_are_recognised_and_solved(seed, blocks):
    rng = np.random.default_rng(seed)
    root = sp.random_array((60 - seed * 5 - 1, 60), density=0.3, rng=rng)
    L = grid_laplacian(12) * rng.random()
    for A in (root.T @ root, L @ L, sp.block_diag([L, L, root.T @ root])):
        b = A @ rng.standard_normal(A.shape[0])
        with factorised(A, blocks=blocks) as (factor, run):
            assert (
                factor.run(roundings_from_singular, lambda _: None, run)[0] == 0 or check_matrix(A).null_space
            )
            assert np.linalg.norm(A @ substitute(factor, b[:, None], run)[:, 0] - b) < 1e-9 * np.linalg.norm(
                b
            )


@pytest.mark.parametrize("blocks", [1, 3])
@pytest.mark.parametrize(
    "A",
    [
        np.array([[1.0, 1, 0], [1, 1, 1], [0, 1, 1]]),
        np.array([[1.0, 1, 1], [1, 1, -1], [1, -1, 1]]),
        grid_laplacian(15) - 1e-10 * sp.eye_array(225),
        grid_laplacian(15) - 0.7 * sp.eye_array(225),
    ],
)
def test_indefinite_matrices_are_named(A, blocks):
    with pytest.raises(IndefiniteError, match="indefinite"), factorised(A, blocks=blocks):
        pass


def test_the_forecast_covers_what_is_allocated():
    A = gallery.poisson3d((20, 20, 20)).matrix()
    # The first round loads the kernels.
    for _ in range(2):
        tracemalloc.start()
        with factorised(A) as (factor, run):
            Factored(factor, run).invert(covariances=False)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert 0.75 * factor.cost.memory < peak < 1.05 * factor.cost.memory


def test_a_factor_alone_solves_and_respects_its_work_limit():
    matrix = check_matrix(MATRICES["cube"]())
    b = np.arange(matrix.size, dtype=float)
    np.testing.assert_allclose(
        matrix.to_scipy() @ Factor.of(matrix.rows, matrix.diagonal).solve(b), b, atol=1e-9
    )
    assert Factor.of(matrix.rows, matrix.diagonal, work_limit=1e4) is None
