"""Laplacians and Gaussian fields on a graph given by networkx or by its adjacency matrix."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.sparse as sp

from distbp.arrays import as_array
from distbp.errors import InputError
from distbp.options import check_number


def laplacian(graph: Any, *, weight: str | None = "weight") -> sp.csr_array:
    """Return the Laplacian D - W of an undirected graph, with rows in the order of its nodes.

    Parameters
    ----------
    graph : networkx graph, or a symmetric adjacency matrix
        Parallel edges add up, and loops are left out.
    weight : str or None
        The edge attribute that holds W; edges without it weigh 1. With None all edges weigh 1.

    Examples
    --------
    >>> import networkx as nx
    >>> laplacian(nx.path_graph(3)).toarray().tolist()
    [[1.0, -1.0, 0.0], [-1.0, 2.0, -1.0], [0.0, -1.0, 1.0]]
    """
    weights = _adjacency(graph, weight)
    return sp.csr_array(sp.diags_array(weights.sum(axis=1)) - weights)


def gaussian_field(
    graph: Any,
    precision: Any = 1.0,
    *,
    smoothness: float = 1.0,
    order: int = 1,
    weight: str | None = "weight",
) -> sp.csr_array:
    """Return the precision matrix ``smoothness * L**order + diag(precision)`` of a field on a graph.

    Parameters
    ----------
    graph, weight
        As for `laplacian`, which gives L.
    precision : number, array, mapping or str
        How firmly each node is held: one value, one per node, a mapping from nodes, or the name of a node
        attribute. Nodes that a mapping or an attribute leaves out get 0.
    smoothness : float
        The weight of the differences between neighbours.
    order : int
        1 penalises slopes, and 2 curvature.

    Examples
    --------
    >>> import networkx as nx
    >>> gaussian_field(nx.path_graph("abc"), {"a": 10}, smoothness=2).diagonal().tolist()
    [12.0, 4.0, 2.0]
    """
    check_number("smoothness", smoothness, 0)
    check_number("order", order, 1, 4, whole=True)
    L = laplacian(graph, weight=weight)
    held = _by_node(graph, precision, L.shape[0])
    Q = sp.csr_array(smoothness * sp.linalg.matrix_power(L, int(order)) + sp.diags_array(held))
    Q.sort_indices()
    return Q


def _adjacency(graph: Any, weight: str | None) -> sp.csr_array:
    weights, nodes = _from_networkx(graph, weight) if hasattr(graph, "edges") else _from_matrix(graph, weight)
    for k in np.flatnonzero(~((weights.data >= 0) & (weights.data < np.inf)) & (weights.row != weights.col))[
        :1
    ]:
        edge = nodes[weights.row[k]], nodes[weights.col[k]]
        raise InputError(f"edge {edge} weighs {weights.data[k]}; weights must be finite and not negative")
    off = weights.row != weights.col
    W = sp.csr_array((weights.data[off], (weights.row[off], weights.col[off])), shape=weights.shape)
    uneven = (abs(W - W.T) > 1e-12 * W).tocoo()
    if uneven.nnz:
        i, j = nodes[uneven.row[0]], nodes[uneven.col[0]]
        raise InputError(
            f"the graph must be undirected, but edge {(i, j)} does not weigh the same as {(j, i)}"
        )
    return (W + W.T) / 2


def _from_networkx(graph: Any, weight: str | None) -> tuple[sp.coo_array, Any]:
    index = {node: k for k, node in enumerate(graph)}
    edges = graph.edges(data=weight, default=1) if weight else ((u, v, 1) for u, v in graph.edges())
    try:
        flat = np.fromiter((x for u, v, w in edges for x in (index[u], index[v], w)), np.float64)
    except (TypeError, ValueError):
        raise InputError(f"the edge attribute {weight!r} must hold numbers") from None
    if not graph.is_directed():
        flat = np.concatenate([flat, flat.reshape(-1, 3)[:, [1, 0, 2]].ravel()])
    ends = flat[0::3].astype(np.int32), flat[1::3].astype(np.int32)
    return sp.coo_array((flat[2::3], ends), shape=(len(index),) * 2), list(index)


def _from_matrix(matrix: Any, weight: str | None) -> tuple[sp.coo_array, Any]:
    matrix = matrix if sp.issparse(matrix) else as_array(matrix, "the graph")
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or matrix.dtype.kind not in "biuf":
        raise InputError(f"expected a networkx graph or a real square matrix, not shape {matrix.shape}")
    return sp.coo_array((matrix if weight else matrix != 0).astype(np.float64)), range(matrix.shape[0])


def _by_node(graph: Any, precision: Any, n: int) -> np.ndarray:
    nodes = graph.nodes if hasattr(graph, "edges") else range(n)
    if isinstance(precision, str):
        name, data = precision, graph.nodes(data=True) if hasattr(graph, "edges") else ()
        precision = {node: attributes[name] for node, attributes in data if name in attributes}
        if not precision:
            raise InputError(f"no node has the attribute {name!r}")
    if isinstance(precision, Mapping):
        for node in (node for node in precision if node not in nodes):
            raise InputError(f"precision names the node {node!r}, which the graph lacks")
        precision = [precision.get(node, 0.0) for node in nodes]
    held = as_array(precision, "precision")
    if held.shape not in ((), (n,)) or not np.all((held >= 0) & (held < np.inf)):
        raise InputError(f"precision must be one finite number from 0 up, or {n} of them")
    return np.broadcast_to(held, n).astype(np.float64)
