"""Runs the exercises in other processes, whose kernels reach this one through the cache."""

import os
import signal
from collections.abc import Callable, Iterable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
from importlib import import_module
from multiprocessing import active_children, get_context, parent_process
from threading import Thread
from typing import Any

from distbp.errors import InputError
from distbp.resources import usable_cores, usable_memory

Exercise = Callable[[], object]
GROUPS = "linear", "discrete"
_PROCESS_BYTES = 8e8


def exercises(groups: Iterable[str]) -> list[Exercise]:
    """Return what builds these groups."""
    modules = (import_module(f"{__package__}.{name}") for name in dict.fromkeys([*groups, "common"]))
    return [exercise for module in modules for exercise in module.EXERCISES]


def processes() -> int:
    """Return how many may compile at once."""
    return max(1, min(usable_cores(), int(usable_memory() / _PROCESS_BYTES)))


def build(chosen: list[Exercise], report: Callable[[int], None]) -> bool:
    """Run exercises on all cores, and `report` how many are done. Returns whether any had to compile."""
    pool = ProcessPoolExecutor(processes(), get_context("spawn"), _follow_parent)
    try:
        compiled = False
        report(0)
        for done, future in enumerate(as_completed([pool.submit(_run, each) for each in chosen]), 1):
            compiled |= future.result()
            report(done)
        return compiled
    except BrokenExecutor:
        raise OSError("a compiling process was killed, perhaps for lack of memory; run this again") from None
    finally:
        for child in active_children():
            child.kill()
        pool.shutdown(cancel_futures=True)


def _follow_parent() -> None:
    """Leave Ctrl-C to the parent, and end when it does."""

    def wait(parent: Any) -> None:
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    Thread(target=wait, args=[parent_process()], daemon=True).start()


def _run(exercise: Exercise) -> bool:
    from partitioners._core.jit import has_compiled, is_cache_temporary

    exercise()
    if is_cache_temporary():
        raise InputError("there is no writable folder to keep the kernels in; name one in NUMBA_CACHE_DIR")
    return has_compiled()
