"""The sockets between actors, without Ray. Every address is a socket of the test's own, on loopback."""

import os
import pickle
import stat
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import zmq
from zmq.utils.monitor import recv_monitor_message

from distbp.runtime.block import Message
from distbp.runtime.ray import transport
from distbp.runtime.ray.transport import Abandoned, LinkLost, Transport, Unreachable

pytestmark = pytest.mark.timeout(60)


@pytest.fixture
def linked():
    """Return a function that links an actor's transport on each of the named nodes."""

    def link(*nodes):
        actors = [Transport() for _ in nodes]
        made.extend(actors)
        alone = len(set(nodes)) == 1
        ends = [a.listen(node, folder, "127.0.0.1", alone) for a, node in zip(actors, nodes, strict=True)]
        for rank, actor in enumerate(actors):
            actor.introduce(rank, ends)
            actor.begin(1, len(actors))
        return actors, ends

    made = []
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield link
        for actor in made:
            actor.close()


def receive(actor, count=1):
    messages = []
    while len(messages) < count:
        messages += actor.collect(None)
    return [message.payload for message in messages]


def send(actor, target, payload):
    actor.send([Message(0, 0, target, 1, payload)])


@pytest.mark.parametrize("nodes", ["aa", "ab"])
def test_arrays_arrive_in_order_aligned_and_as_writable_as_they_were(linked, nodes):
    (first, second), _ = linked(*nodes)
    arrays = [np.array(3.0), np.zeros((0, 2)), np.array(["a", None]), np.zeros(3, "i2,f8"), np.ones(3, ">i4")]
    for size in (3, 1000, 40_000):
        square = np.random.default_rng(size).random((size, 2))
        frozen = square.copy()
        frozen.flags.writeable = False
        arrays += [square, frozen, square.T, square[:, 0], square > 0.5, square * 1j]
    for array in arrays:
        send(first, 1, (b"odd", array))
    for array, (_, copy) in zip(arrays, receive(second, len(arrays)), strict=True):
        assert np.array_equal(array, copy)
        assert (copy.dtype, copy.flags.writeable) == (array.dtype, array.flags.writeable)
        assert copy.flags.aligned


def test_an_actor_hears_from_its_own_node_and_from_another(linked):
    (near, target, far), _ = linked("a", "a", "b")
    send(near, 1, "near")
    send(far, 1, "far")
    assert sorted(receive(target, 2)) == ["far", "near"]


def test_messages_wait_for_their_run_and_die_with_it(linked):
    (first, second), _ = linked("a", "a")
    for run in (1, 3, 2):
        first.begin(run, 2)
        send(first, 1, run)
    for run in (2, 3):
        second.begin(run, 2)
        assert receive(second) == [run]
    second.abandon(3)
    with pytest.raises(Abandoned):
        second.collect(None)


def test_one_node_listens_in_private_folders_only(linked):
    for end in linked("a", "a")[1]:
        assert end.tcp is None
        assert stat.S_IMODE(Path(end.ipc.removeprefix("ipc://")).parent.stat().st_mode) == 0o700


class Marker:
    """Makes a folder when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("client", ["plain", "foreign key", "a member's public key"])
def test_a_client_without_a_key_of_the_run_is_dropped_before_anything_is_unpickled(linked, tmp_path, client):
    (first, second), ends = linked("a", "b")
    with zmq.Context() as context, context.socket(zmq.PUSH) as stranger:
        stranger.linger = 0
        if client != "plain":
            public, stranger.curve_secretkey = zmq.curve_keypair()
            stranger.curve_publickey = public if client == "foreign key" else ends[0].key
            stranger.curve_serverkey = ends[1].key
        with stranger.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED) as events:
            stranger.connect(ends[1].tcp)
            stranger.send(pickle.dumps((1, [(0, 0, 1, 1, Marker(tmp_path / "stranger"))])))
            assert recv_monitor_message(events)["event"] == zmq.EVENT_DISCONNECTED
            stranger.disable_monitor()
    send(first, 1, Marker(tmp_path / "member"))
    receive(second)
    assert os.listdir(tmp_path) == ["member"]


@pytest.mark.parametrize("nodes", ["aa", "ab"])
def test_a_broken_link_is_reported_and_not_made_again(linked, nodes):
    (first, second), _ = linked(*nodes)
    send(first, 1, "arrives")
    assert receive(second) == ["arrives"]
    second.close()
    with pytest.raises(LinkLost, match=r"from actor 0 .* to actor 1"):
        receive(first)
    time.sleep(0.2)  # longer than ZeroMQ would wait to connect again
    with pytest.raises(LinkLost):
        send(first, 1, "lost")


def test_a_link_that_cannot_be_made_names_both_ends_and_unused_ones_do_no_harm(linked, monkeypatch):
    (first, second, third), ends = linked("a", "b", "c")
    third.introduce(2, [ends[2]] * 3)
    send(first, 1, "arrives")
    assert receive(second) == ["arrives"]
    monkeypatch.setattr(transport, "CONNECT_SECONDS", 0.2)
    with pytest.raises(Unreachable, match=f"actor 0 on 127.0.0.1 to actor 2 at {ends[2].tcp}"):
        send(first, 2, "refused")
