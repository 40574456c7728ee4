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


def processes() -> int:
    """Return how many may compile at once."""
    return max(1, min(usable_cores(), int(usable_memory() / _PROCESS_BYTES)))


def build(chosen: list[Exercise], report: Callable[[int], None]) -> bool:
    """Run exercises on all cores, and `report` how many are done. Returns whether any had to compile."""
    # Ctrl-C ends a process at once and in silence.
    pool = ProcessPoolExecutor(
        processes(), get_context("spawn"), signal.signal, (signal.SIGINT, signal.SIG_DFL)
    )
    try:
        compiled = False
        for done, future in enumerate(as_completed([pool.submit(_run, each) for each in chosen]), 1):
            compiled |= future.result()
            report(done)
        return compiled
    finally:
        pool.shutdown(cancel_futures=True)


def _run(exercise: Exercise) -> bool:
    from partitioners._core.jit import has_compiled, is_cache_temporary

    exercise()
    if is_cache_temporary():
        raise InputError("there is no writable folder to keep the kernels in; name one in NUMBA_CACHE_DIR")
    return has_compiled()
