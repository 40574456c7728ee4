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


def test_a_machine_with_an_accelerator_asks_no_metadata_service():
    code = """
from unittest.mock import patch
from ray._private.accelerators import tpu
with (
    patch.object(tpu.TPUAcceleratorManager, "get_current_node_num_accelerators", return_value=1),
    patch.object(tpu, "_get_tpu_metadata", return_value=None) as service,
    distbp.Cluster(1),
):
    service.assert_not_called()
"""
    subprocess.run(python(code), check=True)


def test_ctrl_c_returns_the_best_state_and_leaves_no_process():
    code = """
def announce(progress):
    if progress.iteration == 1: print("running", flush=True)
try: solve_chain(np.ones(2), gain=1e-9, workers=2, callback=announce)
except distbp.Interrupted as stop: print(stop.result[1].reason, stop.result[0].min() > 0)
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
from distbp.runtime.ray.connection import discreet_ray, scratch_folder
os.environ["RAY_AUTH_TOKEN"] = os.urandom(16).hex()
with scratch_folder() as folder:
    with discreet_ray():
        ray.init(address="local", num_cpus=2, include_dashboard=False, _temp_dir=folder)
    with pytest.raises(distbp.ClusterError, match="cannot place 3 actors"): solve_chain(np.ones(3), workers=3)
    for _ in range(2): assert solve_chain(np.ones(3), workers=2)[1].reason == "converged"
    assert ray.get(ray.put(7)) == 7
    ray.shutdown()
"""
    subprocess.run(python(code), check=True)


def test_a_private_ray_has_a_token_whatever_the_environment_says():
    code = """
import os, ray, subprocess
STRANGER = "import sys; from ray._raylet import GcsClient; GcsClient(address=sys.argv[1])"
with distbp.Cluster(1) as cluster:
    assert solve_chain(np.ones(2), cluster=cluster)[1].reason == "converged"
    command = [sys.executable, "-c", STRANGER, ray.get_runtime_context().gcs_address]
    assert "AuthenticationError" in subprocess.run(command, capture_output=True, text=True).stderr
assert os.environ["RAY_AUTH_MODE"] == "disabled"
"""
    subprocess.run(python(code), check=True, env=os.environ | {"RAY_AUTH_MODE": "disabled"})


def test_workers_fit_into_a_limited_address_space_or_say_that_they_do_not():
    code = """
import psutil, pytest, resource
from toy_programs import swap
from distbp.runtime.block import Placement
from distbp.runtime.options import RunOptions
from distbp.runtime.session import Session
from distbp.runtime.run import Run
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**9, 6 * 10**9))
with pytest.raises(distbp.ClusterError, match="ulimit -v"): solve_chain(np.ones(2), workers=2)
assert RunOptions(blocks=2).placement(seconds=1e6) == Placement(0, 2)
resource.setrlimit(resource.RLIMIT_AS, (6 * 10**9, 6 * 10**9))
options = RunOptions.parse({"workers": 2})
with Session(options, options.placement()) as session:
    swapped = session.run(swap, lambda k: np.full(10**7, k), Run(options))
assert [array.sum() for array, _ in swapped] == [10**7, 0]
"""
    subprocess.run(python(code), check=True, timeout=120)


def test_a_forked_child_is_refused_and_leaves_the_ray_of_its_parent_alone():
    code = """
import os, pytest, ray
from distbp.runtime.block import Placement
from distbp.runtime.options import RunOptions
from distbp.runtime.session import Session
def fork(**where):
    if not os.fork():
        with pytest.raises(distbp.ClusterError, match="forked"): solve_chain(np.ones(2), **where)
        assert RunOptions(blocks=2).placement(seconds=1e6).workers == 0
        sys.exit(7)
    assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
with distbp.Cluster(2) as cluster:
    fork(cluster=cluster)
    fork(workers=2)
    _, status, run = solve_chain(np.ones(2), cluster=cluster)
    assert (status.reason, run.account.recoveries) == ("converged", 0)
    assert os.path.exists(ray.nodes()[0]["RayletSocketName"])
fork(workers=2)
"""
    subprocess.run(python(code), check=True, timeout=120)


def test_ray_outlives_the_thread_that_started_it_and_ends_with_a_dropped_solver():
    code = """
import gc, psutil, time
from concurrent.futures import ThreadPoolExecutor
with ThreadPoolExecutor(1) as pool:
    solver = pool.submit(distbp.Solver, [[2, -1], [-1, 2]], workers=2, method="exact").result()
result = solver.solve([1, 1])
assert np.allclose(result.x, 1) and not result.recoveries
del solver
gc.collect()
while psutil.Process().children(): time.sleep(0.05)
"""
    subprocess.run(python(code), check=True, timeout=120)
