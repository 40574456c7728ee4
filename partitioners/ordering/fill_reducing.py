"""Choose an order for sparse Cholesky factorisation, searching only as long as it can pay."""

import math

import numpy as np

from partitioners._core.segments import select
from partitioners.ordering.dissection import (
    by_boxes,
    by_level_sets,
    by_metis,
    by_vertex_separators,
    looks_like_lattice,
    regularity,
)
from partitioners.ordering.minimum_degree import KEPT, LAST, AssemblyTree, minimum_degree

# What trying an order costs, in the floating-point operations that take as long: fixed, and per entry.
_MINIMUM_DEGREE_COST = 0.0, 800.0
_LEVEL_SETS_COST = 2e7, 1200.0
_METIS_COST = 2e8, 3000.0
_SEPARATORS_COST = 2e9, 12_000.0
_BOXES_FROM = 3000
# A hub has at least this many neighbours, and this many times the mean.
_HUB_DEGREE, _HUB_RATIO = 100, 10


def fill_reducing(
    indptr: np.ndarray,
    indices: np.ndarray,
    kept: np.ndarray | None = None,
    *,
    passes: float = 1.0,
    work_limit: float = math.inf,
) -> AssemblyTree | None:
    """Return the best order found for a symmetric graph in uint32 CSR form, or None if none is in the limit.

    The nodes `kept` are not eliminated. `passes` is the caller's arithmetic, counted in factorisations.
    After the most promising order, others are tried if they may save more time than they take.
    """
    stages = np.zeros(len(indptr) - 1, np.int16)
    if kept is not None and len(kept):
        stages[kept] = KEPT
    hubs = find_hubs(indptr, indices)
    kept_hubs = hubs[stages[hubs] == KEPT]
    stages[hubs] = LAST
    best: AssemblyTree | None = None

    def pays(cost: tuple[float, float], saving: float) -> bool:
        return saving * passes * (best.work if best else work_limit) > cost[0] + cost[1] * len(indices)

    def improves(staged: np.ndarray) -> bool:
        nonlocal best
        limit = best.work if best else work_limit
        found = minimum_degree(indptr, indices, staged, limit)
        best = found if found and found.work < limit else best
        return found is not None and best is found

    dissected = by_boxes(indptr, indices, stages) if len(stages) >= _BOXES_FROM else None
    if dissected is None and looks_like_lattice(indptr) and pays(_LEVEL_SETS_COST, 1.0):
        dissected = by_level_sets(indptr, indices, stages)
    if dissected is not None:
        if not improves(dissected):
            return None
        lattice = not (pays(_MINIMUM_DEGREE_COST, 0.02) and improves(stages))
    else:
        improves(stages)
        by_degree = best.work if best else math.inf
        worth_trying = regularity(indptr) > 0.5 or not pays(_SEPARATORS_COST, 0.3)
        lattice = (
            worth_trying and pays(_LEVEL_SETS_COST, 0.4) and improves(by_level_sets(indptr, indices, stages))
        )
        lattice = lattice and best is not None and best.work < 0.55 * by_degree
    # Where level sets win by far, METIS seldom does better.
    if pays(_SEPARATORS_COST, 0.03 if lattice else 0.3):
        improves(by_vertex_separators(indptr, indices, stages, hurried=not pays(_SEPARATORS_COST, 0.1)))
    elif pays(_METIS_COST, 0.02 if lattice else 0.5):
        improves(by_metis(indptr, indices, stages))
    if best is not None and len(kept_hubs):
        _move_to_root(best, kept_hubs)
    return best


def _move_to_root(elimination: AssemblyTree, hubs: np.ndarray) -> None:
    """Take hidden nodes out of the last cluster that is eliminated, and keep them."""
    elimination.cluster[hubs] += 1
    elimination.pivots[-2] -= len(hubs)
    elimination.border[-2:] += len(hubs)


def find_hubs(indptr: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return the nodes that are better hidden from the ordering and eliminated together at the end.

    A hub's list is read whenever one of its small neighbours goes, which costs the square of their number.
    Hiding the h-th hub instead adds h^2 operations to the last cluster.
    """
    degrees = indptr[1:] - indptr[:-1]
    large = degrees > max(_HUB_DEGREE, _HUB_RATIO * len(indices) / max(len(degrees), 1))
    candidates = large.nonzero()[0]
    if not len(candidates):
        return candidates
    starts, neighbours = select(indptr, indices, candidates)
    small = np.add.reduceat(~large[neighbours], starts[:-1].astype(np.intp), dtype=np.intp)
    order = np.argsort(-small, kind="stable")
    return candidates[order][small[order] > np.maximum(_HUB_DEGREE, np.arange(len(order)) / 5)]
