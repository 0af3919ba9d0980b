"""All that one reconcile knows, joined for look-up."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from functools import cached_property

from enginefleet.api.model import InferenceModel
from enginefleet.api.names import RUNTIME_LABEL
from enginefleet.api.problem import Problem
from enginefleet.controller.settings import Settings
from enginefleet.controller.views import Child, GpuNodeView, Node, Pod
from enginefleet.kube.kinds import Kind

ObjectKey = tuple[Kind, str, str]
"""Kind, namespace and name."""


class Role(StrEnum):
    AGENT = "agent"
    SERVER = "server"
    SOURCE = "source"
    HOLDER = "holder"
    PLACEHOLDER = "placeholder"


def gpus_by_node(pods: Iterable[Pod]) -> Counter[str]:
    taken: Counter[str] = Counter()
    for pod in pods:
        taken[pod.node] += pod.gpus if pod.is_live else 0
    return taken


@dataclass(frozen=True)
class Snapshot:
    now: datetime
    settings: Settings
    models: Sequence[InferenceModel] = ()
    nodes: Mapping[str, Node] = field(default_factory=dict)
    gpu_nodes: Mapping[str, GpuNodeView] = field(default_factory=dict)
    pods: Sequence[Pod] = ()
    children: Mapping[ObjectKey, Child] = field(default_factory=dict)
    warnings: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The warning events of stuck pods, by pod UID."""
    refusals: Mapping[str, Problem] = field(default_factory=dict)
    """Why the API server refused one of a model's objects, by model UID."""

    def pods_of(self, model: InferenceModel, role: Role) -> list[Pod]:
        return self._pods_by_owner.get((model.namespace, model.short_name, role), [])

    def agent_is_up(self, node: str, runtime: str) -> bool:
        return (node, runtime) in self._agents_up

    @cached_property
    def serving_gpus(self) -> Counter[str]:
        return gpus_by_node(pod for pod in self.pods if pod.role == Role.SERVER)

    @cached_property
    def agent_pods(self) -> list[Pod]:
        # Anyone can put our labels on a pod, but not in our namespace.
        return [p for p in self.pods if p.role == Role.AGENT and p.metadata.namespace == self.settings.namespace]

    @cached_property
    def _agents_up(self) -> set[tuple[str, str | None]]:
        return {(p.node, p.metadata.labels.get(RUNTIME_LABEL)) for p in self.agent_pods if p.ready and p.is_live}

    @cached_property
    def _pods_by_owner(self) -> dict[tuple[str, str | None, str | None], list[Pod]]:
        grouped = defaultdict(list)
        for pod in sorted(self.pods, key=lambda pod: pod.metadata.name):
            grouped[pod.metadata.namespace, pod.model, pod.role].append(pod)
        return grouped
