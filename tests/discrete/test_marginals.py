import math

import numpy as np
import pytest
from enumeration import ising, log_joint, log_marginals, random_model
from scipy.special import logsumexp

from distbp import Inference, InputError, marginals
from distbp.discrete.model.network import Model
from partitioners.ordering.minfill import EliminationOrder

EXACT = [
    {},
    {"method": "exact", "blocks": 3, "partitioner": "random"},
    {"method": "ijgp", "ibound": 20},
    {"method": "mini-clustering", "ibound": 20},
    {"method": "exact", "order": "sweep"},
]
APPROXIMATE = [
    {"method": "bp"},
    {"method": "bp", "sweep": "parallel", "damping": 0.3},
    {"method": "ijgp", "ibound": 3},
    {"method": "ijgp", "ibound": 3, "sweep": "residual", "blocks": 2},
    {"method": "ijgp", "ibound": 4, "construction": "grouping"},
    {"method": "ijgp", "ibound": 2, "blocks": 3, "schedule": "async"},
    {"method": "mini-clustering", "ibound": 3},
    {"method": "mini-clustering", "ibound": 2, "blocks": 3},
]
KINDS = [(0.0, 1.0), (0.2, 1.0), (0.0, 300.0), (0.15, 150.0)]


def assert_exact(result, logs):
    expected = log_marginals(logs)
    assert result.exact
    assert result.converged
    assert result.log_z == pytest.approx(logsumexp(logs), rel=1e-11, abs=1e-10)
    np.testing.assert_allclose(result.probabilities, np.exp(expected), rtol=1e-8, atol=1e-300)
    np.testing.assert_array_equal(result.probabilities > 0, expected > -np.inf)


@pytest.mark.parametrize("options", EXACT)
@pytest.mark.parametrize(("zeros", "spread"), KINDS)
def test_exact_answers_equal_enumeration(options, zeros, spread):
    # The larger models have clusters of many tiles.
    for seed, variables in [*((seed, None) for seed in range(25)), (1, 14), (2, 14), (3, 15)]:
        model, evidence = random_model(seed, zeros, spread, variables)
        logs = log_joint(model, evidence)
        if logs.max() == -np.inf:
            with pytest.raises(InputError, match="impossible"):
                marginals(model, evidence, **options)
        else:
            assert_exact(marginals(model, evidence, **options), logs)


@pytest.mark.parametrize("options", APPROXIMATE)
@pytest.mark.parametrize(("zeros", "spread"), KINDS)
def test_approximate_answers_are_distributions_with_sound_zeros(options, zeros, spread):
    limit = {} if options["method"] == "mini-clustering" else {"maxiter": 30}
    for seed in range(25):
        model, evidence = random_model(seed, zeros, spread)
        logs = log_joint(model, evidence)
        if logs.max() == -np.inf:
            with pytest.raises(InputError, match="impossible"):
                marginals(model, evidence, **options, **limit)
            continue
        result = marginals(model, evidence, **options, **limit)
        assert [p.sum() for p in result] == pytest.approx([1] * len(result))
        assert (result.probabilities[log_marginals(logs) > -np.inf] > 0).all()
        assert math.isfinite(result.log_z)
        assert result.evidence_possible
        if result.exact:
            assert_exact(result, logs)


@pytest.mark.parametrize(("zeros", "spread"), KINDS)
def test_one_wide_cluster_with_many_tables_around_it(zeros, spread):
    random = np.random.default_rng(5)
    states = [2, 3, 2, 2, 5, 2, 2, 3, 2, 2, 2, 2, 2, 2]
    scopes = [list(range(11)), *([*random.permutation(11)[:k].tolist(), 11 + k % 3] for k in (1, 2, 3, 4, 6))]
    scopes += [random.permutation(11)[:3].tolist() for _ in range(6)]
    tables = [np.exp(np.clip(spread * random.normal(size=np.take(states, s)), -700, 700)) for s in scopes]
    model = Model(
        states, [(s, t * (random.random(t.shape) >= zeros)) for s, t in zip(scopes, tables, strict=True)]
    )
    assert_exact(marginals(model), log_joint(model))


def test_a_deep_message_down_a_wide_tree_keeps_the_answer():
    # The root's many strong fields make the message to the wide leaf span more than a float's range.
    random, clique = np.random.default_rng(0), list(range(1, 14))
    fields = [([v], [1, 1e-40]) for v in clique]
    model = Model([2] * 14, [(range(14), random.random([2] * 14)), *fields])
    result, expected = marginals(model, order="index"), np.exp(log_marginals(log_joint(model)))
    np.testing.assert_allclose(result.probabilities, expected, rtol=1e-9)


