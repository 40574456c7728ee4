"""Test hosts in network namespaces, on a bridge with no route out. This needs `ip`, and root."""

import fcntl
import os
import select
import signal
import struct
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

HEAD_IP = "10.77.0.1"
_MTU = "9000"
_TAPS = ("near", "far")
# From linux/if_tun.h: the request, and IFF_TAP | IFF_NO_PI.
_TUNSETIFF, _PLAIN_TAP = 0x400454CA, 0x1002


def ip(*words: str) -> str:
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


def processes_in(namespace: str) -> list[int]:
    return [int(pid) for pid in ip("netns", "pids", namespace).split()]


def empty(namespace: str) -> None:
    for pid in processes_in(namespace):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def packets_without_a_route(namespace: str) -> int:
    """Count the attempts to reach anything beyond the bridge: a metadata service, a resolver, a report."""
    names, values = (
        line.split() for line in ip("netns", "exec", namespace, "cat", "/proc/net/snmp").split("\n")[:2]
    )
    return int(values[names.index("OutNoRoutes")])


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
            ip("-n", switch, "link", "set", f"port{number}", "mtu", _MTU, "master", "br0", "up")
            ip("-n", name, "addr", "add", f"10.77.0.{number}/24", "dev", "eth0")
            ip("-n", name, "link", "set", "eth0", "mtu", _MTU, "up")
            ip("-n", name, "link", "set", "lo", "up")
        if delay:
            _delay(switch, "port1", delay, exits)
        yield names


def _delay(switch: str, port: str, seconds: float, exits: ExitStack) -> None:
    """Lead a port through `_relay`. Not every kernel has netem, and wirefilter counts whole milliseconds."""
    ip("-n", switch, "link", "add", "br1", "up", "type", "bridge")
    ip("-n", switch, "link", "set", port, "master", "br1")
    for tap, bridge in zip(_TAPS, ("br0", "br1"), strict=True):
        ip("-n", switch, "tuntap", "add", tap, "mode", "tap")
        ip("-n", switch, "link", "set", tap, "mtu", _MTU, "master", bridge, "up")
    command = ["ip", "netns", "exec", switch, sys.executable, __file__, str(seconds)]
    relay = exits.enter_context(subprocess.Popen(command))
    exits.callback(relay.kill)


def _relay(seconds: float) -> None:
    """Pass each packet from one tap device to the other, `seconds` later."""
    first, second = taps = [os.open("/dev/net/tun", os.O_RDWR) for _ in _TAPS]
    for tap, name in zip(taps, _TAPS, strict=True):
        fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _PLAIN_TAP))
    with suppress(PermissionError):  # A wire does not wait for a core.
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    packets: deque[tuple[float, int, bytes]] = deque()
    while True:
        pause = max(0.0, packets[0][0] - time.monotonic()) if packets else None
        for tap in select.select(taps, [], [], pause)[0]:
            packets.append(
                (time.monotonic() + seconds, second if tap == first else first, os.read(tap, 1 << 16))
            )
        while packets and packets[0][0] <= time.monotonic():
            os.write(*packets.popleft()[1:])


if __name__ == "__main__":
    _relay(float(sys.argv[1]))
