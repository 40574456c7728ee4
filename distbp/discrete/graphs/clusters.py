"""A join-graph as flat arrays, and the one on which iterative BP runs."""

from typing import NamedTuple

import numpy as np

from distbp.discrete.factors import Factors, lengths, owners, select
from distbp.discrete.model import pointers


class ClusterGraph(NamedTuple):
    """Clusters in their order of propagation, and labelled edges. Every list of variables ascends.

    Attributes
    ----------
    scope_ptr, scopes : ndarray
        The variables of each cluster.
    tails, heads : ndarray
        The earlier and the later cluster of each edge.
    label_ptr, labels : ndarray
        The variables of each edge.
    factor_home, variable_home : ndarray
        The cluster that holds each factor, and the one that each variable's marginal is read from.
    """

    scope_ptr: np.ndarray
    scopes: np.ndarray
    tails: np.ndarray
    heads: np.ndarray
    label_ptr: np.ndarray
    labels: np.ndarray
    factor_home: np.ndarray
    variable_home: np.ndarray

    @property
    def cluster_count(self) -> int:
        return len(self.scope_ptr) - 1


def factor_graph(factors: Factors) -> ClusterGraph:
    """Return the dual graph with one-variable labels, each variable's edges meeting in its own cluster.

    A variable's cluster holds its one-variable factors, and is followed by the factors that it leads.
    """
    n, leader = factors.variable_count, factors.scopes[factors.scope_ptr[:-1]]
    wide = np.flatnonzero(factors.arities > 1)
    wide_ptr, members = select(factors.scope_ptr, factors.scopes, wide)
    order = np.argsort(np.concatenate([np.arange(n), leader[wide]]), kind="stable")
    place = np.empty_like(order)
    place[order] = np.arange(len(order))
    unordered = pointers(np.concatenate([np.ones(n, np.int64), lengths(wide_ptr)]))
    home = place[leader]
    home[wide] = place[n:]
    ends = place[members], place[n + owners(wide_ptr)]
    return ClusterGraph(
        *select(unordered, np.concatenate([np.arange(n), members]), order),
        np.minimum(*ends),
        np.maximum(*ends),
        np.arange(len(members) + 1),
        members,
        home,
        place[:n],
    )
