import time

import numpy as np
import pytest
from scipy.sparse.linalg import spsolve

import distbp
from distbp import gallery
from distbp.discrete.pairwise import driver as pairwise_driver
from distbp.runtime import session as session_module
from distbp.runtime import shares
from distbp.runtime.options import RunOptions
from distbp.runtime.ray.pool import ActorPool
from distbp.runtime.ray.speeds import Speed, calibrate, relative
from distbp.runtime.run import Run
from distbp.runtime.session import Session


def speeds(*rates):
    return [Speed(rate, 1.0, 1.0) for rate in rates]


def test_similar_speeds_are_exactly_equal_and_others_are_rounded():
    assert relative(speeds(100, 83, 112, 95)) == [1.0] * 4
    assert relative(speeds(100, 49)) == relative(speeds(100, 51)) == [1.0, 0.5]
    assert relative(speeds(100, 100, 201)) == [1.0, 1.0, 2.0]
    assert min(relative(speeds(100, 0))) > 0


def test_steady_work_moves_a_speed_and_a_short_stall_does_not():
    pair = speeds(100, 100)
    pair[1].add(processor=0.0, busy=0.2)
    assert relative(pair) == [1.0, 1.0]
    for _ in range(10):
        pair[1].add(processor=0.5, busy=1.0)
    assert relative(pair) == [1.0, 0.5]
    for _ in range(3):
        pair[1].add(processor=1.0, busy=1.0)
    assert relative(pair) == [1.0, 1.0]


def test_a_calibration_gets_at_most_one_processor():
    speed = calibrate()
    assert 0 < speed.processor <= 1.01 * speed.busy


def rest(block, seconds):
    time.sleep(seconds)


def test_a_session_learns_from_its_runs_unless_the_blocks_are_given(cluster, monkeypatch):
    for blocks, slow in ((None, True), (2, False)):
        options = RunOptions(cluster=cluster, blocks=blocks)
        with Session(options, options.placement()) as session, Run(options) as run:
            session.run(rest, lambda _: 0, run)
            monkeypatch.setattr(cluster.pool(), "measured", [Speed(1.0, 1.0, 1.0), Speed(1.0, 0.01, 0.01)])
            assert session.speeds(run) == [1.0, 1.0]
            session.run(rest, lambda k: 0.3 * k, run)
            first, second = session.speeds(run)
        assert (second < first) == slow


@pytest.mark.parametrize("speeds", [[1, 0.5], [0.125, 1, 1, 2], [1, 1, 1]])
def test_ranges_and_merged_pieces_follow_the_speeds(speeds):
    expected = 9600 * np.array(speeds) / sum(speeds)
    assert np.abs(np.diff(shares.starts(9600, speeds)) - expected).max() <= len(speeds)
    assignment = shares.in_proportion(9600, speeds, lambda pieces: np.arange(9600) * pieces // 9600)
    assert np.abs(np.bincount(assignment) - expected).max() <= 300
    assert np.diff(shares.starts(len(speeds), speeds)).tolist() == [1] * len(speeds)


@pytest.fixture
def second_at_half_speed(monkeypatch):
    monkeypatch.setattr(session_module, "_WORTH_BALANCING", 0.0)
    monkeypatch.setattr(ActorPool, "speeds", lambda _: [1.0, 0.5])


def test_a_slower_worker_gets_fewer_rows(cluster, second_at_half_speed):
    narrow, scattered = gallery.poisson2d((600, 5)), gallery.shuffled2d(50)
    for problem, whole in ((narrow, True), (scattered, True), (narrow, False)):
        A, b = problem
        with distbp.Solver(A if whole else problem, cluster=cluster, method="multilevel") as solver:
            rows = np.arange(len(b))[solver._driver.active.distribution.nodes(1)]
            assert len(rows) == pytest.approx(len(b) / 3, rel=0.05)
            assert solver.solve(b).x == pytest.approx(spsolve(A.tocsc(), b), abs=1e-5)


def test_a_slower_worker_gets_fewer_pixels(cluster, second_at_half_speed, monkeypatch):
    sizes, pieces = [], pairwise_driver.ModelPieces

    def counted(model, order, assignment, c):
        sizes.extend(np.bincount(assignment))
        return pieces(model, order, assignment, c)

    monkeypatch.setattr(pairwise_driver, "ModelPieces", counted)
    model = distbp.grid_model(np.random.default_rng(0).random((24, 24, 3)), distbp.Potts(0.05))
    found = distbp.most_probable(model, method="min-sum", cluster=cluster)
    assert sizes == pytest.approx([384, 192], rel=0.05)
    assert found.energy == pytest.approx(distbp.most_probable(model, method="min-sum").energy, rel=1e-3)
