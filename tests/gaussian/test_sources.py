import json
import os

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import spsolve

import distbp
import partitioners
from distbp import gallery
from distbp.cli.main import main
from distbp.gaussian.methods.base import Method


def source_of(A, b, asked=None):
    A = sp.csr_array(A)

    def rows(start, stop):
        if asked is not None:
            asked.append((start, stop))
        return A[start:stop], b[start:stop]

    return distbp.RowSource(len(b), rows)


@pytest.fixture
def cut_by_cells(monkeypatch):
    """Partition as if the graph were too large to gather."""
    monkeypatch.setattr(Method, "whole_graph_entries", 0)


def residual(A, x, b):
    return np.linalg.norm(b - A @ x) / np.linalg.norm(b)


@pytest.mark.parametrize("partitioner", [None, "metis", "contiguous"])
@pytest.mark.parametrize(
    ("family", "size"), [("membrane", 100), ("thinplate", 40), ("shuffled2d", 95), ("powerlaw", 900)]
)
def test_a_gallery_problem_is_solved_in_its_own_numbering(family, size, partitioner, cut_by_cells):
    problem = gallery.linear_problem(family, size)
    A, b = problem
    result = distbp.solve(problem, blocks=3, partitioner=partitioner, method="multilevel")
    assert (result.method, result.blocks, result.converged) == ("multilevel", 3, True)
    assert result.residual == pytest.approx(residual(A, result.x, b), rel=1e-4)
    assert result.residual <= 1e-8


def test_moving_the_rows_of_a_shuffled_grid_cuts_the_traffic(cut_by_cells):
    def traffic(**options):
        result = distbp.solve(gallery.shuffled2d(150), blocks=4, gather=False, **options)
        assert result.x is None
        return sum(stats.bytes for stats in result.block_stats) / result.iterations

    assert traffic() < traffic(partitioner="contiguous") / 5


def test_no_call_asks_for_more_than_a_block():
    A, b = gallery.jump2d(40)
    asked = []
    assert residual(A, distbp.solve(source_of(A, b, asked), blocks=8).x, b) <= 1e-8
    assert max(stop - start for start, stop in asked) == 200


def test_a_given_b_and_start_follow_the_rows_when_they_move():
    A = gallery.shuffled2d(30).matrix()
    x = np.random.default_rng(0).standard_normal(900)
    result = distbp.solve(gallery.shuffled2d(30), A @ x, x0=x, blocks=3)
    assert result.iterations == 0
    assert np.array_equal(result.x, x)
    assert not distbp.solve(gallery.shuffled2d(30), np.zeros(900), blocks=3).x.any()


@pytest.mark.parametrize("options", [{}, {"blocks": 2}, {"blocks": 5}, {"blocks": 7}, {"method": "exact"}])
def test_shards_are_solved_on_any_number_of_blocks(tmp_path, options):
    A, b = gallery.mesh(30)
    distbp.write_shards(tmp_path / "system", A, b, blocks=partitioners.partition(A, 5))
    x = distbp.solve(tmp_path / "system", output=tmp_path / "x", **options).x
    assert isinstance(x, distbp.ShardedVector)
    assert residual(A, np.asarray(x), b) <= 1e-8
    assert residual(A, distbp.solve(tmp_path / "system", 2 * b, **options).x, 2 * b) <= 1e-8
    assert sorted(path.name for path in tmp_path.iterdir()) == ["system", "x"]


def test_repeated_ids_are_refused(tmp_path):
    distbp.write_shards(tmp_path / "system", *gallery.poisson2d(2), blocks=[1, 0, 1, 0])
    np.save(tmp_path / "system" / "ids-00000.npy", [1, 1])
    with pytest.raises(distbp.InputError, match="no row has the id 3"):
        distbp.solve(tmp_path / "system", blocks=2)


def test_a_folder_with_anything_else_in_it_is_never_replaced(tmp_path):
    A, b = gallery.poisson2d(10)
    distbp.write_shards(tmp_path / "system", A, blocks=3)
    distbp.write_shards(tmp_path / "system", A, b, blocks=2)
    with pytest.raises(distbp.InputError, match="holds something other"):
        distbp.solve(tmp_path / "system", output=tmp_path / "system")
    (tmp_path / "system" / "notes.txt").write_text("mine")
    with pytest.raises(distbp.InputError, match="holds something other"):
        distbp.write_shards(tmp_path / "system", A, blocks=2)
    assert residual(A, distbp.solve(tmp_path / "system").x, b) <= 1e-8


