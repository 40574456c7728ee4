"""The variances that min-sum believes in. They are the true ones only on a forest, with c = 1."""

from contextlib import closing

import numpy as np

from distbp.errors import NotConvergedError
from distbp.gaussian.matrix import Matrix
from distbp.gaussian.solver import solve
from distbp.gaussian.sweeps.method import MinSum
from distbp.gaussian.system import InconsistentError
from distbp.gaussian.uncertainty.options import VarianceOptions, Variances
from distbp.gaussian.uncertainty.precision import SingularError, for_iteration
from distbp.runtime.coordinator import Stop
from distbp.runtime.watch import Watch


def beliefs(matrix: Matrix, options: VarianceOptions, watch: Watch) -> Variances:
    """Return 1 / P_i once the precision messages have settled."""
    conditioned, unit = for_iteration(matrix)
    _require_definite(conditioned, options, watch)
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


def _require_definite(matrix: Matrix, options: VarianceOptions, watch: Watch) -> None:
    """Messages settle on some matrices that have no variances at all, so solve for a random vector."""
    b = np.random.default_rng(options.seed).standard_normal(matrix.size) * np.sqrt(matrix.diagonal)
    seconds = None if options.time_limit is None else max(0.0, watch.deadline.remaining)
    try:
        solve(matrix, b, rtol=1e-6, workers=0, time_limit=seconds, memory_limit=options.memory_limit)
    except InconsistentError:
        raise SingularError from None
    except NotConvergedError as error:
        raise NotConvergedError(
            f"could not establish that the matrix is positive definite: {error}"
        ) from None
