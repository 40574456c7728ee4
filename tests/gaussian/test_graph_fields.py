import networkx as nx
import numpy as np
import pytest

from distbp import InputError, gaussian_field, laplacian


def test_laplacian_agrees_with_networkx():
    graph = nx.MultiGraph([("c", "a", {"weight": 2.5}), ("c", "a"), ("a", "b"), ("b", "b", {"weight": 9})])
    graph.add_node("alone")
    for weight in ("weight", None):
        expected = nx.laplacian_matrix(graph, weight=weight).toarray()
        assert np.array_equal(laplacian(graph, weight=weight).toarray(), expected)
    assert np.array_equal(laplacian(nx.to_scipy_sparse_array(graph)).toarray(), laplacian(graph).toarray())


def test_field_from_node_attributes():
    graph = nx.grid_2d_graph(3, 4)
    graph.nodes[1, 2]["held"] = 7
    L, D = nx.laplacian_matrix(graph).toarray(), np.diag(7.0 * (np.arange(12) == 6))
    assert np.array_equal(gaussian_field(graph, "held", smoothness=2, order=2).toarray(), 2 * L @ L + D)
    assert np.array_equal(gaussian_field(graph, D.diagonal()).toarray(), L + D)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: laplacian(nx.DiGraph([("a", "b")])), "must be undirected"),
        (lambda: laplacian(nx.Graph([("a", "b", {"weight": -1})])), r"\('a', 'b'\) weighs -1"),
        (lambda: laplacian(nx.Graph([("a", "b", {"weight": "far"})])), "must hold numbers"),
        (lambda: laplacian(np.ones((2, 3))), "square"),
        (lambda: gaussian_field(nx.path_graph(2), {5: 1}), "node 5"),
        (lambda: gaussian_field(nx.path_graph(2), "held"), "no node has"),
        (lambda: gaussian_field(nx.path_graph(2), [1, 2, 3]), "2 of them"),
    ],
)
def test_wrong_graphs_name_the_cause(build, message):
    with pytest.raises(InputError, match=message):
        build()
