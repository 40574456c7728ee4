"""Reads the TOML description of scaling experiments into cases."""

import itertools
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distbp import gallery
from distbp.errors import InputError, suggestion
from distbp.options import check_choice, check_number
from distbp.scaling.cases import DELAYS, FILES, OPTIONS, TASKS, Case, options_of, problem_of, task_of

# Fields of a result that say how good its answer is.
ANSWERS = ("residual", "log_z", "energy")
MEASURES = ("seconds", "iterations", "messages", "bytes", "ticks", "split", *ANSWERS)
# The settings that go with each kind of input.
INPUTS = {"problem": ("size", "unknowns_per_block"), "matrix": ("rhs",), "model": ("evidence", "table_order")}
DEFAULTS = {
    "workers": 0,
    "seed": 0,
    "repeats": 1,
    "latency": 5.5e-5,
    "bandwidth": 1e9,
}
KEYS = (*DEFAULTS, *DELAYS, *OPTIONS, *INPUTS, *itertools.chain(*INPUTS.values()), "task", "x", "y")
MOST_CASES = 10_000


@dataclass(frozen=True)
class Experiment:
    name: str
    x: str
    y: list[str]
    varied: list[str]
    cases: list[Case]


def read(path: Path) -> list[Experiment]:
    """Return the experiments of a file, with every case checked."""
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        shared = _folded(
            {key: value for key, value in document.items() if not isinstance(value, dict)}, path.parent
        )
        tables = {name: table for name, table in document.items() if isinstance(table, dict)}
        if not tables:
            raise InputError("there is no experiment; begin one with a line such as [strong]")
        return [_experiment(name, DEFAULTS | shared, table, path.parent) for name, table in tables.items()]
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: {error}") from None


def _folded(table: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Put names in lower case, and find files from the description's `folder`."""

    def fold(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [fold(key, entry) for entry in value]
        if key not in FILES:
            return value.lower() if isinstance(value, str) else value
        if not isinstance(value, str) or not (folder / value).exists():
            raise InputError(f"{key} must name a file, and there is no {folder / str(value)}")
        return str((folder / value).resolve())

    for key in table:
        if key.lower() not in KEYS:
            raise InputError(f"unknown setting {key!r}.{suggestion(key, KEYS)}")
    folded = {key.lower(): fold(key.lower(), value) for key, value in table.items()}
    if len(folded) < len(table):
        raise InputError("a setting is given twice, in different capitals")
    return folded


def _experiment(name: str, shared: Mapping[str, Any], table: Mapping[str, Any], folder: Path) -> Experiment:
    try:
        if not re.fullmatch(r"\w[\w -]*", name):
            raise InputError("a name becomes a file's, so it may hold only letters, digits, spaces, - and _")
        settings = _with_one_input(shared, _folded(table, folder))
        x, y = settings.pop("x", None), _listed(settings.pop("y", "seconds"))
        check_choice("x", x, list(settings))
        for measure in y or [None]:
            check_choice("y", measure, MEASURES)
        if "problem" in settings and ("size" in settings) == ("unknowns_per_block" in settings):
            raise InputError("give either size or unknowns_per_block")
        varied = [key for key, value in settings.items() if isinstance(value, list) and key != x]
        return Experiment(name, x, y, varied, list(_cases(settings)))
    except InputError as error:
        raise InputError(f"in [{name}]: {error}") from None


def _with_one_input(shared: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Merge the settings. An experiment's own input replaces the shared one, with all that goes with that."""
    named = [kind for kind in INPUTS if kind in own] or [kind for kind in INPUTS if kind in shared]
    if len(named) > 1:
        raise InputError(f"give either {' or '.join(named)}")
    others = {
        key: kind
        for kind, keys in INPUTS.items()
        for key in (kind, *keys)
        if kind not in (named or ["problem"])
    }
    for key in own.keys() & others.keys():
        raise InputError(f"{key} applies only with a {others[key]}")
    settings = {key: value for key, value in shared.items() if key not in others} | {**own}
    return settings if named else {"problem": "poisson2d"} | settings


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _cases(settings: Mapping[str, Any]) -> Iterator[Case]:
    for key, value in settings.items():
        if value == []:
            raise InputError(f"the list of {key} is empty")
    for count, values in enumerate(itertools.product(*map(_listed, settings.values()))):
        if count == MOST_CASES:
            raise InputError(f"more than {MOST_CASES} cases")
        case = dict(zip(settings, values, strict=True))
        suitable = [name for name, task in TASKS.items() if task.discrete == ("model" in case)]
        check_choice("task", task_of(case), suitable)
        for key in ("repeats", "unknowns_per_block", "blocks"):
            check_number(key, case.get(key), 1, whole=True)
        check_number("workers", case["workers"], 0, whole=True)
        check_number("latency", case["latency"], 0)
        check_number("bandwidth", case["bandwidth"], 1)
        if "problem" in case:
            check_choice("problem", case["problem"], gallery.FAMILIES)
            problem_of(case)
        TASKS[task_of(case)].options.parse(options_of(case))
        yield case
