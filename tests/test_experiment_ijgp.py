import csv

import numpy as np
import pytest

experiment = pytest.importorskip("experiment_ijgp")


def test_error_measures():
    kl, absolute, relative = experiment.errors(np.array([0.5, 0.5, 1, 0]), np.array([0.25, 0.75, 1, 0]), 2)
    assert (kl, absolute, relative) == pytest.approx((np.log(4 / 3) / 4, 1 / 8, 1 / 3))


def test_larger_clusters_beat_belief_propagation_and_mini_clustering(tmp_path):
    experiment.main(["--only", "grid", "--share", "0.02", "--output", str(tmp_path)])
    with open(tmp_path / "ijgp_grid.csv", newline="") as table:
        rows = [
            row for row in csv.DictReader(table) if row["observed"] == "5" and row["iterations"] in ("10", "")
        ]
    kl = {(row["method"], row["ibound"]): float(row["KL distance"]) for row in rows}
    assert kl["ijgp", "8"] < min(kl["bp", ""], kl["mini-clustering", "8"])
    assert (tmp_path / "ijgp_grid.png").exists()
