import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components, laplacian

from distbp import gallery
from distbp.gaussian.matrix.blocks import BorrowedMatrix
from distbp.gaussian.matrix.checks import check_matrix
from distbp.gaussian.matrix.partitioning import narrowest_cuts
from distbp.gaussian.matrix.sources import Cutout
from distbp.gaussian.methods.multigrid.cycle import Level
from distbp.gaussian.methods.multigrid.slices import sliced
from distbp.runtime.block import Placement
from distbp.runtime.options import RunOptions
from distbp.runtime.run import Run
from distbp.runtime.session import Session


def random_matrix(size, seed):
    off = sp.random_array((size, size), density=3 / size, rng=seed)
    return sp.csr_array(off + off.T + 8 * sp.eye_array(size))


def on_random_blocks(A, count, step):
    """The distribution, and what `step(block, matrix, nodes)` gives on each block."""
    cutout = Cutout(
        check_matrix(A), [1.0] * count, np.random.default_rng(count).integers(count, size=A.shape[0])
    )

    def program(block, loader):
        share = yield from loader(block)
        return (yield from step(block, share.matrix, share.nodes))

    options = RunOptions()
    with Run(options) as run, Session(options, Placement(0, count)) as session:
        return cutout, session.run(program, cutout.loader, run)


@pytest.mark.parametrize("triangle", [False, True])
@pytest.mark.parametrize("shape", [(60,), (60, 1), (60, 3)])
@pytest.mark.parametrize("count", [1, 2, 7, 90])
def test_blocks_give_the_whole_product_and_residual(count, shape, triangle):
    rng = np.random.default_rng(count)
    A, x, b = random_matrix(60, count), rng.normal(size=shape), rng.normal(size=shape)

    def step(block, checked, nodes):
        matrix = checked.local
        if triangle:
            level = Level(matrix, sliced(matrix.own), np.zeros(matrix.size), 0.0, 1)
            matrix = BorrowedMatrix.of(matrix, level.product)
        ghosts = yield from matrix.halo.exchange(block, x[nodes])
        product = yield from matrix.times(block, x[nodes])
        return product, matrix.residual(x[nodes], ghosts, b[nodes]), matrix.squares(b[nodes] - product)

    cutout, parts = on_random_blocks(A, count, step)
    products, sums, squares = zip(*parts, strict=True)
    np.testing.assert_allclose(cutout.assemble(products), A @ x, atol=1e-13)
    r, terms = b - A @ x, abs(A) @ abs(x) + abs(b)
    expected = [np.sum(v**2, axis=0) for v in (r, (r.T / A.diagonal()).T, terms, (terms.T / A.diagonal()).T)]
    np.testing.assert_allclose(sum(sums), expected)
    np.testing.assert_allclose(sum(squares), expected[:2])


@pytest.mark.parametrize("count", [1, 2, 5, 40])
def test_blocks_project_on_the_floating_components(count):
    rng = np.random.default_rng(count)
    weights = sp.random_array((80, 80), density=0.011, rng=rng)
    anchors, v = rng.random(80) < 0.05, rng.normal(size=(80, 2))
    A = sp.csr_array(laplacian(weights + weights.T) + sp.diags_array(anchors * 1e-6))
    _, components = connected_components(A)
    together = (components[:, None] == components) & ~np.isin(components, components[anchors])
    cutout, parts = on_random_blocks(
        A, count, lambda block, matrix, nodes: matrix.null_space.means(block, v[nodes])
    )
    np.testing.assert_allclose(
        cutout.assemble(parts), together @ v / np.bincount(components)[components, None]
    )


def test_one_block_shares_the_callers_memory():
    A = random_matrix(30, 0)
    assert np.shares_memory(check_matrix(A).local.own.data, A.data)
    assert A.data.flags.writeable


def test_ranges_of_a_grid_end_between_its_layers():
    rows = check_matrix(gallery.poisson3d((301, 5, 7)).matrix()).rows
    starts = np.array([0, 3490, 7017, 10535])
    assert narrowest_cuts(rows, starts).tolist() == [0, 3500, 7000, 10535]
    chain = check_matrix(sp.diags_array([-1.0, 3, -1], offsets=[-1, 0, 1], shape=(999, 999))).rows
    assert narrowest_cuts(chain, np.array([0, 0, 1, 500, 999])).tolist() == [0, 0, 1, 500, 999]
