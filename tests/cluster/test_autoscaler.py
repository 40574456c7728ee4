"""The wait for an autoscaler, against a stand-in on a clock of its own."""

from types import SimpleNamespace

import pytest
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply

from distbp.runtime.ray import autoscaler


@pytest.mark.parametrize(
    ("workers", "node_type", "age", "boot", "waited"),
    [
        (None, "head", 60, 400, 400),
        (None, "head", 2, 400, 400),
        (None, "head", 60, 0, 0),
        (4, "head", 60, 400, 400),
        (1, "head", 60, 400, 0),
        (9, "head", 60, 400, 430),
        (9, "", 60, 0, 0),
    ],
)
def test_the_wait_lasts_while_nodes_that_are_needed_start(monkeypatch, workers, node_type, age, boot, waited):
    clock, demands = [0.0], []

    def status():
        reply = GetClusterStatusReply()
        reply.cluster_resource_state.node_states.add(ray_node_type_name=node_type)
        if 10 - age < clock[0] < boot:
            reply.autoscaling_state.pending_instances.add()
        return reply

    def demand(bundles):
        demands.append(bundles)
        return bundles

    ray = SimpleNamespace(
        cluster_resources=lambda: {"CPU": 1 if clock[0] < boot else 4},
        util=SimpleNamespace(placement_group=demand, remove_placement_group=demands.remove),
    )
    time = SimpleNamespace(
        monotonic=lambda: clock[0], sleep=lambda seconds: clock.insert(0, clock[0] + seconds)
    )
    for name, stand_in in (("ray", ray), ("time", time), ("_status", status), ("_age", lambda: age)):
        monkeypatch.setattr(autoscaler, name, stand_in)
    autoscaler.await_nodes(workers)
    assert clock[0] == pytest.approx(waited, abs=1)
    assert demands == []
