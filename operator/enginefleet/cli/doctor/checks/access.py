"""Checks that the cluster enforces NetworkPolicies, and finds the models whose callers an upgrade would block."""

from collections.abc import Iterator, Sequence

from enginefleet.api.names import MODEL_LABEL, ROLE_LABEL, short_name
from enginefleet.api.schema import Json
from enginefleet.cli.doctor.cluster_state import ClusterState
from enginefleet.cli.doctor.finding import DoctorCheck, Finding, FindingLevel, counted
from enginefleet.controller.views import Role
from enginefleet.kube.selectors import selects

_CHECK = DoctorCheck("access")
# Network plugins that enforce policies, by the name of their DaemonSet or its container.
_ENFORCERS = (
    *("calico-node", "cilium-agent", "anetd", "azure-npm", "antrea-agent", "ovnkube-node", "kube-ovn-cni"),
    *("kube-router", "weave-npc", "kube-network-policies"),
)
_AWS_FLAG = "--enable-network-policy=true"
_PLUGINS_WITHOUT = {
    "aws-node": ("Amazon's VPC CNI, as it is set up,", "Set enableNetworkPolicy to true in its add-on."),
    "kube-flannel": ("Flannel", "Run kube-network-policies or Calico beside it."),
}
_CLOUDS_WITHOUT = {
    "cloud.google.com/gke-nodepool": (
        "GKE, as it is set up,",
        "Turn on network policy enforcement, or use Dataplane V2.",
    ),
    "kubernetes.azure.com/cluster": ("AKS, as it is set up,", "Give the cluster a network policy engine."),
}


def enforcement(cluster: ClusterState) -> Iterator[Finding]:
    """Recognises the network plugin by its DaemonSet, since no API says whether policies are enforced."""
    if cluster.installation and not cluster.installation.settings.access.network_policies:
        remedy = "Close the models with policies of your own, or set it to true. docs/security.md has the ports."
        yield _CHECK.found(
            FindingLevel.NOTE, "access.networkPolicies is false, so only tokens close a model to other pods", remedy
        )
        return
    words = set(_names_and_arguments(cluster.daemon_sets))
    enforcers = [name for name in _ENFORCERS if name in words] + ["aws-node"] * (_AWS_FLAG in words)
    lacking = [advice for name, advice in _PLUGINS_WITHOUT.items() if name in words]
    lacking += [
        advice for label, advice in _CLOUDS_WITHOUT.items() if any(label in node.labels for node in cluster.nodes)
    ]
    if enforcers:
        yield _CHECK.ok(f"{enforcers[0]} enforces NetworkPolicies")
    elif lacking:
        plugin, remedy = lacking[0]
        yield _CHECK.found(
            FindingLevel.WARNING,
            f"{plugin} enforces no NetworkPolicy, so any pod can call any model, and at its Triton pods with no token",
            remedy,
        )
    else:
        remedy = "Call a model from a pod in another namespace. The call should time out."
        yield _CHECK.found(
            FindingLevel.NOTE, "whether the network plugin enforces NetworkPolicies cannot be told", remedy
        )


def _names_and_arguments(daemon_sets: Sequence[Json]) -> Iterator[str]:
    """Yields the names and arguments of the host-network DaemonSets that run on some node.

    Where enforcement is off, GKE keeps a calico-node that matches no node.
    """
    for found in daemon_sets:
        pod = found["spec"]["template"]["spec"]
        if pod.get("hostNetwork") and found.get("status", {}).get("desiredNumberScheduled"):
            yield found["metadata"]["name"]
            for container in pod["containers"]:
                yield from (container["name"], *container.get("args", []))


def upgrade(cluster: ClusterState) -> Iterator[Finding]:
    if not (cluster.installation and cluster.installation.predates_policies):
        return
    closing = [model for model in cluster.models if _would_close(model, cluster.network_policies)]
    if names := sorted(f"{model['metadata']['namespace']}/{model['metadata']['name']}" for model in closing):
        models = counted(len(names), "model")
        yield _CHECK.found(
            FindingLevel.WARNING,
            f"the upgrade to {cluster.own_version} closes {models} to callers in other namespaces",
            "Apply the new CRDs. Then name those callers, ingress controllers and gateways among them, in each model's "
            "access.from, or for all models in the chart's access.from. See docs/security.md.",
            evidence=names,
        )
    else:
        yield _CHECK.ok(f"the upgrade to {cluster.own_version} closes no model that has not said who may call it")


def _would_close(model: Json, policies: Sequence[Json]) -> bool:
    """Whether the operator's NetworkPolicy would block callers that can reach the model now.

    Policies add up, so one more blocks nobody if the user's own already select the model's pods.
    """
    metadata, spec = model["metadata"], model["spec"]
    if spec.get("service", {}).get("type", "ClusterIP") != "ClusterIP" or "from" in spec.get("access", {}):
        return False
    selectors = [
        policy["spec"].get("podSelector", {})
        for policy in policies
        if policy["metadata"]["namespace"] == metadata["namespace"] and "Ingress" in policy["spec"]["policyTypes"]
    ]
    labels = spec.get("podLabels", {}) | {MODEL_LABEL: short_name(metadata["name"])}
    return not all(
        any(selects(selector, labels | {ROLE_LABEL: role.value}) for selector in selectors)
        for role in (Role.SERVER, Role.ROUTER)
    )
