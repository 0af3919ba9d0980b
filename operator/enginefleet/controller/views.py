"""The little that the operator keeps of each kind of object. Two views are equal when nothing of note changed."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property

from enginefleet.api.gpunode import AgentReport, Assignment, EngineOrder, EngineReport, GpuNodeSpec, NodeSummary, Offer
from enginefleet.api.names import GROUP, MODEL_LABEL, RELEASE_LABEL, REVISION_LABEL, ROLE_LABEL
from enginefleet.api.network import Interface
from enginefleet.api.revision import Revision
from enginefleet.api.schema import Json, Metadata, Schema
from enginefleet.controller.sharing import lean, shared

GUARD_ANNOTATION = f"{GROUP}/guarding"
SCALE_DOWN_GUARDS = ("cluster-autoscaler.kubernetes.io/scale-down-disabled", "karpenter.sh/do-not-disrupt")


@dataclass(frozen=True)
class Node:
    name: str
    uid: str
    labels: Mapping[str, str] = field(default_factory=dict)
    guards: Mapping[str, str] = field(default_factory=dict)
    taints: tuple[Json, ...] = ()
    allocatable: Mapping[str, int] = field(default_factory=dict)
    schedulable: bool = True

    @classmethod
    def parse(cls, raw: Json) -> "Node":
        metadata, spec, status = raw["metadata"], raw.get("spec", {}), raw.get("status", {})
        annotations = metadata.get("annotations", {})
        return cls(
            name=metadata["name"],
            uid=metadata["uid"],
            labels=_interned(metadata.get("labels", {})),
            guards={key: annotations[key] for key in (GUARD_ANNOTATION, *SCALE_DOWN_GUARDS) if key in annotations},
            taints=tuple(spec.get("taints", [])),
            allocatable={
                name: int(count)
                for name, count in status.get("allocatable", {}).items()
                if "/" in name and count.isdecimal()
            },
            schedulable=not spec.get("unschedulable") and _condition(status, "Ready").get("status") == "True",
        )


@dataclass(frozen=True)
class GpuNodeView:
    name: str
    uid: str
    owner_uid: str | None = None
    spec: GpuNodeSpec | None = None
    agents: Mapping[str, AgentReport] = field(default_factory=dict)
    summary: NodeSummary | None = None

    @cached_property
    def engines(self) -> dict[tuple[str, str], EngineReport]:
        """By revision and GPU class."""
        return {(e.revision, e.gpu_class): e for agent in self.agents.values() for e in agent.engines}

    def order(self, revision: str, gpu_class: str) -> EngineOrder:
        """What the node was last told to do about this engine."""
        jobs = (job for job in (self.spec.revisions if self.spec else []) if job.revision.name == revision)
        found = next((order for job in jobs for order in job.engines if order.gpu_class == gpu_class), None)
        return found or EngineOrder(gpu_class=gpu_class)

    def describes(self, node: Node | None) -> bool:
        """A new machine that takes an old one's name has neither its GPUs nor its engines."""
        return node is not None and self.owner_uid in (None, node.uid)

    @classmethod
    def parse(cls, raw: Json) -> "GpuNodeView":
        metadata, status = raw["metadata"], raw.get("status", {})
        return cls(
            name=metadata["name"],
            uid=metadata["uid"],
            owner_uid=next((owner["uid"] for owner in metadata.get("ownerReferences", [])), None),
            spec=_spec(raw["spec"]) if "spec" in raw else None,
            agents={name: _report(report) for name, report in status.get("runtimes", {}).items()},
            summary=shared(NodeSummary, status["summary"]) if "summary" in status else None,
        )


