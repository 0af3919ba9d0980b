"""The state of a cluster, as far as `doctor`'s checks need it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property

from enginefleet.api.gpunode import AgentReport
from enginefleet.api.names import RUNTIME_LABEL
from enginefleet.api.schema import Json
from enginefleet.controller.settings import Settings
from enginefleet.controller.views import GpuNodeView, Node, Pod, Role

VENDOR = "nvidia.com/"
PRESENT_LABEL, GKE_LABEL = "nvidia.com/gpu.present", "cloud.google.com/gke-accelerator"
SHARING_STRATEGY_LABEL = "nvidia.com/gpu.sharing-strategy"
_PCI_LABEL = "feature.node.kubernetes.io/pci-10de.present"


@dataclass(frozen=True)
class Installation:
    """The objects of an installed chart."""

    operator: Json
    """The operator's Deployment."""
    settings: Settings
    lease: Json | None = None
    agent_sets: Sequence[Json] = ()
    pods: Sequence[Pod] = ()
    refusals: Mapping[str, str] = field(default_factory=dict)
    """Why each DaemonSet or ReplicaSet, by name, last failed to create a pod."""

    @property
    def predates_policies(self) -> bool:
        """Whether the installed release is one that creates no NetworkPolicies."""
        return "access" not in self.settings.model_fields_set


@dataclass(frozen=True)
class PrometheusState:
    servers: Sequence[Json] = ()
    """The Prometheus objects."""
    ours: Mapping[str, Sequence[Json]] = field(default_factory=dict)
    """The chart's objects, by kind."""
    refusal: str | None = None
    """The API server's message, if the user may not read these objects."""


@dataclass(frozen=True)
class ClusterState:
    now: datetime
    own_version: str
    kubernetes: str
    namespace: str
    """The namespace in which the chart is installed, or will be."""
    namespace_labels: Mapping[str, str] = field(default_factory=dict)
    api_groups: frozenset[str] = frozenset()
    nodes: Sequence[Node] = ()
    operating_systems: Mapping[str, str] = field(default_factory=dict)
    gpu_nodes: Mapping[str, GpuNodeView] = field(default_factory=dict)
    runtime_classes: Sequence[str] = ()
    device_classes: Sequence[str] = ()
    resource_slices: Sequence[Json] = ()
    gpu_operator: Json | None = None
    """The spec of the GPU Operator's ClusterPolicy, if that is installed."""
    current_definitions: Mapping[str, bool] = field(default_factory=dict)
    """For each of our CRDs that exists, whether it has every field of this release."""
    installation: Installation | None = None
    monitoring: PrometheusState | None = None
    """The Prometheus operator's objects, or None if it is not installed."""
    labels_by_namespace: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    daemon_sets: Sequence[Json] = ()
    """The DaemonSets of all namespaces."""
    models: Sequence[Json] = ()
    network_policies: Sequence[Json] = ()
    """Like `models`, these are read only if the installed release predates NetworkPolicies."""

    @property
    def kubernetes_version(self) -> tuple[int, ...]:
        """The major and the minor version."""
        return tuple(map(int, re.findall(r"\d+", self.kubernetes)[:2]))

    @cached_property
    def nodes_with_gpus(self) -> list[Node]:
        """The nodes with any sign of a GPU. Each sign can be missing when something is broken."""
        return [
            node
            for node in self.nodes
            if any(name.startswith(VENDOR) and count for name, count in node.allocatable.items())
            or "true" in (node.labels.get(PRESENT_LABEL), node.labels.get(_PCI_LABEL))
            or GKE_LABEL in node.labels
        ]

    def reports(self, runtime: str) -> dict[str, AgentReport]:
        """Returns the reports of a runtime's agents by node, for the nodes where an agent still has a pod."""
        found = {}
        for node in self.nodes:
            gpu_node = self.gpu_nodes.get(node.name)
            if gpu_node and gpu_node.describes(node) and runtime in gpu_node.agents:
                found[node.name] = gpu_node.agents[runtime]
        with_agent = {pod.node for pod in self.agent_pods(runtime)}
        return {name: report for name, report in found.items() if name in with_agent}

    def agent_pods(self, runtime: str) -> list[Pod]:
        pods = self.installation.pods if self.installation else ()
        return [p for p in pods if p.role == Role.AGENT and p.metadata.labels.get(RUNTIME_LABEL) == runtime]
