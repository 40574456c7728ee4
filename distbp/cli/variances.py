"""``distbp variances``."""

from typing import Any

import click

import distbp
from distbp.cli.flags import choice, grid_flag, node_flags, output_flag, problem_flags, run_flags
from distbp.cli.invocation import Invocation, run_fields
from distbp.cli.outputs import check_outside
from distbp.cli.sources import generated, matrix_or_source, node_files, parsed_shape
from distbp.errors import InputError
from distbp.formats.extensions import VECTOR, checked_extension

_METHODS = ("auto", "exact", "estimate", "min-sum")
_FURTHER_OUTPUTS = {"stderr": VECTOR, "covariances": (".mtx", ".mm", ".npz"), "samples_output": VECTOR}


@click.command("variances")
@click.argument("matrix", required=False)
@output_flag("the variances", VECTOR)
@click.option("--stderr", metavar="FILE", help="Write their standard errors, which are zero if exact.")
@click.option("--covariances", metavar="FILE", help="Write the covariances on the matrix's pattern.")
@click.option("--samples", type=int, help="Draw this many samples from the field.")
@click.option("--samples-output", metavar="FILE", help="Write the samples, one a column.")
@click.option(
    "--constraints", metavar="FILE", help="A matrix C, to condition on C x = 0; MATRIX may be singular."
)
@click.option("--constraint-values", metavar="FILE", help="A vector e, to condition on C x = e instead.")
@problem_flags
@click.option("--method", type=choice(*_METHODS), help="[default: auto]")
@click.option("--accuracy", type=float, help="Relative standard error of an estimate.  [default: 0.02]")
@click.option("--c", type=float, help="Edge weight of min-sum.  [default: auto]")
@grid_flag
@node_flags
@run_flags
def command(matrix: str | None, problem: str | None, size: str | None, **flags: Any) -> None:
    """Compute the marginal variances of the Gaussian field with the precision MATRIX: its inverse's diagonal.

    They are exact unless that would not fit in memory or take many minutes, and then estimated without bias.

    \b
        distbp variances A.mtx -o v.mtx
        distbp variances --problem poisson3d --size 100x100x100 -o v.npy --stderr errors.npy
    """
    grid = parsed_shape(flags.pop("grid"))
    further = {name: path for name in _FURTHER_OUTPUTS if (path := flags.pop(name)) is not None}
    _check_further(further, flags)
    C, e = flags.pop("constraints"), flags.pop("constraint_values")
    if e is not None and C is None:
        raise InputError("--constraint-values needs --constraints")
    tables = node_files(flags)
    inputs = [matrix, C, e, *tables.values()]
    call = Invocation(flags, inputs=inputs, extensions=VECTOR, outputs=list(further.values()))
    recipe = generated(matrix, problem, size, flags["seed"])
    check_outside(matrix, [call.output, call.plot, *further.values()])
    A, unknowns, extent = matrix_or_source(matrix, recipe)
    grid = grid or (recipe.grid if recipe else None)
    call.options.update({name: distbp.read_vector(path) for name, path in tables.items()})
    call.options.update(grid=grid, covariances="covariances" in further)
    if C is not None:
        call.options["constraints"] = distbp.read_matrix(C), 0.0 if e is None else distbp.read_vector(e)

    def solver(**options: Any) -> Any:
        result = distbp.variances(A, **options)
        _write_further(further, result)
        return result

    call.run(
        solver,
        summary=lambda r: {
            "matrix": extent,
            **_summary(r),
            **{f"{name.removesuffix('_output')} in": path for name, path in further.items()},
        },
        save=lambda path, r: distbp.write_vector(path, r.values, ["variance"]),
        draw=lambda r, ax: distbp.plots.field(r.values, grid, "variance", ax=ax),
        extra={"unknowns": unknowns},
    )


def _check_further(further: dict[str, str], flags: dict[str, Any]) -> None:
    if bool(flags["samples"]) != ("samples_output" in further):
        raise InputError(
            "--samples and --samples-output go together, as in --samples 10 --samples-output x.npy"
        )
    if flags["method"] == "min-sum" and "stderr" in further:
        raise InputError("min-sum's beliefs have no standard errors; use --method estimate")
    for name, path in further.items():
        checked_extension(path, _FURTHER_OUTPUTS[name])


def _write_further(further: dict[str, str], result: Any) -> None:
    if "stderr" in further:
        distbp.write_vector(further["stderr"], result.stderr, ["stderr"])
    if "covariances" in further:
        distbp.write_matrix(further["covariances"], result.covariances)
    if "samples_output" in further:
        distbp.write_vector(further["samples_output"], result.samples.T)


def _summary(result: Any) -> dict[str, Any]:
    import numpy as np

    least, median, greatest = np.quantile(result.values, [0, 0.5, 1])
    return {
        "method": result.method,
        "exact": "yes" if result.exact else f"no: {result.note}",
        "variances": f"{least:.6g} to {greatest:.6g}, median {median:.6g}",
        "log det": None if result.log_det is None else f"{result.log_det:.12g}",
        **run_fields(result),
    }
