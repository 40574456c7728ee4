"""Cut a pairwise model into pieces, and lay a piece out as the flat arrays that the kernels read."""

from typing import Any, NamedTuple

import numpy as np

from distbp.discrete.model.factors import copy_spans
from distbp.discrete.pairwise.model import PairwiseModel
from distbp.discrete.pairwise.terms import PAD, TABLE, Coupling
from partitioners._core.grouping import group_by, groups
from partitioners._core.segments import distinct, lengths, pointers, read_only, spans


class ModelPiece(NamedTuple):
    """What a block is sent. Its nodes are numbered in sweep order and then its ghosts; cut edges come first.

    `ends` holds each edge's earlier and later node, and `coupling` is turned to match.
    """

    nodes: np.ndarray  # global ids
    edges: np.ndarray  # global ids
    across: np.ndarray  # the other block of each cut edge, ascending
    ends: np.ndarray
    label_counts: np.ndarray
    costs: np.ndarray
    coupling: Coupling
    c: np.ndarray | None  # per edge, or None for the weights of monotonic chains


class LabelField(NamedTuple):
    """A piece in adjacency form. Half-edge 2e is edge e seen from its earlier node, 2e + 1 from the later.

    Edge e owns ``messages[message_ptr[e]:message_ptr[e + 1]]``. The message to its earlier node is at the
    front and the other at the back; they overlap where only the newest is needed.
    """

    label_ptr: np.ndarray
    costs: np.ndarray  # as bytes, so that one compilation serves all their types
    cost_size: int
    indptr: np.ndarray
    neighbours: np.ndarray
    halves: np.ndarray
    c: np.ndarray
    message_ptr: np.ndarray
    weights: np.ndarray
    tables: np.ndarray
    table_start: np.ndarray  # by half-edge & table_mask
    table_mask: int
    kind: int
    reach: int
    ragged: bool
    penalty: float


