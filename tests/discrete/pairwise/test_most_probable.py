"""Against enumeration, dynamic programming and minimum cuts, all written from the definitions."""

import itertools
import os
import signal

import networkx as nx
import numpy as np
import pytest

import distbp
from distbp import InputError, NotConvergedError, Potts, Table, TruncatedLinear, TruncatedQuadratic
from distbp import most_probable as solve

SCHEDULES = [
    {},
    {"c": "plain"},
    {"c": "convex"},
    {"c": 0.3, "damping": 0.4},
    {"c": 2.5},
    {"sweep": "parallel"},
    {"sweep": "residual"},
    {"blocks": 3},
    {"blocks": 4, "partitioner": "random", "sweep": "residual"},
    {"blocks": 3, "schedule": "async"},
    {"blocks": 5, "schedule": "async", "sweep": "parallel", "max_staleness": 2},
]


def all_energies(costs, edges, tables):
    """Return the energy of every assignment, with an axis for each node."""
    grids = np.meshgrid(*[np.arange(len(own)) for own in costs], indexing="ij", sparse=True)
    total = sum(np.asarray(own)[grid] for own, grid in zip(costs, grids, strict=True))
    for (u, v), table in zip(edges, tables, strict=True):
        total = total + table[grids[u], grids[v]]
    return total


def random_case(graph, seed, labels=3, forbidden=0.0):
    random = np.random.default_rng(seed)
    costs = random.normal(size=(len(graph), labels))
    tables = 1.5 * random.normal(size=(graph.number_of_edges(), labels, labels))
    tables[random.random(tables.shape) < forbidden] = np.inf
    return distbp.graph_model(graph, costs, tables), all_energies(costs, list(graph.edges()), tables)


