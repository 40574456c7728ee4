"""Bounds on log Z, and the estimates of `auto` where exact marginals are out of reach."""

import itertools
import json
import math
import os
import signal

import numpy as np
import pytest
from enumeration import ising, log_joint, log_marginals, random_model
from scipy.special import comb, logsumexp

import distbp
from distbp.discrete import clauses
from distbp.discrete.joingraph import anytime, budget, schedule
from distbp.discrete.joingraph.plan import Queries
from distbp.discrete.joingraph.refinement.particles import Proposal, Sampler
from distbp.discrete.joingraph.refinement.pool import Pool
from distbp.discrete.joingraph.refinement.weighted import MiniBuckets
from distbp.discrete.model.evidence import resolve_evidence
from distbp.discrete.model.simplify import reduce_model


def factors_of(model):
    reduced = reduce_model(model, resolve_evidence(model, None))
    return reduced.renumbered(np.arange(len(reduced.variables))).factors, reduced.log_scale


def sampler_of(factors, ibound):
    return Sampler(factors, MiniBuckets(factors, ibound).tighten(3)[0], Queries.of(factors, np.empty(0, int)))


def ferromagnet(n):
    """Return a complete graph with two modes, its log Z, and the probability of a variable's second state."""
    pairs, signs = np.array(np.triu_indices(n, 1)).T, np.array([-1, 1])
    groups = [(pairs, np.exp(2.4 / n * np.outer(signs, signs))), (np.arange(n), np.exp(0.08 / n * signs))]
    ones = np.arange(n + 1)
    logs = np.log(comb(n, ones)) + 1.2 / n * ((2 * ones - n) ** 2 - n) + 0.08 / n * (2 * ones - n)
    truth = np.exp(logs - logsumexp(logs)) @ ones / n
    return distbp.Model.from_arrays(np.full(n, 2), groups), logsumexp(logs), truth


def formula(variables, clauses, seed):
    random = np.random.default_rng(seed)
    scopes = np.array([random.permutation(variables)[:3] for _ in range(clauses)])
    tables = (np.arange(8) != random.integers(8, size=(clauses, 1))).reshape(-1, 2, 2, 2)
    return distbp.Model.from_arrays(np.full(variables, 2), [(scopes, tables.astype(float))])


@pytest.fixture
def inexact(monkeypatch):
    """Keep `auto` from exact inference and large clusters, on a small budget."""
    monkeypatch.setattr(budget, "SECONDS", 0.04)
    monkeypatch.setattr(
        schedule.IboundSchedule, "exact", lambda self: self.planner.order_for_exact() and None
    )
    monkeypatch.setattr(schedule, "_WIDEST", 3)


