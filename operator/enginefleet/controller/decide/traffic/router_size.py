"""Decides a model's router replicas and their resources, under its namespace's quotas and limit ranges."""

from collections.abc import Sequence
from dataclasses import replace

from enginefleet.api.spec.pod import Resources
from enginefleet.controller.decide.common.namespace_limits import fit_resources
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.traffic.routers import Routers
from enginefleet.controller.lookups import LimitsOf, QuotasOf
from enginefleet.controller.manifests.router import DEFAULT_RESOURCES, FITTED_ANNOTATION, RouterSize
from enginefleet.controller.views.demands import Demands
from enginefleet.controller.views.policy import Quota
from enginefleet.kube.quantity import amounts

_LIMITS_IF_REQUIRED = amounts({"limits.cpu": "500m", "limits.memory": "512Mi"})


def router_size(routers: Routers, workload: Workload, *, is_essential: bool) -> RouterSize | None:
    """Returns the router's size, or None while it is too early to tell.

    Routers that are not essential leave room in the quota for the model's next rollout.
    """
    asked, live = workload.model.spec.router_settings, routers.deployment
    if not live and workload.replicas and not workload.live:
        return None  # the Triton pods get the quota first
    running = RouterSize(0)
    if live:
        (container, *_) = live.spec["template"]["spec"]["containers"]
        kept = Resources.model_validate(container.get("resources", {}))
        running = RouterSize(min(live.spec["replicas"], asked.replicas), asked.resources or kept)
        has_resources = asked.resources or FITTED_ANNOTATION in live.metadata.annotations
        if has_resources and running.replicas == asked.replicas and not routers.refusal:
            return running
    namespace, pods = workload.model.namespace, " ".join(pod.name for pod in [*workload.live, *routers.pods])
    limits, quotas = (
        workload.context.look_up(LimitsOf(namespace)),
        workload.context.look_up(QuotasOf(namespace, after=pods)),
    )
    if limits is None or quotas is None:
        return running if live else None
    # What is left of a quota changes all the time, and must not show in the pod template.
    required = [
        replace(quota, room={name: amount for name, amount in _LIMITS_IF_REQUIRED.items() if name in quota.room})
        for quota in quotas
    ]
    resources = asked.resources or fit_resources(DEFAULT_RESOURCES, limits, required)
    if is_essential:
        return RouterSize(asked.replicas, resources)
    more = _room_for(resources, quotas, workload, asked.replicas)
    return RouterSize(
        min(max(sum(pod.is_live for pod in routers.pods) + more, running.replicas), asked.replicas), resources
    )


def _room_for(resources: Resources, quotas: Sequence[Quota], workload: Workload, most: int) -> int:
    """Returns how many more router pods fit the quotas, beside all the replicas and the extra pod of a rollout."""
    own = Demands.parse({"containers": [{"resources": resources.to_json()}]}, "").charges
    triton = workload.live[0].demands.charges if workload.live else {}
    to_come = max(workload.wanted_replicas - len(workload.live), 0) + 1
    counts = (
        (room - to_come * triton.get(name, 0)) // own[name]
        for quota in quotas
        for name, room in quota.room.items()
        if own.get(name) and not quota.is_scoped
    )
    return max(min(counts, default=most), 0)
