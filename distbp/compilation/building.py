"""Runs the exercises in other processes, whose kernels reach this one through the cache."""

import signal
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, as_completed
from importlib import import_module
from multiprocessing import get_context

from distbp.errors import InputError
from distbp.resources import usable_cores, usable_memory

Exercise = Callable[[], object]
GROUPS = "linear", "discrete"
_PROCESS_BYTES = 8e8


def exercises(groups: Iterable[str]) -> list[Exercise]:
    """Return what builds these groups."""
    modules = (import_module(f"{__package__}.{name}") for name in dict.fromkeys([*groups, "common"]))
    return [exercise for module in modules for exercise in module.EXERCISES]


def build(chosen: list[Exercise], report: Callable[[int], None]) -> float:
    """Run exercises on all cores, and `report` how many are done. Returns the seconds spent compiling."""
    processes = max(1, min(usable_cores(), int(usable_memory() / _PROCESS_BYTES), len(chosen)))
    # Ctrl-C ends a process at once and in silence.
    pool = ProcessPoolExecutor(
        processes, get_context("spawn"), signal.signal, (signal.SIGINT, signal.SIG_DFL)
    )
    try:
        seconds = 0.0
        for done, future in enumerate(as_completed([pool.submit(_run, each) for each in chosen]), 1):
            seconds += future.result()
            report(done)
        return seconds
    finally:
        pool.shutdown(cancel_futures=True)


def _run(exercise: Exercise) -> float:
    from partitioners._core.jit import compile_seconds, is_cache_temporary

    before = compile_seconds()
    exercise()
    if is_cache_temporary():
        raise InputError("there is no writable folder to keep the kernels in; name one in NUMBA_CACHE_DIR")
    return compile_seconds() - before
