"""Models from the objects of pgmpy and pyAgrum, known by their methods so that neither is imported."""

from numbers import Integral
from typing import Any

import numpy as np

from distbp.discrete.model.network import Model
from distbp.errors import InputError


def as_model(source: Any) -> Model:
    """Return a `Model` for a discrete Bayesian or Markov network of pgmpy or pyAgrum, or a `Model` itself.

    The solvers call this, so they take those objects too. Names of variables and states become strings.

    Examples
    --------
    >>> model = Model([2], [])
    >>> as_model(model) is model
    True
    """
    if isinstance(source, Model):
        return source
    libraries = {kind.__module__.partition(".")[0].lower() for kind in type(source).__mro__}
    if "pyagrum" in libraries and not hasattr(source, "utility"):
        if hasattr(source, "cpt") or hasattr(source, "factors"):
            return _from_agrum(source)
    elif "pgmpy" in libraries and (hasattr(source, "cpds") or hasattr(source, "factors")):
        return _from_pgmpy(source)
    raise InputError(
        "expected a distbp.Model, or a Bayesian or Markov network of pgmpy or pyAgrum, "
        f"not a {type(source).__name__}; read_model reads one from a file"
    )


def _from_agrum(network: Any) -> Model:
    nodes = sorted(network.nodes())
    bayesian = hasattr(network, "cpt")
    variables = {network.variable(node).name(): network.variable(node).labels() for node in nodes}
    tables = map(network.cpt, nodes) if bayesian else map(network.factor, network.factors())
    # A tensor's first variable runs fastest, so its array has the axes in reverse. Noisy, logit and
    # aggregator nodes compute their entries on demand: indexing does so, and `toarray` leaves them unset.
    return Model(variables, [(table.names[::-1], table[{}]) for table in tables], bayesian=bayesian)


def _from_pgmpy(network: Any) -> Model:
    bayesian = hasattr(network, "cpds")
    factors = list(network.cpds if bayesian else network.factors)
    for factor in factors:
        if not hasattr(factor, "state_names"):
            raise InputError(f"only discrete tables can be used, not a {type(factor).__name__}")
    if bayesian:
        _check_families(network)
    # A factor lists its states in an order of its own. A child's table, or else the first, sets the model's.
    states = {f.variables[0]: list(f.state_names[f.variables[0]]) for f in factors} if bayesian else {}
    for factor in factors:
        states |= {v: list(factor.state_names[v]) for v in factor.variables if v not in states}
    if not hasattr(network, "get_variable_nodes") and not hasattr(network, "get_clique_beliefs"):
        for node in (node for node in network.nodes if node not in states and not isinstance(node, tuple)):
            raise InputError(f"node {node!r} is in no factor, so its states are unknown")
    order = [node for node in network.nodes if node in states]
    order = _sorted_if_numbers(list(dict.fromkeys([*order, *states])))
    states = {v: _sorted_if_numbers(states[v]) for v in order}
    return Model(states, [_aligned(factor, states, bayesian) for factor in factors], bayesian=bayesian)


def _check_families(network: Any) -> None:
    scopes = {cpd.variables[0]: set(cpd.variables[1:]) for cpd in network.cpds}
    for node in network.nodes:
        if node not in scopes:
            raise InputError(f"node {node!r} has no CPD")
        if scopes[node] != set(network.predecessors(node)):
            raise InputError(f"the CPD of {node!r} does not have the parents that the graph gives it")


def _sorted_if_numbers(names: list[Any]) -> list[Any]:
    """Put the names 0 to n - 1 in order, so that each is its own index."""
    numbers = all(isinstance(name, Integral) and not isinstance(name, bool) for name in names)
    return sorted(names) if numbers and sorted(names) == list(range(len(names))) else names


def _aligned(factor: Any, states: dict[Any, list[Any]], bayesian: bool) -> tuple[list[str], Any]:
    scope = [str(v) for v in factor.variables]
    table = np.asarray(factor.values)
    for axis, v in enumerate(factor.variables):
        own = list(factor.state_names[v])
        if len(own) != len(states[v]) or set(own) != set(states[v]):
            raise InputError(f"the states of {v!r} are {states[v]} in one table but {own} in another")
        if own != states[v]:
            table = table.take([own.index(state) for state in states[v]], axis)
    return (scope[1:] + scope[:1], np.moveaxis(table, 0, -1)) if bayesian else (scope, table)
