import networkx as nx
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components, laplacian

from distbp import InputError
from distbp.gaussian.matrix.checks import check_matrix, check_vectors
from distbp.gaussian.matrix.mirror import symmetric_part
from distbp.gaussian.matrix.rows import rows_of

SPD = np.array([[4.0, -1, 0], [-1, 4, 2], [0, 2, 5]])


def changed(i, j, value, mirror=False):
    A = SPD.astype(np.result_type(SPD, value))
    A[i, j] = value
    if mirror:
        A[j, i] = value
    return A


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "lil", "dok", "dia", "bsr"])
@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int8])
def test_every_sparse_format_gives_the_same_matrix(layout, kind, dtype):
    matrix = check_matrix(getattr(sp, f"{layout}_{kind}")(SPD.astype(dtype)))
    np.testing.assert_array_equal(matrix.to_scipy().toarray(), SPD)
    np.testing.assert_array_equal(matrix.diagonal, [4, 4, 5])
    assert matrix.nnz == 7


@pytest.mark.parametrize(
    "A", [SPD.tolist(), np.asfortranarray(SPD), SPD.astype(np.float16), SPD.astype(object)]
)
def test_dense_input(A):
    np.testing.assert_array_equal(check_matrix(A).to_scipy().toarray(), SPD)


@pytest.mark.parametrize("index", [np.int32, np.int64])
def test_unsorted_duplicated_and_zero_entries_are_repaired_in_a_copy(index):
    data, columns = np.array([-1.0, 1, 3, 0, 2, 4, -1, 5, 2]), np.array([1, 0, 0, 2, 2, 1, 0, 2, 1], index)
    A = sp.csr_array((data.copy(), columns.copy(), np.array([0, 4, 7, 9], index)))
    matrix = check_matrix(A)
    np.testing.assert_array_equal(matrix.to_scipy().toarray(), SPD)
    assert matrix.nnz == 7
    np.testing.assert_equal((A.data, A.indices), (data, columns))


def test_small_integer_duplicates_do_not_wrap():
    A = sp.coo_array((np.array([100, 100], np.int8), ([0, 0], [0, 0])))
    assert check_matrix(A).diagonal[0] == 200


@pytest.mark.parametrize(
    "A", [changed(0, 1, -1 + 1e-14), changed(0, 2, 1e-17), changed(0, 1, -1 + 2e-7).astype("f4")]
)
def test_asymmetry_at_rounding_level_is_accepted(A):
    matrix = check_matrix(A)
    dense = matrix.to_scipy().toarray()
    np.testing.assert_array_equal(dense, dense.T)
    np.testing.assert_array_equal(matrix.given.own.to_scipy().toarray(), A)


@pytest.mark.parametrize(
    ("A", "message"),
    [
        (np.ones((2, 3)), "not square.*2 x 3"),
        (np.ones(3), "not square"),
        (np.ones((0, 0)), "empty"),
        ("A.mtx", "read_matrix"),
        (None, "not NoneType"),
        (nx.path_graph(3), "distbp.laplacian"),
        ([[1, 2], [3]], "not an array"),
        ([["a"]], "must hold numbers"),
        (changed(1, 2, 2.001), r"not symmetric: A\[1, 2\] = 2.001 but A\[2, 1\] = 2"),
        (changed(2, 0, 1.0), r"not symmetric: A\[0, 2\] = 0"),
        (changed(0, 2, 1.0), r"not symmetric: A\[0, 2\] = 1"),
        (np.tril(SPD), "one triangle"),
        (np.triu(SPD), "one triangle"),
        (changed(1, 2, 2 + 1j), r"complex: entry \[1, 2\]"),
        (changed(1, 1, np.nan), r"not finite: A\[1, 1\] = nan"),
        (changed(1, 1, np.inf), r"not finite: A\[1, 1\] = inf"),
        (changed(1, 2, -np.inf, mirror=True), r"not finite: A\[1, 2\] = -inf"),
        (changed(2, 2, -5.0), r"indefinite.*negative diagonal entry A\[2, 2\] = -5"),
        (-SPD, "negative definite"),
        (changed(1, 1, 0.0), r"zero diagonal entry A\[1, 1\]"),
        (changed(1, 2, 7.0, mirror=True), r"indefinite.*A\[1, 2\] = 7"),
    ],
)
def test_a_fault_is_named(A, message):
    with pytest.raises(InputError, match=message):
        check_matrix(A)


