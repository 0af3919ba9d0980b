"""The view of a Pod, and the roles that enginefleet's pods have."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum

from enginefleet.api.names import MODEL_LABEL, REVISION_LABEL, ROLE_LABEL, SHARING_GATE
from enginefleet.api.schema import Json, Metadata
from enginefleet.api.termination import TerminationMessage
from enginefleet.controller.views.demands import Demands
from enginefleet.controller.views.raw import condition, metadata_of, parse_time

_NOTHING = Demands()
_STILL_STARTING = (None, "ContainerCreating", "PodInitializing", "CrashLoopBackOff")


class Role(StrEnum):
    """The values of the role label."""

    AGENT = "agent"
    SERVER = "server"
    ROUTER = "router"
    SOURCE = "source"
    HOLDER = "holder"
    PLACEHOLDER = "placeholder"


@dataclass(frozen=True, slots=True)
class Crash:
    """The last termination of a Triton container that has since restarted and become ready."""

    at: datetime
    termination_message: TerminationMessage | None
    complaints: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Pod:
    metadata: Metadata
    node: str = ""
    nominated_node: str = ""
    pinned_node: str = ""
    """The one node that its affinity allows."""
    preferred_node: str = ""
    """The node that its affinity prefers by name."""
    ip: str | None = None
    phase: str = "Pending"
    scheduled_at: datetime | None = None
    """When it got its node, or was first found unschedulable."""
    ready_at: datetime | None = None
    unschedulable: str | None = None
    scheduling_gates: tuple[str, ...] = ()
    """The gates of other controllers."""
    awaits_steering: bool = False
    """Whether it still has the gate of a pod that shares a GPU."""
    preferences: tuple[Json, ...] = ()
    """While it has that gate, the terms of its preferred node affinity."""
    complaints: tuple[str, ...] = ()
    """The error lines from the kubelet and from the containers, for diagnosis."""
    termination_message: TerminationMessage | None = None
    last_crash: Crash | None = None
    init_result: str | None = None
    """The termination message of a source pod's `fetch` container, once it has succeeded."""
    demands: Demands = _NOTHING

    @property
    def name(self) -> str:
        return self.metadata.name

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
    def deployment(self) -> str | None:
        """The name of the pod's Deployment, taken from its ReplicaSet's."""
        owners = (owner.name for owner in self.metadata.owner_references if owner.kind == "ReplicaSet")
        return next((name.rpartition("-")[0] for name in owners), None)

    @property
    def ready(self) -> bool:
        return self.ready_at is not None

    @property
    def has_ended(self) -> bool:
        """Whether it succeeded or failed. A rejected or evicted pod remains, but holds no GPU and mounts nothing."""
        return self.phase in ("Failed", "Succeeded")

    @property
    def is_live(self) -> bool:
        return not (self.metadata.deletion_timestamp or self.has_ended)

    def named_for(self, namespace: str) -> str:
        """Returns how a status in that namespace refers to the pod, which hides other tenants' names."""
        return f"the pod {self.name}" if self.metadata.namespace == namespace else "another namespace's pod"

    @classmethod
    def parse(cls, raw: Json) -> "Pod":
        metadata, spec, status = metadata_of(raw), raw["spec"], raw.get("status", {})
        scheduled, ready = condition(status, "PodScheduled"), condition(status, "Ready")
        inits = status.get("initContainerStatuses", [])
        fetched = next((entry.get("state", {}).get("terminated") for entry in inits if entry["name"] == "fetch"), None)
        termination_message, complaints = _container_errors(status)
        is_ready, is_agent = ready.get("status") == "True", metadata.labels.get(ROLE_LABEL) == Role.AGENT
        gates = [gate["name"] for gate in spec.get("schedulingGates", [])]
        affinity = spec.get("affinity", {}).get("nodeAffinity", {})
        preferences = affinity.get("preferredDuringSchedulingIgnoredDuringExecution", [])
        required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution", {}).get("nodeSelectorTerms", [])
        return cls(
            metadata=metadata,
            node=spec.get("nodeName", ""),
            nominated_node=status.get("nominatedNodeName", ""),
            pinned_node=_named_node(required),
            preferred_node=_named_node([term["preference"] for term in reversed(preferences)]),
            ip=status.get("podIP"),
            phase=status.get("phase", "Pending"),
            scheduled_at=parse_time(scheduled.get("lastTransitionTime")),
            ready_at=(parse_time(ready.get("lastTransitionTime")) or metadata.creation_timestamp) if is_ready else None,
            unschedulable=scheduled.get("message") if scheduled.get("reason") == "Unschedulable" else None,
            scheduling_gates=tuple(gate for gate in gates if gate != SHARING_GATE),
            awaits_steering=SHARING_GATE in gates,
            preferences=tuple(preferences) if SHARING_GATE in gates else (),
            complaints=complaints,
            termination_message=termination_message,
            last_crash=_last_crash(status),
            init_result=fetched.get("message") if fetched and fetched["exitCode"] == 0 else None,
            # No plan reads an agent's demands, and every node has an agent.
            demands=_NOTHING if is_agent else Demands.parse(spec, metadata.namespace),
        )


def _container_errors(status: Json) -> tuple[TerminationMessage | None, tuple[str, ...]]:
    termination_message = None
    lines = [f"{status['reason']}: {status.get('message', '')}"] if status.get("reason") else []
    for container in [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]:
        if container.get("ready"):
            continue
        state = container.get("state", {})
        if (waiting := state.get("waiting", {})).get("reason") not in _STILL_STARTING:
            lines.append(f"{waiting['reason']}: {waiting.get('message', '')}")
        ended = state.get("terminated") or container.get("lastState", {}).get("terminated")
        if ended and ended["exitCode"] != 0:
            ours, theirs = _termination(ended)
            termination_message = termination_message or ours
            lines += theirs
    return termination_message, tuple(lines)


def _last_crash(status: Json) -> Crash | None:
    """Returns Triton's last crash. A restart with no message and no OOM kill is ignored, as after a node's reboot."""
    for container in status.get("containerStatuses", []):
        ended = container.get("lastState", {}).get("terminated")
        if (
            ended
            and container.get("ready")
            and container["name"] == "triton"
            and (at := parse_time(ended.get("finishedAt")))
        ):
            ours, theirs = _termination(ended)
            return Crash(at, ours, theirs) if ours or ended.get("reason") == "OOMKilled" else None
    return None


def _termination(ended: Json) -> tuple[TerminationMessage | None, tuple[str, str]]:
    ours, theirs = TerminationMessage.split(ended.get("message", ""))
    return ours, (theirs, f"{ended.get('reason', 'Error')}: exit code {ended['exitCode']}")


def _named_node(terms: list[Json]) -> str:
    fields = (found for term in terms for found in term.get("matchFields", []))
    return next((found["values"][0] for found in fields if found["operator"] == "In"), "")
