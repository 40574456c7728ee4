"""`solve` and `Solver` as the package offers them: a path stands for a folder of shards."""

import os
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from distbp.errors import InputError
from distbp.gaussian import api
from distbp.gaussian.result import SolveResult

P = ParamSpec("P")
R = TypeVar("R")


def opened(A: Any) -> Any:
    """Return the row shards that `A` names, or else `A`."""
    if not (isinstance(A, str | os.PathLike) and os.path.isdir(A)):
        return A
    from distbp.formats.shards import RowShards

    return RowShards(A)


def _output(folder: Any) -> Any:
    if folder is None:
        return None
    if not isinstance(folder, str | os.PathLike):
        raise InputError(f"output must be a folder's path, not {folder!r}")
    from distbp.formats.shards import SolutionFolder

    return SolutionFolder(folder)


def with_folders(function: Callable[P, R]) -> Callable[P, R]:
    """Let a function take paths for its matrix, which comes first, and for its `output`."""

    @wraps(function)
    def entry(*arguments: Any, **keywords: Any) -> R:
        for name, resolve in (("A", opened), ("precision", opened), ("output", _output)):
            if name in keywords:
                keywords[name] = resolve(keywords[name])
        return function(*map(opened, arguments[:1]), *arguments[1:], **keywords)

    return entry


solve = with_folders(api.solve)


class Solver(api.Solver):
    __doc__ = api.Solver.__doc__

    def __init__(self, A: Any, **options: Any) -> None:
        super().__init__(opened(A), **options)

    @wraps(api.Solver.solve)
    def solve(self, b: Any = None, x0: Any = None, *, output: Any = None, **settings: Any) -> SolveResult:
        return super().solve(b, x0, output=_output(output), **settings)

    @wraps(api.Solver.update)
    def update(self, A: Any) -> None:
        super().update(opened(A))
