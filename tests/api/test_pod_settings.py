"""`validate --server` refuses the pod settings that the CRD lets through, and `validate` the common ones offline."""

import pytest

from enginefleet.cli.validation.server.dry_run import ServerCheck
from enginefleet.kube.client import Kube
from tests.api.tenants import tenant
from tests.api.test_crds import manifest, validated

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
_LONG = "a" * 64


def under(field, value, where):
    """Cases for one place in the spec: `value` wraps what a case gives, and `where` is the path to that."""
    return lambda text, end="": (f"spec.{field}: {value.replace('...', text)}", f"spec.{field}{where}{end}")


def whole(field):
    return under(field, "...", "")


label, annotation, selector = whole("podLabels"), whole("podAnnotations"), whole("nodeSelector")
resources, source_resources = whole("resources"), whole("sourceResources")
toleration, variable = under("tolerations", "[...]", "[0]"), under("env", "[...]", "[0]")
source = under("env", "[{name: A, valueFrom: ...}]", "[0].valueFrom")
node = under(f"affinity.nodeAffinity.{_REQUIRED}", "{nodeSelectorTerms: [...]}", ".nodeSelectorTerms[0]")
wish = under(f"affinity.nodeAffinity.{_PREFERRED}", "[{weight: 1, preference: ...}]", "[0].preference")
near = under(f"affinity.podAffinity.{_REQUIRED}", "[{topologyKey: zone, ...}]", "[0]")
apart = whole("affinity.podAntiAffinity")

