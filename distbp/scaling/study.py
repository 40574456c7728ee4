"""Running a study. Cases that ``results.csv`` holds are not run again, so an interrupted one resumes."""

import csv
import io
import json
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import groupby
from pathlib import Path

import distbp
from distbp.errors import InputError
from distbp.formats.files import read_whole, write_text
from distbp.scaling.cases import Case, forget_inputs
from distbp.scaling.description import Experiment
from distbp.scaling.measurement import SPLIT, Row, measure, warm_up

SETTINGS = ("problem", "method", "workers", "schedule", "partitioner", "stall_probability", "link_sweeps")
FIGURES = (
    "unknowns",
    "blocks",
    "reason",
    "iterations",
    "messages",
    "bytes",
    "time",
    "seconds",
    "ticks",
    *SPLIT,
)
COLUMNS = ("experiment", *SETTINGS, *FIGURES, "case")


# Cases that agree in these use the same kernels.
_KINDS = ("problem", "matrix", "model", "task", "method", "schedule", "sweep", "partitioner")


def run(experiments: Sequence[Experiment], table: Path, address: str | None) -> Iterator[Row]:
    """Run the cases that `table` lacks, and yield the row of each once it is stored there."""
    done = _load(table)
    todo = [(experiment, case) for experiment in experiments for case in experiment.cases]
    todo = sorted((pair for pair in todo if _key(*pair) not in done), key=lambda pair: pair[1]["workers"])
    try:
        for workers, pairs in groupby(todo, lambda pair: pair[1]["workers"]):
            with distbp.Cluster(workers, address) if workers else nullcontext() as cluster:
                warm = set()
                for experiment, case in pairs:
                    if (kind := tuple(map(case.get, _KINDS))) not in warm:
                        warm_up(case, cluster)
                        warm.add(kind)
                    name, text = _key(experiment, case)
                    shown = (*SETTINGS, "matrix", "model", experiment.x, *experiment.varied)
                    row = {"experiment": name, "case": text} | {
                        key: case[key] for key in shown if key in case
                    }
                    done[name, text] = row | measure(case, cluster)
                    _store(table, list(done.values()))
                    yield done[name, text]
    finally:
        forget_inputs()


def rows_of(experiment: Experiment, table: Path) -> list[Row]:
    """Return the stored row of each case."""
    done = _load(table)
    return [done[_key(experiment, case)] for case in experiment.cases]


def _key(experiment: Experiment, case: Case) -> tuple[str, str]:
    return experiment.name, json.dumps(case, sort_keys=True)


def _load(path: Path) -> dict[tuple[str, str], Row]:
    if not path.exists():
        return {}
    reader = csv.DictReader(io.StringIO(read_whole(path)))
    if not {*COLUMNS} <= {*(reader.fieldnames or ())}:
        raise InputError(f"{path} lacks the columns of a study; choose another --output")
    return {(row["experiment"], row["case"]): row for row in reader}


def _store(path: Path, rows: Sequence[Row]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys([*COLUMNS, *(name for row in rows for name in row)])))
    writer.writeheader()
    writer.writerows(rows)
    write_text(path, text.getvalue())
