import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toy_programs import chain_matrix, every_collective, solve_chain

from distbp import Delays
from distbp.results import Reason
from distbp.runtime.block import POSTS_IN_FLIGHT, Block, Control
from distbp.runtime.options import RunOptions
from distbp.runtime.run import Run
from distbp.runtime.session import Session

delays = st.builds(
    Delays,
    stall_probability=st.sampled_from([0, 0.05, 0.5]),
    stall_sweeps=st.sampled_from([1, 10, 60]),
    link_sweeps=st.sampled_from([0, 0.5, 8]),
    seed=st.integers(0, 1000),
)


def run(program, **keywords):
    options = RunOptions.parse(keywords)
    with Run(options) as run, Session(options, options.placement()) as session:
        return session.run(program, None, run)


@given(st.integers(1, 9), delays, st.sampled_from([None, 0, 3]), st.sampled_from([0, 1e-10, 1e-3, np.inf]))
def test_async_never_stops_early_and_never_hangs(blocks, delays, max_staleness, quiet):
    b = np.random.default_rng(delays.seed).standard_normal(blocks)
    x, status, run = solve_chain(b, quiet, schedule="async", delays=delays, max_staleness=max_staleness)
    true = np.abs(b - chain_matrix(blocks) @ x).max()
    assert status.reason is Reason.CONVERGED
    assert true <= 1e-8
    assert status.measurement.residual == pytest.approx(true, abs=1e-14)
    if max_staleness is not None:
        assert max(stats.staleness for stats in run.account.blocks) <= max_staleness


@given(delays)
def test_delays_do_not_change_the_bits_of_sync(delays):
    b = np.arange(5.0)
    assert solve_chain(b, delays=delays)[0].tobytes() == solve_chain(b)[0].tobytes()


def test_async_repeats_in_process():
    settings = {"schedule": "async", "delays": Delays(0.2, 10, 2, seed=3)}
    assert (
        solve_chain(np.ones(6), **settings)[0].tobytes() == solve_chain(np.ones(6), **settings)[0].tobytes()
    )


def test_async_outruns_sync_on_the_modelled_clock_when_blocks_stall():
    def ticks(schedule):
        run = solve_chain(np.ones(8), gain=0.1, schedule=schedule, delays=Delays(0.2, 10))[2]
        return max(stats.finished for stats in run.account.blocks)

    assert ticks("async") < 0.75 * ticks("sync")


def test_blocks_far_from_any_change_sleep():
    b = np.zeros(80)
    b[0] = 1
    stats = solve_chain(b, schedule="async")[2].account.blocks
    assert stats[-1].sweeps < stats[0].sweeps / 3


@pytest.mark.parametrize("schedule", ["sync", "async"])
@pytest.mark.parametrize(
    ("settings", "stop"),
    [
        ({"gain": 3.0, "criteria": {"divergence": 1e3}}, Reason.DIVERGED),
        ({"gain": np.nan}, Reason.DIVERGED),
        ({"gain": 1e-7, "criteria": {"patience": 1e4}}, Reason.STALLED),
        ({"gain": 1e-7, "criteria": {"patience": 1e4}, "maxiter": 90}, Reason.MAXITER),
        ({"gain": 0.0, "time_limit": 0.02}, Reason.TIME_LIMIT),
        ({"callback": lambda progress: progress.iteration >= 3}, Reason.INTERRUPTED),
    ],
)
def test_each_reason_to_stop(schedule, settings, stop):
    x, status, run = solve_chain(np.ones(4), schedule=schedule, **settings)
    assert status.reason is stop
    assert np.isfinite(x).all()
    assert run.history[-1].iteration == status.iteration == settings.get("maxiter", status.iteration)


@given(delays, st.integers(0, 30), st.sampled_from([None, 0, 2]))
def test_async_keeps_to_maxiter(delays, maxiter, max_staleness):
    settings = {"delays": delays, "maxiter": maxiter, "max_staleness": max_staleness}
    status = solve_chain(np.ones(5), gain=0.01, schedule="async", **settings)[1]
    assert (status.reason, status.iteration) == (Reason.MAXITER, maxiter)


def test_spaced_checks_are_few_and_overshoot_little():
    every, spaced = (solve_chain(np.ones(6), gain=0.05, criteria={"spaced": flag}) for flag in (False, True))
    assert len(spaced[2].history) < len(every[2].history) / 20
    assert spaced[1].iteration <= every[1].iteration * 1.02


@pytest.mark.parametrize("blocks", [1, 2, 3, 8, 9, 64, 75])
def test_collectives(blocks):
    for k, seen in enumerate(run(every_collective, blocks=blocks)):
        assert seen["sum"] == pytest.approx(sum(0.1 * j + 1e-3 for j in range(blocks)))
        assert seen["text"] == "".join(f"{j}," for j in range(blocks))
        assert seen["gather"] == ([] if k else list(range(blocks)))
        assert seen["scatter"] == 10 * k
        assert seen["alltoall"] == {j: j for j in range(blocks) if k in (0, j, j * j % blocks)}
        assert seen["broadcast"] == 7


def test_posts_in_flight_are_bounded_and_the_newest_arrives():
    wire = []
    blocks = [Block(k, 2, {}, Control(), wire.extend, print) for k in range(2)]
    for number in range(100):
        blocks[0].post(1, number)
    assert len(wire) == POSTS_IN_FLIGHT
    while wire:
        message = wire.pop()
        blocks[message.target].deliver(message)
    assert blocks[1].news() == {0: 99}


def test_a_program_that_waits_for_nothing_is_reported():
    with pytest.raises(RuntimeError, match="deadlock"):
        run(lambda block, _: block.receive(1 - block.index), blocks=2)