COMMON = [
    label("{team: a b}", ".team"),
    label("{team: -a}", ".team"),
    label("{team: größe}", ".team"),
    label('{team: "a\\n"}', ".team"),
    label(f"{{team: {_LONG}}}", ".team"),
    label(f"{{{_LONG}: a}}", f".{_LONG}"),
    label("{a/b/c: a}", ".a/b/c"),
    label("{/a: a}", "./a"),
    label("{Example.com/a: a}", ".Example.com/a"),
    label(f"{{{_LONG * 4}/a: a}}", f".{_LONG * 4}/a"),
    annotation("{a b: c}", ".a b"),
    selector("{nvidia.com/gpu.product: NVIDIA L4}", ".nvidia.com/gpu.product"),
    selector("{gpu type: l4}", ".gpu type"),
    source("{secretRef: {name: a}}", ".secretRef"),
    resources("{limits: {gpu: 1}}", ".limits.gpu"),
    resources("{limits: {Memory: 1Gi}}", ".limits.Memory"),
    resources("{requests: {memory: 1Gi}, limits: {memory: 1G}}", ".requests.memory"),
    source_resources("{requests: {cpu: 2}, limits: {cpu: 1}}", ".requests.cpu"),
    whole("router")("{enabled: true, resources: {limits: {ram: 1Gi}}}", ".resources.limits.ram"),
    source_resources("{limits: {storage: 1Gi}}", ".limits.storage"),
]
RARE = [
    *(
        annotation(f"{{{key}: '{value}'}}", f".{key}")
        for key, value in [
            ("controller.kubernetes.io/pod-deletion-cost", "high"),
            ("controller.kubernetes.io/pod-deletion-cost", "+1"),
            ("controller.kubernetes.io/pod-deletion-cost", "2147483648"),
            ("kubernetes.io/config.mirror", "a"),
            ("container.apparmor.security.beta.kubernetes.io/triton", "runtime/default"),
            ("seccomp.security.alpha.kubernetes.io/pod", "unconfined"),
        ]
    ),
    toleration("{value: a}", ".key"),
    toleration("{key: 'gpu=true'}", ".key"),
    toleration("{key: gpu, value: 'a:NoSchedule'}", ".value"),
    toleration("{key: gpu, operator: Exists, value: a}", ".value"),
    toleration("{key: gpu, effect: NoSchedule, tolerationSeconds: 0}", ".tolerationSeconds"),
    variable("{name: ''}", ".name"),
    variable("{name: A=1}", ".name"),
    variable("{name: GRÖSSE}", ".name"),
    variable("{name: A, value: a, valueFrom: {fieldRef: {fieldPath: metadata.name}}}", ".valueFrom"),
    source("{}"),
    source("{secretKeyRef: a}", ".secretKeyRef"),
    source("{secretKeyRef: {name: a}}", ".secretKeyRef.key"),
    source("{secretKeyRef: {key: a}}", ".secretKeyRef.name"),
    source("{secretKeyRef: {name: a, key: 1}}", ".secretKeyRef.key"),
    source("{secretKeyRef: {name: a, key: a, optional: 'true'}}", ".secretKeyRef.optional"),
    source("{configMapKeyRef: {name: My_Map, key: a}}", ".configMapKeyRef.name"),
    source("{configMapKeyRef: {name: a, key: a/b}}", ".configMapKeyRef.key"),
    source("{configMapKeyRef: {name: a, key: ..a}}", ".configMapKeyRef.key"),
    source("{configMapKeyRef: {name: a, key: a}, secretKeyRef: {name: a, key: a}}"),
    source("{fieldRef: {fieldPath: metadata.labels}}", ".fieldRef.fieldPath"),
    source("{fieldRef: {fieldPath: \"metadata.labels['a b']\"}}", ".fieldRef.fieldPath"),
    source("{fieldRef: {fieldPath: metadata.name, apiVersion: v2}}", ".fieldRef.apiVersion"),
    source("{resourceFieldRef: {resource: cpu}}", ".resourceFieldRef.resource"),
    source("{resourceFieldRef: {resource: limits.cpu, divisor: 1Mi}}", ".resourceFieldRef.divisor"),
    source("{resourceFieldRef: {resource: limits.memory, divisor: 1MB}}", ".resourceFieldRef.divisor"),
    resources("{requests: {cpu: -1}}", ".requests.cpu"),
    resources("{requests: {example.com/nic: 1}}", ".requests.example.com/nic"),
    resources("{requests: {example.com/nic: 1}, limits: {example.com/nic: 2}}", ".requests.example.com/nic"),
    resources("{limits: {example.com/nic: 500m}}", ".limits.example.com/nic"),
    resources("{limits: {requests.example.com/nic: 1}}", ".limits.requests.example.com/nic"),
    resources("{limits: {cpu: 1, hugepages-2Mi: 3Mi}}", ".limits.hugepages-2Mi"),
    resources("{limits: {cpu: 1, hugepages-big: 2Mi}}", ".limits.hugepages-big"),
    resources("{requests: {cpu: 1, hugepages-2Mi: 2Mi}}", ".requests.hugepages-2Mi"),
    whole("acceleratorSelector.resourceName")("nvidia.com/mig-1g.5gb+me"),
    whole("runtimeClassName")("NVIDIA"),
    whole("priorityClassName")("high priority"),
    whole("serviceAccountName")("team/reader"),
    whole("imagePullSecrets")("[{name: a}, {name: a}]", "[1].name"),
    node("{matchExpressions: [{key: a b, operator: Exists}]}", ".matchExpressions[0].key"),
    node("{matchExpressions: [{key: a, operator: In}]}", ".matchExpressions[0].values"),
    node("{matchExpressions: [{key: a, operator: In, values: [a, NVIDIA L4]}]}", ".matchExpressions[0].values[1]"),
    node("{matchExpressions: [{key: a, operator: Exists, values: [a]}]}", ".matchExpressions[0].values"),
    node("{matchExpressions: [{key: a, operator: Gt, values: ['1', '2']}]}", ".matchExpressions[0].values"),
    node("{matchFields: [{key: zone, operator: In, values: [a]}]}", ".matchFields[0].key"),
    node("{matchFields: [{key: metadata.name, operator: Exists}]}", ".matchFields[0].operator"),
    node("{matchFields: [{key: metadata.name, operator: In, values: [a, b]}]}", ".matchFields[0].values"),
    node("{matchFields: [{key: metadata.name, operator: In, values: [Node_1]}]}", ".matchFields[0].values[0]"),
    wish("{matchExpressions: [{key: a, operator: NotIn, values: []}]}", ".matchExpressions[0].values"),
    near("labelSelector: {app: a}", ".labelSelector.app"),
    near("labelSelector: {matchLabels: {app: a b}}", ".labelSelector.matchLabels.app"),
    near("labelSelector: {matchLabels: {app: 1}}", ".labelSelector.matchLabels.app"),
    near("labelSelector: {matchLabels: [app]}", ".labelSelector.matchLabels"),
    near("namespaceSelector: {matchExpressions: [{key: a}]}", ".namespaceSelector.matchExpressions[0].operator"),
    near("labelSelector: {matchExpressions: [{key: a, operator: In}]}", ".labelSelector.matchExpressions[0].values"),
    near("namespaces: [a.b]", ".namespaces[0]"),
    near("namespaces: a", ".namespaces"),
    near("matchLabelKeys: [a]", ".matchLabelKeys"),
    near("labelSelector: {}, mismatchLabelKeys: [a b]", ".mismatchLabelKeys[0]"),
    near("labelSelector: {}, matchLabelKeys: [a], mismatchLabelKeys: [a]", ".matchLabelKeys[0]"),
    near(
        "labelSelector: {matchLabels: {enginefleet.dev/role: a}}, matchLabelKeys: [enginefleet.dev/role]",
        ".matchLabelKeys[0]",
    ),
    apart("{required: []}", ".required"),
    apart(f"{{{_REQUIRED}: [{{}}]}}", f".{_REQUIRED}[0].topologyKey"),
    apart(f"{{{_REQUIRED}: [{{topologyKey: a b}}]}}", f".{_REQUIRED}[0].topologyKey"),
    apart(f"{{{_PREFERRED}: [{{podAffinityTerm: {{topologyKey: a}}}}]}}", f".{_PREFERRED}[0].weight"),
    apart(f"{{{_PREFERRED}: [{{weight: 1}}]}}", f".{_PREFERRED}[0].podAffinityTerm.topologyKey"),
]
GOOD = [
    label(f"{{app.kubernetes.io/name: A_b.c, empty: '', {_LONG[1:]}: {_LONG[1:]}}}"),
    annotation("{Example.com/Note: any text, controller.kubernetes.io/pod-deletion-cost: '-2147483648'}"),
    annotation("{seccomp.security.alpha.kubernetes.io/pod: runtime/default}"),
    selector("{nvidia.com/gpu.product: NVIDIA-L4}"),
    toleration("{operator: Exists}, {key: a}, {key: a, value: b, effect: NoExecute, tolerationSeconds: 5}"),
    variable("{name: 1st.name-with spaces, value: größe}, {name: A, value: a}, {name: A, value: b}"),
    variable("{name: A, value: '', valueFrom: {secretKeyRef: {name: a.b, key: .A_b-c, optional: true}}}"),
    source("{fieldRef: {fieldPath: \"metadata.annotations['Example.com/a']\", apiVersion: v1}}"),
    source("{fieldRef: {fieldPath: status.podIPs}}"),
    source("{resourceFieldRef: {resource: limits.memory, divisor: 1Mi, containerName: triton}}"),
    source("{resourceFieldRef: {resource: requests.cpu, divisor: 1}}"),
    resources("{requests: {cpu: '0.5', memory: 1G, ephemeral-storage: 0}, limits: {cpu: 500m, memory: 1Gi}}"),
    resources("{requests: {nvidia.com/gpu: 2}, limits: {rdma/hca: 1, memory: 1Gi, hugepages-2Mi: 1Gi}}"),
    resources("{limits: {cpu: 1m, memory: 1Mi}}"),
    source_resources("{limits: {cpu: 1}}"),
    whole("router")("{enabled: true, resources: {limits: {memory: 1Gi}}}"),
    whole("acceleratorSelector.resourceName")("nvidia.com/mig-1g.5gb"),
    whole("runtimeClassName")("''"),
    whole("priorityClassName")("system-cluster-critical"),
    whole("serviceAccountName")("reader.v2"),
    whole("imagePullSecrets")("[{name: a}, {name: b}]"),
    node("{matchExpressions: [{key: a, operator: Gt, values: ['79']}, {key: a, operator: In, values: ['']}]}, {}"),
    node("{matchFields: [{key: metadata.name, operator: NotIn, values: [node.1]}]}"),
    wish("{matchExpressions: [{key: a, operator: In, values: [NVIDIA L4]}]}"),
    near("labelSelector: {matchLabels: {a: b}}, matchLabelKeys: [c], namespaces: [a], namespaceSelector: {}"),
    apart(f"{{{_PREFERRED}: [{{weight: 100, podAffinityTerm: {{topologyKey: kubernetes.io/hostname}}}}]}}"),
]


