"""Symbolic analysis: the cluster tree of an elimination order, and where its numbers will live."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from partitioners._core.interruption import haltable
from partitioners._core.jit import kernel
from partitioners._core.pointers import at, record
from partitioners.ordering.minimum_degree import Elimination

# A cluster's *front* is its pivots, numbered from `first`, followed by its border, which `rows` and `places`
# list from `listed` on. Its `panel` holds the front's pivot columns, and `slot` its message to the parent.
# Both are column-major. The children are `child`, that one's `sibling`, and so on until -1.
_SMALL = ("first", "pivots", "border", "parent", "child", "sibling")
CLUSTER = np.dtype(
    [(name, np.int32) for name in _SMALL] + [(name, np.int64) for name in ("listed", "panel", "slot")],
    align=True,
)

# Rough costs in floating-point operations, which decide when padding with zeros beats passing a message.
_PER_CLUSTER, _PER_STORED_ENTRY, _PER_MESSAGE_ENTRY = 600.0, 40.0, 12.0
LONG_WORK = 2e9
"""The operations from which a pass takes long enough to need a way to stop it."""


@dataclass(frozen=True, eq=False)
class ClusterTree:
    """Clusters in postorder. The root's border is the nodes that stay; they are numbered last."""

    clusters: np.ndarray
    order: np.ndarray
    """The nodes in their order of elimination."""
    rank: np.ndarray
    """The inverse of `order`."""
    rows: np.ndarray
    """The ranks of each cluster's border, ascending."""
    places: np.ndarray
    """The positions of the same nodes in the parent's front."""
    entries: int
    """The numbers in all panels."""
    stack: int
    """The numbers in the messages that are alive together."""
    largest_panel: int
    widest: int
    """The most nodes in a front."""
    work: float
    """The floating-point operations of the factorisation."""
    given: int = 0
    """How many leading clusters only stand for messages that arrive from elsewhere."""

    @property
    def kept(self) -> int:
        """The number of nodes that are not eliminated."""
        return int(self.clusters[-1]["border"])

    @property
    def lasting_bytes(self) -> int:
        """The memory of the tree, its factor, and the vectors of one solve."""
        return 8 * (self.entries + len(self.rows) + 7 * len(self.order)) + self.clusters.nbytes

    def passing_bytes(self, inverse: bool) -> int:
        """Return the further memory of the inward pass, or of the outward one if `inverse`."""
        return 8 * (self.stack + self.kept**2 + (2 * self.largest_panel if inverse else 0))

    def message(self, stack: np.ndarray, cluster: int) -> np.ndarray:
        """Return a view of a cluster's message in `stack`, of which the upper triangle counts."""
        slot, border = int(self.clusters[cluster]["slot"]), int(self.clusters[cluster]["border"])
        return stack[slot : slot + border * border].reshape(border, border)

    def places_of(self, cluster: int) -> np.ndarray:
        """Return where a cluster's border lies in its parent's front."""
        listed = int(self.clusters[cluster]["listed"])
        return self.places[listed : listed + int(self.clusters[cluster]["border"])]


def analyse(
    indptr: np.ndarray, indices: np.ndarray, elimination: Elimination, kept: np.ndarray
) -> ClusterTree:
    """Merge small clusters, number everything in postorder, and list each cluster's border.

    The nodes `kept` come last, in that order.
    """
    cluster, parent, pivots, border, work, hidden = elimination
    size, pivots = len(cluster), pivots.copy()
    survivor, subtree, number = np.empty((3, len(parent)), np.int32)
    clusters = np.zeros(_amalgamate(parent, pivots, border, survivor, subtree), CLUSTER)
    order, rank, home = np.empty((3, size), np.int32)
    _number(cluster, parent, pivots, border, survivor, subtree, number, clusters, order, rank, home)
    if len(kept):
        order[-len(kept) :], rank[kept] = kept, np.arange(size - len(kept), size)
    seen, count, side = np.empty((3, len(clusters)), np.int32)
    arrays = indptr, indices, clusters, order, rank, home, seen, count
    trace = partial(haltable, _trace_borders, *arrays, long=work > LONG_WORK)
    if hidden:
        # Hubs were hidden from the ordering, so the sizes of the borders must be counted afresh.
        trace(order[:0], order[:0])
    listed, sizes = _lay_out(clusters, side)
    rows, places = np.empty((2, listed + 1), np.int32)
    trace(rows, places)
    return ClusterTree(clusters, order, rank, rows, places, *sizes)


def junction(size: int, pivots: int, borders: list[np.ndarray]) -> ClusterTree:
    """Return the tree of one dense front, which sums messages on the positions `borders`."""
    clusters, count = np.zeros(len(borders) + 1, CLUSTER), len(borders)
    clusters["border"] = [*map(len, borders), size - pivots]
    clusters["parent"], clusters["pivots"][-1] = [count] * count + [-1], pivots
    _, sizes = _lay_out(clusters, np.empty(count + 1, np.int32))
    order = np.arange(size, dtype=np.int32)
    rows = np.concatenate([*borders, order[pivots:]], dtype=np.int32)
    return ClusterTree(clusters, order, order, rows, rows, *sizes, given=count)


