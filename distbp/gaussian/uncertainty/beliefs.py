"""The variances that min-sum believes in. They are the true ones only on a forest, with c = 1."""

from contextlib import closing

from distbp.errors import NotConvergedError
from distbp.gaussian.choice import Choice
from distbp.gaussian.conditioning import Conditioned
from distbp.gaussian.matrix import Matrix
from distbp.gaussian.sweeps.method import MinSum
from distbp.gaussian.uncertainty.inverse import Inverse, in_process
from distbp.gaussian.uncertainty.options import VarianceOptions, Variances
from distbp.gaussian.uncertainty.precision import for_iteration
from distbp.runtime.coordinator import Stop
from distbp.runtime.watch import Watch


def beliefs(matrix: Matrix, options: VarianceOptions, watch: Watch) -> Variances:
    """Return 1 / P_i once the precision messages have settled."""
    conditioned, unit = for_iteration(matrix)
    # Messages settle on some matrices that have no variances at all.
    with closing(Choice(Conditioned(conditioned), in_process(options))) as choice:
        Inverse(choice, watch).require_definite()
    with closing(MinSum(conditioned, options.for_solver("min-sum"))) as method:
        method.set_up(watch)
        precisions, stop, sweeps, settings = method.precisions(watch)
    watch.end()
    if stop == Stop.DIVERGED or not (precisions > 0).all():
        raise NotConvergedError("min-sum's precision messages diverged; leave c unset, or use method='exact'")
    weight = "a c for each edge" if settings["c"] is None else f"c = {settings['c']:.3g}"
    reason = f"min-sum's beliefs with {weight}: not the true variances, and on a grid several times too small"
    if stop != Stop.CONVERGED:
        reason += f"; stopped early ({stop})"
    converged = stop == Stop.CONVERGED
    result = Variances(
        unit**2 / precisions, False, "min-sum", reason, None, converged, sweeps, **watch.account()
    )
    if not converged and not watch.stopping:
        raise NotConvergedError(f"min-sum's precision messages did not settle ({stop}); allow more", result)
    return result
