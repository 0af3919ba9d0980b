"""Lists, in order, the writes that make the cluster match a plan. Nothing is written that is already right."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from enum import Enum, auto

from enginefleet.api.model_status import ModelState
from enginefleet.api.names import API_VERSION, GPU_CLASS_LABEL, REVISION_LABEL
from enginefleet.api.problem import Problem, Scope
from enginefleet.api.schema import Json, Metadata
from enginefleet.api.tokens import token_hash
from enginefleet.controller.decide.model import ModelPlan
from enginefleet.controller.decide.nodes import NodePlan
from enginefleet.controller.decide.objects.drift import (
    apply_fingerprint,
    has_drifted,
    must_be_replaced,
    with_applied_hash,
)
from enginefleet.controller.decide.rollout.restarts import RESTART_ANNOTATION
from enginefleet.controller.decide.status.events import events_between
from enginefleet.controller.decide.traffic.access import has_pods_to_protect, is_models_policy
from enginefleet.controller.manifests.common import Desired, OnDrift
from enginefleet.controller.manifests.source_pod import TOKEN_HASH_ANNOTATION
from enginefleet.controller.settings import Settings
from enginefleet.controller.snapshot import LiveObjects, ModelSnapshot, NodeSnapshot, ObjectKey
from enginefleet.controller.views import OwnedObject, Pod, Role
from enginefleet.controller.views.model import UnreadableModel
from enginefleet.diagnosis import Reason
from enginefleet.kube.kinds import (
    CLAIM,
    DEPLOYMENT,
    EVENT,
    GPU_NODE,
    INFERENCE_MODEL,
    NETWORK_POLICY,
    NODE,
    POD,
    VOLUME,
)

_DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"
_PVC_PROTECTION = "kubernetes.io/pvc-protection"


class Verb(Enum):
    CREATE = auto()
    """Creates the object, unless one that is not ours has its name."""
    POST = auto()
    APPLY = auto()
    PATCH = auto()
    PATCH_STATUS = auto()
    SET_FIELDS = auto()
    """Replaces whole fields. The body maps their JSON pointers to their values."""
    SET_STATUS = auto()
    DELETE = auto()

    @property
    def subresource(self) -> str:
        return "/status" if self is Verb.PATCH_STATUS else ""


@dataclass(frozen=True)
class Write:
    verb: Verb
    key: ObjectKey
    body: Json = field(default_factory=dict)
    subject: Metadata | None = None
    """The metadata of the exact object that is meant, in case another has taken its name."""
    must_come_first: bool = False
    """Whether the later writes wait for this one, unless it is refused for good."""
    may_be_overtaken: bool = False
    """Whether a refusal means only that the object has changed, which its watch is about to report."""
    needs: ObjectKey | None = None
    """An object that an earlier write creates. While that write is refused, this one is skipped."""


def for_status(plan: ModelPlan) -> Iterator[Write]:
    model, status = plan.model, plan.status
    if status != model.status:
        body = status.to_json() | {"history": status.history.without_defaults()}
        yield Write(Verb.SET_STATUS, (INFERENCE_MODEL, model.namespace, model.name), body, model.metadata)


def for_model(plan: ModelPlan, snapshot: ModelSnapshot, applied: Mapping[ObjectKey, str]) -> list[Write]:
    """Returns the writes for a model's objects. A new pod is nominated for its GPU before any old pod may stop."""
    live = snapshot.objects
    ensured = [write for d in plan.objects for write in _ensure(d, live.get(d.key), applied.get(d.key))]
    ensured = _no_pod_before_its_policy(ensured, snapshot)
    return [
        # A pod gets these labels before a Service selects by them.
        *(
            Write(Verb.PATCH, _key(pod), {"metadata": {"labels": dict(labels)}})
            for pod, labels in plan.traffic.sequence_labels
        ),
        *(
            Write(Verb.PATCH, _key(pod), {"metadata": {"annotations": dict(annotations)}})
            for pod, annotations in plan.traffic.route_annotations
        ),
        *(write for write in ensured if write.key[0] != DEPLOYMENT),
        *_deletion_costs(plan, live),
        *_handover_writes(plan, snapshot),
        *_restart_rollbacks(plan),
        *_class_labels(plan),
        *_lifted_gates(plan),
        *_token_hashes(plan, live),
        *(write for write in ensured if write.key[0] == DEPLOYMENT),
        *_retirements(plan, snapshot),
        *(_delete(_key(pod), pod) for pod in plan.unwanted_pods),
    ]


def for_absent_model(model: object, live: LiveObjects, settings: Settings) -> Iterator[Write]:
    """Yields the deletions for a model that is gone, or the status for one whose spec cannot be read."""
    if model is None:
        yield from (_delete(key, live[key]) for key in _surplus(live, settings, owner=None))
    elif isinstance(model, UnreadableModel) and not model.has_been_told:
        problem = Problem.of(Reason.INVALID_SPEC, model.why, scope=Scope.MODEL)
        status = {"state": ModelState.FAILED.value, "lastFailureInfo": problem.to_json()}
        yield Write(
            Verb.PATCH_STATUS, (INFERENCE_MODEL, model.metadata.namespace, model.metadata.name), {"status": status}
        )


