"""Gaussian noise w with covariance A, so that A^-1 w is a draw from the field with precision A."""

import math
from typing import Protocol

import numpy as np
import scipy.sparse as sp

from distbp.errors import NotConvergedError
from distbp.gaussian.matrix.blocks import BlockMatrix, links_of
from distbp.gaussian.matrix.rows import Vector
from distbp.gaussian.stopping import spent
from distbp.runtime.block import Block, Step
from distbp.runtime.collectives import allreduce
from distbp.runtime.deadline import LimitReached

_MOST_TERMS = 2**17
_TERMS_UNASKED = 8


class Noise(Protocol):
    """One block's side of the noise."""

    def draw(self, block: Block, seed: list[int]) -> Step[Vector]:
        """Return this block's share of the draw with this `seed`."""


def heed_limits(block: Block) -> Step[None]:
    """Raise `LimitReached` on every block if the call must end."""
    if (yield from spent(block)):
        raise LimitReached("the estimate was stopped in the middle of a draw")


class EdgeNoise:
    """Exact noise for a diagonally dominant matrix.

    Such a matrix is the sum of |a_ij| (e_i +- e_j)(e_i +- e_j)' over its edges, and the diagonal `slack`.
    Both ends of the edges between two blocks draw the same numbers, from a seed that names the pair.
    """

    def __init__(self, block: Block, matrix: BlockMatrix, slack: Vector) -> None:
        edges, held = sp.triu(matrix.own.to_scipy(), 1, format="coo"), np.flatnonzero(slack > 0)
        weights = np.sqrt(np.abs(edges.data))
        ends = np.column_stack([edges.row, edges.col]).ravel()
        values = np.column_stack([weights, np.copysign(weights, edges.data)]).ravel()
        starts = np.concatenate([np.arange(0, len(ends), 2), len(ends) + np.arange(len(held) + 1)])
        parts = np.concatenate([values, np.sqrt(slack[held])]), np.concatenate([ends, held], dtype=np.int32)
        self._root = sp.csc_array((*parts, starts.astype(np.int32)), shape=(matrix.size, len(starts) - 1))
        self._cut = {}
        nodes, ghosts, links = links_of(matrix)
        for neighbour, place in matrix.halo.received.items():
            at = np.flatnonzero((place.start <= ghosts) & (ghosts < place.stop))
            weights = np.sqrt(np.abs(links[at]))
            if neighbour < block.index:
                order = np.argsort(ghosts[at], kind="stable")
                at, weights = at[order], np.copysign(weights, links[at])[order]
            self._cut[neighbour] = nodes[at], weights

    def draw(self, block: Block, seed: list[int]) -> Step[Vector]:
        def normal(neighbour: int, count: int) -> Vector:
            return np.random.default_rng([*seed, 1, *sorted([block.index, neighbour])]).standard_normal(count)

        w = self._root @ normal(block.index, self._root.shape[1])
        for neighbour, (nodes, weights) in self._cut.items():
            np.add.at(w, nodes, weights * normal(neighbour, len(nodes)))
        yield from ()
        return w


class PolynomialNoise:
    """D^1/2 p(B) z, where B = D^-1/2 A D^-1/2 and the Chebyshev series p is close to the square root."""

    def __init__(self, root: Vector, doubled: BlockMatrix, coefficients: Vector) -> None:
        self._root = root
        self._doubled = doubled  # 2 T, where T is B with its spectrum mapped to -1 .. 1
        self._coefficients = coefficients

    @classmethod
    def of(cls, block: Block, matrix: BlockMatrix, least: float, tolerance: float) -> Step["PolynomialNoise"]:
        """Return the noise of relative error `tolerance`, where B has no eigenvalue below `least`."""
        root = np.sqrt(matrix.diagonal)
        sums = (yield from matrix.absolute().times(block, 1 / root)) / root
        greatest = yield from allreduce(block, float(sums.max(initial=0.0)), max)
        stretched = yield from matrix.scaled(block, 2 / math.sqrt(greatest - least) / root)
        shift = np.full(matrix.size, -2 * (greatest + least) / (greatest - least))
        doubled = stretched.with_more_diagonal(np.arange(matrix.size), shift)
        return cls(root, doubled, _square_root_series(least, greatest, tolerance))

    def draw(self, block: Block, seed: list[int]) -> Step[Vector]:
        # Clenshaw's recurrence: u_k = c_k z + 2 T u_k+1 - u_k+2, and the sum is c_0 z + T u_1 - u_2.
        z = np.random.default_rng([*seed, 1, block.index]).standard_normal(len(self._root))
        current, later = np.zeros_like(z), np.zeros_like(z)
        for term, coefficient in enumerate(self._coefficients[:0:-1]):
            if not term % _TERMS_UNASKED:
                yield from heed_limits(block)
            following = yield from self._doubled.times(block, current)
            following -= later
            following += np.multiply(z, coefficient, out=later)
            current, later = following, current
        last = yield from self._doubled.times(block, current)
        return self._root * (self._coefficients[0] * z + last / 2 - later)


def _square_root_series(least: float, greatest: float, tolerance: float) -> Vector:
    from scipy.fft import dct

    # The coefficients fall by a factor of e every sqrt(condition) / 2 terms.
    count = 16 + math.ceil(8 * math.sqrt(greatest / least))
    if count > _MOST_TERMS:
        raise NotConvergedError(
            f"the matrix is too ill-conditioned to draw from ({greatest / least:.0e}); use method='exact'"
        )
    nodes = np.cos(np.pi * (np.arange(count) + 0.5) / count)
    coefficients = dct(np.sqrt(least + (greatest - least) * (nodes + 1) / 2)) / count
    coefficients[0] /= 2
    tails = np.cumsum(np.abs(coefficients[::-1]))[::-1]
    return coefficients[: np.count_nonzero(tails > tolerance * math.sqrt(least))]
