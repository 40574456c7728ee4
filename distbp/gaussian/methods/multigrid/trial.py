"""A trial of the aggregates on a few small patches, from which the kind of hierarchy is chosen.

The rate of a two-level cycle goes with the largest ratio of a vector's distance from the coarse space, in the
diagonal's norm, to its energy. See Napov and Notay (2011), "Algebraic analysis of aggregation-based
multigrid".
"""

import math
from enum import Enum
from typing import NamedTuple

import numpy as np

from distbp.gaussian.matrix.rows import EPSILON, Rows, Vector, read_only, spread_out
from distbp.gaussian.methods.multigrid.aggregation import aggregate
from distbp.gaussian.methods.multigrid.interpolation import WEAK
from distbp.gaussian.methods.multigrid.survey import windows
from partitioners._core.breadth_first import ball

_PATCHES, _PATCH_NODES, _POWERS = 3, 300, 5
# With less than this weight of positive links, aggregates are as good as on a Laplacian.
_POSITIVE = 0.02
# Up to this ratio, a K-cycle makes up for an interpolation that is constant on aggregates.
_ADEQUATE = 7.0
# A coarse space is of no use if it leaves this share of a ratio that is at least this large.
_USELESS, _HOPELESS = 0.3, 100.0
# Averaging over more links than these, or on longer rows, fills the coarse matrix in beyond what it gains.
_MOST_LINKS, _LONGEST_ROWS = 5.5, 30


class Kind(Enum):
    """What lies below the finest level."""

    NOTHING = 0
    CONSTANT = 1
    SMOOTHED = 2


class Trial(NamedTuple):
    """The best `kind`, and the ratio that is left with aggregates; 1 if there was no need to measure it."""

    kind: Kind
    ratio: float = 1.0
    kept: float = 0.0
    """The number of aggregates over that of nodes."""

    @property
    def cycle(self) -> float:
        """The work of a K-cycle over that on its finest level."""
        return sum((2 * self.kept) ** depth for depth in range(4))


def trial(rows: Rows, diagonal: Vector) -> Trial:
    """Choose for a block's own rows."""
    positive, links, along_lines = link_counts(rows, diagonal)
    if along_lines:
        return Trial(Kind.SMOOTHED)
    if positive < _POSITIVE or len(diagonal) < _PATCH_NODES // 8:
        return Trial(Kind.CONSTANT)
    ratios = [_ratios(rows, diagonal, root) for root in spread_out(len(diagonal), _PATCHES)]
    alone, ratio, kept = np.median(ratios, axis=0).tolist()
    if ratio > max(_USELESS * alone, _HOPELESS):
        return Trial(Kind.NOTHING, alone)
    cheap = links <= _MOST_LINKS and len(rows.data) <= _LONGEST_ROWS * len(diagonal)
    return Trial(Kind.SMOOTHED if ratio > _ADEQUATE and cheap else Kind.CONSTANT, ratio, kept)


def may_smooth(rows: Rows, diagonal: Vector) -> bool:
    """Say whether `trial` could choose smoothing, from rows that need not be square."""
    positive, links, along_lines = link_counts(rows, diagonal)
    return along_lines or (positive >= _POSITIVE and links <= _MOST_LINKS)


def link_counts(rows: Rows, diagonal: Vector) -> tuple[float, float, bool]:
    """Return the mean weight of a sampled row's positive links, and the number that smoothing would use.

    Also say whether those links mostly form lines, along which smoothing adds next to no entries.
    """
    sample = windows(len(diagonal), 32).ravel()
    lengths = rows.indptr[sample + 1] - rows.indptr[sample]
    sample = sample[(diagonal[sample] > 0) & (lengths > 0) & (lengths <= _PATCH_NODES)]
    if not len(sample):
        return 0.0, 0.0, False
    indptr, _, data = rows.taken(sample)
    starts, own = indptr[:-1].astype(np.intp), diagonal[sample]
    positive = np.add.reduceat(np.maximum(data, 0.0), starts) / own - 1
    lowest = np.minimum(np.minimum.reduceat(data, starts), 0.0)
    links = np.add.reduceat(data < WEAK * np.repeat(lowest, np.diff(indptr)), starts, dtype=np.intp)
    # The smoother alone settles a row that is far from summing to zero.
    balanced = np.abs(np.add.reduceat(data, starts)) < 0.1 * own
    lines = np.count_nonzero(balanced & (links == 2))
    return positive.mean(), links.mean(), bool(lines > 0.7 * max(balanced.sum(), len(sample) / 4))


def _ratios(rows: Rows, diagonal: Vector, root: int) -> tuple[float, float, float]:
    """Return the ratios around `root` with no coarse space and with aggregates, and `Trial.kept`."""
    from scipy.linalg import lapack

    nodes = np.sort(ball(rows.indptr, rows.indices, root, _PATCH_NODES)[:_PATCH_NODES])
    patch, own = rows.among(nodes), read_only(diagonal[nodes], np.float64)
    of, count = aggregate(patch, own, np.zeros(len(nodes)))
    roots = np.sqrt(own)
    scaled = patch.at_unit_diagonal(own)
    scaled.flat[:: len(nodes) + 1] += 1e4 * EPSILON
    factor, failed = lapack.dpotrf(scaled.T, overwrite_a=True, clean=False)
    if failed:
        return 1.0, 1.0, 0.0
    masses = np.bincount(of, own, count + 1)
    masses[count] = math.inf
    vectors, ratios = np.random.default_rng(0).standard_normal((len(nodes), 2)), np.ones(2)
    for _ in range(_POWERS):
        vectors[:, 1] -= roots * (np.bincount(of, roots * vectors[:, 1], count + 1) / masses)[of]
        force = vectors / np.maximum(np.linalg.norm(vectors, axis=0), 1e-300)
        vectors = lapack.dpotrs(factor, force)[0]
        ratios = (force * vectors).sum(axis=0)
    return ratios[0], ratios[1], count / len(nodes)
