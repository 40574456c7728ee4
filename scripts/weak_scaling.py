"""Model a multilevel iteration on many blocks of a million unknowns of `poisson2d` each.

No machine here holds such a problem. So its hierarchy is built in this process on a grid that is 9 times
smaller each way, with the sizes that decide where a level lies shrunk to match. The blocks are squares. That
gives the levels and the messages of each block. The arithmetic is timed on one block of full size.
"""

import argparse
import time
from typing import NamedTuple
from unittest.mock import patch

from measuring import print_table

# isort: split
import numpy as np

import distbp
from distbp import gallery
from distbp.gaussian.methods.multigrid import distribution, hierarchy
from distbp.scaling.description import DEFAULTS

SIDE = 1000
SHRINKING = 9


class Hierarchy(NamedTuple):
    """For an iteration: what the levels cost their busiest holders, and what the blocks send."""

    entries: float
    passes: int
    seconds: float
    iterations: int
    messages: np.ndarray
    bytes: float


def measure(side: int, blocks: int) -> Hierarchy:
    A, b = gallery.poisson2d(side)
    squares = {"blocks": blocks, "partitioner": "geometric", "grid": (side, side)}
    with distbp.Solver(A, method="multilevel", workers=0, **squares) as solver:
        seconds = []
        for _ in range(5 if blocks == 1 else 1):
            start = time.process_time()
            result = solver.solve(b)
            seconds.append(time.process_time() - start)
        levels = [line.replace(",", "").split() for line in repr(solver).splitlines()[2:]]
    # Smoothed interpolation costs about as much again as the level's own passes.
    work = [int(level[2]) / int(level[3]) * int(level[4]) * (1 + ("smoothed" in level)) for level in levels]
    iterations = result.iterations
    return Hierarchy(
        sum(work),
        sum(int(level[4]) for level in levels),
        min(seconds) / iterations,
        iterations,
        np.array([block.messages for block in result.block_stats]) / iterations,
        max(block.bytes for block in result.block_stats) / iterations,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, nargs="+", default=[4, 16, 64, 256, 1024])
    parser.add_argument("--latency", type=float, default=DEFAULTS["latency"], help="seconds a message")
    parser.add_argument("--bandwidth", type=float, default=DEFAULTS["bandwidth"], help="bytes a second")
    arguments = parser.parse_args()
    one, small = measure(SIDE, 1), measure(SIDE // SHRINKING, 1)
    sizes = [[each.entries, each.passes] for each in (one, small)]
    per_entry, per_pass = np.linalg.solve(sizes, [one.seconds, small.seconds])
    rows = []
    for blocks in arguments.blocks:
        with (
            patch.object(distribution, "_LEAST_ENTRIES", distribution._LEAST_ENTRIES // SHRINKING**2),
            patch.object(hierarchy, "_DENSE", 1 + hierarchy._DENSE // SHRINKING**2),
        ):
            many = measure(round(SIDE // SHRINKING * blocks**0.5), blocks)
        compute = per_entry * many.entries * SHRINKING**2 + per_pass * many.passes
        exchange = many.messages.max() * arguments.latency + many.bytes * SHRINKING / arguments.bandwidth
        counts = many.iterations, round(many.messages.mean()), round(many.messages.max())
        rows.append(
            [blocks, *counts, 1e3 * compute, 1e3 * exchange, f"{one.seconds / (compute + exchange):.0%}"]
        )
    print(f"One block takes {1e3 * one.seconds:.1f} ms an iteration, and {one.iterations} iterations.\n")
    header = ["blocks", "iterations", "messages, mean", "most", "compute, ms", "exchange, ms", "efficiency"]
    print_table(header, rows)


if __name__ == "__main__":
    main()
