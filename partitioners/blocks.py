"""Check a request for blocks and hand it to a partitioner."""

from math import prod
from numbers import Integral
from typing import Any

import numpy as np

from partitioners.graph import PartitionError, adjacency
from partitioners.metis import metis
from partitioners.quality import Partition
from partitioners.ranges import contiguous, geometric, shuffled

METHODS = ("metis", "geometric", "contiguous", "random")


def partition(
    graph: Any,
    blocks: int | None = None,
    method: Any = "metis",
    *,
    node_weights: Any = None,
    edge_weights: bool = False,
    shape: tuple[int, ...] | None = None,
    seed: int = 0,
) -> Partition:
    """Cut a graph into blocks of about equal weight.

    Parameters
    ----------
    graph : sparse matrix, array or networkx graph
        Nodes i and j are joined when entry (i, j) or (j, i) is not zero. The diagonal is ignored.
    blocks : int
        The number of blocks; a graph with fewer nodes gets one block a node. An assignment needs none.
    method : {"metis", "geometric", "contiguous", "random"} or array of int
        A partitioner, or a block number for each node. Unused numbers are closed up.
    node_weights : array, optional
        The work of each node, which the blocks share equally. By default 1.
    edge_weights : bool
        Minimise the sum of the cut entries' magnitudes (in networkx, ``weight``), not their number.
    shape : tuple of int, optional
        The grid whose points the nodes are, in C order. ``"geometric"`` needs it.
    seed : int
        The same seed gives the same blocks.

    Returns
    -------
    Partition

    Raises
    ------
    PartitionError
        If an argument is wrong.

    Examples
    --------
    >>> import networkx as nx
    >>> partition(nx.barbell_graph(5, 0), 2)
    Partition(method='metis', nodes=10, blocks=2, cut=1, balance=1.000, boundary=2)
    """
    matrix = adjacency(graph)
    nodes = matrix.shape[0]
    weights = _checked_weights(node_weights, nodes)
    if not isinstance(edge_weights, bool | np.bool_):
        raise PartitionError("edge_weights must be True or False: the weights are the graph's own entries")
    if blocks is not None:
        _check_integer("blocks", blocks, 1)
    _check_integer("seed", seed, 0)
    if shape is not None:
        shape = _checked_shape(shape, nodes)
    if not isinstance(method, str):
        assignment = _checked_assignment(method, nodes, blocks)
        count = int(assignment.max(initial=0)) + 1
        return Partition(assignment, count, "given", matrix, weights, edge_weights)
    if method not in METHODS:
        raise PartitionError(f"unknown partitioner {method!r}; choose from {', '.join(METHODS)}")
    if blocks is None:
        raise PartitionError(f"the {method} partitioner needs the number of blocks")
    if method == "geometric" and shape is None:
        raise PartitionError("the geometric partitioner needs the shape of the grid")

    blocks = max(1, min(int(blocks), nodes))
    if blocks in (1, nodes) or method == "contiguous":
        assignment = contiguous(nodes, blocks, weights)
    elif method == "random":
        assignment = shuffled(nodes, blocks, weights, seed)
    elif method == "geometric":
        assignment = geometric(shape or (), blocks, weights)
    else:
        assignment = metis(matrix, blocks, weights, edge_weights, int(seed))
    return Partition(assignment, blocks, method, matrix, weights, edge_weights)


def _check_integer(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise PartitionError(f"{name} must be an integer of at least {least}, not {value!r}")


def _checked_shape(shape: Any, nodes: int) -> tuple[int, ...]:
    sides = tuple(shape) if np.iterable(shape) else (shape,)
    for side in sides:
        _check_integer("each side of shape", side, 1)
    sides = tuple(map(int, sides))
    if prod(sides) != nodes:
        raise PartitionError(f"a grid of shape {sides} has {prod(sides)} nodes, but the graph has {nodes}")
    return sides


def _per_node(name: str, values: Any, nodes: int) -> np.ndarray:
    """Return one finite, non-negative number for each node."""
    try:
        array = np.asarray(values)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "biuf" or array.ndim == 0:
        raise PartitionError(f"{name} must be an array with a number for each node")
    if array.size != nodes:
        raise PartitionError(f"{name} has {array.size} entries, but the graph has {nodes} nodes")
    array = array.reshape(-1)
    wrong = np.flatnonzero(~(np.isfinite(array) & (array >= 0)))
    if wrong.size:
        raise PartitionError(f"{name} must be finite and not negative; node {wrong[0]} has {array[wrong[0]]}")
    return array


def _checked_weights(node_weights: Any, nodes: int) -> np.ndarray | None:
    if node_weights is None:
        return None
    weights = _per_node("node_weights", node_weights, nodes).astype(np.float64)
    return weights if weights.any() else None


def _checked_assignment(given: Any, nodes: int, blocks: int | None) -> np.ndarray:
    numbers = _per_node("the assignment", given.assignment if isinstance(given, Partition) else given, nodes)
    if numbers.dtype.kind == "f" and (fractions := np.flatnonzero(numbers % 1)).size:
        raise PartitionError(f"block numbers are integers; node {fractions[0]} has {numbers[fractions[0]]}")
    highest = int(numbers.max(initial=0))
    if blocks is not None and highest >= blocks:
        raise PartitionError(f"node {numbers.argmax()} is in block {highest}, but blocks is {blocks}")
    if highest < nodes:
        assignment = numbers.astype(np.int32)
        if np.bincount(assignment).all():
            return assignment
    return np.unique(numbers, return_inverse=True)[1].astype(np.int32)