@pytest.fixture(scope="module")
def dry_run(kubeconfig):
    """The server's check alone, so that it is also asked about what the offline check would refuse."""
    check = ServerCheck(Kube(kubeconfig=str(tenant(kubeconfig, "pod-settings", "edit"))), "pod-settings", [], print)
    return lambda change: check.check(manifest(change))


def cases(listed):
    return pytest.mark.parametrize(("change", "field"), listed, ids=[change[5:150] for change, _ in listed])


@cases(COMMON + RARE)
def test_the_server_refuses_and_the_users_field_is_named(dry_run, change, field):
    (problem,) = dry_run(change)
    # The API server may name the field, what holds it, or a neighbour in the same map.
    assert field.startswith(problem.field) or problem.field.rpartition(".")[0] in holders(field)
    assert field.split(".")[1].partition("[")[0] == problem.field.split(".")[1].partition("[")[0]


def holders(field):
    return {field.rpartition(".")[0], field.partition(".requests.")[0]}


@cases(COMMON)
def test_a_common_mistake_is_found_offline(change, field):
    assert validated(manifest(change)) == [field]


@pytest.mark.parametrize("change", [change for change, _ in GOOD])
def test_both_accept(dry_run, change):
    assert dry_run(change) == []
    assert validated(manifest(change)) == []
