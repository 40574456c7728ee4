"""What inference on a discrete model would cost, told before any of it is run."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from distbp.discrete.gibbs import as_distribution
from distbp.discrete.joingraph.budget import MEMORY_SHARE, WorkBudget
from distbp.discrete.joingraph.plan import OPERATIONS_PER_SECOND, PropagationPlan
from distbp.discrete.joingraph.planner import Planner
from distbp.discrete.joingraph.schedule import ITERATIONS, IboundSchedule, IboundStep
from distbp.discrete.model.adapters import as_model
from distbp.discrete.model.evidence import resolve_evidence
from distbp.discrete.model.network import Model
from distbp.discrete.model.part import Part
from distbp.discrete.model.simplify import explained, reduce_model
from distbp.discrete.options import JoinGraphOptions
from distbp.discrete.pairwise.model import PairwiseModel
from distbp.resources import format_bytes
from distbp.results import Result
from distbp.runtime.deadline import LimitReached
from distbp.runtime.run import Run

# The table ends at the first cluster size that needs this many times the memory allowed.
_BEYOND = 1000


@dataclass(frozen=True)
class Prediction:
    """The cost of IJGP with clusters of `ibound` variables: ten iterations, or the one that is `exact`.

    `memory` is in bytes and `work` in operations on table entries; `seconds` is that at a nominal pace.
    """

    ibound: int
    exact: bool
    clusters: int
    memory: float
    work: float
    seconds: float
    fits: bool


@dataclass(frozen=True, repr=False, eq=False)
class ModelDiagnosis(Result):
    """What `diagnose` finds for a discrete model. ``str`` puts it in plain words.

    Attributes
    ----------
    variables, factors : int
        Those of the model.
    undecided : int
        The variables left after evidence and impossible states are removed.
    induced_width : int or None
        That of the best order found, an upper bound on the treewidth; None if it is too wide to follow.
    width_at_least : int
        The width that this order is known to reach.
    method, ibound
        What ``method="auto"`` would end with if it did not sample, and its cluster size. It may get a size
        further where smaller clusters converge early, and less far where it samples or sums in logarithms.
    memory : float
        The bytes that it would need, of the `memory_limit` allowed.
    costs : tuple of Prediction
        One for each cluster size.
    """

    variables: int
    factors: int
    undecided: int
    has_zeros: bool
    induced_width: int | None
    width_at_least: int
    method: str
    ibound: int | None
    memory: float
    memory_limit: float
    costs: tuple[Prediction, ...]

    def to_dict(self, vectors: bool = True) -> dict[str, Any]:
        """Return plain data, always with the table of costs."""
        return super().to_dict(vectors=True)

    def summary(self) -> dict[str, str]:
        """Return a label and a few plain words for each finding."""
        width = f"at least {self.width_at_least}" if self.induced_width is None else self.induced_width
        choice = {
            "exact": "be exact",
            "ijgp": f"approximate, as exact does not fit, by sampling or up to IJGP({self.ibound})",
            "bp": "fall back on iterative BP, as even the smallest clusters do not fit in memory",
        }[self.method]
        memory = f"{format_bytes(self.memory)} of the {format_bytes(self.memory_limit)} allowed"
        return {
            "variables": f"{self.variables:,}, of which {self.undecided:,} are undecided",
            "factors": f"{self.factors:,}{', with zeros' * self.has_zeros}",
            "induced width": f"{width}, along the best order found",
            "auto would": f"{choice}, in about {memory}",
        }

    def table(self) -> list[tuple[str, ...]]:
        """Return the costs as rows of text, under a row of headings."""
        rows: list[tuple[str, ...]] = [("ibound", "clusters", "memory", "operations", "seconds", "")]
        for row in self.costs:
            notes = ["exact"] * row.exact + ["over budget"] * (not row.fits)
            figures = format_bytes(row.memory), f"{row.work:.2g}", f"{row.seconds:.2g}"
            rows.append((str(row.ibound), f"{row.clusters:,}", *figures, ", ".join(notes)))
        return rows

    def __str__(self) -> str:
        findings = [f"{label:<18} {text}" for label, text in self.summary().items()]
        rows = ["".join(f"{cell:<12}" for cell in row).rstrip() for row in self.table()]
        return "\n".join([*findings, "", *rows])


def diagnose_model(
    model: Model | PairwiseModel, evidence: Mapping[Any, Any] | None = None, **limits: Any
) -> ModelDiagnosis:
    """Return a model's induced width, and the memory and work of each cluster size.

    `time_limit`, `memory_limit` and `seed` are those of the run to be judged. The diagnosis keeps to the
    time limit too: on a large model, its table ends where the time ran out.

    Examples
    --------
    >>> ring = Model([2] * 4, [([v, (v + 1) % 4], [[2, 1], [1, 2]]) for v in range(4)])
    >>> found = diagnose_model(ring)
    >>> found.induced_width, found.method, [row.ibound for row in found.costs]
    (2, 'exact', [2, 3])
    """
    options = JoinGraphOptions.parse(limits)
    options.reject(*sorted(options.given - {"time_limit", "memory_limit", "seed"}), because="to a diagnosis")
    model = as_distribution(model) if isinstance(model, PairwiseModel) else as_model(model)
    given = resolve_evidence(model, evidence)
    part = Part(model, given)
    with Run(options) as run, explained(model, given), part.blaming():
        planner = Planner(part.model, reduce_model(part.model, part.evidence), options, run.deadline)
        width, complete, costs, step, memory = 0, True, [], None, 0.0
        if len(planner.reduced.variables):
            schedule = IboundSchedule(planner, options, run)
            step = schedule.foresee()
            width, complete = planner.narrowest.width, planner.narrowest.complete
            memory = schedule.budget.bytes_for(step.plan)
            costs = _costs(planner, schedule.budget, step)
    return ModelDiagnosis(
        variables=model.n_variables,
        factors=model.n_factors,
        undecided=int((part.variables[planner.reduced.variables] >= 0).sum()),
        has_zeros=model.has_zeros,
        induced_width=width if complete else None,
        width_at_least=width,
        method=step.method if step else "exact",
        ibound=step.ibound if step else None,
        memory=memory,
        memory_limit=run.memory(share=MEMORY_SHARE),
        costs=tuple(costs),
    )


def _costs(planner: Planner, budget: WorkBudget, chosen: IboundStep) -> list[Prediction]:
    def predict(ibound: int, plan: PropagationPlan) -> Prediction:
        work = plan.cost.work(ITERATIONS)
        clusters = len(plan.visit_work)
        fits = ibound <= (chosen.ibound or 0) and plan.exact <= chosen.plan.exact and budget.fits(plan)
        return Prediction(
            ibound, plan.exact, clusters, budget.bytes_for(plan), work, work / OPERATIONS_PER_SECOND, fits
        )

    order, costs = planner.narrowest, []
    most = order.width + 1 if order.complete else 64
    with suppress(LimitReached):
        for ibound in range(min(2, most), most):
            costs.append(predict(ibound, planner.bounded(ibound)))
            if costs[-1].exact or costs[-1].memory > _BEYOND * budget.memory:
                break
        if order.complete and not (costs and costs[-1].exact):
            planner.adopt(order)
            costs.append(predict(most, chosen.plan if chosen.plan.exact else planner.bounded(most)))
    return costs
