"""Small random models, and their answers by enumeration in logarithms."""

import numpy as np
from scipy.special import logsumexp

from distbp.discrete.model.network import Model


def random_model(seed, zeros=0.0, spread=1.0, variables=None):
    """Return a model with unsorted scopes, one-state and unused variables, and evidence for it."""
    random = np.random.default_rng(seed)
    n = variables or int(random.integers(1, 11))
    states = random.choice([1, 2, 2, 2, 3, 4] if n < 11 else [2, 2, 2, 2, 3], n)
    factors = []
    for _ in range(random.integers(n // 2, 2 * n + 1)):
        scope = random.permutation(n)[: random.integers(0, 5)]
        table = np.exp(np.clip(spread * random.normal(size=states[scope]), -700, 700))
        factors.append((scope.tolist(), table * (random.random(table.shape) >= zeros * (len(scope) > 0))))
    evidence = {int(v): int(random.integers(states[v])) for v in random.permutation(n)[: random.integers(3)]}
    return Model(states.tolist(), factors), evidence


def ising(height, width, coupling=0.3, seed=0):
    random = np.random.default_rng(seed)
    sites = np.arange(height * width).reshape(height, width)
    across, down = (sites[:, :-1], sites[:, 1:]), (sites[:-1], sites[1:])
    links = np.concatenate([np.stack(pair, axis=-1).reshape(-1, 2) for pair in (across, down)])
    pairs = np.exp(coupling * random.normal(size=(len(links), 1, 1)) * np.array([[1, -1], [-1, 1]]))
    fields = np.exp(0.5 * random.normal(size=(sites.size, 2)))
    return Model.from_arrays(np.full(sites.size, 2), [(links, pairs), (sites.reshape(-1, 1), fields)])


def log_joint(model, evidence=None):
    logs = np.zeros(model.cardinalities)
    terms = [(model.scope(f), model.table(f)) for f in range(model.n_factors)]
    for v, given in (evidence or {}).items():
        weights = np.asarray(given) if np.ndim(given) else np.eye(logs.shape[v])[given]
        terms.append((np.array([v]), weights))
    for scope, table in terms:
        shape = [logs.shape[v] if v in scope else 1 for v in range(logs.ndim)]
        with np.errstate(divide="ignore"):
            logs = logs + np.log(table).transpose(np.argsort(scope)).reshape(shape)
    return logs


def log_marginals(logs):
    """Return the logs of all marginals, one after another."""
    parts = [logsumexp(np.moveaxis(logs, v, 0).reshape(logs.shape[v], -1), axis=1) for v in range(logs.ndim)]
    return np.concatenate(parts) - logsumexp(logs)
