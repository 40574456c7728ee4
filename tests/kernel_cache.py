"""The packages' kernels, and `--compiled`: build them first, and fail if a test makes a further variant."""

import pickle
import pkgutil
import subprocess
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import pytest
from numba.core.dispatcher import Dispatcher

import distbp
import partitioners


def kernels():
    """Those that Python can call."""
    for package in distbp, partitioners:
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            for name, value in vars(import_module(module.name)).items():
                own = isinstance(value, Dispatcher) and value.py_func.__module__ == module.name
                if own and not value.targetoptions["no_cpython_wrapper"]:
                    yield f"{module.name}.{name}", value


def cached():
    """What any process has compiled, and when. Other processors and NUMBA_BOUNDSCHECK do not count."""
    for name, kernel in kernels():
        cache = kernel._cache
        for index in Path(cache.cache_path).glob(f"{cache._impl.filename_base}.*.nbi"):
            with index.open("rb") as file, suppress(AttributeError, ImportError):  # types that are gone
                pickle.load(file)
                for signature, *_ in pickle.load(file)[1]:
                    if index.stem == cache.stem(signature).name:
                        yield name, signature, index.stat().st_mtime_ns


class Count:
    def pytest_sessionstart(self):
        subprocess.run([sys.executable, "-m", "distbp", "compile"], check=True)
        self.built = set(cached())

    def pytest_sessionfinish(self, session):
        self.strays = set(cached()) - self.built
        if self.strays:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        for name, signature, _ in self.strays:
            terminalreporter.line(
                f"FAILED: no exercise in distbp/compilation makes {name}{signature}", red=True
            )
