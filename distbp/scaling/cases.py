"""One case of a study: its input, its options and its run."""

from collections.abc import Callable
from dataclasses import fields
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

import distbp
from distbp import gallery
from distbp.discrete.options import MapOptions, MarginalOptions
from distbp.gallery.sizes import grid_shape
from distbp.gaussian.options import SolveOptions
from distbp.gaussian.variances.options import VarianceOptions
from distbp.linear import opened
from distbp.options import Options
from distbp.runtime.delays import Delays

Case = dict[str, Any]


class Task(NamedTuple):
    function: str
    options: type[Options]
    discrete: bool


TASKS = {
    "solve": Task("solve", SolveOptions, discrete=False),
    "variances": Task("variances", VarianceOptions, discrete=False),
    "marginals": Task("marginals", MarginalOptions, discrete=True),
    "map": Task("most_probable", MapOptions, discrete=True),
}
DELAYS = ("stall_probability", "stall_sweeps", "link_sweeps")
# Options whose values are files of numbers.
TABLES = ("coordinates", "near_null_space")
FILES = ("matrix", "rhs", "model", "evidence", *TABLES)
_NOT_IN_A_STUDY = {"cluster", "callback", "progress", "checkpoint", "delays", "order"}
OPTIONS = sorted(
    {option.name for task in TASKS.values() for option in fields(task.options)} - _NOT_IN_A_STUDY
)


def task_of(case: Case) -> str:
    return case.get("task", "marginals" if "model" in case else "solve")


def problem_of(case: Case) -> gallery.LinearProblem:
    size = case.get("size")
    if size is None:
        unknowns = case["unknowns_per_block"] * case.get("blocks", max(1, case["workers"]))
        size = round(
            unknowns ** (1 / {"poisson3d": 3, "elastic3d": 3, "powerlaw": 1}.get(case["problem"], 2))
        )
    return gallery.linear_problem(case["problem"], size, case["seed"])


def options_of(case: Case) -> dict[str, Any]:
    options = {key: case[key] for key in OPTIONS if key in case}
    options |= {key: distbp.read_vector(case[key]) for key in TABLES if key in case}
    if delays := {key: case[key] for key in DELAYS if key in case}:
        options["delays"] = Delays(**delays, seed=case["seed"])
    if "grid" in case:
        options["grid"] = grid_shape(case["grid"])
    elif "problem" in case and case.get("partitioner") == "geometric":
        options["grid"] = problem_of(case).grid
    return options


def prepared(case: Case, cluster: "distbp.Cluster | None") -> tuple[int, Callable[..., Any]]:
    """Return the number of unknowns, and a function that runs the case with changes to its options."""
    task = task_of(case)
    if "model" in case:
        arguments = _model(case["model"], case.get("evidence"), case.get("table_order"))
        unknowns = arguments[0].n_variables
    elif "matrix" in case:
        unknowns, arguments = _system(case["matrix"], case.get("rhs"))
    else:
        problem = problem_of(case)
        # Actors build their own rows. In process the system is made first, and is no part of the time.
        unknowns, arguments = problem.n, (problem,) if cluster else tuple(problem)
    function, options = getattr(distbp, TASKS[task].function), options_of(case)

    def run(**changes: Any) -> Any:
        try:
            return function(
                *arguments[: 1 if task == "variances" else 2], **options | changes, cluster=cluster
            )
        except distbp.NotConvergedError as error:
            return error.result

    return unknowns, run


def forget_inputs() -> None:
    """Free the matrix or model that was read last."""
    _model.cache_clear()
    _system.cache_clear()


@lru_cache(1)
def _model(path: str, evidence: str | None, table_order: str | None) -> tuple[Any, ...]:
    model = distbp.read_model(path, table_order=table_order)
    return model, evidence and distbp.read_evidence(evidence, model)


@lru_cache(1)
def _system(path: str, rhs: str | None) -> tuple[int, tuple[Any, ...]]:
    A = opened(path)
    if A is path:
        A = distbp.read_matrix(path)
    size = A.shape[0] if hasattr(A, "nnz") else A.n
    return size, (A, distbp.read_vector(rhs) if rhs else np.ones(size) if hasattr(A, "nnz") else None)
