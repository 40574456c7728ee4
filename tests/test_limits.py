"""A time limit or Ctrl-C ends a Gaussian call wherever it falls. The clock is injected; nothing is timed."""

import signal
import threading

import numpy as np
import pytest

import distbp
from distbp import gallery
from distbp.gaussian.methods.cholesky.tiles import TILE
from distbp.runtime import deadline


class Clock:
    """Moves on by `step` whenever it is read, and calls `alarm` at reading number `alarm_at`."""

    def __init__(self):
        self.now, self.step, self.readings = 0.0, 0.0, 0
        self.alarm_at, self.alarm = None, None

    def __call__(self):
        self.readings += 1
        self.now += self.step
        if self.readings == self.alarm_at:
            self.alarm()
        return self.now

    def set(self, after, alarm):
        self.alarm_at, self.alarm = self.readings + after, alarm

    def run_out(self):
        self.step = 1000.0

    def readings_of(self, call):
        before = self.readings
        call()
        return self.readings - before


@pytest.fixture
def clock(monkeypatch):
    injected = Clock()
    monkeypatch.setattr(deadline, "working_time", injected)
    return injected


A, b = gallery.poisson2d(24)
pytestmark = pytest.mark.filterwarnings("ignore:the variances are estimated from 2 samples")
OPTIONS = {"time_limit": 100, "workers": 0}
CALLS = {
    "exact": lambda: distbp.solve(A, b, method="exact", blocks=3, **OPTIONS),
    "multilevel": lambda: distbp.solve(A, b, method="multilevel", blocks=3, **OPTIONS),
    "min-sum": lambda: distbp.solve(A, b, method="min-sum", rtol=0.1, blocks=2, **OPTIONS),
    "variances": lambda: distbp.variances(A, blocks=3, **OPTIONS),
    "estimate": lambda: distbp.variances(A, method="estimate", accuracy=1, maxiter=2, **OPTIONS),
    "posterior": lambda: distbp.posterior(A, [0], [1.0], noise_std=1, variances=True, blocks=3, **OPTIONS),
}


def moments(clock, call):
    """Return readings of the clock that are spread over the first half of a call."""
    return np.unique(np.geomspace(2, clock.readings_of(call) / 2, 8).astype(int))


@pytest.mark.parametrize("name", CALLS)
def test_a_time_limit_ends_a_call_wherever_it_falls(clock, name):
    for moment in moments(clock, CALLS[name]):
        clock.step = 0.0
        clock.set(moment, clock.run_out)
        with pytest.raises(distbp.NotConvergedError, match="time") as caught:
            CALLS[name]()
        if name in ("exact", "multilevel", "min-sum"):
            result = caught.value.result
            assert (result.reason, result.converged) == ("time limit", False)
            assert result.residual == pytest.approx(np.linalg.norm(b - A @ result.x) / np.linalg.norm(b))


@pytest.mark.parametrize("name", CALLS)
def test_ctrl_c_ends_a_call_wherever_it_falls(clock, name):
    for moment in moments(clock, CALLS[name]):
        clock.set(moment, lambda: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            CALLS[name]()


def test_an_iteration_that_would_overrun_is_not_begun(clock):
    def ten_seconds_pass(_):
        clock.now += 10

    with pytest.raises(distbp.NotConvergedError) as caught:
        distbp.solve(A, b, method="multilevel", time_limit=45, callback=ten_seconds_pass)
    result = caught.value.result
    assert (result.reason, result.history[-1].seconds) == ("time limit", 40)
    assert result.residual < 0.1


@pytest.mark.parametrize("method", ["exact", "multilevel"])
def test_a_solver_outlives_an_update_that_was_cut_short(clock, method):
    with distbp.Solver(A, method=method, blocks=3, **OPTIONS) as solver:
        for moment in moments(clock, lambda: solver.update(2 * A)):
            clock.set(moment, clock.run_out)
            with pytest.raises(distbp.NotConvergedError):
                solver.update(moment * A)
            clock.step = 0.0
            np.testing.assert_allclose(moment * A @ solver.solve(b).x, b, atol=1e-6)


def test_levels_that_waited_are_built_again_if_that_was_cut_short(clock):
    expander, r = gallery.powerlaw(12_000)
    with distbp.Solver(expander, method="multilevel", **OPTIONS) as solver:
        assert "aggregates" not in repr(solver)
        inverse, whole = solver.aspreconditioner(), []
        readings = clock.readings_of(lambda: whole.append(inverse @ r))
        for moment in np.linspace(2, readings / 2, 6, dtype=int):
            solver.update(expander)
            clock.set(moment, clock.run_out)
            with pytest.raises(distbp.NotConvergedError):
                inverse @ r
            clock.step = 0.0
            np.testing.assert_array_equal(inverse @ r, whole[0])


@pytest.fixture(scope="module")
def two_cliques():
    """Two cliques that overlap, so that both the pivots and the border of a front are wider than a tile."""
    own, shared = TILE + 30, TILE + 10
    matrix = np.zeros((2 * own + shared,) * 2)
    for first in (0, own):
        clique = slice(first, first + own + shared)
        matrix[clique, clique] = np.random.default_rng(first).uniform(-1, 1, (own + shared,) * 2)
    return matrix + matrix.T + 120 * np.eye(len(matrix))


def test_fronts_wider_than_a_tile_are_exact(two_cliques):
    found = distbp.variances(two_cliques, method="exact", covariances=True, workers=0)
    expected = np.where(two_cliques != 0, np.linalg.inv(two_cliques), 0)
    assert abs(found.covariances.toarray() - expected).max() < 1e-13


def test_no_thread_outlives_an_elimination_that_was_cut_short(monkeypatch, two_cliques):
    before = set(threading.enumerate())
    monkeypatch.setattr(deadline, "working_time", lambda: 1000.0 * bool(set(threading.enumerate()) - before))
    with pytest.raises(distbp.NotConvergedError, match="time_limit=100"):
        distbp.variances(two_cliques, method="exact", **OPTIONS)
    assert set(threading.enumerate()) <= before


def test_many_samples_are_drawn_in_groups(monkeypatch):
    whole = distbp.variances(A, samples=70).samples
    monkeypatch.setattr("distbp.gaussian.methods.cholesky.method.LONG_WORK", 1)
    np.testing.assert_allclose(distbp.variances(A, samples=70).samples, whole, atol=1e-12)


@pytest.mark.parametrize("schedule", ["sync", "async"])
def test_a_stop_does_not_wait_for_a_check_that_is_far_off(schedule):
    asked = []

    def stop_late(progress):
        if progress.iteration > 500:
            asked.append(progress.iteration)
        return bool(asked)

    problem = gallery.poisson2d(150)
    result = distbp.solve(
        *problem, method="jacobi", blocks=2, workers=0, schedule=schedule, callback=stop_late
    )
    assert result.reason == "interrupted"
    assert result.iterations - asked[0] <= 20
