import csv
import json

import numpy as np
import pytest
import scipy.sparse as sp

import distbp
from distbp import InputError, gallery

FOUR = np.array([[0, 1, -1, -1], [1, 0, -1, 0], [-1, -1, 0, -1], [-1, 0, -1, 0]])


@pytest.mark.parametrize("p", [0, 0.39038, 0.39039, 0.49999, 0.50001, -0.39039])
def test_the_thresholds_of_the_four_node_example(p):
    found = distbp.diagnose(np.eye(4) + p * FOUR)
    assert found.positive_definite == (abs(p) < 0.5)
    assert found.walk_summable == found.plain_is_safe == (abs(p) < 0.390388)
    assert found.spectral_radius == pytest.approx(abs(p) / 0.390388, rel=1e-6)


@pytest.mark.parametrize("seed", range(40))
def test_findings_agree_with_dense_algebra(seed):
    rng = np.random.default_rng(seed)
    size = rng.integers(3, 60)
    R = np.triu(rng.normal(size=(size, size)) * (rng.random((size, size)) < 4 / size), 1)
    radius = 1 + rng.choice([-1, 1]) * 10 ** rng.uniform(-8, -0.2)
    R = (R + R.T) * radius / np.linalg.eigvalsh(abs(R + R.T)).max()
    root = 10 ** rng.uniform(-3, 3, size)
    A = (np.eye(size) - R) * np.outer(root, root)
    found = distbp.diagnose(A)
    assert found.walk_summable == (radius < 1)
    assert found.positive_definite == (np.linalg.eigvalsh(R).max() < 1)
    assert found.spectral_radius == pytest.approx(radius)
    assert found.spectral_radius_bound >= radius - 1e-12
    if found.walk_summable:
        scaled = abs(A) * np.outer(found.scaling, found.scaling)
        assert (2 * np.diag(scaled) > scaled.sum(axis=1)).all()


def test_a_radius_too_near_one_for_lanczos():
    A, b = gallery.poisson2d((250, 250))
    found, result = distbp.diagnose(A), distbp.solve(A, b)
    assert 1 - found.spectral_radius == pytest.approx(1 - np.cos(np.pi / 251), rel=1e-3)
    assert (found.walk_summable, found.c, found.method) == (True, 1, result.method)
    assert 50 < found.memory / len(b) < 250
    assert "0.9999217" in str(found)


def test_the_safe_settings_work_where_plain_min_sum_does_not():
    A, b = gallery.thinplate((8, 8))
    A = A + 0.5 * sp.eye_array(64)
    found = distbp.diagnose(A)
    assert (found.positive_definite, found.plain_is_safe, found.scaling) == (True, False, None)
    assert distbp.solve(A, b, method="min-sum", c=found.c, damping=found.damping, sweep="parallel").converged


def test_what_cannot_be_decided_is_not_guessed():
    A, _ = gallery.thinplate((40, 40))
    found = distbp.diagnose(A, memory_limit=1000)
    assert (found.positive_definite, found.walk_summable) == (None, False)
    assert "undecided" in str(found)
    assert json.loads(json.dumps(found.to_dict()))["positive_definite"] is None


@pytest.mark.parametrize(
    ("A", "symmetric", "singular", "words"),
    [
        ([[1, 2], [0, 1]], False, None, "A[0, 1] = 2"),
        ([[-1, 0], [0, 1]], True, None, "negative diagonal"),
        ([[1, -1], [-1, 1]], True, True, "sum to zero"),
        ([[1, 2], [2, 4]], True, True, "singular"),
        ([[0, 0], [0, 1]], True, True, "singular"),
        ([[0]], True, True, "singular"),
    ],
)
def test_a_matrix_that_is_not_definite_gets_a_diagnosis_not_an_error(A, symmetric, singular, words):
    found = distbp.diagnose(A)
    assert (found.symmetric, found.singular) == (symmetric, singular)
    assert not found.positive_definite
    assert not found.walk_summable
    assert words in str(found)


@pytest.mark.parametrize("options", [{"rtol": 1e-3}, {"colour": 1}, {"evidence": {0: 1}}])
def test_an_inapplicable_option_is_an_error(options):
    with pytest.raises(InputError, match=next(iter(options))):
        distbp.diagnose(np.eye(2), **options)


def test_the_published_radii_of_the_public_matrices(data):
    with (data / "matrices/index.tsv").open() as index:
        rows = [row for row in csv.DictReader(index, delimiter="\t") if row["file"].startswith("spd/")]
    small = [row for row in rows if int(row["nnz"]) < 80_000]
    assert small
    for row in small:
        found, radius = (
            distbp.diagnose(distbp.read_matrix(data / "matrices" / row["file"])),
            float(row["rho_abs_R"]),
        )
        assert (found.positive_definite, found.walk_summable) == (True, radius < 1), row["file"]
        assert found.spectral_radius == pytest.approx(radius, rel=1e-3), row["file"]