def for_events(plan: ModelPlan, now: datetime) -> Iterator[Write]:
    model = plan.model
    subject = {"namespace": model.namespace, "name": model.name, "uid": model.metadata.uid}
    for event in events_between(model.status, plan.status):
        body = EVENT.manifest(
            {"namespace": model.namespace, "generateName": f"{model.short_name}-"},
            involvedObject={"apiVersion": API_VERSION, "kind": INFERENCE_MODEL.name, **subject},
            type=event.type,
            reason=event.reason,
            message=event.message[:1024],
            source={"component": "enginefleet"},
            count=1,
            firstTimestamp=now.isoformat(),
            lastTimestamp=now.isoformat(),
        )
        yield Write(Verb.POST, (EVENT, model.namespace, ""), body)


def for_node(plan: NodePlan, snapshot: NodeSnapshot, *, housekeeping: bool) -> Iterator[Write]:
    """Yields a node's writes. Those that nothing waits for are left out, except during `housekeeping`."""
    node, gpu_node = snapshot.node, snapshot.gpu_node
    # Labels first: files must not go from a node while pods may still be sent there.
    if node and (plan.labels or plan.annotations):
        metadata = {"labels": plan.labels, "annotations": plan.annotations}
        yield Write(Verb.PATCH, (NODE, "", node.name), {"metadata": metadata})
    wanted = {holder.key for holder in plan.holders}
    for key, pod in snapshot.holders.items():
        if key not in wanted and not pod.metadata.deletion_timestamp:
            yield _delete(key, pod)
    for holder in plan.holders:
        yield from _ensure(holder, snapshot.holders.get(holder.key))
    if not gpu_node:
        return
    key = (GPU_NODE, "", gpu_node.name)
    if not (node and gpu_node.describes(node)):
        yield Write(Verb.DELETE, key, subject=Metadata(name=gpu_node.name, uid=gpu_node.uid))
        return
    can_wait = plan.only_tidies and not housekeeping
    if plan.spec and (gpu_node.owner_uid != node.uid or (not can_wait and gpu_node.spec != plan.spec)):
        owner = {"apiVersion": NODE.api_version, "kind": NODE.name, "name": node.name, "uid": node.uid}
        spec: Json = {"revisions": [], "retain": []} | plan.spec.without_defaults()
        yield Write(Verb.SET_FIELDS, key, {"/metadata/ownerReferences": [owner], "/spec": spec})
    if housekeeping and plan.summary and plan.summary != gpu_node.summary:
        yield Write(Verb.PATCH_STATUS, key, {"status": {"summary": plan.summary.to_json()}})


def _ensure(desired: Desired, live: OwnedObject | Pod | None, applied: str | None = None) -> Iterator[Write]:
    if live is None:
        yield Write(Verb.CREATE, desired.key, desired.body if desired.kind == POD else with_applied_hash(desired))
    elif live.metadata.deletion_timestamp:
        # A deleted PVC stays for as long as pods use it, and blocks new ones. Its host path needs no protection.
        if desired.kind == CLAIM and isinstance(live, OwnedObject) and _PVC_PROTECTION in live.finalizers:
            others = [name for name in live.finalizers if name != _PVC_PROTECTION]
            yield Write(Verb.PATCH, desired.key, {"metadata": {"finalizers": others}})
    elif must_be_replaced(desired, live):
        yield _delete(desired.key, live)
    elif isinstance(live, OwnedObject) and desired.on_drift is OnDrift.SCALE:
        replicas, annotations = desired.body["spec"]["replicas"], desired.body["metadata"].get("annotations", {})
        if replicas != live.spec["replicas"] or not annotations.items() <= live.metadata.annotations.items():
            yield Write(
                Verb.PATCH, desired.key, {"metadata": {"annotations": annotations}, "spec": {"replicas": replicas}}
            )
    elif (
        isinstance(live, OwnedObject)
        and has_drifted(desired, live)
        and applied != apply_fingerprint(with_applied_hash(desired), live)
    ):
        yield Write(Verb.APPLY, desired.key, with_applied_hash(desired))


def _no_pod_before_its_policy(writes: list[Write], snapshot: ModelSnapshot) -> list[Write]:
    """Makes a new model's pods wait for its NetworkPolicy. One that serves without it must still heal and scale."""
    policy = next((write.key for write in writes if write.key[0] == NETWORK_POLICY), None)
    if not policy or snapshot.owned(DEPLOYMENT):
        return writes
    return [replace(write, needs=policy) if write.key[0] in (POD, DEPLOYMENT) else write for write in writes]


def _deletion_costs(plan: ModelPlan, live: LiveObjects) -> Iterator[Write]:
    """Marks the pods that must be the first to go when their Deployments shrink."""
    names = [pod.name for pod in plan.spread.leaving]
    names += [handover.pod] if (handover := plan.pod_plan.handover) and handover.is_open else []
    for name in dict.fromkeys(names):
        leaving = live.get(key := (POD, plan.model.namespace, name))
        if isinstance(leaving, Pod) and leaving.is_live and _DELETION_COST not in leaving.metadata.annotations:
            yield Write(Verb.PATCH, key, {"metadata": {"annotations": {_DELETION_COST: "-1000"}}}, must_come_first=True)


