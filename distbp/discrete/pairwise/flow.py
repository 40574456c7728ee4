"""The minimum cut of a graph, by augmenting paths between two search trees that are kept and repaired.

Boykov and Kolmogorov, "An experimental comparison of min-cut/max-flow algorithms for energy minimization in
vision" (2004). Here the trees grow by turns, and the first that can grow no more gives the cut.
"""

from typing import NamedTuple

import numpy as np
from numba import uint32

from partitioners._core.jit import kernel

_SOURCE, _SINK, _FREE = range(3)
_ROOT, _ORPHAN = np.uint32(0xFFFFFFFF), np.uint32(0xFFFFFFFE)
# `arc` carries flow between a node and its `parent`. `depth` was true at the augmentation `stamp`.
# `queued` has a bit for each tree.
_NODE = np.dtype(
    [("parent", "u4"), ("arc", "u4"), ("stamp", "u4"), ("depth", "u4"), ("tree", "u2"), ("queued", "u2")],
    align=True,
)
BYTES_PER_NODE, BYTES_PER_EDGE = 56, 36


class FlowGraph(NamedTuple):
    """Edge e is the arc `forward[e]` and its `sister`. `excess` is the source's capacity less the sink's."""

    first: np.ndarray
    head: np.ndarray
    sister: np.ndarray
    forward: np.ndarray
    residual: np.ndarray
    excess: np.ndarray
    nodes: np.ndarray
    queues: np.ndarray  # rings: the active nodes of each tree, and the orphans

    @classmethod
    def of(cls, count: int, ends: np.ndarray) -> "FlowGraph":
        """Lay out the edges between pairs of `ends`. The caller fills `residual` and `excess`."""
        first, arcs = np.zeros(count + 2, np.uint32), np.empty((2, ends.size), np.uint32)
        forward = np.empty(len(ends), np.uint32)
        _link(ends, first, arcs[0], arcs[1], forward)
        room = np.empty(count, _NODE), np.empty((3, 1 << count.bit_length()), np.uint32)
        return cls(first[:-1], arcs[0], arcs[1], forward, np.empty(ends.size), np.empty(count), *room)


@kernel(allocates=False)
def _link(
    ends: np.ndarray, first: np.ndarray, head: np.ndarray, sister: np.ndarray, forward: np.ndarray
) -> None:
    for e in range(len(ends)):
        first[ends[e, 0] + 2] += 1
        first[ends[e, 1] + 2] += 1
    for v in range(2, len(first)):
        first[v] += first[v - 1]
    for e in range(len(ends)):
        v, w = ends[e, 0], ends[e, 1]
        out, back = first[v + 1], first[w + 1]
        first[v + 1] += 1
        first[w + 1] += 1
        head[out], head[back] = w, v
        sister[out], sister[back] = back, out
        forward[e] = out


@kernel(allocates=False, fastmath=False)
def minimum_cut(halt: np.ndarray, graph: FlowGraph, chosen: np.ndarray) -> float:
    """Push the most flow, mark the source's side as `chosen`, and return the flow, which may be inf."""
    first, head, sister, _, residual, excess, nodes, queues = graph
    if halt[0]:
        return 0.0
    flow, mask = _push_directly(graph), uint32(queues.shape[1] - 1)
    source_end = sink_end = source_at = sink_at = 0
    for v in range(len(nodes)):
        node = nodes[v]
        node.parent, node.stamp, node.depth = _ROOT, 0, 0
        node.tree = _SOURCE if excess[v] > 0 else _SINK if excess[v] < 0 else _FREE
        node.queued = 1 << node.tree
        queues[_SOURCE, source_end], queues[_SINK, sink_end] = v, v
        source_end += node.tree == _SOURCE
        sink_end += node.tree == _SINK
    side, now = _SINK, uint32(0)
    while source_at < source_end and sink_at < sink_end and flow < np.inf and not halt[0]:
        side = 1 - side
        v = queues[side, uint32(sink_at if side else source_at) & mask]
        sink_at += side
        source_at += 1 - side
        node, a = nodes[v], first[v]
        node.queued &= 2 - side
        while node.tree == side and a < first[v + 1] and flow < np.inf:
            arc, w = sister[a] if side else a, head[a]
            other = nodes[w]
            if residual[arc] > 0 and other.tree == 1 - side:
                now = uint32(now + 1)
                amount, orphans = _augment(graph, arc)
                flow += amount
                source_end, sink_end = _adopt(graph, orphans, now, source_end, sink_end)
                continue
            a = uint32(a + 1)
            if residual[arc] > 0 and (
                other.tree == _FREE or (other.stamp <= node.stamp and other.depth > node.depth + 1)
            ):
                if other.tree == _FREE and not other.queued >> side & 1:
                    other.queued |= 1 << side
                    queues[side, uint32(sink_end if side else source_end) & mask] = w
                    sink_end += side
                    source_end += 1 - side
                other.tree, other.parent, other.arc = side, v, arc
                other.stamp, other.depth = node.stamp, node.depth + 1
    for v in range(len(nodes)):
        chosen[v] = nodes[v].tree == _SOURCE if source_at == source_end else nodes[v].tree != _SINK
    return flow


