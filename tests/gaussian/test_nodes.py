"""Systems with several unknowns a node."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import cg, spsolve

import distbp
from distbp import gallery
from distbp.gaussian.matrix.checks import check_matrix

BEAM = gallery.elastic3d((30, 4, 4))
A, B = BEAM
XYZ = BEAM.coordinates(np.arange(BEAM.n // 3))
TRUTH = spsolve(A.tocsc(), B)
ROTATIONS = [np.cross(axis, XYZ).ravel() for axis in np.eye(3)]
RIGID = np.column_stack([np.tile(np.eye(3), (len(XYZ), 1)), *ROTATIONS])


def solve(A, b=None, **options):
    return distbp.solve(A, b, method="multilevel", **options)


def assert_right(x, truth=TRUTH):
    assert np.linalg.norm(x - truth) <= 1e-6 * np.linalg.norm(truth)


@pytest.mark.parametrize("blocks", [1, 5])
@pytest.mark.parametrize(
    "options",
    [
        {"coordinates": XYZ},
        {"coordinates": 1e-3 * XYZ + 1e4},
        {"coordinates": BEAM.coordinates},
        {"near_null_space": RIGID},
        {"near_null_space": np.c_[RIGID, RIGID[:, :3], RIGID[:, 3:] ** 2]},
    ],
)
def test_rigid_motions_make_a_beam_easy(options, blocks):
    result = solve(A, B, blocks=blocks, **options)
    assert_right(result.x)
    assert result.iterations <= (26 if blocks == 1 else 34)


@pytest.mark.parametrize(("family", "small", "large"), [("elastic2d", 20, 120), ("elastic3d", 8, 20)])
def test_iterations_stay_flat_as_the_mesh_is_refined(family, small, large):
    counts = [solve(gallery.linear_problem(family, side)).iterations for side in (small, large)]
    assert counts[1] <= counts[0] + 4


@pytest.mark.parametrize("blocks", [1, 3])
def test_the_block_size_is_found_from_the_matrix(blocks):
    def described(matrix, **options):
        return repr(distbp.Solver(matrix, method="multilevel", blocks=blocks, **options))

    assert "of 3 vectors" in described(A)
    assert "of 2 vectors" in described(gallery.elastic2d(30).matrix())
    assert "vectors" not in described(A, block_size=1)
    lines = [sp.diags_array([-k, 2 * k, -k], offsets=[-1, 0, 1], shape=(12, 12)) for k in (1e-3, 1.0)]
    layered = sp.kronsum(lines[0], sp.kronsum(lines[1], lines[1]))
    for scalar in (layered, gallery.thinplate(30).matrix(), gallery.mesh(30).matrix()):
        assert "vectors" not in described(scalar)


@pytest.mark.parametrize("partitioner", ["metis", "contiguous", "random"])
def test_blocks_that_read_their_rows_get_their_coordinates(partitioner):
    source = distbp.RowSource(BEAM.n, BEAM.rows)
    given = solve(source, coordinates=XYZ, blocks=4, partitioner=partitioner)
    assert_right(given.x)
    assert given.iterations == solve(BEAM, blocks=4, partitioner=partitioner).iterations
    assert partitioner == "random" or given.iterations <= 30


def test_actors_take_the_coordinates(cluster):
    for result in (solve(BEAM, cluster=cluster), solve(A, B, coordinates=XYZ, cluster=cluster)):
        assert_right(result.x)
        assert result.iterations <= 30


def test_unknowns_in_different_units():
    units = 10 ** np.random.default_rng(0).uniform(-20, 20, BEAM.n)
    D = sp.diags_array(units)
    result = solve(D @ A @ D, units * B, near_null_space=RIGID / units[:, None], block_size=3)
    assert_right(units * result.x)
    assert result.iterations <= 28


def test_single_components_that_are_held_or_eliminated():
    free = ~((np.arange(BEAM.n) % 3 == 1) & np.repeat(XYZ[:, 2] == 0, 3))
    truth = spsolve(A[free][:, free].tocsc(), B[free])
    mask = sp.diags_array(1.0 * free)
    held = solve(mask @ A @ mask + sp.diags_array(1.0 * ~free), B * free, coordinates=XYZ)
    pinned = solve(A + sp.diags_array(1e20 * ~free), B, coordinates=XYZ)
    eliminated = solve(A[free][:, free], B[free], near_null_space=RIGID[free])
    for x in (held.x[free], pinned.x[free], eliminated.x):
        assert_right(x, truth)
    assert max(held.iterations, pinned.iterations, eliminated.iterations) <= 40


def test_a_floating_body_under_balanced_loads():
    bars = sp.triu(A[::3, ::3]).tocoo()
    ends = bars.row[bars.row < bars.col], bars.col[bars.row < bars.col]
    along = (XYZ[ends[0]] - XYZ[ends[1]]).ravel()
    rows = np.repeat(np.arange(len(ends[0])), 3)
    strain = sum(
        sp.csr_array(
            (sign * along, (rows, (3 * end[:, None] + np.arange(3)).ravel())), (rows[-1] + 1, BEAM.n)
        )
        for sign, end in zip((1, -1), ends, strict=True)
    )
    truss = strain.T @ strain
    result = solve(truss, truss @ B, coordinates=XYZ)
    assert_right(strain @ result.x, strain @ B)
    assert result.iterations <= 30


def test_useless_vectors_cost_only_iterations():
    for vectors in (np.zeros(BEAM.n), np.random.default_rng(1).standard_normal((BEAM.n, 2))):
        assert_right(solve(A, B, near_null_space=vectors).x)


def test_columns_new_values_and_the_preconditioner():
    columns = np.random.default_rng(2).standard_normal((BEAM.n, 5))
    with distbp.Solver(A, method="multilevel", coordinates=XYZ, blocks=2) as solver:
        assert_right(solver.solve(columns).x, spsolve(A.tocsc(), columns))
        solver.update(2 * A)
        M = solver.aspreconditioner()
        gram = columns.T @ (M @ columns)
        assert np.allclose(gram, gram.T, rtol=1e-9)
        assert cg(2 * A, B, M=M, rtol=1e-8, maxiter=30)[1] == 0


def test_the_posterior_takes_coordinates():
    seen = np.arange(0, 30, 3)
    weights = np.isin(np.arange(BEAM.n), seen) * 1.0
    p = distbp.posterior(A, seen, B[seen], noise_std=1.0, method="multilevel", coordinates=XYZ)
    assert_right(p.mean, spsolve((A + sp.diags_array(weights)).tocsc(), weights * B))
    assert p.solution.iterations <= 30


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"block_size": 7}, "no multiple of block_size=7"),
        ({"block_size": 0}, "block_size must be"),
        ({"coordinates": XYZ[:-1]}, "a row for each node"),
        ({"coordinates": XYZ.T}, "a row for each node"),
        ({"coordinates": XYZ, "block_size": 2}, "2 a node"),
        ({"coordinates": XYZ * np.nan}, "not finite"),
        ({"coordinates": "xyz.csv"}, "coordinates"),
        ({"coordinates": lambda nodes: XYZ[:5]}, "5 positions"),
        ({"near_null_space": RIGID.T}, "a row for each of the 2,250 unknowns"),
        ({"near_null_space": RIGID, "coordinates": XYZ}, "not both"),
    ],
)
def test_wrong_descriptions_of_the_nodes_are_refused(options, words):
    with pytest.raises(distbp.InputError, match=words):
        solve(A, B, **options)


@pytest.mark.parametrize("blocks", [1, 2])
def test_a_large_matrix_that_is_symmetric_only_to_rounding(blocks):
    rng = np.random.default_rng(3)
    stray = sp.coo_array((np.full(40, 1e-16), rng.integers(BEAM.n, size=(2, 40))), shape=A.shape)
    rounded = sp.csr_array((A.data * (1 + 1e-15 * rng.random(A.nnz)), A.indices, A.indptr)) + stray
    assert_right(distbp.solve(rounded, B, method="exact", blocks=blocks).x)
    assert_right(solve(rounded, B, coordinates=XYZ, blocks=blocks).x)
    with distbp.Solver(rounded, method="exact", blocks=blocks) as solver:
        solver.update(rounded - stray + sp.triu(A, 1) * 1e-15)
        assert_right(solver.solve(B).x)
    with pytest.raises(distbp.InputError, match="not symmetric"):
        solve(A + 1e10 * stray, B, blocks=blocks)


@pytest.mark.parametrize(("gap", "copied"), [(2e-16, False), (1e-12, True)])
def test_only_an_asymmetry_that_a_method_could_tell_costs_a_copy(gap, copied):
    skewed = sp.csr_array(A + gap * sp.triu(A, 1))
    checked = check_matrix(skewed)
    assert np.shares_memory(checked.rows.data, skewed.data) != copied
    assert abs(checked.to_scipy() - checked.to_scipy().T).max() <= (0 if copied else 4e-16 * A.max())
    assert np.array_equal(checked.given.own.data, skewed.data)


@pytest.mark.parametrize("seed", range(5))
def test_one_wrong_entry_among_roundings_is_found(seed):
    skewed = sp.csr_array(A + 2e-16 * sp.triu(A, 1))
    places = np.flatnonzero(skewed.indices != skewed.tocoo().row)
    skewed.data[np.random.default_rng(seed).choice(places)] += 1e-9 * A.max()
    with pytest.raises(distbp.InputError, match="not symmetric"):
        check_matrix(skewed)
