"""Checks how the cluster can share a GPU among pods, and that the chart names a mechanism that it has."""

from collections.abc import Iterator, Sequence

from enginefleet.agent.allocation.choice import DRA_DRIVER
from enginefleet.api.schema import Json
from enginefleet.cli.doctor.cluster_state import SHARING_STRATEGY_LABEL, VENDOR, ClusterState
from enginefleet.cli.doctor.finding import DoctorCheck, Finding, FindingLevel, counted
from enginefleet.cli.doctor.presets import preset_flag
from enginefleet.cli.output import listed
from enginefleet.controller.settings import ServingSettings
from enginefleet.controller.views import Node
from enginefleet.kube.quantity import millis

_CHECK = DoctorCheck("sharing")
_PRESETS = {"time-slicing": "time-slicing", "dra": "dra-sharing"}
_SET_UP = {
    "time-slicing": "Turn on time-slicing in NVIDIA's device plugin",
    "dra": "Turn on consumableShares in NVIDIA's DRA driver, and the feature gate DRAConsumableCapacity in Kubernetes",
}


def mechanisms(cluster: ClusterState) -> Iterator[Finding]:
    serving = cluster.installation.settings.serving if cluster.installation else ServingSettings()
    chosen, policies = serving.sharing.mechanism, list(_memory_policies(cluster.resource_slices))
    sliced = [node for node in cluster.nodes_with_gpus if _is_time_sliced(node, cluster)]
    able = {"time-slicing": [node.name for node in sliced], "dra": sorted({node for node, _ in policies})}
    offered = sorted({name for node in sliced for name in _gpu_resources(node)})
    is_offered = not offered or serving.sharing.gpu_resource in offered
    rename = f"Set the chart's serving.sharing.gpuResource to one of: {listed(offered)}."

    if chosen == "none":
        if not any(able.values()):
            yield _CHECK.ok("no GPU is shared by time-slicing or DRA")
    elif not able[chosen]:
        remedy = f"{_SET_UP[chosen]}, as in examples/sharing/. If the pool is scaled to zero, start one node."
        yield _CHECK.found(
            FindingLevel.FAILED, f"the chart shares GPUs by {chosen}, which no node is set up for", remedy
        )
    elif chosen == "time-slicing" and serving.sharing.gpu_resource not in offered:
        message = f"models with `sharing` ask for {serving.sharing.gpu_resource}, which no time-sliced node offers"
        remedy = rename if offered else "Read the log of the device plugin's pod there."
        yield _CHECK.found(FindingLevel.FAILED, message, remedy, able[chosen])
    else:
        yield _CHECK.ok(f"models can share GPUs by {chosen} on {counted(len(able[chosen]), 'node')}")

    for mechanism, nodes in able.items():
        if nodes and mechanism != chosen:
            remedy = f"For models with `sharing` to use it, give Helm the flag `{preset_flag(_PRESETS[mechanism])}`."
            remedy += "" if mechanism == "dra" or is_offered else f" {rename}"
            yield _CHECK.found(FindingLevel.NOTE, f"GPUs could be shared by {mechanism}", remedy, nodes)
    yield from _uncounted_claims(policies)
    yield from _blocked_by_first_gpu(cluster)


def _blocked_by_first_gpu(cluster: ClusterState) -> Iterator[Finding]:
    """Reports kubernetes/kubernetes#133705."""
    each_slice = ([node for node, _ in _memory_policies([found])] for found in cluster.resource_slices)
    if cluster.kubernetes_version < (1, 35) and (nodes := {nodes[0] for nodes in each_slice if len(nodes) > 1}):
        yield _CHECK.found(
            FindingLevel.WARNING,
            "the scheduler of Kubernetes 1.34 gives out none of a node's GPUs once its first has no room for the claim",
            "Upgrade to Kubernetes 1.35, or use consumableShares only on nodes with one GPU.",
            list(nodes),
        )


def _uncounted_claims(policies: Sequence[tuple[str, Json]]) -> Iterator[Finding]:
    if nodes := {node for node, policy in policies if "default" in policy and millis(policy["default"]) == 0}:
        yield _CHECK.found(
            FindingLevel.WARNING,
            "a DRA claim that names no amount counts no GPU memory, so its pod can take what a model needs",
            "Set the DRA driver's consumableShares to memory. Such a claim then gets a whole GPU.",
            list(nodes),
        )


def _gpu_resources(node: Node) -> list[str]:
    return [name for name, count in node.allocatable.items() if count and name.startswith(VENDOR)]


def _is_time_sliced(node: Node, cluster: ClusterState) -> bool:
    if node.labels.get(SHARING_STRATEGY_LABEL) == "mps":  # its replicas look like time slices
        return False
    labels = [(key.rpartition(".")[2], value) for key, value in node.labels.items() if key.startswith(VENDOR)]
    gpu_node = cluster.gpu_nodes.get(node.name)
    reports = gpu_node.agents.values() if gpu_node and gpu_node.describes(node) else ()
    return (
        any(name.endswith(".shared") for name in _gpu_resources(node))
        or ("sharing-strategy", "time-slicing") in labels
        or any(key == "replicas" and value.isdecimal() and int(value) > 1 for key, value in labels)
        or any(use.slices for report in reports for use in report.gpu_use.values())
    )


def _memory_policies(resource_slices: Sequence[Json]) -> Iterator[tuple[str, Json]]:
    """Yields the node and the request policy of each GPU whose memory several claims can consume."""
    for spec in (found["spec"] for found in resource_slices if found["spec"]["driver"] == DRA_DRIVER):
        for device in spec.get("devices") or []:
            policy = device.get("capacity", {}).get("memory", {}).get("requestPolicy")
            if device.get("allowMultipleAllocations") and policy is not None:
                yield spec.get("nodeName") or spec["pool"]["name"], policy
