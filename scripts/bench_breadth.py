"""Times every command and public function at a small size, a usual one, and ten times that.

python scripts/bench_breadth.py [--only WORD ...] [--data DIR]

Functions are timed warm in this process, and commands as whole processes. Growth is the last time over
the one before: 10 is linear. A size counts unknowns, or a discrete model's variables.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from measuring import best_of, print_table, timed

# isort: split
import networkx as nx
import numpy as np
import scipy.io
import scipy.sparse

import distbp
import partitioners
from distbp import covers, gallery, plots
from partitioners._core.jit import compile_seconds

LINEAR_SIZES = (100, 60_000, 600_000)
DISCRETE_SIZES = (30, 3_000, 30_000)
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


def write_named(model: Any, path: str) -> None:
    """Write a network of three-state variables as BIF or XMLBIF."""
    variables, tables = [], []
    for f in range(model.n_factors):
        (*parents, child), table = [f"v{v}" for v in model.scope(f)], model.table(f).round(6)
        if path.endswith(".bif"):
            variables.append(f"variable {child} {{\n  type discrete [ 3 ] {{ s0, s1, s2 }};\n}}\n")
            rows = "".join(
                f"  {'(' + ', '.join(f's{s}' for s in at) + ')' if at else 'table'} "
                f"{', '.join(map(str, table[at].tolist()))};\n"
                for at in np.ndindex(table.shape[:-1])
            )
            tables.append(
                f"probability ( {child}{' | ' * bool(parents)}{', '.join(parents)} ) {{\n{rows}}}\n"
            )
        else:
            outcomes = "".join(f"<OUTCOME>s{s}</OUTCOME>" for s in range(3))
            variables.append(f"<VARIABLE><NAME>{child}</NAME>{outcomes}</VARIABLE>\n")
            given = "".join(f"<GIVEN>{parent}</GIVEN>" for parent in parents)
            values = " ".join(map(str, table.ravel().tolist()))
            tables.append(f"<DEFINITION><FOR>{child}</FOR>{given}<TABLE>{values}</TABLE></DEFINITION>\n")
    text = "".join(variables + tables)
    Path(path).write_text(text if path.endswith(".bif") else f"<BIF><NETWORK>\n{text}</NETWORK></BIF>\n")


WRITERS: dict[str, Callable[[Inputs, str], Any]] = {
    "A": lambda x, path: distbp.write_matrix(path, x.A),
    "b": lambda x, path: distbp.write_vector(path, x.b),
    "sheet": lambda x, path: distbp.write_vector(path, np.c_[: len(x.b), x.b], ["node", "b"]),
    "parts": lambda x, path: distbp.write_vector(path, np.arange(len(x.b)) % 8),
    "costs": lambda x, path: np.save(path, x.costs),
    "model": lambda x, path: distbp.write_model(path, x.narrow),
    "named": lambda x, path: write_named(x.narrow, path),
    "case": lambda x, path: distbp.write_evidence(path, x.evidence),
}

# A case makes its inputs and returns the call to time.
Case = Callable[[Inputs], Callable[[], Any]]
SMOOTH = distbp.TruncatedLinear(weight=1.5, cap=3)


def each(label: str, kinds: Sequence[str], case: Callable[[Inputs, str], Any]) -> dict[str, Case]:
    return {f"{label} {kind}": lambda x, kind=kind: case(x, kind) for kind in kinds}


def reading(reader: Callable[..., Any], *names: str) -> dict[str, Case]:
    return each(reader.__name__, names, lambda x, name: partial(reader, x.file(name)))


def here(solver: Callable[..., Any], *arguments: Any, **options: Any) -> Callable[[], Any]:
    return partial(solver, *arguments, workers=0, **options)


def drawing(x: Inputs, draw: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    return lambda: plots.save(draw(*arguments), x.path("p.png"))


def sharding(x: Inputs) -> Callable[[], Any]:
    A, b = x.A, x.b
    return lambda: distbp.write_shards(tempfile.mkdtemp(dir=x.folder), A, b, blocks=4)


LINEAR: dict[str, Case] = {
    **each(
        "gallery",
        ("membrane", "thinplate", "mesh", "powerlaw"),
        lambda x, name: partial(tuple, gallery.linear_problem(name, x.size)),
    ),
    **each(
        "write_matrix", ("A.mtx", "A.npz"), lambda x, name: partial(distbp.write_matrix, x.path(name), x.A)
    ),
    **reading(distbp.read_matrix, "A.mtx", "A.mtx.gz", "A.npz"),
    "(SciPy's mmread, to CSR)": lambda x: partial(
        lambda path: scipy.io.mmread(path).tocsr(), x.file("A.mtx")
    ),
    **each(
        "write_vector",
        ("b.mtx", "b.csv", "b.json", "b.npy"),
        lambda x, name: partial(distbp.write_vector, x.path(name), x.b),
    ),
    **reading(distbp.read_vector, "b.mtx", "b.txt", "sheet.csv", "b.npy"),
    **reading(distbp.read_partition, "parts.txt"),
    "write_shards": sharding,
    "solve": lambda x: here(distbp.solve, x.A, x.b),
    "solve, exact": lambda x: here(distbp.solve, x.A, x.b, method="exact"),
    "solve, min-sum to 1e-2": lambda x: here(distbp.solve, x.A, x.b, method="min-sum", rtol=1e-2),
    "Solver.solve": lambda x: partial(x.solver.solve, x.b),
    "preconditioner @ b": lambda x: partial(x.solver.aspreconditioner().matvec, x.b),
    "variances": lambda x: here(distbp.variances, x.A),
    "posterior": lambda x: here(distbp.posterior, x.A, np.arange(0, len(x.b), 9), x.b[::9], noise_std=0.5),
    "diagnose, matrix": lambda x: partial(distbp.diagnose, x.A),
    "covers.double_cover": lambda x: partial(covers.double_cover, x.A),
    "covers.random_cover": lambda x: partial(covers.random_cover, x.A, 3),
    "partition, 8 blocks": lambda x: partial(partitioners.partition, x.A, 8),
    "grid_model": lambda x: partial(distbp.grid_model, x.costs, SMOOTH),
    "most_probable, grid, 5 sweeps": lambda x: here(
        distbp.most_probable, distbp.grid_model(x.costs, SMOOTH), maxiter=5
    ),
    "plots.field": lambda x: drawing(x, plots.field, x.b, x.shape),
    "plots.partition": lambda x: drawing(x, plots.partition, np.arange(len(x.b)) % 8, x.A),
}

DISCRETE: dict[str, Case] = {
    "gallery random_network": lambda x: partial(gallery.random_network, x.n),
    "gallery sampled_evidence": lambda x: partial(gallery.sampled_evidence, x.narrow, 5),
    "write_model": lambda x: partial(distbp.write_model, x.path("model.uai"), x.narrow),
    **reading(distbp.read_model, "model.uai", "named.bif", "named.xml"),
    "read_evidence": lambda x: partial(distbp.read_evidence, x.file("case.evid"), x.narrow),
    **each(
        "write_marginals",
        ("m.MAR", "m.csv", "m.json"),
        lambda x, name: partial(distbp.write_marginals, x.path(name), x.marginals),
    ),
    "marginals, exact": lambda x: here(distbp.marginals, x.narrow, x.evidence),
    "marginals, bp": lambda x: here(distbp.marginals, x.loopy, x.evidence, method="bp", maxiter=10),
    "marginals, ijgp(5)": lambda x: here(
        distbp.marginals, x.loopy, x.evidence, method="ijgp", ibound=5, maxiter=10
    ),
    "marginals, MC(5)": lambda x: here(
        distbp.marginals, x.loopy, x.evidence, method="mini-clustering", ibound=5
    ),
    "Inference.marginals": lambda x: partial(x.inference.marginals, x.evidence),
    "Marginals.to_dict": lambda x: x.marginals.to_dict,
    "most_probable, network": lambda x: here(distbp.most_probable, x.narrow, x.evidence),
    "join_graph": lambda x: partial(distbp.join_graph, x.loopy, 5),
    "diagnose, model": lambda x: partial(distbp.diagnose, x.narrow),
    "gaussian_field, networkx": lambda x: partial(distbp.gaussian_field, x.graph),
    "graph_model": lambda x: partial(distbp.graph_model, x.graph, x.costs.reshape(-1, LABELS), SMOOTH),
    "plots.marginals": lambda x: drawing(x, plots.marginals, x.marginals),
}

# A word that starts with < names an input file, and one with > an output.
COMMANDS = {
    "solve <A.mtx -b <b.mtx -o >x.mtx": LINEAR_SIZES,
    "variances <A.mtx -o >v.mtx": LINEAR_SIZES,
    "diagnose <A.mtx": LINEAR_SIZES,
    "partition <A.mtx --blocks 8 -o >p.txt": LINEAR_SIZES,
    "map <costs.npy --pairwise linear --cap 3 --maxiter 5 -o >l.npy": LINEAR_SIZES,
    "marginals <model.uai -e <case.evid -o >m.MAR": DISCRETE_SIZES,
    "map <model.uai -e <case.evid -o >m.MAP": DISCRETE_SIZES,
    "diagnose <model.uai": DISCRETE_SIZES,
}


def time_function(case: Case, inputs: Inputs) -> float:
    """Return the best of up to four calls, fewer the longer they take."""
    call, compiling = case(inputs), compile_seconds()
    seconds = timed(call)[0]
    if seconds > 0.7 and compile_seconds() == compiling:
        return seconds
    return best_of(3 if seconds < 0.1 else 1, call)[0]


def time_command(line: str, inputs: Inputs) -> float:
    """Return the time of a whole process that does not compile."""
    places = {"<": inputs.file, ">": inputs.path}
    words = [places[word[0]](word[1:]) if word[0] in places else word for word in line.split()]
    command = [sys.executable, "-m", "distbp", *words]
    seconds, done = timed(lambda: subprocess.run(command, capture_output=True, text=True))
    if done.returncode:
        sys.exit(f"distbp {line} failed:\n{done.stderr}")
    return time_command(line, inputs) if "compiling" in done.stderr else seconds


def plain(line: str) -> str:
    return line.replace("<", "").replace(">", "")


def row(name: str, times: Sequence[float]) -> list[Any]:
    return [plain(name), *times, times[-1] / times[-2]]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", default=[""], help="rows whose name holds one of these words")
    parser.add_argument("--data", type=Path, help="public data folder, to time reading diabetes.bif")
    given = parser.parse_args(arguments)

    def chosen(names: Any, prefix: str = "") -> list[str]:
        return [name for name in names if any(word in prefix + name for word in given.only)]

    with tempfile.TemporaryDirectory() as folder:
        inputs = {n: Inputs(Path(folder), n) for n in (*LINEAR_SIZES, *DISCRETE_SIZES)}
        commands = {line: [inputs[n] for n in COMMANDS[line]] for line in chosen(COMMANDS, "distbp ")}
        for cases, sizes in ((LINEAR, LINEAR_SIZES), (DISCRETE, DISCRETE_SIZES)):
            rows = (
                row(name, [time_function(cases[name], inputs[n]) for n in sizes]) for name in chosen(cases)
            )
            print_table(["seconds at size", *(f"{n:,}" for n in sizes), "growth"], rows)
        rows = (row(line, [time_command(line, x) for x in sized]) for line, sized in commands.items())
        print_table(["distbp ..., seconds", "small", "usual", "ten times", "growth"], rows)
        print(f"distbp --help: {time_command('--help', inputs[LINEAR_SIZES[0]]):.2f} s (target 0.4)")
    if given.data:
        seconds, _ = best_of(2, lambda: distbp.read_model(given.data / "networks/bnlearn/diabetes.bif"))
        print(f"read_model of diabetes.bif: {seconds:.2f} s (target 0.5)")


if __name__ == "__main__":
    main()