@kernel(allocates=False, fastmath=False, internal=True)
def _push_directly(graph: FlowGraph) -> float:
    # Paths of one edge need no tree.
    first, head, sister, _, residual, excess, _, _ = graph
    flow = 0.0
    for v in range(len(excess)):
        if excess[v] > 0:
            for a in range(first[v], first[v + 1]):
                amount = min(excess[v], residual[a], -excess[head[a]])
                if amount > 0:
                    flow += amount
                    excess[v] -= amount
                    excess[head[a]] += amount
                    residual[a] -= amount
                    residual[sister[a]] += amount
    return flow


@kernel(allocates=False, fastmath=False, internal=True)
def _augment(graph: FlowGraph, bridge: int) -> tuple[float, int]:
    # Returns the flow along the path through `bridge`, and the number of orphans that it made.
    _, head, sister, _, residual, excess, nodes, queues = graph
    amount, orphans = residual[bridge], 0
    for side in range(2):
        v = head[bridge] if side else head[sister[bridge]]
        while nodes[v].parent != _ROOT:
            amount = min(amount, residual[nodes[v].arc])
            v = nodes[v].parent
        amount = min(amount, abs(excess[v]))
    residual[bridge] -= amount
    residual[sister[bridge]] += amount
    for side in range(2):
        v = head[bridge] if side else head[sister[bridge]]
        while v != _ROOT:
            parent, arc = nodes[v].parent, nodes[v].arc
            if parent == _ROOT:
                excess[v] += amount if side else -amount
                left = excess[v]
            else:
                residual[sister[arc]] += amount
                residual[arc] -= amount
                left = residual[arc]
            if left == 0:
                nodes[v].parent, queues[2, orphans] = _ORPHAN, v
                orphans += 1
            v = parent
    # Those nearest to a root go first.
    for k in range(orphans // 2):
        queues[2, k], queues[2, orphans - 1 - k] = queues[2, orphans - 1 - k], queues[2, k]
    return amount, orphans


@kernel(allocates=False, fastmath=False, internal=True)
def _adopt(graph: FlowGraph, orphans: int, now: int, source_end: int, sink_end: int) -> tuple[int, int]:
    # Gives each orphan the shallowest parent that still reaches a root, or frees it.
    first, head, sister, _, residual, _, nodes, queues = graph
    mask, at = uint32(queues.shape[1] - 1), 0
    while at < orphans:
        v = queues[2, uint32(at) & mask]
        at += 1
        node = nodes[v]
        side, least, parent = node.tree, 1 << 40, _ORPHAN
        for a in range(first[v], first[v + 1]):
            w, arc = head[a], uint32(a) if side else sister[a]
            if nodes[w].tree != side or not residual[arc] > 0:
                continue
            depth, u = 0, w
            while nodes[u].stamp != now and nodes[u].parent < _ORPHAN:
                u = nodes[u].parent
                depth += 1
            if nodes[u].parent == _ORPHAN:
                continue
            if nodes[u].stamp != now:
                nodes[u].stamp, nodes[u].depth = now, 0
            depth += nodes[u].depth
            if depth < least:
                least, parent, node.arc = depth, w, arc
            while nodes[w].stamp != now:
                nodes[w].stamp, nodes[w].depth = now, depth
                w = nodes[w].parent
                depth -= 1
        if parent != _ORPHAN:
            node.parent, node.stamp, node.depth = parent, now, least + 1
            continue
        node.tree = _FREE
        for a in range(first[v], first[v + 1]):
            other = nodes[head[a]]
            if other.tree != side:
                continue
            if residual[uint32(a) if side else sister[a]] > 0 and not other.queued >> side & 1:
                other.queued |= 1 << side
                queues[side, uint32(sink_end if side else source_end) & mask] = head[a]
                sink_end += side
                source_end += 1 - side
            if other.parent == v:
                other.parent, queues[2, uint32(orphans) & mask] = _ORPHAN, head[a]
                orphans += 1
    return source_end, sink_end
