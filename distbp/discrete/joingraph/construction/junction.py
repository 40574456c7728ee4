"""The junction tree of an elimination order, with its clusters in post-order."""

import numpy as np

from distbp.discrete.joingraph.construction.buckets import ArcLabelledGraph, mini_buckets
from distbp.discrete.model.factors import Factors, joint_sizes
from partitioners._core.segments import select


def junction_tree(factors: Factors, centred: bool = False) -> ArcLabelledGraph:
    """Return the bucket tree, less the buckets that would only sum one message further.

    If it is `centred`, its root is the cluster that splits the entries most evenly.
    """
    count = factors.variable_count
    arcs = mini_buckets(factors, count)
    joined = np.bincount(arcs.factor_home[factors.arities > 1], minlength=count)
    idle = (np.bincount(arcs.heads, minlength=count) == 1) & (joined == 0)
    inner, home = idle[arcs.heads], np.arange(count)
    home[arcs.heads[inner]] = arcs.tails[inner]
    while idle[home].any():
        home = home[home]
    kept, edges = np.flatnonzero(~idle), np.flatnonzero(~inner)
    home = np.searchsorted(kept, home)
    tails, heads = home[arcs.tails[edges]], home[arcs.heads[edges]]
    parent = np.full(len(kept), -1)
    parent[tails] = heads
    if centred:
        _centre(parent, joint_sizes(factors.cardinalities, arcs.scope_ptr, arcs.scopes)[kept])
    order = _post_order(parent)
    place = np.argsort(order)
    return ArcLabelledGraph(
        *select(arcs.scope_ptr, arcs.scopes, kept[order]),
        np.minimum(place[tails], place[heads]),
        np.maximum(place[tails], place[heads]),
        *select(arcs.label_ptr, arcs.labels, edges),
        place[home[arcs.factor_home]],
        place[home],
    )


def parents(tree: ArcLabelledGraph) -> np.ndarray:
    """Return each cluster's parent, or -1 for a root."""
    parent = np.full(tree.cluster_count, -1)
    parent[tree.tails] = tree.heads
    return parent


def subtree_sums(parent: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weight of each cluster with all below it, where children come before their parents."""
    sums = [*weights.tolist(), 0]
    for child, above in enumerate(parent.tolist()):
        sums[above] += sums[child]
    return np.array(sums[:-1])


def _centre(parent: np.ndarray, weights: np.ndarray) -> None:
    below = subtree_sums(parent, weights)
    cluster, previous = int(np.argmax(below > below.max() / 2)), -1
    while cluster >= 0:
        above, parent[cluster] = int(parent[cluster]), previous
        previous, cluster = cluster, above


def _post_order(parent: np.ndarray) -> np.ndarray:
    children: list[list[int]] = [[] for _ in range(len(parent) + 1)]
    for child, above in enumerate(parent.tolist()):
        children[above].append(child)
    order, stack = [], children[-1]
    while stack:
        order.append(stack.pop())
        stack += children[order[-1]]
    return np.array(order[::-1])
