"""Queries, cases, samples, structured factors and pairwise models, against enumeration."""

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from enumeration import ising, log_joint, log_marginals, random_model
from scipy.special import logsumexp

import distbp
from distbp import Inference, InputError, Model, NoisyOr, Parity, marginals, most_probable, sample


def network(seed, normalised=True, structured=False):
    """A Bayesian network with zeros, whose variables are in no particular order."""
    random = np.random.default_rng(seed)
    states = np.full(9, 2) if structured else random.choice([1, 2, 2, 3], 9)
    order, factors = random.permutation(9), []
    for k, child in enumerate(order):
        parents = random.permutation(order[:k])[: random.integers(7 if structured else 4)]
        table = random.dirichlet(np.ones(states[child]), states[parents])
        table[..., 1:] *= random.random(table[..., 1:].shape) > 0.15
        table /= table.sum(axis=-1, keepdims=True) if normalised or k % 2 else 0.5
        if structured and k > 1:
            strengths = np.minimum(1.1 * random.random(len(parents)), 1)
            table = [table, Parity(), NoisyOr(strengths, 0.1), NoisyOr(strengths)][random.integers(4)]
        factors.append(([*parents, child], table))
    return Model(states, factors, bayesian=True)


def some_cases(model, count, seed=0):
    random = np.random.default_rng(seed)
    states = random.integers(model.cardinalities, size=(count, model.n_variables))
    return np.where(random.random(states.shape) < random.random((count, 1)) / 2, states, -1)


def as_evidence(case):
    return {v: int(state) for v, state in enumerate(case) if state >= 0}


def truth(model, evidence, query=None):
    logs = log_joint(model, evidence)
    if logs.max() == -np.inf:
        return None, -np.inf
    parts = np.split(np.exp(log_marginals(logs)), model.cardinalities.cumsum()[:-1])
    return np.concatenate(parts if query is None else [parts[v] for v in query]), logsumexp(logs)


def assert_right(result, model, evidence, query=None):
    expected, log_z = truth(model, evidence, query)
    assert result.exact
    assert result.probabilities == pytest.approx(expected, abs=1e-10)
    assert result.log_z == pytest.approx(log_z, abs=1e-9)


MODELS = {
    "bayesian": network,
    "unnormalised": lambda seed: network(seed, normalised=False),
    "structured": lambda seed: network(seed, structured=True),
    "markov": lambda seed: random_model(seed, zeros=0.05, variables=7)[0],
    "extreme": lambda seed: random_model(seed, zeros=0.05, spread=300, variables=7)[0],
}


@pytest.mark.parametrize("kind", MODELS)
def test_queries_cases_and_inference_agree_with_enumeration(kind):
    for seed in range(8):
        model = MODELS[kind](seed)
        if truth(model, {})[0] is None:
            continue
        cases, query = some_cases(model, 4, seed), [[5, 1], None][seed % 2]
        batch, inference = marginals(model, cases=cases, query=query), Inference(model)
        for k, evidence in enumerate(map(as_evidence, cases)):
            expected, log_z = truth(model, evidence, query)
            assert batch.log_z[k] == pytest.approx(log_z, abs=1e-9)
            if expected is None:
                assert np.isnan(batch.probabilities[k]).all()
                with pytest.raises(InputError, match="impossible"):
                    inference.marginals(evidence)
                continue
            assert batch.probabilities[k] == pytest.approx(expected, abs=1e-10)
            assert_right(marginals(model, evidence, query=query), model, evidence, query)
            assert_right(inference.marginals(evidence, query=query), model, evidence, query)


@pytest.mark.parametrize("options", [{}, {"order": range(9)}, {"partitioner": np.arange(9) % 2}])
def test_a_query_keeps_soft_evidence_joints_orders_and_partitions(options):
    model, soft = network(3, structured=True), {4: [0.2, 0.7]}
    expected = np.exp(logsumexp(log_joint(model, soft), axis=(0, 1, 3, 4, 5, 6, 8)))
    with Inference(model, **options) as inference:
        results = [inference.marginals(soft, query=[0], joint=[7, 2])]
        assert_right(inference.marginals(soft), model, soft)
    for result in [*results, marginals(model, soft, query=[0], joint=[7, 2], **options)]:
        assert_right(result, model, soft, [0, 7, 2])
        assert result.joint(2, 7) == pytest.approx(expected / expected.sum())
        assert [name for name, _ in result.items()] == ["0", "7", "2"]
        with pytest.raises(InputError, match="add it to the query"):
            result[1]


