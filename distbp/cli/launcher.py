"""Run one distbp command on a list of hosts.

    distbp launch --hosts a,b,c -- solve --problem membrane --size 8000x8000

The first host is the head and runs the command, so its paths are that host's. The nodes share a fresh
token, which reaches them on standard input. Each ends when its connection closes, so only what the launch
started is stopped, also after a failure. The exit code is the command's, or 4 if the cluster did not come up.
The hosts need distbp, or --install. In a Slurm job, leave out --hosts to use its nodes through srun.
"""

# scripts/launch.py runs this file alone, under a login node's Python: 3.8 or later, with no packages.
from __future__ import annotations

import argparse
import ipaddress
import os
import re
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

CLUSTER_ERROR = 4
# How long a node may take to end. The head's job saves its state first; a worker that is lost never answers.
HEAD_STOP_SECONDS = 60
WORKER_STOP_SECONDS = 10
SSH = "ssh -o BatchMode=yes -o ConnectTimeout=15 -o ServerAliveInterval=15 {host}"
# What `distbp compile` builds for a job. A script or a study may need anything.
KERNELS = {"solve": ["linear"], "variances": ["linear"], "marginals": ["discrete"], "map": ["discrete"]}
FAILED = (
    "failed to start. It needs --python to be 3.11 or later, and to have distbp unless you give --install"
)

Process = Any  # a `subprocess.Popen` whose input and output are pipes


class LaunchError(Exception):
    pass


def host_list(text: str) -> list[str]:
    """Read hosts separated by commas or white space, or from ``@FILE`` where ``#`` starts a comment."""
    if text.startswith("@"):
        try:
            text = re.sub("#.*", "", Path(text[1:]).read_text(encoding="utf-8-sig"))
        except (OSError, UnicodeError) as error:
            raise argparse.ArgumentTypeError(f"cannot read the hosts: {error}") from error
    hosts = text.replace(",", " ").split()
    for host in hosts or [""]:
        if not re.fullmatch(r"\w[\w.@-]*", host):
            raise argparse.ArgumentTypeError(f"{host!r} is not a host name")
    return hosts


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="distbp launch", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--hosts", type=host_list, help="HOST,HOST,... or @FILE; the first is the head")
    add("--shell", default=SSH, help="runs one more argument as a command on {host} (default: %(default)s)")
    add("--python", default="python3", help="the hosts' Python, 3.11 or later (default: %(default)s)")
    add("--install", metavar="WHEEL|GIT_URL", help="first install distbp from here into --venv on each host")
    add("--venv", default=".distbp-venv", help="where --install puts it (default: %(default)s)")
    add("--no-compile", action="store_true", help="skip distbp compile, and compile only what the job calls")
    add("--head-ip", help="the address at which the others reach the head (default: look its name up)")
    add("--port", type=int, default=0, help="the head's port (default: a free one)")
    add("--cpus", type=int, help="actors a node may run (default: its usable cores)")
    add("--wait", type=float, default=120, help="seconds for the nodes to come up (default: %(default)s)")
    add("--dry-run", action="store_true", help="print the commands and run none")
    add(
        "job",
        nargs="+",
        metavar="COMMAND",
        help="after --: a distbp command, or a script that takes --address",
    )
    if not parser.parse_args(argv).hosts:
        if "SLURM_JOB_NODELIST" not in os.environ:
            parser.error("give --hosts, or run this in a Slurm job")
        parser.set_defaults(**slurm_defaults())
    return parser.parse_args(argv)


def slurm_defaults() -> dict[str, Any]:
    """Return the settings that put a node on each host of this Slurm job, with this Python."""
    hosts = subprocess.run(["scontrol", "show", "hostnames"], stdout=subprocess.PIPE, text=True).stdout
    cpus = os.environ.get("SLURM_CPUS_PER_TASK")
    share = f"--cpus-per-task={cpus}" if cpus else "--whole"
    shell = f"srun --nodes=1 --ntasks=1 {share} --nodelist={{host}} sh -c"
    return {"hosts": hosts, "shell": shell, "cpus": cpus, "python": sys.executable}


def on_host(options: argparse.Namespace, host: str, command: str) -> list[str]:
    return [word.replace("{host}", host) for word in shlex.split(options.shell)] + [command]


def module_command(options: argparse.Namespace, host: str, *arguments: object) -> list[str]:
    python = f"{options.venv}/bin/python" if options.install else options.python
    # Without -P, a checkout in the working folder would take the place of the installed package.
    return on_host(options, host, shlex.join(map(str, ["exec", python, "-P", "-m", *arguments])))


def node_command(options: argparse.Namespace, host: str, *arguments: object) -> list[str]:
    cpus = [] if options.cpus is None else ["--cpus", options.cpus]
    return module_command(options, host, "distbp.runtime.ray.node", *cpus, *arguments)


def head_command(options: argparse.Namespace, ip: str) -> list[str]:
    return node_command(options, options.hosts[0], "--head", ip, "--port", options.port, "--", *options.job)


def install_command(options: argparse.Namespace, host: str) -> list[str]:
    """A wheel arrives on standard input. The version number may not have changed, hence the second pip."""
    source, steps = options.install, [shlex.join([options.python, "-m", "venv", options.venv])]
    if source.endswith(".whl"):
        source = f"{options.venv}/{Path(source).name}"
        steps.append(f"cat > {shlex.quote(source)}")
    elif not source.startswith("git+"):
        source = f"git+{source}"
    pip = [f"{options.venv}/bin/python", "-m", "pip", "install", "--quiet"]
    steps += [shlex.join([*pip, source]), shlex.join([*pip, "--force-reinstall", "--no-deps", source])]
    return on_host(options, host, " && ".join(steps))


