"""METIS, guarded against the inputs that crash it and the empty blocks that it returns."""

import heapq
import math
import os
import pickle
import sys
from array import array
from contextlib import suppress
from functools import partial
from subprocess import PIPE, Popen
from typing import Any

import numpy as np

from partitioners._core.interruption import supervised
from partitioners._core.segments import owners
from partitioners.graph import undirected

# Below this METIS takes less time than loading the coarsening kernels.
_COARSEN_ABOVE = 50_000
# METIS sums integer weights; this total leaves room in 32 bits.
_TOTAL_WEIGHT = 2**28
_RECURSIVE_UP_TO = 8
# A step is one entry in one halving. This many can take a second, on a graph with no small cuts.
_LONG_STEPS = 5e6
_STEPS_PER_BLOCK, _STEPS_PER_NODE, _HALVINGS = 2000, 25, 5


def metis(matrix: Any, blocks: int, node_weights: np.ndarray | None, weighted: bool, seed: int) -> np.ndarray:
    """Return METIS's blocks, found on a coarsened copy if the graph is large."""
    cut = partial(plain_metis, blocks=blocks, seed=seed)
    if matrix.shape[0] <= _COARSEN_ABOVE:
        assignment = cut(undirected(matrix, weighted), node_weights)
    else:
        from partitioners.coarsening import cut_coarsened

        assignment = cut_coarsened(matrix, blocks, node_weights, weighted, cut, _imbalance(blocks))
    return _without_empty_blocks(assignment, blocks)


def plain_metis(graph: Any, node_weights: np.ndarray | None, *, blocks: int, seed: int) -> np.ndarray:
    """Run METIS on a symmetric CSR matrix with positive entries and no diagonal."""
    import pymetis

    index = pymetis.zero_copy_dtype()
    if node_weights is not None:
        # A node heavier than a block's share leaves METIS with empty halves, about which it prints.
        node_weights = np.minimum(node_weights, _fair_share(node_weights, blocks))
    structure = [graph.indptr.astype(index), graph.indices.astype(index)]
    arrays = [*structure, _integers(node_weights, index), _integers(graph.data, index)]
    settings = blocks <= _RECURSIVE_UP_TO, {"seed": seed % 2**31, "ufactor": int(1000 * _imbalance(blocks))}
    long = graph.nnz * math.log2(blocks) + _STEPS_PER_BLOCK * blocks > _LONG_STEPS
    return np.asarray(_call("part_graph", long, arrays, blocks, *settings), np.int32)


def dissection_ranks(graph: Any, hurried: bool = False) -> np.ndarray:
    """Return each node's place in METIS's nested dissection of a symmetric CSR matrix.

    If `hurried`, it takes three fifths of the time, for up to a fifth more work in the elimination.
    """
    import pymetis

    size, rows = graph.shape[0], owners(graph.indptr)
    loops = graph.indices == rows
    if loops.all():
        return np.arange(size)
    indptr = graph.indptr - np.cumsum(np.bincount(rows[loops] + 1, minlength=size + 1))
    structure = [part.astype(pymetis.zero_copy_dtype()) for part in (indptr, graph.indices[~loops])]
    long = (graph.nnz + _STEPS_PER_NODE * size) * _HALVINGS > _LONG_STEPS
    options = {"niter": 1, "ufactor": 30} if hurried else {}
    return np.asarray(_call("dissection_ranks", long, structure, options), np.int64)


def _call(name: str, long: bool, arrays: list[Any], *settings: Any) -> Any:
    """Make a call of `metis_call`; if `long`, in a process of its own, killed if the caller must end."""
    from partitioners import metis_call

    if not long:
        return getattr(metis_call, name)(arrays, *settings)
    plain = [None if values is None else array(values.dtype.char, values.tobytes()) for values in arrays]
    command = [sys.executable, "-P", metis_call.__file__]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    with Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=environment) as child:

        def exchange() -> tuple[bytes, bytes]:
            # `communicate` would write a few kilobytes at a time. The child is silent until it has read all.
            assert child.stdin
            with suppress(BrokenPipeError):
                pickle.dump((name, plain, *settings), child.stdin)
            return child.communicate()

        answer, complaint = supervised(exchange, child.kill)
    if child.returncode:
        raise RuntimeError(
            f"METIS ended with status {child.returncode}. {complaint.decode(errors='replace')}"
        )
    return pickle.loads(answer)


def _imbalance(blocks: int) -> float:
    return 0.01 if blocks <= _RECURSIVE_UP_TO else 0.025


def _fair_share(weights: np.ndarray, blocks: int) -> float:
    """Return a block's share of the weight that is left once each heavier node has a block to itself."""
    total = weights.sum()
    if weights.max() * blocks <= total:
        return total / blocks
    heaviest = np.sort(weights)[::-1][:blocks]
    shares = (total - np.cumsum(heaviest) + heaviest) / (blocks - np.arange(len(heaviest)))
    return float(shares.min())


def _integers(weights: np.ndarray | None, index: Any) -> np.ndarray | None:
    if weights is None or not weights.size or weights.min() == weights.max():
        return None
    relative = weights / np.float64(weights.max())
    return np.maximum(1, np.rint(relative * (_TOTAL_WEIGHT / relative.sum()))).astype(index)


def _without_empty_blocks(assignment: np.ndarray, blocks: int) -> np.ndarray:
    """Give each empty block half of the block that is then the largest."""
    if np.bincount(assignment[::101], minlength=blocks).all():
        return assignment
    used = np.zeros(blocks, bool)
    used[assignment] = True
    if used.all():
        return assignment
    from partitioners._core.grouping import groups

    members = groups(assignment, blocks)
    largest = [(-len(members[block]), block, members[block]) for block in np.flatnonzero(used).tolist()]
    heapq.heapify(largest)
    for empty in np.flatnonzero(~used).tolist():
        _, block, nodes = heapq.heappop(largest)
        kept, moved = np.array_split(nodes, 2)
        assignment[moved] = empty
        heapq.heappush(largest, (-len(kept), block, kept))
        heapq.heappush(largest, (-len(moved), empty, moved))
    return assignment
