"""Limits on time, work and memory. The clock is injected; nothing is timed."""

import signal
import threading
import tracemalloc

import numpy as np
import pytest
from enumeration import ising

import distbp
from distbp import Inference, InputError, Interrupted, NotConvergedError, marginals, most_probable
from distbp.discrete.joingraph import budget
from distbp.runtime import deadline, run
from partitioners._core import interruption


def clique(size, states):
    table = np.random.default_rng(0).random((states, states)) + 0.5
    return distbp.Model.from_arrays(np.full(size, states), [(np.transpose(np.triu_indices(size, 1)), table)])


@pytest.fixture
def during_a_kernel(monkeypatch):
    """Return a function that sets an alarm for the moment when a long kernel is first waited for."""
    alarms, late = [], [0.0]

    def clock():
        if alarms and any(thread.name.startswith("distbp-work") for thread in threading.enumerate()):
            alarms.pop()(late)
        return late[0]

    monkeypatch.setattr(deadline, "working_time", clock)
    return alarms.append


def run_out(late):
    late[0] += 1e6


def ctrl_c(_):
    signal.raise_signal(signal.SIGINT)


# Its first cluster has 6e9 entries, so a test that failed to halt it would be noticed.
HUGE = clique(5, 90)
ONE_TABLE = {
    "marginals": lambda: marginals(HUGE, method="exact", order="index", time_limit=1e5, memory_limit=4e9),
    "planning": lambda: distbp.diagnose(clique(300, 2), time_limit=1e5),
}


@pytest.mark.parametrize("name", ONE_TABLE)
def test_the_time_limit_ends_one_long_kernel(during_a_kernel, name):
    during_a_kernel(run_out)
    with pytest.raises(NotConvergedError, match="time_limit"):
        ONE_TABLE[name]()


@pytest.mark.parametrize("name", ONE_TABLE)
def test_ctrl_c_ends_one_long_kernel(during_a_kernel, name):
    during_a_kernel(ctrl_c)
    with pytest.raises(Interrupted):
        ONE_TABLE[name]()


@pytest.mark.parametrize("call", [marginals, most_probable])
def test_an_exact_run_that_is_cut_short_leaves_the_answer_before_it(during_a_kernel, call):
    model, options = clique(4, 150), {"method": "join-graph"} if call is most_probable else {}
    during_a_kernel(run_out)
    result = call(model, time_limit=30, **options)
    assert result.ibound < 4


def test_an_inference_is_sound_after_a_halted_call(during_a_kernel):
    model = clique(4, 60)
    with Inference(model, order="index", time_limit=1e5) as inference:
        expected = inference.marginals({0: 1})
        during_a_kernel(ctrl_c)
        with pytest.raises(Interrupted):
            inference.marginals()
        np.testing.assert_array_equal(inference.marginals({0: 1}).probabilities, expected.probabilities)


@pytest.mark.parametrize("options", [{}, {"blocks": 2, "sweep": "residual"}], ids=str)
def test_min_sum_still_answers_when_a_sweep_is_cut_short(during_a_kernel, options):
    random = np.random.default_rng(0)
    model = distbp.grid_model(random.random((30, 30, 128)), distbp.Table(random.random((128, 128))))
    during_a_kernel(run_out)
    result = most_probable(model, method="min-sum", time_limit=1e5, workers=0, **options)
    assert (result.reason, result.iterations, result.lower_bound) == ("time limit", 1, -np.inf)
    assert result.energy == pytest.approx(model.energy(result.assignment))


@pytest.mark.parametrize("call", [marginals, most_probable, distbp.diagnose, Inference])
def test_setting_up_a_large_model_ends_at_the_time_limit(monkeypatch, call):
    readings = iter(range(0, 10**9, 1000))
    monkeypatch.setattr(deadline, "working_time", lambda: next(readings))
    monkeypatch.setattr(interruption, "LONG_ITEMS", 10)
    with pytest.raises(NotConvergedError, match="before there was an answer"):
        call(ising(6, 6), time_limit=1)


def test_iterations_that_end_at_the_time_limit_keep_their_answer(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(deadline, "working_time", lambda: now[0])

    def hurry(check):
        now[0] = 99.0

    options = {"method": "ijgp", "ibound": 15, "order": "index", "rtol": 0}
    result = marginals(ising(26, 26), time_limit=100, callback=hurry, **options)
    assert (result.reason, result.ibound, result.iterations) == ("time limit", 15, 2)


def test_the_default_budget_counts_summing_in_logarithms(monkeypatch):
    monkeypatch.setattr(budget, "SECONDS", 0.5)
    mild, harsh = (marginals(ising(17, 17, coupling), order="sweep") for coupling in (0.3, 60))
    assert mild.exact
    assert not harsh.exact
    assert harsh.probabilities.sum() == pytest.approx(17 * 17)


def test_an_inference_counts_logarithms_too(monkeypatch):
    monkeypatch.setattr(budget, "SECONDS", 0.5)
    for coupling, exact in ((0.3, True), (60, False)):
        with Inference(ising(17, 17, coupling), order="sweep") as inference:
            for state in (0, 1):
                result = inference.marginals({5: state})
                assert (result.exact, result[5][state]) == (exact, 1)


def test_maxiter_zero_holds_for_the_quick_answer_before_an_exact_one(monkeypatch):
    monkeypatch.setattr(budget, "SECONDS", 2.0)
    result = marginals(ising(19, 19), order="sweep", maxiter=0)
    assert result.exact
    assert [step.iteration for step in result.history if "ibound" in step.details] == [0]


@pytest.mark.parametrize(
    ("call", "options"),
    [(marginals, {}), (most_probable, {}), (most_probable, {"method": "min-sum", "blocks": 2, "maxiter": 1})],
)
@pytest.mark.parametrize("evidence", [None, {0: 1}], ids=str)
def test_a_long_chain_of_large_tables_keeps_the_memory_limit_or_is_refused(call, options, evidence):
    def chain(length):
        steps, table = np.arange(length), np.random.default_rng(0).dirichlet(np.ones(64), 64)
        tables = np.tile(table, (length - 1, 1, 1))
        return distbp.Model.from_arrays(np.full(length, 64), [(np.c_[steps[:-1], steps[1:]], tables)])

    model, answered = chain(300), []
    call(model, evidence, **options)
    for copies in (0.5, 1.5, 2.5, 3.5, 4.5, 9):
        limit = copies * model.values.nbytes
        tracemalloc.start()
        try:
            answered.append(bool(call(model, evidence, memory_limit=limit, **options)))
        except InputError:
            answered.append(False)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        # Evidence copies the tables that it leaves, before their size is known.
        assert peak <= 1.15 * max(limit, model.values.nbytes * bool(evidence))
    assert not answered[0]
    assert answered[-1]


@pytest.mark.parametrize("call", [marginals, most_probable])
def test_what_only_the_driver_holds_must_fit_the_driver(cluster, monkeypatch, call):
    monkeypatch.setattr(run, "usable_memory", lambda: 5000)
    with pytest.raises(InputError, match=r"only .* are allowed; use a machine"):
        call(ising(12, 12), cluster=cluster)