def noisy_halves(side, seed=0, labels=2):
    random = np.random.default_rng(seed)
    image = (np.arange(side) > side // 2) * (labels - 1.0) + random.normal(0, 0.4 * labels, (side, side))
    return np.abs(image[..., None] - np.arange(labels))


def minimum_cut_energy(costs, weight):
    network = nx.grid_2d_graph(*costs.shape[:2]).to_directed()
    nx.set_edge_attributes(network, weight, "capacity")
    for point in list(network):
        network.add_edge("source", point, capacity=costs[point][1])
        network.add_edge(point, "sink", capacity=costs[point][0])
    return nx.maximum_flow_value(network, "source", "sink")


@pytest.mark.parametrize("options", SCHEDULES, ids=str)
@pytest.mark.parametrize("forbidden", [0.0, 0.15])
def test_bound_and_energy_enclose_the_optimum(options, forbidden):
    for seed, maxiter in enumerate([1, 2, 7, 40]):
        model, energies = random_case(nx.gnm_random_graph(8, 14, seed=seed), seed, forbidden=forbidden)
        try:
            result = solve(model, method="min-sum", maxiter=maxiter, **options)
        except NotConvergedError as error:
            result = error.result
        assert result.energy == pytest.approx(energies[tuple(result.assignment)], abs=1e-12)
        assert max(step.details["lower_bound"] for step in result.history) <= energies.min() + 1e-12
        assert not result.optimal or result.energy == pytest.approx(energies.min())


@pytest.mark.parametrize("method", ["auto", "min-sum"])
@pytest.mark.parametrize("seed", range(6))
def test_small_loopy_models_equal_enumeration(method, seed):
    model, energies = random_case(nx.gnm_random_graph(8, 18, seed=seed), seed, forbidden=0.05)
    result = solve(model, method=method)
    assert result.energy == pytest.approx(energies.min())
    assert result.optimal or method == "min-sum"


@pytest.mark.parametrize("options", [o for o in SCHEDULES if "c" not in o], ids=str)
def test_trees_give_the_optimum_and_exact_min_marginals(options):
    model, energies = random_case(nx.random_labeled_tree(9, seed=3), 1, forbidden=0.1)
    result = solve(model, min_marginals=True, **options)
    expected = [np.moveaxis(energies, v, 0).reshape(3, -1).min(axis=1) - energies.min() for v in range(9)]
    assert result.optimal
    assert result.unique
    assert result.energy == pytest.approx(energies.min())
    np.testing.assert_allclose(result.min_marginals, expected, atol=1e-6)


@pytest.mark.parametrize("blocks", [1, 4])
def test_ties_on_a_tree_are_broken_consistently(blocks):
    graph = nx.random_labeled_tree(300, seed=0)
    model = distbp.graph_model(graph, np.zeros((300, 2)), np.eye(2))
    result = solve(model, min_marginals=True, blocks=blocks)
    assert (result.energy, result.optimal, result.unique) == (0, True, False)


@pytest.mark.parametrize("labels", [1, 2, 3, 16, 21, 50])
@pytest.mark.parametrize(
    ("term", "cost"),
    [
        (Potts, lambda d: d > 0),
        (lambda w: TruncatedLinear(w, 2.5), lambda d: np.minimum(d, 2.5)),
        (lambda w: TruncatedLinear(w, 11), lambda d: np.minimum(d, 11)),
        (TruncatedLinear, lambda d: d),
        (lambda w: TruncatedLinear(-w, 3), lambda d: -np.minimum(d, 3)),
        (lambda w: TruncatedQuadratic(w, 30), lambda d: np.minimum(d**2, 30)),
        (lambda w: TruncatedQuadratic(w / 20, 900), lambda d: np.minimum(d**2, 900) / 20),
    ],
)
def test_every_term_matches_dynamic_programming_on_a_chain(labels, term, cost):
    random = np.random.default_rng(labels)
    costs, weights = 40 * random.random((12, labels)), random.random(11) * (np.arange(11) != 4)
    costs[:, 1:][random.random((12, labels - 1)) < 0.6] = np.inf
    table = cost(np.abs(np.arange(labels)[:, None] - np.arange(labels)))
    left, right = np.zeros_like(costs), np.zeros_like(costs)
    for k in range(11):
        left[k + 1] = (left[k] + costs[k] + weights[k] * table).min(axis=1)
        right[10 - k] = (right[11 - k] + costs[11 - k] + weights[10 - k] * table).min(axis=1)
    expected = left + costs + right
    result = solve(distbp.grid_model(costs, term(weights)), min_marginals=True)
    assert result.optimal
    assert result.energy == pytest.approx(expected.min())
    np.testing.assert_allclose(result.min_marginals, expected - expected.min(), atol=1e-9)


@pytest.mark.parametrize("shape", [(3, 3), (2, 2, 2), (1, 5), (1, 1)])
@pytest.mark.parametrize("method", ["auto", "min-sum"])
def test_grids_with_a_table_and_a_weight_for_each_edge(shape, method):
    random = np.random.default_rng(0)
    costs, axes = random.random((*shape, 3)), range(len(shape))
    weights = tuple(random.random(np.diff(costs[..., 0], axis=axis).shape) for axis in axes)
    tables = tuple(random.random((*weight.shape, 3, 3)) for weight in weights)
    edges, weighted = [], []
    for axis in axes:
        for point in np.ndindex(weights[axis].shape):
            following = tuple(np.add(point, np.eye(len(shape), dtype=int)[axis]))
            edges.append([np.ravel_multi_index(end, shape) for end in (point, following)])
            weighted.append(weights[axis][point] * tables[axis][point])
    energies = all_energies(costs.reshape(-1, 3), edges, weighted)
    result = solve(distbp.grid_model(costs, Table(tables, weights)), method=method)
    assert result.assignment.shape == shape
    assert result.energy == pytest.approx(energies.min())
    assert result.energy == pytest.approx(energies[tuple(result.assignment.ravel())])


@pytest.fixture(scope="module")
def segmentation():
    costs = np.rint(10 * noisy_halves(48)).astype(int)
    return distbp.grid_model(costs, Potts(7)), minimum_cut_energy(costs, 7)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"c": "tree-reweighted"},
        {"blocks": 2},
        {"blocks": 7, "partitioner": "metis"},
        {"blocks": 4, "schedule": "async"},
    ],
    ids=str,
)
def test_a_submodular_grid_is_proved_equal_to_its_minimum_cut(segmentation, options):
    model, optimum = segmentation
    result = solve(model, **options)
    assert (result.energy, result.lower_bound, result.reason) == (optimum, optimum, "optimal")
    assert model.energy(result.assignment) == optimum


@pytest.mark.parametrize("seed", range(4))
def test_the_bound_holds_under_delays(segmentation, seed):
    model, optimum = segmentation
    delays = distbp.Delays(seed=seed, stall_probability=0.3, stall_sweeps=10, link_sweeps=4)
    result = solve(model, blocks=6, schedule="async", delays=delays, maxiter=25)
    assert max(step.details["lower_bound"] for step in result.history) <= optimum
    assert result.energy == model.energy(result.assignment) >= optimum


