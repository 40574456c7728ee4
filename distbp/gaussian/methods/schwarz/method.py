"""`method="async-multilevel"`: overlapping Schwarz with a coarse problem, and multigrid on each region.

Asynchronous two-level Schwarz methods go back to Glusa, Boman, Chow, Rajamanickam and Szyld (2020), "Scalable
asynchronous domain decomposition solvers".
"""

import logging
from dataclasses import replace

from distbp.gaussian.matrix import spectrum
from distbp.gaussian.matrix.blocks import BlockMatrix
from distbp.gaussian.matrix.equilibration import Operator
from distbp.gaussian.matrix.layout import Layout
from distbp.gaussian.matrix.rows import Indices, Rows, Vector
from distbp.gaussian.matrix.sources import Sample
from distbp.gaussian.methods.base import Attempt, Goal
from distbp.gaussian.methods.multigrid.method import Multigrid
from distbp.gaussian.methods.multigrid.nodes import finest_modes
from distbp.gaussian.methods.schwarz.coarse_space import CoarseSpace
from distbp.gaussian.methods.schwarz.iteration import Iteration, Subdomain
from distbp.gaussian.methods.schwarz.local import LocalSolver
from distbp.gaussian.methods.schwarz.region import grown, halo_of
from distbp.gaussian.stopping import spent
from distbp.results import Reason
from distbp.runtime.block import Block, Step
from distbp.runtime.collectives import allreduce, gather
from distbp.runtime.coordinator import Criteria
from distbp.runtime.schedules import iterate
from partitioners._core.segments import distinct

logger = logging.getLogger(__name__)

# The overlap is as wide as this share of an aggregate, up to this share of the block. Its last layer may
# double a block, or fill a tiny one up to the last number of nodes.
_WIDTH, _VOLUME, _TINY = 0.7, 0.5, 200
# It has at least so many layers, or up to the second number while they add only this share to the block.
_FEWEST_LAYERS, _CHEAP_LAYERS, _CHEAP = 4, 16, 0.1
# A run has diverged at this multiple of its least error, and is suspect at the second.
_DIVERGENCE, _GROWTH = 1e6, 3.0
_FAILURES = Reason.DIVERGED, Reason.STALLED
_DAMPING, _STALENESS = 0.5, 4
# From this many entries a block, a check costs enough to leave so many steps between two.
_COSTLY, _LEAST_GAP = 5000, 12
# An iteration multiplies by each entry of a level at least twice, and a plain product once.
_PRODUCT = 0.5