def install(options: argparse.Namespace) -> None:
    wheel = Path(options.install).read_bytes() if options.install.endswith(".whl") else b""
    # One host at a time, since hosts may share a home folder.
    for host in dict.fromkeys(options.hosts):
        if subprocess.run(install_command(options, host), input=wheel, stdout=sys.stderr).returncode:
            raise LaunchError(f"could not install distbp on {host}")


def compile_commands(options: argparse.Namespace) -> list[list[str]]:
    words = ["distbp", "compile", *KERNELS.get(options.job[0], [])]
    hosts = [] if options.no_compile else dict.fromkeys(options.hosts)
    return [module_command(options, host, *words) for host in hosts]


def compile_kernels(options: argparse.Namespace) -> None:
    """Compile on all hosts at once. If one cannot, its actors will, or its node will say what is wrong."""
    print("launch: compiling what the hosts lack; --no-compile skips this", file=sys.stderr)
    with ExitStack() as exits:
        processes = []
        for command in compile_commands(options):
            processes.append(subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL))
            exits.callback(processes[-1].terminate)
        for process in processes:
            process.wait()


def head_address(options: argparse.Namespace) -> str:
    if options.head_ip:
        return options.head_ip
    head = look_up(options.hosts[0])
    if ipaddress.ip_address(head).is_loopback:
        # This machine is the head, and Debian gives its name 127.0.1.1. The route to another host tells more.
        for other in map(look_up, options.hosts[1:]):
            if not ipaddress.ip_address(other).is_loopback:
                return address_facing(other)
    return head


def look_up(host: str) -> str:
    name = host.rpartition("@")[2]
    try:
        return socket.gethostbyname(name)
    except OSError as error:
        raise LaunchError(f"cannot look up {name} ({error}); give --head-ip") from error


def address_facing(host: str) -> str:
    """Return this machine's address on the route to `host`. Connecting a datagram socket sends nothing."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))
        return str(probe.getsockname()[0])


class Nodes:
    """The connections to the running nodes. Leaving the block closes them and waits for their end."""

    def __init__(self, exits: ExitStack) -> None:
        self._token = secrets.token_hex(32)
        self._exits = exits
        self._readers = exits.enter_context(ThreadPoolExecutor(64))

    def start(
        self, commands: Sequence[tuple[str, list[str]]], seconds: float, stop_seconds: float
    ) -> list[tuple[Process, str]]:
        """Start nodes, and return each one's process and the head's address once all are ready."""
        processes = [self._open(command) for _, command in commands]
        self._exits.callback(stop, processes, stop_seconds)
        answers = [self._readers.submit(ready_address, process) for process in processes]
        pending = set(answers)
        while pending:
            done, pending = wait(pending, seconds, FIRST_COMPLETED)
            for answer in [answer for answer in done if not answer.result()] or ([] if done else pending):
                why = FAILED if done else f"was not ready after {seconds:g} s"
                raise LaunchError(f"the node on {commands[answers.index(answer)][0]} {why}")
        return [(process, str(answers[k].result())) for k, process in enumerate(processes)]

    def _open(self, command: list[str]) -> Process:
        # A session of its own keeps the terminal's Ctrl-C from cutting a node off before the job has saved.
        pipe = subprocess.PIPE
        process: Process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, bufsize=0, start_new_session=True
        )
        tell(process, self._token)
        return process


def tell(process: Process, line: str) -> None:
    with suppress(BrokenPipeError):
        process.stdin.write(f"{line}\n".encode())


def ready_address(process: Process) -> str | None:
    return next((line.split()[1].decode() for line in process.stdout if line.startswith(b"ready ")), None)


def stop(processes: Sequence[Process], seconds: float) -> None:
    for process in processes:
        process.stdin.close()
    timer = threading.Timer(seconds, lambda: [process.kill() for process in processes])
    timer.start()
    for process in processes:
        process.wait()
    timer.cancel()


def launch(options: argparse.Namespace) -> int:
    ip = head_address(options)
    if options.install:
        install(options)
    if not options.no_compile:
        compile_kernels(options)
    with ExitStack() as exits:
        nodes = Nodes(exits)
        first = [(options.hosts[0], head_command(options, ip))]
        ((head, address),) = nodes.start(first, options.wait, HEAD_STOP_SECONDS)
        workers = [(host, node_command(options, host, "--join", address)) for host in options.hosts[1:]]
        nodes.start(workers, options.wait, WORKER_STOP_SECONDS)
        print(f"launch: {len(options.hosts)} nodes are up, the head at {address}", file=sys.stderr)
        tell(head, "go")
        # From here a signal only asks the job to end, while the workers stay up for it to save its state.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: head.stdin.close())
        with open(sys.stdout.fileno(), "wb", buffering=0, closefd=False) as output:
            shutil.copyfileobj(head.stdout, output)
        code = head.wait()
    # ssh gives 255 for a lost connection.
    return code if 0 <= code < 255 else CLUSTER_ERROR


def dry_run(options: argparse.Namespace) -> int:
    ip = options.head_ip or "HEAD_IP"
    commands = [install_command(options, host) for host in dict.fromkeys(options.hosts) if options.install]
    commands += [*compile_commands(options), head_command(options, ip)]
    commands += [
        node_command(options, host, "--join", f"{ip}:{options.port or 'PORT'}") for host in options.hosts[1:]
    ]
    print(*map(shlex.join, commands), sep="\n")
    return 0


def main(argv: Sequence[str]) -> int:
    try:
        options = parse(argv)
    except SystemExit as end:
        return int(end.code or 0)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return dry_run(options) if options.dry_run else launch(options)
    except (LaunchError, OSError) as error:
        print(f"launch: {error}", file=sys.stderr)
        return CLUSTER_ERROR
    except KeyboardInterrupt:
        return 130