def findings(causes, count, width):
    random = np.random.default_rng(0)
    factors = [([cause], [0.9, 0.1]) for cause in range(causes)]
    for k in range(count):
        parents = random.choice(causes, width, replace=False)
        factors.append(([*parents, causes + k], random.dirichlet([1, 1], [2] * width)))
    return Model([2] * (causes + count), factors, bayesian=True)


def test_a_network_too_wide_as_a_whole_is_exact_variable_by_variable():
    model = findings(60, 100, 4)
    result = marginals(model, {60: 1}, memory_limit=1e8)
    assert result.exact
    assert Inference(model).marginals().exact
    for finding in (61, 159):
        variables = sorted({*model.scope(60), *model.scope(finding)})
        factors = [([variables.index(v) for v in model.scope(f)], model.table(f)) for f in variables]
        expected, log_z = truth(Model([2] * len(variables), factors), {len(variables) - 2: 1})
        assert result[finding] == pytest.approx(expected[-2:])
        assert result.log_z == pytest.approx(log_z)


def test_only_the_wide_variables_are_approximate():
    narrow = findings(50, 120, 4)
    factors = [(narrow.scope(f), narrow.table(f)) for f in range(170)]
    model = Model([2] * 171, [*factors, (range(50, 171), NoisyOr(np.full(120, 0.01)))], bayesian=True)
    result = marginals(model, time_limit=2)
    assert (result.exact, result.log_z_kind, result.log_z) == (False, "exact", pytest.approx(0))
    assert 170 not in result.exact_variables
    assert 169 in result.exact_variables
    assert result[169] == pytest.approx(marginals(model, query=[169])[169])


NAMED = Model(
    {"smoker": ["TRUE", "FALSE"], "grade": ["1", "2", "3"], "dose": ["low", "high"]},
    [("smoker", [0.3, 0.7]), (["smoker", "grade", "dose"], np.arange(12.0).reshape(2, 3, 2))],
)


def test_every_form_of_cases_means_the_same(tmp_path):
    expected = marginals(NAMED, cases=[[0, 2, -1], [-1, -1, 1], [1, 2, 0], [-1, -1, -1]]).log_z
    path = tmp_path / "cases.csv"
    path.write_text("smoker,grade,dose\nTRUE,3,\n,,high\nFALSE,3,low\n,,\n")
    forms = [
        pd.read_csv(path),
        pd.read_csv(path, dtype="category"),
        pd.read_csv(path).convert_dtypes(),
        pd.read_csv(path).to_dict("records"),
        [{"smoker": True, "grade": "3"}, {"dose": 1, "grade": ""}, {0: "FALSE", 1: 3, 2: "low"}, {}],
        [[0, 2, np.nan], [np.nan, -1, 1], [1, 2, 0], [-1, -1, -1]],
        distbp.read_cases(path, NAMED),
    ]
    for form in forms:
        assert np.array_equal(marginals(NAMED, cases=form).log_z, expected)
    assert marginals(NAMED, {"smoker": None, "grade": np.nan, "dose": "high"}).log_z == pytest.approx(
        expected[1]
    )


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffGRADE;Smoker\r\n2;true\r\n;False\r\n",
        'Visits\n\n"grade"\t"smoker"\n2.0\tTRUE\nNA\tFALSE\n\n',
        ",grade, smoker,\n0,2, TRUE,\n1,,FALSE,\n",
    ],
)
def test_cases_are_read_as_spreadsheets_save_them(text, tmp_path):
    (tmp_path / "cases.csv").write_text(text)
    assert distbp.read_cases(tmp_path / "cases.csv", NAMED).tolist() == [[0, 1, -1], [1, -1, -1]]


