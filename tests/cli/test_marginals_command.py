import json
import math
import re

import pytest
from enumeration import ising

import distbp
from distbp.cli.main import main

BIF = """network garden {}
variable rain { type discrete [2] { no, yes }; }
variable grass { type discrete [2] { dry, wet }; }
probability (rain) { table 0.8, 0.2; }
probability (grass | rain) { (no) 0.9, 0.1; (yes) 0, 1; }
"""


@pytest.fixture
def garden(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "garden.bif").write_text(BIF)
    return ["marginals", "garden.bif"]


def test_the_terminal_shows_named_marginals(garden, capsys):
    assert main([*garden, "--observe", "grass=wet"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines[:2] == [["rain", "no:", "0.2857", "yes:", "0.7143"], ["grass", "wet", "(observed)"]]
    assert ["exact", "yes"] in lines


def test_files_hold_the_answers(garden, tmp_path):
    for name in ("out.MAR", "out.PR", "out.json"):
        assert (
            main([*garden, "--observe", "grass=wet", "--joint", "grass", "--joint", "rain", "-o", name]) == 0
        )
    numbers = [float(word) for word in (tmp_path / "out.MAR").read_text().split()[1:]]
    assert numbers == pytest.approx([2, 2, 2 / 7, 5 / 7, 2, 0, 1])
    assert float((tmp_path / "out.PR").read_text().split()[1]) == pytest.approx(math.log10(0.28))
    written = json.loads((tmp_path / "out.json").read_text())
    assert written["joints"][0]["probabilities"][1] == pytest.approx([2 / 7, 5 / 7])


def test_json_holds_only_the_queries(garden, capsys):
    assert main([*garden, "--json", "--query", "grass"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["marginals"] == {"grass": pytest.approx({"dry": 0.72, "wet": 0.28})}
    assert printed["exact"] is True


def test_an_approximation_says_what_it_is(tmp_path, capsys):
    distbp.write_model(tmp_path / "grid.uai", ising(9, 9))
    assert main(["marginals", str(tmp_path / "grid.uai"), "--ibound", "3", "--maxiter", "1"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    for expected in ("exact no", "converged no (maxiter)", "Bethe estimate", "21 more variables"):
        assert expected in printed


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--observe", "rain=yes", "--observe", "grass=dry"], "evidence is impossible"),
        (["--observe", "gras=wet"], "Did you mean 'grass'"),
        (["--query", "rian"], "Did you mean 'rain'"),
        (["--method", "bp", "--ibound", "3"], "does not apply"),
    ],
)
def test_bad_input_exits_with_2(garden, capsys, flags, complaint):
    assert main([*garden, *flags]) == 2
    assert complaint in capsys.readouterr().err


def test_an_approximation_shows_its_bounds_and_how_far_it_moved(tmp_path, capsys):
    model, path = ising(8, 8, coupling=1.5), str(tmp_path / "grid.uai")
    distbp.write_model(path, model)
    assert main(["marginals", path, "--ibound", "3", "--time-limit", "1.5"]) == 0
    printed = capsys.readouterr().out
    lower, upper = re.search(r"log Z bounds +(\S+) to (\S+)", printed).groups()
    assert float(lower) < distbp.marginals(model).log_z < float(upper)
    assert re.search(r"last refinement +moved a probability by 0", printed)


def test_a_table_of_cases_gets_a_row_of_scores_each(garden, tmp_path, capsys):
    (tmp_path / "cases.csv").write_text("grass;rain\nwet;\n;\ndry;yes\n")
    assert main([*garden, "--cases", "cases.csv", "--query", "rain", "-o", "scores.csv"]) == 0
    header, wet, nothing, impossible = (
        row.split(",") for row in (tmp_path / "scores.csv").read_text().split()
    )
    assert header == ["rain=no", "rain=yes", "log_z"]
    assert [*map(float, wet + nothing)] == pytest.approx([2 / 7, 5 / 7, math.log(0.28), 0.8, 0.2, 0])
    assert impossible == ["", "", "-inf"]
    capsys.readouterr()
    assert main([*garden, "--cases", "cases.csv", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["marginals"]["grass"]["wet"] == [1, pytest.approx(0.28), None]
