"""``distbp marginals``."""

import math
from itertools import islice, product
from typing import Any

import click

import distbp
from distbp.cli.flags import model_flags, output_flag, run_flags
from distbp.cli.invocation import Invocation, run_fields
from distbp.cli.sources import gathered_evidence
from distbp.cli.terminal import print_table
from distbp.errors import InputError
from distbp.formats.extensions import MARGINALS, SCORES

_ROWS, _STATES = 60, 12


@click.command()
@click.argument("model")
@model_flags
@output_flag("the marginals, or log10 Z", MARGINALS)
@click.option("--method", metavar="NAME", help="auto, ijgp, bp, mini-clustering or exact.  [default: auto]")
@click.option("--ibound", type=int, help="Most variables in a cluster.  [default: 10; for auto, no cap]")
@click.option("--construction", metavar="NAME", help="Of ijgp's join-graph: partition or grouping.")
@click.option("--order", metavar="NAME", help="min-fill, weighted-min-fill, min-size, sweep or index.")
@click.option("--query", metavar="VARIABLE", multiple=True, help="Only this variable; may be repeated.")
@click.option(
    "--cases", metavar="FILE", help="A CSV file of evidence: a column per variable, a row per case."
)
@click.option("--joint", metavar="VARIABLE", multiple=True, help="Repeat for each variable of a joint.")
@run_flags
def command(
    model: str,
    evidence: str | None,
    observe: tuple[str, ...],
    table_order: str | None,
    query: tuple[str, ...],
    cases: str | None,
    **flags: Any,
) -> None:
    """Compute every variable's distribution in MODEL (.uai, .bif, ...), and the probability of the evidence.

    By default the answer is exact if that fits in about 30 s and half the memory, and otherwise the best
    approximation reached, with certain bounds on log Z.
    """
    joint = flags["joint"] = list(flags["joint"]) or None
    call = Invocation(flags, inputs=[model, evidence, cases], extensions=SCORES if cases else MARGINALS)
    if cases and call.plot:
        raise InputError("--plot does not apply to --cases")
    network = distbp.read_model(model, table_order=table_order)
    given = gathered_evidence(network, evidence, observe)
    shown = [network.index(name) for name in query]
    table = distbp.read_cases(cases, network) if cases else None
    # The file of a single evidence holds every variable.
    asked = shown if shown and (cases or not call.output) else None
    extra: dict[str, Any] = {}

    def solve(**options: Any) -> Any:
        result = distbp.marginals(network, given, query=asked, cases=table, **options)
        extra.update(result.to_dict() if cases and call.as_json else result.selected([] if cases else shown))
        return result

    def details(result: Any) -> None:
        if cases and not call.output:
            _print_cases(result)
        if not cases and (shown or not (joint or call.output)):
            _print_marginals(result, shown, given)
        if joint:
            _print_joint(result, joint)

    call.run(
        solve,
        summary=_cases_summary if cases else _summary,
        details=details,
        save=distbp.write_marginals,
        draw=lambda result, ax: distbp.plots.marginals(result, shown or None, ax=ax),
        extra=extra,
    )


def _summary(result: Any) -> dict[str, Any]:
    bound = "" if result.ibound is None else f", clusters of at most {result.ibound} variables"
    sampled, moved = result.method == "sampling", result.marginal_change
    iterated = not (result.exact or sampled) and result.method != "mini-clustering"
    lower, upper = result.log_z_bounds
    bounds = (
        f"{lower:.10g} to {upper:.10g} (log10: {lower / math.log(10):.10g} to {upper / math.log(10):.10g})"
    )
    possible = "known to be possible" if result.evidence_possible else "not known to be possible"
    return {
        "method": result.method if sampled else result.method + bound,
        "exact": result.exact,
        "exact marginals": f"{len(result.exact_variables):,} variables" if result.exact_variables else None,
        "converged": "yes" if result.converged else f"no ({result.reason})",
        "iterations": f"{result.iterations}, last change {result.residual:.2g}" if iterated else None,
        "samples": f"{result.iterations:,}" if sampled else None,
        "last refinement": None if result.exact or moved is None else f"moved a probability by {moved:.2g}",
        "log Z": f"{result.log_z:.10g} (log10: {result.log_z / math.log(10):.10g}), {result.log_z_kind}",
        "log Z bounds": None if result.exact else bounds,
        "evidence": None if result.exact or not result.model.has_zeros else possible,
        **run_fields(result),
    }


def _cases_summary(result: Any) -> dict[str, Any]:
    return {
        "method": result.method,
        "exact": result.exact,
        "converged": "yes" if result.converged else f"no ({result.reason})",
        "cases": f"{len(result.log_z):,}",
        "impossible": int((result.log_z == -math.inf).sum()) or None,
        **run_fields(result),
    }


def _print_cases(result: Any) -> None:
    model = result.model
    header = [f"{model.name(v)}={state}" for v in result.variables for state in model.state_names(v)]
    rows = zip(result.probabilities[:_ROWS, :_STATES].tolist(), result.log_z.tolist(), strict=False)
    print_table([["case", *header[:_STATES], "log Z"], *([k, *row, z] for k, (row, z) in enumerate(rows, 1))])
    if len(result.log_z) > _ROWS or len(header) > _STATES:
        click.echo("... and more: use -o FILE.csv")
    click.echo()


def _print_marginals(result: Any, shown: list[int], given: dict[int, Any]) -> None:
    model, rows = result.model, []
    for v in shown or map(distbp.Index, range(min(len(result), _ROWS))):
        pairs = list(zip(model.state_names(v), result[v].tolist(), strict=True))
        if isinstance(given.get(v), int):
            cells = [f"{pairs[given[v]][0]} (observed)"]
        elif shown or len(pairs) <= _STATES:
            cells = [f"{state}: {p:.4g}" for state, p in pairs]
        else:
            likeliest = sorted(pairs, key=lambda pair: -pair[1])[:3]
            cells = [*(f"{state}: {p:.4g}" for state, p in likeliest), f"and {len(pairs) - 3} more states"]
        rows.append([model.name(v), *cells])
    print_table(rows)
    if not shown and len(result) > _ROWS:
        click.echo(f"... and {len(result) - _ROWS:,} more variables: use --query VARIABLE or -o FILE")
    click.echo()


def _print_joint(result: Any, joint: list[str]) -> None:
    model, table = result.model, result.joint(*joint)
    combinations = zip(product(*map(model.state_names, joint)), table.ravel().tolist(), strict=True)
    header = [*(model.name(model.index(key)) for key in joint), "probability"]
    print_table([header, *([*states, p] for states, p in islice(combinations, 1000))])
    if table.size > 1000:
        click.echo(f"... and {table.size - 1000:,} more rows: use -o FILE.json")
    click.echo()
