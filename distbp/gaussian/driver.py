"""The driver of all linear solves: which method runs, and when ``method="auto"`` gives it up for another.

An iterative method costs a little for each iteration, and a direct one a lot once. `auto` starts with the one
that guesses the lesser effort from samples of the matrix. It then iterates until the measured rate, or the
number of right-hand sides, forecasts more work than the direct method would take.
Costs are modelled, never timed, so that the choice repeats exactly.
"""

import logging
import math
import os
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from distbp.errors import InputError, Interrupted
from distbp.gaussian import refinement
from distbp.gaussian.deployment import Deployment
from distbp.gaussian.matrix.readers import Output
from distbp.gaussian.matrix.rows import Vector, read_only
from distbp.gaussian.matrix.sources import InMemory, Ranges, Sample, Source, Streamed
from distbp.gaussian.method_table import first_taking, method_class
from distbp.gaussian.methods.base import FLOPS_PER_SECOND, Method, iteration_flops
from distbp.gaussian.options import SolveOptions
from distbp.gaussian.refinement import SAVED, Outcome, SolveTask
from distbp.results import Reason
from distbp.runtime.checkpoint import Snapshot, fingerprint
from distbp.runtime.deadline import LimitReached
from distbp.runtime.run import Run

logger = logging.getLogger(__name__)

# A direct method does this many operations in the time that it takes a solve to use one number of the factor.
_FLOPS_PER_FACTOR_ENTRY = 30
# In iterations: the range of the forecast that first calls for an analysis, and the most that is waited out.
_LEAST_PATIENCE, _MOST_PATIENCE = 50, 1000
_LAST_PATIENCE = 20_000
# The iterations for a right-hand side, until some have been counted.
_PER_COLUMN = 15
_SMALL = 4_000
# Further solves first call for an analysis once they have taken this many iterations.
_FIRST_DUE = 100


