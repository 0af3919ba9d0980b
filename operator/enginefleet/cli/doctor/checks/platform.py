"""Checks what the cluster must provide: a device plugin, a runtime class and a Pod Security level."""

from collections import Counter
from collections.abc import Iterator

from enginefleet.cli.doctor.cluster_state import PRESENT_LABEL, SHARING_STRATEGY_LABEL, VENDOR, ClusterState
from enginefleet.cli.doctor.finding import DoctorCheck, Finding, FindingLevel, counted
from enginefleet.cli.doctor.presets import fitting_preset
from enginefleet.cli.output import listed
from enginefleet.controller.settings import ServingSettings

_ENFORCE = "pod-security.kubernetes.io/enforce"


def preset(cluster: ClusterState) -> Iterator[Finding]:
    check, fitting = DoctorCheck("preset"), fitting_preset(cluster)
    if cluster.installation:
        if fitting and fitting.name == "openshift" and not cluster.installation.settings.assigned_user_ids:
            message = "this is OpenShift, which refuses the user ID that the models' pods name"
            yield check.found(FindingLevel.FAILED, message, f"Run `helm upgrade` with `{fitting.flag}`.")
        return
    if fitting:
        remedy = f"Give `helm install` the flag `{fitting.flag}`. docs/install.md says what else it needs."
        yield check.found(FindingLevel.NOTE, f"{fitting.name} fits, since {fitting.why}", remedy)
    else:
        yield check.found(
            FindingLevel.WARNING,
            "none fits: there is no GPU Operator and no runtime class nvidia, and no GPU node is GKE's or EKS's",
            "Install NVIDIA's GPU Operator. Or, if NVIDIA's container runtime is the nodes' default, give "
            "`helm install` the flag `--set agent.gpuAccess.runtimeClassName=`.",
        )
    label = fitting.node_label if fitting else PRESENT_LABEL
    if unlabelled := [node.name for node in cluster.nodes_with_gpus if label not in node.labels]:
        yield check.found(
            FindingLevel.FAILED if len(unlabelled) == len(cluster.nodes_with_gpus) else FindingLevel.WARNING,
            f"agents run on nodes with the label {label}, which {counted(len(unlabelled), 'GPU node')} would lack",
            f"Put {label}=true on the node group, or set the chart's agent.nodeSelector to a label that it has.",
            unlabelled,
        )


def device_plugin(cluster: ClusterState) -> Iterator[Finding]:
    check, nodes, installed = DoctorCheck("device plugin"), cluster.nodes_with_gpus, cluster.installation
    serving = installed.settings.serving if installed else ServingSettings()
    offers = {n.name: {name: n.devices(name) for name in n.allocatable if name.startswith(VENDOR)} for n in nodes}
    offered: Counter[str] = sum(map(Counter, offers.values()), Counter())
    without_gpus = [name for name, offer in offers.items() if not any(offer.values())]
    has_dra = serving.dra.device_class in cluster.device_classes
    if serving.dra.enabled:
        missing = f"serving.dra is enabled, but there is no DeviceClass {serving.dra.device_class}"
        remedy = "Install NVIDIA's DRA driver on Kubernetes 1.34 or later, or correct the chart's serving.dra."
        found = f"GPUs are claimed through the DeviceClass {serving.dra.device_class}"
        yield check.ok(found) if has_dra else check.found(FindingLevel.FAILED, missing, remedy)
    elif has_dra and not offered:
        level = FindingLevel.FAILED if installed else FindingLevel.NOTE
        yield check.found(level, "GPUs are offered through DRA alone", "Set the chart's serving.dra.enabled to true.")
    elif not nodes:
        remedy = (
            "Add a GPU node with NVIDIA's driver, container toolkit and device plugin. If the pool is scaled to zero, "
            "start one node for this check."
        )
        yield check.found(FindingLevel.FAILED, "no node offers a GPU, or has a label that says it has one", remedy)
    else:
        if offered:
            amounts = ", ".join(f"{count} {name}" for name, count in sorted(offered.items()))
            yield check.ok(f"{amounts} on {counted(len(nodes) - len(without_gpus), 'node')}")
        if without_gpus:
            remedy = "Install NVIDIA's device plugin, or read the log of its pod there. It needs a working driver."
            message = f"no GPU is offered to pods on {counted(len(without_gpus), 'GPU node')}"
            yield check.found(FindingLevel.WARNING if offered else FindingLevel.FAILED, message, remedy, without_gpus)
        if offered and serving.gpu_resource not in offered:
            are_slices = serving.sharing.mechanism == "time-slicing" and serving.sharing.gpu_resource in offered
            message = f"models {'without `sharing` ' * are_slices}ask for {serving.gpu_resource}, which no node offers"
            remedy = f"Set the chart's serving.gpuResource to one of: {listed(sorted(offered))}."
            yield check.found(FindingLevel.NOTE if are_slices else FindingLevel.WARNING, message, remedy)
    shared = [node.name for node in nodes if node.labels.get(SHARING_STRATEGY_LABEL) == "mps"]
    if shared and not (installed and installed.settings.mps):
        level = FindingLevel.WARNING if installed else FindingLevel.NOTE
        yield check.found(level, "GPUs are shared through MPS", "Set the chart's mps.enabled to true.", shared)


