"""What each release stored still opens, whole."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from stored.problems import RUNS, system

import distbp

RELEASES = sorted(Path(__file__).parent.glob("[0-9]*"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def stored(request, tmp_path):
    return Path(shutil.copytree(request.param, tmp_path / "stored"))


def answer(result):
    return next(getattr(result, name) for name in ("x", "probabilities", "energy") if hasattr(result, name))


def without_iterating(call, iterations, **options):
    try:
        return call(maxiter=iterations, **options)
    except distbp.NotConvergedError as error:
        return error.result


@pytest.mark.parametrize("blocks", [1, 3])
@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_resumes(stored, name, blocks):
    iterations, call = RUNS[name]
    resumed = call(blocks=blocks, checkpoint=stored / f"{name}.ckpt")
    assert resumed.history[0].iteration >= iterations
    np.testing.assert_allclose(answer(resumed), answer(call()), rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_holds_its_progress(stored, name):
    iterations, call = RUNS[name]
    final = answer(call())
    resumed = without_iterating(call, iterations, checkpoint=stored / f"{name}.ckpt")
    fresh = without_iterating(call, 0)
    assert resumed.iterations == iterations
    assert np.linalg.norm(answer(resumed) - final) < 0.7 * np.linalg.norm(answer(fresh) - final)


def test_shards_of_rows_and_of_a_solution_open(stored):
    A, b = system()
    x = np.linalg.solve(A.toarray(), b)
    np.testing.assert_allclose(distbp.ShardedVector(stored / "solution").gather(), x, rtol=1e-6)
    for blocks in (1, 2, 3):
        np.testing.assert_allclose(distbp.solve(stored / "rows", blocks=blocks).x, x, rtol=1e-6)