@pytest.mark.parametrize("blocks", [1, 2])
def test_an_unfinished_solution_leaves_an_earlier_one_alone(tmp_path, blocks):
    options = {"output": tmp_path / "x", "blocks": blocks, "method": "multilevel"}
    finished = distbp.solve(gallery.poisson2d(40), **options).x.gather()
    with pytest.raises(distbp.NotConvergedError, match="maxiter") as failure:
        distbp.solve(gallery.poisson2d(40), maxiter=2, **options)
    assert failure.value.result.x.folder.name == "x.partial"
    assert np.array_equal(distbp.ShardedVector(tmp_path / "x").gather(), finished)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "format version 2"),
        ({"starts": [0, 40, 100]}, "shape"),
        ({"starts": [1, 100]}, "rise from 0"),
        ({"starts": [0, 50, 99, 100]}, "missing"),
    ],
)
def test_a_wrong_manifest_is_named(tmp_path, change, message):
    distbp.write_shards(tmp_path / "system", *gallery.poisson2d(10), blocks=2)
    manifest = tmp_path / "system" / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(distbp.InputError, match=message):
        distbp.solve(tmp_path / "system", blocks=2)


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        ((10, 90), -0.5, r"not symmetric: A\[10, 90\] = -0.5 but A\[90, 10\] = 0"),
        ((49, 59), -2.0, r"not symmetric: A\[49, 59\]"),
        ((70, 71), -2.0, r"not symmetric: A\[70, 71\] = -2 but A\[71, 70\] = -1"),
        ((70, 71), np.nan, r"not finite: A\[70, 71\]"),
        ((70, 70), 0.0, r"zero diagonal entry A\[70, 70\]"),
        ((50, 50), 0.1, r"A\[(40|50), .*exceeds the geometric mean"),
        ((70, 70), -1.0, r"A\[70, 70\] = -1"),
    ],
)
def test_a_wrong_entry_is_named(place, value, message):
    A, b = gallery.poisson2d(10)
    A = A.tolil()
    A[place] = value
    with pytest.raises(distbp.InputError, match=message):
        distbp.solve(source_of(A, b), blocks=2)


def test_asymmetry_at_rounding_level_and_empty_rows_are_accepted():
    A, b = gallery.poisson2d(20)
    A = sp.block_diag([A, sp.csr_array((2, 2))]).tolil()
    A[3, 390], A[5, 9], A[190, 210] = 1e-17, 1e-17, -1 + 1e-15
    b = np.append(b, [0, 0])
    assert residual(A.tocsr(), distbp.solve(source_of(A, b), blocks=2).x, b) <= 1e-8


def test_a_function_that_returns_the_wrong_thing_is_named():
    with pytest.raises(distbp.InputError, match=r"rows\(0, 5\) gave .* shape \(5, 5\).* \(5, 10\)"):
        distbp.solve(distbp.RowSource(10, lambda i, j: (sp.eye_array(j - i), np.ones(j - i))), blocks=2)
    with pytest.raises(distbp.InputError, match="must return a pair"):
        distbp.solve(distbp.RowSource(10, lambda i, j: sp.eye_array(j - i, 10)), blocks=2)


@pytest.mark.parametrize("method", ["auto", "multilevel"])
def test_a_laplacian_is_solved_or_named_inconsistent(method):
    A, b = gallery.membrane(60)
    L = A - sp.diags_array(A.sum(axis=1))
    x = distbp.solve(source_of(L, b - b.mean()), blocks=3, method=method).x
    assert residual(L, x, b - b.mean()) <= 1e-8
    with pytest.raises(distbp.InputError, match="inconsistent"):
        distbp.solve(source_of(L, b + 1), blocks=3, method=method)


def test_an_unreachable_tolerance_ends_with_a_warning():
    with pytest.warns(RuntimeWarning, match="as accurate as float64 allows"):
        result = distbp.solve(gallery.poisson2d(40), blocks=2, rtol=1e-17)
    assert not result.converged
    assert result.residual < 1e-13


