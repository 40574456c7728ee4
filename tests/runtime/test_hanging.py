"""A limit or Ctrl-C ends a call whatever it waits for. Without that, these tests would never end."""

import gc
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from toy_programs import compile_slowly, hang, keep_file, remember, solve_chain

from distbp import Cluster, Interrupted, NotConvergedError, gallery, solve
from distbp.runtime.deadline import LimitReached
from distbp.runtime.options import RunOptions
from distbp.runtime.ray.pool import ActorPool
from distbp.runtime.run import Run
from distbp.runtime.session import Session

pytestmark = pytest.mark.timeout(100)


def run(program, payload, **keywords):
    options = RunOptions.parse(keywords)
    with Run(options) as run, Session(options, options.placement()) as session:
        return session.run(program, lambda _: payload, run)


def actors(cluster):
    return [psutil.Process(pid) for pid in run(remember, None, cluster=cluster)]


def assert_replaced(victim, cluster):
    assert psutil.wait_procs([victim], timeout=30)[1] == []
    assert len(set(actors(cluster))) == 2


@pytest.mark.parametrize(("victim", "whole_process"), [(0, True), (1, True), (0, False)])
def test_the_limit_ends_a_run_with_a_hung_actor(cluster, victim, whole_process):
    process = actors(cluster)[victim]
    with pytest.raises(LimitReached, match="time_limit"):
        run(hang, (victim, whole_process), cluster=cluster, time_limit=0.3)
    assert_replaced(process, cluster)


def test_ctrl_c_ends_a_run_that_will_make_no_further_check(cluster):
    process = actors(cluster)[0]

    def interrupt(progress):
        if progress.iteration == 1:
            process.suspend()
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(Interrupted):
        solve_chain(np.ones(2), gain=1e-9, cluster=cluster, callback=interrupt)
    assert_replaced(process, cluster)


@pytest.mark.parametrize("step", ["repair", "_link"])
def test_the_limit_ends_a_repair(cluster, monkeypatch, step):
    process, original = actors(cluster)[1], getattr(ActorPool, step)
    cluster.pool().damaged = True
    with monkeypatch.context() as patch:
        patch.setattr(ActorPool, step, lambda *arguments: process.suspend() or original(*arguments))
        with pytest.raises(LimitReached, match="actors to start"):
            run(remember, None, cluster=cluster, time_limit=0.5)
    assert_replaced(process, cluster)


def test_calls_too_short_for_an_actor_to_start_complete_the_repair_between_them(cluster):
    cluster.pool().dismiss(cluster.pool().members[:1])
    found = None
    while not found:
        try:
            found = run(remember, None, cluster=cluster, time_limit=0.05)
        except LimitReached:
            continue
    assert len(set(found)) == 2


def test_the_limit_ends_the_start_of_a_cluster(cluster):
    fresh = Cluster(workers=1)
    with pytest.raises(LimitReached, match="actors to start"):
        run(remember, None, cluster=fresh, time_limit=0)
    with fresh:
        assert len(run(remember, None, cluster=fresh)) == 1


def test_the_limit_ends_the_wait_for_another_thread(cluster):
    before = actors(cluster)
    with (
        cluster.pool().turn,
        ThreadPoolExecutor(1) as pool,
        pytest.raises(LimitReached, match="another call"),
    ):
        pool.submit(run, remember, None, cluster=cluster, time_limit=0.1).result()
    assert actors(cluster) == before


def test_an_actor_that_compiles_is_not_hung(cluster):
    before = actors(cluster)
    assert min(run(compile_slowly, 4, cluster=cluster, time_limit=2)) > 0
    assert actors(cluster) == before


def test_closing_ends_a_hung_actor(cluster):
    with Cluster(workers=1) as other:
        (process,) = actors(other)
        process.suspend()
    assert psutil.wait_procs([process], timeout=30)[1] == []


def test_a_dropped_session_frees_its_blocks_even_from_inside_another_call(cluster, tmp_path):
    options = RunOptions.parse({"cluster": cluster})
    held = [Session(options, options.placement())]
    held[0].prepare(keep_file, lambda _: tmp_path, Run(options))
    assert len(os.listdir(tmp_path)) == 2
    solve_chain(np.ones(2), cluster=cluster, callback=lambda _: held.clear())
    gc.collect()
    while os.listdir(tmp_path):
        time.sleep(0.05)


def test_a_solve_with_a_hung_actor_returns_its_snapshot_and_keeps_its_checkpoint(cluster, tmp_path):
    A, b = gallery.membrane(30)
    settings = {"method": "min-sum", "checkpoint": tmp_path / "run.ckpt"}
    with pytest.raises(NotConvergedError) as early:
        solve(A, b, workers=0, maxiter=20, **settings)
    process = actors(cluster)[0]
    process.suspend()
    with pytest.raises(NotConvergedError) as late:
        solve(A, b, cluster=cluster, time_limit=1, **settings)
    assert late.value.result.reason == "time limit"
    assert np.allclose(late.value.result.x, early.value.result.x)
    assert settings["checkpoint"].exists()
    assert_replaced(process, cluster)
