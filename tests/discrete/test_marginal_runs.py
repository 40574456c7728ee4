"""Blocks, Ray, budgets, checkpoints and interruption."""

import os
import signal
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from enumeration import ising, random_model

from distbp import Delays, Inference, InputError, Interrupted, NotConvergedError, gallery, marginals
from distbp.discrete.joingraph import budget, schedule
from distbp.runtime import schedules as relaxation
from distbp.runtime.block import Block

IJGP = {"method": "ijgp", "ibound": 4, "rtol": 1e-10}


@pytest.fixture(scope="module")
def grid():
    return ising(12, 12, coupling=0.4)


def assert_same(result, expected, atol=1e-8):
    np.testing.assert_allclose(result.probabilities, expected.probabilities, atol=atol, rtol=0)
    assert result.log_z == pytest.approx(expected.log_z, abs=100 * atol + 1e-10)


@pytest.mark.parametrize(
    "options",
    [
        {"blocks": 2},
        {"blocks": 7, "sweep": "residual"},
        {"blocks": 12, "sweep": "parallel", "damping": 0.2},
        {"partitioner": np.arange(144) // 50},
        {"blocks": 4, "partitioner": "contiguous", "schedule": "async", "max_staleness": 1},
        *(
            {
                "blocks": 5,
                "schedule": "async",
                "delays": Delays(stall_probability=0.3, stall_sweeps=8, seed=seed),
            }
            for seed in range(3)
        ),
    ],
)
def test_blocks_reach_the_same_fixed_point(grid, options):
    result = marginals(grid, **IJGP, **options)
    assert result.converged
    assert sum(stats.bytes for stats in result.block_stats) > 0
    assert_same(result, marginals(grid, **IJGP))


@pytest.mark.parametrize("seed", range(4))
def test_quiet_blocks_have_not_converged_while_news_is_on_its_way(seed):
    model, options = ising(5, 5, coupling=0.7), {"method": "bp", "rtol": 1e-9}
    delays = Delays(link_sweeps=30, seed=seed)
    result = marginals(model, blocks=2, schedule="async", delays=delays, maxiter=10**5, **options)
    assert result.converged
    assert_same(result, marginals(model, **options))


def test_the_state_returned_is_the_one_that_was_found_converged(monkeypatch):
    # Blocks sweep on while a check is decided. Here old news reaches them then, and unsettles them.
    model = ising(5, 5, coupling=0.7)
    options = {"method": "bp", "blocks": 2, "schedule": "async", "delays": Delays(link_sweeps=3)}
    undisturbed = marginals(model, **options)
    checks, first_news, news, check = Counter(), {}, Block.news, relaxation._check

    def counted(block, *arguments):
        checks[block.index] += 1
        return check(block, *arguments)

    def replayed(block):
        if fresh := news(block):
            first_news.setdefault(block.index, fresh)
        return first_news.pop(block.index, {}) if checks[block.index] == len(undisturbed.history) else fresh

    monkeypatch.setattr(relaxation, "_check", counted)
    monkeypatch.setattr(Block, "news", replayed)
    result = marginals(model, **options)
    assert result.converged
    assert sum(s.sweeps for s in result.block_stats) > sum(s.sweeps for s in undisturbed.block_stats)
    assert_same(result, marginals(model, method="bp"), atol=1e-7)


def test_more_blocks_than_clusters():
    model = ising(3, 3)
    assert_same(marginals(model, method="bp", blocks=40), marginals(model, method="bp"), atol=1e-7)


def test_parallel_sweeps_do_not_depend_on_the_blocks(grid):
    options = IJGP | {"sweep": "parallel", "maxiter": 3}
    assert_same(marginals(grid, blocks=5, **options), marginals(grid, **options), atol=1e-14)


def test_mini_clustering_does_not_depend_on_the_blocks(grid):
    options = {"method": "mini-clustering", "ibound": 5}
    assert_same(marginals(grid, blocks=4, **options), marginals(grid, **options), atol=1e-14)


def test_on_ray(grid, cluster):
    expected = marginals(grid, blocks=3, workers=0, **IJGP)
    synchronous = marginals(grid, blocks=3, cluster=cluster, **IJGP)
    assert synchronous.workers == 2
    assert_same(synchronous, expected, atol=0)
    assert_same(marginals(grid, cluster=cluster, schedule="async", **IJGP), expected)
    with Inference(grid, cluster=cluster) as inference:
        for evidence in ({5: 1}, {70: 0}):
            assert_same(inference.marginals(evidence), marginals(grid, evidence), atol=1e-12)


def test_auto_climbs_within_its_budget_and_repeats(monkeypatch):
    monkeypatch.setattr(budget, "SECONDS", 1.0)
    monkeypatch.setattr(schedule, "_FIRST_WORK", 2e6)
    model = ising(26, 26, coupling=0.5)
    result = marginals(model, maxiter=1000)
    sizes = [check.details["ibound"] for check in result.history]
    assert (result.exact, result.method, result.ibound) == (False, "ijgp", sizes[-1])
    assert sizes == sorted(sizes)
    assert sizes[0] < sizes[-1]
    assert_same(marginals(model, maxiter=1000), result, atol=0)


def test_auto_takes_ibound_as_a_cap(grid):
    assert marginals(grid, ibound=30).exact
    capped = marginals(grid, ibound=6)
    assert (capped.exact, capped.ibound) == (False, 6)


@pytest.mark.parametrize(("side", "options"), [(17, {}), (28, {}), (28, {"sweep": "parallel"})])
def test_the_memory_limit_is_kept(side, options, monkeypatch):
    monkeypatch.setattr(budget, "SECONDS", 1.0)
    model, limit = ising(side, side), 6e6
    marginals(model, memory_limit=limit, maxiter=2, **options)
    tracemalloc.start()
    result = marginals(model, memory_limit=limit, maxiter=2, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert limit / 4 < peak <= limit
    assert result.exact == (side == 17)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "exact", "memory_limit": 1e7},
        {"method": "ijgp", "ibound": 25, "memory_limit": 1e7},
        {"method": "mini-clustering", "ibound": 25, "memory_limit": 1e7},
        {"memory_limit": 1000},
    ],
)
def test_what_cannot_fit_is_refused(options):
    with pytest.raises(InputError, match=r"needs .* memory, but only .* are allowed"):
        marginals(ising(48, 48), time_limit=0.5, **options)


