"""The one place that sets Numba's options and decides where compiled kernels are kept."""

import fcntl
import hashlib
import logging
import os
import pickle
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, partial
from numbers import Number
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, TypeVar, overload

import numba
from numba.core import event
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.sigutils import normalize_signature
from numba.core.types import unliteral

from partitioners._core import linking

F = TypeVar("F", bound=Callable[..., Any])

logger = logging.getLogger(__name__)

# Without `nnan` and `ninf`, so that a NaN still compares as one and divergence cannot read as convergence.
_FASTMATH = {"nsz", "arcp", "contract", "afn", "reassoc"}
_CODE_GENERATORS = [
    str(Path(__file__).with_stem(name)) for name in ("jit", "lanes", "linking", "pointers", "shortcuts")
]


class _Compiler(event.Listener):
    """Announces and times compilation, and makes the processes of a machine take turns at it."""

    def __init__(self) -> None:
        self.clock: tuple[float, float | None] = (0.0, None)  # seconds so far, and since when it runs
        self.misses = 0
        self._nested = False

    def on_start(self, _: Any) -> None:
        if not self.misses:
            logger.info("compiling kernels; later runs load them from the cache")
        self.misses += 1
        if self._nested:
            self.clock = (self.clock[0], self.clock[1] or time.monotonic())

    def on_end(self, _: Any) -> None:
        pass

    def in_turn(self, load_or_compile: Callable[[Any], Any], cache: "_Cache", signature: Any) -> Any:
        """Compile under a file lock, so that an actor that had to wait finds the kernel in the cache."""
        with global_compiler_lock, ExitStack() as stack:
            if self._nested:
                return load_or_compile(signature)
            try:
                self.clock = (self.clock[0], time.monotonic())
                # The lock only saves work, and some file systems have none.
                with suppress(OSError):
                    descriptor = os.open(f"{cache.stem(signature)}.lock", os.O_RDWR | os.O_CREAT, 0o666)
                    stack.callback(os.close, descriptor)
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
                self.clock = (compile_seconds(), None)
                self._nested = True
                return load_or_compile(signature)
            finally:
                self._nested = False
                self.clock = (compile_seconds(), None)


_compiler = _Compiler()
event.register("numba:compile", _compiler)


def compile_seconds() -> float:
    """Return the time this process has spent compiling, or waiting for another process that was."""
    seconds, since = _compiler.clock
    return seconds if since is None else seconds + time.monotonic() - since


def has_compiled() -> bool:
    """Say whether this process has needed a kernel that was not in the cache."""
    return bool(_compiler.misses)


def is_cache_temporary() -> bool:
    """Say whether some kernel has found no folder that outlasts the process."""
    return bool(_scratch_cache.cache_info().currsize)


@cache
def _processor() -> Any:
    return cpu_target.target_context.codegen().magic_tuple()


@cache
def _scratch_cache() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="distbp-kernels-")


def _ingredients(function: Any, found: dict[Any, str]) -> dict[Any, str]:
    """Collect a digest of the file of each function that `function` reaches, and each constant it reads."""
    found[function] = _digest(function.__code__.co_filename)
    for kind in function.__annotations__.values():
        found[kind] = repr(getattr(kind, "_fields", ""))  # a named tuple's order, which the code relies on
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        for name in code.co_names:
            value = function.__globals__.get(name)
            value = getattr(value, "py_func", None) or getattr(value, "_defn", value)
            if isinstance(value, Number):
                found[function, name] = f"{name}={value!r}"
            elif isinstance(value, FunctionType) and value not in found and _is_own(value):
                _ingredients(value, found)
    return found


def _is_own(function: Any) -> bool:
    return bool(function.__module__.startswith(("distbp.", "partitioners.")))


@cache
def _digest(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


class _Cache(FunctionCache):
    """Numba's cache, stamped with all that a kernel reaches. What it cannot read or write is compiled."""

    def stem(self, signature: Any) -> Path:
        """Return a variant's files without their endings. Each has its own, so processes do not collide."""
        # Numba would take checked code and unchecked code for the same.
        checked = ".checked" * bool(numba.config.BOUNDSCHECK)
        variant = repr((tuple(normalize_signature(signature)[0]), _processor()))
        digest = hashlib.sha256(variant.encode()).hexdigest()[:12]
        return Path(self.cache_path, f"{self._impl.filename_base}.{digest}{checked}")

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba stamps its cache with the kernel's own file alone. After an upgrade that changed only a helper
        # in another file, it would go on running the old code.
        stamp = sorted({*map(_digest, _CODE_GENERATORS), *_ingredients(self._py_func, {}).values()})
        self._cache_file = IndexDataCacheFile(self.cache_path, self.stem(signature).name, stamp)
        with suppress(OSError):
            try:
                return super().load_overload(signature, context)
            except (AttributeError, ImportError, EOFError, pickle.UnpicklingError):
                # Numba unpickles an index before it reads its stamp, and it may name a type that is gone.
                self.flush()
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except OSError as error:
            logger.info("cannot keep a compiled kernel (%s); NUMBA_CACHE_DIR names another folder", error)


def _call_template(dispatcher: Any, arguments: Any, keywords: Any) -> Any:
    # Numba would compile a helper again for each constant passed to it, even for a counter's first value.
    return type(dispatcher).get_call_template(dispatcher, tuple(map(unliteral, arguments)), keywords)


def _refuse_call(*_: Any) -> None:
    raise TypeError("an internal kernel can be called only from other kernels")


@overload
def kernel(function: F, /) -> F: ...
@overload
def kernel(**settings: bool) -> Callable[[F], F]: ...
def kernel(function: F | None = None, /, **settings: bool) -> Any:
    """Compile a function with Numba on first use: cached, without the GIL, dividing as NumPy does.

    ``inline=True`` copies the function into its callers. ``fastmath=False`` forbids reordered arithmetic,
    which compensated sums and products near the range of a float need. ``allocates=False`` promises that the
    function makes no array, and spares it the counting of references. ``internal=True`` promises that only
    kernels call it, and spares the compiling of its entry from Python.
    """
    return partial(_jitted, **settings) if function is None else _jitted(function, **settings)


def _jitted(
    function: Any, inline: bool = False, fastmath: bool = True, allocates: bool = True, internal: bool = False
) -> Any:
    dispatcher = numba.njit(
        function,
        nogil=True,
        error_model="numpy",
        fastmath=_FASTMATH if fastmath else False,
        forceinline=inline,
        no_cfunc_wrapper=True,
        no_cpython_wrapper=internal,
        _nrt=allocates,
        pipeline_class=linking.KernelCompiler,
    )
    try:
        dispatcher._cache = _Cache(function)
    except RuntimeError:
        # Numba found no folder to write to: a read-only install and a read-only home.
        numba.config.CACHE_DIR = _scratch_cache().name
        dispatcher._cache = _Cache(function)
    dispatcher.compile = partial(_compiler.in_turn, dispatcher.compile, dispatcher._cache)
    dispatcher.get_call_template = partial(_call_template, dispatcher)
    if internal:
        # With no entry registered, a call from Python is an error and not a crash.
        dispatcher._insert = lambda *_: None
        dispatcher._compile_for_args = _refuse_call
    return dispatcher