def test_a_large_volume_in_single_precision():
    disparity = np.kron(np.random.default_rng(0).integers(64, size=(4, 4)), np.ones((35, 35), int))
    costs = np.random.default_rng(1).integers(4, 20, (140, 140, 64)).astype(np.float32)
    costs -= 3 * (np.arange(64) == disparity[..., None])
    costs.flags.writeable = False
    model = distbp.grid_model(costs, TruncatedLinear(8, 2))
    fast, plain = solve(model, maxiter=4), solve(model, maxiter=4, c="tree-reweighted")
    labels = fast.assignment
    smoothness = sum(8 * np.minimum(np.abs(np.diff(labels, axis=axis)), 2).sum() for axis in (0, 1))
    assert fast.energy == np.take_along_axis(costs, labels[..., None], 2).sum(dtype=float) + smoothness
    assert max(fast.lower_bound, plain.lower_bound) <= fast.energy < plain.energy
    assert fast.lower_bound <= model.energy(disparity)
    assert (labels == disparity).mean() > 0.95
    assert solve(model).energy <= model.energy(disparity)


def test_parallel_sweeps_do_not_depend_on_the_blocks():
    model, _ = random_case(nx.gnm_random_graph(9, 20, seed=0), 0)
    options = {"sweep": "parallel", "maxiter": 6, "min_marginals": True}
    one, many = solve(model, **options), solve(model, blocks=4, **options)
    np.testing.assert_allclose(many.min_marginals, one.min_marginals, atol=1e-12)


def test_ray_repeats_the_run_in_process(cluster, segmentation):
    model, optimum = segmentation
    here, there = solve(model, blocks=3), solve(model, blocks=3, cluster=cluster)
    assert [step.details for step in there.history] == [step.details for step in here.history]
    assert np.array_equal(there.assignment, here.assignment)
    assert solve(model, cluster=cluster, schedule="async").energy == optimum


def random_network(seed, arity):
    random = np.random.default_rng(seed)
    counts = random.integers(1, 5, 7)
    scopes = [random.choice(7, random.integers(arity + 1), replace=False).tolist() for _ in range(25)]
    tables = [random.random(counts[scope]) for scope in scopes]
    probability = np.ones(counts)
    for states in itertools.product(*map(range, counts)):
        for scope, table in zip(scopes, tables, strict=True):
            probability[states] *= table[tuple(states[v] for v in scope)]
    return distbp.Model(counts.tolist(), zip(scopes, tables, strict=True)), probability


@pytest.mark.parametrize(
    ("arity", "options"),
    [(2, {}), (2, {"method": "min-sum"}), (2, {"blocks": 3}), (2, {"method": "join-graph"}), (3, {})],
)
@pytest.mark.parametrize("seed", range(3))
def test_networks_with_evidence_equal_enumeration(arity, options, seed):
    model, probability = random_network(seed, arity)
    likelihood = np.linspace(0.1, 1, probability.shape[-1])
    result = solve(model, {0: 0, 6: likelihood}, **options)
    assert result[0] == 0
    assert result.energy == pytest.approx(-np.log((probability[0] * likelihood).max()))
    assert result.energy == pytest.approx(-np.log((probability * likelihood)[tuple(result.assignment)]))
    assert result.lower_bound <= result.energy


def test_evidence_on_graphs_and_grids_and_the_weight_attribute():
    graph = nx.Graph([("a", "b", {"weight": 5}), ("b", "c")])
    result = solve(distbp.graph_model(graph, np.zeros((3, 2)), Potts(2)), {"a": 1, "c": 0})
    assert (result["b"], result.energy) == (1, 2)
    assert solve(distbp.grid_model(np.zeros((2, 3, 3)), Potts()), {(1, 2): 2}).assignment.min() == 2


@pytest.mark.parametrize("blocks", [1, 3])
def test_hard_constraints_colour_a_graph(blocks):
    graph = nx.random_regular_graph(3, 200, seed=1)
    model = distbp.graph_model(graph, np.zeros((200, 3)), np.diag([np.inf] * 3))
    colours = solve(model, blocks=blocks).assignment[np.argsort(list(graph))]
    assert all(colours[u] != colours[v] for u, v in graph.edges)


