"""``distbp solve``."""

from typing import Any

import click

import distbp
from distbp.cli.flags import (
    choice,
    grid_flag,
    node_flags,
    number_or_name,
    output_flag,
    problem_flags,
    run_flags,
)
from distbp.cli.invocation import Invocation, run_fields
from distbp.cli.outputs import check_outside
from distbp.cli.sources import generated, matrix_or_source, node_files, parsed_shape
from distbp.errors import InputError
from distbp.formats.extensions import MATRIX, VECTOR, extension
from distbp.gaussian.method_table import METHODS

_METHODS = ("auto", *METHODS)
_ONES = "all ones (no -b given)"


@click.command("solve")
@click.argument("matrix", required=False)
@click.option("-b", "--rhs", metavar="FILE", help="Right-hand sides, one a column.  [default: ones]")
@output_flag("the solution", VECTOR)
@click.option("--shards", metavar="FOLDER", help="Leave the solution here, written by the blocks.")
@problem_flags
@click.option("--method", type=choice(*_METHODS), help="[default: auto]")
@click.option("--c", metavar="NUMBER|FILE", help="Edge weight, or a matrix of them.  [default: auto]")
@click.option("--x0", metavar="FILE", help="Where to start.  [default: zeros]")
@grid_flag
@node_flags
@click.option("--atol", type=float, help="Absolute tolerance on the residual.  [default: 0]")
@run_flags
def command(matrix: str | None, rhs: str | None, problem: str | None, size: str | None, **flags: Any) -> None:
    """Solve Ax = b for the symmetric positive definite MATRIX (.mtx, .npz, .mat, .rb, .petsc, ...).

    MATRIX may also be a folder of row shards, as distbp partition --shards writes.

    \b
        distbp solve A.mtx -b b.mtx -o x.mtx
        distbp solve --problem membrane --size 1000x1000 --method min-sum --workers 2 --schedule async
    """
    c, x0, grid = flags.pop("c"), flags.pop("x0"), parsed_shape(flags.pop("grid"))
    shards = flags.pop("shards")
    weights = c if c is not None and extension(c) in MATRIX else None
    tables = node_files(flags)
    call = Invocation(flags, inputs=[matrix, rhs, x0, weights, *tables.values()], extensions=VECTOR)
    outputs = call.output, call.plot, flags["checkpoint"]
    check_outside(matrix, outputs)
    check_outside(shards, [matrix, rhs, x0, weights, *tables.values(), *outputs])
    recipe = generated(matrix, problem, size, flags["seed"])
    if c is not None:
        call.options["c"] = number_or_name(c) if weights is None else distbp.read_matrix(weights)
    A, unknowns, extent = matrix_or_source(matrix, recipe)
    if hasattr(A, "nnz"):
        b, source = _ones(unknowns), _ONES
    else:
        grid = grid or getattr(A, "grid", None)
        b, source = None, "generated" if recipe else "from the shards" if A.has_b else _ONES
        call.options["gather"] = call.output is not None or call.plot is not None
    if shards is not None:
        if b is not None:
            raise InputError("--shards needs --problem, or a folder of row shards as MATRIX; use -o")
        call.options["output"] = shards
    b, source = (distbp.read_vector(rhs), rhs) if rhs else (b, source)
    call.options.update({name: distbp.read_vector(path) for name, path in tables.items()})
    call.options.update(grid=grid, x0=None if x0 is None else distbp.read_vector(x0))
    call.run(
        distbp.solve,
        A,
        b,
        summary=lambda r: {
            "matrix": extent,
            "b": source,
            **summary(r),
            "shards in": shards if r.converged else getattr(r.x, "folder", None),
        },
        save=lambda path, r: distbp.write_vector(path, r.x),
        draw=lambda r, ax: distbp.plots.field(r.x.reshape(len(r.x), -1)[:, 0], grid, "solution", ax=ax),
        extra={"unknowns": unknowns, "b": source},
    )


def summary(result: Any) -> dict[str, Any]:
    """Return the lines that describe a `SolveResult`."""
    switch = f" (switched from {result.switched_from})" if result.switched_from else ""
    return {
        "method": result.method + switch,
        "c": result.c,
        "damping": result.damping or None,
        "converged": "yes" if result.converged else f"no: {result.reason}",
        "residual": f"{result.residual:.2e}",
        "iterations": result.iterations,
        **run_fields(result),
    }


def _ones(size: int) -> Any:
    import numpy as np

    return np.ones(size)
