"""The driver's side of a solve from a source of rows."""

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import count, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from distbp.atomic import check_writable
from distbp.errors import InputError, Interrupted, NotConvergedError
from distbp.formats.numpy_files import write_npy
from distbp.formats.shards import RowShards, ShardedVector, shard_path
from distbp.gaussian.matrix import Vector
from distbp.gaussian.methods.multigrid.method import SECONDS_PER_ENTRY, stall_rules
from distbp.gaussian.methods.multigrid.ranges import Numbering, even_starts
from distbp.gaussian.options import SolveOptions, driver_memory
from distbp.gaussian.result import FLOAT64_LIMIT, SolveResult, concluded
from distbp.gaussian.sharded import programs
from distbp.gaussian.sharded.budget import Budget
from distbp.gaussian.sharded.checkpoints import bring_to_driver, read_own, shards_fingerprint
from distbp.gaussian.sharded.sources import Source, original_ids, read_whole
from distbp.gaussian.validation import check_vectors
from distbp.results import Reason
from distbp.runtime.run import Run
from distbp.runtime.session import Session

logger = logging.getLogger(__name__)

# Up to this many entries, the driver takes a system over if it defeats the multilevel method.
_SMALL = 2e7
_SMALL_RULES = {"grace": 30, "patience": 300}
# Assumed until the actors have seen some rows.
_ENTRIES_PER_ROW = 3
_MEANINGLESS = 0.1
_SHARDED_REMEDY = (
    "Give maxiter to run on regardless, scale the rows and columns to a unit diagonal if the unknowns have "
    "different units, or use method='exact' if the system fits in one process"
)


def solve_source(
    source: Source, b: Any, x0: Any, keywords: Mapping[str, Any], solve: Callable[..., SolveResult]
) -> SolveResult:
    """Solve on blocks that read their own rows, or else by `solve` on the whole system."""
    call = _Call(source, b, x0, keywords)
    if not call.sharded:
        return call.on_driver(solve)
    result = call.on_blocks()
    if isinstance(result, SolveResult):
        return result
    logger.info("the blocks cannot finish this solve; building the system on the driver")
    return call.on_driver(solve, spent=result)


