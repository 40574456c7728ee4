"""The cores and memory that this process may use, which can be far less than the machine has."""

import math
import os
import resource
import socket
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

_CGROUPS = Path("/sys/fs/cgroup")


def _cgroup_values(name: str, controller: str = "") -> Iterator[list[str]]:
    """Yield the words of a control file, for this process's group and each group above it."""
    membership = Path("/proc/self/cgroup")
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(group.lstrip("/"))
            for folder in (own, *own.parents):
                file = _CGROUPS / controller / folder / name
                if file.exists():
                    yield file.read_text().split()


@cache
def _core_quota() -> float:
    old = zip(
        _cgroup_values("cpu.cfs_quota_us", "cpu"), _cgroup_values("cpu.cfs_period_us", "cpu"), strict=True
    )
    pairs = [*_cgroup_values("cpu.max"), *(quota + period for quota, period in old)]
    return min((int(quota) / int(period) for quota, period in pairs if quota.isdigit()), default=math.inf)


def usable_cores() -> int:
    """Return the number of cores allowed by the affinity mask and the control groups."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min(allowed, _core_quota())))


def _physical_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


@cache
def usable_memory() -> int:
    """Return the bytes allowed by the machine, the control groups and the address-space limit."""
    limits = [_physical_memory()]
    for (value,) in (*_cgroup_values("memory.max"), *_cgroup_values("memory.limit_in_bytes", "memory")):
        if value.isdigit():
            limits.append(int(value))
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    if address_space != resource.RLIM_INFINITY:
        limits.append(address_space)
    return min(limits)


class MemoryShare(NamedTuple):
    """What a process may use, and the machine and control group in which others use the same."""

    machine: str
    physical: int
    group: str
    usable: int

    @classmethod
    def here(cls) -> "MemoryShare":
        """Return this process's."""
        boot, membership = Path("/proc/sys/kernel/random/boot_id"), Path("/proc/self/cgroup")
        machine = boot.read_text() if boot.exists() else socket.gethostname()
        # Each container sees its own group as the root, so the root's identity is part of the name.
        known = membership.exists() and _CGROUPS.exists()
        group = f"{_CGROUPS.stat().st_dev} {_CGROUPS.stat().st_ino} {membership.read_text()}" if known else ""
        return cls(machine, _physical_memory(), group, usable_memory())


def total_memory(shares: Iterable[MemoryShare]) -> int:
    """Return the bytes that processes may use together.

    >>> one, other = MemoryShare("a", 10, "x", 6), MemoryShare("a", 10, "y", 6)
    >>> total_memory([one, one]), total_memory([one, other]), total_memory([one, one._replace(machine="b")])
    (6, 10, 12)
    """
    machines: dict[tuple[str, int], dict[str, int]] = {}
    for share in shares:
        machines.setdefault((share.machine, share.physical), {})[share.group] = share.usable
    return sum(min(physical, sum(groups.values())) for (_, physical), groups in machines.items())


def format_bytes(count: float) -> str:
    """Return a size as people read it.

    >>> format_bytes(12_800_000_000)
    '12.8 GB'
    """
    for unit in ("bytes", "kB", "MB", "GB", "TB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} PB"
