"""Turn what users call a graph into CSR arrays."""

import sys
from typing import Any

import numpy as np

from partitioners._core.segments import owners

_SYMMETRY_SAMPLES = 64


class PartitionError(ValueError):
    """A graph, weight, assignment or option is wrong. The message names the cause."""


def adjacency(graph: Any) -> Any:
    """Return a square CSR matrix that may share the caller's arrays, and may be asymmetric."""
    import scipy.sparse as sp

    # A networkx graph cannot exist unless its module is loaded, and loading it is slow.
    nx = sys.modules.get("networkx")
    try:
        if nx is not None and isinstance(graph, nx.Graph):
            graph = nx.to_scipy_sparse_array(graph, dtype=float) if len(graph) else np.zeros((0, 0))
        matrix = sp.csr_array(graph if sp.issparse(graph) else for_scipy(np.asarray(graph)))
    except (TypeError, ValueError) as error:
        raise PartitionError(f"the graph must be a numeric matrix or a networkx graph: {error}") from None
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise PartitionError(f"an adjacency matrix must be square, not of shape {matrix.shape}")
    return matrix


def for_scipy(array: np.ndarray) -> np.ndarray:
    """Widen half precision and swap foreign byte orders, neither of which SciPy takes."""
    native = array.dtype.newbyteorder("=")
    return array.astype(np.float32 if native == np.float16 else native, copy=False)


def undirected(matrix: Any, weighted: bool) -> Any:
    """Return a symmetric copy with no diagonal and no stored zero: max(|a_ij|, |a_ji|), or 1."""
    import scipy.sparse as sp

    copy = matrix.copy()
    copy.sum_duplicates()
    weights = strengths(copy) if weighted else (copy.data != 0).astype(np.float64)
    weights[copy.indices == owners(copy.indptr)] = 0.0
    directed = sp.csr_array((weights, copy.indices, copy.indptr), shape=copy.shape)
    return directed.maximum(directed.T.tocsr())


def strengths(matrix: Any) -> np.ndarray:
    """Return the magnitudes of the stored entries, which must be finite."""
    # The magnitude of the least integer does not fit its own type.
    entries = matrix.data * 1.0 if matrix.dtype.kind == "i" else matrix.data
    weights = np.abs(entries).astype(np.float64, copy=False)
    if not np.isfinite(weights.max(initial=0.0)):
        entry = np.flatnonzero(~np.isfinite(weights))[0]
        row, column = owners(matrix.indptr)[entry], matrix.indices[entry]
        raise PartitionError(f"the weight of edge ({row}, {column}) is {matrix.data[entry]}, not finite")
    return weights


def looks_symmetric(matrix: Any) -> bool:
    """Tell from a sample of entries whether edges are stored in both directions.

    A few one-way edges only cost coarsening a little quality, which is not worth a transposition.
    """
    indptr, indices = matrix.indptr, matrix.indices
    edges = zip(*sampled_edges(matrix, _SYMMETRY_SAMPLES), strict=True)
    return all(i in indices[indptr[j] : indptr[j + 1]] for i, j in edges)


def sampled_edges(graph: Any, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and columns of random entries of a graph in CSR form, the same at every call."""
    stored = int(graph.indptr[-1])
    entries = np.random.default_rng(0).integers(0, stored, count if stored else 0)
    rows = np.searchsorted(graph.indptr, entries.astype(graph.indptr.dtype), side="right") - 1
    return rows, graph.indices[entries]
