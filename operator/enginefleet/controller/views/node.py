"""The view of a Node."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from enginefleet.api.names import GROUP
from enginefleet.api.schema import Json
from enginefleet.controller.views.raw import condition, interned
from enginefleet.kube.quantity import Amounts, amounts

GUARD_ANNOTATION = f"{GROUP}/guarding"
SCALE_DOWN_GUARDS = ("cluster-autoscaler.kubernetes.io/scale-down-disabled", "karpenter.sh/do-not-disrupt")


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    uid: str
    labels: Mapping[str, str] = field(default_factory=dict)
    guards: Mapping[str, str] = field(default_factory=dict)
    """The annotations that stop autoscalers from removing the node, and our own that lists those we set."""
    taints: tuple[Json, ...] = ()
    allocatable: Amounts = field(default_factory=dict)
    schedulable: bool = True

    def devices(self, resource: str) -> int:
        return self.allocatable.get(resource, 0) // 1000

    @classmethod
    def parse(cls, raw: Json) -> "Node":
        metadata, spec, status = raw["metadata"], raw.get("spec", {}), raw.get("status", {})
        annotations = metadata.get("annotations", {})
        return cls(
            name=metadata["name"],
            uid=metadata["uid"],
            labels=interned(metadata.get("labels", {})),
            guards={key: annotations[key] for key in (GUARD_ANNOTATION, *SCALE_DOWN_GUARDS) if key in annotations},
            taints=tuple(spec.get("taints", [])),
            allocatable=_allocatable(tuple(status.get("allocatable", {}).items())),
            schedulable=not spec.get("unschedulable") and condition(status, "Ready").get("status") == "True",
        )


@lru_cache(maxsize=256)
def _allocatable(quantities: tuple[tuple[str, str], ...]) -> Amounts:
    """Parses allocatable resources. It is cached, since a fleet has few node sizes and each heartbeat repeats one."""
    return amounts(dict(quantities))
