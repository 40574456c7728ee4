import json

import numpy as np
import pytest

import distbp
from distbp import gallery
from distbp.cli.main import main

A = gallery.membrane((9, 8)).matrix()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    distbp.write_matrix("A.mtx", A)
    return tmp_path


def test_everything_that_it_writes_is_right(capsys):
    flags = "-o v.csv --stderr e.npy --covariances c.mtx --samples 3 --samples-output s.npy --json"
    assert main(["variances", "A.mtx", *flags.split()]) == 0
    inverse, fields = np.linalg.inv(A.toarray()), json.loads(capsys.readouterr().out)
    np.testing.assert_allclose(distbp.read_vector("v.csv"), inverse.diagonal())
    np.testing.assert_allclose(distbp.read_matrix("c.mtx").toarray(), inverse * (A.toarray() != 0))
    np.testing.assert_array_equal(np.load("s.npy"), distbp.variances(A, samples=3).samples.T)
    assert not np.load("e.npy").any()
    assert fields["log_det"] == pytest.approx(np.linalg.slogdet(A.toarray())[1])


def test_constraints_come_from_files():
    distbp.write_matrix("L.mtx", [[1, -1], [-1, 1]])
    distbp.write_matrix("C.mtx", [[1, 1]])
    distbp.write_vector("e.npy", [3.0])
    flags = "--constraints C.mtx --constraint-values e.npy -o v.npy --samples 2 --samples-output s.npy"
    assert main(["variances", "L.mtx", *flags.split()]) == 0
    np.testing.assert_allclose(np.load("v.npy"), 0.25)
    np.testing.assert_allclose(np.load("s.npy").sum(axis=0), 3)


@pytest.mark.parametrize(
    ("flags", "label"),
    [
        ("--method estimate --accuracy 0.2", "no: estimated from"),
        ("--method min-sum", "not the true variances"),
    ],
)
def test_an_inexact_answer_is_labelled(capsys, flags, label):
    assert main(["variances", "--problem", "poisson2d", "--size", "8x8", *flags.split()]) == 0
    assert label in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--covariances A.mtx", "overwrite the input"),
        ("-o v.npy --stderr v.npy", "two outputs"),
        ("--samples 3", "go together"),
        ("--method min-sum --stderr e.npy", "no standard errors"),
        ("--method exact --memory-limit 1kB", "of memory"),
    ],
)
def test_a_wrong_call_writes_nothing(capsys, folder, flags, cause):
    assert main(["variances", "A.mtx", *flags.split()]) == 2
    assert cause in capsys.readouterr().err
    assert [path.name for path in folder.iterdir()] == ["A.mtx"]
