"""What to run on a join-graph, in which order, and what it will cost, all known before any table exists.

Trees that hang off the graph's loops send their messages inward once, before the iterations, and hear back
once, after them. Exact inference is the case with no loops left.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from distbp.discrete.factors import Factors, joint_sizes, lengths, transpose
from distbp.discrete.graphs.clusters import ClusterGraph
from distbp.discrete.model import pointers
from distbp.discrete.pacing import poll_before
from distbp.discrete.tables.circuit import BACKWARD, DOWN, FORWARD, INPUT, QUERY, TOTAL, UP, Wiring
from partitioners._core.jit import kernel

# An operation is one table entry read, multiplied or written. A core does about this many a second.
OPERATIONS_PER_SECOND = 5e8
LARGEST_CLUSTER = 2.0**36
# In operations: a visit's fixed cost for each port, and the cost of wiring and compiling a port.
_PORT_WORK, _BUILD_WORK = 12, 200
_PORT_BYTES = 160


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


class Cost(NamedTuple):
    """Operations to set up and to make the tree passes, operations of one iteration, and bytes."""

    once: float
    iteration: float
    memory: float

    def work(self, iterations: float) -> float:
        return self.once + iterations * self.iteration


@dataclass(frozen=True)
class Plan:
    """A wiring, whose tables begin with the factors and then the queries, and the order of its clusters.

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
    """

    factors: Factors
    wiring: Wiring
    inward: np.ndarray
    loop: np.ndarray
    outward: np.ndarray
    exact: bool
    log_scale: float = 0.0

    @property
    def ibound(self) -> int:
        return int(lengths(self.wiring.cluster_ptr).max())

    @property
    def own_bytes(self) -> float:
        """The memory of the plan itself, and of cutting it into blocks."""
        return self.factors.values.nbytes + _PORT_BYTES * len(self.wiring.kind)

    @cached_property
    def table_sizes(self) -> np.ndarray:
        return joint_sizes(self.wiring.cardinalities, self.wiring.table_ptr, self.wiring.table_variables)

    @cached_property
    def cluster_sizes(self) -> np.ndarray:
        return joint_sizes(self.wiring.cardinalities, self.wiring.cluster_ptr, self.wiring.cluster_variables)

    @cached_property
    def _port_entries(self) -> np.ndarray:
        return np.bincount(self.wiring.cluster, self.table_sizes[self.wiring.table] + _PORT_WORK)

    @cached_property
    def visit_work(self) -> np.ndarray:
        """The operations of one visit to each cluster."""
        return self.cluster_sizes + self._port_entries

    @cached_property
    def cost(self) -> Cost:
        wiring, work = self.wiring, self.visit_work
        written = self.table_sizes[wiring.table] @ ((wiring.kind & (UP | FORWARD | BACKWARD | QUERY)) > 0)
        entries = written + 2 * len(self.factors.values) + self._port_entries.max()
        once = work[self.inward].sum() + work[self.outward].sum() + written + _BUILD_WORK * len(wiring.kind)
        memory = 8 * entries + _PORT_BYTES * len(wiring.kind)
        if self.cluster_sizes.max() > LARGEST_CLUSTER:
            memory = max(memory, 8 * self.cluster_sizes.max())
        return Cost(float(once), 2 * float(work[self.loop].sum()), float(memory))


def plan_graph(factors: Factors, graph: ClusterGraph, queries: Queries) -> Plan:
    """Plan the propagation over a join-graph."""
    poll_before(len(graph.scopes))
    edges, given = len(graph.tails), factors.factor_count + len(queries.ptr) - 1
    ends = np.concatenate([graph.tails, graph.heads])
    kinds = np.repeat([FORWARD, BACKWARD], edges)
    order, degree = np.empty(graph.cluster_count, np.int64), np.empty(graph.cluster_count, np.int64)
    peeled = _peel(
        *transpose(np.arange(2 * edges + 1), ends, graph.cluster_count), ends, kinds, order, degree
    )
    inward, rest = order[:peeled], np.flatnonzero(degree >= 0)
    homes = [graph.factor_home, graph.variable_home, graph.factor_home[queries.factors]]
    labels = given + np.arange(edges)
    wiring = Wiring(
        factors.cardinalities,
        graph.scope_ptr,
        graph.scopes,
        pointers(np.concatenate([factors.arities, lengths(queries.ptr), lengths(graph.label_ptr), [0]])),
        np.concatenate([factors.scopes, queries.variables, graph.labels]),
        np.concatenate([*homes, ends, rest]),
        np.concatenate([np.arange(given), labels, labels, np.full(len(rest), given + edges)]),
        np.concatenate(
            [
                np.repeat([INPUT, QUERY], [factors.factor_count, len(queries.ptr) - 1]),
                kinds,
                np.full(len(rest), TOTAL),
            ]
        ),
    )
    poll_before(len(wiring.kind))
    loop = np.flatnonzero(degree > 0)
    return Plan(factors, wiring, inward, loop, np.concatenate([rest, inward[::-1]]), exact=not len(loop))


@kernel(allocates=False)
def _peel(
    ptr: np.ndarray,
    at: np.ndarray,
    ends: np.ndarray,
    kinds: np.ndarray,
    order: np.ndarray,
    degree: np.ndarray,
) -> int:
    # Takes leaves off, earliest first, and makes their edges UP and DOWN. A leaf's degree becomes -1, which
    # leaves 0 for the roots of trees and more for the clusters on loops.
    edges, peeled = len(ends) // 2, 0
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
            c = ends[far]
            degree[c] -= 1
    return peeled
