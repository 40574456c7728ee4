import json

import numpy as np
import pytest

from distbp.cli.main import main

GARDEN = """
network garden {}
variable rain { type discrete [2] { no, yes }; }
variable grass { type discrete [2] { dry, wet }; }
probability (rain) { table 0.8, 0.2; }
probability (grass | rain) { (no) 0.9, 0.1; (yes) 0.05, 0.95; }
"""


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("costs.npy", [[[0, 4], [3, 2], [0, 4]], [[0, 4], [1, 3], [9, 0]]])
    np.save("table.npy", 1 - np.eye(2))
    np.save("nan.npy", [[0, np.nan]])
    np.save("forbidden.npy", np.full((2, 2), np.inf))
    (tmp_path / "garden.bif").write_text(GARDEN)
    return tmp_path


@pytest.mark.parametrize("term", ["potts", "linear --cap 1", "quadratic --c 0.5", "table.npy --blocks 2"])
def test_a_cost_volume(files, capsys, term):
    assert main(f"map costs.npy -o labels.npy --json --pairwise {term}".split()) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["energy"], report["lower_bound"], report["optimal"]) == (6, 6, True)
    assert np.load("labels.npy").tolist() == [[0, 0, 0], [0, 0, 1]]


def test_a_network_is_printed_by_name_and_written_in_the_uai_format(files, capsys):
    assert main(["map", "garden.bif", "--observe", "grass=wet"]) == 0
    printed = capsys.readouterr().out.split()
    assert printed[:4] == ["rain", "yes", "grass", "wet"]
    assert float(printed[printed.index("energy") + 1]) == pytest.approx(-np.log(0.2 * 0.95))
    assert main(["map", "garden.bif", "-o", "garden.MAP"]) == 0
    assert (files / "garden.MAP").read_text().split() == ["MAP", "2", "0", "0"]


def test_plot(files):
    assert main(["map", "costs.npy", "--pairwise", "potts", "--plot", "labels.png"]) == 0
    assert (files / "labels.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("line", "code", "cause"),
    [
        ("costs.npy", 2, "needs --pairwise"),
        ("costs.npy --pairwise potts --cap 2", 2, "--cap applies only"),
        ("costs.npy --pairwise potts --observe 0=1", 2, "no evidence"),
        ("costs.npy --pairwise table.npy -o table.npy", 2, "overwrite"),
        ("nan.npy --pairwise potts", 2, "is nan"),
        ("garden.bif --weight 2", 2, "--weight applies only"),
        ("costs.npy --pairwise forbidden.npy", 3, "hard constraints"),
    ],
)
def test_failures(files, capsys, line, code, cause):
    assert main(["map", *line.split()]) == code
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("query", ["grass", "garden.query"])
def test_marginal_map(files, capsys, query):
    (files / "garden.query").write_text("1 1\n")
    assert main(f"map garden.bif --query {query} -o answer.MMAP --json".split()) == 0
    assert json.loads(capsys.readouterr().out)["energy"] == pytest.approx(-np.log(0.8 * 0.9 + 0.2 * 0.05))
    assert (files / "answer.MMAP").read_text().split() == ["MMAP", "1", "1", "0"]
    assert main(f"map garden.bif --query {query} -o answer.MAP".split()) != 0
    assert "write a marginal MAP to .MMAP" in capsys.readouterr().err


def test_a_start_is_improved_on(files):
    np.save("start.npy", np.ones((2, 3), int))
    assert main(["map", "costs.npy", "--pairwise", "potts", "--start", "start.npy", "-o", "labels.npy"]) == 0
    assert np.load("labels.npy").tolist() == [[0, 0, 0], [0, 0, 1]]
