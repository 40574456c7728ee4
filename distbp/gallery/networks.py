"""Generated discrete models, of the kinds on which join-graph propagation was first measured."""

import graphlib
import math
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distbp.discrete.model.network import Indices, Model
from distbp.discrete.model.scopes import MAX_ENTRIES
from distbp.errors import InputError
from distbp.gallery.sizes import Size, checked_seed, grid_shape


class Transmission(NamedTuple):
    """The decoding problem for one noisy code word, and the bits that were sent."""

    model: Model
    sent: Indices


def random_network(n: int = 50, parents: int = 3, states: int = 2, *, seed: int = 0) -> Model:
    """A Bayesian network with random tables, where each variable draws its parents from those before it.

    The first tenth of the variables, and at least `parents` of them, are roots.

    Examples
    --------
    >>> random_network(50, parents=3)
    Model(Bayesian, 50 variables, 50 factors, 730 entries)
    """
    rng = _generator(seed, n, states, parents)
    roots, families = _families(rng, n, parents)
    groups = [(scopes, _conditionals(rng, scopes, states)) for scopes in (roots, families)]
    return Model.from_arrays(np.full(n, states), groups, bayesian=True)


def grid_network(size: Size, states: int = 2, *, seed: int = 0) -> Model:
    """A Bayesian network with random tables on a grid. A variable's parents lie above it and to its left.

    Examples
    --------
    >>> grid_network((9, 9)).n_variables
    81
    """
    shape = grid_shape(size, 2)
    rng = _generator(seed, math.prod(shape), states, 2)
    ids = np.arange(math.prod(shape)).reshape(shape)
    families = [
        ids[:1, :1],
        np.concatenate([_stacked(ids[0, :-1], ids[0, 1:]), _stacked(ids[:-1, 0], ids[1:, 0])]),
        _stacked(ids[:-1, 1:], ids[1:, :-1], ids[1:, 1:]),
    ]
    groups = [(scopes, _conditionals(rng, scopes, states)) for scopes in families]
    return Model.from_arrays(np.full(ids.size, states), groups, bayesian=True)


def ising_grid(size: Size, coupling: float = 1.0, field: float = 0.5, *, seed: int = 0) -> Model:
    """A binary Markov network on a grid, its couplings and fields uniform between minus and plus those given.

    Examples
    --------
    >>> ising_grid((3, 4))
    Model(Markov, 12 variables, 29 factors, 92 entries)
    """
    shape = grid_shape(size, 2)
    rng = _generator(seed, math.prod(shape), 2, 1)
    ids, spin = np.arange(math.prod(shape)).reshape(shape), np.array([-1.0, 1.0])
    edges = np.concatenate([_stacked(ids[:, :-1], ids[:, 1:]), _stacked(ids[:-1], ids[1:])])
    nodes = np.exp(field * rng.uniform(-1, 1, (ids.size, 1)) * spin)
    pairs = np.exp(coupling * rng.uniform(-1, 1, (len(edges), 1, 1)) * np.outer(spin, spin))
    return Model.from_arrays(np.full(ids.size, 2), [(ids.ravel(), nodes), (edges, pairs)])


def noisy_or_network(n: int = 50, parents: int = 3, *, leak: float = 0.01, seed: int = 0) -> Model:
    """A binary network shaped like `random_network`, in which each parent that is 1 may turn its child to 1.

    It does so with a probability drawn once per edge. `leak` is the probability of a 1 without any cause.

    Examples
    --------
    >>> noisy_or_network(10, parents=2, leak=0.25).table(9)[0, 0].tolist()
    [0.75, 0.25]
    """
    if not 0 <= leak <= 1:
        raise InputError(f"leak is a probability, not {leak!r}")
    rng = _generator(seed, n, 2, parents)
    roots, families = _families(rng, n, parents)
    off = np.full((len(families), 1), 1.0 - leak)
    for _ in range(parents):
        inhibited = off * rng.random((len(families), 1))
        off = np.stack([off, inhibited], -1).reshape(len(families), 2 * off.shape[1])
    tables = np.stack([off, 1 - off], -1).reshape((len(families),) + (2,) * (parents + 1))
    groups = [(roots, _conditionals(rng, roots, 2)), (families, tables)]
    return Model.from_arrays(np.full(n, 2), groups, bayesian=True)