class LabelScratch(NamedTuple):
    """Room for one node's vectors. `cavity` and `spread` have a margin of PAD infinities on each side."""

    belief: np.ndarray
    fresh: np.ndarray
    cavity: np.ndarray
    spread: np.ndarray
    apex: np.ndarray
    takeover: np.ndarray
    changes: np.ndarray

    @classmethod
    def make(cls, field: LabelField, dtype: Any) -> "LabelScratch":
        labels, degree = lengths(field.label_ptr).max(initial=1), lengths(field.indptr).max(initial=0)
        room = -(-labels // PAD) * PAD
        plain = aligned_zeros(2 * room, dtype).reshape(2, -1)
        margined = aligned_zeros(2 * (room + 2 * PAD), dtype).reshape(2, -1)
        margined[:] = np.inf
        return cls._make([*plain, *margined, np.empty(labels, np.int64), np.empty(labels), np.empty(degree)])


def aligned_zeros(size: int, dtype: Any) -> np.ndarray:
    """Return zeros that begin on a cache line."""
    room = np.zeros(size + 64 // np.dtype(dtype).itemsize, dtype)
    return room[-room.ctypes.data % 64 // room.itemsize :][:size]


class Link(NamedTuple):
    """The cut edges towards one block, in an order that both blocks share."""

    sent: np.ndarray  # places in `messages`
    received: np.ndarray
    received_ptr: np.ndarray  # where each edge begins in `received`
    own: np.ndarray  # each edge's node here
    ghost: np.ndarray
    later: np.ndarray  # whether the node here is the edge's later one


class ModelPieces:
    """The pieces of a model, each made when it is asked for."""

    def __init__(
        self, model: PairwiseModel, order: np.ndarray | None, assignment: np.ndarray, c: np.ndarray | None
    ) -> None:
        self._model, self._assignment, self._c = model, assignment, c
        count = int(assignment.max()) + 1
        order = np.arange(model.n_variables, dtype=np.int32) if order is None else order
        self._rank = np.empty_like(order)
        self._rank[order] = np.arange(len(order), dtype=order.dtype)
        self._local = np.empty(len(order), np.int32)
        self._nodes = [order[group] for group in groups(assignment[order], count)]
        self._ends = groups(assignment[model.edges].reshape(-1), count) if count > 1 else None

    def __getitem__(self, block: int) -> ModelPiece:
        model, nodes = self._model, self._nodes[block]
        edges, across, ghosts = self._edges(block)
        ends = model.edges.take(edges, axis=0)
        turned = self._rank[ends[:, 0]] > self._rank[ends[:, 1]]
        ends[turned] = ends[turned, ::-1]
        known = np.concatenate([nodes, ghosts])
        self._local[known] = np.arange(len(known), dtype=np.int32)
        counts = (model.label_ptr[known + 1] - model.label_ptr[known]).astype(np.int32)
        ends = self._local[ends]
        coupling = _part_of(model.coupling, edges, turned, counts, ends)
        c = None if self._c is None else self._c[edges]
        return ModelPiece(nodes, edges, across, ends, counts, self._costs(nodes), coupling, c)

    def _edges(self, block: int) -> tuple[np.ndarray, ...]:
        """Return the block's edges, the block across each cut one, and the ghosts."""
        if self._ends is None:
            return np.arange(len(self._model.edges), dtype=np.int32), *np.empty((2, 0), np.int32)
        here = self._ends[block]
        far = self._model.edges.reshape(-1)[here ^ 1]
        other = self._assignment[far]
        cut = np.flatnonzero(other != block)
        cut = cut[np.argsort(other[cut], kind="stable")]
        inner = here[(other == block) & (here & 1 == 0)]
        return np.concatenate([here[cut], inner]) >> 1, other[cut], distinct(far[cut])

    def _costs(self, nodes: np.ndarray) -> np.ndarray:
        ptr, costs = self._model.label_ptr, self._model.costs
        if (lengths(nodes) == 1).all():
            return costs[ptr[nodes[0]] : ptr[nodes[-1] + 1]]
        if self._model.ragged:
            return costs[spans(ptr[nodes], ptr[nodes + 1] - ptr[nodes])]
        return costs.reshape(len(ptr) - 1, -1).take(nodes, axis=0).reshape(-1)


def _part_of(
    coupling: Coupling, edges: np.ndarray, turned: np.ndarray, counts: np.ndarray, ends: np.ndarray
) -> Coupling:
    coupling = coupling._replace(weights=coupling.weights[edges])
    if coupling.kind != TABLE or (len(coupling.starts) == 1 and not turned.any()):
        return coupling
    shared = len(coupling.starts) == 1
    starts = coupling.starts[np.zeros_like(edges) if shared else edges]
    starts[turned] = starts[turned, ::-1]
    if shared or len(edges) == len(coupling.starts):
        return coupling._replace(starts=starts)
    sizes = counts[ends].prod(axis=1).repeat(2)
    ptr = pointers(sizes)
    tables = np.empty(ptr[-1])
    copy_spans(coupling.tables, starts.reshape(-1), tables, ptr, sizes.astype(np.int64))
    return coupling._replace(tables=tables, starts=ptr[:-1].reshape(-1, 2))


def lay_out(piece: ModelPiece, paired: bool, penalty: float) -> LabelField:
    """Return a piece's field. Unless `paired`, an edge inside the block stores only its newest message."""
    coupling = piece.coupling
    counts = piece.label_counts
    at = piece.ends.reshape(-1)
    indptr, halves = _adjacency(piece)
    return LabelField(
        label_ptr=pointers(counts),
        costs=read_only(piece.costs.view(np.uint8)),
        cost_size=piece.costs.itemsize,
        indptr=indptr,
        neighbours=at[halves ^ 1].view(np.uint32),
        halves=halves,
        c=_chain_weights(piece, indptr) if piece.c is None else piece.c.astype(np.float32)[halves >> 1],
        message_ptr=_message_ptr(piece, paired),
        weights=coupling.weights,
        tables=np.concatenate([coupling.tables, np.zeros(PAD)]),
        table_start=coupling.starts.reshape(-1),
        table_mask=1 if len(coupling.starts) == 1 else -1,
        kind=coupling.kind,
        reach=coupling.reach,
        ragged=bool(counts.min() != counts.max()),
        penalty=float(penalty),
    )


def _adjacency(piece: ModelPiece) -> tuple[np.ndarray, np.ndarray]:
    """Return where each own node's half-edges begin, and the half-edges."""
    indptr, halves = group_by(piece.ends.reshape(-1), len(piece.label_counts))
    indptr = indptr[: len(piece.nodes) + 1]
    return indptr, halves[: indptr[-1]]


def _chain_weights(piece: ModelPiece, indptr: np.ndarray) -> np.ndarray:
    # A node lies on as many monotonic chains as it has earlier or later neighbours, whichever are more.
    degrees = lengths(indptr)
    later = np.bincount(piece.ends[:, 0], minlength=len(degrees))[: len(degrees)]
    return (1 / np.maximum(later, degrees - later).clip(1)).astype(np.float32).repeat(degrees)


def _message_ptr(piece: ModelPiece, paired: bool) -> np.ndarray:
    first, second = (piece.label_counts[end] for end in piece.ends.T)
    room = np.maximum(first, second)
    both = slice(None if paired else len(piece.across))
    room[both] = first[both] + second[both]
    return pointers(room)


def message_places(
    piece: ModelPiece, field: LabelField, edges: np.ndarray, later: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return the start and size of the message into the `later` or else the earlier node of each edge."""
    sizes = piece.label_counts[piece.ends[edges, later]]
    return field.message_ptr[edges + later] - later * sizes, sizes


def links(piece: ModelPiece, field: LabelField) -> dict[int, Link]:
    """Return the link to each neighbouring block."""
    found = {}
    blocks, firsts, counts = np.unique(piece.across, return_index=True, return_counts=True)
    for block, first, count in zip(blocks.tolist(), firsts, counts, strict=True):
        edges = np.arange(first, first + count)
        later = (piece.ends[edges, 1] < len(piece.nodes)).astype(np.intp)
        starts, sizes = message_places(piece, field, edges, later)
        found[block] = Link(
            sent=spans(*message_places(piece, field, edges, 1 - later)),
            received=spans(starts, sizes),
            received_ptr=pointers(sizes)[:-1],
            own=piece.ends[edges, later],
            ghost=piece.ends[edges, 1 - later],
            later=later == 1,
        )
    return found
