"""Predicts whether the scheduler could ever put a model's pod on a node, and which GPUs the pod could get there."""

from collections.abc import Mapping, Sequence

from enginefleet.api.gpunode import Gpu
from enginefleet.api.schema import Json
from enginefleet.api.spec.pod import NodeSelectorRequirement, NodeSelectorTerm, PodSettings, Toleration
from enginefleet.controller.manifests.common import GPU_TOLERATION
from enginefleet.controller.views import Node, Pod

_VENDOR = "nvidia.com/"

# These taints come and go. A cordoned node keeps its engines, and a starting one gets them early.
_TRANSIENT_TAINTS = ("node.kubernetes.io/", "node.cloudprovider.kubernetes.io/", "karpenter.sh/", "ToBeDeleted")


def why_not_schedulable(pod: PodSettings, node: Node) -> str | None:
    for key, value in (pod.node_selector or {}).items():
        if node.labels.get(key) != value:
            return f"nodeSelector asks for {key}={value}"
    required = pod.affinity and pod.affinity.node_affinity and pod.affinity.node_affinity.required
    if required and not any(_matches(term, node) for term in required.node_selector_terms):
        return "the required node affinity does not match"
    for taint in node.taints:
        binding = taint["effect"] != "PreferNoSchedule" and not taint["key"].startswith(_TRANSIENT_TAINTS)
        if binding and not any(_tolerates(t, taint) for t in [GPU_TOLERATION, *(pod.tolerations or [])]):
            return f"the taint {taint['key']} is not tolerated"
    return None


def could_ever_fit(pod: Pod, node: Node) -> bool:
    """Whether the pod's requests fit the node when it is empty, and the node has the GPUs that it must run on."""
    has_gpus = all(requirement_holds(requirement, node.labels) for requirement in pod.demands.chosen_gpus)
    return has_gpus and all(amount <= node.allocatable.get(name, 0) for name, amount in pod.demands.requests.items())


def gpus_behind(resource: str, gpus: Sequence[Gpu], node: Node) -> list[Gpu]:
    """Returns the GPUs that the device plugin may hand out under this resource name."""
    # A node that offers no GPU at all may only be waiting for its device plugin, so it builds meanwhile.
    if not node.allocatable.get(resource) and _offered(node):
        return []
    _, is_mig, profile = resource.removesuffix(".shared").partition("/mig-")
    if is_mig:
        return [gpu for gpu in gpus if (gpu.mig_profile or "").replace("+", ".") == profile]
    # Under the `mixed` strategy instances have names of their own; under `single` they share the common one.
    return [gpu for gpu in gpus if not (gpu.mig_profile and any("/mig-" in name for name in _offered(node)))]


def _offered(node: Node) -> set[str]:
    return {name for name, count in node.allocatable.items() if count and name.startswith(_VENDOR)}


def _tolerates(toleration: Toleration, taint: Json) -> bool:
    return (
        toleration.effect in (None, "", taint["effect"])
        and toleration.key in (None, "", taint["key"])
        and (toleration.operator == "Exists" or (toleration.value or "") == taint.get("value", ""))
    )


def _matches(term: NodeSelectorTerm, node: Node) -> bool:
    checks = [requirement_holds(requirement, node.labels) for requirement in term.match_expressions or []]
    checks += [requirement_holds(requirement, {"metadata.name": node.name}) for requirement in term.match_fields or []]
    return bool(checks) and all(checks)


def requirement_holds(requirement: NodeSelectorRequirement, labels: Mapping[str, str]) -> bool:
    found, values = labels.get(requirement.key), requirement.values or []
    match requirement.operator:
        case "In" | "NotIn":
            return (found in values) == (requirement.operator == "In")
        case "Exists" | "DoesNotExist":
            return (found is not None) == (requirement.operator == "Exists")
    try:
        difference = int(found or "") - int(values[0])
    except (ValueError, IndexError):
        return False
    return difference > 0 if requirement.operator == "Gt" else difference < 0
