import time

from distbp.runtime.options import RunOptions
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
