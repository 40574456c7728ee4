"""Every way into a solver, each on a small problem whose answer is known independently."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import scipy.sparse as sp

import distbp

SIDE = 20
N = SIDE * SIDE
LINE = sp.diags_array([-1.0, 2.05, -1.0], offsets=[-1, 0, 1], shape=(SIDE, SIDE))
A = sp.csr_array(sp.kronsum(LINE, LINE))
B = np.cos(np.arange(N) ** 1.5)
COVARIANCE = np.linalg.inv(A.toarray())
SEEN = np.arange(0, N, 7)


@dataclass(frozen=True)
class Entry:
    """`call(**options)` gives a result whose field `field` is `truth()`, within `tolerance`.

    An entry that `iterates` makes more than five checks, and one that `resumes` takes a checkpoint.
    Without a `field` the result is an array of draws, with no account, and the answer is their mean.
    """

    name: str
    call: Callable
    field: str | None
    truth: Callable
    tolerance: float = 1e-6
    iterates: bool = False
    resumes: bool = False
    asynchronous: bool = False

    def answer(self, result):
        return np.asarray(getattr(result, self.field)) if self.field else result.mean(axis=0)

    def is_right(self, result):
        truth = self.truth()
        return np.linalg.norm(self.answer(result) - truth) <= self.tolerance * np.linalg.norm(truth)

    def outcome(self, **options):
        """The result, also of a call that gave up; None if it had none."""
        try:
            return self.call(**options)
        except distbp.NotConvergedError as error:
            return error.result


def as_source(matrix, b):
    matrix = sp.csr_array(matrix)
    return distbp.RowSource(len(b), lambda start, stop: (matrix[start:stop], b[start:stop]))


INPUTS = {"matrix": (A, B), "source": (as_source(A, B),)}


def with_solver(system, **options):
    with distbp.Solver(system[0], **options) as solver:
        return solver.solve(B)


def linear_entries():
    for kind, system in INPUTS.items():
        linear = partial(Entry, field="x", truth=lambda: COVARIANCE @ B)
        for method in (
            "auto",
            "exact",
            "multilevel",
            "async-multilevel",
            "min-sum",
            "jacobi",
            "gauss-seidel",
        ):
            if (method, kind) == ("async-multilevel", "source"):
                continue  # "auto" and "multilevel" take it on a source
            iterates = method not in ("auto", "exact")
            yield linear(
                f"solve-{method}-{kind}",
                partial(distbp.solve, *system, method=method),
                iterates=iterates,
                resumes=iterates,
                asynchronous=method != "exact",
            )
        modes = {"block_size": 2, "near_null_space": np.c_[np.ones(N), np.arange(N) % SIDE]}
        if kind == "source":
            yield linear(
                "solve-nodes", partial(distbp.solve, *system, method="multilevel", **modes), iterates=True
            )
        call = partial(with_solver, system, method="multilevel")
        yield linear(f"Solver-{kind}", call, iterates=True, resumes=True)
        columns = np.c_[B, B[::-1], 1e6 * B**2]
        for method in ("exact", "multilevel"):
            call = partial(distbp.solve, system[0], columns, method=method)
            truth = partial(np.matmul, COVARIANCE, columns)
            yield Entry(f"columns-{method}-{kind}", call, "x", truth, iterates=method == "multilevel")


def posterior_mean():
    weights = np.isin(np.arange(N), SEEN) / 0.5**2
    return np.linalg.solve(A.toarray() + np.diag(weights), weights * B)


def solver_variances(matrix, **options):
    with distbp.Solver(matrix, **options) as solver:
        return solver.variances()


def zero_sum_variances():
    return COVARIANCE.diagonal() - COVARIANCE.sum(axis=0) ** 2 / COVARIANCE.sum()


def field_entries():
    call = partial(distbp.variances, A, constraints=np.ones(N))
    yield Entry("variances-constrained", call, "values", zero_sum_variances)
    call = partial(solver_variances, INPUTS["source"][0])
    yield Entry("Solver-variances", call, "values", COVARIANCE.diagonal)
    for kind, (matrix, *_) in INPUTS.items():
        call = partial(distbp.variances, matrix)
        yield Entry(f"variances-exact-{kind}", call, "values", COVARIANCE.diagonal)
        estimate = partial(call, method="estimate", accuracy=0.05)
        yield Entry(f"variances-estimate-{kind}", estimate, "values", COVARIANCE.diagonal, 0.1)
        call = partial(distbp.posterior, matrix, SEEN, B[SEEN], noise_std=0.5, method="multilevel")
        yield Entry(f"posterior-{kind}", call, "mean", posterior_mean, iterates=True, resumes=True)


RNG = np.random.default_rng(0)
EDGES = np.array([(v, v + 1) for v in range(16) if v % 4 < 3] + [(v, v + 4) for v in range(12)])
TRIPLES = np.array([np.sort(RNG.choice(16, 3, replace=False)) for _ in range(30)])
GROUPS = {
    "weak": [(EDGES, RNG.uniform(1, 2, (24, 2, 2))), (np.arange(16)[:, None], RNG.uniform(1, 2, (16, 2)))],
    "pairs": [(EDGES, np.exp(RNG.normal(size=(24, 1, 1)) * [[1, -1], [-1, 1]] + RNG.random((24, 2, 1)) / 5))],
    "triples": [(TRIPLES, np.exp(RNG.normal(size=(30, 2, 2, 2))))],
    "dense": [(np.array(np.triu_indices(16, 1)).T, RNG.uniform(1, 2, (120, 2, 2)))],
}
MODELS = {name: distbp.Model.from_arrays(np.full(16, 2), groups) for name, groups in GROUPS.items()}
EVIDENCE = {0: 1}


@cache
def enumerated(name):
    """Every assignment that agrees with the evidence, and its weight."""
    states = np.indices([2] * 16).reshape(16, -1)[:, 2**15 :]
    terms = [
        table[tuple(states[scope])] for group in GROUPS[name] for scope, table in zip(*group, strict=True)
    ]
    return states, np.prod(terms, axis=0)


def true_marginals(name="weak"):
    states, weights = enumerated(name)
    ones = states @ weights / weights.sum()
    return np.c_[1 - ones, ones].ravel()


def least_energy(name):
    return -np.log(enumerated(name)[1].max())


def least_marginal_energy():
    return -np.log(enumerated("triples")[1].reshape(8, -1).sum(axis=1).max())


def with_inference(**options):
    with distbp.Inference(MODELS["weak"], **options) as inference:
        return inference.marginals(EVIDENCE)


def case_marginals():
    return np.tile(true_marginals()[10:12], (4, 1))


def discrete_entries():
    call = partial(distbp.marginals, MODELS["weak"], cases=[EVIDENCE] * 4, query=[5])
    yield Entry("marginals-cases", call, "probabilities", case_marginals)
    call = partial(distbp.marginals, MODELS["weak"], EVIDENCE, query=[5])
    yield Entry("marginals-query", call, "probabilities", lambda: case_marginals()[0])
    call = partial(distbp.marginals, MODELS["weak"], EVIDENCE)
    marginals = partial(Entry, field="probabilities", truth=true_marginals)
    loopy = partial(marginals, tolerance=0.01, iterates=True, resumes=True, asynchronous=True)
    yield marginals("marginals-auto", call)
    yield marginals("marginals-exact", partial(call, method="exact"))
    in_cases = partial(distbp.marginals, MODELS["dense"], EVIDENCE, method="exact", memory_limit=4e5)
    yield marginals("marginals-cases", in_cases, truth=partial(true_marginals, "dense"))
    yield marginals("marginals-mc", partial(call, method="mini-clustering", ibound=3), tolerance=0.1)
    yield loopy("marginals-bp", partial(call, method="bp", rtol=1e-12))
    yield loopy("marginals-ijgp", partial(call, method="ijgp", ibound=2, rtol=1e-12))
    # A fair coin that ignores its parents changes no marginal.
    coin = [[0, 5, 10]], distbp.NoisyOr([0, 0], 0.5)
    structured = distbp.Model.from_arrays(np.full(16, 2), [*GROUPS["weak"], coin])
    call_structured = partial(distbp.marginals, structured, EVIDENCE, method="bp", rtol=1e-12)
    yield loopy("marginals-structured", call_structured)
    yield loopy("Inference", partial(with_inference, method="bp", rtol=1e-12))
    call = partial(distbp.sample, MODELS["triples"], 10_000, EVIDENCE)
    yield Entry("sample", call, None, lambda: true_marginals("triples")[1::2], 0.02)
    for name in ("weak", "pairs", "triples"):
        call = partial(distbp.most_probable, MODELS[name], EVIDENCE)
        yield Entry(f"map-auto-{name}", call, "energy", partial(least_energy, name))
    call = partial(distbp.most_probable, MODELS["triples"], EVIDENCE, query=[1, 2, 3], ibound=8)
    yield Entry("marginal-map", call, "energy", least_marginal_energy, iterates=True, resumes=True)
    for name, method in [("pairs", {"method": "min-sum"}), ("triples", {"ibound": 3})]:
        call = partial(distbp.most_probable, MODELS[name], EVIDENCE, **method)
        truth = partial(least_energy, name)
        yield Entry(f"map-iterated-{name}", call, "energy", truth, 0.05, iterates=True, resumes=True)


class Averaging(distbp.Algorithm):
    """Jacobi's method, in which a node sends its value along all its edges."""

    def beliefs(self, incoming):
        diagonal, b = self.data
        return (b - np.bincount(self.graph.source, self.graph.weight * incoming, len(b))) / diagonal

    def update(self, incoming):
        return self.beliefs(incoming)[self.graph.source]


def own_entry():
    call = partial(distbp.pass_messages, Averaging, A, A.diagonal(), B)
    return Entry("pass_messages", call, "values", lambda: COVARIANCE @ B, 1e-6, True, True, True)


ENTRIES = [*linear_entries(), *field_entries(), *discrete_entries(), own_entry()]
