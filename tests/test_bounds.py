"""The kernels that use raw pointers, compiled with a check on every access, or for a lesser processor."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from distbp.gaussian.methods.cholesky.registers import WIDE

TRESPASSER = """
import numpy as np
from partitioners._core.lanes import load, lowest
from distbp.gaussian.methods.cholesky.blas import PLAIN, gemm
from partitioners._core.jit import kernel
from partitioners._core.pointers import at, record

@kernel
def index(x, k): return x[k]
@kernel
def read(x, k): return at(at(x, 2), 1)[k - 3]
@kernel(allocates=False)
def write(x, k): at(x, 0)[k] = 1.0
@kernel
def field(x, k): return record(at(x, 0), k).value
@kernel
def vector(x, k): return lowest(load((0.0, 0.0, 0.0, 0.0), x, k - 3))
@kernel
def product(x, k): gemm(PLAIN, PLAIN, 2, 2, 1, 1.0, at(x, 0), 2, at(x, 0), 1, 0.0, at(x, k - 4), 3)

def allowed(access, k):
    x = np.zeros(30, [("value", float)] if access is field else float)[10:20]
    try:
        access(x, k)
    except IndexError:
        return False
    return True

accesses = index, read, write, field, vector, product
print(sum(allowed(f, 9) for f in accesses), sum(allowed(f, 10) for f in accesses), allowed(read, -1))
"""


def run_tests(path, selection, **environment):
    command = [sys.executable, "-m", "pytest", "-qx", Path(__file__).parent / path, "-k", selection]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("path", "selection"),
    [
        ("partitioners", "fill_reducing or order_search or primitives or test_partition.py"),
        ("gaussian/test_elimination.py", "dense_algebra or any_partition or singular"),
        ("gaussian/test_columns.py", "match_dense_algebra or empty"),
        ("gaussian/test_slices.py", "dense_formula or overflow or dominant"),
        ("discrete/test_marginals.py", "equal_enumeration"),
        ("discrete/test_max_product.py", ""),
        ("discrete/pairwise/test_most_probable.py", "enclose_the_optimum or (every_term and 21) or unequal"),
    ],
)
def test_kernels_stay_inside_their_arrays(path, selection):
    run_tests(path, selection, NUMBA_BOUNDSCHECK="1")


@pytest.mark.skipif(not WIDE, reason="every test takes BLAS for its dense products here")
def test_elimination_is_right_with_blas_in_place_of_the_wide_kernels():
    run_tests("gaussian/test_elimination.py", "dense_algebra or any_partition", NUMBA_ENABLE_AVX="0")


def test_an_access_one_past_the_end_is_caught_only_by_checked_kernels(tmp_path):
    (tmp_path / "trespasser.py").write_text(TRESPASSER)

    def run(checked):
        environment = os.environ | {"NUMBA_BOUNDSCHECK": checked}
        return subprocess.check_output([sys.executable, tmp_path / "trespasser.py"], env=environment).split()

    # The second run must not load what the first compiled.
    assert run("0") == [b"6", b"6", b"True"]
    assert run("1") == [b"6", b"0", b"False"]
