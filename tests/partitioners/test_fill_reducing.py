"""Orders against elimination done on a dense Boolean matrix."""

import sys
from functools import reduce

import numpy as np
import pytest
import scipy.sparse as sp

from distbp import gallery
from partitioners.ordering import dissection
from partitioners.ordering.dissection import by_boxes
from partitioners.ordering.fill_reducing import fill_reducing
from partitioners.ordering.minimum_degree import KEPT, minimum_degree


def arrays(graph):
    graph = sp.csr_array(graph)
    pair = graph.indptr.astype(np.uint32), graph.indices.astype(np.uint32)
    for array in pair:
        array.flags.writeable = False
    return pair


def lattice(*sides):
    graph = sp.csr_array((1, 1))
    for side in sides:
        graph = sp.kronsum(graph, sp.diags_array([1.0, 1.0], offsets=[-1, 1], shape=(side, side)), "csr")
    return graph


def random_graph(size, degree, seed):
    edges = sp.random_array((size, size), density=min(1, degree / size), rng=seed)
    return edges + edges.T


def true_borders(graph, cluster, count):
    joined, borders = graph.toarray() != 0, []
    for c in range(count):
        border = joined[cluster == c].any(axis=0) & (cluster > c)
        joined[np.ix_(border, border)] = True
        borders.append(set(np.flatnonzero(border)))
    return borders


@pytest.mark.parametrize("seed", range(30))
def test_clusters_have_the_borders_that_elimination_gives(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.integers(1, 250))
    graph = lattice(size // 20 + 1, 9) if seed % 3 == 0 else random_graph(size, rng.uniform(0.2, 5), seed)
    if seed % 5 == 0:
        graph = sp.kron(graph + sp.eye_array(graph.shape[0]), np.ones((3, 3)), "csr")
    stages = rng.choice([0, 1, 2, KEPT], graph.shape[0], p=[0.7, 0.1, 0.1, 0.1]).astype(np.int16) * (seed % 2)
    found = minimum_degree(*arrays(graph), stages)
    count = len(found.parent) - 2
    borders = true_borders(graph, found.cluster, count)
    assert [len(border) for border in borders] == found.border[:count].tolist()
    assert np.array_equal(np.bincount(found.cluster, minlength=count)[:count], found.pivots[:count])
    assert (np.diff(stages[np.argsort(found.cluster)]) >= 0).all()
    for c, parent in enumerate(found.parent[:count]):
        assert parent > c
        if parent < count:
            assert borders[c] <= borders[parent] | set(np.flatnonzero(found.cluster == parent))
        else:
            assert all(stages[node] == KEPT for node in borders[c])


def test_a_tree_has_no_fill():
    children = np.arange(1, 500)
    edges = sp.csr_array(
        (np.ones(499), (children, np.random.default_rng(0).integers(0, children))), (500, 500)
    )
    assert fill_reducing(*arrays(edges + edges.T)).border.max() == 1


def test_dense_blocks_are_not_taken_for_hubs():
    graph = sp.block_diag([*[np.ones((150, 150))] * 3, sp.eye_array(9000)])
    assert fill_reducing(*arrays(graph)).pivots.max() == 150


def test_a_hub_goes_last():
    star = sp.lil_array((2000, 2000))
    star[7, :] = star[:, 7] = 1
    found = fill_reducing(*arrays(star))
    assert np.flatnonzero(found.cluster == found.cluster.max()).tolist() == [7]


def test_a_kept_hub_costs_no_more_than_its_edges():
    size = 20_000
    star = sp.coo_array((np.ones(size), (np.full(size, 7), np.arange(size))))
    star.resize(size, size)
    found = fill_reducing(*arrays(star + star.T), np.array([7, 9]), work_limit=1000 * size)
    assert np.flatnonzero(found.cluster == len(found.parent) - 1).tolist() == [7, 9]
    assert found.pivots.sum() == size - 2


@pytest.mark.parametrize("method", [dissection.by_level_sets, dissection.by_metis])
def test_the_top_separator_splits_the_graph(method):
    from scipy.sparse.csgraph import connected_components

    graph = lattice(40, 30)
    stages = method(*arrays(graph), np.zeros(1200, np.int16))
    rest = stages < stages.max()
    sizes = np.bincount(connected_components(graph[rest][:, rest])[1])
    assert 1200 - rest.sum() <= 40
    assert sizes.max() < 800


@pytest.mark.parametrize("count", [2, 3, 8])
def test_level_blocks_are_even_and_compact(count):
    graph = sp.block_diag([lattice(30, 30), lattice(1), lattice(5)])
    blocks, (i, j) = dissection.level_blocks(*arrays(graph), count), graph.nonzero()
    assert np.ptp(np.bincount(blocks, minlength=count)) <= 1
    assert 0 < len(set(i[blocks[i] > blocks[j]])) <= 31 * (count - 1)


def test_dissection_is_chosen_where_it_saves_work():
    graph = arrays(lattice(24, 24, 24))
    assert fill_reducing(*graph).work < 0.6 * minimum_degree(*graph, np.zeros(24**3, np.int16)).work


@pytest.mark.parametrize("long", [5e6, 0])
def test_vertex_separators_save_work_on_a_thick_stencil(long, monkeypatch):
    monkeypatch.setattr(sys.modules["partitioners.metis"], "_LONG_STEPS", long)
    cube = abs(lattice(14, 14, 14))
    graph, free = arrays(cube @ cube + cube), np.zeros(14**3, np.int16)
    staged = dissection.by_vertex_separators(*graph, free)
    assert minimum_degree(*graph, staged).work < 0.8 * minimum_degree(*graph, free).work


def test_the_search_gives_up_beyond_the_work_limit():
    graph = arrays(random_graph(3000, 5, 0))
    work = fill_reducing(*graph).work
    assert fill_reducing(*graph, work_limit=work / 2) is None
    assert fill_reducing(*graph, work_limit=2 * work).work == work


def box_stencil(shape, reach):
    lines = (
        sp.diags_array([1.0] * (2 * reach + 1), offsets=range(-reach, reach + 1), shape=(n, n)) for n in shape
    )
    graph = sp.csr_array(reduce(sp.kron, lines))
    graph.eliminate_zeros()
    return graph


@pytest.mark.parametrize(("shape", "reach"), [((70, 53), 1), ((45, 81), 2), ((13, 17, 19), 1)])
def test_boxes_separate_a_grid_whose_stencil_is_one(shape, reach):
    graph = box_stencil(shape, reach)
    pattern = graph.indptr.view(np.uint32), graph.indices.view(np.uint32)
    stages = by_boxes(*pattern, np.zeros(graph.shape[0], np.int16))
    rest = stages < stages.max()
    assert (~rest).sum() == reach * graph.shape[0] // max(shape)
    assert sp.csgraph.connected_components(graph[rest][:, rest])[0] == 2
    assert minimum_degree(*pattern, stages).work < minimum_degree(*pattern, 0 * stages).work


@pytest.mark.parametrize("family", ["poisson2d", "thinplate", "mesh", "shuffled2d"])
def test_other_graphs_have_no_boxes(family):
    graph = gallery.linear_problem(family, 60).matrix()
    assert by_boxes(graph.indptr, graph.indices, np.zeros(graph.shape[0], np.int16)) is None
