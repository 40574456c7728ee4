"""What inference on a discrete model would cost, told before any of it is run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from distbp.discrete.budget import ITERATIONS, Budget
from distbp.discrete.evidence import resolve_evidence
from distbp.discrete.model import Model
from distbp.discrete.plan import OPERATIONS_PER_SECOND, Plan
from distbp.discrete.planner import Planner, checked_model, reduce_model
from distbp.discrete.simplify import explained
from distbp.runtime.deadline import Deadline
from distbp.runtime.options import RunOptions
from distbp.runtime.result import Result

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
        What ``method="auto"`` would end with, and its cluster size.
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

    def __str__(self) -> str:
        width = f"at least {self.width_at_least}" if self.induced_width is None else self.induced_width
        choice = {
            "exact": "Exact inference fits the budget",
            "ijgp": f"Exact inference does not fit the budget; auto would reach IJGP({self.ibound})",
            "bp": "Not even the smallest clusters fit the budget; auto would fall back on iterative BP",
        }[self.method]
        lines = [
            f"{self.variables} variables and {self.factors} factors; {self.undecided} variables are undecided.",
            f"The best elimination order found has induced width {width}.",
            f"{choice}, with {self.memory / 1e6:.3g} MB of the {self.memory_limit / 1e6:.0f} MB allowed.",
            "",
            f"{'ibound':>6} {'clusters':>9} {'memory MB':>10} {'operations':>11} {'seconds':>9}",
        ]
        lines += [
            f"{row.ibound:6} {row.clusters:9} {row.memory / 1e6:10.3g} {row.work:11.2g} {row.seconds:9.2g}"
            + "  exact" * row.exact
            + "  over budget" * (not row.fits)
            for row in self.costs
        ]
        return "\n".join(lines if self.costs else lines[:3])


def diagnose_model(
    model: Model,
    evidence: Mapping[Any, Any] | None = None,
    *,
    time_limit: float | None = None,
    memory_limit: float | None = None,
    seed: int = 0,
) -> ModelDiagnosis:
    """Return a model's induced width, and the memory and work of each cluster size.

    The limits are those of the run to be judged, and the order is the one that it would find.

    Examples
    --------
    >>> ring = Model([2] * 4, [([v, (v + 1) % 4], [[2, 1], [1, 2]]) for v in range(4)])
    >>> found = diagnose_model(ring)
    >>> found.induced_width, found.method, [row.ibound for row in found.costs]
    (2, 'exact', [2, 3])
    """
    options = RunOptions.parse({"time_limit": time_limit, "memory_limit": memory_limit, "seed": seed})
    budget = Budget(options, Deadline(time_limit))
    given = resolve_evidence(checked_model(model), evidence)
    with explained(model, given):
        planner = Planner(model, reduce_model(model, given), seed=options.seed)
    width, complete, costs = 0, True, []
    if len(planner.reduced.variables):
        order = planner.order_for_exact(budget.total)
        width, complete = order.width, order.complete
        costs = _costs(planner, budget, width + 1 if complete else 64)
    fitting = [row for row in costs if row.fits]
    top = fitting[-1] if fitting else None
    return ModelDiagnosis(
        variables=model.n_variables,
        factors=model.n_factors,
        undecided=len(planner.reduced.variables),
        has_zeros=not model.values.all(),
        induced_width=width if complete else None,
        width_at_least=width,
        method="exact" if not costs or (top and top.exact) else "ijgp" if top else "bp",
        ibound=top.ibound if top else None,
        memory=top.memory if top else planner.bp().cost.memory if costs else 0.0,
        memory_limit=budget.memory,
        costs=tuple(costs),
    )


def _costs(planner: Planner, budget: Budget, most: int) -> list[Prediction]:
    def predict(ibound: int, plan: Plan) -> Prediction:
        work, clusters = plan.cost.work(ITERATIONS), len(plan.visit_work)
        fits = plan.cost.memory <= budget.memory and work <= budget.total - planner.spent
        return Prediction(
            ibound, plan.exact, clusters, plan.cost.memory, work, work / OPERATIONS_PER_SECOND, fits
        )

    costs: list[Prediction] = []
    for ibound in range(min(2, most), most + 1):
        costs.append(predict(ibound, planner.ijgp(ibound)))
        if costs[-1].exact or costs[-1].memory > _BEYOND * budget.memory:
            break
    if not costs[-1].exact and (exact := planner.exact()):
        costs.append(predict(most, exact))
    return costs