def test_a_small_system_that_defeats_the_blocks_is_eliminated():
    T = sp.diags_array([1.0, 2.0, 1.0], offsets=[-1, 0, 1], shape=(3000, 3000))
    A, x = (T @ T + 1e-9 * sp.eye_array(3000)).tocsr(), np.random.default_rng(1).standard_normal(3000)
    result = distbp.solve(source_of(A, 1e-9 * x), blocks=2, rtol=1e-5)
    assert result.method == "exact"
    assert np.allclose(result.x, spsolve(A.tocsc(), 1e-9 * x), atol=1e-4)


@pytest.mark.parametrize("options", [{"workers": 2}, {"workers": 0}, {"method": "min-sum"}])
def test_what_cannot_fit_is_refused_before_any_row_is_built(options):
    def rows(start, stop):
        raise AssertionError

    with pytest.raises(distbp.InputError, match=r"needs about \d+ GB .* but only 24 GB"):
        distbp.solve(distbp.RowSource(10**9, rows, 5), memory_limit=24e9, **options)


def test_the_blocks_refuse_what_a_sample_shows_to_be_too_large():
    problem = gallery.thinplate(3000)
    with pytest.raises(distbp.InputError, match="needs about"):
        distbp.solve(distbp.RowSource(problem.n, problem.rows), blocks=2, workers=0, memory_limit=2e9)


def test_a_checkpoint_resumes_on_other_blocks_and_refuses_another_problem(tmp_path):
    problem, path = gallery.shuffled2d(50), tmp_path / "state"
    with pytest.raises(distbp.NotConvergedError):
        distbp.solve(problem, blocks=3, maxiter=8, checkpoint=path, method="multilevel")
    with pytest.raises(distbp.InputError, match="another problem"):
        distbp.solve(gallery.shuffled2d(50, seed=1), blocks=3, checkpoint=path)
    result = distbp.solve(problem, checkpoint=path, method="multilevel")
    assert result.history[0].iteration == 8
    assert result.history[0].residual < 1e-2
    assert residual(problem.matrix(), result.x, problem.rhs()) <= 1e-8


def test_actors_call_the_function_and_write_the_solution(cluster, tmp_path):
    problem, driver = gallery.shuffled2d(60), os.getpid()

    def rows(start, stop):
        assert os.getpid() != driver
        return problem.rows(start, stop)

    x = distbp.solve(distbp.RowSource(problem.n, rows), cluster=cluster, blocks=3, output=tmp_path / "x").x
    assert np.array_equal(x.gather(), distbp.solve(problem, workers=0, blocks=3).x)


def test_a_run_survives_an_actor_that_dies_while_reading(cluster, tmp_path):
    problem, mark = gallery.shuffled2d(60), tmp_path / "died"

    def rows(start, stop):
        if stop == problem.n and not mark.exists():
            mark.touch()
            os._exit(1)
        return problem.rows(start, stop)

    result = distbp.solve(distbp.RowSource(problem.n, rows), cluster=cluster)
    assert result.recoveries == 1
    assert residual(problem.matrix(), result.x, problem.rhs()) <= 1e-8


def test_the_command_line_writes_and_solves_shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    A, b = gallery.mesh(20)
    distbp.write_matrix("A.mtx", A)
    distbp.write_vector("b.npy", b)
    assert main(["partition", "A.mtx", "--blocks", "3", "--shards", "system", "-b", "b.npy"]) == 0
    assert main(["solve", "system", "--blocks", "3", "--shards", "x", "-o", "x.npy"]) == 0
    assert residual(A, np.load("x.npy"), b) <= 1e-8
    assert np.array_equal(distbp.ShardedVector("x").gather(), np.load("x.npy"))
    assert main(["variances", "system", "--blocks", "2", "-o", "v.npy"]) == 0
    np.testing.assert_allclose(np.load("v.npy"), np.linalg.inv(A.toarray()).diagonal())
    assert main(["diagnose", "system"]) == 0
    assert main(["solve", "system", "-o", "system/b-00000.npy"]) == 2
    assert main(["solve", "system", "-b", "x/x-00000.npy", "--shards", "x"]) == 2
    assert residual(A, distbp.solve("system").x, b) <= 1e-8


