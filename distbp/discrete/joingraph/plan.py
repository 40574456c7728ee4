"""What to run on a join-graph, in which order, and what it will cost, all known before any table exists.

Trees that hang off the graph's loops send their messages inward once, before the iterations, and hear back
once, after them. Exact inference is the case with no loops left.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from distbp.discrete.joingraph.construction.buckets import ArcLabelledGraph, mini_buckets
from distbp.discrete.joingraph.tables.layout import (
    BACKWARD,
    DOWN,
    FORWARD,
    INPUT,
    MAX,
    QUERY,
    SHIFT,
    SUM,
    TOTAL,
    UP,
    ClusterGraph,
)
from distbp.discrete.model.factors import Factors, joint_sizes, positions
from partitioners._core.interruption import poll_before
from partitioners._core.jit import kernel
from partitioners._core.segments import lengths, pointers

# An operation is one table entry read, multiplied or written. A core does about this many a second.
OPERATIONS_PER_SECOND = 5e8
LARGEST_CLUSTER = 2.0**36
# In operations: a visit's fixed cost for each edge end, and the cost of building and compiling an edge end.
_END_WORK, _BUILD_WORK = 12, 200
_END_BYTES = 160


class Queries(NamedTuple):
    """The scopes whose marginals are wanted: every variable, then any joints, each the scope of a factor."""

    ptr: np.ndarray
    variables: np.ndarray
    factors: np.ndarray

    @classmethod
    def of(cls, factors: Factors, joints: np.ndarray) -> "Queries":
        n = factors.variable_count
        scopes = [factors.scopes[factors.scope_ptr[f] : factors.scope_ptr[f + 1]] for f in joints]
        sizes = np.concatenate([np.ones(n, np.int64), factors.arities[joints]])
        return cls(pointers(sizes), np.concatenate([np.arange(n), *scopes]), joints)


class PlanCost(NamedTuple):
    """Operations to set up and to make the tree passes, operations of one iteration, and bytes."""

    once: float
    iteration: float
    memory: float

    def work(self, iterations: float) -> float:
        return self.once + iterations * self.iteration


@dataclass(frozen=True)
class PropagationPlan:
    """A cluster graph, whose tables begin with the factors and the queries, and the order of its clusters.

    Attributes
    ----------
    inward, loop, outward : ndarray
        The clusters to visit before, in and after the iterations.
    ibound : int
        The most variables in a cluster.
    exact : bool
        Whether the answers will be exact.
    log_scale : float
        To be added to log Z.
    block_of : ndarray or None
        Each cluster's block, if the plan was made for them.
    """

    factors: Factors
    graph: ClusterGraph
    inward: np.ndarray
    loop: np.ndarray
    outward: np.ndarray
    exact: bool
    log_scale: float = 0.0
    block_of: np.ndarray | None = None

    @property
    def ibound(self) -> int:
        return int(lengths(self.graph.cluster_ptr).max())

    @property
    def maximizes(self) -> bool:
        return bool(self.graph.operators[-1] == MAX)

    @property
    def groups(self) -> np.ndarray:
        """Each cluster's group, ascending. A group stays on one block: mini-buckets that trade are one."""
        first = self.graph.cluster_ptr[:-1]
        return self.graph.cluster_variables[first] if self.maximizes else np.arange(len(first))

    @property
    def own_bytes(self) -> float:
        """The memory of the plan itself, and of cutting it into blocks."""
        return self.factors.values.nbytes + _END_BYTES * len(self.graph.kind)

    @cached_property
    def table_sizes(self) -> np.ndarray:
        return joint_sizes(self.graph.cardinalities, self.graph.table_ptr, self.graph.table_variables)

    @cached_property
    def cluster_sizes(self) -> np.ndarray:
        return joint_sizes(self.graph.cardinalities, self.graph.cluster_ptr, self.graph.cluster_variables)

    @cached_property
    def _end_entries(self) -> np.ndarray:
        return np.bincount(self.graph.cluster, self.table_sizes[self.graph.table] + _END_WORK)

    @cached_property
    def visit_work(self) -> np.ndarray:
        """The operations of one visit to each cluster."""
        return self.cluster_sizes + self._end_entries

    @cached_property
    def _written(self) -> float:
        return self.table_sizes[self.graph.table] @ (self.graph.kind & (UP | FORWARD | BACKWARD | QUERY) > 0)

    @property
    def making(self) -> float:
        """The operations of making the tables, before any visit."""
        return self._written + _BUILD_WORK * len(self.graph.kind)

    @cached_property
    def cost(self) -> PlanCost:
        graph, work = self.graph, self.visit_work
        entries = self._written + 2 * len(self.factors.values) + self._end_entries.max()
        once = work[self.inward].sum() + work[self.outward].sum() + self.making
        memory = 8 * entries + _END_BYTES * len(graph.kind)
        if self.cluster_sizes.max() > LARGEST_CLUSTER:
            memory = max(memory, 8 * self.cluster_sizes.max())
        return PlanCost(float(once), 2 * float(work[self.loop].sum()), float(memory))


