import numpy as np
import pytest
import scipy.sparse as sp

import distbp
from distbp import gallery
from distbp.gaussian.matrix.blocks import ALONE, alone
from distbp.gaussian.matrix.checks import check_matrix
from distbp.gaussian.methods.multigrid import slices
from distbp.gaussian.methods.multigrid.cycle import Level
from distbp.gaussian.methods.multigrid.hierarchy import Hierarchy
from distbp.gaussian.methods.multigrid.slices import sliced


def matrix(family, size):
    return check_matrix(gallery.linear_problem(family, size).matrix()).local


@pytest.mark.parametrize("leading", [0, 37])
@pytest.mark.parametrize(("family", "size"), [("poisson2d", 190), ("mesh", 40), ("powerlaw", 900)])
def test_linked_rows_keep_their_order_in_different_slices(family, size, leading):
    rows = matrix(family, size).own
    layout, upper = sliced(rows, leading), sp.triu(rows.to_scipy(), 1)
    slice_of = layout.place // 8
    assert layout.height == 8
    assert len(set(layout.place)) == len(layout.place)
    assert (slice_of[upper.row] < slice_of[upper.col]).all()
    assert slice_of[:leading].max(initial=0) <= slice_of[leading:].min()
    assert slice_of.max() < layout.size // 8 - 1


def test_a_long_chain_and_long_rows_are_not_padded():
    chain = sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(50_000, 50_000))
    assert sliced(check_matrix(chain).rows).height == 1
    assert sliced(matrix("elastic3d", 8).own).height == 1


@pytest.mark.parametrize("columns", [(), (8,)])
@pytest.mark.parametrize("height", [1, 8])
def test_a_cycle_with_no_coarse_level_is_the_dense_formula(monkeypatch, height, columns):
    if height == 1:
        monkeypatch.setattr(slices, "_SMALL", 0)
        monkeypatch.setattr(slices, "_LONG_ROW", 0)
    block = matrix("mesh", 9)
    A, r = block.own.to_scipy().toarray(), np.random.default_rng(0).normal(size=(block.size, *columns))
    level = Level(block, sliced(block.own), np.zeros(block.size), 1e300, 1)
    assert level.slices.height == height
    level.start(level.inside(r))
    sums = alone(level.precondition(ALONE, fixed=True))
    z = np.linalg.solve(np.tril(A), np.diag(np.diag(A)) @ np.linalg.solve(np.triu(A), r))
    np.testing.assert_allclose(level.outside(level.state.z), z, atol=1e-10)
    np.testing.assert_allclose(sums[[0, 2]], [(z * r).sum(axis=0), (z * (A @ z)).sum(axis=0)])


def test_a_solver_recovers_from_an_overflow_in_the_padding():
    block = matrix("mesh", 9)
    level, r = Level(block, sliced(block.own), np.zeros(block.size), 0.0, 1), np.ones(block.size)
    answers = []
    for given in r, np.inf * r, r:
        answers.append(given.copy())
        alone(level.solve(ALONE, answers[-1], 1.0, fixed=True))
    np.testing.assert_array_equal(answers[2], answers[0])


def screened(shifts):
    A = gallery.poisson2d(120).matrix()
    return sp.csr_array(A + sp.diags_array(shifts * A.diagonal()))


@pytest.mark.parametrize("blocks", [1, 3])
@pytest.mark.parametrize(("loose", "levels"), [(0, False), (100, False), (3000, True)])
def test_dominant_rows_need_no_coarse_levels(loose, levels, blocks):
    A = screened(np.where(np.arange(120**2) < loose, 0.0, 0.1))
    x = np.random.default_rng(0).normal(size=120**2)
    with distbp.Solver(A, method="multilevel", blocks=blocks) as solver:
        np.testing.assert_allclose(solver.solve(A @ x).x, x, atol=1e-5)
        assert ("aggregates" in repr(solver)) == levels


@pytest.mark.parametrize("shuffled", [False, True])
def test_coarse_levels_that_waited_are_built_when_the_smoother_alone_is_slow(monkeypatch, shuffled):
    # So many rows are tied down that the plate seems near to a tie.
    tied = sp.diags_array(np.ones(1500))
    A = sp.block_diag([tied, gallery.thinplate(110).matrix()], format="csr")
    order = np.random.default_rng(0).permutation(A.shape[0]) if shuffled else np.arange(A.shape[0])
    A, b = A[order][:, order], np.ones(A.shape[0])
    deepen, deepened = Hierarchy.deepen, []
    monkeypatch.setattr(Hierarchy, "deepen", lambda *given: deepened.append(True) or deepen(*given))
    with distbp.Solver(A, method="multilevel") as solver:
        assert not deepened
        result = solver.solve(b)
    assert deepened
    assert np.linalg.norm(b - A @ result.x) <= 1e-8 * np.linalg.norm(b)
