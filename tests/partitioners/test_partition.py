import subprocess
import sys

import networkx as nx
import numpy as np
import pytest
import scipy.sparse as sp

from partitioners import METHODS, PartitionError, partition
from partitioners.graph import undirected
from partitioners.metis import plain_metis


def grid(rows, columns):
    def path(n):
        return sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(n, n))

    return sp.csr_array(sp.kronsum(path(columns), path(rows)))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("blocks", [1, 2, 3, 7, 32, 55, 56, 500])
def test_no_block_is_empty(method, blocks):
    result = partition(grid(7, 8), blocks, method, shape=(7, 8))
    assert result.assignment.dtype == np.int32
    assert result.blocks == min(blocks, 56)
    assert set(result.assignment) == set(range(result.blocks))


@pytest.mark.parametrize("method", METHODS)
def test_measures_agree_with_networkx(method):
    graph = nx.gnm_random_graph(60, 150, seed=1)
    for k, (u, v) in enumerate(graph.edges):
        graph[u][v]["weight"] = 1 + k % 5
    graph.add_edge(3, 3)
    result = partition(graph, 4, method, shape=(6, 10), edge_weights=True)
    crossing = [(u, v) for u, v in graph.edges if result.assignment[u] != result.assignment[v]]
    assert result.cut == len(crossing)
    assert result.cut_weight == sum(graph[u][v]["weight"] for u, v in crossing)
    assert result.boundary == len({node for edge in crossing for node in edge})
    assert result.balance == max(np.bincount(result.assignment)) / 15


@pytest.mark.parametrize("method", METHODS)
def test_node_weights_are_shared_equally(method):
    weights = np.repeat(np.where(np.arange(80) < 16, 6.0, 1.0), 40)
    assert partition(grid(80, 40), 2, method, node_weights=weights, shape=(80, 40)).balance < 1.05


@pytest.mark.parametrize("method", METHODS)
def test_one_overwhelming_node_leaves_no_block_empty_and_prints_nothing(method, capfd):
    weights = np.r_[1e12, np.zeros(20), np.ones(79)]
    assert partition(grid(10, 10), 8, method, node_weights=weights, shape=(10, 10)).sizes.min() >= 1
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("side", [20, 240])
def test_edge_weights_keep_strong_couplings_inside_blocks(side):
    strong = sp.diags_array([1.0, 1.0], offsets=[-1, 1], shape=(2 * side, 2 * side))
    weak = sp.diags_array([1e-3, 1e-3], offsets=[-1, 1], shape=(side, side))
    assert partition(sp.kronsum(strong, weak), 2, edge_weights=True).cut_weight < side / 4


@pytest.mark.parametrize("nodes", [0, 1, 10, 60_000])
def test_isolated_nodes(nodes):
    result = partition(sp.csr_array((nodes, nodes)), 2)
    assert (len(result.assignment), result.cut, result.boundary) == (nodes, 0, 0)
    assert result.balance < 1.05


def test_components_are_kept_whole():
    assert partition(sp.block_diag([grid(6, 6)] * 4), 4).cut == 0


@pytest.mark.parametrize("side", [12, 240])
def test_one_triangle_is_the_same_graph_and_the_input_is_unchanged(side):
    lower = sp.csr_array(sp.tril(grid(side, side)))
    before = lower.copy()
    assert side <= partition(lower, 2).cut <= 1.4 * side
    assert np.array_equal(lower.data, before.data)
    assert np.array_equal(lower.indices, before.indices)


@pytest.mark.parametrize("shuffle", [False, True])
def test_coarsened_cut_is_close_to_plain_metis(shuffle):
    matrix = grid(360, 350)
    if shuffle:
        order = np.random.default_rng(0).permutation(126_000)
        matrix = matrix[order][:, order]
    result = partition(matrix, 16)
    plain = partition(matrix, method=plain_metis(undirected(matrix, False), None, blocks=16, seed=0))
    assert result.cut <= 1.1 * plain.cut
    assert result.balance <= 1.03


def test_weight_crowded_into_a_corner_of_a_large_graph_is_shared():
    weights = np.ones((300, 300))
    weights[:20, :20] = 1e4
    assert partition(grid(300, 300), 10, node_weights=weights).balance < 1.1


@pytest.mark.parametrize("method", ["metis", "random"])
def test_seeds_repeat_and_differ(method):
    graph = nx.gnm_random_graph(300, 900, seed=0)
    first, again, other = (partition(graph, 5, method, seed=seed).assignment for seed in (2, 2, 3))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_geometric_blocks_are_boxes():
    assert partition(grid(8, 8), 4, "geometric", shape=(8, 8)).cut == 16


def test_a_given_assignment_has_its_gaps_closed():
    result = partition(nx.path_graph(4), method=[7, 7, 10**12, 0])
    assert (result.assignment.tolist(), result.blocks, result.cut) == ([1, 1, 2, 0], 3, 2)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"graph": np.ones((2, 3))}, "square"),
        ({"graph": "A.mtx"}, "numeric matrix"),
        ({"blocks": 0}, "at least 1"),
        ({"blocks": 2.5}, "integer"),
        ({"blocks": None}, "number of blocks"),
        ({"method": "meits"}, "choose from metis"),
        ({"method": "geometric"}, "needs the shape"),
        ({"shape": (3, 3)}, "has 9 nodes"),
        ({"method": [0, 1]}, "2 entries"),
        ({"method": [0, 1, -1, 0]}, "node 2 has -1"),
        ({"method": [0, 1, 0.5, 0]}, "node 2 has 0.5"),
        ({"method": [0, 1, 2, 0]}, "node 2 is in block 2"),
        ({"node_weights": [1, np.nan, 1, 1]}, "node 1 has nan"),
        ({"graph": np.full((4, 4), np.inf), "edge_weights": True}, "not finite"),
    ],
)
def test_bad_input_names_its_cause(arguments, cause):
    with pytest.raises(PartitionError, match=cause):
        partition(**{"graph": grid(2, 2), "blocks": 2} | arguments)


def test_import_is_light():
    code = "import sys, partitioners; print({'networkx', 'pymetis', 'numba', 'distbp'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("dtype", [">f8", ">i2", "f2"])
def test_dense_arrays_that_scipy_does_not_take(dtype):
    assert partition(nx.to_numpy_array(nx.barbell_graph(5, 0)).astype(dtype), 2).cut == 1


def test_the_least_integer_weighs_its_magnitude():
    graph = np.array([[0, -128], [-128, 0]], np.int8)
    assert partition(graph, 2, edge_weights=True).cut_weight == 128
