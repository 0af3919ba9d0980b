"""The checks of `enginefleet doctor`, on made-up cluster states."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from enginefleet.api.gpunode import AgentReport
from enginefleet.api.names import ROLE_LABEL, RUNTIME_LABEL
from enginefleet.api.problem import Problem
from enginefleet.api.schema import Metadata
from enginefleet.cli.doctor.checks import run_checks
from enginefleet.cli.doctor.checks.gpus import DEFAULT_TENSORRT
from enginefleet.cli.doctor.checks.installation import OLDEST_KUBERNETES
from enginefleet.cli.doctor.cluster_state import GKE_LABEL, PRESENT_LABEL, ClusterState, Installation, PrometheusState
from enginefleet.cli.doctor.presets import fitting_preset
from enginefleet.controller.settings import AccessSettings, DraSettings, MonitoringSettings
from enginefleet.controller.views import GpuNodeView, Node, Pod
from enginefleet.diagnosis import Reason
from tests.chart.helm import CHART, PLATFORM_PRESETS, agent_pod, render
from tests.unit.controller.world import L4, RUNTIME, SETTINGS, TOO_OLD

NOW = datetime(2026, 1, 1, tzinfo=UTC)
OLD_DRIVER = L4.replace(problem=Problem.of(Reason.DRIVER_TOO_OLD, "driver 535 supports CUDA 12.2"))
NO_DRIVER = Problem.of(Reason.DRIVER_NOT_VISIBLE, "libcuda is missing")
UPGRADES = {"driver": {"upgradePolicy": {"autoUpgrade": True}}}
ALL = {"podMonitorSelector": {}, "ruleSelector": {}, "podMonitorNamespaceSelector": {}, "ruleNamespaceSelector": {}}


def node(name, offers="nvidia.com/gpu", labels=None):
    return Node(name, name, {PRESENT_LABEL: "true"} if labels is None else labels, allocatable={offers: 1000})


def pod(role, on, **fields):
    labels = {ROLE_LABEL: role, RUNTIME_LABEL: "default"}
    return Pod(Metadata(name=f"{role}-{on}", namespace="system", labels=labels), on, **{"ready_at": NOW} | fields)


def reports(**by_node):
    sound = AgentReport(runtime=RUNTIME, driver_version="580.1", gpus=[L4])
    return {name: GpuNodeView(name, "", agents={"default": sound.replace(**own)}) for name, own in by_node.items()}


def agent_set(wanted):
    spec = {
        "selector": {"matchLabels": {RUNTIME_LABEL: "default"}},
        "template": {"spec": {"runtimeClassName": "nvidia"}},
    }
    return [{"metadata": {"name": "agents"}, "spec": spec, "status": {"desiredNumberScheduled": wanted}}]


def operator(replicas=1, version="1.0"):
    metadata = {"name": "operator", "labels": {"app.kubernetes.io/version": version}}
    return {"metadata": metadata, "spec": {"replicas": replicas}}


def watched(spec=ALL, kinds=("PodMonitor", "PrometheusRule"), namespace="monitoring"):
    server = {"metadata": {"namespace": namespace, "name": "p"}, "spec": spec}
    return PrometheusState([server], {kind: [{"metadata": {"labels": {"team": "a"}}}] for kind in kinds})


OPERATOR, A, B = pod("operator", "a"), pod("agent", "a"), pod("agent", "b")
INSTALLED = Installation(
    operator(),
    SETTINGS.replace(access=AccessSettings()),
    {"spec": {"holderIdentity": "o", "renewTime": NOW.isoformat()}},
    agent_set(2),
    [OPERATOR, A, B],
)
SOUND = ClusterState(
    now=NOW,
    own_version="1.0",
    kubernetes="v1.32.0-eks-1",
    namespace="system",
    namespace_labels={"kubernetes.io/metadata.name": "system"},
    nodes=[node("a"), node("b"), node("cpu", "cpu", {})],
    gpu_nodes=reports(a={}, b={}),
    runtime_classes=["nvidia"],
    current_definitions={"models": True, "nodes": True},
    installation=INSTALLED,
    monitoring=watched(),
)


def installed(**changes):
    return {"installation": replace(INSTALLED, **changes)}


def serving(**changes):
    return installed(settings=INSTALLED.settings.replace(serving=SETTINGS.serving.replace(**changes)))


def scraped_by(peer):
    monitoring = MonitoringSettings.model_validate({"from": [peer]})
    return installed(settings=INSTALLED.settings.replace(monitoring=monitoring))


def plugin(name, *containers, args=(), nodes=2):
    pod = {"hostNetwork": True, "containers": [{"name": each, "args": args} for each in containers or [name]]}
    return {
        "metadata": {"name": name},
        "spec": {"template": {"spec": pod}},
        "status": {"desiredNumberScheduled": nodes},
    }


def on_gke(*daemon_sets):
    return {
        "nodes": [*SOUND.nodes, node("c", "cpu", {"cloud.google.com/gke-nodepool": "a"})],
        "daemon_sets": daemon_sets,
    }


def before(*nodes, **labels):
    labels = {f"nvidia.com/{key.replace('_', '.')}": value for key, value in labels.items()}
    return {"installation": None, "nodes": nodes or [node("a", labels={PRESENT_LABEL: "true", **labels})]}


def troubles(changes):
    findings = run_checks(replace(SOUND, **changes))
    assert all(finding.remedy for finding in findings if finding.level != "ok")
    said = (f"{f.level} {f.check}: {f.message} {f.evidence} {f.remedy}" for f in findings)
    return [line for line in said if line.startswith(("warning", "failed"))]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        before(),
        before(cuda_driver_major="580", gpu_compute_major="12", gpu_compute_minor="0"),
        {"monitoring": None},
        {"monitoring": watched(ALL | {"ruleSelector": {"matchExpressions": [{"key": "team", "operator": "Exists"}]}})},
        serving(dra=DraSettings(enabled=True))
        | {"device_classes": ["gpu.nvidia.com"], "nodes": [node(n, "cpu") for n in "ab"]},
        serving(empty_dirs=False) | {"gpu_operator": UPGRADES},
        {"gpu_operator": {"driver": UPGRADES["driver"] | {"enabled": False}}},
        {"gpu_nodes": reports(a={}, b={}, cpu={"problems": [NO_DRIVER]})},  # left by an agent that has gone
        installed(refusals={"agents": "PodSecurity, before it was fixed"}),
        {"daemon_sets": [plugin("canal", "calico-node", "kube-flannel")]},
        {"daemon_sets": [plugin("aws-node", args=["--enable-network-policy=true"])]},
        on_gke(plugin("anetd")),
        scraped_by(
            {"namespaceSelector": {"matchLabels": {"a": "b"}}, "podSelector": {"matchLabels": {"prometheus": "p"}}}
        )
        | {"labels_by_namespace": {"monitoring": {"a": "b"}}},
    ],
)
def test_a_sound_cluster(changes):
    assert troubles(changes) == []


@pytest.mark.parametrize(
    ("changes", "start", "words"),
    [
        ({"kubernetes": "v1.9.11"}, "failed versions", "1.32 or later"),
        ({"current_definitions": {"models": False, "nodes": True}}, "failed versions", "Helm does not upgrade CRDs"),
        ({"current_definitions": {}}, "failed versions", "is missing"),
        (installed(operator=operator(version="0.9")), "warning versions", "the chart is at 0.9"),
        ({"api_groups": {"security.openshift.io"}}, "failed preset", "presets/openshift.yaml"),
        (before(node("a", labels={})), "failed preset", "Put nvidia.com/gpu.present=true on the node group"),
        (before(node("a"), node("b", labels={})), "warning preset", "(node b)"),
        (before(node("cpu", "cpu", {})), "failed device plugin", "scaled to zero"),
        ({"nodes": [node("a", "cpu"), node("b", "cpu")]}, "failed device plugin", "(nodes a, b)"),
        ({"nodes": [node("a"), node("b", "cpu")]}, "warning device plugin", "(node b)"),
        ({"nodes": [node(n, "nvidia.com/gpu.shared") for n in "ab"]}, "warning device", "of: nvidia.com/gpu.shared"),
        (
            {"nodes": [node("a"), node("b", labels={"nvidia.com/gpu.sharing-strategy": "mps"})]},
            "warning",
            "mps.enabled",
        ),
        (serving(dra=DraSettings(enabled=True)), "failed device plugin", "no DeviceClass"),
        ({"device_classes": ["gpu.nvidia.com"], "nodes": [node(n, "cpu") for n in "ab"]}, "failed", "dra.enabled"),
        ({"runtime_classes": [], "operating_systems": {"a": "Bottlerocket OS"}}, "failed runtime", "eks-bottlerocket"),
        (serving(runtime_class_name="other"), "failed runtime class", "serving.runtimeClassName"),
        ({"namespace_labels": {"pod-security.kubernetes.io/enforce": "restricted"}}, "failed Pod", "=privileged"),
        (installed(operator=operator(0), pods=[A, B]), "failed operator", "scaled to zero"),
        (installed(operator=operator(2), refusals={"operator-5d": "a quota"}), "warning operator", "a quota"),
        (installed(pods=[A, B, pod("operator", "", ready_at=None, unschedulable="taints")]), "failed oper", "taints"),
        ({"now": NOW + timedelta(minutes=3)}, "failed operator", "holds the lease"),
        (installed(agent_sets=[], pods=[OPERATOR]), "failed agents", "has no DaemonSet"),
        (installed(agent_sets=agent_set(0), pods=[OPERATOR]), "failed agents", "no node matches"),
        (installed(agent_sets=agent_set(0), pods=[OPERATOR], refusals={"agents": "a webhook"}), "failed", "a webhook"),
        (
            installed(agent_sets=agent_set(1), pods=[OPERATOR, A]),
            "warning agents",
            "so no model will run there (node b)",
        ),
        (
            installed(pods=[OPERATOR, A, pod("agent", "b", ready_at=None, complaints=("ErrImagePull: not found",))]),
            "warning agents",
            "1 of 2 ready. ImagePull",
        ),
        ({"gpu_nodes": reports(a={})}, "warning agents", "kubectl logs -n system agent-b"),
        ({"gpu_nodes": reports(a={}, b={"runtime": RUNTIME.replace(triton_image="x")})}, "warning agents", "earlier"),
        ({"gpu_nodes": reports(a={}, b={"gpus": [OLD_DRIVER] * 2})}, "warning driver", "default: DriverTooOld"),
        ({"gpu_nodes": reports(**{n: {"gpus": [OLD_DRIVER]} for n in "ab"})}, "failed driver", "(nodes a, b)"),
        (
            {"gpu_nodes": reports(**{n: {"gpus": [], "problems": [NO_DRIVER]} for n in "ab"})},
            "failed driver",
            "libcuda",
        ),
        (before(cuda_driver_major="535"), "warning driver", "the driver is r535"),
        ({"gpu_operator": UPGRADES}, "warning driver", "deleteEmptyDir"),
        ({"gpu_nodes": reports(a={}, b={"gpus": [TOO_OLD]})}, "warning GPU classes", "m60-sm52 with runtime default"),
        ({"gpu_nodes": reports(a={"gpus": []}, b={"gpus": []})}, "failed GPU classes", "finds no GPU"),
        (before(gpu_compute_major="7", gpu_compute_minor="0", gpu_product="V100"), "warning GPU", "V100 has compute"),
        ({"daemon_sets": [plugin("kube-flannel-ds", "kube-flannel")]}, "warning access", "Flannel enforces no"),
        ({"daemon_sets": [plugin("aws-node", args=["--enable-network-policy=false"])]}, "warning access", "VPC CNI"),
        (on_gke(plugin("calico-node", nodes=0)), "warning access", "any pod can call any model"),
        ({"monitoring": watched(namespace="watch")}, "warning monitoring", '"watch"}}}` to the chart'),
        (scraped_by({"podSelector": {}}), "warning monitoring", "monitoring.from"),
        ({"monitoring": PrometheusState(refusal="forbidden")}, "warning monitoring", "not checked"),
        ({"monitoring": watched(kinds=["PodMonitor"])}, "warning monitoring", "no PrometheusRule"),
        ({"monitoring": watched(ALL | {"ruleNamespaceSelector": None})}, "warning monitoring", "ruleNamespaceSelector"),
        ({"monitoring": watched(ALL | {"podMonitorSelector": None})}, "warning monitoring", "podMonitorSelector"),
        ({"monitoring": watched(ALL | {"ruleSelector": {"matchLabels": {"team": "b"}}})}, "warning", '{"team": "b"}'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_fault_is_one_finding(changes, start, words):
    (found,) = troubles(changes)
    assert found.startswith(start)
    assert words in found


def test_before_an_upgrade_the_models_that_it_would_close_are_listed():
    def model(namespace, name, **spec):
        return {"metadata": {"namespace": namespace, "name": name}, "spec": spec}

    def policy(namespace, selector, kind="Ingress"):
        return {"metadata": {"namespace": namespace}, "spec": {"podSelector": selector, "policyTypes": [kind]}}

    models = [
        model("a", "plain"),
        model("a", "public", service={"type": "NodePort"}),
        model("a", "prepared", access={"from": []}),
        model("a", "guarded", podLabels={"guard": "yes"}),
        model("b", "denied"),
        model("c", "half"),
    ]
    policies = [
        policy("a", {"matchLabels": {"guard": "yes"}}),
        policy("a", {}, "Egress"),
        policy("b", {}),
        policy("c", {"matchLabels": {ROLE_LABEL: "server"}}),
    ]
    cluster = {"models": models, "network_policies": policies}
    (found,) = troubles(cluster | installed(settings=SETTINGS))
    assert "closes 2 models to callers in other namespaces ['a/plain', 'c/half']" in found
    assert troubles(cluster) == []


SIGNS = {
    "openshift": {"api_groups": {"security.openshift.io"}, "gpu_operator": {}},
    "gpu-operator": {"gpu_operator": {"cdi": {"enabled": True}}, "operating_systems": {"a": "Amazon Linux 2023.9"}},
    "gpu-operator-nri": {"gpu_operator": {"cdi": {"nriPluginEnabled": True}}},
    "gke": {"nodes": [node("a", labels={GKE_LABEL: "nvidia-l4"})]},
    "eks-al2023": {"operating_systems": {"a": "Amazon Linux 2023.9", "cpu": "Bottlerocket OS 1.54.0"}},
    "eks-bottlerocket": {"operating_systems": {"a": "Bottlerocket OS 1.54.0 (aws-k8s-1.34-nvidia)"}},
}


@pytest.mark.parametrize("path", PLATFORM_PRESETS, ids=lambda path: path.stem)
def test_each_preset_is_named_where_it_fits_and_known_as_the_chart_has_it(path):
    preset, spec = fitting_preset(replace(SOUND, **SIGNS[path.stem])), agent_pod(render(f"--values={path}"))["spec"]
    assert preset.name == path.stem
    assert preset.runtime_class == spec.get("runtimeClassName", "")
    assert f"'{preset.node_label}'" in str([spec["nodeSelector"], spec["affinity"]])


def test_the_defaults_that_it_assumes_are_the_charts():
    assert f"tensorrtVersion: {DEFAULT_TENSORRT}" in (CHART / "values.yaml").read_text()
    assert '">={}.{}.0-0"'.format(*OLDEST_KUBERNETES) in (CHART / "Chart.yaml").read_text()
