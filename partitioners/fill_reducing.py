"""Choose an order for sparse Cholesky factorisation, searching only as long as it can pay."""

import math

import numpy as np

from partitioners.minimum_degree import KEPT, LAST, Elimination, minimum_degree

# What trying a dissection costs, in the floating-point operations that take as long: fixed, and per entry.
_LEVEL_SETS_COST = 2e7, 1200.0
_METIS_COST = 2e8, 3000.0


def fill_reducing(
    indptr: np.ndarray,
    indices: np.ndarray,
    kept: np.ndarray | None = None,
    *,
    passes: float = 1.0,
    work_limit: float = math.inf,
) -> Elimination | None:
    """Return the best order found for a symmetric graph in uint32 CSR form, or None if all exceed the limit.

    The nodes `kept` are not eliminated. `passes` is the caller's arithmetic, counted in factorisations.
    Minimum degree comes first, and dissections follow where they may save more time than they take.
    """
    stages = np.zeros(len(indptr) - 1, np.int16)
    # A node next to nearly everything would be scanned at every step, so it leaves the graph and goes last.
    stages[indptr[1:] - indptr[:-1] > 10 * math.sqrt(len(stages))] = LAST
    if kept is not None and len(kept):
        stages[kept] = KEPT
    best = minimum_degree(indptr, indices, stages, work_limit)

    def pays(cost: tuple[float, float], saving: float) -> bool:
        return saving * passes * (best.work if best else work_limit) > cost[0] + cost[1] * len(indices)

    def better(dissected: np.ndarray) -> Elimination | None:
        limit = best.work if best else work_limit
        other = minimum_degree(indptr, indices, dissected, limit * 1.1)
        return other if other and other.work < limit else best

    if pays(_LEVEL_SETS_COST, 0.4):
        from partitioners import dissection

        plain, best = best, better(dissection.by_level_sets(indptr, indices, stages))
        # Where level sets win the graph is like a lattice, and METIS seldom does better.
        if pays(_METIS_COST, 0.5 if best is plain else 0.05):
            best = better(dissection.by_metis(indptr, indices, stages))
    return best
