"""Plans exact inference under conditioning: one junction tree, passed once for each case of a cutset."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from distbp.discrete.joingraph.construction.junction import junction_tree, parents, subtree_sums
from distbp.discrete.joingraph.exact.recomputation import Recomputation, arrange
from distbp.discrete.joingraph.plan import PlanCost, PropagationPlan, Queries, plan_graph
from distbp.discrete.joingraph.tables.layout import UP
from distbp.discrete.model.factors import Factors, joint_sizes
from partitioners._core.segments import owners, pointers

# In operations: the interpreter's share of a case, slicing a value or a scope's variable, and summing an
# entry over the cases in logarithms.
_CASE_WORK, _SLICE_WORK, _SUM_WORK = 3e5, 10, 40
# The arrays that hold what is summed over the cases.
_SUM_COPIES = 6


class Part(NamedTuple):
    """Clusters that are passed together, and the operations of both passes."""

    clusters: np.ndarray
    recomputation: Recomputation
    work: float


@dataclass(frozen=True, kw_only=True)
class CutsetPlan(PropagationPlan):
    """The plan of the model that is left in each case. Its `factors` hold no values.

    Attributes
    ----------
    order : ndarray
        The order of elimination, which ends with the cutset.
    states : ndarray
        The number of states of each variable of the cutset.
    kept, sliced : ndarray
        For each factor here, its number in the whole model, and whether it differs from case to case.
    shared, varying : Part
        The subtrees that are the same in every case and are passed once, and the rest.
    boundary : ndarray
        The edge ends by which the shared subtrees send to the rest.
    blocks : int
        The blocks that share the cases. Each holds all the tables of one case.
    """

    order: np.ndarray
    states: np.ndarray
    kept: np.ndarray
    sliced: np.ndarray
    shared: Part
    varying: Part
    boundary: np.ndarray
    blocks: int

    @property
    def cases(self) -> int:
        return math.prod(self.states.tolist())

    @property
    def case_work(self) -> float:
        """The operations of one case."""
        slicing = _SLICE_WORK * (len(self.factors.values) + len(self.factors.scopes))
        return self.varying.work + _CASE_WORK + slicing + _SUM_WORK * self._summed

    @property
    def length(self) -> int:
        """The values that the messages take turns to use."""
        return max(self.shared.recomputation.length, self.varying.recomputation.length)

    @property
    def offsets(self) -> np.ndarray:
        """Where each table lies among those values, after the slot of its depth; -1 if it lies apart."""
        starts = np.maximum(self.shared.recomputation.offsets, self.varying.recomputation.offsets)
        ends, offsets = np.flatnonzero(self.graph.kind == UP), np.full(len(self.table_sizes), -1)
        starts = starts[self.graph.cluster[ends]]
        offsets[self.graph.table[ends]] = starts + (starts >= 0)
        return offsets

    @cached_property
    def _summed(self) -> float:
        return self.table_sizes[self.graph.table[self.boundary]].sum() + self.factors.cardinalities.sum()

    @cached_property
    def cost(self) -> PlanCost:
        """The operations of the busiest block, and the memory of all."""
        whole, messages = super().cost, self.table_sizes[self.graph.table[self.graph.kind == UP]].sum()
        memory = whole.memory + 8 * (self.length - messages + _SUM_COPIES * self._summed)
        setting_up = self.making - messages + self.length
        once = setting_up + self.shared.work + -(-self.cases // self.blocks) * self.case_work
        return PlanCost(float(once), 0.0, float(self.blocks * memory))


class CutsetTree:
    """The junction tree of `factors` along `order`, given the last `cut` variables. It reads no table."""

    def __init__(self, factors: Factors, joints: np.ndarray, order: np.ndarray, cut: int) -> None:
        free, owner = len(order) - cut, owners(factors.scope_ptr)
        self.order, self.cut = order, cut
        self._states = factors.cardinalities[order[free:]]
        names = np.argsort(order)[factors.scopes]
        arities = np.bincount(owner[names < free], minlength=factors.factor_count)
        self._kept = np.flatnonzero(arities)
        self._sliced = (arities < factors.arities)[self._kept]
        scopes = names[np.lexsort((names, owner))]
        structure = factors.cardinalities[order[:free]], pointers(arities[self._kept]), scopes[scopes < free]
        table_ptr = pointers(joint_sizes(*structure).astype(np.int64))
        rest = Factors(*structure, table_ptr, np.broadcast_to(0.0, table_ptr[-1]))
        self._tree = junction_tree(rest)
        self.plan = plan_graph(rest, self._tree, Queries.of(rest, np.searchsorted(self._kept, joints)))

    def within(self, memory: float, blocks: int = 1) -> CutsetPlan | None:
        """Return the plan that recomputes as little as `memory` allows, or None if that is too small."""
        plan, graph, parent = self.plan, self.plan.graph, parents(self._tree)
        sizes, ends = np.zeros(len(parent)), np.flatnonzero(graph.kind == UP)
        sizes[graph.cluster[ends]] = plan.table_sizes[graph.table[ends]] + 1
        if 8 * sizes.max() > memory:
            return None
        shared = self._shared(parent, sizes)
        boundary = ends[shared[graph.cluster[ends]] & ~shared[parent[graph.cluster[ends]]]]
        summed = plan.table_sizes[graph.table[boundary]].sum() + graph.cardinalities.sum()
        room = (memory / blocks - plan.cost.memory) / 8 + sizes.sum() - len(ends) - _SUM_COPIES * summed
        parts, work = [], plan.visit_work
        for clusters in np.flatnonzero(shared), np.flatnonzero(~shared):
            if (found := arrange(clusters, parent, sizes.astype(np.int64), room)) is None:
                return None
            again = sum(work[leg.again].sum() for leg in found.legs)
            parts.append(Part(clusters, found, 2 * work[clusters].sum() + again))
        # The cases overwrite the shared subtrees' messages, which are then computed again.
        parts[0] = parts[0]._replace(work=parts[0].work + work[shared].sum())
        return CutsetPlan(
            plan.factors,
            graph,
            plan.inward,
            plan.loop,
            plan.outward,
            exact=True,
            order=self.order,
            states=self._states,
            kept=self._kept,
            sliced=self._sliced,
            shared=parts[0],
            varying=parts[1],
            boundary=boundary,
            blocks=blocks,
        )

    def _shared(self, parent: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Return which clusters lie in subtrees that no case changes, and that are worth sharing."""
        changed = np.bincount(self._tree.factor_home[self._sliced], minlength=len(parent))
        constant = subtree_sums(parent, changed) == 0
        tops = np.flatnonzero(constant & (subtree_sums(parent, self.plan.visit_work) > _SUM_WORK * sizes))
        firsts = tops + 1 - subtree_sums(parent, np.ones_like(parent))[tops]
        marks = np.bincount(firsts, minlength=len(parent) + 1) - np.bincount(
            tops + 1, minlength=len(parent) + 1
        )
        return (marks.cumsum()[:-1] > 0) & (self.cut > 0)