@kernel
def _amalgamate(parent: Any, pivots: Any, border: Any, survivor: Any, subtree: Any) -> int:
    # A child that joins its parent pads each of its columns from its own border to the parent's whole front.
    root = len(parent) - 1
    for c in range(root + 1):
        survivor[c], subtree[c] = c, 0
    for c in range(root):
        p, k, b = parent[c], float(pivots[c]), float(border[c])
        front = float(pivots[p]) + border[p]
        padding = k * ((front - b) * (front + b + k + _PER_STORED_ENTRY) + _PER_STORED_ENTRY * pivots[p] / 2)
        # The last two clusters are special: the hubs, if any, and the root.
        if k == 0 or (p < root - 1 and padding < _PER_CLUSTER + _PER_MESSAGE_ENTRY * b * b / 2):
            survivor[c] = p
            pivots[p] += pivots[c]
        else:
            subtree[c] += 1
        subtree[p] += subtree[c]
    subtree[root] += 1
    return subtree[root]


@kernel
def _number(
    cluster: Any,
    parent: Any,
    pivots: Any,
    border: Any,
    survivor: Any,
    subtree: Any,
    number: Any,
    clusters: Any,
    order: Any,
    rank: Any,
    home: Any,
) -> None:
    # From the root down, each subtree takes the highest numbers that are still free below its parent.
    # Once a cluster is numbered, `subtree` holds the highest free number under it.
    root = len(parent) - 1
    for c in range(root, -1, -1):
        if survivor[c] != c:
            survivor[c] = survivor[survivor[c]]
            number[c] = number[survivor[c]]
            continue
        s, above = len(clusters) - 1, -1
        if c < root:
            p = survivor[parent[c]]
            s, above = subtree[p], number[p]
            subtree[p] -= subtree[c]
        number[c], subtree[c] = s, s - 1
        clusters[s].pivots, clusters[s].border, clusters[s].parent = pivots[c], border[c], above
    first = 0
    for s in range(len(clusters)):
        clusters[s].first = subtree[s] = first
        first += clusters[s].pivots
    for i in range(len(cluster)):
        s = number[cluster[i]]
        rank[i], order[subtree[s]], home[subtree[s]] = subtree[s], i, s
        subtree[s] += 1


@kernel
def _lay_out(clusters: Any, side: Any) -> tuple[int, tuple[int, int, int, int, float]]:
    # Two stacks, for clusters of even and of odd depth, let a message be built in place while those of the
    # children are read. The outward pass meets the same lifetimes in reverse.
    listed = entries = largest = widest = 0
    work = 0.0
    for s in range(len(clusters) - 1, -1, -1):
        node = clusters[s]
        node.child = node.sibling = -1
        side[s] = 0
        if node.parent >= 0:
            node.sibling, clusters[node.parent].child = clusters[node.parent].child, s
            side[s] = 1 - side[node.parent]
    here = there = height = 0
    for s in range(len(clusters)):
        node = clusters[s]
        k, b = node.pivots + 0, node.border + 0
        node.listed, node.panel = listed, entries
        listed += b
        entries += k * (k + b)
        largest, widest = max(largest, k * (k + b)), max(widest, k + b)
        work += k * (k * (k / 3 + b) + float(b) * b)
        if s == 0 or side[s] != side[s - 1]:
            here, there = there, here
        node.slot = here
        here += b * b
        height = max(height, here + there)
        if node.child >= 0:
            there = clusters[node.child].slot
    # The second stack grows down from the far end.
    for s in range(len(clusters)):
        if side[s]:
            clusters[s].slot = height - clusters[s].slot - np.int64(clusters[s].border) ** 2
    return listed, (entries, height, largest, widest, work)


@kernel
def _trace_borders(
    halt: Any,
    indptr: Any,
    indices: Any,
    cluster_array: Any,
    order: Any,
    rank: Any,
    home_array: Any,
    seen_array: Any,
    count_array: Any,
    rows: Any,
    places: Any,
) -> None:
    # Node i borders every cluster on the paths from its earlier neighbours up to its own cluster. Taking the
    # nodes in order leaves every list sorted. With no `rows`, only count.
    clusters, home, seen, count = (
        at(cluster_array, 0),
        at(home_array, 0),
        at(seen_array, 0),
        at(count_array, 0),
    )
    root, fill = len(cluster_array) - 1, len(rows) > 0
    for s in range(root + 1):
        seen[s], count[s] = -1, 0
    for i in range(len(order)):
        if halt[0]:
            return
        own, node = home[i], np.uint32(order[i])
        first = record(clusters, own).first
        seen[own] = i
        for k in range(indptr[node], indptr[node + 1]):
            j = rank[indices[k]]
            s = home[j] if j < first else own
            while seen[s] != i:
                current = record(clusters, s)
                p = current.parent
                if fill:
                    place = record(clusters, p).pivots + count[p] - (seen[p] == i)
                    at(rows, current.listed)[count[s]] = i
                    at(places, current.listed)[count[s]] = i - first if p == own else place
                seen[s] = i
                count[s] += 1
                s = p
    if not fill:
        for s in range(root):
            record(clusters, s).border = count[s]
    else:
        kept = record(clusters, root)
        for k in range(kept.border):
            rows[kept.listed + k] = kept.first + k
