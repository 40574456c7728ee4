import os
import pkgutil
import subprocess
import sys
from importlib import import_module

import numpy as np
import pytest
from numba.core.dispatcher import Dispatcher

import distbp
import partitioners
from distbp.compilation.building import GROUPS, exercises

# From an empty cache, these wait for every kernel.
pytestmark = pytest.mark.timeout(900)


def kernels():
    """Those that Python can call."""
    for package in distbp, partitioners:
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            for name, value in vars(import_module(module.name)).items():
                own = isinstance(value, Dispatcher) and value.py_func.__module__ == module.name
                if own and not value.targetoptions["no_cpython_wrapper"]:
                    yield f"{module.name}.{name}", value


def variants():
    return {(name, signature) for name, kernel in kernels() for signature in kernel.overloads}


def other_calls():
    """Inputs of other sizes, types and layouts than the exercises have."""
    rng = np.random.default_rng(0)
    for dtype, index in (np.float32, np.int64), (np.int16, np.int32):
        A = distbp.gallery.poisson2d((23, 17)).matrix().astype(dtype)
        A.indptr, A.indices = A.indptr.astype(index), A.indices.astype(index)
        columns = rng.random((5, A.shape[0])).astype(np.float32).T
        for array in A.data, A.indices, A.indptr, columns:
            array.flags.writeable = False
        for method in "auto", "exact", "multilevel", "min-sum":
            for b, blocks in (columns, 1), (columns[:, 1], 3):
                distbp.solve(A, b, method=method, rtol=1e-3, workers=0, blocks=blocks)
        distbp.variances(A.tocsc(), workers=0)
    for labels, dtype in (3, np.uint8), (7, np.float32), (33, np.int16):
        costs = rng.integers(0, 9, (labels, 12, 11)).astype(dtype).T
        for term in distbp.TruncatedQuadratic(2, cap=5), rng.random((labels, labels)):
            distbp.most_probable(distbp.grid_model(costs, term), maxiter=3, sweep="parallel", workers=0)
    for scale, dtype in (300, np.int16), (0.1, np.float32), (0.1, np.float64):
        costs = (scale * rng.integers(0, 9, (130, 130, 64))).astype(dtype)
        distbp.most_probable(distbp.grid_model(costs, distbp.Potts(scale)), maxiter=1, workers=0)
    for model in distbp.gallery.grid_network(5, 3), distbp.gallery.noisy_or_network(30):
        distbp.marginals(model, cases=np.zeros((3, model.n_variables), np.int8), query=[0], workers=0)
        distbp.marginals(model, {3: [0.2] * model.cardinalities[3]}, method="ijgp", workers=0, blocks=2)
        distbp.most_probable(model, {3: 1}, query=[0, 1], workers=0)
        distbp.diagnose(model)


def audit():
    for exercise in exercises(GROUPS):
        exercise()
    unreached = [name for name, kernel in kernels() if not kernel.overloads]
    assert not unreached, f"no exercise in distbp/compilation reaches {unreached}"
    built = variants()
    other_calls()
    assert variants() == built, f"no exercise in distbp/compilation makes {variants() - built}"


def python(*arguments, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_the_exercises_reach_every_kernel_and_other_calls_need_no_further_variant():
    done = python(__file__)
    assert not done.returncode, done.stderr


def test_the_command_leaves_nothing_to_compile():
    first, second = (python("-m", "distbp", "compile", "linear") for _ in range(2))
    assert (first.returncode, second.stdout) == (0, "already compiled\n"), first.stderr


if __name__ == "__main__":
    audit()