@pytest.mark.parametrize(
    ("text", "message"),
    [("1,2\n2,1\n", "no header"), ("grade,dose\n1\n", "line 2"), ("dose\nlow\nlw\n", "line 3.*'low'")],
)
def test_a_faulty_file_of_cases_is_refused_with_its_line(text, message, tmp_path):
    (tmp_path / "cases.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        distbp.read_cases(tmp_path / "cases.csv", NAMED)


@pytest.mark.parametrize(
    ("cases", "message"),
    [
        (pd.DataFrame({"grade": [3, 2]}), "case 1: 2 is ambiguous"),
        (pd.DataFrame({"grade": [np.nan, 1.0]}), "case 1: 1 is ambiguous"),
        (pd.DataFrame({"patient": [1]}), "no variable 'patient'"),
        ([{"dose": [0.1, 0.2]}], "soft evidence"),
        ([[0, 3, 0]], "states 0 to 2"),
        ([[0, 0.5, 0]], "states 0 to 2"),
        ([], "no cases"),
        ({"dose": "low"}, "list of mappings"),
    ],
)
def test_doubtful_cases_are_refused(cases, message):
    with pytest.raises(InputError, match=message):
        marginals(NAMED, cases=cases)


def test_cases_take_shared_evidence_and_a_named_method():
    model, cases = ising(3, 3), [{0: 1}, {4: 0}, {1: 0}]
    for options in ({}, {"method": "bp"}):
        batch = marginals(model, {4: 1, 8: [0.2, 0.9]}, cases=cases, **options)
        single = marginals(model, {4: 1, 8: [0.2, 0.9], 1: 0}, **options)
        assert batch.log_z[1:] == pytest.approx([-np.inf, single.log_z])
        assert batch[3][2] == pytest.approx(single[3])
        assert (batch.exact, batch.evidence_possible) == (single.exact, False)


@pytest.mark.parametrize("kind", MODELS)
def test_samples_follow_the_joint_distribution(kind):
    for seed in range(4):
        model = MODELS[kind](seed)
        evidence = {2: int(sample(model, 1)[0, 2])} if seed else {}
        logs = log_joint(model, evidence)
        expected = np.exp(logs - logsumexp(logs)) * 20_000
        counts = np.zeros(logs.shape)
        np.add.at(counts, tuple(sample(model, 20_000, evidence, seed=seed).T), 1)
        assert not counts[logs == -np.inf].any()
        assert (abs(counts - expected) < 5 * np.sqrt(expected) + 3).all()


def test_samples_depend_on_the_seed_alone(cluster):
    model = findings(60, 100, 4)
    draws = sample(model, 50, {60: 1}, seed=1)
    assert np.array_equal(draws, sample(model, 50, {60: 1}, seed=1, cluster=cluster, blocks=3))
    assert np.array_equal(draws, Inference(model, {60: 1}).sample(50, seed=1))
    assert not np.array_equal(draws, sample(model, 50, {60: 1}, seed=2))
    with pytest.raises(InputError, match="too wide"):
        sample(ising(45, 45), 1)


def test_the_maximum_of_structured_factors_is_that_of_their_tables():
    for seed in range(6):
        model = network(seed, structured=True)
        start = sample(model, 1)[0]
        evidence = {0: int(start[0])}
        logs = log_joint(model, evidence)
        best = Inference(model).most_probable(evidence, start=start)
        assert best.energy == pytest.approx(-logs.max()) == pytest.approx(model.energy(best.assignment))
        summed = logsumexp(logs, axis=(0, 1, 2, 4, 5, 6, 7))
        assert most_probable(model, evidence, query=[3, 8]).energy == pytest.approx(-summed.max())


def test_a_wide_noisy_or_needs_no_table():
    strengths = np.linspace(0.01, 0.3, 70)
    factors = [*(([v], [0.9, 0.1]) for v in range(70)), (range(71), NoisyOr(strengths, 0.01))]
    model = Model([2] * 71, factors, bayesian=True)
    assert marginals(model, {70: 1}).log_z == pytest.approx(np.log1p(-0.99 * np.prod(1 - 0.1 * strengths)))
    best = most_probable(model, {70: 1}, time_limit=1)
    assert best.energy == pytest.approx(-np.log(0.9**69 * 0.1 * (1 - 0.99 * 0.7)))
    assert distbp.diagnose(model).method == "exact"


@pytest.mark.parametrize(
    ("factor", "message"),
    [
        (([0, 1], NoisyOr([0.5, 0.5])), "needs 1 strengths"),
        (([0, 1], NoisyOr([1.5])), "probabilities"),
        (([0, 2], Parity()), "two states"),
    ],
)
def test_wrong_structured_factors_are_refused(factor, message):
    with pytest.raises(InputError, match=message):
        Model([2, 2, 3], [factor])


def test_bp_on_structured_factors_has_the_fixed_point_of_their_tables():
    random = np.random.default_rng(0)
    factors = [([v], random.random(2) + 0.5) for v in range(12)]
    for k in range(6):
        factors.append(
            (random.permutation(12)[:5], NoisyOr(random.random(4) / 2, 0.2) if k % 2 else Parity())
        )
    model, evidence = Model([2] * 12, factors), {0: 1, 5: [0.3, 0.9]}
    result = marginals(model, evidence, method="bp", rtol=1e-12)
    written = marginals(Model.from_flat(*model.arrays), evidence, method="bp", rtol=1e-12)
    assert result.converged
    assert result.probabilities == pytest.approx(written.probabilities, abs=1e-9)
    assert result.log_z == pytest.approx(written.log_z)
    assert result.log_z_bounds[0] <= truth(model, evidence)[1] <= result.log_z_bounds[1]


def test_a_chain_with_a_shared_table_is_stored_once_smoothed_and_decoded():
    random = np.random.default_rng(0)
    moves, seen = random.dirichlet(np.ones(40), 40), random.random((700, 40))
    model = Model([40] * 700, [*(([t, t + 1], moves) for t in range(699)), *enumerate(seen)])
    forward, best = seen[0], np.log(seen[0])
    for row in seen[1:]:
        forward = forward / forward.sum() @ moves * row
        best = (best[:, None] + np.log(moves)).max(axis=0) + np.log(row)
    assert marginals(model)[699] == pytest.approx(forward / forward.sum())
    found = most_probable(model)
    assert found.energy == pytest.approx(-best.max()) == pytest.approx(model.energy(found.assignment))
    assert len(model.tables.values) == moves.size + seen.size
    assert "values" not in vars(model)


def test_pairwise_models_have_the_distribution_of_their_energy():
    random = np.random.default_rng(0)
    costs = 1e3 + random.random((2, 3, 3))
    costs[0, 0, 0] = 1e5
    graph = nx.relabel_nodes(nx.cycle_graph(6), lambda v: 5 - v)
    models = [
        (distbp.grid_model(costs, distbp.TruncatedLinear(random.random(7), 2)), (0, 1)),
        (distbp.graph_model(graph, costs.reshape(6, 3), random.random((3, 3))), 4),
    ]
    for model, second in models:
        logs = -np.array([model.energy(np.reshape(x, model.shape)) for x in np.ndindex(*[3] * 6)])
        logs = logs.reshape([3] * 6)
        result = marginals(model)
        assert result.probabilities == pytest.approx(np.exp(log_marginals(logs)))
        assert np.array_equal(result[second], list(result)[1])
        assert marginals(model, {second: 2}).log_z == pytest.approx(logsumexp(logs[:, 2]), rel=1e-12)
        assert Inference(model).most_probable({second: 2}).energy == pytest.approx(-logs[:, 2].max())
        assert distbp.diagnose(model).induced_width == 2
    with pytest.raises(InputError, match="too much to be observed"):
        marginals(models[0][0], {(0, 0): 0})
    with pytest.raises(InputError, match="temperature"):
        marginals(distbp.grid_model(costs, distbp.Potts(1e4)))


@pytest.mark.parametrize(("side", "labels", "damping"), [(30, 12, None), (101, 3, 0.1)])
def test_bp_on_a_large_grid_is_that_of_the_join_graph(side, labels, damping):
    random = np.random.default_rng(0)
    term = distbp.Table(random.random((labels, labels)), random.random(2 * side * (side - 1)))
    model = distbp.grid_model(random.random((side, side, labels)), term)
    direct, blocks = (
        marginals(model, {(3, 4): 1}, method="bp", damping=damping, blocks=count) for count in (1, 2)
    )
    assert direct.probabilities == pytest.approx(blocks.probabilities, abs=1e-7)
    assert direct.log_z == pytest.approx(blocks.log_z)
