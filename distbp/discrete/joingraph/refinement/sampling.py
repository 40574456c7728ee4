"""Sizes the work of bounding and sampling to a budget, and runs it on a session's blocks."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from distbp.discrete.joingraph.budget import WorkBudget
from distbp.discrete.joingraph.exact.cutset import CutsetTree
from distbp.discrete.joingraph.plan import OPERATIONS_PER_SECOND, Queries
from distbp.discrete.joingraph.planner import Planner
from distbp.discrete.joingraph.refinement import programs
from distbp.discrete.joingraph.refinement.oracle import oracle_bytes
from distbp.discrete.joingraph.refinement.particles import VARIABLE_WORK, Proposal, particle_bytes
from distbp.discrete.joingraph.refinement.pool import Pool
from distbp.discrete.joingraph.refinement.weighted import MiniBuckets
from distbp.discrete.model.simplify import Impossible
from distbp.runtime.block import Program
from distbp.runtime.session import Session

_ITERATIONS, _MOST_ITERATIONS = 10, 30
# Tried in turn, until one gives estimates of log Z that differ by less than `_EVEN`.
_PROPOSALS = (
    Proposal(1.0, False),
    Proposal(0.5, True),
    Proposal(1.0, True),
    Proposal(0.25, True),
    Proposal(0.5, False),
)
_EVEN = 0.3
_PILOT_RUNS, _ROUND_RUNS = 4, 8
# More particles than this leave the caches.
_FEWEST_PARTICLES, _MOST_PARTICLES = 4, 1 << 15
# Shares of a block's memory: the mini-buckets, the oracle, and the particles or the tables of a case.
_BUCKET_MEMORY, _ORACLE_MEMORY, _PASSING_MEMORY = 0.4, 0.15, 0.3
_KEPT_ASSIGNMENTS = 512


class SamplingRuns:
    """Bounds log Z of the planner's factors, and samples them. Work is asked for in shares of the budget.

    Attributes
    ----------
    lower, upper : float
        The bounds so far.
    pool : Pool
        The runs with the proposal that was chosen.
    ibound : int
        That of the mini-buckets.
    """

    def __init__(self, planner: Planner, budget: WorkBudget, session: Session, most: int) -> None:
        self._factors, self._joints = planner.reduced.factors, planner.joints
        self._budget, self._session, self._most = budget, session, most
        actors = max(1, min(session.placement))
        self._turns = {-(-k * session.blocks // actors): k for k in range(actors)}
        self._memory = (budget.memory - planner.held) / actors
        self.lower, self.upper = -math.inf, math.inf
        self.pool, self.ibound = Pool(), 0
        self._proposal: Proposal | None = None
        self._particle_work = math.inf
        self._overhead = VARIABLE_WORK * self._factors.variable_count
        self._assignments = np.empty((0, self._factors.variable_count), np.int32)
        self._seeds = 0
        self._pace = OPERATIONS_PER_SECOND

    @property
    def constrained(self) -> bool:
        """Whether the samples need the oracle."""
        return self._proposal is not None and self._proposal.oracle

    def bound_above(self, share: float) -> bool:
        """Make the largest mini-buckets that can be tightened in this share. Returns False if none fit."""
        work, chosen = self._work(share), None
        for ibound in range(min(2, self._most), self._most + 1):
            buckets = MiniBuckets(self._factors, ibound)
            if (
                buckets.memory > _BUCKET_MEMORY * self._memory
                or buckets.work * (_ITERATIONS if chosen else 1) > work
            ):
                break
            chosen = buckets
            # Trying a size costs about as much as an iteration at the smallest.
            work -= 100 * len(self._factors.scopes)
            if not len(buckets.split):
                break
        if chosen is None:
            return False
        self.ibound, iterations = chosen.ibound, min(max(int(work / chosen.work) - 1, 0), _MOST_ITERATIONS)
        given = programs.Bounding(
            self._factors, Queries.of(self._factors, self._joints), self.ibound, iterations
        )
        bounds = self._run(
            programs.keep_sampler, lambda _: given, lambda _: (iterations + 1) * chosen.work, keep=True
        )
        self.upper = min(self.upper, *bounds)
        if self.upper == -math.inf:
            raise Impossible
        return True

    def release(self) -> None:
        """Free the mini-buckets."""
        self._session.prepare(programs.keep_sampler, None, self._budget.run)

    def choose_proposal(self, share: float) -> None:
        """Try proposals at equal cost. The logs of unbiased estimates are the higher, the less they vary."""
        fits = oracle_bytes(self._factors) <= _ORACLE_MEMORY * self._memory
        proposals = [proposal for proposal in _PROPOSALS if fits or not proposal.oracle]
        del proposals[int(self._work(share) / (3 * self._overhead)) :]
        work, record = self._work(share) / max(len(proposals), 1), (0, -math.inf)
        for proposal in proposals:
            pool = Pool()
            each = self._sample(Pool(), proposal, _FEWEST_PARTICLES, 1, work)
            runs = self._runs(_PILOT_RUNS)
            particles = max(self._particles(work, runs, each), _FEWEST_PARTICLES)
            if particles * each < work:
                each = self._sample(pool, proposal, particles, runs, work)
            logs = pool.log_zs
            if len(logs) and (len(logs), logs.mean()) > record:
                record = len(logs), logs.mean()
                self.pool, self._proposal, self._particle_work = pool, proposal, each
                if len(logs) >= _PILOT_RUNS and logs.std() < _EVEN:
                    break

    def sample(self, share: float, afresh: bool = False) -> bool:
        """Add a round of runs to the pool, or to a new one. Returns False if they would be too small."""
        work, runs = self._work(share), self._runs(_ROUND_RUNS)
        particles = self._particles(work, runs, self._particle_work)
        if self._proposal is None or particles < max(
            _FEWEST_PARTICLES, self.pool.particles / self.pool.runs / 8
        ):
            return False
        pool = Pool() if afresh else self.pool
        self._particle_work = self._sample(pool, self._proposal, particles, runs, math.inf)
        self.pool = pool
        return True

    def bound_below(self, share: float, guess: np.ndarray) -> None:
        """Sum exactly the cases of a cutset in which the assignments that were met lie, and a `guess`.

        Given the variables whose buckets are split, elimination is exact.
        """
        work, factors, count = self._work(share), self._factors, self._factors.variable_count
        for ibound in sorted(
            {min(max(self.ibound, 2) + more, self._most) for more in (0, 3, 6, 9)}, reverse=True
        ):
            cut = MiniBuckets(factors, ibound).split
            order = np.concatenate([np.setdiff1d(np.arange(count), cut), cut])
            plan = CutsetTree(factors, cut[:0], order, len(cut)).within(_PASSING_MEMORY * self._memory)
            if plan and plan.shared.work + 4 * plan.case_work < work:
                break
        else:
            return
        met = np.vstack([self._assignments, guess])[:, cut]
        cases, counts = np.unique(met, axis=0, return_counts=True)
        each, actors = int((work - plan.shared.work) / plan.case_work), len(self._turns)
        cases, renumbered = (
            cases[np.argsort(-counts, kind="stable")][: each * actors],
            factors.renumbered(order),
        )
        cost = plan.shared.work + -(-len(cases) // actors) * plan.case_work
        sums = self._run(
            programs.sum_some_cases,
            lambda k: programs.Summing(plan, renumbered, cases[k::actors]),
            lambda _: cost,
        )
        self.lower = max(self.lower, float(np.logaddexp.reduce(sums)))

    def _work(self, share: float) -> float:
        total = self._budget.run.deadline.limit * self._pace if self._budget.timed else self._budget.total
        return total * min(share, 0.8 * self._budget.share_left)

    def _runs(self, least: int) -> int:
        return -(-least // len(self._turns)) * len(self._turns)

    def _particles(self, work: float, runs: int, each: float) -> int:
        most = min(_MOST_PARTICLES, _PASSING_MEMORY * self._memory / particle_bytes(self._factors))
        return int(min((work * len(self._turns) / runs - self._overhead) / each, most))

    def _sample(self, pool: Pool, proposal: Proposal, particles: int, runs: int, allowance: float) -> float:
        """Add runs to a pool, and return the operations of a particle."""
        seeds = [(self._budget.run.options.seed, self._seeds + k) for k in range(runs)]
        self._seeds += runs
        shares = self._run(
            programs.run_sampler,
            lambda k: programs.Sampling(proposal, particles, seeds[k :: len(self._turns)], allowance),
            lambda shares: max(sum(sample.work for sample in samples) for samples in shares),
            paced=particles > _FEWEST_PARTICLES,
        )
        samples = [sample for samples in shares for sample in samples]
        for sample in samples:
            if math.isnan(sample.log_z):
                raise Impossible
            pool.add(particles, sample.log_z, sample.probabilities)
        met = [sample.assignments for sample in samples]
        kept = min(
            _KEPT_ASSIGNMENTS, 1 + int(0.02 * self._memory / self._assignments.itemsize / met[0].shape[1])
        )
        self._assignments = np.vstack([*met, self._assignments])[:kept].copy()
        if len(self._assignments):
            self.lower = max(self.lower, self._factors.log_value(self._assignments[0]))
        return max(sample.particle_work for sample in samples)

    def _run(
        self,
        program: Program,
        inputs: Callable[[int], Any],
        work: Callable[[list[Any]], float],
        keep: bool = False,
        paced: bool = False,
    ) -> list[Any]:
        """Run a program on one block of each actor, and charge its `work`."""
        budget, run, turns = self._budget, self._budget.run, self._turns
        began = run.deadline.elapsed
        start = self._session.prepare if keep else self._session.run
        outputs = start(program, lambda k: inputs(turns[k]) if k in turns else None, run)
        seconds = run.deadline.elapsed - began
        if paced:
            self._pace = work(outputs) / seconds
        # Under a time limit the budget keeps the pace of join-graphs.
        budget.spent += budget.spent * seconds / began if budget.timed else work(outputs)
        return outputs