def hard_system(kind):
    rng, (A, b) = np.random.default_rng(0), gallery.poisson2d(12)
    if kind == "Laplacian":
        return sp.csr_array(A - sp.diags_array(A.sum(axis=1))), b - b.mean()
    if kind == "units":
        D = sp.diags_array(10 ** rng.uniform(-3, 3, 144))
        return sp.csr_array(D @ A @ D), D @ b
    if kind == "single precision":
        A = A.astype(np.float32)
        A.data *= (1 + rng.integers(-1, 2, A.nnz) * np.finfo(np.float32).eps).astype(np.float32)
        return A, b
    return 1e-90 * A, 1e120 * b


@pytest.mark.parametrize("kind", ["Laplacian", "units", "single precision", "huge"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": "multilevel"},
        {"method": "multilevel", "partitioner": "random"},
        {"method": "min-sum", "schedule": "async"},
        {"method": "gauss-seidel", "partitioner": "geometric", "grid": (12, 12)},
    ],
    ids=str,
)
def test_a_source_gets_what_its_matrix_gets(kind, options):
    A, b = hard_system(kind)
    given, read = (distbp.solve(*system, blocks=3, **options) for system in [(A, b), (source_of(A, b),)])
    assert (read.method, read.reason, read.iterations) == (given.method, "converged", given.iterations)
    np.testing.assert_array_equal(read.x, given.x)
    truth = (
        np.linalg.pinv(A.toarray().astype(float), 1e-15) @ b
        if kind == "Laplacian"
        else spsolve(A.astype(float), b)
    )
    np.testing.assert_allclose(read.x, truth, atol=1e-5 * abs(truth).max())


@pytest.mark.parametrize("method", ["auto", "multilevel", "min-sum"])
def test_a_solver_on_renumbered_shards_takes_columns_and_new_values(tmp_path, method):
    A, b = gallery.mesh(12)
    B = np.random.default_rng(0).normal(size=(len(b), 3))
    distbp.write_shards(tmp_path / "system", A, b, blocks=np.arange(len(b)) % 2)
    options = {"method": method, "schedule": "async" if method == "min-sum" else "sync"}
    with distbp.Solver(tmp_path / "system", blocks=3, **options) as solver:
        assert residual(A, solver.solve().x, b) <= 1e-8
        assert residual(A, solver.solve(B).x, B) <= 1e-8
        solver.update(source_of(2 * A, b))
        assert residual(2 * A, solver.solve(output=tmp_path / "x").x.gather(), b) <= 1e-8


def test_a_source_has_a_preconditioner_and_a_weight_for_each_edge():
    A, b = gallery.shuffled2d(12)
    with distbp.Solver(source_of(A, b), blocks=3) as solver:
        assert residual(A, solver.aspreconditioner() @ b, b) <= 1e-12
    c = sp.triu(A, 1, format="csr")
    c.data = np.random.default_rng(0).uniform(1, 2, c.nnz)
    given, read = (distbp.solve(*system, blocks=3, c=c) for system in [(A, b), (source_of(A, b),)])
    np.testing.assert_array_equal(read.x, given.x)


@pytest.mark.parametrize("family", ["mesh", "thinplate"])
def test_variances_and_a_diagnosis_of_shards(tmp_path, family):
    A, b = gallery.linear_problem(family, 10)
    A = sp.csr_array(A + sp.eye_array(len(b)))
    inverse, folder = np.linalg.inv(A.toarray()), tmp_path / "system"
    distbp.write_shards(folder, A, blocks=np.arange(len(b)) % 2)
    exact = distbp.variances(folder, blocks=3, covariances=True)
    np.testing.assert_allclose(exact.covariances.toarray(), inverse * (A.toarray() != 0), atol=1e-12)
    estimate = distbp.variances(folder, blocks=3, method="estimate", accuracy=0.05, samples=2)
    assert np.mean(((estimate.values - inverse.diagonal()) / estimate.stderr) ** 2) < 2
    beliefs = [distbp.variances(given, blocks=3, method="min-sum").values for given in (A, folder)]
    np.testing.assert_allclose(*beliefs, rtol=1e-6)
    assert str(distbp.diagnose(folder)) == str(distbp.diagnose(A))
