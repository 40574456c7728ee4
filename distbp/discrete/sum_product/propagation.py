"""The driver's side of running a plan on a session's blocks."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from distbp.discrete.factors import copy_spans, select, spans
from distbp.discrete.model import pointers
from distbp.discrete.planning.budget import Budget
from distbp.discrete.planning.plan import OPERATIONS_PER_SECOND, Plan
from distbp.discrete.simplify import Impossible, Reduced
from distbp.discrete.sum_product import parts, program
from distbp.discrete.sum_product.clock import Limits
from distbp.discrete.sum_product.loops import Ending, Settings
from distbp.discrete.sum_product.options import MarginalOptions
from distbp.discrete.sum_product.program import Job
from distbp.discrete.tables.circuit import BACKWARD, FORWARD, QUERY
from distbp.runtime.checkpoint import fingerprint
from distbp.runtime.run import Run
from distbp.runtime.session import Session

# Without `maxiter`, a run has stalled once its rate forecasts more iterations than fit in a minute, within
# these bounds. The grace gives damping its chance first.
_FEWEST_MORE, _MOST_MORE, _GRACE = 50, 2000, 40


class Answer(NamedTuple):
    """The marginals of a plan's queries, one after another, for the reduced model that it was made from."""

    reduced: Reduced
    probabilities: np.ndarray
    log_z: float
    ending: Ending
    exact: bool


class Propagation:
    """A plan, compiled on the blocks of a session, where it takes the place of any earlier one."""

    def __init__(
        self, reduced: Reduced, plan: Plan, session: Session, options: MarginalOptions, run: Run
    ) -> None:
        self._reduced, self.plan, self._session, self._options = reduced, plan, session, options
        if session.blocks == 1 and "partitioner" not in options.given:
            self._parts = [parts.whole(plan)]
        else:
            count = len(reduced.state_ptr) - 1
            block_of = parts.assign_blocks(plan, reduced.variables, count, session.blocks, options)
            self._parts = parts.cut(plan, block_of, session.blocks)
        self._readers = [self._factor_readers(part) for part in self._parts]
        session.prepare(program.set_up, self._parts.__getitem__, run)

    def run(
        self,
        run: Run,
        maxiter: int | None,
        reduced: Reduced | None = None,
        punctual: bool = True,
        budget: Budget | None = None,
    ) -> Answer | None:
        """Propagate, with the tables of `reduced` if given. Returns None if it could not end in time.

        A `budget` limits the run, and is charged for it.
        """
        plan, reduced = self.plan, reduced or self._reduced
        tables = reduced.factors.values
        # Without a callback, only a signal asks for a stop, and then nobody waits long for the answer.
        limits = Limits(punctual, budget.allowance if budget else math.inf, self._options.callback is None)
        shares = self._session.run(program.infer, lambda k: self._job(k, tables, maxiter, limits, run), run)
        if budget:
            budget.charge(sum(share.planned for share in shares), sum(share.surcharge for share in shares))
        if any(share.log_z == -math.inf for share in shares):
            raise Impossible
        log_z = sum(share.log_z for share in shares)
        if math.isnan(log_z):
            return None
        count, wiring = plan.factors.factor_count, plan.wiring
        ptr = pointers(plan.table_sizes[count : count + np.count_nonzero(wiring.kind == QUERY)].astype(int))
        probabilities, factor_logs = np.empty(ptr[-1]), np.zeros(count)
        for part, (factors, _), share in zip(self._parts, self._readers, shares, strict=True):
            queries = part.table_ids[part.wiring.table[part.wiring.kind == QUERY]] - count
            probabilities[spans(ptr[queries], ptr[queries + 1] - ptr[queries])] = share.probabilities
            factor_logs[factors] = share.factor_logs
        log_z += factor_logs.sum() + plan.log_scale + reduced.log_scale
        return Answer(reduced, probabilities, float(log_z), shares[0].ending, plan.exact)

    def _factor_readers(self, part: parts.Part) -> tuple[np.ndarray, np.ndarray]:
        """Return the factors that a block needs, and for each a port that reads it."""
        reader = np.empty(len(part.table_ids), np.int64)
        reader[part.wiring.table] = np.arange(len(part.wiring.table))
        count = np.searchsorted(part.table_ids, self.plan.factors.factor_count)
        return part.table_ids[:count], reader[:count]

    @cached_property
    def _name(self) -> str:
        """What snapshots of this wiring are filed under, so that no other takes them for its own."""
        return f"places {fingerprint(self._reduced.variables, self.plan.wiring.cluster_variables)[:16]}"

    def _job(self, k: int, tables: np.ndarray, maxiter: int | None, limits: Limits, run: Run) -> Job:
        starts, (factors, ports) = self.plan.factors.table_ptr, self._readers[k]
        if len(self._parts) > 1:
            starts, tables = select(starts, tables, factors)
        loops = self._settings(self._parts[k], maxiter, run) if len(self.plan.loop) else None
        return Job(ports, starts, tables, loops, limits)

    def _settings(self, part: parts.Part, maxiter: int | None, run: Run) -> Settings:
        plan, options = self.plan, self._options
        name = self._name if options.checkpoint or self._session.placement.workers else ""
        saved, start = None, 0
        if run.saved and name in run.saved.arrays:
            arrays, start = run.saved.arrays, run.saved.iteration
            ids = part.port_ids[part.wiring.kind & (FORWARD | BACKWARD) > 0]
            counts = plan.table_sizes[plan.wiring.table[ids]].astype(np.int64) + 1
            saved = np.empty(counts.sum())
            copy_spans(arrays["values"], arrays[name][ids], saved, pointers(counts), counts)
        criteria = options.criteria(
            maxiter=maxiter,
            start=start,
            first_check=int(maxiter is None or start < maxiter),
            patience=min(max(60 * OPERATIONS_PER_SECOND / plan.cost.iteration, _FEWEST_MORE), _MOST_MORE),
            grace=_GRACE,
        )
        return Settings(criteria, options.sweep, options.damping, plan.ibound, name, saved)
