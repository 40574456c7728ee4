"""The launch script and the cluster descriptions, as far as they can be checked with no cluster."""

import json
import os
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import jsonschema
import pytest
import yaml

from distbp.cli import launcher
from distbp.cli.main import main

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "scripts" / "launch.py"
CONFIGS = ROOT / "cluster-configs"

# Stands in for ssh, srun and the local shell: notes the call, and answers as a node or an installer would.
STAND_IN = f"""#!{sys.executable}
import json, os, sys
is_node = "distbp.runtime.ray.node" in sys.argv[-1]
given = sys.stdin.readline() if is_node else sys.stdin.read()
with open(os.environ["CALLS"], "a") as calls:
    print(json.dumps([sys.argv[1:], given]), file=calls)
if os.environ.get("BROKEN", "?") in sys.argv:
    sys.exit(255)
if is_node:
    print("ready 127.0.0.1:6000", flush=True)
    if sys.stdin.readline():
        print("the job's output")
        sys.exit(3)
    open(os.environ["CALLS"] + f".ended{{os.getpid()}}", "w")
"""


@pytest.fixture
def stand_ins(tmp_path):
    tools = tmp_path / "bin"
    tools.mkdir()
    scripts = dict.fromkeys(("ssh", "srun", "sh"), STAND_IN) | {
        "scontrol": "#!/bin/sh\necho n1; echo n2; echo n3\n"
    }
    for name, text in scripts.items():
        (tools / name).write_text(text)
        (tools / name).chmod(0o755)
    (tools / "python3").symlink_to(sys.executable)
    wheel, calls = tmp_path / "distbp-0.1.0-py3-none-any.whl", tmp_path / "calls"
    wheel.write_text("wheel")

    def run(*command, **variables):
        usual = {"PATH": f"{tools}:{os.defpath}", "CALLS": str(calls), "DISTBP_SOURCE": str(wheel)}
        done = subprocess.run(command, env=usual | variables, capture_output=True, text=True, timeout=60)
        return done, [json.loads(line) for line in calls.read_text().splitlines()] if calls.exists() else []

    return run


SLURM = {"SLURM_SUBMIT_DIR": str(ROOT), "SLURM_JOB_NODELIST": "n[1-3]", "SLURM_CPUS_PER_TASK": "4"}


@pytest.mark.parametrize(
    ("script", "variables", "hosts", "compiling", "nodes"),
    [
        ("local.sh", {}, 1, 0, 2),
        ("ssh.sh", {"DISTBP_HOSTS": "n1,me@n2 n3"}, 3, 3, 3),
        ("slurm.sbatch", SLURM, 3, 3, 3),
    ],
)
def test_a_script_prepares_every_host_and_runs_the_job(stand_ins, script, variables, hosts, compiling, nodes):
    job = ["solve", "my file; $(date).mtx"]
    done, calls = stand_ins(CONFIGS / script, *job, DISTBP_HEAD_IP="127.0.0.1", **variables)
    assert (done.returncode, done.stdout) == (3, "the job's output\n"), done.stderr
    installs, compilations, started = calls[:hosts], calls[hosts:-nodes], calls[-nodes:]
    assert len({str(words) for words, _ in compilations}) == len(compilations) == compiling
    assert all(words[-1].endswith("-m distbp compile linear") for words, _ in compilations)
    assert all("pip install" in words[-1] and given == "wheel" for words, given in installs)
    assert shlex.split(started[0][0][-1])[-2:] == job
    (token,) = {given.strip() for _, given in started}
    assert len(token) == 64
    assert token not in str([words for words, _ in calls]) + done.stderr


def test_a_host_that_fails_stops_the_others(stand_ins, tmp_path):
    command = [
        sys.executable,
        SCRIPT,
        "--hosts",
        "n1,n2,n3",
        "--head-ip",
        "127.0.0.1",
        "--no-compile",
        "--",
        "solve",
    ]
    done, _ = stand_ins(*command, BROKEN="n3")
    assert done.returncode == 4
    assert "n3 failed to start" in done.stderr
    assert len(list(tmp_path.glob("calls.ended*"))) == 2


def test_a_dry_run_prints_and_starts_nothing(stand_ins, tmp_path):
    hosts = tmp_path / "hosts.txt"
    hosts.write_bytes("\ufeffn1  # head\r\n\r\nn2\r\n".encode())
    options = ["--hosts", f"@{hosts}", "--install", "file:///srv/distbp.git", "--dry-run"]
    done, calls = stand_ins(sys.executable, SCRIPT, *options, "--", "solve", "A.mtx")
    assert calls == []
    assert [shlex.split(line)[-2] for line in done.stdout.splitlines()] == ["n1", "n2"] * 3
    assert "git+file:///srv/distbp.git" in done.stdout


