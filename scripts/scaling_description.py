"""Reads the TOML description of scaling experiments into cases."""

import itertools
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distbp import Delays, InputError, gallery
from distbp.errors import suggestion
from distbp.gaussian.options import SolveOptions
from distbp.options import check_choice, check_number

MEASURES = ("seconds", "iterations", "messages", "bytes", "ticks", "split")
DELAYS = ("stall_probability", "stall_sweeps", "link_sweeps")
SOLVER = (
    "method",
    "workers",
    "blocks",
    "partitioner",
    "schedule",
    "sweep",
    "max_staleness",
    "maxiter",
    "rtol",
)
DEFAULTS = {
    "problem": "poisson2d",
    "workers": 0,
    "seed": 0,
    "repeats": 1,
    "latency": 5.5e-5,
    "bandwidth": 1e9,
}
KEYS = (*DEFAULTS, *DELAYS, *SOLVER, "size", "unknowns_per_block", "x", "y")
MOST_CASES = 10_000

Case = dict[str, Any]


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
        shared = _folded({key: value for key, value in document.items() if not isinstance(value, dict)})
        tables = {name: table for name, table in document.items() if isinstance(table, dict)}
        if not tables:
            raise InputError("there is no experiment; begin one with a line such as [strong]")
        return [_experiment(name, DEFAULTS | shared, table) for name, table in tables.items()]
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: {error}") from None


def problem_of(case: Case) -> gallery.LinearProblem:
    size = case.get("size")
    if size is None:
        unknowns = case["unknowns_per_block"] * case.get("blocks", max(1, case["workers"]))
        size = round(unknowns ** (1 / {"poisson3d": 3, "powerlaw": 1}.get(case["problem"], 2)))
    return gallery.linear_problem(case["problem"], size, case["seed"])


def options_of(case: Case) -> dict[str, Any]:
    options = {key: case[key] for key in (*SOLVER, "seed") if key in case}
    if delays := {key: case[key] for key in DELAYS if key in case}:
        options["delays"] = Delays(**delays, seed=case["seed"])
    if case.get("partitioner") == "geometric":
        options["grid"] = problem_of(case).grid
    return options


def _folded(table: Mapping[str, Any]) -> dict[str, Any]:
    def fold(value: Any) -> Any:
        if isinstance(value, list):
            return [fold(entry) for entry in value]
        return value.lower() if isinstance(value, str) else value

    for key in table:
        if key.lower() not in KEYS:
            raise InputError(f"unknown setting {key!r}.{suggestion(key, KEYS)}")
    folded = {key.lower(): fold(value) for key, value in table.items()}
    if len(folded) < len(table):
        raise InputError("a setting is given twice, in different capitals")
    return folded


def _experiment(name: str, shared: Mapping[str, Any], table: Mapping[str, Any]) -> Experiment:
    try:
        if not re.fullmatch(r"\w[\w -]*", name):
            raise InputError("a name becomes a file's, so it may hold only letters, digits, spaces, - and _")
        settings = {**shared, **_folded(table)}
        x, y = settings.pop("x", None), _listed(settings.pop("y", "seconds"))
        check_choice("x", x, list(settings))
        for measure in y or [None]:
            check_choice("y", measure, MEASURES)
        if ("size" in settings) == ("unknowns_per_block" in settings):
            raise InputError("give either size or unknowns_per_block")
        varied = [key for key, value in settings.items() if isinstance(value, list) and key != x]
        return Experiment(name, x, y, varied, list(_cases(settings)))
    except InputError as error:
        raise InputError(f"in [{name}]: {error}") from None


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
        check_choice("problem", case["problem"], gallery.FAMILIES)
        for key in ("repeats", "unknowns_per_block", "blocks"):
            check_number(key, case.get(key), 1, whole=True)
        check_number("workers", case["workers"], 0, whole=True)
        check_number("latency", case["latency"], 0)
        check_number("bandwidth", case["bandwidth"], 1)
        problem_of(case)
        SolveOptions.parse(options_of(case))
        yield case
