"""`enginefleet doctor` on the real API server, as a cluster is prepared and the real chart installed."""

import json
import socket
from datetime import UTC, datetime

import pytest

from e2e.cluster import shell, toolchain
from e2e.cluster.shell import wait_until
from enginefleet.kube.client import Kube
from enginefleet.kube.kinds import DEFINITION, GPU_NODE, LEASE, NODE, POD
from tests.api.tenants import NAMESPACE, put, run
from tests.chart import helm
from tests.unit.controller.world import L4

READY = {"conditions": [{"type": "Ready", "status": "True"}]}


def definition(group, kind, plural, scope):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    versions = [{"name": "v1", "served": True, "storage": True, "schema": schema}]
    spec = {"group": group, "scope": scope, "names": {"kind": kind, "plural": plural}, "versions": versions}
    return DEFINITION.manifest({"name": f"{plural}.{group}"}, spec=spec)


def install(kube, *flags):
    """Creates what Helm would, and then what the controllers, the kubelet, the operator and the agent would."""
    manifests = helm.render("--set=monitoring.enabled=true,operator.replicas=1", *flags)
    for manifest in manifests:
        put(kube, manifest)
    for name, template in (("operator", helm.operator_pod(manifests)), ("agent", helm.agent_pod(manifests))):
        metadata = {"namespace": helm.NAMESPACE, "name": name, "labels": template["metadata"]["labels"]}
        spec = {"nodeName": "examined", "containers": [{"name": name, "image": "any"}]}
        put(kube, POD.manifest(metadata, spec=spec, status=READY))
    variables = {entry["name"]: entry.get("value") for entry in helm.container(helm.agent_pod(manifests))["env"]}
    report = {"runtime": json.loads(variables["ENGINEFLEET_RUNTIME"]), "driverVersion": "580.1", "gpus": [L4.to_json()]}
    put(kube, GPU_NODE.manifest({"name": "examined"}, status={"runtimes": {"default": report}}))
    lease = {"holderIdentity": "operator", "renewTime": datetime.now(UTC).isoformat(timespec="microseconds")}
    put(kube, LEASE.manifest({"namespace": helm.NAMESPACE, "name": "enginefleet-operator"}, spec=lease))


def test_from_an_empty_cluster_to_a_sound_one(kubeconfig, tmp_path):
    kube = Kube(kubeconfig=str(kubeconfig))

    def doctor(*flags):
        print(run(kubeconfig, "doctor", *flags).stdout)
        result = run(kubeconfig, "doctor", "--output=json", *flags)
        report = json.loads(result.stdout)
        assert result.exit_code == (0 if report["sound"] else 1)
        assert all(finding.get("remedy") for finding in report["findings"] if finding["level"] != "ok")
        bad = {
            found["check"]: found["level"] for found in report["findings"] if found["level"] in ("warning", "failed")
        }
        return report["installed"], report["preset"], bad

    assert doctor() == (False, None, {"preset": "warning", "device plugin": "failed"})

    status = READY | {"allocatable": {"nvidia.com/gpu": "1"}}
    put(kube, NODE.manifest({"name": "examined", "labels": {"nvidia.com/gpu.present": "true"}}, status=status))
    put(kube, definition("nvidia.com", "ClusterPolicy", "clusterpolicies", "Cluster"))
    for kind, plural in (("Prometheus", "es"), ("PodMonitor", "s"), ("PrometheusRule", "s")):
        put(kube, definition("monitoring.coreos.com", kind, kind.lower() + plural, "Namespaced"))
    kubectl = (toolchain.binary("kubectl"), f"--kubeconfig={kubeconfig}", f"--cache-dir={tmp_path}")
    plurals = "clusterpolicies,prometheuses,podmonitors,prometheusrules"
    wait_until("the CRDs", lambda: shell.run(*kubectl, "get", plurals, "--output=json"))
    wait_until("discovery", lambda: all(group in str(kube.document("/apis")) for group in ("nvidia.com", "coreos.com")))
    put(kube, {"apiVersion": "nvidia.com/v1", "kind": "ClusterPolicy", "metadata": {"name": "policy"}, "spec": {}})
    release = {"matchLabels": {"release": "stack"}}
    spec = {"podMonitorSelector": release, "ruleSelector": release}
    spec |= {"podMonitorNamespaceSelector": {}, "ruleNamespaceSelector": {}}
    metadata = {"namespace": "default", "name": "stack"}
    put(kube, {"apiVersion": "monitoring.coreos.com/v1", "kind": "Prometheus", "metadata": metadata, "spec": spec})
    enforce = "pod-security.kubernetes.io/enforce"
    put(kube, NAMESPACE.manifest({"name": helm.NAMESPACE, "labels": {enforce: "baseline"}}))
    assert doctor("-n", helm.NAMESPACE) == (
        False,
        "gpu-operator",
        {"runtime class": "failed", "Pod Security": "failed"},
    )

    put(kube, NAMESPACE.manifest({"name": helm.NAMESPACE, "labels": {enforce: "privileged"}}))
    put(kube, {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "nvidia"}, "handler": "nv"})
    assert doctor("-n", helm.NAMESPACE) == (False, "gpu-operator", {})

    install(kube)
    assert doctor() == (True, "gpu-operator", {"monitoring": "warning"})
    install(kube, "--set=monitoring.labels.release=stack")
    assert doctor() == (True, "gpu-operator", {"monitoring": "warning"})
    peers = [{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "default"}}}]
    install(kube, "--set=monitoring.labels.release=stack", f"--set-json=monitoring.from={json.dumps(peers)}")
    assert doctor() == (True, "gpu-operator", {})


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda config, _: "", "no kubeconfig and no service account is usable"),
        (lambda config, _: "{]", "the kubeconfig cannot be read"),
        (lambda config, _: "- a list", "the kubeconfig cannot be read"),
        (lambda config, _: config | {"users": [{"name": "e2e", "user": {"token": "old"}}]}, "sign in again"),
        (
            lambda config, port: (
                config | {"clusters": [{"name": "e2e", "cluster": {"server": f"https://127.0.0.1:{port}"}}]}
            ),
            "did not answer at https://127.0.0.1",
        ),
    ],
)
def test_an_unreachable_cluster_is_reported_plainly(kubeconfig, tmp_path, spoil, words):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        spoiled = spoil(json.loads(kubeconfig.read_text()), deaf.getsockname()[1])
        (tmp_path / "config").write_text(spoiled if isinstance(spoiled, str) else json.dumps(spoiled))
        result = run(tmp_path / "config", "doctor")
    print(result.stderr)
    assert result.exit_code == 1
    assert result.stdout == ""
    assert words in result.stderr