def plan_graph(factors: Factors, arcs: ArcLabelledGraph, queries: Queries) -> PropagationPlan:
    """Plan the propagation over a join-graph."""
    poll_before(len(arcs.scopes))
    edges = len(arcs.tails)
    given = factors.factor_count + len(queries.ptr) - 1
    clusters = np.concatenate([arcs.tails, arcs.heads])
    kinds = np.repeat([FORWARD, BACKWARD], edges)
    order, degree = np.empty(arcs.cluster_count, np.int64), np.empty(arcs.cluster_count, np.int64)
    peeled = _peel(*positions(clusters, arcs.cluster_count), clusters, kinds, order, degree)
    inward = order[:peeled]
    rest = np.flatnonzero(degree >= 0)
    homes = [arcs.factor_home, arcs.variable_home, arcs.factor_home[queries.factors]]
    labels = given + np.arange(edges)
    graph = ClusterGraph(
        factors.cardinalities,
        arcs.scope_ptr,
        arcs.scopes,
        pointers(np.concatenate([factors.arities, lengths(queries.ptr), lengths(arcs.label_ptr), [0]])),
        np.concatenate([factors.scopes, queries.variables, arcs.labels]),
        np.concatenate([*homes, clusters, rest]),
        np.concatenate([np.arange(given), labels, labels, np.full(len(rest), given + edges)]),
        np.concatenate(
            [
                np.repeat([INPUT, QUERY], [factors.factor_count, len(queries.ptr) - 1]),
                kinds,
                np.full(len(rest), TOTAL),
            ]
        ),
        np.full(factors.variable_count, SUM),
    )
    poll_before(len(graph.kind))
    loop = np.flatnonzero(degree > 0)
    return PropagationPlan(
        factors, graph, inward, loop, np.concatenate([rest, inward[::-1]]), exact=not len(loop)
    )


def plan_maximum(factors: Factors, ibound: int) -> PropagationPlan:
    """Plan the passes over the mini-bucket tree with at most `ibound` variables in a cluster."""
    arcs = mini_buckets(factors, ibound, chained=False)
    count = factors.factor_count
    poll_before(len(arcs.scopes))
    clusters = np.arange(arcs.cluster_count)
    bucket = arcs.scopes[arcs.scope_ptr[:-1]]
    split = np.flatnonzero(np.bincount(bucket)[bucket] > 1)
    roots = np.flatnonzero(lengths(arcs.scope_ptr) == 1)
    edges = count + np.arange(len(arcs.tails))
    shifts = count + len(edges) + np.arange(len(split))
    groups = [arcs.factor_home, arcs.tails, arcs.heads, split, roots]
    graph = ClusterGraph(
        factors.cardinalities,
        arcs.scope_ptr,
        arcs.scopes,
        pointers(np.concatenate([factors.arities, lengths(arcs.label_ptr), np.ones_like(split), [0]])),
        np.concatenate([factors.scopes, arcs.labels, bucket[split]]),
        np.concatenate(groups),
        np.concatenate(
            [np.arange(count), edges, edges, shifts, np.full_like(roots, count + len(edges) + len(split))]
        ),
        np.repeat([INPUT, UP, DOWN, SHIFT, TOTAL], [len(group) for group in groups]),
        np.full(factors.variable_count, MAX),
    )
    loop = clusters if len(split) else clusters[:0]
    return PropagationPlan(factors, graph, clusters, loop, clusters[:0], exact=not len(split))


@kernel(allocates=False)
def _peel(
    ptr: np.ndarray,
    at: np.ndarray,
    clusters: np.ndarray,
    kinds: np.ndarray,
    order: np.ndarray,
    degree: np.ndarray,
) -> int:
    # Takes leaves off, earliest first, and makes their edges UP and DOWN. A leaf's degree becomes -1, which
    # leaves 0 for the roots of trees and more for the clusters on loops.
    edges, peeled = len(clusters) // 2, 0
    for c in range(len(degree)):
        degree[c] = ptr[c + 1] - ptr[c]
    for reached in range(len(degree)):
        c = reached
        while c <= reached and degree[c] == 1:
            k = ptr[c]
            while kinds[at[k]] == DOWN:
                k += 1
            far = (at[k] + edges) % (2 * edges)
            kinds[at[k]], kinds[far], degree[c], order[peeled] = UP, DOWN, -1, c
            peeled += 1
            c = clusters[far]
            degree[c] -= 1
    return peeled
