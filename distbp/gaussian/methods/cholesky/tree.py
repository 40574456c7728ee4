"""Symbolic analysis: the supernode tree of an elimination order, and where its numbers will live.

Small supernodes are merged as in Ashcraft and Grimes (1989), "The influence of relaxed supernode partitions
on the multifrontal method".
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from partitioners._core.interruption import haltable
from partitioners._core.jit import kernel
from partitioners._core.pointers import at, record
from partitioners.ordering.minimum_degree import AssemblyTree

# A supernode's *front* is its pivots, numbered from `first`, followed by its `updates` update rows, which
# `rows` and `places` list from `listed` on. Its `panel` holds the front's pivot columns, and `slot` its
# message to the parent. Both are column-major. The children are `child`, that one's `sibling`, and so on.
_SMALL = ("first", "pivots", "updates", "parent", "child", "sibling")
SUPERNODE = np.dtype(
    [(name, np.int32) for name in _SMALL] + [(name, np.int64) for name in ("listed", "panel", "slot")],
    align=True,
)

# Rough costs in floating-point operations, which decide when padding with zeros beats passing a message.
_PER_SUPERNODE, _PER_STORED_ENTRY, _PER_MESSAGE_ENTRY = 600.0, 40.0, 12.0
LONG_WORK = 2e9
"""The operations from which a pass takes long enough to need a way to stop it."""


class SupernodeTree(NamedTuple):
    """Supernodes in postorder. The root's update rows are the nodes that stay; they are numbered last."""

    supernodes: np.ndarray
    order: np.ndarray
    """The nodes in their order of elimination."""
    rank: np.ndarray
    """The inverse of `order`."""
    rows: np.ndarray
    """The ranks of each supernode's update rows, ascending."""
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
    """How many leading supernodes only stand for messages that arrive from elsewhere."""

    @property
    def kept(self) -> int:
        """The number of nodes that are not eliminated."""
        return int(self.supernodes[-1]["updates"])

    @property
    def lasting_bytes(self) -> int:
        """The memory of the tree, its factor, and the vectors of one solve."""
        return 8 * (self.entries + len(self.rows) + 7 * len(self.order)) + self.supernodes.nbytes

    def passing_bytes(self, inverse: bool) -> int:
        """Return the further memory of the inward pass, or of the outward one if `inverse`."""
        return 8 * (self.stack + self.kept**2 + (2 * self.largest_panel if inverse else 0))

    def message(self, stack: np.ndarray, supernode: int) -> np.ndarray:
        """Return a view of a supernode's message in `stack`, of which the upper triangle counts."""
        slot, updates = int(self.supernodes[supernode]["slot"]), int(self.supernodes[supernode]["updates"])
        return stack[slot : slot + updates * updates].reshape(updates, updates)

    def places_of(self, supernode: int) -> np.ndarray:
        """Return where a supernode's update rows lie in its parent's front."""
        listed = int(self.supernodes[supernode]["listed"])
        return self.places[listed : listed + int(self.supernodes[supernode]["updates"])]


class Storage(NamedTuple):
    """What a pass works on: the factor, the messages, and each rank's place in the last front."""

    panels: np.ndarray
    stack: np.ndarray
    position: np.ndarray


class _Merging(NamedTuple):
    """For each supernode of the ordering: its shape, what it joins, and its place in postorder."""

    parent: np.ndarray
    pivots: np.ndarray
    updates: np.ndarray
    survivor: np.ndarray
    subtree: np.ndarray
    number: np.ndarray


class _Ordering(NamedTuple):
    """`order` and `rank` as in the tree, and the supernode that eliminates each rank."""

    order: np.ndarray
    rank: np.ndarray
    home: np.ndarray


def analyse(
    indptr: np.ndarray, indices: np.ndarray, elimination: AssemblyTree, kept: np.ndarray
) -> SupernodeTree:
    """Merge small supernodes, number everything in postorder, and list each supernode's update rows.

    The nodes `kept` come last, in that order.
    """
    supernode, parent, pivots, updates, work, hidden = elimination
    size = len(supernode)
    merging = _Merging(parent, pivots.copy(), updates, *np.empty((3, len(parent)), np.int32))
    supernodes = np.zeros(_amalgamate(merging), SUPERNODE)
    order, rank, _ = ordering = _Ordering(*np.empty((3, size), np.int32))
    _number(supernode, merging, supernodes, ordering)
    if len(kept):
        order[-len(kept) :] = kept
        rank[kept] = np.arange(size - len(kept), size)
    scratch = np.empty((2, len(supernodes)), np.int32)
    arrays = (indptr, indices), supernodes, ordering, scratch
    trace = partial(haltable, _trace_update_rows, *arrays, long=work > LONG_WORK)
    if hidden:
        # Hubs were hidden from the ordering, so the update rows must be counted afresh.
        trace(np.empty((2, 0), np.int32))
    listed, sizes = _lay_out(supernodes, scratch[0])
    rows, places = lists = np.empty((2, listed + 1), np.int32)
    trace(lists)
    return SupernodeTree(supernodes, order, rank, rows, places, *sizes)


