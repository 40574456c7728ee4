import errno
import json
import zipfile

import numpy as np
import pytest

import distbp
from distbp import gallery
from distbp.cli.main import main


@pytest.fixture
def system(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    A, b = gallery.poisson2d((6, 5))
    distbp.write_matrix("A.mtx.gz", A)
    distbp.write_vector("b.txt", b)
    return A, b


def as_json(capsys, *arguments, code=0):
    assert main([*arguments, "--json"]) == code
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("output", ["x.mtx", "x.npy", "x.csv"])
def test_the_written_solution_has_every_digit(system, output):
    assert main(["solve", "A.mtx.gz", "-b", "b.txt", "-o", output]) == 0
    np.testing.assert_array_equal(distbp.read_vector(output), distbp.solve(*system).x)


def test_the_summary_says_that_b_is_ones(system, capsys):
    assert main(["solve", "A.mtx.gz", "-o", "x.npy"]) == 0
    assert "all ones" in capsys.readouterr().out
    np.testing.assert_allclose(system[0] @ np.load("x.npy"), 1)


def test_flags_reach_the_solver(system, capsys):
    flags = "--method min-sum --c -3 --damping 0.1 --sweep parallel --blocks 3 --schedule async --rtol 1e-5"
    found = as_json(
        capsys, "solve", "A.mtx.gz", *flags.split(), "--partitioner", "geometric", "--grid", "6x5"
    )
    assert (found["method"], found["c"], found["damping"], found["blocks"]) == ("min-sum", -3, 0.1, 3)
    assert 1e-7 < found["residual"] <= 1e-5
    assert "x" not in found


def test_the_nodes_are_described_by_files(system, capsys):
    body = gallery.elastic2d((60, 6))
    points = body.coordinates(np.arange(body.n // 2))
    distbp.write_matrix("K.npz", body.matrix())
    distbp.write_vector("xy.csv", points)
    distbp.write_vector(
        "B.npy", np.c_[np.tile(np.eye(2), (len(points), 1)), (points[:, ::-1] * [-1, 1]).ravel()]
    )
    counts = [
        as_json(capsys, "solve", "K.npz", "--method", "multilevel", *flags.split())["iterations"]
        for flags in ("--coordinates xy.csv", "--near-null-space B.npy --block-size 2", "")
    ]
    assert counts[0] == counts[1] < counts[2]
    assert main(["variances", "K.npz", "--coordinates", "xy.csv", "--block-size", "3"]) == 2
    assert "coordinates has shape" in capsys.readouterr().err


def test_weights_and_a_start_come_from_files(system, capsys):
    distbp.write_matrix("c.npz", 2 * abs(system[0]))
    by_edge = as_json(capsys, "solve", "A.mtx.gz", "--c", "c.npz", "-o", "x.npy")
    assert (
        by_edge["iterations"]
        == as_json(capsys, "solve", "A.mtx.gz", "--method", "min-sum", "--c", "2")["iterations"]
    )
    assert as_json(capsys, "solve", "A.mtx.gz", "--x0", "x.npy")["iterations"] == 0


def test_a_generated_problem_with_a_picture(system, tmp_path):
    assert main(["solve", "--problem", "membrane", "--size", "20x30", "-o", "x.npy", "--plot", "x.png"]) == 0
    A, b = gallery.membrane((20, 30))
    np.testing.assert_allclose(A @ np.load("x.npy"), b, atol=1e-7)
    assert (tmp_path / "x.png").read_bytes().startswith(b"\x89PNG")


def test_a_failure_saves_the_best_iterate_as_partial(system, tmp_path, capsys):
    found = as_json(
        capsys, "solve", "A.mtx.gz", "--method", "jacobi", "--maxiter", "3", "-o", "x.npy", code=3
    )
    assert not (tmp_path / "x.npy").exists()
    r = 1 - system[0] @ np.load("x.partial.npy")
    assert found["residual"] == pytest.approx(np.linalg.norm(r) / np.sqrt(30))


def test_the_float64_limit_is_a_warning(system, capsys):
    assert main(["solve", "A.mtx.gz", "--rtol", "1e-30"]) == 0
    assert "warning: x is as accurate as float64 allows" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("solve", "either a file"),
        ("solve A.mtx.gz -b b.txt -o b.txt", "overwrite"),
        ("solve A.mtx.gz --x0 b.txt -o b.txt", "overwrite"),
        ("solve A.mtx.gz --c large", "c must be"),
        ("solve A.mtx.gz --grid wide", "--grid"),
        ("solve --problem membrane --size 4x4 -b b.txt", "length 30"),
        ("diagnose A.mtx.gz --observe a=1", "evidence"),
        ("diagnose b.txt", "extension"),
    ],
)
def test_bad_input_exits_with_two(system, capsys, arguments, words):
    assert main(arguments.split()) == 2
    assert words in capsys.readouterr().err


def test_diagnose_gives_words_or_fields(system, capsys):
    assert main(["diagnose", "A.mtx.gz"]) == 0
    assert "walk-summable      yes" in capsys.readouterr().out
    found = as_json(capsys, "diagnose", "--problem", "thinplate", "--size", "12x12")
    assert (found["positive_definite"], found["walk_summable"], found["c"] > 1) == (True, False, True)


def test_a_checkpoint_that_cannot_be_written_is_mentioned(tmp_path, monkeypatch, capsys):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(zipfile, "ZipFile", full)
    line = f"solve --problem poisson2d --size 20x20 --method min-sum --maxiter 3 --checkpoint {tmp_path}/run"
    assert main(line.split()) == 3
    assert "No space left on device" in capsys.readouterr().err
