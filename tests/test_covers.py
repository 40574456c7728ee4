"""The theory of covers and computation trees, held against the solver's own sweeps."""

import numpy as np
import pytest
import scipy.sparse as sp

import distbp
from distbp import InputError, NotConvergedError, covers
from distbp.gaussian.matrix.checks import check_matrix
from distbp.gaussian.methods.relaxation.messages import Messages

FOUR = np.array([[0, 1, -1, -1], [1, 0, -1, 0], [-1, -1, 0, -1], [-1, 0, -1, 0]])
seeds = pytest.mark.parametrize("seed", range(4))


def random_problem(seed, radius, size=6):
    """A matrix with mixed signs and the given spectral radius of |R|, and a right-hand side."""
    rng = np.random.default_rng(seed)
    R = np.triu(rng.normal(size=(size, size)) * (rng.random((size, size)) < 0.8), 1)
    R = (R + R.T) * radius / np.linalg.eigvalsh(abs(R + R.T)).max()
    root = rng.uniform(0.5, 2, size)
    return (np.eye(size) - R) * np.outer(root, root), rng.normal(size=size)


def least_eigenvalue(A):
    return np.linalg.eigvalsh(sp.csr_array(A).toarray())[0]


def messages_of(A, c, sweep):
    messages = Messages(check_matrix(A, minors=False).local, sweep)
    messages.restart(float(c), 0.0)
    return messages


def beliefs(messages, b, sweeps):
    x = np.zeros(len(b))
    for _ in range(sweeps):
        messages.sweep(b, np.empty(0), x)
    return x


def cavities(messages, c):
    """P_i, and P_i - a_ji for every edge."""
    holders = np.repeat(np.arange(messages.matrix.size), np.diff(messages.starts))
    P = messages.matrix.diagonal + np.bincount(holders, messages.alpha)
    return P, P[holders] - messages.alpha / c


@seeds
@pytest.mark.parametrize("k", [1, 2, 5])
def test_a_cover_commutes_with_lifting_and_projecting(seed, k):
    A, v = random_problem(seed, 1.1)
    cover, w = covers.random_cover(A, k, seed=seed), np.random.default_rng(0).normal(size=6 * k)
    assert (cover.nnz, (cover != cover.T).nnz) == (k * np.count_nonzero(A), 0)
    np.testing.assert_allclose(cover @ covers.lift(v, k), covers.lift(A @ v, k))
    np.testing.assert_allclose(covers.project(cover @ w, k), A @ covers.project(w, k))
    assert (cover != covers.random_cover(A, k, seed=seed)).nnz == 0
    assert k == 1 or (cover != covers.random_cover(A, k, seed=seed + 1)).nnz


def test_the_double_cover_of_a_definite_matrix_can_be_indefinite():
    A = 0.4 * np.eye(3) + 0.6
    expected = [-0.2, 0.4, 0.4, 1.6, 1.6, 2.2]
    np.testing.assert_allclose(np.linalg.eigvalsh(covers.double_cover(A).toarray()), expected)


@seeds
@pytest.mark.parametrize("c", [1, 3, -2])
def test_two_parallel_sweeps_are_one_sequential_sweep_of_the_double_cover(seed, c):
    A, b = random_problem(seed, 0.9)
    on_cover = beliefs(messages_of(covers.double_cover(A), c, "sequential"), covers.lift(b, 2), 3)
    np.testing.assert_allclose(on_cover[:6], beliefs(messages_of(A, c, "parallel"), b, 5))
    np.testing.assert_allclose(on_cover[6:], beliefs(messages_of(A, c, "parallel"), b, 6))


@seeds
def test_two_jacobi_sweeps_are_one_gauss_seidel_sweep_of_the_double_cover(seed):
    def after(sweeps, method, A, b):
        with pytest.raises(NotConvergedError) as caught:
            distbp.solve(A, b, method=method, maxiter=sweeps)
        return caught.value.result.x

    A, b = random_problem(seed, 0.6)
    on_cover = after(3, "gauss-seidel", covers.double_cover(A), covers.lift(b, 2))
    np.testing.assert_allclose(on_cover, np.concatenate([after(k, "jacobi", A, b) for k in (5, 6)]))


