"""Graph cuts, against enumeration and SciPy's maximum flow."""

import itertools
import os
import signal
import time

import networkx as nx
import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.csgraph import maximum_flow

import distbp
from distbp import InputError, Potts, TruncatedLinear, most_probable
from distbp.discrete.pairwise import cuts
from distbp.discrete.pairwise.flow import minimum_cut


def least_energy(model, labels):
    return min(map(model.energy, itertools.product(range(labels), repeat=model.n_variables)))


def test_submodular_tables_with_hard_constraints_are_cut_exactly():
    for seed in range(25):
        random = np.random.default_rng(seed)
        edges = np.array([random.permutation(7)[:2] for _ in range(14)])
        tables, costs = random.normal(size=(14, 2, 2)), random.normal(size=(7, 2))
        tables[:, 0, 1] = (
            np.trace(tables, axis1=1, axis2=2) - tables[:, 1, 0] + random.choice([0, 1, np.inf], 14)
        )
        costs[random.integers(7), seed % 2] = np.inf
        model = distbp.graph_model(edges, costs, tables)
        result = most_probable(model)
        assert (result.method, result.optimal) == ("graph-cut", True)
        assert result.energy == pytest.approx(least_energy(model, 2))
        assert result.energy == pytest.approx(model.energy(result.assignment))


@pytest.mark.parametrize("shape", [(60, 50), (12, 14, 13)])
@pytest.mark.parametrize("seeded", [0.01, 1.0])
def test_the_energy_of_a_grid_is_its_maximum_flow(shape, seeded):
    random = np.random.default_rng(0)
    costs = random.integers(0, 9 / seeded, (*shape, 2)) * (random.random((*shape, 1)) < seeded)
    edges, n = distbp.grid_model(costs, Potts()).edges, costs.size // 2
    weights, nodes = random.integers(0, 6, len(edges)), np.arange(n)
    tails = np.r_[edges[:, 0], edges[:, 1], np.full(n, n), nodes]
    heads = np.r_[edges[:, 1], edges[:, 0], nodes, np.full(n, n + 1)]
    capacities = np.r_[weights, weights, costs.reshape(n, 2).T.ravel()].astype(np.int32)
    flow = maximum_flow(sp.csr_matrix((capacities, (tails, heads)), (n + 2, n + 2)), n, n + 1).flow_value
    model = distbp.grid_model(costs, Potts(weights))
    result = most_probable(model)
    assert result.energy == result.lower_bound == model.energy(result.assignment) == flow


def test_constraints_that_no_cut_can_meet_are_proved_so():
    model = distbp.grid_model([[0, np.inf], [0, 0], [np.inf, 0]], Potts(np.inf))
    with pytest.raises(distbp.NotConvergedError, match="no assignment meets all"):
        most_probable(model)


@pytest.mark.parametrize("term", [Potts, lambda weights: TruncatedLinear(weights, 2)])
def test_no_expansion_move_improves_a_segmentation_from_strokes(term):
    random = np.random.default_rng(1)
    costs = np.zeros((40, 45, 4))
    for label, (row, column) in enumerate(random.integers(0, 35, (4, 2))):
        costs[row, column : column + 8] = 100 * (np.arange(4) != label)
    pairwise = term(random.random(2 * 40 * 45 - 85) ** 3)
    model = distbp.grid_model(costs, pairwise)
    result = most_probable(model, callback=lambda check: check.details["lower_bound"] > -np.inf)
    labels = result.assignment.ravel()
    for label in range(4):
        choices = np.c_[labels, np.full_like(labels, label)]
        tables = pairwise.table(4)[choices[model.edges[:, 0], :, None], choices[model.edges[:, 1], None]]
        own = np.take_along_axis(costs.reshape(-1, 4), choices, 1)
        move = distbp.graph_model(model.edges, own, distbp.Table(tables, pairwise.weight))
        assert most_probable(move).energy == pytest.approx(result.energy, rel=1e-9)


@pytest.mark.parametrize("options", [{"maxiter": 0}, {"method": "min-sum", "blocks": 2}, {"time_limit": 0}])
def test_the_answer_is_no_worse_than_the_start(options):
    random = np.random.default_rng(0)
    model = distbp.grid_model(random.normal(size=(9, 9, 2)), Potts(10 * random.normal(size=144)))
    best = most_probable(model)
    assert most_probable(model, start=best.assignment, **options).energy <= best.energy + 1e-9
    with pytest.raises(InputError, match="shape"):
        most_probable(model, start=best.assignment[1:], **options)


def test_edges_and_matrices_give_the_model_of_their_graph():
    random = np.random.default_rng(0)
    upper = sp.csr_array(np.triu(random.random((6, 6)) * (random.random((6, 6)) < 0.6), 1))
    costs, labels = random.random((6, 3)), random.integers(3, size=6)
    wanted = distbp.graph_model(nx.from_scipy_sparse_array(upper), costs, Potts(2)).energy(labels)
    for matrix in upper, upper.T, sp.coo_matrix(upper + upper.T + sp.eye_array(6)):
        assert distbp.graph_model(matrix, costs, Potts(2)).energy(labels) == pytest.approx(wanted)
    listed = distbp.graph_model(np.argwhere(upper.toarray()), costs, Potts(2 * upper.data))
    assert listed.energy(labels) == pytest.approx(wanted)
    for graph, cause in (upper + 2 * upper.T, "symmetric"), ([[0, 6]], "node 6"), ([[1, 1]], "itself"):
        with pytest.raises(InputError, match=cause):
            distbp.graph_model(graph, costs, Potts())


@pytest.mark.parametrize("labels", [2, 3])
def test_ctrl_c_during_a_large_cut_hands_over_a_labelling(monkeypatch, labels):
    def interrupted(halt, *arguments):
        if not halt[0]:
            os.kill(os.getpid(), signal.SIGINT)
        while not halt[0]:
            time.sleep(0.001)
        return minimum_cut(halt, *arguments)

    monkeypatch.setattr(cuts, "minimum_cut", interrupted)
    model = distbp.grid_model(np.random.default_rng(0).random((170, 170, labels)), Potts(0.3))
    with pytest.raises(distbp.Interrupted) as stop:
        most_probable(model, workers=0)
    result = stop.value.result
    assert (result.method, result.reason, result.optimal) == ("graph-cut", "interrupted", False)
    assert result.energy == pytest.approx(model.energy(result.assignment))
