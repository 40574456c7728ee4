"""While a command compiles its first kernels, other cores compile those that a hard input needs later."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from subprocess import DEVNULL, Popen

_LATER = {
    "solve": ["linear.exact"],
    "variances": ["linear.fields"],
    "marginals": ["discrete.refinement"],
    "map": ["discrete.max_product", "discrete.search"],
}


@contextmanager
def compiling_ahead(command: str, compiler: logging.Logger) -> Iterator[None]:
    """Start a command's exercises when the `compiler` first speaks, and end them with the block."""
    waiting = list(_LATER.get(command, ()))

    def start(_: logging.LogRecord) -> bool:
        from distbp.compilation.building import processes

        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        while waiting and processes() > 1:
            module, name = waiting.pop().split(".")
            code = f"from {__package__}.{module} import {name}; {name}()"
            child = Popen([sys.executable, "-Pc", code], stdout=DEVNULL, stderr=DEVNULL, env=environment)
            exits.enter_context(child)
            exits.callback(child.kill)
        return True

    with ExitStack() as exits:
        compiler.addFilter(start)
        exits.callback(compiler.removeFilter, start)
        yield