def test_mini_clusterings_own_wiring_is_exact_when_no_group_splits(monkeypatch):
    # An order that seems too wide keeps the method from handing the model to exact elimination.
    monkeypatch.setattr(EliminationOrder, "complete", False)
    for seed in range(12):
        model = random_model(seed, variables=9)[0]
        result, logs = (
            marginals(model, method="mini-clustering", ibound=9, order="min-fill"),
            log_joint(model),
        )
        assert result.reason == "two passes"
        np.testing.assert_allclose(result.probabilities, np.exp(log_marginals(logs)), rtol=1e-9)
        assert result.log_z == pytest.approx(logsumexp(logs))


@pytest.mark.parametrize(
    "states", [[2, 70_000], [70_000, 2], [3, 600, 5], [40, 200, 3, 2], [5, 63, 130], [7, 11, 2, 13, 3, 9]]
)
def test_tiles_of_any_shape(states):
    random, n = np.random.default_rng(1), len(states)
    scopes = [list(range(n)), *([v] for v in range(n)), *([v, v - 1] for v in range(1, n)), [0, n - 1]]
    model = Model(states, [(scope, random.random(np.take(states, scope))) for scope in scopes])
    result, logs = marginals(model, order="index", joint=[n - 1, 0]), log_joint(model)
    assert_exact(result, logs)
    expected = np.einsum(np.exp(logs - logsumexp(logs)), range(n), [n - 1, 0])
    np.testing.assert_allclose(result.joint(n - 1, 0), expected, rtol=1e-9)


def plain_bp(model, iterations=300):
    """Textbook BP on the factor graph, and the Bethe free energy at its fixed point."""
    scopes = [model.scope(f).tolist() for f in range(model.n_factors)]
    sent = {(f, v): np.ones(model.cardinalities[v]) for f, scope in enumerate(scopes) for v in scope}

    def product(v, but=None):
        return np.prod([m for (f, w), m in sent.items() if w == v and f != but], axis=0)

    def belief(f, but=None):
        heard = [x for k, v in enumerate(scopes[f]) if v != but for x in (product(v, f), [k])]
        axes = list(range(len(scopes[f])))
        table = np.einsum(model.table(f), axes, *heard, axes if but is None else [scopes[f].index(but)])
        return table / table.sum()

    for _ in range(iterations):
        for f, v in sent:
            sent[f, v] = belief(f, v)
    beliefs = [product(v) / product(v).sum() for v in range(model.n_variables)]
    log_z = sum((belief(f) * np.log(model.table(f) / belief(f))).sum() for f in range(len(scopes)))
    log_z += sum((sum(v in s for s in scopes) - 1) * (b @ np.log(b)) for v, b in enumerate(beliefs))
    return np.concatenate(beliefs), log_z


@pytest.mark.parametrize("sweep", ["sequential", "parallel", "residual"])
@pytest.mark.parametrize("damping", [0, 0.4])
def test_bp_reaches_the_textbook_fixed_point(sweep, damping):
    model = ising(3, 3, coupling=0.6)
    expected, log_z = plain_bp(model, 25)
    result = marginals(model, method="bp", sweep=sweep, damping=damping, rtol=1e-11)
    assert (result.exact, result.converged, result.log_z_kind) == (False, True, "Bethe estimate")
    np.testing.assert_allclose(result.probabilities, expected, atol=1e-9)
    assert result.log_z == pytest.approx(log_z, abs=1e-8)


@pytest.mark.parametrize(
    "options",
    [{"method": "ijgp"}, {"method": "ijgp", "construction": "grouping"}, {"method": "mini-clustering"}],
)
def test_larger_clusters_are_more_accurate(options):
    model = ising(9, 9, coupling=0.7)
    truth = marginals(model)
    small, large = (marginals(model, ibound=i, **options) for i in (2, 8))
    errors = [np.abs(result.probabilities - truth.probabilities).mean() for result in (small, large)]
    assert errors[1] < errors[0] * (0.9 if "construction" in options else 0.5)
    assert abs(large.log_z - truth.log_z) < 0.02 * truth.log_z
    assert not large.exact


def test_a_long_chain_neither_overflows_nor_loses_accuracy():
    n, link = 100_000, np.array([[9e3, 1e3], [3e3, 7e3]])
    model = Model.from_arrays(np.full(n, 2), [(np.column_stack([np.arange(n - 1), np.arange(1, n)]), link)])
    for method in ("auto", "bp"):
        result = marginals(model, {0: 0}, method=method)
        assert result.exact
        assert result.log_z == pytest.approx((n - 1) * math.log(1e4), rel=1e-11)
        np.testing.assert_allclose([result[1], result[n - 1]], [[0.9, 0.1], [0.75, 0.25]], rtol=1e-9)


def test_evidence_beyond_the_range_of_a_float_can_still_be_overturned():
    # A thousand witnesses make b's state 1 less likely by 9**1000, and as many tell a's copy the opposite.
    n, noisy = 1000, np.array([[0.9, 0.1], [0.1, 0.9]])
    links = np.column_stack([np.repeat([0, 1], n), 2 + np.arange(2 * n)])
    model = Model.from_arrays(np.full(2 * n + 2, 2), [([[0, 1]], np.diag([1.0, 3.0])), (links, noisy)])
    one_sided = dict.fromkeys(range(2, n + 2), 0)
    assert 0 < marginals(model, one_sided)[0][1] < 1e-300
    result = marginals(model, one_sided | dict.fromkeys(range(n + 2, 2 * n + 2), 1))
    np.testing.assert_allclose(result[0], [0.25, 0.75], rtol=1e-9)
    assert result.log_z == pytest.approx(n * math.log(0.09) + math.log(4))


