"""Exercises for marginals, samples and the most probable assignment."""

from functools import partial
from itertools import combinations

import numpy as np

import distbp


def _cliques(count: int, size: int = 2, zeros: bool = False) -> "distbp.Model":
    """Return a model with a table on every `size` of its variables. With `zeros` their first states clash."""
    scopes = np.array(list(combinations(range(count), size)))
    tables = np.random.default_rng(0).uniform(0.1, 1, (len(scopes), *[3] * size))
    tables.reshape(len(scopes), -1)[:, 0] *= not zeros
    return distbp.Model.from_arrays(np.full(count, 3), [(scopes, tables)])


def _shared(states: int, side: int) -> "distbp.Model":
    """Return a strip of a grid whose edges share one table."""
    edges = distbp.grid_model(np.zeros((side, 2, 1)), distbp.Potts(1)).edges
    return distbp.Model.from_arrays(np.full(2 * side, states), [(edges, 1 + np.eye(states))])


def min_sum(labels: int, large: bool = False) -> None:
    """The kernels differ by the width of their vectors, and large models have float32 messages."""
    from distbp.discrete.pairwise.model import LARGE

    side = int(np.sqrt(LARGE / labels)) + 1 if large else 50
    costs = np.random.default_rng(0).integers(0, 9, (side, side, labels))
    model = distbp.grid_model(costs, distbp.Potts(2))
    distbp.most_probable(model, maxiter=2, workers=0)
    distbp.most_probable(model, maxiter=1, workers=0, blocks=2, sweep="residual", min_marginals=True)


def graph_cuts() -> None:
    costs = np.random.default_rng(0).random((9, 9, 2))
    distbp.most_probable(distbp.grid_model(costs, distbp.Potts(1)), workers=0)


def max_product() -> None:
    distbp.most_probable(_cliques(8), ibound=3, maxiter=3, workers=0)
    distbp.most_probable(_cliques(4), workers=0)


def search(zeros: bool = False) -> None:
    distbp.most_probable(_cliques(18, 3, zeros), callback=lambda progress: progress.iteration > 1, workers=0)


def join_graphs() -> None:
    model = _cliques(10)
    distbp.marginals(model, method="exact", memory_limit=4e5, workers=0)
    distbp.marginals(model, method="mini-clustering", ibound=3, workers=0, blocks=2)
    distbp.marginals(model, method="ijgp", ibound=3, construction="grouping", sweep="residual", workers=0)


def refinement() -> None:
    """A call gets this far only after seconds of other work."""
    from distbp.discrete.joingraph.refinement.particles import Proposal, Queries, Sampler
    from distbp.discrete.joingraph.refinement.weighted import MiniBuckets
    from distbp.discrete.model.evidence import resolve_evidence
    from distbp.discrete.model.simplify import reduce_model
    from partitioners.ordering.annealing import Annealer

    model = _cliques(6, zeros=True)
    factors = reduce_model(model, resolve_evidence(model, None)).factors
    tables, _ = MiniBuckets(factors, 3).tighten(2)
    sampler = Sampler(factors, tables, Queries.of(factors, np.empty(0, np.int64)))
    for oracle in False, True:
        sampler.run(Proposal(1.0, oracle), 4, (0, 0), np.inf)
    Annealer(factors.scope_ptr, factors.scopes, np.ones(6)).run(np.arange(6), 1)


def elimination() -> None:
    distbp.marginals(_shared(60, 100), query=[0], workers=0)
    distbp.sample(distbp.gallery.random_network(12), 1, {11: 0}, workers=0)


def factor_graphs() -> None:
    for states in 2, 3, 4, 5:
        distbp.marginals(_shared(states, 10**5 // states**2), method="bp", maxiter=1, workers=0)


EXERCISES = (
    max_product,
    search,
    partial(search, zeros=True),
    join_graphs,
    refinement,
    partial(min_sum, 2),
    partial(min_sum, 4),
    partial(min_sum, 16),
    partial(min_sum, 15, large=True),
    partial(min_sum, 64, large=True),
    elimination,
    factor_graphs,
    graph_cuts,
)
