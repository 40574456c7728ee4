import os
import signal

import numpy as np
import pytest
from check_failures import actor_ids
from enumeration import ising, log_joint, random_model

from distbp import Delays, InputError, Model, NotConvergedError, most_probable


def run(model, evidence=None, ibound=None, **options):
    result = most_probable(model, evidence, method="join-graph", ibound=ibound, **options)
    return result, result.history


@pytest.mark.parametrize(("ibound", "blocks"), [(None, 1), (2, 1), (3, 1), (None, 3), (2, 4)])
@pytest.mark.parametrize(("zeros", "spread"), [(0.0, 1.0), (0.25, 1.0), (0.1, 200.0)])
def test_the_bound_and_the_assignment_enclose_the_optimum(ibound, blocks, zeros, spread):
    for seed, variables in [*((seed, None) for seed in range(12)), (1, 14), (2, 14)]:
        model, evidence = random_model(seed, zeros, spread, variables)
        logs = log_joint(model, evidence)
        if logs.max() == -np.inf:
            with pytest.raises(InputError, match="impossible"):
                run(model, evidence, ibound, blocks=blocks)
            continue
        best, history = run(model, evidence, ibound, maxiter=8, blocks=blocks)
        assert best.energy == pytest.approx(-logs[tuple(best.assignment)], abs=1e-8)
        assert all(check.details["lower_bound"] <= -logs.max() + 1e-8 for check in history)
        assert best.optimal or ibound
        if best.optimal:
            assert best.energy == pytest.approx(-logs.max(), rel=1e-7, abs=1e-7)


def test_iterating_tightens_the_bound_and_polishing_finds_the_optimum():
    model = ising(8, 8, coupling=1.0)
    optimum, (best, history) = run(model)[0], run(model, ibound=3)
    first = history[0].details["lower_bound"]
    assert first + 0.25 * (optimum.energy - first) < best.lower_bound <= optimum.energy + 1e-9
    assert best.energy == pytest.approx(optimum.energy)


@pytest.mark.parametrize("ibound", [None, 3])
def test_maxiter_zero_only_decodes(ibound):
    model = ising(4, 4, coupling=2.0)
    result, logs = most_probable(model, method="join-graph", ibound=ibound, maxiter=0), log_joint(model)
    assert (result.iterations, result.reason, len(result.history)) == (0, "maxiter", 1)
    assert result.lower_bound < -logs.max() <= result.energy + 1e-12
    assert result.energy == pytest.approx(-logs[tuple(result.assignment)])


@pytest.mark.parametrize("blocks", [1, 3])
def test_backjumping_agrees_with_enumeration_on_satisfiability(blocks):
    outcomes = set()
    for seed in range(40):
        random = np.random.default_rng(seed)
        scopes = np.array([random.permutation(12)[:3] for _ in range(58)])
        clauses = (np.arange(8) != random.integers(8, size=(58, 1))).reshape(-1, 2, 2, 2)
        model = Model.from_arrays(np.full(12, 2), [(scopes, clauses)])
        outcomes.add(satisfiable := log_joint(model).max() == 0)
        if satisfiable:
            assert run(model, ibound=3, blocks=blocks)[0].energy == 0
        else:
            with pytest.raises(NotConvergedError, match="no assignment meets all"):
                run(model, ibound=3, blocks=blocks)
    assert outcomes == {True, False}


def bounds(history):
    return [check.details["lower_bound"] for check in history]


@pytest.mark.parametrize("options", [{"blocks": 5}, {"partitioner": np.arange(100) % 3}], ids=["5", "given"])
def test_blocks_pass_the_same_messages_and_decode_the_same_assignments(options):
    model = ising(10, 10, coupling=1.0)
    (_, one), (result, many) = run(model, ibound=3, maxiter=4), run(model, ibound=3, maxiter=4, **options)
    assert sum(stats.bytes for stats in result.block_stats) > 0
    assert bounds(many) == pytest.approx(bounds(one), rel=1e-12)
    assert [check.details["energy"] for check in many[:4]] == [check.details["energy"] for check in one[:4]]


def test_a_checkpoint_holds_the_trades_and_the_best_assignment(tmp_path):
    model, path = ising(10, 10, coupling=1.0), tmp_path / "run.ckpt"
    first, _ = run(model, ibound=3, maxiter=2, blocks=2, checkpoint=path)
    with pytest.raises(InputError, match="another problem"):
        run(model, {0: 1}, ibound=3, checkpoint=path)
    _, resumed = run(model, ibound=3, maxiter=4, blocks=3, checkpoint=path)
    assert resumed[0].details["energy"] <= first.energy
    assert bounds(resumed) == pytest.approx(bounds(run(model, ibound=3, maxiter=4)[1][1:]), rel=1e-12)


def test_a_lost_actor_costs_only_time(cluster):
    model, victim, sweeps = ising(8, 8, coupling=1.0), actor_ids(cluster)[1], []

    class Fatal(Delays):
        """Kills an actor as it asks for its third stall. The run may end before a callback hears of it."""

        def __getattribute__(self, name):
            if name == "stall_sweeps" and os.getpid() == victim:
                sweeps.append(None)
                if len(sweeps) == 3:
                    os.kill(victim, signal.SIGKILL)
            return super().__getattribute__(name)

    result, _ = run(model, ibound=3, cluster=cluster, delays=Fatal(1, 1))
    assert result.recoveries == 1
    assert result.energy == pytest.approx(run(model)[0].energy)