def coding_network(bits: int = 200, parents: int = 4, noise: float = 0.32, *, seed: int = 0) -> Transmission:
    """Send random `bits`, and as many parities of `parents` of them each, through a Gaussian channel.

    The levels are 0 and 1, and `noise` is the standard deviation. The model has the information bits, then
    the parity bits, with the likelihood of what was received as one more factor on each.

    Examples
    --------
    >>> model, sent = coding_network(200, parents=4, noise=0.32)
    >>> model.n_variables, len(sent)
    (400, 400)
    """
    rng = _generator(seed, bits, 2, parents)
    if parents > bits or not 0 < noise < math.inf:
        raise InputError(f"a code needs parents <= bits and noise > 0, not {parents=}, {bits=}, {noise=}")
    checks = _distinct_draws(rng, np.full(bits, bits), parents)
    message = rng.integers(2, size=bits)
    sent = np.concatenate([message, message[checks].sum(axis=1) % 2])
    misfit = (rng.normal(sent, noise)[:, None] - [0, 1]) ** 2 / (2 * noise**2)
    even = np.indices((2,) * (parents + 1)).sum(axis=0) % 2 == 0
    groups: list[tuple[Any, Any]] = [
        (np.arange(2 * bits), np.exp(misfit.min(axis=1, keepdims=True) - misfit)),
        (np.column_stack([checks, bits + np.arange(bits)]), even),
    ]
    return Transmission(Model.from_arrays(np.full(2 * bits, 2), groups), sent)


def sampled_evidence(model: Model, observed: int, *, seed: int = 0) -> dict[int, int]:
    """Observe this many variables, chosen at random, in one sample from a Bayesian network.

    Such evidence is always possible.

    Examples
    --------
    >>> len(sampled_evidence(random_network(50), 5))
    5
    """
    scopes = {int(scope[-1]): (f, scope) for f in range(model.n_factors) if len(scope := model.scope(f))}
    if not model.bayesian or not len(scopes) == model.n_factors == model.n_variables:
        raise InputError("sampling needs a Bayesian network with one table for each variable")
    if observed not in range(model.n_variables + 1):
        raise InputError(f"observed must be a whole number from 0 to {model.n_variables}, not {observed!r}")
    rng, sample = np.random.default_rng(checked_seed(seed)), np.zeros(model.n_variables, np.int64)
    parents = {v: scope[:-1].tolist() for v, (_, scope) in scopes.items()}
    try:
        order = list(graphlib.TopologicalSorter(parents).static_order())
    except graphlib.CycleError:
        raise InputError("sampling needs a Bayesian network, but this model's parents form a cycle") from None
    for v in order:
        row = model.table(scopes[v][0])[tuple(sample[parents[v]])].cumsum()
        if not row[-1]:
            raise InputError(f"cannot sample {model.name(v)!r}: a row of its table is all zero")
        sample[v] = np.searchsorted(row, rng.random() * row[-1], side="right")
    return {int(v): int(sample[v]) for v in np.sort(rng.choice(len(sample), observed, replace=False))}


def _generator(seed: int, n: int, states: int, parents: int) -> np.random.Generator:
    for name, value in (("the number of variables", n), ("states", states), ("parents", parents)):
        if not isinstance(value, Integral) or value < (name != "parents"):
            raise InputError(f"{name} must be a whole number from {int(name != 'parents')} up, not {value!r}")
    if parents > 30 or int(n) * int(states) ** (int(parents) + 1) > MAX_ENTRIES:
        raise InputError(f"these tables would have more than {MAX_ENTRIES:,} entries, the limit")
    return np.random.default_rng(checked_seed(seed))


def _families(rng: np.random.Generator, n: int, parents: int) -> tuple[Indices, Indices]:
    """Return the scopes of the roots and of the other variables."""
    children = np.arange(min(n, max(parents, n // 10)), n)
    roots = np.arange(n - len(children))[:, None]
    return roots, np.column_stack([_distinct_draws(rng, children, parents), children])


def _distinct_draws(rng: np.random.Generator, limits: Indices, count: int) -> Indices:
    """Return for each limit `count` different numbers below it, by Floyd's algorithm."""
    chosen = np.empty((len(limits), count), np.int64)
    for k in range(count):
        top = limits - count + k
        draw = rng.integers(top + 1)
        chosen[:, k] = np.where((chosen[:, :k] == draw[:, None]).any(axis=1), top, draw)
    return np.sort(chosen, axis=1)


def _conditionals(rng: np.random.Generator, scopes: Indices, states: int) -> NDArray[np.float64]:
    tables = 1 - rng.random((len(scopes),) + (states,) * scopes.shape[1])
    return tables / tables.sum(axis=-1, keepdims=True)


def _stacked(*members: Indices) -> Indices:
    return np.column_stack([ids.ravel() for ids in members])
