from threadpoolctl import threadpool_info, threadpool_limits

import distbp
from distbp.runtime.blas_threads import one_blas_thread


def threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_a_solve_gives_the_callers_threads_back():
    A, b = distbp.gallery.poisson2d(30)
    distbp.solve(A, b)
    with threadpool_limits(2):
        distbp.solve(A, b, method="multilevel")
        assert threads() == {2}


def test_a_run_that_ends_leaves_the_limit_to_one_that_goes_on():
    with one_blas_thread:
        distbp.solve(*distbp.gallery.poisson2d(30))
        assert threads() == {1}
