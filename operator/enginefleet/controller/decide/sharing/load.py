"""Estimates how much of its GPU's time each of a model's pods needs."""

from dataclasses import replace
from datetime import timedelta

from enginefleet.api.names import GPU_CLASS_LABEL
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.placement.shared.admission import shared_node
from enginefleet.controller.decide.scaling.curve import Curve
from enginefleet.controller.decide.scaling.load import highest_mean
from enginefleet.controller.decide.traffic.routers import Routers
from enginefleet.controller.fleet import Fleet
from enginefleet.controller.views.memory_need import MemoryNeed

_POLL_INTERVAL = timedelta(seconds=30)


def with_load(workload: Workload, routers: Routers, fleet: Fleet) -> Workload:
    """Adds the load of a model that has a pod on a shared GPU.

    A pod keeps its GPU busy all the time once it has a request all the time, so the load is the highest request rate
    over what the pods answer one at a time. The routers' weights make it the same for pods of every class.
    """
    states = ((fleet.state_of(pod.node), MemoryNeed.of_pod(pod)) for pod in workload.placed)
    if not any(state and shared_node(state, need) for state, need in states):
        return workload
    workload.context.run_again_in(_POLL_INTERVAL)
    if not (load := routers.load):
        return replace(workload, is_on_shared_gpus=True)
    rate = 0.0
    for pod in workload.available:
        engines = gpu_node.engines if (gpu_node := fleet.gpu_nodes.get(pod.node)) else {}
        report = engines.get((pod.revision or "", pod.metadata.labels.get(GPU_CLASS_LABEL, "")))
        if report and report.speed:
            rate += Curve.of(report.speed, streams=False).with_rows(load.rows_per_request or 1).points[0].rate
    total = min(highest_mean(load.arrivals, load.span_seconds) / rate, 1) * len(workload.available) if rate else 0
    # A successor or a moving pod is an extra for a while, and will have the load of the pod that it replaces.
    pods = max(min(len(workload.available), workload.wanted_replicas - workload.is_moving), 1)
    return replace(workload, is_on_shared_gpus=True, pod_load=round(min(total / pods, 1), 2))
