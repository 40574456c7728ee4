"""Strict JSON: null stands for a number that is not finite, and a key may not repeat."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from distbp.errors import InputError
from distbp.formats.extensions import PathLike
from distbp.formats.files import fault, read_whole, write_text


def to_json(value: Any) -> str:
    """Return one line of JSON for plain values, NumPy's included."""
    return json.dumps(_plain(value), allow_nan=False)


def write_json(path: PathLike, value: Any) -> None:
    write_text(path, to_json(value) + "\n")


def read_json(path: PathLike) -> Any:
    def distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if found.setdefault(key, value) != value:
                raise ValueError(f"{key!r} is given two different values")
        return found

    text = read_whole(path)
    try:
        return json.loads(text, object_pairs_hook=distinct)
    except json.JSONDecodeError as error:
        raise fault(path, error.lineno, f"this is not JSON: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: {error}") from None


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        finite = value.dtype.kind in "biu" or (value.dtype.kind == "f" and np.isfinite(value).all())
        return value.tolist() if finite else _plain(value.tolist())
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value
