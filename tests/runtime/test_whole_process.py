"""What only a process of its own can show: its traffic, its children, and its imports."""

import ipaddress
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

PREAMBLE = f"""
import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})
import numpy as np, distbp
from toy_programs import solve_chain
"""
# A namespace with an address besides loopback, so that a wrong choice would show, and no way out.
ISOLATE = (
    "ip link set lo up && ip link add v0 type veth peer name v1"
    " && ip addr add 10.77.0.1/24 dev v0 && ip link set v0 up && ip link set v1 up"
)


def python(code, *prefix):
    return [*prefix, sys.executable, "-c", PREAMBLE + code]


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_in_process_runs_do_not_import_ray():
    subprocess.run(python("solve_chain(np.ones(3), workers=0); assert 'ray' not in sys.modules"), check=True)


def test_a_local_run_binds_and_contacts_loopback_only(tmp_path):
    if not shutil.which("strace") or subprocess.run(["unshare", "-rn", "sh", "-c", ISOLATE]).returncode:
        pytest.skip("needs strace, ip and the right to make a network namespace")
    trace = tmp_path / "trace"
    watched = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-e",
        "trace=connect,bind,sendto,sendmsg,sendmmsg",
        "-o",
        trace,
    ]
    # Ray is imported first, so that it has read its settings before distbp can change them.
    code = "import ray, time\nwith distbp.Cluster(2) as c: solve_chain(np.ones(2), cluster=c); time.sleep(3)"
    command = python(code, "unshare", "-rn", "sh", "-c", ISOLATE + ' && exec "$@"', "sh", *watched)
    subprocess.run(command, check=True, env=os.environ | {"HOME": str(tmp_path)})
    addresses = set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', trace.read_text()))
    assert addresses
    assert all(map(is_loopback, addresses)), addresses
    assert "htons(53)" not in trace.read_text()
    assert not (tmp_path / ".ray").exists()


def test_ctrl_c_returns_the_best_state_and_leaves_no_process():
    code = """
def announce(progress):
    if progress.iteration == 1: print("running", flush=True)
try: solve_chain(np.ones(2), gain=1e-9, workers=2, callback=announce)
except distbp.Interrupted as stop: print(stop.result[1].stop, stop.result[0].min() > 0)
"""
    with subprocess.Popen(python(code), stdout=subprocess.PIPE, text=True, start_new_session=True) as driver:
        assert driver.stdout.readline() == "running\n"
        family = psutil.Process(driver.pid).children(recursive=True)
        os.killpg(driver.pid, signal.SIGINT)
        assert driver.communicate(timeout=60)[0] == "interrupted True\n"
    assert len(family) >= 4
    assert [p for p in psutil.wait_procs(family, timeout=5)[1] if p.status() != psutil.STATUS_ZOMBIE] == []


def test_a_ray_that_the_caller_started_is_used_and_left_running():
    code = """
import os, ray, pytest
from distbp.runtime.ray_connection import discreet_ray, scratch_folder
os.environ["RAY_AUTH_TOKEN"] = os.urandom(16).hex()
with scratch_folder() as folder:
    with discreet_ray():
        ray.init(address="local", num_cpus=2, include_dashboard=False, _temp_dir=folder)
    with pytest.raises(distbp.ClusterError, match="cannot place 3 actors"): solve_chain(np.ones(3), workers=3)
    for _ in range(2): assert solve_chain(np.ones(3), workers=2)[1].stop == "converged"
    assert ray.get(ray.put(7)) == 7
    ray.shutdown()
"""
    subprocess.run(python(code), check=True)
