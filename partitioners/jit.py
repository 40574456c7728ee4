"""The one place that sets Numba's options and decides where compiled kernels are kept."""

import fcntl
import logging
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar, cast, overload

import numba
from numba.core import event
from numba.core.compiler_lock import global_compiler_lock

F = TypeVar("F", bound=Callable[..., Any])

logger = logging.getLogger(__name__)

# Without `nnan` and `ninf`, so that a NaN still compares as one and divergence cannot read as convergence.
_FASTMATH = {"nsz", "arcp", "contract", "afn", "reassoc"}


class _Compiler(event.Listener):
    """Announces and times compilation, and makes the processes of a machine take turns at it."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._misses = 0
        self._nested = False

    def on_start(self, _: Any) -> None:
        if not self._misses:
            logger.info("compiling kernels; later runs load them from the cache")
        self._misses += 1

    def on_end(self, _: Any) -> None:
        pass

    def in_turn(self, load_or_compile: Callable[[Any], Any], lock: Path, signature: Any) -> Any:
        """Compile under a file lock, so that an actor that had to wait finds the kernel in the cache."""
        with global_compiler_lock, ExitStack() as stack:
            if self._nested:
                return load_or_compile(signature)
            start, misses = time.monotonic(), self._misses
            fcntl.flock(stack.enter_context(lock.open("a")), fcntl.LOCK_EX)
            locked = time.monotonic()
            self._nested = True
            try:
                return load_or_compile(signature)
            finally:
                self._nested = False
                self.seconds += (time.monotonic() if self._misses > misses else locked) - start


_compiler = _Compiler()
event.register("numba:compile", _compiler)


def compile_seconds() -> float:
    """Return the time this process has spent compiling, or waiting for another process that was."""
    return _compiler.seconds


@cache
def _scratch_cache() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="distbp-kernels-")


@overload
def kernel(function: F, /) -> F: ...
@overload
def kernel(*, inline: bool = False, fastmath: bool = True, allocates: bool = True) -> Callable[[F], F]: ...
def kernel(
    function: F | None = None, /, *, inline: bool = False, fastmath: bool = True, allocates: bool = True
) -> Any:
    """Compile a function with Numba on first use: cached, without the GIL, dividing as NumPy does.

    `inline` copies the function into its callers. `fastmath=False` forbids reordered arithmetic, which
    compensated sums and products near the range of a float need. `allocates=False` promises that the
    function makes no array, and spares it the counting of references.
    """
    if function is None:
        return partial(kernel, inline=inline, fastmath=fastmath, allocates=allocates)
    jit = numba.njit(
        cache=True,
        nogil=True,
        error_model="numpy",
        fastmath=_FASTMATH if fastmath else False,
        forceinline=inline,
        no_cfunc_wrapper=True,
        _nrt=allocates,
    )
    try:
        dispatcher = jit(function)
    except RuntimeError:
        # Numba found no folder to write to: a read-only install and a read-only home.
        numba.config.CACHE_DIR = _scratch_cache().name
        dispatcher = jit(function)
    lock = Path(dispatcher.stats.cache_path) / f"{function.__module__}.lock"
    dispatcher.compile = partial(_compiler.in_turn, dispatcher.compile, lock)
    return cast(F, dispatcher)
