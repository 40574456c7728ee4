"""What a driver says when the cluster that it joins is not what it should be. All nodes are on loopback."""

import os
import shutil
import socket
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

import pytest

import distbp
from distbp.runtime.options import RunOptions
from distbp.runtime.ray import limits

ROOT = Path(distbp.__file__).parents[1]
TOKEN = "ab" * 32
JOIN = """
import sys, distbp
try: distbp.Cluster(address=sys.argv[1]).__enter__()
except (distbp.ClusterError, distbp.InputError) as error: print(error); sys.exit(error.exit_code)
"""


@contextmanager
def node(*arguments, **settings):
    command = [sys.executable, "-m", "distbp.runtime.ray.node", "--cpus", "1", *arguments]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **settings
    ) as process:
        print(TOKEN, file=process.stdin, flush=True)
        yield process.stdout.readline().split()[1]


def join(address, folder, token=TOKEN):
    command, environment = [sys.executable, "-c", JOIN, address], os.environ | {"RAY_AUTH_TOKEN": token}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=folder, timeout=90)
    return done.returncode, done.stdout


@pytest.fixture(scope="module")
def head():
    """A head that inherits a wish for no authentication, which it must not follow."""
    with node("--head", "127.0.0.1", env=os.environ | {"RAY_AUTH_MODE": "disabled"}) as address:
        yield address


def test_a_wrong_token(head, tmp_path):
    code, message = join(head, tmp_path, token="cd" * 32)
    assert code == 4
    assert "token" in message


@pytest.mark.parametrize("mode", ["disabled", "token"])
def test_no_token(head, tmp_path, monkeypatch, mode):
    monkeypatch.setenv("RAY_AUTH_MODE", mode)
    monkeypatch.setenv("HOME", str(tmp_path))
    code, message = join(head, tmp_path, token="")
    assert code == 4
    assert "token" in message


def test_the_job_of_a_launch_has_the_token(tmp_path):
    (tmp_path / "job.py").write_text(JOIN.replace("argv[1]", "argv[2]") + "open('joined', 'w')")
    command = [
        sys.executable,
        "-m",
        "distbp.runtime.ray.node",
        "--cpus",
        "1",
        "--head",
        "127.0.0.1",
        "job.py",
    ]
    environment = os.environ | {"RAY_AUTH_MODE": "disabled"}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, text=True, env=environment, cwd=tmp_path
    ) as process:
        print(TOKEN, "go", sep="\n", file=process.stdin, flush=True)
        assert process.wait(90) == 0
    assert (tmp_path / "joined").exists()


@pytest.mark.parametrize(
    ("addition", "cause"),
    [
        ("__version__ = '0.0.1'", "has distbp 0.0.1, and the driver"),
        ("import absent", "No module named 'absent'"),
    ],
)
def test_a_node_with_another_installation(head, tmp_path, addition, cause):
    copy = tmp_path / "site" / "distbp"
    shutil.copytree(Path(distbp.__file__).parent, copy, ignore=shutil.ignore_patterns("__pycache__"))
    with node("--join", head, cwd=copy.parent, env=os.environ | {"PYTHONPATH": str(copy.parent)}):
        with open(copy / "__init__.py", "a") as file:
            print(addition, file=file)
        code, message = join(head, tmp_path)
    assert code == 4
    assert cause in message


@pytest.mark.parametrize("listening", [False, True])
def test_an_address_where_no_head_answers(tmp_path, listening):
    with socket.socket() as mute:
        mute.bind(("127.0.0.1", 0))
        if listening:
            mute.listen()
        address = f"127.0.0.1:{mute.getsockname()[1]}"
        code, message = join(address, tmp_path)
    assert code == 4
    assert address in message


def test_an_address_without_a_port(tmp_path):
    assert join("127.0.0.1", tmp_path)[0] == 2


def program(folder, text, **variables):
    """Run a program that imports this distbp, whatever its working folder holds."""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "RAY_AUTH_TOKEN": TOKEN} | variables
    command = [sys.executable, "-P", "-c", textwrap.dedent(text)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=folder, timeout=120)
    assert done.returncode == 0, done.stderr


def test_a_job_on_a_growing_cluster_from_a_checkout(tmp_path):
    """The job finds its cluster as one from ``ray job submit`` does, and starts the second node itself."""
    (tmp_path / "distbp").mkdir()
    (tmp_path / "distbp" / "__init__.py").write_text("raise ImportError('the checkout')")
    text = f"""
        import os, subprocess, sys, threading, time, ray, distbp
        from distbp.resources import usable_memory
        from distbp.runtime import run
        from distbp.runtime.options import RunOptions

        def autoscale():
            while not (ray.is_initialized() and ray.util.placement_group_table()):
                time.sleep(0.2)
            command = "-P -m distbp.runtime.ray.node --cpus 1 --join".split() + [os.environ["RAY_ADDRESS"]]
            nodes.append(subprocess.Popen([sys.executable, *command], stdin=subprocess.PIPE, text=True))
            print("{TOKEN}", file=nodes[0].stdin, flush=True)

        nodes = []
        threading.Thread(target=autoscale, daemon=True).start()
        run.usable_memory = lambda: 1000  # a small driver
        with run.Run(RunOptions(workers=2)) as call:
            assert call.memory(share=1) == usable_memory()
            assert call.memory(driver=True, share=1) == 1000
            assert len(ray.nodes()) == 2
        assert not ray.is_initialized()
        nodes[0].communicate()
    """
    with node("--head", "127.0.0.1", env=os.environ | {"RAY_NODE_TYPE_NAME": "head"}) as address:
        program(tmp_path, text, RAY_ADDRESS=address)


def test_a_cluster_without_authentication(tmp_path):
    text = """
        import os, subprocess, sys, time, distbp, ray
        from distbp.runtime.ray import connection, pool

        join = "import distbp, ray; distbp.Cluster(1, %r).pool()"
        with connection.scratch_folder() as folder, connection.discreet_ray():
            slow = {"env_vars": {"A": "1"}, "config": {"setup_timeout_seconds": 900}}
            head = ray.init("local", num_cpus=1, include_dashboard=False, _temp_dir=folder, runtime_env=slow)
            try:
                assert pool._setup_seconds() == 900
                del os.environ["RAY_AUTH_MODE"]
                subprocess.run([sys.executable, "-c", join % head["gcs_address"]], check=True)
            finally:
                ray.shutdown()
    """
    program(tmp_path, text, RAY_AUTH_MODE="disabled")


def test_ray_client_is_refused_and_never_chosen(monkeypatch):
    with pytest.raises(distbp.ClusterError, match="ray job submit"):
        distbp.Cluster(address="ray://127.0.0.1:10001").pool()
    monkeypatch.setattr(limits, "_connected", lambda: False)
    monkeypatch.setenv("RAY_ADDRESS", "ray://127.0.0.1:10001")
    with pytest.raises(distbp.ClusterError, match="unset RAY_ADDRESS"):
        distbp.Cluster(2).pool()
    assert RunOptions().placement(seconds=1e6).workers == 0
