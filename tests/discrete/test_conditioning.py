"""Exact marginals under a memory limit and on several blocks: cutsets, recomputation and saved cases."""

import os
import signal

import numpy as np
import pytest
from enumeration import ising, log_joint, log_marginals, random_model
from scipy.special import comb, logsumexp

import distbp
from distbp.discrete.joingraph import driver
from distbp.discrete.joingraph.exact import cutset, splitting
from distbp.discrete.joingraph.exact.choice import ExactChoice
from distbp.discrete.joingraph.exact.recomputation import arrange
from distbp.discrete.joingraph.planner import Planner
from distbp.discrete.joingraph.schedule import IboundSchedule
from distbp.discrete.model.evidence import resolve_evidence
from distbp.discrete.model.simplify import reduce_model
from distbp.discrete.options import MarginalOptions
from distbp.runtime import checkpoint, options
from distbp.runtime.run import Run
from distbp.runtime.session import Session


def force(monkeypatch, choose):
    """Make every exact plan the one that `choose` picks, however small the model is."""
    monkeypatch.setattr(splitting, "_LONG", 0)
    monkeypatch.setattr(splitting, "_LONG_PER_CLUSTER", 0)

    def quickest(choice, planner, budget, placement, most_work):
        return splitting.ExactSplit(choose(choice, planner, placement.blocks), 0.0, placement)

    monkeypatch.setattr(splitting, "_quickest", quickest)


def tightest(choice, order, cut, blocks):
    """Return the plan with all but the least memory, which recomputes the most."""
    memory = choice.given(order, cut, np.inf, blocks).cost.memory + 64
    while choice.given(order, cut, memory - 32 * blocks, blocks):
        memory -= 32 * blocks
    return choice.given(order, cut, memory, blocks)


@pytest.mark.parametrize("seed", range(40))
def test_any_cutset_gives_the_enumerated_answer(seed, monkeypatch):
    random = np.random.default_rng(seed)
    model, evidence = random_model(seed, zeros=0.1 * (seed % 3), spread=(1, 200)[seed % 2], variables=12)

    def choose(choice, planner, blocks):
        count = len(planner.reduced.variables)
        cut = random.permutation(count)[: min(seed % 4, count - 1)]
        if seed % 5 == 0:
            return choice.whole(blocks)[0]
        return tightest(choice, np.r_[np.setdiff1d(np.arange(count), cut), cut], len(cut), blocks)

    force(monkeypatch, choose)
    monkeypatch.setattr(cutset, "_SUM_WORK", 1)
    logs = log_joint(model, evidence)
    if logsumexp(logs) == -np.inf:
        with pytest.raises(distbp.InputError, match="impossible"):
            distbp.marginals(model, evidence, blocks=1 + seed % 3)
        return
    result, truth = distbp.marginals(model, evidence, blocks=1 + seed % 3), log_marginals(logs)
    assert result.exact
    assert result.log_z == pytest.approx(logsumexp(logs), abs=1e-9)
    np.testing.assert_allclose(result.probabilities, np.exp(truth), rtol=1e-8, atol=1e-300)
    assert np.array_equal(result.probabilities > 0, truth > -np.inf)


@pytest.mark.parametrize("shape", [(14, 14), (11, 60)])
@pytest.mark.parametrize("blocks", [1, 2])
def test_a_memory_limit_costs_time_and_not_exactness(shape, blocks):
    model = ising(*shape, coupling=1.0)
    truth, needed = distbp.marginals(model, joint=[3, 40]), distbp.diagnose(model).memory
    result = distbp.marginals(model, joint=[3, 40], method="exact", memory_limit=needed / 2, blocks=blocks)
    assert result.log_z == pytest.approx(truth.log_z, rel=1e-12)
    np.testing.assert_allclose(result.probabilities, truth.probabilities, rtol=1e-9)
    np.testing.assert_allclose(result.joint(3, 40), truth.joint(3, 40), rtol=1e-9)
    found = distbp.diagnose(model, memory_limit=needed / 2)
    assert found.method == "exact"
    assert found.memory <= needed / 2