def test_models_with_nothing_to_pass():
    assert marginals(Model([3], []))[0] == pytest.approx([1 / 3] * 3)
    assert marginals(Model([3, 1], [])).log_z == pytest.approx(math.log(3))
    decided = marginals(Model([2], [([0], [0.25, 0.75])]), {0: 1}, method="bp")
    assert (decided[0].tolist(), decided.exact, decided.log_z) == ([0, 1], True, math.log(0.75))


def test_an_odd_cycle_of_inequalities_is_proved_impossible():
    model = Model([2] * 5, [([v, (v + 1) % 5], 1 - np.eye(2)) for v in range(5)])
    for method in ("auto", "bp"):
        with pytest.raises(InputError, match="model is impossible"):
            marginals(model, method=method)


def test_an_unproved_contradiction_is_not_called_possible():
    holes = 11
    pairs = [[a, b] for a in range(holes + 1) for b in range(a)]
    model = Model.from_arrays(np.full(holes + 1, holes), [(pairs, 1 - np.eye(holes))])
    assert marginals(model, method="bp").evidence_possible is None


@pytest.mark.parametrize("options", [{}, {"method": "mini-clustering", "ibound": 20}, {"blocks": 2}])
def test_soft_evidence_and_joints(options):
    for seed in range(8):
        model, _ = random_model(seed, zeros=0.05, variables=7)
        evidence = {1: 0, 2: np.linspace(0.2, 3, model.cardinalities[2])}
        logs = log_joint(model, evidence)
        if logs.max() > -np.inf:
            result = marginals(model, evidence, joint=[[5, 1, 0, 2], [6, 3]], **options)
            assert_exact(result, logs)
            joint = np.exp(logs - logsumexp(logs))
            for asked in ([5, 1, 0, 2], [2, 5], [3, 6]):
                np.testing.assert_allclose(
                    result.joint(*asked), np.einsum(joint, range(7), asked), atol=1e-12
                )
            with pytest.raises(InputError, match="not computed"):
                result.joint(0, 6)


@pytest.mark.parametrize("method", ["ijgp", "mini-clustering"])
def test_an_approximate_joint_is_near_the_exact_one(method):
    model = ising(6, 6)
    result = marginals(model, joint=[14, 15], method=method, ibound=5)
    assert not result.exact
    np.testing.assert_allclose(
        result.joint(15, 14),
        marginals(model, joint=[14, 15]).joint(15, 14),
        atol=0.03 if method == "ijgp" else 0.15,
    )


def test_new_evidence_needs_no_rebuilding_and_leaves_no_trace():
    for seed in range(10):
        model, _ = random_model(seed, zeros=0.05, variables=7)
        if log_joint(model, {6: 0}).max() == -np.inf:
            continue
        with Inference(model, {6: 0}) as inference:
            for evidence in ({0: 0, 3: 0}, {}, {2: np.arange(1.0, model.cardinalities[2] + 1)}, {6: 0}):
                logs = log_joint(model, {6: 0} | evidence)
                if logs.max() > -np.inf:
                    assert_exact(inference.marginals(evidence), logs)
                else:
                    with pytest.raises(InputError, match="evidence is impossible"):
                        inference.marginals(evidence)
    model = ising(5, 5)
    with Inference(model, method="bp") as inference:
        for evidence in ({3: 1}, {3: 0}):
            expected = marginals(model, evidence, method="bp")
            np.testing.assert_allclose(
                inference.marginals(evidence).probabilities, expected.probabilities, atol=1e-7
            )


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"method": "ijpg"}, "Did you mean 'ijgp'"),
        ({"method": "bp", "ibound": 3}, "does not apply"),
        ({"method": "exact", "damping": 0.5}, "does not apply"),
        ({"method": "mini-clustering", "schedule": "async"}, "does not apply"),
        ({"construction": "grouping"}, "does not apply"),
        ({"ibound": 0}, "whole number"),
        ({"order": [0, 1, 1, 2]}, "each variable once"),
        ({"joint": [0, 0]}, "distinct"),
        ({"ibuond": 3}, "Did you mean 'ibound'"),
    ],
)
def test_wrong_options_are_refused(options, complaint):
    with pytest.raises(InputError, match=complaint):
        marginals(ising(2, 2), **options)


def test_a_result_contains_its_variables():
    result = marginals(Model({"a": 2, "b": 3}, []))
    assert ["b" in result, 1 in result, "c" in result, 2 in result] == [True, True, False, False]
    assert 7 in marginals(Model({7: 2}, []))
