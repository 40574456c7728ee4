import os
import signal

import numpy as np
import psutil
import pytest
from toy_programs import (
    chain_matrix,
    cut_link,
    die,
    every_collective,
    fail,
    recall,
    remember,
    solve_chain,
    swap,
)

from distbp import Cluster, ClusterError, Delays, InputError
from distbp.runtime import checkpoint
from distbp.runtime import session as session_module
from distbp.runtime.options import RunOptions
from distbp.runtime.run import Run
from distbp.runtime.session import Session


def opened(**keywords):
    options = RunOptions.parse(keywords)
    return Session(options, options.placement()), Run(options)


def actor_ids(cluster):
    session, run = opened(cluster=cluster)
    with session:
        return session.run(remember, None, run)


@pytest.mark.parametrize("blocks", [1, 2, 11])
def test_sync_gives_the_bits_of_the_in_process_engine(cluster, blocks):
    b = np.random.default_rng(0).standard_normal(blocks)
    here, there = solve_chain(b, workers=0), solve_chain(b, cluster=cluster)
    assert here[0].tobytes() == there[0].tobytes()
    assert [entry.residual for entry in here[2].history] == [entry.residual for entry in there[2].history]
    assert [stats.bytes for stats in here[2].account.blocks] == [
        stats.bytes for stats in there[2].account.blocks
    ]


def test_collectives_agree_between_engines(cluster):
    answers = []
    for keywords in ({"workers": 0}, {"cluster": cluster}):
        session, run = opened(blocks=19, **keywords)
        with session:
            answers.append(session.run(every_collective, None, run))
    assert answers[0] == answers[1]


@pytest.mark.parametrize("max_staleness", [None, 1])
def test_async_with_delays_ends_on_a_true_residual(cluster, max_staleness):
    b = np.arange(5.0)
    delays = Delays(0.2, 10, link_sweeps=3)
    x, _, run = solve_chain(b, cluster=cluster, schedule="async", delays=delays, max_staleness=max_staleness)
    assert np.abs(b - chain_matrix(5) @ x).max() <= 1e-8
    assert any(stalled for stats in run.account.blocks for *_, stalled in stats.activity)


def test_messages_of_many_megabytes_cross_in_both_directions(cluster):
    arrays = [np.random.default_rng(k).random(9_000_000 if k else 700_000) for k in range(2)]
    session, run = opened(cluster=cluster)
    with session:
        (first, writable), (second, _) = session.run(swap, arrays.__getitem__, run)
    assert np.array_equal(first, arrays[1])
    assert np.array_equal(second, arrays[0])
    assert writable


def test_an_error_in_a_block_keeps_its_type_and_the_cluster_goes_on(cluster):
    session, run = opened(cluster=cluster)
    with session:
        with pytest.raises(InputError, match="pivot 3"):
            session.run(fail, lambda _: InputError("pivot 3"), run)
        session.prepare(remember, lambda k: k + 1, run)
        assert session.run(recall, None, run) == [3, 3]


def test_a_callback_sees_every_block_and_can_stop_the_run(cluster):
    def enough(progress):
        return all(stats.sweeps > 0 for stats in progress.blocks)

    assert solve_chain(np.ones(4), gain=1e-9, cluster=cluster, callback=enough)[1].reason == "interrupted"


def test_the_stores_of_all_sessions_are_rebuilt_after_a_loss(cluster):
    (first, run), (second, other_run) = opened(cluster=cluster), opened(cluster=cluster, blocks=3)
    with first, second:
        victim = first.prepare(remember, lambda k: k + 1, run)[1]
        second.prepare(remember, lambda k: 10, other_run)
        os.kill(victim, signal.SIGKILL)
        assert first.run(recall, None, run) == [3, 3]
        assert second.run(recall, None, other_run) == [30, 30, 30]
    assert run.account.recoveries == 1
    assert victim not in actor_ids(cluster)


@pytest.mark.parametrize(("schedule", "victim"), [("sync", 0), ("async", 1)])
def test_a_run_takes_up_from_its_snapshot_after_a_kill(cluster, monkeypatch, schedule, victim):
    monkeypatch.setattr(checkpoint, "SAVE_SECONDS", 0.0)
    victims, runs = [actor_ids(cluster)[victim]], []
    monkeypatch.setattr(Run, "__enter__", lambda run: runs.append(run) or run)

    def kill(_):
        if runs[0].saved and victims:
            os.kill(victims.pop(), signal.SIGKILL)

    b, stalls = np.arange(4.0), Delays(stall_probability=1, stall_sweeps=100)
    x, _, run = solve_chain(b, gain=0.2, cluster=cluster, schedule=schedule, callback=kill, delays=stalls)
    assert np.abs(b - chain_matrix(4) @ x).max() <= 1e-8
    assert run.account.recoveries == 1
    assert sum(entry.iteration == 0 for entry in run.history) == 1


@pytest.mark.parametrize("sender_ends", [False, True])
def test_a_message_lost_with_its_link_leads_to_a_recovery(cluster, monkeypatch, tmp_path, sender_ends):
    monkeypatch.setattr("distbp.runtime.ray.engine._HEARTBEAT_SECONDS", 0.2)
    session, run = opened(cluster=cluster)
    with session:
        assert session.run(cut_link, lambda _: (tmp_path / "cut", sender_ends), run)[1] == "message"
    assert run.account.recoveries == 1


def test_recoveries_are_bounded(cluster, monkeypatch):
    monkeypatch.setattr(session_module, "MOST_RECOVERIES", 1)
    session, run = opened(cluster=cluster)
    with session, pytest.raises(ClusterError, match="gave up after 1 recoveries"):
        session.run(die, None, run)
    assert len(set(actor_ids(cluster))) == 2


def test_more_workers_than_cores_work_and_end_with_the_call(cluster):
    workers = 3 if os.cpu_count() < 3 else 1
    session, run = opened(workers=workers)
    with session:
        actors = [psutil.Process(pid) for pid in set(session.run(remember, None, run))]
    assert len(actors) == workers
    assert psutil.wait_procs(actors, timeout=20)[1] == []


def test_more_workers_than_memory_fail_at_once(monkeypatch):
    monkeypatch.setattr("distbp.runtime.ray.pool.usable_memory", lambda: 1e9)
    with pytest.raises(ClusterError, match="64 actors need about"):
        Cluster(workers=64).__enter__()


def test_a_closed_cluster_says_so():
    cluster = Cluster(workers=1)
    cluster.close()
    with pytest.raises(InputError, match="closed"):
        solve_chain(np.ones(2), cluster=cluster)
