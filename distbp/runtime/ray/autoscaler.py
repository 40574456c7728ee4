"""Waiting for the nodes that Ray's autoscaler is adding, or would add if it were asked."""

import logging
import time
from contextlib import ExitStack
from typing import Any

import ray
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply

from partitioners._core.interruption import poll

logger = logging.getLogger(__name__)

# The autoscaler looks at the demand every 5 s. A machine may then take many minutes to boot and install.
_NOTICE_SECONDS = 30.0
_BOOT_SECONDS = 1800.0
_PAUSE_SECONDS = 0.5


def await_nodes(workers: int | None) -> None:
    """Return once the cluster has CPUs for `workers`, or all its nodes for None, or is not going to grow."""
    lacking = ray.cluster_resources().get("CPU", 0) < (workers or 1)
    if workers and not lacking:
        return
    # Only the nodes of a managed cluster have a type.
    if not any(node.ray_node_type_name for node in _status().cluster_resource_state.node_states):
        return
    with ExitStack() as exits:
        # A placement group that does not fit is a demand, and one that ends with this job.
        demand = ray.util.placement_group([{"CPU": 1}] * (workers or 1)) if lacking else None
        if demand:
            exits.callback(ray.util.remove_placement_group, demand)
        start = last_sign = time.monotonic()
        announced = False
        # The autoscaler of a head that has just started has not yet asked for the first workers.
        first_look = start + _NOTICE_SECONDS - _age()
        while time.monotonic() < start + _BOOT_SECONDS:
            if workers and ray.cluster_resources().get("CPU", 0) >= workers:
                return
            state = _status().autoscaling_state
            if state.pending_instance_requests or state.pending_instances:
                last_sign = time.monotonic()
                if not announced:
                    logger.warning("waiting for the nodes that the autoscaler is starting")
                    announced = True
            else:
                looked = announced or time.monotonic() > first_look
                enough = looked and not workers and ray.cluster_resources().get("CPU", 0)
                if enough or time.monotonic() > last_sign + _NOTICE_SECONDS:
                    return
            time.sleep(_PAUSE_SECONDS)
            poll()


def _age() -> float:
    nodes = ray._private.worker.global_worker.gcs_client.get_all_node_info().values()
    return float(time.time() - min(node.start_time_ms for node in nodes) / 1000)


def _status() -> Any:
    return GetClusterStatusReply.FromString(ray._private.worker.global_worker.gcs_client.get_cluster_status())