def test_a_chain_needs_room_for_the_logarithm_of_its_length():
    count = 1024
    parent = np.r_[1:count, -1]
    found = arrange(np.arange(count), parent, np.ones(count, int), 16)
    assert found.length <= 16
    assert sum(len(leg.again) for leg in found.legs) <= 4 * count
    assert np.concatenate([leg.outward for leg in found.legs]).tolist() == [*reversed(range(count))]


def test_a_checkpoint_keeps_the_finished_cases(tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "_ROUND_WORK", 0)
    monkeypatch.setattr(checkpoint, "SAVE_SECONDS", 0)
    pairs = np.array(np.triu_indices(17, 1)).T
    tables = np.exp(0.3 * np.random.default_rng(0).normal(size=(len(pairs), 2, 2)))
    model, path = distbp.Model.from_arrays(np.full(17, 2), [(pairs, tables)]), tmp_path / "cases"
    saving = {"method": "exact", "checkpoint": path}
    with pytest.raises(distbp.NotConvergedError, match="stopped"):
        distbp.marginals(model, memory_limit=4e5, callback=lambda check: check.iteration == 3, **saving)
    result = distbp.marginals(model, blocks=2, **saving)
    assert result.history[0].iteration == 6
    assert sum(block.sweeps for block in result.block_stats) == result.history[0].details["cases"] - 4
    np.testing.assert_allclose(result.probabilities, np.exp(log_marginals(log_joint(model))), rtol=1e-9)
    assert not path.exists()


def test_subtrees_that_no_case_changes_are_passed_once():
    model = ising(12, 40)
    reduced = reduce_model(model, resolve_evidence(model, None))
    by_column = np.arange(480).reshape(12, 40).T.ravel()
    choice = ExactChoice(reduced.factors.renumbered(by_column), np.empty(0, int), 0)
    plan = choice.given(np.r_[:460, 461:480, 460], 1, np.inf, 1)
    assert plan.varying.work < plan.shared.work / 2


def complete_graph(n):
    """Return a model of n alike variables, and its log Z."""
    pairs, ones = np.array(np.triu_indices(n, 1)).T, np.arange(n + 1)
    model = distbp.Model.from_arrays(np.full(n, 2), [(pairs, np.exp([[0.0, 0.0], [0.0, 0.01]]))])
    return model, logsumexp(0.01 * comb(ones, 2), b=comb(n, ones))


def test_a_lost_actor_costs_no_case_that_was_saved(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "_ROUND_WORK", 0)
    monkeypatch.setattr(checkpoint, "SAVE_SECONDS", 0)
    model, log_z = complete_graph(29)
    path = tmp_path / "cases"
    settings = options.RunOptions(cluster=cluster)
    with Session(settings, settings.placement()) as session, Run(settings) as run:
        victims = session.run(lambda *_: os.getpid(), None, run)[1:]

    def kill(_):
        if victims and path.exists():
            os.kill(victims.pop(), signal.SIGKILL)

    result = distbp.marginals(
        model, method="exact", cluster=cluster, checkpoint=path, callback=kill, memory_limit=1e7
    )
    assert result.recoveries == 1
    assert 0 < sum(block.sweeps for block in result.block_stats) < result.history[0].details["cases"]
    assert result.log_z == pytest.approx(log_z, rel=1e-12)


@pytest.mark.parametrize(("variables", "workers"), [(24, 0), (34, 4)])
def test_workers_are_planned_only_when_they_pay(variables, workers, monkeypatch):
    monkeypatch.setattr(options, "usable_cores", lambda: 4)
    model, settings = complete_graph(variables)[0], MarginalOptions(time_limit=100)
    with Run(settings) as run:
        planner = Planner(model, reduce_model(model, resolve_evidence(model, None)), settings)
        assert IboundSchedule(planner, settings, run).exact().placement.workers == workers
