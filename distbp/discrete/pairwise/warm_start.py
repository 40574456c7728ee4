"""First messages for a grid, from the same problem on ever coarser grids.

A sweep carries evidence only a short way against its direction, so from zero messages large smooth regions
take hundreds of sweeps to settle. On a grid whose points stand for 2 x 2 cells they take a few.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from distbp.discrete.pairwise.layout import LabelField, LabelScratch, ModelPiece, aligned_zeros, lay_out
from distbp.discrete.pairwise.messages import cost
from distbp.discrete.pairwise.sweeps import BACKWARD, FORWARD, OVERWRITE, ordered_pass
from distbp.discrete.pairwise.terms import PAD
from partitioners._core.jit import kernel
from partitioners._core.lanes import Like, least, load, load_packed, splat, store
from partitioners._core.segments import distinct

_COARSEST = 1000
_FIRST_SWEEPS, _MOST_SWEEPS = 6, 24
# A c a little above the tree-reweighted one settles regions much sooner; far above, it freezes wrong ones.
_COARSE_BOOST = 1.1
FINE_BOOST, BOOSTED_SWEEPS = 1.16, 10


def boosted(field: LabelField, factor: float) -> LabelField:
    """Return the field with c moved towards plain min-sum."""
    return field._replace(c=np.minimum(field.c * np.float32(factor), 1))


def first_messages(
    like: Like,
    piece: ModelPiece,
    field: LabelField,
    shape: tuple[int, ...] | None,
    out_of_time: Callable[[], bool],
    attempt: Callable[..., Any],
    sweeps: int = _FIRST_SWEEPS,
) -> np.ndarray:
    """Return messages for a block of a grid of this `shape` whose edges share one table; with none, zeros."""
    dtype = type(like[0])
    # Whole vectors are read, which may run past the last message.
    messages = aligned_zeros(field.message_ptr[-1] + PAD, dtype)
    if shape is None or len(piece.nodes) <= _COARSEST or len(piece.edges) < len(piece.nodes) or out_of_time():
        return messages
    coarse_shape = tuple((side + 1) // 2 for side in shape)
    # The coarse costs borrow the room of the messages, which are not needed until those have been used.
    coarse, source = _coarsened(like, piece, field, shape, coarse_shape, messages)
    coarse_field = boosted(lay_out(coarse, False, field.penalty), _COARSE_BOOST)
    found = first_messages(
        like, coarse, coarse_field, coarse_shape, out_of_time, attempt, min(2 * sweeps, _MOST_SWEEPS)
    )
    scratch = LabelScratch.make(coarse_field, dtype)
    for towards in (FORWARD, BACKWARD) * sweeps:
        if towards == FORWARD and out_of_time():
            break
        attempt(0.0, ordered_pass, like, coarse_field, scratch, found, found, towards, OVERWRITE)
    coarse.costs[:] = 0
    _interpolate(like, field, int(piece.label_counts[0]), source, coarse.coupling.weights, found, messages)
    return messages


def _coarsened(
    like: Like,
    piece: ModelPiece,
    field: LabelField,
    shape: tuple[int, ...],
    coarse_shape: tuple[int, ...],
    room: np.ndarray,
) -> tuple[ModelPiece, np.ndarray]:
    """Return the cells' piece, and for each edge the coarse one that leaves its cell that way, or -1."""
    points = [place.astype(np.int32) for place in np.unravel_index(piece.nodes, shape)]
    cell = np.ravel_multi_index([place // 2 for place in points], coarse_shape)
    cells = distinct(cell)
    cell = np.searchsorted(cells, cell).astype(np.int32)
    cut = len(piece.across)
    labels = int(piece.label_counts[0])
    first, second = piece.ends[cut:].T
    way = cell[first] * len(shape)
    for axis in range(1, len(shape)):
        way[points[axis][first] != points[axis][second]] += axis
    leaving = cell[first] != cell[second]
    target = np.full(len(cells) * len(shape), -1, np.int32)
    target[way[leaving]] = cell[second[leaving]]
    ways = np.flatnonzero(target >= 0)
    ends = np.stack([ways // len(shape), target[ways]], axis=1).astype(np.int32)
    weights = np.bincount(way[leaving], piece.coupling.weights[cut:][leaving], len(target))[ways].astype(
        float
    )
    target[ways] = np.arange(len(ways))
    costs = room[: len(cells) * labels]
    _sum_costs(like, field, labels, cell, costs)
    coupling = piece.coupling._replace(weights=weights)
    coarse = ModelPiece(
        cells, ways, piece.across[:0], ends, np.full(len(cells), labels), costs, coupling, None
    )
    return coarse, np.concatenate([np.full(cut, -1, np.int32), target[way]])


@kernel(allocates=False)
def _sum_costs(like: Like, f: LabelField, labels: int, cell: np.ndarray, out: np.ndarray) -> None:
    # Softened, since the points of a cell may have no allowed label in common.
    whole = labels - labels % len(like)
    for i in range(len(cell)):
        start, at = i * labels, cell[i] * labels
        for k in range(0, whole, len(like)):
            costs = least(load_packed(like, f.costs, f.cost_size, start + k), splat(like, f.penalty))
            store(out, at + k, load(like, out, at + k) + costs)
        for k in range(whole, labels):
            out[at + k] += min(cost(f, start + k), f.penalty)


@kernel(allocates=False)
def _interpolate(
    like: Like,
    f: LabelField,
    labels: int,
    source: np.ndarray,
    coarse_weights: np.ndarray,
    coarse: np.ndarray,
    messages: np.ndarray,
) -> None:
    # M_e = M_source(e) w_e / w_source(e)
    for e in range(len(source)):
        if source[e] >= 0 and coarse_weights[source[e]] > 0:
            share = splat(like, min(1.0, f.weights[e] / coarse_weights[source[e]]))
            for chunk in range(0, labels, len(like)):
                k = min(chunk, labels - len(like))
                store(messages, f.message_ptr[e] + k, share * load(like, coarse, source[e] * labels + k))
