"""Checks on output paths, made before the work starts."""

import os
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from distbp.atomic import check_writable
from distbp.errors import InputError
from distbp.formats.extensions import compression, extension


def check_outputs(outputs: Sequence[str], inputs: Sequence[str]) -> None:
    """Raise an `InputError` unless each output can be written without harm to an input or another output."""
    for k, path in enumerate(outputs):
        for source in inputs:
            if _same_file(path, source):
                raise InputError(f"{path} would overwrite the input {source}; choose another name")
        if any(_same_file(path, other) for other in outputs[:k]):
            raise InputError(f"{path} is named for two outputs")
        check_writable(path)


def check_outside(folder: str | None, paths: Sequence[str | None]) -> None:
    """Raise an `InputError` if one of `paths` lies in a folder of shards, which is read or replaced whole."""
    for path in paths:
        if folder and path and Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder)):
            raise InputError(f"{path} lies in the folder of shards {folder}; choose another name")


def partial_path(path: str, inputs: Sequence[str]) -> str:
    """Return a name that marks a result as unfinished and is no input: x.mtx becomes x.partial.mtx."""
    cut = len(path) - len(extension(path)) - len(compression(path))
    names = (f"{path[:cut]}.partial{k if k > 1 else ''}{path[cut:]}" for k in count(1))
    return next(name for name in names if not any(_same_file(name, source) for source in inputs))


def _same_file(first: str, second: str) -> bool:
    if os.path.exists(first) and os.path.exists(second):
        return os.path.samefile(first, second)
    return os.path.realpath(first) == os.path.realpath(second)