@seeds
def test_fixed_points_lift_to_covers_even_indefinite_ones(seed):
    A, b = np.eye(4) + 0.45 * FOUR, np.random.default_rng(seed).normal(size=4)
    cover = covers.random_cover(A, 3, seed=seed) if seed else covers.witness(A)
    base, lifted = messages_of(A, 3, "sequential"), messages_of(cover, 3, "parallel")
    x = beliefs(base, b, 1000)
    np.testing.assert_allclose(x, np.linalg.solve(A, b))
    # Slots follow the off-diagonal entries row by row.
    slot = np.zeros((4, 4), int)
    slot[FOUR != 0] = range(np.count_nonzero(FOUR))
    rows, columns = np.nonzero(cover.toarray() - np.eye(cover.shape[0]))
    origins, k = slot[rows % 4, columns % 4], cover.shape[0] // 4
    lifted.alpha[:], lifted.beta[:] = base.alpha[origins], base.beta[origins]
    np.testing.assert_allclose(beliefs(lifted, covers.lift(b, k), 1), covers.lift(x, k))
    np.testing.assert_allclose([lifted.alpha, lifted.beta], [base.alpha[origins], base.beta[origins]])


@seeds
def test_a_witness_exists_exactly_where_the_matrix_is_not_walk_summable(seed):
    A, v = random_problem(seed, 1.02)
    cover = covers.witness(A)
    np.testing.assert_allclose(cover @ covers.lift(v, 2), covers.lift(A @ v, 2))
    assert least_eigenvalue(cover) < 0
    A, _ = random_problem(seed, 0.98)
    assert min(least_eigenvalue(covers.random_cover(A, 4, seed=k)) for k in range(10)) > 0
    with pytest.raises(InputError, match="walk-summable"):
        covers.witness(A)


@seeds
@pytest.mark.parametrize("c", [1, 2.5, 0.8, -2])
def test_eliminating_the_computation_tree_gives_the_roots_belief(seed, c):
    A, b = random_problem(seed, 0.8)
    tree, messages = covers.computation_tree(A, 3, root=2, c=c), messages_of(A, c, "parallel")
    mean, inverse = beliefs(messages, b, 4)[2], np.linalg.inv(tree.matrix.toarray())
    assert inverse[0, 0] == pytest.approx(messages.variances[2])
    assert inverse[0] @ (tree.weights * b[tree.nodes]) == pytest.approx(mean)
    assert tree.least_eigenvalue == pytest.approx(least_eigenvalue(tree.matrix))


@pytest.mark.parametrize(
    ("p", "c", "fails"), [(0.3, 1, False), (0.49, 1, True), (0.6, 2, True), (0.49, 3, False)]
)
def test_precision_messages_fall_while_the_trees_stay_definite(p, c, fails):
    A = np.eye(4) + p * FOUR
    messages = messages_of(A, c, "parallel")
    for depth in range(1, 8):
        before = messages.alpha.copy()
        messages.sweep_precisions()
        definite = min(covers.computation_tree(A, depth, root=i, c=c).least_eigenvalue for i in range(4)) > 0
        assert not messages.broken
        assert (messages.alpha <= before).all()
        assert definite == (cavities(messages, c)[0].min() > 0)
        if not definite:
            break
    assert definite != fails


@seeds
def test_the_safe_weight_keeps_every_tree_definite(seed):
    A, _ = random_problem(seed, 1.5)
    diagonal = np.diag(A)
    c = 4 * ((A**2 / np.outer(diagonal, diagonal)).sum(axis=0) - 1).max()
    messages = messages_of(A, c, "parallel")
    for _ in range(200):
        messages.sweep_precisions()
        assert (cavities(messages, c)[0] >= diagonal / 2).all()
    assert all(covers.computation_tree(A, depth, c=c).least_eigenvalue > 0 for depth in range(6))


@seeds
@pytest.mark.parametrize("c", [-1, -5, -0.1])
def test_a_negative_weight_keeps_every_precision_positive(seed, c):
    messages = messages_of(random_problem(seed, 1.5)[0], c, "parallel")
    for _ in range(200):
        messages.sweep_precisions()
        assert min(part.min() for part in cavities(messages, c)) > 0


def test_diagonal_loading_solves_what_plain_min_sum_cannot():
    A, b = np.eye(4) + 0.45 * FOUR, np.ones(4)
    result = covers.diagonal_loading(A, b)
    np.testing.assert_allclose(result.x, np.linalg.solve(A, b), rtol=1e-6)
    assert result.iterations > distbp.solve(A, b, method="min-sum").iterations
    for options in ({"loading": 0}, {"maxiter": 10}):
        with pytest.raises(NotConvergedError):
            covers.diagonal_loading(A, b, **options)


@pytest.mark.parametrize(
    "call",
    [
        lambda A: covers.random_cover(A, 0),
        lambda A: covers.project(np.ones(5), 2),
        lambda A: covers.computation_tree(A, 2, root=4),
        lambda A: covers.computation_tree(A, 2, c=0),
        lambda A: covers.computation_tree(A, 100, c=2),
    ],
)
def test_faulty_arguments_are_refused(call):
    with pytest.raises(InputError):
        call(np.eye(4) + 0.3 * FOUR)
