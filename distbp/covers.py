"""Graph covers and computation trees: the models that message passing cannot tell from the real one.

A k-cover has k copies of each node, and each copy sees the same neighbourhood as its original. Copy t of node
i has the number ``t * n + i``.
"""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from distbp.errors import InputError
from distbp.gaussian.analysis.loading import diagonal_loading
from distbp.gaussian.analysis.walks import diagnose_walks
from distbp.gaussian.matrix.checks import Matrix, check_matrix
from distbp.gaussian.matrix.rows import EPSILON, Vector

__all__ = [
    "ComputationTree",
    "computation_tree",
    "diagonal_loading",
    "double_cover",
    "lift",
    "project",
    "random_cover",
    "witness",
]

MAX_TREE_NODES = 5_000_000


def double_cover(A: Any) -> sp.csr_array:
    """Return the Kronecker double cover, in which every edge joins the two sides.

    Two parallel sweeps on `A` are one sequential sweep on this cover.

    Examples
    --------
    >>> import numpy as np
    >>> A = 0.4 * np.eye(3) + 0.6
    >>> np.linalg.eigvalsh(double_cover(A).toarray()).min().round(6)
    np.float64(-0.2)
    """
    matrix = check_matrix(A, minors=False)
    edges = _edges(matrix)
    return _cover(matrix, edges, np.tile([1, 0], (edges.nnz, 1)))


def random_cover(A: Any, k: int, *, seed: int = 0) -> sp.csr_array:
    """Return a `k`-cover in which each edge joins the copies of its ends by a random permutation.

    Examples
    --------
    >>> random_cover([[2, 1], [1, 2]], 3).shape
    (6, 6)
    """
    matrix = check_matrix(A, minors=False)
    edges = _edges(matrix)
    identities = np.tile(np.arange(_whole("k", k, least=1)), (edges.nnz, 1))
    return _cover(matrix, edges, np.random.default_rng(seed).permuted(identities, axis=1))


def witness(A: Any) -> sp.csr_array:
    """Return a 2-cover that is not positive definite, which shows that `A` is not walk-summable.

    Positive couplings cross between the copies and negative ones do not. Vectors of the form (v, -v) then
    meet the matrix D - |A - D|, whose scaled form has the eigenvalue 1 - rho(|R|).

    Raises
    ------
    InputError
        If `A` is walk-summable: then all its covers are positive definite.

    Examples
    --------
    >>> import numpy as np
    >>> A = [[1, 0.4, -0.4, -0.4], [0.4, 1, -0.4, 0], [-0.4, -0.4, 1, -0.4], [-0.4, 0, -0.4, 1]]
    >>> print(np.linalg.eigvalsh(A).min() > 0, np.linalg.eigvalsh(witness(A).toarray()).min() > 0)
    True False
    """
    matrix = check_matrix(A, minors=False)
    if diagnose_walks(matrix).summable:
        raise InputError("the matrix is walk-summable, so every cover of it is positive definite")
    edges = _edges(matrix)
    return _cover(matrix, edges, np.where(edges.data[:, None] > 0, [1, 0], [0, 1]))


def lift(v: Any, k: int) -> Vector:
    """Give each of the `k` copies of a node that node's value.

    Examples
    --------
    >>> lift([1, 2], 2)
    array([1., 2., 1., 2.])
    """
    return np.concatenate([np.asarray(v, np.float64)] * _whole("k", k, least=1))


def project(v: Any, k: int) -> Vector:
    """Average a vector on a `k`-cover over the copies of each node.

    Examples
    --------
    >>> project([1, 2, 3, 6], 2)
    array([2., 4.])
    """
    array = np.asarray(v, np.float64)
    if len(array) % _whole("k", k, least=1):
        raise InputError(f"a vector on a {k}-cover has a multiple of {k} entries, not {len(array)}")
    return array.reshape(k, -1, *array.shape[1:]).mean(axis=0)


@dataclass(frozen=True, eq=False)
class ComputationTree:
    """The tree whose exact minimisation gives the root's belief after some parallel sweeps.

    Attributes
    ----------
    matrix : scipy.sparse.csr_array
        The quadratic form on the tree. The root is node 0, and nodes are numbered level by level.
    nodes : numpy.ndarray
        The node of the original graph that each tree node copies.
    weights : numpy.ndarray
        The factor on each copy's own terms: the tree's right-hand side is ``weights * b[nodes]``.
    least_eigenvalue : float
        Positive as long as the messages that reach the root are bounded below.
    """

    matrix: sp.csr_array
    nodes: NDArray[np.intp]
    weights: Vector
    least_eigenvalue: float


