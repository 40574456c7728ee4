import json
from pathlib import Path

import numpy as np
import pytest

import distbp
from distbp import Index, InputError, Model
from distbp.cli.main import main

# The variable named 1 has the index 0, and so has its state named 1.
BIF = """network grades {}
variable 1 { type discrete [3] { 1, 2, 3 }; }
variable 2 { type discrete [2] { no, yes }; }
probability (1) { table 0.3, 0.3, 0.4; }
probability (2 | 1) { (1) 0.9, 0.1; (2) 0.5, 0.5; (3) 0.2, 0.8; }
"""


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.bif").write_text(BIF)
    return distbp.read_model("m.bif")


def by_command(capsys, *flags):
    assert main(["marginals", "m.bif", "--query", "2", "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)["marginals"]["2"]["no"]


@pytest.mark.parametrize(
    ("variable", "state", "expected"), [("1", "1", 0.9), ("1", 3, 0.2), ("1", "#1", 0.5), ("#0", "2", 0.5)]
)
def test_python_json_and_observe_agree(model, capsys, variable, state, expected):
    distbp.write_evidence("e.json", {variable: state})
    assert distbp.marginals(model, {variable: state})[2][0] == pytest.approx(expected)
    assert by_command(capsys, "-e", "e.json") == pytest.approx(expected)
    assert by_command(capsys, "--observe", f"{variable}={state}") == pytest.approx(expected)


def test_a_number_that_is_a_name_and_another_index_is_refused(model):
    Path("e.json").write_text('{"1": 1}')
    for call in (
        lambda: distbp.marginals(model, {"1": 1}),
        lambda: distbp.marginals(model, {"1": {1: 0.5, 2: 0.5, 3: 1}}),
        lambda: distbp.marginals(model, {1: "no"}),
        lambda: distbp.marginals(model)[1],
        lambda: distbp.most_probable(model, {"1": np.int64(1)}),
        lambda: distbp.read_evidence("e.json", model),
        lambda: model.state_index(1, "no"),
    ):
        with pytest.raises(InputError, match=r"ambiguous.*'1', or '#1'"):
            call()


def test_uai_evidence_stays_indices(model, capsys):
    Path("e.evid").write_text("1 0 1")
    distbp.write_evidence("e.json", distbp.read_evidence("e.evid"))
    for name in ("e.evid", "e.json"):
        assert distbp.marginals(model, distbp.read_evidence(name))[Index(1)] == pytest.approx([0.5, 0.5])
        assert by_command(capsys, "-e", name) == pytest.approx(0.5)


def test_the_commands_print_and_write_numbered_variables(model, capsys):
    for command in (["marginals"], ["marginals", "--joint", "1", "--joint", "2"], ["diagnose"], ["map"]):
        assert main([*command, "m.bif", "--observe", "2=yes"]) == 0
    assert main(["map", "m.bif", "--observe", "2=yes", "-o", "a.json"]) == 0
    assert json.loads(Path("a.json").read_text())["assignment"] == {"1": "3", "2": "yes"}


@pytest.mark.parametrize(
    ("states", "taken", "refused"),
    [
        ([1.0, 2.0, 3.0], {"1": 0, 2.0: 1, 3: 2}, [1, 2, 2.5, "0"]),
        (["01", "02", "03"], {"1": 0, 3: 2}, [1]),
        ([2019, 2020], {2020: 1, 0: 0, "#1": 1}, [2021, "#2", Index(2019)]),
        ([0, 1, 5], {0: 0, 1: 1, 5: 2}, ["2"]),
        ([0.1, 0.5], {np.float32(0.1): 0, 0.5: 1}, [1.0]),
        (["7", "07"], {"7": 0, "07": 1}, [7]),
        (["low", "high"], {1: 1, "0": 0, "#1": 1}, [-1, 1.0]),
    ],
)
def test_numbers_match_names_by_value(states, taken, refused):
    model = Model({"x": states}, [])
    assert {key: model.state_index("x", key) for key in taken} == taken
    for key in refused:
        with pytest.raises(InputError):
            model.state_index("x", key)
