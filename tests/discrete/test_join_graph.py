from dataclasses import replace

import networkx as nx
import numpy as np
import pytest
from enumeration import ising, random_model

from distbp import InputError, join_graph, marginals
from distbp.discrete.diagnosis import diagnose_model
from distbp.discrete.model.network import Model

CONSTRUCTIONS = [
    {},
    *({"ibound": i} for i in (1, 2, 3, 5)),
    *({"ibound": i, "construction": "grouping"} for i in (1, 3, 5)),
    {"ibound": 4, "construction": "grouping", "labels": "arc-minimal"},
    {"construction": "bp"},
    *({"construction": "dual", "labels": labels} for labels in ("full", "arc-minimal", "minimal")),
]


def holding(graph, name):
    part = nx.Graph((u, v) for u, v, label in graph.edges(data="label") if name in label)
    part.add_nodes_from(c for c, names in graph.nodes(data="variables") if name in names)
    return part


@pytest.mark.parametrize("options", CONSTRUCTIONS)
def test_every_construction_is_valid(options):
    minimal = options.get("labels", "minimal") == "minimal"
    for model in [ising(5, 5), *(random_model(seed, variables=5 + seed)[0] for seed in range(20))]:
        built = join_graph(model, **options)
        graph = built.to_networkx()
        assert built.faults(minimal) == []
        for u, v, label in built.edges:
            assert set(label) <= set(built.clusters[u]) & set(built.clusters[v])
        free = np.flatnonzero(model.cardinalities > 1).tolist()
        assert all((nx.is_tree if minimal else nx.is_connected)(holding(graph, str(v))) for v in free)
        for f in range(model.n_factors):
            assert any(set(model.scope(f)) & set(free) <= set(cluster) for cluster in built.clusters)
        assert built.internal_width <= max(options.get("ibound", 99), np.diff(model.scope_ptr).max())
        assert built.is_tree == nx.is_forest(graph) == (built.external_width <= 1)
        assert built.is_tree or options


def test_the_external_width_of_a_graph_too_wide_for_min_fill():
    # The factor graph of a complete model is that clique with a node on each edge, and so just as wide.
    pairs = np.column_stack(np.triu_indices(120, 1))
    model = Model.from_arrays(np.full(120, 2), [(pairs, [[2.0, 1.0], [1.0, 2.0]])])
    assert join_graph(model, construction="bp").external_width == 119


def test_no_edge_of_an_arc_minimal_graph_can_go():
    for seed in range(10):
        graph = join_graph(random_model(seed, variables=9)[0], construction="dual", labels="arc-minimal")
        for u, v, label in graph.edges:
            without = graph.to_networkx()
            without.remove_edge(u, v)
            assert not all(nx.is_connected(holding(without, str(name))) for name in label)


def test_the_mini_buckets_of_a_bucket_share_only_its_variable():
    table = np.arange(1.0, 9).reshape(2, 2, 2)
    model = Model([2] * 4, [([0, 1, 2], table), ([0, 1, 3], table)])
    graph = join_graph(model, 3, order=range(4))
    assert graph.clusters == [(0, 1, 2), (0, 1, 3), (1, 2, 3), (2, 3), (3,)]
    assert (0, 1, (0,)) in graph.edges


def test_faults_are_found():
    good = join_graph(ising(3, 3), 3)
    arrays = good._graph
    cut = arrays._replace(
        tails=arrays.tails[:2],
        heads=arrays.heads[:2],
        label_ptr=arrays.label_ptr[:3],
        labels=arrays.labels[: arrays.label_ptr[2]],
    )
    assert "not connected" in replace(good, _graph=cut).faults()[0]
    assert (
        "does not cover"
        in replace(good, _graph=arrays._replace(factor_home=0 * arrays.factor_home)).faults()[0]
    )
    assert "lacks" in replace(good, _graph=arrays._replace(heads=0 * arrays.heads)).faults()[0]
    dual = join_graph(ising(3, 3), construction="dual", labels="full")
    assert dual.is_valid()
    assert "cycle" in dual.faults(minimal=True)[0]


def test_inapplicable_options_are_refused():
    for options in ({"construction": "dual", "ibound": 3}, {"construction": "grouping"}, {"labels": "full"}):
        with pytest.raises(InputError):
            join_graph(ising(2, 2), **options)


def test_a_decided_model_has_no_clusters():
    graph = join_graph(Model([2], []), evidence={0: 1})
    assert (graph.clusters, graph.internal_width, graph.is_valid()) == ([], 0, True)


def test_the_diagnosis_foretells_what_auto_does():
    model = ising(12, 12)
    found = diagnose_model(model)
    assert (found.method, found.ibound) == ("exact", marginals(model).ibound)
    assert 12 <= found.induced_width == found.ibound - 1
    assert [row.exact for row in found.costs] == [False] * (len(found.costs) - 1) + [True]
    # With half the memory, it is exact case by case.
    for share, method in (0.5, "exact"), (0.3, "ijgp"):
        limit = share * found.memory
        tight = diagnose_model(model, memory_limit=limit)
        assert tight.method == marginals(model, memory_limit=limit).method == method
    assert "does not fit" in str(tight)
    assert tight.to_dict(vectors=False)["costs"][0]["ibound"] == 2
