"""Fits the messages of a tree into less room, by computing some of them again on the way out.

The clusters are halved until each part's own messages fit. Only the messages between two halves are kept
meanwhile, so the room grows with the logarithm of a chain's length, and each halving costs half an inward
pass. See Binder, Murphy and Russell, "Space-efficient inference in dynamic probabilistic networks" (1997).
"""

from typing import NamedTuple

import numpy as np

_MOST_HALVINGS = 12


class Leg(NamedTuple):
    """Clusters whose messages are computed `again`, and those that then send outward."""

    again: np.ndarray
    outward: np.ndarray


class Recomputation(NamedTuple):
    """The outward pass in `legs`. A cluster's message starts at its offset in `length` values, or -1."""

    legs: list[Leg]
    offsets: np.ndarray
    length: int


def arrange(clusters: np.ndarray, parent: np.ndarray, sizes: np.ndarray, room: float) -> Recomputation | None:
    """Lay out the messages among these ascending `clusters` in `room` values, or return None if none fit.

    `parent` and `sizes` cover the whole tree. A message that leaves the clusters gets no offset.
    """
    receiver = np.searchsorted(clusters, parent[clusters])
    receiver[~np.isin(parent[clusters], clusters)] = len(clusters)
    offsets, own = np.full(len(parent), -1), sizes[clusters]
    legs: list[Leg] = []

    def place(senders: np.ndarray, base: int) -> int:
        offsets[clusters[senders]] = base + np.cumsum(own[senders]) - own[senders]
        return base + int(own[senders].sum())

    def inner(start: int, stop: int) -> np.ndarray:
        return start + np.flatnonzero(receiver[start:stop] < stop)

    def fit(start: int, stop: int, base: int, again: np.ndarray, halvings: int) -> bool:
        senders = inner(start, stop)
        if place(senders, base) <= room:
            legs.append(Leg(again, clusters[start:stop][::-1].copy()))
            return True
        if halvings == _MOST_HALVINGS or base > room:
            return False
        middle = start + _cut(senders - start, receiver[senders] - start, own[senders], stop - start)
        base = place(senders[(senders < middle) & (receiver[senders] >= middle)], base)
        return fit(middle, stop, base, again, halvings + 1) and fit(
            start, middle, base, clusters[inner(start, middle)], halvings + 1
        )

    if not fit(0, len(clusters), 0, clusters[:0], 0):
        return None
    return Recomputation(legs, offsets, int((offsets + sizes)[offsets >= 0].max(initial=0)))


def _cut(senders: np.ndarray, receivers: np.ndarray, sizes: np.ndarray, count: int) -> int:
    """Return the number of clusters in the first half: about half by size, with few values to keep."""
    sent = np.bincount(senders, sizes, count).cumsum()[:-1]
    kept = sent - np.bincount(receivers, sizes, count).cumsum()[:-1]
    return 1 + int(np.argmin(kept + np.abs(sent - sent[-1] / 2) / 4))
