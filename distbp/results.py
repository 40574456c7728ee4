"""What all results share: the reasons for which a run ends, its account, and the ways to show it."""

import html
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from enum import Enum, StrEnum
from typing import Any

import numpy as np


class Reason(StrEnum):
    """Why a run ended. A member is equal to its text, and prints as it."""

    CONVERGED = "converged"
    EXACT = "exact"
    OPTIMAL = "optimal"
    TWO_PASSES = "two passes"
    FLOAT64_LIMIT = "as accurate as float64 allows"
    INFEASIBLE = "infeasible"
    STALLED = "stalled"
    BUDGET = "budget"
    MAXITER = "maxiter"
    DIVERGED = "diverged"
    TIME_LIMIT = "time limit"
    INTERRUPTED = "interrupted"

    __repr__ = str.__repr__

    @property
    def converged(self) -> bool:
        """Whether the method has reached its goal, so that more work would change nothing."""
        return self in (Reason.CONVERGED, Reason.EXACT, Reason.OPTIMAL, Reason.TWO_PASSES)

    @property
    def remedy(self) -> str:
        """What to try after a run that ended short of its goal, where the method knows no better."""
        return _REMEDIES.get(self, "")


_REMEDIES = {
    Reason.STALLED: "Try damping, raise rtol, or give maxiter to run on regardless",
    Reason.BUDGET: "Give a time_limit",
    Reason.MAXITER: "Raise maxiter or rtol",
    Reason.DIVERGED: "Try damping",
    Reason.TIME_LIMIT: "Raise time_limit or rtol",
}


@dataclass
class BlockStats:
    """What one block did.

    `staleness` is the most sweeps by which it led a neighbour's messages that it used. `activity` lists its
    first spells of work and of stalls as (start, end, stalled), in seconds; in process with ``delays``,
    `modelled` is set, and they and `finished` count ticks of the modelled clock.
    """

    index: int
    residual: float = math.nan
    sweeps: int = 0
    staleness: int = 0
    messages: int = 0
    bytes: int = 0
    compute_seconds: float = 0.0
    exchange_seconds: float = 0.0
    wait_seconds: float = 0.0
    finished: float = 0.0
    modelled: bool = False
    activity: list[tuple[float, float, bool]] = field(default_factory=list, repr=False)


@dataclass(frozen=True)
class Progress:
    """One check of a run: an entry of ``history``, and what ``callback`` receives.

    `details` holds a method's own figures, such as an energy. Only the callback gets `blocks`.
    """

    iteration: int
    residual: float
    seconds: float
    details: Mapping[str, Any] = field(default_factory=dict)
    blocks: tuple[BlockStats, ...] = field(default=(), repr=False, compare=False)


def _is_scalar(value: Any) -> bool:
    return value is None or isinstance(value, bool | int | float | str | np.generic)


def _is_interval(value: Any) -> bool:
    return isinstance(value, tuple) and [*map(type, value)] == [float, float]


def plain(value: Any) -> Any:
    """Return a value as data that `json.dumps` takes, with None for non-finite numbers."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, np.ndarray | np.generic):
        return (
            plain(value.tolist())
            if value.dtype.kind == "f" and not np.isfinite(value).all()
            else value.tolist()
        )
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if hasattr(value, "tocoo"):
        entries = value.tocoo()
        return plain(
            {"shape": entries.shape, "rows": entries.row, "columns": entries.col, "values": entries.data}
        )
    if is_dataclass(value):
        return {entry.name: plain(getattr(value, entry.name)) for entry in fields(value) if entry.repr}
    if isinstance(value, Mapping):
        return {str(key): plain(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [plain(entry) for entry in value]
    return value if _is_scalar(value) else repr(value)


@dataclass(frozen=True, repr=False, eq=False)
class Result:
    """Base of the results. Subclasses are ``@dataclass(frozen=True, repr=False, eq=False)``.

    Fields whose names begin with an underscore are left out of every view.
    """

    def _public(self) -> dict[str, Any]:
        # Keyword-only fields, which every run has, go after the answer.
        ordered = sorted(fields(self), key=lambda entry: bool(entry.kw_only))
        return {entry.name: getattr(self, entry.name) for entry in ordered if not entry.name.startswith("_")}

    def to_dict(self, vectors: bool = True) -> dict[str, Any]:
        """Return the fields as data that `json.dumps` takes, with None for non-finite numbers.

        With ``vectors=False`` only the scalar fields, the history and the blocks' figures are included.
        """
        return {
            name: plain(value)
            for name, value in self._public().items()
            if vectors or _is_scalar(value) or _is_interval(value) or name in ("history", "block_stats")
        }

    def _summary(self) -> dict[str, str]:
        summary = {}
        for name, value in self._public().items():
            if isinstance(value, np.ndarray):
                summary[name] = f"<{' x '.join(map(str, value.shape))} {value.dtype}>"
            elif isinstance(value, float):
                summary[name] = f"{value:.6g}"
            elif _is_interval(value):
                summary[name] = f"({value[0]:.6g}, {value[1]:.6g})"
            elif value is not None and _is_scalar(value) and (value or name not in ("recoveries", "workers")):
                summary[name] = repr(plain(value))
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
    """The base of every solver's result, which `Run.result` fills in.

    Attributes
    ----------
    converged : bool
        Whether the method reached its goal. It follows from `reason`.
    reason : Reason
        Why the run ended.
    method : str
        The method that gave the answer; never "auto".
    iterations : int
        Its sweeps, cycles or samples.
    seconds : float
        The time of the whole call, compilation aside.
    workers, blocks, recoveries : int
        The actors (0 is this process), the blocks, and how often lost ones were rebuilt.
    history : tuple of Progress
        An entry for each check.
    block_stats : tuple of BlockStats
        What each block did in the last pass.
    """

    converged: bool = field(init=False)
    reason: Reason
    method: str
    iterations: int
    seconds: float = 0.0
    workers: int = 0
    blocks: int = 1
    recoveries: int = 0
    history: tuple[Progress, ...] = ()
    block_stats: tuple[BlockStats, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "converged", self.reason.converged)