class Driver:
    """Solves with `source` by the `active` method, while a direct one may stand by.

    `columns` is the number of right-hand sides to expect at first, and `reused` says to expect updates.
    """

    def __init__(self, source: Source, options: SolveOptions, columns: int = 1, reused: bool = False) -> None:
        options.check_grid(source.size)
        self.source = source
        self.options = options
        self._columns = columns
        self._reused = reused
        self._iterative = options.method
        self._direct = None
        if options.method == "auto":
            self._iterative = first_taking(options.demands, direct=False) or options.method
            self._direct = first_taking(options.demands, direct=True)
        self._lent: Deployment | None = None  # serves as a preconditioner, so it outlives a switch
        self._begin()

    def _begin(self) -> None:
        self.switched_from: str | None = None
        self._standby: Deployment | None = None
        self._patience = _LEAST_PATIENCE if self._direct else math.inf
        self._decided = self._direct is None
        self._solved = self._work = 0  # columns, and their iterations, since the values last changed
        self._due: float = _FIRST_DUE
        self._pays_from = 0.0  # the columns that a direct method needs, if it was taken for their number
        self._worthwhile = self._weigh()
        self.active = self._deploy(self._direct if self._direct and self._worthwhile else self._iterative)

    def _weigh(self) -> float:
        """Return the iterations that a factorisation may cost, or 0 if it is not worth an analysis."""
        source, further = self.source, _PER_COLUMN * (self._columns - 1)
        if self._direct is None:
            return 0.0
        if source.size <= _SMALL or (source.profile is None and further > 2 * _FIRST_DUE):
            return 2 * _FIRST_DUE + further
        if source.profile is None:
            return 0.0
        rows = (source.matrix.rows, source.matrix.diagonal) if isinstance(source, InMemory) else ()
        facts = Sample(source.size, source.entries, *rows), source.profile, self.options
        direct = method_class(self._direct).effort(*facts, math.inf)
        iterative = method_class(self._iterative).effort(*facts, direct) * (1 + (self._columns - 1) / 4)
        self._patience = min(max(direct, _LEAST_PATIENCE), _MOST_PATIENCE)
        # Once the analysis is paid for, a factor that is dearer than it seemed is still the safer bet.
        return 2 * iterative + further if direct < iterative else 0.0

    def _deploy(self, name: str) -> Deployment:
        return Deployment(name, self.source, self.options, reused=self._reused)

    def close(self) -> None:
        """Free every method's blocks."""
        for deployment in {self.active, self._lent, self._standby}:
            if deployment is not None:
                deployment.close()

    def decide(self, run: Run) -> Deployment:
        """Return the method to start with, after analysing the direct one if that looks promising."""
        if self._decided:
            return self.active
        if self.active.direct:
            self._standby = self.active
        elif self.source.profile is None:
            self.active.load(run)
            self._worthwhile = self._weigh()
        if self._worthwhile:
            self._patience = self._direct_cost(run, self._worthwhile)
            if self._patience < self._worthwhile:
                self._switch()
                self.switched_from = None
            elif self.active.direct:
                self.active = self._deploy(self._iterative)
        self._decided = True
        return self.active

    def set_up(self, run: Run) -> None:
        """Choose the method and set it up."""
        self._placed(run).set_up(run)

    def _placed(self, run: Run) -> Deployment:
        active = self.decide(run)
        if active.direct:
            active.place(run, f"use method={first_taking(frozenset(), direct=False)!r}")
        return active

    def update(self, source: Source, run: Run) -> None:
        """Take another matrix. If both are in memory, it must have the same pattern."""
        same_pattern = isinstance(source, InMemory) and isinstance(self.source, InMemory)
        self.source, lent = source, self._lent
        if same_pattern and self._solved >= self._pays_from:
            if self._standby is not None:
                self._standby.close()
            self._standby, self._solved, self._work = None, 0, 0
            assert isinstance(source, InMemory)
            for deployment in {self.active, lent or self.active}:
                deployment.update(source, run)
        else:
            self.close()
            self._begin()
            self._lent = lent and (self.active if lent.name == self.active.name else self._deploy(lent.name))
        self.set_up(run)

    def factor(self, run: Run) -> Deployment:
        """Return the direct method, to which `auto` switches for good."""
        if not self.decide(run).direct:
            if self._direct is None:
                raise InputError(
                    f"method {self.active.name!r} makes no factor; use method='exact', or distbp.variances "
                    "for an estimate"
                )
            self._standby = self._standby or self._deploy(self._direct)
            self._standby.place(run, "use distbp.variances for an estimate")
            self._switch()
        self._pays_from = 0.0
        return self._placed(run)

    def lend(self) -> Deployment:
        """Return the method that serves `precondition`: the one in use when this was first called."""
        if self._lent is None and self.active.kind.apply is Method.apply:
            name = self.active.name
            raise InputError(f"method {name!r} has no preconditioner; use 'multilevel' or 'exact'")
        self._lent = self._lent or self.active
        return self._lent

    def precondition(self, r: Vector, run: Run) -> Vector:
        """Apply a fixed approximation of the inverse to `r`."""
        lent = self.lend()
        lent.load(run)
        parts = lent.run(refinement.precondition, lambda k: r[lent.distribution.nodes(k), None], run)
        return lent.distribution.assemble(parts)[:, 0]

    def resume(self, b: Vector | None, run: Run) -> None:
        """Open the call's checkpoint, for this `b` or the source's own."""
        source, path = self.source, run.options.checkpoint
        if path is None:
            return
        if isinstance(source, InMemory):
            run.resume(lambda: source.fingerprint(b))
            return

        def problem() -> str:
            self.decide(run).load(run)
            return fingerprint("shards", self.active.digest, None if b is None else b.ravel())

        source.check_ids()
        try:
            run.resume(problem)
        except InputError as refusal:
            if source.profile is None or not os.path.isfile(path):
                raise
            self._resume_whole(source, b, run, refusal)
            return
        if run.saved is not None and SAVED not in run.saved.arrays:
            x = np.empty(source.size)
            x[source.ids()] = run.saved.arrays["x"]
            run.saved = Snapshot(run.saved.iteration, {SAVED: x})

    def _resume_whole(self, source: Streamed, b: Vector | None, run: Run, refusal: InputError) -> None:
        """Open a checkpoint that was written for the same rows as one matrix."""
        try:
            whole = source.whole(run)
        except InputError:
            raise refusal from None
        run.resume(lambda: whole.fingerprint(b))

    def solve(
        self,
        b: Vector | None,
        x0: Vector | None,
        run: Run,
        output: Output | None = None,
        gather: bool = True,
        probe: bool = False,
    ) -> Outcome:
        """Solve for n x k right-hand sides, or the source's own, within the tolerances of `run`."""
        source = self.source
        if b is None and not probe and isinstance(source, InMemory) and source.b is not None:
            b = source.b[:, None]
        columns = 1 if b is None else b.shape[1]
        if isinstance(source, Streamed) and (gather or b is not None or x0 is not None):
            source.check_ids()
        run.recoverable &= isinstance(source, InMemory) and columns == 1
        options: Any = run.options
        task = SolveTask(b, x0, options.atol, options.criteria(), probe=probe, gather=gather)
        with ExitStack() as drafts:
            passes = _Passes(run, task, output, drafts)
            try:
                self._solve(passes, columns, run)
            except (LimitReached, Interrupted):
                # A set-up, or a run after a second Ctrl-C, is cut short with no iterate to return.
                passes.cut_short(self.source)
            return passes.finish(self.source.size)

    def _solve(self, passes: "_Passes", columns: int, run: Run) -> None:
        limit = run.spent(passes.iterations)
        if limit or (passes.has_start and self.active.direct and self.active.description is None):
            # A start that is good enough spares the analysis.
            if passes.make(self.active, halt=limit or Reason.BUDGET).reason is not Reason.BUDGET:
                return
        elif self._decided:
            self._amortise(run, columns)
        resume = False
        while True:
            active = self._placed(run)
            if active.placement.blocks > 1 and not passes.has_start:
                active.set_up(run)  # apart, so that the blocks' statistics are those of the solve
            outcome = passes.make(active, patience=self._patience, resume=resume)
            self._work += outcome.work
            if not (outcome.slow or outcome.stuck):
                self._solved += columns
                return
            self._reconsider(run, outcome.slow)
            resume = self.active is active
            if not resume:
                # Elimination must not inherit the rounding of an iterate that has drifted far.
                passes.forget_start()

    def _amortise(self, run: Run, columns: int) -> None:
        """Switch once the iterations on these values, with those to come now, would pay for a factor."""
        per_column = self._work / self._solved if self._solved else _PER_COLUMN
        total = self._work + per_column * columns
        if self._patience == math.inf or total < max(self._due, 0 if self._solved else 2 * _FIRST_DUE):
            return
        if 2 * total * self._iteration_flops() / FLOPS_PER_SECOND > run.deadline.remaining:
            return
        cost = self._direct_cost(run, total)
        assert self._standby is not None
        substitution = _FLOPS_PER_FACTOR_ENTRY * self._standby.cost.entries / self._iteration_flops()
        saving = per_column - substitution / min(columns, 4)
        if cost < total and cost < saving * (self._solved + columns):
            logger.info("there are enough right-hand sides to pay for method %r", self._direct)
            self._switch()
            self._pays_from = cost / saving
        elif not self._standby.cost.complete:
            self._due = 4 * total if cost < math.inf else cost

    def _reconsider(self, run: Run, slow: bool) -> None:
        """After a run that was `slow`, or else stuck, switch or become more patient."""
        limit = 10 * self._patience if slow and self._patience < _LAST_PATIENCE else math.inf
        cost = self._direct_cost(run, limit)
        if cost == math.inf or (limit < math.inf and cost > 2 * self._patience):
            self._patience = min(cost, _LAST_PATIENCE) if cost < math.inf else cost
            return
        logger.info("%s is not converging fast enough; switching to %s", self.active.name, self._direct)
        self._switch()

    def _switch(self) -> None:
        assert self._standby is not None
        abandoned, self.active, self._standby = self.active, self._standby, None
        if abandoned not in (self._lent, self.active):
            abandoned.close()
        self.switched_from = abandoned.name
        self._patience = math.inf

    def _iteration_flops(self) -> float:
        return iteration_flops(self.source.size, self.source.entries)

    def _direct_cost(self, run: Run, limit: float) -> float:
        """Return the direct method's cost in iterations, at most `limit`; infinity if it cannot fit."""
        assert self._direct is not None
        standby = self._standby = self._standby or self._deploy(self._direct)
        if isinstance(self.source, Streamed) and not standby.cost.complete:
            # The blocks of both methods hold rows of their own.
            both = sum(deployment.memory() for deployment in {standby, self.active})
            if both > run.memory():
                return math.inf
        cost = standby.analyse(run, limit * self._iteration_flops())
        if standby.fits(run):
            return min(limit, cost.flops / self._iteration_flops())
        return math.inf if cost.complete or cost.memory > run.memory() else limit


