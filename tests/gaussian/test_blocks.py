import pickle

import numpy as np
import pytest
import scipy.sparse as sp

from distbp.gaussian.blocks import assemble, split
from distbp.gaussian.validation import check_matrix


def random_matrix(size, seed):
    off = sp.random_array((size, size), density=3 / size, rng=seed)
    return sp.csr_array(off + off.T + 8 * sp.eye_array(size))


def ghosts_of(blocks, index, x):
    """What the neighbours would send, by their own plans."""
    halo = blocks[index].halo
    ghosts = np.full(len(halo.ghosts), np.nan)
    for neighbour, place in halo.received.items():
        ghosts[place] = x[blocks[neighbour].nodes][blocks[neighbour].halo.sent[index]]
    return ghosts


@pytest.mark.parametrize("count", [1, 2, 7, 90])
def test_blocks_give_the_whole_residual(count):
    rng = np.random.default_rng(count)
    A, x, b = random_matrix(60, count), rng.normal(size=60), rng.normal(size=60)
    blocks = split(check_matrix(A), rng.integers(count, size=60), count)
    pieces, sums = [], np.zeros(4)
    for index, block in enumerate(blocks):
        ghosts = ghosts_of(blocks, index, x)
        np.testing.assert_array_equal(ghosts, x[block.halo.ghosts])
        pieces.append(np.empty(block.size))
        sums += block.residual(x[block.nodes], ghosts, b[block.nodes], pieces[-1])
    np.testing.assert_allclose(assemble([block.nodes for block in blocks], pieces), b - A @ x, atol=1e-13)
    r, terms, D = b - A @ x, abs(A) @ abs(x) + abs(b), A.diagonal()
    np.testing.assert_allclose(sums, [np.sum(v**2) for v in (r, r / D, terms, terms / D)])
    np.testing.assert_allclose(sum(block.squares(r[block.nodes]) for block in blocks), sums[:2])


def test_one_block_shares_the_callers_memory():
    A = random_matrix(30, 0)
    (block,) = split(check_matrix(A), None, 1)
    assert np.shares_memory(block.own.data, A.data)
    assert A.data.flags.writeable
    assert not pickle.loads(pickle.dumps(block)).own.data.flags.writeable
