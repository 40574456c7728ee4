"""Chooses how to split exact inference, so that it fits the memory and the busiest block ends soonest."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from distbp.discrete.joingraph.construction.junction import junction_tree, parents, subtree_sums
from distbp.discrete.joingraph.exact.cutset import CutsetPlan, CutsetTree
from distbp.discrete.joingraph.plan import PropagationPlan, Queries, plan_graph
from distbp.discrete.model.factors import Factors
from partitioners._core.interruption import poll
from partitioners._core.segments import lengths, select
from partitioners.ordering.annealing import Annealer

# The order is annealed again after a variable that adds this much work, for this share of the work.
_COSTLY, _ANNEALING_SHARE = 1.03, 0.001
_FEWEST_SWEEPS, _MOST_SWEEPS, _WARM = 100, 3000, 3.0
# A larger cutset must take at most this share of the time. The search ends after so many that do not.
_GAIN, _MISSES = 0.99, 2
# In operations: sending an entry of a message to another block, and the first write to a byte.
_SEND_WORK, _TOUCH_WORK = 6, 0.5


def with_page_faults(plan: PropagationPlan, work: float, blocks: int) -> float:
    """Return a block's `work` with that of getting its memory, which favours plans that use it again."""
    return work + _TOUCH_WORK * plan.cost.memory / blocks


class ExactChoice:
    """Makes the exact plans of `factors`, numbered along an order. No cutset has a variable of `joints`."""

    def __init__(self, factors: Factors, joints: np.ndarray, seed: int) -> None:
        self._factors, self._joints, self._seed = factors, joints, seed
        self._orders = [np.arange(factors.variable_count)]  # for each size of the cutset

    def whole(self, blocks: int) -> tuple[PropagationPlan, float]:
        """Return the plan that keeps every message, and the operations until its last block ends.

        Several blocks take the subtrees around the centre, so the two halves of a chain run side by side.
        """
        tree = junction_tree(self._factors, centred=blocks > 1)
        plan = plan_graph(self._factors, tree, Queries.of(self._factors, self._joints))
        if blocks == 1:
            return plan, plan.cost.once
        parent, work = parents(tree), plan.visit_work
        below, counts = subtree_sums(parent, work), subtree_sums(parent, np.ones_like(parent))
        centre = np.argmax(below)
        tops = np.flatnonzero((parent == centre) | (parent < 0))
        block_of, loads = np.zeros_like(parent), np.zeros(blocks)
        for top in tops[np.argsort(-below[tops], kind="stable")][1:]:
            block = block_of[top + 1 - counts[top] : top + 1] = np.argmin(loads)
            loads[block] += below[top]
        busiest = (loads.max() + work[centre]) / work.sum() * plan.cost.once
        return replace(plan, block_of=block_of), busiest + _SEND_WORK * work[centre]

    def conditioned(self, memory: float, blocks: int, most_work: float, saves: bool) -> CutsetPlan | None:
        """Return the quickest plan of cases within `memory` and `most_work`, if there is one.

        Cases differ in length, and an unfinished one is lost. So with several blocks, or if finished cases
        are to be saved, a plan is taken to need half a case more.
        """
        best, least, misses = None, math.inf, 0
        for tree in self._growing():
            cases = math.prod(self._factors.cardinalities[tree.order[len(tree.order) - tree.cut :]].tolist())
            plan = tree.within(memory, blocks)
            if plan is None:
                # Sharing cannot save what the largest cluster takes in every case.
                if cases * max(tree.plan.cluster_sizes.max(), 1e5) / blocks > min(most_work, least):
                    break
                continue
            work = with_page_faults(plan, plan.cost.once + (blocks > 1 or saves) * plan.case_work / 2, blocks)
            misses += len(plan.varying.recomputation.legs) == 1 and cases >= blocks
            if work < _GAIN * least:
                best, least, misses = plan, work, 0
            elif misses >= _MISSES or work > 1.5 * least:
                break
        return best if best and best.cost.once <= most_work else None

    def given(self, order: np.ndarray, cut: int, memory: float, blocks: int) -> CutsetPlan | None:
        """Return the plan of a cutset that was chosen before."""
        return CutsetTree(self._factors, self._joints, order, cut).within(memory, blocks)

    def _growing(self) -> Iterator[CutsetTree]:
        for cut, order in enumerate(self._orders):
            yield (tree := CutsetTree(self._factors, self._joints, order, cut))
        while larger := self._extended(tree):
            poll()
            self._orders.append(larger.order)
            yield (tree := larger)

    def _extended(self, tree: CutsetTree) -> CutsetTree | None:
        """Add the variable that adds the least work for what it takes off the largest clusters."""
        graph, work, states = tree.plan.graph, tree.plan.visit_work, tree.plan.graph.cardinalities

        def share(weights: np.ndarray) -> np.ndarray:
            each = (weights / weights.sum()).repeat(lengths(graph.cluster_ptr))
            return np.bincount(graph.cluster_variables, each, len(states))

        growth = 1 + (states - 1) * (1 - share(work))
        shrinkage = -np.log1p(-share((work / work.max()) ** 2) * (1 - states**-2.0))
        score = (np.log(growth) + 0.01 * np.log(states)) / (shrinkage + 1e-300)
        queried = select(self._factors.scope_ptr, self._factors.scopes, self._joints)[1]
        score[np.argsort(tree.order)[queried]] = np.inf
        chosen = int(score.argmin())
        if len(states) == 1 or score[chosen] == np.inf:
            return None
        order, cut = np.append(np.delete(tree.order, chosen), tree.order[chosen]), tree.cut + 1
        found = CutsetTree(self._factors, self._joints, order, cut)
        if growth[chosen] < _COSTLY:
            return found
        cases = self._factors.cardinalities[order[-cut:]].prod(dtype=float)
        return self._annealed(found, _ANNEALING_SHARE * cases * found.plan.cost.once)

    def _annealed(self, tree: CutsetTree, steps: float) -> CutsetTree:
        rest = tree.plan.factors
        annealer = Annealer(rest.scope_ptr, rest.scopes, np.log2(rest.cardinalities))
        sweeps = min(annealer.sweeps(steps), _MOST_SWEEPS)
        if sweeps < _FEWEST_SWEEPS:
            return tree
        order = tree.order.copy()
        order[: -tree.cut] = order[annealer.run(np.arange(rest.variable_count), sweeps, self._seed, _WARM)]
        found = CutsetTree(self._factors, self._joints, order, tree.cut)
        return found if found.plan.cost.once < tree.plan.cost.once else tree