def test_an_infinite_weight_ties_labels():
    model = distbp.grid_model([[0, 1], [5, 0], [0, 9]], Potts(np.array([np.inf, 1])))
    assert solve(model, method="min-sum").assignment.tolist() == [1, 1, 0]


@pytest.mark.parametrize("options", [{}, {"method": "min-sum"}, {"blocks": 2, "schedule": "async"}], ids=str)
def test_no_feasible_assignment_is_an_error(options):
    odd_cycle = distbp.graph_model(nx.cycle_graph(5), np.zeros((5, 2)), np.diag([np.inf] * 2))
    no_label = distbp.grid_model([[[0, 1], [np.inf, np.inf]], [[0, 1], [1, 0]]], Potts())
    for model in (odd_cycle, no_label):
        with pytest.raises(NotConvergedError, match="hard constraints") as caught:
            solve(model, **options)
        assert not caught.value.result.optimal


@pytest.mark.parametrize("options", [{}, {"method": "min-sum"}, {"method": "join-graph"}], ids=str)
def test_impossible_evidence_is_bad_input(options):
    with pytest.raises(InputError, match="impossible"):
        solve(distbp.Model([2, 2], [([0, 1], np.eye(2))]), {0: 0, 1: 1}, **options)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
@pytest.mark.parametrize("method", ["auto", "min-sum"])
def test_the_scale_of_the_costs_does_not_matter(scale, method):
    random = np.random.default_rng(0)
    graph, costs, tables = nx.complete_graph(6), random.random((6, 3)), random.normal(size=(15, 3, 3))
    result = solve(distbp.graph_model(graph, scale * costs, scale * tables), method=method)
    assert result.energy / scale == pytest.approx(all_energies(costs, graph.edges, tables).min())


def test_huge_finite_costs_cannot_raise_the_bound():
    for seed in range(8):
        random, graph = np.random.default_rng(seed), nx.gnm_random_graph(7, 12, seed=seed)
        costs, tables = random.random((7, 3)), random.random((12, 3, 3))
        tables[random.random(tables.shape) < 0.25] = 1e18
        result = solve(distbp.graph_model(graph, costs, tables))
        optimum = all_energies(costs, graph.edges, tables).min()
        assert result.lower_bound <= optimum * (1 + 1e-12)
        assert result.energy == pytest.approx(optimum)


@pytest.fixture(scope="module")
def spin_glass():
    random = np.random.default_rng(0)
    return distbp.grid_model(random.normal(size=(30, 30, 2)), Potts(10 * random.normal(size=2 * 30 * 29)))


def test_stop_reasons(spin_glass):
    stalled = solve(spin_glass, method="min-sum")
    assert (stalled.reason, stalled.optimal) == ("stalled", False)
    assert stalled.energy < solve(spin_glass, maxiter=10).energy
    assert solve(spin_glass, time_limit=0).reason == "time limit"
    for maxiter in (0, 5):
        result = solve(spin_glass, maxiter=maxiter)
        assert (result.reason, result.iterations) == ("maxiter", maxiter)
        assert result.history[-1].details == {"energy": result.energy, "lower_bound": result.lower_bound}


def test_a_stalled_run_is_finished_exactly_if_that_is_affordable():
    random = np.random.default_rng(0)
    model = distbp.grid_model(random.normal(size=(16, 16, 2)), Potts(10 * random.normal(size=2 * 16 * 15)))
    result, anytime = solve(model), solve(model, method="min-sum")
    assert (result.optimal, anytime.optimal) == (True, False)
    assert anytime.lower_bound < result.energy <= anytime.energy + 1e-9


def test_ctrl_c_keeps_the_best_and_a_checkpoint_resumes_on_other_blocks(spin_glass, tmp_path):
    def interrupt(progress):
        if progress.iteration == 30:
            os.kill(os.getpid(), signal.SIGINT)

    path = tmp_path / "run.checkpoint"
    with pytest.raises(distbp.Interrupted) as caught:
        solve(spin_glass, checkpoint=path, callback=interrupt, blocks=2)
    before = caught.value.result
    assert before.energy == pytest.approx(spin_glass.energy(before.assignment))
    with pytest.raises(InputError, match="another problem"):
        solve(spin_glass, {(0, 0): 1}, checkpoint=path)
    after = solve(spin_glass, checkpoint=path, blocks=3, maxiter=before.iterations + 1)
    assert [step.iteration for step in after.history] == [before.iterations + 1]
    assert after.energy <= before.energy + 1e-9
    assert after.lower_bound >= before.lower_bound