class _Passes:
    """The passes of one call over the blocks, and the best outcome among them."""

    def __init__(self, run: Run, task: SolveTask, output: Output | None, drafts: ExitStack) -> None:
        self._run = run
        self._task = task
        self._output = output
        self._drafts = drafts
        self._best: Outcome | None = None
        self._draft: Any = None
        self.iterations = run.saved.iteration if run.saved else 0

    @property
    def has_start(self) -> bool:
        return self._task.x0 is not None or self._run.saved is not None

    def forget_start(self) -> None:
        self._task = self._task._replace(x0=None)
        self._run.saved = None

    def make(self, deployment: Deployment, **settings: Any) -> Outcome:
        """Make a pass with the `settings` of `SolveTask`."""
        deployment.load(self._run)
        distribution = deployment.distribution
        draft = writer = None
        if self._output is not None and isinstance(distribution, Ranges):
            draft = self._drafts.enter_context(
                self._output.draft(distribution.starts, distribution.renumbered)
            )
            writer = partial(distribution.writer, draft)
        task = self._task._replace(
            gather=self._task.gather or (self._output is not None and not draft), **settings
        )

        if task.b is not None and task.b.shape[1] > 1 and deployment.kind.panel_bytes:
            needed = deployment.memory() + deployment.kind.panel_bytes * len(task.b)
            task = task._replace(together=needed <= self._run.memory())

        def inputs(k: int) -> SolveTask:
            x0, equilibrated, done = self._start()
            nodes = None if task.b is None and x0 is None else distribution.nodes(k)
            return task._replace(
                b=None if task.b is None else read_only(task.b[nodes], float),
                x0=None if x0 is None else x0[nodes],
                equilibrated=equilibrated,
                criteria=replace(task.criteria, start=done) if done else task.criteria,
                write=writer(k) if writer else None,
            )

        outcomes = deployment.run(refinement.solve, inputs, self._run)
        outcome = outcomes[0]
        if task.gather:
            outcome = outcome._replace(x=distribution.assemble([part.x for part in outcomes]))
        self.iterations = outcome.iterations
        if self._best is None or outcome.rank <= self._best.rank:
            self._best, self._draft = outcome, draft
        self._best = self._best._replace(reason=outcome.reason, settings=outcome.settings)
        return outcome

    def _start(self) -> tuple[Vector | None, bool, int]:
        """Return where a pass starts, which after a lost actor is the newest snapshot, and its iteration."""
        saved = self._run.saved
        if saved is None:
            return self._task.x0, False, self.iterations
        x = saved.arrays[SAVED if SAVED in saved.arrays else "x"]
        return x[:, None], SAVED not in saved.arrays, max(self.iterations, saved.iteration)

    def cut_short(self, source: Source) -> None:
        """Settle for the best outcome so far, or else for the start."""
        run, task = self._run, self._task
        reason = run.spent() or Reason.TIME_LIMIT
        if self._best is None:
            x, equilibrated, self.iterations = self._start()
            columns = 1 if task.b is None else task.b.shape[1]
            needed = task.gather or isinstance(source, InMemory)
            self._best = Outcome(np.zeros((source.size, columns)) if needed else None, reason)
            if isinstance(source, InMemory) and not (x is None or equilibrated or task.b is None):
                given = (source.matrix.given or source.matrix.local).own.to_scipy()
                with np.errstate(all="ignore"):
                    ratios = np.hypot.reduce(task.b - given @ x) / np.hypot.reduce(task.b)
                if ratios.max() < 1:
                    self._best = Outcome(x.copy(), reason, float(ratios.max()), float(ratios.max()))
        self._best = self._best._replace(reason=reason)

    def finish(self, size: int) -> Outcome:
        """Return the best outcome, with its x where the caller asked for it."""
        assert self._best is not None
        x, draft, stored = self._best.x, self._draft, None
        if self._output is not None and draft is None and x is not None:
            draft = self._drafts.enter_context(self._output.draft([0, size], False))
            draft.write(0, x[:, 0], None)
        if draft is not None:
            stored = draft.publish(self._best.reason in (Reason.CONVERGED, Reason.FLOAT64_LIMIT))
        if self._task.gather:
            stored = x if x.flags.writeable else x.copy()
        return self._best._replace(x=stored, iterations=self.iterations)
