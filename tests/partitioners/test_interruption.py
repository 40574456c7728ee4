"""Long graph work ends when the installed check raises, and leaves nothing running."""

import threading

import numpy as np
import psutil
import pytest

from distbp import gallery
from partitioners import metis, partition
from partitioners._core.interruption import checking, poll, supervised
from partitioners._core.segments import unsigned
from partitioners.ordering import minimum_degree


class Enough(Exception):
    pass


def refuse():
    raise Enough


def test_a_check_holds_only_in_its_own_block_and_thread():
    with checking(refuse):
        with checking(None):
            poll()
        with pytest.raises(Enough):
            poll()
        passed = []
        other = threading.Thread(target=lambda: passed.append(poll()))
        other.start()
        other.join()
    poll()
    assert passed == [None]


@pytest.mark.parametrize("reason", [Enough, KeyboardInterrupt])
def test_supervised_work_is_cancelled_and_waited_for(reason):
    cancelled, ended, polls = threading.Event(), [], []

    def check():
        polls.append(None)
        if len(polls) == 3:
            raise reason

    with checking(check), pytest.raises(reason):
        supervised(lambda: ended.append(cancelled.wait(60)), cancelled.set)
    assert ended == [True]


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("blocks", [4, 20])
def test_metis_gives_the_same_blocks_in_a_child_process(monkeypatch, blocks, weighted):
    A = gallery.mesh(30).matrix()
    options = {"edge_weights": True, "node_weights": 1 + np.arange(A.shape[0]) % 3} if weighted else {}
    here = partition(A, blocks, seed=3, **options).assignment
    monkeypatch.setattr(metis, "_LONG_STEPS", 0)
    np.testing.assert_array_equal(partition(A, blocks, seed=3, **options).assignment, here)


def test_the_child_process_ends_with_the_call(monkeypatch):
    monkeypatch.setattr(metis, "_LONG_STEPS", 0)
    before, started = set(psutil.Process().children()), set()

    def check():
        started.update(set(psutil.Process().children()) - before)
        raise Enough

    with checking(check), pytest.raises(Enough):
        partition(gallery.mesh(30).matrix(), 4)
    assert [child.is_running() for child in started] == [False]


def test_minimum_degree_is_the_same_under_supervision_and_can_be_ended(monkeypatch):
    A = gallery.poisson3d(12).matrix()
    graph = unsigned(A.indptr), unsigned(A.indices), np.zeros(A.shape[0], np.int16)
    plain = minimum_degree.minimum_degree(*graph)
    monkeypatch.setattr(minimum_degree, "_LONG_FROM", 0)
    np.testing.assert_array_equal(minimum_degree.minimum_degree(*graph).cluster, plain.cluster)
    with checking(refuse), pytest.raises(Enough):
        minimum_degree.minimum_degree(*graph)