def runtime_class(cluster: ClusterState) -> Iterator[Finding]:
    check, fitting = DoctorCheck("runtime class"), fitting_preset(cluster)
    if installed := cluster.installation:
        pods = (agents["spec"]["template"]["spec"] for agents in installed.agent_sets)
        needed = {pod.get("runtimeClassName"): "agent.gpuAccess.runtimeClassName" for pod in pods}
        needed.setdefault(installed.settings.serving.runtime_class_name, "serving.runtimeClassName")
    elif fitting:
        needed = {fitting.runtime_class: "agent.gpuAccess.runtimeClassName"}
    else:
        return
    if not any(needed):
        yield check.ok("none is needed")
    for name in filter(None, needed):
        if name in cluster.runtime_classes:
            yield check.ok(f"{name} exists")
            continue
        others = f", only {listed(cluster.runtime_classes)}" if cluster.runtime_classes else ""
        remedy = f"Create it, or set the chart's {needed[name]} to the class of NVIDIA's runtime, or to \"\" for none."
        if fitting and fitting.runtime_class != name:
            remedy += f" The preset {fitting.name} fits this cluster: `{fitting.flag}`."
        yield check.found(
            FindingLevel.FAILED, f"there is no RuntimeClass {name}{others}, so no pod that names it starts", remedy
        )


def pod_security(cluster: ClusterState) -> Iterator[Finding]:
    check, namespace, level = DoctorCheck("Pod Security"), cluster.namespace, cluster.namespace_labels.get(_ENFORCE)
    allow = f"`kubectl label --overwrite namespace {namespace} {_ENFORCE}=privileged`"
    installed = cluster.installation
    runtimes = installed.settings.runtimes if installed else {}
    if level == "privileged":
        yield check.ok(f"namespace {namespace} allows privileged pods")
    elif level:
        message = f"namespace {namespace} enforces {level}, which refuses the agents: they mount the node's directories"
        yield check.found(FindingLevel.FAILED, message, f"Run {allow}. Models' namespaces may stay restricted.")
    elif any(map(cluster.agent_pods, runtimes)):
        yield check.ok(f"namespace {namespace} has admitted the agents")
    else:
        state = "has no Pod Security level" if cluster.namespace_labels else "does not exist yet"
        level_of = FindingLevel.FAILED if installed and "PodSecurity" in str(installed.refusals) else FindingLevel.NOTE
        first = "" if cluster.namespace_labels else "create the namespace and "
        remedy = f"The agents need the level privileged. If your cluster's default is stricter, {first}run {allow}."
        yield check.found(level_of, f"namespace {namespace} {state}, so the cluster's default applies", remedy)


def driver_upgrades(cluster: ClusterState) -> Iterator[Finding]:
    driver, installed = (cluster.gpu_operator or {}).get("driver", {}), cluster.installation
    policy = driver.get("upgradePolicy", {})
    is_automatic = driver.get("enabled", True) and policy.get("autoUpgrade")
    has_empty_dirs = not installed or installed.settings.serving.empty_dirs
    if is_automatic and has_empty_dirs and not policy.get("gpuPodDeletion", {}).get("deleteEmptyDir"):
        yield DoctorCheck("driver").found(
            FindingLevel.WARNING,
            "the GPU Operator's next driver upgrade will fail on each node that has a Triton pod, for its emptyDir",
            "Set the GPU Operator's driver.upgradePolicy.gpuPodDeletion.deleteEmptyDir to true. With only ONNX models, "
            "serving.emptyDirs=false in enginefleet's chart does too.",
        )
