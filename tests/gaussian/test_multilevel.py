import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import cg, spsolve
from threadpoolctl import threadpool_limits

import distbp
from distbp import gallery
from distbp.gaussian.methods.multigrid import cycle, distribution

SIZES = {"poisson3d": 17, "powerlaw": 12_000, "elastic2d": 50, "elastic3d": 11}
FAMILIES = [name for name in gallery.FAMILIES if name != "matern"]


def solve(A, b, **options):
    return distbp.solve(A, b, method="multilevel", **options)


def residual(A, x, b):
    return np.linalg.norm(b - A @ x) / np.linalg.norm(b)


def laplacian(rows, columns, size):
    links = sp.csr_array((np.ones(len(rows)), (rows, columns)), shape=(size, size))
    return sp.csr_array(sp.csgraph.laplacian(links + links.T))


@pytest.mark.parametrize("blocks", [1, 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_converges_in_few_iterations(family, blocks):
    A, b = gallery.linear_problem(family, SIZES.get(family, 101))
    result = solve(A, b, blocks=blocks)
    assert residual(A, result.x, b) <= 1e-8
    assert result.iterations <= 42


@pytest.mark.parametrize("family", ["poisson2d", "membrane", "thinplate", "mesh"])
def test_iterations_stay_flat_as_the_grid_grows(family):
    small, large = (solve(*gallery.linear_problem(family, side)).iterations for side in (70, 280))
    assert large <= small + 4


@pytest.mark.parametrize(
    ("family", "size", "blocks"), [("poisson2d", 301, 64), ("thinplate", 154, 2), ("thinplate", 200, 16)]
)
def test_blocks_add_at_most_two_iterations(family, size, blocks):
    A, b = gallery.linear_problem(family, size)
    assert solve(A, b, blocks=blocks).iterations <= solve(A, b).iterations + 2


@pytest.mark.parametrize(("family", "size"), [("poisson3d", 32), ("thinplate", 121)])
def test_the_rows_left_over_at_the_edge_of_a_grid_add_at_most_two_iterations(family, size):
    counts = [solve(*gallery.linear_problem(family, size + more)).iterations for more in range(3)]
    assert max(counts) <= min(counts) + 2


@pytest.mark.parametrize("family", ["jump2d", "thinplate"])
@pytest.mark.parametrize(("side", "blocks"), [(1, 1), (3, 9), (14, 5), (25, 40)])
def test_any_blocks_give_the_direct_solution(family, side, blocks):
    A, b = gallery.linear_problem(family, side)
    A = A + 1e-3 * sp.eye_array(len(b))
    x = solve(A, b, blocks=blocks, partitioner="random", rtol=1e-9).x
    expected = spsolve(A.tocsc(), b)
    assert np.linalg.norm(x - expected) <= 1e-6 * np.linalg.norm(expected)


@pytest.mark.parametrize("family", ["thinplate", "aniso2d"])
def test_smoothed_interpolation_on_renumbered_blocks(family):
    A, b = gallery.linear_problem(family, 130)
    order = np.random.default_rng(6).permutation(len(b))
    shuffled = solve(A[order][:, order], b[order], blocks=3)
    assert residual(A, shuffled.x[np.argsort(order)], b) <= 1e-8
    assert shuffled.iterations <= 1.5 * solve(A, b, blocks=3).iterations


def holders(solver):
    return [int(line.split()[3]) for line in repr(solver).splitlines()[2:]]


@pytest.mark.parametrize(("family", "least"), [("jump2d", 600), ("thinplate", 3000)])
def test_levels_move_to_fewer_blocks_step_by_step(family, least, monkeypatch):
    monkeypatch.setattr(distribution, "_LEAST_ENTRIES", least)
    A, b = gallery.linear_problem(family, 90)
    solver = distbp.Solver(A, method="multilevel", blocks=24)
    assert len(set(holders(solver))) >= 3
    columns = np.column_stack([b, *np.random.default_rng(0).random((3, len(b)))])
    result = solver.solve(columns)
    assert np.abs(result.x - spsolve(A.tocsc(), columns)).max() <= 1e-6 * np.abs(result.x).max()
    assert result.iterations <= solve(A, columns).iterations + 4


@pytest.mark.parametrize(("blocks", "least"), [(2, 800), (2, 10**6), (7, 100), (20, 800)])
def test_a_correction_that_the_coarse_level_hands_up_is_the_one_that_neighbours_would_send(
    blocks, least, monkeypatch
):
    monkeypatch.setattr(distribution, "_LEAST_ENTRIES", least)
    A, b = gallery.jump2d(90)
    A = A + sp.diags_array(9 * A.diagonal() * (np.arange(len(b)) // 90 == 30))
    inheriting = solve(A, b, blocks=blocks, partitioner="contiguous")

    def nothing(*_):
        yield from ()
        return cycle.NOTHING_INHERITED

    monkeypatch.setattr(distribution, "inherited", nothing)
    sending = solve(A, b, blocks=blocks, partitioner="contiguous")
    assert np.abs(inheriting.x - sending.x).max() <= 1e-11 * np.abs(sending.x).max()
    fewer, more = (sum(block.messages for block in each.block_stats) for each in (inheriting, sending))
    assert fewer < more


def test_a_deep_hierarchy_on_many_blocks_visits_no_level_more_than_twice(monkeypatch):
    monkeypatch.setattr(distribution, "_LEAST_ENTRIES", 30)
    A, b = gallery.poisson2d(250)
    solver = distbp.Solver(A, method="multilevel", blocks=12)
    assert [line.split()[4] for line in repr(solver).splitlines()[3:6]] == ["2"] * 3
    result = solver.solve(b)
    assert residual(A, result.x, b) <= 1e-8
    assert result.iterations <= solve(A, b).iterations + 2


def test_many_blocks_send_at_most_20_messages_each_an_iteration():
    result = solve(*gallery.poisson2d(200), blocks=128)
    assert np.mean([block.messages for block in result.block_stats]) <= 20 * result.iterations


@pytest.mark.parametrize("least", [100, 60_000])
def test_a_block_whose_nodes_are_all_left_out_of_the_coarse_level(least, monkeypatch):
    monkeypatch.setattr(distribution, "_LEAST_ENTRIES", least)
    for family in ("membrane", "thinplate"):
        A, b = gallery.linear_problem(family, 60)
        A = A + sp.diags_array(1e4 * (np.arange(3600) < 1300))
        for blocks in (3, 20):
            assert residual(A, solve(A, b, blocks=blocks, partitioner="contiguous").x, b) <= 1e-8


@pytest.mark.parametrize("blocks", [1, 4])
@pytest.mark.parametrize("family", ["jump2d", "aniso2d", "thinplate"])
def test_the_fixed_cycle_is_linear_symmetric_and_positive(family, blocks):
    A = gallery.linear_problem(family, 90).matrix()
    M = distbp.Solver(A, method="multilevel", blocks=blocks).aspreconditioner()
    basis = np.random.default_rng(0).standard_normal((A.shape[0], 6))
    basis[:, 0] = A @ np.ones(A.shape[0])
    images = M @ basis
    gram = basis.T @ images
    scale = np.sqrt(np.outer(np.diag(gram), np.diag(gram)))
    assert np.abs((gram - gram.T) / scale).max() < 1e-9
    assert np.linalg.eigvalsh(gram / scale).min() > 0
    assert residual(M, basis[:, 1] - 2 * basis[:, 2], images[:, 1] - 2 * images[:, 2]) < 1e-9
    assert cg(A, basis[:, 1], M=M, rtol=1e-8, maxiter=70)[1] == 0


@pytest.mark.parametrize("blocks", [1, 2, 7])
def test_a_cycle_whose_coarse_level_keeps_every_node_is_the_inverse(blocks):
    A, b = gallery.thinplate(12)
    M = distbp.Solver(A, method="multilevel", blocks=blocks).aspreconditioner()
    assert residual(A, M @ b, b) < 1e-9


@pytest.mark.parametrize(
    ("options", "least"), [({}, 0.05), ({"blocks": 4}, 0.05), ({"blocks": 9, "partitioner": "random"}, 0)]
)
def test_the_spectrum_of_the_fixed_cycle_lies_between_0_and_2(options, least):
    A = gallery.aniso2d((4, 300)).matrix()
    solver = distbp.Solver(A, method="multilevel", **options)
    assert repr(solver).count("aggregates") >= 2
    factor = np.linalg.cholesky(A.toarray())
    spectrum = np.linalg.eigvalsh(factor.T @ (solver.aspreconditioner() @ factor))
    assert least < spectrum[0] < spectrum[-1] < 2


def test_a_nan_does_not_spoil_later_applications_of_the_cycle():
    A, b = gallery.poisson2d(60)
    M = distbp.Solver(A, method="multilevel").aspreconditioner()
    before = M @ b
    M @ np.full(len(b), np.nan)
    assert np.array_equal(M @ b, before)


def test_the_history_follows_the_true_residual():
    A, b = gallery.mesh(50)
    with pytest.raises(distbp.NotConvergedError) as failure:
        solve(A, b, blocks=3, maxiter=7)
    result = failure.value.result
    assert result.history[-1].residual == pytest.approx(residual(A, result.x, b), rel=1e-8)


def test_new_values_and_a_warm_start():
    A, b = gallery.shuffled2d(80)
    with distbp.Solver(A, method="multilevel", blocks=2) as solver:
        first = solver.solve(b)
        B = A + 1e-7 * sp.eye_array(len(b))
        solver.update(B)
        second = solver.solve(b, x0=first.x)
    assert residual(B, second.x, b) <= 1e-8
    assert second.iterations < first.iterations


@pytest.mark.parametrize("c", [1, 3, 1e6])
def test_a_given_c_is_used(c):
    A, b = gallery.thinplate(40)
    result = solve(A, b, c=c)
    assert residual(A, result.x, b) <= 1e-8
    assert result.history[3].residual != solve(A, b).history[3].residual


@pytest.mark.parametrize("blocks", [1, 3])
def test_precise_observations(blocks):
    A = gallery.membrane(120).matrix()
    L = A - sp.diags_array(A.sum(axis=1))
    rng = np.random.default_rng(1)
    precision = np.zeros(L.shape[0])
    precision[rng.choice(len(precision), 12)] = 1e8
    A, b = L + sp.diags_array(precision), precision * rng.normal(280, 5, len(precision))
    expected = spsolve(A.tocsc(), b)
    assert np.abs(solve(A, b, blocks=blocks).x / expected - 1).max() < 1e-5


def test_badly_scaled_unknowns_cost_few_more_iterations():
    A, b = gallery.poisson2d(80)
    D = sp.diags_array(10 ** np.random.default_rng(2).uniform(-50, 50, len(b)))
    result = solve(D @ A @ D, D @ b, blocks=2)
    assert residual(A, D @ result.x, b) < 1e-5
    assert result.iterations <= 25


@pytest.mark.parametrize("blocks", [1, 3])
def test_a_consistent_singular_system_that_is_no_laplacian(blocks):
    A = gallery.membrane(50).matrix()
    L = A - sp.diags_array(A.sum(axis=1))
    rng = np.random.default_rng(3)
    D = sp.diags_array(rng.uniform(0.9, 1.1, 2500))
    A = D @ L @ D
    b = A @ rng.standard_normal(2500)
    assert residual(A, solve(A, b, blocks=blocks).x, b) <= 1e-8


@pytest.mark.parametrize("blocks", [1, 3])
@pytest.mark.parametrize("shift", [0.006, 0.3, 2.5])
def test_an_indefinite_matrix_is_named(shift, blocks):
    A, b = gallery.poisson2d(60)
    with pytest.raises(distbp.InputError, match="indefinite"):
        solve(A - shift * sp.eye_array(len(b)), b, blocks=blocks)


def test_an_expander_gets_coarse_levels_only_when_it_needs_them():
    A, b = gallery.powerlaw(12_000)
    with distbp.Solver(A, method="multilevel") as solver:
        solver.solve(b)
        assert "aggregates" not in repr(solver)
    links = sp.triu(A, 1).tocoo()
    tail = np.arange(11_999, 14_999)
    A = laplacian(np.append(links.row, tail), np.append(links.col, tail + 1), 15_000) + 1e-6 * sp.eye_array(
        15_000
    )
    b = np.random.default_rng(4).standard_normal(15_000)
    with distbp.Solver(A, method="multilevel") as solver:
        assert "aggregates" not in repr(solver)
        result = solver.solve(b)
        assert "aggregates" in repr(solver)
    assert residual(A, result.x, b) <= 1e-8
    assert result.iterations < 150


def test_the_kind_of_hierarchy_follows_a_trial_on_patches():
    line = sp.diags_array([-1.0, 1], offsets=[0, 1], shape=(13, 14))
    stiff, mass = line.T @ line, abs(line.T @ line) / 6 + sp.diags_array(abs(line).sum(axis=0)) / 6
    bricks = sp.kron(sp.kron(stiff, mass) + sp.kron(mass, stiff), mass) + 30 * sp.kron(
        sp.kron(mass, mass), stiff
    )
    curl = sp.hstack([sp.kron(line, sp.eye_array(13)), -sp.kron(sp.eye_array(13), line)])
    for A, kind in [
        (bricks + 1e-3 * sp.eye_array(14**3), "  aggregates"),
        (gallery.matern(50).matrix(), "  smoothed aggregates"),
        (curl.T @ curl + 1e-3 * sp.eye_array(curl.shape[1]), "  smoother alone"),
    ]:
        b = np.cos(np.arange(A.shape[0]))
        with distbp.Solver(A, method="multilevel") as solver:
            assert residual(A, solver.solve(b).x, b) <= 1e-8
            assert repr(solver).splitlines()[2].endswith(kind)


def test_a_star_and_a_matrix_without_negative_links():
    n = 5000
    star = laplacian(np.zeros(n - 1, int), np.arange(1, n), n) + 1e-3 * sp.eye_array(n)
    b = np.random.default_rng(5).standard_normal(n)
    for A in (star, sp.diags_array([1.0, 4.0, 1.0], offsets=[-1, 0, 1], shape=(n, n))):
        for blocks in (1, 3):
            result = solve(A, b, blocks=blocks)
            assert residual(A, result.x, b) <= 1e-8
            assert result.iterations < 30


@pytest.mark.parametrize(("family", "size"), [("poisson2d", (900, 90)), ("thinplate", 60)])
def test_actors_give_the_bits_of_this_process(cluster, family, size):
    A, b = gallery.linear_problem(family, size)
    with threadpool_limits(2):
        here = solve(A, b, workers=0, blocks=3)
    assert np.array_equal(solve(A, b, cluster=cluster, blocks=3).x, here.x)
