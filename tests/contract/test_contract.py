"""What every solver promises, whatever its input, its blocks and its engine."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from contract.entries import ENTRIES

import distbp
from distbp import Reason

DEFAULTS = {
    "rtol": 1e-8,
    "partitioner": "auto",
    "schedule": "sync",
    "sweep": "sequential",
    "seed": 0,
    "progress": False,
    "damping": None,
    "maxiter": None,
}


def entries(condition=lambda entry: True):
    return pytest.mark.parametrize("entry", [*filter(condition, ENTRIES)], ids=lambda entry: entry.name)


every = entries()
accounted = entries(lambda entry: entry.field)
iterative = entries(lambda entry: entry.iterates)


@pytest.fixture(params=["one block", "three blocks", "actors"])
def place(request):
    if request.param == "actors":
        return {"blocks": 3, "cluster": request.getfixturevalue("cluster")}
    return {"blocks": 1 if request.param == "one block" else 3, "workers": 0}


@every
def test_the_answer_is_right_and_comes_with_its_account(entry, place):
    result = entry.call(**place)
    assert entry.is_right(result)
    if not entry.field:
        return
    assert isinstance(result, distbp.RunResult)
    assert isinstance(result.reason, Reason)
    assert result.converged == result.reason.converged
    assert result.method != "auto"
    assert (result.workers, result.blocks) == (2 * ("cluster" in place), place["blocks"])
    assert json.loads(json.dumps(result.to_dict()))["reason"] == result.reason


@every
def test_both_engines_give_the_same_bits(entry, cluster):
    here, there = entry.call(blocks=3, workers=0), entry.call(blocks=3, cluster=cluster)
    assert np.array_equal(entry.answer(here), entry.answer(there))
    assert not entry.field or here.iterations == there.iterations


@entries(lambda entry: entry.asynchronous)
def test_the_asynchronous_answer_is_right_under_stalls_and_delays(entry, place):
    delays = distbp.Delays(stall_probability=0.1, stall_sweeps=3, link_sweeps=1)
    result = entry.call(schedule="async", delays=delays, **place)
    assert result.converged
    assert entry.is_right(result)


@every
def test_passing_a_default_changes_nothing(entry):
    defaults = {name: value for name, value in DEFAULTS.items() if name not in entry.call.keywords}
    plain, explicit = entry.call(blocks=2), entry.call(blocks=2, **defaults)
    assert not entry.field or (explicit.method, explicit.iterations) == (plain.method, plain.iterations)
    assert np.array_equal(entry.answer(explicit), entry.answer(plain))


@every
def test_a_mistyped_option_is_named(entry):
    with pytest.raises(distbp.InputError, match="Did you mean 'time_limit'"):
        entry.call(timelimit=1)


@every
def test_threads_get_the_serial_answer(entry, place):
    serial = entry.answer(entry.call(**place))
    with ThreadPoolExecutor(3) as pool:
        for result in pool.map(lambda _: entry.call(**place), range(3)):
            assert np.array_equal(entry.answer(result), serial)


@iterative
@pytest.mark.parametrize("maxiter", [0, 2])
def test_maxiter_is_kept(entry, place, maxiter):
    result = entry.outcome(maxiter=maxiter, **place)
    assert (result.reason, result.converged) == (Reason.MAXITER, False)
    assert result.iterations == maxiter or "ibound" in entry.call.keywords
    assert result.iterations <= 3 * maxiter


@every
def test_without_time_nothing_wrong_is_called_converged(entry, place):
    result = entry.outcome(time_limit=0, **place)
    assert result is None or (entry.field and result.reason == Reason.TIME_LIMIT) or entry.is_right(result)
    assert not (entry.iterates and result is not None and result.converged)


@every
def test_what_cannot_fit_is_refused(entry, place):
    with pytest.raises(distbp.InputError, match=r"memory.*allowed.*; "):
        entry.call(memory_limit=100, **place)


@accounted
def test_the_callback_sees_the_history(entry, place):
    seen = []
    result = entry.call(callback=seen.append, **place)
    assert seen == list(result.history)
    assert [check.seconds for check in seen] == sorted(check.seconds for check in seen)
    assert len(seen) > 5 * entry.iterates


@iterative
@pytest.mark.parametrize("blocks", [1, 3])
def test_the_callback_ends_the_run(entry, blocks):
    result = entry.call(callback=lambda check: check.iteration >= 2, blocks=blocks)
    assert (result.reason, result.converged) == (Reason.INTERRUPTED, False)
    assert result.iterations < entry.call(blocks=blocks).iterations


@accounted
def test_the_error_of_a_callback_reaches_the_caller_and_leaves_the_engine_sound(entry, place):
    with pytest.raises(ZeroDivisionError):
        entry.call(callback=lambda _: 1 / 0, **place)
    assert entry.is_right(entry.call(**place))


@iterative
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_hands_over_the_best_state(entry, place, number):
    before, sent = signal.getsignal(number), []

    def interrupt(check):
        if check.iteration >= 2 and not sent:
            sent.append(check)
            signal.raise_signal(number)

    with pytest.raises(distbp.Interrupted) as stop:
        entry.call(callback=interrupt, **place)
    assert stop.value.result.iterations >= 2
    assert np.isfinite(entry.answer(stop.value.result)).all()
    assert signal.getsignal(number) == before


@entries(lambda entry: entry.resumes)
def test_a_checkpoint_resumes_on_other_blocks(entry, place, tmp_path):
    path = tmp_path / "run.ckpt"
    first = entry.outcome(maxiter=3, checkpoint=path, blocks=2)
    assert path.exists()
    result = entry.call(checkpoint=path, **place)
    assert result.history[0].iteration >= first.iterations >= 3
    assert entry.is_right(result)
    assert path.exists() != result.converged


@entries(lambda entry: entry.resumes)
def test_a_file_that_is_no_checkpoint_is_refused_and_kept(entry, tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("mine")
    with pytest.raises(distbp.InputError, match="no distbp checkpoint"):
        entry.call(checkpoint=path)
    assert path.read_text() == "mine"
