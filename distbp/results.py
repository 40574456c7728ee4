"""What all results share: a short repr, a notebook view, and conversion to plain data."""

import html
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from enum import Enum
from typing import Any

import numpy as np

from distbp.results import BlockStats
from distbp.results import Progress


def _is_scalar(value: Any) -> bool:
    return value is None or isinstance(value, bool | int | float | str | np.generic)


def _plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, np.ndarray | np.generic):
        return (
            _plain(value.tolist())
            if value.dtype.kind == "f" and not np.isfinite(value).all()
            else value.tolist()
        )
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if hasattr(value, "tocoo"):
        entries = value.tocoo()
        return _plain(
            {"shape": entries.shape, "rows": entries.row, "columns": entries.col, "values": entries.data}
        )
    if is_dataclass(value):
        return {entry.name: _plain(getattr(value, entry.name)) for entry in fields(value) if entry.repr}
    if isinstance(value, Mapping):
        return {str(key): _plain(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(entry) for entry in value]
    return value if _is_scalar(value) else repr(value)


@dataclass(frozen=True, repr=False, eq=False)
class Result:
    """Base of the results. Subclasses are ``@dataclass(frozen=True, repr=False, eq=False)``.

    Fields whose names begin with an underscore are left out of every view.
    """

    def _public(self) -> dict[str, Any]:
        # Keyword-only fields, the account of the run, go after the answer.
        ordered = sorted(fields(self), key=lambda entry: bool(entry.kw_only))
        return {entry.name: getattr(self, entry.name) for entry in ordered if not entry.name.startswith("_")}

    def to_dict(self, vectors: bool = True) -> dict[str, Any]:
        """Return the fields as data that `json.dumps` takes, with None for non-finite numbers.

        With ``vectors=False`` only the scalar fields, the history and the blocks' figures are included.
        """
        return {
            name: _plain(value)
            for name, value in self._public().items()
            if vectors or _is_scalar(value) or name in ("history", "block_stats")
        }

    def _summary(self) -> dict[str, str]:
        summary = {}
        for name, value in self._public().items():
            if isinstance(value, np.ndarray):
                summary[name] = f"<{' x '.join(map(str, value.shape))} {value.dtype}>"
            elif isinstance(value, float):
                summary[name] = f"{value:.6g}"
            elif value is not None and _is_scalar(value) and (value or name not in ("recoveries", "workers")):
                summary[name] = repr(_plain(value))
        return summary

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({', '.join(f'{name}={text}' for name, text in self._summary().items())})"
        )

    def _repr_html_(self) -> str:
        rows = "".join(
            f'<tr><th>{name}</th><td style="text-align:left">{html.escape(text)}</td></tr>'
            for name, text in self._summary().items()
        )
        return f"<table><caption>{type(self).__name__}</caption>{rows}</table>"


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class RunResult(Result):
    """A result with the account of its run, which `Run.account` supplies as keywords."""

    seconds: float = 0.0
    workers: int = 0
    blocks: int = 1
    recoveries: int = 0
    history: tuple[Progress, ...] = field(default=())
    block_stats: tuple[BlockStats, ...] = field(default=())
