import csv

import pytest
import scaling
from scaling_description import read

from distbp import InputError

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
    measure, calls = scaling.measure, []

    def interrupted_once(case, cluster):
        calls.append(case)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return measure(case, cluster)

    monkeypatch.setattr(scaling, "measure", interrupted_once)
    assert [scaling.main([str(description), "--output", str(output)]) for _ in range(2)] == [130, 0]
    rows = list(csv.DictReader((output / "results.csv").read_text().splitlines()))
    assert len(calls) == 5
    assert [(row["blocks"], row["reason"], row["time"]) for row in rows] == [
        (blocks, "converged", "modelled") for blocks in "2244"
    ]
    assert all(float(row["ticks"]) > int(row["iterations"]) for row in rows)
    assert (output / "small-study.png").read_bytes().startswith(b"\x89PNG")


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
        ("[small-study]", '["../up"]', "only letters"),
    ],
)
def test_a_faulty_description_names_the_cause(tmp_path, old, new, message):
    path = tmp_path / "study.toml"
    path.write_text(DESCRIPTION.replace(old, new))
    with pytest.raises(InputError, match=message):
        read(path)