def test_a_checkpoint_holds_the_messages_of_unequal_variables(tmp_path):
    model, _ = random_network(1, 2)
    options = {"min_marginals": True, "rtol": 0}
    solve(model, maxiter=2, checkpoint=tmp_path / "run", **options)
    resumed = solve(model, maxiter=3, checkpoint=tmp_path / "run", **options)
    np.testing.assert_allclose(resumed.min_marginals, solve(model, maxiter=3, **options).min_marginals)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: distbp.grid_model(np.zeros(4), Potts()), "last axis of labels"),
        (lambda: distbp.grid_model(np.zeros((2, 0, 2)), Potts()), "none empty"),
        (lambda: distbp.grid_model([[[0, 1], [np.nan, 1]]], Potts()), r"costs\[0, 1, 0\] is nan"),
        (lambda: distbp.grid_model([[0, -np.inf]], Potts()), "is -inf"),
        (lambda: distbp.grid_model(np.zeros((2, 2), complex), Potts()), "real numbers"),
        (lambda: distbp.grid_model(np.zeros((3, 3, 2)), np.eye(3)), r"must be of shape \(2, 2\)"),
        (lambda: distbp.grid_model(np.zeros((3, 3, 2)), Potts(np.ones((3, 3)))), "each of the grid's 2 axes"),
        (lambda: distbp.grid_model(np.zeros((3, 3, 2)), Potts((np.ones((3, 2)), 1))), r"needs \(2, 3\)"),
        (lambda: distbp.grid_model(np.zeros((3, 2)), Potts(np.nan)), "weight is nan"),
        (lambda: distbp.grid_model(np.zeros((3, 2)), Table([[0, np.inf], [0, 0]], -1)), "minus infinity"),
        (lambda: distbp.grid_model(np.zeros((3, 2)), "potts"), "such as Potts"),
        (lambda: TruncatedLinear(1, -1), "cap must be"),
        (lambda: distbp.graph_model(nx.Graph([(0, 0)]), [[0, 1]], Potts()), "edge to itself"),
        (lambda: distbp.graph_model(nx.path_graph(2), {0: [0, 1]}, Potts()), "node 1 has no costs"),
        (lambda: solve(np.zeros((2, 2))), "ndarray"),
        (lambda: solve(random_network(0, 3)[0], c=0.5), "option c does not apply"),
        (lambda: solve(random_network(0, 3)[0], method="min-sum"), "pairwise model"),
    ],
)
def test_a_bad_model_names_its_cause(call, cause):
    with pytest.raises(InputError, match=cause):
        call()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"c": -1}, "c must be from"),
        ({"c": "convx"}, "Did you mean 'convex'"),
        ({"c": np.ones(3)}, "c has shape"),
        ({"ibound": 3}, "does not apply"),
        ({"memory_limit": 1000}, "needs about"),
        ({"evidence": {(0, 30): 1}}, "no node"),
        ({"evidence": {(0, 0): 2}}, "labels 0 to 1"),
        ({"partitioner": [0, 1]}, "2 entries"),
    ],
)
def test_a_bad_option_names_its_cause(spin_glass, options, cause):
    with pytest.raises(InputError, match=cause):
        solve(spin_glass, **options)


@pytest.mark.parametrize(
    ("name", "log10", "proved"),
    [("Promedas_70", -4.1216, True), ("Segmentation_12", -22.2144, True), ("Grids_19", 1178.6, False)],
)
def test_public_problems(data, name, log10, proved):
    path = data / "networks" / "map" / f"{name}.uai"
    result = solve(distbp.read_model(path), distbp.read_evidence(f"{path}.evid"))
    assert result.optimal == proved
    assert -result.energy / np.log(10) > log10 - 1e-4
    assert not proved or -result.energy / np.log(10) < log10 + 1e-4


def test_a_long_frustrated_model_of_low_width_is_solved_exactly():
    # No two labels can colour a triangle, and the bound of min-sum cannot see that.
    strip = nx.Graph((k, k + step) for k in range(1800) for step in (1, 2) if k + step <= 1801)
    strip.add_edge(1800, 1801)
    result = solve(distbp.graph_model(strip, np.zeros((1802, 2)), np.eye(2)))
    # Each of the 1,800 triangles has an edge with equal ends, and an edge lies in at most two.
    assert (result.energy, result.optimal) == (900, True)
