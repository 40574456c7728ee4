"""Pairwise models: a cost for each label of a node, and for each pair of labels of an edge."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from distbp.arrays import as_array
from distbp.discrete.pairwise.terms import (
    TABLE,
    Coupling,
    Potts,
    Table,
    by_distance,
    by_tables,
    finite_range,
)
from distbp.errors import InputError
from partitioners._core.segments import lengths

# With more costs than this, memory traffic sets the speed, so costs and messages take narrow types.
LARGE = 1 << 20
MAX_EDGES = (1 << 30) - 1
_CHUNK = 1 << 16


@dataclass(frozen=True, eq=False, repr=False)
class PairwiseModel:
    """The energy sum_i phi_i(x_i) + sum_ij psi_ij(x_i, x_j). `grid_model` and `graph_model` build one.

    Attributes
    ----------
    shape : tuple of int
        The shape of an assignment.
    edges : ndarray
        The first and second node of each edge, as flat indices.
    nodes : tuple or None
        For a networkx graph, its nodes in order.
    """

    shape: tuple[int, ...]
    label_ptr: np.ndarray
    costs: np.ndarray
    edges: np.ndarray
    coupling: Coupling
    is_grid: bool = False
    nodes: tuple[Hashable, ...] | None = None

    @property
    def n_variables(self) -> int:
        return len(self.label_ptr) - 1

    @cached_property
    def ragged(self) -> bool:
        """Whether the nodes differ in their number of labels."""
        return bool(np.ptp(lengths(self.label_ptr)))

    def index(self, node: Any) -> int:
        """Return the flat index of a graph's node, or of a grid's point (coordinates or flat index)."""
        try:
            if self.nodes is not None:
                return self._by_node[node]
            place, shape = (node, self.shape) if isinstance(node, tuple) else ((node,), (self.n_variables,))
            return int(np.ravel_multi_index(place, shape))
        except (KeyError, TypeError, ValueError):
            raise InputError(f"{self!r} has no node {node!r}") from None

    def energy(self, assignment: Any) -> float:
        """Return the energy of an assignment.

        Examples
        --------
        >>> grid_model([[[0, 5], [4, 1]]], Potts(2)).energy([[0, 1]])
        3.0
        """
        labels = as_array(assignment, "the assignment")
        counts = lengths(self.label_ptr)
        if labels.shape != self.shape or labels.dtype.kind == "f":
            raise InputError(f"the assignment must be integers of shape {self.shape}")
        labels = labels.reshape(-1).astype(np.int64)
        for node in np.flatnonzero((labels < 0) | (labels >= counts))[:1]:
            raise InputError(f"node {node} has the labels 0 to {counts[node] - 1}, not {labels[node]}")
        kind, _, weights, tables, starts = self.coupling
        first, second = self.edges.T
        entries = tables[
            starts[:, 0] + labels[first] * (counts[second] if kind == TABLE else -1) + labels[second]
        ]
        counted = (entries != 0) & (weights != 0)
        unary = self.costs[self.label_ptr[:-1] + labels]
        terms = np.concatenate([unary, weights[counted] * entries[counted]], dtype=np.float64)
        total = float(terms.sum())
        # Huge terms that cancel take the small ones with them, unless the sum is exact.
        return math.fsum(terms) if -terms.min() > abs(total) else total

    def per_edge(self, given: Any, what: str, item: tuple[int, ...] = ()) -> np.ndarray:
        """Return an `item`-shaped entry for each edge."""
        return _per_edge(given, what, len(self.edges), self.shape if self.is_grid else None, item)

    @cached_property
    def _by_node(self) -> dict[Hashable, int]:
        return {node: index for index, node in enumerate(self.nodes or ())}

    def __repr__(self) -> str:
        nodes = f"{' x '.join(map(str, self.shape))} {'grid' if self.is_grid else 'nodes'}"
        return f"PairwiseModel({nodes}, {len(self.edges)} edges, {lengths(self.label_ptr).max()} labels)"


def grid_model(costs: Any, pairwise: Any) -> PairwiseModel:
    """Build the model of labelling a grid, in which each point is joined to the next along every axis.

    Parameters
    ----------
    costs : array
        ``height x width x labels``, with one axis more for a 3-D grid or one fewer for a chain. ``inf``
        forbids a label. A large array may be used without a copy, so leave it unchanged.
    pairwise : Potts, TruncatedLinear, TruncatedQuadratic, Table, or a labels x labels array
        Weights or tables that vary by edge are a tuple with an entry per axis, which broadcasts to the
        shape of ``np.diff(image, axis=axis)``; or one array in the order of the model's ``edges``.

    Returns
    -------
    PairwiseModel

    Raises
    ------
    InputError
        If a shape is wrong, or a cost is NaN or ``-inf``.

    Examples
    --------
    >>> image = np.array([[0.1, 0.2, 0.9], [0.0, 0.8, 1.0]])
    >>> contrast = tuple(np.exp(-np.diff(image, axis=axis) ** 2) for axis in (0, 1))
    >>> grid_model(np.stack([image, 1 - image], axis=-1), Potts(weight=contrast))
    PairwiseModel(2 x 3 grid, 7 edges, 2 labels)
    """
    volume = as_array(costs, "costs")
    if not 2 <= volume.ndim <= 4 or not volume.size:
        raise InputError(
            f"costs needs 1 to 3 grid axes and a last axis of labels, none empty, not shape {volume.shape}"
        )
    shape = volume.shape[:-1]
    if math.prod(shape) * len(shape) > MAX_EDGES:
        raise InputError(f"a grid of shape {shape} is too large: the limit is {MAX_EDGES} edges")
    ids = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    pairs = [np.stack([np.delete(ids, end, axis) for end in (-1, 0)], -1) for axis in range(len(shape))]
    edges = np.concatenate([pair.reshape(-1, 2) for pair in pairs])
    coupling = _coupling(pairwise, volume.shape[-1], len(edges), shape, None)
    return PairwiseModel(shape, *_unary(volume), edges, coupling, is_grid=True)


def graph_model(graph: Any, costs: Any, pairwise: Any, *, weight: str | None = "weight") -> PairwiseModel:
    """Build the model of labelling the nodes of a graph.

    Parameters
    ----------
    graph : networkx graph, ``edges x 2`` array of nodes, or sparse matrix
        Every edge adds a term, and its first node picks the row of a table. A matrix, which is symmetric or
        triangular, has an edge for each entry above the diagonal, row by row, that multiplies the term.
    costs : array, mapping or str
        ``nodes x labels`` in the order of ``graph.nodes``; or each node's costs; or their attribute's name.
    pairwise : Potts, TruncatedLinear, TruncatedQuadratic, Table, or a labels x labels array
        Weights or tables that vary by edge are an array in the order of ``graph.edges``.
    weight : str or None
        An edge attribute that multiplies the term, on the edges that have it.

    Returns
    -------
    PairwiseModel

    Examples
    --------
    >>> import networkx as nx
    >>> graph_model(nx.path_graph("abc"), {"a": [0, 9], "b": [1, 1], "c": [9, 0]}, Potts(2))
    PairwiseModel(3 nodes, 2 edges, 2 labels)
    """
    if isinstance(graph, np.ndarray | list | tuple) or hasattr(graph, "tocoo"):
        return _numbered_model(graph, as_array(costs, "costs"), pairwise)
    import networkx as nx

    if not isinstance(graph, nx.Graph):
        raise InputError(
            "graph_model takes a networkx graph, an array of edges or a sparse matrix, "
            f"not a {type(graph).__name__}"
        )
    index = {node: k for k, node in enumerate(graph)}
    if isinstance(costs, str | Mapping):
        by_node = nx.get_node_attributes(graph, costs) if isinstance(costs, str) else costs
        for node in (node for node in graph if node not in by_node):
            raise InputError(f"node {node!r} has no costs")
        costs = [by_node[node] for node in graph]
    volume = as_array(costs, "costs")
    if volume.ndim != 2 or len(volume) != len(index) or not volume.size:
        raise InputError(f"costs must be {len(index)} nodes x labels, not of shape {volume.shape}")
    for node in nx.nodes_with_selfloops(graph):
        raise InputError(f"node {node!r} has an edge to itself; remove it, or add its term to the costs")
    edges = np.array([(index[u], index[v]) for u, v in graph.edges()], np.int32).reshape(-1, 2)
    factors = as_array([data.get(weight, 1) for *_, data in graph.edges(data=True)], "the edge weights")
    finite_range(factors, "the weight of graph.edges")
    coupling = _coupling(pairwise, volume.shape[1], len(edges), None, factors)
    return PairwiseModel((len(index),), *_unary(volume), edges, coupling, nodes=tuple(graph))


def _numbered_model(graph: Any, volume: np.ndarray, pairwise: Any) -> PairwiseModel:
    if volume.ndim != 2 or not volume.size:
        raise InputError(f"costs must be nodes x labels, not of shape {volume.shape}")
    count, factors = len(volume), None
    if hasattr(graph, "tocoo"):
        graph, factors = _matrix_edges(graph, count)
    edges = as_array(graph, "the edges", "iu") if len(graph) else np.empty((0, 2), np.int32)
    if edges.shape[1:] != (2,) or len(edges) > MAX_EDGES:
        raise InputError(f"the edges must be up to {MAX_EDGES} rows of two nodes, not of shape {edges.shape}")
    for node in edges[(edges < 0) | (edges >= count)][:1]:
        raise InputError(f"an edge names node {node}, but costs has the nodes 0 to {count - 1}")
    for node in edges[edges[:, 0] == edges[:, 1], 0][:1]:
        raise InputError(f"node {node} has an edge to itself; remove it, or add its term to the costs")
    coupling = _coupling(pairwise, volume.shape[1], len(edges), None, factors)
    return PairwiseModel((count,), *_unary(volume), np.array(edges, np.int32, order="C"), coupling)


def _matrix_edges(matrix: Any, count: int) -> tuple[np.ndarray, np.ndarray]:
    import scipy.sparse as sp

    if matrix.shape != (count, count):
        raise InputError(
            f"the matrix must be {count} x {count}, as costs has {count} nodes, not {matrix.shape}"
        )
    finite_range(as_array(matrix.tocoo().data, "the matrix"), "the matrix's data")
    upper, lower = (sp.triu(side, 1, format="csr").astype(np.float64) for side in (matrix, matrix.T))
    if upper.count_nonzero() and lower.count_nonzero() and (upper != lower).nnz:
        raise InputError("the matrix must be symmetric or triangular; pass matrix.maximum(matrix.T)")
    entries = upper if upper.count_nonzero() else lower
    entries.sum_duplicates()
    entries.eliminate_zeros()
    return np.stack(entries.tocoo().coords, axis=1), entries.data


def _unary(volume: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the label pointers, and the costs in a narrow type that holds them exactly."""
    finite_range(volume, "costs")
    label_ptr = np.arange(0, volume.size + 1, volume.shape[-1])
    flat = volume.reshape(-1)
    if flat.size <= LARGE:
        return label_ptr, flat.astype(np.float64)
    # Floats are copied only if that makes them much smaller: the caller's array stays in memory too.
    narrower: tuple[type, ...] = (np.uint8, np.int16, np.float32)
    if flat.dtype.kind == "f":
        narrower = (np.uint8,) if flat.dtype == np.float64 else (np.uint8, np.float32)
    dtype = next((dtype for dtype in narrower if holds(dtype, flat)), np.float64)
    return label_ptr, np.ascontiguousarray(flat, dtype)


