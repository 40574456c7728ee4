"""Test hosts in network namespaces, on a bridge with no route out. This needs `ip`, and root."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

HEAD_IP = "10.77.0.1"


def ip(*words: str) -> str:
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


def processes_in(namespace: str) -> list[int]:
    return [int(pid) for pid in ip("netns", "pids", namespace).split()]


def empty(namespace: str) -> None:
    for pid in processes_in(namespace):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def host_name(number: int | str) -> str:
    return f"distbp{os.getpid()}-{number}"


@contextmanager
def hosts(count: int, delay: float = 0.0) -> Iterator[list[str]]:
    """Yield the names of hosts at 10.77.0.1 and up. The first one's link takes `delay` seconds each way."""
    switch, names = host_name("switch"), [host_name(number) for number in range(count)]
    with ExitStack() as exits:
        for name in (switch, *names):
            ip("netns", "add", name)
            exits.callback(ip, "netns", "delete", name)
            exits.callback(empty, name)
        ip("-n", switch, "link", "add", "br0", "up", "type", "bridge")
        for number, name in enumerate(names, 1):
            ip("-n", switch, "link", "add", f"port{number}", "type", "veth", "peer", "eth0", "netns", name)
            ip("-n", switch, "link", "set", f"port{number}", "master", "br0", "up")
            ip("-n", name, "addr", "add", f"10.77.0.{number}/24", "dev", "eth0")
            ip("-n", name, "link", "set", "eth0", "up")
            ip("-n", name, "link", "set", "lo", "up")
        if delay:
            _delay(switch, "port1", delay, exits)
        yield names


def _delay(switch: str, port: str, seconds: float, exits: ExitStack) -> None:
    """Lead a port through VDE's wirefilter, which unlike netem needs nothing of the kernel."""
    ip("-n", switch, "link", "add", "br1", "up", "type", "bridge")
    ip("-n", switch, "link", "set", port, "master", "br1")
    for tap, bridge in (("near", "br1"), ("far", "br0")):
        ip("-n", switch, "tuntap", "add", tap, "mode", "tap")
        ip("-n", switch, "link", "set", tap, "master", bridge, "up")
    hub = exits.enter_context(tempfile.TemporaryDirectory()) + "/hub"
    inside = ["ip", "netns", "exec", switch]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    subprocess.run(
        [*inside, "vde_switch", "--daemon", "--hub", "--tap", "near", "--sock", hub], check=True, **quiet
    )
    wire = [*inside, "wirefilter", "-v", f"{hub}:tap://far", "-d", str(1e3 * seconds)]
    exits.enter_context(subprocess.Popen(wire, stdin=subprocess.PIPE, **quiet))
    exits.callback(empty, switch)