def separator_front(size: int, pivots: int, children: list[np.ndarray]) -> SupernodeTree:
    """Return the tree of one dense front, which sums messages on the positions in `children`."""
    count = len(children)
    supernodes = np.zeros(count + 1, SUPERNODE)
    supernodes["updates"] = [*map(len, children), size - pivots]
    supernodes["parent"] = [count] * count + [-1]
    supernodes["pivots"][-1] = pivots
    _, sizes = _lay_out(supernodes, np.empty(count + 1, np.int32))
    order = np.arange(size, dtype=np.int32)
    rows = np.concatenate([*children, order[pivots:]], dtype=np.int32)
    return SupernodeTree(supernodes, order, order, rows, rows, *sizes, given=count)


@kernel(allocates=False)
def _amalgamate(merging: _Merging) -> int:
    # A child that joins its parent pads each of its columns from its update rows to the parent's whole front.
    parent, pivots, updates, survivor, subtree, _ = merging
    root = len(parent) - 1
    for c in range(root + 1):
        survivor[c], subtree[c] = c, 0
    for c in range(root):
        p, k, b = parent[c], float(pivots[c]), float(updates[c])
        front = float(pivots[p]) + updates[p]
        padding = k * ((front - b) * (front + b + k + _PER_STORED_ENTRY) + _PER_STORED_ENTRY * pivots[p] / 2)
        # The last two supernodes are special: the hubs, if any, and the root.
        if k == 0 or (p < root - 1 and padding < _PER_SUPERNODE + _PER_MESSAGE_ENTRY * b * b / 2):
            survivor[c] = p
            pivots[p] += pivots[c]
        else:
            subtree[c] += 1
        subtree[p] += subtree[c]
    subtree[root] += 1
    return subtree[root]


@kernel(allocates=False)
def _number(supernode: Any, merging: _Merging, supernodes: Any, ordering: _Ordering) -> None:
    # From the root down, each subtree takes the highest numbers that are still free below its parent.
    # Once a supernode is numbered, `subtree` holds the highest free number under it.
    parent, pivots, updates, survivor, subtree, number = merging
    order, rank, home = ordering
    root = len(parent) - 1
    for c in range(root, -1, -1):
        if survivor[c] != c:
            survivor[c] = survivor[survivor[c]]
            number[c] = number[survivor[c]]
            continue
        s, above = len(supernodes) - 1, -1
        if c < root:
            p = survivor[parent[c]]
            s, above = subtree[p], number[p]
            subtree[p] -= subtree[c]
        number[c], subtree[c] = s, s - 1
        supernodes[s].pivots, supernodes[s].updates, supernodes[s].parent = pivots[c], updates[c], above
    first = 0
    for s in range(len(supernodes)):
        supernodes[s].first = subtree[s] = first
        first += supernodes[s].pivots
    for i in range(len(supernode)):
        s = number[supernode[i]]
        rank[i], order[subtree[s]], home[subtree[s]] = subtree[s], i, s
        subtree[s] += 1


@kernel(allocates=False)
def _lay_out(supernodes: Any, side: Any) -> tuple[int, tuple[int, int, int, int, float]]:
    # Two stacks, for supernodes of even and of odd depth, let a message be built in place while those of the
    # children are read. The outward pass meets the same lifetimes in reverse.
    listed = entries = largest = widest = 0
    work = 0.0
    for s in range(len(supernodes) - 1, -1, -1):
        node = supernodes[s]
        node.child = node.sibling = -1
        side[s] = 0
        if node.parent >= 0:
            node.sibling, supernodes[node.parent].child = supernodes[node.parent].child, s
            side[s] = 1 - side[node.parent]
    here = there = height = 0
    for s in range(len(supernodes)):
        node = supernodes[s]
        k, b = node.pivots + 0, node.updates + 0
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
            there = supernodes[node.child].slot
    # The second stack grows down from the far end.
    for s in range(len(supernodes)):
        if side[s]:
            supernodes[s].slot = height - supernodes[s].slot - np.int64(supernodes[s].updates) ** 2
    return listed, (entries, height, largest, widest, work)


@kernel(allocates=False)
def _trace_update_rows(
    halt: Any, pattern: Any, supernode_array: Any, ordering: _Ordering, work: Any, lists: Any
) -> None:
    # Node i is an update row of every supernode on the paths from its earlier neighbours up to its own.
    # Taking the nodes in order leaves every list sorted. `lists` is `rows` and `places`, or empty to count.
    indptr, indices = pattern
    order, rank = ordering.order, ordering.rank
    supernodes = at(supernode_array, 0)
    home = at(ordering.home, 0)
    seen, count = at(work, 0), at(work, work.shape[1])
    rows, places = at(lists, 0), at(lists, lists.shape[1])
    root = len(supernode_array) - 1
    fill = lists.shape[1] > 0
    for s in range(root + 1):
        seen[s], count[s] = -1, 0
    for i in range(len(order)):
        if halt[0]:
            return
        own, node = home[i], np.uint32(order[i])
        first = record(supernodes, own).first
        seen[own] = i
        for k in range(indptr[node], indptr[node + 1]):
            j = rank[indices[k]]
            s = home[j] if j < first else own
            while seen[s] != i:
                current = record(supernodes, s)
                p = current.parent
                if fill:
                    place = record(supernodes, p).pivots + count[p] - (seen[p] == i)
                    at(rows, current.listed)[count[s]] = i
                    at(places, current.listed)[count[s]] = i - first if p == own else place
                seen[s] = i
                count[s] += 1
                s = p
    if not fill:
        for s in range(root):
            record(supernodes, s).updates = count[s]
    else:
        kept = record(supernodes, root)
        for k in range(kept.updates):
            rows[kept.listed + k] = kept.first + k
