"""Everyday work with networks, against pyAgrum, ldpc, hmmlearn and plain NumPy, in processor time.

``--networks`` is a folder with bnlearn's BIF files. The parts ``code`` and ``chain`` need
``pip install ldpc hmmlearn``.
"""

import argparse
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from measuring import best_of, geometric_mean, print_table  # isort: skip

import numpy as np
import scipy.sparse as sp

import distbp

NETWORKS = ("alarm", "hailfinder", "pathfinder", "munin")
PEER_CASES = 100


def spent(work: Callable[[], Any], repeats: int = 2) -> tuple[float, Any]:
    """Return the least processor time of several calls, and the result."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        result = work()
        times.append(time.process_time() - start)
    return min(times), result


def peak_megabytes(work: Callable[[], Any]) -> float:
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def drawn_cases(model: distbp.Model, count: int, missing: float) -> tuple[np.ndarray, int]:
    """Return samples with holes, and a random target that none of them observes."""
    random = np.random.default_rng(0)
    cases, target = distbp.sample(model, count), int(random.integers(model.n_variables))
    cases[random.random(cases.shape) < missing] = -1
    cases[:, target] = -1
    return cases, target


def agrum_posteriors(network: Any, target: str, cases: list[dict[str, int]]) -> np.ndarray:
    import pyagrum

    engine, rows = pyagrum.LazyPropagation(network), []
    engine.setNumberOfThreads(1)
    engine.setTargets({target})
    for case in cases:
        engine.setEvidence(case)
        engine.makeInference()
        rows.append(engine.posterior(target).toarray())
    return np.array(rows)


def cases(arguments: argparse.Namespace) -> None:
    import pyagrum

    rows = []
    for name in NETWORKS:
        path = arguments.networks / f"{name}.bif"
        model, network = distbp.read_model(path), pyagrum.loadBN(str(path))
        for missing in (0.3, 0.97):
            table, target = drawn_cases(model, arguments.cases, missing)
            distbp.marginals(model, cases=table[:2], query=[target])
            ours, result = spent(partial(distbp.marginals, model, cases=table, query=[target], workers=0), 1)
            named = [
                {model.name(v): int(s) for v, s in enumerate(row) if s >= 0} for row in table[:PEER_CASES]
            ]
            theirs, expected = spent(partial(agrum_posteriors, network, model.name(target), named), 1)
            ours, theirs = 1e6 * ours / len(table), 1e6 * theirs / len(named)
            error = abs(result[target][:PEER_CASES] - expected).max()
            rows.append([name, f"{missing:.0%}", ours, theirs, theirs / ours, error])
    rows.append(["geometric mean", "", "", "", geometric_mean(row[4] for row in rows), ""])
    print_table(["network", "missing", "distbp, µs a case", "pyAgrum", "ratio", "largest difference"], rows)


def workers(arguments: argparse.Namespace) -> None:
    model = distbp.read_model(arguments.networks / "munin.bif")
    table, target = drawn_cases(model, arguments.cases, 0.97)
    with distbp.Cluster(2) as cluster:
        call = partial(distbp.marginals, model, query=[target])
        call(cases=table[:100], cluster=cluster)
        one, two = (
            best_of(2, partial(call, cases=table, **place))[0]
            for place in ({"workers": 0}, {"cluster": cluster})
        )
    print_table(["one process, s on the clock", "two workers", "ratio"], [[one, two, one / two]])


def reuse(arguments: argparse.Namespace) -> None:
    rows = []
    for name in NETWORKS:
        model = distbp.read_model(arguments.networks / f"{name}.bif")
        inference = distbp.Inference(model)
        for missing in (0.3, 0.97):
            given = [{v: s for v, s in enumerate(row) if s >= 0} for row in drawn_cases(model, 5, missing)[0]]
            calls = inference.marginals, partial(distbp.marginals, model)
            times = [200 * spent(lambda call=call, given=given: [*map(call, given)])[0] for call in calls]  # type: ignore[misc]
            rows.append([name, f"{missing:.0%}", *times])
    print_table(["network", "missing", "Inference, ms", "plain call"], rows)


def findings(_: argparse.Namespace) -> None:
    random = np.random.default_rng(0)
    factors: list[Any] = [([cause], [0.99, 0.01]) for cause in range(600)]
    for k, width in enumerate(random.integers(1, 61, 4000)):
        parents = random.choice(600, width, replace=False)
        factors.append(([*parents, 600 + k], distbp.NoisyOr(random.uniform(0.05, 0.9, width), 0.01)))
    model, rows = distbp.Model([2] * 4600, factors, bayesian=True), []
    for positive in (5, 10, 15, 20):
        evidence = {600 + k: int(k < positive) for k in range(30)}
        seconds, result = spent(partial(distbp.marginals, model, evidence, query=range(600)))
        rows.append([positive, seconds, result.exact])
    print_table(["positive findings of 30", "seconds", "exact"], rows)


def code(_: argparse.Namespace) -> None:
    from ldpc import BpDecoder

    random, rows, bits, frames = np.random.default_rng(0), [], 1920, 200
    for width, noise in ((6, 0.06), (16, 0.012), (32, 0.004)):
        checks = np.concatenate([random.permutation(bits).reshape(-1, width) for _ in range(3)])
        matrix = sp.csr_matrix(
            (np.ones(checks.size, np.uint8), checks.ravel(), np.arange(0, checks.size + 1, width))
        )
        received = (random.random((frames, bits)) < noise).astype(np.uint8)
        peer = BpDecoder(matrix, error_rate=noise, max_iter=50, bp_method="product_sum", schedule="serial")

        def decode(word: np.ndarray, checks: np.ndarray = checks, noise: float = noise) -> np.ndarray:
            channel = np.where(word[:, None] == [0, 1], 1 - noise, noise)
            model = distbp.Model.from_arrays(
                np.full(bits, 2), [(np.arange(bits), channel), (checks, distbp.Parity())]
            )
            return distbp.marginals(model, method="bp", maxiter=50).probabilities[1::2] > 0.5

        row: list[Any] = [width]
        for decoder in (decode, peer.decode):
            seconds, words = spent(lambda decoder=decoder, words=received: [decoder(w).any() for w in words])  # type: ignore[misc]
            row += [1e3 * seconds / frames, int(sum(words))]
        rows.append(row)
    print_table(["bits a check", "distbp, ms a frame", "failures", "ldpc", "failures"], rows)


def chain(_: argparse.Namespace) -> None:
    from hmmlearn.hmm import CategoricalHMM

    random, steps = np.random.default_rng(0), 10_000
    peer = CategoricalHMM(64, implementation="scaling")
    peer.startprob_, peer.transmat_ = np.full(64, 1 / 64), random.dirichlet(np.ones(64), 64)
    peer.emissionprob_ = random.dirichlet(np.ones(20), 64)
    seen, times = random.integers(20, size=(steps, 1)), np.arange(steps)
    groups = [(np.c_[times[:-1], times[1:]], peer.transmat_), (times, peer.emissionprob_.T[seen[:, 0]])]

    def smooth() -> np.ndarray:
        return distbp.marginals(distbp.Model.from_arrays(np.full(steps, 64), groups)).probabilities

    def decode() -> np.ndarray:
        return distbp.most_probable(distbp.Model.from_arrays(np.full(steps, 64), groups)).assignment

    rows = []
    for name, ours, theirs in (("smooth", smooth, peer.predict_proba), ("decode", decode, peer.predict)):
        (seconds, found), (other, expected) = spent(ours, 3), spent(partial(theirs, seen), 3)
        rows.append([name, seconds, other, peak_megabytes(ours), float(abs(found - expected.ravel()).max())])
    print_table(["task", "distbp, s", "hmmlearn", "distbp, MB", "largest difference"], rows)


def numpy_bp(costs: np.ndarray, table: np.ndarray, edges: np.ndarray, iterations: int) -> np.ndarray:
    """Parallel sum-product with one symmetric table."""
    sources, targets = edges.T.ravel(), edges[:, ::-1].T.ravel()
    logs, beliefs = np.zeros((len(table), 2, len(edges))), -costs.T
    for _ in range(iterations):
        messages = table @ np.exp(beliefs.take(sources, axis=1) - logs[:, ::-1].reshape(len(table), -1))
        messages /= messages.sum(axis=0)
        logs = np.log(messages, out=messages).reshape(logs.shape)
        beliefs = np.array([np.bincount(targets, row) for row in messages]) - costs.T
    return (np.exp(beliefs) / np.exp(beliefs).sum(axis=0)).T


def grid(_: argparse.Namespace) -> None:
    costs = np.random.default_rng(0).random((708, 708, 3))
    model, rows = distbp.grid_model(costs, distbp.Potts(0.7)), []
    table = np.exp(-0.7 * distbp.Potts().table(3))
    for name, work in (
        ("distbp", partial(distbp.marginals, model, method="bp", maxiter=20)),
        ("NumPy", partial(numpy_bp, costs.reshape(-1, 3), table, model.edges.astype(np.int64), 20)),
    ):
        rows.append([name, spent(work)[0], peak_megabytes(work)])
    print_table(["20 iterations on a million edges", "seconds", "MB"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (cases, workers, reuse, findings, code, chain, grid)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", type=Path, default=Path())
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    for name in arguments.parts:
        parts[name](arguments)


if __name__ == "__main__":
    main()
