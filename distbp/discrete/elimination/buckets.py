"""The bucket tree of one case: barren variables dropped, observed ones sliced away, the rest along an order.

Dechter, "Bucket elimination: a unifying framework for reasoning" (1999).
"""

import math
from typing import NamedTuple

import numpy as np

from distbp.discrete.model.relevance import add_ancestors
from partitioners._core.jit import kernel

WIDEST = 40
# The columns of `Tree.buckets`: the first input, where the cluster's variables begin and how many they are,
# the entries of its message, and whether it or a bucket below is asked about.
HEAD, FIRST, WIDTH, SIZE, ASKED = range(5)
# The columns of `Tree.inputs`: the bucket's next input, where its entries begin, and whether it has other
# variables than the bucket's own.
NEXT, START, WIDE = range(3)


class Network(NamedTuple):
    """A model's arrays. Factor f begins at `starts[f]` of the stored tables; the rest is as in `Families`."""

    cardinalities: np.ndarray
    scope_ptr: np.ndarray
    scopes: np.ndarray
    starts: np.ndarray
    families: np.ndarray
    anchored: np.ndarray


class Tree(NamedTuple):
    """The buckets of a case, by variable. The inputs are the factors, and then each variable's message.

    `members` holds the scopes, and then each cluster's variables by `rank`: its own is the slowest axis.
    The inputs without a variable are in a last bucket. `marks` is scratch, and zero between uses.
    """

    order: np.ndarray
    rank: np.ndarray
    buckets: np.ndarray
    inputs: np.ndarray
    members: np.ndarray
    needed: np.ndarray
    kept: np.ndarray
    marks: np.ndarray

    @classmethod
    def empty(cls, order: np.ndarray, network: Network) -> "Tree":
        count, factors = len(order), len(network.starts)
        members = np.empty(len(network.scopes) + count * (WIDEST + 1), np.int64)
        members[: len(network.scopes)] = network.scopes
        return cls(
            order,
            np.append(np.argsort(order), count),
            np.empty((count + 1, 5), np.int64),
            np.empty((factors + count, 3), np.int64),
            members,
            np.empty(count, np.bool_),
            np.ones(factors, np.bool_),
            np.zeros(count, np.int64),
        )


@kernel(allocates=False)
def build(network: Network, tree: Tree, states: np.ndarray, asked: np.ndarray) -> tuple[float, float, float]:
    """Fill in the tree. Return the entries of all clusters, of the largest, and of all messages."""
    counts, scope_ptr, scopes = network.cardinalities, network.scope_ptr, network.scopes
    buckets, inputs, members, rank, marks = tree.buckets, tree.inputs, tree.members, tree.rank, tree.marks
    n, factors = len(counts), len(tree.kept)
    for v in range(n):
        tree.needed[v] = network.anchored[v] | asked[v] | (states[v] >= 0)
        buckets[v, HEAD], buckets[v, WIDTH], buckets[v, ASKED] = -1, 0, asked[v]
    buckets[n, HEAD] = -1
    add_ancestors(network.families, scope_ptr, scopes, tree.needed, tree.kept)
    for f in range(factors):
        if tree.kept[f]:
            home, free, offset = n, 0, 0
            for k in range(scope_ptr[f], scope_ptr[f + 1]):
                v = scopes[k]
                offset = offset * counts[v] + max(states[v], 0)
                u = v if states[v] < 0 else n
                free += u < n
                home = u if rank[u] < rank[home] else home
            inputs[f, NEXT], inputs[f, START], inputs[f, WIDE] = (
                buckets[home, HEAD],
                network.starts[f] + offset,
                free > 1,
            )
            buckets[home, HEAD] = f
    used, entries, largest, stored = len(scopes), 0.0, 1.0, 0.0
    for v in tree.order:
        if states[v] >= 0 or not tree.needed[v]:
            continue
        members[used], marks[v] = v, 1
        end, size, t = used + 1, 1.0, buckets[v, HEAD]
        while t >= 0:
            if inputs[t, WIDE]:
                begin, stop = axes_of(network, tree, t)
                for u in members[begin:stop]:
                    if states[u] < 0 and not marks[u] and end - used <= WIDEST:
                        at = end
                        while rank[members[at - 1]] > rank[u]:
                            members[at] = members[at - 1]
                            at -= 1
                        members[at], marks[u] = u, 1
                        end += 1
                        size *= counts[u]
            t = inputs[t, NEXT]
        for k in range(used, end):
            marks[members[k]] = 0
        if end - used > WIDEST or size > 2.0**WIDEST:
            return math.inf, math.inf, math.inf
        buckets[v, FIRST], buckets[v, WIDTH], buckets[v, SIZE] = used, end - used, int(size)
        parent, t = members[used + 1] if end - used > 1 else n, factors + v
        inputs[t, NEXT], inputs[t, START], inputs[t, WIDE] = (
            buckets[parent, HEAD],
            int(stored),
            end - used > 2,
        )
        buckets[parent, HEAD] = t
        buckets[parent, ASKED] |= buckets[v, ASKED]
        used = end
        entries += size * counts[v]
        largest = max(largest, size * counts[v])
        stored += size
    return entries, largest, stored


@kernel(inline=True, allocates=False, internal=True)
def axes_of(network: Network, tree: Tree, t: int) -> tuple[int, int]:
    """Return where an input's axes begin and end in `members`. A factor's include the observed ones."""
    v = t - len(tree.kept)
    if v < 0:
        return network.scope_ptr[t], network.scope_ptr[t + 1]
    return tree.buckets[v, FIRST] + 1, tree.buckets[v, FIRST] + tree.buckets[v, WIDTH]
