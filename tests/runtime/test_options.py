import json
import pickle
from dataclasses import dataclass

import numpy as np
import pytest

from distbp import Delays, InputError, resources
from distbp.gaussian.errors import IndefiniteError
from distbp.results import Progress, Reason, RunResult
from distbp.runtime import options as options_module
from distbp.runtime.options import RunOptions


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"worker": 2}, "unknown option 'worker'. Did you mean 'workers'"),
        ({"schedule": "asynch"}, "Did you mean 'async'"),
        ({"workers": -1}, "workers must be a whole number"),
        ({"workers": True}, "workers must be a whole number"),
        ({"maxiter": 2.5}, "maxiter must be a whole number"),
        ({"rtol": float("nan")}, "rtol must be a number"),
        ({"damping": 1}, "below 1"),
        ({"max_staleness": 2}, "applies only with"),
        ({"cluster": "auto"}, "must be a distbp.Cluster"),
        ({"delays": 3}, "must be a distbp.Delays"),
    ],
)
def test_bad_options_are_named(keywords, message):
    with pytest.raises(InputError, match=message):
        RunOptions.parse(keywords)


def test_bad_delays_are_named():
    with pytest.raises(InputError, match="stall_probability"):
        Delays(stall_probability=20)


def test_ray_starts_only_when_it_pays(monkeypatch):
    monkeypatch.setattr(options_module, "usable_cores", lambda: 4)
    assert RunOptions().placement(seconds=5) == (0, 1)
    assert RunOptions().placement(seconds=100) == (4, 4)
    assert RunOptions(blocks=2).placement(seconds=100) == (2, 2)
    assert RunOptions(workers=0, partitioner=[0, 2, 1]).placement(seconds=100) == (0, 3)


def test_no_block_is_empty():
    options = RunOptions(partitioner=[94110, 1, 1, 94110])
    assert options.placement() == (0, 2)
    assert options.partition(np.ones((4, 4)), 2).tolist() == [1, 0, 0, 1]
    assert RunOptions(blocks=1000).placement(nodes=36) == (0, 36)


def test_an_error_keeps_its_message_on_its_way_from_an_actor():
    error = IndefiniteError("pivot 3 is -1")
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), copy.evidence) == (IndefiniteError, str(error), "pivot 3 is -1")


def test_the_tightest_control_group_sets_the_limits(monkeypatch):
    files = {"cpu.max": [["max", "100000"], ["150000", "100000"]], "memory.max": [["max"], ["4096"]]}
    monkeypatch.setattr(resources, "_cgroup_values", lambda name, controller="": files.get(name, []))
    assert resources._core_quota.__wrapped__() == 1.5
    assert resources.usable_memory.__wrapped__() == 4096


@dataclass(frozen=True, repr=False, eq=False)
class Answer(RunResult):
    x: np.ndarray


def test_results_become_plain_data_and_keep_text_as_text():
    result = Answer(
        np.array([1.0, np.inf]),
        reason=Reason.STALLED,
        method="<b>",
        iterations=0,
        history=(Progress(0, np.nan, 0.5),),
    )
    plain = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert plain["x"] == [1.0, None]
    assert plain["history"] == [{"iteration": 0, "residual": None, "seconds": 0.5, "details": {}}]
    assert "x" not in result.to_dict(vectors=False)
    assert repr(result).startswith("Answer(x=<2 float64>, converged=False, reason='stalled', method='<b>'")
    assert "&lt;b&gt;" in result._repr_html_()
