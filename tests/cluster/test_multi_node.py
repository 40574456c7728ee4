"""Real Ray nodes in three network namespaces, on a bridge with no route out."""

import json
import subprocess
import sys
from pathlib import Path

import namespaces
import psutil
from namespaces import empty, ip, packets_without_a_route, processes_in


def launch_command(hosts, job):
    command = [
        sys.executable,
        "-m",
        "distbp",
        "launch",
        "--hosts",
        ",".join(hosts),
        "--head-ip",
        namespaces.HEAD_IP,
    ]
    command += ["--cpus", "1", "--shell", "ip netns exec {host} sh -c", "--python", sys.executable]
    return [*command, "--no-compile", "--", str(Path(__file__).with_name(job))]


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
    command = launch_command(hosts, "multi_node_job.py")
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


def test_a_link_that_cannot_be_made_is_an_error_that_names_both_ends(hosts):
    ip("-n", hosts[1], "route", "add", "prohibit", "10.77.0.3")
    done = subprocess.run(
        launch_command(hosts, "unreachable_job.py"), capture_output=True, text=True, timeout=200
    )
    assert "from actor 1 on 10.77.0.2 to actor 2 at tcp://10.77.0.3:" in done.stdout, done.stderr
