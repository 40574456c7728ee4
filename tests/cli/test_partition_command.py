import json

import pytest

import distbp
from distbp.cli.main import main


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    distbp.write_matrix("A.mtx", distbp.gallery.poisson2d((8, 8)).matrix())
    return tmp_path


def report(line, capsys):
    assert main(["partition", *line.split(), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_written_blocks_measure_the_same_when_read_back(files, capsys):
    made = report("A.mtx --blocks 4 -o parts.txt --plot parts.png", capsys)
    assert set(distbp.read_partition("parts.txt")) == {0, 1, 2, 3}
    assert (files / "parts.png").exists()
    read = report("A.mtx --partitioner parts.txt", capsys)
    assert [read[name] for name in ("cut", "balance")] == [made[name] for name in ("cut", "balance")]


@pytest.mark.parametrize("source", ["A.mtx --grid 8x8", "--problem poisson2d --size 8x8"])
def test_geometric_blocks(files, capsys, source):
    found = report(f"{source} --blocks 4 --partitioner geometric", capsys)
    assert (found["cut"], found["balance"], found["boundary"]) == (16, 1, 28)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("A.mtx", "--blocks 8"),
        ("A.mtx --blocks 0", "at least 1"),
        ("A.mtx --blocks 2 --partitioner geometric", "shape"),
        ("A.mtx --blocks 2 --grid 8by8", "takes a shape"),
        ("A.mtx --blocks 2 -o A.mtx", "overwrite"),
    ],
)
def test_bad_input(files, capsys, line, cause):
    assert main(["partition", *line.split()]) == 2
    assert cause in capsys.readouterr().err