def test_a_host_cannot_pose_as_an_option():
    assert main(["launch", "--hosts=-oProxyCommand=x", "--dry-run", "--", "solve"]) == 2


def test_the_script_needs_no_package(stand_ins):
    options = ["--hosts", "n1,n2", "--head-ip", "127.0.0.1", "--", "solve"]
    done, _ = stand_ins(sys.executable, "-I", "-S", SCRIPT, *options)
    assert (done.returncode, done.stdout) == (3, "the job's output\n"), done.stderr


def test_slurm_with_an_environment_that_has_distbp(stand_ins):
    variables = {"DISTBP_SOURCE": "", "DISTBP_PYTHON": sys.executable, "PYTHONPATH": str(ROOT)}
    done, calls = stand_ins(
        CONFIGS / "slurm.sbatch",
        "solve",
        DISTBP_HEAD_IP="127.0.0.1",
        **SLURM | variables | {"SLURM_SUBMIT_DIR": "/"},
    )
    assert done.returncode == 3, done.stderr
    assert [shlex.split(words[-1])[1] for words, _ in calls] == [sys.executable] * 6


@pytest.mark.parametrize(("other", "head"), [("10.0.0.2", "facing 10.0.0.2"), ("127.0.0.1", "127.0.1.1")])
def test_a_head_whose_own_name_is_loopback(monkeypatch, other, head):
    monkeypatch.setattr(launcher.socket, "gethostbyname", {"n1": "127.0.1.1", "n2": other}.get)
    monkeypatch.setattr(launcher, "address_facing", "facing {}".format)
    assert launcher.head_address(launcher.parse(["--hosts", "n1,me@n2", "--", "solve"])) == head


def test_shell_scripts_pass_shellcheck():
    scripts = [
        *CONFIGS.glob("*.s*"),
        *ROOT.glob("scripts/*.sh"),
        *ROOT.glob("tests/*/*.sh"),
        ROOT / ".ci/run",
    ]
    subprocess.run([Path(sys.executable).with_name("shellcheck"), "-x", *scripts], check=True, cwd=ROOT)


@pytest.mark.parametrize("cloud", ["aws", "gcp"])
def test_cloud_descriptions_fit_the_schema_and_stay_private(cloud):
    config = yaml.safe_load((CONFIGS / f"{cloud}.yaml").read_text())
    schema = Path(find_spec("ray").origin).with_name("autoscaler") / "ray-schema.json"
    jsonschema.validate(config, json.loads(schema.read_text()))
    assert config["provider"]["use_internal_ips"] is True
    assert "0.0.0.0" not in str(config)
    assert "accessConfigs" not in str(config)
    assert any("distbp-*.whl" in command for command in config["setup_commands"])
    assert "~/.ray/auth_token" in config["file_mounts"]
    assert config["setup_commands"][-1] == "distbp compile"
    assert ROOT / config["file_mounts"]["~/distbp-configs"] == CONFIGS
    for (command,) in (config["head_start_ray_commands"], config["worker_start_ray_commands"]):
        assert "~/distbp-configs/restart.sh ray start" in command  # or a second `ray up` finds one running
        assert "RAY_AUTH_MODE=token" in command
        assert "RAY_USAGE_STATS_ENABLED=0" in command


def test_a_restart_ends_what_the_last_one_started_and_nothing_else(hosts, tmp_path):
    script = """
        daemon() { "$0" sh -c 'sleep 300 > /dev/null & echo $!'; }
        alive() { ps -o state= "$1" | grep -q '[RSD]' && echo alive || echo dead; }
        setsid sleep 300 & other=$!
        echo $other > ~/.distbp-session  # an id from before a reboot
        first=$(daemon); alive $first
        second=$(daemon); alive $first; alive $second; alive $other
        "$0" false; echo $?
    """
    alone = ["ip", "netns", "exec", hosts[0], "unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
    command = [*alone, "env", f"HOME={tmp_path}", "sh", "-c", script, CONFIGS / "restart.sh"]
    assert subprocess.check_output(command, text=True).split() == ["alive", "dead", "alive", "alive", "1"]


def test_the_kuberay_job_installs_on_every_pod_and_stays_private():
    cluster = yaml.safe_load((CONFIGS / "kuberay.yaml").read_text())["spec"]["rayClusterSpec"]
    assert cluster["authOptions"] == {"mode": "token"}
    assert cluster["headGroupSpec"]["serviceType"] == "ClusterIP"
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = group["template"]["spec"]
        installer, compiler, node = *pod["initContainers"], *pod["containers"]
        assert installer["command"][-1].startswith("distbp @ git+")
        assert installer["env"][0] in node["env"]
        assert installer["env"] == compiler["env"]
        assert installer["volumeMounts"] == compiler["volumeMounts"] == node["volumeMounts"]
        assert cluster["rayVersion"] in node["image"]
