"""``distbp diagnose``."""

import os
from typing import Any

import click

import distbp
from distbp.cli.flags import json_flag, memory_flag, model_flags, problem_flags, seed_flag
from distbp.cli.invocation import Invocation
from distbp.cli.sources import gathered_evidence, generated, matrix_or_source
from distbp.cli.terminal import print_table
from distbp.errors import InputError
from distbp.formats.extensions import MATRIX, MODEL, checked_extension


@click.command("diagnose")
@click.argument("file", required=False)
@problem_flags
@model_flags
@memory_flag
@seed_flag
@json_flag
def command(
    file: str | None,
    problem: str | None,
    size: str | None,
    evidence: str | None,
    observe: tuple[str, ...],
    table_order: str | None,
    **flags: Any,
) -> None:
    """Say, before a run, how hard the matrix or the discrete model in FILE is.

    For a matrix: whether it is symmetric, positive definite and walk-summable, which c is safe, and what the
    default method would do. For a model: the induced width, and the memory and work at each i-bound.
    """
    call = Invocation(flags, inputs=[file, evidence])
    recipe = generated(file, problem, size, flags["seed"])
    if file is not None and not os.path.isdir(file) and checked_extension(file, (*MATRIX, *MODEL)) in MODEL:
        model = distbp.read_model(file, table_order=table_order)
        found = distbp.diagnose(model, gathered_evidence(model, evidence, observe), **call.options)
        call.report(
            found,
            summary=lambda d: d.summary(),
            details=lambda d: print_table([*d.table(), ()]),
            extra=found.to_dict(),
        )
        return
    if evidence or observe:
        raise InputError("evidence applies to a discrete model, not to a matrix")
    if table_order:
        raise InputError("--table-order applies only to a .uai file")
    A, _, _ = matrix_or_source(file, recipe)
    call.report(distbp.diagnose(A, **call.options), summary=lambda d: d.summary())
