"""Huge costs and constants beside ordinary ones, against enumeration in exact arithmetic."""

from fractions import Fraction

import networkx as nx
import numpy as np
import pytest
from enumeration import log_joint, random_model

import distbp
from distbp import Potts, Table, most_probable

OPTIONS = [
    {},
    {"method": "min-sum"},
    {"c": "plain", "maxiter": 150},
    {"c": 2, "maxiter": 150},
    {"c": "convex", "sweep": "parallel", "maxiter": 20},
    {"c": 2, "blocks": 3, "maxiter": 60},
]
exactly = np.vectorize(Fraction, otypes=[object])


def exact_energies(costs, edges, tables):
    grids = np.meshgrid(*[np.arange(len(own)) for own in costs], indexing="ij", sparse=True)
    total = sum(own[grid] for own, grid in zip(exactly(costs), grids, strict=True))
    for (u, v), table in zip(edges, exactly(tables), strict=True):
        total = total + table[grids[u], grids[v]]
    return total


def random_case(seed, kind):
    random, graph = np.random.default_rng(seed), nx.gnm_random_graph(5, 4 + seed % 5, seed=seed)
    costs, tables = random.random((5, 3)), random.random((len(graph.edges), 3, 3))
    big, weights = 10.0 ** random.choice([6, 9, 12, 15, 18, 30]), np.ones(len(tables))
    if kind == "forbidding":
        tables[random.random(tables.shape) < random.choice([0.2, 0.5, 0.7])] = big
        costs[random.random(costs.shape) < 0.15] = big
    elif kind == "rewarding":
        tables[random.random(tables.shape) < 0.3] = big
        weights = random.choice([-1.0, 1.0], len(tables))
    else:
        costs[:2] += min(big, 1e13) * random.choice([-1, 1], (2, 1))
        tables[0] += min(big, 1e13) * random.choice([-1, 1])
    model = distbp.graph_model(graph, costs, Table(tables, weights))
    return model, exact_energies(costs, graph.edges, tables * weights[:, None, None])


@pytest.mark.parametrize("kind", ["forbidding", "rewarding", "constant"])
def test_the_bound_holds_and_only_the_optimum_is_called_optimal(kind):
    for seed in range(20):
        model, energies = random_case(seed, kind)
        optimum = energies.min()
        rounding = 1e-11 + 1e-15 * abs(optimum)
        for options in OPTIONS:
            result = most_probable(model, **options)
            energy = energies[tuple(result.assignment)]
            assert result.energy == pytest.approx(float(energy), rel=1e-14, abs=1e-9)
            assert max(step.details["lower_bound"] for step in result.history) <= optimum + rounding
            assert not result.optimal or energy - optimum < 1e-7
            if not options and (kind == "constant" or (kind == "forbidding" and optimum < 100)):
                assert result.optimal


@pytest.mark.parametrize("big", [1e9, 1e15, 1e18, 1e30])
@pytest.mark.parametrize("method", ["auto", "min-sum"])
def test_steps_forbidden_by_a_big_cost_match_dynamic_programming(big, method):
    costs, step = np.random.default_rng(0).random((20, 64)), np.subtract.outer(np.arange(64), np.arange(64))
    table, best = np.where((step == 0) | (step == -1), 0.0, big), costs[0]
    for row in costs[1:]:
        best = (best[:, None] + table).min(axis=0) + row
    result = most_probable(distbp.grid_model(costs, Table(table)), method=method)
    assert result.optimal
    assert result.energy == pytest.approx(best.min(), rel=1e-12)
    assert result.lower_bound <= best.min() + 1e-12


@pytest.mark.parametrize("constant", [1e4, 1e9, -1e12])
def test_a_constant_does_not_close_the_gap_of_a_frustrated_grid(constant, tmp_path):
    random = np.random.default_rng(0)
    costs, term = random.normal(size=(8, 8, 2)), Potts(5 * random.normal(size=112))
    plain = most_probable(distbp.grid_model(costs, term), maxiter=30, rtol=1e-2)
    costs[0, 0] += constant
    model, options = distbp.grid_model(costs, term), {"rtol": 1e-2, "checkpoint": tmp_path / "run"}
    most_probable(model, maxiter=10, **options)
    raised = most_probable(model, maxiter=30, **options)
    assert not plain.optimal
    assert not raised.optimal
    assert raised.lower_bound - constant == pytest.approx(plain.lower_bound, abs=0.01)


@pytest.mark.parametrize("ibound", [2, None])
def test_a_constant_factor_does_not_loosen_a_join_graph(ibound):
    for seed in range(10):
        plain = random_model(seed, variables=9)[0]
        factors = [(plain.scope(f), plain.table(f)) for f in range(plain.n_factors)]
        model = distbp.Model(plain.cardinalities, factors + [([], 1e-300)] * 300)
        result, logs = most_probable(model, method="join-graph", ibound=ibound, rtol=1e-4), log_joint(plain)
        assert result.lower_bound <= 300 * np.log(1e300) - logs.max() + 1e-8
        assert not result.optimal or result.energy - result.lower_bound < 0.01
        assert not result.optimal or logs[tuple(result.assignment)] > logs.max() - 0.01
