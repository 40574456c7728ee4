import pickle

import numpy as np
import pytest

from distbp import InputError
from distbp.discrete.model.evidence import resolve_evidence
from distbp.discrete.model.network import Model

VARIABLES = {"rain": ["True", "False"], "die": ["1", "2", "3"], "wind": ["low", "high"]}


def test_named_and_bulk_models_agree():
    tables = np.arange(12.0).reshape(2, 3, 2)
    named = Model(
        VARIABLES, [(["die", "rain"], tables[0]), (["die", 2], tables[1]), ("wind", [1, 2]), ([], 7)]
    )
    bulk = Model.from_arrays(
        [2, 3, 2], [([[1, 0], [1, 2]], tables), ([2], [1, 2]), (np.empty((1, 0), int), 7)]
    )
    for model in (named, pickle.loads(pickle.dumps(bulk))):
        assert model.scope_ptr.tolist() == [0, 2, 4, 5, 5]
        assert model.scope_vars.tolist() == [1, 0, 1, 2, 2]
        assert model.table_ptr.tolist() == [0, 6, 12, 14, 15]
        assert model.values.tolist() == [*range(12), 1, 2, 7]
        assert np.array_equal(model.table(1), tables[1])


def test_factors_may_be_a_mapping_from_scopes():
    assert Model({"a": 2}, {("a",): [1, 2]}).values.tolist() == [1, 2]


def test_a_model_does_not_change():
    values = np.ones(2)
    model = Model.from_flat([2], [0, 1], [0], values)
    values[0] = 5
    assert model.values.tolist() == [1, 1]
    with pytest.raises(AttributeError):
        model.values = values
    with pytest.raises(ValueError, match="read-only"):
        model.table(0)[0] = 5


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Model(VARIABLES, [(["rain", "die"], np.ones((3, 2)))]), r"shape \(2, 3\)"),
        (lambda: Model(VARIABLES, [(["rian"], [1, 1])]), "Did you mean 'rain'"),
        (lambda: Model(VARIABLES, [(["rain", "rain"], np.ones((2, 2)))]), "twice"),
        (lambda: Model(VARIABLES, [(["wind"], [1, -1])]), r"over \(wind\) holds -1"),
        (lambda: Model(VARIABLES, [(["wind"], [1, np.nan])]), "holds nan"),
        (lambda: Model(VARIABLES, [(["wind"], [1, 1j])]), "real numbers"),
        (lambda: Model({"a": ["x", "x"]}, []), "'x' occurs twice"),
        (lambda: Model({"a": "xy"}, []), "list of state names"),
        (lambda: Model(VARIABLES, [({"rain", "wind"}, np.ones((2, 2)))]), "must be a list"),
        (lambda: Model(VARIABLES, [[0.5, 0.3, 0.2]]), "must be a pair"),
        (lambda: Model(VARIABLES, [("wind", np.ma.array([1, 2], mask=[0, 1]))]), "masked"),
        (lambda: resolve_evidence(Model({"die": [1, 2, 3]}, []), {"die": 1}), "name as text"),
        (lambda: resolve_evidence(Model({1: 2, 0: 2}, []), {1: 0}), "name as text"),
        (lambda: Model([2, 0], []), "0 states"),
        (lambda: Model([], []), "at least one variable"),
        (lambda: Model.from_arrays([2, 2], [([[0, 2]], np.ones((2, 2)))]), "names variable 2"),
        (lambda: Model.from_arrays([2, 3], [([[0, 1]], np.ones((3, 2)))]), r"shape \(2, 3\)"),
        (lambda: Model.from_flat([2] * 64, [0, 64], range(64), []), "the limit is"),
    ],
)
def test_wrong_models_name_the_cause(build, message):
    with pytest.raises(InputError, match=message):
        build()


@pytest.mark.parametrize(
    ("evidence", "observed"),
    [
        (None, [-1, -1, -1]),
        ({"wind": "high", 1: 0}, [-1, 0, 1]),
        ({"die": "1"}, [-1, 0, -1]),
        ({"rain": True}, [0, -1, -1]),
        ({"2": "1"}, [-1, -1, 1]),
    ],
)
def test_evidence_by_name_or_index(evidence, observed):
    assert resolve_evidence(Model(VARIABLES, []), evidence).observed.tolist() == observed


def test_soft_evidence_by_state_name():
    assert resolve_evidence(Model(VARIABLES, []), {"wind": {"high": 3, "low": 1}}).soft[2].tolist() == [1, 3]


@pytest.mark.parametrize(
    ("evidence", "message"),
    [
        ({"Wind": 0}, "Did you mean 'wind'"),
        ({"wind": "hihg"}, "Did you mean 'high'"),
        ({"die": "0"}, "no state '0'"),
        ({"wind": -1}, "0 to 1"),
        ({"wind": 0.5}, "by name or by index"),
        ({"wind": True}, "no state 'True'"),
        ({"wind": 0, 2: 1}, "twice"),
        ({"wind": [0, 0]}, "impossible"),
        ({"wind": {"low": 1}}, "each of its 2 states"),
        ({"wind": ["low", "high"]}, "one number per state"),
        ("alarm.evid", "read_evidence"),
    ],
)
def test_wrong_evidence_names_the_cause(evidence, message):
    with pytest.raises(InputError, match=message):
        resolve_evidence(Model(VARIABLES, []), evidence)
