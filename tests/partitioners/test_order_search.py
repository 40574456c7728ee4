from itertools import combinations, permutations

import networkx as nx
import numpy as np
import pytest

from partitioners.ordering.annealing import Annealer
from partitioners.ordering.order_search import HEURISTICS, OrderSearch


def search(graph, states=2, **settings):
    matrix = nx.to_scipy_sparse_array(graph)
    return OrderSearch(matrix.indptr, matrix.indices, np.broadcast_to(states, len(graph)), **settings)


def replay(graph, order, states):
    """Yield the degree, table size and weighted fill of each node in turn, and the least fill on offer."""
    graph = graph.copy()

    def fill(v):
        return sum(states[a] * states[b] for a, b in combinations(graph[v], 2) if not graph.has_edge(a, b))

    for v in order.tolist():
        yield len(graph[v]), np.prod(states[[v, *graph[v]]] * 1.0), fill(v), min(map(fill, graph))
        graph.add_edges_from(list(combinations(graph[v], 2)))
        graph.remove_node(v)


@pytest.mark.parametrize("heuristic", HEURISTICS)
@pytest.mark.parametrize("randomised", [False, True])
def test_the_reported_cost_is_the_orders(heuristic, randomised):
    for seed in range(5):
        graph, states = nx.gnm_random_graph(30, 20 + 15 * seed, seed), np.arange(30) % 3 + 2
        found = search(graph, states, seed=seed).attempt(heuristic, randomised)
        degrees, sizes, fills, least = zip(*replay(graph, found.order, states), strict=True)
        assert sorted(found.order) == list(range(30))
        assert (found.width, found.entries) == (max(degrees), pytest.approx(sum(sizes)))
        assert search(graph, states).follow(found.order).entries == pytest.approx(found.entries)
        if heuristic == "weighted-min-fill" and not randomised:
            assert fills == least


def test_the_search_finds_a_grids_width_and_repeats():
    def run():
        finder = search(nx.grid_2d_graph(20, 20), seed=3)
        first = finder.attempt("min-fill")
        return first, finder.improve(first, lambda _: 3e6), finder.steps

    first, best, steps = run()
    assert first.width > 24
    assert best.width <= 22
    assert best.entries < first.entries / 5
    assert search(nx.grid_2d_graph(20, 20)).attempt("sweep").width == 20
    assert steps < 4e6
    np.testing.assert_array_equal(run()[1].order, best.order)


@pytest.mark.parametrize(
    "family", [nx.star_graph, nx.wheel_graph, nx.path_graph, lambda n: nx.grid_2d_graph(n // 50, 50)]
)
def test_steps_grow_linearly(family):
    steps = []
    for n in (2500, 10000):
        finder = search(family(n), widest=12)
        assert len(set(finder.attempt("min-fill").order.tolist())) >= n
        steps.append(finder.steps)
    assert steps[1] < 4.6 * steps[0]


def test_an_order_too_wide_to_follow_says_so():
    found = search(nx.grid_2d_graph(30, 30), widest=10).attempt("min-fill")
    assert not found.complete
    assert found.width == 11


def tables_of(graph):
    return np.arange(0, 2 * len(graph.edges) + 1, 2), np.array(graph.edges).ravel()


def test_annealing_reaches_the_best_of_all_orders():
    graph = nx.gnp_random_graph(7, 0.45, seed=4)
    states = np.array([2, 5, 3, 2, 7, 2, 4])
    finder = search(graph, states)
    least = min(finder.follow(np.array(order)).entries for order in permutations(range(7)))
    order = Annealer(*tables_of(graph), np.log2(states)).run(np.arange(7), 200)
    assert finder.follow(order).entries <= 1.25 * least


def test_annealing_takes_loose_nodes_and_several_components():
    graph = nx.disjoint_union_all([nx.cycle_graph(70), nx.empty_graph(3), nx.path_graph(80)])
    order = Annealer(*tables_of(graph), np.ones(153)).run(np.random.default_rng(0).permutation(153), 500)
    assert sorted(order) == list(range(153))
    assert search(graph).follow(order).width <= 3


def test_a_search_that_anneals_beats_one_that_does_not_and_repeats():
    graph = nx.convert_node_labels_to_integers(nx.random_regular_graph(3, 160, seed=1))

    def run(tables):
        finder = search(graph, tables=tables)
        return finder.improve(finder.attempt("min-fill"), lambda _: 1e7)

    annealed = run(tables_of(graph))
    assert annealed.entries < run(None).entries / 2
    np.testing.assert_array_equal(run(tables_of(graph)).order, annealed.order)
