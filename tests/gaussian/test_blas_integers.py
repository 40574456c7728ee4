import ctypes

import numba
import pytest

from distbp.gaussian.methods.cholesky import blas


@pytest.mark.parametrize("integer", [ctypes.c_int32, ctypes.c_int64])
def test_a_library_of_either_width_reads_the_same_numbers(monkeypatch, integer):
    seen = []

    @ctypes.CFUNCTYPE(None, ctypes.POINTER(integer), ctypes.POINTER(integer))
    def library(first, second):
        seen.extend([first[0], second[0]])

    address = ctypes.cast(library, ctypes.c_void_p).value
    monkeypatch.setattr(blas, "get_cython_function_address", lambda *_: address)
    monkeypatch.setattr(blas, "CHECKED", False)
    routine = blas._routine("blas", f"stand_in_{integer.__name__}", None)
    numba.njit(lambda m, n: routine(m, n))(-1, 7)
    assert seen == [-1, 7]
