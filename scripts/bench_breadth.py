"""Times every command and public function at a small size, a usual one, and ten times that.

python scripts/bench_breadth.py [--only WORD ...] [--data DIR]

Functions are timed warm in this process, and commands as whole processes. Growth is the last time over
the one before: 10 is linear. A size counts unknowns, or a discrete model's variables.
"""

import argparse
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from measuring import best_of, print_table, timed

# isort: split
import numpy as np
import scipy.io
import scipy.sparse
from breadth_inputs import LABELS, Inputs

import distbp
import partitioners
from distbp import covers, gallery, plots
from partitioners._core.jit import compile_seconds

LINEAR_SIZES = (100, 60_000, 600_000)
DISCRETE_SIZES = (30, 3_000, 30_000)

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


def elasticity(x: Inputs) -> Callable[[], Any]:
    side = round((x.n / 12) ** (1 / 3))
    beam = gallery.elastic3d((4 * side, side, side))
    return here(distbp.solve, *beam, coordinates=beam.coordinates(np.arange(beam.n // 3)))


class Averaging(distbp.Algorithm):
    def beliefs(self, incoming: np.ndarray) -> np.ndarray:
        return self.data[0] + np.bincount(self.graph.source, incoming, len(self.data[0]))

    def update(self, incoming: np.ndarray) -> np.ndarray:
        return 0.1 * (self.beliefs(incoming)[self.graph.source] - incoming)


LINEAR: dict[str, Case] = {
    **each(
        "gallery",
        ("membrane", "thinplate", "mesh", "powerlaw"),
        lambda x, name: partial(tuple, gallery.linear_problem(name, x.size)),
    ),
    **each(
        "write_matrix", ("A.mtx", "A.npz"), lambda x, name: partial(distbp.write_matrix, x.path(name), x.A)
    ),
    **reading(distbp.read_matrix, "A.mtx", "A.mtx.gz", "A.mtx.xz", "A.mtx.bz2", "A.npz"),
    **reading(distbp.read_matrix, "matlab.mat", "boeing.rb", "petsc.bin", "metis.graph"),
    "(SciPy's mmread, to CSR)": lambda x: partial(
        lambda path: scipy.io.mmread(path).tocsr(), x.file("A.mtx")
    ),
    **each(
        "write_vector",
        ("b.mtx", "b.csv", "b.json", "b.npy"),
        lambda x, name: partial(distbp.write_vector, x.path(name), x.b),
    ),
    **reading(distbp.read_vector, "b.mtx", "b.txt", "sheet.csv", "table.txt", "b.npy"),
    **reading(distbp.read_partition, "parts.txt"),
    "write_shards": sharding,
    "solve": lambda x: here(distbp.solve, x.A, x.b),
    "solve, exact": lambda x: here(distbp.solve, x.A, x.b, method="exact"),
    "solve, min-sum to 1e-2": lambda x: here(distbp.solve, x.A, x.b, method="min-sum", rtol=1e-2),
    "solve, async on 4 blocks": lambda x: here(distbp.solve, x.A, x.b, schedule="async", blocks=4),
    "solve, 16 columns": lambda x: here(distbp.solve, x.A, x.rng.random((len(x.b), 16))),
    "solve, Dirichlet rows": lambda x: here(distbp.solve, x.dirichlet, x.b),
    "solve, elasticity": elasticity,
    "Solver.update and log_det": lambda x: lambda: (x.factor.update(x.A), x.factor.log_det()),
    "Solver.update and trace": lambda x: lambda: (x.factor.update(x.A), x.factor.trace(x.A)),
    "Solver.sample, 10": lambda x: partial(x.factor.sample, 10),
    "Solver.solve": lambda x: partial(x.solver.solve, x.b),
    "preconditioner @ b": lambda x: partial(x.solver.aspreconditioner().matvec, x.b),
    "variances": lambda x: here(distbp.variances, x.A),
    "variances, zero sum": lambda x: here(
        distbp.variances, distbp.laplacian(x.W), constraints=np.ones(len(x.b))
    ),
    "posterior": lambda x: x.posterior,
    "posterior and log_likelihood": lambda x: lambda: x.posterior().log_likelihood,
    "Posterior.predict": lambda x: partial(x.posterior().predict, x.W[::10]),
    "Mesh": lambda x: partial(distbp.Mesh, x.rng.random((x.n, 2))),
    "Mesh.precision": lambda x: partial(x.mesh.precision, 0.1),
    "Mesh.projector": lambda x: partial(x.mesh.projector, 0.4 + 0.2 * x.rng.random((x.n // 10, 2))),
    "pass_messages, to its fixed point": lambda x: here(distbp.pass_messages, Averaging, x.W, x.b),
    "diagnose, matrix": lambda x: partial(distbp.diagnose, x.A),
    "covers.double_cover": lambda x: partial(covers.double_cover, x.A),
    "covers.random_cover": lambda x: partial(covers.random_cover, x.A, 3),
    "partition, 8 blocks": lambda x: partial(partitioners.partition, x.A, 8),
    "grid_model": lambda x: partial(distbp.grid_model, x.costs, SMOOTH),
    "most_probable, grid, 5 sweeps": lambda x: here(
        distbp.most_probable, distbp.grid_model(x.costs, SMOOTH), maxiter=5
    ),
    "most_probable, two labels": lambda x: here(
        distbp.most_probable, distbp.grid_model(x.costs[..., 7:9], distbp.Potts(0.8))
    ),
    "marginals, grid, 5 sweeps of bp": lambda x: here(
        distbp.marginals, distbp.grid_model(x.costs[..., :3], SMOOTH), method="bp", maxiter=5
    ),
    "PairwiseModel.energy": lambda x: partial(distbp.grid_model(x.costs, SMOOTH).energy, x.costs.argmin(-1)),
    "plots.field": lambda x: drawing(x, plots.field, x.b, x.shape),
    "plots.partition": lambda x: drawing(x, plots.partition, np.arange(len(x.b)) % 8, x.A),
}

DISCRETE: dict[str, Case] = {
    "gallery random_network": lambda x: partial(gallery.random_network, x.n),
    "gallery sampled_evidence": lambda x: partial(gallery.sampled_evidence, x.narrow, 5),
    **each(
        "write_model",
        ("model.uai", "model.bif"),
        lambda x, name: partial(distbp.write_model, x.path(name), x.narrow),
    ),
    **reading(
        distbp.read_model, "model.uai", "model.bif", "named.xml", "named.net", "named.xdsl", "chain.wcsp"
    ),
    "read_cases": lambda x: partial(distbp.read_cases, x.file("cases.csv"), x.small),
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
    "marginals, one query": lambda x: here(distbp.marginals, x.narrow, x.evidence, query=[x.n // 2]),
    "marginals, as many cases": lambda x: here(distbp.marginals, x.small, cases=x.cases, query=[3]),
    "marginals, noisy-OR, bp": lambda x: here(
        distbp.marginals, x.structured(distbp.NoisyOr([0.5] * 6, leak=0.01)), method="bp", maxiter=10
    ),
    "marginals, parity, bp": lambda x: here(
        distbp.marginals, x.structured(distbp.Parity()), method="bp", maxiter=10
    ),
    "sample, 100": lambda x: here(distbp.sample, x.narrow, 100, x.evidence),
    "most_probable, marginal": lambda x: here(distbp.most_probable, x.narrow, x.evidence, query=[1, 2, 3]),
    "Model.energy": lambda x: partial(x.narrow.energy, np.zeros(x.narrow.n_variables, int)),
    "Inference.most_probable": lambda x: partial(x.inference.most_probable, x.evidence),
    "Inference.marginals": lambda x: partial(x.inference.marginals, x.evidence),
    "Marginals.to_dict": lambda x: x.marginals.to_dict,
    "most_probable, network": lambda x: here(distbp.most_probable, x.narrow, x.evidence),
    "join_graph": lambda x: partial(distbp.join_graph, x.loopy, 5),
    "diagnose, model": lambda x: partial(distbp.diagnose, x.narrow),
    "gaussian_field, networkx": lambda x: partial(distbp.gaussian_field, x.graph),
    "graph_model": lambda x: partial(distbp.graph_model, x.graph, x.costs.reshape(-1, LABELS), SMOOTH),
    "plots.marginals": lambda x: drawing(x, plots.marginals, x.marginals),
}

LOCAL_NODES = "--hosts localhost,localhost --shell 'sh -c' --cpus 1 --no-compile --python {python}"
# A word that starts with < names an input file, and one with > an output.
COMMANDS = {
    "solve <A.mtx -b <b.mtx -o >x.mtx": LINEAR_SIZES,
    "variances <A.mtx -o >v.mtx": LINEAR_SIZES,
    "variances <A.mtx --constraints <ones.mtx -o >v.mtx": LINEAR_SIZES,
    "scale <study.toml --output >study": LINEAR_SIZES,
    f"launch {LOCAL_NODES} -- solve <A.mtx": LINEAR_SIZES,
    "diagnose <A.mtx": LINEAR_SIZES,
    "partition <A.mtx --blocks 8 -o >p.txt": LINEAR_SIZES,
    "map <costs.npy --pairwise linear --cap 3 --maxiter 5 -o >l.npy": LINEAR_SIZES,
    "marginals <model.uai -e <case.evid -o >m.MAR": DISCRETE_SIZES,
    "marginals <small.uai --cases <cases.csv --query 3 -o >m.csv": DISCRETE_SIZES,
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
    places = {"<": inputs.file, ">": inputs.path, "{": lambda _: sys.executable}
    words = [places[word[0]](word[1:]) if word[0] in places else word for word in shlex.split(line)]
    command = [sys.executable, "-m", "distbp", *words]
    seconds, done = timed(lambda: subprocess.run(command, capture_output=True, text=True))
    if done.returncode:
        sys.exit(f"distbp {line} failed:\n{done.stderr}")
    return time_command(line, inputs) if "compiling" in done.stderr else seconds


def plain(line: str) -> str:
    return line.replace(LOCAL_NODES, "(two local nodes)").replace("<", "").replace(">", "")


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