class Schwarz(Multigrid):
    """No block waits for another, unless that fails even with damping: then the solve ends in rounds.

    So does one with several unknowns a node, which this coarse problem cannot represent. On one block the two
    methods are the same.
    """

    seconds_per_entry = 5 * Multigrid.seconds_per_entry
    lends_product = False
    width = 1
    panel_bytes = 0

    @classmethod
    def memory(cls, sample: Sample) -> float:
        return 1.2 * super().memory(sample) + 100 * sample.size + 16 * sample.entries

    def set_up(self, block: Block, operator: Operator) -> Step[None]:
        self._operator = operator
        self._subdomain: Subdomain | None = None
        self._damping = 0.0
        self._has_rounds = self.complete = False
        if block.count == 1 or (yield from finest_modes(block, operator)):
            yield from self._set_up_rounds(block)
        else:
            self._subdomain = yield from _subdomain(block, operator.form, float(self.options.c or 0))

    def solve(self, block: Block, goal: Goal) -> Step[Attempt]:
        while self._subdomain:
            iteration = Iteration(block, self._subdomain, goal, self._damping)
            yield from iteration.begin()
            status = yield from iterate(block, iteration, self._criteria(block, goal))
            block.sweep_ticks = 1.0
            x, reason = iteration.best[:, None], status.reason
            assert reason
            if reason in _FAILURES:
                reason = (yield from spent(block, status.iteration, goal.criteria.maxiter)) or reason
            if reason not in _FAILURES:
                return Attempt(x, reason, status.iteration, {"c": self.options.c, "damping": self._damping})
            goal = goal._replace(x0=x, criteria=replace(goal.criteria, start=status.iteration))
            if iteration.is_rounded(status.total):
                continue
            yield from spectrum.curvature(block, self._operator.form, iteration.measured)
            if self._damping or iteration.rule.error(status.total) < _GROWTH * iteration.least_error:
                self._subdomain = None
            self._damping = _DAMPING
            if not block.index:
                how = "with damping" if self._subdomain else "in rounds"
                logger.info("the run %s; going on from the best iterate %s", reason, how)
            del iteration
        yield from self._set_up_rounds(block)
        rounds = replace(goal.criteria, schedule="sync", max_staleness=None)
        attempt = yield from super().solve(block, goal._replace(criteria=rounds))
        if block.count == 1:
            return attempt
        return attempt._replace(settings={**attempt.settings, "method": "multilevel"})

    def apply(self, block: Block, r: Vector) -> Step[Vector]:
        yield from self._set_up_rounds(block)
        return (yield from super().apply(block, r))

    def triangle(self) -> tuple[Rows, Indices | None] | None:
        return None

    def describe(self) -> str:
        if self._subdomain is None:
            return super().describe()
        parts = self._subdomain
        return (
            f"a coarse problem of {parts.space.layout.total:,} nodes, {parts.space.depth} levels down; "
            f"block 0 has {parts.matrix.size:,} nodes and an overlap of {len(parts.overlap.ghosts):,}"
        )

    def _set_up_rounds(self, block: Block) -> Step[None]:
        if not self._has_rounds:
            yield from super().set_up(block, self._operator)
            self._has_rounds = True

    def _criteria(self, block: Block, goal: Goal) -> Criteria:
        costly = self._operator.profile.entries >= _COSTLY * block.count
        criteria = replace(goal.criteria, divergence=_DIVERGENCE, least_gap=_LEAST_GAP if costly else 1)
        if self._damping and criteria.max_staleness is None:
            # No damping holds a block that may step for ever on old messages.
            return replace(criteria, max_staleness=_STALENESS)
        return criteria


def _subdomain(block: Block, matrix: BlockMatrix, c: float) -> Step[Subdomain]:
    layout = yield from Layout.agree(block, matrix.size)
    space = CoarseSpace()
    yield from space.build(block, matrix)
    layer = len(matrix.halo.ghosts)
    wanted = min(
        max(
            _WIDTH * space.frontier, _FEWEST_LAYERS * layer, min(_CHEAP * matrix.size, _CHEAP_LAYERS * layer)
        ),
        _VOLUME * matrix.size,
    )
    region = yield from grown(block, matrix, layout, wanted, max(matrix.size, _TINY))
    yield from space.join(block, matrix, layout, region)
    shift = yield from space.rows_at(block, region.outer)
    aggregates = yield from halo_of(block, space.layout, distinct(shift.indices))
    asked = yield from gather(block, aggregates.ghosts)
    local = LocalSolver(region, c)
    near = {0, *range(len(asked))}
    for halo in (region.outer, aggregates):
        near.update(halo.sent, halo.received)
    lightest = yield from allreduce(block, local.hierarchy.strategy.lightest, min)

    # A tick is a block's mean share of a synchronous iteration.
    own_share = local.iteration_work * matrix.size / max(region.matrix.size, 1)
    tick = (yield from allreduce(block, own_share)) / block.count
    sweep = local.iteration_work + local.push_work + _PRODUCT * (shift.nnz + space.entries)
    check = _PRODUCT * len(matrix.own.data) + 4 * region.matrix.size
    return Subdomain(
        matrix=matrix,
        local=local,
        space=space,
        weights=region.weights,
        overlap=region.overlap,
        outer=region.outer,
        aggregates=aggregates,
        shift=shift[:, aggregates.ghosts],
        asked=asked,
        neighbours=tuple(sorted(near - {block.index})),
        lightest=lightest,
        sweep_ticks=sweep / tick,
        check_ticks=check / tick,
    )
