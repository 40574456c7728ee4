import logging
import os
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from kernel_cache import kernels

import distbp
from distbp.compilation import ahead, building
from distbp.compilation.building import GROUPS, exercises

# From an empty cache, these wait for every kernel.
pytestmark = pytest.mark.timeout(900)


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


def test_a_command_compiles_ahead_only_once_it_has_to_compile_and_only_while_it_runs(monkeypatch, tmp_path):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(building, "processes", lambda: 2)
    compiler, others = logging.getLogger(__name__), set(psutil.Process().children())
    with ahead.compiling_ahead("marginals", compiler):
        assert set(psutil.Process().children()) <= others
        compiler.warning("compiling")
        (child,) = set(psutil.Process().children()) - others
        while not any(tmp_path.rglob("*.nbc")):
            assert child.status() != psutil.STATUS_ZOMBIE
            time.sleep(0.05)
    assert not child.is_running()


def test_what_is_compiled_ahead_is_an_exercise():
    named = {f"{each.__module__}.{getattr(each, '__name__', '')}" for each in exercises(GROUPS)}
    assert {f"distbp.compilation.{name}" for names in ahead._LATER.values() for name in names} <= named


if __name__ == "__main__":
    audit()
