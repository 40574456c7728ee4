"""Whether a matrix needs coarse levels, and of which kind. The blocks vote on what their samples show."""

import math
from typing import Any, NamedTuple

import numpy as np

from distbp.gaussian.accuracy import lightest_patch
from distbp.gaussian.matrix.blocks import BlockMatrix
from distbp.gaussian.matrix.checks import Profile
from distbp.gaussian.matrix.scan import FIRM
from distbp.gaussian.methods.multigrid import survey
from distbp.gaussian.methods.multigrid.trial import Kind, Trial, trial
from distbp.runtime.block import Block, Step
from distbp.runtime.collectives import allreduce

FEW_LOOSE = 0.02
"""With this share of loose rows, the smoother is first tried alone."""
_PATIENCE = 40.0
# Coarse levels shorten a run by about the root of a patch's least eigenvalue times the distance to a tie, and
# must do so by this much times the cycle's work. Far from ties they always do.
_LEAST_GAIN, _FAR = 4.3, 80
_ITERATIONS_PER_DISTANCE = 2.0


class Strategy(NamedTuple):
    """Coarse levels wait until the smoother alone forecasts more than `patience` iterations.

    They are built at once if that is 0, and never if it is infinite. A `c` of 0 leaves it to each node.
    """

    patience: float
    smoothed: bool
    renumbers: bool
    """Whether a scattered numbering is worth mending."""
    c: float
    c_alone: float
    lightest: float
    """The least eigenvalue of any block's patches."""


def choose(block: Block, matrix: BlockMatrix, profile: Profile | None, has_modes: bool) -> Step[Strategy]:
    """Try the smoother alone where the graph expands, few rows are loose, or the light directions are local.

    Without a `profile`, only the first is tested.
    """
    loose = profile.tally.loose / profile.size if profile else 1.0
    # The share of the rows' weight that ties them down is about one over the distance to such a tie, unless
    # the unknowns have different units.
    distance = math.inf
    if profile and not len(matrix.scale):
        distance = profile.size / max(profile.tally.row_sums, 1.0)
    lightest = yield from allreduce(
        block, lightest_patch(matrix.own, matrix.diagonal) if loose else FIRM, min
    )
    firm = loose <= FEW_LOOSE
    expands = not firm and survey.expands(matrix.own)
    found = Trial(Kind.CONSTANT) if firm or expands or has_modes else trial(matrix.own, matrix.diagonal)
    local = not has_modes and distance < min(_FAR, _LEAST_GAIN * found.cycle / math.sqrt(lightest or 1e-300))
    mixed = has_modes or (found.kind is Kind.CONSTANT and found.ratio > 1)
    votes: Any = [True, expands, found.kind is Kind.NOTHING, found.kind is Kind.SMOOTHED, mixed, local]
    nodes, *votes = (yield from allreduce(block, matrix.size * np.array(votes))).tolist()
    expands, useless, smoothed, mixed, local = (2 * vote > nodes for vote in votes)

    # The over-relaxation of a finite c does harm among positive links, and with no long paths.
    c = c_alone = math.inf if expands or (mixed and not useless) else 0.0
    patience = _PATIENCE if expands or firm else 0.0
    if useless or not loose:
        patience = math.inf
    elif local and not expands:
        # Against local directions, the smoother does best as an incomplete factor.
        patience, c_alone = _PATIENCE + _ITERATIONS_PER_DISTANCE * distance, 1.0
    return Strategy(patience, smoothed, not (expands or firm or has_modes), c, c_alone, lightest)
