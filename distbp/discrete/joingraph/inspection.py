"""Join-graphs to look at: their clusters, widths and validity, and their export to networkx."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from distbp.discrete.joingraph.construction.buckets import ArcLabelledGraph, factor_graph, mini_buckets
from distbp.discrete.joingraph.planner import USUAL_ITERATIONS, Planner
from distbp.discrete.model.adapters import as_model
from distbp.discrete.model.evidence import resolve_evidence
from distbp.discrete.model.factors import Factors, joint_sizes, primal_graph
from distbp.discrete.model.network import Model
from distbp.discrete.model.simplify import explained, reduce_model
from distbp.discrete.options import MarginalOptions
from distbp.errors import InputError
from distbp.options import check_choice
from partitioners._core.segments import lengths, owners
from partitioners.ordering.minimum_degree import minimum_degree
from partitioners.ordering.order_search import OrderSearch

if TYPE_CHECKING:
    import networkx

CONSTRUCTIONS = ("partition", "grouping", "dual", "bp")
LABELS = ("minimal", "arc-minimal", "full")
# Each step of min-fill costs the square of the width or more.
_WIDEST_MIN_FILL = 100


def join_graph(
    model: Model,
    ibound: int | None = None,
    *,
    construction: str = "partition",
    labels: str = "minimal",
    evidence: Mapping[Any, Any] | None = None,
    order: Any = None,
    seed: int = 0,
) -> "JoinGraph":
    """Build a join-graph of what is left of a model once it is simplified, as `marginals` does.

    Parameters
    ----------
    ibound : int, optional
        The most variables in a cluster. Without it, "partition" gives a join-tree.
    construction : {"partition", "grouping", "dual", "bp"}
        Mini-buckets; the dual graph with its clusters merged up to `ibound`; the dual graph itself; or the
        dual graph with one-variable labels, on which iterative BP runs.
    labels : {"minimal", "arc-minimal", "full"}
        For "grouping" and "dual": labels shrunk until each variable's edges form a tree; whole labels on as
        few edges as possible; or an edge between all clusters that overlap.
    evidence, order, seed
        As for `marginals`.

    Examples
    --------
    >>> ring = Model([2] * 4, [([v, (v + 1) % 4], [[2, 1], [1, 2]]) for v in range(4)])
    >>> join_graph(ring)
    JoinGraph(4 clusters, 3 edges, internal width 3)
    >>> loopy = join_graph(ring, construction="dual")
    >>> loopy.is_valid(), loopy.is_tree, loopy.external_width
    (True, False, 2)
    """
    options = MarginalOptions(ibound=ibound, order=order, seed=seed)
    _check(ibound, construction, labels)
    model = as_model(model)
    given = resolve_evidence(model, evidence)
    with explained(model, given):
        planner = Planner(model, reduce_model(model, given), options)
    count = len(planner.reduced.variables)
    if count and ibound:
        planner.order_for_bound(ibound, USUAL_ITERATIONS)
    elif count and construction == "partition":
        planner.order_for_exact()
    elif count:
        planner.keep_order()
    factors = planner.reduced.factors
    if construction == "bp" or not count:
        graph = factor_graph(factors)
    elif construction == "partition":
        if not (ibound or (planner.elimination and planner.elimination.complete)):
            raise InputError("this model is too wide for a join-tree; give an ibound")
        graph = mini_buckets(factors, ibound or count)
    else:
        from distbp.discrete.joingraph.construction.dual import dual_graph

        graph = dual_graph(factors, ibound, labels)
    return JoinGraph(model, planner.reduced.variables, factors, graph)


def _check(ibound: int | None, construction: str, labels: str) -> None:
    check_choice("construction", construction, CONSTRUCTIONS)
    check_choice("labels", labels, LABELS)
    if ibound is not None and construction in ("dual", "bp"):
        raise InputError(f'the option ibound does not apply to construction="{construction}"')
    if ibound is None and construction == "grouping":
        raise InputError('construction="grouping" needs an ibound')
    if labels != "minimal" and construction in ("partition", "bp"):
        raise InputError(f'construction="{construction}" always has minimal labels')


@dataclass(frozen=True, eq=False, repr=False)
class JoinGraph:
    """Clusters of variables, and edges labelled with variables that both ends hold. `join_graph` makes one.

    Variables are given by their indices in the model, and clusters are numbered in order of propagation.
    """

    model: Model
    _variables: np.ndarray
    _factors: Factors
    _graph: ArcLabelledGraph

    @cached_property
    def clusters(self) -> list[tuple[int, ...]]:
        """The variables of each cluster."""
        return self._lists(self._graph.scope_ptr, self._graph.scopes)

    @cached_property
    def edges(self) -> list[tuple[int, int, tuple[int, ...]]]:
        """The two clusters and the label of each edge."""
        graph = self._graph
        labels = self._lists(graph.label_ptr, graph.labels)
        return list(zip(graph.tails.tolist(), graph.heads.tolist(), labels, strict=True))

    @property
    def cluster_sizes(self) -> np.ndarray:
        """The number of variables in each cluster."""
        return lengths(self._graph.scope_ptr)

    @property
    def table_sizes(self) -> np.ndarray:
        """The number of joint states of each cluster."""
        return joint_sizes(self._factors.cardinalities, self._graph.scope_ptr, self._graph.scopes)

    @property
    def internal_width(self) -> int:
        """The most variables in a cluster."""
        return int(self.cluster_sizes.max(initial=0))

    @cached_property
    def external_width(self) -> int:
        """The induced width of the graph of clusters: at most 1 for a join-tree.

        The order is min-fill's or, where that passes a width of 100, minimum degree's.
        """
        graph = self._graph
        if not len(graph.tails):
            return 0
        ends = np.column_stack([graph.tails, graph.heads]).ravel()
        adjacency = primal_graph(graph.cluster_count, np.arange(0, len(ends) + 1, 2), ends)
        # One state a node, so that no table size can overflow however wide the graph is.
        found = OrderSearch(*adjacency, np.ones(graph.cluster_count), _WIDEST_MIN_FILL).attempt("min-fill")
        if found.complete:
            return found.width
        indptr, indices = (part.astype(np.uint32) for part in adjacency)
        rough = minimum_degree(indptr, indices, np.zeros(graph.cluster_count, np.int16))
        assert rough is not None
        return int((rough.pivots + rough.border).max()) - 1

    @property
    def is_tree(self) -> bool:
        """Whether the graph has no cycle, so that propagation on it is exact."""
        graph = self._graph
        return len(graph.tails) == graph.cluster_count - _components(
            graph.cluster_count, graph.tails, graph.heads
        )

    def faults(self, minimal: bool = False) -> list[str]:
        """Return what keeps this from being a join-graph, or with `minimal` a minimal arc-labelled one."""
        graph = self._graph
        factors = self._factors
        n = len(self._variables)
        # An occurrence is a pair (cluster, variable). Each variable of a label joins two occurrences.
        occurrences = owners(graph.scope_ptr) * n + graph.scopes
        edge = owners(graph.label_ptr)
        near, far = graph.tails[edge] * n + graph.labels, graph.heads[edge] * n + graph.labels
        faults = []
        if not np.isin(graph.factor_home[owners(factors.scope_ptr)] * n + factors.scopes, occurrences).all():
            faults.append("a factor lies in a cluster that does not cover its scope")
        if len(np.unique(graph.scopes)) < n:
            faults.append("a variable is in no cluster")
        if not np.isin([near, far], occurrences).all():
            return [*faults, "a label has a variable that an end of its edge lacks"]
        pieces = _components(
            len(occurrences), np.searchsorted(occurrences, near), np.searchsorted(occurrences, far)
        )
        if pieces > len(np.unique(graph.scopes)):
            faults.append("the clusters and edges that hold a variable are not connected")
        if minimal and len(near) > len(occurrences) - pieces:
            faults.append("the edges that hold a variable form a cycle")
        return faults

    def is_valid(self, minimal: bool = False) -> bool:
        """Say whether there are no `faults`."""
        return not self.faults(minimal)

    def to_networkx(self) -> "networkx.Graph":
        """Return the graph, with the variables' names as each node's "variables" and each edge's "label"."""
        import networkx

        graph = networkx.Graph()
        name = self.model.name
        graph.add_nodes_from((c, {"variables": tuple(map(name, vs))}) for c, vs in enumerate(self.clusters))
        graph.add_edges_from((u, v, {"label": tuple(map(name, label))}) for u, v, label in self.edges)
        return graph

    def __repr__(self) -> str:
        counts = f"{self._graph.cluster_count} clusters, {len(self._graph.tails)} edges"
        return f"JoinGraph({counts}, internal width {self.internal_width})"

    def _lists(self, ptr: np.ndarray, members: np.ndarray) -> list[tuple[int, ...]]:
        variables = self._variables[members].tolist()
        ends = ptr.tolist()
        return [tuple(sorted(variables[a:b])) for a, b in pairwise(ends)]


def _components(count: int, tails: np.ndarray, heads: np.ndarray) -> int:
    from scipy.sparse import coo_array, csgraph

    return int(
        csgraph.connected_components(coo_array((np.ones(len(tails)), (tails, heads)), (count, count)))[0]
    )