class _Call:
    def __init__(self, source: Source, b: Any, x0: Any, keywords: Mapping[str, Any]) -> None:
        self.source, self.b, self.x0, self.keywords = source, b, x0, dict(keywords)
        self.output, gather = self.keywords.pop("output", None), self.keywords.pop("gather", None)
        if not isinstance(self.output, str | os.PathLike | None) or not isinstance(gather, bool | None):
            raise InputError("output must be a folder's path, and gather True or False")
        self.gather = self.output is None if gather is None else gather
        if self.keywords.get("grid") is None:
            self.keywords["grid"] = getattr(source, "grid", None)
        options = self.options = SolveOptions.parse(self.keywords)
        if self.output is not None:
            ShardedVector.check_target(self.output)
            if np.ndim(b) > 1:
                raise InputError("a folder of shards takes the solution for one right-hand side")
        if options.checkpoint is not None:
            check_writable(options.checkpoint)
        self.resuming = options.checkpoint is not None and Path(options.checkpoint).exists()
        self.entries = (source.entries_per_row or _ENTRIES_PER_ROW) * source.n
        self.placement = placement = options.placement(SECONDS_PER_ENTRY * self.entries, source.n)
        vectors = self.gather + (options.checkpoint is not None) + (b is not None) + (x0 is not None)
        self.budget = Budget(options.memory(), driver_memory(options), source.n, placement.workers, vectors)
        if isinstance(source, RowShards) and source.renumbered and (vectors or not self.sharded):
            source.check_ids()

    @property
    def sharded(self) -> bool:
        """Whether the options allow the blocks to do it all, and something is gained by that."""
        options = self.options
        possible = (
            options.method in ("auto", "multilevel")
            and options.schedule == "sync"
            and options.multilevel_takes_c
            and not options.given & {"sweep", "damping"}
            and isinstance(options.partitioner, str)
            and options.partitioner in ("metis", "contiguous")
            and (self.b is None or np.ndim(self.b) == 1)
        )
        # A checkpoint must be of one kind whatever the number of workers.
        return possible and (
            self.placement != (0, 1) or self.entries > _SMALL or options.checkpoint is not None
        )

    def on_driver(self, solve: Callable[..., SolveResult], spent: float = 0.0) -> SolveResult:
        """Build the whole system in this process, where every method and option applies."""
        remedy = "only the multilevel method, with the metis or contiguous partitioner, works on shards"
        if self.resuming and self.sharded:
            remedy = f"{self.options.checkpoint} is not the blocks' checkpoint of it, so name another"
        self.budget.check_whole(self.entries, remedy)
        A, b = read_whole(self.source)
        b = b if self.b is None else self.b
        if self.resuming and np.size(b) == self.source.n:
            bring_to_driver(self.options.checkpoint, self.source, self._vector(self.b, "b"), A, b)
        if self.options.time_limit is not None:
            self.keywords["time_limit"] = max(0.0, self.options.time_limit - spent)
        try:
            return self._stored(solve(A, b, x0=self.x0, **self.keywords), self.output)
        except (NotConvergedError, Interrupted) as error:
            if error.result is not None:
                error.result = self._stored(error.result, self.output and _partial(self.output))
            raise

    def on_blocks(self) -> SolveResult | float:
        """Return the result, or the seconds spent if the driver should take the system over."""
        options, source = self.options, self.source
        self.budget.check(self.entries)
        b, x0 = self._vector(self.b, "b"), self._vector(self.x0, "x0")
        starts = getattr(source, "starts", ())
        cut_already = len(starts) == self.placement.blocks + 1 and np.diff(starts).all()
        starts = starts if cut_already else even_starts(source.n, self.placement.blocks)
        migrate = False if cut_already and getattr(source, "renumbered", False) else None
        if "partitioner" in options.given:
            migrate = options.partitioner == "metis"
        settings = migrate, self.budget, float(options.c or 0), options.seed, options.checkpoint is not None
        with ExitStack() as exits:
            with Run(options) as loading:
                session = exits.enter_context(Session(options, self.placement))
                terms = session.prepare(
                    programs.set_up, lambda k: programs.Plan(source, Numbering(starts, k), *settings), loading
                )
            # Only now is the fingerprint known, which a run needs in order to open the checkpoint.
            problem = shards_fingerprint(sum(terms), b) if options.checkpoint is not None else ""
            if self.resuming and read_own(options.checkpoint, problem) is None:
                return loading.deadline.elapsed
            with Run(options, lambda: problem, recoverable=False) as run:
                run.deadline = run.control.deadline = loading.deadline
                run.recoveries = loading.recoveries
                return self._iterate(session, run, [slice(*pair) for pair in pairwise(starts)], b, x0)

    def _iterate(
        self, session: Session, run: Run, ranges: list[slice], b: Vector | None, x0: Vector | None
    ) -> SolveResult | float:
        options, source = self.options, self.source
        small = (
            options.method == "auto" and not options.given & {"c", "checkpoint"} and self.entries <= _SMALL
        )

        def inputs(k: int) -> programs.Request:
            saved = run.saved
            patience = _SMALL_RULES if small else stall_rules(int(self.entries))
            criteria = options.criteria(start=saved.iteration if saved else 0, **patience)
            parts = [None if v is None else v[original_ids(source, ranges[k])] for v in (b, x0)]
            start = saved.arrays["x"][ranges[k]] if saved else parts[1]
            return programs.Request(
                parts[0],
                start,
                options.rtol,
                options.atol,
                criteria,
                draft.path if draft else None,
                self.gather,
            )

        with ExitStack() as exits:
            draft = None
            if self.output is not None:
                starts = [0] + [int(rows.stop) for rows in ranges]
                renumbered = getattr(source, "renumbered", False)
                draft = exits.enter_context(ShardedVector.draft(self.output, starts, renumbered=renumbered))
            outcomes = session.run(programs.solve, inputs, run)
            outcome, reason = outcomes[0], _reason(outcomes[0])
            hand_over = small and reason in (Reason.STALLED, Reason.DIVERGED)
            if draft and reason not in (Reason.CONVERGED, FLOAT64_LIMIT):
                draft.target = None if hand_over else _partial(self.output)
        if hand_over:
            return run.deadline.elapsed
        x: Any = draft and ShardedVector(draft.target)
        if self.gather:
            x = np.empty(source.n)
            for rows in reversed(ranges):
                x[original_ids(source, rows)] = outcomes.pop().x
        figures = reason == Reason.CONVERGED, str(reason), outcome.residual, outcome.iterations
        result = SolveResult(x, *figures, "multilevel", options.c, **run.account())
        remedy = _SHARDED_REMEDY if reason in (Reason.STALLED, Reason.DIVERGED) else None
        return concluded(run.deliver(result), outcome.error, options, remedy)

    def _vector(self, values: Any, name: str) -> Vector | None:
        if values is None:
            return None
        vector = check_vectors(values, self.source.n, name)
        if vector.size != self.source.n:
            raise InputError(f"{name} has shape {vector.shape}, but b is one vector")
        return vector.ravel()

    def _stored(self, result: SolveResult, output: Any) -> SolveResult:
        """Return a result from the driver with its x where the caller asked for it."""
        x: Any = None
        if output is not None:
            with ShardedVector.draft(output, [0, self.source.n]) as draft:
                write_npy(shard_path(draft.path, "x", 0), result.x)
            x = ShardedVector(output)
        return result if self.gather else replace(result, x=x)


def _reason(outcome: programs.Outcome) -> str:
    if outcome.stop != Reason.METHOD:
        return outcome.stop
    return FLOAT64_LIMIT if outcome.error < _MEANINGLESS else Reason.STALLED


def _partial(output: Any) -> Path:
    """Return a free name for the folder of an unfinished solution."""
    path = Path(output).resolve()
    names = (path.with_name(f"{path.name}.partial{k if k > 1 else ''}") for k in count(1))
    return next(name for name in names if not name.exists())
