"""The block programs of a sharded solve. Between them, the rows and the solution stay in the blocks."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distbp.errors import InputError
from distbp.formats.numpy_files import write_npy
from distbp.formats.shards import shard_path
from distbp.gaussian.matrix import Vector, read_only
from distbp.gaussian.methods.multigrid import survey
from distbp.gaussian.methods.multigrid.hierarchy import Hierarchy
from distbp.gaussian.methods.multigrid.programs import Task, iterate
from distbp.gaussian.methods.multigrid.ranges import THIN_BOUNDARY, Numbering, rows_of
from distbp.gaussian.sharded.budget import Budget
from distbp.gaussian.sharded.loading import load
from distbp.gaussian.sharded.migration import Migration, destinations
from distbp.gaussian.sharded.sources import Source, original_ids, read_piece
from distbp.gaussian.stopping import StopRule
from distbp.gaussian.system import InconsistentError
from distbp.results import Reason
from distbp.runtime.block import Block, Step
from distbp.runtime.collectives import allreduce
from distbp.runtime.coordinator import Criteria

_SAMPLE = 1000
_NULL_CURVATURE = 1e-13


class Plan(NamedTuple):
    """How a block gets its rows. `migrate` is None to move them only if the ranges have a thick boundary."""

    source: Source
    numbering: Numbering
    migrate: bool | None
    budget: Budget
    c: float
    seed: int
    digest: bool


class Request(NamedTuple):
    """One solve. `b` and `x0` cover the block's range; None is the source's b, and zero."""

    b: Vector | None
    x0: Vector | None
    rtol: float
    atol: float
    criteria: Criteria
    folder: Path | None
    gather: bool


class Outcome(NamedTuple):
    """How a solve ended. `residual` and `error` are those of `StopRule`, on the true residual."""

    x: Vector | None
    stop: Reason
    iterations: int = 0
    residual: float = 0.0
    error: float = 0.0


@dataclass
class _Share:
    """What a block keeps. `b` and `ids`, the rows' numbers in the source, cover the rows that it owns."""

    plan: Plan
    hierarchy: Hierarchy
    b: Vector
    ids: NDArray[Any] | slice
    migration: Migration | None

    def owned(self, block: Block, values: Vector) -> Step[Vector]:
        return (yield from self.migration.forth(block, values)) if self.migration else values


def set_up(block: Block, plan: Plan) -> Step[int]:
    """Read, check, partition and coarsen. Return the block's term of the fingerprint, if that is wanted."""
    numbering = plan.numbering
    entries, smoothed = yield from _sample(block, plan)
    plan.budget.check(entries, smoothed)
    matrix, b, term = yield from load(block, plan.source, numbering, plan.digest)
    boundary = yield from allreduce(block, len(matrix.boundary))
    ids: Any = numbering.own
    migration = None
    if block.count > 1 and (
        boundary > THIN_BOUNDARY * numbering.total if plan.migrate is None else plan.migrate
    ):
        plan.budget.check(entries, smoothed, boundary / numbering.total)
        migration = yield from Migration.to(
            block, (yield from destinations(block, matrix, numbering, plan.seed))
        )
        ids, b = (yield from migration.forth(block, matrix.ids)), (yield from migration.forth(block, b))
        moving = migration.move_rows(block, matrix)
        del matrix
        matrix = yield from moving
    hierarchy = block.store["hierarchy"] = Hierarchy(matrix, plan.c)
    del matrix
    yield from hierarchy.build(block)
    block.store["share"] = _Share(plan, hierarchy, b, ids, migration)
    return term


def solve(block: Block, request: Request) -> Step[Outcome]:
    """Solve, and write or return the part of x in the block's range, as asked."""
    share: _Share = block.store["share"]
    outcome = yield from _solve(block, share, request)
    x, plan = outcome.x, share.plan
    assert x is not None
    if share.migration and (request.folder or request.gather):
        x = yield from share.migration.back(block, x)
    if request.folder:
        write_npy(shard_path(request.folder, "x", block.index), x)
        if not isinstance(ids := original_ids(plan.source, plan.numbering.own), slice):
            write_npy(shard_path(request.folder, "ids", block.index), ids)
    return outcome._replace(x=read_only(x, np.float64) if request.gather else None)


def _sample(block: Block, plan: Plan) -> Step[tuple[float, bool]]:
    """From a few rows a block, estimate the entries, and whether the interpolation will be smoothed."""
    numbering = plan.numbering
    start = numbering.own.start + max(0, numbering.size - _SAMPLE) // 2
    rows, _ = read_piece(plan.source, start, min(start + _SAMPLE, numbering.own.stop))
    votes = survey.smoothing_votes(rows_of(rows), read_only(rows.diagonal(start), np.float64))
    entries, *totals = yield from allreduce(
        block, np.append(rows.nnz / rows.shape[0] * numbering.size, votes)
    )
    return (plan.source.entries_per_row or 0) * numbering.total or entries, survey.calls_for_smoothing(totals)


def _solve(block: Block, share: _Share, request: Request) -> Step[Outcome]:
    hierarchy = share.hierarchy
    b = share.b if request.b is None else (yield from share.owned(block, request.b))
    x0 = None if request.x0 is None else (yield from share.owned(block, request.x0))
    totals: Any = yield from allreduce(
        block, np.append(hierarchy.top.matrix.squares(hierarchy.inside(b)), b.any())
    )
    if not totals[2]:
        return Outcome(np.zeros(len(b)), Reason.CONVERGED)
    if not (totals[:2] > 1e-200).all() or not (totals[:2] < 1e200).all():
        raise InputError(
            "b, or b divided by the diagonal, is too large or small to square; rescale the system"
        )
    rule = StopRule.of(totals, request.rtol, request.atol)
    task = Task(b, x0, rule, request.criteria, verify=True)
    x, status = yield from iterate(block, task, lambda at, x: block.save(at, {"x": (share.ids, x)}))
    assert status.reason
    sums = status.total
    if status.reason != Reason.CONVERGED:
        sums = yield from _examine(block, hierarchy, hierarchy.inside(x), hierarchy.inside(b), rule)
    return Outcome(x, status.reason, status.iteration, rule.residual(sums), rule.error(sums))


def _examine(block: Block, hierarchy: Hierarchy, x: Vector, b: Vector, rule: StopRule) -> Step[Vector]:
    """Return the sums of the true residual of a failed run, unless it shows that there is no solution."""
    matrix = hierarchy.top.matrix
    r = yield from hierarchy.top.residual(block, x, b)
    sums = yield from allreduce(
        block, np.append(matrix.squares(r), [x @ b - x @ r, x @ (matrix.diagonal * x)])
    )
    if abs(sums[2]) < _NULL_CURVATURE * sums[3] and rule.residual(sums) > 1e-4:
        raise InconsistentError(
            "x grows along a direction in which x'Ax is zero to rounding, and a relative residual of "
            f"{rule.residual(sums):.2g} remains"
        )
    return sums