def test_a_column_out_of_range_is_refused():
    A = sp.csr_array(SPD)
    A.indices[1] = 7
    with pytest.raises(InputError, match="damaged"):
        check_matrix(A)


@pytest.mark.parametrize(
    ("b", "message"),
    [
        ([1, 2], "length 2, but the matrix has 3 rows"),
        (np.ones((1, 3)), r"shape \(1, 3\)"),
        (1.0, "shape"),
        ([1, np.nan, 3], r"b\[1\] = nan"),
        ([1, 2, 3j], r"complex: entry \[2\]"),
        (np.ma.masked_equal([1, 2, 3], 2), "masked"),
    ],
)
def test_a_faulty_vector_is_named(b, message):
    with pytest.raises(InputError, match=message):
        check_vectors(b, 3, "b")


@pytest.mark.parametrize("seed", range(10))
def test_floating_components_are_those_with_no_anchor(seed):
    rng = np.random.default_rng(seed)
    weights = sp.random_array((80, 80), density=0.011, rng=rng)
    anchors = rng.random(80) < 0.05
    A = laplacian(weights + weights.T) + sp.diags_array(anchors * 1e-6)
    _, components = connected_components(A)
    expected = ~np.isin(components, components[anchors])
    labels = check_matrix(A).null_space.labels
    np.testing.assert_array_equal(labels >= 0, expected)
    same = [v[expected][:, None] == v[expected] for v in (labels, components)]
    np.testing.assert_array_equal(*same)


@pytest.mark.parametrize("change", [np.negative, lambda v: v / 2, lambda v: v + 1e-6, np.flip, np.zeros_like])
def test_asymmetries_do_not_cancel(change):
    rng = np.random.default_rng(0)
    for _ in range(100):
        A = np.full((6, 6), -1.0) + 9 * np.eye(6)
        A[0, 5] = A[5, 0] = -0.5
        rows, columns = np.array([[0, 5], rng.permutation(5)[:2]]).T
        A[rows, columns] = change(A[rows, columns])
        with pytest.raises(InputError, match="not symmetric"):
            check_matrix(A)


def test_entries_whose_row_sum_overflows_are_still_finite():
    assert check_matrix(np.array([[1.5, 1], [1, 1.5]]) * 1e308).null_space is None


@pytest.mark.parametrize("dtype", [">f8", ">f4", ">f2", ">i4"])
def test_the_other_byte_order(dtype):
    assert (check_matrix(SPD.astype(dtype)).to_scipy().toarray() == SPD).all()


@given(st.integers(0, 10_000), st.sampled_from([1e-16, 1e-12]))
def test_the_symmetric_part_of_rows_that_lack_mirror_images(seed, noise):
    rng = np.random.default_rng(seed)
    links = np.triu(rng.normal(size=(12, 12)) * (rng.random((12, 12)) < 0.3), 1)
    dense = links + links.T + np.eye(12) + noise * (rng.random((12, 12)) < 0.2)
    part, given_rows = (
        rows.to_scipy() for rows in symmetric_part(rows_of(sp.csr_array(dense)), np.ones(12), 1e-11)
    )
    stored = sp.csr_array((np.ones(part.nnz), part.indices, part.indptr))
    assert stored.has_canonical_format
    assert np.array_equal(stored.toarray() > 0, (dense != 0) | (dense.T != 0))
    assert np.array_equal(given_rows.toarray(), dense)
    np.testing.assert_allclose(part.toarray(), (dense + dense.T) / 2, rtol=0, atol=1e-15)
    dense[tuple(rng.permutation(12)[:2])] += 1e-9
    assert symmetric_part(rows_of(sp.csr_array(dense)), np.ones(12), 1e-11) is None