def holds(dtype: Any, values: np.ndarray) -> bool:
    """Say whether a type holds all of a flat array's values exactly."""
    chunks = (values[start : start + _CHUNK] for start in range(0, len(values), _CHUNK))
    with np.errstate(invalid="ignore", over="ignore"):
        return np.can_cast(values.dtype, dtype) or all((part.astype(dtype) == part).all() for part in chunks)


def _coupling(term: Any, labels: int, edges: int, grid: tuple[int, ...] | None, factors: Any) -> Coupling:
    if not isinstance(term, Potts | Table):
        if not isinstance(term, np.ndarray | list | tuple):
            raise InputError(f"pairwise must be a term such as Potts(weight=1), or a table, not {term!r}")
        term = Table(term)
    weights = _per_edge(term.weight, "weight", edges, grid, ())
    if factors is not None:
        weights = np.multiply(weights, factors, out=np.zeros(edges), where=(weights != 0) & (factors != 0))
        finite_range(weights, "the weight of graph.edges")
    if isinstance(term, Potts):
        return by_distance(term, labels, weights)
    tables = _per_edge(term.costs, "the table", edges, grid, (labels, labels))
    return by_tables(tables[:1] if tables.strides[0] == 0 else tables, weights)


def _per_edge(given: Any, what: str, edges: int, grid: tuple[int, ...] | None, item: tuple[int, ...]) -> Any:
    by_axis = grid is not None and isinstance(given, tuple | list) and len(given) == len(grid)
    if grid is None or not by_axis or any(as_array(part, what).ndim < len(item) for part in given):
        array = as_array(given, what)
        if array.shape not in (item, (edges, *item)):
            one = f"of shape {item}" if item else "a number"
            per_axis = f", or a tuple with an entry for each of the grid's {len(grid)} axes" if grid else ""
            raise InputError(
                f"{what} has shape {array.shape}; it must be {one}, or of shape {(edges, *item)}{per_axis}"
            )
        finite_range(array, what)
        return np.broadcast_to(array.astype(np.float64), (edges, *item))
    parts = []
    for axis, part in enumerate(given):
        array = as_array(part, what)
        wanted = (*grid[:axis], grid[axis] - 1, *grid[axis + 1 :], *item)
        finite_range(array, f"{what} along axis {axis}")
        fits = all(have in (1, want) for have, want in zip(array.shape[::-1], wanted[::-1], strict=False))
        if not fits or array.ndim > len(wanted) or array.shape[array.ndim - len(item) :] != item:
            raise InputError(f"{what} along axis {axis} has shape {array.shape}; it needs {wanted}")
        parts.append(np.broadcast_to(array, wanted).reshape(-1, *item))
    return np.concatenate(parts, dtype=np.float64)