def test_with_no_time_there_is_still_an_answer():
    model = ising(22, 22)
    for options in ({}, {"method": "ijgp", "ibound": 22}, {"method": "bp"}):
        result = marginals(model, time_limit=0, **options)
        assert (result.exact, result.converged, result.reason) == (False, False, "time limit")
        assert result.probabilities.sum() == pytest.approx(484)
    with pytest.raises(NotConvergedError, match="time_limit"):
        marginals(model, method="exact", order="sweep", time_limit=0)


def test_a_run_that_will_not_settle_ends_and_damping_comes_in_by_itself():
    model = ising(6, 6, coupling=1.5, seed=3)
    undamped = marginals(model, method="bp", damping=0)
    assert (undamped.converged, undamped.reason) == (False, "stalled")
    assert marginals(model, method="bp").converged


def test_maxiter_zero_passes_nothing_around_loops():
    model = random_model(3, variables=9)[0]
    result = marginals(model, method="bp", maxiter=0)
    assert (result.iterations, result.converged, result.reason) == (0, False, "maxiter")


def test_a_checkpoint_resumes_on_other_blocks(grid, tmp_path):
    path, options = tmp_path / "run.ckpt", IJGP | {"sweep": "parallel"}
    marginals(grid, maxiter=4, blocks=3, checkpoint=path, **options)
    with pytest.raises(InputError, match="another problem"):
        marginals(grid, {0: 1}, checkpoint=path, **options)
    resumed = marginals(grid, maxiter=6, blocks=2, checkpoint=path, **options)
    assert [check.iteration for check in resumed.history] == [5, 6]
    assert_same(resumed, marginals(grid, maxiter=6, **options), atol=1e-14)
    assert marginals(grid, checkpoint=path, **options).converged
    assert not path.exists()


def test_ctrl_c_keeps_the_state_so_far(grid):
    def interrupt(check):
        if check.iteration == 2:
            os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(Interrupted) as caught:
        marginals(grid, callback=interrupt, **IJGP)
    result = caught.value.result
    assert result.reason == "interrupted"
    assert_same(result, marginals(grid, maxiter=result.iterations, **IJGP), atol=0)


def test_a_second_block_adds_few_iterations_on_a_grid():
    grid = gallery.ising_grid(60, 0.5)
    one, two = (marginals(grid, method="ijgp", ibound=6, blocks=blocks) for blocks in (1, 2))
    assert two.iterations <= one.iterations + 3
    assert two.log_z == pytest.approx(one.log_z, abs=1e-6)
