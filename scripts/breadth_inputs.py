"""The problems and files that bench_breadth.py times."""

import math
import os
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np
import scipy.io
import scipy.sparse

import distbp
from distbp import gallery

LABELS = 16


class Inputs:
    """The problems and files of one size, each made on first use. No solver was tuned to them."""

    def __init__(self, folder: Path, n: int) -> None:
        self.folder, self.n = folder, n
        rows = round(math.sqrt(n / 1.5))
        self.shape = rows, n // rows
        self.size = "x".join(map(str, self.shape))
        self.rng = np.random.default_rng(n)

    def path(self, name: str) -> str:
        return str(self.folder / f"{self.n}-{name}")

    def file(self, name: str) -> str:
        """Return the path of an input file, writing it if need be."""
        path = self.path(name)
        if not os.path.exists(path):
            WRITERS[name.partition(".")[0]](self, path)
        return path

    @cached_property
    def A(self) -> Any:
        """A grid with random weights, held at a few nodes."""
        W = abs(scipy.sparse.triu(gallery.poisson2d(self.shape).matrix(), 1))
        W.data = self.rng.lognormal(size=W.nnz)
        return distbp.gaussian_field(W + W.T, 0.01 + (self.rng.random(W.shape[0]) < 0.1))

    @cached_property
    def b(self) -> np.ndarray:
        return self.rng.standard_normal(self.A.shape[0])

    @cached_property
    def solver(self) -> Any:
        return distbp.Solver(self.A, method="multilevel", workers=0)

    @cached_property
    def graph(self) -> nx.Graph:
        return nx.grid_2d_graph(*self.shape)

    @cached_property
    def loopy(self) -> Any:
        return gallery.grid_network(self.shape, 3, seed=7)

    @cached_property
    def narrow(self) -> Any:
        """A network that exact inference handles at any length."""
        return gallery.grid_network((5, self.n // 5), 3, seed=7)

    @cached_property
    def evidence(self) -> dict[int, int]:
        return dict.fromkeys(range(0, 9 * self.n // 10, 17), 1)

    @cached_property
    def inference(self) -> Any:
        return distbp.Inference(self.narrow, workers=0)

    @cached_property
    def marginals(self) -> Any:
        return distbp.marginals(self.narrow, workers=0)

    @cached_property
    def costs(self) -> np.ndarray:
        truth = np.indices(self.shape).sum(axis=0) // 8 % LABELS
        return np.abs(np.arange(LABELS) - self.rng.normal(truth, 2)[..., None]).astype(np.float32)

    @cached_property
    def dirichlet(self) -> Any:
        """`A` with every 50th row replaced by the identity's."""
        held = np.arange(len(self.b)) % 50 == 0
        return scipy.sparse.csr_array(self.A * ~held[:, None] + scipy.sparse.diags_array(1.0 * held))

    @cached_property
    def W(self) -> Any:
        return -scipy.sparse.csr_array(self.A - scipy.sparse.diags_array(self.A.diagonal()))

    @cached_property
    def factor(self) -> Any:
        return distbp.Solver(self.A, method="exact", workers=0)

    @cached_property
    def mesh(self) -> Any:
        return distbp.Mesh(self.rng.random((self.n, 2)))

    def posterior(self) -> Any:
        return distbp.posterior(self.A, np.arange(0, len(self.b), 9), self.b[::9], noise_std=0.5, workers=0)

    @cached_property
    def small(self) -> Any:
        return gallery.random_network(40, seed=3)

    @cached_property
    def cases(self) -> np.ndarray:
        """Samples of `small`, as many as the size, with three cells in ten missing."""
        draws = distbp.sample(self.small, self.n, seed=1, workers=0)
        return np.where(self.rng.random(draws.shape) < 0.3, -1, draws)

    def structured(self, factor: Any) -> Any:
        """Binary variables with half as many factors, each on six of the first half and one of its own."""
        half = self.n // 2
        first = (np.arange(half)[:, None] + np.cumsum(self.rng.integers(1, 3, (half, 6)), axis=1)) % half
        scopes = np.c_[first, half + np.arange(half)]
        priors = np.arange(2 * half), self.rng.dirichlet([8, 2], 2 * half)
        return distbp.Model.from_arrays(np.full(2 * half, 2), [priors, (scopes, factor)])


def write_named(model: Any, path: str) -> None:
    """Write a network of three-state variables as XMLBIF, or for Hugin or GeNIe."""
    node, table, whole, state, parent = _TEMPLATES[path.rpartition(".")[2]]
    states, nodes, tables = "".join(map(state.format, range(3))), [], []
    for f in range(model.n_factors):
        *parents, child = (f"v{v}" for v in model.scope(f))
        values = " ".join(map(str, model.table(f).ravel().tolist()))
        fields = {"child": child, "parents": "".join(map(parent.format, parents)), "values": values}
        nodes.append(node.format(states=states, **fields))
        tables.append(table.format(states=states, **fields))
    Path(path).write_text(whole.format("".join(nodes + tables)))


_TEMPLATES = {
    "xml": (
        "<VARIABLE><NAME>{child}</NAME>{states}</VARIABLE>\n",
        "<DEFINITION><FOR>{child}</FOR>{parents}<TABLE>{values}</TABLE></DEFINITION>\n",
        "<BIF><NETWORK>\n{}</NETWORK></BIF>\n",
        "<OUTCOME>s{}</OUTCOME>",
        "<GIVEN>{}</GIVEN>",
    ),
    "net": (
        "node {child} {{ states = ({states}); }}\n",
        "potential ({child} |{parents}) {{ data = ({values}); }}\n",
        "net {{ }}\n{}",
        '"s{}" ',
        " {}",
    ),
    "xdsl": (
        "",
        '<cpt id="{child}">{states}<parents>{parents}</parents>'
        "<probabilities>{values}</probabilities></cpt>\n",
        '<smile version="1.0" id="n"><nodes>\n{}</nodes></smile>\n',
        '<state id="s{}"/>',
        " {}",
    ),
}


def write_lines(path: str, head: str, lines: Iterable[Iterable[Any]], between: str = " ") -> None:
    Path(path).write_text(head + "".join(between.join(map(str, line)) + "\n" for line in lines))


def write_petsc(x: Inputs, path: str) -> None:
    head = np.concatenate([[1211216, *x.A.shape, x.A.nnz], np.diff(x.A.indptr), x.A.indices])
    Path(path).write_bytes(head.astype(">i4").tobytes() + x.A.data.astype(">f8").tobytes())


def write_graph(x: Inputs, path: str) -> None:
    write_lines(path, f"{len(x.b)} {x.W.nnz // 2}\n", np.split(x.W.indices + 1, x.W.indptr[1:-1]))


def write_wcsp(x: Inputs, path: str) -> None:
    """A chain, in which three pairs of states cost more than the rest."""
    links = ([2, v, v + 1, 0, 3, 0, 0, v % 7, 1, 1, v % 5, 2, 2, v % 3] for v in range(x.n - 1))
    write_lines(path, f"chain {x.n} 3 {x.n - 1} 1000000\n{'3 ' * x.n}\n", links)


WRITERS: dict[str, Callable[[Inputs, str], Any]] = {
    "A": lambda x, path: distbp.write_matrix(path, x.A),
    "b": lambda x, path: distbp.write_vector(path, x.b),
    "sheet": lambda x, path: distbp.write_vector(path, np.c_[: len(x.b), x.b], ["node", "b"]),
    "parts": lambda x, path: distbp.write_vector(path, np.arange(len(x.b)) % 8),
    "costs": lambda x, path: np.save(path, x.costs),
    "model": lambda x, path: distbp.write_model(path, x.narrow),
    "named": lambda x, path: write_named(x.narrow, path),
    "case": lambda x, path: distbp.write_evidence(path, x.evidence),
    "matlab": lambda x, path: scipy.io.savemat(path, {"A": x.A}),
    "boeing": lambda x, path: scipy.io.hb_write(path, x.A),
    "petsc": write_petsc,
    "metis": write_graph,
    "table": lambda x, path: write_lines(
        path, '"b"\n', ((f'"{i}"', v) for i, v in enumerate(x.b.tolist(), 1))
    ),
    "ones": lambda x, path: distbp.write_matrix(path, scipy.sparse.csr_array(np.ones((1, len(x.b))))),
    "chain": write_wcsp,
    "small": lambda x, path: distbp.write_model(path, x.small),
    "cases": lambda x, path: write_lines(
        path, ",".join(map(str, range(40))) + "\n", np.where(x.cases < 0, "", x.cases.astype(str)), ","
    ),
    "study": lambda x, path: Path(path).write_text(
        f'[study]\nmatrix = "{x.file("A.mtx")}"\nx = "blocks"\nblocks = [1, 2]\nworkers = 0\n'
    ),
}
