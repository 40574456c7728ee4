"""Decides whether exact inference is split, and on how many workers."""

import math
from typing import NamedTuple

import numpy as np

from distbp.discrete.joingraph.budget import WorkBudget
from distbp.discrete.joingraph.exact.choice import ExactChoice, with_page_faults
from distbp.discrete.joingraph.exact.cutset import CutsetPlan
from distbp.discrete.joingraph.plan import OPERATIONS_PER_SECOND, PropagationPlan
from distbp.discrete.joingraph.planner import Planner
from distbp.runtime.block import Placement

# Choosing takes too long for a plan of fewer operations than this, in all and for each cluster.
_LONG, _LONG_PER_CLUSTER = 3e7, 5000
# Above this many bytes, cases that use the same memory again can be quicker than one pass.
_LARGE = 2e8
# Cases leave this much of the memory to the interpreter and its libraries, if they can.
_PROCESS_BYTES = 2e8
# Large tables are passed this much faster than the nominal pace.
_PACE = 2.0
# Cases may take so many times as long as one pass, since a checkpoint or the loss of an actor spares them.
_SAVING, _SHARING = 1.5, 1.25


class ExactSplit(NamedTuple):
    """An exact plan, the operations until it ends, and the placement that it was made for, if any."""

    plan: PropagationPlan
    work: float
    placement: Placement | None = None


def most_workers(budget: WorkBudget) -> int:
    """Return how many workers may extend the reach of exact inference.

    Workers that nobody asked for count only under a time limit, so that otherwise every machine gives one
    answer.
    """
    seconds = budget.run.deadline.remaining / 2 if budget.timed else 0.0
    return max(1, min(budget.run.options.placement(seconds)))


def split_exact(planner: Planner, budget: WorkBudget, most_work: float) -> ExactSplit | None:
    """Return the quickest exact plan that fits the memory, or None if it takes more than `most_work`."""
    plan, options = planner.exact(), budget.run.options
    if plan is None:
        return None
    short = plan.cost.once < max(_LONG, _LONG_PER_CLUSTER * len(plan.visit_work))
    short &= not (budget.run.saved and "cutset" in budget.run.saved.arrays)
    if planner.maximizes or (budget.fits(plan) and (short or not options.auto_partition)):
        found = ExactSplit(plan, plan.cost.once) if budget.fits(plan) else None
    else:
        choice = ExactChoice(planner.reduced.factors, planner.joints, options.seed)
        placement = options.placement()
        found = _quickest(choice, planner, budget, placement, most_work * most_workers(budget))
        if found and not placement.workers and (found.work <= most_work or budget.timed):
            found = _on_workers(found, choice, planner, budget, most_work)
    return found if found and found.work <= most_work else None


def cutset_labels(variables: np.ndarray, plan: CutsetPlan) -> dict[str, np.ndarray]:
    """Return what a snapshot holds so that its plan can be made again."""
    return {"order": variables[plan.order], "cutset": plan.states}


def _on_workers(
    alone: ExactSplit, choice: ExactChoice, planner: Planner, budget: WorkBudget, most_work: float
) -> ExactSplit:
    """Return a plan for workers that nobody asked for, if they pay."""
    placement = budget.run.options.placement(alone.work / OPERATIONS_PER_SECOND / _PACE)
    found = _quickest(choice, planner, budget, placement, most_work) if placement.workers else None
    return found if found and found.work < 0.7 * alone.work else alone


def _quickest(
    choice: ExactChoice, planner: Planner, budget: WorkBudget, placement: Placement, most_work: float
) -> ExactSplit | None:
    blocks, saved, options = placement.blocks, budget.run.saved, budget.run.options
    memory, turns = budget.memory - planner.held, blocks / max(1, min(placement))
    if saved and "cutset" in saved.arrays:
        order = planner.reduced.numbers()[saved.arrays["order"]]
        if resumed := choice.given(order, len(saved.arrays["cutset"]), memory, blocks):
            left = 1 - saved.iteration / resumed.cases
            return ExactSplit(resumed, turns * left * resumed.cost.once, placement)
    plan, work = choice.whole(blocks)
    work = work if budget.fits(plan) else math.inf
    saves = options.checkpoint is not None
    if work == math.inf or blocks > 1 or saves or plan.cost.memory > _LARGE:
        # The driver holds the plan, the order search, and the model along two orders.
        memory -= 3 * plan.own_bytes
        to_beat = (_SAVING if saves else _SHARING if blocks > 1 else 1) * with_page_faults(plan, work, blocks)
        for room in max(memory - _PROCESS_BYTES, memory / 2), memory:
            cases = choice.conditioned(room, blocks, min(most_work, to_beat), saves)
            if cases and budget.fits(cases) and with_page_faults(cases, cases.cost.once, blocks) < to_beat:
                return ExactSplit(cases, turns * cases.cost.once, placement)
            if work < math.inf:
                break
    return ExactSplit(plan, turns * work, placement) if work < math.inf else None