def computation_tree(A: Any, depth: int, *, root: int = 0, c: float = 1.0) -> ComputationTree:
    """Unroll `depth` parallel sweeps of reweighted min-sum, as seen from the node `root`.

    Each copy of a node has a child for every neighbour, weighted by `c`. The neighbour that it was reached
    from has the weight c - 1, so plain min-sum never steps back.

    Raises
    ------
    InputError
        If the tree would have more than five million nodes.

    Examples
    --------
    >>> A = [[1, 0.45, -0.45, -0.45], [0.45, 1, -0.45, 0], [-0.45, -0.45, 1, -0.45], [-0.45, 0, -0.45, 1]]
    >>> [computation_tree(A, 8, c=c).least_eigenvalue > 0 for c in (1, 3)]
    [False, True]
    """
    matrix = check_matrix(A, minors=False)
    if _whole("root", root, least=0) >= matrix.size:
        raise InputError(f"root is {root}, but the matrix has {matrix.size} rows")
    if not isinstance(c, Real) or not 0 < abs(c) < np.inf:
        raise InputError(f"c must be a finite number other than zero, not {c!r}")
    levels = _unroll(matrix, root, _whole("depth", depth, least=0), float(c))
    nodes, weights, parents, couplings = map(np.concatenate, zip(*levels, strict=True))
    starts = np.cumsum([0, *(len(level[0]) for level in levels)])
    size, diagonal = len(nodes), weights * matrix.diagonal[nodes]
    lower = sp.csr_array((couplings[1:], (np.arange(1, size), parents[1:])), shape=(size, size))
    tree = sp.csr_array(lower + lower.T + sp.diags_array(diagonal))
    return ComputationTree(tree, nodes, weights, _least_eigenvalue(tree, parents, couplings, starts))


def _unroll(matrix: Matrix, root: int, depth: int, c: float) -> list[tuple[Any, Any, Any, Any]]:
    """Return, level by level, each copy's original node, weight, parent and coupling to that parent."""
    upper = _edges(matrix)
    graph = sp.csr_array(upper + upper.T)
    levels = [(np.array([root]), np.ones(1), np.array([-1]), np.zeros(1))]
    origins, first = np.array([-1]), 0
    for _ in range(depth):
        nodes, weights = levels[-1][:2]
        if first + len(nodes) + (graph.indptr[nodes + 1] - graph.indptr[nodes]).sum() > MAX_TREE_NODES:
            raise InputError(f"the tree passes {MAX_TREE_NODES:,} nodes at depth {len(levels)}; ask for less")
        steps = graph[nodes].tocoo()
        child_weights = weights[steps.row] * np.where(steps.col == origins[steps.row], c - 1, c)
        kept = child_weights != 0
        if not kept.any():
            break
        parents, child_weights = steps.row[kept].astype(np.intp), child_weights[kept]
        levels.append((steps.col[kept], child_weights, first + parents, child_weights * steps.data[kept] / c))
        origins, first = nodes[parents], first + len(nodes)
    return levels


def _least_eigenvalue(tree: sp.csr_array, parents: Any, couplings: Vector, starts: Any) -> float:
    """Bisect on the shift at which eliminating the tree, leaves first, meets a pivot that is not positive."""
    diagonal = tree.diagonal()
    low, high = float((diagonal + np.abs(diagonal) - abs(tree).sum(axis=1)).min()), float(diagonal.min())
    floor = EPSILON * np.abs(diagonal).min()
    while high - low > max(floor, 4 * EPSILON * max(abs(low), abs(high))):
        shift = (low + high) / 2
        pivots = diagonal - shift
        for start, stop in zip(starts[-2:0:-1], starts[:1:-1], strict=True):
            if (pivots[start:stop] <= 0).any():
                break
            np.subtract.at(pivots, parents[start:stop], couplings[start:stop] ** 2 / pivots[start:stop])
        low, high = (shift, high) if (pivots > 0).all() else (low, shift)
    return (low + high) / 2


def _edges(matrix: Matrix) -> sp.coo_array:
    return sp.triu(matrix.to_scipy(), k=1, format="coo")


def _cover(matrix: Matrix, edges: sp.coo_array, permutations: NDArray[Any]) -> sp.csr_array:
    """Join copy t of edge e's first end to copy ``permutations[e, t]`` of its second."""
    size, k = matrix.size, permutations.shape[1]
    rows, columns = edges.row[:, None] + size * np.arange(k), edges.col[:, None] + size * permutations
    half = sp.csr_array((np.repeat(edges.data, k), (rows.ravel(), columns.ravel())), shape=(k * size,) * 2)
    return sp.csr_array(half + half.T + sp.diags_array(np.tile(matrix.diagonal, k)))


def _whole(name: str, value: Any, least: int) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)
