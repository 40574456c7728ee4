"""What ``method="auto"`` does with its budget where exact marginals are out of reach.

A little IJGP comes first, then bounds and a trial of sampling. If the samples correct the marginals, or are
steadier than they, sampling gets the rest. If not, IJGP does: under conditioning if it has several fixed
points, and else with larger clusters.
"""

from collections.abc import Iterator
from typing import Any

from distbp.discrete.joingraph.conditioning import Conditioning
from distbp.discrete.joingraph.driver import ClusterBeliefs, JoinGraphDriver
from distbp.discrete.joingraph.refinement.elementary import likeliest
from distbp.discrete.joingraph.refinement.pool import Blend
from distbp.discrete.joingraph.refinement.sampling import SamplingRuns
from distbp.discrete.joingraph.schedule import ITERATIONS, IboundSchedule, IboundStep, at_most
from distbp.errors import Interrupted
from distbp.results import Reason
from distbp.runtime.deadline import LimitReached

# Shares of the budget.
_OPENING, _UPPER, _PILOTS, _TRIAL, _LOWER, _ROUND = 0.15, 0.1, 0.1, 0.1, 0.05, 0.3
# Pilot runs whose estimates of log Z differ by more than this do not get a trial, unless they refute IJGP.
_HOPELESS = 6.0
# Messages that change by less than this are near a fixed point.
_SETTLED = 1e-3
_FIRST_ITERATIONS = 3 * ITERATIONS


def best_beliefs(driver: JoinGraphDriver) -> ClusterBeliefs:
    """Return the best beliefs that the call's method and budget allow."""
    schedule, run = driver.schedule, driver.schedule.budget.run
    # Without a time limit, a cap on the clusters or the iterations asks for IJGP alone.
    if not schedule.automatic or ({"ibound", "maxiter"} & run.options.given and not schedule.budget.timed):
        return driver.beliefs()
    best = driver.beliefs(_opening(schedule))
    if best.reason == Reason.EXACT or best.reduced is not schedule.planner.reduced or run.spent():
        return best
    refiner = _Refiner(driver, best)
    try:
        refiner.refine()
    except (Interrupted, LimitReached):
        refiner.cut_short = True
    return refiner.result()


def _opening(schedule: IboundSchedule) -> Iterator[IboundStep]:
    """Yield the schedule's steps, as long as they are exact or leave most of the budget."""
    budget, numbering = schedule.budget, None
    for step in schedule.steps():
        short = step.plan.cost.work(_FIRST_ITERATIONS) <= _OPENING * budget.left
        if step.plan.exact:
            yield step
        elif short:
            yield step._replace(maxiter=at_most(_FIRST_ITERATIONS, step.maxiter))
        elif numbering is schedule.planner.reduced:
            return
        else:
            yield step
        numbering = None if step.plan.exact else schedule.planner.reduced


class _Refiner:
    """Improves on the beliefs of IJGP. It has a result at every moment."""

    def __init__(self, driver: JoinGraphDriver, first: ClusterBeliefs) -> None:
        self._driver, self._ijgp = driver, first
        self._budget, self._reduced = driver.schedule.budget, first.reduced
        self._runs = SamplingRuns(driver.schedule.planner, self._budget, driver.session, driver.schedule.most)
        self.cut_short = False

    def refine(self) -> None:
        runs, run = self._runs, self._budget.run
        if bounded := runs.bound_above(_UPPER):
            runs.choose_proposal(_PILOTS)
            if runs.pool.runs and (self._blend().sampled or runs.pool.log_zs.std() < _HOPELESS):
                runs.sample(_TRIAL, afresh=True)
        runs.bound_below(_LOWER, likeliest(self._reduced.factors, self._ijgp.probabilities))
        blend = self._blend()
        if not blend.share and blend.spread >= max(self._ijgp.change or 0.0, self._ijgp.residual):
            runs.release()
            # Samples that refute its log Z go on afterwards.
            with self._budget.reserving(0.7 * blend.sampled):
                if not self._condition():
                    self._rise()
            wanted = blend.sampled or (self._budget.timed and runs.pool.runs)
            if not wanted or self._budget.share_left < _UPPER or run.spent():
                return
            bounded = runs.bound_above(self._budget.share_left / 3)
        while bounded and not self._report() and runs.sample(_ROUND):
            pass

    def result(self) -> ClusterBeliefs:
        runs, run, blend, scale = self._runs, self._budget.run, self._blend(), self._reduced.log_scale
        limit = Reason.TIME_LIMIT if self._budget.timed else Reason.BUDGET
        best = self._ijgp._replace(bounds=(runs.lower + scale, runs.upper + scale))
        if blend.sampled:
            best = best._replace(
                probabilities=blend.probabilities,
                log_z=blend.log_z + scale,
                reason=limit,
                iterations=runs.pool.particles,
                method="sampling",
                change=blend.share * blend.spread if blend.share else best.change,
            )
        if run.stopping or (self.cut_short and not best.reason.converged):
            best = best._replace(reason=Reason.INTERRUPTED if run.stopping else limit)
        return best

    def _blend(self) -> Blend:
        ijgp, runs = self._ijgp, self._runs
        # Among hard constraints, the Bethe estimate of messages that have not settled can be anything.
        credible = ijgp.residual < _SETTLED or not runs.constrained
        return runs.pool.blend(ijgp.probabilities, ijgp.log_z - self._reduced.log_scale, credible)

    def _report(self) -> bool:
        """Record the state of sampling, and say whether the call must end."""
        best, run = self.result(), self._budget.run
        details: dict[str, Any] = {
            "ibound": self._runs.ibound,
            "log_z": best.log_z,
            "log_z_bounds": best.bounds,
        }
        run.report(self._runs.pool.particles, best.change or 0.0, **details)
        return run.stopping

    def _rise(self) -> None:
        """Go on with the larger clusters that the rest of the budget allows."""
        best, schedule = self._ijgp, self._driver.schedule
        assert best.step is not None
        least = (best.step.ibound or 0) + (best.reason != Reason.BUDGET)
        steps = (step for step in schedule.rising(reorder=False) if (step.ibound or 0) >= least)
        if self._budget.share_left > 0 and not self._budget.run.stopping:
            self._ijgp = self._driver.beliefs(steps, best)

    def _condition(self) -> bool:
        """Look for a second fixed point of IJGP, and condition if there is one. Returns whether it did."""
        first, budget, run = self._ijgp, self._budget, self._budget.run
        assert first.step is not None
        step = first.step._replace(maxiter=_FIRST_ITERATIONS, may_abort=True)
        work = step.plan.cost.work(min(_FIRST_ITERATIONS, 1.5 * first.iterations))
        # The first messages are made beside the plan's own.
        if (
            first.residual >= _SETTLED
            or 5 * work > budget.left
            or 3 * budget.bytes_for(step.plan) > budget.memory
        ):
            return False
        with run.nested() as budget.run:
            try:
                for mixture in Conditioning(self._driver.place(step), budget, work).mixtures(first):
                    self._ijgp = mixture
            finally:
                budget.run = run
        return self._ijgp is not first
