"""``distbp map``."""

import math
import os
from functools import partial
from typing import Any

import click

import distbp
from distbp.cli.flags import model_flags, number_or_name, output_flag, run_flags
from distbp.cli.invocation import Invocation, run_fields
from distbp.cli.sources import gathered_evidence
from distbp.cli.terminal import print_table
from distbp.errors import InputError
from distbp.formats.extensions import ASSIGNMENT, MODEL, checked_extension

_MOST_SHOWN = 40
_TERMS = {"potts": "Potts", "linear": "TruncatedLinear", "quadratic": "TruncatedQuadratic"}


@click.command()
@click.argument("path", metavar="MODEL")
@model_flags
@click.option("--pairwise", metavar="TERM", help="For costs: potts, linear, quadratic, or a table in a .npy.")
@click.option("--weight", type=float, help="The term's weight.  [default: 1]")
@click.option("--cap", type=float, help="Where linear and quadratic are truncated.  [default: nowhere]")
@click.option(
    "--query",
    multiple=True,
    metavar="NAMES",
    help="For marginal MAP: a variable, several with commas, or a UAI query file. Repeatable.",
)
@click.option("--start", metavar="FILE", help="A .npy with an assignment to improve on.")
@output_flag("the assignment", ASSIGNMENT)
@click.option("--method", help="auto, min-sum or join-graph.  [default: auto]")
@click.option(
    "--c",
    type=number_or_name,
    metavar="TEXT",
    help="auto, tree-reweighted, convex, plain, or a number.  [default: auto]",
)
@click.option("--ibound", type=int, help="Most variables in a cluster of the join-graph.")
@run_flags
def command(
    path: str, evidence: str | None, observe: tuple[str, ...], table_order: str | None, **flags: Any
) -> None:
    """Find the most probable assignment, and a lower bound on its energy.

    MODEL is a Bayesian or Markov network, or a .npy array of a grid's costs with the labels on its last axis.
    """
    from distbp.formats.answers import check_task
    from distbp.formats.numpy_files import read_npy

    term = {name: value for name in ("pairwise", "weight", "cap") if (value := flags.pop(name)) is not None}
    query, start = flags.pop("query"), flags.pop("start")
    call = Invocation(
        flags, [path, evidence, term.get("pairwise"), start, *filter(os.path.isfile, query)], ASSIGNMENT
    )
    if call.output:
        check_task(call.output, bool(query))
    network, given = None, None
    if checked_extension(path, (*MODEL, ".npy")) == ".npy":
        if evidence is not None or observe:
            raise InputError("a cost volume takes no evidence: give a point's other labels the cost inf")
        if query:
            raise InputError("--query applies only to a network")
        if table_order:
            raise InputError("--table-order applies only to a .uai file")
        model = _grid(path, **term)
    else:
        for name in term:
            raise InputError(f"--{name} applies only to a .npy cost volume")
        model = network = distbp.read_model(path, table_order=table_order)
        given = gathered_evidence(network, evidence, observe)
    call.run(
        partial(distbp.most_probable, query=_queried(network, query), start=start and read_npy(start)),
        model,
        given,
        summary=lambda result: _summary(result, network),
        save=lambda output, r: distbp.write_assignment(output, r, network),
        draw=lambda result, ax: distbp.plots.labelling(result.assignment, ax=ax),
        details=None if network is None or call.output else lambda result: _print_states(network, result),
    )


def _queried(network: Any, items: tuple[str, ...]) -> list[Any] | None:
    from distbp.formats.evidence import read_query

    query: list[Any] = []
    for item in items:
        if item in (network.names or ()):
            query.append(item)
        elif os.path.isfile(item) or item.endswith(".query"):
            query += read_query(item, network)
        else:
            query += item.split(",")
    return query if items else None


def _grid(path: str, pairwise: str | None = None, **settings: float) -> Any:
    from distbp.formats.numpy_files import read_npy

    pairwise = pairwise or ""
    if pairwise.lower() not in _TERMS and not pairwise.lower().endswith(".npy"):
        raise InputError("a cost volume needs --pairwise potts, linear, quadratic, or a table in a .npy file")
    if "cap" in settings and pairwise.lower() not in ("linear", "quadratic"):
        raise InputError("--cap applies only to --pairwise linear and quadratic")
    if pairwise.lower() in _TERMS:
        term = getattr(distbp, _TERMS[pairwise.lower()])(**settings)
    else:
        term = distbp.Table(read_npy(pairwise), **settings)
    return distbp.grid_model(read_npy(path), term)


def _print_states(network: Any, result: Any) -> None:
    variables = result.query or range(network.n_variables)
    print_table(
        (network.name(v), network.state_names(v)[result.assignment[v]]) for v in variables[:_MOST_SHOWN]
    )
    hidden = len(variables[_MOST_SHOWN:])
    click.echo(f"... and {hidden:,} more; -o writes them all\n" if hidden else "")


def _summary(result: Any, network: Any) -> dict[str, Any]:
    return {
        "method": result.method,
        "energy": f"{result.energy:.10g}" + " (estimated)" * result.estimated,
        "lower bound": f"{result.lower_bound:.10g}",
        "log10 probability": network and f"{-result.energy / math.log(10):.10g} (unnormalised)",
        "optimal": "yes" if result.optimal else f"not proved ({result.reason})",
        "iterations": result.iterations,
        **run_fields(result),
    }
