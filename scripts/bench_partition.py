"""Time the METIS partitioner beside plain METIS, and compare their cuts.

Targets, on a million-node grid: at least 3 times as fast, with a cut at most 1.10 times as large.
"""

import argparse
from functools import partial

from measuring import best_of, print_table, timed

# isort: split
import pymetis

from distbp import gallery
from partitioners import partition
from partitioners.graph import undirected


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=1000, help="each graph has about side^2 nodes")
    side = parser.parse_args().side
    sizes = {
        "poisson2d": side,
        "poisson3d": round(side ** (2 / 3)),
        "shuffled2d": side,
        "mesh": side,
    }
    rows = []
    for family, size in sizes.items():
        matrix = gallery.linear_problem(family, str(size), 0).matrix()
        graph, index = undirected(matrix, weighted=False), pymetis.zero_copy_dtype()
        adjacency = pymetis.CSRAdjacency(graph.indptr.astype(index), graph.indices.astype(index))
        for blocks in (2, 8, 64):
            seconds, ours = best_of(2, partial(partition, matrix, blocks))
            plain_seconds, (plain_cut, _) = timed(partial(pymetis.part_graph, blocks, adjacency))
            speed = seconds, plain_seconds, plain_seconds / seconds
            rows.append(
                (family, matrix.shape[0], blocks, *speed, ours.cut / plain_cut, f"{ours.balance:.3f}")
            )
    header = "graph", "nodes", "blocks", "seconds", "plain METIS", "speed-up", "cut / plain", "balance"
    print_table(header, rows)


if __name__ == "__main__":
    main()