@pytest.mark.parametrize("seed", range(30))
def test_the_bounds_hold_against_enumeration(seed, inexact):
    model, evidence = random_model(seed, zeros=0.1 * (seed % 3), spread=(1, 5, 200)[seed // 10], variables=12)
    logs = log_joint(model, evidence)
    for options in ({}, {"method": "bp"}, {"method": "mini-clustering", "ibound": 2}, {"ibound": 2}):
        try:
            result = distbp.marginals(model, evidence, **options)
        except distbp.InputError:
            assert logsumexp(logs) == -np.inf
            continue
        lower, upper = result.log_z_bounds
        slack = 1e-9 * result.exact
        assert lower - slack <= logsumexp(logs) <= upper + slack
        assert (lower == upper) == result.exact
        assert upper < np.inf
        assert (lower > -np.inf) == bool(result.evidence_possible)
        if lower > -np.inf:
            assert (result.probabilities[log_marginals(logs) > -np.inf] > 0).all()


def test_weighted_mini_buckets_tighten_with_iterations_and_size():
    model = ising(4, 4, coupling=1.0)
    factors, truth = factors_of(model)[0], logsumexp(log_joint(model))
    bounds = [
        MiniBuckets(factors, size).tighten(count)[1] for size, count in [(2, 0), (2, 9), (4, 9), (5, 0)]
    ]
    assert bounds[0] > bounds[1] > bounds[2] > truth
    assert bounds[3] == pytest.approx(truth, abs=1e-10)


@pytest.mark.parametrize("proposal", [Proposal(1.0, False), Proposal(0.5, True)])
@pytest.mark.parametrize("model", [formula(14, 45, 0), random_model(4, zeros=0.25, variables=12)[0]])
def test_runs_of_few_particles_are_unbiased(model, proposal):
    factors, scale = factors_of(model)
    sampler, truth = sampler_of(factors, 3), logsumexp(log_joint(model))
    ratios = np.exp([sampler.run(proposal, 8, (0, k), np.inf).log_z + scale - truth for k in range(300)])
    assert abs(ratios.mean() - 1) < 4 * ratios.std() / math.sqrt(300) < 0.5
    assert not proposal.oracle or ratios.all()


def test_the_oracle_finds_rare_solutions_though_it_must_forget(monkeypatch):
    monkeypatch.setattr(clauses, "_FULL", 0.001)
    monkeypatch.setattr(clauses, "_KEPT", 0.0005)
    pairs = np.array([*itertools.combinations(range(8), 2)])
    gaps = abs(np.arange(8)[:, None] - np.arange(8))
    tables = np.array([(gaps != 0) & (gaps != b - a) for a, b in pairs])
    queens = factors_of(distbp.Model.from_arrays(np.full(8, 8), [(pairs, tables.astype(float))]))[0]
    sample = sampler_of(queens, 2).run(Proposal(0.5, True), 2000, (0, 0), np.inf)
    assert math.exp(sample.log_z) == pytest.approx(92, rel=0.05)
    assert all(queens.log_value(states) == 0 for states in sample.assignments)


def test_a_formula_without_a_solution_is_refused(inexact, monkeypatch):
    monkeypatch.setattr(budget, "SECONDS", 0.3)
    with pytest.raises(distbp.InputError, match="impossible"):
        distbp.marginals(formula(60, 400, 0))


def test_samples_find_both_modes_and_repeat(monkeypatch):
    monkeypatch.setattr(budget, "SECONDS", 0.3)
    model, log_z, truth = ferromagnet(40)
    result = distbp.marginals(model, joint=[0, 1])
    assert (result.method, result.log_z_kind, result.reason) == ("sampling", "sampling estimate", "budget")
    assert abs(result[0][1] - truth) < 0.02
    assert 0 < result.marginal_change < 0.05
    assert result.joint(0, 1).sum(axis=1) == pytest.approx(result[0])
    assert result.log_z == pytest.approx(log_z, abs=0.05)
    assert log_z - 3 < result.log_z_bounds[0] < log_z < result.log_z_bounds[1] < log_z + 1
    assert json.loads(json.dumps(result.to_dict(vectors=False)))["log_z_bounds"] == [*result.log_z_bounds]
    np.testing.assert_array_equal(distbp.marginals(model, joint=[0, 1]).probabilities, result.probabilities)


def test_without_samples_conditioning_finds_both_modes(monkeypatch):
    monkeypatch.setattr(budget, "SECONDS", 1.0)
    monkeypatch.setattr(anytime, "_PILOTS", 0.0)
    model, log_z, truth = ferromagnet(50)
    result = distbp.marginals(model)
    assert result.method == "conditioned ijgp"
    assert abs(result.probabilities[1::2] - truth).max() < 0.03
    assert result.log_z == pytest.approx(log_z, abs=0.1)


def test_conditioning_finds_both_modes_of_a_grid(monkeypatch):
    monkeypatch.setattr(budget, "SECONDS", 1.0)
    monkeypatch.setattr(anytime, "_PILOTS", 0.0)
    grid, signs = ising(30, 30), np.array([-1, 1])
    links = grid.scope_vars[: 2 * 1740].reshape(-1, 2)
    groups = [(links, np.exp(0.8 * np.outer(signs, signs))), (np.arange(900), np.exp(0.3 / 900 * signs))]
    result = distbp.marginals(distbp.Model.from_arrays(np.full(900, 2), groups))
    # At this temperature nearly all the spins agree, so the two modes weigh as exp(0.3) to exp(-0.3).
    assert abs(result.probabilities[1::2] - 1 / (1 + math.exp(-0.6))).max() < 0.02


def test_noise_does_not_replace_a_good_answer():
    random, pool, truth = np.random.default_rng(0), Pool(), np.full(200, 0.5)
    for _ in range(20):
        pool.add(100, random.normal(0, 0.1), truth + random.normal(0, 0.05, 200))
    assert pool.blend(truth + 0.001, 0.0).share == 0
    assert abs(pool.blend(truth + 0.3, 0.0).probabilities - truth).max() < 0.05
    assert pool.blend(truth, 5.0).log_z == pytest.approx(0, abs=0.1)


def test_a_larger_budget_gives_tighter_bounds(monkeypatch):
    model, gaps = ising(30, 30, coupling=1.0), []
    for seconds in (0.1, 1.0):
        monkeypatch.setattr(budget, "SECONDS", seconds)
        gaps.append(np.diff(distbp.marginals(model).log_z_bounds))
    assert gaps[1] < 0.7 * gaps[0]


def test_sampling_and_cases_on_ray(cluster, monkeypatch):
    model, _, truth = ferromagnet(22)
    exact = distbp.marginals(model, cluster=cluster, memory_limit=2e7)
    assert [stats.sweeps > 0 for stats in exact.block_stats] == [True, True]
    assert exact[0][1] == pytest.approx(truth, abs=1e-12)
    monkeypatch.setattr(budget, "SECONDS", 0.3)
    model, _, truth = ferromagnet(40)
    sampled = distbp.marginals(model, cluster=cluster)
    assert (sampled.method, sampled.workers) == ("sampling", 2)
    assert abs(sampled[0][1] - truth) < 0.02


@pytest.mark.parametrize("by_signal", [False, True])
def test_sampling_can_be_stopped_and_keeps_its_answer(by_signal, monkeypatch):
    monkeypatch.setattr(budget, "SECONDS", 0.5)
    model, log_z, truth = ferromagnet(40)

    def stop(check):
        if by_signal and "log_z_bounds" in check.details:
            os.kill(os.getpid(), signal.SIGINT)
        return "log_z_bounds" in check.details

    try:
        result = distbp.marginals(model, callback=stop)
        assert not by_signal
    except distbp.Interrupted as interruption:
        result = interruption.result
    assert (result.method, result.reason) == ("sampling", "interrupted")
    assert sum("log_z_bounds" in check.details for check in result.history) == 1
    assert abs(result[0][1] - truth) < 0.05
    assert result.log_z_bounds[0] < log_z < result.log_z_bounds[1]


@pytest.mark.parametrize("name", ["2bitmax_6", "log-1"])
def test_published_counts_of_solutions_are_bounded_and_met(data, name, monkeypatch):
    monkeypatch.setattr(budget, "SECONDS", 1.5)
    path = data / "networks" / "hard" / f"{name}.cnf.uai"
    truth = float(path.with_name(f"{path.name}.PR").read_text().split()[-1]) * math.log(10)
    result = distbp.marginals(distbp.read_model(path))
    assert -np.inf < result.log_z_bounds[0] < truth < result.log_z_bounds[1] < np.inf
    assert abs(result.log_z - truth) < math.log(10)
