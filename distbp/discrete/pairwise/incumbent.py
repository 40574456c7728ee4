"""The best assignment so far, which takes from every candidate the patches where that is better."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from distbp.discrete.pairwise.layout import LabelField, LabelScratch, Link
from distbp.discrete.pairwise.search import Trees, compare, decode, energy, resolve_trees
from distbp.runtime.block import Block, Step
from distbp.runtime.collectives import exchange, gather, scatter
from partitioners._core.lanes import Like

# The range of a search round's noise, in typical pairwise costs, is drawn log-uniformly from these.
_NOISE = (3.0, 9.0)
_DESCENTS = 2


class Incumbent:
    """One block's labels. `best` agrees between blocks; `explore` works on a copy whose ghosts stay put."""

    def __init__(
        self,
        block: Block,
        like: Like,
        field: LabelField,
        scratch: LabelScratch,
        links: Mapping[int, Link],
        seed: int,
        attempt: Callable[..., Any],
    ) -> None:
        self._block, self._links, self._field = block, links, field
        self._attempt = attempt
        self._room = like, field, scratch
        self._trees = Trees.make(field, scratch)
        self._random = np.random.default_rng([seed, block.index])
        self._nodes = len(field.indptr) - 1
        self._everyone = np.arange(self._nodes, dtype=np.int32)
        self._decoded = np.full(len(field.label_ptr) - 1, -1, np.int32)
        self._explored: np.ndarray | None = None
        self.best = self._decoded.copy()

    @property
    def labels(self) -> np.ndarray:
        """The best labels of the block's own nodes."""
        return self.best[: self._nodes]

    def resume(self, labels: np.ndarray) -> Step[None]:
        """Start from saved labels."""
        self.labels[:] = labels
        yield from self._share(self.best)

    def improve(self, messages: np.ndarray, reverse: bool) -> Step[float]:
        """Offer what the messages decode to and what exploring found; return the block's energy."""
        decode(*self._room, messages, self._decoded, int(reverse))
        yield from self._share(self._decoded)
        candidate = self._decoded.copy()
        self._descend(candidate, self._everyone[candidate[: self._nodes] != self.labels])
        if self.best[0] < 0:
            yield from self._share(candidate)
            self.best = candidate
        else:
            yield from self._offer(candidate)
        # Whether a block has explored differs under `async`, but all must take the same steps together.
        if self._explored is not None or self._block.count > 1:
            yield from self._offer((self.best if self._explored is None else self._explored).copy())
            self._explored = None
        return energy(self._field, self.best)

    def explore(self, typical_cost: float) -> None:
        """Shake the labels, let them settle, and keep the patches that came out no worse."""
        if self._explored is None:
            self._explored = self.best.copy()
        candidate = self._explored.copy()
        noise = typical_cost * np.exp(self._random.uniform(*np.log(_NOISE)))
        for amount in (noise, *[0.0] * _DESCENTS):
            self._descend(candidate, self._everyone, amount)
        patch, gains = self._compare(self._explored, candidate)
        self._adopt(self._explored, candidate, patch, gains >= 0)

    def _descend(self, labels: np.ndarray, movable: np.ndarray, noise: float = 0.0) -> None:
        seed = int(self._random.integers(1 << 62))
        self._attempt(None, resolve_trees, *self._room, self._trees, labels, movable, noise, seed)

    def _share(self, labels: np.ndarray) -> Step[None]:
        outgoing = {neighbour: labels[link.own] for neighbour, link in self._links.items()}
        for neighbour, theirs in (yield from exchange(self._block, outgoing)).items():
            labels[self._links[neighbour].ghost] = theirs

    def _compare(self, old: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        patch = np.empty(self._nodes, np.int32)
        gains = np.empty(self._nodes)
        return patch, gains[: compare(self._field, old, new, patch, gains, self._trees.fringe)]

    def _adopt(self, old: np.ndarray, new: np.ndarray, patch: np.ndarray, taken: np.ndarray) -> None:
        np.copyto(old[: self._nodes], new[: self._nodes], where=np.append(taken, False)[patch])

    def _offer(self, candidate: np.ndarray) -> Step[None]:
        yield from self._share(candidate)
        patch, gains = self._compare(self.best, candidate)
        if self._block.count > 1:
            yield from self._pool_gains(patch, gains)
        best = self.best.copy()
        self._adopt(best, candidate, patch, gains >= 0)
        yield from self._share(best)
        self.best = best

    def _pool_gains(self, patch: np.ndarray, gains: np.ndarray) -> Step[None]:
        """Give each part of a patch that spans blocks the gain of the whole."""
        index = self._block.index
        outgoing = {neighbour: patch[link.own] for neighbour, link in self._links.items()}
        joints: list[np.ndarray] = [np.empty((2, 0), np.int64)]
        for neighbour, theirs in (yield from exchange(self._block, outgoing)).items():
            both = np.stack([outgoing[neighbour], theirs]).astype(np.int64)
            joints.append(both[:, (both >= 0).all(axis=0)] + [[index << 32], [neighbour << 32]])
        pairs = np.unique(np.concatenate(joints, axis=1), axis=1)
        parts = np.unique(pairs[0])
        shares = yield from gather(self._block, (parts, gains[parts - (index << 32)], pairs))
        gains[parts - (index << 32)] = yield from scatter(self._block, shares and _whole_gains(shares))


def _whole_gains(shares: Sequence[Any]) -> list[np.ndarray]:
    """From each block's parts, their gains and their joints, return the gain of each part's whole patch."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    parts, gains, pairs = (np.concatenate(column, axis=-1) for column in zip(*shares, strict=True))
    if len(parts):
        joined = coo_array((np.ones(pairs.shape[1]), tuple(np.searchsorted(parts, pairs))), (len(parts),) * 2)
        whole = connected_components(joined, directed=False)[1]
        gains = np.bincount(whole, gains)[whole]
    return np.split(gains, np.cumsum([len(share[0]) for share in shares])[:-1])