@dataclass(frozen=True)
class Pod:
    metadata: Metadata
    node: str = ""
    ip: str | None = None
    phase: str = "Pending"
    ready: bool = False
    last_step: datetime | None = None
    """When it was scheduled, was found unschedulable, or became ready, whichever came last."""
    unschedulable: str | None = None
    complaints: tuple[str, ...] = ()
    """What its status says is wrong, as lines to diagnose."""
    init_result: str | None = None
    gpus: int = 1
    """What it asks for, so that a pod with borrowed labels counts only for what it really holds."""

    @property
    def role(self) -> str | None:
        return self.metadata.labels.get(ROLE_LABEL)

    @property
    def model(self) -> str | None:
        return self.metadata.labels.get(MODEL_LABEL)

    @property
    def revision(self) -> str | None:
        return self.metadata.labels.get(REVISION_LABEL)

    @property
    def release(self) -> str | None:
        return self.metadata.labels.get(RELEASE_LABEL)

    @property
    def has_failed(self) -> bool:
        """Kubernetes keeps a pod that a kubelet refused or evicted, but it holds no GPU and mounts nothing."""
        return self.phase == "Failed"

    @property
    def is_live(self) -> bool:
        return not self.metadata.deletion_timestamp and self.phase not in ("Failed", "Succeeded")

    @classmethod
    def parse(cls, raw: Json) -> "Pod":
        status = raw.get("status", {})
        scheduled, ready = _condition(status, "PodScheduled"), _condition(status, "Ready")
        is_ready = ready.get("status") == "True"
        step = (ready if is_ready else scheduled).get("lastTransitionTime")
        inits = status.get("initContainerStatuses", [])
        ended = next(
            (container["state"].get("terminated") for container in inits if container["name"] == "fetch"),
            None,
        )
        complaints = [f"{status['reason']}: {status.get('message', '')}"] if status.get("reason") else []
        for container in [*inits, *status.get("containerStatuses", [])]:
            complaints += [] if container.get("ready") else _complaints(container)
        return cls(
            metadata=_metadata(raw),
            node=raw["spec"].get("nodeName", ""),
            ip=status.get("podIP"),
            phase=status.get("phase", "Pending"),
            ready=is_ready,
            last_step=datetime.fromisoformat(step) if step else None,
            unschedulable=scheduled.get("message") if scheduled.get("reason") == "Unschedulable" else None,
            complaints=tuple(complaints),
            init_result=ended.get("message") if ended and ended["exitCode"] == 0 else None,
            gpus=_gpus_asked(raw["spec"]),
        )


@dataclass(frozen=True)
class Child:
    """Any other object that the operator owns."""

    metadata: Metadata
    spec: Json
    phase: str | None = None
    cannot_create_pods: str | None = None

    @classmethod
    def parse(cls, raw: Json) -> "Child":
        status = raw.get("status", {})
        refusal = _condition(status, "ReplicaFailure")
        return cls(_metadata(raw), raw.get("spec", {}), status.get("phase"), refusal.get("message"))


def _complaints(container: Json) -> list[str]:
    state = container.get("state", {})
    ended = state.get("terminated") or container.get("lastState", {}).get("terminated")
    waiting = state.get("waiting", {})
    lines = []
    if waiting.get("reason") not in (None, "ContainerCreating", "PodInitializing", "CrashLoopBackOff"):
        lines.append(f"{waiting['reason']}: {waiting.get('message', '')}")
    if ended and ended["exitCode"] != 0:
        lines += [ended.get("message", ""), f"{ended.get('reason', 'Error')}: exit code {ended['exitCode']}"]
    return lines


def _condition(status: Json, kind: str) -> Json:
    return next((condition for condition in status.get("conditions") or [] if condition["type"] == kind), {})


def _metadata(raw: Json) -> Metadata:
    return Metadata.model_validate(raw["metadata"] | {"resourceVersion": ""})


def _spec(raw: Json) -> GpuNodeSpec:
    parts: dict[str, type[Schema]] = {"revision": Revision, "engines": EngineOrder, "sources": Offer, "peers": Offer}
    jobs = [shared(Assignment, job, **parts) for job in raw.get("revisions", [])]
    return GpuNodeSpec.model_validate(raw | {"revisions": jobs})


def _report(raw: Json) -> AgentReport:
    interfaces = {revision: shared(Interface, found) for revision, found in raw.get("interfaces", {}).items()}
    engines = [lean(EngineReport.model_validate(_interned(engine))) for engine in raw.get("engines", [])]
    return AgentReport.model_validate(raw | {"interfaces": _interned(interfaces), "engines": engines})


def _interned(raw: Json) -> Json:
    return {sys.intern(key): sys.intern(value) if isinstance(value, str) else value for key, value in raw.items()}


def _gpus_asked(spec: Json) -> int:
    resources = (container.get("resources", {}) for container in spec.get("containers", []))
    limits = (item for asked in resources for item in asked.get("limits", {}).items())
    counts = (int(amount) for name, amount in limits if name.startswith("nvidia.com/") and amount.isdecimal())
    return sum(counts) or len(spec.get("resourceClaims", []))
