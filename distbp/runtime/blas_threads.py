"""One BLAS thread for block programs: its rounding depends on the number of threads, and actors have one."""

import threading
from contextlib import ContextDecorator, ExitStack
from functools import cache
from typing import Any


class _OneThread(ContextDecorator):
    """The limit holds for the whole process: the first thread in sets it, and the last one out lifts it."""

    def __init__(self) -> None:
        self._lock, self._users, self._limit = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                for library in _libraries():
                    if (threads := library.get_num_threads()) != 1:
                        library.set_num_threads(1)
                        self._limit.callback(library.set_num_threads, threads)
            self._users += 1

    def __exit__(self, *_: Any) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._limit.close()


one_blas_thread = _OneThread()


@cache
def _libraries() -> list[Any]:
    import scipy.linalg  # noqa: F401  (SciPy brings a BLAS of its own, which must be loaded to be found)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas").lib_controllers
