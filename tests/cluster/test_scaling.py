import csv

import pytest

import distbp
from distbp import InputError
from distbp.cli.main import main
from distbp.scaling import measurement, study
from distbp.scaling.description import read

DESCRIPTION = """
problem = "membrane"
method = "min-sum"

[small-study]
x = "blocks"
size = 20
blocks = [2, 4]
schedule = ["sync", "async"]
stall_probability = 0.2
y = ["iterations", "ticks", "split"]
"""


def test_a_study_resumes_and_labels_its_time_as_modelled(tmp_path, monkeypatch):
    description, output = tmp_path / "study.toml", tmp_path / "out"
    description.write_text(DESCRIPTION)
    measure, calls = study.measure, []

    def interrupted_once(case, cluster):
        calls.append(case)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return measure(case, cluster)

    monkeypatch.setattr(study, "measure", interrupted_once)
    assert [main(["scale", str(description), "--output", str(output)]) for _ in range(2)] == [130, 0]
    rows = list(csv.DictReader((output / "results.csv").read_text().splitlines()))
    assert len(calls) == 5
    assert [(row["blocks"], row["reason"], row["time"]) for row in rows] == [
        (blocks, "converged", "modelled") for blocks in "2244"
    ]
    assert all(float(row["ticks"]) > int(row["iterations"]) for row in rows)
    assert (output / "small-study.png").read_bytes().startswith(b"\x89PNG")


def test_a_study_of_the_users_own_files_varies_any_option(tmp_path):
    A, b = distbp.gallery.membrane(12)
    model = distbp.gallery.grid_network(4, 2)
    distbp.write_matrix(tmp_path / "Own.mtx", A)
    distbp.write_vector(tmp_path / "b.txt", b)
    distbp.write_shards(tmp_path / "rows", A, b, blocks=2)
    distbp.write_model(tmp_path / "m.uai", model)
    distbp.write_evidence(tmp_path / "m.evid", {15: 1})
    (tmp_path / "study.toml").write_text("""
        matrix = ["Own.mtx", "rows"]
        rhs = "b.txt"
        [weights]
        x = "c"
        y = ["iterations", "residual"]
        c = [1, 2]
        method = "min-sum"
        [widths]
        model = "m.uai"
        evidence = "m.evid"
        x = "ibound"
        y = ["log_z", "seconds", "bytes", "split"]
        method = "ijgp"
        ibound = [3, 9]
    """)
    assert main(["scale", str(tmp_path / "study.toml"), "--output", str(tmp_path)]) == 0
    *solves, _, widest = csv.DictReader((tmp_path / "results.csv").read_text().splitlines())
    expected = [(str(c), str(distbp.solve(A, b, method="min-sum", c=c).iterations)) for c in (1, 2)]
    assert [(row["c"], row["iterations"]) for row in solves] == 2 * expected
    assert float(widest["log_z"]) == pytest.approx(distbp.marginals(model, {15: 1}, method="exact").log_z)
    assert (tmp_path / "widths.png").exists()


def test_the_warm_up_outlasts_a_long_set_up(tmp_path, monkeypatch):
    A, _ = distbp.gallery.membrane(12)
    distbp.write_matrix(tmp_path / "A.mtx", A)
    solve, results = distbp.solve, []

    def noted(*arguments, **options):
        try:
            results.append(solve(*arguments, **options))
        except distbp.NotConvergedError as error:
            results.append(error.result)

    monkeypatch.setattr(distbp, "solve", noted)
    monkeypatch.setattr(measurement, "_WARMING_SECONDS", 1e-9)
    measurement.warm_up({"matrix": str(tmp_path / "A.mtx"), "method": "min-sum"}, None)
    assert results[0].reason == "interrupted"
    assert results[0].iterations > 0


def test_a_description_as_windows_saves_it(tmp_path):
    clean, saved = tmp_path / "clean.toml", tmp_path / "my étude.TOML"
    clean.write_text(DESCRIPTION)
    typed = DESCRIPTION.replace("size = 20", "SIZE\t= 20  # a side").replace("min-sum", "Min-Sum")
    saved.write_text(typed, encoding="utf-8-sig", newline="\r\n")
    assert read(saved) == read(clean)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("size = 20", "size = 2,0", "line 7"),
        ("size = 20", "sise = 20", r"in \[small-study\]: unknown setting 'sise'. Did you mean 'size'"),
        ("size = 20", "", "either size or unknowns_per_block"),
        ('"async"', '"asinc"', "Did you mean 'async'"),
        ("[2, 4]", "[]", "empty"),
        ("size = 20", 'matrix = "absent.mtx"', "there is no .*absent.mtx"),
        ("size = 20", 'size = 20\nmodel = "study.toml"', "size applies only with a problem"),
        ("size = 20", "size = 20\nibound = 3", "unknown option 'ibound'"),
        ("size = 20", 'size = 20\ntask = "map"', "task"),
        ("[small-study]", '["../up"]', "only letters"),
    ],
)
def test_a_faulty_description_names_the_cause(tmp_path, old, new, message):
    path = tmp_path / "study.toml"
    path.write_text(DESCRIPTION.replace(old, new))
    with pytest.raises(InputError, match=message):
        read(path)
