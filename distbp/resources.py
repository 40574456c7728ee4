"""The cores and memory that this process may use, which can be far less than the machine has."""

import math
import os
import resource
from collections.abc import Iterator
from functools import cache
from pathlib import Path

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


@cache
def usable_memory() -> int:
    """Return the bytes allowed by the machine, the control groups and the address-space limit."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for (value,) in (*_cgroup_values("memory.max"), *_cgroup_values("memory.limit_in_bytes", "memory")):
        if value.isdigit():
            limits.append(int(value))
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    if address_space != resource.RLIM_INFINITY:
        limits.append(address_space)
    return min(limits)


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
