"""Launches through real OpenSSH and Slurm, on three hosts with no route out."""

import json
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
import pytest
import sites
from namespaces import empty, packets_without_a_route, processes_in
from scipy.sparse.linalg import spsolve

import distbp

CONFIGS = Path(__file__).parents[2] / "cluster-configs"
JOB = Path(__file__).with_name("losing_job.py")
SBATCH = ["sbatch", "--nodes=3", "--cpus-per-task=1", "--output=out", "--error=log"]


def wait_until(condition, seconds=200):
    give_up = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.1)


def programs_on(hosts):
    pids = {pid for host in hosts for pid in processes_in(host)}
    return {process.info["name"] for process in psutil.process_iter(["name"]) if process.pid in pids}


@pytest.fixture
def start(hosts, tmp_path, pytestconfig):
    """Start a command on the first host. Afterwards, see that it left nothing and never tried to get out."""
    packages = sites.unpack_packages(pytestconfig.cache.mkdir("packages"))
    with ExitStack() as commands, sites.site(hosts, packages, tmp_path) as login:
        idle = programs_on(hosts)
        yield lambda *words: commands.enter_context(
            subprocess.Popen([*login, *words], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
        )
        wait_until(lambda: programs_on(hosts) <= idle, 30)
        assert [packets_without_a_route(host) for host in hosts] == [0, 0, 0]


def assert_survival(output):
    report = json.loads(output)
    assert report["actors"] == [3, 2]
    assert report["error"] < 1e-6


def test_a_launch_over_ssh_outlives_a_node(start, hosts, tmp_path):
    launch = start("distbp", "launch", "--hosts", ",".join(hosts), "--cpus", "1", "--no-compile", "--", JOB)
    wait_until(lambda: (tmp_path / "running").exists() or launch.poll() is not None)
    empty(hosts[1])
    assert launch.wait() == 7
    assert_survival(launch.stdout.read())


def test_the_ssh_script_solves_a_file(start, hosts, tmp_path):
    A, b = distbp.gallery.membrane((30, 30))
    distbp.write_matrix(tmp_path / "my matrix.mtx", A)
    distbp.write_vector(tmp_path / "b.npy", b)
    job = ["solve", "my matrix.mtx", "-b", "b.npy", "--method", "min-sum", "-o", "x.npy"]
    assert start(f"DISTBP_HOSTS={hosts[1]},root@{hosts[2]}", CONFIGS / "ssh.sh", *job).wait() == 0
    np.testing.assert_allclose(np.load(tmp_path / "x.npy"), spsolve(A.tocsc(), b), atol=1e-6)


def ending(start):
    """Return the exit code of the site's one job, or None while it runs."""
    state, code = (
        start("squeue", "--noheader", "--states=all", "--Format=state,exit_code").stdout.read().split()
    )
    return None if state in ("PENDING", "RUNNING", "COMPLETING") else int(code) >> 8


def test_a_slurm_job_outlives_a_node(start, hosts, tmp_path):
    assert start(*SBATCH, CONFIGS / "slurm.sbatch", JOB).wait() == 0
    wait_until(lambda: (tmp_path / "running").exists() or ending(start) is not None)
    empty(hosts[1])
    # The controller would do this itself after five minutes of silence.
    assert start("scontrol", "update", f"NodeName={hosts[1]}", "State=DOWN", "Reason=lost").wait() == 0
    wait_until(lambda: ending(start) is not None)
    assert ending(start) == 7, (tmp_path / "log").read_text()
    assert_survival((tmp_path / "out").read_text())


def test_the_warning_of_a_slurm_job_s_end_leaves_a_checkpoint(start, tmp_path):
    endless = "--problem poisson2d --size 300x300 --method min-sum --maxiter 1000000000 --checkpoint run.ckpt"
    assert start(*SBATCH, "--nodes=2", CONFIGS / "slurm.sbatch", "solve", *endless.split()).wait() == 0
    wait_until(lambda: (tmp_path / "run.ckpt").exists() or ending(start) is not None)
    (tmp_path / "run.ckpt").unlink()
    assert start("scancel", "--batch", "--signal=TERM", "1").wait() == 0
    wait_until(lambda: ending(start) is not None)
    assert ending(start) == 130, (tmp_path / "log").read_text()
    assert (tmp_path / "run.ckpt").exists()
