"""``distbp partition``."""

import time
from typing import Any

import click

import distbp
from distbp.cli.flags import json_flag, output_flag, plot_flag, problem_flags, seed_flag
from distbp.cli.invocation import Invocation
from distbp.cli.outputs import check_outside
from distbp.cli.sources import generated, parsed_shape, whole_matrix
from distbp.errors import InputError
from distbp.formats.extensions import VECTOR


@click.command()
@click.argument("matrix", required=False)
@problem_flags
@click.option("--blocks", type=int, help="Number of blocks.")
@click.option(
    "--partitioner",
    metavar="NAME|FILE",
    help="metis, geometric, contiguous, random, or a file of block numbers to measure.  [default: metis]",
)
@click.option("--grid", metavar="SHAPE", help="The grid that the rows are points of, such as 500x400.")
@click.option("--node-weights", metavar="FILE", help="A vector of each node's work.  [default: equal]")
@click.option("--edge-weights", is_flag=True, help="Weigh each edge by its entry's magnitude.")
@output_flag("each node's block", VECTOR)
@click.option("--shards", metavar="FOLDER", help="Write the system as one shard of rows for each block.")
@click.option("-b", "--rhs", metavar="FILE", help="The right-hand side to put in the shards.")
@seed_flag
@json_flag
@plot_flag
def command(
    matrix: str | None,
    problem: str | None,
    size: str | None,
    grid: str | None,
    node_weights: str | None,
    shards: str | None,
    rhs: str | None,
    **flags: Any,
) -> None:
    """Cut the graph of MATRIX into blocks, and report the cut, the balance and the boundary."""
    call = Invocation(flags, [matrix, node_weights, rhs], VECTOR)
    import partitioners

    if shards is not None:
        from distbp.formats.shards import RowShards

        RowShards.check_target(shards)
        check_outside(shards, [matrix, node_weights, rhs, call.output, call.plot])
    elif rhs is not None:
        raise InputError("-b applies only with --shards")
    options = dict(call.options)
    method = options.pop("partitioner", "metis")
    if method not in partitioners.METHODS:
        method = distbp.read_partition(method)
    elif "blocks" not in options:
        raise InputError("give the number of blocks, as in --blocks 8")
    recipe = generated(matrix, problem, size, flags["seed"])
    shape = parsed_shape(grid) or (recipe.grid if recipe else None)
    weights = None if node_weights is None else distbp.read_vector(node_weights)
    graph = whole_matrix(matrix, recipe)
    start = time.perf_counter()
    try:
        result = partitioners.partition(graph, method=method, node_weights=weights, shape=shape, **options)
        seconds = time.perf_counter() - start
        summary = _summary(result, options["edge_weights"])
    except partitioners.PartitionError as error:
        raise InputError(str(error)) from error
    if shards is not None:
        b = distbp.read_vector(rhs) if rhs else recipe and recipe.rhs()
        distbp.write_shards(shards, graph, b, blocks=result)
    call.report(
        result,
        summary=lambda _: summary | {"time": f"{seconds:.3g} s", "shards in": shards},
        save=lambda path, _: distbp.write_vector(path, result.assignment),
        draw=lambda _, ax: distbp.plots.partition(result.assignment, graph, shape, ax=ax),
        extra={"seconds": seconds},
    )


def _summary(result: Any, weighted: bool) -> dict[str, Any]:
    return {
        "partitioner": result.method,
        "nodes": len(result.assignment),
        "blocks": result.blocks,
        "cut edges": result.cut,
        "cut weight": result.cut_weight if weighted else None,
        "balance": result.balance,
        "boundary nodes": result.boundary,
    }
