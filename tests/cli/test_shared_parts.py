import json
import os
import subprocess
import sys
import time
import warnings
from dataclasses import dataclass
from types import SimpleNamespace

import click
import pytest

import distbp
from distbp.cli import main as entry
from distbp.cli.flags import output_flag, run_flags
from distbp.cli.invocation import Invocation
from distbp.cli.main import main
from distbp.cli.sources import gathered_evidence
from distbp.cli.terminal import print_table
from distbp.formats.extensions import VECTOR
from distbp.results import Result


@dataclass(frozen=True, repr=False, eq=False)
class Answer(Result):
    residual: float = float("inf")


@pytest.fixture
def toy(monkeypatch, tmp_path):
    """A command on the shared parts whose solver is `toy.solver`, run in a folder that holds in.txt."""
    toy = SimpleNamespace(calls=[], reading_seconds=0)
    toy.solver = lambda **options: toy.calls.append(options) or Answer()

    @click.command()
    @click.argument("source")
    @output_flag("x", VECTOR)
    @run_flags
    def command(source, **flags):
        call = Invocation(flags, [source], VECTOR)
        time.sleep(toy.reading_seconds)
        call.run(
            toy.solver, summary=lambda r: {"ok": True}, save=lambda path, r: distbp.write_vector(path, [7])
        )

    monkeypatch.setitem(sys.modules, "distbp.cli.toy", SimpleNamespace(command=command))
    monkeypatch.setitem(entry.COMMANDS, "toy", "")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.txt").write_text("1\n0\n")
    return toy


def failing(error):
    def solver(**_):
        raise error

    return solver


def test_help_imports_no_numerics():
    program = (
        "import sys; from distbp.cli.main import COMMANDS, main\n"
        "codes = [main(['--help'])] + [main([name, '--help']) for name in COMMANDS]\n"
        "print(set(codes), {'numpy', 'scipy', 'numba', 'ray', 'rich'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "{0} set()"


def test_the_module_runs_as_a_program():
    done = subprocess.run([sys.executable, "-m", "distbp", "slove"], capture_output=True, text=True)
    assert done.returncode == 2
    assert "Did you mean 'solve'" in done.stderr


def test_only_given_flags_reach_the_solver(toy, capsys):
    assert main(["toy", "in.txt", "--memory-limit", "1.5GiB", "--partitioner", "in.txt", "--json"]) == 0
    (options,) = toy.calls
    assert options.pop("partitioner").tolist() == [1, 0]
    assert options == {"memory_limit": 1.5 * 2**30, "progress": False}
    assert json.loads(capsys.readouterr().out) == {"residual": None, "output": None}


def test_the_time_limit_counts_reading(toy):
    toy.reading_seconds = 0.5
    main(["toy", "in.txt", "--time-limit", "1000"])
    assert 900 < toy.calls[0]["time_limit"] < 999.5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-o ./in.txt", "would overwrite the input"),
        ("-o soft.txt", "would overwrite the input"),
        ("-o hard.txt", "would overwrite the input"),
        ("--checkpoint in.txt", "would overwrite the input"),
        ("-o x.npy --checkpoint x.npy", "two outputs"),
        ("-o absent/x.txt", "does not exist"),
        ("-o x.xlsx", "follows the extension"),
        ("--plot x.bmp", "follows the extension"),
        ("--partitioner metsi", "Did you mean 'metis'"),
        ("--memory-limit lots", "not a size"),
        ("--worker 2", "No such option"),
    ],
)
def test_bad_flags_are_refused_before_the_work(toy, capsys, flags, message):
    os.symlink("in.txt", "soft.txt")
    os.link("in.txt", "hard.txt")
    assert main(["toy", "in.txt", *flags.split()]) == 2
    assert message in capsys.readouterr().err
    assert not toy.calls


@pytest.mark.parametrize(
    ("error", "code", "written"),
    [
        (distbp.InputError("bad"), 2, set()),
        (MemoryError(), 2, set()),
        (distbp.NotConvergedError("slow"), 3, set()),
        (distbp.NotConvergedError("slow", Answer()), 3, {"x.partial.txt.gz"}),
        (distbp.ClusterError("gone"), 4, set()),
        (distbp.Interrupted(Answer()), 130, {"x.partial.txt.gz"}),
        (KeyboardInterrupt(), 130, set()),
    ],
)
def test_errors_become_exit_codes_and_partial_files(toy, capsys, error, code, written):
    toy.solver = failing(error)
    assert main(["toy", "in.txt", "-o", "x.txt.gz"]) == code
    assert set(os.listdir()) - {"in.txt"} == written
    assert "distbp: " in capsys.readouterr().err


def test_a_partial_result_does_not_replace_the_one_it_started_from(toy):
    toy.solver = failing(distbp.NotConvergedError("slow", Answer()))
    os.rename("in.txt", "x.partial.txt")
    assert main(["toy", "x.partial.txt", "-o", "x.txt"]) == 3
    assert [distbp.read_vector(name).tolist() for name in sorted(os.listdir())] == [[1, 0], [7]]


def test_a_warning_is_one_line(toy, capsys):
    toy.solver = lambda **_: warnings.warn("short of rtol", stacklevel=1) or Answer()
    assert main(["toy", "in.txt"]) == 0
    assert capsys.readouterr() == ("ok  yes\n", "distbp: warning: short of rtol\n")


def test_names_reach_the_terminal_as_text(capsys):
    print_table([("\x1b[2J[bold]", 1000), ("雨", 0.123456)])
    assert capsys.readouterr().out == "\\x1b[2J[bold]  1,000\n雨" + " " * 13 + "0.1235\n"


def test_observations_join_the_evidence_file(tmp_path):
    model, path = distbp.Model({"age": ["<65", ">=65"], "a=b": 2, "c": 2}, []), tmp_path / "e.evid"
    path.write_text("1 2 1")
    assert gathered_evidence(model, path, ["age=>=65", "a=b=0", "c = 1"]) == {2: 1, 0: 1, 1: 0}
    with pytest.raises(distbp.InputError, match="observed twice"):
        gathered_evidence(model, path, ["c=0"])


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_under_standard_output_is_no_traceback():
    command = [sys.executable, "-m", "distbp", "partition", "--problem", "membrane", "--size", "3"]
    with open("/dev/full", "w") as full:
        run = subprocess.run([*command, "--blocks", "2"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert run.returncode
    assert "No space left" in run.stderr
    assert "Traceback" not in run.stderr


def test_numba_without_its_compiler_is_named(monkeypatch):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    command = [sys.executable, "-m", "distbp", "solve", "--problem", "poisson2d", "--size", "3"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.startswith("distbp: error: NUMBA_DISABLE_JIT is set")
