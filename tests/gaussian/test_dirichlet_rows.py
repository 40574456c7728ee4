"""Matrices whose boundary rows were replaced by the identity's, with the columns left as assembled."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import spsolve

import distbp

SIDE = 24
LINE = sp.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(SIDE, SIDE))
EDGE = np.pad(np.zeros((SIDE - 2, SIDE - 2), bool), 1, constant_values=True).ravel()


def system(stiffness=1.0):
    free = sp.diags_array(stiffness * ~EDGE)
    A = sp.csr_array(free @ sp.kronsum(LINE, LINE) + sp.diags_array(1.0 * EDGE))
    b = np.random.default_rng(0).standard_normal(SIDE**2) * np.where(EDGE, 1, stiffness)
    return A, b


def assert_solves(result, A, b):
    assert result.converged
    assert np.allclose(result.x, spsolve(A, b), atol=1e-5)
    assert np.array_equal(result.x[EDGE], b[EDGE])
    residual = np.linalg.norm(b - A @ result.x, axis=0) / np.linalg.norm(b, axis=0)
    assert result.residual == pytest.approx(residual.max(), rel=1e-3, abs=1e-14)


@pytest.mark.parametrize("stiffness", [1e-9, 1.0, 2e11])
@pytest.mark.parametrize("blocks", [1, 3])
@pytest.mark.parametrize("method", ["exact", "multilevel", "min-sum"])
def test_they_are_solved_as_given(method, blocks, stiffness):
    A, b = system(stiffness)
    assert_solves(distbp.solve(A, b, method=method, blocks=blocks), A, b)


def test_a_start_several_columns_an_update_and_a_source():
    A, b = system()
    with distbp.Solver(A, method="multilevel") as solver:
        assert_solves(solver.solve(b, x0=np.ones(len(b))), A, b)
        stiffer, both = system(5.0)[0], np.column_stack([b, EDGE])
        solver.update(stiffer)
        assert_solves(solver.solve(both), stiffer, both)
    source = distbp.RowSource(len(b), lambda start, stop: (A[start:stop], b[start:stop]))
    assert_solves(distbp.solve(source, blocks=3), A, b)


def test_what_needs_a_symmetric_matrix_refuses_them():
    A, b = system()
    source = distbp.RowSource(len(b), lambda start, stop: (A[start:stop], b[start:stop]))
    for call in (
        lambda: distbp.variances(A),
        lambda: distbp.variances(source, method="min-sum", blocks=2),
        lambda: distbp.posterior(A, sp.eye_array(len(b)), b, noise_std=1),
        lambda: distbp.Solver(A).sample(1),
    ):
        with pytest.raises(distbp.InputError, match="clear their columns too"):
            call()


def test_the_diagnosis_names_the_method_that_solves_them():
    A, b = system()
    found = distbp.diagnose(A)
    assert (found.symmetric, found.method) == (False, distbp.solve(A, b).method)
    assert "refuse" not in str(found)


def test_they_excuse_no_other_asymmetry():
    A, b = system()
    A[30, 31] = -0.999
    with pytest.raises(distbp.InputError, match=r"A\[30, 31\] = -0.999 but A\[31, 30\] = -1"):
        distbp.solve(A, b, blocks=2)
    with pytest.raises(distbp.InputError, match="one triangle"):
        distbp.solve([[2, -1], [0, 2]], [1, 1])
