import random
import signal
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest
from check_failures import jobs, run_with_a_kill

import distbp
from distbp import gallery


@pytest.fixture(scope="module")
def by_name():
    return {job.name: job for job in jobs(side=120)}


@pytest.mark.parametrize(
    "name",
    [
        "multilevel",
        "exact",
        "async-multilevel, async",
        "min-sum, async",
        "marginals ijgp, sync",
        "map, async",
    ],
)
def test_a_kill_at_a_seeded_moment_leaves_the_answer_right(cluster, by_name, name):
    job = by_name[name]
    result = run_with_a_kill(job, cluster, job.call(cluster=cluster).seconds, random.Random(name))
    assert job.is_right(result)
    assert result.recoveries >= 1


def test_a_killed_driver_leaves_no_process_and_resumes_on_other_workers(tmp_path):
    path = tmp_path / "run.ckpt"
    code = f"""
import distbp
A, b = distbp.gallery.membrane(60)
distbp.solve(A, b, method="min-sum", workers=2, delays=distbp.Delays(1, 2000), checkpoint={str(path)!r})
"""
    with subprocess.Popen([sys.executable, "-c", code]) as driver:
        while not path.exists():
            assert driver.poll() is None
            time.sleep(0.05)
        family = psutil.Process(driver.pid).children(recursive=True)
        # Ray's two agents spend a minute trying to report the death; everything else must end at once.
        agents = [process for process in family if "Agent" in process.name()]
        driver.send_signal(signal.SIGKILL)
    for agent in agents:
        with suppress(psutil.NoSuchProcess):
            agent.kill()
    A, b = gallery.membrane(60)
    result = distbp.solve(A, b, method="min-sum", workers=0, blocks=3, checkpoint=path)
    assert result.history[0].iteration > 0
    assert np.linalg.norm(b - A @ result.x) <= 1e-8 * np.linalg.norm(b)
    assert [p for p in psutil.wait_procs(family, timeout=15)[1] if p.status() != psutil.STATUS_ZOMBIE] == []
