"""Lists the objects that a model should have, from the builders in `manifests`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta

from enginefleet.api.model_status import History
from enginefleet.api.names import MODEL_UID_LABEL
from enginefleet.api.spec.pod import PodSettings
from enginefleet.controller.decide.common.namespace_limits import pvc_size
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.context import PlanContext
from enginefleet.controller.decide.objects.gpu_claims import claimed_mib
from enginefleet.controller.decide.placement.placeholders import Placeholders
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.controller.decide.rollout.making_room.plan import PodPlan
from enginefleet.controller.decide.rollout.target import Target
from enginefleet.controller.decide.scaling.deployments import Spread
from enginefleet.controller.decide.traffic.access import wanted_policies
from enginefleet.controller.decide.traffic.plan import TrafficPlan
from enginefleet.controller.lookups import LimitsOf
from enginefleet.controller.manifests import gpu_claims, idle_pods, router, serving, volumes
from enginefleet.controller.manifests.common import Desired, OnDrift
from enginefleet.controller.manifests.service import service
from enginefleet.controller.snapshot import ModelSnapshot
from enginefleet.controller.views import Role
from enginefleet.kube.kinds import CLAIM, DEPLOYMENT, VOLUME

_NUDGE_SECONDS, _NUDGE_SECONDS_IN_HANDOVER = 30, 2


def for_access(history: History, traffic: TrafficPlan, workload: Workload, snapshot: ModelSnapshot) -> list[Desired]:
    return wanted_policies(snapshot, traffic.door, _proven_settings(history, workload).pod_labels or {})


def for_revisions(placements: Sequence[Placement], snapshot: ModelSnapshot, context: PlanContext) -> Iterator[Desired]:
    """Yields each revision's volume and PVC. They are created during the build, to be bound before a pod needs them."""
    model, pvcs = snapshot.model, snapshot.owned(CLAIM)
    by_revision: dict[str, Placement] = {}
    for placement in placements:
        by_revision.setdefault(placement.release.revision.name, placement)
    for name, placement in by_revision.items():
        release = placement.release
        size = pvcs[name].spec["resources"]["requests"]["storage"] if name in pvcs else None
        if not size:
            if (limits := context.look_up(LimitsOf(model.namespace))) is None:
                continue
            size = pvc_size(limits)
        volume = snapshot.owned(VOLUME).get(volumes.volume_name(release.revision))
        is_unbound = name not in pvcs and volume is not None and volume.phase == "Available"
        yield volumes.volume(model, release.revision, size, snapshot.settings, may_be_replaced=is_unbound)
        yield volumes.claim(model, release, size)


def for_claims(
    placements: Sequence[Placement], preferred_gpus: Mapping[str, Sequence[str]], snapshot: ModelSnapshot
) -> Iterator[Desired]:
    """Yields the ResourceClaimTemplates. `preferred_gpus` are by release."""
    by_name = {gpu_claims.template_name(placement.release): placement for placement in reversed(placements)}
    for placement in by_name.values():
        if (release := placement.release).dra and placement.ready_classes:
            mib, gpus = claimed_mib(placement, snapshot.settings), preferred_gpus.get(release.id, ())
            yield gpu_claims.claim_template(snapshot.model, release, mib, gpus, snapshot.settings)


def for_traffic(
    history: History, traffic: TrafficPlan, workload: Workload, snapshot: ModelSnapshot
) -> Iterator[Desired]:
    """Yields the model's Service and its router."""
    model, pod = snapshot.model, _proven_settings(history, workload)
    role = Role.ROUTER if traffic.through_router else Role.SERVER
    front = service(model, pod.pod_labels or {}, role, {**traffic.only_pods_with, **_uid_selector(role, snapshot)})
    yield replace(front, on_drift=OnDrift.LEAVE) if traffic.door.is_waiting else front
    if not traffic.routing:
        return
    servers = _uid_selector(Role.SERVER, snapshot)
    if traffic.routers:
        yield from router.objects(model, traffic.routers, traffic.routing, pod, snapshot.settings, servers)
    else:  # router pods that drain must still find the Triton pods
        yield from router.services(model, traffic.routing, pod, servers)


def _uid_selector(role: Role, snapshot: ModelSnapshot) -> dict[str, str]:
    """Returns the selector that keeps a Service off the draining pods of a deleted model of the same name.

    It is empty while pods of an earlier template, which lack the label, still serve.
    """
    uid = snapshot.model.metadata.uid
    labels = [pod.metadata.labels for pod in snapshot.pods(role) if pod.is_live and pod.deployment]
    labels += [
        found.spec["template"]["metadata"]["labels"]
        for found in snapshot.owned(DEPLOYMENT, role).values()
        if any(owner.uid == uid for owner in found.metadata.owner_references)
    ]
    return {MODEL_UID_LABEL: uid} if all(MODEL_UID_LABEL in found for found in labels) else {}


def for_serving(
    history: History, moves: PodPlan, spread: Spread, workload: Workload, snapshot: ModelSnapshot
) -> Iterator[Desired]:
    """Yields the Triton Deployments, their disruption budget, and any holder pod that a rollout needs."""
    model = snapshot.model
    if history.deployed:
        yield serving.disruption_budget(model, _proven_settings(history, workload).pod_labels or {})
    handover = history.handover
    has_successor = moves.nominations or any(pod.nominated_node for pod in workload.of(history.deployed).pending)
    if history.deployed and handover and handover.reserve and handover.is_open and not has_successor:
        yield from idle_pods.handover_holders(history.deployed, handover.node, snapshot)
    for release in (part for whole in (history.last_good_before, history.deployed) if whole for part in whole.parts):
        if (count := spread.replicas.get(serving.deployment_name(model, release))) is not None:
            yield serving.deployment(model, release, count, _nudge(history, workload.of(release)))
    for name, (release, choice) in spread.starting.items():
        yield serving.deployment(model, release, spread.replicas[name], _nudge(history, workload.of(release)), choice)


def for_autoscaler(target: Target, placeholders: Placeholders, snapshot: ModelSnapshot) -> Iterator[Desired]:
    if target.release and placeholders.count:
        yield idle_pods.placeholders(
            snapshot.model, target.release, placeholders.count, placeholders.shape, snapshot.settings
        )


def _proven_settings(history: History, workload: Workload) -> PodSettings:
    """Returns the serving release's pod settings, so that an edit which the API server refuses spares the Service."""
    proven = history.last_good or (history.deployed if workload.of(history.deployed).deployments else None)
    return proven.pod if proven else workload.model.spec


def _nudge(history: History, own: Workload) -> str | None:
    """Returns a value that changes regularly while the Deployment's pods are refused.

    A ReplicaSet whose pod was refused backs off for up to 16 minutes, but tries again at once when it is changed.
    """
    if not own.refusal:
        return None
    is_awaited = history.handover and history.handover.is_open and history.handover.freed_at
    seconds = _NUDGE_SECONDS_IN_HANDOVER if is_awaited else _NUDGE_SECONDS
    own.context.run_again_in(timedelta(seconds=seconds))
    return str(int(own.context.now.timestamp()) // seconds * seconds)
