"""Picks the chart's preset that fits a cluster. A test checks these facts against the presets' files."""

from dataclasses import dataclass

from enginefleet.cli.doctor.cluster_state import GKE_LABEL, PRESENT_LABEL, ClusterState


@dataclass(frozen=True)
class Preset:
    name: str
    why: str
    """What in the cluster shows that the preset fits."""
    runtime_class: str = ""
    node_label: str = PRESENT_LABEL

    @property
    def flag(self) -> str:
        return preset_flag(self.name)


def preset_flag(name: str) -> str:
    return f"-f charts/enginefleet/presets/{name}.yaml"


def fitting_preset(cluster: ClusterState) -> Preset | None:
    """Returns the preset that fits, if any does.

    The GPU Operator brings its own toolkit and device plugin to any cloud, so it outranks the nodes' image.
    """
    nodes = cluster.nodes_with_gpus
    systems = [cluster.operating_systems.get(node.name, "") for node in nodes]
    if "security.openshift.io" in cluster.api_groups:
        return Preset("openshift", "this is OpenShift", "nvidia")
    if cluster.gpu_operator is not None:
        if cluster.gpu_operator.get("cdi", {}).get("nriPluginEnabled"):
            return Preset("gpu-operator-nri", "NVIDIA's GPU Operator runs with its NRI plugin")
        return Preset("gpu-operator", "NVIDIA's GPU Operator is installed", "nvidia")
    if any(GKE_LABEL in node.labels for node in nodes):
        return Preset("gke", "the GPU nodes are GKE's", node_label=GKE_LABEL)
    for system, name in (("Bottlerocket", "eks-bottlerocket"), ("Amazon Linux 2023", "eks-al2023")):
        # Bottlerocket's preset also suits AL2023, though not the other way round.
        if any(found.startswith(system) for found in systems):
            return Preset(name, f"GPU nodes run {system}")
    if "nvidia" in cluster.runtime_classes:
        return Preset("gpu-operator", "the runtime class nvidia exists", "nvidia")
    return None
