import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.csgraph import breadth_first_order, connected_components, shortest_path

from partitioners._core.breadth_first import LevelOrder, ball
from partitioners._core.contraction import Aggregates, Graph, contract
from partitioners._core.grouping import group_by, groups, sum_by
from partitioners._core.segments import unsigned


def random_graph(n, edges, seed):
    half = sp.random_array((n, n), density=min(1, edges / n**2), rng=seed)
    half.data = np.ceil(64 * half.data)  # so that sums are exact in single precision too
    matrix = (half + half.T).tocsr()
    return matrix, Graph(unsigned(matrix.indptr), unsigned(matrix.indices), matrix.data)


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64])
@pytest.mark.parametrize(("size", "count"), [(0, 0), (0, 3), (200, 7), (50, 70_000)])
def test_groups_hold_the_ascending_places_of_their_keys(dtype, size, count):
    keys = np.random.default_rng(0).integers(0, max(count, 1), 2 * size).astype(dtype)[::2]
    found = groups(keys, count)
    assert [len(places) for places in found] == np.bincount(keys, minlength=count).tolist()
    assert all(np.array_equal(found[key], np.flatnonzero(keys == key)) for key in keys)
    values = np.arange(float(size))
    assert np.array_equal(sum_by(keys, values, count), np.bincount(keys, values, count))


@pytest.mark.parametrize("with_diagonal", [False, True])
def test_contraction_is_the_galerkin_product(with_diagonal):
    matrix, graph = random_graph(60, 150, 1)
    of = np.random.default_rng(2).integers(0, 9 + with_diagonal, 60).astype(np.uint32)  # 9 is left out
    starts, members = group_by(of, 10)
    diagonal = np.empty(9) if with_diagonal else None
    # Multigrid contracts in double precision, and the partitioners in single.
    graph = graph if with_diagonal else graph._replace(weights=graph.weights.astype(np.float32))
    indptr, indices, weights = contract(graph, Aggregates(of, starts[:-1], members), diagonal)
    P = np.eye(10)[of, :9]
    expected = P.T @ matrix @ P
    if with_diagonal:
        np.testing.assert_allclose(diagonal, expected.diagonal())
    else:
        np.fill_diagonal(expected, 0)
    assert len(indices) == np.count_nonzero(expected + with_diagonal * np.eye(9))
    np.testing.assert_allclose(sp.csr_array((weights, indices, indptr), (9, 9)).toarray(), expected)


def test_a_ball_is_the_first_nodes_of_a_search_and_their_neighbours():
    matrix, graph = random_graph(200, 400, 3)
    order = breadth_first_order(matrix, 5, return_predecessors=False)
    for visits in (1, 7, 30, 200):
        size = len(np.union1d(matrix[order[:visits]].indices, 5))
        assert np.array_equal(ball(*graph[:2], 5, visits), order[:size])


def test_levels_are_distances_from_one_node_of_each_component():
    matrix, graph = random_graph(80, 50, 4)
    nodes, distances = np.arange(70, dtype=np.int32), np.empty(80)
    order = LevelOrder(*graph[:2]).of(nodes, distances)
    assert sorted(order) == nodes.tolist()
    roots = np.flatnonzero(distances[:70] == 0)
    assert len(roots) == connected_components(matrix[:70, :70])[0]
    assert np.array_equal(distances[:70], shortest_path(matrix[:70, :70], unweighted=True)[roots].min(axis=0))
