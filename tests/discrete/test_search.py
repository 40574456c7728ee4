"""The anytime search and marginal MAP, against enumeration and exact elimination."""

import numpy as np
import pytest
from enumeration import ising, log_joint, random_model
from scipy.special import logsumexp

from distbp import InputError, Model, NotConvergedError, graph_model, most_probable
from distbp.discrete import labelling
from distbp.discrete.marginal_map import driver as marginal_map
from distbp.discrete.search import driver


@pytest.fixture
def searching(monkeypatch):
    """Keep small models from being solved exactly at once, and shorten the default budget."""
    monkeypatch.setattr(labelling, "_CHEAP_ENTRIES", 1)
    monkeypatch.setattr(labelling, "_CHEAP_PER_ENTRY", 0)
    monkeypatch.setattr(driver, "WALK_SECONDS", 0.1)


@pytest.fixture
def unproved(searching, monkeypatch):
    monkeypatch.setattr(labelling, "_prove", lambda *_: (-np.inf, None))


@pytest.mark.usefixtures("searching")
@pytest.mark.parametrize(("zeros", "spread"), [(0.0, 1.0), (0.25, 1.0), (0.1, 200.0)])
def test_small_models_end_by_proof(zeros, spread):
    for seed in range(15):
        model, evidence = random_model(seed, zeros, spread, 12)
        logs = log_joint(model, evidence)
        if logs.max() == -np.inf:
            with pytest.raises((InputError, NotConvergedError), match=r"impossible|no assignment meets"):
                most_probable(model, evidence)
            continue
        result = most_probable(model, evidence)
        assert result.optimal
        assert [result.energy, -logs[tuple(result.assignment)]] == pytest.approx([-logs.max()] * 2)
        assert all(check.details["lower_bound"] <= -logs.max() + 1e-8 for check in result.history)


@pytest.mark.usefixtures("searching")
@pytest.mark.parametrize("states", [2, 3])
def test_satisfiability_agrees_with_enumeration(states):
    outcomes = set()
    for seed in range(25):
        random, count = np.random.default_rng(seed), 14 if states == 2 else 9
        scopes = np.array([random.permutation(count)[:3] for _ in range(34)])
        allowed = random.random((34, *[states] * 3)) > 0.245
        model = Model.from_arrays(np.full(count, states), [(scopes, allowed)])
        outcomes.add(satisfiable := log_joint(model).max() == 0)
        if satisfiable:
            assert model.energy(most_probable(model).assignment) == 0
        else:
            with pytest.raises(NotConvergedError, match="no assignment meets all"):
                most_probable(model)
    assert outcomes == {True, False}


def test_a_planted_formula_is_satisfied_and_too_many_pigeons_are_refuted(searching):
    random = np.random.default_rng(0)
    planted, scopes = (
        random.integers(2, size=150),
        np.array([random.permutation(150)[:3] for _ in range(640)]),
    )
    forbidden = (planted[scopes] @ [4, 2, 1] + random.integers(1, 8, 640)) % 8
    clauses = (np.arange(8) != forbidden[:, None]).reshape(-1, 2, 2, 2)
    formula = Model.from_arrays(np.full(150, 2), [(scopes, clauses)])
    assert formula.energy(most_probable(formula).assignment) == 0
    holes = Model.from_arrays(np.full(8, 7), [(np.argwhere(np.tri(8, k=-1)), 1 - np.eye(7))])
    with pytest.raises(NotConvergedError, match="no assignment meets all"):
        most_probable(holes)


@pytest.mark.usefixtures("unproved")
def test_variables_that_are_tied_in_pairs_move_together():
    for seed in range(3):
        random = np.random.default_rng(seed)
        ties = np.array([np.eye(4)[random.permutation(4)] for _ in range(4)])
        links = np.argwhere(np.tri(8, k=-1))
        groups = [(np.arange(8).reshape(4, 2), ties), (links, np.exp(random.normal(size=(28, 4, 4))))]
        model = Model.from_arrays(np.full(8, 4), groups)
        assert most_probable(model).energy == pytest.approx(-log_joint(model).max())


