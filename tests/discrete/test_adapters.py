import itertools

import networkx as nx
import numpy as np
import pytest

import distbp
from distbp import InputError, as_model


def joint(model):
    operands = [part for f in range(model.n_factors) for part in (model.table(f), model.scope(f).tolist())]
    return np.einsum(*operands, range(model.n_variables))


class Factor:
    """What distbp reads of pgmpy's DiscreteFactor and TabularCPD, whose first variable is the child."""

    def __init__(self, state_names, values):
        self.variables, self.state_names, self.values = list(state_names), state_names, np.array(values)


def pgmpy_like(graph, **tables):
    network = type("Network", (type(graph),), {"__module__": "pgmpy.models"})(graph)
    vars(network).update(tables)
    return network


def test_pgmpy_tables_are_aligned_by_state_name():
    child = Factor({"b": ["x", "y", "z"], "a": ["no", "yes"]}, [[0.1, 0.5], [0.2, 0.25], [0.7, 0.25]])
    network = pgmpy_like(nx.DiGraph([("a", "b")]), cpds=[child, Factor({"a": ["yes", "no"]}, [0.4, 0.6])])
    model = as_model(network)
    assert (model.bayesian, model.names, model.states[0]) == (True, ("a", "b"), ("yes", "no"))
    assert np.allclose(joint(model), [[0.2, 0.1, 0.1], [0.06, 0.12, 0.42]])
    assert distbp.marginals(network, {"b": "x"})["a"] == pytest.approx([10 / 13, 3 / 13])


def test_an_integer_name_never_passes_as_another_index():
    factor = Factor({2: [1, 2], 1: [1, 0]}, [[1, 2], [3, 4]])
    model = as_model(pgmpy_like(nx.Graph([(1, 2)]), factors=[factor]))
    assert (model.index("1"), model.state_index("2", "1"), model.state_index("1", 1)) == (0, 0, 1)
    assert joint(model).tolist() == [[2, 4], [1, 3]]
    for ambiguous in (lambda: model.index(1), lambda: model.state_index("2", 1)):
        with pytest.raises(InputError, match="give the name as text"):
            ambiguous()


def test_the_solvers_work_on_integer_names():
    model = distbp.Model(
        {2: [1, 2], 1: [5, 0], 0: 2}, [(["2", "1"], [[1, 2], [3, 4]]), (["0", "1"], np.eye(2))]
    )
    result = distbp.marginals(model, {"2": "1"}, joint=["1", "0"])
    assert result.to_dict()["marginals"]["1"] == pytest.approx({"5": 1 / 3, "0": 2 / 3})
    assert dict(result.items())["0"] == pytest.approx([1 / 3, 2 / 3])
    assert result.joint("1", "0") == pytest.approx(np.diag([1 / 3, 2 / 3]))
    assert distbp.most_probable(model, {"1": "5"}).assignment.tolist() == [1, 0, 0]


def test_unfinished_networks_and_other_objects_are_refused():
    with pytest.raises(InputError, match="'b' has no CPD"):
        as_model(pgmpy_like(nx.DiGraph([("a", "b")]), cpds=[Factor({"a": [0, 1]}, [0.4, 0.6])]))
    with pytest.raises(InputError, match="read_model"):
        as_model("alarm.bif")


def test_real_pgmpy_networks():
    from pgmpy import models
    from pgmpy.inference import VariableElimination

    network = models.DiscreteBayesianNetwork.get_random(n_nodes=5, edge_prob=0.7, n_states=3, seed=1)
    expected = VariableElimination(network).query(list(network.nodes), show_progress=False)
    for source in (network, network.to_markov_model(), network.to_markov_model().to_factor_graph()):
        model = as_model(source)
        assert np.allclose(
            joint(model), expected.values.transpose([*map(expected.variables.index, model.names)])
        )


def test_pyagrum_bayesian_network():
    gum = pytest.importorskip("pyagrum")
    network = gum.fastBN("gone;a{x|y}->c[3]<-b[4];c->d")
    network.erase("gone")
    inference = gum.LazyPropagation(network)
    inference.setEvidence({"d": 1, "a": "y"})
    result = distbp.marginals(network, {"d": 1, "a": "y"})
    assert result["b"] == pytest.approx(inference.posterior("b").toarray())


def test_pyagrum_markov_field():
    field = pytest.importorskip("pyagrum").fastMRF("a--b[3];b--c--d[4]")
    model = as_model(field)
    for states in itertools.product(*map(range, model.cardinalities)):
        at = dict(zip(model.names, states, strict=True))
        factors = map(field.factor, field.factors())
        assert joint(model)[states] == pytest.approx(
            np.prod([f[{n: at[n] for n in f.names}] for f in factors])
        )


@pytest.mark.parametrize(
    "kind",
    "OR AND MAX MIN SUM MEDIAN AMPLITUDE COUNT EXISTS FORALL NoisyOR NoisyORNet NoisyAND Logit".split(),  # noqa: SIM905
)
def test_pyagrum_nodes_that_compute_their_tables(kind):
    import pyagrum as gum

    weighted = kind.startswith(("Noisy", "Logit"))
    binary = weighted or kind in ("OR", "AND", "EXISTS", "FORALL")
    network = gum.fastBN("a;b" if binary else "a;b[3]")
    network.cpt("a").fillWith([0.7, 0.3])
    network.cpt("b").fillWith([0.4, 0.6] if binary else [0.4, 0.5, 0.1])
    getattr(network, f"add{kind}")(gum.RangeVariable("y", "", 0, 1 if binary else 3), *[0.1] * weighted)
    for parent, weight in (("a", 0.3), ("b", 0.8)):
        network.addWeightedArc(parent, "y", weight) if weighted else network.addArc(parent, "y")
    result = distbp.marginals(network)["y"]
    assert result == pytest.approx(gum.getPosterior(network, target="y").tolist())
    assert kind != "OR" or result == pytest.approx([0.28, 0.72])


def test_a_year_is_a_state_of_a_pgmpy_network():
    from pgmpy.factors.discrete import TabularCPD
    from pgmpy.models import DiscreteBayesianNetwork

    network, states = DiscreteBayesianNetwork([("year", 7)]), {"year": [2019, 2020], 7: [-1, 1]}
    network.add_cpds(
        TabularCPD("year", 2, [[0.5], [0.5]], state_names=states),
        TabularCPD(7, 2, [[0.9, 0.2], [0.1, 0.8]], ["year"], [2], state_names=states),
    )
    assert distbp.marginals(network, {"year": 2020})[7] == pytest.approx([0.2, 0.8])
    assert distbp.marginals(network, {7: -1})["year"] == pytest.approx([9 / 11, 2 / 11])
