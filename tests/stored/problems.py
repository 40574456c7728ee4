"""The runs behind the stored files. Run as a script under a release, it writes that release's folder."""

import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import scipy.sparse as sp

import distbp

SIDE = 18
N = SIDE * SIDE


def system(units=1.0):
    """A damped grid whose unknowns alternate between two units."""
    line = sp.diags_array([-1.0, 2.01, -1.0], offsets=[-1, 0, 1], shape=(SIDE, SIDE))
    scale = sp.diags_array(np.where(np.arange(N) % 2, units, 1.0))
    return sp.csr_array(scale @ sp.kronsum(line, line) @ scale), scale @ (np.arange(N) % 7 - 2.0)


def source():
    A, b = system()
    return distbp.RowSource(N, lambda start, stop: (A[start:stop], b[start:stop]))


def network():
    """A 4 x 4 grid of binary variables."""
    edges = [(v, v + 1) for v in range(16) if v % 4 < 3] + [(v, v + 4) for v in range(12)]
    pairs = [(edge, [[2 + k % 3, 1], [1, 2 + k % 2]]) for k, edge in enumerate(edges)]
    return distbp.Model([2] * 16, [*pairs, *(([v], [1 + v % 3, 2]) for v in range(16))])


def image():
    costs = (np.arange(12 * 12 * 3) ** 2 % 11).reshape(12, 12, 3) / 4
    return distbp.grid_model(costs, distbp.Potts(0.75))


# By the name of its checkpoint: the iterations that it holds, and the call.
RUNS = {
    "min-sum": (30, lambda **options: distbp.solve(*system(), method="min-sum", **options)),
    "multilevel": (3, lambda **options: distbp.solve(*system(), method="multilevel", **options)),
    "rescaled": (3, lambda **options: distbp.solve(*system(2.0**30), method="multilevel", **options)),
    "source": (3, lambda **options: distbp.solve(source(), **options)),
    "bp": (4, lambda **options: distbp.marginals(network(), {0: 1}, method="bp", **options)),
    "ijgp": (2, lambda **options: distbp.marginals(network(), {0: 1}, method="ijgp", ibound=3, **options)),
    "map": (2, lambda **options: distbp.most_probable(image(), method="min-sum", **options)),
}


def write(folder):
    for name, (iterations, call) in RUNS.items():
        with suppress(distbp.NotConvergedError):
            call(maxiter=iterations, blocks=2, workers=0, checkpoint=folder / f"{name}.ckpt")
    distbp.write_shards(folder / "rows", *system(), blocks=np.arange(N) % SIDE // 9)
    distbp.solve(folder / "rows", blocks=2, workers=0, output=folder / "solution")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