@pytest.mark.usefixtures("searching")
def test_a_huge_cost_is_propagated_like_a_hard_constraint():
    row, column = np.divmod(np.arange(81), 9)
    box = row // 3 * 3 + column // 3
    pairs = np.argwhere(
        np.triu((row[:, None] == row) | (column[:, None] == column) | (box[:, None] == box), 1)
    )
    costs = np.random.default_rng(0).random((81, 9))
    assert most_probable(graph_model(pairs, costs, 1e18 * np.eye(9))).energy < 81


@pytest.fixture(scope="module")
def glass():
    model = ising(12, 12, coupling=3.0)
    return model, most_probable(model, method="join-graph").energy


@pytest.mark.usefixtures("unproved")
def test_the_walk_finds_the_optimum_and_repeats_in_both_engines(glass, cluster):
    model, optimum = glass
    here, there = most_probable(model, blocks=3, workers=0), most_probable(model, blocks=3, cluster=cluster)
    assert (here.method, here.reason, there.workers) == ("search", "budget", 2)
    assert here.lower_bound < here.energy == pytest.approx(optimum)
    assert np.array_equal(here.assignment, there.assignment)
    assert here.iterations == there.iterations


@pytest.mark.usefixtures("unproved")
def test_a_time_limit_is_used_up_and_a_checkpoint_keeps_the_best(glass, cluster, tmp_path):
    model, path = glass[0], tmp_path / "run"
    first = most_probable(model, time_limit=0.5, cluster=cluster, checkpoint=path)
    assert first.reason == "time limit"
    assert most_probable(model, checkpoint=path, maxiter=0).energy <= first.energy + 1e-9


def test_a_result_names_its_states_and_the_model_scores_them():
    variables = {"rain": ["no", "yes"], "grass": ["dry", "wet"]}
    model = Model(variables, [("rain", [0.8, 0.2]), (["rain", "grass"], [[0.9, 0.1], [0.1, 0.9]])])
    result = most_probable(model, {"grass": "wet"}, start={"rain": "no", "grass": "wet"})
    assert result.states == {"rain": "yes", "grass": "wet"}
    assert [model.energy(result.states), model.energy([1, 1])] == pytest.approx([-np.log(0.18)] * 2)
    for wrong, cause in ({"rain": "no"}, "no state of 'grass'"), ([0, 2], "0 to 1, not 2"), ([0], "2 states"):
        with pytest.raises(InputError, match=cause):
            model.energy(wrong)


def marginal_logs(model, evidence, query):
    logs = log_joint(model, evidence)
    return logsumexp(logs, axis=tuple(set(range(logs.ndim)) - set(query)))


@pytest.mark.parametrize("options", [{}, {"ibound": 2, "maxiter": 8}])
@pytest.mark.parametrize("zeros", [0.0, 0.2])
def test_marginal_map_agrees_with_enumeration(zeros, options):
    for seed in range(5 if options else 25):
        model, evidence = random_model(seed, zeros, 2.0, 9)
        query = sorted(np.random.default_rng(seed).permutation(9)[: 1 + seed % 9].tolist())
        logs = marginal_logs(model, evidence, query)
        if logs.max() == -np.inf:
            with pytest.raises((InputError, NotConvergedError), match=r"impossible|no assignment meets"):
                most_probable(model, evidence, query=query, **options)
            continue
        result = most_probable(model, evidence, query=query, **options)
        energy = -logs[tuple(result[v] for v in query)]
        assert result.lower_bound <= -logs.max() + 1e-9 <= energy + 1e-9 < np.inf
        assert result.estimated or result.energy == pytest.approx(energy)
        assert result.optimal or options
        assert not result.optimal or energy == pytest.approx(-logs.max())


def test_the_local_search_of_marginal_map_leaves_the_most_probable_assignment(monkeypatch):
    model, query = ising(5, 5, coupling=0.7), list(range(0, 25, 2))
    exact = most_probable(model, query=query)
    assert not np.array_equal(exact.assignment[query], most_probable(model).assignment[query])
    monkeypatch.setattr(marginal_map, "SECONDS", 0.0)
    found = most_probable(model, query=query, maxiter=20)
    assert (found.method, found.estimated) == ("search", False)
    assert found.energy == pytest.approx(exact.energy)
    with pytest.raises(InputError, match="summed out"):
        found[1]
    with pytest.raises(InputError, match="list of at least one"):
        most_probable(model, query=[])
    assert most_probable(model, query=query, start=found.assignment, maxiter=0).energy <= found.energy
