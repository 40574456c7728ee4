"""The variances that min-sum believes in. They are the true ones only on a forest, with c = 1."""

from contextlib import closing

from distbp.errors import NotConvergedError
from distbp.gaussian.choice import Choice
from distbp.gaussian.conditioning import Conditioned
from distbp.gaussian.matrix import Matrix
from distbp.gaussian.methods.relaxation.method import MinSum
from distbp.gaussian.variances.inverse import Inverse, in_process
from distbp.gaussian.variances.options import VarianceOptions, Variances
from distbp.gaussian.variances.precision import for_iteration
from distbp.results import Reason
from distbp.runtime.run import Run


def beliefs(matrix: Matrix, options: VarianceOptions, run: Run) -> Variances:
    """Return 1 / P_i once the precision messages have settled."""
    conditioned, unit = for_iteration(matrix)
    # Messages settle on some matrices that have no variances at all.
    with closing(Choice(Conditioned(conditioned), in_process(options))) as choice:
        Inverse(choice, run).require_definite()
    with closing(MinSum(conditioned, options.for_solver("min-sum"))) as method:
        method.set_up(run)
        precisions, stop, sweeps, settings = method.precisions(run)
    run.end()
    if stop == Reason.DIVERGED or not (precisions > 0).all():
        raise NotConvergedError("min-sum's precision messages diverged; leave c unset, or use method='exact'")
    weight = "a c for each edge" if settings["c"] is None else f"c = {settings['c']:.3g}"
    reason = f"min-sum's beliefs with {weight}: not the true variances, and on a grid several times too small"
    if stop != Reason.CONVERGED:
        reason += f"; stopped early ({stop})"
    converged = stop == Reason.CONVERGED
    result = Variances(
        unit**2 / precisions, False, "min-sum", reason, None, converged, sweeps, **run.account()
    )
    if not converged and not run.stopping:
        raise NotConvergedError(f"min-sum's precision messages did not settle ({stop}); allow more", result)
    return result
