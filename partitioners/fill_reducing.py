"""Choose an order for sparse Cholesky factorisation, searching only as long as it can pay."""

import math

import numpy as np

from partitioners.dissection import by_level_sets, by_metis, looks_like_lattice
from partitioners.minimum_degree import KEPT, LAST, Elimination, minimum_degree

# What trying an order costs, in the floating-point operations that take as long: fixed, and per entry.
_MINIMUM_DEGREE_COST = 0.0, 800.0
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
    After the most promising order, others are tried if they may save more time than they take.
    """
    degrees = indptr[1:] - indptr[:-1]
    stages = np.zeros(len(degrees), np.int16)
    # A node next to nearly everything would be scanned at every step, so it leaves the graph and goes last.
    stages[degrees > 10 * math.sqrt(len(stages))] = LAST
    if kept is not None and len(kept):
        stages[kept] = KEPT
    best: Elimination | None = None

    def pays(cost: tuple[float, float], saving: float) -> bool:
        return saving * passes * (best.work if best else work_limit) > cost[0] + cost[1] * len(indices)

    def improves(staged: np.ndarray) -> bool:
        nonlocal best
        limit = best.work if best else work_limit
        found = minimum_degree(indptr, indices, staged, limit)
        best = found if found and found.work < limit else best
        return found is not None and best is found

    if looks_like_lattice(indptr) and pays(_LEVEL_SETS_COST, 1.0):
        lattice = improves(by_level_sets(indptr, indices, stages))
        if pays(_MINIMUM_DEGREE_COST, 0.02 if lattice else 0.2):
            lattice &= not improves(stages)
    else:
        improves(stages)
        lattice = pays(_LEVEL_SETS_COST, 0.4) and improves(by_level_sets(indptr, indices, stages))
    # Where level sets win, METIS seldom does better.
    if pays(_METIS_COST, 0.02 if lattice else 0.5):
        improves(by_metis(indptr, indices, stages))
    return best
