"""The resources and pod affinity that a pod needs from a node and from its namespace's quota."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from enginefleet.api.names import CLASS_LABEL_PREFIX, GPU_PRICE_LABEL, SM_LABEL
from enginefleet.api.schema import Json
from enginefleet.api.spec.pod import NodeSelectorRequirement
from enginefleet.kube.quantity import Amounts, amounts

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


@dataclass(frozen=True, slots=True)
class PodTerm:
    """A required term of pod affinity or anti-affinity."""

    topology_key: str
    requirements: tuple[NodeSelectorRequirement, ...]
    namespaces: tuple[str, ...]
    """The namespaces that it applies to. Empty means all, which is also assumed for a `namespaceSelector`."""


@dataclass(frozen=True, slots=True)
class Demands:
    """What the scheduler and the quotas count for a pod. Amounts are in thousandths."""

    requests: Amounts = field(default_factory=dict)
    limits: Amounts = field(default_factory=dict)
    claims: int = 0
    """The number of its DRA ResourceClaims."""
    priority: int = 0
    attracted_by: tuple[PodTerm, ...] = ()
    repelled_by: tuple[PodTerm, ...] = ()
    chosen_gpus: tuple[NodeSelectorRequirement, ...] = ()
    """What its node affinity requires of a node's GPUs and their price."""

    @property
    def gpus(self) -> int:
        return (
            sum(count // 1000 for name, count in self.limits.items() if name.startswith("nvidia.com/")) or self.claims
        )

    @property
    def charges(self) -> dict[str, int]:
        """What a quota counts, under names such as `requests.cpu`."""
        sides = {"requests": self.requests, "limits": self.limits}
        return {f"{side}.{name}": amount for side, found in sides.items() for name, amount in found.items()}

    @classmethod
    def parse(cls, spec: Json, namespace: str) -> "Demands":
        affinity = spec.get("affinity", {})
        return cls(
            requests=_total(spec, "limits", "requests") | {"pods": 1000},
            limits=_total(spec, "limits"),
            claims=len(spec.get("resourceClaims", [])),
            priority=spec.get("priority", 0),
            attracted_by=_terms(affinity.get("podAffinity", {}), namespace),
            repelled_by=_terms(affinity.get("podAntiAffinity", {}), namespace),
            chosen_gpus=_gpu_requirements(affinity.get("nodeAffinity", {})),
        )


def _total(spec: Json, *sides: str) -> dict[str, int]:
    """Sums resources as the scheduler does: containers plus sidecars, or the largest init container if more."""

    def of(container: Json) -> Counter[str]:
        resources: Mapping[str, Json] = container.get("resources", {})
        return Counter({name: value for side in sides for name, value in amounts(resources.get(side)).items()})

    inits = spec.get("initContainers", [])
    sidecars = [container for container in inits if container.get("restartPolicy") == "Always"]
    total = sum(map(of, [*spec.get("containers", []), *sidecars]), Counter[str]())
    for container in inits:
        total |= of(container)
    return dict(total + Counter(amounts(spec.get("overhead"))))


def _gpu_requirements(affinity: Json) -> tuple[NodeSelectorRequirement, ...]:
    """Returns the requirements on the labels of GPUs that every term has, since terms are alternatives."""
    terms = [term.get("matchExpressions", []) for term in affinity.get(_REQUIRED, {}).get("nodeSelectorTerms", [])]
    return tuple(
        NodeSelectorRequirement.model_validate(found)
        for found in (terms[0] if terms else ())
        if found["key"].startswith((CLASS_LABEL_PREFIX, GPU_PRICE_LABEL, SM_LABEL))
        and all(found in term for term in terms)
    )


def _terms(affinity: Json, namespace: str) -> tuple[PodTerm, ...]:
    return tuple(
        PodTerm(
            topology_key=term["topologyKey"],
            requirements=_requirements(term.get("labelSelector")),
            namespaces=() if "namespaceSelector" in term else tuple(term.get("namespaces") or [namespace]),
        )
        for term in affinity.get(_REQUIRED, [])
    )


def _requirements(selector: Json | None) -> tuple[NodeSelectorRequirement, ...]:
    if selector is None:  # which matches no pod
        return NodeSelectorRequirement(key="none", operator="Exists"), NodeSelectorRequirement(
            key="none", operator="DoesNotExist"
        )
    equal = (
        NodeSelectorRequirement(key=key, operator="In", values=[value])
        for key, value in selector.get("matchLabels", {}).items()
    )
    return *equal, *map(NodeSelectorRequirement.model_validate, selector.get("matchExpressions", []))
