"""One node of a scripted launch: ``python -m distbp.runtime.ray.node``, as ``distbp launch`` runs it.

The first line of standard input is the cluster's token. The node prints ``ready HOST:PORT`` once it is up,
and ends with all its processes when standard input closes, so a broken connection leaves nothing behind.
At a second line of input, the head runs the job, and then exits with the job's code.
"""

import argparse
import io
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import psutil
from ray._private.node import Node
from ray._private.parameter import RayParams

from distbp.errors import ClusterError
from distbp.resources import usable_cores
from distbp.runtime.ray import limits
from distbp.runtime.ray.connection import discreet_ray, kill_all, reread_authentication, scratch_folder


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    role = parser.add_mutually_exclusive_group(required=True)
    role.add_argument("--head", metavar="IP", help="be the head, at this address")
    role.add_argument("--join", metavar="HOST:PORT", help="be a worker of this head")
    parser.add_argument("--port", type=int, default=0, help="the head's port; by default a free one")
    parser.add_argument("--cpus", type=int, default=usable_cores())
    parser.add_argument("job", nargs="*", help="a distbp command, or a Python script and its arguments")
    return parser.parse_args()


def _free_port(ip: str) -> int:
    with socket.socket() as probe:
        probe.bind((ip, 0))
        return int(probe.getsockname()[1])


def _address_facing(head: str) -> str:
    """Return this node's address on the route to the head. Connecting a datagram socket sends nothing."""
    host, _, port = head.rpartition(":")
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, int(port)))
        return str(probe.getsockname()[0])


def _start(arguments: argparse.Namespace, folder: str) -> Node:
    limits.check()
    with discreet_ray():
        settings = RayParams(
            node_ip_address=arguments.head or _address_facing(arguments.join),
            gcs_address=arguments.join,
            gcs_server_port=(arguments.port or _free_port(arguments.head)) if arguments.head else None,
            num_cpus=arguments.cpus,
            num_gpus=0,
            object_store_memory=limits.object_store_bytes(),
            temp_dir=folder,
            include_dashboard=False,
            include_log_monitor=False,
            # Every worker binds a free port; Ray's fixed range collides between nodes on one machine.
            min_worker_port=0,
            max_worker_port=0,
        )
        return Node(settings, head=bool(arguments.head), shutdown_at_exit=False, spawn_reaper=True)


def _run_job(job: Sequence[str], address: str, ended: threading.Event) -> int:
    module = [] if job[0].endswith(".py") else ["-P", "-m", "distbp"]
    command = [sys.executable, *module, job[0], "--address", address, *job[1:]]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as process:
        while process.poll() is None and not ended.wait(0.1):
            pass
        process.terminate()  # a job that is still running then keeps its best state
    return process.returncode if process.returncode >= 0 else 128 - process.returncode


def _serve(arguments: argparse.Namespace, folder: str, go: threading.Event, ended: threading.Event) -> int:
    node = _start(arguments, folder)
    print("ready", node.address, flush=True)
    while not ended.wait(0.1):
        if go.is_set():
            return _run_job(arguments.job, node.address, ended)
        if any(kind in ("raylet", "gcs_server") for kind, _ in node.dead_processes()):
            raise ClusterError("Ray has died on this node")
    return 0


def _end_descendants() -> None:
    family = psutil.Process().children(recursive=True)
    kill_all(family)
    psutil.wait_procs(family, timeout=3)


def _follow(orders: BinaryIO, go: threading.Event, ended: threading.Event) -> None:
    for _ in orders:
        go.set()
    ended.set()


def main() -> int:
    arguments = _arguments()
    logging.getLogger("ray").setLevel(logging.ERROR)
    go, ended = threading.Event(), threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: ended.set())
    with scratch_folder() as folder:
        token = Path(folder, "token")
        # A thread that waits in a buffered read would make the interpreter's exit fail.
        orders = io.FileIO(sys.stdin.fileno(), closefd=False)
        token.write_bytes(orders.readline().strip())
        os.environ.pop("RAY_AUTH_TOKEN", None)
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN_PATH=str(token))
        reread_authentication()
        threading.Thread(target=_follow, args=(orders, go, ended), daemon=True).start()
        try:
            return _serve(arguments, folder, go, ended)
        except Exception as error:
            print(f"node {socket.gethostname()}: {error}", file=sys.stderr)
            return ClusterError.exit_code
        finally:
            _end_descendants()


if __name__ == "__main__":
    sys.exit(main())
