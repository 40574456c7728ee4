"""Real Ray nodes in three network namespaces, on a bridge with no route out."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import launch
import psutil
import pytest


def ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


def processes_in(namespace):
    return [int(pid) for pid in ip("netns", "pids", namespace).split()]


def empty(namespace):
    for pid in processes_in(namespace):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


@pytest.fixture
def hosts():
    switch, *names = (f"distbp{os.getpid()}-{role}" for role in ("switch", "head", "a", "b"))
    with ExitStack() as exits:
        try:
            for name in (switch, *names):
                ip("netns", "add", name)
                exits.callback(ip, "netns", "delete", name)
                exits.callback(empty, name)
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("needs ip and the right to make network namespaces")
        ip("-n", switch, "link", "add", "br0", "up", "type", "bridge")
        for number, name in enumerate(names, 1):
            ip("-n", switch, "link", "add", f"port{number}", "type", "veth", "peer", "eth0", "netns", name)
            ip("-n", switch, "link", "set", f"port{number}", "master", "br0", "up")
            ip("-n", name, "addr", "add", f"10.77.0.{number}/24", "dev", "eth0")
            ip("-n", name, "link", "set", "eth0", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names


def packets_without_a_route(namespace):
    """Count the attempts to reach anything beyond the bridge: a metadata service, a resolver, a report."""
    names, values = (
        line.split() for line in ip("netns", "exec", namespace, "cat", "/proc/net/snmp").split("\n")[:2]
    )
    return int(values[names.index("OutNoRoutes")])


def assert_the_token_is_nowhere(head):
    processes = [psutil.Process(pid) for pid in processes_in(head)]
    (file,) = {path for process in processes if (path := process.environ().get("RAY_AUTH_TOKEN_PATH"))}
    token = Path(file).read_text()
    logs = [path for path in Path(file).parent.glob("session_latest/logs/**/*") if path.is_file()]
    assert len(token) == 64
    assert logs
    assert not any(token.encode() in path.read_bytes() for path in logs)
    assert not any(token in " ".join(p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"]))
    return token


def test_three_nodes_solve_in_both_schedules_and_survive_the_loss_of_one(hosts, tmp_path):
    command = [
        sys.executable,
        launch.__file__,
        "--hosts",
        ",".join(hosts),
        "--head-ip",
        "10.77.0.1",
        "--cpus",
        "1",
    ]
    command += ["--shell", "ip netns exec {host} sh -c", "--python", sys.executable]
    command += ["--", str(Path(__file__).with_name("multi_node_job.py"))]
    log = tmp_path / "log"
    with (
        log.open("w") as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as run,
    ):
        try:
            assert run.stdout.readline() == "kill a node\n", log.read_text()
            empty(hosts[1])
            token = assert_the_token_is_nowhere(hosts[0])
            output = run.communicate(timeout=200)[0]
        finally:
            run.terminate()
    assert run.returncode == 7, log.read_text()
    report = json.loads(output)
    assert (report["nodes"], report["survivors"]) == (3, 2)
    assert report["recoveries"] >= 1
    for name in ("linear sync", "linear async", "ijgp sync", "ijgp async", "after the kill"):
        assert report[name] < 1e-6, name
    assert token not in log.read_text() + output
    assert [processes_in(host) for host in hosts] == [[], [], []]
    assert [packets_without_a_route(host) for host in hosts] == [0, 0, 0]