def _handover_writes(plan: ModelPlan, snapshot: ModelSnapshot) -> Iterator[Write]:
    nominations = [(_key(pod), node) for pod, node in plan.pod_plan.nominations]
    if (handover := plan.pod_plan.handover) and handover.is_open:
        for key in (desired.key for desired in plan.objects if desired.role == Role.HOLDER):
            holder = snapshot.objects.get(key)
            nominations += (
                [] if isinstance(holder, Pod) and (holder.node or holder.nominated_node) else [(key, handover.node)]
            )
    for key, node in nominations:
        # From 1.35, the API server refuses this once the pod is bound.
        body = {"status": {"nominatedNodeName": node}}
        yield Write(Verb.PATCH_STATUS, key, body, must_come_first=True, may_be_overtaken=True)


def _restart_rollbacks(plan: ModelPlan) -> Iterator[Write]:
    for name, (_, earlier) in plan.restarts.items():
        template = {"metadata": {"annotations": {RESTART_ANNOTATION: earlier}}}
        yield Write(Verb.PATCH, (DEPLOYMENT, plan.model.namespace, name), {"spec": {"template": template}})


def _class_labels(plan: ModelPlan) -> Iterator[Write]:
    for pod, gpu_class in plan.traffic.unlabelled:
        if gpu_class:
            yield Write(Verb.PATCH, _key(pod), {"metadata": {"labels": {GPU_CLASS_LABEL: gpu_class}}})


def _lifted_gates(plan: ModelPlan) -> Iterator[Write]:
    for pod, node in plan.ungated_pods:
        spec: Json = {"schedulingGates": [{"name": gate} for gate in pod.scheduling_gates]}
        if node:
            here = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
            terms = [*pod.preferences, {"weight": 100, "preference": here}]
            spec["affinity"] = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": terms}}
        # The API server refuses this if another controller has lifted its own gate meanwhile.
        yield Write(Verb.PATCH, _key(pod), {"spec": spec}, may_be_overtaken=True)


def _token_hashes(plan: ModelPlan, live: LiveObjects) -> Iterator[Write]:
    """Gives a running source pod the hash of a new token, so that it keeps what it has downloaded."""
    for desired in (desired for desired in plan.objects if desired.role == Role.SOURCE):
        pod, wanted = live.get(desired.key), token_hash(plan.tokens.transfer)
        if isinstance(pod, Pod) and pod.is_live and pod.metadata.annotations.get(TOKEN_HASH_ANNOTATION) != wanted:
            yield Write(Verb.PATCH, desired.key, {"metadata": {"annotations": {TOKEN_HASH_ANNOTATION: wanted}}})


def _retirements(plan: ModelPlan, snapshot: ModelSnapshot) -> Iterator[Write]:
    """Deletes surplus objects, and scales the Deployments that start no pod, whose templates are not kept."""
    wanted = {desired.key for desired in plan.objects}
    shares = {(DEPLOYMENT, plan.model.namespace, name): count for name, count in plan.spread.replicas.items()}
    for key in dict.fromkeys([*shares, *_surplus(snapshot.objects, snapshot.settings, plan.model.metadata.uid)]):
        found = snapshot.objects.get(key)
        if key in wanted or not found or found.metadata.deletion_timestamp:
            continue
        if not (isinstance(found, OwnedObject) and shares.get(key)):
            yield _delete(key, found)
        elif shares[key] != found.spec["replicas"]:
            yield Write(Verb.PATCH, key, {"spec": {"replicas": shares[key]}})


def _surplus(live: LiveObjects, settings: Settings, owner: str | None) -> list[ObjectKey]:
    """Returns the operator's objects that no pod mounts. Kubernetes itself collects what a deleted model owned."""
    pods = (found for found in live.values() if isinstance(found, Pod))
    mounted = {pod.revision for pod in pods if pod.role == Role.SERVER and pod.is_live and pod.revision}

    def is_ours(key: ObjectKey, found: OwnedObject | Pod) -> bool:
        if is_models_policy(key, found):
            return owner is not None or not has_pods_to_protect(live)
        owners = found.metadata.owner_references
        is_idle = found.role == Role.HOLDER or (found.role == Role.PLACEHOLDER and not owners)
        is_kept_for_it = key[1] == settings.namespace and is_idle
        return key[0] == VOLUME or is_kept_for_it or any(reference.uid == owner for reference in owners)

    return [
        key
        for key, found in live.items()
        if is_ours(key, found)
        and not found.metadata.deletion_timestamp
        and found.metadata.labels.get(REVISION_LABEL) not in mounted
    ]


def _key(pod: Pod) -> ObjectKey:
    return POD, pod.metadata.namespace, pod.name


def _delete(key: ObjectKey, found: OwnedObject | Pod) -> Write:
    return Write(Verb.DELETE, key, subject=found.metadata)
