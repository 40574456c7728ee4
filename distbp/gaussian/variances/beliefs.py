"""The variances that min-sum believes in. They are the true ones only on a forest, with c = 1."""

from contextlib import closing

from distbp.errors import NotConvergedError
from distbp.gaussian.deployment import Deployment, resident
from distbp.gaussian.matrix.rows import Vector
from distbp.gaussian.matrix.sources import Source
from distbp.gaussian.methods.relaxation.method import MinSum
from distbp.gaussian.variances.inverse import Inverse, fast_driver
from distbp.gaussian.variances.options import VarianceOptions, Variances
from distbp.gaussian.variances.proper import load_proper
from distbp.results import Reason
from distbp.runtime.block import Block, Step
from distbp.runtime.coordinator import Criteria, Status
from distbp.runtime.run import Run


def beliefs(source: Source, options: VarianceOptions, run: Run) -> Variances:
    """Return 1 / P_i once the precision messages have settled."""
    criteria = options.criteria(patience=100_000, grace=1000)
    with closing(Deployment("min-sum", source, options.for_solver())) as messages:
        load_proper(messages, run)
        # Messages settle on some matrices that have no variances at all.
        with fast_driver(source, options) as driver:
            Inverse(driver, run).require_definite()
        parts = messages.run(_settle, lambda _: criteria, run)
        values = messages.distribution.assemble([part[0] for part in parts])
    _, status, c = parts[0]
    if status.reason == Reason.DIVERGED or not (values > 0).all():
        raise NotConvergedError("min-sum's precision messages diverged; leave c unset, or use method='exact'")
    weight = "a c for each edge" if c is None else f"c = {c:.3g}"
    note = f"min-sum's beliefs with {weight}: not the true variances, and on a grid several times too small"
    if status.reason != Reason.CONVERGED:
        note += f"; stopped early ({status.reason})"
    result = run.result(
        Variances,
        status.reason,
        method="min-sum",
        iterations=status.iteration,
        values=values,
        exact=False,
        note=note,
    )
    if not (result.converged or run.stopping):
        raise NotConvergedError(
            f"min-sum's precision messages did not settle ({result.reason}); allow more", result
        )
    return result


def _settle(block: Block, criteria: Criteria) -> Step[tuple[Vector, Status, float | None]]:
    kept = resident(block)
    method: MinSum = yield from kept.ready(block)
    precisions, status = yield from method.precisions(block, criteria)
    values = yield from kept.for_driver(block, kept.operator.unit**2 / precisions)
    return values, status, method.weighting.c
