import errno
import fcntl
import json
import os
import signal
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from toy_programs import chain_matrix, solve_chain

from distbp import InputError, Interrupted
from distbp.atomic import atomic_write, draft_folder
from distbp.runtime import checkpoint as checkpoint_module
from distbp.runtime.block import SavedPart
from distbp.runtime.checkpoint import Snapshot, fingerprint

B = np.arange(1.0, 5.0)


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "run.ckpt"
    solve_chain(B, maxiter=20, checkpoint=path)
    return path


def test_a_run_resumes_and_removes_its_checkpoint_once_it_has_converged(saved):
    x, _, run = solve_chain(B, checkpoint=saved)
    assert run.history[0].iteration == 20
    assert run.history[0].residual == solve_chain(B, maxiter=20)[1].measurement.residual
    assert np.allclose(chain_matrix(4) @ x, B)
    assert not saved.exists()


def test_checkpoints_are_written_while_the_run_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_module, "SAVE_SECONDS", 0.0)
    path = tmp_path / "run.ckpt"

    def crash(progress):
        if progress.iteration == 9:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        solve_chain(B, checkpoint=path, callback=crash)
    assert 0 < Snapshot.read(path, fingerprint(B)).iteration < 9


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_keeps_the_best_state(tmp_path, number):
    path, before = tmp_path / "run.ckpt", signal.getsignal(number)
    with pytest.raises(Interrupted) as stop:
        solve_chain(B, checkpoint=path, callback=lambda at: at.iteration == 5 and signal.raise_signal(number))
    assert np.array_equal(stop.value.result[0], solve_chain(B, maxiter=6)[0])
    assert np.array_equal(Snapshot.read(path, fingerprint(B)).arrays["x"], stop.value.result[0])
    assert signal.getsignal(number) == before


def test_a_checkpoint_of_another_problem_is_refused_and_kept(saved):
    content = saved.read_bytes()
    with pytest.raises(InputError, match="another problem"):
        solve_chain(B + 1, checkpoint=saved)
    assert saved.read_bytes() == content


def test_no_damage_goes_unnoticed(saved):
    content, whole = saved.read_bytes(), Snapshot.read(saved, fingerprint(B))
    flips = [content[:at] + bytes([content[at] ^ 0x55]) + content[at + 1 :] for at in range(len(content))]
    refused = 0
    for damaged in (*flips, content[:-30], b"", b"my notes"):
        saved.write_bytes(damaged)
        try:
            read = Snapshot.read(saved, fingerprint(B))
        except InputError:
            refused += 1
        else:  # a date or another field of the archive that carries nothing
            assert (read.iteration, read.arrays["x"].tolist()) == (20, whole.arrays["x"].tolist())
        assert saved.read_bytes() == damaged
    assert refused > len(content) / 2


@pytest.mark.parametrize(("version", "readable"), [(1, True), (2, False)])
def test_the_documented_format(tmp_path, version, readable):
    path = tmp_path / "by hand.ckpt"
    header = {
        "format": "distbp checkpoint",
        "version": version,
        "problem": "p",
        "iteration": 3,
        "arrays": ["x"],
    }
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("header.json", json.dumps(header))
        with archive.open("0.npy", "w") as member:
            np.save(member, B)
    if readable:
        assert np.array_equal(Snapshot.read(path, "p").arrays["x"], B)
    else:
        with pytest.raises(InputError, match="version 2"):
            Snapshot.read(path, "p")


def test_an_unwritable_checkpoint_is_refused_before_the_work(tmp_path):
    with pytest.raises(InputError, match="cannot write the checkpoint"):
        solve_chain(B, checkpoint=tmp_path / "missing" / "run.ckpt")


def test_parts_are_assembled_by_global_id():
    parts = [(np.array([3, 0], np.uint32), np.array([30.0, 0.5])), (slice(1, 3), np.array([10.0, 20.0]))]
    snapshot = Snapshot.assemble(SavedPart(1, k, 7, {"x": part}) for k, part in enumerate(parts))
    assert snapshot.arrays["x"].tolist() == [0.5, 10, 20, 30]


def test_fingerprints_ignore_index_width_and_nothing_else():
    ids = np.arange(6)
    assert fingerprint(ids.astype(np.int32)) == fingerprint(ids)
    others = [(ids,), (ids.reshape(2, 3),), (ids[:3], ids[3:]), (ids[::-1],), (ids * 1.0,), (ids, "soft")]
    assert len({fingerprint(*parts) for parts in others}) == len(others)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "x.txt"
    path.write_text("old")

    def write():
        with atomic_write(path) as file:
            file.write(b"new")
            raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        write()
    assert [(entry.name, entry.read_text()) for entry in tmp_path.iterdir()] == [("x.txt", "old")]


def failing(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_full_disk_costs_neither_the_run_nor_the_older_checkpoint(saved, monkeypatch, caplog):
    older = saved.read_bytes()
    monkeypatch.setattr(checkpoint_module, "SAVE_SECONDS", 0.0)
    monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))
    assert solve_chain(B, maxiter=30, checkpoint=saved)[1].iteration == 30
    assert "No space left" in caplog.text
    assert [entry.read_bytes() for entry in saved.parent.iterdir()] == [older]


def kill_a_writer(path):
    code = "import os, sys; from distbp.atomic import atomic_write, draft_folder\n"
    subprocess.run([sys.executable, "-c", code + "with atomic_write(sys.argv[1]): os._exit(1)", path])
    (draft,) = path.parent.iterdir()
    return draft


def test_the_next_run_removes_what_a_killed_write_left(tmp_path):
    kill_a_writer(tmp_path / "run.ckpt")
    solve_chain(B, checkpoint=tmp_path / "run.ckpt")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("locks", [True, False])
def test_a_write_removes_dead_drafts_and_spares_live_ones(tmp_path, monkeypatch, locks):
    path = tmp_path / "x.txt"
    dead = kill_a_writer(tmp_path / "another.txt")
    if not locks:
        monkeypatch.setattr(fcntl, "flock", failing(errno.ENOSYS))
        os.utime(dead, (0, 0))
    with atomic_write(path) as slow:
        slow.write(b"slow")
        with atomic_write(path) as quick:
            quick.write(b"quick")
        assert path.read_text() == "quick"
    assert [(entry.name, entry.read_text()) for entry in tmp_path.iterdir()] == [("x.txt", "slow")]


def test_a_write_removes_the_folder_of_a_killed_writer_and_spares_a_live_one(tmp_path):
    code = f"""
import os, numpy, distbp
numpy.save = lambda *_, **__: os._exit(9)
distbp.write_shards({str(tmp_path / "system")!r}, numpy.eye(4), numpy.ones(4), blocks=2)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 9
    assert list(tmp_path.glob(".*/new/rows-00000.npz"))
    with draft_folder(tmp_path) as live:
        with atomic_write(tmp_path / "x.txt") as file:
            file.write(b"x")
        assert [entry for entry in tmp_path.iterdir() if entry.is_dir()] == [live]
    assert [entry.name for entry in tmp_path.iterdir()] == ["x.txt"]
