"""What keeps a process from using Ray: a fork, Ray Client, or too little address space. It imports no Ray."""

import atexit
import ctypes
import os
import resource
import sys

from distbp.errors import ClusterError
from distbp.resources import format_bytes, usable_memory

MOST_WORKERS = 4096
# What Ray's libraries and threads map in a process, besides the object store.
_RAY_BYTES = 1.5e9
# The raylet maps the store twice, and every other process once. A larger payload goes through a file.
_STORE_SHARE = 1 / 8

_used = False
_forked = False


def note_use() -> None:
    global _used
    _used = True


def forked() -> bool:
    """Say whether this process is a fork of one that has used Ray, whose threads a fork does not have."""
    return _forked


def obstacle() -> str | None:
    """Return why this process cannot use Ray, and the remedy, or None."""
    if _forked:
        return (
            "this process was forked from one that has used Ray, and Ray does not survive a fork. "
            "Start it with multiprocessing's 'spawn' method, or pass workers=0"
        )
    return None if _connected() else _lack_of_room(_RAY_BYTES + (object_store_bytes() or 0), "Ray")


def cluster_address(address: str | None = None) -> str | None:
    """Return the cluster to join: at `address`, or as ``ray.init`` would find it in ``RAY_ADDRESS``."""
    named = os.environ.get("RAY_ADDRESS")
    if address in (None, "auto") and named and named != "local" and not _connected():
        return named
    return address


def remoteness(address: str | None = None) -> str | None:
    """Return the refusal and its remedy, if this process would reach its cluster through Ray Client."""
    client = sys.modules.get("ray.util.client")
    address = cluster_address(address) or ""
    if "://" not in address and not (client and hasattr(client, "ray") and client.ray.is_connected()):
        return None
    return (
        f"cannot work through {address or 'Ray Client'}: distbp must run on a node of the cluster. Run the "
        "program there, or send it with 'ray job submit -- python program.py'. To work on this machine, "
        "unset RAY_ADDRESS and leave Ray Client unconnected"
    )


def elsewhere() -> bool:
    """Say whether actors would run on a Ray that distbp has not started."""
    if not _connected():
        return cluster_address() is not None
    ours = sys.modules.get("distbp.runtime.ray.connection")
    return not (ours and ours.connection.private)


def check() -> None:
    """Raise the `obstacle`, if there is one."""
    if reason := obstacle():
        raise ClusterError(reason)


def check_fork() -> None:
    if _forked:
        check()


def check_room_for_payload(size: int) -> None:
    """Refuse a payload that could not be mapped, at which Ray would end the process."""
    if size > (object_store_bytes() or size) / 2 and (lack := _lack_of_room(1.1 * size, "a block's data")):
        raise ClusterError(lack)


def object_store_bytes() -> int | None:
    """Return a size that fits the limit on the address space, which Ray's default ignores. None: no limit."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return None if limit == resource.RLIM_INFINITY else int(_STORE_SHARE * usable_memory())


def _lack_of_room(needed: float, purpose: str) -> str | None:
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit == resource.RLIM_INFINITY:
        return None
    import psutil

    free = limit - psutil.Process().memory_info().vms
    if needed <= free:
        return None
    return (
        f"{purpose} needs about {format_bytes(needed)} of address space, but the limit (ulimit -v) of "
        f"{format_bytes(limit)} leaves {format_bytes(max(free, 0))}. Raise it, or pass workers=0"
    )


def _connected() -> bool:
    worker = sys.modules.get("ray._private.worker")
    return hasattr(worker, "global_worker") and worker is not None and bool(worker.global_worker.connected)


def _disown_ray() -> None:
    """In a forked child, leave the parent's Ray alone, also at exit."""
    global _forked
    _forked = _forked or _used or _connected()
    if not _forked:
        return
    worker = sys.modules["ray._private.worker"]
    atexit.unregister(worker.shutdown)
    worker.global_worker.set_is_connected(False)  # or a handle that is freed would tell the parent's Ray
    if sys.excepthook is worker.custom_excepthook:
        sys.excepthook = worker.normal_excepthook
    # The destructors of Ray's clients crash without their threads, so the clients are never freed.
    modules = [module for name, module in sys.modules.items() if name.partition(".")[0] == "ray"]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object([dict(vars(module)) for module in modules]))
    # Its native exit handlers would wait for those threads. The last one registered runs first.
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc._exit, None)


os.register_at_fork(after_in_child=_disown_ray)
